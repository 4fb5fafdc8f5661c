//! The kernels of the device cache, which keeps the most used rows of all the host and disk tables. Each group of tables
//! has its share of the slots, and one plan serves all the groups.
//!
//! The cache is **set-associative**: a hash of a row picks one of its group's sets of [`WAYS`] ways, and the row can be
//! cached only there. So threads work on different sets at once, with no locks. A way has a 4-bit count of uses, a dirty bit, and a
//! pin for each batch in flight that uses its row. A pinned row keeps its one slot, whichever batches use it.
//!
//! The default policy is close to **TinyLFU**. Each set keeps a small count-min sketch of the rows that it has refused
//! or evicted, and admits a missed row only if it has been used at least as often as the row that it would replace.
//! That keeps a scan from flushing out the hot rows. Counts are halved now and then, so that old uses fade.
//!
//! A **bid** is a missed row's claim on a way: its estimated count, then its position in the batch to settle ties. A
//! set keeps its best [`WAYS`] bids in order, and one thread serves them. So a plan needs no second sort, and its
//! outcome does not depend on how threads interleave.
//!
//! An **era** is a period of steady popularity. Counts that fade slowly keep the steady hit rate high, but would be
//! slow to follow a shift in popularity. So when the hit rate has fallen by a quarter while hot bidders keep coming
//! back, the era ends, and each set zeroes its counts at its next bid. A scan lowers the rate too, but none of its rows
//! comes back. Aging by time instead cost 4 to 5 points of the steady hit rate, in a model of the policy.
//!
//! The **overflow area** holds the missed rows that get no way, because a batch needs all its rows on the device at
//! once. They stay only while they are pinned, and are found through a hash index. A row takes one of its group's *near*
//! entries, whose slots are in device memory. When those run out it takes a *far* entry, which all groups share and
//! which suffice for any batch. A far row is in host memory: in an arena, or simply where it lies at home.
//!
//! # Swapping
//!
//! A GPU spends its time on a host row in translating the address. So where a miss takes the slot of a victim, a group
//! with a **map of places** has the two change places: the victim is written where the miss has just been read, and
//! one translation serves both. The miss gets the victim's old place, and is [`crate::records::DISPLACED`] until it is
//! written there. The map thus always gives each row a place, and each place to one row, with no list of free places.
//! A victim that no miss swaps with is written to its own present place. Forward-only plans never change the map.
//!
//! # Overruns
//!
//! The host sizes the overflow area and the lists of misses and victims for the worst case that it can foresee, and
//! the kernels do not trust it. One that runs out of room writes nothing out of bounds, leaves the list's count at its
//! capacity, and notes an *overrun* in the [`Tally`]. That is a bug in hotrow, and a dirty row may have been lost. So
//! the note is never cleared: every later [`PlanCache`] refuses its batch, and it and [`CollectDirty`] report a fault.

use std::{ops::Range, sync::Arc};

use super::{Accesses, BatchIndex, Description, Effect, MoveList, Report, holds};
use crate::{
    Buffer, Result, ensure,
    records::{CacheGroup, GroupTally, Miss, Move, Overflow, Set, TableTally, Tally},
};

/// The part of a [`Directory`] that lasts as long as its tables.
///
/// A row belongs to its group's set `(low % sets + mix(low / sets ^ mix(high)) % sets) % sets`, where `low` and `high`
/// are the words of its own place. Each aligned range of `sets` places thus covers every set once, so a cache as large
/// as its tables never evicts.
#[derive(Clone)]
pub struct Lasting {
    /// Whether the least recently used row leaves a set, and not the least often used.
    pub lru: bool,
    /// The [`Set`]s of all groups, with the range that each buffer holds.
    pub pages: Vec<(Range<u32>, Buffer)>,
    /// A `u32` for each row of the groups that swap: its present place XOR its own, so that zeros are a new map.
    pub map: Buffer,
    /// One [`Tally`], then a [`GroupTally`] for each group.
    pub tally: Buffer,
    /// How many tables there are, cached or not.
    pub tables: u32,
    /// A [`TableTally`] for each table.
    pub table_tallies: Buffer,
}

impl Lasting {
    /// How many sets there are.
    pub fn sets(&self) -> u32 {
        self.pages.last().map_or(0, |(sets, _)| sets.end)
    }
}

