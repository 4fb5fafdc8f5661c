//! What a cache has done, as users see it.

use std::iter::Sum;

use hotrow_backend::{
    Download, Launcher,
    records::{ADMITTED, COMPLETED, EVICTED, OVERFLOWED, REQUESTED, TableTally, WRITTEN_BACK},
};

use super::Cache;
use crate::{
    Result,
    tables::{Catalog, Entry},
};

/// What a cache has done. A row counts once for each batch that uses it, however many of its ids name it.
/// The counts depend only on the order of calls, and are the same on every backend. So they leave out what
/// only one path moves, such as an unchanged row that is written to a new place, and rows fetched again after a resize.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheStats {
    /// Rows that were already on the device, cached or in use by the batches around this one.
    pub hits: u64,
    /// Rows that were fetched.
    pub misses: u64,
    /// Fetched rows that the cache had no place for, and that stayed only while they were in use.
    pub overflows: u64,
    /// Rows that a fetched one pushed out of the cache.
    pub evictions: u64,
    /// Changed rows that were sent back to the host, when they left or by a flush.
    pub write_backs: u64,
    /// The bytes of weights and optimizer state that were fetched. Only training fetches state.
    pub bytes_fetched: u64,
    /// The bytes of the rows that were sent back, with their optimizer state.
    pub bytes_written_back: u64,
}

impl CacheStats {
    /// Hits over hits and misses, if there were any.
    pub fn hit_rate(&self) -> Option<f64> {
        let requests = self.hits + self.misses;
        (requests > 0).then(|| self.hits as f64 / requests as f64)
    }

    /// Waits, and returns the counts of each of the catalog's tables. The compute stream must be behind the plans.
    pub(crate) fn read(launcher: &Launcher, cache: &Cache, catalog: &Catalog) -> Result<Vec<Self>> {
        let (mut tallies, buffer) =
            (vec![TableTally::default(); catalog.entries.len()], &cache.fixed.lasting.table_tallies);
        launcher.download(&mut [Download { buffer, offset: 0, into: bytemuck::cast_slice_mut(&mut tallies) }])?;
        let of_table = |(entry, tally): (&Entry, TableTally)| {
            let Some(format) = cache.shape().group(entry.group).map(|group| group.format) else {
                return Self::default();
            };
            let count = |which: u32| tally.counts[which as usize];
            let (row_bytes, state_bytes) = (format.bytes() as u64, 4 * u64::from(format.state));
            let (whole, weights_only) =
                (count(ADMITTED) + count(OVERFLOWED), count(ADMITTED + 1) + count(OVERFLOWED + 1));
            Self {
                hits: count(REQUESTED) - whole - weights_only,
                misses: whole + weights_only,
                overflows: count(OVERFLOWED) + count(OVERFLOWED + 1),
                evictions: count(EVICTED),
                write_backs: count(WRITTEN_BACK),
                bytes_fetched: whole * row_bytes
                    + weights_only * (row_bytes - state_bytes)
                    + count(COMPLETED) * state_bytes,
                bytes_written_back: count(WRITTEN_BACK) * row_bytes,
            }
        };
        Ok(catalog.entries.iter().zip(tallies).map(of_table).collect())
    }

    /// Sets all the counts to zero. No plan may be queued.
    pub(crate) fn restart(launcher: &Launcher, cache: &Cache, catalog: &Catalog) -> Result<()> {
        launcher.upload(&cache.fixed.lasting.table_tallies, 0, &super::directory::empty_tallies(catalog))
    }
}

impl Sum for CacheStats {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            hits: sum.hits + part.hits,
            misses: sum.misses + part.misses,
            overflows: sum.overflows + part.overflows,
            evictions: sum.evictions + part.evictions,
            write_backs: sum.write_backs + part.write_backs,
            bytes_fetched: sum.bytes_fetched + part.bytes_fetched,
            bytes_written_back: sum.bytes_written_back + part.bytes_written_back,
        })
    }
}
