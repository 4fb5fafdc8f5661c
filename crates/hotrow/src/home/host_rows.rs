//! The home of a group on the staged path, which the host's threads read and write: host memory, or a store on disk.
//!
//! Host memory has no locks. The pipeline keeps its users apart, by the edges that `pipeline/step.rs` lists.

#![expect(
    unsafe_code,
    reason = "only the order of the pipeline's streams keeps accesses to a row in host memory apart"
)]

use std::ops::Range;

use hotrow_backend::{Place, RowFormat, Slot, init::Initializer, records::Move};
use hotrow_store::{MemoryStore, disk::DiskRows};

use crate::Result;

/// One group's rows. Each method copies the rows that `moves` list, which lie one after another in `packed`.
#[derive(Clone)]
pub enum HostRows {
    Memory(MemoryStore),
    Disk(DiskRows),
}

impl HostRows {
    /// Allocates `count` rows in host memory, and writes the initial weights of the `tables` that lie there.
    pub fn in_memory(
        count: u64,
        format: RowFormat,
        tables: impl Iterator<Item = (Range<Place>, Initializer)>,
    ) -> Result<Self> {
        let rows = MemoryStore::new(count, format)?;
        for (places, initializer) in tables {
            // SAFETY: the memory has just been allocated, and no job has been given it yet.
            unsafe { rows.initialize(places, initializer) }?;
        }
        Ok(Self::Memory(rows))
    }

    /// Copies its rows to the start of a `larger` home in memory, and becomes that. No job may be queued.
    pub fn move_into(&mut self, larger: Self) -> Result<()> {
        if let (Self::Memory(from), Self::Memory(to)) = (&*self, &larger) {
            // SAFETY: only growth calls this, once the streams are idle, and no job has been given the larger home yet.
            unsafe { from.copy_into(to) }?;
        }
        *self = larger;
        Ok(())
    }

    pub fn is_failing(&self) -> bool {
        matches!(self, Self::Disk(rows) if rows.is_failing())
    }

    /// Reads a plan's misses, on a worker. A disk row that cannot be read is marked as unfetched, and is no error here,
    /// because a worker's error would end the whole device.
    pub fn fetch(&self, moves: &[Move], packed: &mut [u32], format: RowFormat) -> Result<()> {
        match self {
            // SAFETY: no kernel reaches this home. Write-backs write it, which are jobs on this same stream, and so does
            // the caller's thread, but only while no job is queued.
            Self::Memory(rows) => unsafe { rows.gather(moves, packed, format) }?,
            Self::Disk(rows) => rows.fetch(moves, packed, format),
        }
        Ok(())
    }

    /// Writes a plan's victims, on a worker. The store keeps a disk's failure, and returns it from a later call.
    pub fn write_back(&self, moves: &[Move], packed: &[u32], format: RowFormat) -> Result<()> {
        match self {
            // SAFETY: a row has one slot, so it is listed once. Jobs run one at a time, and the caller's thread touches
            // the home only while none is queued.
            Self::Memory(rows) => unsafe { rows.scatter(moves, packed, format) }?,
            Self::Disk(rows) => rows.write_back(moves, packed, format),
        }
        Ok(())
    }

    /// Reads rows on the caller's thread. The pipeline must have settled.
    pub fn read(&self, moves: &[Move], packed: &mut [u32], format: RowFormat) -> Result<()> {
        match self {
            // SAFETY: only `io::Piece` reads this way, once the pipeline has settled, so no job is writing rows back.
            Self::Memory(rows) => unsafe { rows.gather(moves, packed, format) },
            Self::Disk(rows) => rows.gather(moves, packed, format),
        }
    }

    /// Writes distinct rows on the caller's thread. The pipeline must have settled.
    pub fn write(&self, moves: &[Move], packed: &[u32], format: RowFormat) -> Result<()> {
        match self {
            // SAFETY: only `io::Piece` writes this way, with distinct places and once the pipeline has settled, so no
            // job is using the home.
            Self::Memory(rows) => unsafe { rows.scatter(moves, packed, format) },
            Self::Disk(rows) => rows.scatter(moves, packed, format),
        }
    }
}

/// Moves between `places` and a packed copy of their rows. Each move's slot is its position in that copy.
pub fn moves_of(places: &[Place]) -> Vec<Move> {
    (0..).zip(places).map(|(position, &place)| Move { place, slot: Slot(position), tag: 0 }).collect()
}
