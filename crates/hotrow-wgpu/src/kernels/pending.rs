//! Launches the kernels for gradients that are waiting for their update: `pending.wgsl` and `norm.wgsl`.

use hotrow_backend::{
    Result, Row,
    kernel::{AppendBatch, CountIdleStep, GradientNorm, ScaleTerms},
    records,
};

use super::{BLOCK, Enqueue, Queue, modules, part, update, whole};

modules! {
    PENDING(PendingParams) = [FLOATS, PENDING],
}

/// The squares that a block of `add_squares` takes, unless that would make more than [`MOST_TOTALS`] blocks.
const SQUARES_A_BLOCK: usize = 8 * BLOCK;
const MOST_TOTALS: usize = 1024;

records! {
    pub struct PendingParams {
        end_row: Row,
        id_count: u32,
        bags: u32,
        weights_start: u32,
        first_position: u32,
        first_bag: u32,
        first_element: u32,
        factor_kind: u32,
        number: f32,
        groups: u32,
        is_last: u32,
    }
}

impl Enqueue for AppendBatch {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let &Self { ref from, ref to, end_row, first_position, first_bag, first_element } = self;
        let params = PendingParams {
            end_row,
            id_count: from.ids as u32,
            bags: from.shape.bags as u32,
            weights_start: from.weights_start(),
            first_position,
            first_bag,
            first_element,
            ..PendingParams::default()
        };
        let bindings = [
            ("verdict_kind", whole(&from.verdict)?),
            ("offsets", whole(&from.offsets)?),
            ("rows", whole(&from.rows)?),
            ("given_terms", whole(&from.terms)?),
            ("slots", whole(&from.slots)?),
            ("verdict", whole(&to.verdict)?),
            ("merged_offsets", whole(&to.offsets)?),
            ("merged_rows", whole(&to.rows)?),
            ("terms", whole(&to.terms)?),
        ];
        queue.threads((PENDING, "append_batch"), from.ids.max(from.shape.bags + 1), &params, &bindings)?;
        queue.threads((PENDING, "append_verdict"), 1, &params, &bindings)
    }
}

impl Enqueue for ScaleTerms {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let (index, (factor_kind, number, factor)) = (&self.index, self.factor.parts());
        let params = PendingParams { id_count: index.ids as u32, factor_kind, number, ..PendingParams::default() };
        let bindings = [
            // Any buffer that the launch does not write can stand in for a factor that it will not use.
            ("factor", part(factor.unwrap_or(&index.offsets), 0..4)?),
            ("verdict", whole(&index.verdict)?),
            ("terms", whole(&index.terms)?),
            ("sorted_terms", whole(&index.sorted_terms)?),
        ];
        queue.threads((PENDING, "scale_terms"), index.ids.max(1), &params, &bindings)
    }
}

impl Enqueue for CountIdleStep {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let Self { layout, index } = self;
        let id_count = if index.may_have_rows() { index.ids as u32 } else { 0 };
        let params = PendingParams { id_count, groups: layout.groups as u32, ..PendingParams::default() };
        let bindings = [
            ("verdict_kind", whole(&index.verdict)?),
            ("group_runs", whole(&index.group_runs)?),
            ("progress", whole(&layout.progress)?),
        ];
        queue.threads((PENDING, "count_idle_step"), 1, &params, &bindings)
    }
}

impl Enqueue for GradientNorm {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let index = &self.batch.index;
        let (totals, mut count) = (queue.launch.scratch(3, 4 * MOST_TOTALS)?, 0);
        if let Some(gradient) = self.summed() {
            let squares = queue.launch.scratch(2, 4 * index.ids)?;
            queue.clear(&squares, 4 * index.ids)?;
            update::square_runs(queue, &self.batch, gradient, &squares)?;
            count = index.ids.div_ceil(SQUARES_A_BLOCK).min(MOST_TOTALS);
            let params = PendingParams { id_count: index.ids as u32, ..PendingParams::default() };
            let bindings =
                [("verdict_kind", whole(&index.verdict)?), ("squares", whole(&squares)?), ("totals", whole(&totals)?)];
            queue.blocks((PENDING, "add_squares"), count, &params, &bindings)?;
        }
        let params = PendingParams { id_count: count as u32, is_last: 1, ..PendingParams::default() };
        let bindings = [
            ("verdict_kind", whole(&index.verdict)?),
            ("squares", whole(&totals)?),
            ("totals", part(&self.norm, 0..4)?),
        ];
        queue.blocks((PENDING, "add_squares"), 1, &params, &bindings)
    }
}
