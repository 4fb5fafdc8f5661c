//! Launches the kernels that check a batch's ids and sort them into runs: `check_ids.cu` and `group_ids.cu`.

use hotrow_backend::{
    Result, Row, Slot,
    kernel::{BatchIndex, CheckIds, GroupIds, Locate},
    records,
    records::{Fault, Feature, Progress, Run, Term, Verdict},
    sort,
};

use super::{ConstPtr, Enqueue, MutPtr, Queue, fault_of, modules, pointer, pointer_or_null};

/// Items that one block sorts.
pub const TILE: usize = 2048;
/// In a batch of up to this many tiles, each block counts them all by itself.
const FEW_TILES: usize = 8;
/// The most bits that one pass sorts by. Each thread of a block looks after one digit.
pub const DIGIT_BITS: u32 = 8;

records! {
    pub struct CheckParams {
        ids: ConstPtr<()>,
        offsets: ConstPtr<()>,
        weights: ConstPtr<f32>,
        features: ConstPtr<Feature>,
        verdict: MutPtr<Verdict>,
        fault: MutPtr<Fault>,
        progress: MutPtr<Progress>,
        own_offsets: MutPtr<u32>,
        slots: MutPtr<Slot>,
        rows: MutPtr<Row>,
        terms: MutPtr<Term>,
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
        allows_padding: u32,
        bags_per_id: f32,
        /// Whether `features` are those of one sample, and each has `usual_samples` bags.
        is_lookup: u32,
        /// How many of `rows` a lookup notes.
        noted_rows: u32,
    }

    /// The items of one tile of a sort, and the tiles of the list that it is part of. Each list is sorted by itself.
    #[simt(align = 16)]
    pub struct TileSpan {
        first: u32,
        end: u32,
        first_tile: u32,
        end_tile: u32,
    }

    pub struct GroupParams {
        rows: ConstPtr<Row>,
        words: MutPtr<u32>,
        positions: MutPtr<u32>,
        next_words: MutPtr<u32>,
        next_positions: MutPtr<u32>,
        counts: MutPtr<u32>,
        totals: MutPtr<u32>,
        slots: MutPtr<Slot>,
        terms: ConstPtr<Term>,
        sorted_terms: MutPtr<Term>,
        run_of: MutPtr<u32>,
        runs: MutPtr<Run>,
        group_rows: ConstPtr<Row>,
        group_runs: MutPtr<u32>,
        verdict: ConstPtr<Verdict>,
        spans: ConstPtr<TileSpan>,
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

modules! {
    CHECK_IDS(CheckParams),
    GROUP_IDS(GroupParams; TILE, FEW_TILES, DIGIT_BITS),
}

impl Enqueue for CheckIds {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let (layout, index) = (&self.layout, &self.index);
        let bags = index.shape.bags;
        let params = CheckParams {
            ids: pointer(&self.ids.buffer)?,
            offsets: pointer_or_null(self.offsets.as_ref().map(|offsets| &offsets.buffer))?,
            weights: pointer_or_null(self.weights.as_ref())?,
            features: pointer(&index.features)?,
            progress: pointer(&layout.progress)?,
            verdict: pointer(&index.verdict)?,
            fault: fault_of(&self.report)?,
            own_offsets: pointer(&index.offsets)?,
            slots: pointer(&index.slots)?,
            rows: pointer(&index.rows)?,
            terms: pointer(&index.terms)?,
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
            allows_padding: layout.allows_padding.into(),
            bags_per_id: index.bags_per_id(),
            ..CheckParams::default()
        };
        queue.threads("check_ids", index.ids.max(bags + 1), &params)?;
        queue.threads("report_ids", 1, &params)
    }
}

fn index_params(index: &BatchIndex) -> Result<GroupParams> {
    Ok(GroupParams {
        rows: pointer(&index.rows)?,
        positions: pointer(&index.positions)?,
        slots: pointer(&index.slots)?,
        terms: pointer(&index.terms)?,
        sorted_terms: pointer(&index.sorted_terms)?,
        run_of: pointer(&index.run_of)?,
        runs: pointer(&index.runs)?,
        group_runs: pointer(&index.group_runs)?,
        verdict: pointer(&index.verdict)?,
        id_count: index.ids as u32,
        weights_start: index.weights_start(),
        ..GroupParams::default()
    })
}

impl GroupParams {
    /// Adds scratch buffers 0 to 4 to these parameters, for a sort of `items` in `tiles`.
    pub(super) fn with_room(self, queue: &mut Queue<'_, '_>, items: usize, tiles: usize) -> Result<Self> {
        Ok(Self {
            words: queue.scratch(0, items)?,
            next_words: queue.scratch(1, items)?,
            next_positions: queue.scratch(2, items)?,
            counts: queue.scratch(3, tiles << DIGIT_BITS)?,
            totals: queue.scratch(4, 1 << DIGIT_BITS)?,
            tiles: tiles as u32,
            ..self
        })
    }

    fn swap_sides(&mut self) {
        std::mem::swap(&mut self.words, &mut self.next_words);
        std::mem::swap(&mut self.positions, &mut self.next_positions);
    }

    /// Runs one pass, after which `words` and `positions` are what it wrote.
    pub(super) fn sort(&mut self, queue: &Queue<'_, '_>, pass: sort::Pass, longest_list: usize) -> Result<()> {
        (self.source, self.shift, self.bits) = (pass.source, pass.shift, pass.bits);
        if longest_list > TILE && !(self.spans.is_null() && self.tiles as usize <= FEW_TILES) {
            queue.blocks("count_digits", self.tiles as usize, self)?;
            queue.blocks("scan_counts", 1 << pass.bits, self)?;
        }
        queue.blocks("scatter_digits", self.tiles as usize, self)?;
        self.swap_sides();
        Ok(())
    }
}

impl Enqueue for GroupIds {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let GroupIds { layout, index } = self;
        let tiles = index.ids.div_ceil(TILE);
        let mut params = GroupParams {
            group_rows: pointer(&layout.group_rows)?,
            groups: layout.groups as u32,
            wide_rows: (layout.end_row.0 > u64::from(u32::MAX)).into(),
            ..index_params(index)?.with_room(queue, index.ids, tiles)?
        };
        let passes = sort::passes(layout.end_row.0, DIGIT_BITS);
        // Each pass swaps the sides, and the last must write the index's own `positions`.
        if passes.len() % 2 == 1 {
            params.swap_sides();
        }
        passes.into_iter().try_for_each(|pass| params.sort(queue, pass, index.ids))?;
        if tiles > FEW_TILES {
            queue.blocks("count_runs", tiles, &params)?;
            queue.blocks("scan_counts", 1, &params)?;
        }
        queue.blocks("write_runs", tiles, &params)
    }
}

impl Enqueue for Locate {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let Locate { index, .. } = self;
        queue.threads("locate", index.ids, &index_params(index)?)
    }
}
