//! What a kernel or a host job reads and writes. The conformance suite's order checker uses this to find a missing
//! event between streams. Nothing else asks for it, so it costs a real launch nothing.

use std::{
    ops::Range,
    sync::atomic::{AtomicU64, Ordering},
};

use super::{BatchIndex, MoveList, Report};
use crate::{
    Buffer, Rows, Slots,
    records::{Fault, move_list_bytes},
};

/// What a [`Region`] is a part of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Storage {
    /// The buffer with this [`Buffer::id`].
    Buffer(u64),
    /// A home that only the host can reach: a disk, or memory that no kernel sees.
    HostOnly(u64),
}

/// A range of bytes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Region {
    /// What holds them.
    pub storage: Storage,
    /// Their offsets in it.
    pub bytes: Range<usize>,
}

impl Region {
    /// `length` bytes of a buffer, from `offset` on.
    pub fn within(buffer: &Buffer, offset: usize, length: usize) -> Self {
        Self { storage: Storage::Buffer(buffer.id()), bytes: offset..offset + length }
    }

    /// The whole of a new [`Storage::HostOnly`].
    pub fn host_only() -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self { storage: Storage::HostOnly(NEXT_ID.fetch_add(1, Ordering::Relaxed)), bytes: 0..usize::MAX }
    }

    /// Whether the two regions have a byte in common.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.storage == other.storage && self.bytes.start.max(other.bytes.start) < self.bytes.end.min(other.bytes.end)
    }
}

impl From<&Buffer> for Region {
    fn from(buffer: &Buffer) -> Self {
        Self::within(buffer, 0, buffer.bytes())
    }
}

impl From<&MoveList> for Region {
    fn from(list: &MoveList) -> Self {
        Self::within(&list.buffer, 0, move_list_bytes(list.capacity))
    }
}

impl From<&Report> for Region {
    fn from(report: &Report) -> Self {
        Self::within(&report.faults, report.offset, size_of::<Fault>())
    }
}

impl Rows {
    /// The region of each page.
    pub fn regions(&self) -> impl Iterator<Item = Region> {
        self.pages.iter().map(|page| Region::from(&page.buffer))
    }
}

impl Slots {
    pub(super) fn regions(&self) -> impl Iterator<Item = Region> {
        self.pages().map(|(_, page)| Region::from(&page.buffer))
    }
}

/// Whether an [`Access`] may change its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// It only reads them.
    Read,
    /// It writes them, and may also read them.
    Write,
}

/// How much of its region an [`Access`] touches. Only the device knows which rows a batch or a list has, so they are
/// named here by where that batch or list is.
#[derive(Clone, Debug)]
pub enum Reach {
    /// Any of it.
    All,
    /// The slots of the rows of the batch whose [`BatchIndex::runs`] are in this region.
    SlotsOfBatch(Region),
    /// The slots of the moves in the list that starts where this region does.
    SlotsOfList(Region),
    /// The places at home of the moves in the list that starts where this region does.
    PlacesOfList(Region),
}

impl BatchIndex {
    pub(super) fn live_rows(&self) -> Reach {
        Reach::SlotsOfBatch(Region::from(&self.runs))
    }
}

/// One read or write.
#[derive(Clone, Debug)]
pub struct Access {
    /// The bytes that it stays within.
    pub region: Region,
    /// Whether it writes.
    pub mode: Mode,
    /// Which of the region's rows it touches.
    pub reach: Reach,
}

/// What a kernel does that decides which rows a [`Reach`] means. A cache is named by its tally, and a batch by its runs.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "each variant describes its fields")]
pub enum Effect {
    /// Pins the rows of `batch`, and lists the `misses` among them and the `victims` that make room. Neither list
    /// has a slot or a place of another batch that is pinned, and no row is in both.
    Plan { cache: Region, batch: Region, misses: Region, victims: Region },
    /// Unpins the rows of `batch`, which become dirty if it was `trained` on. A row becomes dirty in no other way.
    Release { cache: Region, batch: Region, trained: bool },
    /// Fills `list` with dirty or displaced rows, which may be pinned.
    ListDirty { cache: Region, list: Region },
    /// Fills the list `to` with some or all of the moves of `from`.
    CopyList { from: Region, to: Region },
}

/// All that one kernel or host job touches, but for the scratch buffers of its own stream.
#[derive(Clone, Debug, Default)]
pub struct Accesses {
    /// Its reads and writes.
    pub each: Vec<Access>,
    /// What it does to a cache's pins or to a list of moves.
    pub effect: Option<Effect>,
}

impl Accesses {
    /// Adds reads of any byte of `regions`.
    pub fn reads(self, regions: impl IntoIterator<Item: Into<Region>>) -> Self {
        self.touches(Mode::Read, Reach::All, regions)
    }

    /// Adds writes of any byte of `regions`.
    pub fn writes(self, regions: impl IntoIterator<Item: Into<Region>>) -> Self {
        self.touches(Mode::Write, Reach::All, regions)
    }

    /// Adds accesses to the rows of `regions` that `reach` names.
    pub fn touches(mut self, mode: Mode, reach: Reach, regions: impl IntoIterator<Item: Into<Region>>) -> Self {
        self.each.extend(regions.into_iter().map(|region| Access {
            region: region.into(),
            mode,
            reach: reach.clone(),
        }));
        self
    }

    /// Sets the effect.
    pub fn with(self, effect: Effect) -> Self {
        Self { effect: Some(effect), ..self }
    }
}
