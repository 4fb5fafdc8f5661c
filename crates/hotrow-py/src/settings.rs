//! Tables from the Python class `Settings`, whose choices are names in lower case.

use std::path::PathBuf;

use hotrow::{
    Adagrad, Adam, BadIds, CachePolicy, Device, Optimizer, Placement, Pooling, Precision, Rounding, RowwiseAdagrad,
    Sgd, Table, Tables, TablesBuilder, WeightDecay, binding,
};
use pyo3::prelude::*;

use crate::error::{Result, invalid};

pub const PRECISIONS: [(&str, Precision); 5] = [
    ("fp32", Precision::F32),
    ("fp16", Precision::F16),
    ("bf16", Precision::Bf16),
    ("int8", Precision::Int8),
    ("int4", Precision::Int4),
];
pub const POOLINGS: [(&str, Pooling); 3] = [("sum", Pooling::Sum), ("mean", Pooling::Mean), ("none", Pooling::None)];
pub const PLACEMENTS: [(&str, Placement); 3] =
    [("device", Placement::Device), ("host", Placement::Host), ("disk", Placement::Disk)];

#[derive(FromPyObject)]
struct TableSettings {
    name: String,
    rows: u64,
    width: usize,
    placement: String,
    /// The fraction of the table's size that it adds to the cache's budget, if no budget is given.
    cached_share: f64,
    initial: Option<Initial>,
    /// Set if it is keyed.
    keys: Option<KeyRules>,
}

#[derive(FromPyObject)]
struct KeyRules {
    admit_after: Option<u32>,
    expire_after: Option<u64>,
    max_keys: Option<u64>,
    expected_keys: Option<u64>,
}

/// What a keyed table of unknown size adds to the cache's budget, if no budget is given.
#[pyfunction]
pub fn keyed_cache_bytes(row_bytes: usize) -> usize {
    (row_bytes << 19).min(256 << 20)
}

impl TableSettings {
    fn table(&self) -> Table {
        let Some(rules) = &self.keys else { return Table::new(&self.name, self.rows, self.width) };
        let table = rules.admit_after.into_iter().fold(Table::keyed(&self.name, self.width), Table::admit_after);
        let table = rules.expire_after.into_iter().fold(table, Table::expire_after);
        let table = rules.max_keys.into_iter().fold(table, Table::max_keys);
        rules.expected_keys.into_iter().fold(table, Table::expected_keys)
    }

    /// What it adds to the cache's budget, if no budget is given.
    fn cached_bytes(&self, row_bytes: usize) -> f64 {
        match self.keys.as_ref().map_or(Some(self.rows), |rules| rules.expected_keys.or(rules.max_keys)) {
            Some(rows) => (self.cached_share * rows as f64).ceil() * row_bytes as f64,
            None if self.cached_share > 0.0 => keyed_cache_bytes(row_bytes) as f64,
            None => 0.0,
        }
    }
}

/// The initial weights of a shard of a larger table.
#[derive(FromPyObject)]
pub struct Initial {
    table: String,
    first_row: u64,
    first_column: u32,
    spread: f32,
    is_normal: bool,
}

impl Initial {
    pub fn of(&self, shard: Table) -> Table {
        spread(shard, self.spread, self.is_normal).shard_of(&self.table, self.first_row, self.first_column)
    }
}

fn spread(table: Table, spread: f32, is_normal: bool) -> Table {
    if is_normal { table.initial_deviation(spread) } else { table.initial_bound(spread) }
}

#[derive(FromPyObject)]
pub struct OptimizerSettings {
    name: String,
    learning_rate: f32,
    epsilon: f32,
    betas: (f32, f32),
    l2: f32,
    decay: f32,
    max_norm: f32,
}

#[derive(FromPyObject)]
pub struct Settings {
    tables: Vec<TableSettings>,
    features: Vec<usize>,
    precision: String,
    initial_bound: f32,
    pooling: String,
    optimizer: OptimizerSettings,
    max_gradient: Option<f32>,
    stochastic_rounding: bool,
    skips_bad_ids: bool,
    is_lru: bool,
    cache_bytes: Option<u64>,
    host_cache_bytes: u64,
    store: Option<PathBuf>,
    seed: Option<u64>,
    drawn_seed: Option<u64>,
    allows_padding: bool,
    is_nn: bool,
    overwrites_store: bool,
    is_shard: bool,
    padding_id: Option<i64>,
    is_pooled_further: bool,
}

