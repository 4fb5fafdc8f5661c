//! The kernels that fit and apply histogram-binning calibration.

use super::{Accesses, Description, Integers, Report, holds};
use crate::{
    Buffer, Error, Format, Result, error,
    records::{Bin, Binning},
};

/// Each logit's segment. It is one more than the logit's value if it has exactly one, in range, and otherwise 0.
#[derive(Clone)]
pub struct Segments {
    /// The values, logit after logit.
    pub values: Integers,
    /// How many values there are.
    pub value_count: usize,
    /// How many values each logit has, if not one.
    pub lengths: Option<Integers>,
}

/// Logits, and all that decides their bins.
#[derive(Clone)]
pub struct Logits {
    /// The logits.
    pub buffer: Buffer,
    /// The logits' type.
    pub format: Format,
    /// How many logits there are.
    pub count: usize,
    /// The logits' segments, if they are not all in segment 0.
    pub segments: Option<Segments>,
    /// The bins.
    pub binning: Binning,
    /// The bins' edges, and then any guide.
    pub edges: Buffer,
    /// Where bad input is reported.
    pub report: Report,
}

impl Binning {
    /// The bins of all segments.
    pub fn all_bins(&self) -> usize {
        self.bins as usize * (self.segments as usize + 1)
    }

    /// The words of the edges and the guide.
    pub fn edge_words(&self) -> usize {
        (self.bins - 1 + self.intervals) as usize
    }
}

impl Logits {
    fn accesses(&self) -> Accesses {
        let segments = self.segments.iter().flat_map(|segments| segments.lengths.iter().chain([&segments.values]));
        Accesses::default()
            .reads([&self.buffer, &self.edges])
            .reads(segments.map(|integers| &integers.buffer))
            .writes([&self.report])
    }

    fn check(&self) -> Result<()> {
        holds::<u8>("logits", &self.buffer, self.count * self.format.bytes())?;
        holds::<u32>("edges", &self.edges, self.binning.edge_words())?;
        let Some(Segments { values, value_count, lengths }) = &self.segments else { return Ok(()) };
        values.check("segment values", if lengths.is_some() { *value_count } else { self.count })?;
        lengths.iter().try_for_each(|lengths| lengths.check("segment lengths", self.count))
    }
}

/// Adds examples to their bins, unless any example or segment length is bad.
#[derive(Clone)]
pub struct CountBins {
    /// The examples' logits.
    pub logits: Logits,
    /// The examples' labels, as `f32`.
    pub labels: Buffer,
    /// The [`Bin`]s.
    pub bins: Buffer,
    /// Scratch: one [`crate::records::Verdict`].
    pub verdict: Buffer,
}

impl Description for CountBins {
    fn is_empty(&self) -> bool {
        self.logits.count == 0
    }

    fn check(&self) -> Result<()> {
        self.logits.check()?;
        holds::<f32>("labels", &self.labels, self.logits.count)?;
        holds::<Bin>("bins", &self.bins, self.logits.binning.all_bins())
    }

    fn accesses(&self) -> Accesses {
        self.logits.accesses().reads([&self.labels]).writes([&self.bins, &self.verdict])
    }
}

/// Turns counts into rates ahead of time, so that [`Calibrate`] need not divide.
#[derive(Clone)]
pub struct PrepareBins {
    /// How many bins there are.
    pub count: u32,
    /// The share of a bin in a prediction.
    pub bin_weight: f64,
    /// The [`Bin`]s.
    pub bins: Buffer,
    /// Gets `bin_weight` times each bin's share of positives as an `f32`, or -1 if it is not in use.
    pub rates: Buffer,
}

impl Description for PrepareBins {
    fn is_empty(&self) -> bool {
        self.count == 0
    }

    fn check(&self) -> Result<()> {
        holds::<Bin>("bins", &self.bins, self.count as usize)?;
        holds::<f32>("rates", &self.rates, self.count as usize)
    }

    fn accesses(&self) -> Accesses {
        Accesses::default().reads([&self.bins]).writes([&self.rates])
    }
}

/// A caller's own `f64` counts, where kernels can read them. wgpu has no `f64`, and is never given any.
#[derive(Clone)]
pub struct OwnCounts {
    /// Each bin's examples.
    pub examples: Buffer,
    /// Each bin's positives.
    pub positives: Buffer,
    /// How a bin's counts become its rate.
    pub rule: RateRule,
}

impl OwnCounts {
    /// The error of a backend that is given arrays that it cannot read.
    pub fn refusal() -> Error {
        error!(InvalidInput, "this backend needs the host to read a caller's counts or boundaries first")
    }

    fn check(&self, bins: usize) -> Result<()> {
        holds::<f64>("examples", &self.examples, bins)?;
        holds::<f64>("positives", &self.positives, bins)
    }
}

/// How a caller's own counts become what [`PrepareBins`] writes.
#[derive(Clone, Copy)]
pub struct RateRule {
    /// A bin is in use if it has more examples than this.
    pub in_use_above: f64,
    /// The share of a bin in a prediction.
    pub bin_weight: f64,
}

