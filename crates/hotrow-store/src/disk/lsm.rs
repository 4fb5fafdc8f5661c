//! The [`Engine`] over `lsm-tree`, which has no log and starts no threads. Two of ours write and merge its files.

use std::{
    fs,
    ops::{ControlFlow, Range},
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
    sync::Arc,
    thread::JoinHandle,
};

use hotrow_backend::{Error, Result};
use lsm_tree::{
    AbstractTree, AnyTree, Cache, Config, Guard, SeqNo, SequenceNumberCounter, compaction::Leveled,
    config::PinningPolicy,
};
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::engine::{Engine, EngineFile};
use crate::files::damaged;

/// One buffer fills while another is written.
pub const BUFFER_BYTES: u64 = 24 << 20;
/// For indexes and filters, mostly.
const CACHE_BYTES: u64 = 32 << 20;
/// Writers wait while this many buffers lie unmerged on disk, since a read may have to look in each.
const MOST_UNMERGED: usize = 12;
/// Only merges that keep failing can get here. The tree counts them in a byte.
const UNMERGED_LIMIT: usize = 64;
/// Reads see the newest row, and no older one is kept.
const NEWEST: SeqNo = SeqNo::MAX;
const SEALED_FOLDER: &str = "tables";

pub struct Lsm {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

struct Shared {
    tree: AnyTree,
    folder: PathBuf,
    buffer_bytes: u64,
    writes: SequenceNumberCounter,
    /// Rises whenever the set of files changes.
    changes: SequenceNumberCounter,
    state: Mutex<State>,
    progress: Condvar,
    /// Held through each piece of a [`Chore`].
    working: [Mutex<()>; 2],
    sealing: Mutex<()>,
}

#[derive(Clone, Copy)]
enum Chore {
    Write,
    Merge,
}

#[derive(Default)]
struct State {
    /// Whether each [`Chore`] has work.
    due: [bool; 2],
    setback: Option<Error>,
    closing: bool,
}

/// The tree panics on some damage, and a worker that died would leave writers waiting.
fn attempt<T>(work: impl FnOnce() -> lsm_tree::Result<T>) -> Result<T> {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(lsm_tree::Error::Io(error))) => Err(error.into()),
        Ok(Err(error)) => Err(Error::Io(damaged(format_args!("{error:?}")).to_string())),
        Err(_) => Err(Error::Io("its engine panicked".into())),
    }
}

impl Lsm {
    pub fn open(folder: &Path, buffer_bytes: u64) -> Result<Self> {
        let (writes, changes) = (SequenceNumberCounter::default(), SequenceNumberCounter::default());
        // Indexes and filters are paged through the cache, so that memory does not follow the number of rows.
        let config = Config::new(folder, writes.clone(), changes.clone())
            .use_cache(Arc::new(Cache::with_capacity_bytes(CACHE_BYTES)))
            .index_block_partitioning_policy(PinningPolicy::all(true))
            .filter_block_partitioning_policy(PinningPolicy::all(true))
            .index_block_pinning_policy(PinningPolicy::all(false))
            .filter_block_pinning_policy(PinningPolicy::all(false));
        let tree = attempt(|| config.open())?;
        writes.set(tree.get_highest_seqno().map_or(0, |highest| highest + 1));
        let shared = Shared {
            tree,
            folder: folder.into(),
            buffer_bytes,
            writes,
            changes,
            state: Mutex::default(),
            progress: Condvar::new(),
            working: Default::default(),
            sealing: Mutex::default(),
        };
        let mut engine = Self { shared: Arc::new(shared), threads: Vec::new() };
        for (name, chore) in [("hotrow-write", Chore::Write), ("hotrow-merge", Chore::Merge)] {
            let shared = engine.shared.clone();
            engine.threads.push(std::thread::Builder::new().name(name.into()).spawn(move || shared.serve(chore))?);
        }
        Ok(engine)
    }
}

impl Shared {
    fn serve(&self, chore: Chore) {
        loop {
            let mut state = self.state.lock();
            let is_idle = |state: &mut State| !state.due[chore as usize] || state.setback.is_some();
            self.progress.wait_while(&mut state, |state| !state.closing && is_idle(state));
            if state.closing {
                return;
            }
            drop(state);
            let working = self.working[chore as usize].lock();
            // A failure is kept as the setback.
            let _ = match chore {
                Chore::Write => self.write(),
                Chore::Merge => self.merge(),
            };
            MutexGuard::unlock_fair(working);
        }
    }

    fn write(&self) -> Result<()> {
        let written = attempt(|| self.tree.flush(&self.tree.get_flush_lock(), NEWEST).map(drop));
        self.report(written, |state| state.due = [false, true])
    }

    fn merge(&self) -> Result<()> {
        let (before, file_bytes) = (self.changes.get(), 2 * self.buffer_bytes);
        let merged = attempt(|| {
            self.tree.compact(Arc::new(Leveled::default().with_table_target_size(file_bytes)), NEWEST)?;
            // The strategy may find nothing that it likes, and writers are waiting.
            let is_stuck = self.tree.l0_run_count() >= MOST_UNMERGED && self.changes.get() == before;
            if is_stuck { self.tree.major_compact(file_bytes, NEWEST) } else { Ok(()) }
        });
        self.report(merged, |state| state.due[Chore::Merge as usize] = self.changes.get() != before)
    }

