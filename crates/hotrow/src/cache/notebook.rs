//! The rows that lookups have lately read in place, from which the cache learns what is hot. A plan would cost a small
//! request more than all its rows do, so one plan serves many requests, after they have been answered.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use hotrow_backend::{Buffer, Launcher, Memory, Row, Slot, kernel::Notes, records::Run};

use super::CacheShape;
use crate::Result;

/// It has a row for this many of the cache's ways, within these bounds.
const WAYS_A_ROW: usize = 8;
const FEWEST_ROWS: usize = 1 << 10;
const MOST_ROWS: usize = 1 << 18;

pub struct Notebook {
    pub rows: Buffer,
    /// [`Slot::NONE`] for each row, as a plan expects.
    pub no_slots: Buffer,
    capacity: u32,
    used: AtomicU32,
}

impl Notebook {
    pub fn new(launcher: &Launcher, cache: &CacheShape) -> Result<Self> {
        let (limits, what) = (launcher.info().limits, "the rows that the cache is to learn from");
        let most = MOST_ROWS.min(limits.sorted_ids).min(limits.binding_room(size_of::<Run>()) / 2);
        let capacity = (cache.ways() / WAYS_A_ROW).max(FEWEST_ROWS).min(most);
        Ok(Self {
            rows: launcher.allocate(what, capacity * size_of::<Row>(), Memory::Device)?,
            no_slots: launcher.allocate_from(what, &vec![Slot::NONE; capacity])?,
            capacity: capacity as u32,
            used: 0.into(),
        })
    }

    /// Room for a request of so many ids, or for an even sample of them. Nothing if it is full.
    pub fn reserve(&self, ids: usize) -> Option<Notes> {
        let stride = ids.div_ceil(self.capacity as usize).max(1);
        let count = Some(ids.div_ceil(stride) as u32).filter(|&count| count > 0)?;
        let add = |used: u32| Some(used + count).filter(|&end| end <= self.capacity);
        let first = self.used.try_update(Relaxed, Relaxed, add).ok()?;
        Some(Notes { rows: self.rows.clone(), range: first..first + count, stride: stride as u32 })
    }

    /// Returns how many rows it has, and starts again. No lookup may be using it.
    pub fn take(&self) -> usize {
        self.used.swap(0, Relaxed) as usize
    }

    pub fn bytes(&self) -> usize {
        self.rows.bytes() + self.no_slots.bytes()
    }
}
