//! Moving one group's rows to and from the store, through its L2 cache.

use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use bytemuck::{cast_slice, cast_slice_mut};
use hotrow_backend::{
    Key, Place, Result, RowFormat,
    records::{Move, UNFETCHED},
};
use parking_lot::Mutex;
use rayon::prelude::*;

use super::{
    Found, Open, Shared, THREADS, engine_key, host_cache::HostCache, lost, lost_from_pool, place_set::PlaceSet,
    split_engine_key,
};

/// The fewest rows in one thread's task, when they are read from or written to the L2 cache.
const CACHED_TASK_ROWS: usize = 256;
/// The most rows in a task that reads the engine. Each may wait for the disk, so a few rows make smaller tasks.
const DISK_TASK_ROWS: usize = 128;
/// The most bytes in a task that reads the engine, which holds whole copies of its rows meanwhile.
const DISK_TASK_BYTES: usize = 256 << 10;

/// A reader reads up to this many rows from the engine by itself, in less time than it takes to wake a thread.
const OWN_DISK_ROWS: usize = 16;

pub struct Group {
    pub format: RowFormat,
    /// The place of each table's first row, and the table's number in engine keys.
    pub tables: Vec<(Place, usize)>,
    pub cache: HostCache,
    /// The rows that have been written since [`DiskRows::track_changes`], if that was called.
    pub changed: Mutex<Option<PlaceSet>>,
}

impl Group {
    /// Fills `row` from the L2 cache, or else gives it back with its key.
    fn unless_cached<'a>(&self, key: u64, row: &'a mut [u32]) -> Option<(u64, &'a mut [u32])> {
        (!self.cache.read(key, cast_slice_mut(row))).then_some((key, row))
    }

    fn engine_key(&self, place: Place) -> u64 {
        let (first, table) = self.tables[self.tables.partition_point(|&(first, _)| first <= place) - 1];
        engine_key(table, Key(place - first))
    }
}

/// Why rows are read.
#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    /// For a batch. They are counted and cached.
    Fetch,
    /// For the caller. They are neither counted nor cached.
    Gather,
    /// For their optimizer state, which is stored again with new weights. A lost row's state reads as zeros.
    Overwrite,
}

/// One group's rows in a store. Callers order their calls so that none overlaps a write of the same row.
#[derive(Clone)]
pub struct DiskRows {
    pub(super) store: Arc<Shared>,
    pub(super) group: usize,
}

impl DiskRows {
    /// Packs the listed rows into `staged`, whose `format` may leave out their optimizer state. It caches none of them.
    pub fn gather(&self, moves: &[Move], staged: &mut [u32], format: RowFormat) -> Result<()> {
        self.store.with(|open| self.read(open, moves, staged, format, Purpose::Gather))
    }

    /// Writes the rows of `staged` to their places. Optimizer state that `format` leaves out stays as it is.
    pub fn scatter(&self, moves: &[Move], staged: &[u32], format: RowFormat) -> Result<()> {
        self.store.with(|open| self.write(open, moves, staged, format))
    }

    /// Gathers a batch's misses on a worker, which has no caller to take an error. So a row that cannot be read becomes
    /// [`super::Unfetched`].
    pub fn fetch(&self, moves: &[Move], staged: &mut [u32], format: RowFormat) {
        let (store, pitch) = (&self.store, format.packed_pitch());
        // After a failed write-back, any row in the store may be stale.
        if let Err(cause) = store
            .poison
            .check()
            .and_then(|()| store.with(|open| self.read(open, moves, staged, format, Purpose::Fetch)))
        {
            store.unfetched.note_cause(cause);
            staged.fill(UNFETCHED);
        }
        let failed = moves.iter().zip(staged.chunks(pitch)).filter(|(_, row)| row[0] == UNFETCHED);
        store.unfetched.add(self.group, failed.map(|(listed, _)| listed.place));
    }

