//! Launches the kernels of keyed tables: `find_keys.cu`, `key_runs.cu`, `key_sweep.cu` and `evict_keys.cu`.

use hotrow_backend::{
    Key, Result, Row, Slot,
    kernel::{BatchIndex, CountKeys, EvictKeys, FillKeys, FindKeys, HoldKeys, NameRuns, SweepKeys, TrainKeys},
    key_map::{Cut, KeyClock, KeyMap, KeyRecord, KeyTable},
    records,
    records::{Run, Verdict},
};

use super::{BLOCK, ConstPtr, Enqueue, MutPtr, Queue, groups::SlotsView, modules, pointer};

records! {
    /// A [`KeyMap`].
    pub struct MapView {
        tables: ConstPtr<KeyTable>,
        records: MutPtr<KeyRecord>,
        free: MutPtr<u32>,
        index: MutPtr<u32>,
        clock: MutPtr<KeyClock>,
        counters: MutPtr<u64>,
        first_row: Row,
        rows: u32,
        last_cell: u32,
        salt: u32,
        padding: u32,
    }

    pub struct FindParams {
        map: MapView,
        rows: MutPtr<Row>,
        slots: MutPtr<Slot>,
        verdict: ConstPtr<Verdict>,
        /// By position: NONE if it has its row, a leader's ticket, or the claim that it follows.
        outcomes: MutPtr<u32>,
        /// By a leader's position: the cell that it has claimed, and what was there.
        cells: MutPtr<u32>,
        old_words: MutPtr<u32>,
        padding: Key,
        has_padding: u32,
        id_count: u32,
        takes_rows: u32,
        unused: u32,
    }

    pub struct KeyRunsParams {
        map: MapView,
        slots: SlotsView,
        verdict: ConstPtr<Verdict>,
        group_runs: ConstPtr<u32>,
        runs: ConstPtr<Run>,
        named: MutPtr<Run>,
        id_count: u32,
        first_group: u32,
        end_group: u32,
        first_table: u32,
        filling: u32,
        encoding: u32,
        width: u32,
        words: u32,
        state_words: u32,
        counts_idle: u32,
    }

    pub struct SweepParams {
        map: MapView,
        rows: ConstPtr<Row>,
        /// The records, or for `hold_keys` the positions.
        first: u32,
        end: u32,
        pool_counters: u32,
        waiting_counters: u32,
    }

    pub struct EvictParams {
        map: MapView,
        cuts: MutPtr<Cut>,
        shortlist: MutPtr<u32>,
        table_count: u32,
        first_digit: u32,
        last_digit: u32,
        digit: u32,
        /// Whether it works on the evictions and the shortlist, or else on the horizons and all the records.
        is_eviction: u32,
        length_counter: u32,
    }
}

modules! {
    FIND_KEYS(FindParams),
    KEY_RUNS(KeyRunsParams),
    KEY_SWEEP(SweepParams),
    EVICT_KEYS(EvictParams),
}

impl MapView {
    pub fn of(map: &KeyMap) -> Result<Self> {
        Ok(Self {
            tables: pointer(&map.table_records)?,
            records: pointer(&map.records)?,
            free: pointer(&map.free)?,
            index: pointer(&map.index)?,
            clock: pointer(&map.clock)?,
            counters: pointer(&map.counters)?,
            first_row: map.first_row,
            rows: map.rows(),
            last_cell: map.cells - 1,
            salt: map.salt,
            padding: 0,
        })
    }
}

impl Enqueue for FindKeys {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let outcomes = if self.takes_rows { queue.scratch(0, 3 * self.ids)? } else { MutPtr::default() };
        let params = FindParams {
            map: MapView::of(&self.map)?,
            rows: pointer(&self.rows)?,
            slots: pointer(&self.slots)?,
            verdict: pointer(&self.verdict)?,
            outcomes,
            cells: outcomes.offset(self.ids),
            old_words: outcomes.offset(2 * self.ids),
            id_count: self.ids as u32,
            takes_rows: self.takes_rows.into(),
            padding: self.padding.unwrap_or_default(),
            has_padding: self.padding.is_some().into(),
            unused: 0,
        };
        queue.threads("find_keys", self.ids, &params)?;
        queue.threads("settle_keys", if self.takes_rows { self.ids } else { 0 }, &params)
    }
}

