//! Kernels that go through all the records of keys.
//!
//! - `count_keys` forgets the expired keys, and writes the tables' counters, on one thread.
//! - `hold_keys` reads a batch's rows, and marks their records, on one thread.
//! - `sweep_keys` writes the records, the lists of free ones, the pools' counters and the index, on one thread.

use hotrow_backend::{
    Result, Row, host,
    kernel::{CountKeys, HoldKeys, SweepKeys},
    key_map::{KeyClock, KeyMap, KeyRecord},
    records::{ADMITTED_KEY, CHANGED, EXPIRIES, HELD_BY_BATCH, KEYS, LISTED, TAKEN, WAITING},
};

use crate::{Context, Execute, find_keys::move_out, view::Buffers};

/// The records whose cells are prefetched together.
const BURST: usize = 32;

/// The records, the counters and the clock.
pub fn parts<'a>(buffers: &'a Buffers, map: &'a KeyMap) -> Result<(&'a mut [KeyRecord], &'a mut [u64], u64)> {
    Ok((
        buffers.write(&map.records, 0..map.record_count() as usize)?,
        buffers.write(&map.counters, 0..map.counters.bytes() / size_of::<u64>())?,
        buffers.read::<KeyClock>(&map.clock, 0..1)?[0].now,
    ))
}

impl Execute for CountKeys {
    fn execute(&self, Context { buffers, .. }: Context<'_>) -> Result<()> {
        let (records, counters, now) = parts(buffers, &self.map)?;
        for record in records.iter_mut().filter(|record| record.count > 0) {
            let Some(table) = record.table().map(|table| &self.map.tables[table]) else { continue };
            match record.count_at(table, now) {
                0 => {
                    counters[(table.event_counters + EXPIRIES) as usize] += u64::from(record.count == ADMITTED_KEY);
                    record.forget();
                }
                ADMITTED_KEY => counters[(table.census_counters + KEYS) as usize] += 1,
                _ => counters[(table.census_counters + WAITING) as usize] += 1,
            }
        }
        Ok(())
    }
}

impl Execute for HoldKeys {
    fn execute(&self, Context { buffers, .. }: Context<'_>) -> Result<()> {
        let Self { map, index } = self;
        let records = buffers.write::<KeyRecord>(&map.records, 0..map.rows() as usize)?;
        for row in buffers.read::<Row>(&index.rows, 0..index.ids)? {
            if let Some(record) = records.get_mut(row.0.wrapping_sub(map.first_row.0) as usize) {
                record.state |= HELD_BY_BATCH;
            }
        }
        Ok(())
    }
}

impl Execute for SweepKeys {
    fn execute(&self, Context { buffers, .. }: Context<'_>) -> Result<()> {
        let (map, (records, counters, _)) = (&*self.map, parts(buffers, &self.map)?);
        let free = buffers.write::<u32>(&map.free, 0..records.len())?;
        let counter = |pool: usize, which: u32| (KeyMap::pool_counters(pool) + which) as usize;
        let (waiting_listed, waiting_taken) = (counter(map.waiting_pool(), LISTED), counter(map.waiting_pool(), TAKEN));
        // The pool without rows comes first, since the others move keys into it.
        for (pool, &[first, end]) in map.pools.array_windows().enumerate().rev() {
            for number in first as usize..end as usize {
                let KeyRecord { count, state, .. } = records[number];
                records[number].state &= !HELD_BY_BATCH;
                if state & HELD_BY_BATCH != 0 || count == ADMITTED_KEY {
                    continue;
                }
                if count > 0 {
                    if pool == map.waiting_pool() || counters[waiting_taken] == counters[waiting_listed] {
                        continue;
                    }
                    let without_row = free[map.rows() as usize + counters[waiting_taken] as usize];
                    counters[waiting_taken] += 1;
                    records[without_row as usize] = move_out(&mut records[number]);
                }
                records[number].state &= CHANGED;
                free[first as usize + counters[counter(pool, LISTED)] as usize] = number as u32;
                counters[counter(pool, LISTED)] += 1;
            }
        }

        let cells = buffers.write::<u32>(&map.index, 0..map.cells as usize)?;
        cells.fill(0);
        for (burst, first) in records.chunks(BURST).zip((1..).step_by(BURST)) {
            let cell_of = |(record, word): (&KeyRecord, u32)| Some((map.first_cell(record.table()?, record.key), word));
            let firsts = burst.iter().zip(first..).filter_map(cell_of);
            firsts.clone().for_each(|(cell, _)| host::prefetch_line(cells.as_ptr().wrapping_add(cell as usize).cast()));
            for (mut cell, word) in firsts {
                while cells[cell as usize] != 0 {
                    cell = (cell + 1) & (map.cells - 1);
                }
                cells[cell as usize] = word;
            }
        }
        Ok(())
    }
}
