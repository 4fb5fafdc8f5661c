//! A home in host memory: one group's rows in a flat array, which the host's threads copy to and from staging buffers.

use std::{ops::Range, sync::Arc};

use bytemuck::{cast_slice, cast_slice_mut};
use hotrow_backend::{
    Key, Place, Result, RowFormat,
    host::{self, HostMemory},
    init::Initializer,
    records::Move,
    streaming::Streamer,
};
use rayon::prelude::*;

/// Bytes that one thread copies before it takes more work.
const TASK_BYTES: usize = 64 << 10;
/// How many rows ahead a thread prefetches, to hide the latency of random memory accesses.
const ROWS_AHEAD: usize = 16;

/// One group's packed rows in host memory. Its clones share that memory with no lock, so every
/// method that touches it is `unsafe`.
#[derive(Clone)]
pub struct MemoryStore {
    memory: Arc<HostMemory>,
    format: RowFormat,
}

impl MemoryStore {
    /// Allocates `rows` zeroed rows.
    pub fn new(rows: u64, format: RowFormat) -> Result<Self> {
        let bytes = (rows as usize).saturating_mul(4 * format.packed_pitch());
        Ok(Self { memory: Arc::new(HostMemory::new(bytes)?), format })
    }

    /// Writes the initial weights of the table whose rows lie at `places`.
    ///
    /// # Safety
    /// No other thread may touch those rows until this returns.
    pub unsafe fn initialize(&self, places: Range<Place>, initializer: Initializer) -> Result<()> {
        let (pitch, weight_words) = (self.format.packed_pitch(), self.format.words() as usize);
        // SAFETY: the caller promises that nothing else touches these rows.
        let table =
            unsafe { self.memory.slice_mut::<u32>(places.start.0 as usize * pitch..places.end.0 as usize * pitch) };
        host::threads()?.install(|| {
            let rows = table.par_chunks_mut(pitch).with_min_len(self.task_rows()).enumerate();
            rows.for_each(|(id, words)| initializer.fill(Key(id as u64), self.format, &mut words[..weight_words]));
        })
    }

    /// Copies all its rows to the start of a store that has at least as many of the same format.
    ///
    /// # Safety
    /// No other thread may write this store or touch the `larger` one until this returns.
    pub unsafe fn copy_into(&self, larger: &Self) -> Result<()> {
        let bytes = 0..self.memory.bytes();
        // SAFETY: the caller promises that nothing else touches either.
        let (from, to) = unsafe { (self.memory.slice::<u8>(bytes.clone()), larger.memory.slice_mut::<u8>(bytes)) };
        host::share(from.chunks(TASK_BYTES).zip(to.chunks_mut(TASK_BYTES)), |(from, to)| to.copy_from_slice(from))
    }

    /// Packs the listed rows into `staged`, whose `format` may leave out their optimizer state.
    ///
    /// # Safety
    /// No other thread may write a listed row until this returns.
    pub unsafe fn gather(&self, moves: &[Move], staged: &mut [u32], format: RowFormat) -> Result<()> {
        let pitch = self.pitch_of(format);
        let tasks = moves.chunks(self.task_rows()).zip(staged.chunks_mut(self.task_rows() * pitch));
        host::share(tasks, |(moves, staged)| {
            // Streaming stores, because a device reads lines that are dirty in a core's cache several times more
            // slowly.
            let mut streamer = Streamer::default();
            for (home, packed) in self.homes(moves, |row| host::prefetch(row, 4 * pitch)).zip(staged.chunks_mut(pitch))
            {
                // SAFETY: the range is within a listed row, and the caller promises that nothing writes that row.
                streamer.append(cast_slice_mut(packed), unsafe { self.memory.slice(home..home + 4 * pitch) });
            }
        })
    }

    /// Writes the rows of `staged` to their places. Optimizer state that `format` leaves out stays as it is.
    ///
    /// # Safety
    /// No place may be listed twice, and no other thread may touch a listed row until this returns.
    pub unsafe fn scatter(&self, moves: &[Move], staged: &[u32], format: RowFormat) -> Result<()> {
        let (pitch, bytes) = (self.pitch_of(format), format.bytes());
        let tasks = moves.chunks(self.task_rows()).zip(staged.chunks(self.task_rows() * pitch));
        // Streaming stores read only the cache lines that a row shares with its neighbours, so prefetch just those.
        let prefetch = |row: *const u8| {
            if !row.addr().is_multiple_of(host::LINE_BYTES) {
                host::prefetch_line(row);
            }
            if !(row.addr() + bytes).is_multiple_of(host::LINE_BYTES) {
                host::prefetch_line(row.wrapping_add(bytes));
            }
        };
        host::share(tasks, |(moves, staged)| {
            let mut streamer = Streamer::default();
            for (home, packed) in self.homes(moves, prefetch).zip(staged.chunks(pitch)) {
                // SAFETY: the range is within a listed row, which the caller promises is listed once and otherwise
                // unused.
                streamer.replace(unsafe { self.memory.slice_mut(home..home + bytes) }, &cast_slice(packed)[..bytes]);
            }
        })
    }

    /// The pitch of rows that are staged in `format`. A longer one than this store's would reach into the next row.
    fn pitch_of(&self, format: RowFormat) -> usize {
        assert!(format.packed_pitch() <= self.format.packed_pitch(), "a staged row is longer than a row at home");
        format.packed_pitch()
    }

    fn task_rows(&self) -> usize {
        TASK_BYTES.div_ceil(self.format.bytes())
    }

    /// The byte offset of each listed row. It calls `prefetch` with each row's address [`ROWS_AHEAD`] rows earlier.
    fn homes(&self, moves: &[Move], prefetch: impl Fn(*const u8)) -> impl Iterator<Item = usize> {
        let home_of = |listed: &Move| 4 * listed.place.0 as usize * self.format.packed_pitch();
        let mut ahead = moves.iter().map(move |listed| prefetch(self.memory.address().wrapping_add(home_of(listed))));
        ahead.by_ref().take(ROWS_AHEAD).for_each(drop);
        moves.iter().map(move |listed| {
            ahead.next();
            home_of(listed)
        })
    }
}
