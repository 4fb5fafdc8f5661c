use hotrow_backend::{Download, Stream, records::Tally};

use super::Cache;
use crate::{Device, Result};

/// What a cache has done. A row counts once for each batch that uses it, however many of its ids name it.
/// The counts depend only on the order of calls, and are the same on every backend.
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
    /// Changed rows that were sent back to host memory, when they left or by a flush.
    pub write_backs: u64,
    /// The bytes of the fetched rows, with their optimizer state.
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

    pub(crate) fn read(device: &Device, caches: &[Cache]) -> Result<Self> {
        device.launcher().follow(Stream::Compute, Stream::Plan)?;
        let mut tallies = vec![Tally::default(); caches.len()];
        let ranges = caches.iter().zip(&mut tallies).map(|(cache, tally)| Download {
            buffer: &cache.directory.tally,
            offset: 0,
            into: bytemuck::bytes_of_mut(tally),
        });
        device.read(ranges.collect())?;
        let mut stats = Self::default();
        for (cache, tally) in caches.iter().zip(tallies) {
            let row_bytes = cache.shape.format.bytes() as u64;
            stats.hits += tally.requests - tally.misses;
            stats.misses += tally.misses;
            stats.overflows += tally.misses - tally.admissions;
            stats.evictions += tally.evictions;
            stats.write_backs += tally.write_backs;
            stats.bytes_fetched += tally.misses * row_bytes;
            stats.bytes_written_back += tally.write_backs * row_bytes;
        }
        Ok(stats)
    }
}
