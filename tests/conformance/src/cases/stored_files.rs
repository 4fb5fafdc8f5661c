//! Stores and checkpoints of each version, whole and damaged. Their files never change: every release must open them.

use std::{fs, path::PathBuf};

use hotrow::{
    Adam, Batch,
    ErrorKind::{InvalidInput, Io},
    Moment,
    Placement::{self, Disk},
    Precision, RowwiseAdagrad, Table, Tables, TablesBuilder,
};

use super::{ALL_PLACEMENTS, assert_error, cases, over_store, pattern, tiny_caches};
use crate::{
    Outcome,
    target::{Rig, Traits},
};

cases! {
    a_store_of_version_1_opens,
    a_store_of_version_1_gains_the_tables_that_were_not_in_it,
    a_store_of_version_1_with_nan_reads_as_finite,
    a_store_of_version_2_opens,
    a_checkpoint_of_each_version_loads,
    a_damaged_store_is_refused if Traits::is_the_cpu,
    a_damaged_checkpoint_is_refused if Traits::is_the_cpu,
}

pub type Files = &'static [(&'static str, &'static [u8])];

macro_rules! files {
    ($store:literal, $flush:literal: $($name:literal),*) => {
        &[$((concat!($flush, "/", $name), include_bytes!(concat!("../../files/", $store, "/", $flush, "/", $name)))),*]
    };
}
pub(super) use files;

pub const STORE: Files = files!("store-1", "hotrow-flush-2": "manifest", "current", "v3", "tables/0", "tables/1");
pub const STORE_WITH_NAN: Files =
    files!("store-1-not-finite", "hotrow-flush-1": "manifest", "current", "v1", "tables/0");
/// A version 2 store. Its tables were declared in the order `user`, `item`, `worn`, and the last has lost a row.
pub const STORE_2: Files =
    files!("store-2", "hotrow-flush-4": "manifest", "current", "v3", "lost", "tables/0", "tables/1", "tables/2");
pub const CHECKPOINT: &[u8] = include_bytes!("../../files/checkpoint-1.safetensors");
pub const CHECKPOINT_2: &[u8] = include_bytes!("../../files/checkpoint-2.safetensors");

pub fn declare(builder: TablesBuilder, placement: Placement) -> hotrow::Result<Tables> {
    let user = Table::new("user", 6, 3).precision(Precision::F16).initial_bound(0.5).placement(placement);
    let builder = builder.table(user).table(Table::new("item", 9, 4).placement(placement));
    builder.optimizer(Adam::partial_rowwise(1.0)).build()
}

/// Reads every row, and checks the values that the checked-in stores and checkpoints all hold.
pub fn check(tables: &mut Tables) -> hotrow::Result<()> {
    for (number, (name, rows, width, ids)) in [("user", 6, 3, [0, 4]), ("item", 9, 4, [1, 8])].into_iter().enumerate() {
        assert_eq!(tables.read_rows(name, ids)?, pattern(number, ids, width, 0.0));
        assert_eq!(tables.read_state(name, ids, Moment::First)?, pattern(number, ids, width, 0.5));
        assert_eq!(tables.read_state(name, ids, Moment::Second)?, pattern(number, ids, 1, 0.25));
        let others = (0..rows).filter(|id| !ids.contains(id));
        assert_eq!(tables.read_state(name, others, Moment::Second)?, vec![0.0; rows as usize - 2]);
    }
    assert_eq!(tables.read_rows("user", [5])?, [-0.399_658_2, 0.361_572_27, -0.048_461_914]);
    assert_eq!(tables.read_rows("item", [0])?, [0.009_775_653_5, 0.001_858_189_1, -0.002_135_151_5, 0.007_148_260_7]);
    assert_eq!((tables.steps()?, tables.seed()), (77, u64::MAX - 1));
    Ok(())
}

