//! The map from the keys of all the keyed tables to their rows, as it lies on the device.
//!
//! The keyed tables of one group share a **pool** of rows, because the host cannot know which of them a batch's new keys
//! belong to. Each row of a pool has a [`KeyRecord`]. One more pool has records and no rows, for the keys that wait to be
//! admitted. A hash **index** with linear probing finds the record of a table's key.
//!
//! A prefetch gives a row to every key that has none, so that all the batches in flight agree on it. That decides nothing:
//! the key is not [`ADMITTED_KEY`] until an update says so, and until then each pass fills the row's slot anew. Nor does a key
//! expire by any work. It just stops counting as admitted once the clock has passed it.
//!
//! So records pile up that hold nothing. A **sweep** frees those that no batch in flight uses, and builds the index again.
//! When that happens changes no result, and neither does the number of the row that a key gets.

use std::sync::Arc;

use crate::{
    Buffer, Key, Row,
    init::{InitialValues, mix},
    records::{ADMITTED_KEY, CHANGED, NONE, OWNER},
};

crate::records! {
    /// One key of one table.
    pub struct KeyRecord {
        /// The key.
        key: Key,
        /// The clock at the end of the last step that trained it.
        trained_at: u64,
        /// [`ADMITTED_KEY`], or how often it has occurred while it waits. With 0 the record says nothing about the key.
        count: u32,
        /// [`OWNER`], [`CHANGED`] and [`crate::records::HELD_BY_BATCH`].
        state: u32,
    }

    /// One keyed table. Fields that end in `counters` are indices into [`KeyMap::counters`].
    pub struct KeyTable {
        /// A key is gone this many steps after it was last trained. That is 2^62 for a table without expiry.
        expire_after: u64,
        /// Its initial weights.
        initial: InitialValues,
        /// How often a key occurs before it is admitted, or 0 if it trains from its first step.
        admit_after: u32,
        /// The most keys that are admitted at once, or [`NONE`].
        max_keys: u32,
        /// The first record of its pool.
        first_record: u32,
        /// Whether its pool is in host memory or on disk.
        is_cached: u32,
        /// Its pool's [`crate::records::LISTED`] and [`crate::records::TAKEN`].
        pool_counters: u32,
        /// Its [`crate::records::KEYS`] and [`crate::records::WAITING`].
        census_counters: u32,
        /// Its [`crate::records::ADMISSIONS`] and the two after it.
        event_counters: u32,
        /// Its 256 counts of digits, if it has `max_keys`.
        digit_counters: u32,
    }

    /// What all the keyed tables share.
    pub struct KeyClock {
        /// The last digit for which some table's [`Cut`] is open, plus one. It is first, where a backend can clear it.
        open_digits: u32,
        /// Unused.
        padding: u32,
        /// Counts the steps, as [`crate::records::Progress`] does, except that no user can set it.
        now: u64,
    }

    /// The admitted keys of a table whose [`KeyRecord::rank`] is at most this one.
    pub struct Cut {
        /// The high half of the rank. The digits that are not chosen yet are all ones.
        trained_at: u64,
        /// The low half.
        order: u64,
        /// While it is open, how many of the keys that have the chosen digits it must still take in. Otherwise 0.
        left: u32,
        /// Whether it takes in any key.
        is_set: u32,
    }
}

impl KeyRecord {
    /// A load puts the clock forward to the greatest age, which must leave it room to run.
    pub const MOST_AGE: u64 = 1 << 61;

    /// The record of a key that belongs to the keyed table with this number.
    pub fn new(table: usize, key: Key, trained_at: u64, count: u32) -> Self {
        Self { key, trained_at, count, state: (table as u32 + 1) | CHANGED }
    }

    /// The number of its table among the keyed ones, unless it is free.
    #[inline(always)]
    pub fn table(&self) -> Option<usize> {
        ((self.state & OWNER) as usize).checked_sub(1)
    }

    /// Its count, which is 0 once it has expired.
    #[inline(always)]
    pub fn count_at(&self, table: &KeyTable, now: u64) -> u32 {
        if self.trained_at + table.expire_after > now { self.count } else { 0 }
    }

    /// The steps since it was last trained, as files have them.
    pub fn age_at(&self, now: u64) -> u64 {
        now.saturating_sub(self.trained_at).min(Self::MOST_AGE)
    }

