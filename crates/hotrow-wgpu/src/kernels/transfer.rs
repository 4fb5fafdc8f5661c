//! Launches `transfer.wgsl`, which moves rows over the link between the host and the device.

use hotrow_backend::{
    Page, Place, Result, Stream,
    kernel::{CopyBytes, Direction, MoveRows, PublishMoves, Route},
    records,
    records::NONE,
};

use super::{BLOCK, Binding, Enqueue, Paged, Queue, bind_each, entries_of, modules, slots_of, whole};
use crate::{module::Module, pages::PageEntry};

modules! {
    BY_WORDS(TransferParams) = [MOVES1, TRANSFER] by [slot_page, outside_page],
    BY_FOURS(TransferParams) = [MOVES4, TRANSFER] by [slot_page, outside_page],
}

/// The storage bindings of `move_rows`, except for its pages.
const OTHER_BINDINGS: usize = 2;
/// Enough threads to keep the link to the host busy.
const LINK_THREADS: usize = 1024 * BLOCK;
/// The rows of a sorted list that are asked for at once. More only lengthen the queue for address translation.
const ROWS_IN_FLIGHT: usize = 160;
/// Fewer threads cannot keep even narrow rows in flight.
const FEWEST_THREADS: usize = 4096;
/// The most units that one thread moves: see [`super::SOFTWARE_WINDOW`].
const MOST_ROUNDS: usize = 1 << 15;
/// The threads in a block that moves beside other kernels. A multiprocessor that waits for the link slows all its blocks,
/// so the moves are packed onto as few as can be.
pub const LARGEST_BLOCK: usize = 1024;

records! {
    pub struct TransferParams {
        /// The place of the first row of `outside`, if that is a home.
        first_place: Place,
        outside_rows: u32,
        /// The end of the bound pages' slots.
        end_slot: u32,
        words: u32,
        state: u32,
        /// 0 if `outside` is a home.
        cell_words: u32,
        inward: u32,
        /// A launch takes the moves that are both in these buckets and at these positions.
        first_bucket: u32,
        end_bucket: u32,
        first_position: u32,
        end_position: u32,
    }
}

/// The pages that one launch has at the far end of its moves.
struct Outside<'a> {
    params: TransferParams,
    entries: Vec<PageEntry>,
    bindings: Vec<(&'static str, Binding<'a>)>,
}

impl Enqueue for MoveRows {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        self.routes.iter().try_for_each(|route| move_route(queue, self, route))
    }
}

fn move_route(queue: &Queue<'_, '_>, kernel: &MoveRows, route: &Route) -> Result<()> {
    let (format, positions) = (route.slots.main.format, kernel.positions());
    let params = TransferParams {
        words: format.words(),
        state: if kernel.with_state { format.state } else { 0 },
        inward: (kernel.direction == Direction::In).into(),
        first_bucket: route.buckets.start,
        end_bucket: route.buckets.end,
        first_position: positions.start,
        end_position: positions.end,
        ..TransferParams::default()
    };
    let (limit, slot_pages) = (queue.page_limit(OTHER_BINDINGS, 2), Vec::from_iter(route.slots.pages()));
    let outsides = match &kernel.packed {
        None => {
            // A launch numbers its rows with 32 bits.
            let numberable = route.home.pages.first().map_or(1, |page| u64::from(NONE) / page.rows) as usize;
            route.home.pages.chunks(limit.pages().min(numberable)).map(|pages| at_home(route, pages, params)).collect()
        }
        Some(packed) => Ok(vec![Outside {
            params: TransferParams { outside_rows: NONE, cell_words: packed.cell_words, ..params },
            entries: vec![PageEntry { pitch: packed.format(format).packed_pitch() as u32, ..PageEntry::default() }],
            bindings: vec![("outside", whole(&packed.buffer)?)],
        }]),
    }?;
    let (module, unit_words) = if params.words.is_multiple_of(4) { (BY_FOURS, 4) } else { (BY_WORDS, 1) };
    let module = module.on_pages(
        [slot_pages.len(), outsides.first().map_or(0, |first| first.entries.len())].map(|pages| limit.size_for(pages)),
    );
    let units = (params.words + params.state).div_ceil(unit_words) as usize;
    let (info, all_units) = (&queue.backend.info, positions.len() * units);
    let is_refill = kernel.packed.is_none() && queue.launch.stream() == Stream::Fetch;
    let wanted = match (info.has_link(), is_refill) {
        (true, true) => (ROWS_IN_FLIGHT * units).max(FEWEST_THREADS),
        (true, false) => LINK_THREADS,
        // An integrated GPU has no link to spare.
        (false, _) => all_units,
    };
    let threads = wanted.max(all_units / MOST_ROUNDS).min(all_units);
    let block =
        if is_refill && queue.backend.fetcher.is_some() { LARGEST_BLOCK.min(info.limits.block_threads) } else { BLOCK };
    let module = Module { block, ..module };
    let lists = [("list", whole(&kernel.moves.buffer)?), ("ends", whole(&kernel.moves.ends)?)];
    for outside in outsides {
        for pages in slot_pages.chunks(limit.pages()) {
            let params = TransferParams { end_slot: slots_of(pages).end, ..outside.params };
            let bindings =
                [&lists[..], &outside.bindings, &bind_each("slots", pages, |page| whole(&page.buffer))?].concat();
            let params = Paged(params, &[&entries_of(pages), &outside.entries]);
            queue.threads((module, "move_rows"), threads, &params, &bindings)?;
        }
    }
    Ok(())
}

/// Some pages of a route's home, with the buckets that have their moves.
fn at_home<'a>(route: &Route, pages: &'a [Page], params: TransferParams) -> Result<Outside<'a>> {
    let first = pages[0].first;
    let numbered = Vec::from_iter(pages.iter().map(|page| (page.first - first, page)));
    let outside_rows = slots_of(&numbered).end;
    let bucket_of = |place: u64| route.buckets.start + (place >> route.bucket_bits) as u32;
    let (first_bucket, end_bucket) = (bucket_of(first), bucket_of(first + u64::from(outside_rows) - 1) + 1);
    Ok(Outside {
        params: TransferParams { first_place: Place(first), outside_rows, first_bucket, end_bucket, ..params },
        entries: entries_of(&numbered),
        bindings: bind_each("outside", &numbered, |page| whole(&page.buffer))?,
    })
}

impl Enqueue for PublishMoves {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let PublishMoves { moves, buckets, positions, to } = self;
        let (first_position, end_position) = (positions.start, positions.end);
        let params = TransferParams { end_bucket: *buckets, first_position, end_position, ..TransferParams::default() };
        let bindings = [("list", whole(&moves.buffer)?), ("ends", whole(&moves.ends)?), ("published", whole(to)?)];
        queue.threads((BY_WORDS, "publish_moves"), positions.len() + 1, &params, &bindings)
    }
}

impl Enqueue for CopyBytes {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        queue.launch.admit("copy_bytes", 1, 1)?;
        let (from, to) = (queue.handle_of(&self.from)?, queue.handle_of(&self.to)?);
        queue.gpu().encode(|encoder| {
            encoder.copy_buffer_to_buffer(from, self.from_offset as u64, to, self.to_offset as u64, self.bytes as u64);
        });
        Ok(())
    }
}
