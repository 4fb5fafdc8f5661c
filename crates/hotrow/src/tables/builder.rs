use std::sync::Arc;

use hotrow_backend::{
    Launcher, Memory, RowOrder, Slots, Stream,
    kernel::{Group, InitRows},
    records::{Rule, TableEntry},
};

use super::{
    BadIds, Optimizer, Placement, Pooling, Rounding, Table, Tables,
    batch::MOST_IDS,
    catalog::{Catalog, Entry, GroupShape},
    layout::{self, Shapes},
    optimizer::check_positive,
    training::Training,
    workspace::Workspaces,
};
use crate::{
    Device, Result,
    cache::{self, Cache, CachePolicy, CacheShape, Demand},
    error::{ensure, error},
};

const MOST_IN_FLIGHT: usize = 1024;

/// The settings of a set of [`Tables`].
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
    seed: u64,
    cache_bytes: Option<u64>,
    cache_policy: CachePolicy,
    ids_per_batch: usize,
    batches_in_flight: usize,
    pub(crate) tuning: Tuning,
}

/// Choices that only tests make.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tuning {
    /// Stage rows, even where kernels could read host memory.
    pub staged: bool,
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
            seed: 0,
            cache_bytes: None,
            cache_policy: CachePolicy::default(),
            ids_per_batch: 0,
            batches_in_flight: 2,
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

    /// How updated weights are fitted to 16 bits. The default is [`Rounding::Stochastic`].
    pub fn rounding(self, rounding: Rounding) -> Self {
        Self { rounding: Some(rounding), ..self }
    }

    /// The seed of the initial weights and of stochastic rounding. The default is 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// The most device memory for cached rows, their optimizer state included. Host tables need it set; 0 works.
    /// The cache's directory and its overflow area come on top. So do buffers with room for every id of a few batches,
    /// which are in host memory, except on wgpu adapters whose kernels cannot read it.
    pub fn cache_bytes(self, bytes: u64) -> Self {
        Self { cache_bytes: Some(bytes), ..self }
    }

    /// Which rows the cache keeps. The default is [`CachePolicy::Frequency`].
    pub fn cache_policy(self, cache_policy: CachePolicy) -> Self {
        Self { cache_policy, ..self }
    }

    /// The usual number of ids in a batch, so that buffers are sized once. They grow when a batch needs more.
    pub fn ids_per_batch(self, ids: usize) -> Self {
        Self { ids_per_batch: ids, ..self }
    }

    /// The usual number of prefetched batches that are alive at once. The default is 2. Buffers grow for more.
    pub fn batches_in_flight(self, batches: usize) -> Self {
        Self { batches_in_flight: batches, ..self }
    }

    /// Allocates the tables and writes their initial weights.
    ///
    /// # Errors
    /// If a setting is wrong or passes a limit, or the tables do not fit.
    pub fn build(self) -> Result<Tables> {
        let Self { ids_per_batch: ids, batches_in_flight: in_flight, .. } = self;
        ensure!(ids <= MOST_IDS, Limit, "`ids_per_batch` is {ids}, and the limit is {MOST_IDS}");
        let plausible = (1..=MOST_IN_FLIGHT).contains(&in_flight);
        ensure!(plausible, InvalidInput, "`batches_in_flight` is {in_flight}, and must be from 1 to {MOST_IN_FLIGHT}");
        let catalog = Arc::new(Catalog::new(self.tables.clone(), self.features.clone(), self.optimizer)?);
        let key_shift = self.tuning.key_shift;
        let (shapes, entries) = (Shapes::new(&catalog, self.pooling, key_shift)?, self.table_entries(&catalog));
        let training = self.training(&catalog, &entries)?;
        let mut ways = self.share_budget(&catalog)?.into_iter();

        let launcher = self.device.launcher();
        self.device.0.buffers.empty();
        let usual = Demand { largest_ids: ids, ..Demand::default() };
        let (mut groups, mut caches) = (Vec::new(), Vec::new());
        for (number, shape) in catalog.groups.iter().enumerate() {
            let entries = &catalog.entries[shape.tables.clone()];
            let tables: Vec<_> =
                entries.iter().map(|entry| (entry.rows.clone(), entry.table.initializer(self.seed))).collect();
            let keys = shape.keys.start + key_shift..shape.keys.end + key_shift;
            let name = match entries {
                [only] => format!("table {:?}", only.table.name),
                _ => format!("table {:?} and the others of its width", entries[0].table.name),
            };
            let slots = if shape.placement == Placement::Device {
                device_rows(launcher, &name, shape, &tables)?
            } else {
                let cache_shape = CacheShape {
                    policy: self.cache_policy,
                    group: number,
                    first_key: keys.start,
                    rows: shape.rows(),
                    format: shape.format,
                    ways: ways.next().unwrap_or(0),
                    usual_pins: (ids * in_flight * shape.features.len() / catalog.features.len()) as u64,
                };
                let mut cache = Cache::new(launcher, &name, cache_shape, &tables, self.tuning)?;
                cache.reserve(launcher, Demand { pinned_ids: ids * in_flight, ..usual }, false)?;
                let slots = cache.slots().clone();
                caches.push(cache);
                slots
            };
            groups.push(Group { tables: shape.tables.clone(), features: shape.features.clone(), keys, slots });
        }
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
            catalog,
            device: self.device.clone(),
        };
        launcher.wait_idle()?;
        Ok(tables)
    }

    fn table_entries(&self, catalog: &Catalog) -> Vec<TableEntry> {
        let shared_rate = self.optimizer.map_or(0.0, |optimizer| optimizer.learning_rate);
        let table = |entry: &Entry| TableEntry {
            first_key: self.tuning.key_shift + catalog.first_key(entry),
            learning_rate: entry.table.learning_rate.unwrap_or(shared_rate),
            noise_key: entry.table.initializer(self.seed).noise_key(),
        };
        catalog.entries.iter().map(table).collect()
    }

    fn training(&self, catalog: &Catalog, tables: &[TableEntry]) -> Result<Option<Training>> {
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
        Ok(Some(Training {
            optimizer,
            rule: Rule { stochastic: (rounding.unwrap_or_default() == Rounding::Stochastic).into(), ..optimizer.rule },
            max_gradient,
            check_gradients,
            tables: tables.into(),
            has_own_rate: catalog.entries.iter().map(|entry| entry.table.learning_rate.is_some()).collect(),
        }))
    }

    /// The ways of each host group's cache.
    fn share_budget(&self, catalog: &Catalog) -> Result<Vec<u32>> {
        let hosted = catalog.groups.iter().filter(|group| group.placement == Placement::Host);
        let sizes: Vec<_> = hosted.map(|group| (group.rows(), group.format.bytes() as u64)).collect();
        let budget = self.cache_bytes.or(sizes.is_empty().then_some(0));
        let budget = budget.ok_or_else(|| error!(InvalidInput, "tables in host memory need `cache_bytes`"))?;
        Ok(cache::share_budget(budget, &sizes))
    }
}

fn device_rows(launcher: &Launcher, name: &str, shape: &GroupShape, tables: &[cache::TableRows]) -> Result<Slots> {
    let rows = launcher.allocate_rows(name, shape.rows(), shape.format, RowOrder::Planar, Memory::Device)?;
    for (table, initializer) in tables.iter().cloned() {
        launcher.run(Stream::Compute, InitRows { rows: rows.clone(), table, initializer })?;
    }
    Ok(rows.into())
}
