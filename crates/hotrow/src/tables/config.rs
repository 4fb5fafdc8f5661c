//! What a user says about tables before they exist.

use hotrow_backend::{
    Encoding, RowFormat,
    init::{Distribution, Initializer},
};
use hotrow_store::{Contents, Origin, TableLayout};

use super::optimizer::{Optimizer, SMALLEST_SETTING, check_rate};
use crate::{Result, ensure, limits::MOST};

/// Where a table's rows live.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Placement {
    /// In device memory.
    #[default]
    Device,
    /// In host memory, with the rows in use and the hottest others cached on the device.
    Host,
    /// In the folder of [`crate::TablesBuilder::store`], cached in host memory and on the device. A row takes space
    /// only once it is written.
    Disk,
}

/// How a bag's rows become one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Pooling {
    /// The rows' sum, taken in the order of their ids' positions.
    #[default]
    Sum,
    /// The rows' mean. An empty bag gives zeros.
    Mean,
    /// The rows stay apart: the output has a row for each id. All tables must have one width, and ids take no weights.
    None,
}

impl Pooling {
    pub(crate) fn stored(self) -> hotrow_store::Pooling {
        match self {
            Self::Sum => hotrow_store::Pooling::Sum,
            Self::Mean => hotrow_store::Pooling::Mean,
            Self::None => hotrow_store::Pooling::None,
        }
    }

    pub(crate) fn of(stored: hotrow_store::Pooling) -> Self {
        match stored {
            hotrow_store::Pooling::Sum => Self::Sum,
            hotrow_store::Pooling::Mean => Self::Mean,
            hotrow_store::Pooling::None => Self::None,
        }
    }
}

/// How a table stores its weights. Arithmetic and optimizer state are `f32` for all of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// IEEE single precision.
    #[default]
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an `f32`.
    Bf16,
    /// For serving: an `f16` scale, an `f16` bias, then a byte `q` for each weight `q * scale + bias`.
    Int8,
    /// For serving: an `f16` scale, an `f16` bias, then four bits `q` for each weight, the low bits of a byte first.
    Int4,
}

impl Precision {
    fn of(encoding: Encoding) -> Self {
        match encoding {
            Encoding::F32 => Self::F32,
            Encoding::F16 => Self::F16,
            Encoding::Bf16 => Self::Bf16,
            Encoding::Int8 => Self::Int8,
            Encoding::Int4 => Self::Int4,
        }
    }

    pub(crate) fn encoding(self) -> Encoding {
        match self {
            Self::F32 => Encoding::F32,
            Self::F16 => Encoding::F16,
            Self::Bf16 => Encoding::Bf16,
            Self::Int8 => Encoding::Int8,
            Self::Int4 => Encoding::Int4,
        }
    }
}

/// How an updated weight is fitted to an `f16` or `bf16` table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Rounding {
    /// Up or down at random, so that the mean is exact and small updates add up. The draw depends only on the seed,
    /// the table's name, the step, the row and the column.
    #[default]
    Stochastic,
    /// To the nearest, with ties to even. An update of less than half a step is lost.
    Nearest,
}

/// What an id outside its table does. Either way it reads as zeros, and counts in its bag's length.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BadIds {
    /// The id makes a [bad batch](crate#bad-input), which changes no row.
    #[default]
    Refuse,
    /// The rest of its batch trains, and [`crate::Tables::skipped_ids`] counts it.
    Skip,
}

/// What only a keyed table can be told. The methods of [`Table`] with the same names say what each means.
#[derive(Clone, Copy, Debug, Default)]
pub struct KeyRules {
    pub admit_after: Option<u32>,
    pub expire_after: Option<u64>,
    pub max_keys: Option<u64>,
    pub expected_keys: Option<u64>,
}

impl KeyRules {
    fn check(self, table: &str, is_keyed: bool) -> Result<()> {
        for (name, value, most) in [
            ("admit_after", self.admit_after.map(u64::from), Contents::MOST_OCCURRENCES),
            ("expire_after", self.expire_after, u64::MAX),
            ("max_keys", self.max_keys, u64::MAX),
            ("expected_keys", self.expected_keys, MOST.keys),
        ] {
            let Some(value) = value else { continue };
            ensure!(is_keyed, InvalidInput, "table {table:?} has `{name}`, but it is not keyed");
            ensure!(value > 0, InvalidInput, "`{name}` of table {table:?} must be at least 1");
            ensure!(value <= most, Limit, "`{name}` of table {table:?} is {value}, and the limit is {most}");
        }
        Ok(())
    }
}

