//! `update` reads a batch's runs, its sorted terms and the gradient. It sums each run's gradient, writes the run's row
//! and optimizer state, marks it, and counts the step. A task takes consecutive runs of one group.

use std::ops::Range;

use hotrow_backend::{
    Encoding, Key, Result, RowFormat, host,
    kernel::{Located, Update},
    records::{Progress, Rule, Run, SOUND, TableEntry},
};
use rayon::prelude::*;

use crate::{
    Context, Execute,
    isa::{Isa, Work},
    lookahead::{Lookahead, rows_ahead},
    rounding,
    rows::SlotsView,
    rules::{self, ROWS_AT_ONCE, RowUpdate},
    run_sums::Terms,
    vector::{AlignedRows, LANES, Vector},
};

/// About how many bytes of rows one task updates.
const TASK_BYTES: usize = 512 << 10;
const MOST_TASK_RUNS: usize = 1024;

impl Execute for Update {
    fn execute(&self, Context { buffers, isa, .. }: Context<'_>) -> Result<()> {
        let Located { layout, groups, index, runs } = &self.batch;
        let group_runs = buffers.read::<u32>(&index.group_runs, 0..groups.len() + 1)?;
        if buffers.verdict(index)? != SOUND || group_runs[groups.len()] == 0 {
            return Ok(());
        }
        self.marks.iter().try_for_each(|page| crate::runs::mark(buffers, index, page))?;
        let progress = buffers.only::<Progress>(&layout.progress)?;
        progress.steps += 1;
        [progress.first_bias, progress.second_bias] =
            [self.rule.beta1, self.rule.beta2].map(|beta| rules::bias_after(beta, progress.steps));
        if self.adds_epsilon_first {
            (progress.first_bias, progress.second_bias) = (progress.first_bias / progress.second_bias.sqrt(), 1.0);
        }
        let (terms, gradient) =
            (buffers.read(&index.sorted_terms, 0..index.ids)?, buffers.read(&self.gradient, 0..index.elements)?);
        let updaters = groups.iter().zip(group_runs.windows(2)).map(|(group, bounds)| {
            Ok(Updater {
                rule: &self.rule,
                progress,
                format: group.format(),
                terms: Terms { terms, gradient, width: group.format().width as usize },
                tables: buffers.read(&layout.tables, group.tables.clone())?,
                slots: SlotsView::of(buffers, &group.slots)?,
                runs: buffers.read(runs, bounds[0] as usize..bounds[1] as usize + 1)?,
            })
        });
        updaters.collect::<Result<Vec<_>>>()?.par_iter().for_each(|updater| update_group(updater, isa));
        Ok(())
    }
}

fn update_group(updater: &Updater<'_>, isa: Isa) {
    let (format, run_count) = (updater.format, updater.runs.len() - 1);
    let width = format.width as usize;
    let task_runs = (TASK_BYTES / format.bytes()).clamp(ROWS_AT_ONCE, MOST_TASK_RUNS);
    let scratch =
        || [AlignedRows::new(1 + ROWS_AT_ONCE, width), AlignedRows::new(ROWS_AT_ONCE, width.next_multiple_of(2))];
    (0..run_count).into_par_iter().step_by(task_runs).for_each_init(scratch, |scratch, first| {
        let numbers = first..run_count.min(first + task_runs);
        match (format.encoding, width) {
            (Encoding::F32, 32) => isa.run_on_vectors(Task::<32> { updater, numbers, scratch }),
            (Encoding::F32, 64) => isa.run_on_vectors(Task::<64> { updater, numbers, scratch }),
            (Encoding::F32, 128) => isa.run_on_vectors(Task::<128> { updater, numbers, scratch }),
            _ => isa.run_on_vectors(Task::<ANY_FORMAT> { updater, numbers, scratch }),
        }
    });
}

/// Consecutive runs of one group. Compiling for a constant `WIDTH` of `f32` rows removes branches and loop counters,
/// which saves up to a quarter of the time.
struct Task<'a, const WIDTH: usize> {
    updater: &'a Updater<'a>,
    numbers: Range<usize>,
    /// Space for the summed gradients, and for the weights of 16-bit rows as `f32`.
    scratch: &'a mut [AlignedRows; 2],
}

/// The `WIDTH` of a task whose width and encoding are known only at run time.
const ANY_FORMAT: usize = 0;

impl<const WIDTH: usize> Work for Task<'_, WIDTH> {
    #[inline(always)]
    fn run<V: Vector<LANES>>(self) {
        let RowFormat { encoding, width, .. } = self.updater.format;
        let (encoding, width) = if WIDTH == ANY_FORMAT { (encoding, width as usize) } else { (Encoding::F32, WIDTH) };
        self.updater.update::<V>(encoding, width, self.numbers, self.scratch);
    }
}

