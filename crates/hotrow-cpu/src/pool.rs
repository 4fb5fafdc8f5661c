use std::ops::Range;

use hotrow_backend::{
    Encoding, Format, Result,
    kernel::{Located, Pool},
    records::{BAD_OFFSET, FORMAT_BF16, FORMAT_F16, FORMAT_F32, FORMAT_INT4, FORMAT_INT8, Feature, NONE, Verdict},
};
use rayon::prelude::*;

use crate::{
    floats,
    vector::{self, Addends, Isa},
    view::{self, SlotsView, View},
};

/// Bags in one task, or for a sequence, positions.
const TASK_BAGS: usize = 64;
/// How many positions ahead rows are asked for.
const ROWS_AHEAD: usize = 16;
const ENCODINGS: [Encoding; 5] = [Encoding::F32, Encoding::F16, Encoding::Bf16, Encoding::Int8, Encoding::Int4];

/// The encoding is a constant, so that the loop over a bag has no choice to make.
struct Rows<'a, const ENCODING: u32> {
    slots: &'a [u32],
    weights: &'a [f32],
    rows: SlotsView<'a>,
}

impl<const ENCODING: u32> Addends for Rows<'_, ENCODING> {
    #[inline(always)]
    fn add_to<const N: usize>(&self, sum: &mut [f32; N], position: usize, column: usize) {
        let encoding = ENCODINGS[ENCODING as usize];
        if let Some(&later) = self.slots.get(position + ROWS_AHEAD) {
            let (rows, row) = self.rows.find(later);
            let first = if column == 0 { 0 } else { encoding.bytes(column) / 4 };
            rows.prefetch_weights(row, first..first + encoding.bytes(N).div_ceil(4));
        }
        let slot = self.slots[position];
        if slot != NONE {
            let ((rows, row), mut values) = (self.rows.find(slot), [0.0; N]);
            encoding.decode(rows.weights(row), column, &mut values);
            vector::add_scaled(sum, self.weights.get(position).copied().unwrap_or(1.0), &values);
        }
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
        let count =
            if layout.sequence { offsets[feature.samples as usize] - offsets[0] } else { feature.samples } as usize;
        let pool_task = match groups[feature.group as usize].format().encoding {
            Encoding::F32 => pool_task::<FORMAT_F32>,
            Encoding::F16 => pool_task::<FORMAT_F16>,
            Encoding::Bf16 => pool_task::<FORMAT_BF16>,
            Encoding::Int8 => pool_task::<FORMAT_INT8>,
            Encoding::Int4 => pool_task::<FORMAT_INT4>,
        };
        (0..count.div_ceil(TASK_BAGS)).into_par_iter().try_for_each(|task| {
            pool_task(step, feature, offsets, task * TASK_BAGS..count.min((task + 1) * TASK_BAGS), isa)
        })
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
    isa.run(
        #[inline(always)]
        || {
            for bag in bags {
                let (positions, cell) = if layout.sequence {
                    let position = offsets[0] as usize + bag;
                    (position..position + 1, position * width)
                } else {
                    let cell = feature.first_cell as usize + bag * feature.pitch as usize;
                    (offsets[bag] as usize..offsets[bag + 1] as usize, cell)
                };
                let cells = output.slice_mut(cell * format.bytes()..(cell + width) * format.bytes());
                let sum = if room.is_empty() { bytemuck::cast_slice_mut(cells) } else { &mut room[..] };
                vector::sum_into(sum, &rows, positions.clone());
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
