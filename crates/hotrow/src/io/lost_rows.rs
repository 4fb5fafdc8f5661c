//! Rows that were in damaged blocks of the store: listing them, and mending them.

use std::ops::RangeInclusive;

use hotrow_backend::Key;

use super::Io;
use crate::Result;

impl Io<'_> {
    pub fn lost_rows(&mut self, table: &str) -> Result<Vec<RangeInclusive<u64>>> {
        let is_on_disk = self.catalog.entry(table)?.is_on_disk();
        self.drain_to_store()?;
        let Some(store) = self.pipeline.store() else { return Ok(Vec::new()) };
        if self.catalog.entry(table)?.table.is_keyed() {
            return Ok(self.lost_keys(table)?.into_iter().map(|(Key(key), _)| key..=key).collect());
        }
        let number = store.contents().find_table(table)?;
        store.survey(number, || self.long_calls.check_interrupt())?;
        if !is_on_disk {
            return self.mark_lost_resident_rows().map(|()| Vec::new());
        }
        Ok(store.lost(number)?.into_iter().map(|ids| ids.start..=ids.end - 1).collect())
    }

    pub fn reset_lost_rows(&mut self, table: &str) -> Result<()> {
        if self.lost_rows(table)?.is_empty() {
            return Ok(());
        }
        // A row may have been cached before its block was damaged.
        self.empty_caches()?;
        self.pipeline.note_change();
        self.stop_tracking();
        if let Ok(number) = self.catalog.keyed_number_of(table) {
            let (_, places): (Vec<_>, Vec<_>) = self.lost_keys(table)?.into_iter().unzip();
            let each = self.piece_for_table(self.catalog.entry(table)?)?.room();
            return places
                .chunks(each)
                .try_for_each(|places| self.edit_records(number, places, |_, record| record.forget()));
        }
        self.pipeline.store_mut().into_iter().try_for_each(|store| {
            let number = store.contents().find_table(table)?;
            store.reset_lost(number)
        })
    }

    /// Has the next flush write the rows that the store has lost, and that a device or host table still has.
    pub(super) fn mark_lost_resident_rows(&mut self) -> Result<()> {
        for entry in self.catalog.entries.iter().filter(|entry| !entry.is_on_disk() && !entry.table.is_keyed()) {
            let Some(store) = self.pipeline.store() else { break };
            for ids in store.lost(store.contents().find_table(&entry.table.name)?)? {
                self.note_written(entry.group, &Vec::from_iter(ids.map(|id| entry.place_of(Key(id)))));
            }
        }
        Ok(())
    }
}
