//! What the host knows of the pools' free rows, with no wait for the device.
//!
//! Any id may be a new key of any pool, so the host counts each as a row that is spent. When half of the free rows are spent
//! that way it starts a *reading* of the true counts, and when three quarters are it takes the result, which has long
//! arrived. Only the order of calls decides when, so it is the same on every backend.

use hotrow_backend::records::{LISTED, TAKEN};

#[derive(Default)]
pub struct Ledger {
    /// Each pool's free rows at the last reading.
    free: Vec<u64>,
    /// The ids since that reading was started.
    spent: u64,
    /// What `spent` was when the reading that is under way was started.
    spent_before_reading: Option<u64>,
    /// Whether so many rows have been taken since the last sweep that another may free enough of them.
    is_sweep_due: bool,
    /// The ids of the last batch that was much larger than all before it.
    record_ids: u64,
    /// Whether the pools have been left with less room than would spare every batch a wait.
    pub is_lean: bool,
}

impl Ledger {
    pub fn least_free(&self) -> u64 {
        self.free.iter().copied().min().unwrap_or(0)
    }

    /// The rows that a pool has free at least.
    pub fn surely_free(&self, pool: usize) -> u64 {
        self.free[pool].saturating_sub(self.spent)
    }

    /// Whether the reading that is under way should be taken before a batch of `ids`.
    pub fn needs_reading(&self, ids: u64) -> bool {
        self.spent_before_reading.is_some() && 4 * (self.spent + ids) > 3 * self.least_free()
    }

    /// Takes in the map's first counters: from the reading that was under way or, if they `are_current`, from a wait.
    pub fn note(&mut self, counters: &[u64], are_current: bool) {
        let pools = counters[1..].chunks(2).map(|pool| (pool[LISTED as usize], pool[TAKEN as usize]));
        self.free = pools.clone().map(|(listed, taken)| listed.saturating_sub(taken)).collect();
        self.is_sweep_due = pools
            .min_by_key(|(listed, taken)| listed.saturating_sub(*taken))
            .is_some_and(|(listed, taken)| 3 * taken >= listed);
        self.spent -= self.spent_before_reading.take().filter(|_| !are_current).unwrap_or(self.spent);
    }

    /// Whether a batch of `ids` can go ahead. With fewer than `comfortable` free rows, readings would not arrive in time.
    pub fn has_room_for(&self, ids: u64, comfortable: u64) -> bool {
        self.spent + ids <= self.least_free() && (self.least_free() >= comfortable || self.is_sweep_due || self.is_lean)
    }

    /// Whether a batch is much larger than all before it, and the pools lack the `spare` rows for more like it. They should
    /// then grow now, and not at some later step that happens to find them short.
    pub fn is_outgrown_by(&mut self, ids: u64, spare: u64) -> bool {
        let is_record = 8 * ids > 9 * self.record_ids;
        self.record_ids = if is_record { ids } else { self.record_ids };
        is_record && !self.is_lean && self.least_free() < spare
    }

    /// Counts a batch of `ids`. If a reading is to be started before it, returns whether a sweep should come first.
    pub fn spend(&mut self, ids: u64) -> Option<bool> {
        let (before, free) = (self.spent, self.least_free());
        self.spent += ids;
        let starts = self.spent_before_reading.is_none() && 2 * self.spent >= free && self.spent <= free;
        starts.then(|| {
            self.spent_before_reading = Some(before);
            self.is_sweep_due
        })
    }

    /// Counts rows that the host itself takes.
    pub fn spend_unread(&mut self, rows: u64) {
        self.spent += rows;
    }
}
