//! Which accesses to one array of rows cannot meet. Only the device knows the rows of a batch or a list, so the order
//! checker takes any two sets of rows to overlap, but for two things that a cache guarantees:
//!
//! - A plan's lists have none of the slots of the other batches that were pinned when it ran, and none of the places at
//!   which those batches use rows at home.
//! - A row that a plan misses stays clean until that plan's batch, or a later one, is trained on and released. Until
//!   then no list of dirty rows has its place at home, and no later list of dirty rows has its slot.

use std::{collections::HashMap, ops::Range};

use hotrow_backend::kernel::{Accesses, Effect, Mode, Reach, Region, Storage};

/// A plan's number among those of all caches, from 1.
type Plan = u64;

/// The rows that one access may touch.
#[derive(Clone)]
pub enum RowSet {
    Any,
    /// The slots of the batch that these plans have pinned.
    Pinned(Vec<Plan>),
    Slots(Moves),
    Places(Moves),
}

/// What is known about the slots of a list, or about its places.
#[derive(Clone, Default)]
pub struct Moves {
    /// The plan whose misses these are, unless they are dirty rows.
    missed_by: Option<Plan>,
    /// The plans whose misses they avoid.
    avoided_misses: Range<Plan>,
    /// The plans whose batches' slots they avoid.
    avoided_batches: Vec<Plan>,
}

impl RowSet {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Any => "bytes",
            Self::Pinned(_) => "a batch's slots",
            Self::Slots(_) => "a list's slots",
            Self::Places(_) => "home rows",
        }
    }

    /// Whether the two sets are known to have no slot or place in common.
    pub fn is_apart_from(&self, other: &Self) -> bool {
        self.avoids(other) || other.avoids(self)
    }

    fn avoids(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Slots(ours) | Self::Places(ours), Self::Pinned(plans)) => {
                plans.iter().any(|plan| ours.avoided_batches.contains(plan))
            }
            (Self::Slots(ours), Self::Slots(theirs)) | (Self::Places(ours), Self::Places(theirs)) => {
                theirs.missed_by.is_some_and(|plan| ours.avoided_misses.contains(&plan))
            }
            (Self::Any | Self::Pinned(_) | Self::Slots(_) | Self::Places(_), _) => false,
        }
    }
}

#[derive(Clone)]
struct List {
    region: Region,
    slots: Moves,
    places: Moves,
}

#[derive(Clone)]
struct Pin {
    cache: Region,
    batch: Region,
    plan: Plan,
}

/// Follows the kernels' [`Effect`]s, to say what a [`Reach`] means when its work is queued.
#[derive(Clone, Default)]
pub struct RowSets {
    plans: Plan,
    pins: Vec<Pin>,
    /// By cache: the newest plan whose batch has been trained on and released.
    newest_trained: HashMap<Region, Plan>,
    /// The lists that an effect has filled, and that nothing has written since.
    lists: HashMap<Storage, Vec<List>>,
}

impl RowSets {
    pub fn of(&self, reach: &Reach) -> RowSet {
        match reach {
            Reach::All => RowSet::Any,
            Reach::SlotsOfBatch(batch) => RowSet::Pinned(self.plans_of(|pin| pin.batch == *batch)),
            Reach::SlotsOfList(list) => {
                RowSet::Slots(self.list(list).map(|list| list.slots.clone()).unwrap_or_default())
            }
            Reach::PlacesOfList(list) => {
                RowSet::Places(self.list(list).map(|list| list.places.clone()).unwrap_or_default())
            }
        }
    }

    /// Takes in work that has been queued.
    pub fn note(&mut self, accesses: &Accesses) {
        for written in accesses.each.iter().filter(|access| access.mode == Mode::Write) {
            if let Some(lists) = self.lists.get_mut(&written.region.storage) {
                lists.retain(|list| !list.region.overlaps(&written.region));
            }
        }
        match accesses.effect.clone() {
            None => {}
            Some(Effect::Plan { cache, batch, misses, victims }) => {
                let (plan, avoided_batches) = (self.plans + 1, self.plans_of(|pin| pin.cache == cache));
                let missed = Moves { missed_by: Some(plan), avoided_misses: 0..0, avoided_batches };
                // The plan's own misses are other rows than its victims, but take their slots.
                let slots = Moves { avoided_batches: missed.avoided_batches.clone(), ..self.dirty(&cache, plan) };
                // A plan's own batch is pinned too, and uses no victim's place.
                let avoided_batches = [&missed.avoided_batches[..], &[plan]].concat();
                self.fill(List {
                    region: victims,
                    slots,
                    places: Moves { avoided_batches, ..self.dirty(&cache, plan + 1) },
                });
                self.fill(List { region: misses, slots: missed.clone(), places: missed });
                self.pins.push(Pin { cache, batch, plan });
                self.plans = plan;
            }
            Some(Effect::Release { cache, batch, trained }) => {
                let released = self.pins.extract_if(.., |pin| pin.cache == cache && pin.batch == batch);
                if let Some(pin) = released.last().filter(|_| trained) {
                    let newest = self.newest_trained.entry(cache).or_default();
                    *newest = pin.plan.max(*newest);
                }
            }
            Some(Effect::ListDirty { cache, list }) => {
                let dirty = self.dirty(&cache, self.plans + 1);
                self.fill(List { region: list, slots: dirty.clone(), places: dirty });
            }
            Some(Effect::CopyList { from, to }) => {
                if let Some(list) = self.list(&from).cloned() {
                    self.fill(List { region: to, ..list });
                }
            }
        }
    }

    fn plans_of(&self, is_wanted: impl Fn(&Pin) -> bool) -> Vec<Plan> {
        self.pins.iter().filter(|pin| is_wanted(pin)).map(|pin| pin.plan).collect()
    }

    /// Dirty rows of `cache`, which avoid the misses that are still clean among those of the plans before `end`.
    fn dirty(&self, cache: &Region, end: Plan) -> Moves {
        let newest_trained = self.newest_trained.get(cache).copied().unwrap_or(0);
        Moves { avoided_misses: newest_trained + 1..end, ..Moves::default() }
    }

    fn list(&self, region: &Region) -> Option<&List> {
        self.lists.get(&region.storage)?.iter().find(|list| list.region.bytes.start == region.bytes.start)
    }

    fn fill(&mut self, list: List) {
        let lists = self.lists.entry(list.region.storage).or_default();
        lists.retain(|old| !old.region.overlaps(&list.region));
        lists.push(list);
    }
}
