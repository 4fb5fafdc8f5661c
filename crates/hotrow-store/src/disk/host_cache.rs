//! The L2 cache: rows of one size in host memory, in sets of 8 ways with CLOCK replacement, found by engine key.
//!
//! It is a write-back cache: a dirty row reaches the engine only when it is evicted, or when a flush drains the cache.

use hotrow_backend::{Result, host::HostMemory};
use parking_lot::Mutex;
use rayon::prelude::*;

use super::engine::Engine;

const WAYS: usize = 8;
/// The sets are split among this many locks.
const SHARDS: usize = 256;
/// The cap on a way's reference count. Each read adds one, and each pass of the CLOCK hand takes one away.
const MOST_REFERENCES: u8 = 3;

#[derive(Clone, Copy, Default)]
struct Set {
    /// Each way's engine key plus one, or 0 if the way is empty.
    tags: [u64; WAYS],
    references: [u8; WAYS],
    /// A bit for each way.
    dirty: u8,
    /// The next way to be considered for eviction.
    hand: u8,
}

impl Set {
    fn find(&self, key: u64) -> Option<usize> {
        self.tags.iter().position(|&tag| tag == key + 1)
    }

    fn choose_victim(&mut self) -> usize {
        loop {
            let way = usize::from(self.hand);
            self.hand = (self.hand + 1) % WAYS as u8;
            if self.references[way] == 0 {
                return way;
            }
            self.references[way] -= 1;
        }
    }
}

/// Set `s` is number `s / SHARDS` of shard `s % SHARDS`, whose lock also guards its rows.
pub struct HostCache {
    shards: Vec<Mutex<Vec<Set>>>,
    sets: usize,
    rows: HostMemory,
    row_bytes: usize,
}

impl HostCache {
    /// The bytes of bookkeeping for each cached row.
    pub const BYTES_A_ROW: usize = size_of::<Set>() / WAYS;

    /// Makes a cache with room for at most `rows` rows.
    pub fn new(rows: usize, row_bytes: usize) -> Result<Self> {
        let sets = rows / WAYS;
        let rows = HostMemory::new(sets * WAYS * row_bytes)?;
        let shard = |first: usize| Mutex::new(vec![Set::default(); (sets - first).div_ceil(SHARDS)]);
        Ok(Self { shards: (0..SHARDS.min(sets)).map(shard).collect(), sets, rows, row_bytes })
    }

    /// Copies the first `into.len()` bytes of a row. Returns whether the row is cached.
    pub fn read(&self, key: u64, into: &mut [u8]) -> bool {
        let read = |set: &mut Set, rows: &mut [u8]| {
            let way = set.find(key)?;
            set.references[way] = MOST_REFERENCES.min(set.references[way] + 1);
            into.copy_from_slice(&rows[way * self.row_bytes..][..into.len()]);
            Some(())
        };
        self.set_of(key).and_then(|set| self.with_set(set, read)).is_some()
    }

    /// Caches a row, and writes back any that it evicts. A row that is not `dirty` must be the newest, read from
    /// `engine`.
    pub fn write(&self, key: u64, row: &[u8], dirty: bool, engine: &dyn Engine) -> Result<()> {
        let Some(set) = self.set_of(key) else { return if dirty { engine.put(key, row) } else { Ok(()) } };
        self.with_set(set, |set, rows| {
            let way = set.find(key).unwrap_or_else(|| set.choose_victim());
            let cached = &mut rows[way * self.row_bytes..][..self.row_bytes];
            if set.tags[way] != key + 1 {
                // This is under the set's lock, so that whoever misses the evicted row finds it in the engine.
                write_back(set, way, cached, engine)?;
            }
            set.tags[way] = key + 1;
            set.dirty |= u8::from(dirty) << way;
            cached.copy_from_slice(row);
            Ok(())
        })
    }

    /// Writes back every dirty row, and keeps it cached. It stops at a write failure, or the engine would fill memory.
    pub fn drain(&self, engine: &dyn Engine) -> Result<()> {
        (0..self.sets).into_par_iter().try_for_each(|set| {
            self.with_set(set, |set, rows| match (set.dirty != 0).then(|| engine.write_failure()) {
                None => Ok(()),
                Some(Some(failure)) => Err(failure),
                Some(None) => {
                    rows.chunks(self.row_bytes).zip(0..).try_for_each(|(row, way)| write_back(set, way, row, engine))
                }
            })
        })
    }

    /// The engine keys of the dirty rows, in no order.
    pub fn dirty_keys(&self) -> Vec<u64> {
        let mut keys = Vec::new();
        for shard in &self.shards {
            for set in shard.lock().iter() {
                keys.extend((0..WAYS).filter(|way| set.dirty & 1 << way != 0).map(|way| set.tags[way] - 1));
            }
        }
        keys
    }

    /// The engine keys of all its rows, in no order.
    pub fn keys(&self) -> impl Iterator<Item = u64> {
        let tags = self.shards.iter().flat_map(|shard| Vec::from_iter(shard.lock().iter().flat_map(|set| set.tags)));
        tags.filter_map(|tag| tag.checked_sub(1))
    }

    /// Forgets the rows that are not dirty.
    pub fn forget_clean(&self) {
        for shard in &self.shards {
            for Set { tags, references, dirty, .. } in shard.lock().iter_mut() {
                (0..WAYS).filter(|way| *dirty & 1 << way == 0).for_each(|way| (tags[way], references[way]) = (0, 0));
            }
        }
    }

    /// Forgets every row, dirty or not.
    pub fn clear(&self) {
        self.shards.iter().for_each(|shard| shard.lock().fill(Set::default()));
    }

    fn set_of(&self, key: u64) -> Option<usize> {
        (self.sets > 0).then(|| super::bucket_of(key, self.sets))
    }

    fn with_set<T>(&self, set: usize, work: impl FnOnce(&mut Set, &mut [u8]) -> T) -> T {
        let (mut shard, bytes) = (self.shards[set % SHARDS].lock(), WAYS * self.row_bytes);
        // SAFETY: these are the rows of this set alone, and its shard is locked.
        work(&mut shard[set / SHARDS], unsafe { self.rows.slice_mut(set * bytes..(set + 1) * bytes) })
    }
}

fn write_back(set: &mut Set, way: usize, row: &[u8], engine: &dyn Engine) -> Result<()> {
    if set.dirty & 1 << way != 0 {
        engine.put(set.tags[way] - 1, row)?;
        set.dirty &= !(1 << way);
    }
    Ok(())
}