pub fn unpack_store(rig: &Rig, files: Files) -> Outcome<PathBuf> {
    let store = rig.folder()?;
    for (path, bytes) in files {
        fs::create_dir_all(store.join(path).with_file_name(""))?;
        fs::write(store.join(path), bytes)?;
    }
    Ok(store)
}

fn a_store_of_version_1_opens(rig: &Rig) -> Outcome {
    let store = unpack_store(rig, STORE)?;
    for _ in 0..2 {
        let mut tables = declare(over_store(rig, &store, 100), Disk)?;
        check(&mut tables)?;
        tables.write_rows("item", [2], &[1.0; 4])?;
        tables.flush()?;
    }
    Ok(())
}

fn a_store_of_version_1_gains_the_tables_that_were_not_in_it(rig: &Rig) -> Outcome {
    let store = unpack_store(rig, STORE)?;
    for held in [0.0, 5.0] {
        let mut tables = declare(over_store(rig, &store, 100).table(Table::new("a", 2, 1).initial_bound(0.0)), Disk)?;
        check(&mut tables)?;
        assert_eq!(tables.read_rows("a", 0..2)?, [0.0, held]);
        tables.write_rows("a", [1], &[5.0])?;
    }
    Ok(())
}

fn a_store_of_version_1_with_nan_reads_as_finite(rig: &Rig) -> Outcome {
    let store = unpack_store(rig, STORE_WITH_NAN)?;
    for placement in ALL_PLACEMENTS {
        let table = |name| Table::new(name, 3, 3).placement(placement).initial_bound(0.0);
        let builder = over_store(rig, &store, 8).table(table("half").precision(Precision::F16)).table(table("single"));
        let mut tables = builder.optimizer(RowwiseAdagrad::new(1.0)).build()?;
        let output = tables.lookup(&Batch::one_hot(1, &rig.vector(&[1, 1])?))?;
        assert_eq!(output.read()?, [0.0, -65_504.0, 2.0, 0.0, f32::MIN, 2.0]);
        assert_eq!(tables.read_state("single", [1], Moment::Second)?, [f32::MAX]);
    }
    Ok(())
}

fn rates(tables: &Tables) -> hotrow::Result<[f32; 2]> {
    Ok([tables.table_learning_rate("user")?, tables.table_learning_rate("item")?])
}

fn a_store_of_version_2_opens(rig: &Rig) -> Outcome {
    let store = unpack_store(rig, STORE_2)?;
    for placement in ALL_PLACEMENTS {
        let builder = over_store(rig, &store, 100).seed(3).table(Table::new("worn", 5, 2).placement(Disk));
        let mut tables = declare(builder, placement)?;
        check(&mut tables)?;
        assert_eq!(rates(&tables)?, [0.25, 0.1]);
        assert_error(tables.read_rows("worn", [2]), Io, &["damaged"]);
        assert_eq!(Vec::from_iter(tables.lost_rows("worn")?.into_iter().flatten()), [2]);
        tables.flush()?;
    }
    Ok(())
}

fn a_checkpoint_of_each_version_loads(rig: &Rig) -> Outcome {
    let path = rig.folder()?.join("checkpoint");
    for checkpoint in [CHECKPOINT, CHECKPOINT_2] {
        fs::write(&path, checkpoint)?;
        for placement in ALL_PLACEMENTS {
            let mut tables = declare(tiny_caches(rig, placement)?, placement)?;
            tables.load(&path)?;
            check(&mut tables)?;
            assert_eq!(rates(&tables)?, [0.25, 0.1]);
        }
        // In the file, this table has no rate of its own and follows the optimizer's.
        let item = Table::new("item", 9, 4).learning_rate(0.0);
        let user = Table::new("user", 6, 3).precision(Precision::F16).initial_bound(0.5);
        let mut frozen = rig.builder().table(user).table(item).optimizer(Adam::partial_rowwise(1.0)).build()?;
        frozen.load(&path)?;
        assert_eq!(rates(&frozen)?, [0.25, 0.0]);
    }
    Ok(())
}

