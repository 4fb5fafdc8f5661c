use hotrow_backend::{
    Buffer, Result,
    kernel::{Group, Rule, Update},
    records,
    records::SEGMENT,
};
use hotrow_shaders::wgsl;

use super::{BLOCK, Binding, Queue, Window, chunk_columns, part, whole};
use crate::shader::Module;

pub const BY_ONES: Module = Module { name: "update by ones", files: &[wgsl::CHUNK1, wgsl::UPDATE] };
pub const BY_FOURS: Module = Module { name: "update by fours", files: &[wgsl::CHUNK4, wgsl::UPDATE] };

records! {
    pub struct UpdateParams {
        group: u32,
        group_count: u32,
        chunks: u32,
        lanes: u32,
        first_table: u32,
        end_table: u32,
        first_slot: u32,
        end_slot: u32,
        adagrad: u32,
        epsilon: f32,
        gathered: u32,
        first_item: u32,
        end_item: u32,
        parity: u32,
        window_start: u32,
        first_cell: u32,
        end_cell: u32,
    }
}

/// What all the launches of one update share.
struct Backward<'a> {
    step: &'a Update,
    module: Module,
    windows: Vec<Window>,
    sums: Buffer,
    carry: Buffer,
}

pub(super) fn update(queue: &mut Queue<'_, '_>, step: &Update) -> Result<()> {
    let (layout, index) = (&step.layout, &step.index);
    let widest_bytes = layout.grouped.iter().map(|feature| 4 * feature.width as usize).max().unwrap_or(4);
    let partial_count = 2 * index.ids.div_ceil(SEGMENT as usize);
    let windows = queue.windows(index.samples, 4 * layout.output_width);
    let gathered =
        windows.len() > 1 || partial_count * widest_bytes > queue.binding_bytes() || queue.is_too_long(index.ids);
    let stretches = queue.stretches(index.ids, widest_bytes);
    // Scratch comes first, so that running out of memory changes no row.
    let sums = queue.launch.scratch(0, widest_bytes * if gathered { stretches[0].len() } else { partial_count })?;
    let carry = queue.launch.scratch(1, if gathered { 4 * widest_bytes } else { 0 })?;
    let columns = chunk_columns(layout);
    let backward = Backward { step, module: if columns == 4 { BY_FOURS } else { BY_ONES }, windows, sums, carry };

    let mut params =
        UpdateParams { group_count: step.groups.len() as u32, gathered: gathered.into(), ..Default::default() };
    if let Rule::RowwiseAdagrad { epsilon } = step.rule {
        (params.adagrad, params.epsilon) = (1, epsilon);
    }
    for (number, group) in step.groups.iter().enumerate() {
        params.group = number as u32;
        params.chunks = group.slots.near.format.width / columns as u32;
        params.lanes = params.chunks.next_power_of_two().min(BLOCK as u32);
        (params.first_table, params.end_table) = (group.tables.start as u32, group.tables.end as u32);
        if !gathered {
            backward.launch(queue, "sum_segments", partial_count * params.lanes as usize, &params, &[])?;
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
    backward.launch(queue, "count_step", 1, &params, &[])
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
        let index = &self.step.index;
        let shared = [
            ("verdict_kind", whole(&index.verdict)?),
            ("group_runs", whole(&index.group_runs)?),
            ("runs", whole(&index.runs)?),
            ("run_of", whole(&index.run_of)?),
            ("terms", whole(&index.sorted_terms)?),
            ("gradient", part(&self.step.gradient, self.windows[0].bytes.clone())?),
            ("tables", whole(&self.step.layout.tables)?),
            ("partials", whole(&self.sums)?),
            ("sums", whole(&self.sums)?),
            ("carry", whole(&self.carry)?),
            ("steps", whole(&self.step.steps)?),
        ];
        queue.threads((self.module, entry), threads, params, &[own, &shared].concat())
    }

    fn sum_stretch(&self, queue: &Queue<'_, '_>, items: usize, params: UpdateParams) -> Result<()> {
        let (threads, output_width) = (items * params.chunks as usize, self.step.layout.output_width);
        for window in &self.windows {
            let params = UpdateParams {
                window_start: (window.bytes.start / 4) as u32,
                first_cell: (window.rows.start * output_width) as u32,
                end_cell: (window.rows.end * output_width) as u32,
                ..params
            };
            let gradient = part(&self.step.gradient, window.bytes.clone())?;
            self.launch(queue, "gather_terms", threads, &params, &[("gradient", gradient)])?;
        }
        self.launch(queue, "sum_gathered", threads, &params, &[])
    }

    fn update_pages(&self, queue: &Queue<'_, '_>, group: &Group, most_runs: usize, params: UpdateParams) -> Result<()> {
        for (first_slot, page) in group.slots.pages() {
            let params =
                UpdateParams { first_slot: first_slot as u32, end_slot: (first_slot + page.rows) as u32, ..params };
            let state_end = page.state_start + page.rows as usize * page.state_pitch;
            let rows = [
                ("weights", part(&page.buffer, 0..4 * page.state_start)?),
                ("state", part(&page.buffer, 4 * page.state_start..4 * state_end)?),
            ];
            self.launch(queue, "update", most_runs * params.lanes as usize, &params, &rows)?;
        }
        Ok(())
    }
}
