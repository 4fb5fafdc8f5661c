//! Statistics, as the fields of the dataclasses in `_stats.py`.

use hotrow::{CacheStats, KeyStats, Stats, StoreStats, TableStats};

use crate::settings::{PLACEMENTS, name_of};

type TableFields = (String, String, u64, [u64; 7], Option<[u64; 5]>);
/// The tables, the cache, the store, and then the steps, the three sizes, the waits and the stalls.
pub type Fields = (Vec<TableFields>, [u64; 7], [u64; 3], [u64; 6]);

fn cache_fields(stats: CacheStats) -> [u64; 7] {
    let CacheStats { hits, misses, overflows, evictions, write_backs, bytes_fetched, bytes_written_back, .. } = stats;
    [hits, misses, overflows, evictions, write_backs, bytes_fetched, bytes_written_back]
}

pub fn key_fields(KeyStats { keys, waiting, admissions, expiries, evictions, .. }: KeyStats) -> [u64; 5] {
    [keys, waiting, admissions, expiries, evictions]
}

pub fn fields(stats: Stats) -> Fields {
    let Stats { steps, tables, cache, store, device_bytes, host_bytes, disk_bytes, waits, stalls, .. } = stats;
    let StoreStats { host_hits, disk_reads, fresh_rows, .. } = store;
    let of_table = |TableStats { name, placement, total_bytes, cache, keys, .. }| {
        (name, name_of(placement, PLACEMENTS), total_bytes, cache_fields(cache), keys.map(key_fields))
    };
    let numbers = [steps, device_bytes, host_bytes, disk_bytes, waits, stalls];
    (tables.into_iter().map(of_table).collect(), cache_fields(cache), [host_hits, disk_reads, fresh_rows], numbers)
}
