//! The cache's kernels, which make the same plan as the GPU kernels do. The cache is set-associative, with a policy
//! close to TinyLFU: hotrow-backend's `kernel/cache.rs` gives the design.

use std::ops::Range;

use hotrow_backend::{
    Place, Result, Slot, host,
    kernel::{BatchIndex, CollectDirty, Directory, FindRows, MoveList, PlanCache, Release, Report, Sought},
    records::{
        ADMITTED, COMPLETED, COPY, CacheGroup, DIRTY, DISPLACED, EVICTED, Fault, MISSES_FULL, Move, OVERFLOW_AREA_FULL,
        OVERFLOWED, Overflow, PIN, REQUESTED, Run, SOUND, STATE_ONLY, SWAP, VALID, VICTIMS_FULL, Verdict, WEIGHTS_ONLY,
        WRITTEN_BACK,
    },
};

use crate::{
    Context, Execute,
    directory::{self, DirectoryView, own_place},
    lists::Loose,
    lookahead::BURST_ROWS,
    probe::{self, Probe},
    view::Buffers,
};

/// The number, the record and the runs of each cached group.
fn cached_runs<'a>(
    buffers: &'a Buffers,
    directory: &'a Directory,
    index: &'a BatchIndex,
) -> Result<impl Iterator<Item = (usize, &'a CacheGroup, Range<usize>)> + Clone> {
    let bounds = buffers.read::<u32>(&index.group_runs, 0..directory.groups.len() + 1)?;
    let groups = directory.groups.iter().enumerate().filter(|(_, group)| group.sets > 0);
    Ok(groups.map(|(number, group)| (number, group, bounds[number] as usize..bounds[number + 1] as usize)))
}

/// The directory, and the victims that a kernel has found in it.
struct Evictor<'a> {
    cache: DirectoryView<'a>,
    victims: Loose<'a>,
}

impl<'a> Evictor<'a> {
    fn new(buffers: &'a Buffers, directory: &'a Directory, victims: &MoveList) -> Result<Self> {
        let victims = Loose::new(buffers, &directory.loose_victims, victims)?;
        Ok(Self { cache: DirectoryView::of(buffers, directory)?, victims })
    }

    fn list_victim(&mut self, number: usize, own: Place, slot: Slot) {
        self.victims.push(number, COPY, self.cache.present_place(&self.cache.shape.groups[number], own), slot);
    }

    /// Lists the row of an overflow entry, unless its home is its live copy.
    fn list_entry(&mut self, entry: u32) {
        let row = self.cache.overflow[entry as usize].row;
        let number = self.cache.group_of(row);
        let group = &self.cache.shape.groups[number];
        if !self.cache.stays_home(group, entry) {
            self.list_victim(
                number,
                own_place(group, row),
                self.cache.slot_of_entry(group, entry, own_place(group, row)),
            );
        }
    }

    /// Sorts the victims into `list`, and makes the cache's overrun, if it has had one, the call's fault. Returns the
    /// overrun's kind, or [`SOUND`].
    fn finish(mut self, buffers: &Buffers, list: &MoveList, report: &Report) -> Result<u32> {
        let shape = self.cache.shape;
        self.victims.sort_into(buffers, shape, list)?;
        self.cache.note_overrun_if(self.victims.overran, VICTIMS_FULL);
        let passes_end = shape.near_entries + self.cache.tally.high_water > shape.overflow_entries;
        self.cache.note_overrun_if(passes_end, OVERFLOW_AREA_FULL);
        let kind = self.cache.tally.overrun;
        if kind != SOUND {
            buffers.report(report, Fault { kind, ..Fault::default() })?;
        }
        Ok(kind)
    }
}

struct Plan<'a> {
    kernel: &'a PlanCache,
    evictor: Evictor<'a>,
    runs: &'a mut [Run],
    misses: Loose<'a>,
}

