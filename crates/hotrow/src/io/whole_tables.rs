//! Going through a whole table in pieces, as saving, loading and opening a store do. The pipeline must have settled.

use std::ops::Range;

use hotrow_backend::{Key, Place};
use hotrow_store::{Contents, checkpoint::piece_rows, disk::DiskStore};

use super::{Io, Piece, Version};
use crate::{Result, tables::Entry};

impl Io<'_> {
    /// A piece with room for as many rows as a checkpoint takes at a time.
    pub(super) fn piece_for_table(&self, entry: &Entry) -> Result<Piece> {
        let format = self.pipeline.format(entry.group);
        let rows = if entry.table.is_keyed() { self.pipeline.group_rows(entry.group) } else { entry.table.rows };
        Piece::new(self.pipeline, entry.group, piece_rows(format).min(rows as usize), format)
    }

    /// Calls `visit` with all the rows of `table`, packed, a piece at a time.
    pub(super) fn read_table(&self, table: &str, mut visit: impl FnMut(&[u32]) -> Result<()>) -> Result<()> {
        let entry = self.catalog.entry(table)?;
        let piece = self.piece_for_table(entry)?;
        for first in (0..entry.table.rows).step_by(piece.room()) {
            self.long_calls.check_interrupt()?;
            let keys = (first..entry.table.rows).take(piece.room()).map(Key);
            let places: Vec<_> = keys.map(|key| entry.place_of(key)).collect();
            visit(&piece.read(self.pipeline, &places, Version::Newest)?)?;
        }
        Ok(())
    }

    /// Calls `visit` with the keys and packed rows that `store` has of `table`, a piece at a time. Any rows that were
    /// changed since it was opened must have been drained to it.
    pub(super) fn read_stored(
        &self,
        store: &DiskStore,
        table: &str,
        mut visit: impl FnMut(&[Key], &[u32]) -> Result<()>,
    ) -> Result<()> {
        let (table, mut first) = (store.contents().find_table(table)?, Key(0));
        loop {
            self.long_calls.check_interrupt()?;
            let (keys, rows) = store.read_written(table, first, piece_rows(store.contents().format(table)))?;
            let Some(&last) = keys.last() else { return Ok(()) };
            visit(&keys, &rows)?;
            first = last + 1;
        }
    }

    /// Replaces the rows of a table that have these distinct keys with packed `words`, and returns their places.
    pub(super) fn write_table_piece(
        &self,
        piece: &Piece,
        entry: &Entry,
        keys: &[Key],
        words: &[u32],
    ) -> Result<Vec<Place>> {
        self.long_calls.advance(words)?;
        let places: Vec<_> = keys.iter().map(|&key| entry.place_of(key)).collect();
        let mut pieces = places.chunks(piece.room()).zip(words.chunks(piece.room() * piece.format().packed_pitch()));
        pieces.try_for_each(|(places, words)| piece.write(self.pipeline, places, words))?;
        Ok(places)
    }
}

/// Calls `visit` with the keys and packed rows of some of a table's `ids`, as they are until they are written, a piece at a time.
pub(super) fn each_unwritten_piece(
    contents: &Contents,
    table: usize,
    ids: Range<u64>,
    mut visit: impl FnMut(&[Key], &[u32]) -> Result<()>,
) -> Result<()> {
    let (format, rows, unwritten) = (contents.format(table), ids.end, contents.unwritten(table));
    ids.step_by(piece_rows(format)).try_for_each(|first| {
        let keys = Vec::from_iter((first..rows).take(piece_rows(format)).map(Key));
        visit(&keys, &unwritten.rows(&keys, format)?)
    })
}
