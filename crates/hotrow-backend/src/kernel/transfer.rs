//! Kernels that copy rows and bytes, or write a table's initial rows.

use std::{ops::Range, sync::Arc};

use super::{Accesses, Description, Effect, Mode, Reach, Region, holds};
use crate::{Buffer, Place, Result, RowFormat, Rows, Slots, ensure, error, init::Initializer, records::Move};

/// [`Move`]s whose number only the device knows. They are sorted into *buckets*, each a range of one group's places.
/// So a group's moves are consecutive, and neighbouring moves share the walk of the page table that translates their
/// addresses.
#[derive(Clone)]
pub struct MoveList {
    /// A header with the number of moves, then the moves.
    pub buffer: Buffer,
    /// The most moves that the list can have.
    pub capacity: usize,
    /// How many buckets there are.
    pub buckets: u32,
    /// A `u32` for each bucket: the position after its last move. After an overrun that may be past the list's end.
    pub ends: Buffer,
}

impl MoveList {
    /// A list of one group's moves in any order. It has one bucket, whose end is the header's count.
    pub fn unsorted(buffer: &Buffer, capacity: usize) -> Self {
        Self { buffer: buffer.clone(), capacity, buckets: 1, ends: buffer.clone() }
    }

    pub(super) fn check(&self) -> Result<()> {
        holds::<u32>("ends", &self.ends, self.buckets as usize)?;
        holds::<Move>("moves", &self.buffer, self.capacity + 1)
    }

    fn accesses(&self) -> Accesses {
        Accesses::default().reads([self.into(), Region::within(&self.ends, 0, 4 * self.buckets as usize)])
    }
}

/// Writes the initial weights of one table.
#[derive(Clone)]
pub struct InitRows {
    /// The rows of the table's group.
    pub rows: Rows,
    /// The table's own places among the group's rows.
    pub table: Range<Place>,
    /// Gives the table's initial values.
    pub initializer: Initializer,
}

impl Description for InitRows {
    fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    fn check(&self) -> Result<()> {
        reaches(&self.rows, self.table.end.0)
    }

    fn accesses(&self) -> Accesses {
        Accesses::default().writes(self.rows.regions())
    }
}

fn reaches(rows: &Rows, end: u64) -> Result<()> {
    if end <= rows.count() { Ok(()) } else { Err(error!(Limit, "{end} rows do not fit {}", rows.count())) }
}

/// Which way [`MoveRows`] copies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// Into the slots.
    In,
    /// Out of the slots.
    Out,
}

impl Direction {
    /// How a copy touches the side that is closer to the slots, and the side that is closer to home.
    pub fn modes(self) -> (Mode, Mode) {
        match self {
            Self::In => (Mode::Write, Mode::Read),
            Self::Out => (Mode::Read, Mode::Write),
        }
    }
}

/// The two ends of one group's moves.
#[derive(Clone)]
pub struct Route {
    /// The group's buckets in a list.
    pub buckets: Range<u32>,
    /// A place shifted right by this is its bucket among the group's.
    pub bucket_bits: u32,
    /// The slots that its moves name.
    pub slots: Slots,
    /// Its home, in packed order. It has no rows if kernels cannot reach it.
    pub home: Rows,
    /// Whether its moves may be [`crate::records::SWAP`]s.
    pub swaps: bool,
}

/// A buffer for the rows of some of a list's moves, in the list's order. A group's rows are packed from the cell of
/// its first move on, so that all of them fit whichever groups they belong to.
#[derive(Clone)]
pub struct Packed {
    /// The memory.
    pub buffer: Buffer,
    /// The positions in the list that it has a cell for.
    pub positions: Range<u32>,
    /// The words of a cell: no fewer than any row takes, and a multiple of 4 if any row's pitch is.
    pub cell_words: u32,
    /// Whether its rows have room for their optimizer state.
    pub has_state: bool,
}

impl Packed {
    /// How it holds the rows of a group whose slots have `format`.
    pub fn format(&self, format: RowFormat) -> RowFormat {
        if self.has_state { format } else { format.without_state() }
    }
}

