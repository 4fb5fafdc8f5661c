//! From the key of a keyed table to its row. hotrow-backend's `key_map.rs` describes the map, and `pipeline/keyed.rs` has
//! its part in a step. This module allocates the map, and decides when it is swept and how it grows.

mod census;
mod growth;
mod ledger;
mod map;

use std::sync::Arc;

pub use census::{Census, KeyStats};
pub use growth::{Needs, Plan, first_capacities};
use hotrow_backend::{Buffer, Launcher, Memory, Reading, key_map::KeyMap, records::Run};
pub use ledger::Ledger;
pub use map::{allocate, copy_records, with_seed};

use crate::Result;

pub struct Keys {
    pub map: Arc<KeyMap>,
    pub ledger: Ledger,
    /// Brings the pools' counters to the ledger.
    pub reading: Reading,
    /// The batch whose slots hold what its passes must see.
    pub filled: Option<u64>,
    /// The map's clock is not past this.
    pub latest: u64,
    /// Whether only steps have changed the keys since the last eviction, so that the map's shortlist and counts still hold.
    pub has_shortlist: bool,
    /// Gets the runs of `name_runs`.
    named: Buffer,
}

impl Keys {
    /// `map` must be swept before it is used.
    pub fn new(launcher: &Launcher, map: KeyMap) -> Result<Self> {
        let bytes = KeyMap::pool_counters(map.waiting_pool()) as usize * size_of::<u64>();
        let (reading, named) = (Reading::new(launcher, bytes)?, allocate_runs(launcher, 0)?);
        Ok(Self {
            map: Arc::new(map),
            ledger: Ledger::default(),
            reading,
            filled: None,
            latest: 0,
            has_shortlist: false,
            named,
        })
    }

    /// A buffer for the named runs of a batch of `ids`.
    pub fn named_runs(&mut self, launcher: &Launcher, ids: usize) -> Result<Buffer> {
        if self.named.bytes() <= ids * size_of::<Run>() {
            self.named = allocate_runs(launcher, launcher.info().limits.with_headroom(ids, size_of::<Run>()))?;
        }
        Ok(self.named.clone())
    }

    /// The bytes that follow the batches.
    pub fn batch_bytes(&self) -> usize {
        self.named.bytes()
    }

    /// Whether some table may have more keys than its `max_keys`.
    pub fn may_be_overfull(&self) -> bool {
        self.map.tables.iter().filter(|table| table.is_limited()).any(|table| {
            let pool = self.map.pools.partition_point(|&first| first < table.first_record);
            let rows = u64::from(self.map.pools[pool + 1] - table.first_record);
            rows - self.ledger.surely_free(pool) > table.max_keys.into()
        })
    }
}

fn allocate_runs(launcher: &Launcher, ids: usize) -> Result<Buffer> {
    launcher.allocate("the runs of a batch's keys", (ids + 1) * size_of::<Run>(), Memory::Device)
}
