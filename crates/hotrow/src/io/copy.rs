//! Copying a table into another, which may have another precision.

use hotrow_backend::{Encoding, Key};
use hotrow_store::disk::DiskStore;

use super::{Io, Version, rows::check_range};
use crate::{Result, Table, ensure, error};

/// A table is copied in parts of about this many weights.
const PART_WEIGHTS: usize = 8 << 20;

impl Io<'_> {
    pub fn copy_table(&mut self, table: &str, source: &mut Io<'_>, source_table: &str) -> Result<()> {
        let (to, from) = (self.catalog.entry(table)?.table.clone(), &source.catalog.entry(source_table)?.table);
        let [shape, given] = [&to, from].map(|table| match table.is_keyed() {
            true => format!("keys of width {}", table.width),
            false => format!("shape {:?}", [table.rows, table.width as u64]),
        });
        let source_shape = given.trim_start_matches("shape ");
        ensure!(shape == given, InvalidInput, "table {table:?} has {shape}, and its source has {source_shape}");
        let is_same = to.precision == from.precision;
        let (needs_check, part_rows) = (!is_same && to.precision.encoding() != Encoding::F32, PART_WEIGHTS / to.width);
        let copy = Copying { to: &to, source_table, is_same, needs_check, part_rows };
        let are_on_disk = self.home_store(table).is_some() && source.home_store(source_table).is_some();
        if are_on_disk && to.precision.encoding().is_quantized() && self.pipeline.check_none_alive().is_ok() {
            return self.copy_written_rows(copy, source);
        }
        let keys = to.is_keyed().then(|| source.keys(source_table)).transpose()?;
        let rows = keys.as_ref().map_or(to.rows, |keys| keys.len() as u64);
        let parts = (0..rows).step_by(part_rows).map(|first| first..rows.min(first + part_rows as u64));
        let id_at = |number: u64| keys.as_ref().map_or(number, |keys| keys[number as usize].cast_unsigned());
        for part in parts.clone().filter(|_| needs_check) {
            check_range(&to, &source.read_rows(source_table, part.clone().map(id_at), Version::Newest)?, part)?;
        }
        self.check_can_copy(copy, source, rows)?;
        if to.is_keyed() {
            self.pipeline.settle()?;
            let present = self.pipeline.census(false)?.tables[self.catalog.keyed_number_of(table)?].keys;
            self.make_room_to_write(table, rows as usize, rows.saturating_sub(present) as usize)?;
        }
        self.as_one_write(("copy", table), |io| {
            if let Ok(number) = io.catalog.keyed_number_of(table) {
                io.forget_keys(|table| table == number, 0)?;
            }
            parts.into_iter().try_for_each(|part| io.copy_part(copy, source, part.map(id_at)))
        })
    }

    /// Copies the rows that either disk table has written. The others are from now on made as the source's are.
    fn copy_written_rows(&mut self, copy: Copying<'_>, source: &mut Io<'_>) -> Result<()> {
        let (table, source_table) = (&copy.to.name[..], copy.source_table);
        source.drain_to_store()?;
        let stored = source.store_of(source_table)?.contents();
        let unwritten =
            stored.tables[stored.find_table(source_table)?].copied_to(copy.to.precision.encoding(), stored.seed)?;
        let mut rows = 0;
        source.each_written_part(source_table, copy.part_rows, |source, ids| {
            rows += ids.len() as u64;
            let weights =
                copy.needs_check.then(|| source.read_rows(source_table, ids.iter().copied(), Version::Newest));
            weights.map_or(Ok(()), |weights| check_range(copy.to, &weights?, ids.iter().copied()))
        })?;
        self.check_can_copy(copy, source, rows)?;
        // The cache may hold rows that were never written.
        self.empty_caches()?;
        self.stop_tracking();
        self.as_one_write(("copy", table), |io| {
            io.reset_lost_rows(table)?;
            io.drain_to_store()?;
            let number = io.store_of(table)?.contents().find_table(table)?;
            io.pipeline.note_change();
            io.pipeline.store_mut().map_or(Ok(()), |store| store.set_source(number, unwritten))?;
            io.each_written_part(table, copy.part_rows, |io, ids| io.copy_part(copy, source, ids.iter().copied()))?;
            source.each_written_part(source_table, copy.part_rows, |source, ids| {
                io.copy_part(copy, source, ids.iter().copied())
            })
        })
    }

    fn store_of(&self, table: &str) -> Result<&DiskStore> {
        self.home_store(table).ok_or_else(|| error!(InvalidInput, "table {table:?} is not on disk"))
    }

    /// Calls `visit` with the ids of a disk table's written rows, some at a time. They must have been drained to the store.
    fn each_written_part(
        &mut self,
        table: &str,
        most: usize,
        mut visit: impl FnMut(&mut Self, &[u64]) -> Result<()>,
    ) -> Result<()> {
        let mut rest = Key(0)..Key(self.catalog.entry(table)?.table.rows);
        while !rest.is_empty() {
            let store = self.store_of(table)?;
            let ids = store.written_ids(store.contents().find_table(table)?, rest.clone(), most)?;
            let Some(&last) = ids.last() else { break };
            visit(self, bytemuck::cast_slice(&ids))?;
            rest.start = last + 1;
        }
        Ok(())
    }

    /// Fails now, and not half way through a copy of so many `rows`, for a bad batch of the source or a lack of memory.
    fn check_can_copy(
        &self,
        Copying { to, source_table, part_rows, .. }: Copying<'_>,
        source: &Io<'_>,
        rows: u64,
    ) -> Result<()> {
        source.pipeline.wait()?;
        // A part is held three times: as floats, in a piece and in the piece's copy. Each store's memory counts twice,
        // because later calls check for it again after the store has taken it.
        let part_bytes = rows.min(part_rows as u64) as usize * (3 * size_of::<f32>() * to.width + 2 * size_of::<u64>());
        let stores = [self.home_store(&to.name), source.home_store(source_table)].into_iter().flatten();
        self.check_working_memory(part_bytes + stores.map(|store| 2 * store.working_bytes()).sum::<usize>(), false)
    }

    fn copy_part(
        &mut self,
        copy: Copying<'_>,
        source: &mut Io<'_>,
        ids: impl Iterator<Item = u64> + Clone,
    ) -> Result<()> {
        let (table, source_table) = (&copy.to.name, copy.source_table);
        // Quantizing a quantized row again could change it.
        if copy.is_same {
            self.import_rows(table, ids.clone(), &source.export_rows(source_table, ids, 1.into())?, 1.into())
        } else {
            self.write_rows(table, ids.clone(), &source.read_rows(source_table, ids, Version::Newest)?)
        }
    }
}

#[derive(Clone, Copy)]
struct Copying<'a> {
    to: &'a Table,
    source_table: &'a str,
    /// Whether the two have one precision.
    is_same: bool,
    /// Whether a row may be out of the new precision's range.
    needs_check: bool,
    part_rows: usize,
}