/// Which row is in which slot, and at which place. Apart from the map, its size follows the cache's and the batches',
/// and not the tables'.
#[derive(Clone)]
pub struct Directory {
    /// The sets, the map and the counts.
    pub lasting: Lasting,
    /// Each group's part, by the group's number.
    pub groups: Arc<[CacheGroup]>,
    /// Holds `groups`.
    pub group_records: Buffer,
    /// How many [`Overflow`] entries there are: the near ones, group after group, and then the far ones.
    pub overflow_entries: u32,
    /// How many of the entries are near.
    pub near_entries: u32,
    /// The overflow entries.
    pub overflow: Buffer,
    /// How many chains the overflow entries' hash index has: a power of two.
    pub chain_count: u32,
    /// The hash index, which each plan rebuilds as it ends: one more than the first entry of each chain, or 0.
    pub chains: Buffer,
    /// Scratch for a plan, with a word for each entry: the free entries. A group's part has those that wait to swap at
    /// its front, and its other near ones at its back.
    pub free: Buffer,
    /// Scratch for a plan: a [`Miss`] for each run.
    pub misses: Buffer,
    /// Scratch for a plan: [`crate::Info::probe_bytes`] for each run. A plan must not allocate, since its failure ends the
    /// tables.
    pub probes: Buffer,
    /// Scratch: a list of the victims as they are found, before they are sorted.
    pub loose_victims: Buffer,
}

impl Directory {
    /// The buffers through which a row is found.
    pub(super) fn searched(&self) -> impl Iterator<Item = &Buffer> {
        let sets = self.lasting.pages.iter().map(|(_, page)| page);
        sets.chain([&self.group_records, &self.lasting.map, &self.overflow, &self.chains])
    }

    /// Every kernel that uses the directory counts as writing all of it, so no two may overlap.
    fn accesses(&self) -> Accesses {
        let Lasting { pages, map, tally, table_tallies, .. } = &self.lasting;
        Accesses::default()
            .reads([&self.group_records])
            .writes(pages.iter().map(|(_, page)| page))
            .writes([map, tally, table_tallies])
            .writes([&self.overflow, &self.chains, &self.free, &self.misses, &self.probes, &self.loose_victims])
    }

    fn check(&self) -> Result<()> {
        let (Lasting { pages, tally, tables, table_tallies, .. }, chains) = (&self.lasting, self.chain_count);
        let last = self.groups.last().copied().unwrap_or_default();
        let (sets, paged) = (last.first_set + last.sets, self.lasting.sets());
        let (near, entries) = (last.first_entry + last.near_entries, self.overflow_entries);
        ensure!(paged == sets, Device, "the directory's pages hold {paged} of its {sets} sets");
        ensure!(near == self.near_entries && near <= entries, Device, "{near} of {entries} entries cannot be near");
        ensure!(chains.is_power_of_two(), Device, "the directory has {chains} chains, not a power of two");
        pages.iter().try_for_each(|(sets, page)| holds::<Set>("sets", page, sets.len()))?;
        holds::<CacheGroup>("group_records", &self.group_records, self.groups.len())?;
        holds::<u8>("tally", tally, size_of::<Tally>() + self.groups.len() * size_of::<GroupTally>())?;
        holds::<TableTally>("table_tallies", table_tallies, *tables as usize)?;
        holds::<Overflow>("overflow", &self.overflow, entries as usize)?;
        holds::<u32>("chains", &self.chains, chains as usize)?;
        holds::<u32>("free", &self.free, entries as usize)
    }

    fn check_victims(&self, victims: &MoveList) -> Result<()> {
        victims.check()?;
        holds::<Move>("loose_victims", &self.loose_victims, victims.capacity + 1)
    }
}

/// Gives each run of a cached group a slot, and pins it. Which rows hit, miss and leave does not depend on timing, and
/// is the same on every backend. Which slot or place a row gets may differ.
///
/// 1. A row that has a slot keeps it. Any other bids for a way with its estimated count.
/// 2. Each set serves its best bids: an empty way, or the coldest unpinned one unless that is hotter than the bid.
///    Under LRU all bids are equal, and take the unpinned way that was used longest ago.
/// 3. Overflow entries with no pins are freed, and their dirty rows become victims.
/// 4. The rows still without a slot take overflow entries, first those whose victims they can swap with.
/// 5. The moves get their places from the map, and are sorted by them.
/// 6. If a group's popularity has shifted, its era ends. Each set forgets its counts before it next serves a bid.
#[derive(Clone)]
pub struct PlanCache {
    /// The cache. It needs an overflow entry for every row that can be pinned, or kept.
    pub directory: Arc<Directory>,
    /// The grouped batch.
    pub index: Arc<BatchIndex>,
    /// Counts the cache's plans, as the clock of LRU. It may wrap.
    pub number: u32,
    /// Whether the misses will come without their optimizer state. If not, a hit on a weights-only row is listed among
    /// the misses, to fetch just its state.
    pub weights_only: bool,
    /// Whether the batch will not be trained on. Dirty rows then keep their slots, as pinned ones do, and nothing swaps.
    pub is_forward_only: bool,
    /// Whether the batch has been planned before. Its rows then make no bids, and are not counted again.
    pub is_repeat: bool,
    /// Gets the rows to fetch, some of which swap with a victim.
    pub misses: MoveList,
    /// Gets the other victims, which must be copied out before the fetch.
    pub victims: MoveList,
    /// Where an overrun of this cache is reported, be it this plan's or an earlier one. The batch is then refused.
    pub report: Report,
}

