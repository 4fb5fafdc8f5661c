//! How large the pools are made. Growing copies a pool, so each time it gains a share of its size, and room for the
//! batches that the host may queue before it learns how many of their keys were new.

use hotrow_backend::key_map::{KeyMap, KeyRecord};

use super::{Census, Ledger};
use crate::tables::Catalog;

/// The pools have room for this many batches of new keys for each batch that the host may be ahead, so that a reading and
/// then a sweep can both arrive in time.
const BATCHES_A_LEAD: u64 = 5;
/// The host may be up to this many batches ahead, if their room takes at most [`SMALL_BYTES`], and otherwise one.
const MOST_LEAD: u64 = 16;
const SMALL_BYTES: u64 = 128 << 20;
/// Each pool has room for whole batches, unless that takes more than [`SMALL_BYTES`] and more than this many times what the
/// widest pool's does. A pool then has room for its own ids, which each batch waits to learn.
const MOST_WIDEST_POOLS: u64 = 3;
/// A sweep visits every record. So each pool's spare rows take at least about this fraction of the records' memory.
const RECORDS_TO_SPARE: u64 = 4;

/// A pool starts with this fraction more rows than its tables expect keys, for batches whose size is not yet known.
const EXPECTED_TO_SPARE: u64 = 16;

/// What a batch, or a write of rows, asks of the pools.
pub struct Needs {
    /// The rows that each pool must have free.
    pub rows: Vec<u64>,
    /// The ids of a batch, or 0 for a write.
    pub ids: u64,
    /// The ids of the batches in flight, whose keys may hold a row that they have not earned.
    pub held_ids: u64,
    /// Keys that are about to be added as waiting.
    pub waiting: u64,
}

/// The room that batches of one size call for.
#[derive(Clone, Copy)]
pub struct Plan {
    /// How many batches the host may be ahead.
    lead: u64,
    /// Whether each pool has room for whole batches.
    pub is_roomy: bool,
}

impl Plan {
    /// Tests ask for the `least` room, so that small batches make the pools grow.
    pub fn new(catalog: &Catalog, ids: u64, least: bool) -> Self {
        let row_bytes = catalog.pools().iter().map(|pool| pool.format.bytes() as u64);
        let (all, widest) = (row_bytes.clone().sum::<u64>(), row_bytes.fold(0, u64::max));
        let small_leads = SMALL_BYTES / (BATCHES_A_LEAD * ids * all).max(1);
        let lead = if least { 1 } else { small_leads.clamp(1, MOST_LEAD) };
        Self { lead, is_roomy: small_leads > 0 || all <= MOST_WIDEST_POOLS * widest }
    }

    /// The rows that a pool has spare for batches of `ids`.
    pub fn spare_rows(self, ids: u64) -> u64 {
        BATCHES_A_LEAD * self.lead * ids
    }

    /// With fewer free rows than this, a pool should grow before it has to.
    pub fn comfortable_rows(self, ids: u64) -> u64 {
        2 * self.lead * ids
    }

    /// Each pool's capacity, that of the waiting keys last, for each of several tries. They are ever more frugal, and only
    /// the first spares later batches a wait. `census` and `ledger` must be those of a sweep.
    pub fn tries(
        self,
        catalog: &Catalog,
        map: &KeyMap,
        census: &Census,
        ledger: &Ledger,
        needs: &Needs,
    ) -> [Vec<u64>; 3] {
        let capacity = |pool: usize| u64::from(map.pools[pool + 1] - map.pools[pool]);
        let waiting = census.tables.iter().map(|table| table.waiting).sum::<u64>() + needs.waiting;
        [2, 8, 64].map(|divisor| {
            let is_first = divisor == 2;
            let of_pools = catalog.pools().iter().zip(&needs.rows).enumerate().map(|(pool, (shape, &needed))| {
                let tables = &census.tables[shape.tables.start - map.first_table as usize..][..shape.tables.len()];
                let keys: u64 = tables.iter().map(|table| table.keys).sum();
                let used = (capacity(pool) - ledger.surely_free(pool)).min(keys + needs.held_ids);
                let batch = if self.is_roomy { needs.ids } else { needed.min(needs.ids) };
                // Its own spare records are left out, or each growth would call for another.
                let record_bytes =
                    (waiting + u64::from(map.rows()) - capacity(pool) + used) * size_of::<KeyRecord>() as u64;
                let for_sweeps = record_bytes / RECORDS_TO_SPARE / (shape.format.bytes() * needs.rows.len()) as u64;
                // A write asks for less, since it is often the whole table.
                let share = if needs.ids == 0 { (used + needed) / (2 * divisor) } else { used / divisor };
                let spare = if is_first { share.max(for_sweeps) + self.spare_rows(batch) } else { share };
                // A large pool holds the keys that are expected with no copy, even if its last batches must then wait.
                let rules = catalog.entries[shape.tables.clone()].iter().map(|entry| entry.table.key_rules);
                let is_as_expected = keys <= rules.filter_map(|rules| rules.expected_keys).sum()
                    && capacity(pool) > 2 * self.spare_rows(batch);
                let wants_spare = is_first && needs.ids > 0 && !is_as_expected;
                let is_enough = capacity(pool) - used >= needed + if wants_spare { spare * 3 / 4 } else { 0 };
                if is_enough { capacity(pool) } else { used + needed + spare }
            });
            let mut capacities = Vec::from_iter(of_pools);
            // One sweep can move a key out of every row that has none of its own.
            let moved = if waiting > 0 && is_first { self.spare_rows(needs.ids) } else { 0 };
            let (now, spare) = (capacity(map.waiting_pool()), waiting / divisor + moved);
            capacities.push(if now >= waiting + spare * 3 / 4 { now } else { waiting + spare });
            capacities
        })
    }
}

/// The rows that each pool starts with, for batches of `ids`.
pub fn first_capacities(catalog: &Catalog, ids: u64, least: bool) -> Vec<u64> {
    let plan = Plan::new(catalog, ids, least);
    let spare = if plan.is_roomy { plan.spare_rows(ids) } else { 0 };
    catalog.pools().iter().map(|pool| pool.row_count() + spare.max(pool.row_count() / EXPECTED_TO_SPARE)).collect()
}
