//! The settings of a set of tables, and their checks.

use std::{path::PathBuf, sync::Arc};

use hotrow_backend::{Row, records::Rule};
use hotrow_store::{Contents, Progress, disk::TemporaryFolder};

use super::{
    BadIds, Catalog, Entry, Optimizer, Placement, Pooling, Precision, Rounding, Settings, Skipped, Table, Tables,
    bad_input, optimizer::check_positive,
};
use crate::{
    CachePolicy, Device, MemoryUse, Reader, Result, ensure, error,
    home::StoreSettings,
    io::LongCalls,
    limits::MOST,
    pipeline::{Pipeline, Setup, Training, Tuning},
};

const MOST_IN_FLIGHT: usize = 1024;

/// The settings of a set of [`Tables`].
///
/// ```
/// use hotrow::{Device, Placement, Pooling, Table, Tables};
///
/// let tables = Tables::builder(&Device::best()?)
///     .table(Table::new("country", 250, 8))
///     .table(Table::new("item", 100_000, 16).placement(Placement::Host))
///     .feature("country")
///     .feature("item") // the one on offer
///     .feature("item") // those seen before
///     .pooling(Pooling::Mean)
///     .cache_bytes(1 << 20)
///     .build()?;
/// assert_eq!(tables.bytes_per_row("item")?, 64);
/// # Ok::<(), hotrow::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct TablesBuilder {
    device: Device,
    tables: Vec<Table>,
    features: Vec<String>,
    pooling: Pooling,
    bad_ids: BadIds,
    optimizer: Option<Optimizer>,
    max_gradient: Option<f32>,
    check_gradients: Option<bool>,
    allows_padding: bool,
    ages_keys_when_idle: bool,
    pub(crate) padding_key: Option<i64>,
    is_pooled_further: bool,
    /// What the tables start with, so that reading a store can be interrupted.
    pub(crate) long_calls: LongCalls,
    rounding: Option<Rounding>,
    seed: Option<u64>,
    default_seed: Option<u64>,
    cache_bytes: Option<u64>,
    cache_policy: Option<CachePolicy>,
    ids_per_batch: usize,
    batches_in_flight: usize,
    pub(crate) store: StoreSettings,
    pub(crate) tuning: Tuning,
}

impl TablesBuilder {
    pub(super) fn new(device: &Device) -> Self {
        Self {
            device: device.clone(),
            tables: Vec::new(),
            features: Vec::new(),
            pooling: Pooling::default(),
            bad_ids: BadIds::default(),
            optimizer: None,
            max_gradient: None,
            check_gradients: None,
            allows_padding: true,
            ages_keys_when_idle: false,
            padding_key: None,
            is_pooled_further: false,
            long_calls: LongCalls::default(),
            rounding: None,
            seed: None,
            default_seed: None,
            cache_bytes: None,
            cache_policy: None,
            ids_per_batch: 0,
            batches_in_flight: 2,
            store: StoreSettings::default(),
            tuning: Tuning::default(),
        }
    }

    /// Adds a table.
    pub fn table(mut self, table: Table) -> Self {
        self.tables.push(table);
        self
    }

    /// Adds a feature that reads the table called `table`. Features may share a table, and every table needs one.
    /// If none is added, each table has one, in the order in which the tables were added.
    pub fn feature(mut self, table: impl Into<String>) -> Self {
        self.features.push(table.into());
        self
    }

    /// How bags are pooled. The default is [`Pooling::Sum`].
    pub fn pooling(self, pooling: Pooling) -> Self {
        Self { pooling, ..self }
    }

    /// What an id outside its table does. The default is [`BadIds::Refuse`]. Bad offsets are always refused.
    pub fn bad_ids(self, bad_ids: BadIds) -> Self {
        Self { bad_ids, ..self }
    }

    /// Whether a batch may have ids past its last offset, which are then ignored. The default is that it may. If it may
    /// not, such ids make a [bad batch](crate#bad-input).
    pub fn allow_padding(self, allows_padding: bool) -> Self {
        Self { allows_padding, ..self }
    }

