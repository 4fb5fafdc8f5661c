//! `find_keys` reads the keys among a batch's rows, and writes their rows and slots.
//!
//! Tasks first search the index for consecutive positions, and change nothing in the map. One thread then gives rows to
//! the keys that are left, in position order.

use hotrow_backend::{
    Key, Result, Row, Slot, host,
    kernel::FindKeys,
    key_map::{KeyClock, KeyMap, KeyRecord},
    records::{ADMITTED_KEY, BAD_OFFSET, CHANGED, KEYED_SLOT, LISTED, TAKEN, Verdict},
};
use rayon::prelude::*;

use crate::{Context, Execute};

pub const TASK_POSITIONS: usize = 4096;
/// The searches whose first cells, and then whose first records, are prefetched together.
pub const BURST: usize = 32;

/// The keyed table that a position's slot names, until its key has been found.
#[inline(always)]
fn table_of(slot: Slot) -> Option<usize> {
    (KEYED_SLOT..Slot::NONE.0).contains(&slot.0).then(|| (slot.0 - KEYED_SLOT) as usize)
}

#[derive(Clone, Copy)]
pub struct Index<'a> {
    pub map: &'a KeyMap,
    pub cells: &'a [u32],
    pub records: &'a [KeyRecord],
}

impl Index<'_> {
    /// The cell that has a key's record, or the empty one where it belongs, and that record.
    #[inline(always)]
    fn search(self, table: usize, key: Key) -> (usize, Option<u32>) {
        let mut cell = self.map.first_cell(table, key) as usize;
        loop {
            let found = self.cells[cell].checked_sub(1);
            let is_ours = |record: &KeyRecord| record.key == key && record.table() == Some(table);
            if found.is_none_or(|record| is_ours(&self.records[record as usize])) {
                return (cell, found);
            }
            cell = (cell + 1) & (self.cells.len() - 1);
        }
    }

    /// The record of a key that is admitted.
    #[inline(always)]
    pub fn admitted(self, table: usize, key: Key, now: u64) -> Option<u32> {
        let is_admitted = |record: &KeyRecord| record.count_at(&self.map.tables[table], now) == ADMITTED_KEY;
        self.search(table, key)
            .1
            .filter(|&record| record < self.map.rows() && is_admitted(&self.records[record as usize]))
    }

    pub fn prefetch(self, keys: impl Iterator<Item = (usize, Key)> + Clone) {
        let cells = keys.map(|(table, key)| &self.cells[self.map.first_cell(table, key) as usize]);
        cells.clone().for_each(|cell| host::prefetch_line(std::ptr::from_ref(cell).cast()));
        let record_in = |&cell: &u32| self.records.as_ptr().wrapping_add(cell.saturating_sub(1) as usize);
        cells.for_each(|cell| host::prefetch_line(record_in(cell).cast()));
    }
}

/// The row and the slot of a table's record, or of none.
#[inline(always)]
fn place(kernel: &FindKeys, table: usize, record: Option<u32>) -> (Row, Slot) {
    let Some(record) = record else { return (kernel.end_row(), Slot::NONE) };
    let table = &kernel.map.tables[table];
    let slot = if table.is_cached == 0 { Slot(record - table.first_record) } else { Slot::NONE };
    (kernel.map.first_row + record.into(), slot)
}

impl Execute for FindKeys {
    fn execute(&self, Context { buffers, .. }: Context<'_>) -> Result<()> {
        let map = &*self.map;
        let rows = buffers.write::<Row>(&self.rows, 0..self.ids)?;
        let slots = buffers.write::<Slot>(&self.slots, 0..self.ids)?;
        let cells = buffers.write::<u32>(&map.index, 0..map.cells as usize)?;
        let records = buffers.write::<KeyRecord>(&map.records, 0..map.record_count() as usize)?;
        let has_bad_offsets = buffers.read::<Verdict>(&self.verdict, 0..1)?[0].kind == BAD_OFFSET;
        let now = buffers.read::<KeyClock>(&map.clock, 0..1)?[0].now;

        let index = Index { map, cells, records };
        let bursts = rows.par_chunks_mut(BURST).zip(slots.par_chunks_mut(BURST)).with_min_len(TASK_POSITIONS / BURST);
        let left = bursts.enumerate().fold(Vec::new, |mut left, (burst, (rows, slots))| {
            index.prefetch(rows.iter().zip(&*slots).filter_map(|(row, &slot)| Some((table_of(slot)?, Key(row.0)))));
            for ((row, slot), position) in rows.iter_mut().zip(slots).zip(burst * BURST..) {
                let Some(table) = table_of(*slot) else {
                    *row = if *row >= map.first_row { self.end_row() } else { *row };
                    continue;
                };
                let is_left_out = has_bad_offsets || self.padding == Some(Key(row.0));
                let found = match () {
                    _ if is_left_out => None,
                    _ if self.takes_rows => index.search(table, Key(row.0)).1.filter(|&record| record < map.rows()),
                    _ => index.admitted(table, Key(row.0), now),
                };
                if self.takes_rows && found.is_none() && !is_left_out {
                    left.push(position);
                } else {
                    (*row, *slot) = place(self, table, found);
                }
            }
            left
        });
        let left = left.collect::<Vec<_>>().concat();

        let free = buffers.read::<u32>(&map.free, 0..map.rows() as usize)?;
        let counters = buffers.write::<u64>(&map.counters, 0..KeyMap::pool_counters(map.waiting_pool()) as usize)?;
        for burst in left.chunks(BURST) {
            let keys = burst.iter().filter_map(|&position| Some((table_of(slots[position])?, Key(rows[position].0))));
            Index { map, cells, records }.prefetch(keys);
            for &position in burst {
                let (number, key) = ((slots[position].0 - KEYED_SLOT) as usize, Key(rows[position].0));
                let ((cell, found), table) = (Index { map, cells, records }.search(number, key), &map.tables[number]);
                let record = found.filter(|&record| record < map.rows()).or_else(|| {
                    let [listed, taken] = [LISTED, TAKEN].map(|which| (table.pool_counters + which) as usize);
                    counters[taken] += 1;
                    if counters[taken] > counters[listed] {
                        counters[0] = 1;
                        return None;
                    }
                    let record = free[table.first_record as usize + counters[taken] as usize - 1];
                    let state = (number as u32 + 1) | records[record as usize].state & CHANGED;
                    records[record as usize] = match found {
                        Some(waiting) => move_out(&mut records[waiting as usize]),
                        None => KeyRecord { key, state, ..KeyRecord::default() },
                    };
                    cells[cell] = record + 1;
                    Some(record)
                });
                (rows[position], slots[position]) = place(self, number, record);
            }
        }
        Ok(())
    }
}

/// Frees a record, and returns what its key's next one must hold.
pub fn move_out(record: &mut KeyRecord) -> KeyRecord {
    let moved = KeyRecord { state: record.state | CHANGED, ..*record };
    (record.count, record.state) = (0, CHANGED);
    moved
}
