//! The part of a plan that works on sets: finding each row, and giving ways to those that have none.
//!
//! Sets do not affect each other, and a batch's rows are scattered over them. So rows are sorted into parts of the
//! directory that fit a core's cache, and threads share out the parts. Taken in row order, each visit to a large
//! directory would miss that cache.

use bytemuck::{Pod, Zeroable};
use hotrow_backend::{
    Place, Slot, host,
    kernel::PlanCache,
    records::{BID_SHIFT, COUNT_MASK, CacheGroup, PIN, Run, Set, VALID, WAYS, WEIGHTS_ONLY},
};
use rayon::prelude::*;

use crate::{
    directory::{self, DirectoryView, OverflowIndex},
    lookahead::BURST_ROWS,
};

/// The sets in the smallest part.
const FEWEST_PART_SETS: usize = 1024;
/// Fewer rows than this are not worth a task.
const PART_ROWS: usize = 1024;

/// One run's row, and what became of it.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Probe {
    /// The row's place. Once the row has been admitted to a way, the place of the row that was there before.
    pub place: Place,
    /// Once the row has been admitted to a way, the state word that the way had before.
    pub victim_state: u32,
    /// The way where the row was found or admitted, or [`Slot::NONE`].
    pub slot: Slot,
    /// The row's set. Once the row has been found in the overflow area, where it has yet to be pinned, its entry.
    pub set_or_entry: u32,
    /// How often the batch uses the row, up to [`COUNT_MASK`].
    pub uses: u16,
    missed: u8,
    lacks_state: u8,
}

impl Probe {
    pub fn missed(&self) -> bool {
        self.missed != 0
    }

    /// Whether the row was found in a way, but without the optimizer state that this batch needs.
    pub fn lacks_state(&self) -> bool {
        self.lacks_state != 0
    }
}

/// Pins a row that was found. Returns whether its optimizer state must be fetched.
pub fn pin(kernel: &PlanCache, state: &mut u32, uses: u16) -> bool {
    *state += PIN + u32::from(uses).min(COUNT_MASK - (*state & COUNT_MASK));
    let lacks_state = *state & WEIGHTS_ONLY != 0 && !kernel.weights_only;
    *state &= if lacks_state { !WEIGHTS_ONLY } else { !0 };
    lacks_state
}

/// Pins one group's rows that are in ways, and serves the bids of those that missed. The last of `runs` only marks their end.
/// Each other run's `slot` is left as the index of its probe.
pub fn probe_all(
    kernel: &PlanCache,
    cache: &mut DirectoryView<'_>,
    group: usize,
    runs: &mut [Run],
    probes: &mut [Probe],
) {
    let shape = &cache.shape.groups[group];
    let sets = &mut cache.sets[shape.first_set as usize..][..shape.sets as usize];
    let part_sets = (sets.len() * PART_ROWS / runs.len()).max(FEWEST_PART_SETS).next_power_of_two();
    let ends = sort_into_parts(kernel, shape, runs, probes, part_sets);

    let overflow = OverflowIndex { entries: cache.overflow, chains: cache.chains };
    let era = cache.group_tallies[group].era;
    let (mut rest, mut first) = (probes, 0);
    let own = ends.into_iter().filter_map(|end| rest.split_off_mut(..end - std::mem::replace(&mut first, end)));
    let parts = sets.chunks_mut(part_sets).zip(own).zip((0..).step_by(part_sets));
    let part = |((sets, probes), first_set)| Part { kernel, shape, overflow, era, first_set, sets, probes, returns: 0 };
    cache.group_tallies[group].returns +=
        parts.map(part).collect::<Vec<_>>().into_par_iter().map(Part::serve).sum::<u32>();
}

/// Makes a probe of each run, sorted by part. The sort is stable, because the order of the runs settles equal bids.
/// Returns where each part's probes end.
fn sort_into_parts(
    kernel: &PlanCache,
    shape: &CacheGroup,
    runs: &mut [Run],
    probes: &mut [Probe],
    part_sets: usize,
) -> Vec<usize> {
    let (count, shift) = (probes.len(), part_sets.ilog2());
    let set_of = |run: &mut Run| run.slot.0 = directory::set_of(shape, directory::own_place(shape, run.row)) as u32;
    runs[..count].par_iter_mut().with_min_len(4 * PART_ROWS).for_each(set_of);
    let mut indices = vec![0; (shape.sets as usize).div_ceil(part_sets)];
    runs[..count].iter().for_each(|run| indices[run.slot.0 as usize >> shift] += 1);
    indices.iter_mut().fold(0, |before, index| before + std::mem::replace(index, before));
    for run in 0..count {
        let Run { row, start, slot: Slot(set) } = runs[run];
        let uses = if kernel.is_repeat { 0 } else { (runs[run + 1].start - start).min(COUNT_MASK) as u16 };
        let index = &mut indices[set as usize >> shift];
        probes[*index] = Probe { place: directory::own_place(shape, row), set_or_entry: set, uses, ..Probe::default() };
        host::prefetch_line(probes.as_ptr().wrapping_add(*index + 8).cast());
        runs[run].slot.0 = *index as u32;
        *index += 1;
    }
    indices
}

/// The probe that made a bid. It also turns a probe's index into a bid's low bits, since it is its own inverse.
fn bidder(bid: u32) -> u32 {
    !bid & ((1 << BID_SHIFT) - 1)
}

