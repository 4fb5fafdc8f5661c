//! Readers of stores and checkpoints, and the files of quantized disk tables. The checked-in files never change.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use hotrow::{
    ErrorKind::{Interrupted, InvalidInput, Io},
    Placement::{Disk, Host},
    Pooling,
    Precision::{self, F16, Int4, Int8},
    Request, RowLayout, Sgd, Table, Tables,
};

use super::{
    ALL_PLACEMENTS, assert_error, cases, over_store, pattern, patterned,
    stored_files::{CHECKPOINT, CHECKPOINT_2, Files, STORE, STORE_2, STORE_WITH_NAN, files, unpack_store},
    stored_keys::{CHECKPOINT_3, STORE_3},
    train,
};
use crate::{
    Outcome,
    target::{Rig, Traits},
};

cases! {
    a_reader_opens_the_files_of_each_version,
    a_reader_shows_the_last_flush_of_a_live_trainer_and_writes_nothing,
    a_path_with_no_tables_is_an_error if Traits::is_the_cpu,
    opening_can_be_interrupted if Traits::is_the_cpu,
    a_lost_row_fails_only_its_own_requests,
    a_row_too_large_to_quantize_fails_only_its_own_requests,
    a_reader_may_choose_its_features_and_pooling,
    a_copy_of_a_vast_disk_table_follows_its_written_rows,
    a_checkpoint_and_a_store_of_version_4_open,
    the_scale_and_bias_may_come_last,
}

const STORE_4: Files = files!("store-4", "hotrow-flush-1": "manifest", "current", "v1", "tables/0");
const CHECKPOINT_4: &[u8] = include_bytes!("../../files/checkpoint-4.safetensors");
const VAST: u64 = 1 << 40;

fn checkpoint_of(rig: &Rig, bytes: &[u8]) -> Outcome<PathBuf> {
    let path = rig.folder()?.join("checkpoint");
    fs::write(&path, bytes)?;
    Ok(path)
}

fn a_reader_opens_the_files_of_each_version(rig: &Rig) -> Outcome {
    for placement in ALL_PLACEMENTS {
        let open = |path: PathBuf, [first, second]: [&str; 2]| {
            rig.reader().placement(placement).feature(first).feature(second).pooling(Pooling::Sum).open(path)
        };
        for path in [unpack_store(rig, STORE)?, checkpoint_of(rig, CHECKPOINT)?, checkpoint_of(rig, CHECKPOINT_2)?] {
            let reader = open(path, ["user", "item"])?;
            let unwritten = [-0.399_658_2, 0.361_572_27, -0.048_461_914];
            let expected =
                [pattern(0, [4], 3, 0.0), pattern(1, [8], 4, 0.0), unwritten.into(), pattern(1, [1], 4, 0.0)];
            assert_eq!((reader.lookup(&Request::one_hot(2, &[4, 5, 8, 1]))?, reader.steps()), (expected.concat(), 77));
        }
        let reader = open(unpack_store(rig, STORE_WITH_NAN)?, ["half", "single"])?;
        assert_eq!(reader.lookup(&Request::one_hot(1, &[1, 1]))?, [0.0, -65_504.0, 2.0, 0.0, f32::MIN, 2.0]);
        for path in [unpack_store(rig, STORE_3)?, checkpoint_of(rig, CHECKPOINT_3)?] {
            // Key 5 is waiting to be admitted, and key 6 was never seen.
            let values = open(path, ["t", "u"])?.lookup(&Request::one_hot(2, &[i64::MIN, 5, -1, 6]))?;
            assert_eq!(values, [1.0, 2.0, 4.0, 5.0, 0.0, 0.0, 0.0, 0.0]);
        }
    }
    Ok(())
}

/// Each file's size and time, and each folder's time, which changes with any file that comes or goes.
fn listing(folder: &Path) -> Outcome<BTreeMap<PathBuf, (u64, std::time::SystemTime)>> {
    let about = folder.metadata()?;
    let mut found = BTreeMap::from([(folder.into(), (about.len(), about.modified()?))]);
    for entry in about.is_dir().then(|| folder.read_dir()).transpose()?.into_iter().flatten() {
        found.extend(listing(&entry?.path())?);
    }
    Ok(found)
}

