//! Committing the tables to their store, going back to it, and closing it.

use hotrow_backend::{Key, Place};
use hotrow_store::{
    Contents,
    checkpoint::{Fitting, piece_rows},
};

use super::{Io, Piece, Version, current_contents, whole_tables::each_unwritten_piece};
use crate::{ErrorKind, Result, ensure, error, heap::zeroed, home::moves_of};

impl Io<'_> {
    pub fn flush(&mut self) -> Result<()> {
        self.commit()?;
        self.pipeline.wait()
    }

    pub fn close(&mut self) -> Result<()> {
        if self.pipeline.store().is_some_and(|store| store.needs_flush && store.is_kept) {
            self.long_calls.check_none_unfinished()?;
            // It tries twice, because a drop cannot be repeated, and the error may be an old one from a background write.
            self.commit().or_else(|error| if error.kind() == ErrorKind::Io { self.commit() } else { Err(error) })?;
        }
        let last_batches = if self.pipeline.has_ended() { Ok(()) } else { self.pipeline.wait_for_every_batch() };
        self.pipeline.close();
        last_batches
    }

    pub fn revert(&mut self) -> Result<()> {
        let revert_store = |io: &mut Self| {
            // The pending gradient knows its keys by their rows, which the store may have given to others.
            let holds_keys = io.pipeline.has_pending_gradient() && !io.catalog.pools().is_empty();
            ensure!(!holds_keys, InvalidInput, "keyed tables have a pending gradient; apply or discard it first");
            io.collect_marks()?;
            let store = io.pipeline.store_mut().ok_or_else(|| error!(InvalidInput, "these tables have no `store`"))?;
            store.revert().map(|()| store.contents().clone())
        };
        let reverted = self.replace_all(revert_store, |io, contents| {
            io.each_changed_piece(true, |io, piece, places| {
                let mut words = zeroed(places.len() * piece.format().packed_pitch())?;
                let stored = io.pipeline.store().map(|store| store.rows(piece.group));
                stored.map_or(Ok(()), |stored| stored.gather(&moves_of(places), &mut words, piece.format()))?;
                piece.write(io.pipeline, places, &words)
            })?;
            let keys = io.read_stored_keys()?;
            io.settings.resume(io.catalog, io.pipeline, &contents)?;
            io.track_from(contents.position, Fitting::default(), contents.is_converted, Some(keys));
            Ok(())
        });
        reverted.map(|()| self.note_flushed()).map_err(|error| error.during("cannot revert"))
    }

    fn commit(&mut self) -> Result<()> {
        let folder = self.pipeline.store().map(|store| format!("the store at {}", store.path().display()));
        self.logged(format!("flushing {}", folder.as_deref().unwrap_or("the cache")), |io| {
            io.commit_changes().map(|()| io.pipeline.store().map_or(0, |store| store.disk_bytes()))
        })
    }

    fn commit_changes(&mut self) -> Result<()> {
        self.drain_caches()?;
        self.collect_marks()?;
        self.mark_lost_resident_rows()?;
        self.each_changed_piece(false, |io, piece, places| {
            // Rows would pile up in memory for a disk that has failed.
            io.pipeline.check_store()?;
            let words = piece.read(io.pipeline, places, Version::Newest)?;
            io.long_calls.advance(&words)?;
            let stored = io.pipeline.store().map(|store| store.rows(piece.group));
            stored.map_or(Ok(()), |stored| stored.scatter(&moves_of(places), &words, piece.format()))
        })?;
        if self.pipeline.store().is_some() {
            let key_clock = self.put_changed_keys()?;
            let now = current_contents(self.catalog, self.pipeline, self.settings)?;
            let now = Contents { key_clock, position: self.level_position(), ..now };
            self.pipeline.store_mut().map_or(Ok(()), |store| store.commit(now))?;
        }
        self.note_flushed();
        Ok(())
    }

    /// Notes that the tables now equal the store's last flush.
    fn note_flushed(&mut self) {
        self.long_calls.forget_unfinished();
        self.pipeline.store_mut().into_iter().for_each(|store| store.note_flushed());
    }

    /// Calls `visit` with the places of the device and host tables' rows that a flush must write, a piece at a time.
    /// With `to_revert` they are the rows that a revert must read back.
    fn each_changed_piece(
        &mut self,
        to_revert: bool,
        mut visit: impl FnMut(&mut Self, &Piece, &[Place]) -> Result<()>,
    ) -> Result<()> {
        for (group, shape) in self.catalog.groups.iter().enumerate() {
            let (count, most) = (shape.row_count(), piece_rows(shape.format));
            let piece_from = |io: &Self, first: Place| {
                let store = io.pipeline.store();
                store.map(|store| store.changed_places(group, first, count, most, to_revert)).unwrap_or_default()
            };
            let mut places = piece_from(self, Place(0));
            if places.is_empty() {
                continue;
            }
            let piece = Piece::new(self.pipeline, group, places.len(), shape.format)?;
            while let Some(&last) = places.last() {
                self.long_calls.check_interrupt()?;
                places.chunks(piece.room()).try_for_each(|places| visit(self, &piece, places))?;
                places = piece_from(self, last + 1);
            }
        }
        Ok(())
    }

    /// Fills newly built device and host tables with the rows that their store has, and keyed ones with their keys.
    pub fn read_resident_tables(&mut self) -> Result<()> {
        let keys = self.read_stored_keys()?;
        let Some(store) = self.pipeline.store() else { return Ok(()) };
        for entry in self.catalog.entries.iter().filter(|entry| !entry.is_on_disk() && !entry.table.is_keyed()) {
            let mut piece = None;
            let mut write = |ids: &[Key], words: &[u32]| {
                let piece = match &piece {
                    Some(piece) => piece,
                    None => piece.insert(Piece::new(
                        self.pipeline,
                        entry.group,
                        ids.len(),
                        self.pipeline.format(entry.group),
                    )?),
                };
                self.write_table_piece(piece, entry, ids, words).map(drop)
            };
            let number = store.contents().find_table(&entry.table.name)?;
            if store.contents().tables[number].copied_from.is_some() {
                each_unwritten_piece(store.contents(), number, 0..entry.table.rows, &mut write)?;
            }
            self.read_stored(store, &entry.table.name, write)?;
        }
        self.track_from(store.contents().position, Fitting::default(), store.contents().is_converted, Some(keys));
        Ok(())
    }
}
