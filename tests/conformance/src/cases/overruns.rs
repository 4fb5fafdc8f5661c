//! Caches whose kernels are told of less room than they need, as they would be if the host's arithmetic were wrong.

use std::{path::PathBuf, sync::Arc};

use hotrow::{
    ErrorKind::Device,
    Placement::{self, Disk, Host},
    Tables, TablesBuilder,
    internals::{self, Path, Tuning},
};
use hotrow_backend::{
    Backend, Buffer, Download, Kernel, Stream,
    kernel::{CollectDirty, Directory, MoveList, PlanCache},
    records::{DIRTY, Overflow, move_list_bytes},
};
use parking_lot::Mutex;

use super::{ROW_BYTES, assert_error, cases, declared, pattern, patterned, train};
use crate::{Outcome, target::Rig};

cases! {
    an_overrun_of_the_misses_ends_the_tables,
    an_overrun_of_the_victims_ends_the_tables,
    an_overrun_of_the_overflow_area_ends_the_tables,
    an_overrun_by_rows_already_in_the_overflow_area_ends_the_tables,
    an_overrun_in_a_flush_commits_nothing,
    an_overrun_by_an_unused_batch_stops_every_commit,
    an_overrun_by_an_unused_batch_is_heard_with_nothing_to_commit,
    an_overrun_refuses_the_batches_queued_behind_it,
    an_overrun_that_the_sizes_foretell_is_never_launched,
}

const ROWS: u64 = 200;
/// The cache is one set.
const WAYS: u64 = 16;
/// The batch that overruns. None of its rows is cached, and they take every way.
const BATCH: std::ops::Range<u64> = 100..140;
const MISSES: usize = 40;

#[derive(Clone, Copy)]
enum Capacity {
    Misses,
    Victims,
    OverflowArea,
}

impl Capacity {
    fn says(self) -> [&'static str; 2] {
        let name = match self {
            Self::Misses => "overran its list of misses",
            Self::Victims => "overran its list of victims",
            Self::OverflowArea => "overran its overflow area",
        };
        [name, "a bug in hotrow"]
    }
}

/// A buffer of which a kernel was told only the first `told_bytes`, and what the rest held before that kernel ran.
struct Shrunk {
    buffer: Buffer,
    told_bytes: usize,
    rest: Vec<u8>,
    /// If the buffer is a list, the count that it must be left with.
    count: Option<usize>,
}

fn read_when_idle(backend: &dyn Backend, buffer: &Buffer) -> Vec<u8> {
    let mut bytes = vec![0; buffer.bytes()];
    backend.wait(&backend.record(Stream::Plan).unwrap()).unwrap();
    backend.download(&mut [Download { buffer, offset: 0, into: &mut bytes }]).unwrap();
    bytes
}

/// Tells `kernel` that it has only `room` of a capacity, if it has that capacity.
fn shrink(backend: &dyn Backend, kernel: &mut Kernel, capacity: Capacity, room: usize) -> Option<Shrunk> {
    let shrink_list = |list: &mut MoveList| {
        list.capacity = room;
        (list.buffer.clone(), move_list_bytes(room), Some(room))
    };
    let (buffer, told_bytes, count) = match (kernel, capacity) {
        (Kernel::PlanCache(plan), Capacity::Misses) => shrink_list(&mut plan.misses),
        (Kernel::PlanCache(plan), Capacity::Victims) => shrink_list(&mut plan.victims),
        (Kernel::CollectDirty(collect), Capacity::Victims) => shrink_list(&mut collect.victims),
        // The tests that do this have no near entries.
        (Kernel::PlanCache(plan), Capacity::OverflowArea) => {
            Arc::make_mut(&mut plan.directory).overflow_entries = room as u32;
            (plan.directory.overflow.clone(), room * size_of::<Overflow>(), None)
        }
        _ => return None,
    };
    let rest = read_when_idle(backend, &buffer).split_off(told_bytes);
    Some(Shrunk { buffer, told_bytes, rest, count })
}

/// Runs `work`, in which the first kernel that has `capacity` is told of only `room`. It must fill that room, and
/// write nothing past it.
fn with_room(rig: &Rig, capacity: Capacity, room: usize, work: impl FnOnce() -> Outcome) -> Outcome {
    let shrunk = Arc::new(Mutex::new(None));
    let first = shrunk.clone();
    *rig.watched.change_kernel.lock() = Some(Box::new(move |backend, kernel| {
        let mut first = first.lock();
        *first = first.take().or_else(|| shrink(backend, kernel, capacity, room));
    }));
    let outcome = work();
    *rig.watched.change_kernel.lock() = None;
    outcome?;
    let Shrunk { buffer, told_bytes, rest, count } = shrunk.lock().take().ok_or("no kernel was shrunk")?;
    let bytes = read_when_idle(&*rig.watched, &buffer);
    assert!(bytes[told_bytes..] == rest, "a kernel wrote past the {room} that it had room for");
    assert!(count.is_none_or(|count| bytes[..4] == (count as u32).to_le_bytes()), "a list does not count {room} moves");
    Ok(())
}

