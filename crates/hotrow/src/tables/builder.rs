use std::{path::PathBuf, sync::Arc};

use hotrow_backend::{
    Launcher, Memory, RowOrder, Slots, Stream,
    kernel::{Group, InitRows},
    records::{Rule, TableEntry},
};

use super::{
    BadIds, Optimizer, Placement, Pooling, Precision, Rounding, Table, Tables,
    catalog::{Catalog, Entry, GroupShape},
    layout::{self, Shapes},
    optimizer::check_positive,
    store::StoreSettings,
    training::Training,
    workspace::Workspaces,
};
use crate::{
    Device, Result,
    cache::{self, Area, Cache, CachePolicy, CacheShape, Claim, Demand, Home, Packing},
    error::{ensure, error},
    limits::MOST,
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
    check_gradients: bool,
    rounding: Option<Rounding>,
    seed: Option<u64>,
    cache_bytes: Option<u64>,
    cache_policy: Option<CachePolicy>,
    ids_per_batch: usize,
    batches_in_flight: usize,
    pub(crate) store: StoreSettings,
    pub(crate) tuning: Tuning,
}

/// Choices that only tests make.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tuning {
    /// Whether to stage rows where kernels could read host memory, whichever would be faster.
    pub staged: Option<bool>,
    /// Which misses workers pack for tables that are not staged, likewise.
    pub packing: Option<Packing>,
    /// The rows of each overflow area that are in device memory.
    pub near_overflow_rows: Option<u64>,
    /// Added to every key, so that small tables have keys of any size.
    pub key_shift: u64,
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
            check_gradients: false,
            rounding: None,
            seed: None,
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

    /// The optimizer. Without one the tables can be looked up and written, but not trained.
    pub fn optimizer(self, optimizer: impl Into<Optimizer>) -> Self {
        Self { optimizer: Some(optimizer.into()), ..self }
    }

    /// Holds each element of the output's gradient to plus or minus `limit`, before the gradients of a row are summed.
    /// The default is no limit.
    pub fn max_gradient(self, limit: f32) -> Self {
        Self { max_gradient: Some(limit), ..self }
    }

    /// Whether a backward pass first checks that its gradient and its batch's weights are finite. If they are not, it
    /// changes nothing, and the next wait returns an error. The default is no check.
    pub fn check_gradients(self, check_gradients: bool) -> Self {
        Self { check_gradients, ..self }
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

    /// The most device memory for cached rows, their optimizer state included. Host and disk tables need it set;
    /// 0 works. The cache's directory and its overflow area come on top. So do buffers with room for every id of a few
    /// batches, which are in host memory, except on wgpu adapters whose kernels cannot read it.
    pub fn cache_bytes(self, bytes: u64) -> Self {
        Self { cache_bytes: Some(bytes), ..self }
    }

    /// The folder for the disk tables, which need one. It is made if it is missing. If it holds a store, they start as
    /// its last [`Tables::flush`] left them, and so does the step counter. Tables with other placements are not in it.
    pub fn store(mut self, folder: impl Into<PathBuf>) -> Self {
        self.store.folder = Some(folder.into());
        self
    }

    /// Whether the disk tables start afresh, whatever the store holds. What it holds stays until the first flush or
    /// load replaces it. The default is to reopen it.
    pub fn overwrite_store(mut self, overwrite: bool) -> Self {
        self.store.overwrite = overwrite;
        self
    }

    /// The most host memory for the L2 cache, which keeps rows of disk tables. They need it set; 0 works.
    pub fn host_cache_bytes(mut self, bytes: u64) -> Self {
        self.store.cache_bytes = Some(bytes);
        self
    }

    /// Which rows the device's cache keeps. It needs a host or disk table. The default is [`CachePolicy::Frequency`].
    pub fn cache_policy(self, cache_policy: CachePolicy) -> Self {
        Self { cache_policy: Some(cache_policy), ..self }
    }

    /// The usual number of ids in a batch, so that buffers are sized once. They grow when a batch needs more. Without it,
    /// the first batch decides how much of a cache's overflow area is on the device.
    pub fn ids_per_batch(self, ids: usize) -> Self {
        Self { ids_per_batch: ids, ..self }
    }

    /// The usual number of prefetched batches that are alive at once. The default is 2. Buffers grow for more.
    pub fn batches_in_flight(self, batches: usize) -> Self {
        Self { batches_in_flight: batches, ..self }
    }

    /// Allocates the tables and writes their initial weights, and opens their store.
    ///
    /// # Errors
    /// If a setting is wrong or passes a limit, or the tables do not fit. If the store is in use, damaged, from a newer
    /// release, or of other disk tables, another kind of optimizer or another seed. It is then left as it is.
    pub fn build(self) -> Result<Tables> {
        let Self { ids_per_batch: ids, batches_in_flight: in_flight, .. } = self;
        ensure!(ids <= MOST.ids_per_batch, Limit, "`ids_per_batch` is {ids}, and the limit is {}", MOST.ids_per_batch);
        ensure!(in_flight > 0, InvalidInput, "`batches_in_flight` must be at least 1");
        ensure!(
            in_flight <= MOST_IN_FLIGHT,
            Limit,
            "`batches_in_flight` is {in_flight}, and the limit is {MOST_IN_FLIGHT}"
        );
        let catalog = Arc::new(Catalog::new(self.tables.clone(), self.features.clone(), self.optimizer)?);
        let key_shift = self.tuning.key_shift;
        let shapes = Shapes::new(&catalog, self.pooling, key_shift)?;
        let mut ways = self.share_budget(&catalog)?.into_iter();
        let mut training = self.training(&catalog)?;
        let store = self.store.open(&self.device, &catalog, self.optimizer, self.seed)?;
        let stored = store.as_ref().map(|store| store.contents());
        let (seed, steps) = stored.map_or((self.seed.unwrap_or(0), 0), |stored| (stored.seed, stored.steps));
        let entries = self.table_entries(&catalog, seed);
        training.iter_mut().for_each(|training| training.tables.clone_from(&entries));
        let mut disk_groups = store.iter().flat_map(|store| (0..).map(|group| store.rows(group)));

        let launcher = self.device.launcher();
        self.device.0.buffers.empty();
        let usual = Demand { largest_ids: ids, ..Demand::default() };
        let (mut groups, mut caches) = (Vec::new(), Vec::new());
        for (number, shape) in catalog.groups.iter().enumerate() {
            let entries = &catalog.entries[shape.tables.clone()];
            let tables: Vec<_> =
                entries.iter().map(|entry| (entry.rows.clone(), entry.table.initializer(seed))).collect();
            let keys = shape.keys.start + key_shift..shape.keys.end + key_shift;
            let name = match entries {
                [only] => format!("table {:?}", only.table.name),
                _ => format!("table {:?} and the others of its width", entries[0].table.name),
            };
            let slots = if shape.placement == Placement::Device {
                device_rows(launcher, &name, shape, &tables)?
            } else {
                let cache_shape = CacheShape {
                    policy: self.cache_policy.unwrap_or_default(),
                    group: number,
                    first_key: keys.start,
                    rows: shape.rows(),
                    format: shape.format,
                    ways: ways.next().unwrap_or(0),
                };
                let Tuning { staged, packing, .. } = self.tuning;
                let home = match (shape.placement == Placement::Disk).then(|| disk_groups.next()).flatten() {
                    Some(rows) => Home::on_disk(rows),
                    None => Home::in_memory(launcher, &name, &cache_shape, &tables, staged, packing)?,
                };
                let pins_an_id = (in_flight * shape.features.len()) as f64 / catalog.features.len() as f64;
                let area = Area { name, tables, pins_an_id, fixed_entries: self.tuning.near_overflow_rows };
                let mut cache = Cache::new(launcher, cache_shape, area, home, ids)?;
                cache.reserve(launcher, Demand { pinned_ids: ids * in_flight, ..usual }, false)?;
                let slots = cache.slots().clone();
                caches.push(cache);
                slots
            };
            groups.push(Group { tables: shape.tables.clone(), features: shape.features.clone(), keys, slots });
        }
        drop(disk_groups);
        hotrow_backend::host::check_promised()?;
        let described = catalog.clone();
        let tables = Tables {
            layout: Arc::new(layout::upload(launcher, &catalog, &entries, self.pooling, self.bad_ids, key_shift)?),
            groups: groups.into(),
            caches,
            shapes,
            training,
            source: self.device.0.faults.register(move |fault| described.describe(fault)),
            workspaces: Workspaces::new(ids, catalog.groups.len()),
            finished: Arc::default(),
            demand: usual,
            undelivered: None,
            broken: None,
            seed,
            store,
            catalog,
            device: self.device.clone(),
        };
        tables.upload_steps(steps)?;
        launcher.wait_idle()?;
        Ok(tables)
    }

    fn table_entries(&self, catalog: &Catalog, seed: u64) -> Vec<TableEntry> {
        let shared_rate = self.optimizer.map_or(0.0, |optimizer| optimizer.learning_rate);
        let table = |entry: &Entry| TableEntry {
            first_key: self.tuning.key_shift + catalog.first_key(entry),
            learning_rate: entry.table.learning_rate.unwrap_or(shared_rate),
            noise_key: entry.table.initializer(seed).noise_key(),
        };
        catalog.entries.iter().map(table).collect()
    }

    /// Without its tables' entries, which need the store's seed.
    fn training(&self, catalog: &Catalog) -> Result<Option<Training>> {
        let Self { max_gradient, check_gradients, rounding, .. } = *self;
        let Some(optimizer) = self.optimizer else {
            let settings = [
                ("max_gradient", max_gradient.is_some()),
                ("check_gradients", check_gradients),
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
            optimizer,
            rule: Rule { stochastic: (rounding.unwrap_or_default() == Rounding::Stochastic).into(), ..optimizer.rule },
            max_gradient,
            check_gradients,
            tables: Vec::new(),
            has_own_rate: catalog.entries.iter().map(|entry| entry.table.learning_rate.is_some()).collect(),
        }))
    }

    /// The ways of each cache.
    fn share_budget(&self, catalog: &Catalog) -> Result<Vec<u32>> {
        let claim = |group: &GroupShape| Claim {
            rows: group.rows(),
            row_bytes: group.format.bytes() as u64,
            is_on_disk: group.placement == Placement::Disk,
        };
        let claims: Vec<_> =
            catalog.groups.iter().filter(|group| group.placement != Placement::Device).map(claim).collect();
        let is_idle = self.cache_policy.is_some() && claims.is_empty();
        ensure!(!is_idle, InvalidInput, "`cache_policy` is set, but no table is in host memory or on disk");
        let budget = self.cache_bytes.or(claims.is_empty().then_some(0));
        let budget =
            budget.ok_or_else(|| error!(InvalidInput, "tables in host memory or on disk need `cache_bytes`"))?;
        Ok(cache::share_budget(budget, &claims))
    }
}

fn device_rows(launcher: &Launcher, name: &str, shape: &GroupShape, tables: &[cache::TableRows]) -> Result<Slots> {
    let rows = launcher.allocate_rows(name, shape.rows(), shape.format, RowOrder::Planar, Memory::Device)?;
    for (table, initializer) in tables.iter().cloned() {
        launcher.run(Stream::Compute, InitRows { rows: rows.clone(), table, initializer })?;
    }
    Ok(rows.into())
}
