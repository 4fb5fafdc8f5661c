//! Launches `update.cu`, the backward pass.

use hotrow_backend::{
    Buffer, Result,
    kernel::{Located, MarkPage, Share, Update},
    records,
    records::{FORMAT_BF16, FORMAT_F16, FORMAT_F32, Progress, Rule, Run, SEGMENT, TableEntry, Term, Verdict},
    teams::{self, LINE_LANES},
};

use super::{
    ConstPtr, Enqueue, MutPtr, Params, Queue,
    groups::{GROUPS_A_LAUNCH, GroupView, Part, parts},
    modules, pointer,
};

/// The most pages of marks that one launch sets.
const MARKS_A_LAUNCH: usize = 16;

records! {
    /// A [`MarkPage`].
    pub struct MarkView {
        bits: MutPtr<u32>,
        first: u64,
        count: u32,
        group: u32,
    }

    pub struct UpdateParams {
        groups: [GroupView; GROUPS_A_LAUNCH],
        marks: [MarkView; MARKS_A_LAUNCH],
        /// The runs with their own rows, where `runs` may have those that keys are named by.
        marked_runs: ConstPtr<Run>,
        tables: ConstPtr<TableEntry>,
        verdict: ConstPtr<Verdict>,
        group_runs: ConstPtr<u32>,
        run_of: ConstPtr<u32>,
        runs: ConstPtr<Run>,
        terms: ConstPtr<Term>,
        gradient: ConstPtr<f32>,
        partials: MutPtr<f32>,
        progress: MutPtr<Progress>,
        rule: Rule,
        first_group: u32,
        group_count: u32,
        blocks_a_group: u32,
        partial_pitch: u32,
        aligned_gradient: u32,
        adds_epsilon_first: u32,
        mark_count: u32,
        padding: u32,
    }
}

impl UpdateParams {
    fn set_marks(&mut self, pages: &[MarkPage]) -> Result<()> {
        self.mark_count = pages.len() as u32;
        for (view, MarkPage { group, rows, bits }) in self.marks.iter_mut().zip(pages) {
            let count = (rows.end - rows.start) as u32;
            *view = MarkView { bits: pointer(bits)?, first: rows.start.0, count, group: *group as u32 };
        }
        Ok(())
    }
}

modules! {
    UPDATE(UpdateParams; LINE_LANES) for [ENCODING, RULE, HELD_CHUNKS] in [
        [FORMAT_F32, records::SGD, 1],
        [FORMAT_BF16, records::ADAGRAD, 0],
        [FORMAT_F32, records::ROWWISE_ADAGRAD, 0],
        [FORMAT_F32, records::ROWWISE_ADAGRAD, 4],
        [FORMAT_F16, records::REGULARIZED_ADAGRAD, 4],
        [FORMAT_F32, records::ADAM, 2],
        [FORMAT_F16, records::PARTIAL_ROWWISE_ADAM, 0],
    ],
}

/// What the launches that sum a batch's runs share. It uses scratch buffer 0.
pub struct RunSums {
    /// How many partial sums there is room for.
    pub partial_count: usize,
    shared: UpdateParams,
}

impl RunSums {
    pub(super) fn new(queue: &mut Queue<'_, '_>, batch: &Located, gradient: &Buffer) -> Result<Self> {
        let Located { groups, index, .. } = batch;
        let (partial_count, partial_pitch) =
            (2 * index.ids.div_ceil(SEGMENT as usize), batch.widest().next_multiple_of(4));
        let shared = UpdateParams {
            verdict: pointer(&index.verdict)?,
            group_runs: pointer(&index.group_runs)?,
            run_of: pointer(&index.run_of)?,
            runs: pointer(&batch.runs)?,
            terms: pointer(&index.sorted_terms)?,
            gradient: pointer(gradient)?,
            partials: queue.scratch(0, partial_count * partial_pitch)?,
            group_count: groups.len() as u32,
            partial_pitch: partial_pitch as u32,
            aligned_gradient: batch.is_aligned().into(),
            ..UpdateParams::default()
        };
        Ok(Self { partial_count, shared })
    }

    pub fn params(&self, part: &Part<'_>) -> Result<UpdateParams> {
        Ok(UpdateParams { groups: part.views()?, first_group: part.first, ..self.shared })
    }
}

impl Enqueue for Update {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let Update { batch, gradient, rule, adds_epsilon_first, marks } = self;
        let Located { layout, groups, index, .. } = batch;
        let (widest, wave) = (batch.widest() as u32, queue.backend.context.driver.properties().wave);
        let held = teams::held_chunks(widest, rule.kind);
        let held = if batch.is_aligned() && teams::lanes(widest, held) <= wave { held } else { 0 };
        // Allocation and compilation come before the first launch, so that a failure of either changes no row.
        let sums = RunSums::new(queue, batch, gradient)?;
        for part in parts(groups, Share::All).skip(1) {
            queue.backend.function(&UpdateParams::MODULE, [part.encoding, rule.kind, held], "update")?;
        }
        let mut marks = marks.chunks(MARKS_A_LAUNCH);
        for part in parts(groups, Share::All) {
            let variant = [part.encoding, rule.kind, held];
            let mut params = UpdateParams {
                marked_runs: pointer(&index.runs)?,
                tables: pointer(&layout.tables)?,
                progress: pointer(&layout.progress)?,
                rule: *rule,
                adds_epsilon_first: (*adds_epsilon_first).into(),
                ..sums.params(&part)?
            };
            while marks.len() > 1 {
                params.set_marks(marks.next().unwrap_or_default())?;
                queue.variant_blocks("mark_rows", variant, queue.blocks_for(index.ids), &params)?;
            }
            params.set_marks(marks.next().unwrap_or_default())?;
            for (name, rows, each) in [("sum_segments", sums.partial_count, 1), ("update", index.ids, held.max(1))] {
                let blocks_a_group = queue.blocks_for(rows * teams::lanes(widest, each).min(wave) as usize);
                params.blocks_a_group = blocks_a_group as u32;
                queue.variant_blocks(name, variant, blocks_a_group * part.groups.len(), &params)?;
            }
        }
        Ok(())
    }
}
