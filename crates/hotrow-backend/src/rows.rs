use std::sync::Arc;

use crate::{Buffer, Encoding};

/// What one row holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowFormat {
    /// How its weights are stored.
    pub encoding: Encoding,
    /// How many weights it has.
    pub width: u32,
    /// The 32-bit words of its optimizer state.
    pub state: u32,
}

impl RowFormat {
    /// The 32-bit words of its weights.
    pub fn words(self) -> u32 {
        self.encoding.bytes(self.width as usize).div_ceil(4) as u32
    }

    /// The bytes of weights and state.
    pub fn bytes(self) -> usize {
        4 * (self.words() + self.state) as usize
    }

    /// Words from one [`RowOrder::Packed`] row to the next. Weights that allow 16-byte accesses keep them.
    pub fn packed_pitch(self) -> usize {
        let words = self.bytes() / 4;
        if self.words().is_multiple_of(4) { words.next_multiple_of(4) } else { words }
    }

    /// The weights alone.
    pub fn without_state(self) -> Self {
        Self { state: 0, ..self }
    }
}

/// How weights and state are laid out in a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowOrder {
    /// All weights, then all state: rows stay aligned, and a forward pass reads no state. For rows being computed on.
    Planar,
    /// Each row's state after its weights: one address translation fetches both. For rows at rest or on the move.
    Packed,
}

/// Consecutive rows that fit one binding. Offsets count 32-bit words.
#[derive(Clone)]
pub struct Page {
    /// The memory.
    pub buffer: Buffer,
    /// The number of its first row.
    pub first_row: u64,
    /// How many rows it holds.
    pub rows: u64,
    /// From one row's weights to the next.
    pub pitch: usize,
    /// Where the first row's state starts.
    pub state_start: usize,
    /// From one row's state to the next.
    pub state_pitch: usize,
}

/// Rows of one format. They take several pages only where [`crate::Limits::binding_bytes`] demands it.
#[derive(Clone)]
pub struct Rows {
    /// What each row holds.
    pub format: RowFormat,
    /// The pages, in order; none if there are no rows. All but the last hold as many rows as a binding can.
    pub pages: Arc<[Page]>,
}

impl Rows {
    /// No rows.
    pub fn none(format: RowFormat) -> Self {
        Self { format, pages: Arc::new([]) }
    }

    /// How many rows there are.
    pub fn count(&self) -> u64 {
        self.pages.last().map_or(0, |page| page.first_row + page.rows)
    }
}

/// Rows addressed by a 32-bit slot: first those of `near`, then those of `spill`.
#[derive(Clone)]
pub struct Slots {
    /// A device table, a cache with its overflow area, or a parcel.
    pub near: Rows,
    /// The part of an overflow area that is in host-visible memory.
    pub spill: Rows,
}

impl Slots {
    /// How many slots there are.
    pub fn count(&self) -> u64 {
        self.near.count() + self.spill.count()
    }

    /// Every page, with its first slot.
    pub fn pages(&self) -> impl Iterator<Item = (u64, &Page)> {
        let near = self.near.pages.iter().map(|page| (page.first_row, page));
        near.chain(self.spill.pages.iter().map(|page| (self.near.count() + page.first_row, page)))
    }
}

impl From<Rows> for Slots {
    fn from(near: Rows) -> Self {
        Self { spill: Rows::none(near.format), near }
    }
}
