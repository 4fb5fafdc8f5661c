//! How lookups see all of a change file's rows at once, while those are still being written into the tables.
//!
//! Where requests run side by side, their kernels look in a *patch* first: a hash table of the changed rows. So nobody reads a
//! row that is being written. Where requests take turns, each first writes the changed rows that it needs.

use std::{
    hash::{BuildHasher, RandomState},
    ops::Range,
    sync::Arc,
};

use hotrow_backend::{
    Buffer, Key, Launcher, Memory, host,
    kernel::{Patch, PatchCell, PatchIndex},
    records::NONE,
};
use hotrow_cpu::HostRequest;
use parking_lot::Mutex;

use crate::{
    ErrorKind, Placement, Result, Tables, ensure, heap,
    io::{KeyPlaces, Pieces, Staged},
    tables::Catalog,
};

/// Rows are uploaded this much at a time, so that a lookup's own copy never waits for more.
const UPLOAD_WORDS: usize = 1 << 18;
const WHAT: &str = "the changed rows";

pub struct HostPatch {
    pub staged: Staged,
    /// Set once the tables have made room, before any lookup sees the patch.
    pub keys: KeyPlaces,
    cells: Vec<PatchCell>,
    salt: u32,
    /// For each of the catalog's tables that has changes: its position in `staged`, and its first row among its group's.
    tables: Vec<Option<(usize, u32)>>,
    /// Only the holder of the tables' lock uses it.
    writing: Mutex<Writing>,
}

/// How far the changes have been written, where requests take turns.
struct Writing {
    /// A bit for each cell, which is set once the tables have its row.
    is_written: Vec<u64>,
    /// For each group.
    pieces: Vec<Pieces>,
}

/// A cell for an id of a table, with no row yet.
fn cell_of(catalog: &Catalog, table: usize, id: Key) -> PatchCell {
    match table.checked_sub(catalog.first_keyed()) {
        Some(keyed) => PatchCell::of_key(keyed as u32, id),
        None => PatchCell::of_row(catalog.first_row(&catalog.entries[table]) + id.0),
    }
}

impl HostPatch {
    pub fn new(staged: Staged, catalog: &Catalog) -> Result<Self> {
        let count: usize = staged.tables.iter().map(|table| table.change_count()).sum();
        ensure!(count < 1 << 30, Limit, "it changes {count} rows, and a reader's limit is {}", (1 << 30) - 1);
        let (mut cells, salt) =
            (heap::zeroed((2 * count + 1).next_power_of_two())?, RandomState::new().hash_one(0) as u32);
        let (mut tables, mut ends) = (vec![None; catalog.entries.len()], vec![0; catalog.groups.len()]);
        for (position, table) in staged.tables.iter().enumerate() {
            let number = table.number;
            let end = &mut ends[catalog.entries[number].group];
            tables[number] = Some((position, *end));
            for (&id, row) in table.ids.iter().zip(*end..).chain(table.removed.iter().map(|key| (key, NONE))) {
                let cell = cell_of(catalog, number, id);
                let (Ok(at) | Err(at)) = PatchIndex { cells: &cells, salt }.search(cell);
                cells[at] = PatchCell { row, ..cell };
            }
            *end += table.ids.len() as u32;
        }
        let (is_written, pieces) =
            (heap::zeroed(cells.len().div_ceil(64))?, catalog.groups.iter().map(|_| Pieces::default()).collect());
        Ok(Self {
            staged,
            keys: KeyPlaces::default(),
            cells,
            salt,
            tables,
            writing: Writing { is_written, pieces }.into(),
        })
    }

    /// Copies it to where the device's kernels can read it.
    pub fn upload(&self, launcher: &Launcher, catalog: &Catalog) -> Result<Arc<Patch>> {
        let (mut parts, mut starts, mut end) = (Vec::new(), vec![0], 0_usize);
        for shape in &catalog.groups {
            let is_numbered = !launcher.info().has_link() && shape.placement != Placement::Disk;
            ensure!(
                !is_numbered || shape.row_count() + (self.cells.len() as u64) < NONE.into(),
                Limit,
                "on the CPU, the tables of one width and their changes must together have fewer than 2^32 rows"
            );
            let mut own = Vec::from_iter(self.tables[shape.tables.clone()].iter().flatten());
            own.sort_unstable();
            for words in own.into_iter().map(|&(position, _)| &self.staged.tables[position].words[..]) {
                parts.push((end, words));
                end += words.len();
            }
            end = end.next_multiple_of(4);
            starts.push(end as u64);
        }
        let cells: &[u32] = bytemuck::cast_slice(&self.cells);
        Ok(Arc::new(Patch {
            cells: upload(launcher, cells.len(), &[(0, cells)])?,
            cell_count: self.cells.len() as u32,
            salt: self.salt,
            rows: upload(launcher, end, &parts)?,
            start_records: launcher.allocate_from(WHAT, &starts)?,
            starts,
        }))
    }

