use std::fmt;

use hotrow_backend::{
    Buffer, Download, Memory, Stream,
    kernel::{Binning, Calibrate, CountBins, PrepareBins},
    records::{Bin, Fault, Verdict},
};

use crate::{Device, Result, Tensor, error::ensure, fault::Source};

/// Every bin's number is then exact in an `f32`.
const MOST_BINS: usize = 1 << 24;
const MOST_LOGITS: usize = 1 << 31;

/// Histogram binning calibration: moves each predicted probability to the share of positives seen in its bin.
///
/// A logit has the probability `p = sigmoid(logit + ln(positive_weight))`. The bins divide a range evenly, a value on
/// an edge goes to the lower bin, and one outside the range to the nearest. The prediction is
/// `bin_weight * positives / examples + (1 - bin_weight) * p` if the bin is in use, and otherwise `p`.
///
/// ```
/// use hotrow::{Calibrator, Device, Tensor};
///
/// let device = Device::best()?;
/// let mut calibrator = Calibrator::builder(&device, 10).in_use_above(0).bin_weight(1.0).build()?;
/// let logits = Tensor::upload(&device, &[2.0; 4], &[4])?;
/// calibrator.accumulate(&logits, &Tensor::upload(&device, &[1.0, 0.0, 0.0, 0.0], &[4])?)?;
/// assert_eq!(calibrator.apply(&logits)?.read()?, [0.25; 4]);
/// # Ok::<(), hotrow::Error>(())
/// ```
pub struct Calibrator {
    settings: CalibratorBuilder,
    source: Source,
    /// The examples and positives given to [`Self::set_counts`], at full precision.
    loaded: Vec<(f64, f64)>,
    bins: Buffer,
    rates: Buffer,
    verdict: Buffer,
}

/// The settings of a [`Calibrator`].
#[derive(Clone, Debug)]
#[must_use]
pub struct CalibratorBuilder {
    device: Device,
    bins: usize,
    positive_weight: f64,
    range: (f64, f64),
    in_use_above: u64,
    bin_weight: f64,
}

impl CalibratorBuilder {
    /// The share of negatives that training kept. The default is 1.
    pub fn positive_weight(self, positive_weight: f64) -> Self {
        Self { positive_weight, ..self }
    }

    /// The probabilities that the bins divide. The default is 0 to 1.
    pub fn range(self, lower: f64, upper: f64) -> Self {
        Self { range: (lower, upper), ..self }
    }

    /// A bin is in use once it has more examples than this. The default is 20.
    pub fn in_use_above(self, examples: u64) -> Self {
        Self { in_use_above: examples, ..self }
    }

    /// The bin's share of a prediction. The default, 0.9995, keeps the order of predictions within a bin.
    pub fn bin_weight(self, bin_weight: f64) -> Self {
        Self { bin_weight, ..self }
    }

    /// Makes a calibrator with empty bins.
    ///
    /// # Errors
    /// If a setting is out of range.
    pub fn build(self) -> Result<Calibrator> {
        let Self { bins, positive_weight, range: (lower, upper), bin_weight, .. } = self;
        ensure!(bins > 0, InvalidInput, "`bins` must be at least 1");
        ensure!(bins <= MOST_BINS, Limit, "`bins` is {bins}, and the limit is {MOST_BINS}");
        let usable = positive_weight > 0.0 && positive_weight.is_finite();
        ensure!(usable, InvalidInput, "`positive_weight` is {positive_weight}, and must be finite and above 0");
        let ordered = 0.0 <= lower && upper - lower >= 1e-20 && upper <= 1.0;
        ensure!(ordered, InvalidInput, "`range` is {lower} to {upper}, and must rise within 0 to 1");
        ensure!(
            (0.0..=1.0).contains(&bin_weight),
            InvalidInput,
            "`bin_weight` is {bin_weight}, and must be from 0 to 1"
        );

        let allocate = |bytes| self.device.launcher().allocate("a calibrator's bins", bytes, Memory::Device);
        let mut calibrator = Calibrator {
            source: self.device.0.faults.register(describe),
            loaded: Vec::new(),
            bins: allocate(bins * size_of::<Bin>())?,
            rates: allocate(bins * size_of::<f32>())?,
            verdict: allocate(size_of::<Verdict>())?,
            settings: self,
        };
        let zeros = vec![0.0; bins];
        calibrator.set_counts(&zeros, &zeros)?;
        Ok(calibrator)
    }

    fn binning(&self) -> Binning {
        let (lower, upper) = self.range;
        Binning {
            shift: self.positive_weight.ln(),
            lower,
            step: (upper - lower) / self.bins as f64,
            bins: self.bins as u32,
        }
    }
}

fn describe(fault: &Fault) -> String {
    let (logit, label) = (f32::from_bits(fault.value as u32), f32::from_bits((fault.value >> 32) as u32));
    format!(
        "the calibration example at position {} has logit {logit} and label {label}; \
         a logit must be a number and a label 0 or 1, so the batch was not counted",
        fault.position
    )
}

impl Calibrator {
    /// Starts the settings of a calibrator with `bins` bins.
    pub fn builder(device: &Device, bins: usize) -> CalibratorBuilder {
        let device = device.clone();
        CalibratorBuilder {
            device,
            bins,
            positive_weight: 1.0,
            range: (0.0, 1.0),
            in_use_above: 20,
            bin_weight: 0.9995,
        }
    }

