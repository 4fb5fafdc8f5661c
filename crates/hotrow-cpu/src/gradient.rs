//! The kernels other than `update` that read a gradient.
//!
//! - `screen_gradient` reads a caller's gradient. It writes a clipped `f32` copy if asked, and if asked to check,
//!   writes the verdict and the fault for a value or weight that is not finite. A task takes consecutive elements.
//! - `weight_gradient` reads the gradient and each position's row, and writes their dot product. A task takes
//!   consecutive positions, and prefetches a burst of rows before it uses them.

use hotrow_backend::{
    Result, Row, RowFormat, Slot, host,
    kernel::{Located, ScreenGradient, WeightGradient},
    records::{BAD_GRADIENT, BAD_OFFSET, BAD_WEIGHT, Fault, SKIPPED, SOUND, Term, Verdict},
};
use rayon::prelude::*;

use crate::{
    Context, Execute, floats,
    lookahead::BURST_ROWS,
    rows::SlotsView,
    vector::{self, LANES},
    view::optional_shares,
};

/// Elements of a gradient in one task.
const TASK_ELEMENTS: usize = 4096;
/// Positions in one task.
const TASK_POSITIONS: usize = 512;

impl Execute for ScreenGradient {
    fn execute(&self, Context { buffers, isa, .. }: Context<'_>) -> Result<()> {
        let ScreenGradient { index, format, limit, .. } = self;
        let gradient = buffers.read::<u8>(&self.gradient, 0..index.elements * format.bytes())?;
        let screened =
            self.screened.as_ref().map(|screened| buffers.write::<f32>(screened, 0..index.elements)).transpose()?;
        let screen = |((task, bytes), screened): ((usize, &[u8]), Option<&mut [f32]>)| {
            let (first, mut widened, mut bad) = (task * TASK_ELEMENTS, [0.0; TASK_ELEMENTS], None);
            isa.run(
                #[inline(always)]
                || {
                    let values = floats::widen(*format, bytes, &mut widened);
                    if let Some(screened) = screened {
                        for (screened, value) in screened.iter_mut().zip(values) {
                            *screened = value.clamp(-limit, *limit);
                        }
                    }
                    // With no early exit, the usual case vectorizes.
                    if self.report.is_some() && !values.iter().fold(true, |all, value| all & value.is_finite()) {
                        bad = values.iter().position(|value| !value.is_finite());
                    }
                },
            );
            bad.map(|index| first + index)
        };
        let tasks = gradient.par_chunks(TASK_ELEMENTS * format.bytes()).enumerate();
        let bad_element = tasks.zip(optional_shares(screened, index.elements, TASK_ELEMENTS)).filter_map(screen).min();
        let Some(report) = &self.report else { return Ok(()) };
        let bad_weight = buffers.weights(index)?.iter().position(|weight| !weight.is_finite());
        let found =
            bad_weight.map(|position| (BAD_WEIGHT, position)).or(bad_element.map(|element| (BAD_GRADIENT, element)));
        let verdict = buffers.only::<Verdict>(&index.verdict)?;
        let Some((kind, position)) = found.filter(|_| verdict.kind == SOUND) else { return Ok(()) };
        if kind == BAD_GRADIENT && self.may_overflow {
            verdict.kind = SKIPPED;
            return Ok(());
        }
        verdict.kind = kind;
        buffers.report(report, Fault { kind, position: position as u32, ..Fault::default() })
    }
}

impl Execute for WeightGradient {
    fn execute(&self, Context { buffers, isa, .. }: Context<'_>) -> Result<()> {
        let Located { groups, index, .. } = &self.batch;
        let results = buffers.write::<f32>(&self.results, 0..index.ids)?;
        results.fill(0.0);
        if buffers.verdict(index)? == BAD_OFFSET {
            return Ok(());
        }
        let (slots, rows) =
            (buffers.read::<Slot>(&index.slots, 0..index.ids)?, buffers.read::<Row>(&index.rows, 0..index.ids)?);
        let (terms, gradient) =
            (buffers.read::<Term>(&index.terms, 0..index.ids)?, buffers.read(&self.gradient, 0..index.elements)?);
        let views = groups.iter().map(|group| SlotsView::of(buffers, &group.slots)).collect::<Result<Vec<_>>>()?;
        let row_at = |position: usize| {
            let group = groups.partition_point(|group| group.rows.end <= rows[position]);
            // SAFETY: this kernel writes no row. The batch's fetch has finished, and its pins keep later fetches off its
            // weights.
            let weights = unsafe { views.get(group)?.weights(slots[position]) }?;
            Some((weights, groups[group].format()))
        };
        let (tasks, widest) = (results.par_chunks_mut(TASK_POSITIONS).enumerate(), self.batch.widest());
        tasks.for_each_init(
            || vec![0.0; widest],
            |widened, (task, results)| {
                isa.run(
                    #[inline(always)]
                    || {
                        for (results, first) in
                            results.chunks_mut(BURST_ROWS).zip((task * TASK_POSITIONS..).step_by(BURST_ROWS))
                        {
                            let mut rows = [None; BURST_ROWS];
                            for (row, position) in rows.iter_mut().zip(first..first + results.len()) {
                                *row = row_at(position);
                            }
                            rows.iter()
                                .flatten()
                                .for_each(|(row, _)| host::prefetch(row.as_ptr().cast(), size_of_val(*row)));
                            for ((result, row), &Term { element, scale }) in
                                results.iter_mut().zip(rows).zip(&terms[first..])
                            {
                                let Some((row, RowFormat { encoding, width, .. })) = row else { continue };
                                let weights = &mut widened[..width as usize];
                                encoding.decode(row, 0, weights);
                                *result = scale * vector::dot::<[f32; LANES]>(weights, &gradient[element as usize..]);
                            }
                        }
                    },
                );
            },
        );
        Ok(())
    }
}
