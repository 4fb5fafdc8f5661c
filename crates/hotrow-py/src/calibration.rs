//! Histogram binning: a calibrator, and FBGEMM's operators, which are given their counts with every call.

use std::path::PathBuf;

use dlpark::{DlpackElement, ffi::DLDataType, legacy};
use hotrow::{
    Float, Logits, Tensor,
    binding::{Arrays, Bins},
};
use parking_lot::Mutex;
use pyo3::{prelude::*, types::PyTuple};

use crate::{
    device::{Call, Device, Owned, Stream},
    error::{Result, invalid},
    lender::Lender,
    lent::{Lent, with_float, with_integer},
    state::export_vector,
};

/// Logits, with any segment values and their lengths.
type GivenLogits<'py> = (Bound<'py, PyAny>, Option<Bound<'py, PyAny>>, Option<Bound<'py, PyAny>>);

/// [`GivenLogits`], once they are lent.
struct LentLogits(Lent, Option<Lent>, Option<Lent>);

impl LentLogits {
    fn start<'py>((logits, values, lengths): &GivenLogits<'py>) -> Result<(Lender<'py>, Self)> {
        if values.is_none() && lengths.is_some() {
            return Err(invalid("`segment_lengths` needs `segment_value`".into()));
        }
        let (lender, logits) = Lender::start(logits)?;
        let lent = Self(logits, lender.lend_any(values.as_ref())?, lender.lend_any(lengths.as_ref())?);
        Ok((lender, lent))
    }

    fn visit<'a, T: Float + DlpackElement, R>(
        &'a self,
        call: &mut Call<'_, 'a>,
        work: impl FnOnce(&mut Call<'_, 'a>, Logits<'_, T>) -> Result<R>,
    ) -> Result<R> {
        let logits: Tensor<T> = call.input(&self.0, "logit")?;
        let Some(values) = &self.1 else { return work(call, (&logits).into()) };
        with_integer!(values, "segment_value", V => {
            let values = call.input::<V>(values, "segment_value")?;
            let Some(lengths) = &self.2 else { return work(call, Logits::with_segments(&logits, &values)) };
            with_integer!(lengths, "segment_lengths", L => {
                let lengths = call.input::<L>(lengths, "segment_lengths")?;
                work(call, Logits::with_jagged_segments(&logits, &values, &lengths))
            })
        })
    }
}

fn not_negative<T: TryFrom<i64>>(name: &str, value: i64) -> Result<T> {
    T::try_from(value).map_err(|_| invalid(format!("`{name}` is {value}, and must be at least 0")))
}

/// FBGEMM's operators. The bins lie between `boundaries`, or else evenly in a `range`. Without a count of `bins`, there is
/// one for each of `examples`.
#[pyfunction]
#[expect(clippy::too_many_arguments, reason = "they are those of FBGEMM's operators")]
pub fn calibrate_with_arrays<'py>(
    mut logits: GivenLogits<'py>,
    segments: i64,
    examples: Bound<'py, PyAny>,
    positives: Bound<'py, PyAny>,
    boundaries: Option<Bound<'py, PyAny>>,
    bins: Option<i64>,
    range: (f64, f64),
    positive_weight: f64,
    in_use_above: i64,
    bin_weight: f64,
) -> Result<Bound<'py, PyTuple>> {
    let (segments, in_use_above) =
        (not_negative("num_segments", segments)?, not_negative("bin_ctr_in_use_after", in_use_above)?);
    if segments == 0 {
        (logits.1, logits.2) = (None, None);
    }
    let (lender, logits) = LentLogits::start(&logits)?;
    let (examples, positives) = (lender.lend(&examples)?, lender.lend(&positives)?);
    let boundaries = lender.lend_any(boundaries.as_ref())?;
    let bins = bins.map_or(Ok(examples.shape.iter().product()), |bins| not_negative("num_bins", bins))?;
    let count = [logits.0.shape.iter().product()];
    let wanted = [(&logits.0.shape[..], logits.0.dtype), (&count[..], DLDataType::I64)];
    let (results, mut lent) = lender.results(wanted.into_iter())?;
    let (lent_predictions, lent_bin_ids) = lent.split_at_mut(1);
    lender.operator_device()?.get().call(lender.py(), lender.stream, |call| {
        let bins = match &boundaries {
            None => Bins::Even(bins, range.into()),
            Some(boundaries) => Bins::Between(call.boundaries(boundaries, "bin_boundaries")?),
        };
        let examples = call.doubles(&examples, "bin_num_examples")?;
        let positives = call.doubles(&positives, "bin_num_positives")?;
        let arrays = Arrays { bins, segments, positive_weight, in_use_above, bin_weight, examples, positives };
        let (predictions, bin_ids) = (&mut lent_predictions[0], call.result(&mut lent_bin_ids[0])?);
        with_float!(logits.0, "logit", T => logits.visit::<T, _>(call, |call, logits| {
            let predictions = call.result(predictions)?;
            Ok(call.arrays().calibrate(logits, &arrays, &predictions, &bin_ids)?)
        }))
    })?;
    Ok(PyTuple::new(lender.py(), results)?)
}

