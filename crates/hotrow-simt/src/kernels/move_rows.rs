//! Launches `move_rows.cu`, which moves rows over the link between the host and the device.
//!
//! On an H100 a kernel spends about 20 ns on each host row, of 128 bytes or of 512, and nearly twice that if the rows
//! are in no order. That is the walk of a page table, and neither huge pages nor the driver's own allocators shorten
//! it. So a few multiprocessors are enough. Their blocks are as large as can be, because a matrix product beside them
//! needs whole multiprocessors, and loses each one that has even a small block.

use hotrow_backend::{
    Result, Stream,
    kernel::{Direction, MoveRows, Route},
    records,
};

use super::{
    ConstPtr, Enqueue, ListHeader, MutPtr, Queue,
    groups::{GROUPS_A_LAUNCH, SlotsView},
    modules, pointer,
};

const BLOCK: usize = 1024;
/// The scattered rows that are asked for at once. More only lengthen the queue for address translation.
const ROWS_IN_FLIGHT: usize = 160;
/// The same for rows that are only read, which take less time each.
const READ_ROWS_IN_FLIGHT: usize = 128;
/// Fewer blocks cannot keep even narrow rows in flight.
const FEWEST_BLOCKS: usize = 4;
/// Blocks that fill the link with consecutive bytes.
const LINK_BLOCKS: usize = 12;

records! {
    /// The two ends of one group's moves.
    pub struct RouteView {
        slots: SlotsView,
        /// The home, or the buffer of packed rows.
        outside: MutPtr<f32>,
        /// From one row of `outside` to the next, in words.
        pitch: u32,
        words: u32,
        /// The words of state to copy.
        state: u32,
        first_bucket: u32,
        end_bucket: u32,
        padding: u32,
    }

    pub struct MoveParams {
        routes: [RouteView; GROUPS_A_LAUNCH],
        list: MutPtr<ListHeader>,
        ends: ConstPtr<u32>,
        route_count: u32,
        first_position: u32,
        end_position: u32,
        is_packed: u32,
        cell_words: u32,
        inward: u32,
    }
}

modules! {
    MOVE_ROWS(MoveParams) by BLOCK,
}

fn view_of(kernel: &MoveRows, route: &Route) -> Result<RouteView> {
    let format = route.slots.main.format;
    let (outside, pitch) = match &kernel.packed {
        Some(packed) => (&packed.buffer, packed.format(format).packed_pitch()),
        None => (&route.home.pages[0].buffer, route.home.pages[0].pitch),
    };
    Ok(RouteView {
        slots: SlotsView::of(&route.slots)?,
        outside: pointer(outside)?,
        pitch: pitch as u32,
        words: format.words(),
        state: if kernel.with_state { format.state } else { 0 },
        first_bucket: route.buckets.start,
        end_bucket: route.buckets.end,
        padding: 0,
    })
}

fn blocks_for(kernel: &MoveRows, routes: &[RouteView], stream: Stream) -> usize {
    let units =
        routes.iter().map(|route| (route.words + route.state).div_ceil(if route.words % 4 == 0 { 4 } else { 1 }));
    let (sum, squares) =
        units.map(|units| units as usize).fold((0, 0), |(sum, squares), units| (sum + units, squares + units * units));
    // Wide rows have most of the units, so they count for more.
    let usual_units = squares / sum;
    let rows = if kernel.only_reads { READ_ROWS_IN_FLIGHT } else { ROWS_IN_FLIGHT };
    let wanted = match stream {
        Stream::Fetch if kernel.packed.is_none() => {
            (rows * usual_units).div_ceil(BLOCK).clamp(FEWEST_BLOCKS, 4 * LINK_BLOCKS)
        }
        Stream::Fetch | Stream::Compute | Stream::Plan | Stream::Host => LINK_BLOCKS,
    };
    wanted.min((kernel.positions().len() * usual_units).div_ceil(BLOCK))
}

impl Enqueue for MoveRows {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let mut params = MoveParams {
            list: pointer(&self.moves.buffer)?,
            ends: pointer(&self.moves.ends)?,
            first_position: self.positions().start,
            end_position: self.positions().end,
            is_packed: self.packed.is_some().into(),
            cell_words: self.packed.as_ref().map_or(0, |packed| packed.cell_words),
            inward: (self.direction == Direction::In).into(),
            ..MoveParams::default()
        };
        for routes in self.routes.chunks(GROUPS_A_LAUNCH) {
            for (view, route) in params.routes.iter_mut().zip(routes) {
                *view = view_of(self, route)?;
            }
            params.route_count = routes.len() as u32;
            let blocks = blocks_for(self, &params.routes[..routes.len()], queue.launch.stream());
            queue.blocks("move_rows", blocks, &params)?;
        }
        Ok(())
    }
}
