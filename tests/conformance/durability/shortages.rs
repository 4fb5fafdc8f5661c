//! Too few file descriptors, and too little disk.

use std::{
    collections::HashMap,
    fs::File,
    os::unix::fs::MetadataExt,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use hotrow::{BackendKind, Device, Placement, Reader, Request, Sgd, Table, Tables, internals};
use hotrow_store::disk::DiskTuning;

use crate::{
    Case, Outcome,
    calls::{self, Call},
    errors::copy_of,
    model::{History, Model},
};

pub const CASES: &[Case] = &[
    ("stores_share_one_budget_of_files", stores_share_one_budget_of_files),
    ("a_reader_makes_room_for_its_files", a_reader_makes_room_for_its_files),
    ("a_step_with_no_descriptor_costs_at_most_itself", a_step_with_no_descriptor_costs_at_most_itself),
    ("rewritten_rows_stay_within_three_times_their_size", rewritten_rows_stay_within_three_times_their_size),
    ("a_flush_with_no_room_to_merge_is_still_made", a_flush_with_no_room_to_merge_is_still_made),
    ("saving_elsewhere_works_on_a_full_disk", saving_elsewhere_works_on_a_full_disk),
];

const WIDTH: usize = 128;
/// The engine's write buffer, at a 128th of its usual size. The engine's files and levels shrink with it.
const BUFFER_BYTES: u64 = 256 << 10;

fn open(store: &Path) -> hotrow::Result<Tables> {
    let builder = Tables::builder(&Device::open(BackendKind::Cpu)?).store(store).cache_bytes(0).host_cache_bytes(0);
    let builder = builder.table(Table::new("t", 1 << 40, WIDTH).placement(Placement::Disk)).optimizer(Sgd::new(1.0));
    internals::disk_tuned(builder, DiskTuning { buffer_bytes: Some(BUFFER_BYTES as usize), ..Default::default() })
        .build()
}

fn write(tables: &mut Tables, ids: &[u64], value: u64) -> hotrow::Result<()> {
    tables.write_rows("t", ids.iter().copied(), &vec![value as f32; ids.len() * WIDTH])
}

/// Lowers the process's limit on open files, until it is dropped.
struct FileLimit(libc::rlimit);

impl FileLimit {
    fn of(files: u64) -> Self {
        let mut before = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: both pointers are to live limits.
        unsafe {
            assert_eq!(libc::getrlimit(libc::RLIMIT_NOFILE, &raw mut before), 0);
            assert_eq!(libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: files, ..before }), 0);
        }
        Self(before)
    }
}

impl Drop for FileLimit {
    fn drop(&mut self) {
        // SAFETY: the pointer is to a live `rlimit`.
        unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &self.0) };
    }
}

fn take_every_descriptor() -> Vec<File> {
    std::iter::from_fn(|| File::open("/dev/null").ok()).collect()
}

fn stores_share_one_budget_of_files() -> Outcome {
    const FLUSHES: u64 = 40;
    let (folder, _limit) = (tempfile::tempdir()?, FileLimit::of(256));
    let mut stores = (0..8).map(|store| open(&folder.path().join(store.to_string()))).collect::<Result<Vec<_>, _>>()?;
    let (free, expected) =
        (take_every_descriptor().len(), (0..FLUSHES).flat_map(|id| [id as f32; WIDTH]).collect::<Vec<_>>());
    for tables in &mut stores {
        (0..FLUSHES).try_for_each(|id| write(tables, &[id], id).and_then(|()| tables.flush()))?;
        assert!(tables.read_rows("t", 0..FLUSHES)? == expected);
        tables.save(folder.path().join("checkpoint"))?;
    }
    let taken = take_every_descriptor();
    assert!(free - taken.len() <= 256 / 4, "the stores hold {} files", free - taken.len());
    // The first store's files were closed for those of the later ones, which it now takes back.
    assert!(stores[0].read_rows("t", 0..FLUSHES)? == expected);
    Ok(())
}

fn a_reader_makes_room_for_its_files() -> Outcome {
    const ROWS: u64 = 40_000;
    let (folder, device) = (tempfile::tempdir()?, Device::open(BackendKind::Cpu)?);
    let builder = Tables::builder(&device).store(folder.path()).table(Table::new("t", ROWS, WIDTH));
    let tuning = DiskTuning { buffer_bytes: Some(BUFFER_BYTES as usize), ..Default::default() };
    let mut tables = internals::disk_tuned(builder, tuning).build()?;
    write(&mut tables, &Vec::from_iter(0..ROWS), 7)?;
    tables.close()?;
    let count_open = || std::fs::read_dir("/dev/fd").map(Iterator::count);
    let before = count_open()?;
    for (placement, held) in [(Placement::Disk, 33..1000), (Placement::Host, 0..1)] {
        let _limit = FileLimit::of(before as u64 + 16);
        let reader = Reader::builder(&device).placement(placement).open(folder.path())?;
        assert_eq!(reader.lookup(&Request::one_hot(1, &[ROWS as i64 - 1]))?, [7.0; WIDTH]);
        assert!(held.contains(&(count_open()? - before)), "{placement:?} holds {}", count_open()? - before);
    }
    Ok(())
}

