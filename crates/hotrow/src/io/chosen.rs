//! Reading and writing the stored words of the rows that a user has chosen by id, a piece at a time.

use std::cmp::Reverse;

use hotrow_backend::{Key, RowFormat};

use super::{Io, Piece, Version};
use crate::{
    Result, ensure,
    heap::{self, zeroed},
    limits::MOST,
};

/// The allocator reuses the memory of a piece this small. Faulting in fresh pages would take longer than the copies do.
const REUSED_BYTES: usize = 4 << 20;

/// Some rows of one table, in the user's order. A row may come twice.
pub struct Chosen {
    table: String,
    pub group: usize,
    ids: Vec<Key>,
    /// The part of each row that is copied: all of it, or its weights alone.
    pub format: RowFormat,
}

impl Chosen {
    pub fn len(&self) -> usize {
        self.ids.len()
    }

    pub fn without_state(self) -> Self {
        Self { format: self.format.without_state(), ..self }
    }
}

impl Io<'_> {
    /// The rows of `table` that have these ids, with their optimizer state.
    pub(super) fn choose(&self, table: &str, given: impl IntoIterator<Item = u64>) -> Result<Chosen> {
        let entry = self.catalog.entry(table)?;
        let (given, count, mut ids) = (given.into_iter(), entry.table.rows, Vec::new());
        let expected = given.size_hint().0.min(if entry.table.is_keyed() { MOST.keys } else { count } as usize);
        for (position, id) in given.enumerate() {
            // A disk table can have more ids than memory has room to list, which must be an error and not an abort.
            if ids.len() == ids.capacity() {
                let more = ids.len().max(expected).max(1);
                heap::reserve(&mut ids, more)
                    .map_err(|error| error.during(format_args!("the ids for table {table:?}")))?;
            }
            ensure!(
                id < count || entry.table.is_keyed(),
                InvalidInput,
                "id {id} at position {position} is outside table {table:?}, which has {count} rows"
            );
            ids.push(Key(id));
        }
        Ok(Chosen { table: table.into(), group: entry.group, ids, format: self.pipeline.format(entry.group) })
    }

    /// Waits, and calls `visit` with each row's position among the chosen, and its words. It leaves out a key that has no row.
    pub(super) fn read_words(
        &mut self,
        chosen: &Chosen,
        version: Version,
        mut visit: impl FnMut(usize, &[u32]),
    ) -> Result<()> {
        self.pipeline.settle()?;
        let (piece, format) = (self.piece_for(chosen)?, chosen.format);
        for (ids, first) in chosen.ids.chunks(piece.room()).zip((0..).step_by(piece.room())) {
            self.long_calls.check_interrupt()?;
            let found = self.places_of(&chosen.table, ids)?.into_iter().zip(first..);
            let (places, positions): (Vec<_>, Vec<_>) =
                found.filter_map(|(place, position)| Some((place?, position))).unzip();
            let words = piece.read(self.pipeline, &places, version)?;
            let rows = words.chunks(format.packed_pitch()).zip(positions);
            rows.for_each(|(row, position)| visit(position, &row[..format.bytes() / 4]));
        }
        self.pipeline.wait()
    }

    /// Waits, and has `edit` change the words of each distinct row, given the row's last position among the chosen.
    /// The words start as zeros if only weights are chosen, and otherwise as the row is. `what` names the part of a
    /// row that is written, so that a write that stopped part way is known when it is repeated.
    ///
    /// If only weights are chosen, a key that has no row gets one. Otherwise such a key is refused.
    pub(super) fn write_words(
        &mut self,
        chosen: &Chosen,
        what: &str,
        mut edit: impl FnMut(usize, &mut [u32]),
    ) -> Result<()> {
        // A kernel writes its rows in parallel, so each may be listed only once.
        let mut positions = heap::collect(0..chosen.len())?;
        positions.sort_unstable_by_key(|&position| (chosen.ids[position], Reverse(position)));
        positions.dedup_by_key(|position| chosen.ids[*position]);
        let ids_at = |positions: &[usize]| heap::collect(positions.iter().map(|&position| chosen.ids[position]));

        self.pipeline.settle()?;
        let (piece, format, table) = (self.piece_for(chosen)?, chosen.format, &chosen.table);
        let (is_keyed, write) = (self.catalog.groups[chosen.group].is_pool(), (what, table, &chosen.ids));
        let mut write_piece = |io: &mut Self, positions: &[usize]| {
            io.long_calls.check_interrupt()?;
            // Rows would pile up in memory for a disk that has failed.
            io.pipeline.check_store()?;
            let places = io.places_of_all(table, &ids_at(positions)?)?;
            let mut words = match format.state {
                0 => zeroed(places.len() * format.packed_pitch())?,
                _ => piece.read(io.pipeline, &places, Version::Newest)?,
            };
            let rows = words.chunks_mut(format.packed_pitch()).zip(positions);
            rows.for_each(|(row, &position)| edit(position, &mut row[..format.bytes() / 4]));
            io.note_written(chosen.group, &places);
            is_keyed.then(|| io.note_keys_written(table, &places, format.state == 0)).transpose()?;
            piece.write(io.pipeline, &places, &words)
        };
        let keys = if is_keyed { ids_at(&positions)? } else { Vec::new() };
        let absent = self.keys_without_rows(table, &keys, piece.room())?;
        if format.state > 0 {
            self.places_of_all(table, &absent[..absent.len().min(1)])?;
        } else if is_keyed {
            self.make_room_to_write(table, keys.len(), absent.len())?;
        }
        // Until a key is added or the first piece is written, a failure has changed nothing.
        let (first, rest) = positions.split_at(if absent.is_empty() { positions.len().min(piece.room()) } else { 0 });
        write_piece(self, first)?;
        let written = self.as_one_write(write, |io| {
            (!absent.is_empty()).then(|| io.admit_written_keys(table, &keys, &absent)).transpose()?;
            rest.chunks(piece.room()).try_for_each(|positions| write_piece(io, positions))
        });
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
