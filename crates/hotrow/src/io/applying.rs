//! Writing staged changes into the tables. Every changed key is first given its place, which no lookup can tell. After that
//! the changes can be queued in any order, with no wait for the device.

use std::{borrow::Cow, ops::Range, path::Path};

use hotrow_backend::{Place, RowFormat, key_map::KeyRecord, records::ADMITTED_KEY};
use hotrow_store::checkpoint::piece_rows;

use super::{Io, Piece, Staged, key_records::RecordPiece, staged::StagedTable};
use crate::{Result, ensure, heap};

/// Where the changes of keyed tables go. It holds until the map of keys is swept, which lookups never do.
#[derive(Default)]
pub struct KeyPlaces {
    /// For each staged table that is keyed, the place of each change. A removed key that the table lacks has none.
    tables: Vec<Vec<Option<Place>>>,
    clock: u64,
}

/// The device memory that writes pass through, which is kept from one to the next.
#[derive(Default)]
pub struct Pieces {
    rows: Option<Piece>,
    records: Option<RecordPiece>,
}

impl Staged {
    /// Ranges of changes that cover all of them, each with its table's position. `most` says how many of a table's make one.
    pub fn parts(&self, most: impl Fn(&StagedTable) -> usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        self.tables.iter().enumerate().flat_map(move |(position, table)| {
            let (count, most) = (table.change_count(), most(table));
            (0..count).step_by(most).map(move |first| (position, first..count.min(first + most)))
        })
    }

    /// [`Self::parts`], as large as pieces are.
    pub fn pieces(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        self.parts(|table| piece_rows(table.format))
    }
}

