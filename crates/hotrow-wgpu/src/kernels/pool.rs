//! Launches `pool.wgsl`, the forward pass for pooled bags.

use hotrow_backend::{
    Buffer, Encoding, Format, Result,
    kernel::{Located, Pool, Share},
    records,
    records::{NONE, POOL_TILE},
};

use super::{
    Binding, Enqueue, Queue, gradient, modules, positions,
    spans::{GroupPage, PAGES, spans},
    whole,
};
use crate::module::Variant;

modules! {
    POOL(PoolParams) = [POOL] on rows,
}

records! {
    pub struct PoolParams {
        /// Where each bound page starts when their rows are numbered one after another; `NONE` for a page that is not
        /// in use.
        page_starts: [u32; PAGES],
        /// What to add to a slot to get its number among the bound pages' rows, for each group from `first_group` on.
        slot_shifts: [u32; PAGES],
        /// The words from one row's weights to the next, in each bound page.
        pitches: [u32; PAGES],
        first_group: u32,
        /// The width of the widest group.
        width: u32,
        first_feature: u32,
        end_feature: u32,
        first_tile: u32,
        end_tile: u32,
        usual_tiles: u32,
        first_element: u32,
        end_element: u32,
        weights_start: u32,
        mean: u32,
        gathered: u32,
        first_position: u32,
        end_position: u32,
        bags: u32,
        long_bag: u32,
        bags_per_id: f32,
        /// With `end_slot`, the slots of the page that `gather_rows` reads.
        first_slot: u32,
        end_slot: u32,
        /// Always 0, which a shader compiler cannot know: see arithmetic.wgsl.
        zero: u32,
    }
}

impl Enqueue for Pool {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let Pool { batch, output, format, share } = self;
        // There is one queue, so nothing is gained by pooling some tables early.
        if *share == Share::DeviceTables {
            return Ok(());
        }
        let fill = if batch.layout.sequence { positions::sequence } else { pool_groups };
        if *format == Format::F32 {
            return fill(queue, batch, output);
        }
        // Sums are made in f32 and narrowed afterwards, because two 16-bit elements share a word, and a sum that goes on in
        // a later window must not be rounded yet.
        let sums = queue.launch.spanning_scratch(4 * batch.index.elements)?;
        fill(queue, batch, &sums)?;
        gradient::narrow_output(queue, &sums, output, *format, batch.index.elements)
    }
}

fn pool_groups(queue: &mut Queue<'_, '_>, batch: &Located, output: &Buffer) -> Result<()> {
    let (index, is_too_long) = (&batch.index, queue.is_too_long(batch.index.ids));
    for span in queue.in_turn(spans(batch, !is_too_long)) {
        let groups = &batch.groups[span.groups.clone()];
        let (variant, tiles) = (Variant::of(batch, groups), index.shape.tiles(span.features.clone()));
        let width = groups.iter().map(|group| group.format().width).fold(0, u32::max);
        let (page_starts, slot_shifts) = span.numbering();
        let mut params = PoolParams {
            page_starts,
            slot_shifts,
            pitches: std::array::from_fn(|number| span.pages.get(number).map_or(0, |at| at.page.pitch as u32)),
            first_group: span.groups.start as u32,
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
        if span.pages.len() <= PAGES && !is_too_long {
            // A cache with no slots has seen no ids, so any buffer will do for its pages.
            let bound = |number: usize| span.pages.get(number).map_or(&index.grouped_features, |at| &at.page.buffer);
            sum_bags(queue, batch, output, variant, params, std::array::from_fn(bound))?;
            continue;
        }
        let chunks = width.div_ceil(4) as usize;
        (params.gathered, params.long_bag) = (1, NONE);
        for window in queue.id_windows(index.ids, 16 * chunks) {
            let gathered = queue.launch.scratch(0, 16 * chunks * window.len())?;
            (params.first_position, params.end_position) = (window.start as u32, window.end as u32);
            for &GroupPage { first_slot, page, .. } in &span.pages {
                (params.first_slot, params.end_slot) = (first_slot, first_slot + page.rows as u32);
                params.pitches[0] = page.pitch as u32;
                let own = [("slots", whole(&index.slots)?), ("gathered", whole(&gathered)?)];
                let bindings = [&own[..], &page_bindings([&page.buffer; PAGES])?].concat();
                queue.threads((POOL.with(variant), "gather_rows"), window.len() * chunks, &params, &bindings)?;
            }
            let decoded = Variant { encoding: Encoding::F32, whole_chunks: true, ..variant };
            sum_bags(queue, batch, output, decoded, params, [&gathered; PAGES])?;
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
    for window in queue.element_windows(index.elements, 4) {
        let params = PoolParams { first_element: window.elements.start, end_element: window.elements.end, ..params };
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