/// A store whose last flush holds the pattern.
struct Stored<'a> {
    rig: &'a Rig,
    placement: Placement,
    capacity: Capacity,
    folder: PathBuf,
}

impl<'a> Stored<'a> {
    /// Its tables have since trained the rows below `dirty` for one step.
    fn new(rig: &'a Rig, placement: Placement, capacity: Capacity, dirty: u64) -> Outcome<(Self, Tables)> {
        let stored = Self { rig, placement, capacity, folder: rig.folder()? };
        let mut tables = patterned(stored.builder(), placement, &[(ROWS, 4)])?;
        tables.flush()?;
        train(rig, &mut tables, &rig.singles(0..dirty)?)?.read()?;
        Ok((stored, tables))
    }

    fn builder(&self) -> TablesBuilder {
        // Every victim is to be listed, so none may swap, or be used at home.
        let (path, near_overflow_rows) = match self.capacity {
            Capacity::Misses => (None, ROWS),
            Capacity::Victims => (Some(Path::Direct), ROWS),
            Capacity::OverflowArea => (None, 0),
        };
        let builder =
            self.rig.tuned(Tuning { path, near_overflow_rows: Some(near_overflow_rows), ..Tuning::default() });
        let builder = builder.store(&self.folder).cache_bytes(WAYS * ROW_BYTES);
        if self.placement == Disk { builder.host_cache_bytes(0) } else { builder }
    }

    fn rows(&self) -> Outcome<Vec<f32>> {
        Ok(declared(self.builder(), self.placement, &[(ROWS, 4)]).build()?.read_rows("t0", 0..ROWS)?)
    }

    /// Checks that `tables` take no work, and that neither they nor their drop commits anything.
    fn check_ended(&self, mut tables: Tables) -> Outcome {
        let (says, checkpoint) = (self.capacity.says(), self.rig.folder()?.join("never"));
        assert_error(tables.flush(), Device, &says);
        assert_error(tables.save(&checkpoint), Device, &says);
        assert_error(tables.read_rows("t0", [0]), Device, &says);
        assert_error(tables.write_rows("t0", [0], &[0.0; 4]), Device, &says);
        assert_error(tables.revert(), Device, &says);
        for _ in 0..2 {
            assert_error(tables.prefetch(&self.rig.singles([0])?), Device, &says);
        }
        assert_error(tables.close(), Device, &says);
        drop(tables);
        assert!(!checkpoint.exists());
        assert_eq!(self.rows()?, pattern(0, 0..ROWS, 4, 0.0));
        Ok(())
    }
}

/// Trains on [`BATCH`] after the rows below `dirty`, with each of `rooms`, which are too few.
fn check_overruns(rig: &Rig, capacity: Capacity, dirty: u64, rooms: [usize; 2]) -> Outcome {
    for (placement, room) in [Host, Disk].into_iter().zip(rooms) {
        let (stored, mut tables) = Stored::new(rig, placement, capacity, dirty)?;
        with_room(rig, capacity, room, || {
            assert_error(train(rig, &mut tables, &rig.singles(BATCH)?)?.read(), Device, &capacity.says());
            assert_eq!(tables.steps()?, 1, "the batch was trained on");
            stored.check_ended(tables)
        })?;
    }
    Ok(())
}

/// Checks that [`BATCH`] overruns a capacity of 0 or of one less than `needed`, and fits exactly that.
fn check_capacity(rig: &Rig, capacity: Capacity, dirty: u64, needed: usize) -> Outcome {
    check_overruns(rig, capacity, dirty, [needed - 1, 0])?;
    let (stored, mut tables) = Stored::new(rig, Host, capacity, dirty)?;
    with_room(rig, capacity, needed, || {
        assert_eq!(train(rig, &mut tables, &rig.singles(BATCH)?)?.read()?, pattern(0, BATCH, 4, 0.0));
        Ok(())
    })?;
    tables.close()?;
    let changes = [(0..dirty, -1.0), (dirty..BATCH.start, 0.0), (BATCH, -1.0), (BATCH.end..ROWS, 0.0)];
    assert_eq!(stored.rows()?, changes.map(|(rows, change)| pattern(0, rows, 4, change)).concat());
    Ok(())
}

fn an_overrun_of_the_misses_ends_the_tables(rig: &Rig) -> Outcome {
    check_capacity(rig, Capacity::Misses, 40, MISSES)
}

/// The victims come from both the ways and the overflow area.
fn an_overrun_of_the_victims_ends_the_tables(rig: &Rig) -> Outcome {
    check_capacity(rig, Capacity::Victims, 40, 40)
}

fn an_overrun_of_the_overflow_area_ends_the_tables(rig: &Rig) -> Outcome {
    check_capacity(rig, Capacity::OverflowArea, WAYS, MISSES - WAYS as usize)
}

/// The area has 44 dirty rows, and the batch itself needs only 24 entries.
fn an_overrun_by_rows_already_in_the_overflow_area_ends_the_tables(rig: &Rig) -> Outcome {
    check_overruns(rig, Capacity::OverflowArea, WAYS + 44, [43, 0])
}