/// The description of one table.
///
/// ```
/// use hotrow::{Device, Placement, Precision, Table, Tables};
///
/// let item = Table::new("item", 100_000, 16).placement(Placement::Host).precision(Precision::F16).initial_bound(0.0);
/// let mut tables = Tables::builder(&Device::best()?).table(item).cache_bytes(1 << 20).build()?;
/// assert_eq!(tables.read_rows("item", [7])?, [0.0; 16]);
/// # Ok::<(), hotrow::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Table {
    pub(crate) name: String,
    /// 0 if it is keyed.
    pub(crate) rows: u64,
    is_keyed: bool,
    pub(crate) key_rules: KeyRules,
    pub(crate) width: usize,
    pub(crate) placement: Placement,
    pub(crate) precision: Precision,
    pub(crate) learning_rate: Option<f32>,
    /// The bound of its initial weights, or their standard deviation.
    spread: Option<f32>,
    distribution: Distribution,
    origin: Option<Origin>,
}

impl Table {
    /// A table of `rows` rows, each of `width` floats, in device memory.
    pub fn new(name: impl Into<String>, rows: u64, width: usize) -> Self {
        let (placement, precision, distribution) = (Placement::Device, Precision::F32, Distribution::Uniform);
        let (name, learning_rate, spread, origin) = (name.into(), None, None, None);
        let (is_keyed, key_rules) = (false, KeyRules::default());
        Self {
            name,
            rows,
            is_keyed,
            key_rules,
            width,
            placement,
            precision,
            learning_rate,
            spread,
            distribution,
            origin,
        }
    }

    /// A table in which every `i64` is an id, here called a *key*, with a row of its own. It starts empty and grows.
    ///
    /// In a batch that can be trained, a key that has no row reads its initial weights, and the update gives it one. In any
    /// other batch it reads zeros. Calls that take ids as `u64` take a key's bits.
    ///
    /// ```
    /// use hotrow::{Batch, Device, Sgd, Table, Tables, Tensor};
    ///
    /// let device = Device::best()?;
    /// let user = Table::keyed("user", 2).initial_bound(0.0).expire_after(100_000);
    /// let mut tables = Tables::builder(&device).table(user).optimizer(Sgd::new(0.5)).build()?;
    /// let batch = tables.prefetch(&Batch::one_hot(2, &Tensor::vector(&device, &[i64::MAX, -7])?))?;
    /// tables.backward(batch, &Tensor::upload(&device, &[1.0, 2.0, 3.0, 4.0], &[2, 2])?)?;
    ///
    /// assert_eq!(tables.keys("user")?, [-7, i64::MAX]);
    /// assert_eq!(tables.read_rows("user", [-7, 8].map(i64::cast_unsigned))?, [-1.5, -2.0, 0.0, 0.0]);
    /// # Ok::<(), hotrow::Error>(())
    /// ```
    pub fn keyed(name: impl Into<String>, width: usize) -> Self {
        Self { is_keyed: true, ..Self::new(name, 0, width) }
    }

    /// A key of this keyed table reads zeros, and its gradient is dropped, until the end of the step in which it has
    /// occurred so many times in trained batches. It then gets a row with its initial weights. By default no key waits.
    pub fn admit_after(self, occurrences: u32) -> Self {
        Self { key_rules: KeyRules { admit_after: Some(occurrences), ..self.key_rules }, ..self }
    }

    /// A key of this keyed table is gone once so many [steps](crate::Tables::steps) in a row have not trained it, and so is
    /// the count of a key that waits. By default keys stay.
    pub fn expire_after(self, steps: u64) -> Self {
        Self { key_rules: KeyRules { expire_after: Some(steps), ..self.key_rules }, ..self }
    }

    /// Whenever a step or a write leaves this keyed table with more keys, those that were trained longest ago go. Among the
    /// keys of one step, that follows from the keys alone. Keys that wait do not count. By default there is no limit.
    pub fn max_keys(self, keys: u64) -> Self {
        Self { key_rules: KeyRules { max_keys: Some(keys), ..self.key_rules }, ..self }
    }

    /// This keyed table starts with room for so many keys. That changes no result. It spares the copies that growing takes,
    /// during each of which the old and the new rows both need memory.
    pub fn expected_keys(self, keys: u64) -> Self {
        Self { key_rules: KeyRules { expected_keys: Some(keys), ..self.key_rules }, ..self }
    }

    /// How its weights are stored. An 8-bit or 4-bit table starts as zeros, and cannot be trained.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Where its rows live. This changes no result.
    pub fn placement(self, placement: Placement) -> Self {
        Self { placement, ..self }
    }

    /// Its own learning rate, in place of the optimizer's.
    pub fn learning_rate(self, learning_rate: f32) -> Self {
        Self { learning_rate: Some(learning_rate), ..self }
    }

    /// Its weights start uniform between `-bound` and `bound`. The default is 0.01. They depend only on the seed, the
    /// table's name, the row and the column, and have the same bits on every backend.
    pub fn initial_bound(self, bound: f32) -> Self {
        Self { spread: Some(bound), distribution: Distribution::Uniform, ..self }
    }

