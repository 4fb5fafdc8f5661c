//! Reading and writing the stored words of the rows that a user has chosen by id, a piece at a time.

use std::cmp::Reverse;

use hotrow_backend::{Key, Place, RowFormat};

use super::{Io, Piece, Version};
use crate::{
    Result, ensure,
    heap::{self, zeroed},
};

/// The allocator reuses the memory of a piece this small. Faulting in fresh pages would take longer than the copies do.
const REUSED_BYTES: usize = 4 << 20;

/// Some rows of one table, in the user's order. A row may come twice.
pub struct Chosen {
    group: usize,
    places: Vec<Place>,
    /// The part of each row that is copied: all of it, or its weights alone.
    pub format: RowFormat,
}

impl Chosen {
    pub fn len(&self) -> usize {
        self.places.len()
    }

    pub fn without_state(self) -> Self {
        Self { format: self.format.without_state(), ..self }
    }
}

impl Io<'_> {
    /// The rows of `table` that have these ids, with their optimizer state.
    pub(super) fn choose(&self, table: &str, ids: impl IntoIterator<Item = u64>) -> Result<Chosen> {
        let entry = self.catalog.entry(table)?;
        let (ids, count, mut places) = (ids.into_iter(), entry.table.rows, Vec::new());
        let expected = ids.size_hint().0.min(count as usize);
        for (position, id) in ids.enumerate() {
            // A disk table can have more ids than memory has room to list, which must be an error and not an abort.
            if places.len() == places.capacity() {
                let more = places.len().max(expected).max(1);
                heap::reserve(&mut places, more)
                    .map_err(|error| error.during(format_args!("the ids for table {table:?}")))?;
            }
            ensure!(
                id < count,
                InvalidInput,
                "id {id} at position {position} is outside table {table:?}, which has {count} rows"
            );
            places.push(entry.place_of(Key(id)));
        }
        Ok(Chosen { group: entry.group, places, format: self.pipeline.format(entry.group) })
    }

    /// Waits, and calls `visit` with each row's position among the chosen, and its words.
    pub(super) fn read_words(
        &mut self,
        chosen: &Chosen,
        version: Version,
        mut visit: impl FnMut(usize, &[u32]),
    ) -> Result<()> {
        self.pipeline.settle()?;
        let (piece, format) = (self.piece_for(chosen)?, chosen.format);
        for (places, first) in chosen.places.chunks(piece.room()).zip((0..).step_by(piece.room())) {
            self.long_calls.check_interrupt()?;
            let words = piece.read(self.pipeline, places, version)?;
            let rows = words.chunks(format.packed_pitch()).zip(first..);
            rows.for_each(|(row, position)| visit(position, &row[..format.bytes() / 4]));
        }
        self.pipeline.wait()
    }

    /// Waits, and has `edit` change the words of each distinct row, given the row's last position among the chosen.
    /// The words start as zeros if only weights are chosen, and otherwise as the row is. `what` names the part of a
    /// row that is written, so that a write that stopped part way is known when it is repeated.
    pub(super) fn write_words(
        &mut self,
        chosen: &Chosen,
        what: &str,
        mut edit: impl FnMut(usize, &mut [u32]),
    ) -> Result<()> {
        // A kernel writes its rows in parallel, so each may be listed only once.
        let mut positions = heap::collect(0..chosen.len())?;
        positions.sort_unstable_by_key(|&position| (chosen.places[position], Reverse(position)));
        positions.dedup_by_key(|position| chosen.places[*position]);

        self.pipeline.settle()?;
        let (piece, format) = (self.piece_for(chosen)?, chosen.format);
        let mut write_piece = |io: &mut Self, positions: &[usize]| {
            io.long_calls.check_interrupt()?;
            // Rows would pile up in memory for a disk that has failed.
            io.pipeline.check_store()?;
            let places: Vec<_> = positions.iter().map(|&position| chosen.places[position]).collect();
            let mut words = match format.state {
                0 => zeroed(places.len() * format.packed_pitch())?,
                _ => piece.read(io.pipeline, &places, Version::Newest)?,
            };
            let rows = words.chunks_mut(format.packed_pitch()).zip(positions);
            rows.for_each(|(row, &position)| edit(position, &mut row[..format.bytes() / 4]));
            io.note_written(chosen.group, &places);
            piece.write(io.pipeline, &places, &words)
        };
        // Until the first piece is written, a failure has changed nothing.
        let (first, rest) = positions.split_at(positions.len().min(piece.room()));
        write_piece(self, first)?;
        let write_rest = |io: &mut Self| rest.chunks(piece.room()).try_for_each(|positions| write_piece(io, positions));
        let written = self.as_one_write((what, chosen.group, &chosen.places), write_rest);
        written.map_err(|error| error.followed_by("only some of the rows have been written"))
    }

    fn piece_for(&self, chosen: &Chosen) -> Result<Piece> {
        let is_on_disk = self.catalog.is_on_disk(chosen.group);
        let most = if is_on_disk { usize::MAX } else { REUSED_BYTES / (4 * chosen.format.packed_pitch()) };
        let piece = Piece::new(self.pipeline, chosen.group, chosen.len().min(most), chosen.format)?;
        // The host has a copy of the piece, and a store reads whole rows to change a part of each.
        let copies = [(chosen.format, 1), (self.pipeline.format(chosen.group), usize::from(is_on_disk))];
        let row_bytes: usize = copies.iter().map(|(format, count)| count * 4 * format.packed_pitch()).sum();
        self.check_working_memory(piece.room() * row_bytes, is_on_disk).map(|()| piece)
    }
}