impl Description for PlanCache {
    fn is_empty(&self) -> bool {
        self.index.ids == 0
    }

    fn check(&self) -> Result<()> {
        self.directory.check()?;
        self.index.check_runs()?;
        holds::<Miss>("misses", &self.directory.misses, self.index.ids)?;
        self.misses.check()?;
        self.directory.check_victims(&self.victims)
    }

    fn accesses(&self) -> Accesses {
        let Self { directory, index, misses, victims, report, .. } = self;
        let (cache, batch) = ((&directory.lasting.tally).into(), (&index.runs).into());
        directory
            .accesses()
            .reads([&index.group_runs])
            .writes([&index.runs, &index.verdict])
            .writes([report])
            .writes([misses, victims])
            .writes([&misses.ends, &victims.ends])
            .with(Effect::Plan { cache, batch, misses: misses.into(), victims: victims.into() })
    }
}

/// Takes one pin off each run of a cached group. Rows become dirty here, and not in [`super::Update`], so that a step
/// touches the directory only on the plan stream.
#[derive(Clone)]
pub struct Release {
    /// The cache.
    pub directory: Arc<Directory>,
    /// A batch that the cache has planned.
    pub index: Arc<BatchIndex>,
    /// Whether the batch went through [`super::Update`]. Its rows are then dirty, unless it was bad.
    pub trained: bool,
}

impl Description for Release {
    fn is_empty(&self) -> bool {
        self.index.ids == 0
    }

    fn check(&self) -> Result<()> {
        self.directory.check()?;
        self.index.check_runs()
    }

    fn accesses(&self) -> Accesses {
        let Self { directory, index, trained } = self;
        let (cache, batch) = ((&directory.lasting.tally).into(), (&index.runs).into());
        let effect = Effect::Release { cache, batch, trained: *trained };
        directory.accesses().reads([&index.verdict, &index.runs, &index.group_runs]).with(effect)
    }
}

/// Lists the rows that their home lacks, among some sets and overflow entries, and marks them clean. They keep their
/// slots.
#[derive(Clone)]
pub struct CollectDirty {
    /// The cache.
    pub directory: Arc<Directory>,
    /// The sets to look at.
    pub sets: Range<u32>,
    /// The overflow entries to look at.
    pub entries: Range<u32>,
    /// The bits of a state word that get a row listed: [`crate::records::DISPLACED`], and usually
    /// [`crate::records::DIRTY`].
    pub wanted: u32,
    /// Gets the rows.
    pub victims: MoveList,
    /// Where an overrun of this cache is reported, be it this kernel's or an earlier one.
    pub report: Report,
}

impl Description for CollectDirty {
    fn is_empty(&self) -> bool {
        false
    }

    fn check(&self) -> Result<()> {
        let Self { directory, sets, entries, .. } = self;
        directory.check()?;
        let fits = sets.end <= directory.lasting.sets() && entries.end <= directory.overflow_entries;
        ensure!(fits, Device, "the directory lacks some of the sets {sets:?} or the entries {entries:?}");
        directory.check_victims(&self.victims)
    }

    fn accesses(&self) -> Accesses {
        let Self { directory, victims, report, .. } = self;
        let effect = Effect::ListDirty { cache: (&directory.lasting.tally).into(), list: victims.into() };
        directory.accesses().writes([victims]).writes([&victims.ends]).writes([report]).with(effect)
    }
}

/// What [`FindRows`] looks up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sought {
    /// Each row's slot, or [`crate::records::NONE`] if its home is its live copy.
    Slots,
    /// The slot of each row that has its optimizer state there, and otherwise [`crate::records::NONE`].
    SlotsWithState,
    /// The place where each row now lies at home.
    Places,
}

/// Looks up the listed rows of one group by their own places, and writes what it finds into their moves. It changes
/// nothing in the cache.
#[derive(Clone)]
pub struct FindRows {
    /// The cache.
    pub directory: Arc<Directory>,
    /// The group's number.
    pub group: usize,
    /// The rows.
    pub moves: MoveList,
    /// What to look up.
    pub sought: Sought,
}

impl Description for FindRows {
    fn is_empty(&self) -> bool {
        self.moves.capacity == 0
    }

    fn check(&self) -> Result<()> {
        self.directory.check()?;
        self.moves.check()
    }

    fn accesses(&self) -> Accesses {
        self.directory.accesses().writes([&self.moves])
    }
}
