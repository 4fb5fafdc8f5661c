//! Where a cached group's rows live when they are not on the device.

use hotrow_backend::{
    HostAccess, Launcher, Memory, RowFormat, RowOrder, Rows, Stream, host,
    kernel::{Direction, FarIndex, InitRows, MoveList, MoveRows},
    records::Move,
};
use hotrow_store::{MemoryStore, disk::DiskRows};

use super::{CacheShape, TableRows};
use crate::Result;

/// Rows that the host reads and writes.
#[derive(Clone)]
pub enum HostRows {
    Memory(MemoryStore),
    Disk(DiskRows),
}

impl HostRows {
    /// Packs a plan's misses, on a worker. A disk's failure is its store's, and not the device's.
    pub fn fetch(&self, moves: &[Move], parcel: &mut [u32], format: RowFormat) -> hotrow_backend::Result<()> {
        match self {
            Self::Memory(store) => store.gather(moves, parcel, format)?,
            Self::Disk(rows) => rows.fetch(moves, parcel, format),
        }
        Ok(())
    }

    /// Puts a plan's victims home, likewise.
    pub fn write_back(&self, moves: &[Move], parcel: &[u32], format: RowFormat) -> hotrow_backend::Result<()> {
        match self {
            Self::Memory(store) => store.scatter(moves, parcel, format)?,
            Self::Disk(rows) => rows.write_back(moves, parcel, format),
        }
        Ok(())
    }
}

pub enum Home {
    /// The direct path: kernels fetch rows, and a worker puts victims home. A forward-only plan has no victims, so the
    /// worker may fetch for it.
    Shared { rows: Rows, store: HostRows, stages_forward_only: bool },
    /// The direct path where the host cannot write the memory: kernels do both.
    KernelsOnly(Rows),
    /// The staged path: a worker does both.
    Staged(HostRows),
}

impl Home {
    /// Allocates the rows in host memory, and writes their initial weights.
    pub fn in_memory(
        launcher: &Launcher,
        name: &str,
        shape: &CacheShape,
        tables: &[TableRows],
        staged: Option<bool>,
        stages_forward_only: Option<bool>,
    ) -> Result<Self> {
        let mapped = || launcher.allocate_rows(name, shape.rows, shape.format, RowOrder::Packed, Memory::HostVisible);
        let initialized = |store: MemoryStore| -> Result<_> {
            tables.iter().cloned().try_for_each(|(table, initializer)| store.initialize(table, initializer))?;
            Ok(HostRows::Memory(store))
        };
        let (info, threads) = (launcher.info(), host::threads()?.current_num_threads());
        let is_discrete = info.host_access == HostAccess::Shared && !info.uses_host_memory;
        let is_faster = |training| is_discrete && packs_faster(shape.rows, shape.format, training, threads);
        let staged = staged.unwrap_or(is_faster(true));
        Ok(match info.host_access {
            HostAccess::Shared if !staged => {
                let rows = mapped()?;
                let store = MemoryStore::over(rows.pages[0].buffer.host()?.clone(), shape.format);
                let stages_forward_only = stages_forward_only.unwrap_or(is_faster(false));
                Self::Shared { rows, store: initialized(store)?, stages_forward_only }
            }
            HostAccess::Kernels if !staged => {
                let rows = mapped()?;
                for (table, initializer) in tables.iter().cloned() {
                    launcher.run(Stream::Compute, InitRows { rows: rows.clone(), table, initializer })?;
                }
                Self::KernelsOnly(rows)
            }
            _ => {
                let store = MemoryStore::new(shape.rows, shape.format).map_err(|error| error.during(name))?;
                Self::Staged(initialized(store)?)
            }
        })
    }

    pub fn on_disk(rows: DiskRows) -> Self {
        Self::Staged(HostRows::Disk(rows))
    }

    /// The rows from which a worker packs a plan's misses, unless a kernel fetches them.
    pub(super) fn staged_from(&self, training: bool) -> Option<&HostRows> {
        match self {
            Self::Staged(store) => Some(store),
            Self::Shared { store, stages_forward_only: true, .. } if !training => Some(store),
            _ => None,
        }
    }

