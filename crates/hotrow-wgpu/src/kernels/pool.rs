//! Launches `pool.wgsl`, the forward pass for pooled bags.

use hotrow_backend::{
    Buffer, Format, Result,
    kernel::{Located, Pool, Share},
    records,
    records::{NONE, POOL_TILE},
};

use super::{
    BLOCK, Binding, Enqueue, Paged, Queue, SlotPages, WindowSet, bind_each, entries_of, gradient, modules, positions,
    slots_of,
    spans::{Span, spans},
    weights_of, whole,
};
use crate::{
    module::{GroupWords, Module, Variant},
    pages::PageEntry,
};

modules! {
    POOL(PoolParams; GATHER_LANES) = [POOL, POOL_GATHERED] on rows by [page, window],
}

/// The most blocks that every device allows a launch.
const MOST_POOL_BLOCKS: usize = 65_535;
/// The storage bindings of `pool`, except for its pages and windows.
const POOL_BINDINGS: usize = 3;
/// The storage bindings of `gather_rows`, except for its pages.
const GATHER_BINDINGS: usize = 2;
/// The threads that gather one row. They are few, because most find that it is in the pages of another launch.
const GATHER_LANES: usize = 8;

records! {
    pub struct PoolParams {
        /// What to add to a slot to get its number among the bound pages' rows, for each group from `first_group` on.
        slot_shifts: GroupWords,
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
        /// Whether `pool` takes every bag to be empty.
        only_zeroes: u32,
        first_position: u32,
        end_position: u32,
        bags: u32,
        long_bag: u32,
        bags_per_id: f32,
        /// The end of the slots that `gather_rows` reads.
        end_slot: u32,
        /// Always 0, which a shader compiler cannot know: see arithmetic.wgsl.
        zero: u32,
        padding: [u32; 2],
    }
}

impl Enqueue for Pool {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let Pool { batch, output, format, share } = self;
        // A wait for the fetch holds up a whole submit, so nothing is gained by pooling some tables early.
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
    let (index, windows) = (&batch.index, queue.paged_windows(batch.index.elements, 4));
    let limit = queue.page_limit(POOL_BINDINGS + windows.size(), 1);
    let most_pages = if queue.is_too_long(index.ids) { 0 } else { limit.pages() };
    let pooling = Pooling { batch, outputs: windows.sets("output", output)? };
    for span in spans(batch, most_pages) {
        let groups = &batch.groups[span.groups.clone()];
        // Two chunks a thread halve the work of finding rows. Both must be in the launch's windows.
        let is_even = windows.fit_one_launch() && groups.iter().all(|group| group.format().width.is_multiple_of(8));
        let module = POOL
            .with(Variant {
                held: if is_even { 2 } else { 1 },
                weighted: index.weighted,
                mean: batch.layout.mean,
                ..Variant::of(batch, groups)
            })
            .on_pages([1, windows.size()]);
        let params = pooling.params(&span);
        if span.pages.len() > most_pages {
            pooling.sum_bags(queue, module, PoolParams { only_zeroes: 1, long_bag: NONE, ..params }, &[])?;
            pooling.sum_gathered(queue, module, params)?;
        } else {
            let (pages, slot_shifts) = span.numbering();
            let params = PoolParams { slot_shifts, ..params };
            pooling.sum_bags(queue, module.on_pages([limit.size_for(pages.len()), windows.size()]), params, &pages)?;
        }
    }
    Ok(())
}

/// What the launches of one forward pass share.
struct Pooling<'a> {
    batch: &'a Located,
    outputs: Vec<WindowSet<'a>>,
}