    /// The optimizer. Without one the tables can be looked up and written, but not trained.
    pub fn optimizer(self, optimizer: impl Into<Optimizer>) -> Self {
        Self { optimizer: Some(optimizer.into()), ..self }
    }

    /// Holds each element of the output's gradient to plus or minus `limit`, before the gradients of a row are summed.
    /// The default is no limit.
    pub fn max_gradient(self, limit: f32) -> Self {
        Self { max_gradient: Some(limit), ..self }
    }

    /// Whether a backward pass first checks that its gradient and its batch's weights are finite, as it does by default.
    /// If they are not, the batch is a [bad batch](crate#bad-input). Without the check, which reads the gradient once
    /// more, a row's summed gradient counts as 0 where it is NaN, and as the largest float where it is infinite.
    pub fn check_gradients(self, check_gradients: bool) -> Self {
        Self { check_gradients: Some(check_gradients), ..self }
    }

    /// How updated weights are fitted to 16 bits. The default is [`Rounding::Stochastic`], and asking for that needs
    /// a 16-bit table: `f32` weights round to nearest.
    pub fn rounding(self, rounding: Rounding) -> Self {
        Self { rounding: Some(rounding), ..self }
    }

    /// The seed of the initial weights and of stochastic rounding. The default is the store's if one is reopened, or else 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// The seed of tables that are given none and reopen no store. A new store keeps it, even if no row is written.
    #[cfg(feature = "binding")]
    #[doc(hidden)]
    pub fn default_seed(self, seed: u64) -> Self {
        Self { default_seed: Some(seed), ..self }
    }

    /// Whether keys age in a backward pass that has no ids too, so that the shards of a table age together.
    #[cfg(feature = "binding")]
    #[doc(hidden)]
    pub fn age_keys_when_idle(self, ages_keys_when_idle: bool) -> Self {
        Self { ages_keys_when_idle, ..self }
    }

    /// Whether the application changes what the tables pool, so that files must not say that a reader does the same.
    #[cfg(feature = "binding")]
    #[doc(hidden)]
    pub fn pooled_further(self, is_pooled_further: bool) -> Self {
        Self { is_pooled_further, ..self }
    }

    /// A key that reads zeros in every batch, and that training never adds to a keyed table.
    #[cfg(feature = "binding")]
    #[doc(hidden)]
    pub fn padding_key(self, padding_key: Option<i64>) -> Self {
        Self { padding_key, ..self }
    }

    /// The most device memory for cached rows, their optimizer state included. Host and disk tables need it set;
    /// 0 works. Keyed tables take their share from the start, since they may grow to any size. The cache's directory and the batches' buffers come on top: see [`Self::memory_needed`].
    pub fn cache_bytes(self, bytes: u64) -> Self {
        Self { cache_bytes: Some(bytes), ..self }
    }

    /// The folder that keeps all the tables from one run to the next. Disk tables need one. It is made if it is missing.
    /// If it holds a store, the rows, their state, the step counter and the learning rates start as its last
    /// [`Tables::flush`] left them. A table whose learning rate here differs from the one that it was built with before
    /// keeps the new rate.
    pub fn store(mut self, folder: impl Into<PathBuf>) -> Self {
        self.store.folder = Some(folder.into());
        self
    }

    /// A store in the system's temporary folder, which goes with the tables.
    pub(crate) fn temporary_store(mut self) -> Result<Self> {
        let folder = TemporaryFolder::new_in(&std::env::temp_dir());
        let folder = folder.map_err(|error| error.during("cannot make a temporary folder for its disk tables"))?;
        (self.store.folder, self.store.temporary) = (Some(folder.path().into()), Some(Arc::new(folder)));
        Ok(self)
    }

    /// Whether the tables start afresh, whatever the store holds. What it holds stays until the first flush
    /// replaces it. The default is to reopen it.
    pub fn overwrite_store(mut self, overwrite: bool) -> Self {
        self.store.overwrite = overwrite;
        self
    }

