//! The cache's [`Directory`]: how a row's slot and place are found, and the counts by which a set chooses its rows. hotrow-backend's
//! `kernel/cache.rs` gives the design, and its `records.rs` explains the constants.

use std::mem::offset_of;

use hotrow_backend::{
    Place, Result, Row, Slot, host,
    init::mix,
    kernel::{Directory, PlanCache},
    records::{
        AGE_AFTER, ALL_HIT, CAME_BACK, COUNT_MASK, CacheGroup, DIRTY, DISPLACED, ERA, ERA_STEP, GroupTally, HOT_COUNT,
        HOT_TAG, LEAST_EVIDENCE, MISSES_A_RETURN, NONE, Overflow, PIN, Run, SKETCH_HASHES, SKETCH_WORDS, SOUND, Set,
        TableTally, Tally, VALID, WATCH_FOR, WAYS, WEIGHTS_ONLY,
    },
};

use crate::view::Buffers;

pub struct DirectoryView<'a> {
    pub shape: &'a Directory,
    pub sets: &'a mut [Set],
    pub overflow: &'a mut [Overflow],
    pub chains: &'a mut [u32],
    pub tally: &'a mut Tally,
    pub group_tallies: &'a mut [GroupTally],
    map: &'a mut [u32],
    tables: &'a mut [TableTally],
    /// The table that [`Self::note`] last counted for, which it tries first because rows mostly come in order.
    last_table: usize,
}

fn hash_of(Place(number): Place) -> u32 {
    mix(number as u32 ^ mix((number >> 32) as u32))
}

fn chain_of(chains: &[u32], Row(row): Row) -> usize {
    hash_of(Place(row)) as usize & (chains.len() - 1)
}

impl<'a> DirectoryView<'a> {
    pub fn of(buffers: &'a Buffers, shape: &'a Directory) -> Result<Self> {
        let (lasting, tally_bytes) =
            (&shape.lasting, size_of::<Tally>() + shape.groups.len() * size_of::<GroupTally>());
        let (tally, groups) = buffers.write::<u8>(&lasting.tally, 0..tally_bytes)?.split_at_mut(size_of::<Tally>());
        Ok(Self {
            shape,
            sets: buffers.write(&lasting.pages[0].1, 0..lasting.sets() as usize)?,
            overflow: buffers.write(&shape.overflow, 0..shape.overflow_entries as usize)?,
            chains: buffers.write(&shape.chains, 0..shape.chain_count as usize)?,
            tally: bytemuck::from_bytes_mut(tally),
            group_tallies: bytemuck::cast_slice_mut(groups),
            map: buffers.write(&lasting.map, 0..lasting.map.bytes() / 4)?,
            tables: buffers.write(&lasting.table_tallies, 0..lasting.tables as usize)?,
            last_table: 0,
        })
    }

    /// Adds one to a count of the row's table.
    pub fn note(&mut self, row: Row, which: u32) {
        let is_after = |table: usize| self.tables.get(table).is_none_or(|table| table.first_row > row);
        if is_after(self.last_table) || !is_after(self.last_table + 1) {
            self.last_table = self.tables.partition_point(|table| table.first_row <= row) - 1;
        }
        self.tables[self.last_table].counts[which as usize] += 1;
    }

    /// Notes an overrun of `kind` if there was one, unless an earlier overrun, which may have caused this one, has been
    /// noted. The note stays for good, since a row may have been lost.
    pub fn note_overrun_if(&mut self, overran: bool, kind: u32) {
        if overran && self.tally.overrun == SOUND {
            self.tally.overrun = kind;
        }
    }

    pub fn group_of(&self, row: Row) -> usize {
        self.shape.groups.partition_point(|group| group.first_row <= row) - 1
    }

    /// The state word of a planned run's row. Only an overrun leaves a run without one.
    #[inline(always)]
    pub fn state_of(&mut self, group: &CacheGroup, &Run { row, slot: Slot(slot), .. }: &Run) -> Option<&mut u32> {
        let entry = match slot.checked_sub(group.ways) {
            None => {
                let set = &mut self.sets[(group.first_set + slot % group.sets) as usize];
                return Some(&mut set.state[(slot / group.sets) as usize]);
            }
            Some(near) if near < group.near_entries => group.first_entry + near,
            // The slot of a far row that is used at home does not name its entry.
            Some(_) => self.index().find(row)?,
        };
        Some(&mut self.overflow[entry as usize].state)
    }

