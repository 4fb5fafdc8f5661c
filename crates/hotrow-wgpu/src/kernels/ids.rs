//! Launches the kernels that check a batch's ids and sort them into runs: `check_ids.wgsl` and `group_ids.wgsl`.

use hotrow_backend::{
    Buffer, Result, Row,
    kernel::{CheckIds, GroupIds, Locate},
    records, sort,
};

use super::{Binding, Enqueue, Queue, fault_of, modules, whole};
use crate::module::Module;

modules! {
    CHECK(CheckParams) = [CHECK_IDS],
    GROUP(GroupParams; TILE, DIGIT_BITS) = [THREADS_BLOCK, GROUP_IDS, RANKS_BLOCK],
    GROUP_IN_WAVES(GroupParams; TILE, DIGIT_BITS, FEWEST_LANES) = [THREADS_WAVE, GROUP_IDS, RANKS_WAVE],
}

/// Threads that fill a large GPU. With more ids than this, each checks several.
const CHECK_THREADS: usize = 1 << 18;
const MOST_CHECKS_A_THREAD: usize = 16;

/// Items that one block sorts.
pub const TILE: usize = 1024;
/// The most bits that one pass sorts by. Each thread of a block looks after one digit.
pub const DIGIT_BITS: u32 = 7;
/// The fewest lanes of a wave for which `ranks_wave.wgsl` has room.
const FEWEST_LANES: u32 = 8;

records! {
    pub struct CheckParams {
        end_row: Row,
        id_count: u32,
        bags: u32,
        feature_count: u32,
        usual_samples: u32,
        wide_ids: u32,
        wide_offsets: u32,
        mean: u32,
        sequence: u32,
        skips_bad_ids: u32,
        with_rows: u32,
        has_offsets: u32,
        weights_start: u32,
        allows_padding: u32,
        bags_per_id: f32,
    }

    pub struct GroupParams {
        id_count: u32,
        tiles: u32,
        source: u32,
        shift: u32,
        bits: u32,
        groups: u32,
        wide_rows: u32,
        weights_start: u32,
    }
}

/// An entry point of `group_ids.wgsl`, in the module that suits the device.
pub(super) fn sorting(queue: &Queue<'_, '_>, entry: &'static str) -> (Module, &'static str) {
    let lanes = &queue.backend.wave_lanes;
    (if *lanes.start() >= FEWEST_LANES && *lanes.end() <= 64 { GROUP_IN_WAVES } else { GROUP }, entry)
}

impl Enqueue for CheckIds {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let (layout, index) = (&self.layout, &self.index);
        let bags = index.shape.bags;
        let params = CheckParams {
            end_row: layout.end_row,
            id_count: index.ids as u32,
            bags: bags as u32,
            feature_count: index.shape.features.len() as u32,
            usual_samples: index.shape.usual_samples(),
            wide_ids: self.ids.wide.into(),
            wide_offsets: self.offsets.as_ref().is_some_and(|offsets| offsets.wide).into(),
            mean: layout.mean.into(),
            sequence: layout.sequence.into(),
            skips_bad_ids: layout.skips_bad_ids.into(),
            with_rows: self.with_rows.into(),
            has_offsets: self.offsets.is_some().into(),
            weights_start: index.weights_start(),
            allows_padding: layout.allows_padding.into(),
            bags_per_id: index.bags_per_id(),
        };
        let (offsets, offset_count) =
            self.offsets.as_ref().map_or((&self.ids, index.ids), |offsets| (offsets, bags + 1));
        let bindings = [
            ("ids", queue.at_least(&self.ids.buffer, index.ids * self.ids.bytes())?),
            ("offsets", queue.at_least(&offsets.buffer, offset_count * offsets.bytes())?),
            ("features", whole(&index.features)?),
            ("progress", whole(&layout.progress)?),
            ("verdict", whole(&index.verdict)?),
            ("fault", fault_of(&self.report)?),
            ("own_offsets", whole(&index.offsets)?),
            ("slots", whole(&index.slots)?),
            ("rows", whole(&index.rows)?),
            ("terms", whole(&index.terms)?),
        ];
        let items = index.ids.max(bags + 1);
        queue.threads(
            (CHECK, "check_ids"),
            items.min(CHECK_THREADS).max(items / MOST_CHECKS_A_THREAD),
            &params,
            &bindings,
        )?;
        if let Some(weights) = &self.weights {
            let bindings = [("weights", queue.at_least(weights, 4 * index.ids)?), ("slots", whole(&index.slots)?)];
            queue.threads((CHECK, "copy_weights"), index.ids, &params, &bindings)?;
        }
        queue.threads((CHECK, "report_ids"), 1, &params, &bindings)
    }
}

