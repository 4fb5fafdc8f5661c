//! Rows on disk, under an L2 cache in host memory.
//!
//! Reads and writes go through the L2 cache (`host_cache`) to an [`Engine`] (`lsm`), which knows a row by its *engine
//! key*: its table's number and its [`Key`]. `folder` makes a flush atomic. A load fills a second engine and continues
//! with that one, and a revert opens one on the last flush. Device and host tables are kept in the same engine: a flush
//! puts their changed rows, and they are read back when the store is opened.
//!
//! Four kinds of failure are kept apart:
//!
//! - The engine fails to write a file. The rows stay in its buffers, the caller is told, and the next call tries again.
//!   Prefetches fail until a write succeeds.
//! - A worker fails to read a row. The row is [`Unfetched`], which fails only the batches that use it.
//! - A row is lost to [`Damage`]. It fails the batches that use it, until it is written again.
//! - A worker fails to write a row back. That poisons the store, which then refuses all batches and flushes.

mod damage;
mod descriptors;
mod engine;
mod flush_files;
mod flushes;
mod folder;
mod host_cache;
mod index_cache;
mod keys;
mod lock;
mod lsm;
mod manifest;
mod mapped_bytes;
mod mergers;
mod opening;
mod place_set;
mod poison;
mod read_only;
mod recovery;
mod replace;
mod rows;
mod salvage;
mod search;
mod space;
mod sstable;
mod temporary;
mod tree;
mod unfetched;
mod write_buffer;
mod written;

use std::{
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64},
    },
};

pub use damage::Damage;
pub use engine::{Engine, EngineFile, Found};
pub use flush_files::Flush;
pub use flushes::Identity;
use folder::{Folder, Scratch};
use host_cache::HostCache;
use hotrow_backend::{Error, Key, Result, error, host::Threads};
pub use keys::{Shelf, StoredKey};
pub use opening::{DiskGroup, DiskSettings, DiskTuning};
use parking_lot::RwLock;
use poison::Poison;
use read_only::read_only;
pub use replace::NewContents;
pub use rows::DiskRows;
use rows::Group;
pub use temporary::TemporaryFolder;
pub use unfetched::Unfetched;

use crate::{Contents, Source, Unwritten};

/// The bytes of bookkeeping for each row of the L2 cache.
pub const CACHE_BYTES_A_ROW: usize = HostCache::BYTES_A_ROW;
/// The threads that share one fetch or write-back. Each waits for one read at a time, so this is the queue depth.
const THREADS: usize = 16;
const ID_BITS: u32 = 48;

/// A row's key in the engine: its table's number in the high 16 bits, and its id in the low 48.
fn engine_key(table: usize, id: Key) -> u64 {
    (table as u64) << ID_BITS | id.0
}

fn split_engine_key(key: u64) -> (usize, Key) {
    ((key >> ID_BITS) as usize, Key(key % (1 << ID_BITS)))
}

/// Hashes `key` to one of `buckets` buckets, evenly whatever the pattern of the keys.
fn bucket_of(key: u64, buckets: usize) -> usize {
    let hash = key.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let hash = (hash ^ hash >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((u128::from(hash) * buckets as u128) >> 64) as usize
}

/// Where the rows that were fetched came from.
#[derive(Default)]
pub struct Counts {
    /// Rows found in the L2 cache.
    pub host_hits: AtomicU64,
    /// Rows read from the engine.
    pub disk_reads: AtomicU64,
    /// Rows that were never written, and so were given their initial values.
    pub fresh_rows: AtomicU64,
}

/// The parts of an open store. Fields drop in order: the engine stops before its folder goes, and the lock goes last.
struct Open {
    threads: Threads,
    engine: Box<dyn Engine>,
    /// Nothing if the store is read-only.
    scratch: Option<Scratch>,
    groups: Vec<Group>,
    /// Each table's name and initial values, by its number in engine keys.
    tables: Vec<(String, Unwritten)>,
    /// Nothing if the store is read-only.
    folder: Option<Folder>,
}

impl Open {
    fn folder(&self) -> Result<&Folder> {
        self.folder.as_ref().ok_or_else(read_only)
    }

    /// The engine's folder.
    fn scratch(&self) -> Result<&Path> {
        self.scratch.as_ref().map(Scratch::path).ok_or_else(read_only)
    }

    fn drain_caches(&self) -> Result<()> {
        self.threads.install(|| self.groups.iter().try_for_each(|group| group.cache.drain(&*self.engine)))?
    }
}

struct Shared {
    path: PathBuf,
    /// `None` once the store is closed. Queued jobs may hold the `Shared` for longer.
    open: RwLock<Option<Open>>,
    poison: Poison,
    unfetched: Arc<Unfetched>,
    counts: Counts,
}

impl Shared {
    fn with<T>(&self, work: impl FnOnce(&Open) -> Result<T>) -> Result<T> {
        self.named(self.open.read().as_ref().ok_or_else(closed).and_then(work))
    }

    fn with_mut<T>(&self, work: impl FnOnce(&mut Open) -> Result<T>) -> Result<T> {
        self.named(self.open.write().as_mut().ok_or_else(closed).and_then(work))
    }

    fn named<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| error.during(format_args!("the store at {}", self.path.display())))
    }
}

fn closed() -> Error {
    error!(Io, "it is closed")
}

/// The error for a row that was lost to a damaged block.
fn lost(table: &str, id: Key) -> Error {
    error!(
        Io,
        "it is damaged, and row {id} of table {table:?} is lost; with the disk as the table's placement, `lost_rows` \
         lists such rows, to be written again or put back by `reset_lost_rows`"
    )
}

