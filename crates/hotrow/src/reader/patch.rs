//! How lookups see all of a change file's rows at once, while those are still being written into the tables.
//!
//! Where requests run side by side, their kernels look in a *patch* first: a hash table of the changed rows. So nobody reads a
//! row that is being written. Where requests take turns, each first writes the changed rows that it needs.

use std::{
    hash::{BuildHasher, RandomState},
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use hotrow_backend::{
    Buffer, Key, Launcher, Memory,
    kernel::{Patch, PatchCell, PatchIndex},
    records::NONE,
};
use hotrow_cpu::HostRequest;

use crate::{ErrorKind, Placement, Result, Tables, ensure, heap, io::Staged, tables::Catalog};

/// Rows are uploaded this much at a time, so that a lookup's own copy never waits for more.
const UPLOAD_WORDS: usize = 1 << 18;
const WHAT: &str = "the changed rows";

pub struct HostPatch {
    pub staged: Staged,
    cells: Vec<PatchCell>,
    salt: u32,
    /// For each of the catalog's tables that has changes: its position in `staged`, and its first row among its group's.
    tables: Vec<Option<(usize, u32)>>,
    /// For each cell, whether the tables have its row. Only the holder of their lock uses it.
    is_written: Vec<AtomicBool>,
}

/// A cell for an id of a table, with no row yet.
fn cell_of(catalog: &Catalog, table: usize, id: Key) -> PatchCell {
    let (entry, first_keyed) = (&catalog.entries[table], catalog.entries.len() - catalog.keyed_entries().len());
    match table.checked_sub(first_keyed) {
        Some(keyed) => PatchCell::of_key(keyed as u32, id),
        None => PatchCell::of_row(catalog.first_row(entry) + id.0),
    }
}

impl HostPatch {
    pub fn new(staged: Staged, catalog: &Catalog) -> Result<Self> {
        let count: usize = staged.tables.iter().map(|table| table.ids.len() + table.removed.len()).sum();
        ensure!(count < 1 << 30, Limit, "it changes {count} rows, and a reader's limit is {}", (1 << 30) - 1);
        let (mut cells, salt) =
            (heap::zeroed((2 * count + 1).next_power_of_two())?, RandomState::new().hash_one(0) as u32);
        let (mut tables, mut ends) = (vec![None; catalog.entries.len()], vec![0; catalog.groups.len()]);
        for (position, table) in staged.tables.iter().enumerate() {
            let number = catalog.number_of(&table.name)?;
            let end = &mut ends[catalog.entries[number].group];
            tables[number] = Some((position, *end));
            for (&id, row) in table.ids.iter().zip(*end..).chain(table.removed.iter().map(|key| (key, NONE))) {
                let cell = cell_of(catalog, number, id);
                let (Ok(at) | Err(at)) = PatchIndex { cells: &cells, salt }.search(cell);
                // One shard may remove a key that another now has.
                if row != NONE || cells[at].owner == 0 {
                    cells[at] = PatchCell { row, ..cell };
                }
            }
            *end += table.ids.len() as u32;
        }
        let is_written = heap::collect(cells.iter().map(|_| AtomicBool::new(false)))?;
        Ok(Self { staged, cells, salt, tables, is_written })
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

    fn find(&self, catalog: &Catalog, table: usize, id: Key) -> Option<usize> {
        PatchIndex { cells: &self.cells, salt: self.salt }.search(cell_of(catalog, table, id)).ok()
    }

    /// Notes that the tables have these ids of `table` as the file does.
    pub fn note_written(&self, catalog: &Catalog, table: &str, ids: &[Key]) -> Result<()> {
        let table = catalog.number_of(table)?;
        ids.iter()
            .filter_map(|&id| self.find(catalog, table, id))
            .for_each(|at| self.is_written[at].store(true, Relaxed));
        Ok(())
    }

    /// Writes into `tables` those changes to a request's rows that they do not have yet.
    pub fn write_for(&self, tables: &mut Tables, request: HostRequest<'_>) -> Result<()> {
        let (catalog, mut wanted) = (tables.catalog.clone(), Vec::new());
        for (feature, &table) in catalog.features.iter().enumerate().filter(|&(_, &table)| self.tables[table].is_some())
        {
            let rows = &catalog.entries[table].table;
            let ids = positions_of(request, feature).map(|position| Key(request.ids.get(position).cast_unsigned()));
            for id in ids.filter(|id| rows.is_keyed() || id.0 < rows.rows) {
                let unwritten = self.find(&catalog, table, id).filter(|&at| !self.is_written[at].load(Relaxed));
                wanted.extend(unwritten.map(|at| (table, id, self.cells[at].row)));
            }
        }
        wanted.sort_unstable();
        wanted.dedup();
        let mut piece = None;
        for wanted in wanted.chunk_by(|one, next| one.0 == next.0) {
            let Some((position, first_row)) = self.tables[wanted[0].0] else { continue };
            let (all, mut own) = (&self.staged.tables[position], self.staged.tables[position].emptied());
            for &(_, id, row) in wanted {
                if row == NONE {
                    own.removed.push(id);
                } else {
                    own.ids.push(id);
                    own.words.extend(all.words_of((row - first_row) as usize..(row - first_row) as usize + 1));
                }
            }
            tables.io().remove_keys(&own, 0..own.removed.len())?;
            tables.io().write_staged(&own, 0..own.ids.len(), &mut piece)?;
            self.note_written(&catalog, &own.name, &[own.ids, own.removed].concat())?;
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
