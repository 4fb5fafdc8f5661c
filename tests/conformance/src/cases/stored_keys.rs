//! Keyed tables in checkpoints and stores. The checked-in files never change: every release must open them.

use std::{fs, path::Path};

use hotrow::{
    ErrorKind::{InvalidInput, Io},
    Moment,
    Placement::{self, Device, Disk, Host},
    RowwiseAdagrad, Table, Tables, TablesBuilder,
};
use safetensors::SafeTensors;

use super::{
    ALL_PLACEMENTS, assert_error, cases,
    keys::{counts, keyed, singles},
    lost_rows::damage,
    over_store,
    stored_files::{Files, files, unpack_store},
    train,
};
use crate::{
    Outcome,
    target::{Rig, Traits},
};

cases! {
    a_checkpoint_and_a_store_of_version_3_open,
    a_save_with_batches_in_flight_has_one_step,
    a_revert_takes_the_keys_back,
    a_key_that_has_expired_stays_gone,
    a_stream_of_keys_takes_flat_space_on_disk if Traits::is_the_cpu,
    the_greatest_key_is_listed_when_it_is_lost if Traits::is_the_cpu,
    a_lost_row_of_a_key_is_listed_and_mended if Traits::is_the_cpu,
    a_file_of_another_kind_of_table_is_refused if Traits::is_the_cpu,
}

pub const STORE_3: Files = files!("store-3", "hotrow-flush-1": "manifest", "current", "v1", "tables/0");
pub const CHECKPOINT_3: &[u8] = include_bytes!("../../files/checkpoint-3.safetensors");

fn declare(builder: TablesBuilder, [one, other]: [Placement; 2]) -> hotrow::Result<Tables> {
    let table = Table::keyed("t", 2).admit_after(3).expire_after(4).initial_bound(0.0).placement(one);
    builder.table(table).table(Table::keyed("u", 2).placement(other)).optimizer(RowwiseAdagrad::new(1.0)).build()
}

/// One step in which table "t" has these keys.
fn step(rig: &Rig, tables: &mut Tables, keys: &[i64]) -> Outcome {
    train(rig, tables, &rig.batch(1, keys, &[0, keys.len() as i64, keys.len() as i64])?).map(drop)
}

/// Leaves key -1 with an age of 2, and key 5 waiting with a count of 2.
fn fill(rig: &Rig, tables: &mut Tables) -> Outcome {
    step(rig, tables, &[-1, -1, -1, 9])?;
    step(rig, tables, &[5])?;
    tables.write_rows("t", [1 << 63], &[1.0, 2.0])?;
    tables.write_state("t", [1 << 63], Moment::Second, &[3.0])?;
    tables.write_rows("u", [u64::MAX], &[4.0, 5.0])?;
    step(rig, tables, &[5])
}

/// Checks that the tables are as [`fill`] leaves them, and goes on to see their counts and ages.
fn check(rig: &Rig, tables: &mut Tables) -> Outcome {
    assert_eq!(
        (tables.keys("t")?, tables.keys("u")?, &counts(tables)?[..2]),
        (vec![i64::MIN, -1], vec![-1], &[2, 2][..])
    );
    assert_eq!([tables.read_rows("t", [1 << 63])?, tables.read_rows("u", [u64::MAX])?], [[1.0, 2.0], [4.0, 5.0]]);
    assert_eq!((tables.read_state("t", [1 << 63, u64::MAX], Moment::Second)?, tables.steps()?), (vec![3.0, 0.0], 3));
    for expected in [&[i64::MIN, -1, 5][..], &[i64::MIN, 5], &[5]] {
        step(rig, tables, &[5])?;
        assert_eq!(tables.keys("t")?, expected);
    }
    Ok(())
}

fn a_checkpoint_and_a_store_of_version_3_open(rig: &Rig) -> Outcome {
    let checkpoint = rig.folder()?.join("checkpoint");
    fs::write(&checkpoint, CHECKPOINT_3)?;
    for placements in [[Device; 2], [Host, Disk], [Disk; 2]] {
        let mut loaded = declare(over_store(rig, &rig.folder()?, 4), placements)?;
        step(rig, &mut loaded, &[77, 77, 77, 78])?;
        loaded.load(&checkpoint)?;
        check(rig, &mut loaded)?;
        // The store's two tables share a pool, so some of these placements split it. The last opening joins it again.
        let store = unpack_store(rig, STORE_3)?;
        let mut opened = declare(over_store(rig, &store, 4), placements)?;
        check(rig, &mut opened)?;
        opened.revert()?;
        opened.set_steps(3)?;
        opened.close()?;
        check(rig, &mut declare(over_store(rig, &store, 4), [Host; 2])?)?;
    }
    Ok(())
}

