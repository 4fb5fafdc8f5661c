//! Launches `transfer.wgsl`, which moves rows over the link between the host and the device.

use hotrow_backend::{
    Key, Page, Result,
    kernel::{CopyBytes, Direction, InitRows, MoveRows, PublishMoves, Route},
    records,
    records::NONE,
};

use super::{BLOCK, Enqueue, Queue, modules, part, whole};

modules! {
    TRANSFER(TransferParams) = [FLOATS, TRANSFER],
}

/// The pages of slots that one launch binds: a group's ways, its near entries and the far ones.
const SLOT_PAGES: usize = 3;
/// Enough threads to keep the link to the host busy.
const LINK_THREADS: usize = 1024 * BLOCK;
/// The threads for moves that are sorted by place. They are fewer, so that the rows in flight lie close together.
const SORTED_THREADS: usize = 128 * BLOCK;

records! {
    /// One page of rows, whose state may be apart from their weights or beside them. Offsets and pitches count words.
    pub struct PageView {
        first: u64,
        rows: u32,
        pitch: u32,
        state_start: u32,
        state_pitch: u32,
        padding: u64,
    }

    pub struct TransferParams {
        /// In the order of their slots. One that is not in use starts at `NONE`.
        slots: [PageView; SLOT_PAGES],
        outside: PageView,
        words: u32,
        state: u32,
        lanes: u32,
        /// 0 if `outside` is a home.
        cell_words: u32,
        inward: u32,
        row_salt: u32,
        column_salt: u32,
        step: f32,
        /// The key of the first row that `init_rows` writes.
        first_key: Key,
        /// The index in the page of the first row that `init_rows` writes.
        first_in_page: u32,
        /// How many rows `init_rows` writes.
        rows: u32,
        width: u32,
        encoding: u32,
        /// A launch takes the moves that are both in these buckets and at these positions.
        first_bucket: u32,
        end_bucket: u32,
        first_position: u32,
        end_position: u32,
        padding: [u32; 2],
    }
}

fn view_of(first: u64, page: &Page) -> PageView {
    let (state_start, state_pitch) = (page.state_start as u32, page.state_pitch as u32);
    PageView { first, rows: page.rows as u32, pitch: page.pitch as u32, state_start, state_pitch, padding: 0 }
}

impl Enqueue for InitRows {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let InitRows { rows, table, initializer } = self;
        let (row_bytes, most_bytes) = (4 * rows.format.words() as usize, queue.backend.bulk_bytes());
        let piece_rows = (most_bytes / row_bytes).max(1);
        let pieces = rows.pages.iter().flat_map(|page| {
            let (first, end) = (table.start.0.max(page.first), table.end.0.min(page.first + page.rows));
            (first..end).step_by(piece_rows).map(move |first| (page, first, (end - first).min(piece_rows as u64)))
        });
        for (page, first, count) in pieces {
            queue.backend.gpu.make_room_for(count as usize * row_bytes, most_bytes)?;
            let params = TransferParams {
                outside: view_of(page.first, page),
                words: rows.format.words(),
                width: rows.format.width,
                encoding: rows.format.encoding as u32,
                row_salt: initializer.salts[0],
                column_salt: initializer.salts[1],
                step: initializer.step,
                first_key: Key(first - table.start.0),
                first_in_page: (first - page.first) as u32,
                rows: count as u32,
                ..TransferParams::default()
            };
            let threads = (params.rows * params.words) as usize;
            queue.threads((TRANSFER, "init_rows"), threads, &params, &[("outside", whole(&page.buffer)?)])?;
        }
        Ok(())
    }
}

impl Enqueue for MoveRows {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        self.routes.iter().try_for_each(|route| move_route(queue, self, route))
    }
}

fn move_route(queue: &Queue<'_, '_>, kernel: &MoveRows, route: &Route) -> Result<()> {
    let (format, positions) = (route.slots.main.format, kernel.positions());
    let (words, state) = (format.words(), if kernel.with_state { format.state } else { 0 });
    let params = TransferParams {
        words,
        state,
        lanes: (words + state).next_power_of_two().min(32),
        inward: (kernel.direction == Direction::In).into(),
        first_bucket: route.buckets.start,
        end_bucket: route.buckets.end,
        first_position: positions.start,
        end_position: positions.end,
        ..TransferParams::default()
    };
    let bucket_of = |place: u64| route.buckets.start + (place >> route.bucket_bits) as u32;
    let at_home = |page: &Page, params: TransferParams| {
        let (first_bucket, end_bucket) = (bucket_of(page.first), bucket_of(page.first + page.rows - 1) + 1);
        TransferParams { outside: view_of(page.first, page), first_bucket, end_bucket, ..params }
    };
    let outsides: Vec<_> = match &kernel.packed {
        None => route.home.pages.iter().map(|page| (&page.buffer, at_home(page, params))).collect(),
        Some(packed) => {
            let outside = PageView { pitch: packed.format(format).packed_pitch() as u32, ..PageView::default() };
            vec![(&packed.buffer, TransferParams { outside, cell_words: packed.cell_words, ..params })]
        }
    };
    // Software Vulkan has no link to spare, and limits a thread's loops.
    let most_threads = match (queue.backend.info.emulated, kernel.packed.is_none() && route.buckets.len() > 1) {
        (true, _) => usize::MAX,
        (false, true) => SORTED_THREADS,
        (false, false) => LINK_THREADS,
    };
    let (threads, pages) =
        (most_threads.min(positions.len() * params.lanes as usize), Vec::from_iter(route.slots.pages()));
    for (outside, mut params) in outsides {
        for pages in pages.chunks(SLOT_PAGES) {
            let mut bindings = vec![
                ("list", whole(&kernel.moves.buffer)?),
                ("ends", whole(&kernel.moves.ends)?),
                ("outside", whole(outside)?),
            ];
            for (number, name) in ["slots0", "slots1", "slots2"].into_iter().enumerate() {
                let unused = PageView { first: NONE.into(), ..PageView::default() };
                params.slots[number] = pages.get(number).map_or(unused, |(first, page)| view_of(*first, page));
                bindings.push((name, pages.get(number).map_or(part(outside, 0..0), |(_, page)| whole(&page.buffer))?));
            }
            queue.threads((TRANSFER, "move_rows"), threads, &params, &bindings)?;
        }
    }
    Ok(())
}

impl Enqueue for PublishMoves {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let PublishMoves { moves, buckets, positions, to } = self;
        let (first_position, end_position) = (positions.start, positions.end);
        let params = TransferParams { end_bucket: *buckets, first_position, end_position, ..TransferParams::default() };
        let bindings = [("list", whole(&moves.buffer)?), ("ends", whole(&moves.ends)?), ("published", whole(to)?)];
        queue.threads((TRANSFER, "publish_moves"), positions.len() + 1, &params, &bindings)
    }
}

impl Enqueue for CopyBytes {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        queue.launch.admit("copy_bytes", 1, 1)?;
        let (from, to) = (self.from.handle()?, self.to.handle()?);
        queue.backend.gpu.encode(|encoder| {
            encoder.copy_buffer_to_buffer(from, self.from_offset as u64, to, self.to_offset as u64, self.bytes as u64);
        });
        Ok(())
    }
}
