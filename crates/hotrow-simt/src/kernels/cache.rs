//! The launches of `shaders/simt/cache.cu`, for the cache's kernels.

use hotrow_backend::{
    Result,
    kernel::{BatchIndex, CollectDirty, Directory, FindRows, MoveList, PlanCache, Release, Report, Sought},
    records,
    records::{CacheGroup, Fault, Miss, Overflow, Run, Set, TableTally, Tally, Verdict, WAYS},
};

use super::{ConstPtr, Enqueue, ListHeader, MutPtr, Queue, fault_of, ids::GroupParams, modules, pointer};

records! {
    pub struct CacheParams {
        groups: ConstPtr<CacheGroup>,
        sets: MutPtr<Set>,
        map: MutPtr<u32>,
        overflow: MutPtr<Overflow>,
        chains: MutPtr<u32>,
        free: MutPtr<u32>,
        tally: MutPtr<Tally>,
        tables: MutPtr<TableTally>,
        misses: MutPtr<Miss>,
        loose_victims: MutPtr<ListHeader>,
        /// Null if the kernel has no batch.
        runs: MutPtr<Run>,
        group_runs: ConstPtr<u32>,
        verdict: MutPtr<Verdict>,
        fault: MutPtr<Fault>,
        /// The sorted misses, or the rows that `find_rows` looks up.
        fetches: MutPtr<ListHeader>,
        miss_ends: MutPtr<u32>,
        victims: MutPtr<ListHeader>,
        victim_ends: MutPtr<u32>,
        group_count: u32,
        table_count: u32,
        overflow_entries: u32,
        near_entries: u32,
        chain_count: u32,
        buckets: u32,
        /// The capacities of the two lists.
        most_misses: u32,
        most_victims: u32,
        lru: u32,
        number: u32,
        weights_only: u32,
        is_forward_only: u32,
        is_repeat: u32,
        trained: u32,
        /// What `collect_dirty` looks at, and for.
        first_set: u32,
        end_set: u32,
        first_entry: u32,
        end_entry: u32,
        wanted: u32,
        /// The group of `find_rows`.
        group: u32,
        seeks_places: u32,
        padding: u32,
    }
}

modules! {
    CACHE(CacheParams),
}

impl CacheParams {
    pub fn of(directory: &Directory) -> Result<Self> {
        let lasting = &directory.lasting;
        Ok(Self {
            groups: pointer(&directory.group_records)?,
            sets: pointer(&lasting.pages[0].1)?,
            map: pointer(&lasting.map)?,
            overflow: pointer(&directory.overflow)?,
            chains: pointer(&directory.chains)?,
            free: pointer(&directory.free)?,
            tally: pointer(&lasting.tally)?,
            tables: pointer(&lasting.table_tallies)?,
            misses: pointer(&directory.misses)?,
            loose_victims: pointer(&directory.loose_victims)?,
            group_count: directory.groups.len() as u32,
            table_count: lasting.tables,
            overflow_entries: directory.overflow_entries,
            near_entries: directory.near_entries,
            chain_count: directory.chain_count,
            lru: lasting.lru.into(),
            ..Self::default()
        })
    }

    fn with_batch(self, index: &BatchIndex) -> Result<Self> {
        let (runs, group_runs) = (pointer(&index.runs)?, pointer(&index.group_runs)?);
        Ok(Self { runs, group_runs, verdict: pointer(&index.verdict)?, ..self })
    }

    fn with_victims(self, victims: &MoveList, report: &Report) -> Result<Self> {
        Ok(Self {
            victims: pointer(&victims.buffer)?,
            victim_ends: pointer(&victims.ends)?,
            most_victims: victims.capacity as u32,
            buckets: victims.buckets,
            fault: fault_of(report)?,
            ..self
        })
    }

    /// Empties the lists, has `fill` find the moves, and sorts those into `lists`.
    fn make_lists(&self, queue: &Queue<'_, '_>, lists: &[&MoveList], fill: impl Fn() -> Result<()>) -> Result<()> {
        queue.threads("begin_lists", self.buckets.max(self.group_count) as usize, self)?;
        fill()?;
        // Victims are mostly few, and a list with no room needs a thread to find that out.
        let threads = lists[0].capacity.max(1);
        queue.threads("route_moves", threads, self)?;
        for list in lists {
            let (counts, totals) = (pointer(&list.ends)?, pointer(&list.buffer)?);
            queue.blocks(
                "scan_counts",
                1,
                &GroupParams { counts, totals, tiles: list.buckets, ..Default::default() },
            )?;
        }
        queue.threads("sort_moves", threads, self)?;
        queue.threads("end_lists", self.table_count as usize, self)
    }
}

impl Enqueue for PlanCache {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let PlanCache { directory, index, misses, victims, report, .. } = self;
        let params = CacheParams {
            fetches: pointer(&misses.buffer)?,
            miss_ends: pointer(&misses.ends)?,
            most_misses: misses.capacity as u32,
            number: self.number,
            weights_only: self.weights_only.into(),
            is_forward_only: self.is_forward_only.into(),
            is_repeat: self.is_repeat.into(),
            ..CacheParams::of(directory)?.with_batch(index)?.with_victims(victims, report)?
        };
        // Far entries are seldom in use, so they get no threads of their own.
        let entries = index.ids.max(directory.near_entries as usize);
        let stages = [("probe", index.ids), ("admit", index.ids), ("sweep", entries), ("place", index.ids)];
        let lists = [misses, victims];
        params.make_lists(queue, &lists[..1 + usize::from(victims.capacity > 0)], || {
            let mut stages = stages.into_iter().chain([("index_overflow", entries)]);
            stages.try_for_each(|(name, threads)| queue.threads(name, threads, &params))
        })
    }
}

impl Enqueue for Release {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let Release { directory, index, trained } = self;
        let params = CacheParams { trained: (*trained).into(), ..CacheParams::of(directory)?.with_batch(index)? };
        queue.threads("release", index.ids, &params)
    }
}

impl Enqueue for CollectDirty {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let CollectDirty { directory, sets, entries, wanted, victims, report } = self;
        let params = CacheParams {
            first_set: sets.start,
            end_set: sets.end,
            first_entry: entries.start,
            end_entry: entries.end,
            wanted: *wanted,
            ..CacheParams::of(directory)?.with_victims(victims, report)?
        };
        let threads = entries.len().max(sets.len() * WAYS as usize);
        params.make_lists(queue, &[victims], || queue.threads("collect_dirty", threads, &params))
    }
}

impl Enqueue for FindRows {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let FindRows { directory, group, moves, sought } = self;
        let params = CacheParams {
            fetches: pointer(&moves.buffer)?,
            group: *group as u32,
            weights_only: (*sought == Sought::Slots).into(),
            seeks_places: (*sought == Sought::Places).into(),
            ..CacheParams::of(directory)?
        };
        queue.threads("find_rows", moves.capacity, &params)
    }
}
