//! The description of the tables that a store or a checkpoint holds, and the checks that it fits the caller's tables.
//! In these checks `ours` describes the caller's tables.

use std::{fmt::Debug, ops::Range};

use hotrow_backend::{
    Encoding, Error, Result, RowFormat, error,
    init::{Distribution, Initializer},
};
use serde::{Deserialize, Serialize};

use crate::{Position, Unwritten, files::damaged};

/// Which optimizer wrote a row's state, and so how that state is laid out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs)]
pub enum OptimizerKind {
    Sgd,
    Adagrad,
    RowwiseAdagrad,
    Adam,
    PartialRowwiseAdam,
}

impl OptimizerKind {
    /// Where the first and the second moment are among the state words of a row of `width`. Either may be empty.
    pub fn moments(self, width: usize) -> [Range<usize>; 2] {
        let (first, second) = match self {
            Self::Sgd => (0, 0),
            Self::Adagrad => (0, width),
            Self::RowwiseAdagrad => (0, 1),
            Self::Adam => (width, width),
            Self::PartialRowwiseAdam => (width, 1),
        };
        [0..first, first..first + second]
    }

    /// The number of state words in a row of `width`.
    pub fn state_words(self, width: usize) -> usize {
        let words = self.moments(width)[1].end;
        // Padding keeps 16-byte accesses to the first moment.
        if self == Self::PartialRowwiseAdam && width.is_multiple_of(4) { words.next_multiple_of(4) } else { words }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Encoding", rename_all = "snake_case")]
enum Precision {
    F32,
    F16,
    Bf16,
    Int8,
    Int4,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Distribution", rename_all = "snake_case")]
enum StoredDistribution {
    Uniform,
    Normal,
}

fn is_uniform(distribution: &Distribution) -> bool {
    *distribution == Distribution::Uniform
}

/// Where a shard lies in the larger table whose initial weights it has.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    /// The larger table's name.
    pub table: String,
    /// The row of the larger table that is the shard's first.
    pub row: u64,
    /// The column of the larger table that is the shard's first.
    pub column: u32,
}

/// One table's name, shape and initial values.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableLayout {
    /// Its name.
    pub name: String,
    /// How many rows it declares, or 0 if it is keyed.
    pub rows: u64,
    /// The weights in a row.
    pub width: u32,
    /// How the weights are stored.
    #[serde(with = "Precision")]
    pub precision: Encoding,
    /// The bound of its initial weights, or their standard deviation if they are normal. It is an `f32`, widened so that
    /// its decimal digits read back as the same `f32`.
    pub initial_bound: f64,
    /// How its initial weights are spread.
    #[serde(default, with = "StoredDistribution", skip_serializing_if = "is_uniform")]
    pub initial_distribution: Distribution,
    /// Set if it is a shard of a larger table.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
    /// In a store, the table's number in its engine keys. If `None`, that is its position in [`Contents::tables`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub number: Option<u16>,
    /// Set if its rows that were never written are those of another table, and not its own initial ones.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub copied_from: Option<Box<Source>>,
}

/// A table that another was copied from, in another precision.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Source {
    /// The seed of its initial weights.
    pub seed: u64,
    /// The table.
    pub table: TableLayout,
}

impl Source {
    /// The most sources in a chain, which keeps its JSON shallow enough to read.
    pub(crate) const MOST_COPIES: usize = 32;
}

/// How a bag's rows become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs)]
pub enum Pooling {
    Sum,
    Mean,
    None,
}

/// How the tables were looked up, so that a server can do the same.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lookups {
    /// The name of each feature's table, in batch order.
    pub features: Vec<String>,
    /// Nothing if the application did some of the pooling itself.
    pub pooling: Option<Pooling>,
    /// A key that reads zeros in every keyed table.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub padding_key: Option<i64>,
}

/// One table's learning rate. Each value is an `f32`, widened so that its decimal digits read back as the same `f32`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LearningRate {
    /// The rate of the next step.
    pub value: f64,
    /// Whether the table has a rate of its own, and so no longer follows the optimizer's rate.
    pub is_own: bool,
    /// The rate that the table was built with. Version 1 of each format does not record it.
    #[serde(default)]
    pub built: Option<f64>,
}

impl LearningRate {
    /// The rate after a load: `saved` if the table is built with the same rate as when it was saved, or else `self`.
    pub(crate) fn resumed(self, saved: Self) -> Self {
        let is_built_as_before = match (saved.built, self.built) {
            (Some(before), Some(now)) => before as f32 == now as f32,
            _ => saved.is_own || !self.is_own,
        };
        if is_built_as_before {
            Self { value: (saved.value as f32).into(), is_own: saved.is_own, built: self.built }
        } else {
            self
        }
    }
}

