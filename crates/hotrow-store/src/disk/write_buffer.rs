//! Rows on their way to a file. The tree's own buffer is a skip list, which took a third of the time of training.

use std::{collections::HashMap, ops::Range};

use parking_lot::RwLock;

use super::pages::Pages;

/// What a row takes beside its own bytes, with the slack of the map and the list that sorts it.
const BYTES_A_ROW: usize = 80;
/// The buffer is full when one shard is, so each needs enough rows to fill evenly.
const SHARD_BYTES: usize = 1 << 20;

/// Split by key, so that threads seldom wait for each other.
pub struct WriteBuffer {
    shards: Vec<Locked>,
}

/// On cache lines of its own.
#[repr(align(128))]
struct Locked(RwLock<Shard>);

struct Shard {
    places: HashMap<u64, Range<usize>>,
    rows: Pages,
    used: usize,
    room: usize,
}

impl Shard {
    fn new(room: usize) -> Self {
        Self { places: HashMap::new(), rows: Pages::default(), used: 0, room }
    }

    fn is_full(&self) -> bool {
        self.used + BYTES_A_ROW * self.places.len() >= self.room
    }

    fn rows(&self) -> impl Iterator<Item = (u64, &[u8])> {
        self.places.iter().map(|(&key, place)| (key, &self.rows[place.clone()]))
    }
}

impl WriteBuffer {
    /// One that is full at about `room` bytes. It takes rows beyond that too.
    pub fn new(room: usize) -> Self {
        let count = room.div_ceil(SHARD_BYTES).max(1);
        Self { shards: (0..count).map(|_| Locked(Shard::new(room / count).into())).collect() }
    }

    fn shards(&self) -> impl Iterator<Item = &RwLock<Shard>> {
        self.shards.iter().map(|shard| &shard.0)
    }

    fn shard_of(&self, key: u64) -> &RwLock<Shard> {
        // L2 is drained in the order of the keys' own spread, which would fill one shard at a time.
        &self.shards[super::spread(key.reverse_bits(), self.shards.len())].0
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.shards().all(|shard| shard.read().places.is_empty())
    }

    pub fn is_full(&self) -> bool {
        self.shards().any(|shard| shard.read().is_full())
    }

    pub fn keys(&self) -> Vec<u64> {
        self.shards().flat_map(|shard| shard.read().places.keys().copied().collect::<Vec<_>>()).collect()
    }

    pub fn with_row<T>(&self, key: u64, read: impl FnOnce(&[u8]) -> T) -> Option<T> {
        let shard = self.shard_of(key).read();
        shard.places.get(&key).map(|place| read(&shard.rows[place.clone()]))
    }

    /// Says whether it found the buffer full. A key's rows all have one size.
    pub fn put(&self, key: u64, row: &[u8]) -> bool {
        let shard = &mut *self.shard_of(key).write();
        let place = shard.places.entry(key).or_insert(shard.used..shard.used + row.len()).clone();
        shard.used = shard.used.max(place.end);
        shard.rows.grow_to(shard.used.max(shard.room));
        shard.rows[place].copy_from_slice(row);
        shard.is_full()
    }

    /// Trades rows with a buffer of the same room. Each row is in one of the two at all times.
    pub fn swap(&self, other: &Self) {
        for (ours, theirs) in self.shards().zip(other.shards()) {
            let mut ours = ours.write();
            std::mem::swap(&mut *ours, &mut *theirs.write());
        }
    }

    pub fn with_sorted<T>(&self, read: impl FnOnce(&[(u64, &[u8])]) -> T) -> T {
        let shards: Vec<_> = self.shards().map(RwLock::read).collect();
        let mut rows: Vec<_> = shards.iter().flat_map(|shard| shard.rows()).collect();
        rows.sort_unstable_by_key(|&(key, _)| key);
        read(&rows)
    }

    /// Keeps its memory.
    pub fn clear(&self) {
        for mut shard in self.shards().map(RwLock::write) {
            shard.places.clear();
            shard.used = 0;
        }
    }

    /// Frees the memory of an empty buffer.
    pub fn release(&self) {
        for mut shard in self.shards().map(RwLock::write) {
            assert!(shard.places.is_empty(), "rows would be lost");
            *shard = Shard::new(shard.room);
        }
    }
}
