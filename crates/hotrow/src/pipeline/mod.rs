//! The live rows of a set of tables, and the batches that are passing through them.
//!
//! Start at [`step`], which has a whole step. Code outside this module reaches rows only between steps: it calls
//! [`Pipeline::settle`], and then uses the compute stream alone.

mod growing;
mod idle;
mod in_flight;
mod in_place;
mod keyed;
mod overruns;
mod pending;
mod resize;
mod room;
mod setup;
mod shapes;
mod step;
mod unfetched;
mod workspace;

use std::{mem::offset_of, sync::Arc};

use hotrow_backend::{
    Download, Launcher, RowFormat, Slots,
    kernel::{Group, Layout},
    records::{Progress, Rule, TableEntry},
};
use in_flight::InFlight;
pub use in_flight::{Prefetched, Purpose};
use overruns::Overruns;
pub use room::Room;
use room::Sizer;
pub use setup::{Setup, Tuning};
use shapes::Shapes;
pub use shapes::check_size;
use workspace::Workspaces;

use crate::{
    CacheStats, Device, Error, ErrorKind, MemoryUse, Result,
    cache::Cache,
    error,
    fault::{Describe, Source},
    home::{Changes, Store},
    keys::{self, Keys},
    tables::Catalog,
};

/// What a backward pass does with a gradient.
#[derive(Clone, Copy)]
pub struct Training {
    pub rule: Rule,
    pub adds_epsilon_first: bool,
    pub max_gradient: Option<f32>,
    pub checks_gradients: bool,
}

pub struct Pipeline {
    /// First, so that it is dropped first: it waits for the workers that use the other fields' memory.
    store: Option<Store>,
    device: Device,
    catalog: Arc<Catalog>,
    layout: Arc<Layout>,
    /// Each group's slots. Queued kernels share it, so a new overflow area replaces it with a copy.
    groups: Arc<[Group]>,
    /// Nothing if all the tables are on the device.
    cache: Option<Cache>,
    /// Nothing if no table is keyed.
    keys: Option<Keys>,
    /// Nothing until the tables have saved or loaded a checkpoint.
    pub changes: Option<Changes>,
    /// Whether these are a reader's tables.
    pub is_served: bool,
    setup: Setup,
    training: Option<Training>,
    shapes: Shapes,
    workspaces: Workspaces,
    sizer: Sizer,
    in_flight: InFlight,
    in_place: Option<in_place::InPlace>,
    /// Whether the last work on the cache was a lookup in place, on the compute stream.
    is_cache_being_read: bool,
    /// The parts of the pending gradient, oldest first.
    pending: Vec<Arc<pending::Part>>,
    /// The most batches that have pins at once.
    most_pinned: usize,
    /// The memory that does not follow the batches.
    lasting_memory: MemoryUse,
    faults: Source,
    overruns: Overruns,
    refusal: Refusal,
}

/// Why the tables take no work, if they do not.
#[derive(Default)]
struct Refusal {
    /// They are closed, or a failure has left a step half queued.
    for_good: Option<Error>,
    /// A load or a revert stopped part way.
    until_reloaded: Option<Error>,
}

impl Pipeline {
    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn launcher(&self) -> &Launcher {
        self.device.launcher()
    }

    /// The catalog, with the pools at their present size.
    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    /// What puts the faults of these tables' batches into words.
    pub fn describer(&self) -> Arc<Describe> {
        self.faults.describe.clone()
    }

    pub fn store(&self) -> Option<&Store> {
        self.store.as_ref()
    }

    pub fn store_mut(&mut self) -> Option<&mut Store> {
        self.store.as_mut()
    }

    pub fn format(&self, group: usize) -> RowFormat {
        self.groups[group].format()
    }

    /// How many rows a group has now.
    pub fn group_rows(&self, group: usize) -> u64 {
        self.catalog.groups[group].row_count()
    }

    pub fn slots(&self, group: usize) -> &Slots {
        &self.groups[group].slots
    }

    pub fn is_cached(&self, group: usize) -> bool {
        self.groups[group].is_cached
    }

    pub fn cache(&self) -> Option<&Cache> {
        self.cache.as_ref()
    }

    /// Has the kernels that are queued from now on use the cache's present slots.
    fn take_cache_slots(&mut self) {
        for (number, slots) in self.cache.iter().flat_map(Cache::slots) {
            Arc::make_mut(&mut self.groups)[number].slots = slots.clone();
        }
    }

    pub fn memory_use(&self) -> MemoryUse {
        let of_batches = self.workspaces.bytes(self.in_flight.indices())
            + self.launcher().scratch_bytes()
            + self.pending_bytes()
            + self.in_place.as_ref().map_or(0, in_place::InPlace::bytes)
            + self.keys.as_ref().map_or(0, Keys::batch_bytes);
        let of_changes: MemoryUse = self.changes.iter().map(Changes::memory).sum();
        self.lasting_memory
            + of_changes
            + self.cache.iter().map(Cache::area_memory).sum()
            + MemoryUse::on_device(of_batches)
    }

    fn training(&self) -> Result<Training> {
        self.training.ok_or_else(no_optimizer)
    }

    /// Changes the optimizer's settings, but not the rounding.
    #[cfg(feature = "binding")]
    pub fn set_rule(&mut self, rule: Rule, adds_epsilon_first: bool) {
        self.training = self.training.map(|old| Training {
            rule: Rule { stochastic: old.rule.stochastic, ..rule },
            adds_epsilon_first,
            ..old
        });
    }