fn runs_params(map: &KeyMap, index: &BatchIndex, groups: std::ops::Range<usize>) -> Result<KeyRunsParams> {
    Ok(KeyRunsParams {
        map: MapView::of(map)?,
        verdict: pointer(&index.verdict)?,
        group_runs: pointer(&index.group_runs)?,
        runs: pointer(&index.runs)?,
        id_count: index.ids as u32,
        first_group: groups.start as u32,
        end_group: groups.end as u32,
        first_table: map.first_table,
        ..KeyRunsParams::default()
    })
}

impl Enqueue for FillKeys {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let format = self.slots.main.format;
        let params = KeyRunsParams {
            slots: SlotsView::of(&self.slots)?,
            filling: self.filling as u32,
            encoding: format.encoding as u32,
            width: format.width,
            words: format.words(),
            state_words: format.state,
            ..runs_params(&self.map, &self.index, self.group..self.group + 1)?
        };
        queue.threads("fill_keys", self.index.ids, &params)
    }
}

impl Enqueue for NameRuns {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let params = runs_params(&self.map, &self.index, 0..self.layout.groups)?;
        queue.threads("name_runs", self.index.ids + 1, &KeyRunsParams { named: pointer(&self.named)?, ..params })
    }
}

impl Enqueue for TrainKeys {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let ids = if self.index.may_have_rows() { self.index.ids } else { 0 };
        let params = runs_params(&self.map, &self.index, self.first_group()..self.layout.groups)?;
        let params = KeyRunsParams { id_count: ids as u32, counts_idle: self.counts_idle.into(), ..params };
        queue.threads("train_keys", ids, &params)?;
        queue.threads("advance_clock", 1, &params)
    }
}

fn sweep_params(map: &KeyMap) -> Result<SweepParams> {
    let waiting_counters = KeyMap::pool_counters(map.waiting_pool());
    Ok(SweepParams { map: MapView::of(map)?, end: map.record_count(), waiting_counters, ..SweepParams::default() })
}

impl Enqueue for CountKeys {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        queue.threads("count_keys", self.map.record_count() as usize, &sweep_params(&self.map)?)
    }
}

impl Enqueue for HoldKeys {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let (rows, ids) = (pointer(&self.index.rows)?, self.index.ids);
        queue.threads("hold_keys", ids, &SweepParams { rows, end: ids as u32, ..sweep_params(&self.map)? })
    }
}

impl Enqueue for SweepKeys {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let (map, params) = (&self.map, sweep_params(&self.map)?);
        // The pool without rows comes first, since the others move keys into it.
        for (pool, &[first, end]) in map.pools.array_windows().enumerate().rev() {
            let params = SweepParams { first, end, pool_counters: KeyMap::pool_counters(pool), ..params };
            queue.threads("free_keys", (end - first) as usize, &params)?;
        }
        queue.clear(&map.index, 4 * map.cells as usize)?;
        queue.threads("index_keys", map.record_count() as usize, &params)
    }
}

impl Enqueue for EvictKeys {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let (map, tables, rows) = (&self.map, self.map.tables.len(), self.map.rows() as usize);
        let params = EvictParams {
            map: MapView::of(map)?,
            cuts: pointer(&map.cuts)?,
            shortlist: pointer(&map.shortlist)?,
            table_count: tables as u32,
            length_counter: map.length_counter(),
            ..EvictParams::default()
        };
        let entries = rows.min(Self::MOST_SHORTLIST_THREADS);
        for (digits, is_eviction) in self.digits().into_iter().zip([false, true]) {
            let (first_digit, last_digit) = digits.clone().into_inner();
            let params = EvictParams { first_digit, last_digit, is_eviction: is_eviction.into(), ..params };
            let (last_stage, keys) = if is_eviction { ("evict_keys", entries) } else { ("shortlist_keys", rows) };
            queue.clear(&map.clock, size_of::<u32>())?;
            if !is_eviction {
                queue.threads("count_shortlist", entries, &params)?;
                queue.threads("check_shortlist", tables, &params)?;
            }
            queue.threads("open_cuts", tables, &params)?;
            for params in digits.map(|digit| EvictParams { digit, ..params }) {
                queue.threads("count_ranks", keys, &params)?;
                queue.threads("choose_digit", BLOCK * tables, &params)?;
            }
            queue.threads(last_stage, keys, &params)?;
        }
        Ok(())
    }
}
