//! Histogram binning calibration.

use hotrow::{Calibrator, CalibratorBuilder, ErrorKind::InvalidInput, Tensor};

use super::{assert_error, cases};
use crate::{Outcome, reference::assert_close, target::Rig};

cases! {
    saturated_logits_stay_in_their_bins,
    edges_ranges_and_nan,
    fitting_and_applying_match_the_reference,
    a_bin_is_in_use_only_above_its_threshold,
    a_bad_example_spoils_only_its_batch,
    wrong_calibration_settings,
}

/// Ten examples a bin, of which as many are positive as the bin's number, up to ten.
fn staircase(builder: CalibratorBuilder, bins: usize) -> Outcome<Calibrator> {
    let mut calibrator = builder.in_use_above(0).bin_weight(1.0).build()?;
    calibrator.set_counts(&vec![10.0; bins], &(0..bins).map(|bin| bin.min(10) as f64).collect::<Vec<_>>())?;
    Ok(calibrator)
}

fn apply(rig: &Rig, calibrator: &Calibrator, logits: &[f32]) -> Outcome<(Vec<f32>, Vec<i64>)> {
    let (predictions, bins) = calibrator.apply_with_bins(&rig.vector(logits)?)?;
    Ok((predictions.read()?, bins.read()?))
}

fn saturated_logits_stay_in_their_bins(rig: &Rig) -> Outcome {
    let calibrator = staircase(Calibrator::builder(&rig.device, 10), 10)?;
    let (predictions, bins) =
        apply(rig, &calibrator, &[-1000.0, 0.0, 1000.0, f32::NEG_INFINITY, f32::INFINITY, -89.0, 37.0])?;
    assert_eq!(bins, [0, 4, 9, 0, 9, 0, 9]);
    assert_close("predictions", &predictions, &[0.0, 0.4, 0.9, 0.0, 0.9, 0.0, 0.9]);
    assert_eq!(apply(rig, &calibrator, &[])?, (vec![], vec![]));
    Ok(())
}

fn edges_ranges_and_nan(rig: &Rig) -> Outcome {
    assert_eq!(apply(rig, &staircase(Calibrator::builder(&rig.device, 49), 49)?, &[40.0])?.1, [48]);
    let calibrator = staircase(Calibrator::builder(&rig.device, 10).range(0.2, 0.8), 10)?;
    let logit = |probability: f32| (probability / (1.0 - probability)).ln();
    let (predictions, bins) = apply(rig, &calibrator, &[logit(0.7), logit(0.95), logit(0.1), f32::NAN])?;
    assert_eq!(bins, [8, 9, 0, 0]);
    assert_close("predictions", &predictions[..3], &[0.8, 0.9, 0.0]);
    assert!(predictions[3].is_nan());
    Ok(())
}

fn fitting_and_applying_match_the_reference(rig: &Rig) -> Outcome {
    const BINS: usize = 200;
    let probability = |logit: f32| 1.0 / (1.0 + (-f64::from(logit)).exp() / 0.3);
    let bin_of = |logit| (probability(logit) * BINS as f64) as usize;
    // Backends may differ within 1e-6 of an edge, so no logit is near one.
    let mut rng = fastrand::Rng::with_seed(5);
    let logits = std::iter::repeat_with(|| rng.f32() * 9.0 - 6.0);
    let logits: Vec<_> = logits
        .filter(|&logit| (0.001..0.999).contains(&(probability(logit) * BINS as f64).fract()))
        .take(30_000)
        .collect();
    let labels: Vec<_> = logits.iter().map(|&logit| f32::from(rng.f64() < probability(logit).sqrt())).collect();
    let (mut examples, mut positives) = (vec![0.5; BINS], vec![0.25; BINS]);

    let mut calibrator =
        Calibrator::builder(&rig.device, BINS).positive_weight(0.3).in_use_above(80).bin_weight(0.9).build()?;
    calibrator.set_counts(&examples, &positives)?;
    let waits = rig.device.counters().waits;
    for (logits, labels) in logits.chunks(20_001).zip(labels.chunks(20_001)) {
        calibrator.accumulate(&rig.vector(logits)?, &rig.vector(labels)?)?;
    }
    let predictions = calibrator.apply(&Tensor::upload(&rig.device, &logits, &[100, 300])?)?;
    assert_eq!(rig.device.counters().waits > waits, hotrow_backend::is_debugging());
    assert_eq!(predictions.shape(), [100, 300]);

    for (&logit, &label) in logits.iter().zip(&labels) {
        examples[bin_of(logit)] += 1.0;
        positives[bin_of(logit)] += f64::from(label);
    }
    assert!(examples.iter().any(|&count| count > 80.0) && examples.iter().any(|count| (1.0..80.0).contains(count)));
    let expected = logits.iter().map(|&logit| match (bin_of(logit), probability(logit)) {
        (bin, raw) if examples[bin] > 80.0 => 0.9 * positives[bin] / examples[bin] + 0.1 * raw,
        (_, raw) => raw,
    });
    assert_close("predictions", &predictions.read()?, &expected.collect::<Vec<_>>());
    assert_eq!(
        apply(rig, &calibrator, &logits)?.1,
        logits.iter().map(|&logit| bin_of(logit) as i64).collect::<Vec<_>>()
    );
    assert_eq!(calibrator.counts()?, (examples, positives));
    Ok(())
}

