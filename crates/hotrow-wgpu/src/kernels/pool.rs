use std::ops::Range;

use hotrow_backend::{
    Buffer, Encoding, Format, Page, Result,
    kernel::{Group, Located, Pool},
    records,
    records::{Feature, NONE, POOL_TILE},
};
use hotrow_shaders::wgsl;

use super::{Binding, Queue, gradient, positions, whole};
use crate::shader::{Module, Variant};

pub const POOL: Module = Module::new("pool", &[wgsl::POOL]);

/// Pages that fit beside the other bindings, within WebGPU's default of eight.
const PAGES: usize = 4;

records! {
    pub struct PoolParams {
        page_starts: [u32; PAGES],
        width: u32,
        first_feature: u32,
        end_feature: u32,
        first_tile: u32,
        end_tile: u32,
        usual_tiles: u32,
        first_cell: u32,
        end_cell: u32,
        weights_start: u32,
        mean: u32,
        gathered: u32,
        first_position: u32,
        end_position: u32,
        bags: u32,
        long_bag: u32,
        bags_per_id: f32,
    }
}

/// Consecutive features, and the pages that they can reach.
struct Span {
    features: Range<usize>,
    pages: Range<usize>,
}

/// Splits a group's features so that each part needs as few pages as one launch can bind, if it can.
fn spans(features: &[Feature], group: &Group, pages: &[(u64, &Page)]) -> Vec<Span> {
    let page_of = |slot: u64| pages.partition_point(|&(first, _)| first <= slot) - 1;
    let mut spans = Vec::<Span>::new();
    for number in group.features.clone() {
        let Feature { first_slot, rows, .. } = features[number];
        let reach = match u64::from(first_slot) {
            _ if first_slot == NONE => 0..pages.len(),
            first => page_of(first)..page_of(first + rows - 1) + 1,
        };
        match spans.last_mut() {
            Some(span) if reach.end - span.pages.start <= PAGES || reach == span.pages => {
                (span.features.end, span.pages.end) = (number + 1, reach.end);
            }
            _ => spans.push(Span { features: number..number + 1, pages: reach }),
        }
    }
    spans
}

pub(super) fn pool(queue: &mut Queue<'_, '_>, Pool { batch, output, format }: &Pool) -> Result<()> {
    let fill = if batch.layout.sequence { positions::sequence } else { pool_groups };
    if *format == Format::F32 {
        return fill(queue, batch, output);
    }
    // Two 16-bit cells share a word, and a sum that goes on in a later stretch must not be rounded yet.
    let sums = queue.launch.spanning_scratch(4 * batch.index.cells)?;
    fill(queue, batch, &sums)?;
    gradient::narrow_output(queue, &sums, output, *format, batch.index.cells)
}

fn pool_groups(queue: &mut Queue<'_, '_>, batch: &Located, output: &Buffer) -> Result<()> {
    let index = &batch.index;
    for group in batch.groups.iter() {
        let (variant, width) = (queue.variant_of(batch, group, 1), group.format().width);
        let (chunks, pages) = (width.div_ceil(4) as usize, group.slots.pages().collect::<Vec<_>>());
        for span in queue.in_turn(spans(&index.shape.grouped, group, &pages)) {
            let (pages, tiles) = (&pages[span.pages], index.shape.tiles(span.features.clone()));
            let mut params = PoolParams {
                page_starts: std::array::from_fn(|number| pages.get(number).map_or(NONE, |&(first, _)| first as u32)),
                width,
                first_feature: span.features.start as u32,
                end_feature: span.features.end as u32,
                first_tile: tiles.start,
                end_tile: tiles.end,
                usual_tiles: (tiles.len() / span.features.len()).max(1) as u32,
                weights_start: index.weights_start(),
                mean: batch.layout.mean.into(),
                end_position: index.ids as u32,
                bags: index.shape.bags as u32,
                long_bag: batch.long_bags(width as usize).length,
                bags_per_id: index.bags_per_id(),
                ..PoolParams::default()
            };
            if pages.len() <= PAGES && !queue.is_too_long(index.ids) {
                // A cache with no slots has seen no ids, so any buffer will do for its pages.
                let bound = |number: usize| pages.get(number).map_or(&index.grouped_features, |(_, page)| &page.buffer);
                sum_bags(queue, batch, output, variant, params, std::array::from_fn(bound))?;
                continue;
            }
            (params.gathered, params.long_bag) = (1, NONE);
            for stretch in queue.stretches(index.ids, 16 * chunks) {
                let gathered = queue.launch.scratch(0, 16 * chunks * stretch.len())?;
                (params.first_position, params.end_position) = (stretch.start as u32, stretch.end as u32);
                for &(first, page) in pages {
                    params.page_starts = [first as u32, (first + page.rows) as u32, NONE, NONE];
                    let own = [("slots", whole(&index.slots)?), ("gathered", whole(&gathered)?)];
                    let bindings = [&own[..], &page_bindings([&page.buffer; PAGES])?].concat();
                    queue.threads((POOL.with(variant), "gather_rows"), stretch.len() * chunks, &params, &bindings)?;
                }
                let decoded = Variant { encoding: Encoding::F32, whole_chunks: true, ..variant };
                sum_bags(queue, batch, output, decoded, params, [&gathered; PAGES])?;
            }
        }
    }
    Ok(())
}

fn page_bindings(pages: [&Buffer; PAGES]) -> Result<Vec<(&'static str, Binding<'_>)>> {
    ["page0", "page1", "page2", "page3"].into_iter().zip(pages).map(|(name, page)| Ok((name, whole(page)?))).collect()
}

fn sum_bags(
    queue: &Queue<'_, '_>,
    batch @ Located { index, .. }: &Located,
    output: &Buffer,
    variant: Variant,
    params: PoolParams,
    pages: [&Buffer; PAGES],
) -> Result<()> {
    for window in queue.cell_windows(index.cells, 4) {
        let params = PoolParams { first_cell: window.cells.start, end_cell: window.cells.end, ..params };
        let own = [
            ("verdict_kind", whole(&index.verdict)?),
            ("features", whole(&index.grouped_features)?),
            ("offsets", whole(&index.offsets)?),
            ("slots", whole(&index.slots)?),
            ("output", window.of(output, 4)?),
        ];
        let threads = (params.end_tile - params.first_tile) as usize * POOL_TILE as usize;
        let bindings = [&own[..], &page_bindings(pages)?].concat();
        queue.threads((POOL.with(variant), "pool"), threads, &params, &bindings)?;
        if params.long_bag != NONE {
            let blocks = batch.long_bags(params.width as usize).blocks;
            queue.blocks((POOL.with(variant), "pool_long"), blocks, &params, &bindings)?;
        }
    }
    Ok(())
}
