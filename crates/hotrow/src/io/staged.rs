//! Applying a change file. All of it is read, checked and converted in host memory first, so that nothing in the file can stop
//! it part way.

use std::{collections::BTreeMap, ops::Range, path::Path};

use hotrow_backend::{Key, Place, RowFormat};
use hotrow_store::{
    Contents, Position,
    checkpoint::{Fitting, Reader, Saved, piece_rows},
};

use super::{Io, LongCalls, Piece};
use crate::{Result, ensure, error, heap};

/// What a change file must fit. It needs nothing more of the tables while it is read.
pub struct Target {
    contents: Contents,
    pub position: Option<Position>,
    fitting: Fitting,
}

/// A change file's rows, in the precision of the tables.
pub struct Staged {
    pub position: Position,
    pub steps: u64,
    /// The size of the file.
    pub bytes: u64,
    fitting: Fitting,
    /// Only those that have changes.
    pub tables: Vec<StagedTable>,
}

pub struct StagedTable {
    pub name: String,
    pub format: RowFormat,
    /// In ascending order as `i64`, as `removed` is.
    pub ids: Vec<Key>,
    /// The packed weights of each of `ids`.
    pub words: Vec<u32>,
    pub removed: Vec<Key>,
}

fn has(keys: &[Key], key: &Key) -> bool {
    keys.binary_search_by_key(&key.0.cast_signed(), |key| key.0.cast_signed()).is_ok()
}

impl Staged {
    /// The changes of consecutive files, as those of one. There must be at least one.
    pub fn joined(mut files: Vec<Self>) -> Result<Self> {
        let (bytes, mut parts) = (files.iter().map(|file| file.bytes).sum(), BTreeMap::<_, Vec<_>>::new());
        for table in files.iter_mut().rev().flat_map(|file| file.tables.drain(..)) {
            parts.entry(table.name.clone()).or_default().push(table);
        }
        let last = files.pop().ok_or_else(|| error!(InvalidInput, "there is no change file"))?;
        Ok(Self { bytes, tables: parts.into_values().map(StagedTable::joined).collect::<Result<_>>()?, ..last })
    }
}

impl StagedTable {
    /// One table's changes, the newest first, as one.
    fn joined(mut parts: Vec<Self>) -> Result<Self> {
        if parts.len() == 1 {
            return Ok(parts.swap_remove(0));
        }
        let (mut joined, mut changes) = (parts[0].emptied(), Vec::new());
        for (age, part) in parts.iter().enumerate() {
            let rows = part.ids.iter().zip((0..).map(Some)).chain(part.removed.iter().map(|key| (key, None)));
            rows.into_iter().try_for_each(|(id, row)| heap::push(&mut changes, (id.0.cast_signed(), age, row)))?;
        }
        changes.sort_unstable();
        changes.dedup_by_key(|&mut (id, ..)| id);
        heap::reserve(&mut joined.words, changes.len() * joined.format.packed_pitch())?;
        for (id, age, row) in changes {
            let list = if row.is_some() { &mut joined.ids } else { &mut joined.removed };
            heap::push(list, Key(id.cast_unsigned()))?;
            joined.words.extend(row.map_or(&[][..], |row| parts[age].words_of(row..row + 1)));
        }
        Ok(joined)
    }

    /// A copy with no rows and no removed keys.
    pub fn emptied(&self) -> Self {
        Self { name: self.name.clone(), format: self.format, ids: Vec::new(), words: Vec::new(), removed: Vec::new() }
    }

    pub fn words_of(&self, rows: Range<usize>) -> &[u32] {
        &self.words[rows.start * self.format.packed_pitch()..rows.end * self.format.packed_pitch()]
    }
}

impl Target {
    /// Reads the next file, and from then on awaits the one after it.
    pub fn read(&mut self, path: &Path, long_calls: &LongCalls) -> Result<Staged> {
        let saved = Saved::open(path)?;
        saved.follows.map_or(Ok(()), |follows| Position::check_is_next(self.position, follows))?;
        let (position, bytes) = (saved.position.unwrap_or_default(), saved.bytes);
        let (reader, mut tables) = (Reader::of_changes(saved, &self.contents, &self.fitting)?, Vec::new());
        for (number, layout) in reader.contents().tables.iter().enumerate() {
            let (format, mut ids, mut words) = (reader.contents().format(number), Vec::new(), Vec::new());
            reader.read(number, |given_ids, given| {
                if ids.is_empty() {
                    // Only now is the count known to agree with the size of the file.
                    let count = reader.count(number)? as usize;
                    heap::reserve(&mut ids, count).and(heap::reserve(&mut words, count * format.packed_pitch()))?;
                }
                ids.extend(given_ids);
                words.extend(given);
                long_calls.advance(given)
            })?;
            let mut removed = reader.read_removed(number)?;
            // One shard may remove a key that another now has.
            removed.retain(|key| !has(&ids, key));
            tables.push(StagedTable { name: layout.name.clone(), format, ids, words, removed });
        }
        tables.retain(|table| !table.ids.is_empty() || !table.removed.is_empty());
        self.position = Some(position);
        Ok(Staged { position, steps: reader.contents().steps, bytes, fitting: self.fitting.clone(), tables })
    }
}