pub fn choose<T, const N: usize>(name: &str, choices: [(&str, T); N]) -> Result<T> {
    let found = choices.into_iter().find_map(|(known, choice)| (known == name).then_some(choice));
    found.ok_or_else(|| invalid(format!("{name:?} is not a known setting")))
}

/// The name that [`choose`] takes for `choice`.
pub fn name_of<T: PartialEq, const N: usize>(choice: T, choices: [(&str, T); N]) -> String {
    choices.into_iter().filter(|(_, known)| *known == choice).map(|(name, _)| name).collect()
}

impl OptimizerSettings {
    pub fn build(&self) -> Result<Optimizer> {
        let Self { learning_rate: rate, epsilon, betas: (beta1, beta2), l2, decay, max_norm, .. } = *self;
        let adam = |adam: Adam| adam.epsilon(epsilon).betas(beta1, beta2).weight_decay(decay).into();
        let mut rowwise = RowwiseAdagrad::new(rate).epsilon(epsilon);
        if l2 != 0.0 || decay != 0.0 {
            rowwise = rowwise.weight_decay(if l2 != 0.0 { WeightDecay::L2(l2) } else { WeightDecay::Decoupled(decay) });
        }
        if max_norm != 0.0 {
            rowwise = rowwise.max_norm(max_norm);
        }
        let choices = [
            ("exact_sgd", Sgd::new(rate).into()),
            ("exact_adagrad", Adagrad::new(rate).epsilon(epsilon).into()),
            ("exact_rowwise_adagrad", rowwise.into()),
            ("adam", adam(Adam::new(rate))),
            ("sparse_adam", adam(Adam::sparse(rate))),
            ("partial_rowwise_adam", adam(Adam::partial_rowwise(rate))),
        ];
        choose(&self.name, choices)
    }
}

#[pyfunction]
pub fn check_optimizer(optimizer: OptimizerSettings) -> Result<()> {
    Ok(binding::check_optimizer(optimizer.build()?)?)
}

impl Settings {
    /// Checks each table's shape, with no device.
    pub fn check_shapes(&self) -> Result<()> {
        Ok(self.tables.iter().try_for_each(|settings| settings.table().bytes_per_row(Sgd::new(0.0)).map(drop))?)
    }

    pub fn builder(&self, device: &Device) -> Result<TablesBuilder> {
        let optimizer = self.optimizer.build()?;
        let mut builder = Tables::builder(device).optimizer(optimizer).pooling(choose(&self.pooling, POOLINGS)?);
        let (mut shared_bytes, mut has_cache) = (0.0, false);
        for settings @ TableSettings { placement, initial, .. } in &self.tables {
            let (placement, precision) = (choose(placement, PLACEMENTS)?, choose(&self.precision, PRECISIONS)?);
            let table = settings.table().placement(placement).precision(precision);
            // FBGEMM caches no optimizer state. Counting at most a word of it keeps the cache about as large as FBGEMM's.
            let row_bytes = table.bytes_per_row(optimizer)?.min(table.bytes_per_row(RowwiseAdagrad::new(0.0))?);
            shared_bytes += settings.cached_bytes(row_bytes);
            has_cache |= placement != Placement::Device;
            builder = builder.table(match initial {
                Some(initial) => initial.of(table),
                None => spread(table, self.initial_bound, self.is_nn),
            });
        }
        for &table in &self.features {
            let missing = || invalid(format!("`feature_table_map` has {table}, and there is no such table"));
            builder = builder.feature(&self.tables.get(table).ok_or_else(missing)?.name);
        }
        if let Some(limit) = self.max_gradient {
            builder = builder.max_gradient(limit);
        }
        if !self.stochastic_rounding {
            builder = builder.rounding(Rounding::Nearest);
        }
        if self.skips_bad_ids {
            builder = builder.bad_ids(BadIds::Skip);
        }
        if self.is_lru && has_cache {
            builder = builder.cache_policy(CachePolicy::Lru);
        }
        if let Some(folder) = &self.store {
            builder =
                builder.store(folder).overwrite_store(self.overwrites_store).host_cache_bytes(self.host_cache_bytes);
        }
        if let Some(seed) = self.drawn_seed {
            builder = builder.default_seed(seed);
        }
        if let Some(seed) = self.seed {
            builder = builder.seed(seed);
        }
        if has_cache {
            builder = builder.cache_bytes(self.cache_bytes.unwrap_or(shared_bytes as u64));
        }
        builder = builder.pooled_further(self.is_pooled_further || self.padding_id.is_some() && self.pooling != "none");
        Ok(builder.allow_padding(self.allows_padding).age_keys_when_idle(self.is_shard).padding_key(self.padding_id))
    }
}