impl Execute for PlanCache {
    fn execute(&self, Context { buffers, .. }: Context<'_>) -> Result<()> {
        let (directory, groups) = (&*self.directory, cached_runs(buffers, &self.directory, &self.index)?);
        let end_run = groups.clone().last().map_or(0, |(_, _, runs)| runs.end);
        let mut plan = Plan {
            kernel: self,
            evictor: Evictor::new(buffers, directory, &self.victims)?,
            runs: buffers.write(&self.index.runs, 0..end_run + 1)?,
            misses: Loose::new(buffers, &directory.misses, &self.misses)?,
        };
        let probes = buffers.write::<Probe>(&directory.probes, 0..end_run)?;
        for (number, _, runs) in groups.clone() {
            plan.probe(number, runs.clone(), &mut probes[runs]);
        }
        let free = buffers.write::<u32>(&directory.free, 0..directory.overflow_entries as usize)?;
        let (near, far) = free.split_at_mut(directory.near_entries as usize);
        let mut far =
            plan.sweep(directory.near_entries..plan.evictor.cache.used_entries(), None, far).1.iter().copied();
        for (number, group, runs) in groups {
            let entries = group.first_entry..group.first_entry + group.near_entries;
            let (to_swap, empty) = plan.sweep(entries, Some(group), &mut near[..group.near_entries as usize]);
            plan.place(number, runs, to_swap, &mut empty.iter().copied().chain(&mut far));
        }
        let Plan { mut evictor, misses, .. } = plan;
        evictor.cache.index_overflow();
        misses.sort_into(buffers, directory, &self.misses)?;
        evictor.cache.note_overrun_if(misses.overran, MISSES_FULL);
        let overrun = evictor.finish(buffers, &self.victims, &self.report)?;
        let verdict = buffers.only::<Verdict>(&self.index.verdict)?;
        // Later kernels stay in bounds by a verdict of `BAD_OFFSET`, so an earlier refusal must stand.
        if verdict.kind == SOUND {
            verdict.kind = overrun;
        }
        Ok(())
    }
}