impl Io<'_> {
    pub fn load_changes(&mut self, path: &Path) -> Result<()> {
        let loaded = self.logged(format!("loading changes from {}", path.display()), |io| {
            let staged = io.change_target()?.read(path, io.long_calls)?;
            io.make_room_for_changes(&staged)?;
            io.as_whole(|io| {
                let mut piece = None;
                for table in &staged.tables {
                    io.remove_keys(table, 0..table.removed.len())?;
                    io.write_staged(table, 0..table.ids.len(), &mut piece)?;
                }
                io.end_changes(&staged)
            })?;
            Ok(staged.bytes)
        });
        loaded.map_err(|error| error.during(format_args!("cannot load changes from {}", path.display())))
    }

    pub fn change_target(&mut self) -> Result<Target> {
        self.pipeline.check_usable()?;
        let changes = self.pipeline.changes.as_ref();
        ensure!(
            changes.is_none_or(|changes| changes.is_level),
            InvalidInput,
            "these tables have been trained or written since their last checkpoint or change file"
        );
        let (position, fitting) = changes.map(|changes| (changes.position, changes.fitting.clone())).unzip();
        Ok(Target { contents: self.settings.contents(self.catalog), position, fitting: fitting.unwrap_or_default() })
    }

    /// Whether the changes add, remove or rewrite any key.
    pub fn changes_keys(&self, staged: &Staged) -> bool {
        staged.tables.iter().any(|table| self.catalog.keyed_number_of(&table.name).is_ok())
    }

    /// Fails now if the changes would for a lack of room. It changes nothing that a user can see.
    pub fn make_room_for_changes(&mut self, staged: &Staged) -> Result<()> {
        self.pipeline.settle()?;
        self.pipeline.check_store()?;
        self.check_working_memory(0, true)?;
        let mut needed = vec![0; self.catalog.pools().len()];
        for table in &staged.tables {
            let Ok(number) = self.catalog.keyed_number_of(&table.name) else { continue };
            let new = self.keys_without_rows(&table.name, &table.ids, piece_rows(table.format))?;
            if let Some(most) = self.catalog.entry(&table.name)?.table.key_rules.max_keys {
                let absent = self.keys_without_rows(&table.name, &table.removed, piece_rows(table.format))?;
                let present = self.pipeline.census(false)?.tables[number].keys;
                let (count, name) =
                    (present + new.len() as u64 - (table.removed.len() - absent.len()) as u64, &table.name);
                ensure!(
                    count <= most,
                    InvalidInput,
                    "table {name:?} would have {count} keys, and its `max_keys` is {most}"
                );
            }
            needed[self.pool_of(number)] += new.len() as u64;
        }
        if needed.iter().any(|&keys| keys > 0) { self.pipeline.reserve_keys(needed, 0) } else { Ok(()) }
    }

    /// Removes some of a table's removed keys, of those that it has.
    pub fn remove_keys(&mut self, table: &StagedTable, keys: Range<usize>) -> Result<()> {
        for keys in table.removed[keys].chunks(piece_rows(table.format)) {
            self.pipeline.settle()?;
            let places = Vec::from_iter(self.places_of(&table.name, keys)?.into_iter().flatten());
            if !places.is_empty() {
                self.pipeline.note_change();
                self.edit_records(self.catalog.keyed_number_of(&table.name)?, &places, |_, record| record.forget())?;
            }
        }
        Ok(())
    }

    /// Writes some of a table's rows. `kept` has the piece that they pass through, from one call to the next.
    pub fn write_staged(&mut self, table: &StagedTable, rows: Range<usize>, kept: &mut Option<Piece>) -> Result<()> {
        let (entry, ids, words) = (self.catalog.entry(&table.name)?, &table.ids[rows.clone()], table.words_of(rows));
        let (pitch, each) = (table.format.packed_pitch(), ids.len().min(piece_rows(table.format)));
        if ids.is_empty() {
            return Ok(());
        }
        if entry.table.is_keyed() {
            let chosen = self.choose(&table.name, ids.iter().map(|id| id.0))?.without_state();
            let copy = |position, row: &mut [u32]| row.copy_from_slice(&words[position * pitch..][..row.len()]);
            return self.write_words(&chosen, "weights", copy);
        }
        self.pipeline.settle()?;
        for (ids, words) in ids.chunks(each).zip(words.chunks(each * pitch)) {
            self.long_calls.advance(words)?;
            self.queue_rows(entry.group, &Vec::from_iter(ids.iter().map(|&id| entry.place_of(id))), words, kept)?;
            // Uploads would otherwise queue up without bound.
            self.pipeline.launcher().wait_idle()?;
        }
        Ok(())
    }

    /// Queues the write of packed weights to distinct places of a group that is no pool. The pipeline must have settled, and
    /// have run only lookups in place since. `kept` is as for [`Self::write_staged`].
    pub fn queue_rows(
        &mut self,
        group: usize,
        places: &[Place],
        words: &[u32],
        kept: &mut Option<Piece>,
    ) -> Result<()> {
        let format = self.pipeline.format(group).without_state();
        let room = places.len().next_power_of_two().min(piece_rows(format));
        let fits = kept.take().filter(|piece| piece.group == group && piece.room() >= room);
        let piece = kept.insert(fits.map_or_else(|| Piece::new(self.pipeline, group, room, format), Ok)?);
        for (places, words) in places.chunks(piece.room()).zip(words.chunks(piece.room() * format.packed_pitch())) {
            // Rows would pile up in memory for a disk that has failed.
            self.pipeline.check_store()?;
            piece.queue_write(self.pipeline, places, words)?;
            self.note_written(group, places);
        }
        Ok(())
    }

    /// Notes that all the changes have been written.
    pub fn end_changes(&mut self, staged: &Staged) -> Result<()> {
        self.pipeline.note_change();
        self.pipeline.set_steps(staged.steps)?;
        self.pipeline.launcher().wait_idle()?;
        let is_converted = self.pipeline.changes.as_ref().is_none_or(|changes| changes.rows.is_none());
        self.track_from(Some(staged.position), staged.fitting.clone(), is_converted, None);
        Ok(())
    }
}
