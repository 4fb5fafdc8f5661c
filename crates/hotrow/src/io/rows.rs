//! Reading and writing the weights of chosen rows, as floats or as they are stored.

use hotrow_backend::RowFormat;

use super::{Io, Version, chosen::Chosen};
use crate::{Result, RowLayout, Table, ensure, error, heap::zeroed};

impl Io<'_> {
    pub fn write_rows(&mut self, table: &str, ids: impl IntoIterator<Item = u64>, weights: &[f32]) -> Result<()> {
        let chosen = self.choose(table, ids)?.without_state();
        let (RowFormat { encoding, width, .. }, count, given) = (chosen.format, chosen.len(), weights.len());
        let (width, needed) = (width as usize, count * width as usize);
        ensure!(given == needed, InvalidInput, "{count} rows of table {table:?} take {needed} weights, not {given}");
        check_range(&self.catalog.entry(table)?.table, weights, 0..)?;
        self.write_words(&chosen, "weights", |position, words| {
            encoding.encode(&weights[position * width..][..width], words)
        })
    }

    pub fn export_rows(
        &mut self,
        table: &str,
        ids: impl IntoIterator<Item = u64>,
        layout: RowLayout,
    ) -> Result<Vec<u8>> {
        let chosen = self.choose(table, ids)?.without_state();
        let mut bytes = zeroed(chosen.len() * layout.of(chosen.format)?.pitch)?;
        self.export_chosen(&chosen, layout, &mut bytes).map(|()| bytes)
    }

    #[cfg(feature = "binding")]
    pub fn export_rows_into(&mut self, table: &str, ids: impl IntoIterator<Item = u64>, into: &mut [u8]) -> Result<()> {
        let chosen = self.choose(table, ids)?.without_state();
        self.export_chosen(&chosen, 1.into(), into)
    }

    fn export_chosen(&mut self, chosen: &Chosen, layout: RowLayout, into: &mut [u8]) -> Result<()> {
        let layout = layout.of(chosen.format)?;
        if self.catalog.groups[chosen.group].is_pool() {
            into[..chosen.len() * layout.pitch].fill(0);
        }
        self.read_words(chosen, Version::Newest, |position, words| layout.write(words, position, into))
    }

    pub fn import_rows(
        &mut self,
        table: &str,
        ids: impl IntoIterator<Item = u64>,
        bytes: &[u8],
        layout: RowLayout,
    ) -> Result<()> {
        let chosen = self.choose(table, ids)?.without_state();
        let (layout, count, given) = (layout.of(chosen.format)?, chosen.len(), bytes.len());
        let (needed, alignment) = (count * layout.pitch, layout.alignment);
        ensure!(
            given == needed,
            InvalidInput,
            "{count} rows of table {table:?}, aligned to {alignment}, take {needed} bytes, not {given}"
        );
        let mut words = vec![0; chosen.format.words() as usize];
        for number in 0..count {
            layout.read(bytes, number, &mut words);
            let what = if chosen.format.encoding.is_quantized() { "a scale or bias" } else { "a weight" };
            ensure!(
                chosen.format.is_finite(&words),
                InvalidInput,
                "row {number} of `bytes` has {what} that is not finite"
            );
        }
        self.write_words(&chosen, "weights", |position, words| layout.read(bytes, position, words))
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

/// Refuses weights that the table's precision cannot hold. Errors call the rows by these `numbers`.
pub(super) fn check_range(
    Table { name, width, precision, .. }: &Table,
    weights: &[f32],
    numbers: impl IntoIterator<Item = u64>,
) -> Result<()> {
    for (row, number) in weights.chunks(*width).zip(numbers) {
        if let Some(refusal) = precision.encoding().refusal(row) {
            return Err(error!(
                InvalidInput,
                "row {number} of the weights is {refusal} table {name:?}, which is {precision:?}"
            ));
        }
    }
    Ok(())
}