impl Io<'_> {
    pub fn load_changes(&mut self, path: &Path) -> Result<()> {
        let loaded = self.logged(format!("loading changes from {}", path.display()), |io| {
            let staged = io.change_target()?.read(path, io.long_calls)?;
            let keys = io.make_room_for_changes(&staged)?;
            io.as_whole(|io| {
                let pieces = &mut Pieces::default();
                staged.pieces().try_for_each(|part| io.write_staged(&staged, &keys, [part], pieces))?;
                io.end_changes(&staged)
            })?;
            Ok(staged.bytes)
        });
        loaded.map_err(|error| error.during(format_args!("cannot load changes from {}", path.display())))
    }

    /// Whether the changes add, remove or rewrite any key.
    pub fn changes_keys(&self, staged: &Staged) -> bool {
        staged.tables.iter().any(|table| self.catalog.keyed_number_of(&table.name).is_ok())
    }

    /// Fails now if the changes would for a lack of room. It changes nothing that a user can see.
    pub fn make_room_for_changes(&mut self, staged: &Staged) -> Result<KeyPlaces> {
        self.pipeline.settle()?;
        self.pipeline.check_store()?;
        self.check_working_memory(0, true)?;
        if !self.changes_keys(staged) {
            return Ok(KeyPlaces::default());
        }
        // This also counts the keys that have expired, before some of their records are written over.
        let census = self.catalog.has_key_rules().then(|| self.pipeline.census(false)).transpose()?;
        let (mut needed, mut tables) = (vec![0; self.catalog.pools().len()], vec![Vec::new(); staged.tables.len()]);
        for (table, places) in staged.tables.iter().zip(&mut tables) {
            let (name, each) = (&table.name, piece_rows(table.format));
            let Ok(number) = self.catalog.keyed_number_of(name) else { continue };
            heap::reserve(places, table.change_count())?;
            for keys in table.ids.chunks(each).chain(table.removed.chunks(each)) {
                self.long_calls.check_interrupt()?;
                places.extend(self.places_of(name, keys)?);
            }
            let (written, removed) = places.split_at(table.ids.len());
            let new = written.iter().filter(|place| place.is_none()).count() as u64;
            if let Some((most, census)) = self.catalog.entry(name)?.table.key_rules.max_keys.zip(census.as_ref()) {
                let count = census.tables[number].keys + new - removed.iter().flatten().count() as u64;
                ensure!(
                    count <= most,
                    InvalidInput,
                    "table {name:?} would have {count} keys, and its `max_keys` is {most}"
                );
            }
            needed[self.pool_of(number)] += new;
        }
        if needed.iter().any(|&keys| keys > 0) {
            self.pipeline.reserve_keys(needed, 0)?;
            staged.tables.iter().zip(&mut tables).try_for_each(|(table, places)| self.place_new_keys(table, places))?;
        }
        Ok(KeyPlaces { tables, clock: self.key_clock()? })
    }

    /// Fills in the `places` of a table's written keys that have none.
    fn place_new_keys(&mut self, table: &StagedTable, places: &mut [Option<Place>]) -> Result<()> {
        let Ok(number) = self.catalog.keyed_number_of(&table.name) else { return Ok(()) };
        let mut new = Vec::new();
        (0..table.ids.len()).filter(|&row| places[row].is_none()).try_for_each(|row| heap::push(&mut new, row))?;
        let group = self.catalog.entry(&table.name)?.group;
        let (format, kept) = (self.pipeline.format(group), &mut None);
        for rows in new.chunks(piece_rows(format)) {
            self.long_calls.check_interrupt()?;
            let taken = self.take_places(number, &Vec::from_iter(rows.iter().map(|&row| table.ids[row])))?;
            // A place may still have the optimizer state of its last key.
            if format.state > 0 {
                self.queue_rows(group, format, &taken, &heap::zeroed(rows.len() * format.packed_pitch())?, kept)?;
                self.pipeline.launcher().wait_idle()?;
            }
            rows.iter().zip(taken).for_each(|(&row, place)| places[row] = Some(place));
        }
        Ok(())
    }

    /// Waits, writes some distinct `parts` of the changes to one group, and waits.
    pub fn write_staged(
        &mut self,
        staged: &Staged,
        keys: &KeyPlaces,
        parts: impl IntoIterator<Item = (usize, Range<usize>)>,
        pieces: &mut Pieces,
    ) -> Result<()> {
        self.pipeline.settle()?;
        self.queue_staged(staged, keys, parts, pieces)?;
        // Uploads would otherwise queue up without bound.
        self.pipeline.launcher().wait_idle()
    }

    /// [`Self::write_staged`] with no wait. The pipeline must have settled, and have run only lookups in place since.
    pub fn queue_staged(
        &mut self,
        staged: &Staged,
        keys: &KeyPlaces,
        parts: impl IntoIterator<Item = (usize, Range<usize>)>,
        pieces: &mut Pieces,
    ) -> Result<()> {
        let (mut group, mut places, mut words) = (0, Vec::new(), Cow::Borrowed(&[][..]));
        let (mut record_places, mut records) = (Vec::new(), Vec::new());
        for (position, changes) in parts {
            let table = &staged.tables[position];
            let rows = changes.start.min(table.ids.len())..changes.end.min(table.ids.len());
            let entry = &self.catalog.entries[table.number];
            group = entry.group;
            match words.is_empty() {
                true => words = table.words_of(rows.clone()).into(),
                false => words.to_mut().extend(table.words_of(rows.clone())),
            }
            let Some(number) = table.number.checked_sub(self.catalog.first_keyed()) else {
                places.extend(table.ids[rows].iter().map(|&id| entry.place_of(id)));
                continue;
            };
            places.extend(keys.tables[position][rows].iter().flatten());
            for (change, place) in changes.filter_map(|change| Some((change, keys.tables[position][change]?))) {
                let count = if change < table.ids.len() { ADMITTED_KEY } else { 0 };
                record_places.push(place);
                records.push(KeyRecord::new(number, table.id_of(change), keys.clock, count));
            }
        }
        self.long_calls.advance(&words)?;
        self.pipeline.note_change();
        if !places.is_empty() {
            self.queue_rows(group, self.pipeline.format(group).without_state(), &places, &words, &mut pieces.rows)?;
            self.note_written(group, &places);
        }
        if records.is_empty() {
            return Ok(());
        }
        // A key is admitted only after its row has been queued, in case that fails.
        let room = records.len().next_power_of_two().min(self.pipeline.keys_mut()?.map.record_count() as usize);
        let fits = pieces.records.take().filter(|piece| piece.room() >= room);
        let piece = pieces.records.insert(fits.map_or_else(|| RecordPiece::new(self.pipeline.launcher(), room), Ok)?);
        piece.queue_write(self.pipeline, group - self.catalog.first_pool(), &record_places, &records)
    }

    /// Queues the write of packed rows to distinct places of a group. `kept` has a piece of this `format`, if any.
    fn queue_rows(
        &mut self,
        group: usize,
        format: RowFormat,
        places: &[Place],
        words: &[u32],
        kept: &mut Option<Piece>,
    ) -> Result<()> {
        let room = places.len().next_power_of_two().min(piece_rows(format));
        let fits = kept.take().filter(|piece| piece.group == group && piece.room() >= room);
        let piece = kept.insert(fits.map_or_else(|| Piece::new(self.pipeline, group, room, format), Ok)?);
        for (places, words) in places.chunks(piece.room()).zip(words.chunks(piece.room() * format.packed_pitch())) {
            // Rows would pile up in memory for a disk that has failed.
            self.pipeline.check_store()?;
            piece.queue_write(self.pipeline, places, words)?;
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
