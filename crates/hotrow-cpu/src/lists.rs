//! Making the sorted lists of moves that the cache's kernels leave.

use hotrow_backend::{
    Buffer, Place, Result, Slot,
    kernel::{Directory, MoveList},
    records::Move,
};

use crate::view::Buffers;

/// Moves in the order in which they were found.
pub struct Loose<'a> {
    moves: &'a mut [Move],
    count: usize,
    /// Whether a move was left out because there was no room.
    pub overran: bool,
}

impl<'a> Loose<'a> {
    /// Has room in `scratch` for as many moves as `list` takes.
    pub fn new(buffers: &'a Buffers, scratch: &'a Buffer, list: &MoveList) -> Result<Self> {
        Ok(Self { moves: buffers.write(scratch, 0..list.capacity)?, count: 0, overran: false })
    }

    /// Adds a move of `kind`, to or from the row's present `place`.
    pub fn push(&mut self, group: usize, kind: u32, place: Place, slot: Slot) {
        match self.moves.get_mut(self.count) {
            Some(next) => (*next, self.count) = (Move { place, slot, tag: Move::tag(group, kind) }, self.count + 1),
            None => self.overran = true,
        }
    }

    /// Fills `list` with the moves, sorted stably into their buckets.
    pub fn sort_into(&self, buffers: &Buffers, directory: &Directory, list: &MoveList) -> Result<()> {
        let bucket_of = |listed: &Move| {
            let group = &directory.groups[listed.group()];
            group.first_bucket as usize + (listed.place.0 >> group.bucket_bits) as usize
        };
        let (moves, ends) = (&self.moves[..self.count], buffers.write::<u32>(&list.ends, 0..list.buckets as usize)?);
        ends.fill(0);
        moves.iter().for_each(|listed| ends[bucket_of(listed)] += 1);
        *buffers.only(&list.buffer)? = ends.iter_mut().fold(0, |before, end| before + std::mem::replace(end, before));
        let sorted = buffers.write::<Move>(&list.buffer, 1..1 + moves.len())?;
        for listed in moves {
            let end = &mut ends[bucket_of(listed)];
            (sorted[*end as usize], *end) = (*listed, *end + 1);
        }
        Ok(())
    }
}