impl RateRule {
    #[inline(always)]
    fn is_count(count: f64) -> bool {
        (0.0..=f64::MAX).contains(&count)
    }

    /// Writes the rate of each pair of examples and positives. Returns the index and value of the first bad count.
    #[inline(always)]
    pub fn apply(self, counts: impl Iterator<Item = (f64, f64)> + Clone, rates: &mut [f32]) -> Option<(usize, f64)> {
        // A loop that could stop early would not be vectorized.
        let mut are_sound = true;
        for (rate, (examples, positives)) in rates.iter_mut().zip(counts.clone()) {
            let is_sound = Self::is_count(examples) & Self::is_count(positives);
            let used = (positives / examples * self.bin_weight) as f32;
            *rate = if is_sound & (examples > self.in_use_above) { used } else { -1.0 };
            are_sound &= is_sound;
        }
        let mut each =
            counts.enumerate().flat_map(|(index, (examples, positives))| [(index, examples), (index, positives)]);
        if are_sound { None } else { each.find(|&(_, count)| !Self::is_count(count)) }
    }
}

/// Makes rates from a caller's own counts and, on CUDA and HIP, edges from its boundaries.
#[derive(Clone)]
pub struct ReadBins {
    /// The bins.
    pub binning: Binning,
    /// The bins' counts.
    pub counts: OwnCounts,
    /// Gets each bin's rate, as [`PrepareBins::rates`] does.
    pub rates: Buffer,
    /// The probabilities between the bins, or nothing if `edges` is already filled.
    pub boundaries: Option<Buffer>,
    /// Gets the edges that `boundaries` make, and then their guide.
    pub edges: Buffer,
    /// Where bad input is reported.
    pub report: Report,
}

impl Description for ReadBins {
    fn is_empty(&self) -> bool {
        false
    }

    fn check(&self) -> Result<()> {
        let (bins, edges) = (self.binning.all_bins(), self.binning.bins as usize - 1);
        self.counts.check(bins)?;
        holds::<f32>("rates", &self.rates, bins)?;
        holds::<u32>("edges", &self.edges, self.binning.edge_words())?;
        self.boundaries.iter().try_for_each(|boundaries| holds::<f64>("boundaries", boundaries, edges))
    }

    fn accesses(&self) -> Accesses {
        Accesses::default()
            .reads([&self.counts.examples, &self.counts.positives])
            .reads(&self.boundaries)
            .writes([&self.rates, &self.edges])
            .writes([&self.report])
    }
}

/// Where [`Calibrate`] finds a bin's rate.
#[derive(Clone)]
pub enum Rates {
    /// What [`PrepareBins`] or [`ReadBins`] wrote.
    Prepared(Buffer),
    /// A caller's own arrays, as for [`ReadBins`]. wgpu does not take these. The CPU reads just the bins that a logit falls in.
    Own {
        /// The bins' counts.
        counts: OwnCounts,
        /// The probabilities between the bins, in place of the logits' edges. The CPU does not take these.
        boundaries: Option<Buffer>,
    },
}

impl Rates {
    /// The prepared rates, which are all that wgpu takes.
    pub fn prepared(&self) -> Result<&Buffer> {
        if let Self::Prepared(rates) = self { Ok(rates) } else { Err(OwnCounts::refusal()) }
    }
}

/// Blends each probability with the rate of its bin. NaN gives NaN, and the first bin of its segment.
#[derive(Clone)]
pub struct Calibrate {
    /// The logits.
    pub logits: Logits,
    /// The bins' rates.
    pub rates: Rates,
    /// The share of the probability in the blend.
    pub raw_weight: f32,
    /// Gets the predictions, in the logits' format.
    pub predictions: Buffer,
    /// Gets the bins, as `i64`.
    pub bin_ids: Option<Buffer>,
}

impl Description for Calibrate {
    fn is_empty(&self) -> bool {
        self.logits.count == 0
    }

    fn check(&self) -> Result<()> {
        let Logits { count, format, .. } = self.logits;
        self.logits.check()?;
        match &self.rates {
            Rates::Prepared(rates) => holds::<f32>("rates", rates, self.logits.binning.all_bins())?,
            Rates::Own { counts, boundaries } => {
                counts.check(self.logits.binning.all_bins())?;
                let edges = self.logits.binning.bins as usize - 1;
                boundaries.iter().try_for_each(|boundaries| holds::<f64>("boundaries", boundaries, edges))?;
            }
        }
        // Kernels write whole pairs.
        let count = count.next_multiple_of(2);
        holds::<u8>("predictions", &self.predictions, count * format.bytes())?;
        self.bin_ids.iter().try_for_each(|bin_ids| holds::<i64>("bin_ids", bin_ids, count))
    }

    fn accesses(&self) -> Accesses {
        let accesses = self.logits.accesses().writes([&self.predictions]).writes(&self.bin_ids);
        match &self.rates {
            Rates::Prepared(rates) => accesses.reads([rates]),
            Rates::Own { counts, boundaries } => {
                accesses.reads([&counts.examples, &counts.positives]).reads(boundaries)
            }
        }
    }
}
