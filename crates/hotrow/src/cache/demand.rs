//! The host's bounds on what a cache holds.

/// What a plan may have to cope with. The host knows only ids, which bound the distinct rows among them.
#[derive(Clone, Copy, Default)]
pub struct Demand {
    /// In the batch being planned.
    pub ids: usize,
    /// In the largest batch so far, or expected.
    pub largest_ids: usize,
    /// In all live batches, that one included.
    pub pinned_ids: usize,
    /// In the batches released since the last training plan or flush, as far as their rows can be dirty.
    pub released_ids: usize,
    /// In the batches that were live at the last training plan. No other overflow entry is dirty, or can become so.
    pub exposed_ids: usize,
    /// Whether the batch being planned may be trained. If not it needs no state, and leaves dirty rows where they are.
    pub training: bool,
}

impl Demand {
    /// That of a batch that follows.
    pub fn with_batch(self, ids: usize, training: bool) -> Self {
        Self { ids, training, largest_ids: self.largest_ids.max(ids), pinned_ids: self.pinned_ids + ids, ..self }
    }

    pub fn note_plan(&mut self) {
        if self.training {
            (self.released_ids, self.exposed_ids) = (0, self.pinned_ids);
        }
    }

    pub fn note_release(&mut self, ids: usize) {
        self.pinned_ids -= ids;
        self.released_ids = self.exposed_ids.min(self.released_ids + ids);
    }

    /// No row is dirty now.
    pub fn note_clean(&mut self) {
        (self.released_ids, self.exposed_ids) = (0, self.exposed_ids.min(self.pinned_ids));
    }

    /// The most rows that need an overflow entry once the batch is planned.
    pub(super) fn held_ids(&self) -> usize {
        self.pinned_ids + if self.training { 0 } else { self.released_ids }
    }
}
