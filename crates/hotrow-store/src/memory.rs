use std::{ops::Range, sync::Arc};

use hotrow_backend::{
    Result, RowFormat,
    host::{self, HostMemory},
    init::Initializer,
    records::Move,
};
use rayon::prelude::*;

/// Bytes that one thread copies before it takes more work.
const TASK_BYTES: usize = 256 << 10;
/// How many rows ahead a thread asks for, to hide the latency of random memory.
const ROWS_AHEAD: usize = 8;

/// One group's rows in host memory, packed. Callers order their calls so that no two touch one row at once.
#[derive(Clone)]
pub struct MemoryStore {
    memory: Arc<HostMemory>,
    format: RowFormat,
}

impl MemoryStore {
    /// Allocates `rows` zeroed rows.
    pub fn new(rows: u64, format: RowFormat) -> Result<Self> {
        let bytes = (rows as usize).saturating_mul(4 * format.packed_pitch());
        Ok(Self::over(Arc::new(HostMemory::new(bytes)?), format))
    }

    /// Keeps rows in memory that a device may also read.
    pub fn over(memory: Arc<HostMemory>, format: RowFormat) -> Self {
        Self { memory, format }
    }

    /// Writes the initial weights of the table that has `rows`.
    pub fn initialize(&self, rows: Range<u64>, initializer: Initializer) -> Result<()> {
        let (pitch, weight_words) = (self.format.packed_pitch(), self.format.words() as usize);
        // SAFETY: the caller has not yet shared these rows.
        let table = unsafe { self.memory.slice_mut::<u32>(rows.start as usize * pitch..rows.end as usize * pitch) };
        host::threads()?.install(|| {
            let rows = table.par_chunks_mut(pitch).with_min_len(self.task_rows()).enumerate();
            rows.for_each(|(row, words)| initializer.fill(row as u64, self.format, &mut words[..weight_words]));
        });
        Ok(())
    }

    /// Packs the listed rows into `parcel`, whose `format` may leave out their optimizer state.
    pub fn gather(&self, moves: &[Move], parcel: &mut [u32], format: RowFormat) -> Result<()> {
        let pitch = format.packed_pitch();
        let tasks = moves.par_chunks(self.task_rows()).zip(parcel.par_chunks_mut(self.task_rows() * pitch));
        host::threads()?.install(|| {
            tasks.for_each(|(moves, parcel)| {
                for (home, packed) in self.homes(moves).zip(parcel.chunks_mut(pitch)) {
                    // SAFETY: by the type's contract, nothing writes this row now.
                    packed.copy_from_slice(unsafe { self.memory.slice(home..home + pitch) });
                }
            });
        });
        Ok(())
    }

    /// Puts the rows of `parcel` home. What its `format` leaves out stays. No row may be listed twice.
    pub fn scatter(&self, moves: &[Move], parcel: &[u32], format: RowFormat) -> Result<()> {
        let (pitch, words) = (format.packed_pitch(), format.bytes() / 4);
        let tasks = moves.par_chunks(self.task_rows()).zip(parcel.par_chunks(self.task_rows() * pitch));
        host::threads()?.install(|| {
            tasks.for_each(|(moves, parcel)| {
                for (home, packed) in self.homes(moves).zip(parcel.chunks(pitch)) {
                    // SAFETY: the rows are distinct, and by the type's contract nothing else touches them now.
                    unsafe { self.memory.slice_mut(home..home + words) }.copy_from_slice(&packed[..words]);
                }
            });
        });
        Ok(())
    }

    fn task_rows(&self) -> usize {
        TASK_BYTES.div_ceil(self.format.bytes())
    }

    /// The first word of each listed row.
    fn homes(&self, moves: &[Move]) -> impl Iterator<Item = usize> {
        let pitch = self.format.packed_pitch();
        moves.iter().enumerate().map(move |(place, listed)| {
            if let Some(later) = moves.get(place + ROWS_AHEAD) {
                host::prefetch(self.memory.address().wrapping_add(later.row as usize * pitch * 4), pitch * 4);
            }
            listed.row as usize * pitch
        })
    }
}
