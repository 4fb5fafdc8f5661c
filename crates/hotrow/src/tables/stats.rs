//! How a set of tables is doing, all in one value.

use super::{Placement, Tables};
use crate::{CacheStats, Counters, KeyStats, MemoryUse, Result, StoreStats, home::Store};

/// The statistics of a set of [`Tables`], or of a [`crate::Reader`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The count of training steps.
    pub steps: u64,
    /// Each table's own, in the order of their names.
    pub tables: Vec<TableStats>,
    /// What the device's cache has done for all the tables.
    pub cache: CacheStats,
    /// Where the disk tables' rows have come from.
    pub store: StoreStats,
    /// As in [`MemoryUse`].
    pub device_bytes: u64,
    /// As in [`MemoryUse`].
    pub host_bytes: u64,
    /// The size of the store's present files. Those of its last flush may take as much again.
    pub disk_bytes: u64,
    /// As in [`Counters`], for all users of the device.
    pub waits: u64,
    /// As in [`Counters`], for all users of the device.
    pub stalls: u64,
}

/// One table's part of [`Stats`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TableStats {
    /// Its name.
    pub name: String,
    /// Where its rows live.
    pub placement: Placement,
    /// The size of its rows with their optimizer state: of all that it declares, or of a keyed table's keys.
    pub total_bytes: u64,
    /// As [`Tables::table_cache_stats`] gives them.
    pub cache: CacheStats,
    /// Set if it is keyed.
    pub keys: Option<KeyStats>,
}

impl Tables {
    /// Waits, and returns all the statistics. If any table is keyed, it visits every key.
    ///
    /// # Errors
    /// If there has been a [bad batch](crate#bad-input), or the device has failed.
    pub fn stats(&mut self) -> Result<Stats> {
        self.stats_despite_faults().and_then(|stats| self.pipeline.take_fault().map(|()| stats))
    }

    pub(crate) fn stats_despite_faults(&mut self) -> Result<Stats> {
        let Self { catalog, pipeline, .. } = self;
        pipeline.check_usable()?;
        let Counters { waits, stalls, .. } = pipeline.device().counters();
        let census = (!catalog.pools().is_empty()).then(|| pipeline.census(false)).transpose()?;
        let of_tables = pipeline.each_cache_stats()?;
        let mut tables = Vec::from_iter(catalog.entries.iter().enumerate().map(|(number, entry)| {
            let (table, group) = (&entry.table, &catalog.groups[entry.group]);
            let keys = census.as_ref().zip(catalog.keyed_number_of(&table.name).ok()).map(|(all, own)| all.tables[own]);
            TableStats {
                name: table.name.clone(),
                placement: table.placement,
                total_bytes: keys.map_or(table.rows, |keys| keys.keys).saturating_mul(group.format.bytes() as u64),
                cache: of_tables[catalog.sharing_rows_with(number)].iter().copied().sum(),
                keys,
            }
        }));
        tables.sort_unstable_by(|one, other| one.name.cmp(&other.name));
        let MemoryUse { device_bytes, host_bytes } = pipeline.memory_use();
        Ok(Stats {
            steps: pipeline.steps()?,
            tables,
            cache: of_tables.into_iter().sum(),
            store: pipeline.store().map(Store::stats).unwrap_or_default(),
            device_bytes,
            host_bytes,
            disk_bytes: pipeline.store().map_or(0, |store| store.disk_bytes()),
            waits,
            stalls,
        })
    }
}
