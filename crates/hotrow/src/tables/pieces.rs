//! Copying the stored words of chosen rows to and from the host, wherever their newest copy is.

use std::ops::Range;

use hotrow_backend::{
    Buffer, Download, Launcher, Memory, RowFormat, RowOrder, Rows, Stream, host,
    kernel::{Direction, FarIndex, MoveList, MoveRows, Part},
    records::{Move, move_list_bytes},
};
use hotrow_store::checkpoint::part_rows;

use super::Tables;
use crate::{Result, cache::Cache, error::ensure};

/// Rows cross in pieces of about this size.
const PIECE_BYTES: usize = 32 << 20;

/// Some rows of one table.
pub struct Chosen {
    group: usize,
    /// The group's row for each id.
    rows: Vec<u64>,
    /// The part of each that is copied.
    pub format: RowFormat,
}

impl Chosen {
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn without_state(self) -> Self {
        Self { format: self.format.without_state(), ..self }
    }
}

/// Which copy of a cached row to read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Version {
    Newest,
    /// Its home's, whatever the cache holds.
    #[cfg(feature = "internals")]
    AtHome,
}

/// Device memory for one piece: its list, and its packed rows.
struct Piece {
    group: usize,
    list: Buffer,
    rows: Rows,
}

impl Piece {
    /// With room for `count` rows, or else for as many as cross at once.
    fn new(launcher: &Launcher, group: usize, count: usize, format: RowFormat) -> Result<Self> {
        let bytes = PIECE_BYTES.min(launcher.info().limits.binding_bytes / 2);
        let rows = count.min(bytes / (4 * format.packed_pitch()).max(size_of::<Move>())).max(1);
        Ok(Self {
            group,
            list: launcher.allocate("a list of rows", move_list_bytes(rows), Memory::Device)?,
            rows: launcher.allocate_rows("a copy of rows", rows as u64, format, RowOrder::Packed, Memory::Device)?,
        })
    }

    fn room(&self) -> usize {
        self.rows.count() as usize
    }

    fn buffer(&self) -> &Buffer {
        &self.rows.pages[0].buffer
    }
}

impl Tables {
    /// The rows of `table` that have these ids, state included.
    pub(super) fn choose(&self, table: &str, ids: impl IntoIterator<Item = u64>) -> Result<Chosen> {
        let entry = self.catalog.entry(table)?;
        let count = entry.table.rows;
        let row = |(position, id)| {
            ensure!(
                id < count,
                InvalidInput,
                "id {id} at position {position} is outside table {table:?}, which has {count} rows"
            );
            Ok(entry.rows.start + id)
        };
        // A disk table can have more ids than memory has room to list.
        let ids = ids.into_iter();
        let listing = host::check_fits(ids.size_hint().0.min(count as usize) * size_of::<u64>());
        listing.map_err(|error| error.during(format_args!("the ids for table {table:?}")))?;
        let rows = ids.enumerate().map(row).collect::<Result<_>>()?;
        Ok(Chosen { group: entry.group, rows, format: self.groups[entry.group].format() })
    }

    /// Waits, and shows `visit` each row's place among the chosen, and its words.
    pub(super) fn read_words(
        &mut self,
        chosen: &Chosen,
        version: Version,
        mut visit: impl FnMut(usize, &[u32]),
    ) -> Result<()> {
        self.settle()?;
        let (piece, format) = (self.piece_for(chosen)?, chosen.format);
        for (rows, first) in chosen.rows.chunks(piece.room()).zip((0..).step_by(piece.room())) {
            let words = self.read_piece(&piece, rows, version)?;
            let rows = words.chunks(format.packed_pitch()).zip(first..);
            rows.for_each(|(row, place)| visit(place, &row[..format.bytes() / 4]));
        }
        self.device.read(Vec::new())
    }

    /// Waits, and has `edit` change the words of each row, given the last place that it has among the chosen.
    /// They start as zeros if only weights are chosen, and otherwise as they are.
    pub(super) fn write_words(&mut self, chosen: &Chosen, mut edit: impl FnMut(usize, &mut [u32])) -> Result<()> {
        // Kernels write rows at once, so each may be listed only once.
        let mut places: Vec<_> = (0..chosen.len()).rev().collect();
        places.sort_by_key(|&place| chosen.rows[place]);
        places.dedup_by_key(|place| chosen.rows[*place]);

        self.settle()?;
        let (piece, format) = (self.piece_for(chosen)?, chosen.format);
        for places in places.chunks(piece.room()) {
            // Rows would pile up in memory for a disk that has failed.
            self.check_store()?;
            self.guarded(|tables| {
                let rows: Vec<_> = places.iter().map(|&place| chosen.rows[place]).collect();
                let mut words = match format.state {
                    0 => vec![0; rows.len() * format.packed_pitch()],
                    _ => tables.read_piece(&piece, &rows, Version::Newest)?,
                };
                let listed = words.chunks_mut(format.packed_pitch()).zip(places);
                listed.for_each(|(row, &place)| edit(place, &mut row[..format.bytes() / 4]));
                tables.write_piece(&piece, &rows, &words)
            })?;
        }
        self.guarded(|tables| Ok(tables.device.launcher().wait_idle()?))
    }

