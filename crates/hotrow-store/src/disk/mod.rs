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
    collections::HashSet,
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
use hotrow_backend::{Error, Key, Place, Result, RowFormat, error, host, host::Threads};
pub use keys::{Shelf, StoredKey};
use lsm::Lsm;
use parking_lot::RwLock;
use poison::Poison;
use read_only::{ReadOnly, read_only};
pub use replace::NewContents;
pub use rows::DiskRows;
use rows::Group;
pub use temporary::TemporaryFolder;
pub use unfetched::Unfetched;

use crate::{Contents, Source, Unwritten, contents::differs, files::damaged};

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

/// Tables that share a row format, and so a cache.
pub struct DiskGroup {
    /// What their rows hold.
    pub format: RowFormat,
    /// The place of each table's first row, and the table's position in [`Contents::tables`].
    pub tables: Vec<(Place, usize)>,
    /// The most rows for its L2 cache.
    pub cached_rows: usize,
    /// Whether these are device or host tables, whose rows are all in memory. A store that lacks such a table, or a
    /// keyed one, gains it.
    pub is_resident: bool,
}

type Wrap = dyn Fn(Box<dyn Engine>) -> Box<dyn Engine> + Send + Sync;

/// Settings for tests and benchmarks, which the public API does not offer.
#[derive(Clone, Default)]
pub struct DiskTuning {
    /// The size of the engine's write buffers, and so of its files.
    pub buffer_bytes: Option<usize>,
    /// Stands between the store and each engine that it opens.
    pub wrap: Option<Arc<Wrap>>,
}

impl DiskTuning {
    /// Halves the default size of the write buffers, unless a size is set.
    pub fn with_small_buffers(self) -> Self {
        Self { buffer_bytes: self.buffer_bytes.or(Some(lsm::BUFFER_BYTES / 2)), ..self }
    }

    /// See [`DiskStore::working_bytes`].
    pub fn working_bytes(&self) -> usize {
        4 * self.buffer_bytes()
    }

    fn buffer_bytes(&self) -> usize {
        self.buffer_bytes.unwrap_or(lsm::BUFFER_BYTES)
    }

    fn open_engine(&self, folder: &Path) -> Result<Box<dyn Engine>> {
        let engine: Box<dyn Engine> = Box::new(Lsm::open(folder, self.buffer_bytes())?);
        Ok(self.wrap.iter().fold(engine, |engine, wrap| wrap(engine)))
    }
}

impl std::fmt::Debug for DiskTuning {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("DiskTuning").finish_non_exhaustive()
    }
}

/// How to open a store.
pub struct DiskSettings {
    /// The tables, as a new store would have them. With a `built_seed`, a store of another seed is refused.
    pub contents: Contents,
    /// Whether to start empty, whatever is there.
    pub overwrite: bool,
    /// A flush of the store to read, with no lock. `contents` are then its own, or its tables [for
    /// serving](Contents::for_serving).
    pub flush: Option<Arc<Flush>>,
    /// The tables of `contents`, grouped by row format.
    pub groups: Vec<DiskGroup>,
    /// See [`DiskTuning`].
    pub tuning: DiskTuning,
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
    /// Opens the last flush in the folder at `path`, or else an empty store.
    pub fn open(path: &Path, settings: DiskSettings) -> Result<Self> {
        let opened = Self::open_unnamed(path, settings);
        opened.map_err(|error| error.during(format_args!("cannot open the store at {}", path.display())))
    }

    /// What the last flush of the store at `path` holds, if it has one. It locks the store meanwhile.
    pub fn flushed_contents(path: &Path) -> Result<Option<Contents>> {
        let found = Folder::lock(path).and_then(|folder| folder.manifest());
        let found = found.map_err(|error| error.during(format_args!("cannot open the store at {}", path.display())))?;
        Ok(found.map(|manifest| manifest.contents))
    }

