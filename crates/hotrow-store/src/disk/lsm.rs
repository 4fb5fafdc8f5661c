//! The [`Engine`]: two write buffers over a [`Tree`]. Rows collect in one buffer while a thread writes the other as an
//! SSTable, and a second thread drives the merges. Writers wait when either thread falls behind.
//!
//! A row moves from the filling buffer to the full one, and then to the tree. A read looks in that order, so it cannot
//! miss a row that moves meanwhile.

use std::{
    ops::{ControlFlow, Range},
    path::Path,
    sync::Arc,
    thread::JoinHandle,
};

use hotrow_backend::{Error, Result, error};
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{
    damage::Damage,
    engine::{Engine, EngineFile, Found},
    search::Lookup,
    space::Waste,
    tree::Tree,
    write_buffer::WriteBuffer,
};
use crate::files::damaged;

/// The default size of each of the two write buffers.
pub const BUFFER_BYTES: usize = 32 << 20;
/// The most unmerged files that a freeze leaves, because `lsm-tree` counts them in a byte. Only merges that keep
/// failing let so many pile up.
const UNMERGED_LIMIT: usize = 128;

pub struct Lsm {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

struct Shared {
    tree: Tree,
    filling: WriteBuffer,
    /// Empty, unless [`Job::Write`] is due or a write has failed.
    full: WriteBuffer,
    state: Mutex<State>,
    progress: Condvar,
    /// For each [`Job`], a lock that its thread holds while it writes one buffer or does one merge.
    working: [Mutex<()>; 2],
    /// Held by the writer that is waiting to swap the buffers.
    rotating: Mutex<()>,
}

/// The work of one of the two background threads.
#[derive(Clone, Copy)]
enum Job {
    Write,
    Merge,
}

#[derive(Default)]
struct State {
    /// Whether each [`Job`] has work.
    due: [bool; 2],
    write_failure: Option<Error>,
    closing: bool,
}

impl Lsm {
    pub fn open(folder: &Path, buffer_bytes: usize) -> Result<Self> {
        let shared = Shared {
            tree: Tree::open(folder, buffer_bytes as u64)?,
            filling: WriteBuffer::new(buffer_bytes),
            full: WriteBuffer::new(buffer_bytes),
            state: Mutex::default(),
            progress: Condvar::new(),
            working: Default::default(),
            rotating: Mutex::default(),
        };
        let mut engine = Self { shared: Arc::new(shared), threads: Vec::new() };
        for (name, job) in [("hotrow-write", Job::Write), ("hotrow-merge", Job::Merge)] {
            let shared = engine.shared.clone();
            engine.threads.push(std::thread::Builder::new().name(name.into()).spawn(move || shared.serve(job))?);
        }
        Ok(engine)
    }
}

impl Shared {
    fn serve(&self, job: Job) {
        loop {
            let mut state = self.state.lock();
            let is_idle = |state: &mut State| !state.due[job as usize] || state.write_failure.is_some();
            self.progress.wait_while(&mut state, |state| !state.closing && is_idle(state));
            if state.closing {
                return;
            }
            drop(state);
            let working = self.working[job as usize].lock();
            // A freeze may have failed meanwhile, and the folder may soon be another engine's.
            if self.state.lock().write_failure.is_none() {
                // `report` has kept any error as the write failure.
                let _ = match job {
                    Job::Write => self.write().map(|()| self.wake_merger()),
                    Job::Merge => self.merge(),
                };
            }
            MutexGuard::unlock_fair(working);
        }
    }

    fn write(&self) -> Result<()> {
        let written =
            self.full.with_sorted(|rows| if rows.is_empty() { Ok(()) } else { self.tree.add(rows.iter().copied()) });
        let written = written.map(|()| self.full.clear());
        self.report(written, |state, ()| state.due[Job::Write as usize] = false)
    }

    fn wake_merger(&self) {
        if self.tree.wants_merge() {
            self.state.lock().due[Job::Merge as usize] = true;
            self.progress.notify_all();
        }
    }

    fn merge(&self) -> Result<()> {
        self.report(self.tree.merge(), |state, merged| {
            state.due[Job::Merge as usize] = merged;
        })
    }

    fn report<T>(&self, outcome: Result<T>, done: impl FnOnce(&mut State, T)) -> Result<()> {
        let mut state = self.state.lock();
        let outcome = outcome.map(|value| done(&mut state, value));
        self.progress.notify_all();
        outcome.inspect_err(|error| _ = state.write_failure.get_or_insert_with(|| error.clone()))
    }