    /// Its weights start normal, with a mean of 0 and this standard deviation, in place of [`Self::initial_bound`]. They
    /// depend on the same things. To give them the same bits on every backend, hotrow approximates: the share of weights
    /// below any value is within 0.001 of the normal one.
    pub fn initial_deviation(self, deviation: f32) -> Self {
        Self { spread: Some(deviation), distribution: Distribution::Normal, ..self }
    }

    /// Its initial weights are those of a larger table called `whole`, from `first_row` and `first_column` on. So a table
    /// that is split over several processes starts the same however it is split. Its own ids still start at 0. A
    /// shard of a keyed table has the keys of the whole, and a `first_row` of 0.
    pub fn shard_of(self, whole: impl Into<String>, first_row: u64, first_column: u32) -> Self {
        Self { origin: Some(Origin { table: whole.into(), row: first_row, column: first_column }), ..self }
    }

    /// The bytes that one of its rows will take on the device or of `cache_bytes`, with the state of `optimizer`.
    ///
    /// # Errors
    /// If the table's settings are wrong or pass a limit.
    pub fn bytes_per_row(&self, optimizer: impl Into<Optimizer>) -> Result<usize> {
        self.check().map(|()| self.format(Some(optimizer.into())).bytes())
    }

    pub(crate) fn is_keyed(&self) -> bool {
        self.is_keyed
    }

    fn spread(&self) -> f32 {
        self.spread.unwrap_or(if self.precision.encoding().is_quantized() { 0.0 } else { 0.01 })
    }

    pub(crate) fn initializer(&self, seed: u64) -> Initializer {
        self.layout().initializer(seed)
    }

    /// The table must have passed [`Self::check`].
    pub(crate) fn format(&self, optimizer: Option<Optimizer>) -> RowFormat {
        let state = optimizer.map_or(0, |optimizer| optimizer.kind().state_words(self.width)) as u32;
        RowFormat { encoding: self.precision.encoding(), width: self.width as u32, state }
    }

    /// The table that a file describes. It has yet to pass [`Self::check`].
    pub(crate) fn of(layout: &TableLayout) -> Self {
        Self {
            is_keyed: layout.is_keyed(),
            precision: Precision::of(layout.precision),
            spread: Some(layout.initial_bound as f32),
            distribution: layout.initial_distribution,
            origin: layout.origin.clone(),
            ..Self::new(&layout.name, layout.rows, layout.width as usize)
        }
    }

    pub(crate) fn layout(&self) -> TableLayout {
        let (name, rows, width) = (self.name.clone(), self.rows, self.width as u32);
        TableLayout {
            name,
            rows,
            width,
            precision: self.precision.encoding(),
            initial_bound: self.spread().into(),
            initial_distribution: self.distribution,
            origin: self.origin.clone(),
            number: None,
            copied_from: None,
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Self { name, rows, width, precision, .. } = self;
        ensure!(
            *rows > 0 && *width > 0 || self.is_keyed,
            InvalidInput,
            "table {name:?} has {rows} rows of width {width}; both must be at least 1"
        );
        ensure!(*width > 0, InvalidInput, "table {name:?} has width 0, and it must be at least 1");
        self.key_rules.check(name, self.is_keyed)?;
        ensure!(*rows <= MOST.rows, Limit, "table {name:?} has {rows} rows, and the limit is {}", MOST.rows);
        let end = self.origin.as_ref().map_or(0, |origin| origin.row.saturating_add(*rows));
        ensure!(end == 0 || !self.is_keyed, InvalidInput, "shard {name:?} is keyed, so its first row must be 0");
        ensure!(end <= MOST.rows, Limit, "shard {name:?} ends at row {end}, and the limit is {}", MOST.rows);
        ensure!(*width <= MOST.width, Limit, "table {name:?} has width {width}, and the limit is {}", MOST.width);
        if let Some(spread) = self.spread.filter(|&spread| spread != 0.0) {
            let what = match self.distribution {
                Distribution::Uniform => "initial bound",
                Distribution::Normal => "initial deviation",
            };
            let (encoding, reach) = (precision.encoding(), self.distribution.reach());
            let largest = encoding.largest() / reach;
            ensure!(!encoding.is_quantized(), InvalidInput, "table {name:?} is {precision:?}, so it takes no {what}");
            ensure!(
                (SMALLEST_SETTING..=largest).contains(&spread),
                InvalidInput,
                "the {what} of table {name:?} is {spread}, and must be 0, or from 1e-30 to {largest:e}"
            );
        }
        self.learning_rate.map_or(Ok(()), |rate| check_rate(rate, format_args!("table {name:?}")))
    }
}
