use std::ops::Range;

use hotrow_backend::{
    Encoding, Format, Result, host,
    kernel::{Located, Pool},
    records::{BAD_OFFSET, FORMAT_BF16, FORMAT_F16, FORMAT_F32, FORMAT_INT4, FORMAT_INT8, Feature, Verdict},
};
use rayon::prelude::*;

use crate::{
    floats,
    lookahead::Lookahead,
    rows::SlotsView,
    sum::{Addends, sum_into},
    vector::Isa,
    view::{self, View},
};

/// About how many bytes of rows one task reads.
const TASK_BYTES: usize = 512 << 10;
const ENCODINGS: [Encoding; 5] = [Encoding::F32, Encoding::F16, Encoding::Bf16, Encoding::Int8, Encoding::Int4];

/// The encoding is a constant, so that the loop over a bag has no choice to make.
#[derive(Clone, Copy)]
struct Rows<'a, const ENCODING: u32> {
    slots: &'a [u32],
    weights: &'a [f32],
    rows: SlotsView<'a>,
}

impl<'a, const ENCODING: u32> Addends for Rows<'a, ENCODING> {
    type Row = &'a [u32];

    #[inline(always)]
    fn row(self, position: usize) -> Option<(Self::Row, f32)> {
        Some((self.rows.weights(self.slots[position])?, self.weights.get(position).copied().unwrap_or(1.0)))
    }

    #[inline(always)]
    fn columns_of<const LANES: usize>(row: Self::Row, first: usize) -> [f32; LANES] {
        let mut values = [0.0; LANES];
        ENCODINGS[ENCODING as usize].decode(row, first, &mut values);
        values
    }
}

pub fn pool(step: &Pool, isa: Isa) -> Result<()> {
    let Located { layout, groups, index } = &step.batch;
    let output = view::write::<u8>(&step.output, index.cells * step.format.bytes())?;
    if View::<Verdict>::of(&index.verdict)?.get(0).kind == BAD_OFFSET {
        output.fill(0);
        return Ok(());
    }
    let offsets = view::read::<u32>(&index.offsets, index.shape.bags + 1)?;
    if layout.sequence {
        output[offsets[index.shape.bags] as usize * step.batch.widest() * step.format.bytes()..].fill(0);
    }
    index.shape.grouped.par_iter().try_for_each(|feature| {
        let offsets = &offsets[feature.first_bag as usize..][..=feature.samples as usize];
        let ids = (offsets[feature.samples as usize] - offsets[0]) as usize;
        let count = if layout.sequence { ids } else { feature.samples as usize };
        // A narrow row still costs a line, and an empty bag its output.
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
        firsts.try_for_each(|first| pool_task(step, feature, offsets, first..count.min(first + task_bags), isa))
    })
}

/// `offsets` are the feature's. A sequence is pooled as bags of one id.
fn pool_task<const ENCODING: u32>(
    Pool { batch: Located { layout, groups, index }, output, format }: &Pool,
    feature: &Feature,
    offsets: &[u32],
    bags: Range<usize>,
    isa: Isa,
) -> Result<()> {
    let rows = Rows::<ENCODING> {
        slots: view::read(&index.slots, index.ids)?,
        weights: view::weights(index)?,
        rows: SlotsView::of(&groups[feature.group as usize].slots)?,
    };
    let (output, width) = (View::<u8>::of(output)?, feature.width as usize);
    let mut room = vec![0.0; if *format == Format::F32 { 0 } else { width }];
    let start_of = |bag: usize| if layout.sequence { offsets[0] as usize + bag } else { offsets[bag] as usize };
    let row_bytes = ENCODINGS[ENCODING as usize].bytes(width);
    let mut lookahead = Lookahead::new(start_of(bags.start)..start_of(bags.end), row_bytes);
    isa.run(
        #[inline(always)]
        || {
            for bag in bags {
                let positions = start_of(bag)..start_of(bag + 1);
                let cell = if layout.sequence {
                    positions.start * width
                } else {
                    feature.first_cell as usize + bag * feature.pitch as usize
                };
                let cells = output.slice_mut(cell * format.bytes()..(cell + width) * format.bytes());
                let sum = if room.is_empty() { bytemuck::cast_slice_mut(cells) } else { &mut room[..] };
                let mut first = positions.start;
                loop {
                    let end = positions.end.min(first + lookahead.burst);
                    if let Some(due) = lookahead.due_before(end) {
                        rows.rows.prefetch_weights(&rows.slots[due]);
                    }
                    sum_into(sum, first > positions.start, rows, first..end);
                    first = end;
                    if first == positions.end {
                        break;
                    }
                }
                if layout.mean && !positions.is_empty() {
                    let scale = 1.0 / positions.len() as f32;
                    sum.iter_mut().for_each(|value| *value *= scale);
                }
                if !room.is_empty() {
                    floats::narrow(*format, &room, cells);
                }
            }
        },
    );
    Ok(())
}
