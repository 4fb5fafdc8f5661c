//! The last flush of a store, read as a checkpoint is.

use std::{path::Path, sync::Arc};

use hotrow_backend::{
    Key, Place, Result, RowFormat, Slot,
    records::{ADMITTED_KEY, Move},
};

use super::{
    SavedKeys, WaitingKey,
    holder::{Batch, Holder, NextRows},
};
use crate::{
    Contents,
    disk::{DiskSettings, DiskStore, Flush, Shelf, StoredKey},
};

pub struct Flushed(DiskStore);

impl Flushed {
    pub fn open(path: &Path, flush: Arc<Flush>) -> Result<Self> {
        let contents = flush.contents.clone();
        let settings =
            DiskSettings { contents, overwrite: false, flush: Some(flush), groups: Vec::new(), tuning: <_>::default() };
        DiskStore::open(path, settings).map(Self)
    }

    /// The pool of a keyed table, and its keys that have a row or wait, in ascending order.
    fn keys_of(&self, table: usize) -> Result<(Option<usize>, Vec<StoredKey>)> {
        let contents = self.0.contents();
        let (pool, mut keys) =
            (contents.pools.iter().position(|names| names.contains(&contents.tables[table].name)), Vec::new());
        for shelf in pool.map(Shelf::Keys).into_iter().chain([Shelf::Waiting]) {
            keys.extend(self.0.read_keys(shelf)?.into_iter().filter(|key| key.table == table));
        }
        keys.sort_unstable_by_key(|key| key.key.0.cast_signed());
        if keys.array_windows().any(|[one, next]| one.key == next.key) {
            return Err(crate::files::damaged("it has a key twice"));
        }
        Ok((pool, keys))
    }

    fn keyed_rows(&self, table: usize, format: RowFormat) -> Result<NextRows<'_>> {
        let (pool, keys) = self.keys_of(table)?;
        let mut admitted = keys.into_iter().filter(|key| key.count == ADMITTED_KEY);
        Ok(Box::new(move |batch, most| {
            let (ids, places): (Vec<Key>, Vec<Place>) =
                admitted.by_ref().take(most).map(|key| (key.key, key.place)).unzip();
            let moves = Vec::from_iter((0..).zip(places).map(|(slot, place)| Move { place, slot: Slot(slot), tag: 0 }));
            batch.reset(0, ids.len(), format);
            batch.ids = ids;
            pool.map_or(Ok(()), |pool| self.0.pool_rows(pool).gather(&moves, &mut batch.words, format))
        }))
    }
}

impl Holder for Flushed {
    fn contents(&self) -> &Contents {
        self.0.contents()
    }

    fn is_listed(&self, _: usize) -> bool {
        true
    }

    fn count(&self, table: usize) -> Result<u64> {
        match self.contents().tables[table].is_keyed() {
            true => Ok(self.keys(table)?.ids.len() as u64),
            false => self.0.count_written(table, || Ok(())),
        }
    }

    fn rows(&self, table: usize, format: RowFormat) -> Result<NextRows<'_>> {
        if self.contents().tables[table].is_keyed() {
            return self.keyed_rows(table, format);
        }
        let (stored, words, mut first) = (self.contents().format(table), format.bytes() / 4, Key(0));
        Ok(Box::new(move |batch: &mut Batch, most| {
            let (ids, given) = self.0.read_written(table, first, most)?;
            batch.reset(0, ids.len(), format);
            let rows = batch.words.chunks_mut(format.packed_pitch()).zip(given.chunks(stored.packed_pitch()));
            rows.for_each(|(row, given)| row[..words].copy_from_slice(&given[..words]));
            (first, batch.ids) = (ids.last().map_or(first, |&last| last + 1), ids);
            Ok(())
        }))
    }

    fn keys(&self, table: usize) -> Result<SavedKeys> {
        let (mut saved, now) = (SavedKeys::default(), self.contents().key_clock);
        for StoredKey { key, trained_at, count, .. } in self.keys_of(table)?.1 {
            let age = now.saturating_sub(trained_at).min(hotrow_backend::key_map::KeyRecord::MOST_AGE);
            if count == ADMITTED_KEY {
                saved.ids.push(key.0.cast_signed());
                saved.ages.push(age);
            } else {
                saved.waiting.push(WaitingKey { key, count: count.into(), age });
            }
        }
        Ok(saved)
    }

    fn removed(&self, _: usize) -> Result<Vec<Key>> {
        Ok(Vec::new())
    }
}