    fn open_unnamed(path: &Path, settings: DiskSettings) -> Result<Self> {
        let DiskSettings { mut contents, overwrite, flush, mut groups, tuning } = settings;
        let cache_bytes = |group: &DiskGroup| group.cached_rows * (group.format.bytes() + CACHE_BYTES_A_ROW);
        host::check_fits(groups.iter().map(cache_bytes).sum()).map_err(|error| error.during("its cache"))?;
        let folder = flush.is_none().then(|| Folder::lock(path)).transpose()?;
        let manifest = folder.as_ref().filter(|_| !overwrite).map_or(Ok(None), Folder::manifest)?;
        let served = flush.as_ref().map(|flush| served_as(&flush.contents, &contents)).transpose()?;
        let stored = served.as_ref().or(manifest.as_ref().map(|manifest| &manifest.contents));
        if let Some(stored) = stored {
            resume(&mut contents, stored, &groups)?;
        }
        let (has_flush, mut pools, own_groups) =
            (stored.is_some(), keys::assign_pools(&mut contents, &groups)?, groups.len());
        for (pool, name) in contents.live_pools() {
            if !pools.contains(&Some(pool)) {
                let format = contents.format(contents.find_table(name)?);
                groups.push(DiskGroup { format, tables: Vec::new(), cached_rows: 0, is_resident: true });
                pools.push(Some(pool));
            }
        }
        let (engine, scratch): (Box<dyn Engine>, _) = match flush {
            Some(flush) => (Box::new(ReadOnly::new(flush, &contents, tuning.buffer_bytes())?), None),
            None => {
                let folder = folder.as_ref().ok_or_else(read_only)?;
                let scratch = folder.first_scratch()?;
                manifest.map_or(Ok(()), |manifest| folder.restore(&manifest, scratch.path()))?;
                (tuning.open_engine(scratch.path())?, Some(scratch))
            }
        };
        let group = |(DiskGroup { format, tables, cached_rows, .. }, pool): (_, &Option<usize>)| {
            let tables = match *pool {
                Some(pool) => vec![(Place(0), Shelf::Rows(pool).engine_number())],
                None => {
                    tables.into_iter().map(|(first_row, table)| (first_row, contents.engine_number(table))).collect()
                }
            };
            Ok(Group { format, tables, cache: HostCache::new(cached_rows, format.bytes())?, changed: None.into() })
        };
        let open = Open {
            threads: Threads::start("hotrow-disk", Some(THREADS))?,
            groups: groups.into_iter().zip(&pools).map(group).collect::<Result<_>>()?,
            engine,
            scratch,
            tables: by_number(&contents),
            folder,
        };
        let shared = Shared {
            path: path.into(),
            open: Some(open).into(),
            poison: Poison::default(),
            unfetched: Arc::default(),
            counts: Counts::default(),
        };
        Ok(Self {
            shared: Arc::new(shared),
            flushed: contents.clone(),
            has_flush,
            contents,
            tuning,
            has_reported_failure: false.into(),
            keys_in_memory: Vec::new(),
            pools,
            groups: own_groups,
        })
    }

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

/// A flush's tables as `ours` serve them: all in one precision, or each in its own.
fn served_as(stored: &Contents, ours: &Contents) -> Result<Contents> {
    if ours.optimizer.is_some() {
        return Ok(stored.clone());
    }
    let mut precisions =
        stored.tables.iter().zip(&ours.tables).map(|(stored, ours)| (stored.precision, ours.precision));
    stored.for_serving(precisions.find(|(stored, ours)| stored != ours).map(|(_, ours)| ours))
}

/// Checks that the tables of `ours` can resume from a flush, and gives them its seed, steps, rates and table numbers.
fn resume(ours: &mut Contents, stored: &Contents, groups: &[DiskGroup]) -> Result<()> {
    let resident: HashSet<_> = groups
        .iter()
        .filter(|group| group.is_resident)
        .flat_map(|group| &group.tables)
        .map(|&(_, table)| table)
        .collect();
    stored.check_is_sound()?;
    differs(stored.mismatches(ours, |table| resident.contains(&table) || ours.tables[table].is_keyed()))?;
    let count = stored.tables.len();
    if (0..count)
        .map(|table| stored.engine_number(table))
        .filter(|&number| number < count)
        .collect::<HashSet<_>>()
        .len()
        < count
    {
        return Err(damaged("the numbers of its tables are wrong"));
    }
    if let Some(seed) = ours.built_seed.filter(|&seed| seed != stored.seed && Some(seed) != stored.built_seed) {
        let stored = stored.seed;
        return Err(error!(InvalidInput, "its seed is {stored}, and `seed` is {seed}; set none to take the store's"));
    }
    let mut new_numbers = count..;
    for table in &mut ours.tables {
        let position = stored.position_of(&table.name);
        let number = position.map(|position| stored.engine_number(position)).or_else(|| new_numbers.next());
        table.number = number.map(|number| number as u16);
        table.copied_from = position.and_then(|position| stored.tables[position].copied_from.clone());
    }
    ours.resume_rates(stored);
    ours.position = stored.position.filter(|_| ours.tables.len() == count);
    ours.is_converted = stored.is_converted || ours.lookups != stored.lookups;
    (ours.key_clock, ours.pools) = (stored.key_clock, stored.pools.clone());
    (ours.seed, ours.steps, ours.built_seed) = (stored.seed, stored.steps, ours.built_seed.or(stored.built_seed));
    Ok(())
}

impl Drop for DiskStore {
    fn drop(&mut self) {
        drop(self.shared.open.write().take());
    }
}
