use std::ops::Range;

use hotrow_backend::{
    Encoding, Result,
    kernel::{Group, Located, Update},
    records::{Progress, Run, SEGMENT, SOUND, TableEntry, Term, Verdict},
};
use rayon::prelude::*;

use crate::{
    rounding, rules,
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
    fn add_to<const N: usize>(&self, sum: &mut [f32; N], item: usize, column: usize) {
        if let Some(later) = self.terms.get(item + AHEAD) {
            self.gradient.prefetch(later.cell as usize + column, N);
        }
        let Term { cell, scale } = self.terms[item];
        vector::add_scaled(sum, scale, &self.gradient.slice(cell as usize + column..cell as usize + column + N)[..N]);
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
    let Located { layout, groups, index } = &step.batch;
    let group_runs = view::read::<u32>(&index.group_runs, groups.len() + 1)?;
    if View::<Verdict>::of(&index.verdict)?.get(0).kind != SOUND || group_runs[groups.len()] == 0 {
        return Ok(());
    }
    let progress = view::only::<Progress>(&layout.progress)?;
    progress.steps += 1;
    [progress.first_bias, progress.second_bias] =
        [step.rule.beta1, step.rule.beta2].map(|beta| rules::bias_after(beta, progress.steps));
    let runs = View::<Run>::of(&index.runs)?;
    groups.par_iter().zip(group_runs.par_windows(2)).try_for_each(|(group, bounds)| {
        update_group(step, progress, group, runs.slice(bounds[0] as usize..bounds[1] as usize + 1), isa)
    })
}

/// `runs` ends with the run after the group's last.
fn update_group(step: &Update, progress: &Progress, group: &Group, runs: &[Run], isa: Isa) -> Result<()> {
    let Located { layout, index, .. } = &step.batch;
    let terms = Terms { terms: view::read(&index.sorted_terms, index.ids)?, gradient: View::of(&step.gradient)? };
    let tables = View::<TableEntry>::of(&layout.tables)?.slice(group.tables.clone());
    let (slots, width, encoding) =
        (SlotsView::of(&group.slots)?, group.format().width as usize, group.format().encoding);
    let run_count = runs.len() - 1;
    let buffers = || [width, width, width.next_multiple_of(2)].map(|length| vec![0.0; length]);
    (0..run_count.div_ceil(TASK_RUNS)).into_par_iter().for_each_init(buffers, |[gradient, partial, widened], task| {
        isa.run(
            #[inline(always)]
            || {
                let mut table = tables.partition_point(|table| table.first_key <= runs[task * TASK_RUNS].key) - 1;
                for number in task * TASK_RUNS..run_count.min((task + 1) * TASK_RUNS) {
                    let (rows, row) = slots.find(runs[run_count.min(number + AHEAD)].slot);
                    rows.prefetch_row(row);

                    let run = runs[number];
                    terms.sum_run(run.start as usize..runs[number + 1].start as usize, gradient, partial);
                    while tables.get(table + 1).is_some_and(|next| next.first_key <= run.key) {
                        table += 1;
                    }
                    let ((rows, row), table) = (slots.find(run.slot), &tables[table]);
                    let stored = rows.weights_mut(row);
                    let weights = if encoding == Encoding::F32 {
                        bytemuck::cast_slice_mut(stored)
                    } else {
                        encoding.decode(stored, 0, &mut widened[..width]);
                        &mut widened[..width]
                    };
                    rules::apply(&step.rule, progress, table.learning_rate, weights, rows.state_mut(row), gradient);
                    match encoding {
                        Encoding::F32 => {}
                        _ if step.rule.stochastic == 0 => encoding.encode(&widened[..width], stored),
                        _ => {
                            let hash = rounding::hash_in(table.noise_key, progress.steps);
                            let hash = rounding::hash_in(hash, run.key - table.first_key);
                            rounding::round_randomly(encoding, widened, hash, stored);
                        }
                    }
                }
            },
        );
    });
    Ok(())
}