    /// Writes into `tables` those changes to a request's rows that they do not have yet.
    pub fn write_for(&self, tables: &mut Tables, request: HostRequest<'_>, is_in_place: bool) -> Result<()> {
        let catalog = tables.catalog.clone();
        let ids = catalog.features.iter().enumerate().flat_map(|(feature, &table)| {
            let (layout, is_changed) = (&catalog.entries[table].table, self.tables[table].is_some());
            let ids = positions_of(request, feature).take_while(move |_| is_changed);
            let ids = ids.map(move |position| Key(request.ids.get(position).cast_unsigned()));
            ids.filter(|id| layout.is_keyed() || id.0 < layout.rows).map(move |id| (table, id))
        });
        self.write(tables, ids, is_in_place)
    }

    /// Writes into `tables` those changes to some `ids` of theirs that they do not have yet. If requests are looked up
    /// `in_place`, this does not wait.
    pub fn write(&self, tables: &mut Tables, ids: impl Iterator<Item = (usize, Key)>, in_place: bool) -> Result<()> {
        let (catalog, index) = (tables.catalog.clone(), PatchIndex { cells: &self.cells, salt: self.salt });
        let (Writing { is_written, pieces }, io) = (&mut *self.writing.lock(), &mut tables.io());
        let sought = Vec::from_iter(ids.map(|(table, id)| {
            let cell = cell_of(&catalog, table, id);
            host::prefetch_line(std::ptr::from_ref(&self.cells[index.first_cell(cell)]).cast());
            (table, id, cell)
        }));
        let found = sought.into_iter().filter_map(|(table, id, cell)| Some((table, id, index.search(cell).ok()?)));
        let mut wanted = Vec::from_iter(found.filter(|&(_, _, at)| is_written[at / 64] >> (at % 64) & 1 == 0));
        wanted.sort_unstable();
        wanted.dedup();
        let change_of = |&(table, id, at): &(usize, Key, usize)| {
            let (position, first) = self.tables[table]?;
            let change = match self.cells[at].row {
                NONE => self.staged.tables[position].removal_of(id)?,
                row => (row - first) as usize,
            };
            Some((position, change..change + 1))
        };
        let group_of = |wanted: &(usize, Key, usize)| catalog.entries[wanted.0].group;
        for wanted in wanted.chunk_by(|one, next| group_of(one) == group_of(next)) {
            let (parts, pieces) = (wanted.iter().filter_map(change_of), &mut pieces[group_of(&wanted[0])]);
            io.uninterrupted(|io| match in_place {
                true => io.queue_staged(&self.staged, &self.keys, parts, pieces),
                false => io.write_staged(&self.staged, &self.keys, parts, pieces),
            })?;
            wanted.iter().for_each(|&(_, _, at)| is_written[at / 64] |= 1 << (at % 64));
        }
        Ok(())
    }
}

/// A buffer of so many `words`, with each of `parts` at its word. It is in host memory if the device is full.
fn upload(launcher: &Launcher, words: usize, parts: &[(usize, &[u32])]) -> Result<Buffer> {
    let buffer = launcher.allocate(WHAT, 4 * words, Memory::Device).or_else(|error| match error.kind() {
        ErrorKind::OutOfMemory => launcher.allocate(WHAT, 4 * words, Memory::HostVisible),
        _ => Err(error),
    })?;
    for (words, first) in
        parts.iter().flat_map(|&(first, part)| part.chunks(UPLOAD_WORDS).zip((first..).step_by(UPLOAD_WORDS)))
    {
        launcher.upload(&buffer, 4 * first, words)?;
        launcher.wait_idle()?;
    }
    Ok(buffer)
}

/// The positions of a feature's ids. The offsets have not been checked yet, and bad ones may give any that the request has.
fn positions_of(request: HostRequest<'_>, feature: usize) -> Range<usize> {
    let offset = |bag: usize| request.offsets.map_or(bag, |offsets| offsets.get(bag) as usize).min(request.ids.len());
    offset(feature * request.samples)..offset((feature + 1) * request.samples)
}
