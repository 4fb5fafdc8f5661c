//! Launches the kernels that read a batch's rows without changing them: `pool.cu` and `positions.cu`.

use hotrow_backend::{
    Result, Row, Slot,
    kernel::{BatchIndex, Located, Pool, Share, WeightGradient},
    records,
    records::{FORMAT_F16, FORMAT_F32, FORMAT_INT4, FORMAT_INT8, Feature, Term, Verdict},
    teams,
};

use super::{
    ConstPtr, Enqueue, MutPtr, Queue,
    groups::{GROUPS_A_LAUNCH, GroupView, parts},
    modules, pointer,
};

records! {
    pub struct PoolParams {
        groups: [GroupView; GROUPS_A_LAUNCH],
        features: ConstPtr<Feature>,
        verdict: ConstPtr<Verdict>,
        offsets: ConstPtr<u32>,
        slots: ConstPtr<Slot>,
        weights: ConstPtr<f32>,
        output: MutPtr<()>,
        first_group: u32,
        first_feature: u32,
        end_feature: u32,
        first_tile: u32,
        format: u32,
        mean: u32,
        bags: u32,
        /// Bags with at least this many ids are left to `pool_long`.
        long_bag: u32,
        bags_per_id: f32,
        /// The blocks among which `pool_long` shares the columns of one bag.
        blocks_a_bag: u32,
    }

    pub struct PositionParams {
        groups: [GroupView; GROUPS_A_LAUNCH],
        group_rows: ConstPtr<Row>,
        rows: ConstPtr<Row>,
        verdict: ConstPtr<Verdict>,
        slots: ConstPtr<Slot>,
        terms: ConstPtr<Term>,
        gradient: ConstPtr<f32>,
        output: MutPtr<()>,
        group_count: u32,
        id_count: u32,
        lanes: u32,
        format: u32,
    }
}

modules! {
    POOL(PoolParams) for [ENCODING, WEIGHTED] in [[FORMAT_F32, 0, 0], [FORMAT_F16, 1, 0], [FORMAT_INT8, 0, 0]],
    POSITIONS(PositionParams) for [ENCODING] in [[FORMAT_F32, 0, 0], [FORMAT_INT4, 0, 0]],
}

/// Points to the batch's copy of its per-sample weights, which follows its slots. Kernels read it only if it has any.
pub(super) fn weights_of(index: &BatchIndex) -> Result<ConstPtr<f32>> {
    Ok(pointer(&index.slots)?.offset(index.weights_start() as usize))
}

impl Enqueue for Pool {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let Pool { batch, output, format, share } = self;
        let Located { layout, groups, index, .. } = batch;
        let (output, format) = (pointer(output)?, *format as u32);
        if layout.sequence {
            let params = PositionParams { output, format, ..PositionParams::default() };
            return by_position(queue, "sequence", batch, *share, batch.widest().div_ceil(4), params);
        }
        let long = batch.long_bags(batch.widest());
        for part in parts(groups, *share) {
            let features = part.groups[0].features.start..part.groups[part.groups.len() - 1].features.end;
            let tiles = index.shape.tiles(features.clone());
            let params = PoolParams {
                groups: part.views()?,
                features: pointer(&index.grouped_features)?,
                verdict: pointer(&index.verdict)?,
                offsets: pointer(&index.offsets)?,
                slots: pointer(&index.slots)?,
                weights: weights_of(index)?,
                output,
                first_group: part.first,
                first_feature: features.start as u32,
                end_feature: features.end as u32,
                first_tile: tiles.start,
                format,
                mean: layout.mean.into(),
                bags: index.shape.bags as u32,
                long_bag: long.length,
                bags_per_id: index.bags_per_id(),
                blocks_a_bag: long.blocks_a_bag,
            };
            let variant = [part.encoding, index.weighted.into(), 0];
            queue.variant_blocks("pool", variant, tiles.len(), &params)?;
            queue.variant_blocks("pool_long", variant, long.blocks, &params)?;
        }
        Ok(())
    }
}

impl Enqueue for WeightGradient {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let WeightGradient { batch, gradient, results } = self;
        let params =
            PositionParams { gradient: pointer(gradient)?, output: pointer(results)?, ..PositionParams::default() };
        let lanes = teams::lanes(batch.widest() as u32, 1).min(queue.backend.context.driver.properties().wave);
        by_position(queue, "weight_gradient", batch, Share::All, lanes as usize, params)
    }
}

fn by_position(
    queue: &Queue<'_, '_>,
    name: &'static str,
    batch: &Located,
    share: Share,
    lanes: usize,
    params: PositionParams,
) -> Result<()> {
    let index = &batch.index;
    for part in parts(&batch.groups, share) {
        let params = PositionParams {
            groups: part.views()?,
            group_rows: pointer(&batch.layout.group_rows)?.offset(part.first as usize),
            rows: pointer(&index.rows)?,
            verdict: pointer(&index.verdict)?,
            slots: pointer(&index.slots)?,
            terms: pointer(&index.terms)?,
            group_count: part.groups.len() as u32,
            id_count: index.ids as u32,
            lanes: lanes as u32,
            ..params
        };
        queue.variant_blocks(name, [part.encoding, 0, 0], queue.blocks_for(index.ids * lanes), &params)?;
    }
    Ok(())
}
