//! The kernels of the forward and backward passes over a batch's bags.

use std::{ops::Range, sync::Arc};

use super::{Accesses, BatchIndex, Description, Group, Layout, Mode, Report, holds};
use crate::{
    Buffer, Format, Result, Row,
    records::{LONG_BAG_CHUNKS, NONE, Rule, SGD, SQUARED_LIMIT_BITS},
};

const SHORTEST_LONG_BAG: usize = 256;
/// More blocks than this fill a GPU, however long their bags are.
const MOST_LONG_BAG_BLOCKS: usize = 2048;

/// The bags that a GPU pools with whole blocks, because a thread that summed one alone would outlast all the rest.
#[derive(Clone, Copy)]
pub struct LongBags {
    /// The fewest ids that a long bag has, or [`NONE`]. So each one covers a position that is a multiple of this.
    pub length: u32,
    /// How many blocks share the columns of one long bag.
    pub blocks_a_bag: u32,
    /// How many blocks to launch: `blocks_a_bag` for each position that is a multiple of `length`.
    pub blocks: usize,
}

impl LongBags {
    /// For so many ids and bags, and rows of `width`. There is no search if bags average one id or fewer.
    pub fn of(ids: usize, bags: usize, width: usize) -> Self {
        let blocks_a_bag = width.div_ceil(4 * LONG_BAG_CHUNKS as usize);
        let length = (ids * blocks_a_bag / MOST_LONG_BAG_BLOCKS).max(SHORTEST_LONG_BAG);
        let blocks = if ids >= length && ids > bags { ids.div_ceil(length) * blocks_a_bag } else { 0 };
        Self { length: if blocks > 0 { length as u32 } else { NONE }, blocks_a_bag: blocks_a_bag as u32, blocks }
    }
}

/// A batch whose rows are in their slots.
#[derive(Clone)]
pub struct Located {
    /// The tables.
    pub layout: Arc<Layout>,
    /// The tables' groups, with their live rows.
    pub groups: Arc<[Group]>,
    /// The batch.
    pub index: Arc<BatchIndex>,
    /// The runs that a backward pass takes: the batch's own or, if there are keyed tables, those of [`super::NameRuns`].
    pub runs: Buffer,
}

impl Located {
    /// The most columns that a table has.
    pub fn widest(&self) -> usize {
        self.groups.iter().map(|group| group.format().width as usize).max().unwrap_or(1)
    }

    /// How to find the batch's long bags, for rows of `width`.
    pub fn long_bags(&self, width: usize) -> LongBags {
        LongBags::of(self.index.ids, self.index.shape.bags, width)
    }

    /// Whether every bag starts at a multiple of 4 in the output.
    pub fn is_aligned(&self) -> bool {
        self.groups.iter().all(|group| group.format().width.is_multiple_of(4))
    }

    /// What every pass over the batch touches: its verdict, and its rows in their slots.
    fn accesses(&self, mode: Mode) -> Accesses {
        self.accesses_of(mode, Share::All)
    }

    fn accesses_of(&self, mode: Mode, share: Share) -> Accesses {
        // A batch with no ids is never planned, so it has no rows.
        let slots = self
            .groups
            .iter()
            .filter(|group| self.index.ids > 0 && share.has(group))
            .flat_map(|group| group.slots.regions());
        Accesses::default().reads([&self.index.verdict]).touches(mode, self.index.live_rows(), slots)
    }
}

/// The tables that one [`Pool`] serves. Device tables can be pooled while the cache's misses are on their way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Share {
    /// Every table.
    All,
    /// The device tables. A backend whose streams do not overlap may leave them for [`Self::Rest`].
    DeviceTables,
    /// What [`Self::DeviceTables`] has left.
    Rest,
}

impl Share {
    /// Whether it has a group, on a backend that pools the device tables first.
    pub fn has(self, group: &Group) -> bool {
        self == Self::All || group.is_cached == (self == Self::Rest)
    }
}

/// Sums each bag's rows, times their weights, in position order, and writes every element of its share of the output.
/// For a sequence it copies each position's row instead, and needs [`BatchIndex::rows`].
#[derive(Clone)]
pub struct Pool {
    /// The batch.
    pub batch: Located,
    /// Gets the batch's pooled elements.
    pub output: Buffer,
    /// The output's format.
    pub format: Format,
    /// The tables to pool.
    pub share: Share,
}

impl Description for Pool {
    fn is_empty(&self) -> bool {
        self.batch.index.elements == 0
    }

    fn check(&self) -> Result<()> {
        let Located { layout, index, .. } = &self.batch;
        index.check_slots()?;
        holds::<u64>("rows", &index.rows, if layout.sequence { index.ids } else { 0 })?;
        holds::<u8>("output", &self.output, index.elements * self.format.bytes())
    }

    fn accesses(&self) -> Accesses {
        let Located { layout, index, .. } = &self.batch;
        self.batch
            .accesses_of(Mode::Read, if self.share == Share::DeviceTables { self.share } else { Share::All })
            .reads([&layout.group_rows, &index.grouped_features, &index.offsets, &index.slots, &index.rows])
            .writes([&self.output])
    }
}

