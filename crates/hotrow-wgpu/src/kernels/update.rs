//! Sums each run's gradient with `run_sums.wgsl`, and launches what takes the sums: `update.wgsl` or `norm.wgsl`.

use std::ops::Range;

use hotrow_backend::{
    Buffer, Page, Result,
    kernel::{Located, MarkPage, Update},
    records,
    records::{PARTIAL_ROWWISE_ADAM, REGULARIZED_ADAGRAD, ROWWISE_ADAGRAD, Rule, SEGMENT},
    teams,
};

use super::{
    BLOCK, Binding, Enqueue, MOST_BLOCKS, Paged, Queue, WindowSet, bind_each, entries_of, lanes_for, modules, part,
    slots_of, weights_of, whole,
};
use crate::module::{GROUPS_A_LAUNCH, GroupWords, Module, Variant};

modules! {
    UPDATE(UpdateParams) = [ROUNDING, RULES, RUN_SUMS, UPDATE, NORM] on rows by [page, window],
}

/// The storage bindings of `update`, except for its windows and its pages' weights and state.
const OTHER_BINDINGS: usize = 5;
/// The most threads for one of several launches. It may have few of the runs, so more threads than fill a GPU would
/// mostly find none.
const MOST_THREADS_A_PART: usize = 1 << 18;
/// The most chunks that a lane holds, which is all that the shader has room for. Four were slower on large tables.
const MOST_HELD: u32 = 2;

records! {
    pub struct UpdateParams {
        /// For `sum_segments`, the widths of the groups from `group` on.
        widths: GroupWords,
        /// For `mark_rows`: the page's first row, its rows, and whether the launch also counts the step.
        first_marked: u64,
        marked_count: u32,
        counts_step: u32,
        rule: Rule,
        group: u32,
        group_count: u32,
        width: u32,
        lanes: u32,
        first_table: u32,
        end_table: u32,
        first_slot: u32,
        end_slot: u32,
        /// Whether slots rise with rows, as those of device tables do. The runs of some pages are then consecutive.
        slots_rise: u32,
        gathered: u32,
        first_item: u32,
        end_item: u32,
        /// Which half of `carry` this window of items reads. It writes the other half for the next window.
        parity: u32,
        first_element: u32,
        end_element: u32,
        blocks_a_group: u32,
        /// From one partial sum to the next, in chunks.
        partial_pitch: u32,
        /// Always 0, which a shader compiler cannot know: see arithmetic.wgsl.
        zero: u32,
        adds_epsilon_first: u32,
        padding: u32,
    }
}

/// What the launches that sum one batch's runs share. It uses scratch buffers 0 and 1.
struct Backward<'a> {
    batch: &'a Located,
    /// The module for the launches that touch no row.
    rowless: Module,
    gradients: Vec<WindowSet<'a>>,
    item_windows: Vec<Range<usize>>,
    sums: Buffer,
    carry: Buffer,
    params: UpdateParams,
}

impl Enqueue for Update {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        // Scratch comes first, so that running out of memory changes no row.
        let backward = Backward::new(queue, &self.batch, &self.gradient, self.rule)?;
        let params = UpdateParams { adds_epsilon_first: self.adds_epsilon_first.into(), ..backward.params };
        if self.marks.is_empty() {
            backward.launch(queue, (backward.rowless, "count_step"), 1, &params, &[])?;
        }
        for (number, MarkPage { group, rows, bits }) in self.marks.iter().enumerate() {
            let (first_marked, marked_count) = (rows.start.0, (rows.end - rows.start) as u32);
            let (group, counts_step, index) = (*group as u32, (number == 0).into(), &self.batch.index);
            let params = UpdateParams { first_marked, marked_count, counts_step, group, ..params };
            let own = [("marks", whole(bits)?), ("runs", whole(&index.runs)?)];
            backward.launch(queue, (backward.rowless, "mark_rows"), index.ids.max(1), &params, &own)?;
        }
        backward.sum_runs(queue, |groups, most_runs, params| backward.update_pages(queue, groups, most_runs, params))
    }
}

