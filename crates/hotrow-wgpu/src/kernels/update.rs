use hotrow_backend::{
    Buffer, Result,
    kernel::{Group, Update},
    records,
    records::{NONE, PARTIAL_ROWWISE_ADAM, REGULARIZED_ADAGRAD, ROWWISE_ADAGRAD, Rule, SEGMENT},
    teams,
};
use hotrow_shaders::wgsl;

use super::{Binding, CellWindow, Queue, lanes_for, part, whole};
use crate::shader::{Module, Variant};

pub const UPDATE: Module = Module::new("update", &[wgsl::ROUNDING, wgsl::RULES, wgsl::RUN_SUMS, wgsl::UPDATE]);

/// Each thread searches for its page's runs, so more than fill a GPU a few times over only add searches.
const MOST_SEARCHING_THREADS: usize = 1 << 19;
/// What the shader has room for. With four, each page waited longer for its longest run.
const MOST_HELD: u32 = 2;

records! {
    pub struct UpdateParams {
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
        slots_rise: u32,
        gathered: u32,
        first_item: u32,
        end_item: u32,
        parity: u32,
        first_cell: u32,
        end_cell: u32,
    }
}

/// What the launches of one update share.
struct Backward<'a> {
    step: &'a Update,
    /// That of the group in hand.
    module: Module,
    windows: Vec<CellWindow>,
    sums: Buffer,
    carry: Buffer,
}

pub(super) fn update(queue: &mut Queue<'_, '_>, step: &Update) -> Result<()> {
    let (batch, index) = (&step.batch, &step.batch.index);
    let widest_bytes = 4 * batch.widest().next_multiple_of(4);
    let partial_count = 2 * index.ids.div_ceil(SEGMENT as usize);
    let windows = queue.cell_windows(index.cells, 4);
    let gathered =
        windows.len() > 1 || partial_count * widest_bytes > queue.binding_bytes() || queue.is_too_long(index.ids);
    let stretches = queue.stretches(index.ids, widest_bytes);
    // Scratch comes first, so that running out of memory changes no row.
    let sums = queue.launch.scratch(0, widest_bytes * if gathered { stretches[0].len() } else { partial_count })?;
    let carry = queue.launch.scratch(1, if gathered { 4 * widest_bytes } else { 0 })?;
    // Only these add up a team's lanes.
    let is_rowwise = matches!(step.rule.kind, ROWWISE_ADAGRAD | REGULARIZED_ADAGRAD | PARTIAL_ROWWISE_ADAM);
    let module_of = |queue: &Queue<'_, '_>, group, held| {
        let variant = queue.variant_of(batch, group, held);
        UPDATE.with(Variant { rule: step.rule.kind, in_waves: variant.in_waves && is_rowwise, ..variant })
    };
    let mut backward = Backward { step, module: module_of(queue, &batch.groups[0], 1), windows, sums, carry };

    let group_count = batch.groups.len() as u32;
    let mut params = UpdateParams { rule: step.rule, group_count, gathered: gathered.into(), ..Default::default() };
    backward.launch(queue, "count_step", 1, &params, &[])?;
    for (number, group) in batch.groups.iter().enumerate() {
        (params.group, params.lanes) = (number as u32, lanes_for(group, 1));
        (params.width, params.state_pitch) = (group.format().width, group.format().state);
        (params.first_table, params.end_table) = (group.tables.start as u32, group.tables.end as u32);
        let is_resident = index.shape.grouped[group.features.start].first_slot != NONE;
        params.slots_rise = (is_resident && group.slots.pages().count() > 1).into();
        if !gathered {
            backward.module = module_of(queue, group, 1);
            // It reads no partial sum, and may not see the buffer that it writes under two names.
            let unread = [("partials", whole(&backward.carry)?)];
            backward.launch(queue, "sum_segments", partial_count * params.lanes as usize, &params, &unread)?;
        }
        let held = teams::held_chunks(params.width, step.rule.kind).min(MOST_HELD);
        (backward.module, params.lanes) = (module_of(queue, group, held), lanes_for(group, held));
        if !gathered {
            backward.update_pages(queue, group, index.ids, params)?;
            continue;
        }
        for (count, stretch) in stretches.iter().enumerate() {
            (params.first_item, params.end_item, params.parity) =
                (stretch.start as u32, stretch.end as u32, count as u32 % 2);
            backward.sum_stretch(queue, stretch.len(), params)?;
            backward.update_pages(queue, group, stretch.len(), params)?;
        }
    }
    Ok(())
}

impl Backward<'_> {
    fn launch(
        &self,
        queue: &Queue<'_, '_>,
        entry: &'static str,
        threads: usize,
        params: &UpdateParams,
        own: &[(&str, Binding<'_>)],
    ) -> Result<()> {
        let (layout, index) = (&self.step.batch.layout, &self.step.batch.index);
        let shared = [
            ("verdict_kind", whole(&index.verdict)?),
            ("group_runs", whole(&index.group_runs)?),
            ("runs", whole(&index.runs)?),
            ("run_of", whole(&index.run_of)?),
            ("terms", whole(&index.sorted_terms)?),
            ("gradient", self.windows[0].of(&self.step.gradient, 4)?),
            ("tables", whole(&layout.tables)?),
            ("partials", whole(&self.sums)?),
            ("sums", whole(&self.sums)?),
            ("carry", whole(&self.carry)?),
            ("progress", whole(&layout.progress)?),
            ("counted", whole(&layout.progress)?),
        ];
        queue.threads((self.module, entry), threads, params, &[own, &shared].concat())
    }

    fn sum_stretch(&self, queue: &Queue<'_, '_>, items: usize, params: UpdateParams) -> Result<()> {
        let threads = items * params.width.div_ceil(4) as usize;
        for window in &self.windows {
            let params = UpdateParams { first_cell: window.cells.start, end_cell: window.cells.end, ..params };
            let gradient = window.of(&self.step.gradient, 4)?;
            self.launch(queue, "gather_terms", threads, &params, &[("gradient", gradient)])?;
        }
        self.launch(queue, "sum_gathered", threads, &params, &[])
    }

    fn update_pages(&self, queue: &Queue<'_, '_>, group: &Group, most_runs: usize, params: UpdateParams) -> Result<()> {
        let most_threads = if params.slots_rise != 0 { MOST_SEARCHING_THREADS } else { usize::MAX };
        let threads = most_threads.min(most_runs * params.lanes as usize);
        for (first_slot, page) in queue.in_turn(group.slots.pages().collect()) {
            let params =
                UpdateParams { first_slot: first_slot as u32, end_slot: (first_slot + page.rows) as u32, ..params };
            let state_end = page.state_start + page.rows as usize * page.state_pitch;
            let rows = [
                ("weights", part(&page.buffer, 0..4 * page.state_start)?),
                ("state", part(&page.buffer, 4 * page.state_start..4 * state_end)?),
            ];
            self.launch(queue, "update", threads, &params, &rows)?;
        }
        Ok(())
    }
}