    /// Returns the packed weights of distinct rows, for a reader. A few rows are read on the caller's thread, and only a read
    /// of several from the disk takes the store's threads.
    pub fn serve(&self, places: &[Place]) -> Result<Vec<u32>> {
        self.store.with(|open| {
            let group = &open.groups[self.group];
            let format = group.format.without_state();
            let mut words = vec![0; places.len() * format.packed_pitch()];
            let rows = places.iter().map(|&place| group.engine_key(place)).zip(words.chunks_mut(format.packed_pitch()));
            let mut misses = Vec::from_iter(rows.filter_map(|(key, row)| group.unless_cached(key, row)));
            let found = match misses.len() {
                0 => 0,
                1..=OWN_DISK_ROWS => read_from_engine(open, group, &mut misses, Purpose::Fetch)?,
                _ => open.threads.install(|| {
                    in_tasks(group, &mut misses, |misses| read_from_engine(open, group, misses, Purpose::Fetch))
                })??,
            };
            self.count(places.len(), misses.len(), found);
            Ok(words)
        })
    }

    /// Scatters a batch's victims on a worker, which has no caller to take an error. So an error poisons the store.
    pub fn write_back(&self, moves: &[Move], staged: &[u32], format: RowFormat) {
        self.scatter(moves, staged, format).unwrap_or_else(|cause| self.store.poison.record(cause));
    }

    /// Forgets which rows have been written, and notes those that are from now on if it `is_tracked`.
    pub fn track_changes(&self, is_tracked: bool) {
        if let Some(open) = &*self.store.open.read() {
            *open.groups[self.group].changed.lock() = is_tracked.then(PlaceSet::default);
        }
    }

    /// The rows that have been written since [`Self::track_changes`], in order.
    pub fn changed(&self) -> Result<Vec<Place>> {
        self.store.with(|open| open.groups[self.group].changed.lock().as_mut().map_or(Ok(Vec::new()), PlaceSet::list))
    }

    /// The rows that are in the L2 cache.
    pub fn cached(&self) -> Result<Vec<Place>> {
        self.store.with(|open| {
            let group = &open.groups[self.group];
            let firsts = HashMap::<_, _>::from_iter(group.tables.iter().map(|&(first, table)| (table, first)));
            let ids = group.cache.keys().map(split_engine_key);
            Ok(ids.filter_map(|(table, id)| Some(*firsts.get(&table)? + id.0)).collect())
        })
    }

    /// Whether rows that are written now would only pile up in memory, or be lost.
    pub fn is_failing(&self) -> bool {
        self.store.poison.check().is_err()
            || self.store.with(|open| Ok(open.engine.write_failure().is_some())).unwrap_or(true)
    }

    /// Reads rows one at a time, so that a failure affects as few as it can. Returns how many came from the engine.
    fn fetch_each(&self, open: &Open, rows: &mut [(u64, &mut [u32])]) -> u64 {
        let fetch = |one: &mut [(u64, &mut [u32])]| {
            let outcome = read_from_engine(open, &open.groups[self.group], one, Purpose::Fetch);
            self.store.named(outcome).unwrap_or_else(|cause| {
                self.store.unfetched.note_cause(cause);
                one[0].1.fill(UNFETCHED);
                0
            })
        };
        rows.chunks_mut(1).map(fetch).sum()
    }

    fn read(&self, open: &Open, moves: &[Move], staged: &mut [u32], format: RowFormat, purpose: Purpose) -> Result<()> {
        let is_fetch = purpose == Purpose::Fetch;
        let group = &open.groups[self.group];
        let rows = moves.par_iter().zip(staged.par_chunks_mut(format.packed_pitch())).with_min_len(CACHED_TASK_ROWS);
        let rows = rows.map(|(listed, row)| (group.engine_key(listed.place), &mut row[..format.bytes() / 4]));
        open.threads.install(|| {
            let mut misses: Vec<_> = rows.filter_map(|(key, row)| group.unless_cached(key, row)).collect();
            let found = in_tasks(group, &mut misses, |misses| match read_from_engine(open, group, misses, purpose) {
                Err(_) if is_fetch => Ok(self.fetch_each(open, misses)),
                outcome => outcome,
            })?;
            if is_fetch {
                self.count(moves.len(), misses.len(), found);
            }
            Ok(())
        })?
    }

