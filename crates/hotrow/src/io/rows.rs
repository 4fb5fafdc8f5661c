//! Reading and writing the weights of chosen rows, as floats or as they are stored.

use hotrow_backend::{Encoding, RowFormat};

use super::{Io, Version, chosen::Chosen};
use crate::{Result, Table, ensure, error, heap::zeroed};

/// A table is copied in parts of about this many weights.
const PART_WEIGHTS: usize = 8 << 20;
const MOST_ROW_ALIGNMENT: usize = 4096;

impl Io<'_> {
    pub fn write_rows(&mut self, table: &str, ids: impl IntoIterator<Item = u64>, weights: &[f32]) -> Result<()> {
        let chosen = self.choose(table, ids)?.without_state();
        let (RowFormat { encoding, width, .. }, count, given) = (chosen.format, chosen.len(), weights.len());
        let (width, needed) = (width as usize, count * width as usize);
        ensure!(given == needed, InvalidInput, "{count} rows of table {table:?} take {needed} weights, not {given}");
        check_range(&self.catalog.entry(table)?.table, weights, 0)?;
        self.write_words(&chosen, "weights", |position, words| {
            encoding.encode(&weights[position * width..][..width], words)
        })
    }

    pub fn export_rows(
        &mut self,
        table: &str,
        ids: impl IntoIterator<Item = u64>,
        row_alignment: usize,
    ) -> Result<Vec<u8>> {
        let chosen = self.choose(table, ids)?.without_state();
        let mut bytes = zeroed(chosen.len() * size_and_pitch(chosen.format, row_alignment)?.1)?;
        self.export_chosen(&chosen, row_alignment, &mut bytes).map(|()| bytes)
    }

    #[cfg(feature = "binding")]
    pub fn export_rows_into(&mut self, table: &str, ids: impl IntoIterator<Item = u64>, into: &mut [u8]) -> Result<()> {
        let chosen = self.choose(table, ids)?.without_state();
        self.export_chosen(&chosen, 1, into)
    }

    fn export_chosen(&mut self, chosen: &Chosen, row_alignment: usize, into: &mut [u8]) -> Result<()> {
        let (size, pitch) = size_and_pitch(chosen.format, row_alignment)?;
        if self.catalog.groups[chosen.group].is_pool() {
            into[..chosen.len() * pitch].fill(0);
        }
        self.read_words(chosen, Version::Newest, |position, words| {
            into[position * pitch..][..size].copy_from_slice(&bytemuck::cast_slice(words)[..size]);
        })
    }

    pub fn import_rows(
        &mut self,
        table: &str,
        ids: impl IntoIterator<Item = u64>,
        bytes: &[u8],
        row_alignment: usize,
    ) -> Result<()> {
        let chosen = self.choose(table, ids)?.without_state();
        let ((size, pitch), count, given) = (size_and_pitch(chosen.format, row_alignment)?, chosen.len(), bytes.len());
        ensure!(
            given == count * pitch,
            InvalidInput,
            "{count} rows of table {table:?}, aligned to {row_alignment}, take {} bytes, not {given}",
            count * pitch
        );
        let mut words = vec![0; chosen.format.words() as usize];
        for (number, row) in bytes.chunks(pitch).enumerate() {
            bytemuck::cast_slice_mut(&mut words)[..size].copy_from_slice(&row[..size]);
            let what = if chosen.format.encoding.is_quantized() { "a scale or bias" } else { "a weight" };
            ensure!(
                chosen.format.is_finite(&words),
                InvalidInput,
                "row {number} of `bytes` has {what} that is not finite"
            );
        }
        self.write_words(&chosen, "weights", |position, words| {
            bytemuck::cast_slice_mut(words)[..size].copy_from_slice(&bytes[position * pitch..][..size]);
        })
    }

    pub fn copy_table(&mut self, table: &str, source: &mut Io<'_>, source_table: &str) -> Result<()> {
        let (to, from) = (self.catalog.entry(table)?.table.clone(), &source.catalog.entry(source_table)?.table);
        let [shape, given] = [&to, from].map(|table| match table.is_keyed() {
            true => format!("keys of width {}", table.width),
            false => format!("shape {:?}", [table.rows, table.width as u64]),
        });
        let source_shape = given.trim_start_matches("shape ");
        ensure!(shape == given, InvalidInput, "table {table:?} has {shape}, and its source has {source_shape}");
        let (is_same, part_rows) = (to.precision == from.precision, PART_WEIGHTS / to.width);
        let keys = to.is_keyed().then(|| source.keys(source_table)).transpose()?;
        let rows = keys.as_ref().map_or(to.rows, |keys| keys.len() as u64);
        let parts = (0..rows).step_by(part_rows).map(|first| first..rows.min(first + part_rows as u64));
        let id_at = |number: u64| keys.as_ref().map_or(number, |keys| keys[number as usize].cast_unsigned());
        for part in parts.clone().filter(|_| !is_same && to.precision.encoding() != Encoding::F32) {
            check_range(&to, &source.read_rows(source_table, part.clone().map(id_at), Version::Newest)?, part.start)?;
        }
        // The error of a bad batch of the source comes now, and not half way through the copy.
        source.pipeline.wait()?;
        // So does a lack of memory. A part is held three times: as floats, in a piece and in the piece's copy. Each
        // store's memory counts twice, because the calls below check for it again after the store has taken it.
        let part_bytes = rows.min(part_rows as u64) as usize * (3 * size_of::<f32>() * to.width + 2 * size_of::<u64>());
        let stores = [self.home_store(table), source.home_store(source_table)].into_iter().flatten();
        self.check_working_memory(part_bytes + stores.map(|store| 2 * store.working_bytes()).sum::<usize>(), false)?;
        if to.is_keyed() {
            self.pipeline.settle()?;
            let present = self.pipeline.census(false)?.tables[self.catalog.keyed_number_of(table)?].keys;
            self.make_room_to_write(table, rows as usize, rows.saturating_sub(present) as usize)?;
        }
        self.as_one_write(("copy", table), |io| {
            if let Ok(number) = io.catalog.keyed_number_of(table) {
                io.forget_keys(|table| table == number, 0)?;
            }
            for ids in parts.map(|part| part.map(id_at)) {
                // Quantizing a quantized row again could change it.
                if is_same {
                    io.import_rows(table, ids.clone(), &source.export_rows(source_table, ids, 1)?, 1)?;
                } else {
                    io.write_rows(table, ids.clone(), &source.read_rows(source_table, ids, Version::Newest)?)?;
                }
            }
            Ok(())
        })
    }

    pub fn read_rows(&mut self, table: &str, ids: impl IntoIterator<Item = u64>, version: Version) -> Result<Vec<f32>> {
        let chosen = self.choose(table, ids)?.without_state();
        let (encoding, width) = (chosen.format.encoding, chosen.format.width as usize);
        let mut weights = zeroed(chosen.len() * width)?;
        self.read_words(&chosen, version, |position, words| {
            encoding.decode(words, 0, &mut weights[position * width..][..width]);
        })?;
        Ok(weights)
    }
}

fn size_and_pitch(format: RowFormat, row_alignment: usize) -> Result<(usize, usize)> {
    ensure!(
        (1..=MOST_ROW_ALIGNMENT).contains(&row_alignment),
        InvalidInput,
        "`row_alignment` is {row_alignment}, and must be from 1 to {MOST_ROW_ALIGNMENT}"
    );
    let size = format.encoding.bytes(format.width as usize);
    Ok((size, size.next_multiple_of(row_alignment)))
}

/// Refuses weights that the table's precision cannot hold. Errors number the rows from `first`.
fn check_range(Table { name, width, precision, .. }: &Table, weights: &[f32], first: u64) -> Result<()> {
    for (row, number) in weights.chunks(*width).zip(first..) {
        if let Some(refusal) = precision.encoding().refusal(row) {
            return Err(error!(
                InvalidInput,
                "row {number} of the weights is {refusal} table {name:?}, which is {precision:?}"
            ));
        }
    }
    Ok(())
}
