//! The keyed tables' part of a store. It keeps each pool's rows and records by their places, so a flush writes only what has
//! changed, and the space of a key that has gone is used again.

use hotrow_backend::{
    Key, Place,
    key_map::KeyRecord,
    records::{ADMITTED_KEY, CHANGED},
};
use hotrow_store::{
    checkpoint::piece_rows,
    disk::{Shelf, StoredKey},
};

use super::{Io, Piece, Version};
use crate::{
    Result, error,
    heap::zeroed,
    home::{Store, moves_of},
};

impl Io<'_> {
    fn store(&self) -> Result<&Store> {
        self.pipeline.store().ok_or_else(|| error!(InvalidInput, "these tables have no `store`"))
    }

    /// The shelves of a pool's records and, unless it has none, of its rows.
    fn shelves_of(&self, pool: usize) -> Result<(Shelf, Option<Shelf>)> {
        let stored = self.store()?.pool_of_group(self.catalog.first_pool() + pool);
        Ok((stored.map_or(Shelf::Waiting, Shelf::Keys), stored.map(Shelf::Rows)))
    }

    /// Gives the store the records that have changed, with their rows if those are in memory. Returns the map's clock.
    pub(super) fn put_changed_keys(&mut self) -> Result<u64> {
        if self.catalog.pools().is_empty() {
            return Ok(0);
        }
        // A key that has expired must be stored as gone, or a longer `expire_after` would bring it back.
        let now = self.pipeline.census(false)?.now;
        let in_store =
            self.catalog.keyed_entries().iter().map(|entry| self.store()?.contents().find_table(&entry.table.name));
        let in_store = in_store.collect::<Result<Vec<_>>>()?;
        for pool in 0..=self.catalog.pools().len() {
            let (group, (keys_shelf, rows_shelf)) = (self.catalog.first_pool() + pool, self.shelves_of(pool)?);
            let rows_shelf = rows_shelf.filter(|_| !self.catalog.is_on_disk(group));
            // What the store has lost to damage is written again.
            let shelves = Vec::from_iter(
                [keys_shelf]
                    .into_iter()
                    .chain(rows_shelf)
                    .map(|shelf| self.store().map(|store| store.position_of(shelf))),
            );
            let shelves = shelves.into_iter().collect::<Result<Vec<_>>>()?;
            let lost = shelves.iter().map(|&shelf| self.store()?.lost(shelf)).collect::<Result<Vec<_>>>()?.concat();
            let mut piece = None;
            self.each_record_piece(pool, |io, first, records| {
                io.long_calls.check_interrupt()?;
                let is_due = |(record, place): &(&mut KeyRecord, Place)| {
                    record.state & CHANGED != 0 || lost.iter().any(|lost| lost.contains(&place.0))
                };
                let mut changed = Vec::from_iter(records.iter_mut().zip((first.0..).map(Place)).filter(is_due));
                let admitted =
                    changed.iter().filter(|(record, _)| record.count == ADMITTED_KEY && rows_shelf.is_some());
                io.put_rows(group, &mut piece, &Vec::from_iter(admitted.map(|&(_, place)| place)))?;
                io.pipeline.check_store()?;
                io.store()?.put_keys(
                    keys_shelf,
                    changed.iter().map(|(record, place)| {
                        let table = record.table().map_or(0, |table| in_store[table]);
                        StoredKey {
                            place: *place,
                            table,
                            key: record.key,
                            trained_at: record.trained_at,
                            count: record.count,
                        }
                    }),
                )?;
                changed.iter_mut().for_each(|(record, _)| record.state &= !CHANGED);
                Ok(!changed.is_empty())
            })?;
            for store in self.pipeline.store_mut().filter(|_| !lost.is_empty()).into_iter() {
                shelves.iter().try_for_each(|&shelf| store.reset_lost(shelf))?;
            }
        }
        Ok(now)
    }

    fn put_rows(&mut self, group: usize, piece: &mut Option<Piece>, places: &[Place]) -> Result<()> {
        if places.is_empty() {
            return Ok(());
        }
        let format = self.pipeline.format(group);
        let wanted = places.len().min(piece_rows(format));
        let kept = piece.take().filter(|piece| piece.room() >= wanted);
        let piece = piece.insert(kept.map_or_else(|| Piece::new(self.pipeline, group, wanted, format), Ok)?);
        places.chunks(piece.room()).try_for_each(|places| {
            // Rows would pile up in memory for a disk that has failed.
            self.pipeline.check_store()?;
            self.store()?.rows(group).scatter(
                &moves_of(places),
                &piece.read(self.pipeline, places, Version::Newest)?,
                format,
            )
        })
    }

    /// Replaces all the keys with those of a store that has just been opened or reverted. No batch may be in flight, and
    /// the cache must be empty. Returns how many keys have a row in the store.
    pub(super) fn read_stored_keys(&mut self) -> Result<u64> {
        if self.catalog.pools().is_empty() || self.pipeline.store().is_none() {
            return Ok(0);
        }
        let (store, pools) = (self.store()?, self.catalog.pools().len());
        let among_keyed = Vec::from_iter(
            store.contents().tables.iter().map(|table| self.catalog.keyed_number_of(&table.name).unwrap_or(0)),
        );
        let record_of = |key: &StoredKey| KeyRecord::new(among_keyed[key.table], key.key, key.trained_at, key.count);
        let stored = (0..=pools).map(|pool| store.read_keys(self.shelves_of(pool)?.0)).collect::<Result<Vec<_>>>()?;
        let (clock, left_over) = (store.contents().key_clock, store.left_over_pools());
        let ends = stored.iter().map(|keys| keys.last().map_or(0, |last| last.place.0 + 1));
        self.pipeline.grow_pools_to_hold(&Vec::from_iter(ends))?;

        self.pipeline.census(false)?;
        self.set_key_clock(clock)?;
        for (pool, keys) in stored.iter().enumerate() {
            let mut rest = keys.iter().peekable();
            self.each_record_piece(pool, |io, first, records| {
                records.fill(KeyRecord::default());
                while let Some(key) = rest.next_if(|key| key.place < first + records.len() as u64) {
                    let record = record_of(key);
                    records[(key.place - first) as usize] = KeyRecord { state: record.state & !CHANGED, ..record };
                }
                io.long_calls.check_interrupt().map(|()| true)
            })?;
            let group = self.catalog.first_pool() + pool;
            if let Some(stored_pool) = self.store()?.pool_of_group(group).filter(|_| !self.catalog.is_on_disk(group)) {
                self.each_stored_piece(stored_pool, group, keys, |io, piece, keys, words| {
                    piece.write(io.pipeline, &Vec::from_iter(keys.iter().map(|key| key.place)), words)
                })?;
            }
        }
        self.pipeline.census(true)?;
        let count_of = |keys: &Vec<StoredKey>| keys.iter().filter(|key| key.count == ADMITTED_KEY).count() as u64;
        let mut admitted = stored.into_iter().map(|keys| count_of(&keys)).sum();

        // These pools' tables no longer share their placement in the same way, so their keys get new places.
        for pool in left_over {
            let mut keys = self.store()?.read_keys(Shelf::Keys(pool))?;
            admitted += count_of(&keys);
            keys.sort_unstable_by_key(|key| (key.table, key.place));
            for keys in keys.chunk_by(|one, next| one.table == next.table) {
                let table = among_keyed[keys[0].table];
                let group = self.catalog.keyed_entries()[table].group;
                let mut needed = vec![0; pools];
                needed[self.pool_of(table)] = keys.len() as u64;
                self.pipeline.reserve_keys(needed, 0)?;
                self.each_stored_piece(pool, group, keys, |io, piece, keys, words| {
                    io.add_keys(table, &Vec::from_iter(keys.iter().map(record_of)), Some((piece, words)))
                })?;
            }
        }
        self.pipeline.census(true)?;
        self.pipeline.evict_keys().map(|()| admitted)
    }

    /// Calls `visit` with some of a stored pool's keys and their packed rows, until it has had all. The rows are as those of
    /// `group`, and are zeros for keys that wait.
    fn each_stored_piece(
        &mut self,
        pool: usize,
        group: usize,
        keys: &[StoredKey],
        mut visit: impl FnMut(&mut Self, &Piece, &[StoredKey], &[u32]) -> Result<()>,
    ) -> Result<()> {
        let format = self.pipeline.format(group);
        let (piece, pitch) =
            (Piece::new(self.pipeline, group, keys.len().min(piece_rows(format)), format)?, format.packed_pitch());
        for keys in keys.chunks(piece.room()) {
            let (mut keys, mut words) = (keys.to_vec(), zeroed(keys.len() * pitch)?);
            self.long_calls.advance(&words)?;
            keys.sort_by_key(|key| key.count != ADMITTED_KEY);
            let places = Vec::from_iter(keys.iter().take_while(|key| key.count == ADMITTED_KEY).map(|key| key.place));
            self.store()?.pool_rows(pool).gather(&moves_of(&places), &mut words[..places.len() * pitch], format)?;
            visit(self, &piece, &keys, &words)?;
        }
        Ok(())
    }

    /// The keys of a keyed table whose rows the store has lost. Only a disk table can have any.
    pub(super) fn lost_keys(&mut self, table: &str) -> Result<Vec<(Key, Place)>> {
        let number = self.catalog.keyed_number_of(table)?;
        let ((keys_shelf, rows_shelf), store) = (self.shelves_of(self.pool_of(number))?, self.store()?);
        for shelf in [keys_shelf, Shelf::Waiting].into_iter().chain(rows_shelf) {
            store.survey(store.position_of(shelf), || self.long_calls.check_interrupt())?;
        }
        let on_disk = rows_shelf.filter(|_| self.catalog.keyed_entries()[number].is_on_disk());
        let lost = on_disk.map_or(Ok(Vec::new()), |shelf| store.lost(store.position_of(shelf)))?;
        let admitted =
            self.list_keys(|table, record| table == number && record.count == ADMITTED_KEY)?.swap_remove(number);
        let is_lost = |place: Place| {
            lost.get(lost.partition_point(|lost| lost.end <= place.0)).is_some_and(|lost| lost.start <= place.0)
        };
        let lost_keys = admitted.into_iter().filter(|found| is_lost(found.place));
        Ok(lost_keys.map(|found| (found.record.key, found.place)).collect())
    }
}