/// A radix sort, with the two sets of buffers that its passes go back and forth between. It uses scratch buffers 0 to
/// 4.
pub(super) struct Sorter {
    words: [Buffer; 2],
    positions: [Buffer; 2],
    counts: Buffer,
    totals: Buffer,
    params: GroupParams,
}

impl Sorter {
    /// The last pass will write `sorted_positions`.
    pub fn new(queue: &mut Queue<'_, '_>, items: usize, sorted_positions: Buffer) -> Result<Self> {
        let tiles = items.div_ceil(TILE);
        let mut scratch = |number, words: usize| queue.launch.scratch(number, 4 * words);
        Ok(Self {
            words: [scratch(0, items)?, scratch(1, items)?],
            positions: [sorted_positions, scratch(2, items)?],
            counts: scratch(3, tiles << DIGIT_BITS)?,
            totals: scratch(4, 1 << DIGIT_BITS)?,
            params: GroupParams { id_count: items as u32, tiles: tiles as u32, ..GroupParams::default() },
        })
    }

    /// The buffers that hold the words and positions when `passes_left` passes remain.
    pub fn side(&self, passes_left: usize) -> (&Buffer, &Buffer) {
        (&self.words[passes_left % 2], &self.positions[passes_left % 2])
    }

    fn bindings<'a>(&'a self, passes_left: usize, rows: &'a Buffer) -> Result<[(&'static str, Binding<'a>); 7]> {
        let (this, next) = (self.side(passes_left), self.side(passes_left + 1));
        Ok([
            ("rows", whole(rows)?),
            ("words", whole(this.0)?),
            ("positions", whole(this.1)?),
            ("next_words", whole(next.0)?),
            ("next_positions", whole(next.1)?),
            ("counts", whole(&self.counts)?),
            ("totals", whole(&self.totals)?),
        ])
    }

    pub fn sort(&self, queue: &Queue<'_, '_>, passes: &[sort::Pass], rows: &Buffer) -> Result<()> {
        let tiles = self.params.tiles as usize;
        for (done, &sort::Pass { source, shift, bits }) in passes.iter().enumerate() {
            let params = GroupParams { source, shift, bits, ..self.params };
            let bindings = self.bindings(passes.len() - done, rows)?;
            queue.blocks(sorting(queue, "count_digits"), tiles, &params, &bindings)?;
            queue.blocks(sorting(queue, "scan_counts"), 1 << bits, &params, &bindings)?;
            queue.blocks(sorting(queue, "scatter_digits"), tiles, &params, &bindings)?;
        }
        Ok(())
    }
}

impl Enqueue for GroupIds {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let GroupIds { layout, index } = self;
        let sorter = Sorter::new(queue, index.ids, index.positions.clone())?;
        sorter.sort(queue, &sort::passes(layout.end_row.0, DIGIT_BITS), &index.rows)?;
        let runs = [
            ("slots", whole(&index.slots)?),
            ("terms", whole(&index.terms)?),
            ("sorted_terms", whole(&index.sorted_terms)?),
            ("run_of", whole(&index.run_of)?),
            ("runs", whole(&index.runs)?),
            ("group_rows", whole(&layout.group_rows)?),
            ("group_runs", whole(&index.group_runs)?),
            ("verdict_kind", whole(&index.verdict)?),
        ];
        let bindings = [&sorter.bindings(0, &index.rows)?[..], &runs].concat();
        let wide_rows = (layout.end_row.0 > u64::from(u32::MAX)).into();
        let params = GroupParams {
            groups: layout.groups as u32,
            wide_rows,
            weights_start: index.weights_start(),
            ..sorter.params
        };
        let tiles = params.tiles as usize;
        queue.blocks(sorting(queue, "count_runs"), tiles, &params, &bindings)?;
        queue.blocks(sorting(queue, "scan_counts"), 1, &params, &bindings)?;
        queue.blocks(sorting(queue, "write_runs"), tiles, &params, &bindings)?;
        queue.threads(sorting(queue, "find_groups"), index.ids, &params, &bindings)
    }
}

impl Enqueue for Locate {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let Locate { index, .. } = self;
        let bindings = [
            ("slots", whole(&index.slots)?),
            ("positions", whole(&index.positions)?),
            ("run_of", whole(&index.run_of)?),
            ("runs", whole(&index.runs)?),
        ];
        let params = GroupParams { id_count: index.ids as u32, ..GroupParams::default() };
        queue.threads(sorting(queue, "locate"), index.ids, &params, &bindings)
    }
}