impl Plan<'_> {
    /// Gives slots to those of a group's runs that hit or win a way, and lists what must move for them.
    fn probe(&mut self, number: usize, runs: Range<usize>, probes: &mut [Probe]) {
        if runs.is_empty() {
            return;
        }
        probe::probe_all(self.kernel, &mut self.evictor.cache, number, &mut self.runs[runs.start..=runs.end], probes);
        let mut missed = 0;
        for run in runs.clone() {
            let index = self.runs[run].slot.0 as usize;
            // Each part's probes are read in order, so the ones after this are wanted soon.
            host::prefetch_line(probes.as_ptr().wrapping_add(index + 8).cast());
            missed += u32::from(self.list(number, run, &probes[index]));
        }
        if !self.kernel.is_repeat {
            let sets = self.kernel.directory.groups[number].sets;
            directory::weigh_plan(&mut self.evictor.cache.group_tallies[number], sets, runs.len() as u32, missed);
        }
    }

    fn count(&mut self, run: usize, which: u32) {
        if !self.kernel.is_repeat {
            self.evictor.cache.note(self.runs[run].row, which);
        }
    }

    /// Lists the fetch of a run that has its slot. If it swaps, `partner` is the victim's own place.
    fn fetch(&mut self, number: usize, run: usize, kind: u32, partner: Option<Place>) {
        let (group, Run { row, slot, .. }, cache) =
            (&self.kernel.directory.groups[number], self.runs[run], &mut self.evictor.cache);
        if group.spills_home != 0 && slot.0 >= group.ways + group.near_entries {
            return;
        }
        let own = own_place(group, row);
        self.misses.push(number, partner.map_or(kind, |_| SWAP), cache.present_place(group, own), slot);
        partner.inspect(|&partner| cache.swap_places(group, own, partner));
    }

    /// Gives a run the slot that its probe found, and lists what must move for it. Returns whether it lacks anything.
    fn list(&mut self, number: usize, run: usize, probe: &Probe) -> bool {
        let group = &self.kernel.directory.groups[number];
        self.runs[run].slot = probe.slot;
        self.count(run, REQUESTED);
        if !probe.missed() {
            let (cache, entry, mut lacks_state) = (&mut self.evictor.cache, probe.set_or_entry, probe.lacks_state());
            if probe.slot == Slot::NONE {
                self.runs[run].slot = cache.slot_of_entry(group, entry, probe.place);
                lacks_state = probe::pin(self.kernel, &mut cache.overflow[entry as usize].state, probe.uses);
            }
            if lacks_state {
                self.count(run, COMPLETED);
                self.fetch(number, run, STATE_ONLY, None);
            }
            return lacks_state;
        }
        if probe.slot != Slot::NONE {
            let (state, swaps) = (probe.victim_state, directory::swaps(self.kernel, group, probe.victim_state));
            for (_, which) in [(VALID, EVICTED), (DIRTY, WRITTEN_BACK)].into_iter().filter(|(bit, _)| state & bit != 0)
            {
                self.evictor.cache.note(group.first_row + probe.place.0, which);
            }
            if state & (DIRTY | DISPLACED) != 0 && !swaps {
                self.evictor.list_victim(number, probe.place, probe.slot);
            }
            self.count(run, ADMITTED + u32::from(self.kernel.weights_only));
            self.fetch(number, run, COPY, swaps.then_some(probe.place));
        }
        true
    }

    /// Frees those of `entries` that the plan may take, and lists their victims, but for the ones that can swap with a
    /// miss of the group that they are `near` entries of. Returns the entries of those, and the other free entries.
    fn sweep<'a>(
        &mut self,
        entries: Range<u32>,
        near: Option<&CacheGroup>,
        free: &'a mut [u32],
    ) -> (&'a [u32], &'a [u32]) {
        let (mut front, mut back) = (0, free.len());
        // The lowest entries come first among the empty ones, so that few of the slots' pages are ever touched.
        for entry in entries.rev() {
            let Overflow { row, state, .. } = self.evictor.cache.overflow[entry as usize];
            if !directory::is_free(self.kernel, state) {
                continue;
            }
            self.evictor.cache.overflow[entry as usize].state = 0;
            if state & DIRTY != 0 {
                self.evictor.cache.note(row, WRITTEN_BACK);
            }
            if near.is_some_and(|group| directory::swaps(self.kernel, group, state)) {
                (free[front], front) = (entry, front + 1);
                continue;
            }
            if state & (DIRTY | DISPLACED) != 0 {
                self.evictor.list_entry(entry);
            }
            (free[back - 1], back) = (entry, back - 1);
        }
        (&free[..front], &free[back..])
    }

    /// Gives an overflow entry to each of a group's runs that has no slot: first those `to_swap`, then the `empty` ones,
    /// and then far ones that were never used. Lists the victims that are left with no miss to swap with.
    fn place(&mut self, number: usize, runs: Range<usize>, to_swap: &[u32], empty: &mut impl Iterator<Item = u32>) {
        let (directory, mut to_swap) = (&self.kernel.directory, to_swap.iter().copied());
        let group = &directory.groups[number];
        for run in runs {
            if self.runs[run].slot != Slot::NONE {
                continue;
            }
            self.count(run, OVERFLOWED + u32::from(self.kernel.weights_only));
            let (cache, row, swapped) = (&mut self.evictor.cache, self.runs[run].row, to_swap.next());
            let entry = swapped.or_else(|| empty.next()).unwrap_or_else(|| {
                cache.tally.high_water += 1;
                directory.near_entries + cache.tally.high_water - 1
            });
            // Past the area's end the row gets no slot, and `Evictor::finish` finds the high water mark there.
            let Some(held) = cache.overflow.get_mut(entry as usize) else { continue };
            let partner = swapped.map(|_| own_place(group, held.row));
            *held = Overflow { row, state: directory::new_state(self.kernel, swapped.is_some()), next: 0 };
            self.runs[run].slot = cache.slot_of_entry(group, entry, own_place(group, row));
            self.fetch(number, run, COPY, partner);
        }
        to_swap.for_each(|entry| self.evictor.list_entry(entry));
    }
}

