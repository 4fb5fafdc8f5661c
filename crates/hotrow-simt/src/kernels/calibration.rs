//! Launches calibration's kernels: `calibration.cu` and `read_bins.cu`.

use hotrow_backend::{
    Buffer, Result,
    kernel::{Calibrate, CountBins, Logits, OwnCounts, PrepareBins, Rates, ReadBins, Segments},
    records,
    records::{Bin, Binning, Fault, Verdict},
};

use super::{BLOCK, ConstPtr, Enqueue, MutPtr, Queue, fault_of, modules, pointer, pointer_or_null};

/// With segment lengths, each block adds up the totals of all the blocks before it, so there must not be many.
const MOST_BLOCK_RANGES: usize = 4096;
/// The logits of a tile that one thread takes in a large batch. Many keep a busy device's loads in flight.
const MANY_ITEMS: u32 = 4;
/// The logits that one thread takes in a batch that would not fill the device, which more threads finish sooner.
const FEW_ITEMS: u32 = 2;

/// In a batch of up to this many logits, each block sums the lengths before it by itself.
const MOST_LENGTHS_A_BLOCK: usize = 8192;

records! {
    pub struct OwnArrays {
        examples: ConstPtr<f64>,
        positives: ConstPtr<f64>,
        boundaries: ConstPtr<f64>,
        in_use_above: f64,
        bin_weight: f64,
    }

    pub struct CalibrationParams {
        own: OwnArrays,
        logits: ConstPtr<()>,
        values: ConstPtr<()>,
        lengths: ConstPtr<()>,
        labels: ConstPtr<f32>,
        edges: ConstPtr<f32>,
        totals: MutPtr<u32>,
        packed_lengths: MutPtr<u32>,
        bins: MutPtr<Bin>,
        rates: MutPtr<f32>,
        predictions: MutPtr<()>,
        bin_ids: MutPtr<i64>,
        verdict: MutPtr<Verdict>,
        fault: MutPtr<Fault>,
        bin_weight: f64,
        binning: Binning,
        raw_weight: f32,
        count: u32,
        /// The logits that one block takes: a whole number of tiles.
        block_range: u32,
        format: u32,
        value_count: u32,
        wide_values: u32,
        wide_lengths: u32,
        padding: u32,
    }

    pub struct ReadParams {
        own: OwnArrays,
        rates: MutPtr<f32>,
        edges: MutPtr<f32>,
        fault: MutPtr<Fault>,
        binning: Binning,
        count: u32,
        padding: u32,
    }
}

modules! {
    CALIBRATION(CalibrationParams) for [ITEMS, OWN] in [[FEW_ITEMS, 0, 0], [MANY_ITEMS, 0, 0], [MANY_ITEMS, 1, 0]],
    READ_BINS(ReadParams),
}

impl OwnArrays {
    fn of(counts: &OwnCounts, boundaries: Option<&Buffer>) -> Result<Self> {
        Ok(Self {
            examples: pointer(&counts.examples)?,
            positives: pointer(&counts.positives)?,
            boundaries: pointer_or_null(boundaries)?,
            in_use_above: counts.rule.in_use_above,
            bin_weight: counts.rule.bin_weight,
        })
    }

    fn is_given(&self) -> bool {
        !self.examples.is_null()
    }
}

/// How the launches over a batch's logits share them out.
#[derive(Clone, Copy)]
struct Tiling {
    items: u32,
    blocks: usize,
}

impl Tiling {
    fn launch(self, queue: &Queue<'_, '_>, name: &'static str, params: &CalibrationParams) -> Result<()> {
        queue.variant_blocks(name, [self.items, params.own.is_given().into(), 0], self.blocks, params)
    }
}