fn a_reader_shows_the_last_flush_of_a_live_trainer_and_writes_nothing(rig: &Rig) -> Outcome {
    for placement in ALL_PLACEMENTS {
        let (store, batch) = (rig.folder()?, rig.singles(0..40)?);
        let mut trainer = patterned(over_store(rig, &store, 8), Disk, &[(40, 4)])?;
        trainer.flush()?;
        train(rig, &mut trainer, &batch)?;
        let readers = [(); 2].map(|()| rig.reader().placement(placement).host_cache_bytes(0).open(&store));
        let ([following, staying], ids) = (readers.map(Result::unwrap), Vec::from_iter(0..40));
        let rows = |reader: &hotrow::Reader| reader.lookup(&Request::one_hot(40, &ids));
        assert_eq!((following.refresh()?, rows(&following)?), (false, pattern(0, 0..40, 4, 0.0)));
        for steps in 1..4 {
            trainer.flush()?;
            train(rig, &mut trainer, &batch)?;
            assert!(following.refresh()?);
            assert_eq!((following.steps(), rows(&following)?), (steps, pattern(0, 0..40, 4, -(steps as f32))));
        }
        // The trainer has long deleted this flush.
        assert_eq!((staying.steps(), rows(&staying)?), (0, pattern(0, 0..40, 4, 0.0)));
        trainer.close()?;
        let before = listing(&store)?;
        assert!(staying.refresh()?);
        assert_eq!(rows(&staying)?, pattern(0, 0..40, 4, -4.0));
        assert_error(staying.edit(Tables::flush), InvalidInput, &["reading only"]);
        drop((staying, following));
        assert_eq!(listing(&store)?, before);
    }
    Ok(())
}

fn a_path_with_no_tables_is_an_error(rig: &Rig) -> Outcome {
    let folder = rig.folder()?;
    assert_error(rig.reader().open(folder.join("stroe")), Io, &["cannot open", "stroe"]);
    assert_error(rig.reader().open(&folder), InvalidInput, &["cannot open", "flush"]);
    assert_eq!(folder.read_dir()?.count(), 0);
    assert_error(rig.reader().open(checkpoint_of(rig, b"id,weight")?), InvalidInput, &["cannot open"]);
    for offset in (0..CHECKPOINT_4.len()).step_by(5) {
        let mut bytes = CHECKPOINT_4.to_vec();
        bytes[offset] ^= 1 << (offset % 8);
        assert_error(rig.reader().open(checkpoint_of(rig, &bytes)?), InvalidInput, &["cannot open"]);
    }
    let mut large = rig.builder().table(Table::new("t", 2, 2)).build()?;
    large.write_rows("t", [1], &[0.0, 1e9])?;
    large.save(folder.join("large"))?;
    assert_error(rig.reader().precision(F16).open(folder.join("large")), InvalidInput, &["row 1", "\"t\"", "F16"]);
    Ok(())
}

fn opening_can_be_interrupted(rig: &Rig) -> Outcome {
    for path in [unpack_store(rig, STORE)?, checkpoint_of(rig, CHECKPOINT)?] {
        assert_error(rig.reader().placement(Host).interrupt_when(|| true).open(path), Interrupted, &["interrupted"]);
    }
    Ok(())
}

fn a_row_too_large_to_quantize_fails_only_its_own_requests(rig: &Rig) -> Outcome {
    let store = rig.folder()?;
    let mut tables = rig.builder().store(&store).table(Table::new("t", 9, 1)).build()?;
    tables.write_rows("t", [1, 2], &[1.0, 1e6])?;
    tables.close()?;
    let open = |placement| rig.reader().placement(placement).precision(Int8).open(&store);
    assert_error(open(Host), InvalidInput, &["row 2", "out of the range"]);
    let reader = open(Disk)?;
    assert_error(reader.lookup(&Request::one_hot(1, &[2])), Io, &["row 2", "out of the range"]);
    assert_eq!(reader.lookup(&Request::one_hot(1, &[1]))?, [1.0]);
    Ok(())
}

fn a_lost_row_fails_only_its_own_requests(rig: &Rig) -> Outcome {
    // The store does not record its features, which are then its tables by name: "item", "user" and "worn".
    let reader = rig.reader().placement(Disk).open(unpack_store(rig, STORE_2)?)?;
    assert_error(reader.lookup(&Request::one_hot(1, &[8, 4, 2])), Io, &["damaged"]);
    let values = reader.lookup(&Request::one_hot(1, &[8, 4, 1]))?;
    assert_eq!(values[..7], [pattern(1, [8], 4, 0.0), pattern(0, [4], 3, 0.0)].concat());
    Ok(())
}

