//! The store that holds the disk tables: opening it, flushing to it, and its counts.

use std::{
    ops::{Deref, DerefMut},
    path::PathBuf,
    sync::atomic::Ordering::Relaxed,
};

use hotrow_store::disk::{CACHE_BYTES_A_ROW, Counts, DiskGroup, DiskSettings, DiskStore, DiskTuning};

use super::{
    Optimizer, Placement, Tables,
    catalog::{Catalog, Entry, GroupShape},
};
use crate::{
    BackendKind, Device, Result,
    cache::{Claim, share_budget},
    error::{ensure, error},
};

/// Where the disk tables' rows came from, when the device's cache missed them. The counts can vary from run to run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoreStats {
    /// Rows that were in the L2 cache.
    pub host_hits: u64,
    /// Rows that were read from the store.
    pub disk_reads: u64,
    /// Rows that were never written, and were made from the seed.
    pub fresh_rows: u64,
}

#[derive(Clone, Debug, Default)]
pub struct StoreSettings {
    pub folder: Option<PathBuf>,
    pub overwrite: bool,
    pub cache_bytes: Option<u64>,
    pub tuning: DiskTuning,
}

impl StoreSettings {
    /// Nothing, if no table is on disk.
    pub fn open(
        &self,
        device: &Device,
        catalog: &Catalog,
        optimizer: Option<Optimizer>,
        seed: Option<u64>,
    ) -> Result<Option<Store>> {
        let contents = catalog.contents(optimizer, seed.unwrap_or(0), |table| table.placement == Placement::Disk);
        let Some(name) = contents.tables.first().map(|table| &table.name) else {
            // A flush would seem to keep the tables.
            for (name, is_set) in [("store", self.folder.is_some()), ("overwrite_store", self.overwrite)] {
                ensure!(!is_set, InvalidInput, "`{name}` is set, but no table has `Placement::Disk`");
            }
            return Ok(None);
        };
        let missing = |setting| error!(InvalidInput, "table {name:?} is on disk, and needs `{setting}`");
        let folder = self.folder.as_ref().ok_or_else(|| missing("store"))?;
        ensure!(!folder.as_os_str().is_empty(), InvalidInput, "`store` is an empty path");
        let budget = self.cache_bytes.ok_or_else(|| missing("host_cache_bytes"))?;

        let shapes = catalog.groups.iter().filter(|group| group.placement == Placement::Disk);
        let claim = |shape: &GroupShape| Claim {
            rows: shape.rows(),
            row_bytes: (shape.format.bytes() + CACHE_BYTES_A_ROW) as u64,
            is_on_disk: true,
        };
        let cached_rows = share_budget(budget, &shapes.clone().map(claim).collect::<Vec<_>>());
        let table = |entry: &Entry| Ok((entry.rows.start, contents.number_of(&entry.table.name)?));
        let group = |(shape, cached_rows): (&GroupShape, u32)| {
            let tables = catalog.entries[shape.tables.clone()].iter().map(table).collect::<Result<_>>()?;
            Ok(DiskGroup { format: shape.format, tables, cached_rows: cached_rows as usize })
        };
        let groups = shapes.zip(cached_rows).map(group).collect::<Result<_>>()?;
        let (needs_seed, overwrite, tuning) = (seed.is_some(), self.overwrite, self.tuning.clone());
        // A GPU's driver takes half of the 256 MiB that a process may have beyond its budgets.
        let tuning = if device.backend() == BackendKind::Cpu { tuning } else { tuning.frugal() };
        let disk = DiskStore::open(folder, DiskSettings { contents, needs_seed, overwrite, groups, tuning })?;
        device.0.faults.watch(disk.loss().clone());
        Ok(Some(Store { disk, device: device.clone() }))
    }
}

/// A store that stays open until its queued fetches are done, since their outputs can outlive the tables.
pub struct Store {
    disk: DiskStore,
    device: Device,
}

impl Deref for Store {
    type Target = DiskStore;

    fn deref(&self) -> &DiskStore {
        &self.disk
    }
}

impl DerefMut for Store {
    fn deref_mut(&mut self) -> &mut DiskStore {
        &mut self.disk
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        // A device's failure is returned by its every later wait.
        let _ = self.device.launcher().wait_idle();
    }
}

impl Tables {
    /// Waits for all queued work, then writes every changed row that is on the device back to its table, pinned rows
    /// included. The rows stay cached. When it returns, the disk tables and the step counter are durable: after a crash
    /// the store reopens as this flush left it, or as a later one did, and never as a mixture.
    ///
    /// # Errors
    /// As for [`Device::wait`]. The flush is complete even if it returns bad input. If the store cannot be written, it
    /// still holds the last flush and the tables their newest rows, so this can be called again once there is room.
    pub fn flush(&mut self) -> Result<()> {
        self.drain_caches()?;
        if self.store.is_some() {
            let steps = self.download_steps()?;
            self.store.iter_mut().try_for_each(|store| store.commit(steps))?;
        }
        self.device.wait()
    }

    /// Waits, and returns where the disk tables' rows have come from since the tables were built.
    ///
    /// # Errors
    /// As for [`Device::wait`].
    pub fn store_stats(&self) -> Result<StoreStats> {
        self.device.wait()?;
        let read = |Counts { host_hits, disk_reads, fresh_rows }: &Counts| StoreStats {
            host_hits: host_hits.load(Relaxed),
            disk_reads: disk_reads.load(Relaxed),
            fresh_rows: fresh_rows.load(Relaxed),
        };
        Ok(self.store.as_ref().map(|store| read(store.counts())).unwrap_or_default())
    }

    /// Returns what has gone wrong with the store, before more is asked of it.
    pub(super) fn check_store(&mut self) -> Result<()> {
        Ok(self.store.iter_mut().try_for_each(|store| store.check())?)
    }

    /// Waits until every row that was changed on the device is home.
    pub(super) fn drain_caches(&mut self) -> Result<()> {
        self.settle()?;
        self.check_store()?;
        for cache in 0..self.caches.len() {
            // The check then fails, unless it has just got over the failure.
            while !self.guarded(|tables| tables.caches[cache].drain(tables.device.launcher()))? {
                self.check_store()?;
            }
        }
        self.demand.note_clean();
        Ok(self.device.launcher().wait_idle()?)
    }
}