    /// Waits until the full buffer is written and the tree no longer `must_merge`, or a write failure has stopped the
    /// jobs.
    fn wait_for_room(&self, must_merge: impl Fn(&Tree) -> bool) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        while state.write_failure.is_none() {
            if must_merge(&self.tree) {
                // No merge may be due yet, since a tree can already need one when it opens.
                if !std::mem::replace(&mut state.due[Job::Merge as usize], true) {
                    self.progress.notify_all();
                }
            } else if !state.due[Job::Write as usize] {
                break;
            }
            self.progress.wait(&mut state);
        }
        state
    }

    /// Swaps the buffers if the filling one is full, and wakes the thread that writes it.
    fn rotate(&self) {
        // One writer waits for room. The others wait for that writer, and then find the buffer no longer full.
        let _rotating = self.rotating.lock();
        if !self.filling.is_full() {
            return;
        }
        let mut state = self.wait_for_room(|tree| tree.is_crowded() || tree.has(Waste::TooMuchToWrite));
        if state.write_failure.is_none() {
            self.filling.swap(&self.full);
            state.due[Job::Write as usize] = true;
            self.progress.notify_all();
        }
    }
}

impl Engine for Lsm {
    fn get(&self, keys: &[u64], rows: &mut [u8]) -> Result<Vec<Found>> {
        let (row_bytes, mut found, mut all_fit) = (rows.len() / keys.len(), vec![Found::Row; keys.len()], true);
        let mut copy = |position: usize, stored: &[u8]| match stored.len() == row_bytes {
            true => rows[position * row_bytes..][..row_bytes].copy_from_slice(stored),
            false => all_fit = false,
        };
        let Shared { filling, full, tree, .. } = &*self.shared;
        let mut left: Vec<_> = keys.iter().copied().zip(0..).collect();
        for buffer in [filling, full] {
            left.retain(|&(key, position)| buffer.with_row(key, |stored| copy(position, stored)).is_none());
        }
        tree.get(left.into_iter(), |position, lookup| match lookup {
            Lookup::Row(stored) => copy(position, &stored),
            Lookup::Absent => found[position] = Found::Nothing,
            Lookup::Damaged => found[position] = Found::Lost,
        })?;
        if all_fit { Ok(found) } else { Err(error!(Io, "{}", damaged("a row has the wrong size"))) }
    }

    fn put(&self, key: u64, row: &[u8]) -> Result<()> {
        if self.shared.filling.put(key, row) {
            self.shared.rotate();
        }
        Ok(())
    }

    fn buffered(&self) -> Vec<u64> {
        [self.shared.filling.keys(), self.shared.full.keys()].concat()
    }

    fn scan(&self, keys: Range<u64>, visit: &mut dyn FnMut(u64, &[u8]) -> ControlFlow<()>) -> Result<()> {
        self.shared.tree.scan(keys, visit)
    }

    fn freeze(&self, keep: &mut dyn FnMut(&[EngineFile]) -> Result<()>) -> Result<()> {
        let shared = &*self.shared;
        drop(shared.wait_for_room(Tree::is_crowded));
        let [writing, merging] = &shared.working;
        let _writing = writing.lock();
        if let Some(failure) = self.write_failure() {
            // Wait for the running merge. No other starts after a write failure.
            drop(merging.lock());
            shared.tree.sweep()?;
            while shared.tree.unmerged() >= UNMERGED_LIMIT {
                if !shared.tree.merge()? {
                    return Err(failure);
                }
            }
        }
        // First write any rows that a failed write left in the full buffer, and then the filling one.
        let written = shared.write().and_then(|()| {
            shared.filling.swap(&shared.full);
            shared.write()
        });
        if let Err(error) = written {
            // The half-written file may have filled the disk. If it stays, the next freeze removes it.
            drop(merging.lock());
            let _ = shared.tree.sweep();
            return Err(error);
        }
        // A save or a load may follow, and needs memory of its own.
        [&shared.filling, &shared.full].into_iter().for_each(WriteBuffer::release);
        let is_wasteful = || self.write_failure().is_none() && shared.tree.has(Waste::TooMuchToKeep);
        // A merge can take seconds, so `hold` lets it run and only holds back its result. If the files are wasteful, or
        // a merge has just replaced them, wait for merges instead.
        if is_wasteful() || !shared.tree.hold(keep)? {
            let _merging = merging.lock();
            let merged = if is_wasteful() { shared.tree.merge_all() } else { Ok(()) };
            // The files are whole even if there was no room to merge them, so that failure is left for the next call.
            let swept = if merged.is_err() { shared.tree.sweep() } else { Ok(()) };
            let kept = swept.and_then(|()| keep(&shared.tree.files()?));
            let _ = shared.report(merged, |_, ()| {});
            kept?;
        }
        shared.wake_merger();
        Ok(())
    }

