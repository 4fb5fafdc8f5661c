//! The `hbc` cases.

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use hotrow::{Calibrator, Logits, Tensor};
use rayon::prelude::*;

use super::floats::{Real, normal};
use crate::meter::Bench;

pub const VARIANTS: [&str; 3] = ["plain", "by-feature", "generic"];
const POSITIVE_WEIGHT: f64 = 0.4;
const BIN_WEIGHT: f64 = 0.9995;

#[derive(serde::Deserialize)]
pub struct Shape {
    logits: usize,
    bins: usize,
    segments: usize,
}

pub fn run<T: Real>(bench: &mut Bench, &Shape { logits: count, bins, segments }: &Shape) -> Result<()> {
    let (device, rng) = (bench.device, &mut Rng::with_seed(1));
    let given: Vec<T> = normal(rng, count).into_iter().map(T::nearest).collect();
    let chosen: Vec<_> = (0..count).map(|_| rng.bool().then(|| rng.u32(0..segments as u32))).collect();
    let (examples, positives): (Vec<_>, Vec<_>) =
        (0..bins * (segments + 1)).map(|_| (1.0 + rng.f64(), rng.f64())).unzip();
    let boundaries: Vec<_> = (1..bins).map(|bin| bin as f64 / bins as f64).collect();

    let upload = |values: Vec<i64>| Tensor::upload(device, &values, &[values.len()]);
    let values = upload(chosen.iter().flatten().map(|&value| value.into()).collect())?;
    let lengths = upload(chosen.iter().map(|value| value.is_some().into()).collect())?;
    let logits = Tensor::upload(device, &given, &[count])?;
    let by_feature = Logits::with_jagged_segments(&logits, &values, &lengths);
    let builder =
        Calibrator::builder(device, bins).positive_weight(POSITIVE_WEIGHT).bin_weight(BIN_WEIGHT).in_use_above(0);
    let settings = [
        (builder.clone(), Logits::from(&logits)),
        (builder.clone().segments(segments), by_feature),
        (builder.segments(segments).boundaries(&boundaries), by_feature),
    ];
    for (variant, (builder, logits)) in VARIANTS.into_iter().zip(settings) {
        if !bench.wants(variant) {
            continue;
        }
        let mut calibrator = builder.build()?;
        let (all_bins, has_segments) = (bins * (calibrator.segments() + 1), calibrator.segments() > 0);
        calibrator.set_counts(&examples[..all_bins], &positives[..all_bins])?;
        let (predictions, bin_ids) = calibrator.apply_with_bins(logits)?;
        let (predictions, bin_ids) = (predictions.read()?, bin_ids.read()?);
        let check = |position: usize| {
            let (logit, prediction): (f32, f32) = (given[position].into(), predictions[position].into());
            let shifted: f32 = T::nearest((f64::from(logit) + POSITIVE_WEIGHT.ln()) as f32).into();
            let raw = 1.0 / (1.0 + f64::from(f64::from(-shifted).exp() as f32));
            let in_segment = match calibrator.boundaries() {
                Some(boundaries) => boundaries.partition_point(|&boundary| boundary < raw),
                None => ((raw / (1.0 / bins as f64)).ceil() as usize).clamp(1, bins) - 1,
            };
            let bin =
                chosen[position].filter(|_| has_segments).map_or(0, |value| value as usize + 1) * bins + in_segment;
            ensure!(bin_ids[position] == bin as i64, "logit {logit} is in bin {}, not {bin}", bin_ids[position]);
            let expected = BIN_WEIGHT * positives[bin] / examples[bin] + (1.0 - BIN_WEIGHT) * raw;
            ensure!(predictions[position].is_near(expected, 1e-6), "logit {logit} gave {prediction}, not {expected}");
            Ok(())
        };
        (0..count).into_par_iter().try_for_each(check).context(variant)?;
        let segment_words = if has_segments { count + values.shape()[0] } else { 0 };
        let bytes = 2 * count * size_of::<T>() + (count + segment_words) * size_of::<i64>();
        bench.repeat(variant, bytes, || Ok(calibrator.apply_with_bins(logits).map(drop)?))?;
    }
    Ok(())
}
