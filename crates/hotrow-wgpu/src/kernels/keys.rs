//! Launches the kernels of keyed tables: `find_keys.wgsl`, `key_runs.wgsl`, `key_sweep.wgsl` and `evict_keys.wgsl`.

use std::ops::Range;

use hotrow_backend::{
    Key, Result, Row,
    kernel::{BatchIndex, CountKeys, EvictKeys, FillKeys, FindKeys, HoldKeys, NameRuns, SweepKeys, TrainKeys},
    key_map::{Cut, KeyClock, KeyMap, KeyRecord, KeyTable},
    records,
};

use super::{BLOCK, Binding, Enqueue, Queue, modules, whole};

modules! {
    FIND(FindParams, KeyClock, KeyTable, KeyRecord) = [KEY_MAP, TALLIES, FIND_KEYS],
    RUNS(KeyRunsParams, KeyClock, KeyTable, KeyRecord) = [FLOATS, INITIAL, KEY_MAP, TALLIES, KEY_RUNS],
    SWEEP(SweepParams, KeyClock, KeyTable, KeyRecord) = [KEY_MAP, TALLIES, KEY_SWEEP],
    EVICT(EvictParams, KeyClock, KeyTable, KeyRecord, Cut) = [KEY_MAP, TALLIES, EVICT_KEYS],
}

records! {
    /// The numbers of a [`KeyMap`].
    pub struct MapView {
        first_row: Row,
        rows: u32,
        last_cell: u32,
        salt: u32,
        padding: u32,
        more_padding: u64,
    }

    pub struct FindParams {
        map: MapView,
        padding: Key,
        has_padding: u32,
        id_count: u32,
        takes_rows: u32,
        unused: u32,
    }

    pub struct KeyRunsParams {
        map: MapView,
        id_count: u32,
        first_group: u32,
        end_group: u32,
        first_table: u32,
        counts_idle: u32,
        filling: u32,
        encoding: u32,
        width: u32,
        words: u32,
        state_words: u32,
        /// The page's first slot.
        first_slot: u32,
        page_rows: u32,
        /// In words, as are the pitches.
        state_start: u32,
        pitch: u32,
        state_pitch: u32,
        padding: u32,
    }

    pub struct SweepParams {
        map: MapView,
        /// The records, or for `hold_keys` the positions.
        first: u32,
        end: u32,
        pool_counters: u32,
        waiting_counters: u32,
    }

    pub struct EvictParams {
        map: MapView,
        table_count: u32,
        first_digit: u32,
        last_digit: u32,
        digit: u32,
        /// Whether it works on the evictions and the shortlist, or else on the horizons and all the records.
        is_eviction: u32,
        length_counter: u32,
    }
}

impl MapView {
    fn of(map: &KeyMap) -> Self {
        Self { first_row: map.first_row, rows: map.rows(), last_cell: map.cells - 1, salt: map.salt, ..Self::default() }
    }
}

type Bindings<'a> = Vec<(&'static str, Binding<'a>)>;

/// A map's bindings, and `more`.
fn bindings<'a>(map: &'a KeyMap, more: &[(&'static str, &'a hotrow_backend::Buffer)]) -> Result<Bindings<'a>> {
    let own = [
        ("clock", &map.clock),
        ("changed_clock", &map.clock),
        ("tables", &map.table_records),
        ("records", &map.records),
        ("free", &map.free),
        ("index", &map.index),
        ("counters", &map.counters),
        ("cuts", &map.cuts),
        ("shortlist", &map.shortlist),
    ];
    own.iter().chain(more).map(|&(name, buffer)| Ok((name, whole(buffer)?))).collect()
}

impl Enqueue for FindKeys {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let outcomes = queue.launch.scratch(0, if self.takes_rows { 12 * self.ids } else { 4 })?;
        let own =
            [("rows", &self.rows), ("slots", &self.slots), ("verdict_kind", &self.verdict), ("outcomes", &outcomes)];
        let (map, bindings) = (MapView::of(&self.map), bindings(&self.map, &own)?);
        let (padding, has_padding) = (self.padding.unwrap_or_default(), self.padding.is_some().into());
        let params = FindParams {
            map,
            padding,
            has_padding,
            id_count: self.ids as u32,
            takes_rows: self.takes_rows.into(),
            unused: 0,
        };
        queue.threads((FIND, "find_keys"), self.ids, &params, &bindings)?;
        queue.threads((FIND, "settle_keys"), if self.takes_rows { self.ids } else { 0 }, &params, &bindings)
    }
}

fn on_runs<'a>(map: &'a KeyMap, index: &'a BatchIndex, groups: Range<usize>) -> Result<(KeyRunsParams, Bindings<'a>)> {
    let params = KeyRunsParams {
        map: MapView::of(map),
        id_count: index.ids as u32,
        first_group: groups.start as u32,
        end_group: groups.end as u32,
        first_table: map.first_table,
        ..KeyRunsParams::default()
    };
    let own = [("verdict_kind", &index.verdict), ("group_runs", &index.group_runs), ("runs", &index.runs)];
    Ok((params, bindings(map, &own)?))
}

