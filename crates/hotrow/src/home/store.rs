//! The store that keeps a set of tables: opening it, what has changed since its last flush, and its counts.

use std::{
    ops::{Deref, DerefMut},
    path::PathBuf,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use hotrow_backend::{Place, kernel::MarkPage};
use hotrow_store::{
    Contents,
    disk::{CACHE_BYTES_A_ROW, Counts, DiskGroup, DiskSettings, DiskStore, DiskTuning, Flush, TemporaryFolder},
};

use super::marks::Marks;
use crate::{
    BackendKind, Device, MemoryUse, Placement, Result,
    cache::{Claim, share_budget},
    ensure,
    tables::{Catalog, Entry, GroupShape},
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
    /// Set if the store is only read, at this flush.
    pub flush: Option<Arc<Flush>>,
    /// Set if `folder` is this temporary one.
    pub temporary: Option<Arc<TemporaryFolder>>,
}

impl StoreSettings {
    /// Opens or makes the store, if a folder is set. `contents` describes the tables as they would be in a new store.
    pub fn open(&self, device: &Device, catalog: &Catalog, contents: Contents) -> Result<Option<Store>> {
        let on_disk = catalog.entries.iter().map(|entry| &entry.table).find(|table| table.placement == Placement::Disk);
        if let Some(name) = on_disk.map(|table| &table.name) {
            for (setting, is_set) in
                [("store", self.folder.is_some()), ("host_cache_bytes", self.cache_bytes.is_some())]
            {
                ensure!(is_set, InvalidInput, "table {name:?} is on disk, and needs `{setting}`");
            }
        }
        let Some(folder) = &self.folder else {
            ensure!(!self.overwrite, InvalidInput, "`overwrite_store` is set, but there is no `store`");
            return Ok(None);
        };
        ensure!(!folder.as_os_str().is_empty(), InvalidInput, "`store` is an empty path");

        let claim = |shape: &GroupShape| Claim {
            rows: shape.claimed_rows(),
            row_bytes: (shape.format.bytes() + CACHE_BYTES_A_ROW) as u64,
            is_vast: true,
        };
        let claims: Vec<_> =
            catalog.groups.iter().filter(|shape| shape.placement == Placement::Disk).map(claim).collect();
        let mut shares = share_budget(self.cache_bytes.unwrap_or(0), &claims).into_iter();
        let table = |entry: &Entry| Ok((entry.places.start, contents.find_table(&entry.table.name)?));
        let is_kept = self.flush.is_none() && self.temporary.is_none();
        let (mut groups, mut marks) = (Vec::new(), Vec::new());
        for (number, shape) in catalog.groups.iter().enumerate() {
            let tables = catalog.entries[shape.tables.clone()].iter().map(table).collect::<Result<_>>()?;
            let is_resident = shape.placement != Placement::Disk;
            let cached_rows = if is_resident { 0 } else { shares.next().unwrap_or(0) as usize };
            groups.push(DiskGroup { format: shape.format, tables, cached_rows, is_resident });
            marks.push(
                (is_resident && !shape.is_pool() && is_kept)
                    .then(|| Marks::new(Some(device.launcher()), number, shape.rows.clone()))
                    .transpose()?,
            );
        }
        let (overwrite, flush, tuning) = (self.overwrite, self.flush.clone(), self.tuning_on(device));
        let disk = DiskStore::open(folder, DiskSettings { contents, overwrite, flush, groups, tuning })?;
        let (device, _temporary) = (device.clone(), self.temporary.clone());
        Ok(Some(Store { disk, _temporary, is_kept, device, marks, needs_flush: false, is_replaced: false }))
    }

    fn tuning_on(&self, device: &Device) -> DiskTuning {
        // hotrow promises at most 256 MiB of host memory beyond the budgets, and a GPU's driver takes half of that.
        if device.backend() == BackendKind::Cpu {
            self.tuning.clone()
        } else {
            self.tuning.clone().with_small_buffers()
        }
    }

    /// The most memory that the store takes: its L2 cache, its write buffers, and the marks of changed rows.
    pub fn memory(&self, device: &Device, catalog: &Catalog) -> MemoryUse {
        if self.folder.is_none() {
            return MemoryUse::default();
        }
        let (on_disk, resident): (Vec<_>, Vec<_>) =
            catalog.groups.iter().partition(|shape| shape.placement == Placement::Disk);
        let cached = on_disk
            .iter()
            .map(|shape| shape.claimed_rows().saturating_mul((shape.format.bytes() + CACHE_BYTES_A_ROW) as u64));
        let cached = cached.fold(0, u64::saturating_add).min(self.cache_bytes.unwrap_or(0)) as usize;
        let marks = resident.iter().map(|shape| shape.row_count().div_ceil(8) as usize).sum();
        let parts = [cached, self.tuning_on(device).working_bytes(), marks].map(MemoryUse::on_host);
        parts.into_iter().sum::<MemoryUse>() + MemoryUse::on_device(marks)
    }
}

/// An open store, and what has changed since its last flush. Its groups are numbered as the catalog's are.
/// Dropping it waits for the queued fetches, since their outputs can outlive the tables.
pub struct Store {
    disk: DiskStore,
    /// After `disk`, so that the folder is removed once that has closed.
    _temporary: Option<Arc<TemporaryFolder>>,
    /// Whether a later run may open it, so that closing must flush it.
    pub is_kept: bool,
    device: Device,
    /// The changed rows of each *resident* group: one on the device or in host memory. A disk group needs no marks,
    /// because its write-backs go to the store, and a pool has them in its keys' records.
    marks: Vec<Option<Marks>>,
    /// Whether there is anything for a flush to commit.
    pub needs_flush: bool,
    /// Whether a load has changed every row since the last flush, marked or not.
    is_replaced: bool,
}

impl Store {
    /// Notes that a step is coming, and returns the marks that it must set.
    pub fn begin_step(&mut self) -> impl Iterator<Item = MarkPage> {
        self.needs_flush = true;
        self.marks.iter().flatten().flat_map(Marks::pages)
    }

    /// Notes that the host has written some of a group's rows.
    pub fn mark_written(&mut self, group: usize, places: &[Place]) {
        self.needs_flush = true;
        self.marks[group].iter_mut().for_each(|marks| marks.mark_written(places));
    }

    /// Waits, and brings the marks of trained rows to the host.
    pub fn collect_marks(&mut self) -> Result<()> {
        self.marks.iter_mut().flatten().try_for_each(|marks| marks.collect(self.device.launcher()))
    }

    /// Notes that the tables now equal the last flush.
    pub fn note_flushed(&mut self) {
        self.marks.iter_mut().flatten().for_each(Marks::clear);
        (self.needs_flush, self.is_replaced) = (false, false);
    }

    /// Notes that a load has emptied the store. The resident rows that it then writes are marked one by one.
    pub fn note_replaced(&mut self) {
        self.marks.iter_mut().flatten().for_each(Marks::clear);
        (self.needs_flush, self.is_replaced) = (true, true);
    }

    /// The first `most` places from `first` on that a flush must write, in a group of `count` rows. With `to_revert`,
    /// the places that a revert must read back, which after a load are all of them. A disk group or a pool has
    /// none.
    pub fn changed_places(&self, group: usize, first: Place, count: u64, most: usize, to_revert: bool) -> Vec<Place> {
        match &self.marks[group] {
            Some(_) if to_revert && self.is_replaced => (first.0..count).map(Place).take(most).collect(),
            Some(marks) => marks.places_from(first).take(most).collect(),
            None => Vec::new(),
        }
    }

    pub fn stats(&self) -> StoreStats {
        let Counts { host_hits, disk_reads, fresh_rows } = self.counts();
        StoreStats {
            host_hits: host_hits.load(Relaxed),
            disk_reads: disk_reads.load(Relaxed),
            fresh_rows: fresh_rows.load(Relaxed),
        }
    }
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
        // The error is not lost: a device that has failed returns it from every later wait.
        let _ = self.device.launcher().wait_idle();
    }
}
