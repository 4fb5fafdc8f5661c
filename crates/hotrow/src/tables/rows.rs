//! Reading and writing chosen rows, wherever their newest copy is.

use hotrow_backend::{
    Buffer, Download, Launcher, Memory, RowFormat, RowOrder, Rows, Stream,
    kernel::{Direction, FarIndex, MoveList, MoveRows},
    records::{Move, move_list_bytes},
};

use super::{Tables, catalog::Entry};
use crate::{Result, cache::Cache, error::ensure, tensor::zeroed};

/// Rows cross in pieces of about this size.
const PIECE_BYTES: usize = 32 << 20;

/// Device memory for one piece: its list, and its weights with no gaps.
struct Piece {
    list: Buffer,
    weights: Rows,
    rows: usize,
}

impl Piece {
    fn new(launcher: &Launcher, rows: usize, width: usize) -> Result<Self> {
        let bytes = PIECE_BYTES.min(launcher.info().limits.binding_bytes / 2);
        let rows = rows.min(bytes / (4 * width).max(size_of::<Move>())).max(1);
        let format = RowFormat { width: width as u32, state: 0 };
        Ok(Self {
            list: launcher.allocate("a list of rows", move_list_bytes(rows), Memory::Device)?,
            weights: launcher.allocate_rows("a copy of rows", rows as u64, format, RowOrder::Planar, Memory::Device)?,
            rows,
        })
    }

    fn buffer(&self) -> &Buffer {
        &self.weights.pages[0].buffer
    }

    fn upload_list(&self, launcher: &Launcher, moves: &[Move]) -> Result<MoveList> {
        launcher.upload(&self.list, 0, &[moves.len() as u32])?;
        launcher.upload(&self.list, size_of::<Move>(), moves)?;
        Ok(MoveList { buffer: self.list.clone(), capacity: moves.len() })
    }
}

/// The group's row for each id.
fn rows_of(entry: &Entry, ids: impl IntoIterator<Item = u64>) -> Result<Vec<u64>> {
    let (name, rows) = (&entry.table.name, entry.table.rows);
    let row = |(position, id)| {
        ensure!(
            id < rows,
            InvalidInput,
            "id {id} at position {position} is outside table {name:?}, which has {rows} rows"
        );
        Ok(entry.rows.start + id)
    };
    ids.into_iter().enumerate().map(row).collect()
}

impl Tables {
    /// Waits, and returns the newest weights of the rows of `table` that have these ids, row after row.
    /// It leaves the cache as it is.
    ///
    /// # Errors
    /// If there is no such table or id, and as for [`crate::Device::wait`].
    pub fn read_rows(&mut self, table: &str, ids: impl IntoIterator<Item = u64>) -> Result<Vec<f32>> {
        self.read(table, ids, true)
    }

    /// Waits, and replaces the weights of the rows of `table` that have these ids. Their optimizer state stays.
    /// If an id comes twice, its last weights count. Batches that are already prefetched see the new weights.
    ///
    /// # Errors
    /// If there is no such table or id, or `weights` is not one row for each id.
    pub fn write_rows(&mut self, table: &str, ids: impl IntoIterator<Item = u64>, weights: &[f32]) -> Result<()> {
        let catalog = self.catalog.clone();
        let entry = catalog.entry(table)?;
        let (rows, width, given) = (rows_of(entry, ids)?, entry.table.width, weights.len());
        let count = rows.len();
        ensure!(
            given == count * width,
            InvalidInput,
            "{count} rows of table {table:?} take {} weights, not {given}",
            count * width
        );
        // Kernels write rows at once, so each may be listed only once.
        let mut places: Vec<_> = (0..count).rev().collect();
        places.sort_by_key(|&place| rows[place]);
        places.dedup_by_key(|place| rows[*place]);

        self.settle()?;
        let piece = Piece::new(self.device.launcher(), places.len(), width)?;
        self.guarded(|tables| {
            for places in places.chunks(piece.rows) {
                let rows: Vec<_> = places.iter().map(|&place| rows[place]).collect();
                let weights =
                    places.iter().map(|&place| &weights[place * width..][..width]).collect::<Vec<_>>().concat();
                tables.write_piece(entry.group, &piece, &rows, &weights)?;
            }
            Ok(tables.device.launcher().wait_idle()?)
        })
    }

    /// Without `newest`, cached rows are read as their home has them.
    pub(crate) fn read(&mut self, table: &str, ids: impl IntoIterator<Item = u64>, newest: bool) -> Result<Vec<f32>> {
        let entry = self.catalog.entry(table)?;
        let (rows, group, width) = (rows_of(entry, ids)?, entry.group, entry.table.width);
        let mut weights = zeroed(rows.len() * width)?;
        self.settle()?;
        let launcher = self.device.launcher();
        let piece = Piece::new(launcher, rows.len(), width)?;
        for (rows, weights) in rows.chunks(piece.rows).zip(weights.chunks_mut(piece.rows * width)) {
            let (moves, list) = self.list_rows(group, &piece, rows)?;
            if let Some(cache) = self.cache_of(group) {
                cache.home().read_weights(launcher, &moves, &list, &piece.weights)?;
            }
            if newest || self.cache_of(group).is_none() {
                self.move_live_rows(group, &piece, list, Direction::Out)?;
            }
            launcher.download(&mut [Download {
                buffer: piece.buffer(),
                offset: 0,
                into: bytemuck::cast_slice_mut(weights),
            }])?;
        }
        self.device.read(Vec::new()).map(|()| weights)
    }

    fn write_piece(&self, group: usize, piece: &Piece, rows: &[u64], weights: &[f32]) -> Result<()> {
        let launcher = self.device.launcher();
        let (moves, list) = self.list_rows(group, piece, rows)?;
        launcher.upload(piece.buffer(), 0, weights)?;
        if let Some(cache) = self.cache_of(group) {
            cache.home().write_weights(launcher, &moves, &list, &piece.weights, weights)?;
        }
        self.move_live_rows(group, piece, list, Direction::In)
    }

    fn cache_of(&self, group: usize) -> Option<&Cache> {
        self.caches.iter().find(|cache| cache.group() == group)
    }

    /// A device table's row is its slot. A cached table's moves start with their place in the piece, for its home.
    fn list_rows(&self, group: usize, piece: &Piece, rows: &[u64]) -> Result<(Vec<Move>, MoveList)> {
        let cached = self.cache_of(group).is_some();
        let listed = |(place, &row)| Move { row, slot: if cached { place } else { row as u32 }, run: 0 };
        let moves: Vec<_> = (0..).zip(rows).map(listed).collect();
        piece.upload_list(self.device.launcher(), &moves).map(|list| (moves, list))
    }

    /// Copies between the piece and those of the listed rows that have a slot.
    fn move_live_rows(&self, group: usize, piece: &Piece, moves: MoveList, direction: Direction) -> Result<()> {
        let launcher = self.device.launcher();
        if let Some(cache) = self.cache_of(group) {
            cache.find_rows(launcher, moves.clone(), false)?;
        }
        let (slots, far) = (self.groups[group].slots.clone(), piece.weights.clone());
        let step = MoveRows { moves, slots, far, far_index: FarIndex::Place, direction, with_state: false };
        Ok(launcher.run(Stream::Compute, step)?)
    }
}
