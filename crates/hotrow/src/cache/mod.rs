//! The device cache over all the host and disk tables of a set: its directory, the sizes of its buffers, and the kernels
//! that a plan takes. `pipeline/step.rs` queues those kernels and orders them. hotrow-backend's `kernel/cache.rs` has
//! the policy, and how rows swap.
//!
//! The cache is set-associative. A slot is either a *way* of a set, where a row may stay, or an entry of the *overflow
//! area*, which holds a row that won no way for as long as a batch uses it. The host never learns which rows missed,
//! so it bounds the rows by the ids.

mod area;
mod budget;
mod demand;
mod directory;
mod growing;
mod near;
mod notebook;
mod shape;
mod staging;
mod stats;

use std::{collections::BTreeMap, ops::Range, sync::Arc};

pub use area::Area;
use area::Lists;
pub use budget::{Claim, share_budget};
use demand::Demand;
pub use growing::Grown;
use hotrow_backend::{
    Launcher, Memory, Place, RowOrder, Rows, Slots, Stream,
    kernel::{
        BatchIndex, CollectDirty, Direction, FindRows, Lasting, MoveList, MoveRows, Packed, PlanCache, Region, Release,
        Report, Sought,
    },
    records::{Tally, WAYS},
};
use near::Needs;
pub use notebook::Notebook;
pub use shape::CacheShape;
use staging::StagedHomes;
pub use staging::WorkerJob;
pub use stats::CacheStats;

use crate::{
    Error, ErrorKind, MemoryUse, Result, ensure,
    home::{HostRows, Path},
    memory::Allocator,
    pipeline::{Purpose, Room},
    tables::Catalog,
};

/// Which rows the cache keeps. This changes speed and nothing else.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CachePolicy {
    /// The rows used most often of late, much as TinyLFU does. It follows a shift in popularity, and keeps its hot rows through a scan.
    #[default]
    Frequency,
    /// The rows used most recently.
    Lru,
}

/// One group's rows that last as long as the tables.
struct GroupRows {
    ways: Rows,
    /// It has no rows on the staged path.
    home: Rows,
}

/// The part of the cache that lasts as long as the tables, or until a pool of keyed tables grows.
struct Fixed {
    shape: CacheShape,
    lasting: Lasting,
    rows: Vec<GroupRows>,
    has_disk: bool,
    /// The near entries of each group, where a test has chosen them.
    near_entries: Option<u64>,
}

