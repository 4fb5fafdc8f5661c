//! The launches of `shaders/wgsl/cache.wgsl`, for the cache's kernels. An entry point that uses the sets is launched
//! once for each page of them.

use std::ops::Range;

use hotrow_backend::{
    Buffer, Result, Row,
    kernel::{BatchIndex, CollectDirty, Directory, FindRows, MoveList, Notes, PlanCache, Release, Report, Sought},
    records,
    records::WAYS,
};

use super::{
    Binding, Enqueue, Queue, fault_of,
    ids::{GroupParams, sorting},
    modules, part, whole,
};

modules! {
    CACHE(CacheParams) = [DIRECTORY, CACHE],
}

records! {
    pub struct CacheParams {
        /// The row of a position that has none, for `find_positions`.
        end_row: Row,
        group_count: u32,
        table_count: u32,
        /// The sets of the page that is bound.
        first_set: u32,
        end_set: u32,
        overflow_entries: u32,
        near_entries: u32,
        chain_count: u32,
        buckets: u32,
        /// The capacities of the two lists.
        most_misses: u32,
        most_victims: u32,
        has_batch: u32,
        lru: u32,
        number: u32,
        weights_only: u32,
        is_forward_only: u32,
        is_repeat: u32,
        trained: u32,
        /// What `collect_dirty` looks at, and for. Ways are counted set after set, from the page's first.
        first_way: u32,
        end_way: u32,
        first_entry: u32,
        end_entry: u32,
        wanted: u32,
        /// The group of `find_rows` and `find_places`.
        group: u32,
        id_count: u32,
        /// Where `find_positions` notes rows, and the positions from one to the next, or 0 for no notes.
        first_note: u32,
        note_stride: u32,
        padding: [u32; 4],
    }
}

/// The parameters and bindings that all of one kernel's launches on a directory share.
struct Launches<'a, 'b, 'c> {
    queue: &'a Queue<'b, 'c>,
    directory: &'a Directory,
    params: CacheParams,
    bindings: Vec<(&'a str, Binding<'a>)>,
}

impl<'a, 'b, 'c> Launches<'a, 'b, 'c> {
    fn new(queue: &'a Queue<'b, 'c>, directory: &'a Directory, index: Option<&'a BatchIndex>) -> Result<Self> {
        let lasting = &directory.lasting;
        let params = CacheParams {
            group_count: directory.groups.len() as u32,
            table_count: lasting.tables,
            overflow_entries: directory.overflow_entries,
            near_entries: directory.near_entries,
            chain_count: directory.chain_count,
            has_batch: index.is_some().into(),
            lru: lasting.lru.into(),
            ..CacheParams::default()
        };
        // With no batch, launches write none of its buffers. They read a word of `group_runs`, and ignore it.
        let of_batch = |buffer: fn(&BatchIndex) -> &Buffer| {
            index.map_or(part(&directory.free, 0..0), |index| whole(buffer(index)))
        };
        let bindings = vec![
            ("groups", whole(&directory.group_records)?),
            ("overflow", whole(&directory.overflow)?),
            ("chains", whole(&directory.chains)?),
            ("free", whole(&directory.free)?),
            ("misses", whole(&directory.misses)?),
            ("loose_victims", whole(&directory.loose_victims)?),
            ("map", whole(&lasting.map)?),
            ("tally", whole(&lasting.tally)?),
            ("tables", whole(&lasting.table_tallies)?),
            ("runs", of_batch(|index| &index.runs)?),
            ("verdict", of_batch(|index| &index.verdict)?),
            ("group_runs", whole(index.map_or(&directory.group_records, |index| &index.group_runs))?),
        ];
        Ok(Self { queue, directory, params, bindings })
    }

    fn once(&self, entry: &'static str, threads: usize) -> Result<()> {
        self.queue.threads((CACHE, entry), threads, &self.params, &self.bindings)
    }

    fn on_page(
        &self,
        entry: &'static str,
        threads: usize,
        (sets, page): &(Range<u32>, Buffer),
        params: CacheParams,
    ) -> Result<()> {
        let params = CacheParams { first_set: sets.start, end_set: sets.end, ..params };
        self.queue.threads((CACHE, entry), threads, &params, &[&self.bindings[..], &[("sets", whole(page)?)]].concat())
    }

    fn for_each_page(&self, entry: &'static str, threads: usize) -> Result<()> {
        self.directory.lasting.pages.iter().try_for_each(|page| self.on_page(entry, threads, page, self.params))
    }

