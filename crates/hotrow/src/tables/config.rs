//! What a user says about tables before they exist.

use hotrow_backend::{
    Encoding, RowFormat,
    init::{Distribution, Initializer},
};
use hotrow_store::{Origin, TableLayout};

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
    pub(crate) rows: u64,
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
        Self { name, rows, width, placement, precision, learning_rate, spread, distribution, origin }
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
    /// that is split over several processes starts the same however it is split. Its own ids still start at 0.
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
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Self { name, rows, width, precision, .. } = self;
        ensure!(
            *rows > 0 && *width > 0,
            InvalidInput,
            "table {name:?} has {rows} rows of width {width}; both must be at least 1"
        );
        ensure!(*rows <= MOST.rows, Limit, "table {name:?} has {rows} rows, and the limit is {}", MOST.rows);
        let end = self.origin.as_ref().map_or(0, |origin| origin.row.saturating_add(*rows));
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
