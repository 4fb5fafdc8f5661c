//! Where a cached group's rows live when they are not on the device.

use hotrow_backend::{
    HostAccess, Launcher, Memory, RowOrder, Rows, Stream,
    kernel::{Direction, FarIndex, InitRows, MoveList, MoveRows},
    records::Move,
};
use hotrow_store::MemoryStore;

use super::{CacheShape, TableRows};
use crate::Result;

pub enum Home {
    /// The direct path: kernels fetch rows, and a worker puts victims home.
    Shared(Rows, MemoryStore),
    /// The direct path where the host cannot write the memory: kernels do both.
    KernelsOnly(Rows),
    /// The staged path: a worker does both.
    Staged(MemoryStore),
}

impl Home {
    pub(super) fn new(
        launcher: &Launcher,
        name: &str,
        shape: &CacheShape,
        tables: &[TableRows],
        staged: bool,
    ) -> Result<Self> {
        let mapped = || launcher.allocate_rows(name, shape.rows, shape.format, RowOrder::Packed, Memory::HostVisible);
        let home = match launcher.info().host_access {
            HostAccess::Shared if !staged => {
                let rows = mapped()?;
                let store = MemoryStore::over(rows.pages[0].buffer.host()?.clone(), shape.format);
                Self::Shared(rows, store)
            }
            HostAccess::Kernels if !staged => Self::KernelsOnly(mapped()?),
            _ => Self::Staged(MemoryStore::new(shape.rows, shape.format).map_err(|error| error.during(name))?),
        };
        for (table, initializer) in tables.iter().cloned() {
            match &home {
                Self::Shared(_, store) | Self::Staged(store) => store.initialize(table, initializer)?,
                Self::KernelsOnly(rows) => {
                    launcher.run(Stream::Compute, InitRows { rows: rows.clone(), table, initializer })?
                }
            }
        }
        Ok(home)
    }

    /// With two, one plan's victims are shipped while the last one's are put home. Only this path can overlap them.
    pub(super) fn exchanges(&self) -> usize {
        if matches!(self, Self::Shared(..)) { 2 } else { 1 }
    }

    /// Copies the listed rows' weights to `piece`, which is one page. `list` holds `moves`, whose slots count from 0.
    pub fn read_weights(&self, launcher: &Launcher, moves: &[Move], list: &MoveList, piece: &Rows) -> Result<()> {
        match self {
            Self::KernelsOnly(rows) => move_weights(launcher, rows, list, piece, Direction::In),
            Self::Shared(_, store) | Self::Staged(store) => {
                let mut weights = vec![0; moves.len() * piece.format.width as usize];
                store.gather(moves, &mut weights, piece.format)?;
                Ok(launcher.upload(&piece.pages[0].buffer, 0, &weights)?)
            }
        }
    }

    /// The other way. `piece` holds `weights`.
    pub fn write_weights(
        &self,
        launcher: &Launcher,
        moves: &[Move],
        list: &MoveList,
        piece: &Rows,
        weights: &[f32],
    ) -> Result<()> {
        match self {
            Self::KernelsOnly(rows) => move_weights(launcher, rows, list, piece, Direction::Out),
            Self::Shared(_, store) | Self::Staged(store) => {
                Ok(store.scatter(moves, bytemuck::cast_slice(weights), piece.format)?)
            }
        }
    }
}

fn move_weights(launcher: &Launcher, home: &Rows, list: &MoveList, piece: &Rows, direction: Direction) -> Result<()> {
    let (moves, slots, far) = (list.clone(), piece.clone().into(), home.clone());
    Ok(launcher
        .run(Stream::Compute, MoveRows { moves, slots, far, far_index: FarIndex::Row, direction, with_state: false })?)
}
