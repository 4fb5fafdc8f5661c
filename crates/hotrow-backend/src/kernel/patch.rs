//! A *patch*: rows that a lookup reads in place of the tables' own, which can thus be written meanwhile. Its index is a hash
//! table with linear probing, which always has an empty cell.

use crate::{Buffer, Key, Row, init::mix};

crate::records! {
    /// One cell of a patch's index.
    #[simt(align = 16)]
    pub struct PatchCell {
        /// A key of a keyed table, or the [`Row`] of any other.
        id: u64,
        /// 0 if the cell is empty, 1 for a [`Row`], or else 2 more than the keyed table's number.
        owner: u32,
        /// Which of its group's rows in the patch it is, or [`crate::records::NONE`] for a key that has gone.
        row: u32,
    }
}

/// The buffers of a patch, which never change.
pub struct Patch {
    /// The [`PatchCell`]s.
    pub cells: Buffer,
    /// A power of two.
    pub cell_count: u32,
    /// Drawn at random, so that nobody can choose ids that collide.
    pub salt: u32,
    /// The packed weights, group after group.
    pub rows: Buffer,
    /// The word of `rows` at which each group's start, and then their end. Each is a multiple of 4.
    pub starts: Vec<u64>,
    /// Holds `starts`.
    pub start_records: Buffer,
}

impl PatchCell {
    /// What to search for, for a row of a table that is not keyed.
    #[inline(always)]
    pub fn of_row(Row(id): Row) -> Self {
        Self { id, owner: 1, row: 0 }
    }

    /// What to search for, for a key of the keyed table with this number.
    #[inline(always)]
    pub fn of_key(table: u32, Key(id): Key) -> Self {
        Self { id, owner: table + 2, row: 0 }
    }
}

/// A patch's index in host memory. `lookup.cu` has the same search.
#[derive(Clone, Copy)]
pub struct PatchIndex<'a> {
    /// See [`Patch::cells`].
    pub cells: &'a [PatchCell],
    /// See [`Patch::salt`].
    pub salt: u32,
}

impl PatchIndex<'_> {
    /// The cell at which a search starts.
    #[inline(always)]
    pub fn first_cell(self, PatchCell { id, owner, .. }: PatchCell) -> usize {
        mix(mix(id as u32 ^ self.salt).wrapping_add((id >> 32) as u32) ^ owner) as usize & (self.cells.len() - 1)
    }

    /// The cell that has the id and owner of `sought`, or else the empty one that would.
    #[inline(always)]
    pub fn search(self, sought: PatchCell) -> Result<usize, usize> {
        self.search_from(self.first_cell(sought), sought)
    }

    /// [`Self::search`], `at` the first cell.
    #[inline(always)]
    pub fn search_from(self, mut at: usize, sought: PatchCell) -> Result<usize, usize> {
        loop {
            match self.cells[at] {
                PatchCell { id, owner, .. } if (id, owner) == (sought.id, sought.owner) => return Ok(at),
                PatchCell { owner: 0, .. } => return Err(at),
                PatchCell { .. } => at = (at + 1) & (self.cells.len() - 1),
            }
        }
    }
}