/// Converts a caller's gradient to the `f32` that the backward pass reads, or checks that it is finite, or both.
#[derive(Clone)]
pub struct ScreenGradient {
    /// The batch.
    pub index: Arc<BatchIndex>,
    /// A value for each element of the batch's output.
    pub gradient: Buffer,
    /// The gradient's format.
    pub format: Format,
    /// Gets the gradient as `f32`, clipped to plus or minus `limit`. A NaN stays a NaN.
    pub screened: Option<Buffer>,
    /// The clipping limit: positive, and infinite for no clipping.
    pub limit: f32,
    /// If given, a value or per-sample weight that is not finite fails a sound batch, and is reported here.
    pub report: Option<Report>,
    /// Whether a value that is not finite makes the batch [`crate::records::SKIPPED`] instead, as a loss scale needs.
    pub may_overflow: bool,
}

impl Description for ScreenGradient {
    fn is_empty(&self) -> bool {
        self.index.elements == 0 || self.screened.is_none() && self.report.is_none()
    }

    fn check(&self) -> Result<()> {
        self.index.check_slots()?;
        holds::<u8>("gradient", &self.gradient, self.index.elements * self.format.bytes())?;
        self.screened.iter().try_for_each(|screened| holds::<f32>("screened", screened, self.index.elements))
    }

    fn accesses(&self) -> Accesses {
        Accesses::default()
            .reads([&self.gradient, &self.index.slots])
            .writes(&self.screened)
            .writes(&self.report)
            .writes(self.report.iter().map(|_| &self.index.verdict))
    }
}

/// Writes each position's unweighted factor times the dot product of its row and its bag's gradient.
/// A position with no row gets 0.
#[derive(Clone)]
pub struct WeightGradient {
    /// The batch, whose [`BatchIndex::rows`] are filled.
    pub batch: Located,
    /// An `f32` for each element of the batch's output.
    pub gradient: Buffer,
    /// Gets an `f32` for each id of the batch.
    pub results: Buffer,
}

impl Description for WeightGradient {
    fn is_empty(&self) -> bool {
        self.batch.index.ids == 0
    }

    fn check(&self) -> Result<()> {
        let index = &self.batch.index;
        index.check_runs()?;
        holds::<f32>("gradient", &self.gradient, index.elements)?;
        holds::<f32>("results", &self.results, index.ids)
    }

    fn accesses(&self) -> Accesses {
        let Located { layout, index, .. } = &self.batch;
        self.batch
            .accesses(Mode::Read)
            .reads([&layout.group_rows, &index.slots, &index.rows, &index.terms, &self.gradient])
            .writes([&self.results])
    }
}

/// Sums each run's gradient and applies the rule to its row, unless the batch is bad. If it has a row to change, it
/// first counts a step.
///
/// Nothing that it stores is NaN or infinite. A run's sum, a weight and a sum of squares each go through
/// [`crate::saturate`]: weights to [`crate::Encoding::largest`], and the sum to [`Rule::gradient_limit`].
///
/// Stochastic rounding adds 16 bits of noise below a weight's last bit, and truncates. Columns `2n` and `2n + 1` take
/// the low and high half of `mix(hash + n * 0x9e3779b9)`. The hash starts as the table's `noise_salt`, and takes in
/// the step and then the row's distance from its table's first, each as `mix(mix(hash ^ low word) + high word)`.
#[derive(Clone)]
pub struct Update {
    /// The sorted batch.
    pub batch: Located,
    /// An `f32` for each element of the batch's output.
    pub gradient: Buffer,
    /// The optimizer.
    pub rule: Rule,
    /// Whether Adam adds epsilon to the root of its second moment before that is corrected for bias, and not after.
    pub adds_epsilon_first: bool,
    /// Each row that it updates gets its bit set in these first.
    pub marks: Vec<MarkPage>,
}

/// A bit for each of some rows of one group.
#[derive(Clone)]
pub struct MarkPage {
    /// The group's number.
    pub group: usize,
    /// The rows that have a bit here: at most 2^31.
    pub rows: Range<Row>,
    /// Their bits, from the lowest of the first word.
    pub bits: Buffer,
}

impl MarkPage {
    /// The words that have its bits.
    pub fn words(&self) -> usize {
        (self.rows.end - self.rows.start).div_ceil(32) as usize
    }
}

impl Rule {
    /// The largest magnitude of a row's summed gradient.
    pub fn gradient_limit(&self) -> f32 {
        if self.kind == SGD { f32::MAX } else { f32::from_bits(SQUARED_LIMIT_BITS) }
    }
}

impl Description for Update {
    fn is_empty(&self) -> bool {
        !self.batch.index.may_have_rows()
    }

    fn check(&self) -> Result<()> {
        self.batch.index.check_runs()?;
        self.marks.iter().try_for_each(|page| holds::<u32>("marks", &page.bits, page.words()))?;
        holds::<f32>("gradient", &self.gradient, self.batch.index.elements)
    }

    fn accesses(&self) -> Accesses {
        let Located { layout, index, .. } = &self.batch;
        self.batch
            .accesses(Mode::Write)
            .writes(self.marks.iter().map(|page| &page.bits))
            .reads([&layout.tables, &index.group_runs, &index.runs, &index.run_of, &index.sorted_terms, &self.gradient])
            .reads([&self.batch.runs])
            .writes([&layout.progress])
    }
}
