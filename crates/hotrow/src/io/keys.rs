//! Listing the keys of a keyed table, and what reading and writing its rows adds to that of any table.

use hotrow_backend::{
    Key, Place,
    key_map::KeyRecord,
    records::{ADMITTED_KEY, CHANGED},
};

use super::{Io, Piece};
use crate::{Result, ensure, error, heap};

impl Io<'_> {
    pub fn keys(&mut self, table: &str) -> Result<Vec<i64>> {
        let number = self.catalog.keyed_number_of(table)?;
        self.pipeline.check_usable()?;
        let lists = self.list_keys(|table, record| table == number && record.count == ADMITTED_KEY)?;
        let keys = heap::collect(lists[number].iter().map(|found| found.record.key.0.cast_signed()))?;
        self.pipeline.wait().map(|()| keys)
    }

    #[cfg(feature = "binding")]
    pub fn described_keys(&mut self, table: &str) -> Result<Vec<[i64; 3]>> {
        let number = self.catalog.keyed_number_of(table)?;
        self.pipeline.check_usable()?;
        let (lists, now) = (self.list_keys(|table, _| table == number)?, self.key_clock()?);
        heap::collect(lists[number].iter().map(|found| {
            let KeyRecord { key, count, .. } = found.record;
            [key.0, if count == ADMITTED_KEY { 0 } else { count.into() }, found.record.age_at(now)]
                .map(u64::cast_signed)
        }))
    }

    /// Waits if the table is keyed, and returns the places of one piece of its ids. A key that is not admitted has none.
    pub fn places_of(&mut self, table: &str, ids: &[Key]) -> Result<Vec<Option<Place>>> {
        let entry = self.catalog.entry(table)?;
        if entry.table.is_keyed() {
            self.find_keys(self.catalog.keyed_number_of(table)?, ids, false)
        } else {
            Ok(ids.iter().map(|&id| Some(entry.place_of(id))).collect())
        }
    }

    /// [`Self::places_of`], for ids that must all have a row.
    pub(super) fn places_of_all(&mut self, table: &str, ids: &[Key]) -> Result<Vec<Place>> {
        let missing = |id: &Key| error!(InvalidInput, "table {table:?} has no key {}", id.0.cast_signed());
        self.places_of(table, ids)?.into_iter().zip(ids).map(|(place, id)| place.ok_or_else(|| missing(id))).collect()
    }

    /// Waits, and returns those of a keyed table's `keys` that have no row.
    pub(super) fn keys_without_rows(&mut self, table: &str, keys: &[Key], each: usize) -> Result<Vec<Key>> {
        let mut absent = Vec::new();
        for keys in keys.chunks(each) {
            self.long_calls.check_interrupt()?;
            let places = self.places_of(table, keys)?;
            keys.iter()
                .zip(places)
                .filter(|(_, place)| place.is_none())
                .try_for_each(|(&key, _)| heap::push(&mut absent, key))?;
        }
        Ok(absent)
    }

    /// Makes sure that there is room to write `count` distinct keys of a table, of which so many are `new`.
    pub(super) fn make_room_to_write(&mut self, table: &str, count: usize, new: usize) -> Result<()> {
        let most = self.catalog.entry(table)?.table.key_rules.max_keys.unwrap_or(u64::MAX);
        ensure!(
            count as u64 <= most,
            InvalidInput,
            "{count} keys are given, and `max_keys` of table {table:?} is {most}"
        );
        let mut needed = vec![0; self.catalog.pools().len()];
        needed[self.pool_of(self.catalog.keyed_number_of(table)?)] = new as u64;
        self.pipeline.reserve_keys(needed, 0)
    }

    /// Gives the `absent` ones among a table's distinct `keys` rows of zeros. If the table is then too full, others leave.
    pub(super) fn admit_written_keys(&mut self, table: &str, keys: &[Key], absent: &[Key]) -> Result<()> {
        let (number, entry) = (self.catalog.keyed_number_of(table)?, self.catalog.entry(table)?);
        let evicts = entry.table.key_rules.max_keys.is_some();
        let (now, format) = (self.key_clock()?, self.pipeline.format(entry.group));
        let piece = Piece::new(self.pipeline, entry.group, if evicts { keys.len() } else { absent.len() }, format)?;
        let zeros = heap::zeroed(piece.room() * format.packed_pitch())?;
        for absent in absent.chunks(piece.room()) {
            self.long_calls.check_interrupt()?;
            let records = Vec::from_iter(absent.iter().map(|&key| KeyRecord::new(number, key, now, ADMITTED_KEY)));
            self.add_keys(number, &records, Some((&piece, &zeros[..absent.len() * format.packed_pitch()])))?;
        }
        if !evicts {
            return Ok(());
        }
        // Until they are written, the keys count as trained by the next step, so that none of them is among those that leave.
        for keys in keys.chunks(piece.room()) {
            let places = self.places_of_all(table, keys)?;
            self.edit_records(number, &places, |_, record| record.trained_at = now + 1)?;
        }
        self.pipeline.evict_keys()
    }

    /// Has the next flush commit one piece of a keyed table's rows. With `as_trained`, their keys' age starts again.
    pub(super) fn note_keys_written(&mut self, table: &str, places: &[Place], as_trained: bool) -> Result<()> {
        let now = as_trained.then(|| self.key_clock()).transpose()?;
        self.edit_records(self.catalog.keyed_number_of(table)?, places, |_, record| {
            (record.trained_at, record.state) = (now.unwrap_or(record.trained_at), record.state | CHANGED);
        })
    }
}
