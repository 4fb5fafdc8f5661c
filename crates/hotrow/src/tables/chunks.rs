//! Reading all of a table a chunk at a time, as for scoring a whole catalogue.

use super::Tables;
use crate::{Result, ensure};

/// Some consecutive rows of a table.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct RowChunk {
    /// Their ids or keys, in ascending order.
    pub ids: Vec<i64>,
    /// Their weights, row after row.
    pub weights: Vec<f32>,
}

impl Tables {
    /// Waits, and reads every row of `table`, up to `rows` at a time. Of a keyed table it first lists the keys.
    ///
    /// ```
    /// use hotrow::{Device, Table, Tables};
    ///
    /// let mut tables = Tables::builder(&Device::best()?).table(Table::new("item", 1000, 8)).build()?;
    /// let sizes = tables.row_chunks("item", 400)?.map(|chunk| Ok(chunk?.ids.len()));
    /// assert_eq!(sizes.collect::<hotrow::Result<Vec<_>>>()?, [400, 400, 200]);
    /// # Ok::<(), hotrow::Error>(())
    /// ```
    ///
    /// # Errors
    /// If there is no such table, or `rows` is 0. A chunk fails as [`Self::read_rows`] does.
    pub fn row_chunks(&mut self, table: &str, rows: usize) -> Result<impl Iterator<Item = Result<RowChunk>> + use<'_>> {
        let (chunks, table) = (self.id_chunks(table, rows)?, table.to_owned());
        Ok(chunks.map(move |ids| self.read_chunk(&table, ids)))
    }

    pub(crate) fn id_chunks(&mut self, table: &str, rows: usize) -> Result<impl Iterator<Item = Vec<i64>> + use<>> {
        ensure!(rows > 0, InvalidInput, "a chunk must have at least one row");
        let layout = &self.catalog.entry(table)?.table;
        let (declared, keys) = (layout.rows, layout.is_keyed().then(|| self.keys(table)).transpose()?);
        let count = keys.as_ref().map_or(declared, |keys| keys.len() as u64);
        let id_at = move |number: u64| keys.as_ref().map_or(number as i64, |keys| keys[number as usize]);
        Ok((0..count).step_by(rows).map(move |first| (first..count).take(rows).map(&id_at).collect()))
    }

    pub(crate) fn read_chunk(&mut self, table: &str, ids: Vec<i64>) -> Result<RowChunk> {
        Ok(RowChunk { weights: self.read_rows(table, ids.iter().map(|id| id.cast_unsigned()))?, ids })
    }
}