/// A checkpoint's tensors and metadata, less its position and the checksums that cover that.
fn all_but_position(path: &std::path::Path) -> Outcome<impl PartialEq + use<>> {
    let bytes = fs::read(path)?;
    let mut metadata = SafeTensors::read_metadata(&bytes)?.1.metadata().clone().ok_or("no metadata")?;
    metadata.remove("hotrow.position");
    let tensors = SafeTensors::deserialize(&bytes)?.tensors().into_iter().filter(|(name, _)| name != "hotrow.crc32");
    let tensors = tensors.map(|(name, view)| (name, (view.dtype(), view.shape().to_vec(), view.data().to_vec())));
    Ok((metadata, std::collections::BTreeMap::from_iter(tensors)))
}

fn a_save_with_batches_in_flight_has_one_step(rig: &Rig) -> Outcome {
    let (expected, mut still) = (rig.folder()?.join("checkpoint"), declare(rig.builder(), [Device; 2])?);
    fs::write(&expected, CHECKPOINT_3)?;
    still.load(&expected)?;
    still.save(&expected)?;
    for placement in ALL_PLACEMENTS {
        let (store, checkpoint) = (rig.folder()?, rig.folder()?.join("checkpoint"));
        let mut tables = declare(over_store(rig, &store, 4), [placement; 2])?;
        let batch = rig.batch(1, &[5, 5, 5, 6, -1, 7], &[0, 5, 6])?;
        let (early, pending) = (tables.prefetch(&batch)?, tables.prefetch(&batch)?);
        fill(rig, &mut tables)?;
        tables.forward(&early)?.read()?;
        tables.accumulate(pending, &rig.ones(&[1, 4])?)?;
        tables.save(&checkpoint)?;
        tables.flush()?;
        assert!(all_but_position(&checkpoint)? == all_but_position(&expected)?, "{placement:?}");
        drop(early);
        assert_error(tables.revert(), InvalidInput, &["pending gradient"]);
        // The pending gradient outlives a load.
        tables.load(&checkpoint)?;
        tables.update()?;
        assert_eq!((tables.keys("t")?, tables.keys("u")?), (vec![i64::MIN, -1, 5], vec![-1, 7]));
        tables.discard();
        check(rig, &mut declare(over_store(rig, &store, 4), [placement; 2])?)?;
    }
    Ok(())
}

fn a_revert_takes_the_keys_back(rig: &Rig) -> Outcome {
    for placement in ALL_PLACEMENTS {
        let mut tables = declare(over_store(rig, &rig.folder()?, 4), [placement; 2])?;
        step(rig, &mut tables, &[8, 8, 8])?;
        tables.revert()?;
        assert_eq!(counts(&mut tables)?[..2], [0, 0]);
        fill(rig, &mut tables)?;
        tables.flush()?;
        for first in 0..8 {
            step(rig, &mut tables, &Vec::from_iter((0..150).map(|key| 100 * first + key / 3)))?;
        }
        tables.revert()?;
        check(rig, &mut tables)?;
    }
    Ok(())
}

fn open(rig: &Rig, store: &Path, table: Table) -> hotrow::Result<Tables> {
    over_store(rig, store, 0).table(table.initial_bound(0.0)).optimizer(hotrow::Sgd::new(1.0)).build()
}

fn a_key_that_has_expired_stays_gone(rig: &Rig) -> Outcome {
    let store = rig.folder()?;
    let mut tables = open(rig, &store, Table::keyed("t", 1).expire_after(3))?;
    for key in 0..5 {
        train(rig, &mut tables, &singles(rig, [key])?)?;
        tables.flush()?;
    }
    drop(tables);
    assert_eq!(open(rig, &store, Table::keyed("t", 1))?.keys("t")?, [2, 3, 4]);
    assert_eq!(open(rig, &store, Table::keyed("t", 1).max_keys(2))?.keys("t")?, [3, 4]);
    Ok(())
}

