//! Calibration with counts and boundaries that are the caller's own `f64` arrays, and may change between calls.

use std::collections::VecDeque;

use hotrow_backend::{
    Buffer, Stream,
    kernel::{OwnCounts, RateRule, Rates, ReadBins, Report},
    records::{BAD_BOUNDARY, BAD_COUNT, Binning, Fault},
};

use super::{
    Logits, blend,
    builder::{Settings, describe_boundary},
    edges::{self, Spacing},
};
use crate::{
    BackendKind, Device, Error, Float, Result, Tensor, error,
    fault::Source,
    heap::{self, zeroed},
};

/// Solving for edges takes far longer than a call, so the edges of this many settings are cached.
const REMEMBERED: usize = 64;

/// For up to this many logits, a GPU takes less time to divide the counts for each than to launch a pass over the bins.
const MOST_UNPREPARED_LOGITS: usize = 1 << 20;
/// For up to this many logits, a GPU takes less time to search the boundaries in `f64` than to turn them into edges.
const MOST_LOGITS_WITHOUT_EDGES: usize = 1 << 15;

/// An array of `f64`.
#[derive(Clone)]
pub enum Doubles<'a> {
    /// In host memory, for the host to read.
    Host(&'a [f64]),
    /// As bits, for a kernel to read. The CPU takes counts in this way. CUDA and HIP take boundaries too, since copying
    /// them to the host would wait, and a cached copy could be stale.
    Device(Tensor<i64>),
}

impl Doubles<'_> {
    fn len(&self) -> usize {
        match self {
            Self::Host(values) => values.len(),
            Self::Device(bits) => bits.storage.len,
        }
    }
}

/// The bins of one segment.
pub enum Bins<'a> {
    /// This many bins of equal width, from one probability to another.
    Even(usize, [f64; 2]),
    /// The bins between these boundaries, and one at each end.
    Between(Doubles<'a>),
}

/// One call's settings, as in [`crate::CalibratorBuilder`], and counts. There may be more positives than examples.
#[expect(missing_docs)]
pub struct Arrays<'a> {
    pub bins: Bins<'a>,
    pub segments: usize,
    pub positive_weight: f64,
    pub in_use_above: u64,
    pub bin_weight: f64,
    pub examples: Doubles<'a>,
    pub positives: Doubles<'a>,
}

impl Arrays<'_> {
    /// Checks all but the boundaries that are on the device, which a kernel checks.
    fn checked_settings(&self) -> Result<Settings> {
        let (bins, spacing) = match &self.bins {
            &Bins::Even(bins, [lower, upper]) => (bins, Spacing::Even { lower, upper }),
            Bins::Between(Doubles::Host(values)) => {
                (values.len() + 1, Spacing::Boundaries(heap::collect(values.iter().copied())?))
            }
            Bins::Between(unseen) => (unseen.len() + 1, Spacing::Even { lower: 0.0, upper: 1.0 }),
        };
        let Self { segments, positive_weight, in_use_above, bin_weight, .. } = *self;
        let settings = Settings { bins, segments, spacing, positive_weight, in_use_above, bin_weight };
        settings.check()?;
        settings.check_lengths(self.examples.len(), self.positives.len())?;
        Ok(settings)
    }
}

/// Calibrates with [`Arrays`], without waiting.
pub struct ArrayCalibrator {
    device: Device,
    source: Source,
    /// The edges that were solved for recent settings, the newest first.
    solved: VecDeque<(Settings, Binning, Tensor<i32>)>,
}

fn describe_count(bin: usize, count: f64) -> String {
    format!("bin {bin} has a count of {count}; its examples and positives must be finite and not negative")
}

fn describe(fault: &Fault) -> Option<Error> {
    let (position, value) = (fault.position as usize, f64::from_bits(fault.value));
    Some(match fault.kind {
        BAD_COUNT => error!(InvalidInput, "calibration: {}", describe_count(position, value)),
        BAD_BOUNDARY => error!(InvalidInput, "calibration: {}", describe_boundary(position, value)),
        _ => error!(InvalidInput, "{}", super::describe(fault)),
    })
}