    /// Keys leave a full table in this order. Ties go by a scrambled key, whose first digits nearly always settle them.
    pub fn rank(&self) -> u128 {
        u128::from(self.trained_at) << 64 | u128::from(self.digest()) << 32 | u128::from(self.key.0 >> 32)
    }

    /// Together with the key's high word, it tells keys apart.
    #[inline(always)]
    pub fn digest(&self) -> u32 {
        mix((self.key.0 as u32).wrapping_add(mix((self.key.0 >> 32) as u32)))
    }

    /// Makes it say nothing about its key.
    pub fn forget(&mut self) {
        (self.count, self.state) = (0, self.state | CHANGED);
    }
}

impl Cut {
    /// The cut whose last key is that of `record`.
    pub fn at(record: &KeyRecord) -> Self {
        Self { trained_at: record.trained_at, order: record.rank() as u64, left: 0, is_set: 1 }
    }

    /// Whether an admitted key is within it.
    #[inline(always)]
    pub fn takes_in(&self, record: &KeyRecord) -> bool {
        self.is_set != 0 && record.rank() <= u128::from(self.trained_at) << 64 | u128::from(self.order)
    }
}

impl KeyTable {
    /// A key's count after so many more `occurrences`.
    #[inline(always)]
    pub fn raised(&self, count: u32, occurrences: u32) -> u32 {
        if count == ADMITTED_KEY || count + occurrences >= self.admit_after {
            ADMITTED_KEY
        } else {
            count + occurrences
        }
    }

    /// Whether it has `max_keys`.
    pub fn is_limited(&self) -> bool {
        self.max_keys != NONE
    }
}

/// The buffers of the map. Only [`crate::Stream::Compute`] touches them.
#[derive(Clone)]
pub struct KeyMap {
    /// The first row of the first pool. The pools are the last groups, so a row's record is its distance from this one.
    pub first_row: Row,
    /// The number of the first keyed table among all the tables.
    pub first_table: u32,
    /// Each pool's first record, and then the end of the last pool, which is that of the waiting keys.
    pub pools: Arc<[u32]>,
    /// The keyed tables.
    pub tables: Arc<[KeyTable]>,
    /// Holds `tables`.
    pub table_records: Buffer,
    /// A [`KeyRecord`] for each record.
    pub records: Buffer,
    /// A `u32` for each record. Each pool's part starts with the records that the last sweep found free there.
    pub free: Buffer,
    /// A `u32` for each cell: 0 if it is empty, or one more than a record's number.
    pub index: Buffer,
    /// How many cells the index has: a power of two, and at least twice the records.
    pub cells: u32,
    /// Drawn at random, so that nobody can choose keys that collide in the index.
    pub salt: u32,
    /// One [`KeyClock`].
    pub clock: Buffer,
    /// A [`Cut`] for each table's horizon, and then one for each table's eviction.
    pub cuts: Buffer,
    /// The numbers of the records that were within the horizons when those were set. If any table has `max_keys`, it has
    /// room for a `u32` for each row.
    pub shortlist: Buffer,
    /// Counts, each a `u64`. The first is not 0 if a pool has ever run out of rows. The pools' follow it.
    pub counters: Buffer,
}

impl KeyMap {
    /// How many records have a row. They come first.
    pub fn rows(&self) -> u32 {
        self.pools[self.waiting_pool()]
    }

    /// How many records there are.
    pub fn record_count(&self) -> u32 {
        self.pools[self.pools.len() - 1]
    }

    /// The number of the pool that has no rows.
    pub fn waiting_pool(&self) -> usize {
        self.pools.len() - 2
    }

    /// Where the counters of a pool start.
    pub fn pool_counters(pool: usize) -> u32 {
        1 + 2 * pool as u32
    }

    /// The last counter, which has the length of the shortlist.
    pub fn length_counter(&self) -> u32 {
        (self.counters.bytes() / size_of::<u64>()) as u32 - 1
    }

    /// The cell of the index at which the search for a table's key starts.
    #[inline(always)]
    pub fn first_cell(&self, table: usize, Key(key): Key) -> u32 {
        let salt = mix(self.salt.wrapping_add(table as u32));
        mix(mix(key as u32 ^ salt).wrapping_add((key >> 32) as u32)) & (self.cells - 1)
    }
}