    /// With two, one plan's victims are shipped while a worker has the last one's. That needs streams that overlap,
    /// and a disk is too slow to gain.
    pub(super) fn exchanges(&self, launcher: &Launcher) -> usize {
        let is_on_disk = matches!(self, Self::Staged(HostRows::Disk(_)));
        if launcher.info().host_access == HostAccess::Shared && !is_on_disk { 2 } else { 1 }
    }

    /// Copies the listed rows to `piece`, which is one packed page. `list` holds `moves`, whose slots count from 0.
    pub fn read(&self, launcher: &Launcher, moves: &[Move], list: &MoveList, piece: &Rows) -> Result<()> {
        match self {
            Self::KernelsOnly(rows) => move_rows(launcher, rows, list, piece, Direction::In),
            Self::Shared { store, .. } | Self::Staged(store) => {
                let mut words = vec![0; moves.len() * piece.format.packed_pitch()];
                match store {
                    HostRows::Memory(store) => store.gather(moves, &mut words, piece.format)?,
                    HostRows::Disk(rows) => rows.gather(moves, &mut words, piece.format)?,
                }
                Ok(launcher.upload(&piece.pages[0].buffer, 0, &words)?)
            }
        }
    }

    /// The other way. `piece` holds `words`.
    pub fn write(
        &self,
        launcher: &Launcher,
        moves: &[Move],
        list: &MoveList,
        piece: &Rows,
        words: &[u32],
    ) -> Result<()> {
        match self {
            Self::KernelsOnly(rows) => move_rows(launcher, rows, list, piece, Direction::Out),
            Self::Shared { store, .. } | Self::Staged(store) => Ok(match store {
                HostRows::Memory(store) => store.scatter(moves, words, piece.format),
                HostRows::Disk(rows) => rows.scatter(moves, words, piece.format),
            }?),
        }
    }
}

/// Whether host threads would fetch the rows faster than a kernel. A GPU takes as long to translate a narrow row's
/// address as a wide one's, unless the table is small enough for it to remember them.
fn packs_faster(rows: u64, format: RowFormat, training: bool, threads: usize) -> bool {
    const MOST_BYTES_A_MISS: usize = 544;
    const LEAST_BYTES: u64 = 1 << 30;
    const LEAST_THREADS: usize = 8;
    // In training the threads also put a victim home for each miss.
    let bytes_a_miss = if training { 2 * format.bytes() } else { format.without_state().bytes() };
    let is_large = rows.saturating_mul(format.bytes() as u64) >= LEAST_BYTES;
    bytes_a_miss <= MOST_BYTES_A_MISS && is_large && threads >= LEAST_THREADS
}

fn move_rows(launcher: &Launcher, home: &Rows, list: &MoveList, piece: &Rows, direction: Direction) -> Result<()> {
    let (moves, slots, far) = (list.clone(), piece.clone().into(), home.clone());
    let with_state = piece.format.state > 0;
    Ok(launcher.run(
        Stream::Compute,
        MoveRows { moves, slots, far, far_index: FarIndex::Row, direction, with_state, order: None },
    )?)
}

#[test]
fn only_a_large_table_of_narrow_rows_is_packed_and_only_by_many_threads() {
    let format = |width, state| RowFormat { encoding: hotrow_backend::Encoding::F32, width, state };
    let packs = |rows, format, threads| [true, false].map(|training| packs_faster(rows, format, training, threads));
    assert_eq!(packs(1 << 22, format(64, 1), 8), [true, true]);
    assert_eq!([packs(1 << 21, format(64, 1), 8), packs(1 << 22, format(64, 1), 7)], [[false; 2]; 2]);
    assert_eq!([packs(1 << 22, format(128, 1), 8), packs(1 << 22, format(128, 256), 8)], [[false, true]; 2]);
    assert_eq!(packs(1 << 22, format(256, 0), 8), [false; 2]);
}
