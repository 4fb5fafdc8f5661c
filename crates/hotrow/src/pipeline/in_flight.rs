//! The batches that have been prefetched and not yet released, and how far each has come.

use std::{
    collections::{BTreeMap, VecDeque},
    fmt,
    sync::{Arc, Weak},
};

use hotrow_backend::{Event, kernel::BatchIndex};
use parking_lot::Mutex;

use crate::{Result, ensure, fault::Outcome};

/// What a batch is prefetched for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// It may have a backward pass, so it is sorted, and its rows come with their optimizer state.
    Train,
    ForwardOnly,
}

/// How much of a batch's step has been queued. A batch moves down this list and may skip stages, unless it is parked.
pub(super) enum Stage {
    /// It is likely to be merged into another batch, so it is sorted only if it turns out to be alone. It has no pins.
    Unsorted,
    /// It has cached tables and no pins, and must be planned before its next pass. A batch starts here. It comes back
    /// while the overflow area is replaced, or if too many later batches are in flight.
    Parked,
    /// All its tables are on the device, and its sort ends at this event.
    Sorting(Event),
    /// A worker is packing some of its misses, whose fetch is not queued yet. Only the last batch planned can be here.
    Packing { located: Event, packed: Event },
    /// Its ids will have their slots, and its rows will be in them, after these events.
    Fetching { located: Event, fetched: Event },
    /// Work that is queued on the compute stream from now on finds all that the batch needs.
    Ready,
    /// Its update is queued, so its release will mark its rows dirty.
    Trained,
}

/// A batch whose check and copy are queued.
pub(super) struct Checked {
    pub index: Arc<BatchIndex>,
    /// The shape of its output.
    pub output: Vec<usize>,
    pub outcome: Arc<Outcome>,
    /// Whether it has keys that may not be admitted, and have rows all the same.
    pub takes_rows: bool,
}

/// A batch whose rows are on the device, or on their way. It keeps its own copy of the ids, and pins its rows until it
/// is dropped or its gradient is applied. Handles may finish in any order. If very many are alive, the
/// oldest give up their pins, and fetch their rows again when they are used.
#[must_use = "dropping it unpins its rows"]
pub struct Prefetched {
    number: u64,
    checked: Checked,
    purpose: Purpose,
    /// Its tables' [`InFlight::finished`].
    finished: Arc<Mutex<Vec<u64>>>,
}

impl Prefetched {
    pub(super) fn checked(&self) -> &Checked {
        &self.checked
    }

    pub(super) fn number(&self) -> u64 {
        self.number
    }

    pub(super) fn purpose(&self) -> Purpose {
        self.purpose
    }
}

impl Drop for Prefetched {
    fn drop(&mut self) {
        self.finished.lock().push(self.number);
    }
}

impl fmt::Debug for Prefetched {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Checked { index, output, .. } = &self.checked;
        formatter.debug_struct("Prefetched").field("ids", &index.ids).field("output", output).finish()
    }
}

/// What the pipeline keeps of a batch until it has released its rows, which is after the batch's handle is gone.
pub(super) struct Record {
    pub index: Arc<BatchIndex>,
    pub purpose: Purpose,
    pub stage: Stage,
    /// Whether it is or was a part of the pending gradient.
    pub is_pending: bool,
    /// It is weak, because a batch's error goes to a later call once nobody is left to read its output.
    pub outcome: Weak<Outcome>,
}

impl Record {
    pub fn was_trained(&self) -> bool {
        matches!(self.stage, Stage::Trained)
    }
}

#[derive(Default)]
pub(super) struct InFlight {
    /// By their number.
    batches: BTreeMap<u64, Record>,
    /// The numbers of the batches that have pins in the cache, in the order of their plans.
    pub pinned: VecDeque<u64>,
    next_number: u64,
    /// The numbers of batches whose handles have been dropped, on any thread, in that order.
    finished: Arc<Mutex<Vec<u64>>>,
}

impl InFlight {
    pub fn add(&mut self, checked: Checked, purpose: Purpose, stage: Stage) -> Prefetched {
        let number = self.next_number;
        self.next_number += 1;
        let (index, outcome) = (checked.index.clone(), Arc::downgrade(&checked.outcome));
        self.batches.insert(number, Record { index, purpose, stage, is_pending: false, outcome });
        Prefetched { number, checked, purpose, finished: self.finished.clone() }
    }

    pub fn check_is_ours(&self, batch: &Prefetched) -> Result<()> {
        ensure!(Arc::ptr_eq(&batch.finished, &self.finished), InvalidInput, "the batch was prefetched by other tables");
        Ok(())
    }

    /// `number` must be that of a batch in flight.
    pub fn get(&self, number: u64) -> &Record {
        &self.batches[&number]
    }

    pub fn set_stage(&mut self, number: u64, stage: Stage) {
        self.batches.entry(number).and_modify(|record| record.stage = stage);
    }

    pub fn note_pending(&mut self, number: u64) {
        self.batches.entry(number).and_modify(|record| record.is_pending = true);
    }

    pub fn indices(&self) -> impl Iterator<Item = &BatchIndex> {
        self.shared_indices().map(|index| &**index)
    }

    pub fn shared_indices(&self) -> impl Iterator<Item = &Arc<BatchIndex>> {
        self.batches.values().map(|record| &record.index)
    }

    pub fn ids(&self) -> u64 {
        self.indices().map(|index| index.ids as u64).sum()
    }

    /// The ids of the largest batch that has pins.
    pub fn most_pinned_ids(&self) -> usize {
        self.pinned.iter().map(|&number| self.get(number).index.ids).fold(0, usize::max)
    }

    /// Removes the batches whose handles have been dropped.
    pub fn take_finished(&mut self) -> Vec<Record> {
        let finished = Vec::from_iter(self.finished.lock().drain(..).filter_map(|number| self.batches.remove(&number)));
        self.pinned.retain(|number| self.batches.contains_key(number));
        finished
    }

    /// How many handles there are, the pending gradient's included.
    pub fn alive(&self) -> usize {
        self.batches.len() - self.finished.lock().len()
    }
}
