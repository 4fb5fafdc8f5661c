//! The kernels that check and sort a batch's ids, and the index of the batch that they fill for all later kernels.

use std::{ops::Range, sync::Arc};

use super::{Accesses, Description, Report, holds};
use crate::{
    Buffer, Key, Result, Row, RowFormat, Slot, Slots,
    records::{Feature, POOL_TILE, Run, Term},
};

/// The fixed shape of a set of tables.
pub struct Layout {
    /// A [`crate::records::TableEntry`] for each table.
    pub tables: Buffer,
    /// Each group's first row as a `u64`, then `end_row`.
    pub group_rows: Buffer,
    /// How many groups there are.
    pub groups: usize,
    /// One past the last row. Bad ids and padding get this row.
    pub end_row: Row,
    /// One [`crate::records::Progress`].
    pub progress: Buffer,
    /// Whether a bag's sum is divided by its length.
    pub mean: bool,
    /// Whether the output has a row for each position, and nothing is pooled. All widths are then equal.
    pub sequence: bool,
    /// Whether a bad id is counted, and does not fail its batch.
    pub skips_bad_ids: bool,
    /// Whether ids may follow the last offset. If not, a last offset short of the ids is bad input.
    pub allows_padding: bool,
}

/// The tables that share a width, an encoding and a placement. Those of keyed tables come last, and among them and among
/// the others the groups of one encoding are consecutive.
#[derive(Clone)]
pub struct Group {
    /// Its part of [`Layout::tables`].
    pub tables: Range<usize>,
    /// Its part of [`BatchShape::grouped`].
    pub features: Range<usize>,
    /// Its rows.
    pub rows: Range<Row>,
    /// Whether its tables are in host memory or on disk.
    pub is_cached: bool,
    /// Its live rows, in planar order but for far ones that lie at home.
    pub slots: Slots,
}

impl Group {
    /// What each of its rows holds.
    pub fn format(&self) -> RowFormat {
        self.slots.main.format
    }
}

/// Where each feature's bags are, in a batch and in its output.
pub struct BatchShape {
    /// The features, in batch order.
    pub features: Vec<Feature>,
    /// The features in row order, so that a group's features are consecutive.
    pub grouped: Vec<Feature>,
    /// The bags of all features.
    pub bags: usize,
    /// Whether it is several batches end to end, which are only sorted and updated. Their terms have any scale, and their
    /// features are not on the device.
    pub is_merged: bool,
}

impl Feature {
    /// A feature of a batch of one sample, as it is in a batch of so many.
    #[inline(always)]
    pub fn with_samples(self, samples: usize) -> Self {
        Self { first_bag: self.first_bag * samples as u32, samples: samples as u32, ..self }
    }

    /// Whether its table is keyed, so that every id is good, and [`super::FindKeys`] gives it its row.
    #[inline(always)]
    pub fn is_keyed(&self) -> bool {
        self.rows == 0
    }

    /// The slot of `key` in a device table, and [`crate::records::NONE`] for any other table.
    #[inline(always)]
    pub fn slot_of(&self, key: Key) -> Slot {
        Slot(self.first_slot.0.saturating_add(key.0 as u32))
    }

    /// The row of one of its table's keys.
    #[inline(always)]
    pub fn row_of(&self, key: Key) -> Row {
        self.first_row + key.0
    }

    /// How many tiles of [`POOL_TILE`] its output has.
    pub fn tiles(&self) -> u32 {
        (self.samples * self.width.div_ceil(4)).div_ceil(POOL_TILE)
    }
}

impl BatchShape {
    /// The shape of `features`, which are in batch order, and have all but their tiles. A `sequence` has no tiles.
    pub fn new(features: Vec<Feature>, sequence: bool) -> Self {
        let mut grouped = features.clone();
        grouped.sort_by_key(|feature| (feature.group, feature.first_row));
        if !sequence {
            grouped.iter_mut().fold(0, |tiles, feature| {
                feature.first_tile = tiles;
                tiles + feature.tiles()
            });
        }
        let bags = features.iter().map(|feature| feature.samples as usize).sum();
        Self { features, grouped, bags, is_merged: false }
    }

    /// The tiles of a range of [`Self::grouped`].
    pub fn tiles(&self, features: Range<usize>) -> Range<u32> {
        let last = &self.grouped[features.end - 1];
        self.grouped[features.start].first_tile..last.first_tile + last.tiles()
    }

    /// The mean number of bags in a feature, and at least 1. Kernels use it to guess a bag's feature.
    pub fn usual_samples(&self) -> u32 {
        (self.bags / self.features.len()).max(1) as u32
    }
}

/// Everything derived from one batch's ids. Later kernels read this, and never the caller's tensors.
#[derive(Clone)]
pub struct BatchIndex {
    /// Its features.
    pub shape: Arc<BatchShape>,
    /// Ids in the batch, padding included.
    pub ids: usize,
    /// Elements of its output.
    pub elements: usize,
    /// Whether its ids have weights.
    pub weighted: bool,
    /// [`BatchShape::features`].
    pub features: Buffer,
    /// [`BatchShape::grouped`].
    pub grouped_features: Buffer,
    /// One [`crate::records::Verdict`].
    pub verdict: Buffer,
    /// The offsets, as `u32`.
    pub offsets: Buffer,
    /// By position: the slot, as a `u32`. Then, if it is `weighted`, the weight: 0 for a bad id or padding.
    pub slots: Buffer,
    /// By position: the row, as a `u64`.
    pub rows: Buffer,
    /// By position: the [`Term`].
    pub terms: Buffer,
    /// In sorted order: the position, as a `u32`. A backend that has no use for this or `run_of` may leave it unfilled.
    pub positions: Buffer,
    /// In sorted order: the number of the run, as a `u32`.
    pub run_of: Buffer,
    /// In sorted order: the [`Term`].
    pub sorted_terms: Buffer,
    /// The [`Run`]s in row order, then one that starts at their end. Bad ids and padding have one with `end_row`, or none.
    pub runs: Buffer,
    /// As `u32`: each group's first run, then the end of the last group's runs.
    pub group_runs: Buffer,
}

