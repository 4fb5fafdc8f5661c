use hotrow_backend::{
    Result,
    kernel::Pool,
    records::{BAD_OFFSET, NONE, Verdict},
};
use rayon::prelude::*;

use crate::{
    vector::{self, Addends, Isa},
    view::{self, SlotsView, View},
};

/// Bags in one task.
const TASK_BAGS: usize = 64;
/// How many positions ahead rows are asked for.
const ROWS_AHEAD: usize = 16;

struct Rows<'a> {
    slots: &'a [u32],
    rows: SlotsView<'a>,
}

impl Addends for Rows<'_> {
    #[inline(always)]
    fn get(&self, position: usize, column: usize, count: usize) -> Option<(f32, &[f32])> {
        if let Some(&later) = self.slots.get(position + ROWS_AHEAD) {
            let (rows, row) = self.rows.find(later);
            rows.prefetch_weights(row, column, count);
        }
        let slot = self.slots[position];
        if slot == NONE {
            return None;
        }
        let (rows, row) = self.rows.find(slot);
        Some((1.0, rows.weights(row, column, count)))
    }
}

pub fn pool(Pool { layout, groups, index, output }: &Pool, isa: Isa) -> Result<()> {
    if View::<Verdict>::of(&index.verdict)?.get(0).kind == BAD_OFFSET {
        view::write(output, index.samples * layout.output_width)?.fill(0.0_f32);
        return Ok(());
    }
    let offsets = view::read::<u32>(&index.offsets, layout.grouped.len() * index.samples + 1)?;
    let (slots, output) = (view::read(&index.slots, index.ids)?, View::<f32>::of(output)?);
    let tasks_a_feature = index.samples.div_ceil(TASK_BAGS);
    (0..layout.grouped.len() * tasks_a_feature).into_par_iter().try_for_each(|task| {
        let (feature, first) = (&layout.grouped[task / tasks_a_feature], task % tasks_a_feature * TASK_BAGS);
        let rows = Rows { slots, rows: SlotsView::of(&groups[feature.group as usize].slots)? };
        isa.run(
            #[inline(always)]
            || {
                for sample in first..index.samples.min(first + TASK_BAGS) {
                    let bag = feature.index as usize * index.samples + sample;
                    let positions = offsets[bag] as usize..offsets[bag + 1] as usize;
                    let cell = sample * layout.output_width + feature.column as usize;
                    let sum = output.slice_mut(cell..cell + feature.width as usize);
                    vector::sum_into(sum, &rows, positions.clone());
                    if layout.mean && !positions.is_empty() {
                        let scale = 1.0 / positions.len() as f32;
                        sum.iter_mut().for_each(|value| *value *= scale);
                    }
                }
            },
        );
        Ok(())
    })
}
