//! The cache's kernels, on one thread. They make the same plan as the GPU kernels do.

use std::ops::Range;

use hotrow_backend::{
    Result,
    kernel::{BatchIndex, CollectDirty, Directory, FindRows, PlanCache, Release},
    records::{
        ADMITTED, BARE, BID_SHIFT, COMPLETED, COUNT_MASK, DIRTY, EVICTED, NONE, OVERFLOWED, Overflow, PIN, REQUESTED,
        Run, SOUND, STATE_ONLY, VALID, Verdict, WAYS, WRITTEN_BACK,
    },
};

use crate::{
    directory::{self, DirectoryView},
    lookahead::BURST_ROWS,
    view::{self, GrowingList, View},
};

fn runs_of(directory: &Directory, index: &BatchIndex) -> Result<Range<usize>> {
    let group_runs = View::<u32>::of(&index.group_runs)?;
    Ok(group_runs.get(directory.group) as usize..group_runs.get(directory.group + 1) as usize)
}

fn bursts(items: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    items.clone().step_by(BURST_ROWS).map(move |first| first..items.end.min(first + BURST_ROWS))
}

fn bidder(bid: u32) -> u32 {
    !bid & ((1 << BID_SHIFT) - 1)
}

fn is_free(state: u32, kept: u32) -> bool {
    state < PIN && state & kept == 0
}

struct Plan<'a> {
    cache: DirectoryView<'a>,
    number: u32,
    bare: bool,
    /// The bits of a state, beside its pins, that keep a row in its slot.
    kept: u32,
    runs: View<'a, Run>,
    misses: GrowingList<'a>,
    victims: GrowingList<'a>,
}

pub fn plan_cache(step: &PlanCache) -> Result<()> {
    let mut plan = Plan {
        cache: DirectoryView::of(&step.directory)?,
        number: step.number,
        bare: step.bare,
        kept: if step.keeps_dirty { DIRTY } else { 0 },
        runs: View::of(&step.index.runs)?,
        misses: GrowingList::start(&step.misses)?,
        victims: GrowingList::start(&step.victims)?,
    };
    plan.cache.index_overflow();
    let runs = runs_of(&step.directory, &step.index)?;
    bursts(runs.clone()).for_each(|runs| plan.probe_burst(runs));
    bursts(0..plan.misses.moves().len()).for_each(|misses| plan.admit_burst(misses));
    let free = plan.sweep(view::write(&step.directory.free, step.directory.overflow_entries as usize)?);
    plan.place(free);
    plan.victims.moves().iter().for_each(|victim| plan.cache.note(victim.row, WRITTEN_BACK));
    directory::weigh_plan(plan.cache.tally, step.directory.sets, runs.len() as u32, plan.misses.moves().len() as u32);
    Ok(())
}