fn a_bin_is_in_use_only_above_its_threshold(rig: &Rig) -> Outcome {
    // An f32 cannot tell these counts apart.
    let threshold = 1 << 40;
    let mut calibrator = Calibrator::builder(&rig.device, 1).in_use_above(threshold).bin_weight(1.0).build()?;
    calibrator.set_counts(&[threshold as f64 - 1.0], &[0.0])?;
    let zero = rig.vector(&[0.0])?;
    for expected in [0.5, 0.0] {
        calibrator.accumulate(&zero, &zero)?;
        assert_close("prediction", &calibrator.apply(&zero)?.read()?, &[expected]);
    }
    Ok(())
}

fn a_bad_example_spoils_only_its_batch(rig: &Rig) -> Outcome {
    let mut calibrator = Calibrator::builder(&rig.device, 1).build()?;
    for (logit, label, says) in [(f32::NAN, 1.0, "logit NaN"), (0.0, 0.5, "label 0.5"), (0.0, f32::NAN, "label NaN")] {
        let (mut logits, mut labels) = (vec![0.0; 20_000], vec![1.0; 20_000]);
        (logits[15_000], labels[15_000], labels[19_000]) = (logit, label, 2.0);
        calibrator.accumulate(&rig.vector(&logits)?, &rig.vector(&labels)?)?;
        calibrator.accumulate(&rig.vector(&[0.0, 0.0])?, &rig.vector(&[1.0, -0.0])?)?;
        assert_error(calibrator.counts(), InvalidInput, &["position 15000", says]);
    }
    assert_eq!(calibrator.counts()?, (vec![6.0], vec![3.0]));
    Ok(())
}

fn wrong_calibration_settings(rig: &Rig) -> Outcome {
    let builder = |bins| Calibrator::builder(&rig.device, bins);
    for (builder, says) in [
        (builder(0), "`bins`"),
        (builder(2).positive_weight(0.0), "`positive_weight`"),
        (builder(2).range(0.5, 0.5), "`range`"),
        (builder(2).range(0.0, f64::NAN), "`range`"),
        (builder(2).bin_weight(1.5), "`bin_weight`"),
    ] {
        assert_error(builder.build(), InvalidInput, &[says]);
    }
    assert_error(builder(usize::MAX).build(), hotrow::ErrorKind::Limit, &["`bins`"]);
    let mut calibrator = staircase(builder(2), 2)?;
    assert_error(calibrator.set_counts(&[1.0; 2], &[1.0; 3]), InvalidInput, &["`positives` has 3 counts for 2 bins"]);
    assert_error(calibrator.set_counts(&[1.0; 2], &[1.0, 2.0]), InvalidInput, &["bin 1"]);
    assert_error(calibrator.accumulate(&rig.ones(&[2])?, &rig.ones(&[3])?), InvalidInput, &["`logits`", "`labels`"]);
    assert_eq!(calibrator.counts()?, (vec![10.0; 2], vec![0.0, 1.0]));
    Ok(())
}