    /// Counts `rows` that were fetched, of which some `missed` the L2 cache, and some of those were `found` on disk.
    fn count(&self, rows: usize, missed: usize, found: u64) {
        let counts = &self.store.counts;
        counts.host_hits.fetch_add((rows - missed) as u64, Relaxed);
        counts.disk_reads.fetch_add(found, Relaxed);
        counts.fresh_rows.fetch_add(missed as u64 - found, Relaxed);
    }

    fn write(&self, open: &Open, moves: &[Move], staged: &[u32], format: RowFormat) -> Result<()> {
        let (group, pitch, words) = (&open.groups[self.group], format.packed_pitch(), format.bytes() / 4);
        if format != group.format {
            let mut whole = vec![0; moves.len() * group.format.packed_pitch()];
            self.read(open, moves, &mut whole, group.format, Purpose::Overwrite)?;
            for (whole, part) in whole.chunks_mut(group.format.packed_pitch()).zip(staged.chunks(pitch)) {
                whole[..words].copy_from_slice(&part[..words]);
            }
            return self.write(open, moves, &whole, group.format);
        }
        if let Some(changed) = &mut *group.changed.lock() {
            changed.add(moves.iter().map(|listed| listed.place), open.scratch().unwrap_or(&std::env::temp_dir()));
        }
        let rows = moves.par_iter().zip(staged.par_chunks(pitch)).with_min_len(CACHED_TASK_ROWS);
        open.threads.install(|| {
            rows.try_for_each(|(listed, row)| {
                group.cache.write(group.engine_key(listed.place), cast_slice(&row[..words]), true, &*open.engine)
            })
        })?
    }
}

/// Shares rows that are to be read from the engine among the threads, and sums what `read` returns.
fn in_tasks(
    group: &Group,
    rows: &mut [(u64, &mut [u32])],
    read: impl Fn(&mut [(u64, &mut [u32])]) -> Result<u64> + Send + Sync,
) -> Result<u64> {
    // Neighbouring engine keys share index and filter blocks.
    rows.par_sort_unstable_by_key(|&(key, _)| key);
    let most = DISK_TASK_ROWS.min(DISK_TASK_BYTES / group.format.bytes());
    let each = (rows.len() / (4 * THREADS)).min(most).max(1);
    rows.par_chunks_mut(each).with_max_len(1).map(read).sum()
}

/// Reads rows by engine key, and returns how many were ever written. The others get their initial values, which cost
/// less to make again than to cache.
fn read_from_engine(open: &Open, group: &Group, rows: &mut [(u64, &mut [u32])], purpose: Purpose) -> Result<u64> {
    let (keys, words): (Vec<_>, _) = (rows.iter().map(|&(key, _)| key).collect(), group.format.bytes() / 4);
    let mut wholes = vec![0; keys.len() * words];
    let found = open.engine.get(&keys, cast_slice_mut(&mut wholes))?;
    for (((key, row), whole), found) in rows.iter_mut().zip(wholes.chunks_mut(words)).zip(&found) {
        let (table, id) = split_engine_key(*key);
        // A pool's rows belong to no one table, and one that was never written is never used.
        let table = open.tables.get(table);
        match found {
            Found::Row => {
                // Version 1 of the store could hold NaN and infinity.
                group.format.make_finite(whole);
                row.copy_from_slice(&whole[..row.len()]);
                if purpose == Purpose::Fetch {
                    group.cache.write(*key, cast_slice(whole), false, &*open.engine)?;
                }
            }
            Found::Lost if purpose != Purpose::Overwrite => {
                return Err(table.map_or_else(lost_from_pool, |(name, _)| lost(name, id)));
            }
            Found::Lost | Found::Nothing => {
                row.fill(0);
                if let Some((_, unwritten)) = table {
                    unwritten.fill(id, group.format, &mut row[..group.format.words() as usize]);
                }
            }
        }
    }
    Ok(found.into_iter().filter(|&found| found == Found::Row).count() as u64)
}
