//! Work on each run of one group. A bad batch has none.
//!
//! - `check_rows` reads the first word of each run's slot. If a row could not be fetched, it writes the verdict and the
//!   fault. A task takes consecutive runs.
//! - [`mark`] reads the runs, and sets the bit of each run's row. A task takes a range of the bits.

use hotrow_backend::{
    Result,
    kernel::{BatchIndex, CheckRows, MarkPage},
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

pub fn mark(buffers: &Buffers, index: &BatchIndex, page: &MarkPage) -> Result<()> {
    let (bits, runs) = (buffers.write::<u32>(&page.bits, 0..page.words())?, runs_of(buffers, index, page.group)?);
    let task_words = bits.len().div_ceil(runs.len().div_ceil(TASK_RUNS).max(1));
    bits.par_chunks_mut(task_words).enumerate().for_each(|(task, bits)| {
        let first = page.rows.start + (32 * task * task_words) as u64;
        let ends = [first, page.rows.end.min(first + 32 * bits.len() as u64)];
        let [start, end] = ends.map(|row| runs.partition_point(|run| run.row < row));
        for bit in runs[start..end].iter().map(|run| (run.row - first) as usize) {
            bits[bit / 32] |= 1 << (bit % 32);
        }
    });
    Ok(())
}