impl Execute for Release {
    fn execute(&self, Context { buffers, .. }: Context<'_>) -> Result<()> {
        let Release { directory, index, trained } = self;
        let mut cache = DirectoryView::of(buffers, directory)?;
        let dirty = if *trained && buffers.verdict(index)? == SOUND { DIRTY } else { 0 };
        for (_, group, runs) in cached_runs(buffers, directory, index)? {
            for burst in buffers.read::<Run>(&index.runs, runs)?.chunks(BURST_ROWS) {
                for run in burst {
                    cache
                        .state_of(group, run)
                        .inspect(|state| host::prefetch_line(std::ptr::from_ref::<u32>(state).cast()));
                }
                for run in burst {
                    match cache.state_of(group, run) {
                        Some(state) => *state = (*state - PIN) | dirty,
                        None => cache.note_overrun_if(true, OVERFLOW_AREA_FULL),
                    }
                }
            }
        }
        Ok(())
    }
}

impl Execute for CollectDirty {
    fn execute(&self, Context { buffers, .. }: Context<'_>) -> Result<()> {
        let mut evictor = Evictor::new(buffers, &self.directory, &self.victims)?;
        // Returns whether a row is wanted, and whether its write-back is to be counted. A wanted row is marked clean.
        let take = |state: &mut u32| {
            let wanted = *state & self.wanted;
            (wanted != 0).then(|| *state &= !(DIRTY | DISPLACED)).map(|()| wanted & DIRTY != 0)
        };
        for (number, group) in self.directory.groups.iter().enumerate() {
            for set in self.sets.start.max(group.first_set)..self.sets.end.min(group.first_set + group.sets) {
                let sets = &evictor.cache.sets;
                host::prefetch_line(sets.get(set as usize + BURST_ROWS).unwrap_or(&sets[0]).state.as_ptr().cast());
                if sets[set as usize].state.iter().fold(0, |all, state| all | state) & self.wanted == 0 {
                    continue;
                }
                for way in 0..sets[0].state.len() {
                    let held = &mut evictor.cache.sets[set as usize];
                    let (Some(counts), own) = (take(&mut held.state[way]), directory::place_in(held, way)) else {
                        continue;
                    };
                    counts.then(|| evictor.cache.note(group.first_row + own.0, WRITTEN_BACK));
                    evictor.list_victim(number, own, directory::slot_of(group, (set - group.first_set) as usize, way));
                }
            }
        }
        for entry in self.entries.start..self.entries.end.min(evictor.cache.used_entries()) {
            let Overflow { row, state, .. } = &mut evictor.cache.overflow[entry as usize];
            let (Some(counts), row) = (take(state), *row) else { continue };
            counts.then(|| evictor.cache.note(row, WRITTEN_BACK));
            evictor.list_entry(entry);
        }
        evictor.finish(buffers, &self.victims, &self.report).map(drop)
    }
}

impl Execute for FindRows {
    fn execute(&self, Context { buffers, .. }: Context<'_>) -> Result<()> {
        let (cache, group) = (DirectoryView::of(buffers, &self.directory)?, &self.directory.groups[self.group]);
        let find = |own: Place| {
            let number = directory::set_of(group, own);
            let set = &cache.sets[group.first_set as usize + number];
            let in_way =
                directory::way_of(set, own).map(|way| (directory::slot_of(group, number, way), set.state[way]));
            in_way.or_else(|| {
                let entry =
                    cache.index().find(group.first_row + own.0).filter(|&entry| !cache.stays_home(group, entry))?;
                Some((cache.slot_of_entry(group, entry, own), cache.overflow[entry as usize].state))
            })
        };
        let slot_of = |own, lacking: u32| {
            find(own).filter(|(_, state)| state & lacking == 0).map_or(Slot::NONE, |(slot, _)| slot)
        };
        for wanted in buffers.write::<Move>(&self.moves.buffer, buffers.listed(&self.moves)?)? {
            match self.sought {
                Sought::Slots => wanted.slot = slot_of(wanted.place, 0),
                Sought::SlotsWithState => wanted.slot = slot_of(wanted.place, WEIGHTS_ONLY),
                Sought::Places => wanted.place = cache.present_place(group, wanted.place),
            }
        }
        Ok(())
    }
}
