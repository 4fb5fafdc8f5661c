//! Kernels for gradients that are waiting for their update.
//!
//! - `append_batch` reads a batch's offsets, rows, terms and weights, and writes them into a merged index.
//! - `scale_terms` multiplies a batch's terms, or writes its verdict.
//! - `gradient_norm` reads the runs, the sorted terms and the gradient, and writes the norm. A task takes consecutive
//!   runs of one group.
//! - `count_idle_step` reads the verdict and the number of runs, and writes the step count.

use hotrow_backend::{
    Result, Row,
    kernel::{AppendBatch, CountIdleStep, Factor, GradientNorm, Located, ScaleTerms},
    records::{Progress, Run, SKIPPED, SOUND, Term, Verdict, WAITING_ROW},
};
use rayon::prelude::*;

use crate::{
    Context, Execute,
    isa::Work,
    lookahead::Lookahead,
    run_sums::Terms,
    vector::{self, AlignedRows, LANES, Vector},
};

/// The fewest terms in one task.
const TASK_TERMS: usize = 16384;
/// Runs in one task.
const TASK_RUNS: usize = 1024;

impl Execute for AppendBatch {
    fn execute(&self, Context { buffers, .. }: Context<'_>) -> Result<()> {
        let &Self { ref from, ref to, end_row, first_position, first_bag, first_element } = self;
        let positions = first_position as usize..first_position as usize + from.ids;
        let offsets =
            buffers.write::<u32>(&to.offsets, first_bag as usize..first_bag as usize + from.shape.bags + 1)?;
        let (rows, verdict) = (buffers.write::<Row>(&to.rows, positions.clone())?, buffers.verdict(from)?);
        if verdict == SKIPPED {
            buffers.only::<Verdict>(&to.verdict)?.kind = SKIPPED;
        }
        if verdict != SOUND {
            offsets.fill(first_position);
            rows.fill(end_row);
            return Ok(());
        }
        // The terms of padding hold anything, as does the offset of a merge of no batches. So the sums may wrap.
        let given = buffers.read::<u32>(&from.offsets, 0..offsets.len())?;
        offsets.iter_mut().zip(given).for_each(|(offset, given)| *offset = first_position.wrapping_add(*given));
        rows.copy_from_slice(buffers.read(&from.rows, 0..from.ids)?);
        let given = buffers.read::<Term>(&from.terms, 0..from.ids)?;
        let (terms, weights) = (buffers.write::<Term>(&to.terms, positions)?, buffers.weights(from)?);
        terms.par_iter_mut().zip(given).enumerate().with_min_len(TASK_TERMS).for_each(|(position, (term, given))| {
            let weight = weights.get(position).unwrap_or(&1.0);
            *term = Term { element: first_element.wrapping_add(given.element), scale: given.scale * weight };
        });
        Ok(())
    }
}

impl Execute for ScaleTerms {
    fn execute(&self, Context { buffers, .. }: Context<'_>) -> Result<()> {
        let (index, (_, number, buffer)) = (&self.index, self.factor.parts());
        let value = buffer.map_or(Ok(number), |buffer| buffers.read::<f32>(buffer, 0..1).map(|values| values[0]))?;
        if !value.is_finite() {
            buffers.only::<Verdict>(&index.verdict)?.kind = SKIPPED;
            return Ok(());
        }
        let factor = match self.factor {
            Factor::Number(_) | Factor::InBuffer(_) => value,
            Factor::Clipping { max_norm, .. } => (max_norm / (value + 1e-6)).min(1.0),
        };
        for terms in [&index.terms, &index.sorted_terms] {
            let terms = buffers.write::<Term>(terms, 0..index.ids)?;
            terms.par_iter_mut().with_min_len(TASK_TERMS).for_each(|term| term.scale *= factor);
        }
        Ok(())
    }
}

/// An exact sum of floats that are not negative, which therefore does not depend on their order. It has a sum of
/// significands for each exponent.
struct ExactSum([u64; 256]);

impl ExactSum {
    const ZERO: Self = Self([0; 256]);

    fn add(&mut self, value: f32) {
        let (exponent, fraction) = (value.to_bits() >> 23 & 0xff, value.to_bits() & 0x7f_ffff);
        self.0[exponent.max(1) as usize] += u64::from(fraction | u32::from(exponent > 0) << 23);
    }

