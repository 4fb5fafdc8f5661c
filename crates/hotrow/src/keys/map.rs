//! Allocating the map of keys, and a larger one in its place.

use std::hash::{BuildHasher, RandomState};

use hotrow_backend::{
    Launcher, Memory, Stream,
    kernel::CopyBytes,
    key_map::{Cut, KeyClock, KeyMap, KeyRecord, KeyTable},
    records::NONE,
};
use hotrow_store::Contents;

use crate::{Limits, Placement, Result, ensure, memory::Allocator, tables::Catalog};

const CENSUS_COUNTERS: u32 = 2;
const EVENT_COUNTERS: u32 = 3;
const DIGIT_COUNTERS: u32 = 256;

/// An empty map for the pools of `catalog`, with room for `waiting` keys that have no row. If it is to replace an `old`
/// one, it has that one's seed, clock and counters. Otherwise it needs [`with_seed`].
pub fn allocate(allocator: &Allocator<'_>, catalog: &Catalog, waiting: u64, old: Option<&KeyMap>) -> Result<KeyMap> {
    let (first_row, keyed) = (catalog.pools()[0].rows.start, catalog.keyed_entries());
    let (count, most) = (catalog.end_row - first_row + waiting, Limits::of(allocator.info().limits).keys);
    ensure!(count <= most, Limit, "the keyed tables need room for {count} keys, and this device's limit is {most}");
    let ends = [catalog.end_row - first_row, count];
    let starts = catalog.pools().iter().map(|pool| pool.rows.start - first_row).chain(ends);
    let pools: std::sync::Arc<[u32]> = starts.map(|start| start as u32).collect();

    let first_census = KeyMap::pool_counters(pools.len() - 1);
    let first_event = first_census + CENSUS_COUNTERS * keyed.len() as u32;
    let mut counter_count = first_event + EVENT_COUNTERS * keyed.len() as u32;
    let tables = Vec::from_iter(keyed.iter().zip(0..).map(|(entry, number)| {
        let (rules, pool, digit_counters) = (entry.table.key_rules, entry.group - catalog.first_pool(), counter_count);
        counter_count += rules.max_keys.map_or(0, |_| DIGIT_COUNTERS);
        KeyTable {
            expire_after: rules.expire_after.unwrap_or(Contents::MOST_STEPS).min(Contents::MOST_STEPS),
            initial: old.map(|old| old.tables[number as usize].initial).unwrap_or_default(),
            admit_after: rules.admit_after.unwrap_or(0),
            max_keys: rules.max_keys.map_or(NONE, |keys| keys.min(most) as u32),
            first_record: pools[pool],
            is_cached: (entry.table.placement != Placement::Device).into(),
            pool_counters: KeyMap::pool_counters(pool),
            census_counters: first_census + CENSUS_COUNTERS * number,
            event_counters: first_event + EVENT_COUNTERS * number,
            digit_counters,
        }
    }));

    let (count, cells) = (count as usize, (2 * count).next_power_of_two() as u32);
    let listed = if tables.iter().any(KeyTable::is_limited) { ends[0] as usize } else { 0 };
    let buffer = |bytes| allocator.buffer("the map of keys", bytes, Memory::Device);
    let lasting =
        |kept: fn(&KeyMap) -> &hotrow_backend::Buffer, bytes| old.map(kept).cloned().map_or_else(|| buffer(bytes), Ok);
    Ok(KeyMap {
        first_row,
        first_table: (catalog.entries.len() - keyed.len()) as u32,
        table_records: allocator.holding("the map of keys", &tables)?,
        records: buffer(count * size_of::<KeyRecord>())?,
        free: buffer(count * size_of::<u32>())?,
        index: buffer(cells as usize * size_of::<u32>())?,
        cells,
        salt: RandomState::new().hash_one(0) as u32,
        clock: lasting(|old| &old.clock, size_of::<KeyClock>())?,
        cuts: lasting(|old| &old.cuts, 2 * tables.len() * size_of::<Cut>())?,
        shortlist: buffer(listed * size_of::<u32>())?,
        counters: lasting(|old| &old.counters, (counter_count as usize + 1) * size_of::<u64>())?,
        tables: tables.into(),
        pools,
    })
}

/// Queues the copy of each pool's records into a larger map, which must then be swept.
pub fn copy_records(launcher: &Launcher, old: &KeyMap, new: &KeyMap) -> Result<()> {
    old.pools.array_windows().zip(&*new.pools).try_for_each(|(&[first, end], &start)| {
        let [from_offset, to_offset, bytes] =
            [first, start, end - first].map(|count| count as usize * size_of::<KeyRecord>());
        let (from, to) = (old.records.clone(), new.records.clone());
        launcher.run(Stream::Compute, CopyBytes { from, from_offset, to, to_offset, bytes })
    })
}

/// The map, with the initial weights of `seed` for the work that is queued from now on.
pub fn with_seed(launcher: &Launcher, map: &KeyMap, catalog: &Catalog, seed: u64) -> Result<KeyMap> {
    let tables = map.tables.iter().zip(catalog.keyed_entries());
    let tables = tables.map(|(&table, entry)| KeyTable { initial: entry.table.initializer(seed).values(), ..table });
    let map = KeyMap { tables: tables.collect(), ..map.clone() };
    launcher.upload(&map.table_records, 0, &map.tables).map(|()| map)
}