fn a_reader_may_choose_its_features_and_pooling(rig: &Rig) -> Outcome {
    let path = rig.folder()?.join("checkpoint");
    patterned(rig.builder().pooling(Pooling::Mean), hotrow::Placement::Device, &[(5, 1), (5, 1)])?.save(&path)?;
    let request = Request::new(1, &[1, 2, 3], &[0, 2, 3]);
    assert_eq!(rig.reader().open(&path)?.lookup(&request)?, [15.0, 1030.0]);
    let chosen = rig.reader().pooling(Pooling::Sum).feature("t1").feature("t0").open(&path)?;
    assert_eq!(chosen.lookup(&request)?, [2030.0, 30.0]);
    assert_error(rig.reader().feature("t2").open(&path), InvalidInput, &["t2"]);
    Ok(())
}

fn vast(rig: &Rig, store: &Path, precision: Precision) -> hotrow::Result<Tables> {
    over_store(rig, store, 8).table(Table::new("t", VAST, 4).placement(Disk).precision(precision)).build()
}

/// A quantized copy of a vast table with two written rows, and the table.
fn quantized_copy(rig: &Rig, store: &Path) -> Outcome<[Tables; 2]> {
    let table = Table::new("trained", VAST, 4).placement(Disk).initial_bound(0.5);
    let mut trained = over_store(rig, &rig.folder()?, 8).table(table).seed(4).optimizer(Sgd::new(1.0)).build()?;
    trained.write_rows("trained", [3, VAST - 1], &[0.0, 1.0, 2.0, 255.0, 7.0, 7.0, 7.0, 7.0])?;
    let mut copy = vast(rig, store, Int8)?;
    copy.write_rows("t", [9], &[5.0; 4])?;
    copy.copy_table("t", &mut trained, "trained")?;
    Ok([copy, trained])
}

fn a_copy_of_a_vast_disk_table_follows_its_written_rows(rig: &Rig) -> Outcome {
    let (store, ids) = (rig.folder()?, [3, VAST - 1, 9, 1 << 35]);
    let [mut copy, mut trained] = quantized_copy(rig, &store)?;
    let mut small = rig.builder().table(Table::new("t", 4, 4).precision(Int8)).build()?;
    small.write_rows("t", 0..4, &trained.read_rows("trained", ids)?)?;
    let expected = small.read_rows("t", 0..4)?;
    assert_eq!(copy.lookup(&rig.singles(ids)?)?.read()?, expected);
    copy.close()?;
    assert!(
        listing(&store)?.iter().filter(|(path, _)| path.is_file()).map(|(_, (bytes, _))| bytes).sum::<u64>() < 20_000
    );
    assert_eq!(vast(rig, &store, Int8)?.read_rows("t", ids)?, expected);
    Ok(())
}

fn a_checkpoint_and_a_store_of_version_4_open(rig: &Rig) -> Outcome {
    // Row 9 was never written, and reads as the initial weights of the table that this one was copied from.
    const ROWS: [f32; 8] = [0.0, 1.0, 2.0, 255.0, -0.437_255_86, 0.358_938_22, -0.181_224_82, -0.193_714_14];
    let paths = [unpack_store(rig, STORE_4)?, checkpoint_of(rig, CHECKPOINT_4)?];
    let mut loaded = vast(rig, &rig.folder()?, Int8)?;
    loaded.load(&paths[1])?;
    for mut tables in [loaded, vast(rig, &paths[0], Int8)?] {
        assert_eq!(tables.read_rows("t", [3, 9])?, ROWS);
    }
    for path in paths {
        assert_eq!(rig.reader().open(path)?.lookup(&Request::one_hot(2, &[3, 9]))?, ROWS);
    }
    Ok(())
}

fn the_scale_and_bias_may_come_last(rig: &Rig) -> Outcome {
    // What PyTorch's `embedding_bag_4bit_prepack` makes of this row: the codes, a scale of 0.5 and a bias of -1.
    let (row, packed) = ([-1.0, 6.5, 0.0, 1.5], [0xf0, 0x52, 0x00, 0x38, 0x00, 0xbc]);
    let mut tables = rig.builder().table(Table::new("t", 2, 4).precision(Int4)).build()?;
    tables.import_rows("t", [1], &packed, RowLayout::scale_last(1))?;
    assert_eq!(tables.lookup(&rig.singles([1])?)?.read()?, row);
    assert_eq!(tables.export_rows("t", [1], RowLayout::scale_last(8))?, [&packed[..], &[0, 0]].concat());
    assert_eq!(tables.export_rows("t", [1], 1)?, [&packed[2..], &packed[..2]].concat());
    Ok(())
}
