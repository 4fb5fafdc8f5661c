use hotrow_backend::{
    Result,
    kernel::{BatchIndex, Located, Pool, WeightGradient},
    records,
};

use super::{
    Queue, address_of,
    groups::{GROUPS_A_LAUNCH, GroupView, parts},
};
use crate::Address;

records! {
    pub struct PoolParams {
        groups: [GroupView; GROUPS_A_LAUNCH],
        features: Address,
        verdict: Address,
        offsets: Address,
        slots: Address,
        weights: Address,
        output: Address,
        first_group: u32,
        first_feature: u32,
        end_feature: u32,
        first_tile: u32,
        format: u32,
        mean: u32,
    }

    pub struct PositionParams {
        groups: [GroupView; GROUPS_A_LAUNCH],
        group_keys: Address,
        keys: Address,
        verdict: Address,
        slots: Address,
        terms: Address,
        gradient: Address,
        output: Address,
        group_count: u32,
        id_count: u32,
        lanes: u32,
        format: u32,
    }
}

/// Where a batch's own copy of its weights is, if it has any.
pub(super) fn weights_of(index: &BatchIndex) -> Result<Address> {
    Ok(address_of(&index.slots)? + 4 * Address::from(index.weights_start()))
}

impl Queue<'_, '_> {
    /// The lanes of a team: as few as cover `width` columns, and at most a wave.
    pub(super) fn lanes_for(&self, width: usize) -> usize {
        width.div_ceil(4).next_power_of_two().min(self.backend.context.driver.properties().wave as usize)
    }
}

pub(super) fn pool(queue: &Queue<'_, '_>, Pool { batch, output, format }: &Pool) -> Result<()> {
    let Located { layout, groups, index } = batch;
    let (output, format) = (address_of(output)?, *format as u32);
    if layout.sequence {
        let params = PositionParams { output, format, ..PositionParams::default() };
        return by_position(queue, "sequence", batch, batch.widest().div_ceil(4), params);
    }
    for part in parts(groups) {
        let features = part.groups[0].features.start..part.groups[part.groups.len() - 1].features.end;
        let tiles = index.shape.tiles(features.clone());
        let params = PoolParams {
            groups: part.views()?,
            features: address_of(&index.grouped_features)?,
            verdict: address_of(&index.verdict)?,
            offsets: address_of(&index.offsets)?,
            slots: address_of(&index.slots)?,
            weights: weights_of(index)?,
            output,
            first_group: part.first,
            first_feature: features.start as u32,
            end_feature: features.end as u32,
            first_tile: tiles.start,
            format,
            mean: layout.mean.into(),
        };
        queue.variant_blocks("pool", [part.encoding, index.weighted.into()], tiles.len(), &params)?;
    }
    Ok(())
}

pub(super) fn weight_gradient(
    queue: &Queue<'_, '_>,
    WeightGradient { batch, gradient, results }: &WeightGradient,
) -> Result<()> {
    let params =
        PositionParams { gradient: address_of(gradient)?, output: address_of(results)?, ..PositionParams::default() };
    by_position(queue, "weight_gradient", batch, queue.lanes_for(batch.widest()), params)
}

fn by_position(
    queue: &Queue<'_, '_>,
    name: &'static str,
    batch: &Located,
    lanes: usize,
    params: PositionParams,
) -> Result<()> {
    let index = &batch.index;
    for part in parts(&batch.groups) {
        let params = PositionParams {
            groups: part.views()?,
            group_keys: address_of(&batch.layout.group_keys)? + 8 * Address::from(part.first),
            keys: address_of(&index.keys)?,
            verdict: address_of(&index.verdict)?,
            slots: address_of(&index.slots)?,
            terms: address_of(&index.terms)?,
            group_count: part.groups.len() as u32,
            id_count: index.ids as u32,
            lanes: lanes as u32,
            ..params
        };
        queue.variant_blocks(name, [part.encoding, 0], queue.blocks_for(index.ids * lanes), &params)?;
    }
    Ok(())
}