    pub fn index(&self) -> OverflowIndex<'_> {
        OverflowIndex { entries: self.overflow, chains: self.chains }
    }

    /// The overflow entries that plans may have used.
    pub fn used_entries(&self) -> u32 {
        (self.shape.near_entries + self.tally.high_water).min(self.shape.overflow_entries)
    }

    /// Chains the overflow entries in use into the hash index.
    pub fn index_overflow(&mut self) {
        self.chains.fill(0);
        for (number, entry) in (0..self.used_entries()).zip(self.overflow.iter_mut()) {
            if entry.state & VALID != 0 {
                entry.next = std::mem::replace(&mut self.chains[chain_of(self.chains, entry.row)], number + 1);
            }
        }
    }

    /// Where the row whose own place is `own` now lies at home.
    pub fn present_place(&self, group: &CacheGroup, Place(own): Place) -> Place {
        Place(if group.map_start == NONE {
            own
        } else {
            own ^ u64::from(self.map[(group.map_start + own as u32) as usize])
        })
    }

    /// Has two rows, which are known by their own places, change places at home.
    pub fn swap_places(&mut self, group: &CacheGroup, one: Place, other: Place) {
        for (own, place) in [(one, self.present_place(group, other)), (other, self.present_place(group, one))] {
            self.map[(group.map_start + own.0 as u32) as usize] = (own.0 ^ place.0) as u32;
        }
    }

    /// Whether the row of an overflow entry is used where it lies at home.
    pub fn stays_home(&self, group: &CacheGroup, entry: u32) -> bool {
        group.spills_home != 0 && entry >= self.shape.near_entries
    }

    pub fn slot_of_entry(&self, group: &CacheGroup, entry: u32, own: Place) -> Slot {
        let index = match entry.checked_sub(self.shape.near_entries) {
            None => entry - group.first_entry,
            Some(_) if group.spills_home != 0 => group.near_entries + self.present_place(group, own).0 as u32,
            Some(far) => group.near_entries + far,
        };
        Slot(group.ways + index)
    }
}

/// Finds rows in the overflow area.
#[derive(Clone, Copy)]
pub struct OverflowIndex<'a> {
    pub entries: &'a [Overflow],
    pub chains: &'a [u32],
}

impl OverflowIndex<'_> {
    pub fn prefetch_chain(&self, row: Row) {
        host::prefetch_line(self.chains.as_ptr().wrapping_add(chain_of(self.chains, row)).cast());
    }

    /// Prefetches the first entry of the row's chain.
    pub fn prefetch_entry(&self, row: Row) {
        let link = self.chains[chain_of(self.chains, row)] as usize;
        host::prefetch_line(self.entries.as_ptr().wrapping_add(link.saturating_sub(1)).cast());
    }

    /// The row's entry. A chain ends at an entry past the area's end, which only an overrun leaves.
    pub fn find(&self, row: Row) -> Option<u32> {
        let mut link = self.chains[chain_of(self.chains, row)];
        loop {
            let entry = self.entries.get(link.checked_sub(1)? as usize)?;
            if entry.row == row {
                return Some(link - 1);
            }
            link = entry.next;
        }
    }
}

pub fn own_place(group: &CacheGroup, row: Row) -> Place {
    Place(row - group.first_row)
}

/// The row's set among its group's.
pub fn set_of(group: &CacheGroup, place: Place) -> usize {
    let (low, sets) = (place.0 as u32, group.sets);
    ((low % sets + mix((low / sets) ^ mix((place.0 >> 32) as u32)) % sets) % sets) as usize
}

pub fn slot_of(group: &CacheGroup, set: usize, way: usize) -> Slot {
    Slot(way as u32 * group.sets + set as u32)
}

/// The state word of a row that the plan has just given a slot, but for its count.
pub fn new_state(kernel: &PlanCache, has_swapped: bool) -> u32 {
    PIN | VALID | if kernel.weights_only { WEIGHTS_ONLY } else { 0 } | if has_swapped { DISPLACED } else { 0 }
}

/// Whether the plan may take the slot that has this state word.
pub fn is_free(kernel: &PlanCache, state: u32) -> bool {
    state < PIN && !(kernel.is_forward_only && state & DIRTY != 0)
}

/// Whether a row that loses its slot with this state word is to swap with the miss that takes the slot.
pub fn swaps(kernel: &PlanCache, group: &CacheGroup, state: u32) -> bool {
    state & (DIRTY | DISPLACED) != 0 && group.map_start != NONE && !kernel.is_forward_only
}

/// Prefetches the half of a set that [`way_of`] reads.
pub fn prefetch_ways(set: &Set) {
    [&set.low, &set.high, &set.state].into_iter().for_each(|line| host::prefetch_line(line.as_ptr().cast()));
}

/// Prefetches a set's bids and sketch, which only a row that has no way needs.
pub fn prefetch_bids(set: &Set) {
    host::prefetch(set.bids.as_ptr().cast(), size_of::<Set>() - offset_of!(Set, bids));
}

