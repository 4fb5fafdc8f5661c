use std::ops::Range;

use hotrow_backend::{
    Result,
    kernel::{Group, Rule, Update},
    records::{Run, SEGMENT, SOUND, TableEntry, Term, Verdict},
};
use rayon::prelude::*;

use crate::{
    vector::{self, Addends, Isa},
    view::{self, SlotsView, View},
};

/// Runs in one task.
const TASK_RUNS: usize = 256;
/// How many runs ahead rows are asked for, and how many terms ahead their gradients.
const AHEAD: usize = 8;

struct Terms<'a> {
    terms: &'a [Term],
    gradient: View<'a, f32>,
}

impl Addends for Terms<'_> {
    #[inline(always)]
    fn get(&self, item: usize, column: usize, count: usize) -> Option<(f32, &[f32])> {
        if let Some(later) = self.terms.get(item + AHEAD) {
            self.gradient.prefetch(later.cell as usize + column, count);
        }
        let Term { cell, scale } = self.terms[item];
        Some((scale, self.gradient.slice(cell as usize + column..cell as usize + column + count)))
    }
}

impl Terms<'_> {
    #[inline(always)]
    fn sum_run(&self, items: Range<usize>, sum: &mut [f32], partial: &mut [f32]) {
        for start in items.clone().step_by(SEGMENT as usize) {
            let is_first = start == items.start;
            let segment = start..items.end.min(start + SEGMENT as usize);
            vector::sum_into(if is_first { &mut *sum } else { &mut *partial }, self, segment);
            if !is_first {
                vector::add_scaled(sum, 1.0, partial);
            }
        }
    }
}

pub fn update(step: &Update, isa: Isa) -> Result<()> {
    let group_runs = view::read::<u32>(&step.index.group_runs, step.groups.len() + 1)?;
    if View::<Verdict>::of(&step.index.verdict)?.get(0).kind != SOUND || group_runs[step.groups.len()] == 0 {
        return Ok(());
    }
    *view::only::<u64>(&step.steps)? += 1;
    let runs = View::<Run>::of(&step.index.runs)?;
    step.groups.par_iter().zip(group_runs.par_windows(2)).try_for_each(|(group, bounds)| {
        update_group(step, group, runs.slice(bounds[0] as usize..bounds[1] as usize + 1), isa)
    })
}

/// `runs` ends with the run after the group's last.
fn update_group(step: &Update, group: &Group, runs: &[Run], isa: Isa) -> Result<()> {
    let terms = view::read(&step.index.sorted_terms, step.index.ids)?;
    let terms = Terms { terms, gradient: View::of(&step.gradient)? };
    let tables = View::<TableEntry>::of(&step.layout.tables)?.slice(group.tables.clone());
    let (slots, width) = (SlotsView::of(&group.slots)?, group.slots.near.format.width as usize);
    let run_count = runs.len() - 1;
    let buffers = || (vec![0.0; width], vec![0.0; width]);
    (0..run_count.div_ceil(TASK_RUNS)).into_par_iter().for_each_init(buffers, |(gradient, partial), task| {
        isa.run(
            #[inline(always)]
            || {
                let mut table = tables.partition_point(|table| table.first_key <= runs[task * TASK_RUNS].key) - 1;
                for number in task * TASK_RUNS..run_count.min((task + 1) * TASK_RUNS) {
                    let (rows, row) = slots.find(runs[run_count.min(number + AHEAD)].slot);
                    rows.prefetch_weights(row, 0, width);
                    rows.prefetch_state(row);

                    let run = runs[number];
                    terms.sum_run(run.start as usize..runs[number + 1].start as usize, gradient, partial);
                    while tables.get(table + 1).is_some_and(|next| next.first_key <= run.key) {
                        table += 1;
                    }
                    let (rows, row) = slots.find(run.slot);
                    let mut rate = tables[table].learning_rate;
                    if let Rule::RowwiseAdagrad { epsilon } = step.rule {
                        let moment = &mut rows.state_mut(row, 1)[0];
                        *moment += vector::squares(gradient) / width as f32;
                        rate /= moment.sqrt() + epsilon;
                    }
                    vector::add_scaled(rows.weights_mut(row, width), -rate, gradient);
                }
            },
        );
    });
    Ok(())
}