/// The arguments of the Python class, by name.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Settings {
    bins: usize,
    segments: usize,
    positive_weight: f64,
    in_use_above: u64,
    bin_weight: f64,
    range: Option<(f64, f64)>,
    boundaries: Option<Vec<f64>>,
    equal_counts: Option<Lent>,
}

impl Settings {
    fn build(&self, device: &hotrow::Device) -> Result<hotrow::Calibrator> {
        let mut builder = hotrow::Calibrator::builder(device, self.bins)
            .segments(self.segments)
            .positive_weight(self.positive_weight)
            .in_use_above(self.in_use_above)
            .bin_weight(self.bin_weight);
        if let Some((lower, upper)) = self.range {
            builder = builder.range(lower, upper);
        }
        if let Some(boundaries) = &self.boundaries {
            builder = builder.boundaries(boundaries);
        }
        if let Some(sample) = &self.equal_counts {
            builder = with_float!(sample, "equal_counts", T => Ok(builder.equal_counts(sample.values::<T>("equal_counts")?)))?;
        }
        Ok(builder.build()?)
    }
}

#[pyclass(frozen, module = "hotrow._native")]
pub struct Calibrator {
    device: Py<Device>,
    calibrator: Owned<Mutex<hotrow::Calibrator>>,
}

/// Each row's lower and upper prediction, examples, and predicted and observed share.
type Reliability = Vec<(f64, f64, u64, f64, f64)>;
/// The log loss, calibration error and reliability of the raw, the shifted and the binned predictions. Then the standard
/// error of what the bins gain, and the report as text.
type Report = ([(f64, f64, Reliability); 3], f64, String);

impl Calibrator {
    fn open(
        py: Python<'_>,
        device: Py<Device>,
        open: impl FnOnce(&hotrow::Device) -> Result<hotrow::Calibrator> + Send,
    ) -> Result<Self> {
        let calibrator = device.get().call(py, None, |call| open(call.device()))?;
        Ok(Self { device, calibrator: Owned::new(Mutex::new(calibrator)) })
    }

    fn call<'a, T: Send>(
        &self,
        py: Python<'_>,
        stream: Stream,
        work: impl FnOnce(&mut Call<'_, 'a>, &mut hotrow::Calibrator) -> Result<T> + Send,
    ) -> Result<T> {
        self.device.get().call(py, stream, |call| work(call, &mut self.calibrator.lock()))
    }
}

#[pymethods]
impl Calibrator {
    #[new]
    fn new(py: Python<'_>, device: Py<Device>, settings: Settings) -> Result<Self> {
        Self::open(py, device, |device| settings.build(device))
    }