fn flipped(bytes: &[u8], offset: usize) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    bytes[offset] ^= 1 << (offset % 8);
    bytes
}

fn replaced(bytes: &[u8], old: &str, new: &str) -> Vec<u8> {
    let start = bytes.windows(old.len()).position(|window| window == old.as_bytes()).expect(old);
    [&bytes[..start], new.as_bytes(), &bytes[start + old.len()..]].concat()
}

/// Rows are checked when they are read, some are hidden by newer ones, and an index can be done without.
/// But no damage may give a wrong row.
fn a_damaged_store_is_refused(rig: &Rig) -> Outcome {
    let store = unpack_store(rig, STORE)?;
    let open = || rig.watched.without_guards(|| declare(over_store(rig, &store, 0), Disk));
    let mut lost_rows = 0;
    for &(name, bytes) in STORE {
        let (path, is_rows) = (store.join(name), name.contains("tables"));
        fs::remove_file(&path)?;
        assert_error(open(), InvalidInput, &["damaged", "missing"]);
        for length in [0, 1, bytes.len() / 2, bytes.len() - 1] {
            fs::write(&path, &bytes[..length])?;
            assert_error(open(), InvalidInput, &["damaged"]);
        }
        for offset in (0..bytes.len()).step_by(if is_rows { 3 } else { 7 }) {
            let is_checked_at_once = !is_rows || offset + 512 >= bytes.len();
            fs::write(&path, flipped(bytes, offset))?;
            let opened =
                open().inspect_err(|error| assert_eq!(error.kind(), InvalidInput, "{name} at {offset}: {error}"));
            assert!(opened.is_err() || !is_checked_at_once, "{name} at {offset}");
            if let Err(error) = opened.and_then(|mut tables| rig.watched.without_guards(|| check(&mut tables))) {
                let text = error.to_string();
                assert!([InvalidInput, Io].contains(&error.kind()), "{name} at {offset}: {text}");
                assert!(text.contains("damaged") || text.contains("version"), "{name} at {offset}: {text}");
                lost_rows += usize::from(text.contains("is lost"));
            }
        }
        fs::write(&path, bytes)?;
    }
    assert!(lost_rows > 50, "{lost_rows}");
    let (name, manifest) = STORE[0];
    fs::write(store.join(name), replaced(manifest, "hotrow.store 1", "hotrow.store 5"))?;
    assert_error(open(), InvalidInput, &["version 5, and this release reads 1 to 4"]);
    fs::write(store.join(name), manifest)?;
    Ok(check(&mut open()?)?)
}

fn a_damaged_checkpoint_is_refused(rig: &Rig) -> Outcome {
    let (path, store) = (rig.folder()?.join("checkpoint"), rig.folder()?);
    for (builder, placement) in [(over_store(rig, &store, 100), Disk), (rig.builder(), Placement::Device)] {
        let mut tables = declare(builder, placement)?;
        tables.write_rows("item", 0..9, &[3.0; 36])?;
        tables.flush()?;
        let mut refuses = |bytes: &[u8], says: &str| -> Outcome {
            fs::write(&path, bytes)?;
            assert_error(tables.load(&path), InvalidInput, &["cannot load", says]);
            Ok(())
        };
        for offset in 0..CHECKPOINT.len() {
            refuses(&CHECKPOINT[..offset], "damaged")?;
            refuses(&flipped(CHECKPOINT, offset), "")?;
        }
        refuses(&[CHECKPOINT, &[0]].concat(), "damaged")?;
        refuses(
            &replaced(CHECKPOINT, r#"checkpoint":"1""#, r#"checkpoint":"5""#),
            "version 5, and this release reads 1 to 4",
        )?;
        assert_eq!((tables.read_rows("item", 0..9)?, tables.steps()?), (vec![3.0; 36], 0));
    }
    assert_eq!(declare(over_store(rig, &store, 0), Disk)?.read_rows("item", 0..9)?, [3.0; 36]);
    Ok(())
}
