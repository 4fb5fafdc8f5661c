//! The staged path: buffers through which worker threads pass rows to and from a home that no kernel reaches. A plan's
//! moves go through them a bounded piece at a time. This file describes the workers' jobs; `pipeline/step.rs` queues
//! and orders them.

use std::{
    borrow::Cow,
    collections::{BTreeMap, VecDeque},
    ops::Range,
    sync::Arc,
};

use hotrow_backend::{
    Buffer, Event, HostAccess, HostJob, HostView, Launcher, Memory, RowFormat,
    kernel::{Accesses, Direction, MoveList, Packed, PublishMoves, Reach, Region, Route},
    records::{Move, move_list_bytes},
};

use crate::{Result, home::HostRows, memory::Allocator};

const MOVE_WORDS: usize = size_of::<Move>() / 4;
/// The most that one buffer holds. The host queues every piece that a plan could have, and even an empty one costs a
/// call of a worker, so this is enough for a usual batch of narrow rows.
const PIECE_BYTES: usize = 256 << 20;

/// The homes of the groups on the staged path.
#[derive(Clone)]
pub struct StagedHomes {
    /// By the group's number.
    pub groups: Arc<BTreeMap<usize, (HostRows, RowFormat)>>,
    /// Stands for all these rows in what a job says that it touches.
    pub region: Region,
}

/// Work for a worker thread, on moves that only the device knows.
pub struct WorkerJob {
    /// Copies the moves to where the worker can read them.
    pub publish: PublishMoves,
    /// The buffers that `job` may touch.
    pub buffers: Vec<Buffer>,
    /// What `job` reads and writes.
    pub accesses: Box<dyn Fn() -> Accesses>,
    pub job: HostJob,
}

/// Some of a list's moves and their rows, where a worker thread can reach them.
pub struct Staging {
    list: Buffer,
    /// The piece that it was last taken for.
    pub rows: Packed,
    /// The end of the work that uses it for that piece.
    pub busy_until: Option<Event>,
}

/// The staging buffers of one direction, which pieces take in turn.
pub struct StagingBuffers {
    /// The first is the last piece's.
    each: VecDeque<Staging>,
    piece_moves: usize,
}

impl StagingBuffers {
    /// Allocates `count` buffers for lists of up to `moves`, or none if that is 0.
    pub fn new(allocator: &Allocator<'_>, routes: &[Route], moves: usize, count: usize) -> Result<Self> {
        let pitches = routes.iter().map(|route| route.slots.main.format.packed_pitch());
        let alignment = if pitches.clone().any(|pitch| pitch.is_multiple_of(4)) { 4 } else { 1 };
        let (cell_words, info) = (pitches.fold(1, usize::max).next_multiple_of(alignment), allocator.info());
        let piece_moves = (PIECE_BYTES.min(info.limits.binding_bytes) / (4 * cell_words)).min(moves).max(1);
        // A worker that cannot touch host-visible memory in place copies it, so rows there would cross the link thrice.
        let memory = if info.host_access == HostAccess::Shared { Memory::HostVisible } else { Memory::Device };
        let allocate = |bytes| allocator.buffer("a staging buffer for rows", bytes, memory);
        let staging = |_| {
            let (buffer, cell_words) = (allocate(4 * cell_words * piece_moves)?, cell_words as u32);
            let rows = Packed { buffer, positions: 0..0, cell_words, has_state: true };
            Ok(Staging { list: allocate(move_list_bytes(piece_moves))?, rows, busy_until: None })
        };
        Ok(Self { each: (0..if moves > 0 { count } else { 0 }).map(staging).collect::<Result<_>>()?, piece_moves })
    }

    /// Whether a piece can be packed while the last one is still in use.
    pub fn overlap(&self) -> bool {
        self.each.len() > 1
    }

    /// The positions of each piece of a list of up to `moves`.
    pub fn pieces(&self, moves: usize) -> impl Iterator<Item = Range<u32>> + use<> {
        let each = self.piece_moves;
        (0..moves).step_by(each).map(move |first| first as u32..moves.min(first + each) as u32)
    }

    /// The next buffer, for the piece at `positions`.
    pub fn take(&mut self, positions: Range<u32>, has_state: bool) -> &mut Staging {
        self.each.rotate_left(1);
        let staging = self.last();
        (staging.rows.positions, staging.rows.has_state) = (positions, has_state);
        staging
    }

    /// The buffer that was taken last.
    pub fn last(&mut self) -> &mut Staging {
        &mut self.each[0]
    }
}

impl Staging {
    /// The job that copies its piece of the first `buckets` of `moves` in from their homes, or out to them.
    pub fn job(
        &self,
        launcher: &Launcher,
        homes: &StagedHomes,
        moves: &MoveList,
        buckets: u32,
        direction: Direction,
    ) -> WorkerJob {
        let (groups, counters) = (homes.groups.clone(), launcher.counters().clone());
        let (cell_words, has_state) = (self.rows.cell_words as usize, self.rows.has_state);
        let job = move |view: &dyn HostView| {
            let count = view.read(0, 0..1)?[0] as usize;
            counters.bytes_downloaded.add(move_list_bytes(count));
            let words = view.read(0, MOVE_WORDS..MOVE_WORDS * (count + 1))?;
            // If the backend has copied the words, they may not be aligned for moves.
            let copied = |_| Cow::Owned(bytemuck::pod_collect_to_vec(&words));
            let listed: Cow<'_, [Move]> = bytemuck::try_cast_slice(&words).map_or_else(copied, Cow::Borrowed);
            let mut first = 0;
            while let Some(group) = listed.get(first).map(Move::group) {
                let moves = &listed[first..][..listed[first..].partition_point(|listed| listed.group() == group)];
                let (home, format) = &groups[&group];
                let format = if has_state { *format } else { format.without_state() };
                let words = first * cell_words..first * cell_words + moves.len() * format.packed_pitch();
                match direction {
                    Direction::In => {
                        counters.bytes_uploaded.add(4 * words.len());
                        view.write(1, words, &mut |packed| home.fetch(moves, packed, format))?;
                    }
                    Direction::Out => {
                        counters.bytes_downloaded.add(4 * words.len());
                        home.write_back(moves, &view.read(1, words)?, format)?;
                    }
                }
                first += moves.len();
            }
            Ok(())
        };
        let (list, rows, home) = (self.list.clone(), self.rows.buffer.clone(), homes.region.clone());
        let (buffers, (staging_mode, home_mode)) = (vec![list.clone(), rows.clone()], direction.modes());
        let accesses = move || {
            let staged = Accesses::default().reads([&list]).touches(staging_mode, Reach::All, [&rows]);
            staged.touches(home_mode, Reach::PlacesOfList((&list).into()), [home.clone()])
        };
        let publish = PublishMoves {
            moves: moves.clone(),
            buckets,
            positions: self.rows.positions.clone(),
            to: self.list.clone(),
        };
        WorkerJob { publish, buffers, accesses: Box::new(accesses), job: Box::new(job) }
    }
}