    fn report(&self, outcome: Result<()>, done: impl FnOnce(&mut State)) -> Result<()> {
        let mut state = self.state.lock();
        match &outcome {
            Ok(()) => done(&mut state),
            Err(error) => _ = state.setback.get_or_insert_with(|| error.clone()),
        }
        self.progress.notify_all();
        outcome
    }

    /// Waits until another buffer may be written, or a setback has stopped the chores.
    fn wait_for_room(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        while state.setback.is_none() {
            if self.tree.l0_run_count() >= MOST_UNMERGED {
                // A tree can open that way.
                if !std::mem::replace(&mut state.due[Chore::Merge as usize], true) {
                    self.progress.notify_all();
                }
            } else if !state.due[Chore::Write as usize] {
                break;
            }
            self.progress.wait(&mut state);
        }
        state
    }

    fn is_buffer_full(&self) -> bool {
        self.tree.active_memtable().size() >= self.buffer_bytes
    }

    /// Hands a full buffer to its thread.
    fn seal(&self) {
        // One writer waits for room, and the others for that one, who will have emptied the buffer.
        let _sealing = self.sealing.lock();
        if !self.is_buffer_full() {
            return;
        }
        let mut state = self.wait_for_room();
        if state.setback.is_none() {
            self.tree.rotate_memtable();
            state.due[Chore::Write as usize] = true;
            self.progress.notify_all();
        }
    }

    fn files(&self) -> Result<Vec<EngineFile>> {
        let mut files = Vec::new();
        for (folder, is_sealed) in [("", false), (SEALED_FOLDER, true)] {
            for entry in fs::read_dir(self.folder.join(folder))? {
                let entry = entry?;
                if entry.file_type()?.is_file() {
                    files.push(EngineFile { path: Path::new(folder).join(entry.file_name()), is_sealed });
                }
            }
        }
        Ok(files)
    }
}

impl Engine for Lsm {
    fn get(&self, key: u64, row: &mut [u8]) -> Result<bool> {
        let Some(stored) = attempt(|| self.shared.tree.get(key.to_be_bytes(), NEWEST))? else { return Ok(false) };
        if stored.len() != row.len() {
            return Err(Error::Io(damaged("a row has the wrong size").to_string()));
        }
        row.copy_from_slice(&stored);
        Ok(true)
    }

    fn put(&self, key: u64, row: &[u8]) -> Result<()> {
        let shared = &*self.shared;
        attempt(|| {
            let (_, buffered) = shared.tree.insert(key.to_be_bytes(), row, shared.writes.next());
            if buffered >= shared.buffer_bytes {
                shared.seal();
            }
            Ok(())
        })
    }

    fn scan(&self, keys: Range<u64>, visit: &mut dyn FnMut(u64, &[u8]) -> ControlFlow<()>) -> Result<()> {
        attempt(|| {
            for entry in self.shared.tree.range(keys.start.to_be_bytes()..keys.end.to_be_bytes(), NEWEST, None) {
                let (key, row) = entry.into_inner()?;
                let key = key[..].try_into().map_err(|_| lsm_tree::Error::InvalidHeader("key"))?;
                if visit(u64::from_be_bytes(key), &row).is_break() {
                    break;
                }
            }
            Ok(())
        })
    }

    fn freeze(&self, keep: &mut dyn FnMut(&[EngineFile]) -> Result<()>) -> Result<()> {
        let shared = &*self.shared;
        drop(attempt(|| Ok(shared.wait_for_room()))?);
        let _still = shared.working.each_ref().map(Mutex::lock);
        let unmerged = attempt(|| Ok((shared.tree.rotate_memtable(), shared.tree.l0_run_count()).1))?;
        if let Some(setback) = self.setback().filter(|_| unmerged >= UNMERGED_LIMIT) {
            return Err(setback);
        }
        shared.write()?;
        keep(&shared.files()?)
    }

    fn setback(&self) -> Option<Error> {
        self.shared.state.lock().setback.clone()
    }
}

impl Drop for Lsm {
    fn drop(&mut self) {
        self.shared.state.lock().closing = true;
        self.shared.progress.notify_all();
        for thread in self.threads.drain(..) {
            // Its chores catch their panics.
            let _ = thread.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

    use super::*;

    const ROWS_A_BUFFER: u64 = 16;

    /// How many rows a writer has put by the time it is made to wait for a chore that is held.
    fn rows_taken_without(chore: Chore) -> u64 {
        let folder = tempfile::tempdir().unwrap();
        let (engine, taken) = (Lsm::open(folder.path(), ROWS_A_BUFFER << 10).unwrap(), AtomicU64::new(0));
        let (shared, rows) = (&*engine.shared, 40 * ROWS_A_BUFFER);
        let held = shared.working[chore as usize].lock();
        let is_stopped = || match chore {
            Chore::Write => shared.tree.sealed_memtable_count() > 0 && shared.is_buffer_full(),
            Chore::Merge => shared.tree.l0_run_count() >= MOST_UNMERGED && shared.is_buffer_full(),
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
            assert!(engine.get(number * 77 % rows, &mut row).unwrap() && row == [number as u8; 1024]);
        }
        when_stopped
    }

    #[test]
    fn a_slow_disk_holds_the_writer_back() {
        assert!(rows_taken_without(Chore::Write) <= 2 * ROWS_A_BUFFER);
        assert!(rows_taken_without(Chore::Merge) <= (MOST_UNMERGED as u64 + 2) * ROWS_A_BUFFER);
    }
}
