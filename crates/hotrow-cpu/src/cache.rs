//! The cache's kernels, on one thread. They make the same plan as the GPU kernels do.

use std::ops::Range;

use hotrow_backend::{
    Result,
    kernel::{BatchIndex, CollectDirty, Directory, FindRows, PlanCache, Release},
    records::{AGE_AFTER, BID_SHIFT, COUNT_MASK, DIRTY, NONE, Overflow, PIN, Run, SOUND, VALID, Verdict, WAYS},
};

use crate::{
    directory::{self, DirectoryView},
    view::{self, GrowingList, View},
};

fn runs_of(directory: &Directory, index: &BatchIndex) -> Result<Range<usize>> {
    let group_runs = View::<u32>::of(&index.group_runs)?;
    Ok(group_runs.get(directory.group) as usize..group_runs.get(directory.group + 1) as usize)
}

fn bidder(bid: u32) -> u32 {
    !bid & ((1 << BID_SHIFT) - 1)
}

struct Plan<'a> {
    cache: DirectoryView<'a>,
    runs: View<'a, Run>,
    misses: GrowingList<'a>,
    victims: GrowingList<'a>,
}

pub fn plan_cache(step: &PlanCache) -> Result<()> {
    let mut plan = Plan {
        cache: DirectoryView::of(&step.directory)?,
        runs: View::of(&step.index.runs)?,
        misses: GrowingList::start(&step.misses)?,
        victims: GrowingList::start(&step.victims)?,
    };
    plan.cache.index_overflow();
    runs_of(&step.directory, &step.index)?.for_each(|run| plan.probe(run));
    (0..plan.misses.moves().len()).for_each(|miss| plan.admit(miss));
    let free = plan.sweep(view::write(&step.directory.free, step.directory.overflow_entries as usize)?);
    plan.place(free);
    plan.cache.tally.misses += plan.misses.moves().len() as u64;
    plan.cache.tally.write_backs += plan.victims.moves().len() as u64;
    Ok(())
}

impl Plan<'_> {
    fn row_of(&self, run: usize) -> u64 {
        self.runs.get(run).key - self.cache.shape.first_key
    }

    fn probe(&mut self, run: usize) {
        let (row, uses) = (self.row_of(run), self.runs.get(run + 1).start - self.runs.get(run).start);
        let set_number = self.cache.set_of(row);
        let slot = self.cache.find_slot(row, set_number);
        self.runs.at(run).slot = slot;
        self.cache.tally.requests += 1;
        if slot != NONE {
            let (_, state) = self.cache.entry(slot);
            *state += PIN + uses.min(COUNT_MASK - (*state & COUNT_MASK));
            return;
        }
        self.misses.push(row, NONE, run as u32);
        if self.cache.shape.ways > 0 {
            let set = &mut self.cache.sets[set_number];
            let mut bid = (directory::estimate(set, row) + uses).min(COUNT_MASK) << BID_SHIFT | bidder(run as u32);
            set.bids.iter_mut().for_each(|cell| (*cell, bid) = (bid.max(*cell), bid.min(*cell)));
        }
    }

    /// Serves the bids of a miss's set, unless that is done.
    fn admit(&mut self, miss: usize) {
        let set_number = self.cache.set_of(self.misses.moves()[miss].row);
        for bid in std::mem::take(&mut self.cache.sets[set_number].bids).into_iter().take_while(|&bid| bid != 0) {
            self.serve_bid(set_number, bid);
            self.cache.sets[set_number].clock += 1;
        }
        if self.cache.sets[set_number].clock >= AGE_AFTER {
            directory::age(&mut self.cache.sets[set_number]);
        }
    }

    fn serve_bid(&mut self, set_number: usize, bid: u32) {
        let (run, count) = (bidder(bid) as usize, bid >> BID_SHIFT);
        let (row, states) = (self.row_of(run), self.cache.sets[set_number].state);
        let heat = |way: &usize| states[*way] & (VALID | COUNT_MASK);
        let ways = (0..WAYS as usize).take_while(|&way| self.cache.slot_of(set_number, way) < self.cache.shape.ways);
        let Some(way) = ways.filter(|&way| states[way] < PIN).min_by_key(heat).filter(|way| heat(way) <= VALID | count)
        else {
            return directory::remember(&mut self.cache.sets[set_number], row, count);
        };
        let slot = self.cache.slot_of(set_number, way);
        let set = &mut self.cache.sets[set_number];
        if states[way] & VALID != 0 {
            let victim = directory::row_in(set, way);
            directory::remember(set, victim, states[way] & COUNT_MASK);
            self.cache.tally.evictions += 1;
            if states[way] & DIRTY != 0 {
                self.victims.push(victim, slot, 0);
            }
        }
        (set.low[way], set.high[way], set.state[way]) = (row as u32, (row >> 32) as u32, PIN | VALID | count);
        self.runs.at(run).slot = slot;
        self.cache.tally.admissions += 1;
    }

    /// Frees the overflow entries that have no pins, and returns them in order.
    fn sweep<'a>(&mut self, free: &'a mut [u32]) -> &'a [u32] {
        let mut count = 0;
        for (number, entry) in (0..self.cache.tally.high_water).zip(self.cache.overflow.iter_mut()) {
            if entry.state < PIN {
                if entry.state & DIRTY != 0 {
                    self.victims.push(entry.row, self.cache.shape.ways + number, 0);
                }
                entry.state = 0;
                free[count] = number;
                count += 1;
            }
        }
        &free[..count]
    }

    fn place(&mut self, free: &[u32]) {
        let mut free = free.iter().copied();
        for miss in self.misses.moves() {
            let slot = &mut self.runs.at(miss.run as usize).slot;
            if *slot == NONE {
                let high_water = &mut self.cache.tally.high_water;
                let number = free.next().unwrap_or(*high_water);
                *high_water = (number + 1).max(*high_water);
                self.cache.overflow[number as usize] = Overflow { row: miss.row, state: PIN | VALID, next: 0 };
                *slot = self.cache.shape.ways + number;
            }
            miss.slot = *slot;
        }
    }
}

pub fn release(Release { directory, index, trained }: &Release) -> Result<()> {
    let mut cache = DirectoryView::of(directory)?;
    let dirty = if *trained && View::<Verdict>::of(&index.verdict)?.get(0).kind == SOUND { DIRTY } else { 0 };
    for run in View::<Run>::of(&index.runs)?.slice(runs_of(directory, index)?) {
        let (_, state) = cache.entry(run.slot);
        *state = (*state - PIN) | dirty;
    }
    Ok(())
}

pub fn collect_dirty(step: &CollectDirty) -> Result<()> {
    let (mut cache, mut victims) = (DirectoryView::of(&step.directory)?, GrowingList::start(&step.victims)?);
    for slot in step.slots.clone() {
        let (row, state) = cache.entry(slot);
        if *state & DIRTY != 0 {
            *state &= !DIRTY;
            victims.push(row, slot, 0);
        }
    }
    cache.tally.write_backs += victims.moves().len() as u64;
    Ok(())
}

pub fn find_rows(step: &FindRows) -> Result<()> {
    let mut cache = DirectoryView::of(&step.directory)?;
    cache.index_overflow();
    for wanted in view::listed(&step.moves)? {
        wanted.slot = cache.find_slot(wanted.row, cache.set_of(wanted.row));
    }
    Ok(())
}