    /// Shows `visit` all the rows of `table`, packed, a piece at a time. The streams must be idle.
    pub(super) fn read_table(&self, table: &str, mut visit: impl FnMut(&[u32]) -> Result<()>) -> Result<()> {
        let (piece, rows) = self.piece_for_table(table)?;
        for first in rows.clone().step_by(piece.room()) {
            let listed: Vec<_> = (first..rows.end).take(piece.room()).collect();
            visit(&self.read_piece(&piece, &listed, Version::Newest)?)?;
        }
        Ok(())
    }

    /// Something that takes distinct ids of `table`, and replaces their rows with packed ones. Likewise.
    pub(super) fn table_writer(&self, table: &str) -> Result<impl FnMut(&[u64], &[u32]) -> Result<()>> {
        let (piece, rows) = self.piece_for_table(table)?;
        Ok(move |ids: &[u64], words: &[u32]| {
            let pieces = ids.chunks(piece.room()).zip(words.chunks(piece.room() * piece.rows.format.packed_pitch()));
            for (ids, words) in pieces {
                self.write_piece(&piece, &ids.iter().map(|id| rows.start + id).collect::<Vec<_>>(), words)?;
            }
            // Uploads would otherwise queue up without bound.
            Ok(self.device.launcher().wait_idle()?)
        })
    }

    fn piece_for(&self, chosen: &Chosen) -> Result<Piece> {
        Piece::new(self.device.launcher(), chosen.group, chosen.len(), chosen.format)
    }

    /// Also returns the table's rows among its group's.
    fn piece_for_table(&self, table: &str) -> Result<(Piece, Range<u64>)> {
        let entry = self.catalog.entry(table)?;
        let format = self.groups[entry.group].format();
        let count = part_rows(format).min(entry.table.rows as usize);
        Ok((Piece::new(self.device.launcher(), entry.group, count, format)?, entry.rows.clone()))
    }

    fn read_piece(&self, piece: &Piece, rows: &[u64], version: Version) -> Result<Vec<u32>> {
        let (launcher, cache) = (self.device.launcher(), self.cache_of(piece.group));
        let (moves, list) = self.list_rows(piece, rows)?;
        if let Some(cache) = cache {
            cache.home().read(launcher, &moves, &list, &piece.rows)?;
        }
        if version == Version::Newest || cache.is_none() {
            self.move_live_rows(piece, list, Direction::Out)?;
        }
        let mut words = vec![0; rows.len() * piece.rows.format.packed_pitch()];
        let into = bytemuck::cast_slice_mut(&mut words);
        launcher.download(&mut [Download { buffer: piece.buffer(), offset: 0, into }])?;
        Ok(words)
    }

    fn write_piece(&self, piece: &Piece, rows: &[u64], words: &[u32]) -> Result<()> {
        let launcher = self.device.launcher();
        let (moves, list) = self.list_rows(piece, rows)?;
        launcher.upload(piece.buffer(), 0, words)?;
        if let Some(cache) = self.cache_of(piece.group) {
            cache.home().write(launcher, &moves, &list, &piece.rows, words)?;
        }
        self.move_live_rows(piece, list, Direction::In)
    }

    fn cache_of(&self, group: usize) -> Option<&Cache> {
        self.caches.iter().find(|cache| cache.group() == group)
    }

    /// A device table's row is its slot. A cached table's moves start with their place in the piece, for its home.
    fn list_rows(&self, piece: &Piece, rows: &[u64]) -> Result<(Vec<Move>, MoveList)> {
        let (launcher, cached) = (self.device.launcher(), self.cache_of(piece.group).is_some());
        let listed = |(place, &row)| Move { row, slot: if cached { place } else { row as u32 }, run: 0 };
        let moves: Vec<_> = (0..).zip(rows).map(listed).collect();
        launcher.upload(&piece.list, 0, &[moves.len() as u32])?;
        launcher.upload(&piece.list, size_of::<Move>(), &moves)?;
        let list = MoveList { buffer: piece.list.clone(), capacity: moves.len() };
        Ok((moves, list))
    }

    /// Copies between the piece and those of the listed rows whose slot has all that the piece holds.
    fn move_live_rows(&self, piece: &Piece, moves: MoveList, direction: Direction) -> Result<()> {
        let (launcher, with_state) = (self.device.launcher(), piece.rows.format.state > 0);
        if let Some(cache) = self.cache_of(piece.group) {
            cache.find_rows(launcher, moves.clone(), with_state)?;
        }
        let (slots, far) = (self.groups[piece.group].slots.clone(), piece.rows.clone());
        let step = MoveRows {
            moves,
            part: Part::WHOLE,
            slots,
            far,
            far_index: FarIndex::Place,
            direction,
            with_state,
            order: None,
        };
        Ok(launcher.run(Stream::Compute, step)?)
    }
}