impl TableLayout {
    /// Whether every `i64` is one of its ids.
    pub fn is_keyed(&self) -> bool {
        self.rows == 0
    }

    /// Its initial weights.
    pub fn initializer(&self, seed: u64) -> Initializer {
        let of = |name| Initializer::new(seed, name, self.initial_distribution, self.initial_bound as f32);
        match &self.origin {
            None => of(&self.name),
            Some(Origin { table, row, column }) => of(table).starting_at(*row, *column),
        }
    }

    /// How a stored table's rows differ from those of `ours`. If they are to be `converted`, `ours` may have more of them, and
    /// another precision.
    pub(crate) fn shape_mismatches(&self, ours: &Self, converted: bool) -> Vec<String> {
        let kind = |table: &Self| if table.is_keyed() { "keyed" } else { "fixed" };
        let rows = self.mismatch("row count", self.rows, ours.rows).filter(|_| !converted || self.rows > ours.rows);
        let mismatches = [
            self.mismatch("kind", kind(self), kind(ours)).or(rows),
            self.mismatch("width", self.width, ours.width),
            self.mismatch("precision", self.precision, ours.precision).filter(|_| !converted),
        ];
        mismatches.into_iter().flatten().collect()
    }

    /// Why the rows that were not stored would read otherwise in `ours`.
    pub(crate) fn initial_mismatches(&self, ours: &Self) -> Vec<String> {
        let mismatches = [
            self.mismatch("initial distribution", self.initial_distribution, ours.initial_distribution),
            self.mismatch("origin", &self.origin, &ours.origin),
            self.mismatch("initial bound", self.initial_bound as f32, ours.initial_bound as f32),
        ];
        mismatches.into_iter().flatten().collect()
    }

    fn mismatch<T: Debug + PartialEq>(&self, what: &str, stored: T, ours: T) -> Option<String> {
        (stored != ours).then(|| format!("the {what} of table {:?} is {stored:?} there, and {ours:?} here", self.name))
    }
}

/// Fails with all the `mismatches`, if there are any.
pub(crate) fn differs(mismatches: Vec<String>) -> Result<()> {
    if mismatches.is_empty() { Ok(()) } else { Err(different_layout(&mismatches.join("; "))) }
}

fn different_layout(how: &str) -> Error {
    error!(InvalidInput, "it has a different layout: {how}")
}

/// Everything that a store or a checkpoint holds besides the rows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Contents {
    /// Defines the rows that were never written, and stochastic rounding.
    pub seed: u64,
    /// The step counter.
    pub steps: u64,
    /// The optimizer whose state the rows carry.
    pub optimizer: Option<OptimizerKind>,
    /// The tables, in the order of their names.
    pub tables: Vec<TableLayout>,
    /// One for each table. There are none without an optimizer, or in a store of version 1.
    #[serde(default)]
    pub learning_rates: Vec<LearningRate>,
    /// In a store, the seed that its tables were last built with, which a load may since have replaced.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub built_seed: Option<u64>,
    /// In a store, the steps that the keys of keyed tables have aged by. Each key has the value at which it was last trained.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub key_clock: u64,
    /// In a store, the names of the keyed tables of each pool, or none for a pool that is retired.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pools: Vec<Vec<String>>,
    /// Version 1 of each format does not record it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lookups: Option<Lookups>,
    /// In a store, the checkpoint or change file whose weights it has, if there is one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub position: Option<Position>,
    /// Whether its weights only stand for those of its position, as after rounding. It then takes that position's change
    /// files, but tables that load it write none of their own.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_converted: bool,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

impl Contents {
    /// The most that `steps` may be.
    pub const MOST_STEPS: u64 = 1 << 62;
    /// The most weights in a row.
    pub const MOST_WIDTH: u32 = 1 << 14;
    /// The most rows in a table.
    pub const MOST_ROWS: u64 = 1 << 48;
    /// The most occurrences that a key may wait for.
    pub const MOST_OCCURRENCES: u64 = 1 << 31;

    /// The position in [`Self::tables`] of the table called `name`.
    pub fn find_table(&self, name: &str) -> Result<usize> {
        self.position_of(name).ok_or_else(|| different_layout(&format!("it has no table {name:?}")))
    }

    /// Each pool that is not retired, and the name of one of its tables, which all have one format.
    pub fn live_pools(&self) -> impl Iterator<Item = (usize, &String)> {
        self.pools.iter().enumerate().filter_map(|(pool, names)| Some((pool, names.first()?)))
    }

    pub(crate) fn position_of(&self, name: &str) -> Option<usize> {
        self.tables.binary_search_by(|table| table.name[..].cmp(name)).ok()
    }

