//! Rows on their way to a file. The tree's own buffer is a skip list, which took a third of the time of training.

use std::{collections::HashMap, ops::Range};

/// What a row takes beside its own bytes, with the slack of the map and the list that sorts it.
const BYTES_A_ROW: usize = 80;

pub struct WriteBuffer {
    places: HashMap<u64, Range<usize>>,
    rows: Vec<u8>,
    room: usize,
}

impl WriteBuffer {
    /// One that is full at `room` bytes. It takes rows beyond that too.
    pub fn new(room: usize) -> Self {
        Self { places: HashMap::new(), rows: Vec::with_capacity(room), room }
    }

    pub fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.rows.len() + BYTES_A_ROW * self.places.len() >= self.room
    }

    pub fn get(&self, key: u64) -> Option<&[u8]> {
        self.places.get(&key).map(|place| &self.rows[place.clone()])
    }

    /// A key's rows all have one size.
    pub fn put(&mut self, key: u64, row: &[u8]) {
        let end = self.rows.len();
        let place = self.places.entry(key).or_insert(end..end + row.len()).clone();
        if place.start == end { self.rows.extend_from_slice(row) } else { self.rows[place].copy_from_slice(row) }
    }

    pub fn sorted(&self) -> impl Iterator<Item = (u64, &[u8])> {
        let mut rows: Vec<_> = self.places.iter().map(|(&key, place)| (key, &self.rows[place.clone()])).collect();
        rows.sort_unstable_by_key(|&(key, _)| key);
        rows.into_iter()
    }

    /// Keeps its memory, which an allocator would otherwise hold once for every thread.
    pub fn clear(&mut self) {
        self.places.clear();
        self.rows.clear();
    }

    /// Gives back the memory of an empty buffer.
    pub fn release(&mut self) {
        assert!(self.is_empty(), "rows would be lost");
        *self = Self::new(self.room);
    }
}
