//! Which rows of a disk table take space, for a checkpoint that another library writes.

use std::ops::Range;

use hotrow_backend::Key;

use super::Io;
use crate::{Result, ensure, error};

impl Io<'_> {
    pub fn written_ids(&mut self, table: &str, ids: Range<u64>, most: usize) -> Result<Vec<u64>> {
        let rows = self.catalog.entry(table)?.table.rows;
        ensure!(!ids.is_empty() && ids.end <= rows && most > 0, InvalidInput, "table {table:?} has no ids {ids:?}");
        self.drain_to_store()?;
        let store = self.home_store(table).ok_or_else(|| error!(InvalidInput, "table {table:?} is not on disk"))?;
        let written = store.written_ids(store.contents().find_table(table)?, Key(ids.start)..Key(ids.end), most)?;
        Ok(written.into_iter().map(|key| key.0).collect())
    }
}