impl Plan<'_> {
    fn row_of(&self, run: usize) -> u64 {
        self.runs.get(run).key - self.cache.shape.first_key
    }

    /// Asks for half of each set at first, since only a row that has no way needs the rest.
    fn probe_burst(&mut self, runs: Range<usize>) {
        let mut found = [(0, NONE); BURST_ROWS];
        let found = &mut found[..runs.len()];
        for ((set_number, _), run) in found.iter_mut().zip(runs.clone()) {
            *set_number = self.cache.set_of(self.row_of(run));
        }
        found.iter().for_each(|&(set_number, _)| self.cache.prefetch_ways(set_number));
        for ((set_number, slot), run) in found.iter_mut().zip(runs.clone()) {
            *slot = self.cache.find_in_ways(self.row_of(run), *set_number);
            if *slot == NONE {
                self.cache.prefetch_for_miss(self.row_of(run), *set_number);
            }
        }
        let without_way = runs.clone().zip(&*found).filter(|&(_, &(_, slot))| slot == NONE);
        without_way.for_each(|(run, _)| self.cache.prefetch_first_entry(self.row_of(run)));
        runs.zip(found).for_each(|(run, &mut (set_number, slot))| self.probe(run, set_number, slot));
    }

    fn admit_burst(&mut self, misses: Range<usize>) {
        let mut sets = [0; BURST_ROWS];
        let sets = &mut sets[..misses.len()];
        for (set_number, miss) in sets.iter_mut().zip(&self.misses.moves()[misses]) {
            *set_number = self.cache.set_of(miss.row);
        }
        sets.iter().for_each(|&set_number| self.cache.prefetch_set(set_number));
        // A set's bidders are anywhere in the batch.
        for &bid in sets.iter().flat_map(|&number| self.cache.sets[number].bids.iter().take_while(|&&bid| bid != 0)) {
            self.runs.prefetch(bidder(bid) as usize, 1);
        }
        sets.iter().for_each(|&set_number| self.admit(set_number));
    }

    /// `way_slot` is the row's slot if that is a way, or else [`NONE`].
    fn probe(&mut self, run: usize, set_number: usize, way_slot: u32) {
        let (row, uses) = (self.row_of(run), self.runs.get(run + 1).start - self.runs.get(run).start);
        let slot = if way_slot == NONE { self.cache.find_in_overflow(row) } else { way_slot };
        self.runs.at(run).slot = slot;
        self.cache.note(row, REQUESTED);
        let &Directory { ways, sets, lru, .. } = self.cache.shape;
        if slot != NONE {
            let (_, state) = self.cache.entry(slot);
            *state += PIN + uses.min(COUNT_MASK - (*state & COUNT_MASK));
            if *state & BARE != 0 && !self.bare {
                *state &= !BARE;
                self.misses.push(row, slot, STATE_ONLY);
            }
            if lru && slot < ways {
                self.cache.sets[set_number].sketch[(slot / sets) as usize] = self.number;
            }
            return;
        }
        self.misses.push(row, NONE, run as u32);
        if ways > 0 {
            let set = &mut self.cache.sets[set_number];
            let count = if lru { COUNT_MASK } else { (directory::estimate(set, row) + uses).min(COUNT_MASK) };
            let mut bid = count << BID_SHIFT | bidder(run as u32);
            set.bids.iter_mut().for_each(|cell| (*cell, bid) = (bid.max(*cell), bid.min(*cell)));
        }
    }

    /// Serves the bids of a set, unless that is done.
    fn admit(&mut self, set_number: usize) {
        for bid in std::mem::take(&mut self.cache.sets[set_number].bids).into_iter().take_while(|&bid| bid != 0) {
            directory::forget_if_due(&mut self.cache.sets[set_number], self.cache.tally.era);
            self.serve_bid(set_number, bid);
        }
        directory::age_if_due(&mut self.cache.sets[set_number]);
    }

    fn new_state(&self) -> u32 {
        PIN | VALID | if self.bare { BARE } else { 0 }
    }

    /// The unpinned way to fill first.
    fn coldest_way(&self, set_number: usize) -> Option<usize> {
        let (set, shape) = (&self.cache.sets[set_number], self.cache.shape);
        let heat = |&way: &usize| match set.state[way] & (VALID | COUNT_MASK) {
            VALID.. if shape.lru => !self.number.wrapping_sub(set.sketch[way]),
            heat => heat,
        };
        let ways = (0..WAYS as usize).take_while(|&way| self.cache.slot_of(set_number, way) < shape.ways);
        ways.filter(|&way| is_free(set.state[way], self.kept)).min_by_key(heat)
    }

    fn serve_bid(&mut self, set_number: usize, bid: u32) {
        let (run, count, lru) = (bidder(bid) as usize, bid >> BID_SHIFT, self.cache.shape.lru);
        let (row, coldest, new_state) = (self.row_of(run), self.coldest_way(set_number), self.new_state());
        let set = &mut self.cache.sets[set_number];
        let way = coldest.filter(|&way| lru || set.state[way] & COUNT_MASK <= count);
        if !lru {
            directory::watch(set, self.cache.tally, row, count);
            match way {
                None => directory::remember(set, row, count),
                Some(way) => directory::remember(set, directory::row_in(set, way), set.state[way] & COUNT_MASK),
            }
        }
        let Some(way) = way else { return };
        if lru {
            set.sketch[way] = self.number;
        }
        let (victim, state) = (directory::row_in(set, way), set.state[way]);
        (set.low[way], set.high[way], set.state[way]) = (row as u32, (row >> 32) as u32, new_state | count);
        let slot = self.cache.slot_of(set_number, way);
        self.runs.at(run).slot = slot;
        if state & VALID != 0 {
            self.cache.note(victim, EVICTED);
        }
        if state & DIRTY != 0 {
            self.victims.push(victim, slot, 0);
        }
    }

    /// Frees the overflow entries that have no pins, and returns them in order.
    fn sweep<'a>(&mut self, free: &'a mut [u32]) -> &'a [u32] {
        let mut count = 0;
        for (number, entry) in (0..self.cache.tally.high_water).zip(self.cache.overflow.iter_mut()) {
            if is_free(entry.state, self.kept) {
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
        let (mut free, state) = (free.iter().copied(), self.new_state());
        for miss in self.misses.moves() {
            if miss.run == STATE_ONLY {
                self.cache.note(miss.row, COMPLETED);
                continue;
            }
            let slot = &mut self.runs.at(miss.run as usize).slot;
            self.cache.note(miss.row, if *slot == NONE { OVERFLOWED } else { ADMITTED } + u32::from(self.bare));
            if *slot == NONE {
                let high_water = &mut self.cache.tally.high_water;
                let number = free.next().unwrap_or(*high_water);
                *high_water = (number + 1).max(*high_water);
                self.cache.overflow[number as usize] = Overflow { row: miss.row, state, next: 0 };
                *slot = self.cache.shape.ways + number;
            }
            miss.slot = *slot;
        }
    }
}

pub fn release(Release { directory, index, trained }: &Release) -> Result<()> {
    let mut cache = DirectoryView::of(directory)?;
    let dirty = if *trained && View::<Verdict>::of(&index.verdict)?.get(0).kind == SOUND { DIRTY } else { 0 };
    for burst in View::<Run>::of(&index.runs)?.slice(runs_of(directory, index)?).chunks(BURST_ROWS) {
        burst.iter().for_each(|run| cache.prefetch_state(run.slot));
        for run in burst {
            let (_, state) = cache.entry(run.slot);
            *state = (*state - PIN) | dirty;
        }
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
            cache.note(row, WRITTEN_BACK);
        }
    }
    Ok(())
}

pub fn find_rows(step: &FindRows) -> Result<()> {
    let mut cache = DirectoryView::of(&step.directory)?;
    cache.index_overflow();
    for wanted in view::listed(&step.moves)? {
        wanted.slot = cache.find_slot(wanted.row);
        if step.with_state && wanted.slot != NONE && *cache.entry(wanted.slot).1 & BARE != 0 {
            wanted.slot = NONE;
        }
    }
    Ok(())
}