    #[staticmethod]
    fn load(py: Python<'_>, device: Py<Device>, path: PathBuf) -> Result<Self> {
        Self::open(py, device, |device| Ok(hotrow::Calibrator::load(device, path)?))
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> Result<()> {
        self.call(py, None, |_, calibrator| Ok(calibrator.save(path)?))
    }

    /// Its bins, segments, and any boundaries.
    fn layout(&self, py: Python<'_>) -> Result<(usize, usize, Option<Vec<f64>>)> {
        self.call(py, None, |_, ours| Ok((ours.bins(), ours.segments(), ours.boundaries().map(Vec::from))))
    }

    fn accumulate<'py>(&self, logits: GivenLogits<'py>, labels: Bound<'py, PyAny>) -> Result<()> {
        let (lender, logits) = LentLogits::start(&logits)?;
        let labels = lender.lend_floats(&labels)?;
        self.call(lender.py(), lender.stream, |call, calibrator| {
            let labels = call.input(&labels, "labels")?;
            with_float!(logits.0, "logit", T => {
                logits.visit::<T, _>(call, |_, logits| Ok(calibrator.accumulate(logits, &labels)?))
            })
        })
    }

    /// The predictions, and then `with_bins` the bin ids.
    fn apply<'py>(&self, logits: GivenLogits<'py>, with_bins: bool) -> Result<Vec<Bound<'py, PyAny>>> {
        let (lender, logits) = LentLogits::start(&logits)?;
        let (predictions, mut lent_predictions) = lender.result(&logits.0.shape, logits.0.dtype)?;
        let (bin_ids, mut lent_bin_ids) =
            with_bins.then(|| lender.result(&logits.0.shape, DLDataType::I64)).transpose()?.unzip();
        self.call(lender.py(), lender.stream, |call, calibrator| {
            let (predictions, bin_ids) =
                (&mut lent_predictions, lent_bin_ids.as_mut().map(|lent| call.result(lent)).transpose()?);
            with_float!(logits.0, "logit", T => logits.visit::<T, _>(call, |call, logits| {
                Ok(calibrator.calibrate(logits, Some(&call.result(predictions)?), bin_ids.as_ref()).map(drop)?)
            }))
        })?;
        Ok([predictions].into_iter().chain(bin_ids).collect())
    }

    fn report<'py>(&self, logits: GivenLogits<'py>, labels: Bound<'py, PyAny>) -> Result<Report> {
        let (lender, logits) = LentLogits::start(&logits)?;
        let labels = lender.lend_floats(&labels)?;
        let report = self.call(lender.py(), lender.stream, |call, calibrator| {
            let labels = call.input(&labels, "labels")?;
            with_float!(logits.0, "logit", T => {
                logits.visit::<T, _>(call, |_, logits| Ok(calibrator.report(logits, &labels)?))
            })
        })?;
        let scores = [&report.raw, &report.shifted, &report.binned].map(|scores| {
            let rows =
                scores.reliability.iter().map(|row| (row.lower, row.upper, row.examples, row.predicted, row.observed));
            (scores.log_loss, scores.calibration_error, rows.collect())
        });
        Ok((scores, report.standard_error, report.to_string()))
    }

    fn counts(&self, py: Python<'_>) -> Result<(legacy::Dlpack, legacy::Dlpack)> {
        let (examples, positives) = self.call(py, None, |_, calibrator| Ok(calibrator.counts()?))?;
        Ok((export_vector(examples)?, export_vector(positives)?))
    }

    fn set_counts(&self, py: Python<'_>, examples: Lent, positives: Lent) -> Result<()> {
        self.call(
            py,
            None,
            |_, ours| Ok(ours.set_counts(examples.values("examples")?, positives.values("positives")?)?),
        )
    }

    fn decay(&self, py: Python<'_>, factor: f64) -> Result<()> {
        self.call(py, None, |_, calibrator| Ok(calibrator.decay(factor)?))
    }

    fn merge(&self, py: Python<'_>, other: &Self) -> Result<()> {
        // The merge goes through a copy, since holding two devices at once could deadlock.
        let copy = other.call(py, None, |_, theirs| Ok(theirs.snapshot()?))?;
        self.call(py, None, |_, ours| Ok(ours.merge_snapshot(copy)?))
    }
}