fn an_overrun_in_a_flush_commits_nothing(rig: &Rig) -> Outcome {
    for (placement, room) in [(Host, 39), (Disk, 0)] {
        let (stored, tables) = Stored::new(rig, placement, Capacity::Victims, 40)?;
        with_room(rig, Capacity::Victims, room, || stored.check_ended(tables))?;
    }
    Ok(())
}

/// Each way to commit must find the overrun by itself, since no earlier call has waited for the plan.
fn an_overrun_by_an_unused_batch_stops_every_commit(rig: &Rig) -> Outcome {
    enum Commit {
        Flush,
        Close,
        Save,
        Drop,
    }
    let (says, checkpoint) = (Capacity::Victims.says(), rig.folder()?.join("never"));
    for (commit, placement) in
        [(Commit::Flush, Host), (Commit::Close, Disk), (Commit::Save, Host), (Commit::Drop, Disk)]
    {
        let (stored, mut tables) = Stored::new(rig, placement, Capacity::Victims, 40)?;
        with_room(rig, Capacity::Victims, 39, || {
            drop(tables.prefetch(&rig.singles(BATCH)?)?);
            match commit {
                Commit::Flush => assert_error(tables.flush(), Device, &says),
                Commit::Close => assert_error(tables.close(), Device, &says),
                Commit::Save => assert_error(tables.save(&checkpoint), Device, &says),
                Commit::Drop => {}
            }
            drop(tables);
            Ok(())
        })?;
        assert_error(rig.device.wait(), Device, &says);
        assert!(!checkpoint.exists());
        assert_eq!(stored.rows()?, pattern(0, 0..ROWS, 4, 0.0));
    }
    Ok(())
}

fn an_overrun_by_an_unused_batch_is_heard_with_nothing_to_commit(rig: &Rig) -> Outcome {
    for closes in [false, true] {
        // A row that is used at home is not listed as a miss.
        let builder = rig.tuned(Tuning { near_overflow_rows: Some(ROWS), ..Tuning::default() });
        let mut tables = patterned(builder.cache_bytes(WAYS * ROW_BYTES), Host, &[(ROWS, 4)])?;
        with_room(rig, Capacity::Misses, MISSES - 1, || {
            drop(tables.prefetch_forward_only(&rig.singles(BATCH)?)?);
            assert_error(if closes { tables.close() } else { rig.device.wait() }, Device, &Capacity::Misses.says());
            Ok(())
        })?;
    }
    Ok(())
}

/// The later batch has all the room that it needs, but could fetch a row whose write-back was lost.
fn an_overrun_refuses_the_batches_queued_behind_it(rig: &Rig) -> Outcome {
    for capacity in [Capacity::Misses, Capacity::Victims, Capacity::OverflowArea] {
        let (stored, mut tables) = Stored::new(rig, Host, capacity, 40)?;
        let mut unused = None;
        with_room(rig, capacity, 1, || {
            unused = Some(tables.prefetch(&rig.singles(BATCH)?)?);
            Ok(())
        })?;
        assert_error(train(rig, &mut tables, &rig.singles(0..3)?)?.read(), Device, &capacity.says());
        assert_error(rig.device.wait(), Device, &capacity.says());
        assert_eq!(tables.steps()?, 1, "the later batch was trained on");
        drop(unused);
        stored.check_ended(tables)?;
    }
    Ok(())
}

fn an_overrun_that_the_sizes_foretell_is_never_launched(rig: &Rig) -> Outcome {
    let seen = Arc::new(Mutex::new(None));
    let last = seen.clone();
    *rig.watched.change_kernel.lock() = Some(Box::new(move |_, kernel| {
        if let Kernel::PlanCache(plan) = kernel {
            *last.lock() = Some(plan.clone());
        }
    }));
    let mut tables = patterned(rig.builder().cache_bytes(WAYS * ROW_BYTES), Host, &[(ROWS, 4)])?;
    tables.lookup(&rig.singles(BATCH)?)?.read()?;
    let plan = seen.lock().take().ok_or("nothing was planned")?;
    // SAFETY: the launcher refuses each of these kernels, so none of them runs.
    let launcher = unsafe { internals::launcher(&rig.device) };
    let refused = |kernel: Kernel, says| assert_error(launcher.run(Stream::Plan, kernel), Device, &[says]);
    let changed = |change: fn(&mut Directory)| {
        let mut plan = plan.clone();
        change(Arc::make_mut(&mut plan.directory));
        plan.into()
    };
    refused(changed(|directory| directory.lasting.pages[0].0.end += 1), "hold 2 of its 1 sets");
    refused(changed(|directory| directory.near_entries += 1), "entries cannot be near");
    refused(changed(|directory| directory.chain_count = 0), "0 chains");
    let PlanCache { directory, victims, report, .. } = plan;
    let collect = CollectDirty { directory, sets: 0..2, entries: 0..0, wanted: DIRTY, victims, report };
    refused(collect.into(), "lacks some of the sets");
    Ok(())
}
