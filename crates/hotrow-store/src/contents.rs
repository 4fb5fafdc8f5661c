//! What a store or a checkpoint says of the tables in it.

use std::{fmt::Debug, ops::Range};

use hotrow_backend::{Encoding, Error, Result, RowFormat, init::Initializer};
use serde::{Deserialize, Serialize};

/// An optimizer, as far as it gives a row's state its meaning.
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

    /// All the state words of such a row.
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

/// One table.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableLayout {
    /// Its name.
    pub name: String,
    /// How many rows it declares.
    pub rows: u64,
    /// The weights in a row.
    pub width: u32,
    /// How they are stored.
    #[serde(with = "Precision")]
    pub precision: Encoding,
    /// An `f32`, widened so that its digits read back as the same one.
    pub initial_bound: f64,
}

impl TableLayout {
    /// Checks that a stored table has rows like those of `ours`.
    fn check_shape(&self, ours: &Self) -> Result<()> {
        self.agree("row count", self.rows, ours.rows)?;
        self.agree("width", self.width, ours.width)?;
        self.agree("precision", self.precision, ours.precision)
    }

    /// Checks that the rows that were not stored would read the same in `ours`.
    pub(crate) fn check_initial_bound(&self, ours: &Self) -> Result<()> {
        self.agree("initial bound", self.initial_bound as f32, ours.initial_bound as f32)
    }

    fn agree<T: Debug + PartialEq>(&self, what: &str, stored: T, ours: T) -> Result<()> {
        if stored == ours {
            return Ok(());
        }
        Err(differs(format!("the {what} of table {:?} is {stored:?} there, and {ours:?} here", self.name)))
    }
}

fn differs(how: String) -> Error {
    Error::Unfit(format!("it has a different layout: {how}"))
}

/// All that is stored beside the rows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Contents {
    /// Defines the rows that were never written, and stochastic rounding.
    pub seed: u64,
    /// The step counter.
    pub steps: u64,
    /// Whose state the rows carry.
    pub optimizer: Option<OptimizerKind>,
    /// In the order of their names.
    pub tables: Vec<TableLayout>,
}

impl Contents {
    /// The most that `steps` may be.
    pub const MOST_STEPS: u64 = 1 << 62;

    /// The place of the table called `name`.
    pub fn number_of(&self, name: &str) -> Result<usize> {
        let found = self.tables.binary_search_by(|table| table.name[..].cmp(name));
        found.map_err(|_| differs(format!("it has no table {name:?}")))
    }

    /// What a row of a table holds.
    pub fn format(&self, table: usize) -> RowFormat {
        let TableLayout { width, precision, .. } = self.tables[table];
        let state = self.optimizer.map_or(0, |optimizer| optimizer.state_words(width as usize));
        RowFormat { encoding: precision, width, state: state as u32 }
    }

    /// The initial weights of a table.
    pub fn initializer(&self, table: usize) -> Initializer {
        Initializer::new(self.seed, &self.tables[table].name, self.tables[table].initial_bound as f32)
    }

    /// Checks that stored contents have the tables of `ours`, and so number them alike.
    pub(crate) fn check_tables(&self, ours: &Self) -> Result<()> {
        if !self.tables.is_sorted_by(|one, next| one.name < next.name) || self.steps > Self::MOST_STEPS {
            return Err(crate::files::damaged("its tables are out of order, or its step count is out of range"));
        }
        for table in &ours.tables {
            self.tables[self.number_of(&table.name)?].check_shape(table)?;
        }
        let extra = self.tables.iter().find(|table| ours.number_of(&table.name).is_err());
        extra.map_or(Ok(()), |table| Err(differs(format!("it also has table {:?}", table.name))))
    }

    pub(crate) fn check_optimizer(&self, ours: &Self) -> Result<()> {
        if self.optimizer == ours.optimizer {
            return Ok(());
        }
        let [stored, ours] =
            [self, ours].map(|side| side.optimizer.map_or("none".into(), |optimizer| format!("{optimizer:?}")));
        Err(differs(format!("the optimizer is {stored} there, and {ours} here")))
    }
}
