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
    fn columns_of<const N: usize>(row: Self::Row, first: usize) -> [f32; N] {
        let mut values = [0.0; N];
        ENCODINGS[ENCODING as usize].decode(row, first, &mut values);
        values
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
        let views = Views {
            slots: buffers.read(&index.slots, 0..index.ids)?,
            weights: buffers.weights(index)?,
            groups: groups.iter().map(|group| SlotsView::of(buffers, &group.slots)).collect::<Result<_>>()?,
            output: Shared::from(output),
        };
        let features = index.shape.grouped.par_iter().filter(|feature| self.share.has(&groups[feature.group as usize]));
        features.for_each(|feature| {
            let offsets = &offsets[feature.first_bag as usize..][..=feature.samples as usize];
            let ids = (offsets[feature.samples as usize] - offsets[0]) as usize;
            let count = if layout.sequence { ids } else { feature.samples as usize };
            // A narrow row still costs a whole cache line, and an empty bag costs the writing of its output.
            let bytes = (ids + count) * (4 * feature.width as usize).max(host::LINE_BYTES);
            let task_bags = count.div_ceil(bytes.div_ceil(TASK_BYTES).max(1)).max(1);
            let pool_task = match groups[feature.group as usize].format().encoding {
                Encoding::F32 => pool_task::<FORMAT_F32>,
                Encoding::F16 => pool_task::<FORMAT_F16>,
                Encoding::Bf16 => pool_task::<FORMAT_BF16>,
                Encoding::Int8 => pool_task::<FORMAT_INT8>,
                Encoding::Int4 => pool_task::<FORMAT_INT4>,
            };
            let firsts = (0..count).into_par_iter().step_by(task_bags);
            firsts
                .for_each(|first| pool_task(self, &views, feature, offsets, first..count.min(first + task_bags), isa));
        });
        Ok(())
    }
}

/// The buffers that all the tasks use.
struct Views<'a> {
    slots: &'a [Slot],
    weights: &'a [f32],
    groups: Vec<SlotsView<'a>>,
    /// The bags of different features are interleaved in it, so it cannot be split among the tasks.
    output: Shared<'a, u8>,
}

fn pool_task<const ENCODING: u32>(
    kernel: &Pool,
    views: &Views<'_>,
    feature: &Feature,
    offsets: &[u32],
    bags: Range<usize>,
    isa: Isa,
) {
    let rows = BagRows::<ENCODING> {
        slots: views.slots,
        weights: views.weights,
        lead: (ENCODING == FORMAT_F32 && feature.width >= WIDE_COLUMNS).then(|| rows_ahead(4 * feature.width as usize)),
        rows: views.groups[feature.group as usize],
    };
    isa.run_on_vectors(Task { kernel, feature, offsets, bags, rows, output: views.output });
}

/// Consecutive bags of one feature. A sequence is pooled as bags of one id.
struct Task<'a, const ENCODING: u32> {
    kernel: &'a Pool,
    feature: &'a Feature,
    /// The offsets of all the feature's bags.
    offsets: &'a [u32],
    bags: Range<usize>,
    rows: BagRows<'a, ENCODING>,
    output: Shared<'a, u8>,
}

impl<const ENCODING: u32> Work for Task<'_, ENCODING> {
    #[inline(always)]
    fn run<V: Vector<LANES>>(self) {
        let Self { kernel: &Pool { ref batch, format, .. }, feature, offsets, bags, rows, output } = self;
        let (&Layout { sequence, mean, .. }, width) = (&*batch.layout, feature.width as usize);
        let start_of = |bag: usize| if sequence { offsets[0] as usize + bag } else { offsets[bag] as usize };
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
