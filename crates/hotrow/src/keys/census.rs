//! Counting the keys of the keyed tables.

use std::sync::Arc;

use hotrow_backend::{
    Download, Launcher, Stream,
    kernel::CountKeys,
    key_map::{KeyClock, KeyMap},
    records::{ADMISSIONS, EVICTIONS, EXPIRIES, KEYS, WAITING},
};

use crate::Result;

/// The keys of a [keyed table](crate::Table::keyed). The counts depend only on the order of calls. The last three start at 0
/// when the tables are built.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct KeyStats {
    /// Keys that have a row.
    pub keys: u64,
    /// Keys that have occurred, but less often than [`crate::Table::admit_after`] asks.
    pub waiting: u64,
    /// How often training has given a key a row.
    pub admissions: u64,
    /// How often a key has lost its row to [`crate::Table::expire_after`].
    pub expiries: u64,
    /// How often a key has lost its row to [`crate::Table::max_keys`].
    pub evictions: u64,
}

/// A map's counters, with no expired key among them.
pub struct Census {
    /// The map's clock.
    pub now: u64,
    /// For each keyed table.
    pub tables: Vec<KeyStats>,
    /// The counters up to the tables'.
    pub of_pools: Vec<u64>,
}

impl Census {
    /// Queues the count.
    pub fn take(launcher: &Launcher, map: &Arc<KeyMap>) -> Result<()> {
        let (first, end) = (map.tables[0].census_counters as usize, map.tables[0].event_counters as usize);
        launcher.upload(&map.counters, first * size_of::<u64>(), &vec![0_u64; end - first])?;
        launcher.run(Stream::Compute, CountKeys { map: map.clone() })
    }

    /// Waits, and returns the last count.
    pub fn read(launcher: &Launcher, map: &KeyMap) -> Result<Self> {
        let (mut counters, mut clock) = (vec![0_u64; map.tables[0].digit_counters as usize], KeyClock::default());
        launcher.download(&mut [
            Download { buffer: &map.counters, offset: 0, into: bytemuck::cast_slice_mut(&mut counters) },
            Download { buffer: &map.clock, offset: 0, into: bytemuck::bytes_of_mut(&mut clock) },
        ])?;
        let tables = Vec::from_iter(map.tables.iter().map(|table| {
            let [keys, waiting] = [KEYS, WAITING].map(|which| counters[(table.census_counters + which) as usize]);
            let [admissions, expiries, evictions] =
                [ADMISSIONS, EXPIRIES, EVICTIONS].map(|which| counters[(table.event_counters + which) as usize]);
            KeyStats { keys, waiting, admissions, expiries, evictions }
        }));
        counters.truncate(KeyMap::pool_counters(map.waiting_pool()) as usize);
        Ok(Self { now: clock.now, tables, of_pools: counters })
    }
}
