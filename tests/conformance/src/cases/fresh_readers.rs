//! Readers that take change files and checkpoints while they answer requests.

use std::{
    fs,
    path::Path,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use fastrand::Rng;
use hotrow::{
    BackendKind,
    ErrorKind::{InvalidInput, OutOfMemory},
    Placement::{self, Device, Disk, Host},
    Precision::{F32, Int4, Int8},
    Reader, Request, Table, Tables, internals,
};

use super::{
    ALL_PLACEMENTS, assert_error, cases,
    changes::{ROWS, change, paths, trainer},
    pattern, patterned,
};
use crate::{Outcome, target::Rig};

cases! {
    each_lookup_sees_one_version_across_change_files as Long,
    a_reader_of_a_store_takes_change_files,
    changes_and_checkpoints_leave_the_cache_warm
        if |traits| traits.direct && traits.kind != BackendKind::Cpu && !traits.small_bindings,
    a_refresh_leaves_the_l2_cache_warm if |traits| traits.is_the_cpu(),
    a_reader_catches_up_with_a_folder,
    files_applied_together_give_the_last_version,
    changes_that_do_not_fit_leave_the_reader_as_it_was,
    changes_that_cannot_be_written_yet_are_served_from_their_patch if |traits| !traits.small_bindings,
    requests_for_new_keys_evict_none_from_a_full_table if |traits| !traits.small_bindings,
}

const FILES: usize = 8;

fn settings(rig: &Rig, placement: Placement) -> hotrow::ReaderBuilder {
    rig.reader().placement(placement).cache_bytes(4000).host_cache_bytes(2000)
}

fn each_lookup_sees_one_version_across_change_files(rig: &Rig) -> Outcome {
    let (rng, folder, mut trained) = (&mut Rng::with_seed(94), rig.folder()?, trainer(rig, Device)?);
    let keys = -60..ROWS as i64 - 60;
    let ids = Vec::from_iter((0..ROWS as i64).chain(0..ROWS as i64).chain(keys.clone()).chain(keys));
    let (request, path) =
        (Request::one_hot(ROWS as usize, &ids), |kind: &str, number| folder.join(format!("{kind}-{number}")));
    for number in 0..=FILES {
        change(rig, &mut trained, rng, number as i64)?;
        // Every file then changes the first row that a request reads, and the last.
        trained.write_rows("a", [0], &pattern(0, [number as u64], 8, 0.0))?;
        trained.write_rows("full", [ROWS - 61], &pattern(0, [number as u64], 8, 0.0))?;
        (number > 0).then(|| trained.save_changes(path("changes", number))).transpose()?;
        trained.save(path("model", number))?;
    }
    for (placement, precision) in [(Device, Int8), (Host, Int4), (Disk, Int8), (Host, F32)] {
        let of_version = |number| rig.reader().precision(precision).open(path("model", number))?.lookup(&request);
        let versions = (0..=FILES).map(of_version).collect::<hotrow::Result<Vec<_>>>()?;
        let reader = settings(rig, placement).precision(precision).open(path("model", 0))?;
        let (applied, answered, is_over) = (AtomicUsize::new(0), AtomicUsize::new(0), AtomicBool::new(false));
        let ask = || {
            let mut last = 0;
            while !is_over.load(Relaxed) {
                let (least, values) = (applied.load(Relaxed).max(last), reader.lookup(&request).unwrap());
                let seen = versions.iter().position(|version| *version == values);
                last = seen
                    .filter(|&seen| seen >= least)
                    .unwrap_or_else(|| panic!("{placement:?}: {seen:?} after {least}"));
                answered.fetch_add(1, Relaxed);
            }
        };
        std::thread::scope(|scope| {
            let askers = [scope.spawn(ask), scope.spawn(ask)];
            let outcome = (1..=FILES).try_for_each(|number| {
                let before = answered.load(Relaxed);
                reader.load_changes(path("changes", number))?;
                applied.store(number, Relaxed);
                while answered.load(Relaxed) < before + 3 && !askers.iter().any(|asker| asker.is_finished()) {
                    std::thread::yield_now();
                }
                hotrow::Result::Ok(())
            });
            is_over.store(true, Relaxed);
            outcome
        })?;
        assert!(reader.lookup(&request)? == versions[FILES] && reader.steps() == trained.steps()?);
        assert_eq!(reader.stats()?.tables[3].keys.map(|keys| keys.keys), Some(trained.keys("full")?.len() as u64));
    }
    Ok(())
}

fn a_reader_of_a_store_takes_change_files(rig: &Rig) -> Outcome {
    let (store, [model, path]) = (rig.folder()?, paths(rig)?);
    let mut trained = patterned(super::over_store(rig, &store, 8), Disk, &[(50, 4)])?;
    let request = Request::one_hot(2, &[7, 8]);
    for placement in ALL_PLACEMENTS {
        trained.write_rows("t0", [7], &[1.0; 4])?;
        trained.save(&model).and_then(|()| trained.flush())?;
        let reader = settings(rig, placement).open(&store)?;
        assert_eq!(reader.lookup(&request)?, trained.read_rows("t0", [7, 8])?);
        // This flush is between two files, so the reader comes to be ahead of it.
        trained.write_rows("t0", [7], &[2.0; 4]).and_then(|()| trained.flush())?;
        trained.write_rows("t0", [7], &[3.0; 4]).and_then(|()| trained.save_changes(&path))?;
        reader.load_changes(&path)?;
        assert_eq!((reader.refresh()?, reader.lookup(&request)?), (false, trained.read_rows("t0", [7, 8])?));
    }
    Ok(())
}

/// A numbered table and a keyed one with the same rows, saved at `path`, and a request for some of each.
fn hot_rows(rig: &Rig, path: &Path) -> Outcome<(Tables, Vec<i64>)> {
    let mut trained = rig.builder().table(Table::new("t", 2000, 4)).table(Table::keyed("k", 4)).build()?;
    ["t", "k"].into_iter().try_for_each(|name| trained.write_rows(name, 0..2000, &pattern(0, 0..2000, 4, 0.0)))?;
    trained.save(path)?;
    Ok((trained, Vec::from_iter((1000..1020).chain(1500..1520))))
}

fn changes_and_checkpoints_leave_the_cache_warm(rig: &Rig) -> Outcome {
    let [model, changes] = paths(rig)?;
    for placement in [Host, Disk] {
        let (mut trained, ids) = hot_rows(rig, &model)?;
        let reader = rig.reader().placement(placement).cache_bytes(1 << 20).open(&model)?;
        let misses_of = |change: f32| -> Outcome<u64> {
            let before = reader.cache_stats()?;
            let values = internals::learn_from(&reader, &Request::one_hot(20, &ids))?;
            assert_eq!([&values[..4], &values[4..8]].concat(), pattern(0, [1000, 1500], 4, change));
            let after = reader.cache_stats()?;
            assert!(after.hits + after.misses > before.hits + before.misses);
            Ok(after.misses - before.misses)
        };
        assert!(misses_of(0.0)? > 0 && misses_of(0.0).and(misses_of(0.0))? == 0);
        // The new keys come first in a checkpoint, so the others get new places.
        let mut write = |change: f32, new: std::ops::Range<u64>| {
            trained.write_rows("k", new.clone().map(|key| !key), &pattern(0, new, 4, 0.0))?;
            ["t", "k"]
                .into_iter()
                .try_for_each(|name| trained.write_rows(name, 0..2000, &pattern(0, 0..2000, 4, change)))?;
            if change == 1.0 { trained.save_changes(&changes) } else { trained.save(&model) }
        };
        write(1.0, 0..3000).and_then(|()| reader.load_changes(&changes))?;
        assert_eq!(misses_of(1.0)?, 0, "{placement:?}");
        assert!(write(2.0, 3000..3100).and_then(|()| reader.refresh())?);
        assert_eq!(misses_of(2.0)?, 0, "{placement:?}");
    }
    Ok(())
}

fn a_refresh_leaves_the_l2_cache_warm(rig: &Rig) -> Outcome {
    let model = rig.folder()?.join("model");
    let ((mut trained, ids), reader) = (hot_rows(rig, &model)?, rig.reader().placement(Disk).open(&model)?);
    let request = Request::one_hot(20, &ids);
    reader.lookup(&request)?;
    trained.write_rows("k", [!5], &[1.0; 4]).and_then(|()| trained.save(&model))?;
    assert!(reader.refresh()?);
    let before = reader.stats()?.store;
    reader.lookup(&request)?;
    assert_eq!(
        [reader.stats()?.store.disk_reads - before.disk_reads, reader.stats()?.store.host_hits - before.host_hits],
        [0, 40]
    );
    Ok(())
}

fn a_reader_catches_up_with_a_folder(rig: &Rig) -> Outcome {
    let (folder, mut trained) = (rig.folder()?, patterned(rig.builder(), Device, &[(20, 1)])?);
    let path = |name: &dyn std::fmt::Display| folder.join(format!("{name}.safetensors"));
    let mut publish = |number: u64, is_whole: bool| {
        trained.write_rows("t0", [0], &[number as f32])?;
        if is_whole { trained.save(path(&"model")) } else { trained.save_changes(path(&number)) }
    };
    publish(0, true)?;
    let reader = Reader::open(&rig.device, path(&"model"))?;
    let served = || reader.lookup(&Request::one_hot(1, &[0])).unwrap()[0];
    (1..=12).try_for_each(|number| publish(number, false))?;
    fs::write(folder.join("notes.txt"), "not a file of tables")?;
    fs::rename(path(&11), path(&".11"))?;
    assert_error(reader.catch_up(&folder), InvalidInput, &["12.safetensors", "need number 11 first"]);
    fs::write(path(&11), &fs::read(path(&".11"))?[..100])?;
    assert_error(reader.catch_up(&folder), InvalidInput, &["11.safetensors", "damaged"]);
    assert_eq!(served(), 10.0);
    fs::rename(path(&".11"), path(&11))?;
    assert_eq!(
        (reader.catch_up(&folder)?, reader.catch_up(&folder)?, reader.refresh()?, served()),
        (2, 0, false, 12.0)
    );
    // It takes the checkpoint of a new run by itself.
    publish(13, true).and_then(|()| publish(14, false))?;
    assert_eq!((reader.catch_up(&folder)?, served(), reader.refresh()?), (1, 14.0, false));
    // A checkpoint that is level with a file has nothing new, then or later.
    trained.save(path(&"model"))?;
    assert!(!reader.refresh()?);
    trained.write_rows("t0", [0], &[15.0]).and_then(|()| trained.save_changes(path(&15)))?;
    assert_eq!((reader.catch_up(&folder)?, reader.refresh()?, served()), (1, false, 15.0));

    // After a crash the trainer resumes from that checkpoint, and has lost file 15.
    trained.load(path(&"model"))?;
    trained.write_rows("t0", [1], &[16.0]).and_then(|()| trained.save_changes(path(&16)))?;
    assert_error(reader.catch_up(&folder), InvalidInput, &["16.safetensors", "as after a crash"]);
    trained.save(path(&"model")).and_then(|()| Ok(fs::remove_file(path(&15))?))?;
    assert_eq!((reader.catch_up(&folder)?, reader.lookup(&Request::one_hot(2, &[0, 1]))?), (0, vec![14.0, 16.0]));
    Ok(())
}

fn files_applied_together_give_the_last_version(rig: &Rig) -> Outcome {
    let (rng, folder, [model, last]) = (&mut Rng::with_seed(7), rig.folder()?, paths(rig)?);
    let mut trained = trainer(rig, Device)?;
    change(rig, &mut trained, rng, 0).and_then(|()| Ok(trained.save(&model)?))?;
    for number in 0..12 {
        // Keys go and come back.
        change(rig, &mut trained, rng, number % 3 * 4)?;
        trained.save_changes(folder.join(format!("{number}.safetensors")))?;
    }
    trained.save(&last)?;
    let ids = [0..ROWS as i64, 0..ROWS as i64, -60..ROWS as i64 - 60, -60..ROWS as i64 - 60].into_iter().flatten();
    let ids = Vec::from_iter(ids);
    let request = Request::one_hot(ROWS as usize, &ids);
    for placement in ALL_PLACEMENTS {
        let reader = settings(rig, placement).open(&model)?;
        assert_eq!(reader.catch_up(&folder)?, 12);
        assert!(reader.lookup(&request)? == rig.reader().open(&last)?.lookup(&request)?, "{placement:?}");
        assert_eq!(reader.edit(|tables| tables.keys("aging"))?, trained.keys("aging")?);
    }
    Ok(())
}

fn changes_that_do_not_fit_leave_the_reader_as_it_was(rig: &Rig) -> Outcome {
    let [model, changes] = paths(rig)?;
    let (mut trained, ids) = hot_rows(rig, &model)?;
    let (reader, request) = (rig.reader().placement(Device).precision(Int8).open(&model)?, Request::one_hot(20, &ids));
    let before = reader.lookup(&request)?;
    trained.write_rows("k", 1500..2600, &pattern(0, 1500..2600, 4, 1.0))?;
    trained.save_changes(&changes)?;
    *rig.watched.most_device_bytes.lock() = Some(20_000);
    assert_error(reader.load_changes(&changes), OutOfMemory, &[]);
    *rig.watched.most_device_bytes.lock() = None;
    assert_eq!(reader.lookup(&request)?, before);
    reader.load_changes(&changes)?;
    let after = reader.lookup(&request)?;
    trained.write_rows("k", [1500], &[0.0; 4])?;
    trained.write_rows("t", [1999], &[1e30; 4]).and_then(|()| trained.save_changes(&changes))?;
    assert_error(reader.load_changes(&changes), InvalidInput, &["row 1999 of table \"t\"", "Int8"]);
    assert!(after != before && reader.lookup(&request)? == after);
    Ok(())
}

fn changes_that_cannot_be_written_yet_are_served_from_their_patch(rig: &Rig) -> Outcome {
    let [model, changes] = paths(rig)?;
    let tables = [
        Table::new("a", 900, 16),
        Table::new("b", 900, 3),
        Table::new("c", 900, 16),
        Table::keyed("k", 16).expire_after(1),
    ];
    let mut trained = tables
        .into_iter()
        .fold(rig.builder(), hotrow::TablesBuilder::table)
        .optimizer(hotrow::Sgd::new(1.0))
        .build()?;
    trained.write_rows("k", [1, 2, 3], &pattern(3, [1, 2, 3], 16, 0.0)).and_then(|()| trained.save(&model))?;
    for (number, (name, width)) in [("a", 16), ("b", 3), ("c", 16)].into_iter().enumerate() {
        trained.write_rows(name, 2..900, &pattern(number, 2..900, width, 0.5))?;
    }
    super::train(rig, &mut trained, &hotrow::Batch::one_hot(1, &rig.vector(&[3; 4])?))?;
    trained.save_changes(&changes)?;
    let ids = [[1, 2, 3, 4, 899]; 4].concat();
    let expected = trained.lookup(&hotrow::Batch::one_hot(5, &rig.vector(&ids)?))?.read()?;
    for placement in ALL_PLACEMENTS {
        let reader = settings(rig, placement).open(&model)?;
        // The rows of "a" then find no room on their way into their table.
        *rig.watched.most_device_bytes.lock() = Some(50_000);
        reader.load_changes(&changes)?;
        assert_error(reader.edit(|_| Ok(())), OutOfMemory, &[]);
        *rig.watched.most_device_bytes.lock() = None;
        assert_eq!(reader.lookup(&Request::one_hot(5, &ids))?, expected, "{placement:?}");
        assert_eq!(reader.edit(|tables| tables.read_rows("c", 0..900))?, trained.read_rows("c", 0..900)?);
        assert_eq!(reader.lookup(&Request::one_hot(5, &ids))?, expected, "{placement:?}");
    }
    Ok(())
}

/// Requests may write a file's new keys before its removed ones have gone.
fn requests_for_new_keys_evict_none_from_a_full_table(rig: &Rig) -> Outcome {
    let ([model, changes], keys) = (paths(rig)?, Vec::from_iter((0..10).chain(20..30)));
    let declare = |builder: hotrow::TablesBuilder, placement, keyed: Table| {
        builder.table(Table::new("a", 900, 16).placement(placement)).table(keyed.placement(placement))
    };
    let builder = declare(rig.builder(), Device, Table::keyed("k", 4).expire_after(2));
    let mut trained = builder.optimizer(hotrow::Sgd::new(1.0)).build()?;
    trained.write_rows("k", 0..20, &pattern(1, 0..20, 4, 0.0)).and_then(|()| trained.save(&model))?;
    trained.write_rows("a", 0..900, &pattern(0, 0..900, 16, 0.5))?;
    let batch = hotrow::Batch::one_hot(20, &rig.vector(&keys.repeat(2))?);
    (0..2).try_for_each(|_| super::train(rig, &mut trained, &batch).map(drop))?;
    trained.save_changes(&changes)?;
    assert_eq!(trained.keys("k")?, keys);
    let expected = trained.lookup(&batch)?.read()?;
    for placement in ALL_PLACEMENTS {
        let builder = declare(
            super::tiny_caches(rig, placement)?,
            placement,
            Table::keyed("k", 4).max_keys(20).expected_keys(100),
        );
        let reader = builder.build_reader()?;
        reader.edit(|tables| tables.load(&model))?;
        // The rows of "a" find no room on their way into their table, which holds back the keys behind them.
        *rig.watched.most_device_bytes.lock() = Some(50_000);
        reader.load_changes(&changes)?;
        assert_error(reader.edit(|_| Ok(())), OutOfMemory, &[]);
        *rig.watched.most_device_bytes.lock() = None;
        for (keys, expected) in keys.chunks(10).zip(expected.chunks(10 * 20)) {
            let ([first, again], request) = (&mut [0; 2], keys.repeat(2));
            for waits in [&mut *first, &mut *again] {
                let before = rig.device.counters().waits;
                assert_eq!(reader.lookup(&Request::one_hot(10, &request))?, expected, "{placement:?}");
                *waits = rig.device.counters().waits - before;
            }
            // Writing the rows adds no wait to the first request.
            assert!(placement != Device || first == again || hotrow_backend::is_debugging(), "{first} and {again}");
        }
        assert_eq!(reader.edit(|tables| tables.keys("k"))?, keys, "{placement:?}");
    }
    Ok(())
}
