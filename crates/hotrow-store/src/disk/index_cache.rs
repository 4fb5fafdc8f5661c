//! The blocks of indexes and filters that were used last, in memory of a fixed size.
//!
//! The tree's own cache allocates each block on whichever thread read it. An allocator keeps freed blocks for each
//! thread, so the process would grow for as long as blocks come and go.

use lsm_tree::{
    TableId,
    table::{Block, block::Header},
};
use parking_lot::Mutex;

use super::{pages::Pages, spread};

/// Also the largest block that is kept.
const RING_BYTES: usize = 1 << 20;
/// A ring lists one block for each so many of its bytes, in sets.
const BYTES_A_PLACE: usize = 512;
const WAYS: usize = 8;

/// A block's file, and its offset there.
pub type Name = (TableId, u64);

/// Split by name, so that threads seldom wait for each other.
pub struct IndexCache {
    rings: Vec<Mutex<Ring>>,
}

/// New blocks overwrite the oldest. Positions count on from one lap to the next.
#[derive(Default)]
struct Ring {
    room: usize,
    bytes: Pages,
    end: u64,
    /// Some may have been overwritten since.
    sets: Vec<[Option<Place>; WAYS]>,
}

#[derive(Clone, Copy)]
struct Place {
    name: Name,
    header: Header,
    start: u64,
    length: u32,
}

fn key_of((file, offset): Name) -> u64 {
    file.rotate_left(32) ^ offset
}

impl IndexCache {
    pub fn new(bytes: usize) -> Self {
        let count = bytes.div_ceil(RING_BYTES).max(1);
        Self { rings: (0..count).map(|_| Mutex::new(Ring { room: bytes / count, ..Ring::default() })).collect() }
    }

    fn ring_of(&self, name: Name) -> &Mutex<Ring> {
        &self.rings[spread(key_of(name), self.rings.len())]
    }

    pub fn get(&self, name: Name) -> Option<Block> {
        let mut ring = self.ring_of(name).lock();
        let Place { header, start, length, .. } =
            *ring.set_of(name)?.iter().flatten().find(|place| place.name == name)?;
        let (age, room) = (ring.end - start, ring.room as u64);
        if age > room {
            return None;
        }
        let block = Block { header, data: ring.bytes[(start % room) as usize..][..length as usize].into() };
        // One that is in use is copied ahead before its turn comes.
        if age > room / 4 * 3 {
            ring.push(name, &block);
        }
        Some(block)
    }

    pub fn insert(&self, name: Name, block: &Block) {
        self.ring_of(name).lock().push(name, block);
    }
}

impl Ring {
    fn set_of(&mut self, name: Name) -> Option<&mut [Option<Place>; WAYS]> {
        let number = spread(key_of(name).reverse_bits(), self.sets.len());
        self.sets.get_mut(number)
    }

    fn push(&mut self, name: Name, Block { header, data }: &Block) {
        let (length, room) = (data.len() as u64, self.room as u64);
        if length > room {
            return;
        }
        if self.sets.is_empty() {
            // All is taken at once, so that a long run needs no more memory than a short one.
            self.sets = vec![[None; WAYS]; self.room.div_ceil(WAYS * BYTES_A_PLACE)];
            self.bytes.grow_to(self.room);
            self.bytes.fill(0);
        }
        let start = if self.end % room + length > room { self.end.next_multiple_of(room) } else { self.end };
        self.end = start + length;
        self.bytes[(start % room) as usize..][..data.len()].copy_from_slice(data);
        // Its own way, or else an empty one, or else the oldest.
        let rank = |way: &&mut Option<Place>| way.map_or((true, 0), |place| (place.name != name, place.start + 1));
        if let Some(way) = self.set_of(name).and_then(|set| set.iter_mut().min_by_key(rank)) {
            *way = Some(Place { name, header: *header, start, length: length as u32 });
        }
    }
}

#[cfg(test)]
mod tests {
    use lsm_tree::{Checksum, table::block::BlockType};

    use super::*;

    fn block(name: Name, length: usize) -> Block {
        let mut data = vec![0; length];
        fastrand::Rng::with_seed(name.0 << 32 | name.1).fill(&mut data);
        let (data_length, checksum) = (length as u32, Checksum::from_raw(name.1.into()));
        let header = Header { block_type: BlockType::Index, checksum, data_length, uncompressed_length: data_length };
        Block { header, data: data.into() }
    }

    #[test]
    fn a_block_comes_back_whole_or_not_at_all() {
        let (room, mut rng, mut hits) = (10_000, fastrand::Rng::with_seed(1), 0);
        let cache = IndexCache::new(room);
        // Some are empty, one fills the ring, and one is too large for it.
        let lengths = [0, 1, 511, 512, 513, 700, 1500, 2500, 4096, room, room + 1];
        for _ in 0..20_000 {
            let name = (rng.u64(..2), rng.u64(..lengths.len() as u64));
            let expected = block(name, lengths[name.1 as usize]);
            match cache.get(name) {
                Some(found) => {
                    assert!(found.header == expected.header && found.data == expected.data, "{name:?}");
                    hits += 1;
                }
                None => cache.insert(name, &expected),
            }
        }
        assert!(hits > 2000 && cache.rings[0].lock().bytes.len() == room, "{hits} hits");
    }

    #[test]
    fn a_block_in_use_outlasts_many_laps() {
        let (cache, used, unused) = (IndexCache::new(16 << 10), (0, 0), (0, 1));
        [used, unused].into_iter().for_each(|name| cache.insert(name, &block(name, 1000)));
        for offset in 0..100 {
            cache.insert((1, offset), &block((1, offset), 1000));
            assert!(cache.get(used).is_some());
        }
        assert!(cache.get(unused).is_none());
    }
}