/// Some consecutive sets, and the rows that belong to them.
struct Part<'a> {
    kernel: &'a PlanCache,
    shape: &'a CacheGroup,
    overflow: OverflowIndex<'a>,
    era: u32,
    first_set: usize,
    sets: &'a mut [Set],
    probes: &'a mut [Probe],
    /// What this part adds to [`hotrow_backend::records::GroupTally::returns`].
    returns: u32,
}

impl Part<'_> {
    fn serve(mut self) -> u32 {
        let count = self.probes.len();
        (0..count).step_by(BURST_ROWS).for_each(|first| self.probe_burst(first..count.min(first + BURST_ROWS)));
        for number in 0..count {
            if self.probes[number].missed() {
                self.admit(self.probes[number].set_or_entry as usize);
            }
        }
        self.returns
    }

    /// Finds a few rows, and bids for the ones that miss. It prefetches half of each set at first, since only a row
    /// that has no way needs the rest.
    fn probe_burst(&mut self, burst: std::ops::Range<usize>) {
        let (probes, lru) = (&mut self.probes[burst.clone()], self.kernel.directory.lasting.lru);
        let row_of = |probe: &Probe| self.shape.first_row + probe.place.0;
        probes
            .iter()
            .for_each(|probe| directory::prefetch_ways(&self.sets[probe.set_or_entry as usize - self.first_set]));
        for probe in &mut *probes {
            let set = &mut self.sets[probe.set_or_entry as usize - self.first_set];
            let Some(way) = directory::way_of(set, probe.place) else {
                probe.slot = Slot::NONE;
                directory::prefetch_bids(set);
                self.overflow.prefetch_chain(row_of(probe));
                continue;
            };
            probe.slot = directory::slot_of(self.shape, probe.set_or_entry as usize, way);
            probe.lacks_state = pin(self.kernel, &mut set.state[way], probe.uses).into();
            if lru && !self.kernel.is_repeat {
                set.sketch[way] = self.kernel.number;
            }
        }
        probes
            .iter()
            .filter(|probe| probe.slot == Slot::NONE)
            .for_each(|probe| self.overflow.prefetch_entry(row_of(probe)));
        for (probe, number) in probes.iter_mut().zip(burst).filter(|(probe, _)| probe.slot == Slot::NONE) {
            if let Some(entry) = self.overflow.find(row_of(probe)) {
                probe.set_or_entry = entry;
                continue;
            }
            probe.missed = 1;
            if self.shape.ways > 0 && !self.kernel.is_repeat {
                let set = &mut self.sets[probe.set_or_entry as usize - self.first_set];
                let seen = if lru { COUNT_MASK } else { directory::estimate(set, probe.place) };
                let mut bid = (seen + u32::from(probe.uses)).min(COUNT_MASK) << BID_SHIFT | bidder(number as u32);
                set.bids.iter_mut().for_each(|held| (*held, bid) = (bid.max(*held), bid.min(*held)));
            }
        }
    }

    /// Serves and clears a set's bids. It finds none if an earlier miss of the same set has served them.
    fn admit(&mut self, set_number: usize) {
        let own = set_number - self.first_set;
        for bid in std::mem::take(&mut self.sets[own].bids).into_iter().take_while(|&bid| bid != 0) {
            directory::forget_if_due(&mut self.sets[own], self.era);
            self.serve_bid(set_number, bid);
        }
        directory::age_if_due(&mut self.sets[own]);
    }

    /// The free way to fill first: an empty one, or else the least used.
    fn coldest_way(&self, set_number: usize) -> Option<usize> {
        let (set, shape) = (&self.sets[set_number - self.first_set], self.shape);
        let heat = |&way: &usize| match set.state[way] & (VALID | COUNT_MASK) {
            VALID.. if self.kernel.directory.lasting.lru => !self.kernel.number.wrapping_sub(set.sketch[way]),
            heat => heat,
        };
        let ways = (0..WAYS as usize).take_while(|&way| directory::slot_of(shape, set_number, way).0 < shape.ways);
        ways.filter(|&way| directory::is_free(self.kernel, set.state[way])).min_by_key(heat)
    }

    fn serve_bid(&mut self, set_number: usize, bid: u32) {
        let (count, lru, coldest) = (bid >> BID_SHIFT, self.kernel.directory.lasting.lru, self.coldest_way(set_number));
        let (set, probe) = (&mut self.sets[set_number - self.first_set], &mut self.probes[bidder(bid) as usize]);
        let (place, way) = (probe.place, coldest.filter(|&way| lru || set.state[way] & COUNT_MASK <= count));
        if !lru {
            self.returns += u32::from(directory::watch(set, place, count));
            match way {
                None => directory::remember(set, place, count),
                Some(way) => directory::remember(set, directory::place_in(set, way), set.state[way] & COUNT_MASK),
            }
        }
        let Some(way) = way else { return };
        if lru {
            set.sketch[way] = self.kernel.number;
        }
        (probe.place, probe.victim_state) = (directory::place_in(set, way), set.state[way]);
        probe.slot = directory::slot_of(self.shape, set_number, way);
        (set.low[way], set.high[way]) = (place.0 as u32, (place.0 >> 32) as u32);
        set.state[way] =
            directory::new_state(self.kernel, directory::swaps(self.kernel, self.shape, probe.victim_state)) | count;
    }
}