/// Sums any lengths, and returns the parameters and tiling of a launch over the logits.
fn begin(queue: &mut Queue<'_, '_>, logits: &Logits) -> Result<(CalibrationParams, Tiling)> {
    let multiprocessors = queue.backend.context.driver.properties().multiprocessors;
    let items = if logits.count < multiprocessors * BLOCK * MANY_ITEMS as usize { FEW_ITEMS } else { MANY_ITEMS };
    let tile = BLOCK * items as usize;
    let mut params = CalibrationParams {
        logits: pointer(&logits.buffer)?,
        edges: pointer(&logits.edges)?,
        fault: fault_of(&logits.report)?,
        binning: logits.binning,
        count: logits.count as u32,
        block_range: tile as u32,
        format: logits.format as u32,
        ..CalibrationParams::default()
    };
    let blocks = |params: &CalibrationParams| params.count.div_ceil(params.block_range) as usize;
    if let Some(Segments { values, value_count, lengths }) = &logits.segments {
        (params.values, params.wide_values) = (pointer(&values.buffer)?, values.wide.into());
        if let Some(lengths) = lengths {
            (params.lengths, params.wide_lengths) = (pointer(&lengths.buffer)?, lengths.wide.into());
            params.value_count = *value_count as u32;
        }
        if lengths.is_some() && logits.count > MOST_LENGTHS_A_BLOCK {
            params.block_range = logits.count.div_ceil(MOST_BLOCK_RANGES).next_multiple_of(tile) as u32;
            params.totals = queue.scratch(0, MOST_BLOCK_RANGES)?;
            params.packed_lengths = queue.scratch(1, logits.count.div_ceil(tile) * BLOCK)?;
            // No block needs the last total.
            Tiling { items, blocks: blocks(&params) - 1 }.launch(queue, "sum_lengths", &params)?;
        }
    }
    Ok((params, Tiling { items, blocks: blocks(&params) }))
}

impl Enqueue for CountBins {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let (params, tiling) = begin(queue, &self.logits)?;
        let params = CalibrationParams {
            labels: pointer(&self.labels)?,
            bins: pointer(&self.bins)?,
            verdict: pointer(&self.verdict)?,
            ..params
        };
        tiling.launch(queue, "check_examples", &params)?;
        Tiling { blocks: 1, ..tiling }.launch(queue, "report_examples", &params)?;
        tiling.launch(queue, "count_bins", &params)
    }
}

impl Enqueue for PrepareBins {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let (bins, rates, PrepareBins { count, bin_weight, .. }) = (pointer(&self.bins)?, pointer(&self.rates)?, self);
        let params = CalibrationParams { bins, rates, count: *count, bin_weight: *bin_weight, ..Default::default() };
        Tiling { items: FEW_ITEMS, blocks: queue.blocks_for(self.count as usize) }.launch(
            queue,
            "prepare_bins",
            &params,
        )
    }
}

impl Enqueue for ReadBins {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let params = ReadParams {
            own: OwnArrays::of(&self.counts, self.boundaries.as_ref())?,
            rates: pointer(&self.rates)?,
            edges: pointer(&self.edges)?,
            fault: fault_of(&self.report)?,
            binning: self.binning,
            count: self.binning.all_bins() as u32,
            padding: 0,
        };
        queue.threads("read_bins", params.count as usize, &params)?;
        let intervals = if self.boundaries.is_some() { self.binning.intervals } else { 0 };
        queue.threads("guide_to_edges", intervals as usize, &params)
    }
}

impl Enqueue for Calibrate {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let (mut params, mut tiling) = begin(queue, &self.logits)?;
        match &self.rates {
            Rates::Prepared(rates) => params.rates = pointer(rates)?,
            Rates::Own { counts, boundaries } => {
                params.own = OwnArrays::of(counts, boundaries.as_ref())?;
                tiling.blocks = tiling.blocks.max(queue.blocks_for(self.logits.binning.all_bins()));
            }
        }
        let params = CalibrationParams {
            predictions: pointer(&self.predictions)?,
            bin_ids: pointer_or_null(self.bin_ids.as_ref())?,
            raw_weight: self.raw_weight,
            ..params
        };
        tiling.launch(queue, if self.logits.segments.is_some() { "calibrate_segments" } else { "calibrate" }, &params)
    }
}
