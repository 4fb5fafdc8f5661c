//! The L2 cache: rows of one size in host memory, which reach the engine only when they leave or are drained.

use hotrow_backend::{Result, host::HostMemory};
use parking_lot::Mutex;
use rayon::prelude::*;

use super::engine::Engine;

const WAYS: usize = 8;
/// The sets are split among this many locks.
const SHARDS: usize = 256;
/// A row outlasts a turn of its set's hand for each time it was read, up to this.
const MOST_HEAT: u8 = 3;

#[derive(Clone, Copy, Default)]
struct Set {
    /// One more than each way's key, or 0.
    tags: [u64; WAYS],
    heat: [u8; WAYS],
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
            if self.heat[way] == 0 {
                return way;
            }
            self.heat[way] -= 1;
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
    /// What a cached row takes beside its own bytes.
    pub const BYTES_A_ROW: usize = size_of::<Set>() / WAYS;

    /// With room for at most `rows`.
    pub fn new(rows: usize, row_bytes: usize) -> Result<Self> {
        let sets = rows / WAYS;
        let rows = HostMemory::new(sets * WAYS * row_bytes)?;
        let shard = |first: usize| Mutex::new(vec![Set::default(); (sets - first).div_ceil(SHARDS)]);
        Ok(Self { shards: (0..SHARDS.min(sets)).map(shard).collect(), sets, rows, row_bytes })
    }

    /// Copies the start of a row, if it is here.
    pub fn read(&self, key: u64, into: &mut [u8]) -> bool {
        let read = |set: &mut Set, rows: &mut [u8]| {
            let way = set.find(key)?;
            set.heat[way] = MOST_HEAT.min(set.heat[way] + 1);
            into.copy_from_slice(&rows[way * self.row_bytes..][..into.len()]);
            Some(())
        };
        self.set_of(key).and_then(|set| self.with_set(set, read)).is_some()
    }

    /// Keeps a row. One that is not `dirty` must be the engine's, and newest.
    pub fn write(&self, key: u64, row: &[u8], dirty: bool, engine: &dyn Engine) -> Result<()> {
        let Some(set) = self.set_of(key) else { return if dirty { engine.put(key, row) } else { Ok(()) } };
        self.with_set(set, |set, rows| {
            let way = set.find(key).unwrap_or_else(|| set.choose_victim());
            let slot = &mut rows[way * self.row_bytes..][..self.row_bytes];
            if set.tags[way] != key + 1 {
                // Under the lock, so that whoever misses the victim here finds it there.
                clean(set, way, slot, engine)?;
            }
            set.tags[way] = key + 1;
            set.dirty |= u8::from(dirty) << way;
            slot.copy_from_slice(row);
            Ok(())
        })
    }

    /// Gives the engine every changed row. They stay cached. It stops at a setback, rather than fill memory.
    pub fn drain(&self, engine: &dyn Engine) -> Result<()> {
        (0..self.sets).into_par_iter().try_for_each(|set| {
            self.with_set(set, |set, rows| match (set.dirty != 0).then(|| engine.setback()) {
                None => Ok(()),
                Some(Some(setback)) => Err(setback),
                Some(None) => {
                    rows.chunks(self.row_bytes).zip(0..).try_for_each(|(row, way)| clean(set, way, row, engine))
                }
            })
        })
    }

    /// The keys of the changed rows, in no order.
    pub fn dirty_keys(&self) -> Vec<u64> {
        let mut keys = Vec::new();
        for shard in &self.shards {
            for set in shard.lock().iter() {
                keys.extend((0..WAYS).filter(|way| set.dirty & 1 << way != 0).map(|way| set.tags[way] - 1));
            }
        }
        keys
    }

    /// Forgets the rows that are not changed.
    pub fn forget_clean(&self) {
        for shard in &self.shards {
            for Set { tags, heat, dirty, .. } in shard.lock().iter_mut() {
                (0..WAYS).filter(|way| *dirty & 1 << way == 0).for_each(|way| (tags[way], heat[way]) = (0, 0));
            }
        }
    }

    /// Forgets every row, changed or not.
    pub fn clear(&self) {
        self.shards.iter().for_each(|shard| shard.lock().fill(Set::default()));
    }

    fn set_of(&self, key: u64) -> Option<usize> {
        (self.sets > 0).then(|| super::spread(key, self.sets))
    }

    fn with_set<T>(&self, set: usize, work: impl FnOnce(&mut Set, &mut [u8]) -> T) -> T {
        let (mut shard, bytes) = (self.shards[set % SHARDS].lock(), WAYS * self.row_bytes);
        // SAFETY: these are the rows of this set alone, and its shard is locked.
        work(&mut shard[set / SHARDS], unsafe { self.rows.slice_mut(set * bytes..(set + 1) * bytes) })
    }
}

fn clean(set: &mut Set, way: usize, row: &[u8], engine: &dyn Engine) -> Result<()> {
    if set.dirty & 1 << way != 0 {
        engine.put(set.tags[way] - 1, row)?;
        set.dirty &= !(1 << way);
    }
    Ok(())
}
