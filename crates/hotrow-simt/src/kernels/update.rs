use hotrow_backend::{
    Result,
    kernel::{Located, Update},
    records,
    records::{Rule, SEGMENT},
    teams,
};

use super::{
    Params, Queue, address_of,
    groups::{GROUPS_A_LAUNCH, GroupView, parts},
};
use crate::Address;

records! {
    pub struct UpdateParams {
        groups: [GroupView; GROUPS_A_LAUNCH],
        tables: Address,
        verdict: Address,
        group_runs: Address,
        run_of: Address,
        runs: Address,
        terms: Address,
        gradient: Address,
        partials: Address,
        progress: Address,
        rule: Rule,
        first_group: u32,
        group_count: u32,
        blocks_a_group: u32,
        partial_pitch: u32,
        aligned_gradient: u32,
        padding: u32,
    }
}

pub(super) fn update(queue: &mut Queue<'_, '_>, Update { batch, gradient, rule }: &Update) -> Result<()> {
    let Located { layout, groups, index } = batch;
    let (partial_count, partial_pitch) = (2 * index.ids.div_ceil(SEGMENT as usize), batch.widest().next_multiple_of(4));
    let (widest, wave) = (batch.widest() as u32, queue.backend.context.driver.properties().wave);
    let held = teams::held_chunks(widest, rule.kind);
    let held = if batch.is_aligned() && teams::lanes(widest, held) <= wave { held } else { 0 };
    // Memory and compiling come first, so that a failure of either changes no row.
    let partials = queue.scratch(0, partial_count * partial_pitch)?;
    for part in parts(groups).skip(1) {
        queue.backend.function(&UpdateParams::MODULE, [part.encoding, rule.kind, held], "update")?;
    }
    for part in parts(groups) {
        let mut params = UpdateParams {
            groups: part.views()?,
            tables: address_of(&layout.tables)?,
            verdict: address_of(&index.verdict)?,
            group_runs: address_of(&index.group_runs)?,
            run_of: address_of(&index.run_of)?,
            runs: address_of(&index.runs)?,
            terms: address_of(&index.sorted_terms)?,
            gradient: address_of(gradient)?,
            partials,
            progress: address_of(&layout.progress)?,
            rule: *rule,
            first_group: part.first,
            group_count: groups.len() as u32,
            partial_pitch: partial_pitch as u32,
            aligned_gradient: batch.is_aligned().into(),
            ..UpdateParams::default()
        };
        for (name, rows, each) in [("sum_segments", partial_count, 1), ("update", index.ids, held.max(1))] {
            let blocks_a_group = queue.blocks_for(rows * teams::lanes(widest, each).min(wave) as usize);
            params.blocks_a_group = blocks_a_group as u32;
            queue.variant_blocks(
                name,
                [part.encoding, rule.kind, held],
                blocks_a_group * part.groups.len(),
                &params,
            )?;
        }
    }
    Ok(())
}