    fn plus(self, other: Self) -> Self {
        Self(std::array::from_fn(|exponent| self.0[exponent] + other.0[exponent]))
    }

    /// It is infinite if any value was not finite.
    fn total(&self) -> f32 {
        self.0.iter().zip(-150..).map(|(&sum, exponent)| sum as f64 * 2_f64.powi(exponent)).sum::<f64>() as f32
    }
}

/// Adds up the squares of the summed gradients of all `runs` but the last, which only ends the one before it.
struct SquareRuns<'a> {
    terms: Terms<'a>,
    runs: &'a [Run],
    total: &'a mut ExactSum,
}

impl Work for SquareRuns<'_> {
    #[inline(always)]
    fn run<V: Vector<LANES>>(self) {
        let Self { terms, runs, total } = self;
        let mut scratch = AlignedRows::new(2, terms.width);
        let mut rows = scratch.rows().map(|row| &mut row[..terms.width]);
        let (sum, partial) = (rows.next().unwrap_or_default(), rows.next().unwrap_or_default());
        let mut ahead = Lookahead::new(runs[0].start as usize..runs[runs.len() - 1].start as usize, 4 * terms.width);
        for [run, next] in runs.array_windows() {
            terms.sum_run::<V>(run.start as usize..next.start as usize, &mut ahead, sum, partial);
            total.add(if run.row == WAITING_ROW { 0.0 } else { vector::dot::<V>(sum, sum) });
        }
    }
}

impl Execute for GradientNorm {
    fn execute(&self, Context { buffers, isa, .. }: Context<'_>) -> Result<()> {
        let (Located { groups, index, .. }, norm) = (&self.batch, buffers.only::<f32>(&self.norm)?);
        let verdict = buffers.verdict(index)?;
        *norm = if verdict == SKIPPED { f32::INFINITY } else { 0.0 };
        let Some(gradient) = self.summed().filter(|_| verdict == SOUND) else { return Ok(()) };
        let (terms, gradient) =
            (buffers.read(&index.sorted_terms, 0..index.ids)?, buffers.read(gradient, 0..index.elements)?);
        let group_runs = buffers.read::<u32>(&index.group_runs, 0..groups.len() + 1)?;
        let runs = buffers.read::<Run>(&self.batch.runs, 0..group_runs[groups.len()] as usize + 1)?;
        let tasks = groups.iter().zip(group_runs.array_windows()).flat_map(|(group, &[first, end])| {
            let terms = Terms { terms, gradient, width: group.format().width as usize };
            let firsts = (first as usize..end as usize).step_by(TASK_RUNS);
            firsts.map(move |first| (terms, &runs[first..=(first + TASK_RUNS).min(end as usize)]))
        });
        let totals = Vec::from_iter(tasks).into_par_iter().map(|(terms, runs)| {
            let mut total = ExactSum::ZERO;
            isa.run_on_vectors(SquareRuns { terms, runs, total: &mut total });
            total
        });
        *norm = totals.reduce(|| ExactSum::ZERO, ExactSum::plus).total().sqrt();
        Ok(())
    }
}

impl Execute for CountIdleStep {
    fn execute(&self, Context { buffers, .. }: Context<'_>) -> Result<()> {
        let (Self { layout, index }, verdict) = (self, buffers.verdict(&self.index)?);
        let runs = buffers.read::<u32>(&index.group_runs, layout.groups..layout.groups + 1)?[0];
        let updates = verdict == SOUND && index.may_have_rows() && runs > 0;
        buffers.only::<Progress>(&layout.progress)?.steps += u64::from(!updates && verdict != SKIPPED);
        Ok(())
    }
}

#[test]
fn an_exact_sum_has_the_same_bits_in_any_order() {
    let total = |values: &[f32]| {
        let mut sum = ExactSum::ZERO;
        values.iter().for_each(|&value| sum.add(value));
        sum.total()
    };
    assert_eq!([total(&[1.0, 1.0, 16_777_216.0]), total(&[16_777_216.0, 1.0, 1.0])], [16_777_218.0; 2]);
    assert_eq!([total(&[]), total(&[1e-45, 1e-45]), total(&[1.0, f32::NAN])], [0.0, 3e-45, f32::INFINITY]);
}