    /// Empties the lists, has `fill` find the moves, and sorts those into `misses` and `victims`.
    fn make_lists(
        mut self,
        misses: Option<&'a MoveList>,
        victims: &'a MoveList,
        report: &'a Report,
        fill: impl Fn(&Self) -> Result<()>,
    ) -> Result<()> {
        let of_misses =
            |buffer: fn(&MoveList) -> &Buffer| misses.map_or(part(&victims.ends, 0..0), |list| whole(buffer(list)));
        self.bindings.extend([
            ("fetches", of_misses(|list| &list.buffer)?),
            ("miss_ends", of_misses(|list| &list.ends)?),
            ("victims", whole(&victims.buffer)?),
            ("victim_ends", whole(&victims.ends)?),
            ("fault", fault_of(report)?),
        ]);
        self.params.most_misses = misses.map_or(0, |list| list.capacity as u32);
        (self.params.most_victims, self.params.buckets) = (victims.capacity as u32, victims.buckets);
        self.once("begin_lists", victims.buckets.max(self.params.group_count) as usize)?;
        fill(&self)?;
        // Victims are mostly few, and a list with no room needs a thread to find that out.
        let threads = misses.unwrap_or(victims).capacity.max(1);
        self.once("route_moves", threads)?;
        let lists = [("sort_misses", misses), ("sort_victims", Some(victims).filter(|list| list.capacity > 0))];
        for (entry, list) in lists.into_iter().filter_map(|(entry, list)| Some((entry, list?))) {
            let scanned = [("counts", whole(&list.ends)?), ("totals", part(&list.buffer, 0..4)?)];
            self.queue.blocks(
                sorting(self.queue, "scan_counts"),
                1,
                &GroupParams { tiles: list.buckets, ..Default::default() },
                &scanned,
            )?;
            self.once(entry, threads)?;
        }
        self.once("end_lists", self.params.table_count as usize)
    }
}

impl Enqueue for PlanCache {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let PlanCache { directory, index, misses, victims, report, .. } = self;
        let mut launches = Launches::new(queue, directory, Some(index))?;
        launches.params = CacheParams {
            number: self.number,
            weights_only: self.weights_only.into(),
            is_forward_only: self.is_forward_only.into(),
            is_repeat: self.is_repeat.into(),
            ..launches.params
        };
        let entries = directory.overflow_entries as usize;
        launches.make_lists(Some(misses), victims, report, |launches| {
            launches.for_each_page("probe", index.ids)?;
            launches.for_each_page("admit", index.ids)?;
            launches.once("sweep", entries)?;
            launches.once("place", index.ids)?;
            launches.once("index_overflow", entries)
        })
    }
}

impl Enqueue for Release {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let Release { directory, index, trained } = self;
        let mut launches = Launches::new(queue, directory, Some(index))?;
        launches.params.trained = (*trained).into();
        launches.for_each_page("release", index.ids)
    }
}

impl Enqueue for CollectDirty {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let CollectDirty { directory, sets, wanted, victims, report, .. } = self;
        Launches::new(queue, directory, None)?.make_lists(None, victims, report, |launches| {
            directory.lasting.pages.iter().try_for_each(|page @ (held, _)| {
                let [first_way, end_way] =
                    [sets.start, sets.end].map(|set| (set.clamp(held.start, held.end) - held.start) * WAYS);
                // The overflow area goes with the first page.
                let entries = if held.start == 0 { self.entries.clone() } else { 0..0 };
                let (first_entry, end_entry, wanted) = (entries.start, entries.end, *wanted);
                let params = CacheParams { first_way, end_way, first_entry, end_entry, wanted, ..launches.params };
                launches.on_page("collect_dirty", entries.len().max((end_way - first_way) as usize), page, params)
            })
        })
    }
}

/// Gives each position of a cached table the slot of its row. A row that has none gets its place at home, counted from
/// its group's last slot.
pub(super) fn find_positions(
    queue: &Queue<'_, '_>,
    directory: &Directory,
    index: &BatchIndex,
    end_row: Row,
    notes: Option<&Notes>,
) -> Result<()> {
    let mut launches = Launches::new(queue, directory, None)?;
    let (first_note, note_stride) = notes.map_or((0, 0), |notes| (notes.range.start, notes.stride));
    launches.params = CacheParams { end_row, id_count: index.ids as u32, first_note, note_stride, ..launches.params };
    launches.bindings.extend([
        ("position_rows", whole(&index.rows)?),
        ("position_slots", whole(&index.slots)?),
        ("notes", notes.map_or(part(&index.rows, 0..0), |notes| whole(&notes.rows))?),
    ]);
    launches.for_each_page("find_positions", index.ids)
}

impl Enqueue for FindRows {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let FindRows { directory, group, moves, sought } = self;
        let mut launches = Launches::new(queue, directory, None)?;
        (launches.params.group, launches.params.weights_only) = (*group as u32, (*sought == Sought::Slots).into());
        launches.bindings.push(("fetches", whole(&moves.buffer)?));
        match sought {
            Sought::Slots | Sought::SlotsWithState => launches.for_each_page("find_rows", moves.capacity),
            Sought::Places => launches.once("find_places", moves.capacity),
        }
    }
}
