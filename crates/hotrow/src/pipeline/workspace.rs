//! The device buffers that a batch in flight needs. They are reused, so that a warm step allocates nothing.

use std::sync::Arc;

use hotrow_backend::{
    Buffer, Event, Launcher, Memory, Row,
    kernel::{BatchIndex, BatchShape},
    records::{Feature, Run, Term, Verdict},
};

use crate::Result;

/// The most workspaces that are kept while no batch uses them.
pub const MOST_IDLE: usize = 64;
/// About the bytes of a workspace for each id, if the ids have weights and each is a bag.
pub const BYTES_AN_ID: usize = 60;

/// What a batch needs room for.
pub struct Needs {
    pub shape: Arc<BatchShape>,
    pub ids: usize,
    pub elements: usize,
    pub weighted: bool,
    /// Whether each id's row number is kept, as a sort needs. Otherwise only its slot is.
    pub with_rows: bool,
}

pub struct Workspaces {
    /// Each comes with the event after which only the compute stream uses it. The second list is for merged batches. If
    /// they took any workspace, all would grow to their size.
    idle: [Vec<(BatchIndex, Option<Event>)>; 2],
    /// How many ids a new workspace has room to sort, at least.
    ids: usize,
    groups: usize,
    /// The highest [`identity`] of a workspace so far.
    newest: u64,
    /// A workspace whose [`identity`] is below this is freed when its batch ends.
    kept_from: u64,
}

impl Workspaces {
    pub fn new(usual_ids: usize, groups: usize) -> Self {
        Self { idle: Default::default(), ids: usual_ids, groups, newest: 0, kept_from: 0 }
    }

    /// The event that the compute stream must wait for before [`Self::take`], if there is one.
    pub fn next_is_free_after(&self, needs: &Needs) -> Option<&Event> {
        self.idle[usize::from(needs.shape.is_merged)].last()?.1.as_ref()
    }

    /// A workspace for a batch, with the batch's features uploaded.
    pub fn take(&mut self, launcher: &Launcher, needs: Needs) -> Result<BatchIndex> {
        let Needs { shape, ids, elements, weighted, with_rows } = needs;
        let (bags, words, is_merged) = (shape.bags, 1 + usize::from(weighted), shape.is_merged);
        let features = if is_merged { 1 } else { shape.features.len() };
        let limits = launcher.info().limits;
        let room = if ids > self.ids { limits.with_headroom(ids, size_of::<Run>()) } else { self.ids };
        let old = self.idle[usize::from(is_merged)].pop().map(|(old, _)| old);
        // Reuses the old buffer if it is large enough. Each has one spare element, in which a list keeps its end.
        let fit = |field: fn(&BatchIndex) -> &Buffer, element_bytes: usize, (needed, room): (usize, usize)| {
            let kept = old.as_ref().map(field).filter(|buffer| buffer.bytes() >= (needed + 1) * element_bytes);
            let bytes = (room.min(limits.binding_room(element_bytes)).max(needed) + 1) * element_bytes;
            let allocate = || launcher.allocate("the index of a batch's ids", bytes, Memory::Device);
            kept.cloned().map_or_else(allocate, Ok)
        };
        let sorted = if with_rows { (ids, room) } else { (0, 0) };
        let index = BatchIndex {
            shape,
            ids,
            elements,
            weighted,
            features: fit(|old| &old.features, size_of::<Feature>(), (features - 1, 0))?,
            grouped_features: fit(|old| &old.grouped_features, size_of::<Feature>(), (features - 1, 0))?,
            verdict: fit(|old| &old.verdict, size_of::<Verdict>(), (0, 0))?,
            offsets: fit(|old| &old.offsets, size_of::<u32>(), (bags, limits.with_headroom(bags, size_of::<i64>())))?,
            slots: fit(|old| &old.slots, size_of::<u32>(), (words * ids, words * room))?,
            rows: fit(|old| &old.rows, size_of::<Row>(), sorted)?,
            terms: fit(|old| &old.terms, size_of::<Term>(), sorted)?,
            positions: fit(|old| &old.positions, size_of::<u32>(), sorted)?,
            run_of: fit(|old| &old.run_of, size_of::<u32>(), sorted)?,
            sorted_terms: fit(|old| &old.sorted_terms, size_of::<Term>(), sorted)?,
            runs: fit(|old| &old.runs, size_of::<Run>(), sorted)?,
            group_runs: fit(|old| &old.group_runs, size_of::<u32>(), (self.groups, self.groups))?,
        };
        if !is_merged && !old.is_some_and(|old| Arc::ptr_eq(&old.shape, &index.shape)) {
            launcher.upload(&index.features, 0, &index.shape.features)?;
            launcher.upload(&index.grouped_features, 0, &index.shape.grouped)?;
        }
        self.newest = self.newest.max(identity(&index));
        Ok(index)
    }

    pub fn give_back(&mut self, index: &BatchIndex, free_after: Option<Event>) {
        let idle = &mut self.idle[usize::from(index.shape.is_merged)];
        if idle.len() < MOST_IDLE && identity(index) >= self.kept_from {
            idle.push((index.clone(), free_after));
        }
    }

    /// Frees the idle workspaces now, and the others when their batches end.
    pub fn retire_all(&mut self) {
        self.idle = Default::default();
        self.kept_from = self.newest + 1;
    }

    /// The bytes of the idle workspaces and of those `in_use`.
    pub fn bytes<'a>(&'a self, in_use: impl Iterator<Item = &'a BatchIndex>) -> usize {
        let all = self.idle.iter().flatten().map(|(index, _)| index).chain(in_use);
        all.flat_map(BatchIndex::buffers).map(Buffer::bytes).sum()
    }
}

/// A number that rises from each workspace to the next, and stays as its buffers grow.
fn identity(index: &BatchIndex) -> u64 {
    index.verdict.id()
}