impl BatchIndex {
    /// All its buffers.
    pub fn buffers(&self) -> impl Iterator<Item = &Buffer> {
        let checked = [&self.features, &self.grouped_features, &self.verdict, &self.offsets, &self.slots, &self.rows];
        let sorted = [&self.terms, &self.positions, &self.run_of, &self.sorted_terms, &self.runs, &self.group_runs];
        checked.into_iter().chain(sorted)
    }

    /// Whether it has ids, bags and an output. If not, it updates no row.
    pub fn may_have_rows(&self) -> bool {
        self.ids > 0 && self.shape.bags > 0 && self.elements > 0
    }

    /// Where the weights start in `slots`, or 0 if there are none.
    pub fn weights_start(&self) -> u32 {
        if self.weighted { self.ids as u32 } else { 0 }
    }

    /// A position times this is a guess at its bag, which is right if all bags are equally long.
    pub fn bags_per_id(&self) -> f32 {
        self.shape.bags as f32 / self.ids.max(1) as f32
    }

    pub(super) fn check_slots(&self) -> Result<()> {
        let features = if self.shape.is_merged { 0 } else { self.shape.features.len() };
        holds::<Feature>("features", &self.features, features)?;
        holds::<Feature>("grouped_features", &self.grouped_features, features)?;
        holds::<u32>("offsets", &self.offsets, self.shape.bags + 1)?;
        holds::<u32>("slots", &self.slots, self.weights_start() as usize + self.ids)
    }

    pub(super) fn check_runs(&self) -> Result<()> {
        holds::<u64>("rows", &self.rows, self.ids)?;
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
    /// The bytes of one integer.
    pub fn bytes(&self) -> usize {
        if self.wide { 8 } else { 4 }
    }

    pub(super) fn check(&self, name: &str, count: usize) -> Result<()> {
        holds::<u32>(name, &self.buffer, count << usize::from(self.wide))
    }
}

/// Checks a batch and copies it into its index: the verdict, the offsets, the weights, and the slots of device tables.
/// Where a key's row and slot belong, it leaves what [`super::FindKeys`] takes.
#[derive(Clone)]
pub struct CheckIds {
    /// The tables.
    pub layout: Arc<Layout>,
    /// The caller's ids.
    pub ids: Integers,
    /// The caller's offsets, or nothing for one id a bag.
    pub offsets: Option<Integers>,
    /// The caller's `f32` weight for each id.
    pub weights: Option<Buffer>,
    /// Gets the batch.
    pub index: Arc<BatchIndex>,
    /// Whether to fill [`BatchIndex::rows`] and [`BatchIndex::terms`] too.
    pub with_rows: bool,
    /// Where bad input is reported.
    pub report: Report,
}

impl Description for CheckIds {
    fn is_empty(&self) -> bool {
        false
    }

    fn check(&self) -> Result<()> {
        self.ids.check("ids", self.index.ids)?;
        self.offsets.iter().try_for_each(|offsets| offsets.check("offsets", self.index.shape.bags + 1))?;
        self.weights.iter().try_for_each(|weights| holds::<f32>("weights", weights, self.index.ids))?;
        self.index.check_slots()?;
        if self.with_rows { self.index.check_runs() } else { Ok(()) }
    }

    fn accesses(&self) -> Accesses {
        let index = &self.index;
        Accesses::default()
            .reads([&self.ids.buffer, &index.features])
            .reads(self.offsets.iter().map(|offsets| &offsets.buffer))
            .reads(&self.weights)
            .writes([&index.verdict, &index.offsets, &index.slots, &index.rows, &index.terms, &self.layout.progress])
            .writes([&self.report])
    }
}

/// Sorts positions by row, stably, and finds the runs. A run starts with the slot that [`CheckIds`] gave it.
/// If the offsets are bad, no group has any runs.
#[derive(Clone)]
pub struct GroupIds {
    /// The tables.
    pub layout: Arc<Layout>,
    /// The checked batch.
    pub index: Arc<BatchIndex>,
}

impl Description for GroupIds {
    fn is_empty(&self) -> bool {
        self.index.ids == 0
    }

    fn check(&self) -> Result<()> {
        holds::<u32>("group_runs", &self.index.group_runs, self.layout.groups + 1)?;
        self.index.check_runs()
    }

    fn accesses(&self) -> Accesses {
        let index = &self.index;
        Accesses::default()
            .reads([&self.layout.group_rows, &index.verdict, &index.offsets, &index.slots, &index.rows, &index.terms])
            .writes([&index.positions, &index.run_of, &index.sorted_terms, &index.runs, &index.group_runs])
    }
}

/// Gives every position the slot of its run, once the cache's plan has given the runs their slots.
#[derive(Clone)]
pub struct Locate {
    /// The tables.
    pub layout: Arc<Layout>,
    /// The planned batch.
    pub index: Arc<BatchIndex>,
}

impl Description for Locate {
    fn is_empty(&self) -> bool {
        self.index.ids == 0
    }

    fn check(&self) -> Result<()> {
        holds::<u32>("group_runs", &self.index.group_runs, self.layout.groups + 1)?;
        self.index.check_runs()
    }

    fn accesses(&self) -> Accesses {
        let index = &self.index;
        Accesses::default()
            .reads([&index.positions, &index.run_of, &index.runs, &index.group_runs])
            .writes([&index.slots])
    }
}
