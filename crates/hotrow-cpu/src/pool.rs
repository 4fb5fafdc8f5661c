//! `pool` reads a batch's offsets, slots and weights, and the rows in those slots. It writes each bag's sum to the
//! output, adding in position order. A task takes consecutive bags of one feature.

use std::ops::Range;

use hotrow_backend::{
    Encoding, Format, Result, Slot, host,
    kernel::{Layout, Located, Pool},
    records::{BAD_OFFSET, FORMAT_BF16, FORMAT_F16, FORMAT_F32, FORMAT_INT4, FORMAT_INT8, Feature},
};
use rayon::prelude::*;

use crate::{
    Context, Execute, floats,
    isa::{Isa, Work},
    lookahead::{Lookahead, rows_ahead},
    rows::SlotsView,
    sum::{Addends, sum_into},
    vector::{LANES, Vector},
    view::Shared,
};

/// About how many bytes of rows one task reads.
const TASK_BYTES: usize = 512 << 10;
/// From this width on, a burst prefetches only the first line of each `f32` row, and the other lines follow one row at
/// a time. Bursts of whole rows were slower.
const WIDE_COLUMNS: u32 = 96;
const ENCODINGS: [Encoding; 5] = [Encoding::F32, Encoding::F16, Encoding::Bf16, Encoding::Int8, Encoding::Int4];

/// The rows of a batch's positions, in one group. The encoding is a constant, so that the loop over a bag has no branch
/// on it.
#[derive(Clone, Copy)]
struct BagRows<'a, const ENCODING: u32> {
    /// The slots that the batch has pinned, by position.
    slots: &'a [Slot],
    weights: &'a [f32],
    rows: SlotsView<'a>,
    /// For wide rows, how many positions ahead each is prefetched. See [`WIDE_COLUMNS`].
    lead: Option<usize>,
}

impl<'a, const ENCODING: u32> Addends for BagRows<'a, ENCODING> {
    type Row = &'a [u32];

    #[inline(always)]
    fn row(self, position: usize) -> Option<(Self::Row, f32)> {
        // SAFETY: `pool` writes no row. The batch's fetch has finished, and its pins keep later fetches off its
        // weights.
        let row = unsafe { self.rows.weights(self.slots[position]) }?;
        Some((row, self.weights.get(position).copied().unwrap_or(1.0)))
    }

    #[inline(always)]
    fn columns_of<V: Vector<N>, const N: usize>(row: Self::Row, first: usize) -> [f32; N] {
        V::decode(ENCODINGS[ENCODING as usize], row, first).lanes()
    }

    #[inline(always)]
    fn prefetch_after(self, position: usize, first: usize, count: usize) {
        if ENCODING == FORMAT_F32
            && let Some(&later) = self.lead.and_then(|lead| self.slots.get(position + lead))
        {
            self.rows.prefetch_words(later, first, count);
        }
    }
}

impl<const ENCODING: u32> BagRows<'_, ENCODING> {
    /// For a sequence of `f32` rows, which a plain copy moves faster than a sum of one row does.
    fn copy_rows(&self, positions: Range<usize>, width: usize, output: &mut [u32]) {
        let mut lookahead = Lookahead::new(positions.clone(), 4 * width);
        for (position, output) in positions.zip(output.chunks_exact_mut(width)) {
            if let Some(due) = lookahead.due_before(position + 1) {
                self.rows.prefetch_weights(&self.slots[due], self.lead.is_none());
            }
            match self.row(position) {
                Some((row, _)) => output.copy_from_slice(&row[..width]),
                None => output.fill(0),
            }
        }
    }

    #[inline(always)]
    fn sum_bag<V: Vector<LANES>>(&self, positions: Range<usize>, lookahead: &mut Lookahead, sum: &mut [f32]) {
        let mut first = positions.start;
        loop {
            let end = positions.end.min(first + lookahead.burst);
            if let Some(due) = lookahead.due_before(end) {
                self.rows.prefetch_weights(&self.slots[due], self.lead.is_none());
            }
            sum_into::<V>(sum, first > positions.start, *self, first..end);
            if end == positions.end {
                return;
            }
            first = end;
        }
    }
}

impl Execute for Pool {
    fn execute(&self, Context { buffers, isa, .. }: Context<'_>) -> Result<()> {
        let Located { layout, groups, index, .. } = &self.batch;
        let output = buffers.write::<u8>(&self.output, 0..index.elements * self.format.bytes())?;
        if buffers.verdict(index)? == BAD_OFFSET {
            output.fill(0);
            return Ok(());
        }
        let offsets = buffers.read::<u32>(&index.offsets, 0..index.shape.bags + 1)?;
        if layout.sequence {
            output[offsets[index.shape.bags] as usize * self.batch.widest() * self.format.bytes()..].fill(0);
        }
        let (slots, weights) = (buffers.read(&index.slots, 0..index.ids)?, buffers.weights(index)?);
        let views = groups.iter().map(|group| SlotsView::of(buffers, &group.slots)).collect::<Result<Vec<_>>>()?;
        let bags = Bags { layout, offsets, slots, weights, output: Shared::from(output), format: self.format, isa };
        let features = index.shape.grouped.par_iter().filter(|feature| self.share.has(&groups[feature.group as usize]));
        features.for_each(|feature| {
            let group = feature.group as usize;
            bags.pool_in_tasks(feature, groups[group].format().encoding, views[group]);
        });
        Ok(())
    }
}