impl Enqueue for FillKeys {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let (params, shared) = on_runs(&self.map, &self.index, self.group..self.group + 1)?;
        let format = self.slots.main.format;
        for (first_slot, page) in self.slots.pages() {
            let params = KeyRunsParams {
                filling: self.filling as u32,
                encoding: format.encoding as u32,
                width: format.width,
                words: format.words(),
                state_words: format.state,
                first_slot: first_slot as u32,
                page_rows: page.rows as u32,
                state_start: page.state_start as u32,
                pitch: page.pitch as u32,
                state_pitch: page.state_pitch as u32,
                ..params
            };
            let bindings = [&shared[..], &[("page", whole(&page.buffer)?)]].concat();
            queue.threads((RUNS, "fill_keys"), self.index.ids, &params, &bindings)?;
        }
        Ok(())
    }
}

impl Enqueue for NameRuns {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let (params, mut bindings) = on_runs(&self.map, &self.index, 0..self.layout.groups)?;
        bindings.push(("named", whole(&self.named)?));
        queue.threads((RUNS, "name_runs"), self.index.ids + 1, &params, &bindings)
    }
}

impl Enqueue for TrainKeys {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let ids = if self.index.may_have_rows() { self.index.ids } else { 0 };
        let (params, bindings) = on_runs(&self.map, &self.index, self.first_group()..self.layout.groups)?;
        let params = KeyRunsParams { id_count: ids as u32, counts_idle: self.counts_idle.into(), ..params };
        queue.threads((RUNS, "train_keys"), ids, &params, &bindings)?;
        queue.threads((RUNS, "advance_clock"), 1, &params, &bindings)
    }
}

fn sweep_params(map: &KeyMap) -> SweepParams {
    let waiting_counters = KeyMap::pool_counters(map.waiting_pool());
    SweepParams { map: MapView::of(map), end: map.record_count(), waiting_counters, ..SweepParams::default() }
}

impl Enqueue for CountKeys {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let params = sweep_params(&self.map);
        queue.threads((SWEEP, "count_keys"), params.end as usize, &params, &bindings(&self.map, &[])?)
    }
}

impl Enqueue for HoldKeys {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let Self { map, index } = self;
        let params = SweepParams { end: index.ids as u32, ..sweep_params(map) };
        queue.threads((SWEEP, "hold_keys"), index.ids, &params, &bindings(map, &[("rows", &index.rows)])?)
    }
}

impl Enqueue for SweepKeys {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let (map, params, bindings) = (&self.map, sweep_params(&self.map), bindings(&self.map, &[])?);
        // The pool without rows comes first, since the others move keys into it.
        for (pool, &[first, end]) in map.pools.array_windows().enumerate().rev() {
            let params = SweepParams { first, end, pool_counters: KeyMap::pool_counters(pool), ..params };
            queue.threads((SWEEP, "free_keys"), (end - first) as usize, &params, &bindings)?;
        }
        queue.clear(&map.index, 4 * map.cells as usize)?;
        queue.threads((SWEEP, "index_keys"), params.end as usize, &params, &bindings)
    }
}

impl Enqueue for EvictKeys {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let (map, bindings) = (&self.map, bindings(&self.map, &[])?);
        let (tables, rows) = (map.tables.len(), map.rows() as usize);
        let (view, length_counter) = (MapView::of(map), map.length_counter());
        let params = EvictParams { map: view, table_count: tables as u32, length_counter, ..EvictParams::default() };
        let entries = rows.min(Self::MOST_SHORTLIST_THREADS);
        for (digits, is_eviction) in self.digits().into_iter().zip([false, true]) {
            let (first_digit, last_digit) = digits.clone().into_inner();
            let params = EvictParams { first_digit, last_digit, is_eviction: is_eviction.into(), ..params };
            let (last_stage, keys) = if is_eviction { ("evict_keys", entries) } else { ("shortlist_keys", rows) };
            queue.clear(&map.clock, size_of::<u32>())?;
            if !is_eviction {
                queue.threads((EVICT, "count_shortlist"), entries, &params, &bindings)?;
                queue.threads((EVICT, "check_shortlist"), tables, &params, &bindings)?;
            }
            queue.threads((EVICT, "open_cuts"), tables, &params, &bindings)?;
            for params in digits.map(|digit| EvictParams { digit, ..params }) {
                queue.threads((EVICT, "count_ranks"), keys, &params, &bindings)?;
                queue.threads((EVICT, "choose_digit"), BLOCK * tables, &params, &bindings)?;
            }
            queue.threads((EVICT, last_stage), keys, &params, &bindings)?;
        }
        Ok(())
    }
}