/// Writes the square of each run's summed gradient into `squares`, at the position of the run's first id.
pub(super) fn square_runs(
    queue: &mut Queue<'_, '_>,
    batch: &Located,
    gradient: &Buffer,
    squares: &Buffer,
) -> Result<()> {
    let backward = Backward::new(queue, batch, gradient, Rule::default())?;
    let own = [("positions", whole(&batch.index.positions)?), ("squares", whole(squares)?)];
    backward.sum_runs(queue, |mut groups, most_runs, params| {
        groups.try_for_each(|number| {
            let group = &batch.groups[number];
            let module = UPDATE.with(queue.variant_of(batch, group, 1)).on_pages(backward.rowless.pages);
            let params = UpdateParams {
                group: number as u32,
                width: group.format().width,
                lanes: lanes_for(group, 1),
                ..params
            };
            backward.launch(queue, (module, "square_runs"), most_runs * params.lanes as usize, &params, &own)
        })
    })
}

fn partial_count(batch: &Located) -> usize {
    2 * batch.index.ids.div_ceil(SEGMENT as usize)
}

fn state_of(page: &Page) -> Result<Binding<'_>> {
    part(&page.buffer, 4 * page.state_start..4 * (page.state_start + page.rows as usize * page.state_pitch))
}

impl<'a> Backward<'a> {
    fn new(queue: &mut Queue<'_, '_>, batch: &'a Located, gradient: &'a Buffer, rule: Rule) -> Result<Self> {
        let (index, widest_bytes) = (&batch.index, 4 * batch.widest().next_multiple_of(4));
        let windows = queue.paged_windows(index.elements, 4);
        let gathered = !windows.fit_one_launch()
            || partial_count(batch) * widest_bytes > queue.binding_bytes()
            || queue.is_too_long(index.ids);
        let item_windows = queue.id_windows(index.ids, widest_bytes);
        let sum_count = if gathered { item_windows[0].len() } else { partial_count(batch) };
        let variant = Variant { rule: rule.kind, ..Variant::of(batch, &batch.groups[..1]) };
        Ok(Self {
            batch,
            rowless: UPDATE.with(variant).on_pages([1, windows.size()]),
            gradients: windows.sets("gradient", gradient)?,
            item_windows,
            sums: queue.launch.scratch(0, widest_bytes * sum_count)?,
            carry: queue.launch.scratch(1, if gathered { 4 * widest_bytes } else { 0 })?,
            params: UpdateParams {
                rule,
                group_count: batch.groups.len() as u32,
                gathered: gathered.into(),
                partial_pitch: (widest_bytes / 16) as u32,
                ..Default::default()
            },
        })
    }

    /// Launches the sums. Whenever the runs of some groups are ready, it calls `take` with those groups, the most runs
    /// that there can be, and the parameters that say which they are.
    fn sum_runs(
        &self,
        queue: &Queue<'_, '_>,
        take: impl Fn(Range<usize>, usize, UpdateParams) -> Result<()>,
    ) -> Result<()> {
        if self.params.gathered == 0 {
            self.sum_segments(queue)?;
            return take(0..self.batch.groups.len(), self.batch.index.ids, self.params);
        }
        for (number, group) in self.batch.groups.iter().enumerate() {
            for (count, items) in self.item_windows.iter().enumerate() {
                let params = UpdateParams {
                    group: number as u32,
                    width: group.format().width,
                    first_item: items.start as u32,
                    end_item: items.end as u32,
                    parity: count as u32 % 2,
                    ..self.params
                };
                self.sum_gathered(queue, items.len(), params)?;
                take(number..number + 1, items.len(), params)?;
            }
        }
        Ok(())
    }