pub fn way_of(set: &Set, place: Place) -> Option<usize> {
    // A fold has no early exit, so it vectorizes.
    let holds_row = |way: usize| {
        (set.low[way] == place.0 as u32) & (set.high[way] == (place.0 >> 32) as u32) & (set.state[way] & VALID != 0)
    };
    let ways = (0..WAYS as usize).fold(0u32, |ways, way| ways | u32::from(holds_row(way)) << way);
    (ways != 0).then(|| ways.trailing_zeros() as usize)
}

pub fn place_in(set: &Set, way: usize) -> Place {
    Place(u64::from(set.high[way]) << 32 | u64::from(set.low[way]))
}

/// The word and shift of each of a row's counters in its set's sketch.
fn sketch_counters(place: Place) -> impl Iterator<Item = (usize, u32)> {
    let counters =
        (0..SKETCH_HASHES).map(move |which| ((hash_of(place) >> (10 * which) & 1023) * 8 * SKETCH_WORDS) >> 10);
    counters.map(|counter| (counter as usize / 8, counter % 8 * 4))
}

/// How often a row that has no way has been used: the least of its counters.
pub fn estimate(set: &Set, place: Place) -> u32 {
    sketch_counters(place).map(|(word, shift)| set.sketch[word] >> shift & COUNT_MASK).fold(COUNT_MASK, u32::min)
}

/// Raises the counters of a row that is refused or evicted to at least its count.
pub fn remember(set: &mut Set, place: Place, count: u32) {
    for (word, shift) in sketch_counters(place) {
        set.sketch[word] += count.saturating_sub(set.sketch[word] >> shift & COUNT_MASK) << shift;
    }
}

/// Counts a bid, and looks for bidders that come back, which show that the set's counts are stale. Returns whether the
/// bidder is hot and was also the set's last hot one, which makes the set age at once.
pub fn watch(set: &mut Set, place: Place, count: u32) -> bool {
    if set.watched == hash_of(place) {
        set.clock |= CAME_BACK;
    }
    if set.clock.is_multiple_of(WATCH_FOR) {
        set.watched = hash_of(place);
    }
    set.clock += 1;
    if count < HOT_COUNT {
        return false;
    }
    let tag = !hash_of(place) & HOT_TAG;
    let has_returned = set.clock & HOT_TAG == tag;
    set.clock = tag | if has_returned { set.clock & ERA | CAME_BACK | AGE_AFTER } else { set.clock & !HOT_TAG };
    has_returned
}

/// After [`AGE_AFTER`] bids, halves the set's sketch, and its ways' counts too if a bidder has come back.
pub fn age_if_due(set: &mut Set) {
    if set.clock & !(CAME_BACK | HOT_TAG | ERA) < AGE_AFTER {
        return;
    }
    set.sketch.iter_mut().for_each(|word| *word = *word >> 1 & 0x7777_7777);
    if set.clock & CAME_BACK != 0 {
        set.state.iter_mut().for_each(|state| *state = *state & !COUNT_MASK | (*state & COUNT_MASK) >> 1);
    }
    set.clock &= ERA;
}

/// Zeroes the set's sketch and its ways' counts if they date from an earlier era, when other rows were popular.
pub fn forget_if_due(set: &mut Set, era: u32) {
    if set.clock & ERA != era {
        set.sketch.fill(0);
        set.state.iter_mut().for_each(|state| *state &= !COUNT_MASK);
        set.clock = era;
    }
}

/// Updates the hit rates with a plan that listed `misses` of its `runs`, and ends the era if popularity has shifted.
pub fn weigh_plan(tally: &mut GroupTally, sets: u32, runs: u32, misses: u32) {
    // Dividing by `cut` and capping the returns keep every product within 32 bits.
    let (cut, returns) = (runs / ALL_HIT + 1, std::mem::take(&mut tally.returns).min(1 << 24));
    if runs == 0 {
        return;
    }
    tally.recent_rate = (7 * tally.recent_rate + (runs - misses) / cut * ALL_HIT / (runs / cut)) / 8;
    tally.evidence = (tally.evidence + MISSES_A_RETURN * returns).saturating_sub(misses);
    if 4 * tally.recent_rate >= 3 * tally.usual_rate {
        (tally.usual_rate, tally.evidence) = ((63 * tally.usual_rate + tally.recent_rate) / 64, 0);
    } else if tally.evidence > sets + LEAST_EVIDENCE {
        (tally.usual_rate, tally.evidence, tally.era) = (tally.recent_rate, 0, (tally.era + ERA_STEP) & ERA);
    }
}

#[test]
fn no_count_of_bids_carries_into_the_era() {
    for bids in 0..AGE_AFTER {
        let mut set: Set = bytemuck::Zeroable::zeroed();
        set.clock = ERA_STEP | bids;
        (0..WAYS).for_each(|_| _ = watch(&mut set, Place(7), HOT_COUNT));
        age_if_due(&mut set);
        assert_eq!(set.clock, ERA_STEP, "after {bids} bids");
    }
}
