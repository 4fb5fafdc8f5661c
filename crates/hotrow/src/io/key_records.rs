//! The host's way to the map of keys: finding keys, and reading and changing their records, a piece at a time. The pipeline
//! must have settled.

use std::{mem::offset_of, ops::Range};

use bytemuck::{bytes_of_mut, cast_slice_mut};
use hotrow_backend::{
    Buffer, Download, Encoding, Key, Launcher, Memory, Page, Place, Row, RowFormat, Rows, Slot, Stream,
    kernel::{Direction, FindKeys, MoveList, MoveRows, Packed},
    key_map::{KeyClock, KeyRecord},
    records::{ADMITTED_KEY, EXPIRIES, KEYED_SLOT, Move, Verdict, move_list_bytes},
};

use super::{Io, Piece, piece::move_rows};
use crate::{Result, error, heap, pipeline::Pipeline};

/// The records that are read at a time when all are visited.
const PIECE_RECORDS: usize = 1 << 17;
const RECORD_WORDS: usize = size_of::<KeyRecord>() / 4;

/// A key that has a row, or waits for one.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Found {
    pub record: KeyRecord,
    /// Its row's place in its pool.
    pub place: Place,
}

/// Device memory through which some records of one pool pass, as rows do through a [`Piece`].
pub struct RecordPiece {
    list: Buffer,
    copies: Buffer,
}

impl RecordPiece {
    pub fn new(launcher: &Launcher, room: usize) -> Result<Self> {
        let list = launcher.allocate("a list of keys", move_list_bytes(room), Memory::Device)?;
        Ok(Self { list, copies: launcher.allocate("a copy of keys", room * size_of::<KeyRecord>(), Memory::Device)? })
    }

    /// How many records it holds.
    pub fn room(&self) -> usize {
        self.copies.bytes() / size_of::<KeyRecord>()
    }

    /// Queues the write of `records` to distinct places of a pool.
    pub fn queue_write(&self, pipeline: &Pipeline, pool: usize, places: &[Place], records: &[KeyRecord]) -> Result<()> {
        pipeline.launcher().upload(&self.copies, 0, records)?;
        self.queue_copy(pipeline, pool, places, Direction::In)
    }

    /// Queues a copy of the records at `places` in to the map from the piece, or out of the map.
    fn queue_copy(&self, pipeline: &Pipeline, pool: usize, places: &[Place], direction: Direction) -> Result<()> {
        let (launcher, map) = (pipeline.launcher(), &pipeline.keys()?.map);
        // The list's header takes the place of a move, and starts with their number.
        let moves = places.iter().map(|&place| Move { place, slot: Slot(map.pools[pool] + place.0 as u32), tag: 0 });
        let header = Move { place: Place(places.len() as u64), ..Move::default() };
        launcher.upload(&self.list, 0, &Vec::from_iter([header].into_iter().chain(moves)))?;
        let format = RowFormat { encoding: Encoding::F32, width: RECORD_WORDS as u32, state: 0 };
        let (rows, pitch) = (map.record_count().into(), RECORD_WORDS);
        let page = Page { buffer: map.records.clone(), first: 0, rows, pitch, state_start: 0, state_pitch: 0 };
        let (moves, slots) = (MoveList::unsorted(&self.list, places.len()), Rows { format, pages: [page].into() });
        let (positions, cell_words) = (0..places.len() as u32, RECORD_WORDS as u32);
        let packed = Some(Packed { buffer: self.copies.clone(), positions, cell_words, has_state: false });
        let kernel = move_rows(moves, slots.into(), Rows::none(format), direction, false);
        launcher.run(Stream::Compute, MoveRows { packed, ..kernel })
    }
}

