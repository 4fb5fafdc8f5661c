//! Launches the kernels for gradients that are waiting for their update: `pending.cu` and `norm.cu`.

use hotrow_backend::{
    Result, Row,
    kernel::{AppendBatch, CountIdleStep, GradientNorm, ScaleTerms, Share},
    records,
    records::{Progress, Term, Verdict},
    teams::{self, LINE_LANES},
};

use super::{
    BLOCK, ConstPtr, Enqueue, MutPtr, Queue,
    bags::weights_of,
    groups::parts,
    modules, pointer, pointer_or_null,
    update::{RunSums, UpdateParams},
};

/// The squares that a block of `add_squares` takes, unless that would make more than [`MOST_TOTALS`] blocks.
const SQUARES_A_BLOCK: usize = 8 * BLOCK;
const MOST_TOTALS: usize = 1024;

records! {
    pub struct PendingParams {
        verdict: MutPtr<Verdict>,
        offsets: ConstPtr<u32>,
        rows: ConstPtr<Row>,
        terms: MutPtr<Term>,
        sorted_terms: MutPtr<Term>,
        weights: ConstPtr<f32>,
        merged_verdict: MutPtr<Verdict>,
        merged_offsets: MutPtr<u32>,
        merged_rows: MutPtr<Row>,
        merged_terms: MutPtr<Term>,
        factor: ConstPtr<f32>,
        run_count: ConstPtr<u32>,
        progress: MutPtr<Progress>,
        end_row: Row,
        id_count: u32,
        bags: u32,
        first_position: u32,
        first_element: u32,
        factor_kind: u32,
        number: f32,
    }

    pub struct NormParams {
        sums: UpdateParams,
        positions: ConstPtr<u32>,
        squares: MutPtr<f32>,
        totals: MutPtr<f32>,
        norm: MutPtr<f32>,
        count: u32,
        padding: u32,
    }
}

modules! {
    PENDING(PendingParams),
    NORM(NormParams; LINE_LANES),
}

impl Enqueue for AppendBatch {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let &Self { ref from, ref to, end_row, first_position, first_bag, first_element } = self;
        let params = PendingParams {
            verdict: pointer(&from.verdict)?,
            offsets: pointer(&from.offsets)?,
            rows: pointer(&from.rows)?,
            terms: pointer(&from.terms)?,
            weights: from.weighted.then(|| weights_of(from)).transpose()?.unwrap_or_default(),
            merged_verdict: pointer(&to.verdict)?,
            merged_offsets: pointer(&to.offsets)?.offset(first_bag as usize),
            merged_rows: pointer(&to.rows)?.offset(first_position as usize),
            merged_terms: pointer(&to.terms)?.offset(first_position as usize),
            end_row,
            id_count: from.ids as u32,
            bags: from.shape.bags as u32,
            first_position,
            first_element,
            ..PendingParams::default()
        };
        queue.threads("append_batch", from.ids.max(from.shape.bags + 1), &params)
    }
}

impl Enqueue for ScaleTerms {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let (index, (factor_kind, number, factor)) = (&self.index, self.factor.parts());
        let params = PendingParams {
            verdict: pointer(&index.verdict)?,
            terms: pointer(&index.terms)?,
            sorted_terms: pointer(&index.sorted_terms)?,
            factor: pointer_or_null(factor)?,
            id_count: index.ids as u32,
            factor_kind,
            number,
            ..PendingParams::default()
        };
        queue.threads("scale_terms", index.ids.max(1), &params)
    }
}

impl Enqueue for CountIdleStep {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let Self { layout, index } = self;
        let run_count = pointer(&index.group_runs)?.offset(layout.groups);
        let params = PendingParams {
            verdict: pointer(&index.verdict)?,
            run_count: if index.may_have_rows() { run_count } else { Default::default() },
            progress: pointer(&layout.progress)?,
            ..PendingParams::default()
        };
        queue.threads("count_idle_step", 1, &params)
    }
}

impl Enqueue for GradientNorm {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let (batch, index) = (&self.batch, &self.batch.index);
        let sums = UpdateParams { verdict: pointer(&index.verdict)?, ..UpdateParams::default() };
        let mut last = NormParams { sums, norm: pointer(&self.norm)?, ..NormParams::default() };
        if let Some(gradient) = self.summed() {
            let (run_sums, squares) = (RunSums::new(queue, batch, gradient)?, queue.launch.scratch(1, 4 * index.ids)?);
            let mut params = NormParams {
                positions: pointer(&index.positions)?,
                squares: pointer(&squares)?,
                totals: queue.scratch(2, MOST_TOTALS)?,
                count: index.ids as u32,
                ..NormParams::default()
            };
            queue.clear(&squares, 4 * index.ids)?;
            let lanes = teams::lanes(batch.widest() as u32, 1).min(queue.backend.context.driver.properties().wave);
            for part in parts(&batch.groups, Share::All) {
                for (name, rows) in [("sum_segments", run_sums.partial_count), ("square_runs", index.ids)] {
                    let blocks_a_group = queue.blocks_for(rows * lanes as usize);
                    params.sums = UpdateParams { blocks_a_group: blocks_a_group as u32, ..run_sums.params(&part)? };
                    queue.blocks(name, blocks_a_group * part.groups.len(), &params)?;
                }
            }
            let totals = index.ids.div_ceil(SQUARES_A_BLOCK).min(MOST_TOTALS);
            queue.blocks("add_squares", totals, &params)?;
            (last.squares, last.count) = (params.totals, totals as u32);
        }
        queue.blocks("add_squares", 1, &last)
    }
}
