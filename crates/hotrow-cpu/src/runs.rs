//! Kernels that visit each run of one group. Both do nothing for a bad batch.
//!
//! - `check_rows` reads the first word of each run's slot. If a row could not be fetched, it writes the verdict and the
//!   fault. A task takes consecutive runs.
//! - `mark_rows` reads the runs, and sets the bit of each run's row in the marks. A task takes a range of the marks.

use hotrow_backend::{
    Result,
    kernel::{BatchIndex, CheckRows, MarkRows},
    records::{BAD_ROW, Fault, Run, SOUND, UNFETCHED, Verdict},
};
use rayon::prelude::*;

use crate::{Context, Execute, rows::SlotsView, view::Buffers};

/// The fewest runs in one task.
const TASK_RUNS: usize = 4096;

fn runs_of<'a>(buffers: &'a Buffers, index: &'a BatchIndex, group: usize) -> Result<&'a [Run]> {
    let bounds = buffers.read::<u32>(&index.group_runs, group..group + 2)?;
    buffers.read(&index.runs, bounds[0] as usize..bounds[1] as usize)
}

impl Execute for CheckRows {
    fn execute(&self, Context { buffers, .. }: Context<'_>) -> Result<()> {
        let (slots, verdict) = (SlotsView::of(buffers, &self.slots)?, buffers.only::<Verdict>(&self.index.verdict)?);
        if verdict.kind != SOUND {
            return Ok(());
        }
        let is_unfetched = |run: &&Run| {
            let (rows, index) = slots.find(run.slot);
            // SAFETY: the batch's fetch has finished, and its pin keeps later fetches off the weights. A later fetch writes
            // the state only of a weights-only row, and a batch that needs state has none.
            let (weights, state) = unsafe { (rows.weights.row(index), self.with_state.then(|| rows.state.row(index))) };
            weights[0] == UNFETCHED || state.and_then(<[f32]>::first).is_some_and(|state| state.to_bits() == UNFETCHED)
        };
        let runs = runs_of(buffers, &self.index, self.group)?.par_iter().with_min_len(TASK_RUNS);
        let Some(run) = runs.find_first(is_unfetched) else { return Ok(()) };
        verdict.kind = BAD_ROW;
        buffers.report(&self.report, Fault { kind: BAD_ROW, value: run.row.0, ..Fault::default() })
    }
}

impl Execute for MarkRows {
    fn execute(&self, Context { buffers, .. }: Context<'_>) -> Result<()> {
        let MarkRows { index, group, rows, marks } = self;
        if buffers.verdict(index)? != SOUND {
            return Ok(());
        }
        let marks = buffers.write::<u32>(marks, 0..(rows.end - rows.start).div_ceil(32) as usize)?;
        let runs = runs_of(buffers, index, *group)?;
        let task_words = marks.len().div_ceil(runs.len().div_ceil(TASK_RUNS).max(1));
        marks.par_chunks_mut(task_words).enumerate().for_each(|(task, marks)| {
            let first = rows.start + (32 * task * task_words) as u64;
            let ends = [first, rows.end.min(first + 32 * marks.len() as u64)];
            let [start, end] = ends.map(|row| runs.partition_point(|run| run.row < row));
            for bit in runs[start..end].iter().map(|run| (run.row - first) as usize) {
                marks[bit / 32] |= 1 << (bit % 32);
            }
        });
        Ok(())
    }
}
