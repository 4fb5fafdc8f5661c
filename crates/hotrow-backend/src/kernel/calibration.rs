use super::{Report, Step, holds};
use crate::{Buffer, Result, records::Bin};

/// How a logit finds its bin: `ceil((sigmoid(logit + shift) - lower) / step) - 1`, clamped. NaN goes to bin 0.
#[derive(Clone, Copy, Debug)]
pub struct Binning {
    /// The logarithm of the positive weight.
    pub shift: f64,
    /// The lower edge of bin 0.
    pub lower: f64,
    /// The width of a bin.
    pub step: f64,
    /// How many bins there are.
    pub bins: u32,
}

/// Adds examples to their bins, unless one of them is bad.
#[derive(Clone)]
pub struct CountBins {
    /// The bins' edges.
    pub binning: Binning,
    /// How many examples there are.
    pub count: usize,
    /// Their logits.
    pub logits: Buffer,
    /// Their labels.
    pub labels: Buffer,
    /// The [`Bin`]s.
    pub bins: Buffer,
    /// Scratch: one [`crate::records::Verdict`].
    pub verdict: Buffer,
    /// Where bad input is reported.
    pub report: Report,
}

impl Step for CountBins {
    fn is_empty(&self) -> bool {
        self.count == 0
    }

    fn check(&self) -> Result<()> {
        holds::<f32>("logits", &self.logits, self.count)?;
        holds::<f32>("labels", &self.labels, self.count)?;
        holds::<Bin>("bins", &self.bins, self.binning.bins as usize)
    }
}

/// Turns counts into rates, so that calibrating divides nothing by them.
#[derive(Clone)]
pub struct PrepareBins {
    /// How many bins there are.
    pub count: u32,
    /// The [`Bin`]s.
    pub bins: Buffer,
    /// Gets each bin's share of positives as an `f32`, or -1 if it is not in use.
    pub rates: Buffer,
}

impl Step for PrepareBins {
    fn is_empty(&self) -> bool {
        self.count == 0
    }

    fn check(&self) -> Result<()> {
        holds::<Bin>("bins", &self.bins, self.count as usize)?;
        holds::<f32>("rates", &self.rates, self.count as usize)
    }
}

/// Blends each probability with the rate of its bin.
#[derive(Clone)]
pub struct Calibrate {
    /// The bins' edges.
    pub binning: Binning,
    /// The share of the rate in the blend.
    pub bin_weight: f64,
    /// How many logits there are.
    pub count: usize,
    /// The logits.
    pub logits: Buffer,
    /// What [`PrepareBins`] wrote.
    pub rates: Buffer,
    /// Gets the predictions.
    pub predictions: Buffer,
    /// Gets the bins, as `i64`.
    pub bin_ids: Option<Buffer>,
}

impl Step for Calibrate {
    fn is_empty(&self) -> bool {
        self.count == 0
    }

    fn check(&self) -> Result<()> {
        holds::<f32>("logits", &self.logits, self.count)?;
        holds::<f32>("rates", &self.rates, self.binning.bins as usize)?;
        holds::<f32>("predictions", &self.predictions, self.count)?;
        self.bin_ids.iter().try_for_each(|bin_ids| holds::<i64>("bin_ids", bin_ids, self.count))
    }
}