    /// The lowest version of a checkpoint or a store that can describe these tables.
    pub(crate) fn version(&self) -> u32 {
        let version_of = |table: &TableLayout| match () {
            _ if table.copied_from.is_some() => 4,
            _ if table.is_keyed() => 3,
            _ => 2,
        };
        self.tables.iter().map(version_of).fold(2, u32::max)
    }

    /// What a row of a table holds.
    pub fn format(&self, table: usize) -> RowFormat {
        let TableLayout { width, precision, .. } = self.tables[table];
        let state = self.optimizer.map_or(0, |optimizer| optimizer.state_words(width as usize));
        RowFormat { encoding: precision, width, state: state as u32 }
    }

    /// The initial weights of a table.
    pub fn initializer(&self, table: usize) -> Initializer {
        self.tables[table].initializer(self.seed)
    }

    /// The rows of a table that were never written.
    pub fn unwritten(&self, table: usize) -> Unwritten {
        self.tables[table].unwritten(self.seed)
    }

    /// A table's number in a store's engine keys. It stays the same when the store gains other tables.
    pub(crate) fn engine_number(&self, table: usize) -> usize {
        self.tables[table].number.map_or(table, usize::from)
    }

    /// Checks what every reader relies on.
    pub(crate) fn check_is_sound(&self) -> Result<()> {
        if self
            .tables
            .iter()
            .any(|table| !(1..=Self::MOST_WIDTH).contains(&table.width) || table.rows > Self::MOST_ROWS)
        {
            return Err(damaged("one of its tables has a shape that none can have"));
        }
        if !self.tables.is_sorted_by(|one, next| one.name < next.name)
            || self.steps.max(self.key_clock) > Self::MOST_STEPS
        {
            return Err(damaged("its tables are out of order, or its step count is out of range"));
        }
        let are_rates = self.learning_rates.iter().all(|rate| (0.0..=f32::MAX).contains(&(rate.value as f32)));
        if !are_rates || ![0, self.optimizer.map_or(0, |_| self.tables.len())].contains(&self.learning_rates.len()) {
            return Err(damaged("its learning rates are wrong"));
        }
        Ok(())
    }

    /// How a store's tables differ from `ours`. It may lack a table if `optional` holds for its position in `ours`.
    pub(crate) fn mismatches(&self, ours: &Self, optional: impl Fn(usize) -> bool) -> Vec<String> {
        let of_table = |(position, table): (usize, &TableLayout)| match self.position_of(&table.name) {
            Some(stored) => {
                let stored = &self.tables[stored];
                [stored.shape_mismatches(table, false), stored.initial_mismatches(table)].concat()
            }
            None => Vec::from_iter((!optional(position)).then(|| format!("it has no table {:?}", table.name))),
        };
        let extra = self.tables.iter().filter(|table| ours.position_of(&table.name).is_none());
        let extra = extra.map(|table| format!("it also has table {:?}", table.name));
        ours.tables.iter().enumerate().flat_map(of_table).chain(extra).chain(self.optimizer_mismatch(ours)).collect()
    }

    /// Takes the learning rates of `stored`, for the tables that are built as they were then.
    pub(crate) fn resume_rates(&mut self, stored: &Self) {
        for (table, rate) in self.tables.iter().zip(&mut self.learning_rates) {
            let saved = stored.position_of(&table.name).and_then(|position| stored.learning_rates.get(position));
            *rate = saved.map_or(*rate, |&saved| rate.resumed(saved));
        }
    }

    /// A copy with only the tables that are `kept`.
    pub fn only(&self, kept: impl Fn(&TableLayout) -> bool) -> Self {
        let rates = self.tables.iter().zip(&self.learning_rates).filter(|(table, _)| kept(table));
        let learning_rates = rates.map(|(_, &rate)| rate).collect();
        let tables = self.tables.iter().filter(|table| kept(table)).cloned().collect();
        Self { tables, learning_rates, pools: Vec::new(), lookups: None, ..*self }
    }

    /// A copy whose tables have other names.
    pub(crate) fn renamed(&self, name_of: impl Fn(&str) -> String) -> Self {
        let mut named = Vec::from_iter(self.tables.iter().map(|table| name_of(&table.name)).zip(0..));
        named.sort_unstable();
        let learning_rates = named.iter().filter_map(|&(_, old)| self.learning_rates.get(old).copied()).collect();
        let tables = named.into_iter().map(|(name, old)| TableLayout { name, ..self.tables[old].clone() }).collect();
        Self { tables, learning_rates, ..self.only(|_| false) }
    }

    pub(crate) fn optimizer_mismatch(&self, ours: &Self) -> Option<String> {
        let [stored, own] =
            [self, ours].map(|side| side.optimizer.map_or("none".into(), |optimizer| format!("{optimizer:?}")));
        (self.optimizer != ours.optimizer).then(|| format!("the optimizer is {stored} there, and {own} here"))
    }
}
