//! Launches the backward pass: `run_sums.wgsl` and `update.wgsl`.

use std::ops::Range;

use hotrow_backend::{
    Buffer, Result, Slot,
    kernel::Update,
    records,
    records::{PARTIAL_ROWWISE_ADAM, REGULARIZED_ADAGRAD, ROWWISE_ADAGRAD, Rule, SEGMENT},
    teams,
};

use super::{BLOCK, Binding, ElementWindow, Enqueue, MOST_BLOCKS, Queue, lanes_for, modules, part, whole};
use crate::module::{Module, Variant};

modules! {
    UPDATE(UpdateParams) = [ROUNDING, RULES, RUN_SUMS, UPDATE] on rows,
}

/// The most threads for one of several pages. A page may have few of the runs, so more threads than fill a GPU would
/// mostly find none.
const MOST_THREADS_A_PAGE: usize = 1 << 18;
/// The most chunks that a lane holds, which is all that the shader has room for. Four were slower on large tables.
const MOST_HELD: u32 = 2;

/// The groups whose segments one launch sums. The launches all write one buffer, and so cannot overlap.
const GROUPS_A_LAUNCH: usize = 16;

records! {
    pub struct UpdateParams {
        /// For `sum_segments`, the widths of the groups from `group` on. They are in fours because the elements of a
        /// uniform's array are 16 bytes apart.
        widths: [[u32; 4]; GROUPS_A_LAUNCH / 4],
        rule: Rule,
        group: u32,
        group_count: u32,
        width: u32,
        state_pitch: u32,
        lanes: u32,
        first_table: u32,
        end_table: u32,
        first_slot: u32,
        end_slot: u32,
        /// Whether slots rise with rows, as those of device tables do. A page's runs are then consecutive.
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
        /// The words from one row's weights to the next.
        pitch: u32,
    }
}

/// What the launches of one update share.
struct Backward<'a> {
    kernel: &'a Update,
    /// The module for the launches that touch no row.
    rowless: Module,
    windows: Vec<ElementWindow>,
    sums: Buffer,
    carry: Buffer,
}

impl Enqueue for Update {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let (batch, index) = (&self.batch, &self.batch.index);
        let widest_bytes = 4 * batch.widest().next_multiple_of(4);
        let partial_count = 2 * index.ids.div_ceil(SEGMENT as usize);
        let windows = queue.element_windows(index.elements, 4);
        let gathered =
            windows.len() > 1 || partial_count * widest_bytes > queue.binding_bytes() || queue.is_too_long(index.ids);
        let item_windows = queue.id_windows(index.ids, widest_bytes);
        // Scratch comes first, so that running out of memory changes no row.
        let sums =
            queue.launch.scratch(0, widest_bytes * if gathered { item_windows[0].len() } else { partial_count })?;
        let carry = queue.launch.scratch(1, if gathered { 4 * widest_bytes } else { 0 })?;
        let variant = Variant { rule: self.rule.kind, ..Variant::of(batch, &batch.groups[..1]) };
        let backward = Backward { kernel: self, rowless: UPDATE.with(variant), windows, sums, carry };
        let params = UpdateParams {
            rule: self.rule,
            group_count: batch.groups.len() as u32,
            gathered: gathered.into(),
            partial_pitch: (widest_bytes / 16) as u32,
            ..Default::default()
        };
        backward.launch(queue, (backward.rowless, "count_step"), 1, &params, &[])?;
        if !gathered {
            backward.sum_segments(queue, partial_count, params)?;
            return backward.update_pages(queue, 0..batch.groups.len(), index.ids, params);
        }
        for (number, group) in batch.groups.iter().enumerate() {
            for (count, items) in item_windows.iter().enumerate() {
                let params = UpdateParams {
                    group: number as u32,
                    width: group.format().width,
                    first_item: items.start as u32,
                    end_item: items.end as u32,
                    parity: count as u32 % 2,
                    ..params
                };
                backward.sum_gathered(queue, items.len(), params)?;
                backward.update_pages(queue, number..number + 1, items.len(), params)?;
            }
        }
        Ok(())
    }
}