    /// The most host memory for the L2 cache, which keeps rows of disk tables. They need it set; 0 works.
    pub fn host_cache_bytes(mut self, bytes: u64) -> Self {
        self.store.cache_bytes = Some(bytes);
        self
    }

    /// Which rows the device's cache keeps. Like `cache_bytes`, it bears only on host and disk tables. The default is
    /// [`CachePolicy::Frequency`].
    pub fn cache_policy(self, cache_policy: CachePolicy) -> Self {
        Self { cache_policy: Some(cache_policy), ..self }
    }

    /// The usual number of ids in a batch, so that buffers are sized once. They grow when a batch needs more, and
    /// shrink again, but not below this, once the batches have been much smaller for a while.
    pub fn ids_per_batch(self, ids: usize) -> Self {
        Self { ids_per_batch: ids, ..self }
    }

    /// The usual number of prefetched batches that are alive at once. The default is 2. Buffers grow for more.
    pub fn batches_in_flight(self, batches: usize) -> Self {
        Self { batches_in_flight: batches, ..self }
    }

    /// The memory that these tables will take on this device, with batches of up to [`Self::ids_per_batch`] and up to
    /// [`Self::batches_in_flight`] of them. It allocates nothing and opens no store, so it also answers for tables that
    /// would not fit.
    ///
    /// ```
    /// use hotrow::{Device, Placement, Table, Tables};
    ///
    /// let item = Table::new("item", 1 << 32, 128).placement(Placement::Host);
    /// let builder = Tables::builder(&Device::best()?).table(item).cache_bytes(1 << 30).ids_per_batch(100_000);
    /// let needed = builder.memory_needed()?;
    /// assert!(needed.host_bytes >= 1 << 41 && needed.device_bytes < 2 << 30);
    /// # Ok::<(), hotrow::Error>(())
    /// ```
    ///
    /// # Errors
    /// If a setting is wrong or passes a limit.
    pub fn memory_needed(&self) -> Result<MemoryUse> {
        let (catalog, setup) = self.check()?;
        setup.memory_needed(self.device.launcher(), &catalog)
    }

    /// Allocates the tables and writes their initial weights, and opens their store.
    ///
    /// # Errors
    /// If a setting is wrong or passes a limit, or the tables do not fit. If the store is in use, damaged, from a newer
    /// release, or of other tables, another kind of optimizer or another seed. It is then left as it is.
    pub fn build(self) -> Result<Tables> {
        self.build_logged(false)
    }

    fn build_logged(mut self, is_served: bool) -> Result<Tables> {
        let progress = Arc::new(Progress::start(format!("building {} tables", self.tables.len())));
        self.long_calls = self.long_calls.reporting_to(progress.clone());
        let mut tables = self.build_unlogged(is_served)?;
        let MemoryUse { device_bytes, host_bytes } = tables.memory_use();
        progress.finish(device_bytes + host_bytes);
        tables.long_calls.stop_reporting();
        Ok(tables)
    }

    /// Tables that are `served` are a reader's.
    pub(crate) fn build_unlogged(self, is_served: bool) -> Result<Tables> {
        let (catalog, setup) = self.check()?;
        let mut settings = Settings::new(&catalog, self.optimizer, self.seed.or(self.default_seed).unwrap_or(0));
        let fresh = settings.contents(&catalog);
        let store = self.store.open(&self.device, &catalog, Contents { built_seed: self.seed, ..fresh.clone() })?;
        let contents = store.as_ref().map_or(fresh, |store| store.contents().clone());

        let skipped = Skipped::default();
        let describer = bad_input::describer(&catalog, store.as_ref(), self.allows_padding, &skipped);
        let faults = self.device.0.faults.register(describer);
        let mut pipeline = Pipeline::new(&self.device, &catalog, store, faults, setup, contents.seed)?;
        pipeline.is_served = is_served;
        settings.resume(&catalog, &mut pipeline, &contents)?;

        let mut tables = Tables { catalog, pipeline, settings, long_calls: self.long_calls, skipped };
        tables.io().read_resident_tables()?;
        if self.default_seed.is_some() && tables.pipeline.store().is_some_and(|store| !store.has_flush()) {
            tables.pipeline.note_change();
        }
        self.device.launcher().wait_idle()?;
        Ok(tables)
    }