fn a_step_with_no_descriptor_costs_at_most_itself() -> Outcome {
    let (folder, mut history, _limit) = (tempfile::tempdir()?, History::new()?, FileLimit::of(256));
    let mut model = Model::on_disk(folder.path())?;
    let mut failures = 0;
    for round in 1..=4 {
        // A limit of 0, because with any other a store could close one of its files and reuse the descriptor.
        let none = FileLimit::of(0);
        let steps = model.tables.steps()?;
        failures += [model.train(steps), model.tables.flush()].iter().filter(|outcome| outcome.is_err()).count();
        drop(none);
        // A failure in the background is reported by one later call, so each call gets a second try.
        while model.tables.steps().or_else(|_| model.tables.steps())? < 10 * round {
            let steps = model.tables.steps()?;
            model.train(steps).or_else(|_| model.train(steps))?;
        }
    }
    assert!(failures >= 4);
    model.tables.close()?;
    assert_eq!(history.of_store(folder.path())?, 40);
    Ok(())
}

/// The bytes in a folder, with hard links counted once.
fn bytes_in(folder: &Path) -> u64 {
    fn add(path: &Path, sizes: &mut HashMap<u64, u64>) {
        sizes.extend(path.metadata().ok().filter(|found| found.is_file()).map(|file| (file.ino(), file.len())));
        path.read_dir().into_iter().flatten().flatten().for_each(|entry| add(&entry.path(), sizes));
    }
    let mut sizes = HashMap::new();
    add(folder, &mut sizes);
    sizes.values().sum()
}

fn rewritten_rows_stay_within_three_times_their_size() -> Outcome {
    let mut rng = fastrand::Rng::with_seed(1);
    // The rows, and how many tenths of them are rewritten between flushes. 400 rows stand for 26 MB at the usual scale.
    for (rows, tenths) in [(400, 10), (400, 40), (1600, 10), (1600, 3), (1600, 7), (5000, 10)] {
        let (folder, peak) = (tempfile::tempdir()?, Arc::new(AtomicU64::new(0)));
        let (store, seen) = (folder.path().to_owned(), peak.clone());
        // Every file is synced once it is whole, and before any that it replaces is removed.
        let _hooked = calls::hook(folder.path(), move |call, _| {
            (call == Call::Sync).then(|| seen.fetch_max(bytes_in(&store), Relaxed));
            None
        });
        let (mut tables, mut ids) = (open(folder.path())?, Vec::from_iter(0..rows));
        for tenth in 0..100 {
            if tenth % 10 == 0 {
                rng.shuffle(&mut ids);
            }
            write(&mut tables, &ids[tenth % 10 * rows as usize / 10..][..rows as usize / 10], tenth as u64 / 10)?;
            if (tenth + 1) % tenths == 0 {
                tables.flush()?;
            }
        }
        assert!(tables.read_rows("t", 0..rows)?.iter().all(|&weight| weight == 9.0));
        let (peak, row_bytes) = (peak.load(Relaxed), rows * 4 * WIDTH as u64);
        println!("{rows} rows, {tenths} tenths a flush: {:.2} times their size", peak as f64 / row_bytes as f64);
        assert!(peak <= 3 * row_bytes + 2 * BUFFER_BYTES);
    }
    Ok(())
}

/// The disk has room for the old rows and the new, but not for a merge of the two.
fn a_flush_with_no_room_to_merge_is_still_made() -> Outcome {
    const ROW_BYTES: u64 = 400 * 4 * WIDTH as u64;
    let (folder, ids) = (tempfile::tempdir()?, Vec::from_iter(0..400));
    let (mut tables, store) = (open(folder.path())?, folder.path().to_owned());
    write(&mut tables, &ids, 1).and_then(|()| tables.flush())?;
    let is_full = move |call| call == Call::Write && bytes_in(&store) > ROW_BYTES * 5 / 2;
    let hooked = calls::hook(folder.path(), move |call, _| is_full(call).then_some(libc::ENOSPC));
    write(&mut tables, &ids, 2).and_then(|()| tables.close())?;
    drop(hooked);
    assert!((2 * ROW_BYTES..ROW_BYTES * 9 / 4).contains(&bytes_in(folder.path())));

    let mut tables = open(folder.path())?;
    write(&mut tables, &[0], 2).and_then(|()| tables.flush())?;
    assert!(bytes_in(folder.path()) < ROW_BYTES * 5 / 4, "it did not shrink once there was room");
    assert!(tables.read_rows("t", ids)?.iter().all(|&weight| weight == 2.0));
    Ok(())
}

fn saving_elsewhere_works_on_a_full_disk() -> Outcome {
    let (full, other, mut history) = (tempfile::tempdir()?, tempfile::tempdir()?, History::new()?);
    let (mut model, checkpoint) = (Model::on_disk(full.path())?, other.path().join("checkpoint"));
    (0..10).try_for_each(|steps| model.train(steps))?;
    model.tables.flush()?;
    let hooked = calls::hook(full.path(), |call, _| [Call::Write, Call::Name].contains(&call).then_some(libc::ENOSPC));
    let steps = (10..100).find(|&steps| model.train(steps).is_err()).ok_or("the disk never filled")?;
    for _ in 0..2 {
        model.tables.save(&checkpoint)?;
        assert_eq!(history.of_checkpoint(&checkpoint)?, steps);
        assert!(model.tables.flush().is_err());
    }
    drop(hooked);
    model.tables.flush()?;
    assert_eq!(history.of_store(copy_of(full.path())?.path())?, steps);
    Ok(())
}
