//! How good predictions are on held-out examples.

use std::fmt;

use super::quantiles::part_ends;

const ROWS: usize = 10;
/// Log loss takes no probability for less than this.
const LEAST_PROBABILITY: f64 = 1e-7;

/// Some examples whose predictions are close together.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct ReliabilityRow {
    /// Their lowest prediction.
    pub lower: f64,
    /// Their highest.
    pub upper: f64,
    /// How many there are; at least one.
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
    /// The examples in order of prediction, in rows of about equal size. Equal predictions share a row.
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
        let mut examples: Vec<_> = predictions.iter().copied().zip(labels.iter().copied()).collect();
        examples.sort_unstable_by(|one, other| one.0.total_cmp(&other.0).then(one.1.total_cmp(&other.1)));
        let mean = |examples: &[(f32, f32)], of: fn(&(f32, f32)) -> f64| {
            examples.iter().map(of).sum::<f64>() / examples.len() as f64
        };
        let mut first = 0;
        let row = |end: usize| {
            let own = &examples[std::mem::replace(&mut first, end)..end];
            ReliabilityRow {
                lower: own[0].0.into(),
                upper: own[own.len() - 1].0.into(),
                examples: own.len() as u64,
                predicted: mean(own, |example| example.0.into()),
                observed: mean(own, |example| example.1.into()),
            }
        };
        // Rows of equal width would put all of a usual click log in the first.
        let ends = part_ends(&examples.iter().map(|example| example.0).collect::<Vec<_>>(), ROWS);
        let reliability: Vec<_> = ends.into_iter().map(row).collect();
        let gaps: f64 = reliability.iter().map(|row| row.examples as f64 * (row.predicted - row.observed).abs()).sum();
        Self {
            log_loss: mean(&examples, |&(prediction, label)| loss(label, prediction)),
            calibration_error: gaps / labels.len() as f64,
            reliability,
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
            return write!(formatter, "The bins change nothing for these examples.");
        }
        let (change, error) = ((self.binned.log_loss - self.shifted.log_loss).abs(), self.standard_error);
        let (verdict, side) = if self.bins_hurt() { ("make things worse", "above") } else { ("help", "below") };
        let noise = if change < 2.0 * error { ", so that may be noise" } else { "" };
        write!(formatter, "The bins {verdict}: log loss is {change:.5} {side} that of the shift alone. ")?;
        write!(formatter, "The standard error is {error:.5}{noise}.")?;
        if self.bins_hurt() {
            write!(formatter, "\nUse the shift alone, fewer bins, or more examples for each.")?;
        }
        Ok(())
    }
}

impl fmt::Display for CalibrationReport {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all = [("raw", &self.raw), ("shift", &self.shifted), ("bins", &self.binned)];
        writeln!(formatter, "{:10} log loss  calibration error", "")?;
        for (name, Scores { log_loss, calibration_error, .. }) in all {
            writeln!(formatter, "{name:10} {log_loss:8.5}  {calibration_error:17.5}")?;
        }
        writeln!(formatter, "\n{:4}{}", "", all.map(|(name, _)| format!("{name:>32}")).concat())?;
        writeln!(formatter, "rank{}", "    examples predicted  observed".repeat(all.len()))?;
        for rank in 0..all.iter().map(|(_, scores)| scores.reliability.len()).max().unwrap_or(0) {
            let cells = all.map(|(_, scores)| match scores.reliability.get(rank) {
                Some(row) => format!("{:12}{:10.5}{:10.5}", row.examples, row.predicted, row.observed),
                None => format!("{:>12}{:>10}{:>10}", "-", "-", "-"),
            });
            writeln!(formatter, "{:4}{}", rank + 1, cells.concat())?;
        }
        writeln!(formatter)?;
        self.write_verdict(formatter)?;
        if self.shifted.log_loss > self.raw.log_loss {
            write!(formatter, "\nThe shift makes things worse than the raw scores: check the positive weight.")?;
        }
        Ok(())
    }
}