/// The error for a keyed table's row that was lost to a damaged block.
fn lost_from_pool() -> Error {
    error!(
        Io,
        "it is damaged, and a row of a keyed table is lost; with the disk as the table's placement, `lost_rows` lists \
         the keys of such rows, to be written again or removed by `reset_lost_rows`"
    )
}

/// Each table's name and initial values, by its number in engine keys.
fn by_number(contents: &Contents) -> Vec<(String, Unwritten)> {
    let mut positions: Vec<_> = (0..contents.tables.len()).collect();
    positions.sort_unstable_by_key(|&table| contents.engine_number(table));
    positions.into_iter().map(|table| (contents.tables[table].name.clone(), contents.unwritten(table))).collect()
}

/// An open store. Dropping it discards what was written since the last [`Self::commit`].
pub struct DiskStore {
    shared: Arc<Shared>,
    contents: Contents,
    /// What [`Self::revert`] goes back to.
    flushed: Contents,
    /// Whether the folder has a flush of these tables. If not, they started empty.
    has_flush: bool,
    tuning: DiskTuning,
    /// Whether the caller has been told of the engine's write failure.
    has_reported_failure: AtomicBool,
    /// The engine keys that the last [`Self::list_rows_in_memory`] found, in order.
    keys_in_memory: Vec<u64>,
    /// The pool of each group that is keyed. After the caller's groups there is one for each pool that was left over.
    pools: Vec<Option<usize>>,
    /// How many groups the caller has.
    groups: usize,
}

impl DiskStore {
    /// Its folder.
    pub fn path(&self) -> &Path {
        &self.shared.path
    }

    /// Its tables and seed. The steps and learning rates are those of the last flush.
    pub fn contents(&self) -> &Contents {
        &self.contents
    }

    /// Whether the folder has a flush of these tables.
    pub fn has_flush(&self) -> bool {
        self.has_flush
    }

    /// The rows of one of [`DiskSettings::groups`].
    pub fn rows(&self, group: usize) -> DiskRows {
        DiskRows { store: self.shared.clone(), group }
    }

    /// Fails if a worker could not write a row back.
    pub fn check_poison(&self) -> Result<()> {
        self.shared.poison.check()
    }

    /// The rows that its workers could not read.
    pub fn unfetched(&self) -> &Arc<Unfetched> {
        &self.shared.unfetched
    }

    /// About the most that the engine allocates as it takes rows: two buffers, and as much again to index and merge
    /// them.
    pub fn working_bytes(&self) -> usize {
        self.tuning.working_bytes()
    }

    /// The size of the files that it reads.
    pub fn disk_bytes(&self) -> u64 {
        self.shared.open.read().as_ref().map_or(0, |open| open.engine.file_bytes())
    }

    /// What its workers have fetched.
    pub fn counts(&self) -> &Counts {
        &self.shared.counts
    }

    /// Makes all that was written the last flush, durably, with the steps, learning rates, key clock and position of `now`. A
    /// failure leaves the store as it was. No worker may be busy.
    pub fn commit(&mut self, now: Contents) -> Result<()> {
        let Contents { steps, learning_rates, key_clock, position, is_converted, .. } = now;
        let mut contents =
            Contents { steps, learning_rates, key_clock, position, is_converted, ..self.contents.clone() };
        self.left_over_pools().into_iter().for_each(|pool| contents.pools[pool].clear());
        self.write(|open| {
            open.drain_caches().and_then(|()| commit(open.folder()?, &*open.engine, open.scratch()?, &contents))
        })?;
        (self.flushed, self.contents, self.has_flush) = (contents.clone(), contents, true);
        self.keys_in_memory = Vec::new();
        Ok(())
    }

    /// Has the rows of a table that were never written be those of `source`, or else its own initial ones. No worker may be
    /// busy.
    pub fn set_source(&mut self, table: usize, source: Option<Box<Source>>) -> Result<()> {
        self.contents.tables[table].copied_from = source;
        self.shared.with_mut(|open| {
            open.tables = by_number(&self.contents);
            Ok(())
        })
    }

    /// Forgets all that was written since the last [`Self::commit`]. A failure changes nothing. No worker may be busy.
    pub fn revert(&mut self) -> Result<()> {
        let (scratch, engine) = self.shared.with(|open| {
            let scratch = open.folder()?.scratch()?;
            if self.has_flush {
                let manifest = open.folder()?.manifest()?.ok_or_else(|| error!(Io, "its last flush is gone"))?;
                open.folder()?.restore(&manifest, scratch.path())?;
            }
            self.tuning.open_engine(scratch.path()).map(|engine| (scratch, engine))
        })?;
        self.replace(self.flushed.clone(), engine, scratch)
    }

    /// Switches to another engine and its rows, and empties the L2 caches.
    fn replace(&mut self, contents: Contents, engine: Box<dyn Engine>, scratch: Scratch) -> Result<()> {
        self.shared.with_mut(|open| {
            // The old engine must stop before its folder goes.
            open.engine = engine;
            open.scratch = Some(scratch);
            open.tables = by_number(&contents);
            open.groups.iter().for_each(|group| group.cache.clear());
            Ok(())
        })?;
        (self.contents, self.has_reported_failure, self.keys_in_memory) = (contents, false.into(), Vec::new());
        Ok(())
    }
}

fn commit(folder: &Folder, engine: &dyn Engine, scratch: &Path, contents: &Contents) -> Result<()> {
    engine.freeze(&mut |files| {
        // After a write failure, some of the files may be half written.
        engine.write_failure().map_or_else(|| folder.commit(contents.clone(), scratch, files), Err)
    })
}

impl Drop for DiskStore {
    fn drop(&mut self) {
        drop(self.shared.open.write().take());
    }
}