/// A batch whose ids have their slots, and its output.
pub struct Bags<'a> {
    pub layout: &'a Layout,
    pub offsets: &'a [u32],
    pub slots: &'a [Slot],
    /// Empty if the ids have no weights.
    pub weights: &'a [f32],
    /// The bags of different features are interleaved in it, so it cannot be split among the tasks.
    pub output: Shared<'a, u8>,
    pub format: Format,
    pub isa: Isa,
}

impl Bags<'_> {
    fn offsets_of(&self, feature: &Feature) -> &[u32] {
        &self.offsets[feature.first_bag as usize..][..=feature.samples as usize]
    }

    /// A feature's ids, and the rows of the output that it fills.
    fn counts_of(&self, feature: &Feature) -> (usize, usize) {
        let offsets = self.offsets_of(feature);
        let ids = (offsets[feature.samples as usize] - offsets[0]) as usize;
        (ids, if self.layout.sequence { ids } else { feature.samples as usize })
    }

    /// Shares a feature's bags among the threads.
    pub fn pool_in_tasks(&self, feature: &Feature, encoding: Encoding, rows: SlotsView<'_>) {
        let (ids, count) = self.counts_of(feature);
        let task_bags = count.div_ceil(task_count(ids + count, feature.width)).max(1);
        let firsts = (0..count).into_par_iter().step_by(task_bags);
        firsts.for_each(|first| self.pool_some(feature, encoding, rows, first..count.min(first + task_bags)));
    }

    /// Pools a feature's bags on this thread.
    #[inline]
    pub fn pool(&self, feature: &Feature, encoding: Encoding, rows: SlotsView<'_>) {
        self.pool_some(feature, encoding, rows, 0..self.counts_of(feature).1);
    }

    #[inline]
    fn pool_some(&self, feature: &Feature, encoding: Encoding, rows: SlotsView<'_>, bags: Range<usize>) {
        match encoding {
            Encoding::F32 => self.run_task::<FORMAT_F32>(feature, rows, bags),
            Encoding::F16 => self.run_task::<FORMAT_F16>(feature, rows, bags),
            Encoding::Bf16 => self.run_task::<FORMAT_BF16>(feature, rows, bags),
            Encoding::Int8 => self.run_task::<FORMAT_INT8>(feature, rows, bags),
            Encoding::Int4 => self.run_task::<FORMAT_INT4>(feature, rows, bags),
        }
    }

    fn run_task<const ENCODING: u32>(&self, feature: &Feature, rows: SlotsView<'_>, bags: Range<usize>) {
        let is_wide = ENCODING == FORMAT_F32 && feature.width >= WIDE_COLUMNS;
        let lead = is_wide.then(|| rows_ahead(4 * feature.width as usize));
        let rows = BagRows::<ENCODING> { slots: self.slots, weights: self.weights, lead, rows };
        self.isa.run_on_vectors(Task { batch: self, feature, offsets: self.offsets_of(feature), bags, rows });
    }
}

/// How many tasks it takes to read or write so many rows of `width`.
#[inline]
pub fn task_count(rows: usize, width: u32) -> usize {
    // A narrow row still costs a whole cache line.
    (rows * (4 * width as usize).max(host::LINE_BYTES)).div_ceil(TASK_BYTES).max(1)
}

/// Consecutive bags of one feature. A sequence is pooled as bags of one id.
struct Task<'a, const ENCODING: u32> {
    batch: &'a Bags<'a>,
    feature: &'a Feature,
    /// The offsets of all the feature's bags.
    offsets: &'a [u32],
    bags: Range<usize>,
    rows: BagRows<'a, ENCODING>,
}

impl<const ENCODING: u32> Work for Task<'_, ENCODING> {
    #[inline(always)]
    fn run<V: Vector<LANES>>(self) {
        let Self { batch: &Bags { layout, format, output, .. }, feature, offsets, bags, rows } = self;
        let (&Layout { sequence, mean, .. }, width) = (layout, feature.width as usize);
        let start_of = |bag: usize| if sequence { offsets[0] as usize + bag } else { offsets[bag] as usize };
        if sequence && ENCODING == FORMAT_F32 && format == Format::F32 && rows.weights.is_empty() {
            let positions = start_of(bags.start)..start_of(bags.end);
            // SAFETY: each position has elements of its own, and is in one task.
            let elements = unsafe { output.slice_mut(4 * width * positions.start..4 * width * positions.end) };
            return rows.copy_rows(positions, width, bytemuck::cast_slice_mut(elements));
        }
        let burst_row_bytes = ENCODINGS[ENCODING as usize].bytes(rows.lead.map_or(width, |_| WIDE_COLUMNS as usize));
        let mut lookahead = Lookahead::new(start_of(bags.start)..start_of(bags.end), burst_row_bytes);
        // An `f32` output is summed in place.
        let mut wide_sum = vec![0.0; if format == Format::F32 { 0 } else { width }];
        for bag in bags {
            let positions = start_of(bag)..start_of(bag + 1);
            let element = if sequence {
                positions.start * width
            } else {
                feature.first_element as usize + bag * feature.pitch as usize
            };
            // SAFETY: a batch's shape gives each bag elements of its own, and each bag is in one task.
            let elements = unsafe { output.slice_mut(element * format.bytes()..(element + width) * format.bytes()) };
            let sum = if wide_sum.is_empty() { bytemuck::cast_slice_mut(elements) } else { &mut wide_sum[..] };
            rows.sum_bag::<V>(positions.clone(), &mut lookahead, sum);
            if mean && !positions.is_empty() {
                let scale = 1.0 / positions.len() as f32;
                sum.iter_mut().for_each(|value| *value *= scale);
            }
            if !wide_sum.is_empty() {
                floats::narrow(format, &wide_sum, elements);
            }
        }
    }
}
