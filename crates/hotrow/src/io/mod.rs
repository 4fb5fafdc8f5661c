//! Rows and optimizer state in and out, between steps: chosen rows, checkpoints, change files and flushes. The methods of `Tables`
//! with the same names say what each call promises.
//!
//! Each call first settles the pipeline, and then moves rows in bounded [`Piece`]s on the compute stream.

mod applying;
mod checkpoint;
mod chosen;
mod copy;
mod flush;
mod key_records;
mod keyed_checkpoint;
mod keyed_store;
mod keys;
mod long_calls;
mod lost_rows;
mod partial_load;
mod piece;
mod rows;
mod staged;
mod state;
mod tracking;
mod whole_tables;
#[cfg(feature = "binding")]
mod written_rows;

use std::hash::Hash;

pub use applying::{KeyPlaces, Pieces};
pub use checkpoint::Saving;
use hotrow_backend::{Place, host};
use hotrow_store::{Contents, disk::DiskStore};
pub use long_calls::LongCalls;
pub use piece::{Piece, Version};
pub use staged::{Staged, Target};

use crate::{
    Result,
    pipeline::Pipeline,
    tables::{Catalog, Entry, Settings},
};

/// Host memory for the lists of a piece's rows, and for the few copies of a checkpoint's piece that exist at once.
const WORKING_BYTES: usize = 24 << 20;

/// A set of tables, lent for one call.
pub struct Io<'a> {
    pub catalog: &'a Catalog,
    pub pipeline: &'a mut Pipeline,
    pub settings: &'a mut Settings,
    pub long_calls: &'a mut LongCalls,
}

/// Waits, and returns the tables as a file would describe them now. A bad batch's error is left for a later call.
pub fn current_contents(catalog: &Catalog, pipeline: &Pipeline, settings: &Settings) -> Result<Contents> {
    // A file with more steps than the limit would not open.
    let steps = pipeline.steps()?.min(Contents::MOST_STEPS);
    let mut contents = Contents { steps, ..settings.contents(catalog) };
    let stored = pipeline.store().into_iter().flat_map(|store| &store.contents().tables);
    for (table, stored) in contents.tables.iter_mut().zip(stored) {
        // Of a table in memory, a checkpoint has every row.
        table.copied_from =
            stored.copied_from.clone().filter(|_| catalog.entry(&table.name).is_ok_and(Entry::is_on_disk));
    }
    Ok(contents)
}

impl Io<'_> {
    /// Refuses a long call before it changes anything, if the process could run out of address space part way. The call
    /// needs `bytes` beyond [`WORKING_BYTES`].
    fn check_working_memory(&self, bytes: usize, uses_store: bool) -> Result<()> {
        let for_store = self.pipeline.store().filter(|_| uses_store).map_or(0, |store| store.working_bytes());
        host::check_spare(WORKING_BYTES + bytes + for_store)
    }

    /// The store, if `table` is on disk and not keyed.
    fn home_store(&self, table: &str) -> Option<&DiskStore> {
        let is_on_disk = self.catalog.entry(table).is_ok_and(|entry| entry.is_on_disk() && !entry.table.is_keyed());
        self.pipeline.store().map(|store| &**store).filter(|_| is_on_disk)
    }

    /// Has the next flush and the next change file take these rows of a group.
    fn note_written(&mut self, group: usize, places: &[Place]) {
        self.pipeline.store_mut().into_iter().for_each(|store| store.mark_written(group, places));
        self.pipeline.changes.iter_mut().for_each(|changes| changes.mark_written(group, places));
    }

    fn collect_marks(&mut self) -> Result<()> {
        self.pipeline.store_mut().map_or(Ok(()), |store| store.collect_marks())
    }

    /// Runs a write that is made of several. If it fails, it counts as having stopped part way.
    fn as_one_write(&mut self, write: impl Hash, parts: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.long_calls.begin(&write);
        parts(self).map(|()| self.long_calls.end(write))
    }

    /// Waits until every row that was changed on the device is home.
    fn drain_caches(&mut self) -> Result<()> {
        self.pipeline.settle()?;
        self.check_working_memory(0, true)?;
        self.pipeline.drain()
    }

    /// Waits until the store can list every row of the disk tables that was ever written. This works on a full disk too.
    fn drain_to_store(&mut self) -> Result<()> {
        self.pipeline.settle()?;
        self.check_working_memory(0, true)?;
        self.pipeline.drain_despite_failure()?;
        self.pipeline.store_mut().map_or(Ok(()), |store| store.list_rows_in_memory())
    }

    pub fn empty_caches(&mut self) -> Result<()> {
        self.pipeline.check_none_alive()?;
        self.drain_caches()?;
        self.pipeline.forget_cached_rows()
    }
}