/// One group's part of an update.
struct Updater<'a> {
    rule: &'a Rule,
    progress: &'a Progress,
    format: RowFormat,
    terms: Terms<'a>,
    tables: &'a [TableEntry],
    slots: SlotsView<'a>,
    /// The group's runs, and then the run after its last.
    runs: &'a [Run],
}

impl Updater<'_> {
    #[inline(always)]
    fn update<V: Vector<LANES>>(
        &self,
        encoding: Encoding,
        width: usize,
        numbers: Range<usize>,
        [sums, widened]: &mut [AlignedRows; 2],
    ) {
        let (&Self { tables, slots, runs, .. }, terms) = (self, Terms { width, ..self.terms });
        let items = runs[numbers.start].start as usize..runs[numbers.end].start as usize;
        let (mut terms_ahead, mut starts_ahead) =
            (Lookahead::new(items, 4 * width), Lookahead::new(numbers.clone(), 2 * host::LINE_BYTES));
        let lead = rows_ahead(self.format.bytes());
        let mut table = 0;
        for first in numbers.clone().step_by(ROWS_AT_ONCE) {
            // A burst has only each row's first line, and the other lines follow one row at a time. Rows come here in
            // the order of their addresses, and bursts of whole rows were slower.
            if let Some(due) = starts_ahead.due_before(first + ROWS_AT_ONCE) {
                host::prefetch(runs.as_ptr().wrapping_add(due.end).cast(), size_of_val(&runs[due.clone()]));
                slots.prefetch_starts(runs[due].iter().map(|run| run.slot));
            }
            let (at_once, mut sums) = (first..numbers.end.min(first + ROWS_AT_ONCE), sums.rows());
            let partial = &mut sums.next().unwrap_or_default()[..width];
            let (mut rows, mut of_tables) = ([const { RowUpdate::none() }; ROWS_AT_ONCE], [0; ROWS_AT_ONCE]);
            for ((position, number), (gradient, widened)) in at_once.clone().enumerate().zip(sums.zip(widened.rows())) {
                slots.prefetch_row(runs[(runs.len() - 2).min(number + lead)].slot, encoding.bytes(width));
                let (run, gradient) = (runs[number], &mut gradient[..width]);
                terms.sum_run::<V>(
                    run.start as usize..runs[number + 1].start as usize,
                    &mut terms_ahead,
                    gradient,
                    partial,
                );
                // The runs of a table are consecutive, unless it is keyed.
                if run.row < tables[table].first_row
                    || tables.get(table + 1).is_some_and(|next| next.first_row <= run.row)
                {
                    table = tables.partition_point(|table| table.first_row <= run.row) - 1;
                }
                let (stored, index) = slots.find(run.slot);
                // SAFETY: each run has a slot of its own and is in one task. The batch's fetch has finished, its pins
                // keep later fetches off its slots, and events order any write-back that reads them.
                let (words, state) = unsafe { (stored.weights.row_mut(index), stored.state.row_mut(index)) };
                let weights = if encoding == Encoding::F32 {
                    bytemuck::cast_slice_mut(words)
                } else {
                    encoding.decode(words, 0, &mut widened[..width]);
                    &mut widened[..width]
                };
                rows[position] = RowUpdate { weights, state, gradient, rate: tables[table].learning_rate };
                of_tables[position] = table;
            }
            rules::apply::<V>(self.rule, self.progress, width, encoding.largest(), &mut rows[..at_once.len()]);
            if encoding != Encoding::F32 {
                for ((run, table), widened) in runs[at_once].iter().zip(of_tables).zip(widened.rows()) {
                    let (stored, index) = slots.find(run.slot);
                    // SAFETY: the run's slot is this task's alone, and the slice that was decoded is no longer in use.
                    self.narrow(run, &tables[table], widened, unsafe { stored.weights.row_mut(index) });
                }
            }
        }
    }

    /// Rounds a run's weights into its 16-bit row.
    #[inline(always)]
    fn narrow(&self, run: &Run, table: &TableEntry, weights: &[f32], words: &mut [u32]) {
        let encoding = self.format.encoding;
        if self.rule.stochastic == 0 {
            return encoding.encode(&weights[..self.terms.width], words);
        }
        let hash = rounding::hash(table.noise_salt, self.progress.steps, Key(run.row - table.first_row));
        rounding::round_randomly(encoding, weights, hash, words);
    }
}