impl Backward<'_> {
    fn launch(
        &self,
        queue: &Queue<'_, '_>,
        entry: (Module, &'static str),
        threads: usize,
        params: &UpdateParams,
        own: &[(&str, Binding<'_>)],
    ) -> Result<()> {
        let (layout, index) = (&self.kernel.batch.layout, &self.kernel.batch.index);
        let shared = [
            ("verdict_kind", whole(&index.verdict)?),
            ("group_runs", whole(&index.group_runs)?),
            ("runs", whole(&index.runs)?),
            ("run_of", whole(&index.run_of)?),
            ("terms", whole(&index.sorted_terms)?),
            ("gradient", self.windows[0].of(&self.kernel.gradient, 4)?),
            ("tables", whole(&layout.tables)?),
            ("partials", whole(&self.sums)?),
            ("sums", whole(&self.sums)?),
            ("carry", whole(&self.carry)?),
            ("progress", whole(&layout.progress)?),
            ("counted", whole(&layout.progress)?),
        ];
        queue.threads(entry, threads, params, &[own, &shared].concat())
    }

    fn sum_segments(&self, queue: &Queue<'_, '_>, partial_count: usize, mut params: UpdateParams) -> Result<()> {
        // `sum_segments` writes `sums`, and a launch may not bind that buffer again as `partials`. It reads no partial
        // sum, so another buffer stands in.
        let unread = [("partials", whole(&self.carry)?)];
        for (groups, first) in self.kernel.batch.groups.chunks(GROUPS_A_LAUNCH).zip((0..).step_by(GROUPS_A_LAUNCH)) {
            let widths = params.widths.as_flattened_mut();
            widths.iter_mut().zip(groups).for_each(|(width, group)| *width = group.format().width);
            let lanes = groups.iter().map(|group| lanes_for(group, 1)).fold(0, u32::max) as usize;
            let blocks = (partial_count * lanes).div_ceil(BLOCK).min(MOST_BLOCKS / groups.len());
            (params.group, params.blocks_a_group) = (first, blocks as u32);
            self.launch(queue, (self.rowless, "sum_segments"), groups.len() * blocks * BLOCK, &params, &unread)?;
        }
        Ok(())
    }

    fn sum_gathered(&self, queue: &Queue<'_, '_>, items: usize, params: UpdateParams) -> Result<()> {
        let threads = items * params.width.div_ceil(4) as usize;
        for window in &self.windows {
            let params =
                UpdateParams { first_element: window.elements.start, end_element: window.elements.end, ..params };
            let gradient = window.of(&self.kernel.gradient, 4)?;
            self.launch(queue, (self.rowless, "gather_terms"), threads, &params, &[("gradient", gradient)])?;
        }
        self.launch(queue, (self.rowless, "sum_gathered"), threads, &params, &[])
    }

    /// Launches `update` for each page. A launch lasts as long as its longest run, however few runs it has, so the
    /// launches get a new compute pass, in which they overlap.
    fn update_pages(
        &self,
        queue: &Queue<'_, '_>,
        groups: Range<usize>,
        most_runs: usize,
        params: UpdateParams,
    ) -> Result<()> {
        let pages_of = |number: usize| self.kernel.batch.groups[number].slots.pages().map(move |page| (number, page));
        let pages = queue.in_turn(groups.flat_map(pages_of).collect());
        let most_threads = if pages.len() > 1 { MOST_THREADS_A_PAGE } else { usize::MAX };
        if pages.len() > 1 {
            queue.start_pass();
        }
        for (number, (first_slot, page)) in pages {
            let (module, params) = self.for_group(queue, number, params);
            let params = UpdateParams {
                first_slot: first_slot as u32,
                end_slot: (first_slot + page.rows) as u32,
                pitch: page.pitch as u32,
                state_pitch: page.state_pitch as u32,
                ..params
            };
            let threads = most_threads.min(most_runs * params.lanes as usize);
            let state_end = page.state_start + page.rows as usize * page.state_pitch;
            let rows = [
                ("weights", part(&page.buffer, 0..4 * page.state_start)?),
                ("state", part(&page.buffer, 4 * page.state_start..4 * state_end)?),
            ];
            self.launch(queue, (module, "update"), threads, &params, &rows)?;
        }
        Ok(())
    }

    fn for_group(&self, queue: &Queue<'_, '_>, number: usize, params: UpdateParams) -> (Module, UpdateParams) {
        let Update { batch, rule, .. } = self.kernel;
        let group = &batch.groups[number];
        let held = teams::held_chunks(group.format().width, rule.kind).min(MOST_HELD);
        // Only row-wise optimizers add up a team's lanes, so only they gain from subgroups.
        let is_rowwise = matches!(rule.kind, ROWWISE_ADAGRAD | REGULARIZED_ADAGRAD | PARTIAL_ROWWISE_ADAM);
        let variant = queue.variant_of(batch, group, held);
        let is_resident = batch.index.shape.grouped[group.features.start].first_slot != Slot::NONE;
        let params = UpdateParams {
            group: number as u32,
            width: group.format().width,
            lanes: lanes_for(group, held),
            first_table: group.tables.start as u32,
            end_table: group.tables.end as u32,
            slots_rise: (is_resident && group.slots.pages().count() > 1).into(),
            ..params
        };
        (UPDATE.with(Variant { rule: rule.kind, in_waves: variant.in_waves && is_rowwise, ..variant }), params)
    }
}
