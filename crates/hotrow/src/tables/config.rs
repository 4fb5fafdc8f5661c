//! What a user says about tables before they exist.

use hotrow_backend::kernel::Rule;

/// Where a table's rows live.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Placement {
    /// In device memory.
    #[default]
    Device,
    /// In host memory, with the rows in use and the hottest others cached on the device.
    Host,
}

/// How a bag's rows become one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Pooling {
    /// Their sum, taken in the order of their ids' positions.
    #[default]
    Sum,
    /// Their mean. An empty bag gives zeros.
    Mean,
}

/// The description of one table.
#[derive(Clone, Debug)]
#[must_use]
pub struct Table {
    pub(super) name: String,
    pub(super) rows: u64,
    pub(super) width: usize,
    pub(super) placement: Placement,
    pub(super) learning_rate: Option<f32>,
    pub(super) initial_bound: f32,
}

impl Table {
    /// A table of `rows` rows, each of `width` floats, in device memory.
    pub fn new(name: impl Into<String>, rows: u64, width: usize) -> Self {
        Self { name: name.into(), rows, width, placement: Placement::Device, learning_rate: None, initial_bound: 0.01 }
    }

    /// Where its rows live. This changes speed and nothing else.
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
        Self { initial_bound: bound, ..self }
    }
}

/// How [`crate::Tables::backward`] changes a row: an [`Sgd`] or a [`RowwiseAdagrad`].
#[derive(Clone, Copy, Debug)]
pub struct Optimizer {
    pub(super) learning_rate: f32,
    pub(super) rule: Rule,
}

/// Stochastic gradient descent: `w -= learning_rate * g`.
#[derive(Clone, Copy, Debug)]
pub struct Sgd {
    learning_rate: f32,
}

impl Sgd {
    /// With a learning rate for the tables that have none of their own.
    pub fn new(learning_rate: f32) -> Self {
        Self { learning_rate }
    }
}

impl From<Sgd> for Optimizer {
    fn from(Sgd { learning_rate }: Sgd) -> Self {
        Self { learning_rate, rule: Rule::Sgd }
    }
}

/// Adagrad with one float of state a row: `m += mean(g * g)`, then `w -= learning_rate * g / (sqrt(m) + epsilon)`.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RowwiseAdagrad {
    learning_rate: f32,
    epsilon: f32,
}

impl RowwiseAdagrad {
    /// With a learning rate for the tables that have none of their own.
    pub fn new(learning_rate: f32) -> Self {
        Self { learning_rate, epsilon: 1e-8 }
    }

    /// What keeps the divisor above zero. The default is 1e-8.
    pub fn epsilon(self, epsilon: f32) -> Self {
        Self { epsilon, ..self }
    }
}

impl From<RowwiseAdagrad> for Optimizer {
    fn from(RowwiseAdagrad { learning_rate, epsilon }: RowwiseAdagrad) -> Self {
        Self { learning_rate, rule: Rule::RowwiseAdagrad { epsilon } }
    }
}