    /// Counts a batch of examples into the bins, without waiting. A label is 0 or 1.
    ///
    /// # Errors
    /// If the shapes differ. A NaN logit or another label is returned by the next wait, and its batch is not counted.
    pub fn accumulate(&mut self, logits: &Tensor<f32>, labels: &Tensor<f32>) -> Result<()> {
        let shapes = (logits.shape(), labels.shape());
        ensure!(shapes.0 == shapes.1, InvalidInput, "`logits` has shape {:?} and `labels` {:?}", shapes.0, shapes.1);
        let device = &self.settings.device;
        let step = CountBins {
            binning: self.settings.binning(),
            count: logits.storage.len,
            logits: self.checked(logits)?,
            labels: labels.storage.buffer_on(device, "labels")?,
            bins: self.bins.clone(),
            verdict: self.verdict.clone(),
            report: self.source.next_batch(),
        };
        device.launcher().run(Stream::Compute, step)?;
        self.prepare()
    }

    /// Replaces each bin's number of examples and of positives.
    ///
    /// # Errors
    /// If a slice does not have one count for each bin, or its counts cannot be.
    pub fn set_counts(&mut self, examples: &[f64], positives: &[f64]) -> Result<()> {
        let CalibratorBuilder { bins, in_use_above, .. } = self.settings;
        for (name, counts) in [("examples", examples), ("positives", positives)] {
            ensure!(counts.len() == bins, InvalidInput, "`{name}` has {} counts for {bins} bins", counts.len());
        }
        let loaded: Vec<_> = examples.iter().copied().zip(positives.iter().copied()).collect();
        let record = |(bin, &(examples, positives)): (usize, &(f64, f64))| {
            let possible = 0.0 <= positives && positives <= examples && examples <= f32::MAX.into();
            ensure!(
                possible,
                InvalidInput,
                "bin {bin} cannot have {positives} `positives` among {examples} `examples`"
            );
            Ok(Bin {
                examples_needed: ((in_use_above as f64 - examples).floor() + 1.0) as u64,
                loaded_examples: (examples as f32).max(f32::MIN_POSITIVE),
                loaded_positives: positives as f32,
                ..Bin::default()
            })
        };
        let records = loaded.iter().enumerate().map(record).collect::<Result<Vec<_>>>()?;
        self.settings.device.launcher().upload(&self.bins, 0, &records)?;
        self.loaded = loaded;
        self.prepare()
    }

    /// Waits, and returns each bin's number of examples and of positives.
    ///
    /// # Errors
    /// As for [`Device::wait`].
    pub fn counts(&self) -> Result<(Vec<f64>, Vec<f64>)> {
        let mut bins = vec![Bin::default(); self.settings.bins];
        self.settings.device.read(vec![Download {
            buffer: &self.bins,
            offset: 0,
            into: bytemuck::cast_slice_mut(&mut bins),
        }])?;
        let total =
            |(bin, loaded): (&Bin, &(f64, f64))| (loaded.0 + bin.examples as f64, loaded.1 + bin.positives as f64);
        Ok(bins.iter().zip(&self.loaded).map(total).unzip())
    }

    /// The calibrated probability of each logit, in the same shape. NaN gives NaN.
    ///
    /// # Errors
    /// If `logits` belongs to another device, or there is no room for the result.
    pub fn apply(&self, logits: &Tensor<f32>) -> Result<Tensor<f32>> {
        self.calibrate(logits, None)
    }

    /// Like [`Self::apply`], and also returns each logit's bin. NaN is in bin 0.
    ///
    /// # Errors
    /// As for [`Self::apply`].
    pub fn apply_with_bins(&self, logits: &Tensor<f32>) -> Result<(Tensor<f32>, Tensor<i64>)> {
        let bin_ids = Tensor::unwritten(&self.settings.device, logits.shape())?;
        Ok((self.calibrate(logits, Some(bin_ids.storage.buffer.clone()))?, bin_ids))
    }

    fn checked(&self, logits: &Tensor<f32>) -> Result<Buffer> {
        let count = logits.storage.len;
        ensure!(count <= MOST_LOGITS, Limit, "`logits` has {count} values, and the limit is {MOST_LOGITS}");
        logits.storage.buffer_on(&self.settings.device, "logits")
    }

    fn prepare(&self) -> Result<()> {
        let launcher = self.settings.device.launcher();
        let step = PrepareBins { count: self.settings.bins as u32, bins: self.bins.clone(), rates: self.rates.clone() };
        launcher.run(Stream::Compute, step)?;
        Ok(launcher.end_step()?)
    }

    fn calibrate(&self, logits: &Tensor<f32>, bin_ids: Option<Buffer>) -> Result<Tensor<f32>> {
        let device = &self.settings.device;
        let predictions = Tensor::unwritten(device, logits.shape())?;
        let step = Calibrate {
            binning: self.settings.binning(),
            bin_weight: self.settings.bin_weight,
            count: logits.storage.len,
            logits: self.checked(logits)?,
            rates: self.rates.clone(),
            predictions: predictions.storage.buffer.clone(),
            bin_ids,
        };
        device.launcher().run(Stream::Compute, step)?;
        device.launcher().end_step()?;
        Ok(predictions)
    }
}

impl fmt::Debug for Calibrator {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Calibrator").field(&self.settings).finish()
    }
}