impl Pooling<'_> {
    fn params(&self, span: &Span<'_>) -> PoolParams {
        let (batch, index) = (self.batch, &self.batch.index);
        let tiles = index.shape.tiles(span.features.clone());
        let width = batch.groups[span.groups.clone()].iter().map(|group| group.format().width).fold(0, u32::max);
        PoolParams {
            first_group: span.groups.start as u32,
            width,
            first_feature: span.features.start as u32,
            end_feature: span.features.end as u32,
            first_tile: tiles.start,
            end_tile: tiles.end,
            usual_tiles: (tiles.len() / span.features.len()).max(1) as u32,
            weights_start: index.weights_start(),
            bags: index.shape.bags as u32,
            long_bag: batch.long_bags(width as usize).length,
            bags_per_id: index.bags_per_id(),
            ..PoolParams::default()
        }
    }

    /// Calls `launch` for each set of windows of the output, with the bindings that all launches share after its `own`.
    fn each_window(
        &self,
        params: PoolParams,
        pages: &[PageEntry],
        own: &[(&str, Binding<'_>)],
        launch: impl Fn(&Paged<'_, PoolParams>, &[(&str, Binding<'_>)]) -> Result<()>,
    ) -> Result<()> {
        let index = &self.batch.index;
        for windows in &self.outputs {
            let shared = [
                ("verdict_kind", whole(&index.verdict)?),
                ("offsets", whole(&index.offsets)?),
                ("slots", whole(&index.slots)?),
                // A launch that has no pages reads no row, so any buffer will do.
                ("page", whole(&index.grouped_features)?),
            ];
            let params =
                PoolParams { first_element: windows.elements.start, end_element: windows.elements.end, ..params };
            launch(&Paged(params, &[pages, &windows.entries]), &[own, &shared, &windows.bindings].concat())?;
        }
        Ok(())
    }

    fn sum_bags(&self, queue: &Queue<'_, '_>, module: Module, params: PoolParams, pages: &SlotPages<'_>) -> Result<()> {
        let (entries, mut own) = (entries_of(pages), bind_each("page", pages, weights_of)?);
        own.push(("features", whole(&self.batch.index.grouped_features)?));
        // Blocks that loop would spread over several tables, whose hot rows would crowd each other out of the GPU's cache.
        let tile_threads = POOL_TILE / module.variant.map_or(1, |variant| variant.held);
        let blocks = (params.end_tile - params.first_tile) as usize * tile_threads as usize / BLOCK;
        let blocks = blocks.min(queue.backend.info.limits.blocks).min(MOST_POOL_BLOCKS);
        let long_blocks = if params.long_bag == NONE { 0 } else { self.batch.long_bags(params.width as usize).blocks };
        self.each_window(params, &entries, &own, |params, bindings| {
            queue.blocks((module, "pool"), blocks, params, bindings)?;
            queue.blocks((module, "pool_long"), long_blocks, params, bindings)
        })
    }

    /// Adds the rows of one group to its bags, which are zero, a window of positions at a time.
    fn sum_gathered(&self, queue: &mut Queue<'_, '_>, module: Module, params: PoolParams) -> Result<()> {
        let (index, limit) = (&self.batch.index, queue.page_limit(GATHER_BINDINGS, 1));
        let all_pages = Vec::from_iter(self.batch.groups[params.first_group as usize].slots.pages());
        let (gatherer, chunks) =
            (module.on_pages([limit.size_for(all_pages.len()), 1]), params.width.div_ceil(4) as usize);
        for positions in queue.id_windows(index.ids, 16 * chunks) {
            let gathered = queue.launch.scratch(0, 16 * chunks * positions.len())?;
            let (first_position, end_position) = (positions.start as u32, positions.end as u32);
            let params =
                PoolParams { first_position, end_position, end_feature: index.shape.features.len() as u32, ..params };
            let own = [
                ("gathered", whole(&gathered)?),
                ("features", whole(&index.features)?),
                ("slots", whole(&index.slots)?),
            ];
            for pages in all_pages.chunks(limit.pages()) {
                let params = Paged(PoolParams { end_slot: slots_of(pages).end, ..params }, &[&entries_of(pages), &[]]);
                let bindings = [&own[..], &bind_each("page", pages, weights_of)?].concat();
                queue.threads((gatherer, "gather_rows"), positions.len() * GATHER_LANES, &params, &bindings)?;
            }
            self.each_window(params, &[], &own, |params, bindings| {
                queue.threads((module, "pool_gathered"), positions.len() * chunks, params, bindings)
            })?;
        }
        Ok(())
    }
}