impl Io<'_> {
    fn download<T: bytemuck::Pod>(&self, buffer: &Buffer, range: Range<usize>) -> Result<Vec<T>> {
        let mut values = heap::zeroed(range.len())?;
        let (offset, into) = (range.start * size_of::<T>(), cast_slice_mut(&mut values));
        self.pipeline.launcher().download(&mut [Download { buffer, offset, into }]).map(|()| values)
    }

    /// Waits, and returns the map's clock.
    pub(super) fn key_clock(&self) -> Result<u64> {
        Ok(self.download::<KeyClock>(&self.pipeline.keys()?.map.clock, 0..1)?[0].now)
    }

    pub(super) fn set_key_clock(&mut self, now: u64) -> Result<()> {
        self.pipeline.keys_mut()?.latest = now;
        self.pipeline.launcher().upload(&self.pipeline.keys()?.map.clock, offset_of!(KeyClock, now), &[now])
    }

    /// The pool of the keyed table with this number.
    pub(super) fn pool_of(&self, table: usize) -> usize {
        self.catalog.keyed_entries()[table].group - self.catalog.first_pool()
    }

    /// Calls `visit` with the place of the first of some of a pool's records, and the records, until it has had all. If it
    /// returns true, what it has made of them is written back.
    pub(super) fn each_record_piece(
        &mut self,
        pool: usize,
        mut visit: impl FnMut(&mut Self, Place, &mut [KeyRecord]) -> Result<bool>,
    ) -> Result<()> {
        let map = self.pipeline.keys()?.map.clone();
        let (start, end) = (map.pools[pool] as usize, map.pools[pool + 1] as usize);
        for first in (start..end).step_by(PIECE_RECORDS) {
            let mut records = self.download(&map.records, first..end.min(first + PIECE_RECORDS))?;
            if visit(self, Place((first - start) as u64), &mut records)? {
                self.pipeline.keys_mut()?;
                self.pipeline.launcher().upload(&map.records, first * size_of::<KeyRecord>(), &records)?;
            }
        }
        Ok(())
    }

    /// Waits, and returns for each keyed table those of its keys that are `wanted`, in ascending order as `i64`.
    pub(super) fn list_keys(&mut self, wanted: impl Fn(usize, &KeyRecord) -> bool) -> Result<Vec<Vec<Found>>> {
        let (map, now) = (self.pipeline.keys()?.map.clone(), self.key_clock()?);
        let mut lists = vec![Vec::new(); map.tables.len()];
        for pool in 0..=map.waiting_pool() {
            self.each_record_piece(pool, |io, first, records| {
                for (&record, place) in records.iter().zip((first.0..).map(Place)) {
                    let is_listed =
                        |&table: &usize| record.count_at(&map.tables[table], now) > 0 && wanted(table, &record);
                    if let Some(table) = record.table().filter(is_listed) {
                        heap::push(&mut lists[table], Found { record, place })?;
                    }
                }
                io.long_calls.check_interrupt().map(|()| false)
            })?;
        }
        lists.iter_mut().for_each(|list| list.sort_unstable_by_key(|found| found.record.key.0.cast_signed()));
        Ok(lists)
    }

    /// Waits, and returns the places of one piece of a table's keys. Unless it `takes_rows`, for which there must be room,
    /// only an admitted key has one.
    pub(super) fn find_keys(&mut self, table: usize, keys: &[Key], takes_rows: bool) -> Result<Vec<Option<Place>>> {
        let (launcher, map, what) = (self.pipeline.launcher(), self.pipeline.keys()?.map.clone(), "a list of keys");
        let (rows, verdict) =
            (launcher.allocate_from(what, keys)?, launcher.allocate_from(what, &[Verdict::default()])?);
        let slots = launcher.allocate_from(what, &vec![KEYED_SLOT + table as u32; keys.len()])?;
        let kernel = FindKeys {
            map: map.clone(),
            rows: rows.clone(),
            slots,
            verdict,
            ids: keys.len(),
            takes_rows,
            padding: None,
        };
        let (first_row, end_row) = (map.first_row + map.tables[table].first_record.into(), kernel.end_row());
        if takes_rows {
            self.pipeline.keys_mut()?.ledger.spend_unread(keys.len() as u64);
        }
        self.pipeline.run_find(kernel)?;
        let found = self.download::<Row>(&rows, 0..keys.len())?.into_iter();
        Ok(found.map(|row| (row < end_row).then(|| Place(row - first_row))).collect())
    }

    /// Waits, and has `edit` change the records at one piece of a table's places. It is given each one's index among them.
    pub(super) fn edit_records(
        &mut self,
        table: usize,
        places: &[Place],
        mut edit: impl FnMut(usize, &mut KeyRecord),
    ) -> Result<()> {
        self.pipeline.keys_mut()?;
        let pool = self.pool_of(table);
        let (mut records, piece) = self.read_records(pool, places)?;
        records.iter_mut().enumerate().for_each(|(index, record)| edit(index, record));
        piece.queue_write(self.pipeline, pool, places, &records)
    }

    /// Waits, and returns the records at one piece of a pool's places, and the piece that they came through.
    fn read_records(&self, pool: usize, places: &[Place]) -> Result<(Vec<KeyRecord>, RecordPiece)> {
        let piece = RecordPiece::new(self.pipeline.launcher(), places.len())?;
        piece.queue_copy(self.pipeline, pool, places, Direction::Out)?;
        Ok((self.download(&piece.copies, 0..places.len())?, piece))
    }

    /// Waits, and gives one piece of a table's keys their places, for which there must be room. That admits none of them.
    pub(super) fn take_places(&mut self, table: usize, keys: &[Key]) -> Result<Vec<Place>> {
        let places = self.find_keys(table, keys, true)?;
        places.into_iter().collect::<Option<_>>().ok_or_else(|| error!(Device, "a key got no row"))
    }

    /// Waits if the group is a pool, and returns the table and the id that each of one piece of its `places` has, if any.
    pub fn ids_at(&mut self, group: usize, places: &[Place]) -> Result<Vec<Option<(usize, Key)>>> {
        let (entries, shape) = (&self.catalog.entries, &self.catalog.groups[group]);
        if !shape.is_pool() {
            let id_at = |&place: &Place| {
                let table = shape.tables.start
                    + entries[shape.tables.clone()].partition_point(|entry| entry.places.end <= place);
                entries.get(table).map(|entry| (table, Key(place.0.wrapping_sub(entry.places.start.0))))
            };
            return Ok(places.iter().map(id_at).collect());
        }
        let first_keyed = self.catalog.first_keyed();
        let (records, _) = self.read_records(group - self.catalog.first_pool(), places)?;
        let id_of = |record: KeyRecord| {
            Some((first_keyed + record.table()?, record.key)).filter(|_| record.count == ADMITTED_KEY)
        };
        Ok(records.into_iter().map(id_of).collect())
    }

    /// Adds one piece of distinct keys that the table does not have, as their `records` say. If they are admitted, `rows`
    /// has their packed words, which pass through the piece.
    pub(super) fn add_keys(
        &mut self,
        table: usize,
        records: &[KeyRecord],
        rows: Option<(&Piece, &[u32])>,
    ) -> Result<()> {
        let mut needed = vec![0; self.catalog.pools().len()];
        needed[self.pool_of(table)] = records.len() as u64;
        self.pipeline.reserve_keys(needed, 0)?;
        // Rows would pile up in memory for a disk that has failed.
        self.pipeline.check_store()?;
        let places = self.take_places(table, &Vec::from_iter(records.iter().map(|record| record.key)))?;
        self.pipeline.note_change();
        rows.map_or(Ok(()), |(piece, words)| piece.write(self.pipeline, &places, words))?;
        let mut expired = 0;
        self.edit_records(table, &places, |index, record| {
            expired += u64::from(record.count == ADMITTED_KEY);
            *record = KeyRecord::new(table, records[index].key, records[index].trained_at, records[index].count);
        })?;
        if expired == 0 {
            return Ok(());
        }
        let (launcher, map, mut count) = (self.pipeline.launcher(), &self.pipeline.keys()?.map, 0_u64);
        let offset = (map.tables[table].event_counters + EXPIRIES) as usize * size_of::<u64>();
        launcher.download(&mut [Download { buffer: &map.counters, offset, into: bytes_of_mut(&mut count) }])?;
        launcher.upload(&map.counters, offset, &[count + expired])
    }

    /// Forgets all the keys of the tables that are `forgotten`, and frees their rows. Returns the clock, which it first puts
    /// forward if a key of `age` would otherwise have been trained before it started.
    pub(super) fn forget_keys(&mut self, forgotten: impl Fn(usize) -> bool, age: u64) -> Result<u64> {
        let now = self.pipeline.census(false)?.now;
        let shift = age.saturating_sub(now);
        self.pipeline.note_change();
        self.pipeline.note_unlevel();
        for pool in 0..=self.catalog.pools().len() {
            self.each_record_piece(pool, |_, _, records| {
                let mut is_changed = false;
                for record in records.iter_mut().filter(|record| record.count > 0) {
                    match record.table() {
                        Some(table) if forgotten(table) => record.forget(),
                        Some(table) if shift > 0 => {
                            *record = KeyRecord::new(table, record.key, record.trained_at + shift, record.count)
                        }
                        _ => continue,
                    }
                    is_changed = true;
                }
                Ok(is_changed)
            })?;
        }
        self.set_key_clock(now + shift)?;
        self.pipeline.census(true).map(|census| census.now)
    }
}