    pub fn check_usable(&self) -> Result<()> {
        let Refusal { for_good, until_reloaded } = &self.refusal;
        for_good.as_ref().or(until_reloaded.as_ref()).map_or_else(|| self.overruns.check(), |error| Err(error.clone()))
    }

    /// Whether the tables are closed, or have failed for good.
    pub fn has_ended(&self) -> bool {
        self.refusal.for_good.is_some()
    }

    #[cfg(feature = "binding")]
    pub fn is_half_loaded(&self) -> bool {
        self.refusal.until_reloaded.is_some()
    }

    /// Sets or clears the error that every call returns until a load or a revert succeeds. Returns the old one.
    pub fn replace_half_loaded(&mut self, error: Option<Error>) -> Option<Error> {
        std::mem::replace(&mut self.refusal.until_reloaded, error)
    }

    /// Frees the store with no flush, and refuses all further work.
    pub fn close(&mut self) {
        self.store = None;
        self.refusal.for_good = Some(error!(InvalidInput, "these tables are closed"));
    }

    /// Runs a change that cannot be undone half way. If it fails, the tables refuse all further work.
    fn guarded<T>(&mut self, change: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.check_usable()?;
        change(self).map_err(|cause| {
            // `InvalidInput`, `Limit` and `OutOfMemory` would promise the caller that nothing has changed.
            let kind = if cause.kind() == ErrorKind::Io { ErrorKind::Io } else { ErrorKind::Device };
            self.refusal.for_good =
                Some(Error::new(kind, format!("these tables are unusable after an earlier failure: {cause}")));
            Error::new(kind, cause.to_string())
        })
    }

    /// Returns what has gone wrong with the store in the background, before more is asked of it.
    pub fn check_store(&mut self) -> Result<()> {
        self.store.iter_mut().try_for_each(|store| store.check())
    }

    /// Notes that the next flush has something to commit.
    pub fn note_change(&mut self) {
        self.store.iter_mut().for_each(|store| store.needs_flush = true);
    }

    /// Notes that the tables no longer have the weights or keys of their last file.
    pub fn note_unlevel(&mut self) {
        self.changes.iter_mut().for_each(|changes| changes.is_level = false);
    }

    /// Returns the error of a finished bad batch whose output nobody is going to read. It does not wait.
    pub fn poll_faults(&self) -> Result<()> {
        self.faults.poll()
    }

    /// Waits for the queued steps, and returns the error of a bad batch among them.
    pub fn wait(&self) -> Result<()> {
        self.faults.download(self.launcher(), &mut [])
    }

    /// Waits for the queued steps and for the plans of unused batches, and returns the error of a bad one among them.
    pub fn wait_for_every_batch(&self) -> Result<()> {
        self.await_plans()?;
        self.wait()
    }

    /// Returns the error of a bad batch that an earlier wait has seen end.
    pub fn take_fault(&self) -> Result<()> {
        self.faults.take()
    }

    /// Waits, and returns the counts of steps and of skipped ids. A bad batch's error is left for a later call.
    pub fn progress(&self) -> Result<Progress> {
        let mut progress = Progress::default();
        let into = bytemuck::bytes_of_mut(&mut progress);
        self.launcher().download(&mut [Download { buffer: &self.layout.progress, offset: 0, into }])?;
        Ok(progress)
    }

    /// Waits, and returns the count of steps alone. A bad batch's error is left for a later call.
    pub fn steps(&self) -> Result<u64> {
        let (buffer, offset, mut steps) = (&self.layout.progress, offset_of!(Progress, steps), 0);
        self.launcher().download(&mut [Download { buffer, offset, into: bytemuck::bytes_of_mut(&mut steps) }])?;
        Ok(steps)
    }

    /// Sets the count of steps, for the backward passes that are queued after this.
    pub fn set_steps(&self, steps: u64) -> Result<()> {
        self.launcher().upload(&self.layout.progress, offset_of!(Progress, steps), &[steps])
    }

    /// Sets the seed of the keys that have no row yet, for the passes that are queued after this.
    pub fn seed_keys(&mut self, seed: u64) -> Result<()> {
        let Some(old) = &self.keys else { return Ok(()) };
        self.keys_mut()?.map = Arc::new(keys::with_seed(self.launcher(), &old.map, &self.catalog, seed)?);
        Ok(())
    }

    /// Sets each table's learning rate and rounding salt, for the backward passes that are queued after this.
    pub fn set_table_entries(&self, entries: &[TableEntry]) -> Result<()> {
        self.launcher().upload(&self.layout.tables, 0, entries)
    }

    /// Waits, and sums what the cache has done for one table of the catalog, or for all.
    pub fn cache_stats(&self, table: Option<usize>) -> Result<CacheStats> {
        self.cache_stats_despite_faults(table).and_then(|stats| self.faults.take().map(|()| stats))
    }

    /// [`Self::cache_stats`], but a bad batch's error is left for a later call.
    pub fn cache_stats_despite_faults(&self, table: Option<usize>) -> Result<CacheStats> {
        let tables = table.map_or(0..self.catalog.entries.len(), |table| self.catalog.sharing_rows_with(table));
        Ok(self.each_cache_stats()?[tables].iter().copied().sum())
    }

    /// Waits, and returns what the cache has counted for each table of the catalog.
    pub fn each_cache_stats(&self) -> Result<Vec<CacheStats>> {
        self.await_plans()?;
        match &self.cache {
            Some(cache) => CacheStats::read(self.launcher(), cache, &self.catalog),
            None => self.launcher().download(&mut []).map(|()| vec![CacheStats::default(); self.catalog.entries.len()]),
        }
    }
}

pub fn no_optimizer() -> Error {
    error!(InvalidInput, "these tables were built without an optimizer")
}