/// Copies the listed rows of some groups between their slots and their home, or a buffer of packed rows.
#[derive(Clone)]
pub struct MoveRows {
    /// The moves. No two have the same destination.
    pub moves: MoveList,
    /// The groups whose moves are made.
    pub routes: Arc<[Route]>,
    /// Where the rows are outside their slots, if that is not at home.
    pub packed: Option<Packed>,
    /// Which way to copy. A [`crate::records::SWAP`] goes in, and takes what was in the slot out.
    pub direction: Direction,
    /// Whether optimizer state is copied too. A [`crate::records::STATE_ONLY`] move copies the state alone.
    pub with_state: bool,
    /// Whether no move writes outside the slots. This bears only on speed.
    pub only_reads: bool,
}

impl MoveRows {
    /// The positions in the list that it may touch.
    pub fn positions(&self) -> Range<u32> {
        let capacity = self.moves.capacity as u32;
        self.packed.as_ref().map_or(0..capacity, |packed| packed.positions.start..packed.positions.end.min(capacity))
    }
}

impl Description for MoveRows {
    fn is_empty(&self) -> bool {
        self.positions().is_empty() || self.routes.iter().all(|route| route.slots.count() == 0)
    }

    fn check(&self) -> Result<()> {
        self.moves.check()?;
        let has_buckets = self.routes.iter().all(|route| route.buckets.end <= self.moves.buckets);
        ensure!(has_buckets, Device, "a list has too few buckets for its groups");
        let Some(packed) = &self.packed else { return Ok(()) };
        let fits = |route: &Route| packed.format(route.slots.main.format).packed_pitch() <= packed.cell_words as usize;
        ensure!(self.routes.iter().all(fits), Device, "a row is longer than a cell of {} words", packed.cell_words);
        holds::<u32>("packed", &packed.buffer, self.positions().len() * packed.cell_words as usize)
    }

    fn accesses(&self) -> Accesses {
        let ((slots_mode, outside_mode), list) = (self.direction.modes(), Region::from(&self.moves));
        let packed = self.packed.iter().map(|packed| &packed.buffer);
        self.routes.iter().fold(self.moves.accesses().touches(outside_mode, Reach::All, packed), |accesses, route| {
            let home_mode = if route.swaps && self.with_state { Mode::Write } else { outside_mode };
            let home = route.home.regions().filter(|_| self.packed.is_none());
            accesses.touches(slots_mode, Reach::SlotsOfList(list.clone()), route.slots.regions()).touches(
                home_mode,
                Reach::PlacesOfList(list.clone()),
                home,
            )
        })
    }
}

/// Copies some of a list's moves to a list of their own, for a host job to read.
#[derive(Clone)]
pub struct PublishMoves {
    /// The list.
    pub moves: MoveList,
    /// Only the moves of this many buckets, from the first, are copied.
    pub buckets: u32,
    /// Only the moves at these positions are copied.
    pub positions: Range<u32>,
    /// A buffer that the job can read, with room for a header and a move for each position.
    pub to: Buffer,
}

impl Description for PublishMoves {
    fn is_empty(&self) -> bool {
        false
    }

    fn check(&self) -> Result<()> {
        self.moves.check()?;
        ensure!((1..=self.moves.buckets).contains(&self.buckets), Device, "the list lacks {} buckets", self.buckets);
        holds::<Move>("to", &self.to, self.positions.len() + 1)
    }

    fn accesses(&self) -> Accesses {
        let effect = Effect::CopyList { from: (&self.moves).into(), to: (&self.to).into() };
        self.moves.accesses().writes([&self.to]).with(effect)
    }
}

/// Copies bytes from one buffer to another. Offsets and length are multiples of 4.
#[derive(Clone)]
pub struct CopyBytes {
    /// The source.
    pub from: Buffer,
    /// The first byte to read.
    pub from_offset: usize,
    /// The destination.
    pub to: Buffer,
    /// The first byte to write.
    pub to_offset: usize,
    /// The length.
    pub bytes: usize,
}

impl Description for CopyBytes {
    fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    fn check(&self) -> Result<()> {
        holds::<u8>("from", &self.from, self.from_offset + self.bytes)?;
        holds::<u8>("to", &self.to, self.to_offset + self.bytes)
    }

    fn accesses(&self) -> Accesses {
        Accesses::default().reads([Region::within(&self.from, self.from_offset, self.bytes)]).writes([Region::within(
            &self.to,
            self.to_offset,
            self.bytes,
        )])
    }
}
