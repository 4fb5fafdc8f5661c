use std::{ops::Range, sync::Arc};

use super::{Report, Step, holds};
use crate::{
    Buffer, Result, Slots,
    records::{Feature, Run, Term},
};

/// The fixed shape of a set of tables.
pub struct Layout {
    /// One [`Feature`] each, in batch order.
    pub features: Buffer,
    /// The same in key order, so that a group's features are consecutive.
    pub grouped_features: Buffer,
    /// The host's copy of `grouped_features`.
    pub grouped: Vec<Feature>,
    /// One [`crate::records::TableEntry`] each.
    pub tables: Buffer,
    /// Each group's first key as a `u64`, then `end_key`.
    pub group_keys: Buffer,
    /// How many groups there are.
    pub groups: usize,
    /// One past the last key. Bad ids and padding get this key, and so sort last.
    pub end_key: u64,
    /// Columns in one sample of the output.
    pub output_width: usize,
    /// Whether a bag's sum is divided by its length.
    pub mean: bool,
}

/// The tables that share a width and a placement.
#[derive(Clone)]
pub struct Group {
    /// Its part of [`Layout::tables`].
    pub tables: Range<usize>,
    /// Its part of [`Layout::grouped`].
    pub features: Range<usize>,
    /// Its live rows, in planar order.
    pub slots: Slots,
}

/// Everything derived from one batch's ids, which is all that later steps read of it.
#[derive(Clone)]
pub struct BatchIndex {
    /// Samples in the batch.
    pub samples: usize,
    /// Ids in the batch, padding included.
    pub ids: usize,
    /// One [`crate::records::Verdict`].
    pub verdict: Buffer,
    /// The offsets, as `u32`.
    pub offsets: Buffer,
    /// By position: the slot, as a `u32`.
    pub slots: Buffer,
    /// By position: the key, as a `u64`.
    pub keys: Buffer,
    /// By position: the [`Term`].
    pub terms: Buffer,
    /// In sorted order: the position, as a `u32`.
    pub positions: Buffer,
    /// In sorted order: the number of the run, as a `u32`.
    pub run_of: Buffer,
    /// In sorted order: the [`Term`].
    pub sorted_terms: Buffer,
    /// The [`Run`]s in key order, then one that starts at `ids`.
    pub runs: Buffer,
    /// As `u32`: each group's first run, then the end of the last group's runs.
    pub group_runs: Buffer,
}

impl BatchIndex {
    fn check_slots(&self, layout: &Layout) -> Result<()> {
        holds::<u32>("offsets", &self.offsets, layout.grouped.len() * self.samples + 1)?;
        holds::<u32>("slots", &self.slots, self.ids)
    }

    pub(super) fn check_runs(&self) -> Result<()> {
        holds::<u64>("keys", &self.keys, self.ids)?;
        holds::<Term>("terms", &self.terms, self.ids)?;
        holds::<u32>("positions", &self.positions, self.ids)?;
        holds::<u32>("run_of", &self.run_of, self.ids)?;
        holds::<Term>("sorted_terms", &self.sorted_terms, self.ids)?;
        holds::<Run>("runs", &self.runs, self.ids + 1)
    }
}

/// A caller's signed integers.
#[derive(Clone)]
pub struct Integers {
    /// The values.
    pub buffer: Buffer,
    /// Whether they are `i64` and not `i32`.
    pub wide: bool,
}

impl Integers {
    /// The size of one.
    pub fn bytes(&self) -> usize {
        if self.wide { 8 } else { 4 }
    }

    pub(super) fn check(&self, name: &str, count: usize) -> Result<()> {
        holds::<u32>(name, &self.buffer, count << usize::from(self.wide))
    }
}

/// Checks a batch and copies it into its index: the verdict, the offsets, and the slots of device tables.
#[derive(Clone)]
pub struct CheckIds {
    /// The tables.
    pub layout: Arc<Layout>,
    /// The caller's ids.
    pub ids: Integers,
    /// The caller's offsets.
    pub offsets: Integers,
    /// What it writes.
    pub index: Arc<BatchIndex>,
    /// Whether to write keys and terms too, for [`GroupIds`].
    pub for_sorting: bool,
    /// Where bad input is reported.
    pub report: Report,
}

impl Step for CheckIds {
    fn is_empty(&self) -> bool {
        false
    }

    fn check(&self) -> Result<()> {
        self.ids.check("ids", self.index.ids)?;
        self.offsets.check("offsets", self.layout.grouped.len() * self.index.samples + 1)?;
        self.index.check_slots(&self.layout)?;
        if self.for_sorting { self.index.check_runs() } else { Ok(()) }
    }
}

/// Sorts positions by key, stably, and finds the runs. A run starts with the slot that [`CheckIds`] gave it.
/// If the offsets are bad, no group has any.
#[derive(Clone)]
pub struct GroupIds {
    /// The tables.
    pub layout: Arc<Layout>,
    /// The checked batch.
    pub index: Arc<BatchIndex>,
}

impl Step for GroupIds {
    fn is_empty(&self) -> bool {
        self.index.ids == 0
    }

    fn check(&self) -> Result<()> {
        holds::<u32>("group_runs", &self.index.group_runs, self.layout.groups + 1)?;
        self.index.check_runs()
    }
}

/// Gives every position the slot of its run, once the caches have placed them.
#[derive(Clone)]
pub struct Locate {
    /// The planned batch.
    pub index: Arc<BatchIndex>,
}

impl Step for Locate {
    fn is_empty(&self) -> bool {
        self.index.ids == 0
    }

    fn check(&self) -> Result<()> {
        self.index.check_runs()
    }
}

/// Sums each bag's rows in position order, and writes every element of the output.
#[derive(Clone)]
pub struct Pool {
    /// The tables.
    pub layout: Arc<Layout>,
    /// Their rows.
    pub groups: Arc<[Group]>,
    /// The located batch.
    pub index: Arc<BatchIndex>,
    /// `samples` by `output_width` floats.
    pub output: Buffer,
}

impl Step for Pool {
    fn is_empty(&self) -> bool {
        self.index.samples == 0
    }

    fn check(&self) -> Result<()> {
        self.index.check_slots(&self.layout)?;
        holds::<f32>("output", &self.output, self.index.samples * self.layout.output_width)
    }
}

/// How a row's gradient changes it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    /// `w -= rate * g`.
    Sgd,
    /// `m += mean(g * g)`, then `w -= rate / (sqrt(m) + epsilon) * g`.
    RowwiseAdagrad {
        /// Keeps the divisor above zero.
        epsilon: f32,
    },
}

/// Sums each run's gradient and applies the rule to its row, unless the batch is bad.
#[derive(Clone)]
pub struct Update {
    /// The tables.
    pub layout: Arc<Layout>,
    /// Their rows.
    pub groups: Arc<[Group]>,
    /// The grouped batch.
    pub index: Arc<BatchIndex>,
    /// `samples` by `output_width` floats.
    pub gradient: Buffer,
    /// The optimizer.
    pub rule: Rule,
    /// A `u64` that rises by one if any row is updated.
    pub steps: Buffer,
}

impl Step for Update {
    fn is_empty(&self) -> bool {
        self.index.ids == 0 || self.index.samples == 0
    }

    fn check(&self) -> Result<()> {
        self.index.check_runs()?;
        holds::<f32>("gradient", &self.gradient, self.index.samples * self.layout.output_width)
    }
}