impl ArrayCalibrator {
    /// A calibrator for tensors on `device`.
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), source: device.0.faults.register(describe), solved: VecDeque::new() }
    }

    /// Writes each logit's prediction and bin. A bad count or boundary on the device makes a bad batch.
    pub fn calibrate<T: Float>(
        &mut self,
        logits: Logits<'_, T>,
        arrays: &Arrays<'_>,
        predictions: &Tensor<T>,
        bin_ids: &Tensor<i64>,
    ) -> Result<()> {
        let settings = arrays.checked_settings()?;
        let predictions = Tensor::result(&self.device, logits.tensor.shape(), Some(predictions))?;
        let (binning, edges, boundaries) = match &arrays.bins {
            Bins::Between(Doubles::Device(boundaries)) => {
                let binning = edges::for_unseen_boundaries(settings.bins, settings.segments, settings.positive_weight);
                let edges = Tensor::unwritten(&self.device, &[binning.edge_words()])?;
                (binning, edges, Some(self.buffer_of(boundaries)?))
            }
            _ => self.solve(&settings).map(|(binning, edges)| (binning, edges, None))?,
        };
        let checked = logits.checked(&self.device, binning, &edges.storage.buffer)?;
        let rule = RateRule { in_use_above: settings.in_use_above as f64, bin_weight: settings.bin_weight };
        let (rates, counts) = match (&arrays.examples, &arrays.positives, &boundaries) {
            (Doubles::Host(examples), Doubles::Host(positives), None) => {
                (Tensor::vector(&self.device, &rates_of(rule, examples, positives)?)?, None)
            }
            (Doubles::Device(examples), Doubles::Device(positives), _) => {
                let counts =
                    OwnCounts { examples: self.buffer_of(examples)?, positives: self.buffer_of(positives)?, rule };
                let count = logits.tensor.storage.len;
                let skips_preparing = match (self.device.backend(), &boundaries) {
                    // With fewer logits than bins, the CPU does less work by reading just the bins that they fall in.
                    (BackendKind::Cpu, _) => boundaries.is_none() && count < binning.all_bins(),
                    (_, None) => (1..=MOST_UNPREPARED_LOGITS).contains(&count),
                    (_, Some(_)) => (1..=MOST_LOGITS_WITHOUT_EDGES).contains(&count),
                };
                if skips_preparing {
                    let inputs = |report| Ok((checked(report), Rates::Own { counts, boundaries }));
                    return blend(&self.source, inputs, rule.bin_weight, &predictions, Some(bin_ids));
                }
                (Tensor::unwritten(&self.device, &[binning.all_bins()])?, Some(counts))
            }
            _ => return Err(error!(InvalidInput, "some of the arrays are on the device, and some on the host")),
        };
        let inputs = |report: Report| {
            let (rates, logits) = (rates.storage.buffer.clone(), checked(report.clone()));
            if let Some(counts) = counts {
                let step =
                    ReadBins { binning, counts, rates: rates.clone(), boundaries, edges: logits.edges.clone(), report };
                self.device.launcher().run(Stream::Compute, step)?;
            }
            Ok((logits, Rates::Prepared(rates)))
        };
        blend(&self.source, inputs, rule.bin_weight, &predictions, Some(bin_ids))
    }

    fn buffer_of(&self, bits: &Tensor<i64>) -> Result<Buffer> {
        bits.storage.buffer_on(&self.device, "an array")
    }

    fn solve(&mut self, settings: &Settings) -> Result<(Binning, Tensor<i32>)> {
        let Settings { bins, segments, ref spacing, positive_weight, .. } = *settings;
        let is_same = |known: &Settings| {
            (known.bins, known.segments, known.positive_weight, &known.spacing)
                == (bins, segments, positive_weight, spacing)
        };
        if let Some((_, binning, edges)) = self.solved.iter().find(|(known, ..)| is_same(known)) {
            return Ok((*binning, edges.clone()));
        }
        let (binning, words) = edges::prepare(spacing, bins, segments, positive_weight)?;
        let edges = Tensor::upload(&self.device, bytemuck::cast_slice(&words), &[words.len()])?;
        self.solved.truncate(REMEMBERED - 1);
        self.solved.push_front((settings.clone(), binning, edges.clone()));
        Ok((binning, edges))
    }
}

fn rates_of(rule: RateRule, examples: &[f64], positives: &[f64]) -> Result<Vec<f32>> {
    let mut rates = zeroed(examples.len())?;
    let found = rule.apply(examples.iter().copied().zip(positives.iter().copied()), &mut rates);
    found.map_or(Ok(rates), |(bin, count)| Err(error!(InvalidInput, "{}", describe_count(bin, count))))
}
