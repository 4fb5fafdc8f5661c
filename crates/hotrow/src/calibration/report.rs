//! How good predictions are on held-out examples.

use std::fmt;

const ROWS: usize = 10;
/// Log loss takes no probability for less than this.
const LEAST_PROBABILITY: f64 = 1e-7;

/// The examples whose prediction is in one tenth of the range from 0 to 1.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct ReliabilityRow {
    /// Where the tenth starts.
    pub lower: f64,
    /// Where it ends.
    pub upper: f64,
    /// How many examples it has; at least one.
    pub examples: u64,
    /// Their mean prediction.
    pub predicted: f64,
    /// Their share of positives.
    pub observed: f64,
}

/// How good one set of predictions is.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Scores {
    /// The mean negative logarithm of the probability given to what happened, which counts as at least 1e-7.
    pub log_loss: f64,
    /// The gap between `predicted` and `observed`, averaged over the rows by their examples.
    pub calibration_error: f64,
    /// The tenths that have examples, in order.
    pub reliability: Vec<ReliabilityRow>,
}

/// What [`crate::Calibrator::report`] found. It displays as tables and a verdict.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct CalibrationReport {
    /// For the sigmoid of each logit.
    pub raw: Scores,
    /// For the same after the shift by the logarithm of the positive weight.
    pub shifted: Scores,
    /// For the calibrator's predictions.
    pub binned: Scores,
    /// The standard error of the difference in log loss between `binned` and `shifted`.
    pub standard_error: f64,
}

fn loss(label: f32, prediction: f32) -> f64 {
    let prediction = f64::from(prediction);
    -(if label == 1.0 { prediction } else { 1.0 - prediction }).max(LEAST_PROBABILITY).ln()
}

impl Scores {
    fn new(labels: &[f32], predictions: &[f32]) -> Self {
        let (mut sums, mut total_loss) = ([(0, 0.0, 0.0); ROWS], 0.0);
        for (&label, &prediction) in labels.iter().zip(predictions) {
            let (examples, predicted, observed) =
                &mut sums[((f64::from(prediction) * ROWS as f64) as usize).min(ROWS - 1)];
            *examples += 1;
            *predicted += f64::from(prediction);
            *observed += f64::from(label);
            total_loss += loss(label, prediction);
        }
        let row = |(row, (examples, predicted, observed)): (usize, (u64, f64, f64))| ReliabilityRow {
            lower: row as f64 / ROWS as f64,
            upper: (row + 1) as f64 / ROWS as f64,
            examples,
            predicted: predicted / examples as f64,
            observed: observed / examples as f64,
        };
        let gaps: f64 = sums.iter().map(|(_, predicted, observed)| (predicted - observed).abs()).sum();
        Self {
            log_loss: total_loss / labels.len() as f64,
            calibration_error: gaps / labels.len() as f64,
            reliability: sums.into_iter().enumerate().filter(|(_, sums)| sums.0 > 0).map(row).collect(),
        }
    }
}

impl CalibrationReport {
    /// From raw, shifted and binned predictions.
    pub(super) fn new(labels: &[f32], predictions: [&[f32]; 3]) -> Self {
        let [raw, shifted, binned] = predictions.map(|predictions| Scores::new(labels, predictions));
        let (mean, count) = (binned.log_loss - shifted.log_loss, labels.len() as f64);
        let change =
            |(index, &label): (usize, &f32)| loss(label, predictions[2][index]) - loss(label, predictions[1][index]);
        let squares: f64 = labels.iter().enumerate().map(|example| (change(example) - mean).powi(2)).sum();
        Self { raw, shifted, binned, standard_error: (squares / (count - 1.0).max(1.0) / count).sqrt() }
    }

    /// Whether the bins give a higher log loss than the shift alone.
    pub fn bins_hurt(&self) -> bool {
        self.binned.log_loss > self.shifted.log_loss
    }

    fn write_verdict(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.binned == self.shifted {
            return write!(formatter, "The bins change nothing: none that these examples fall in is in use.");
        }
        let (change, error) = ((self.binned.log_loss - self.shifted.log_loss).abs(), self.standard_error);
        let (verdict, side) = if self.bins_hurt() { ("make things worse", "above") } else { ("help", "below") };
        let noise = if change < 2.0 * error { ", so that may be noise" } else { "" };
        write!(formatter, "The bins {verdict}: log loss is {change:.5} {side} that of the shift alone. ")?;
        write!(formatter, "The standard error is {error:.5}{noise}.")?;
        if self.bins_hurt() {
            write!(formatter, "\nUse the shift alone, fewer bins, or more examples for each.")?;
        }
        if self.shifted.log_loss > self.raw.log_loss {
            write!(formatter, "\nThe shift makes things worse than the raw scores: check the positive weight.")?;
        }
        Ok(())
    }
}

impl fmt::Display for CalibrationReport {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all = [("raw", &self.raw), ("shift", &self.shifted), ("bins", &self.binned)];
        writeln!(formatter, "{:10} log loss  calibration error", "")?;
        for (name, Scores { log_loss, calibration_error, .. }) in all {
            writeln!(formatter, "{name:10} {log_loss:8.4}  {calibration_error:17.4}")?;
        }
        writeln!(formatter, "\n{:10}{}", "", all.map(|(name, _)| format!("{name:>32}")).concat())?;
        writeln!(formatter, "prediction{}", "    examples predicted  observed".repeat(all.len()))?;
        for lower in (0..ROWS).map(|row| row as f64 / ROWS as f64) {
            let cells = all.map(|(_, scores)| match scores.reliability.iter().find(|row| row.lower == lower) {
                Some(row) => format!("{:12}{:10.4}{:10.4}", row.examples, row.predicted, row.observed),
                None => format!("{:12}{:>10}{:>10}", 0, "-", "-"),
            });
            writeln!(formatter, "{lower:.1} to {:.1}{}", lower + 1.0 / ROWS as f64, cells.concat())?;
        }
        writeln!(formatter)?;
        self.write_verdict(formatter)
    }
}