    fn file_bytes(&self) -> u64 {
        self.shared.tree.bytes()
    }

    fn damage(&self) -> &Damage {
        &self.shared.tree.damage
    }

    fn write_failure(&self) -> Option<Error> {
        self.shared.state.lock().write_failure.clone()
    }
}

impl Drop for Lsm {
    fn drop(&mut self) {
        self.shared.state.lock().closing = true;
        self.shared.progress.notify_all();
        for thread in self.threads.drain(..) {
            // The jobs catch their own panics.
            let _ = thread.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

    use super::{super::tree::MOST_UNMERGED, *};

    const ROWS_A_BUFFER: u64 = 16;

    /// How many rows a writer puts before it is made to wait, while `job` is kept from running.
    fn rows_taken_without(job: Job) -> u64 {
        let folder = tempfile::tempdir().unwrap();
        let (engine, taken) = (Lsm::open(folder.path(), (ROWS_A_BUFFER << 10) as usize).unwrap(), AtomicU64::new(0));
        let (shared, rows) = (&*engine.shared, 2 * MOST_UNMERGED as u64 * ROWS_A_BUFFER);
        let held = shared.working[job as usize].lock();
        let is_stopped = || match job {
            Job::Write => !shared.full.is_empty(),
            Job::Merge => shared.tree.is_crowded() || shared.tree.has(Waste::TooMuchToWrite),
        };
        let when_stopped = std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                for number in 0..rows {
                    engine.put(number * 77 % rows, &[number as u8; 1024]).unwrap();
                    taken.fetch_add(1, Relaxed);
                }
            });
            while !is_stopped() && !writer.is_finished() {
                std::thread::yield_now();
            }
            // Time for a writer that was not stopped to show it.
            std::thread::sleep(std::time::Duration::from_millis(100));
            (taken.load(Relaxed), drop(held)).0
        });
        for number in 0..rows {
            let mut row = [0; 1024];
            assert!(
                engine.get(&[number * 77 % rows], &mut row).unwrap() == [Found::Row] && row == [number as u8; 1024]
            );
        }
        when_stopped
    }

    #[test]
    fn a_slow_disk_holds_the_writer_back() {
        assert!(rows_taken_without(Job::Write) <= 2 * ROWS_A_BUFFER);
        assert!(rows_taken_without(Job::Merge) <= (MOST_UNMERGED as u64 + 2) * ROWS_A_BUFFER);
    }

    #[test]
    fn a_freeze_among_merges_keeps_every_row() {
        let folder = tempfile::tempdir().unwrap();
        // This size gives each buffer two shards.
        let (engine, rows) = (Lsm::open(&folder.path().join("live"), (1 << 20) + 2).unwrap(), 3000);
        for round in 0..12 {
            let row = |key: u64| [(key + round) as u8; 1024];
            std::thread::scope(|scope| {
                for first in 0..4 {
                    let (engine, mut read) = (&engine, [0; 1024]);
                    scope.spawn(move || {
                        for key in (first..rows).step_by(4) {
                            engine.put(key, &row(key)).unwrap();
                            assert!(engine.get(&[key], &mut read).unwrap() == [Found::Row] && read == row(key));
                        }
                    });
                }
            });
            let copy = tempfile::tempdir().unwrap();
            let mut keep = |files: &[EngineFile]| {
                for EngineFile { path, .. } in files {
                    std::fs::create_dir_all(copy.path().join(path).parent().unwrap())?;
                    std::fs::copy(folder.path().join("live").join(path), copy.path().join(path))?;
                }
                Ok(())
            };
            engine.freeze(&mut keep).unwrap();
            let kept = Tree::open(copy.path(), 1 << 20).unwrap();
            assert!((0..rows).all(|key| kept.row(key).is_some_and(|stored| *stored == row(key))));
        }
    }

    #[test]
    fn a_freeze_does_not_wait_for_a_merge() {
        let folder = tempfile::tempdir().unwrap();
        let (engine, (done, finished)) = (Lsm::open(folder.path(), 1 << 20).unwrap(), std::sync::mpsc::channel());
        engine.put(7, &[1; 8]).unwrap();
        std::thread::scope(|scope| {
            let _merging = engine.shared.working[Job::Merge as usize].lock();
            scope.spawn(|| engine.freeze(&mut |files| done.send(files.len()).or(Ok(()))));
            assert_eq!(finished.recv_timeout(std::time::Duration::from_secs(60)), Ok(3));
        });
    }
}