fn a_stream_of_keys_takes_flat_space_on_disk(rig: &Rig) -> Outcome {
    fn bytes_in(path: &Path) -> std::io::Result<u64> {
        if path.is_dir() {
            path.read_dir()?.map(|entry| bytes_in(&entry?.path())).sum()
        } else {
            Ok(path.metadata()?.len())
        }
    }
    let (store, mut sizes) = (rig.folder()?, Vec::new());
    for round in 0..30 {
        let mut tables = open(rig, &store, Table::keyed("t", 64).expire_after(2).placement(Disk))?;
        for step in 10 * round..10 * (round + 1) {
            train(rig, &mut tables, &singles(rig, 500 * step..500 * (step + 1))?)?;
        }
        tables.close()?;
        sizes.push(bytes_in(&store)?);
    }
    let all_rows = 300 * 500 * 256;
    // The size rises until the files are merged, again and again.
    let [early, late] = [&sizes[..15], &sizes[15..]].map(|sizes| sizes.iter().copied().fold(0, u64::max));
    assert!(late < early + early / 100 && late < all_rows / 3, "{sizes:?}");
    Ok(())
}

fn a_lost_row_of_a_key_is_listed_and_mended(rig: &Rig) -> Outcome {
    let (store, table) = (rig.folder()?, |placement| Table::keyed("t", 4).placement(placement));
    let weights = |keys: &[u64]| Vec::from_iter(keys.iter().flat_map(|&key| [key as f32 + 0.5; 4]));
    let keys = Vec::from_iter((0..20_000).map(|key| 7 * key));
    open(rig, &store, table(Disk))?.write_rows("t", keys.clone(), &weights(&keys))?;
    damage(&store, &weights(&[70_000]))?;
    assert_error(open(rig, &store, table(Host)), Io, &["damaged", "`lost_rows`"]);
    let mut tables = open(rig, &store, table(Disk))?;
    assert_error(tables.read_rows("t", [70_000]), Io, &["damaged", "`lost_rows`"]);
    let lost = Vec::from_iter(tables.lost_rows("t")?.into_iter().flatten());
    assert!(lost.contains(&70_000) && lost.len() < 1000, "{} are lost", lost.len());
    tables.write_rows("t", [70_000], &weights(&[70_000]))?;
    tables.reset_lost_rows("t")?;
    // New keys take the lost rows' places, and have no use for what was there.
    (0..12).try_for_each(|step| train(rig, &mut tables, &singles(rig, -1000 * (step + 1)..-1000 * step)?).map(drop))?;
    tables.close()?;
    let kept = Vec::from_iter(keys.into_iter().filter(|&key| key == 70_000 || !lost.contains(&key)));
    let mut tables = open(rig, &store, table(Host))?;
    assert_eq!((tables.keys("t")?.len(), tables.read_rows("t", kept.clone())?), (kept.len() + 12_000, weights(&kept)));
    Ok(())
}

fn a_file_of_another_kind_of_table_is_refused(rig: &Rig) -> Outcome {
    let (folder, mut tables) = (rig.folder()?, keyed(rig, Device, |table| table)?);
    let mut fixed = open(rig, &folder.join("store"), Table::new("t", 3, 1))?;
    tables.write_rows("t", [6], &[1.5])?;
    tables.save(folder.join("keyed"))?;
    fixed.save(folder.join("fixed"))?;
    assert_error(fixed.load(folder.join("keyed")), InvalidInput, &["\"keyed\" there", "\"fixed\" here"]);
    assert_error(tables.load(folder.join("fixed")), InvalidInput, &["\"fixed\" there", "\"keyed\" here"]);
    fixed.flush()?;
    drop(fixed);
    assert_error(open(rig, &folder.join("store"), Table::keyed("t", 1)), InvalidInput, &["\"fixed\" there"]);

    let (mut tables, damaged) = (declare(rig.builder(), [Device; 2])?, folder.join("damaged"));
    fill(rig, &mut tables)?;
    for position in 0..CHECKPOINT_3.len() {
        let mut bytes = CHECKPOINT_3.to_vec();
        bytes[position] ^= 4;
        fs::write(&damaged, bytes)?;
        assert!(tables.load(&damaged).is_err(), "byte {position}");
    }
    check(rig, &mut tables)
}

fn the_greatest_key_is_listed_when_it_is_lost(rig: &Rig) -> Outcome {
    // A row this wide ends its block, so the second has one to itself.
    let (store, table) = (rig.folder()?, || Table::keyed("t", 2048).placement(Disk));
    open(rig, &store, table())?.write_rows("t", [1, u64::MAX], &[[0.5; 2048], [0.75; 2048]].concat())?;
    damage(&store, &[0.75; 2048])?;
    assert_eq!(Vec::from_iter(open(rig, &store, table())?.lost_rows("t")?.into_iter().flatten()), [u64::MAX]);
    Ok(())
}
