//! The `hbc` cases.

use anyhow::{Result, ensure};
use fastrand::Rng;
use hotrow::{Calibrator, Device, Tensor};

use crate::timing::{self, Figures};

const POSITIVE_WEIGHT: f64 = 0.4;
const BIN_WEIGHT: f64 = 0.9995;

#[derive(serde::Deserialize)]
pub struct Shape {
    logits: usize,
    bins: usize,
}

pub fn run(device: &Device, &Shape { logits: count, bins }: &Shape) -> Result<Vec<(&'static str, Figures)>> {
    let rng = &mut Rng::with_seed(1);
    let values = timing::normal(rng, count);
    let (examples, positives): (Vec<_>, Vec<_>) = (0..bins).map(|_| (1.0 + rng.f64(), rng.f64())).unzip();
    let builder = Calibrator::builder(device, bins).positive_weight(POSITIVE_WEIGHT).bin_weight(BIN_WEIGHT);
    let mut calibrator = builder.in_use_above(0).build()?;
    calibrator.set_counts(&examples, &positives)?;
    let logits = Tensor::upload(device, &values, &[count])?;

    let (predictions, bin_ids) = calibrator.apply_with_bins(&logits)?;
    for ((logit, prediction), bin) in values.into_iter().zip(predictions.read()?).zip(bin_ids.read()?) {
        let raw = 1.0 / (1.0 + (-f64::from(logit)).exp() / POSITIVE_WEIGHT);
        ensure!(
            (raw * bins as f64 - bin as f64 - 0.5).abs() <= 0.5 + 1e-6 * bins as f64,
            "logit {logit} is not in bin {bin}"
        );
        let expected = BIN_WEIGHT * positives[bin as usize] / examples[bin as usize] + (1.0 - BIN_WEIGHT) * raw;
        ensure!((f64::from(prediction) - expected).abs() < 1e-5, "logit {logit} gave {prediction}, not {expected}");
    }
    Ok(vec![("plain", timing::warm_and_measure(device, || Ok(calibrator.apply_with_bins(&logits).map(drop)?))?)])
}
