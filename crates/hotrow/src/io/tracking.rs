//! Keeping track of what changes after a checkpoint, and writing that to a change file.

use std::path::Path;

use hotrow_backend::{Key, Place, records::ADMITTED_KEY};
use hotrow_store::{
    Position,
    checkpoint::{Fitting, Listing, Saved, Sequence, Sink, Writer, piece_rows},
};

use super::{Io, Piece, Version, current_contents};
use crate::{
    Result, ensure, error, heap,
    home::{ChangedRows, Changes, Owned, SavedPool},
};

/// What has happened to the keyed tables since the last file.
#[derive(Default)]
struct KeyChanges {
    now: u64,
    /// Each pool's rows that have another key than they had, or have been trained or written.
    pools: Vec<Vec<(Place, Option<Owned>)>>,
    /// Each table's keys that no longer have the row that they had.
    displaced: Vec<Vec<Key>>,
}

/// One table's part of a change file.
#[derive(Default)]
struct TableChanges {
    /// In ascending order of the keys as `i64`.
    rows: Vec<(Key, Place)>,
    removed: Vec<Key>,
}

impl Io<'_> {
    /// The position of the last file, if the weights and keys are still exactly as it has them.
    pub fn level_position(&self) -> Option<Position> {
        let changes = self.pipeline.changes.as_ref().filter(|changes| changes.is_level && changes.rows.is_some());
        changes.map(|changes| changes.position)
    }

    /// Notes that the tables are now as the file at `position` has them, or stand for those if they are `converted`. They must
    /// have its number of `keys`, some of which their own rules may have dropped. No row of a disk table may be dirty in the
    /// cache. If there is no memory for tracking, the file is still good, so only a later change file fails.
    pub fn track_from(&mut self, position: Option<Position>, fitting: Fitting, converted: bool, keys: Option<u64>) {
        self.stop_tracking();
        let Some(position) = position else { return };
        let (is_exact, has_rules) = (!converted && !self.pipeline.is_served, self.catalog.has_key_rules());
        match (is_exact || has_rules && keys.is_some()).then(|| self.start_rows()).transpose() {
            Ok(Some((_, admitted))) if keys.is_some_and(|keys| keys != admitted) => {}
            Ok(started) => {
                let started = started.filter(|_| is_exact);
                self.track_disk_rows(started.is_some());
                let rows = started.map(|(rows, _)| rows);
                self.pipeline.changes = Some(Changes { position, fitting, is_level: true, rows });
            }
            Err(error) => tracing::warn!("the tables' changes are not being tracked: {error}"),
        }
    }

    /// For a change to all of some table's rows. The next change file then needs a checkpoint first.
    pub fn stop_tracking(&mut self) {
        self.pipeline.changes = None;
        self.track_disk_rows(false);
    }

    fn track_disk_rows(&self, is_tracked: bool) {
        for group in (0..self.catalog.first_pool()).filter(|&group| self.catalog.is_on_disk(group)) {
            self.pipeline.store().into_iter().for_each(|store| store.rows(group).track_changes(is_tracked));
        }
    }

    /// Returns no changes, and how many keys have a row.
    fn start_rows(&mut self) -> Result<(ChangedRows, u64)> {
        let mut rows = ChangedRows::new(self.pipeline.launcher(), self.catalog, self.settings.optimizer().is_ok())?;
        let mut admitted = 0;
        rows.key_clock = self.each_pool_row(&mut rows, |(_, saved), place, key, _| {
            admitted += u64::from(key.is_some());
            saved.set(place, key);
            Ok(())
        })?;
        Ok((rows, admitted))
    }

    /// Calls `visit` for each row of each pool: with the pool's number and saved keys, the row's place, the key that has the
    /// row now, and when that was last trained. Returns the keys' clock.
    fn each_pool_row(
        &mut self,
        rows: &mut ChangedRows,
        mut visit: impl FnMut((usize, &mut SavedPool), Place, Option<Owned>, u64) -> Result<()>,
    ) -> Result<u64> {
        if rows.pools.is_empty() {
            return Ok(0);
        }
        let (map, now) = (self.pipeline.keys()?.map.clone(), self.key_clock()?);
        for (pool, saved) in rows.pools.iter_mut().enumerate() {
            saved.grow_to((map.pools[pool + 1] - map.pools[pool]) as usize)?;
            self.each_record_piece(pool, |_, first, records| {
                for (record, place) in records.iter().zip((first.0..).map(Place)) {
                    let table =
                        record.table().filter(|&table| record.count_at(&map.tables[table], now) == ADMITTED_KEY);
                    visit((pool, saved), place, table.map(|table| (table, record.key)), record.trained_at)?;
                }
                Ok(false)
            })?;
        }
        Ok(now)
    }

    pub fn save_changes(&mut self, path: &Path) -> Result<()> {
        let saved = self.logged(format!("saving changes to {}", path.display()), |io| io.write_changes(path));
        saved.map_err(|error| error.during(format_args!("cannot save changes to {}", path.display())))?;
        self.pipeline.wait()
    }

    /// Returns the bytes of the file.
    fn write_changes(&mut self, path: &Path) -> Result<u64> {
        let is_checkpoint = Saved::open(path).is_ok_and(|saved| saved.follows.is_none());
        ensure!(!is_checkpoint, InvalidInput, "a checkpoint is there, which it would replace");
        self.pipeline.settle()?;
        self.long_calls.check_none_unfinished()?;
        self.check_working_memory(0, self.catalog.has_disk_tables())?;
        if self.catalog.has_disk_tables() {
            self.pipeline.drain_despite_failure()?;
        }
        let untracked = || {
            let cause = "they have saved or loaded none, or have since been replaced by other means";
            error!(InvalidInput, "these tables have no checkpoint for the changes to follow: {cause}; save one first")
        };
        let changes = self.pipeline.changes.as_mut().ok_or_else(untracked)?;
        let refusal = || {
            let cause =
                "they differ from their last checkpoint in precision, names, rows or pooling, or are a reader's";
            error!(
                InvalidInput,
                "a server of that checkpoint would not be level with these tables: {cause}; save one first"
            )
        };
        let (last, mut rows) = (changes.position, changes.rows.take().ok_or_else(refusal)?);
        let written = self.write_changed_rows(path, last, &mut rows);
        let changes = self.pipeline.changes.as_mut().ok_or_else(untracked)?;
        changes.rows = Some(rows);
        (changes.position, changes.is_level) = (written?, true);
        self.track_disk_rows(true);
        // A store that reopened at an earlier position would fork the run.
        self.pipeline.note_change();
        Ok(path.metadata().map_or(0, |file| file.len()))
    }

    /// Clears `rows` once the file is whole.
    fn write_changed_rows(&mut self, path: &Path, last: Position, rows: &mut ChangedRows) -> Result<Position> {
        let contents = current_contents(self.catalog, self.pipeline, self.settings)?.for_serving(None)?;
        let keys = self.key_changes(rows)?;
        let mut tables = self.table_changes(rows, &keys)?;
        let mut take = |name: &str| Ok(std::mem::take(&mut tables[self.catalog.number_of(name)?]));
        let tables = contents.tables.iter().map(|table| take(&table.name)).collect::<Result<Vec<_>>>()?;
        let listed = Vec::from_iter(contents.tables.iter().zip(&tables).map(|(table, own)| match table.is_keyed() {
            true => Listing::ChangedKeys { written: own.rows.len() as u64, removed: own.removed.len() as u64 },
            false => Listing::Written(own.rows.len() as u64),
        }));
        let mut writer = Writer::create(path, &contents, &listed, Sequence::Follows(last))?;
        self.long_calls.expect(writer.bytes_left());
        for (number, TableChanges { rows, removed }) in tables.iter().enumerate() {
            (!removed.is_empty()).then(|| writer.append_removed(&contents, number, removed)).transpose()?;
            if rows.is_empty() {
                continue;
            }
            let (group, format) = (self.catalog.entry(&contents.tables[number].name)?.group, contents.format(number));
            let piece = Piece::new(self.pipeline, group, rows.len().min(piece_rows(format)), format)?;
            for rows in rows.chunks(piece.room()) {
                let (ids, places): (Vec<_>, Vec<_>) = rows.iter().copied().unzip();
                let words = piece.read(self.pipeline, &places, Version::Newest)?;
                self.long_calls.advance(&words)?;
                writer.append(&contents, number, Some(&ids), &words)?;
            }
        }
        let position = writer.finish()?;
        rows.marks.iter_mut().flatten().for_each(|marks| marks.clear());
        for (saved, changed) in rows.pools.iter_mut().zip(keys.pools) {
            changed.into_iter().for_each(|(place, key)| saved.set(place, key));
        }
        rows.key_clock = keys.now;
        Ok(position)
    }

    fn key_changes(&mut self, rows: &mut ChangedRows) -> Result<KeyChanges> {
        let (since, mut found) = (rows.key_clock, KeyChanges::default());
        found.pools.resize(rows.pools.len(), Vec::new());
        found.displaced.resize(self.catalog.keyed_entries().len(), Vec::new());
        found.now = self.each_pool_row(rows, |(pool, saved), place, key, trained_at| {
            let (before, is_written) = saved.get(place);
            if let Some((table, before)) = before.filter(|&before| Some(before) != key) {
                heap::push(&mut found.displaced[table], before)?;
            }
            let is_changed = key != before || is_written || key.is_some() && trained_at > since;
            if is_changed { heap::push(&mut found.pools[pool], (place, key)) } else { Ok(()) }
        })?;
        Ok(found)
    }

    /// The changes of each of the catalog's tables.
    fn table_changes(&mut self, rows: &mut ChangedRows, keys: &KeyChanges) -> Result<Vec<TableChanges>> {
        let (entries, mut tables) = (&self.catalog.entries, Vec::new());
        tables.resize_with(entries.len(), TableChanges::default);
        for (group, shape) in self.catalog.groups[..self.catalog.first_pool()].iter().enumerate() {
            let mut table = shape.tables.start;
            let add = |place: Place| {
                table += entries[table..].iter().take_while(|entry| entry.places.end <= place).count();
                heap::push(&mut tables[table].rows, (Key(place - entries[table].places.start), place))
            };
            match (&mut rows.marks[group], self.pipeline.store()) {
                (Some(marks), _) => {
                    marks.collect(self.pipeline.launcher())?;
                    marks.places_from(Place(0)).try_for_each(add)
                }
                (None, Some(store)) => store.rows(group).changed()?.into_iter().try_for_each(add),
                (None, None) => Ok(()),
            }?;
        }
        let keyed = &mut tables[entries.len() - keys.displaced.len()..];
        for (place, (table, key)) in keys.pools.iter().flatten().filter_map(|&(place, key)| Some((place, key?))) {
            heap::push(&mut keyed[table].rows, (key, place))?;
        }
        let order = |key: &Key| key.0.cast_signed();
        for (TableChanges { rows, removed }, displaced) in keyed.iter_mut().zip(&keys.displaced) {
            rows.sort_unstable_by_key(|(key, _)| order(key));
            // A key that has gone and come back has another row.
            let is_gone = |key: &&Key| rows.binary_search_by_key(&order(key), |(key, _)| order(key)).is_err();
            displaced.iter().filter(is_gone).try_for_each(|&key| heap::push(removed, key))?;
            removed.sort_unstable_by_key(order);
        }
        Ok(tables)
    }
}
