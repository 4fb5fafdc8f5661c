use hotrow_backend::{
    Result,
    kernel::{Group, Pool, Rule, Update},
    records,
    records::SEGMENT,
};

use super::{BLOCK, Queue, address_of, transfer::RowsView};
use crate::Address;

/// Groups that one launch serves. They travel among its parameters, which hold 4 KiB.
pub const GROUPS_A_LAUNCH: usize = 32;

records! {
    pub struct GroupView {
        weights: Address,
        state: Address,
        spill_weights: Address,
        spill_state: Address,
        near_slots: u32,
        width: u32,
        first_table: u32,
        end_table: u32,
    }

    pub struct PoolParams {
        groups: [GroupView; GROUPS_A_LAUNCH],
        features: Address,
        verdict: Address,
        offsets: Address,
        slots: Address,
        output: Address,
        first_group: u32,
        first_feature: u32,
        end_feature: u32,
        first_chunk: u32,
        samples: u32,
        sample_tiles: u32,
        output_width: u32,
        mean: u32,
    }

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
        steps: Address,
        first_group: u32,
        group_count: u32,
        blocks_a_group: u32,
        partial_pitch: u32,
        aligned_gradient: u32,
        adagrad: u32,
        epsilon: f32,
        padding: u32,
    }
}

fn width_of(group: &Group) -> usize {
    group.slots.near.format.width as usize
}

fn views_of(groups: &[Group]) -> Result<[GroupView; GROUPS_A_LAUNCH]> {
    let mut views = [GroupView::default(); GROUPS_A_LAUNCH];
    for (view, group) in views.iter_mut().zip(groups) {
        let (near, spill) = (RowsView::of(&group.slots.near)?, RowsView::of(&group.slots.spill)?);
        *view = GroupView {
            weights: near.weights,
            state: near.state,
            spill_weights: spill.weights,
            spill_state: spill.state,
            near_slots: group.slots.near.count() as u32,
            width: width_of(group) as u32,
            first_table: group.tables.start as u32,
            end_table: group.tables.end as u32,
        };
    }
    Ok(views)
}

pub(super) fn pool(queue: &Queue<'_, '_>, Pool { layout, groups, index, output }: &Pool) -> Result<()> {
    let sample_tiles = index.samples.div_ceil(BLOCK);
    for (number, groups) in groups.chunks(GROUPS_A_LAUNCH).enumerate() {
        let features = groups[0].features.start..groups[groups.len() - 1].features.end;
        let (first, last) = (layout.grouped[features.start], layout.grouped[features.end - 1]);
        let chunks = last.first_chunk + last.width.div_ceil(4) - first.first_chunk;
        let params = PoolParams {
            groups: views_of(groups)?,
            features: address_of(&layout.grouped_features)?,
            verdict: address_of(&index.verdict)?,
            offsets: address_of(&index.offsets)?,
            slots: address_of(&index.slots)?,
            output: address_of(output)?,
            first_group: (number * GROUPS_A_LAUNCH) as u32,
            first_feature: features.start as u32,
            end_feature: features.end as u32,
            first_chunk: first.first_chunk,
            samples: index.samples as u32,
            sample_tiles: sample_tiles as u32,
            output_width: layout.output_width as u32,
            mean: layout.mean.into(),
        };
        queue.blocks("pool", chunks as usize * sample_tiles, &params)?;
    }
    Ok(())
}

pub(super) fn update(queue: &mut Queue<'_, '_>, step: &Update) -> Result<()> {
    let index = &step.index;
    let partial_pitch = step.groups.iter().map(width_of).max().unwrap_or(0).next_multiple_of(4);
    let partial_count = 2 * index.ids.div_ceil(SEGMENT as usize);
    let partials = queue.launch.scratch(0, 4 * partial_count * partial_pitch)?;
    let lanes = (partial_pitch / 4).next_power_of_two().min(queue.backend.context.driver.properties().wave as usize);
    let epsilon = match step.rule {
        Rule::Sgd => None,
        Rule::RowwiseAdagrad { epsilon } => Some(epsilon),
    };
    for (number, groups) in step.groups.chunks(GROUPS_A_LAUNCH).enumerate() {
        let mut params = UpdateParams {
            groups: views_of(groups)?,
            tables: address_of(&step.layout.tables)?,
            verdict: address_of(&index.verdict)?,
            group_runs: address_of(&index.group_runs)?,
            run_of: address_of(&index.run_of)?,
            runs: address_of(&index.runs)?,
            terms: address_of(&index.sorted_terms)?,
            gradient: address_of(&step.gradient)?,
            partials: address_of(&partials)?,
            steps: address_of(&step.steps)?,
            first_group: (number * GROUPS_A_LAUNCH) as u32,
            group_count: step.groups.len() as u32,
            partial_pitch: partial_pitch as u32,
            aligned_gradient: step.groups.iter().all(|group| width_of(group).is_multiple_of(4)).into(),
            adagrad: epsilon.is_some().into(),
            epsilon: epsilon.unwrap_or(0.0),
            ..UpdateParams::default()
        };
        for (name, teams) in [("sum_segments", partial_count), ("update", index.ids)] {
            let blocks_a_group = queue.blocks_for(teams * lanes);
            params.blocks_a_group = blocks_a_group as u32;
            queue.blocks(name, blocks_a_group * groups.len(), &params)?;
        }
    }
    Ok(())
}