/// Where a cached group's rows are when they are not in the cache, by who can reach them there.
#[derive(Clone, Copy)]
pub enum Home<'a> {
    Kernels(&'a Rows),
    Workers(&'a HostRows),
}

/// Some sets and overflow entries, whose dirty rows fit one list.
pub struct Sweep {
    sets: Range<u32>,
    entries: Range<u32>,
    most_rows: usize,
}

pub struct Cache {
    fixed: Fixed,
    staged_homes: StagedHomes,
    pub area: Area,
    pub demand: Demand,
    plans: u32,
    /// Whether the last plan was for training. Only such a plan lists swaps.
    last_plan_trains: bool,
    /// The most moves of the staged groups that each of the last lists can have: the misses, and the victims.
    most_staged: (usize, usize),
}

impl Cache {
    /// An empty cache with `room`. It allocates the homes that kernels reach, and leaves them as zeros. Only tests
    /// choose `near_entries`. `allocator` counts all but the area.
    pub fn new(
        allocator: &Allocator<'_>,
        catalog: &Catalog,
        shape: CacheShape,
        policy: CachePolicy,
        room: Room,
        near_entries: Option<u64>,
    ) -> Result<Self> {
        let mut rows = Vec::new();
        for group in &shape.groups {
            let (what, at_home) =
                (format!("the cache of {}", group.name), if group.path == Path::Staged { 0 } else { group.rows });
            let home = allocator.rows(&group.name, at_home, group.format, RowOrder::Packed, Memory::HostVisible)?;
            let ways = allocator.rows(&what, group.ways.into(), group.format, RowOrder::Planar, Memory::Device)?;
            rows.push(GroupRows { ways, home });
        }
        let lasting = directory::lasting(allocator, catalog, &shape, policy)?;
        let fixed = Fixed { shape, lasting, rows, has_disk: catalog.has_disk_tables(), near_entries };
        Ok(Self {
            area: fixed.area_if_it_fits(allocator, room, &Needs::guessed(&fixed.shape))?,
            fixed,
            staged_homes: StagedHomes { groups: Arc::default(), region: Region::host_only() },
            demand: Demand::default(),
            plans: 0,
            last_plan_trains: false,
            most_staged: (0, 0),
        })
    }

    /// Gives each group on the staged path the home that `home_of` makes for its number.
    pub fn house_staged_groups(&mut self, mut home_of: impl FnMut(usize) -> Result<HostRows>) -> Result<()> {
        let staged = self.shape().groups.iter().filter(|group| group.path == Path::Staged);
        let homes = staged.map(|group| Ok((group.number, (home_of(group.number)?, group.format))));
        self.staged_homes.groups = Arc::new(homes.collect::<Result<BTreeMap<_, _>>>()?);
        Ok(())
    }

    pub fn shape(&self) -> &CacheShape {
        &self.fixed.shape
    }

    /// Nothing for a group of device tables.
    pub fn home(&self, group: usize) -> Option<Home<'_>> {
        let index = self.shape().index_of(group)?;
        let by_workers = self.staged_homes.groups.get(&group).map(|(rows, _)| Home::Workers(rows));
        Some(by_workers.unwrap_or(Home::Kernels(&self.fixed.rows[index].home)))
    }

    /// Each cached group's number and its slots.
    pub fn slots(&self) -> impl Iterator<Item = (usize, &Slots)> {
        self.shape().groups.iter().map(|group| group.number).zip(&self.area.slots)
    }

    /// How many plans it has made, until that wraps.
    #[cfg(any(feature = "binding", feature = "internals"))]
    pub fn plans(&self) -> u32 {
        self.plans
    }

    /// See [`directory::places`].
    pub fn places(&self, launcher: &Launcher, group: usize, part: u32) -> Result<Option<Vec<(Place, u32)>>> {
        let record = self.shape().records[group];
        directory::places(launcher, &self.fixed.lasting, record.first_set..record.first_set + record.sets, part)
    }

    pub fn has_disk(&self) -> bool {
        self.fixed.has_disk
    }

    /// Whether rows that are written back now would only pile up in memory.
    pub fn is_disk_failing(&self) -> bool {
        self.staged_homes.groups.values().any(|(rows, _)| rows.is_failing())
    }

    /// Refuses more ids in flight than any area can hold.
    pub fn check_held(&self, launcher: &Launcher, held_ids: usize) -> Result<()> {
        let most = area::most_entries(launcher.info().limits);
        let fits = self.shape().all.displaceable(held_ids) <= most;
        ensure!(fits, Limit, "{held_ids} ids are in flight, and this device's limit is {most}");
        Ok(())
    }

    /// Waits, and allocates an area with `room` for batches like a sorted one, which the compute stream must be behind.
    pub fn area_for(&self, launcher: &Launcher, room: Room, index: &BatchIndex) -> Result<Area> {
        self.fixed.area(&Allocator::new(launcher), room, &Needs::measured(launcher, self.shape(), index)?)
    }

    /// Allocates an area with `room` that takes the least device memory.
    pub fn area_without_near(&self, launcher: &Launcher, room: Room) -> Result<Area> {
        self.fixed.area_without_near(&Allocator::new(launcher), room)
    }

    /// Forgets the rows in the overflow area, and takes another. No row may be pinned or dirty there, and all streams
    /// must be idle.
    pub fn replace_area(&mut self, launcher: &Launcher, area: Area) -> Result<()> {
        self.area = area;
        launcher.upload(&self.fixed.lasting.tally, std::mem::offset_of!(Tally, high_water), &[0_u32])
    }

    pub fn area_memory(&self) -> MemoryUse {
        self.area.used
    }

    /// The lists of the last plan.
    pub fn lists(&mut self) -> &mut Lists {
        &mut self.area.lists[0]
    }

    /// Moves on to the lists that the next [`Self::plan`] or [`Self::collect_dirty`] fills.
    pub fn next_lists(&mut self) -> &mut Lists {
        self.area.lists.rotate_left(1);
        self.lists()
    }

    fn may_train(&self, purpose: Purpose) -> bool {
        purpose == Purpose::Train && self.shape().trains
    }

    /// Whether the last plan's misses come with their optimizer state, if they have any.
    fn fetches_state(&self) -> bool {
        self.last_plan_trains || self.shape().groups[0].format.state == 0
    }

    /// A forward-only plan leaves dirty rows in their slots, so its only victims are displaced rows that never changed.
    fn most_victims(&self, ids: usize, purpose: Purpose) -> usize {
        let may_be_displaced = self.shape().mapped_rows > 0 && self.demand.touched_ids > 0;
        let has_victims = self.may_train(purpose) || may_be_displaced;
        if has_victims { self.shape().all.most_victims(ids, self.demand.released_ids) } else { 0 }
    }

    /// Whether a batch can be planned with the dirty rows of released batches still in the overflow area. The lists
    /// have room for one batch's, and a forward-only plan needs entries to keep them in.
    pub fn has_room_for(&self, launcher: &Launcher, ids: usize, purpose: Purpose) -> bool {
        let (Demand { pinned_ids, released_ids, .. }, all) = (self.demand, self.shape().all);
        let kept_ids = if self.may_train(purpose) { 0 } else { released_ids };
        let entries = self.area.room.held_ids.min(area::most_entries(launcher.info().limits));
        all.displaceable(released_ids) <= self.area.room.ids
            && all.displaceable(pinned_ids + ids + kept_ids) <= entries
            && self.most_victims(ids, purpose) <= self.area.victim_room
    }

    /// The kernel that gives a batch's rows their slots. There must be room for it: see [`Self::has_room_for`].
    pub fn plan(&mut self, index: &Arc<BatchIndex>, purpose: Purpose, is_repeat: bool, report: Report) -> PlanCache {
        let (ids, may_train, shape) = (index.ids, self.may_train(purpose), &self.fixed.shape);
        let capacities = (shape.all.most_misses(ids), self.most_victims(ids, purpose));
        let staged_victims = if may_train { shape.staged.most_victims(ids, self.demand.released_ids) } else { 0 };
        self.most_staged = (shape.staged.most_misses(ids), staged_victims);
        self.last_plan_trains = may_train;
        self.plans = self.plans.wrapping_add(u32::from(!is_repeat));
        self.demand.note_plan(ids, may_train);
        let (weights_only, lists) = (!self.fetches_state(), self.lists());
        (lists.misses.capacity, lists.victims.capacity) = capacities;
        PlanCache {
            misses: lists.misses.clone(),
            victims: lists.victims.clone(),
            directory: self.area.directory.clone(),
            index: index.clone(),
            number: self.plans,
            weights_only,
            is_forward_only: !may_train,
            is_repeat,
            report,
        }
    }

    /// The kernel that unpins a batch's rows, and marks them dirty if it was `trained`.
    pub fn release(&mut self, index: &Arc<BatchIndex>, purpose: Purpose, trained: bool) -> Release {
        self.demand.note_release(index.ids, self.may_train(purpose));
        Release { directory: self.area.directory.clone(), index: index.clone(), trained }
    }

    /// Covers the overflow area, and `with_ways` the whole cache, as far as it can have rows that their home lacks.
    pub fn sweeps(&self, with_ways: bool) -> Vec<Sweep> {
        let (sets, entries) = (if with_ways { self.shape().sets() } else { 0 }, self.area.directory.overflow_entries);
        let slots = sets as usize * WAYS as usize + entries as usize;
        let (most_rows, room) = (self.demand.touched_ids.min(self.shape().all.rows).min(slots), self.area.victim_room);
        if most_rows <= room {
            return Vec::from_iter((most_rows > 0).then_some(Sweep { sets: 0..sets, entries: 0..entries, most_rows }));
        }
        let ranges = |end: u32, each: usize| {
            (0..end).step_by(each).map(move |first| first..first + (each as u32).min(end - first))
        };
        let of_sets = ranges(sets, room / WAYS as usize).map(|sets| Sweep { sets, entries: 0..0, most_rows: room });
        of_sets.chain(ranges(entries, room).map(|entries| Sweep { sets: 0..0, entries, most_rows: room })).collect()
    }

    /// The kernel that lists as victims the rows of a sweep whose state has one of the `wanted` bits.
    pub fn collect_dirty(
        &mut self,
        Sweep { sets, entries, most_rows }: Sweep,
        wanted: u32,
        report: Report,
    ) -> CollectDirty {
        let has_staged = wanted & hotrow_backend::records::DIRTY != 0;
        self.most_staged = (0, if has_staged { most_rows.min(self.shape().staged.rows) } else { 0 });
        let (directory, lists) = (self.area.directory.clone(), self.lists());
        (lists.misses.capacity, lists.victims.capacity) = (0, most_rows);
        CollectDirty { directory, sets, entries, wanted, victims: lists.victims.clone(), report }
    }

    fn list_of(&self, direction: Direction) -> &MoveList {
        match direction {
            Direction::In => &self.area.lists[0].misses,
            Direction::Out => &self.area.lists[0].victims,
        }
    }

    /// The kernel that moves the last lists' misses in or their victims out: for a `piece` of the staged groups through
    /// its buffer, and with no piece for all other groups straight from or to their home.
    pub fn move_rows(&self, direction: Direction, piece: Option<Packed>) -> MoveRows {
        MoveRows {
            moves: self.list_of(direction).clone(),
            routes: if piece.is_some() { &self.area.staged_routes } else { &self.area.direct_routes }.clone(),
            packed: piece,
            direction,
            with_state: direction == Direction::Out || self.fetches_state(),
            only_reads: direction == Direction::In && !self.last_plan_trains,
        }
    }

    /// The positions of each piece in which workers move the last lists' misses in, or their victims out.
    pub fn pieces(&self, direction: Direction) -> impl Iterator<Item = Range<u32>> + use<> {
        match direction {
            Direction::In => self.area.incoming.pieces(self.most_staged.0),
            Direction::Out => self.area.outgoing.pieces(self.most_staged.1),
        }
    }

    /// Takes the next staging buffer for the piece at `positions`. Returns the worker's job, the buffer, and the event
    /// until which it is busy with an earlier piece.
    pub fn stage(
        &mut self,
        launcher: &Launcher,
        direction: Direction,
        positions: Range<u32>,
    ) -> (WorkerJob, Packed, Option<hotrow_backend::Event>) {
        let (moves, fetches_state) = (self.list_of(direction).clone(), self.fetches_state());
        let staging = match direction {
            Direction::In => self.area.incoming.take(positions, fetches_state),
            Direction::Out => self.area.outgoing.take(positions, true),
        };
        let job = staging.job(launcher, &self.staged_homes, &moves, self.fixed.shape.staged_buckets, direction);
        (job, staging.rows.clone(), staging.busy_until.take())
    }

    /// Forgets every row, changed or not, on the compute stream. No row may be pinned or displaced, and all streams must
    /// be idle.
    pub fn forget(&mut self, launcher: &Launcher) -> Result<()> {
        self.demand.note_clean();
        directory::clear(launcher, &self.area.directory)
    }

    /// Looks up the listed rows of a group, on the compute stream. The other streams must be idle.
    pub fn find_rows(&self, launcher: &Launcher, group: usize, moves: &MoveList, sought: Sought) -> Result<()> {
        launcher.run(
            Stream::Compute,
            FindRows { directory: self.area.directory.clone(), group, moves: moves.clone(), sought },
        )
    }

    /// How many pins the directory holds.
    #[cfg(feature = "internals")]
    pub fn pins(&self, launcher: &Launcher) -> Result<u64> {
        directory::pins(launcher, &self.area.directory)
    }
}

impl Fixed {
    fn area(&self, allocator: &Allocator<'_>, room: Room, needs: &Needs) -> Result<Area> {
        let each = |entries| vec![entries; self.shape.groups.len()];
        let near_entries = self.near_entries.map_or_else(|| needs.entries(&self.shape, room.held_ids), each);
        Area::new(&allocator.fresh(), self, room, near_entries, needs.clone())
    }

    /// With no memory for its near entries, the area has none.
    fn area_if_it_fits(&self, allocator: &Allocator<'_>, room: Room, needs: &Needs) -> Result<Area> {
        match self.area(allocator, room, needs) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                self.area_without_near(allocator, room).inspect(|_| warn_of_no_near_entries(&error))
            }
            allocated => allocated,
        }
    }

    fn area_without_near(&self, allocator: &Allocator<'_>, room: Room) -> Result<Area> {
        Area::new(&allocator.fresh(), self, room, vec![0; self.shape.groups.len()], Needs::guessed(&self.shape))
    }
}

/// Tells the user that the cache must do without near entries, for which `error` says that there is no memory.
pub fn warn_of_no_near_entries(error: &Error) {
    tracing::warn!("the rows in flight that are not cached will stay in host memory, which is slower: {error}");
}