    fn launch(
        &self,
        queue: &Queue<'_, '_>,
        entry: (Module, &'static str),
        threads: usize,
        params: &UpdateParams,
        own: &[(&str, Binding<'_>)],
    ) -> Result<()> {
        self.launch_on(queue, entry, threads, Paged(*params, &[&[], &self.gradients[0].entries]), own)
    }

    fn launch_on(
        &self,
        queue: &Queue<'_, '_>,
        entry: (Module, &'static str),
        threads: usize,
        params: Paged<'_, UpdateParams>,
        own: &[(&str, Binding<'_>)],
    ) -> Result<()> {
        let (layout, index) = (&self.batch.layout, &self.batch.index);
        let shared = [
            ("verdict_kind", whole(&index.verdict)?),
            ("group_runs", whole(&index.group_runs)?),
            ("runs", whole(&self.batch.runs)?),
            ("run_of", whole(&index.run_of)?),
            ("terms", whole(&index.sorted_terms)?),
            ("tables", whole(&layout.tables)?),
            ("partials", whole(&self.sums)?),
            ("sums", whole(&self.sums)?),
            ("carry", whole(&self.carry)?),
            ("progress", whole(&layout.progress)?),
            ("counted", whole(&layout.progress)?),
        ];
        queue.threads(entry, threads, &params, &[own, &shared, &self.gradients[0].bindings].concat())
    }

    fn sum_segments(&self, queue: &Queue<'_, '_>) -> Result<()> {
        let (partial_count, mut params) = (partial_count(self.batch), self.params);
        // `sum_segments` writes `sums`, and a launch may not bind that buffer again as `partials`. It reads no partial
        // sum, so another buffer stands in.
        let unread = [("partials", whole(&self.carry)?)];
        for (groups, first) in self.batch.groups.chunks(GROUPS_A_LAUNCH).zip((0..).step_by(GROUPS_A_LAUNCH)) {
            params.widths =
                std::array::from_fn(|number| groups.get(number).map_or(0, |group| group.format().width)).into();
            let lanes = groups.iter().map(|group| lanes_for(group, 1)).fold(0, u32::max) as usize;
            let blocks = (partial_count * lanes).div_ceil(BLOCK).min(MOST_BLOCKS / groups.len());
            (params.group, params.blocks_a_group) = (first, blocks as u32);
            self.launch(queue, (self.rowless, "sum_segments"), groups.len() * blocks * BLOCK, &params, &unread)?;
        }
        Ok(())
    }

    fn sum_gathered(&self, queue: &Queue<'_, '_>, items: usize, params: UpdateParams) -> Result<()> {
        let threads = items * params.width.div_ceil(4) as usize;
        for set in &self.gradients {
            let params = UpdateParams { first_element: set.elements.start, end_element: set.elements.end, ..params };
            self.launch_on(
                queue,
                (self.rowless, "gather_terms"),
                threads,
                Paged(params, &[&[], &set.entries]),
                &set.bindings,
            )?;
        }
        self.launch(queue, (self.rowless, "sum_gathered"), threads, &params, &[])
    }

    /// Launches `update` for each group, or for each set of its pages. A launch lasts as long as its longest run, however
    /// few runs it has, so several get a new compute pass, in which they overlap.
    fn update_pages(
        &self,
        queue: &Queue<'_, '_>,
        groups: Range<usize>,
        most_runs: usize,
        params: UpdateParams,
    ) -> Result<()> {
        let [_, windows] = self.rowless.pages;
        let (batch, limit) = (self.batch, queue.page_limit(OTHER_BINDINGS + windows, 2));
        let groups = Vec::from_iter(groups.map(|number| (number, Vec::from_iter(batch.groups[number].slots.pages()))));
        let launches: usize = groups.iter().map(|(_, pages)| pages.len().div_ceil(limit.pages())).sum();
        let most_threads = if launches > 1 { MOST_THREADS_A_PART } else { usize::MAX };
        if launches > 1 {
            queue.start_pass();
        }
        for (number, all_pages) in groups {
            let (module, params) = self.for_group(queue, number, params);
            let module = module.on_pages([limit.size_for(all_pages.len()), windows]);
            let slots_rise = (!batch.groups[number].is_cached && all_pages.len() > limit.pages()).into();
            for pages in all_pages.chunks(limit.pages()) {
                let Range { start: first_slot, end: end_slot } = slots_of(pages);
                let params = UpdateParams { first_slot, end_slot, slots_rise, ..params };
                let threads = most_threads.min(most_runs * params.lanes as usize);
                let rows = [bind_each("weights", pages, weights_of)?, bind_each("state", pages, state_of)?].concat();
                self.launch_on(
                    queue,
                    (module, "update"),
                    threads,
                    Paged(params, &[&entries_of(pages), &self.gradients[0].entries]),
                    &rows,
                )?;
            }
        }
        Ok(())
    }

    fn for_group(&self, queue: &Queue<'_, '_>, number: usize, params: UpdateParams) -> (Module, UpdateParams) {
        let (batch, rule) = (self.batch, params.rule);
        let group = &batch.groups[number];
        let held = teams::held_chunks(group.format().width, rule.kind).min(MOST_HELD);
        // Only row-wise optimizers add up a team's lanes, so only they gain from subgroups.
        let is_rowwise = matches!(rule.kind, ROWWISE_ADAGRAD | REGULARIZED_ADAGRAD | PARTIAL_ROWWISE_ADAM);
        let variant = queue.variant_of(batch, group, held);
        let params = UpdateParams {
            group: number as u32,
            width: group.format().width,
            lanes: lanes_for(group, held),
            first_table: group.tables.start as u32,
            end_table: group.tables.end as u32,
            ..params
        };
        (UPDATE.with(Variant { rule: rule.kind, in_waves: variant.in_waves && is_rowwise, ..variant }), params)
    }
}