    /// Builds the tables for serving. [`Reader::edit`] fills them.
    ///
    /// # Errors
    /// If there is an optimizer, and as for [`Self::build`].
    pub fn build_reader(self) -> Result<Reader> {
        ensure!(self.optimizer.is_none(), InvalidInput, "a reader's tables take no optimizer");
        Reader::over(self.build_logged(true)?)
    }

    fn check(&self) -> Result<(Arc<Catalog>, Setup)> {
        let Self { pooling, bad_ids, allows_padding, ids_per_batch: ids, batches_in_flight: in_flight, tuning, .. } =
            *self;
        ensure!(ids <= MOST.ids_per_batch, Limit, "`ids_per_batch` is {ids}, and the limit is {}", MOST.ids_per_batch);
        ensure!(in_flight > 0, InvalidInput, "`batches_in_flight` must be at least 1");
        ensure!(
            in_flight <= MOST_IN_FLIGHT,
            Limit,
            "`batches_in_flight` is {in_flight}, and the limit is {MOST_IN_FLIGHT}"
        );
        let (tables, features, first_row) = (self.tables.clone(), self.features.clone(), Row(tuning.row_shift));
        let catalog = Catalog::new(tables, features, self.optimizer, first_row)?;
        let catalog = Arc::new(catalog.pooled_by(pooling, self.is_pooled_further, self.padding_key)?);
        let has_cache = catalog.groups.iter().any(|group| group.placement != Placement::Device);
        ensure!(
            self.cache_bytes.is_some() || !has_cache,
            InvalidInput,
            "tables in host memory or on disk need `cache_bytes`"
        );
        let setup = Setup {
            pooling,
            bad_ids,
            allows_padding,
            ages_keys_when_idle: self.ages_keys_when_idle,
            padding_key: self.padding_key.map(|key| hotrow_backend::Key(key.cast_unsigned())),
            training: self.training(&catalog)?,
            policy: self.cache_policy.unwrap_or_default(),
            cache_bytes: self.cache_bytes.unwrap_or(0),
            ids_per_batch: ids,
            batches_in_flight: in_flight,
            store_memory: self.store.memory(&self.device, &catalog),
            tuning,
        };
        Ok((catalog, setup))
    }

    fn training(&self, catalog: &Catalog) -> Result<Option<Training>> {
        let Self { max_gradient, check_gradients, rounding, .. } = *self;
        let Some(optimizer) = self.optimizer else {
            let settings = [
                ("max_gradient", max_gradient.is_some()),
                ("check_gradients", check_gradients == Some(true)),
                ("rounding", rounding.is_some()),
            ];
            let idle = settings.into_iter().find(|&(_, is_set)| is_set);
            return idle
                .map_or(Ok(None), |(name, _)| Err(error!(InvalidInput, "`{name}` is set, but there is no optimizer")));
        };
        max_gradient.map_or(Ok(()), |limit| check_positive(limit, "max_gradient"))?;
        let is_f32 = |entry: &Entry| entry.table.precision == Precision::F32;
        let is_idle = rounding == Some(Rounding::Stochastic) && catalog.entries.iter().all(is_f32);
        ensure!(!is_idle, InvalidInput, "`rounding` is stochastic, but no table has 16-bit weights");
        Ok(Some(Training {
            rule: Rule { stochastic: (rounding.unwrap_or_default() == Rounding::Stochastic).into(), ..optimizer.rule },
            adds_epsilon_first: optimizer.adds_epsilon_first,
            max_gradient,
            checks_gradients: check_gradients.unwrap_or(true),
        }))
    }
}
