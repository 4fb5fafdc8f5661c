use hotrow_backend::{
    Result,
    kernel::{BatchIndex, CheckIds, GroupIds, Locate},
    records, sort,
};

use super::{Queue, address_of};
use crate::Address;

/// Items that one block sorts.
pub const TILE: usize = 2048;
pub const DIGIT_BITS: u32 = 8;

records! {
    pub struct CheckParams {
        ids: Address,
        offsets: Address,
        features: Address,
        verdict: Address,
        fault: Address,
        own_offsets: Address,
        slots: Address,
        keys: Address,
        terms: Address,
        end_key: u64,
        batch: u64,
        id_count: u32,
        bags: u32,
        samples: u32,
        output_width: u32,
        wide_ids: u32,
        wide_offsets: u32,
        mean: u32,
        for_sorting: u32,
        source: u32,
        bags_per_id: f32,
    }

    pub struct GroupParams {
        keys: Address,
        words: Address,
        positions: Address,
        next_words: Address,
        next_positions: Address,
        counts: Address,
        totals: Address,
        slots: Address,
        terms: Address,
        sorted_terms: Address,
        run_of: Address,
        runs: Address,
        group_keys: Address,
        group_runs: Address,
        verdict: Address,
        id_count: u32,
        tiles: u32,
        source: u32,
        shift: u32,
        bits: u32,
        groups: u32,
        wide_keys: u32,
        padding: u32,
    }
}

pub(super) fn check_ids(queue: &Queue<'_, '_>, step: &CheckIds) -> Result<()> {
    let (layout, index) = (&step.layout, &step.index);
    let bags = layout.grouped.len() * index.samples;
    let params = CheckParams {
        ids: address_of(&step.ids.buffer)?,
        offsets: address_of(&step.offsets.buffer)?,
        features: address_of(&layout.features)?,
        verdict: address_of(&index.verdict)?,
        fault: address_of(&step.report.fault)?,
        own_offsets: address_of(&index.offsets)?,
        slots: address_of(&index.slots)?,
        keys: address_of(&index.keys)?,
        terms: address_of(&index.terms)?,
        end_key: layout.end_key,
        batch: step.report.batch,
        id_count: index.ids as u32,
        bags: bags as u32,
        samples: index.samples as u32,
        output_width: layout.output_width as u32,
        wide_ids: step.ids.wide.into(),
        wide_offsets: step.offsets.wide.into(),
        mean: layout.mean.into(),
        for_sorting: step.for_sorting.into(),
        source: step.report.source,
        bags_per_id: bags as f32 / index.ids.max(1) as f32,
    };
    queue.threads("check_ids", index.ids.max(bags + 1), &params)?;
    queue.threads("report_ids", 1, &params)
}

fn index_params(index: &BatchIndex) -> Result<GroupParams> {
    Ok(GroupParams {
        keys: address_of(&index.keys)?,
        positions: address_of(&index.positions)?,
        slots: address_of(&index.slots)?,
        terms: address_of(&index.terms)?,
        sorted_terms: address_of(&index.sorted_terms)?,
        run_of: address_of(&index.run_of)?,
        runs: address_of(&index.runs)?,
        group_runs: address_of(&index.group_runs)?,
        verdict: address_of(&index.verdict)?,
        id_count: index.ids as u32,
        ..GroupParams::default()
    })
}

pub(super) fn group_ids(queue: &mut Queue<'_, '_>, GroupIds { layout, index }: &GroupIds) -> Result<()> {
    let tiles = index.ids.div_ceil(TILE);
    let mut scratch = |number, words: usize| address_of(&queue.launch.scratch(number, 4 * words)?);
    let mut params = GroupParams {
        words: scratch(0, index.ids)?,
        next_words: scratch(1, index.ids)?,
        next_positions: scratch(2, index.ids)?,
        counts: scratch(3, tiles << DIGIT_BITS)?,
        totals: scratch(4, 1 << DIGIT_BITS)?,
        group_keys: address_of(&layout.group_keys)?,
        tiles: tiles as u32,
        groups: layout.groups as u32,
        wide_keys: (layout.end_key > u64::from(u32::MAX)).into(),
        ..index_params(index)?
    };
    let swap_sides = |params: &mut GroupParams| {
        std::mem::swap(&mut params.words, &mut params.next_words);
        std::mem::swap(&mut params.positions, &mut params.next_positions);
    };
    let passes = sort::passes(layout.end_key, DIGIT_BITS);
    // So that the last pass writes the index's own positions.
    if passes.len() % 2 == 1 {
        swap_sides(&mut params);
    }
    for pass in passes {
        (params.source, params.shift, params.bits) = (pass.source, pass.shift, pass.bits);
        if tiles > 1 {
            queue.blocks("count_digits", tiles, &params)?;
            queue.blocks("scan_counts", 1 << pass.bits, &params)?;
        }
        queue.blocks("scatter_digits", tiles, &params)?;
        swap_sides(&mut params);
    }
    if tiles > 1 {
        queue.blocks("count_runs", tiles, &params)?;
        queue.blocks("scan_counts", 1, &params)?;
    }
    queue.blocks("write_runs", tiles, &params)?;
    queue.threads("find_groups", layout.groups + 1, &params)
}

pub(super) fn locate(queue: &Queue<'_, '_>, Locate { index }: &Locate) -> Result<()> {
    queue.threads("locate", index.ids, &index_params(index)?)
}
