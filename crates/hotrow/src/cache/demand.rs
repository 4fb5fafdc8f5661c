//! The host's upper bounds on what the cache holds. They size its lists with no wait for the device.

/// Each field counts ids, which the host knows, in place of distinct rows, which only the device knows.
#[derive(Clone, Copy, Default)]
pub struct Demand {
    /// The ids of the batches that have pins.
    pub pinned_ids: usize,
    /// The ids of those among them that may be trained on.
    training_ids: usize,
    /// The ids of the batches released since the last training plan or cleaning, as far as their rows can be dirty.
    pub released_ids: usize,
    /// The ids that were pinned at the last training plan. Only their overflow entries can be or become dirty.
    exposed_ids: usize,
    /// The ids that were planned for training since the last flush. No other row can be dirty or displaced.
    pub touched_ids: usize,
}

impl Demand {
    pub fn note_plan(&mut self, ids: usize, may_train: bool) {
        self.pinned_ids += ids;
        if may_train {
            self.training_ids += ids;
            (self.released_ids, self.exposed_ids) = (0, self.pinned_ids);
            self.touched_ids = self.touched_ids.saturating_add(ids);
        }
    }

    pub fn note_release(&mut self, ids: usize, may_train: bool) {
        self.pinned_ids -= ids;
        self.training_ids -= if may_train { ids } else { 0 };
        self.released_ids = self.exposed_ids.min(self.released_ids + ids);
    }

    /// Notes that no overflow entry is dirty now.
    pub fn note_overflow_clean(&mut self) {
        (self.released_ids, self.exposed_ids) = (0, self.training_ids);
    }

    /// Notes that no row is dirty now.
    pub fn note_clean(&mut self) {
        self.note_overflow_clean();
        self.touched_ids = self.training_ids;
    }
}
