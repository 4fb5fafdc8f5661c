//! Opening a store: its settings, and the check that the tables can resume from its last flush.

use std::{collections::HashSet, path::Path, sync::Arc};

use hotrow_backend::{Place, Result, RowFormat, error, host, host::Threads};

use super::{
    CACHE_BYTES_A_ROW, Counts, DiskStore, Engine, Flush, Open, Shared, Shelf, THREADS, by_number,
    folder::Folder,
    host_cache::HostCache,
    keys,
    lsm::{self, Lsm},
    poison::Poison,
    read_only::{ReadOnly, read_only},
    rows::Group,
};
use crate::{Contents, contents::differs, files::damaged};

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

    pub(super) fn buffer_bytes(&self) -> usize {
        self.buffer_bytes.unwrap_or(lsm::BUFFER_BYTES)
    }

    pub(super) fn open_engine(&self, folder: &Path) -> Result<Box<dyn Engine>> {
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
