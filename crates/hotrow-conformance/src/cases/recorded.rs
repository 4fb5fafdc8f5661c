//! FBGEMM's recorded results.

use hotrow::{Calibrator, Logits, Optimizer, Pooling, RowwiseAdagrad, Sgd, Table, Tensor, bf16, f16};
use safetensors::SafeTensors;
use serde_json::Value;

use super::{PLACEMENTS, cases};
use crate::{
    Outcome,
    floats::{Real, widened},
    reference::assert_close,
    target::Rig,
};

cases! {
    recorded_sgd,
    recorded_rowwise_adagrad,
    recorded_mean_pooling,
    recorded_calibration,
}

struct Recording {
    tensors: SafeTensors<'static>,
    case: Value,
}

impl Recording {
    fn open(bytes: &'static [u8]) -> Outcome<Self> {
        let (_, header) = SafeTensors::read_metadata(bytes)?;
        let case = serde_json::from_str(&header.metadata().as_ref().ok_or("no metadata")?["case"])?;
        Ok(Self { tensors: SafeTensors::deserialize(bytes)?, case })
    }

    fn values<T: bytemuck::Pod>(&self, name: &str) -> Outcome<Vec<T>> {
        Ok(bytemuck::pod_collect_to_vec(self.tensors.tensor(name)?.data()))
    }

    fn number(&self, name: &str) -> Outcome<f64> {
        Ok(self.case[name].as_f64().ok_or(name)?)
    }
}

fn recorded_sgd(rig: &Rig) -> Outcome {
    replay(rig, include_bytes!("../../vectors/bag-sgd.safetensors"))
}

fn recorded_rowwise_adagrad(rig: &Rig) -> Outcome {
    replay(rig, include_bytes!("../../vectors/bag-rowwise.safetensors"))
}

fn recorded_mean_pooling(rig: &Rig) -> Outcome {
    replay(rig, include_bytes!("../../vectors/bag-mean.safetensors"))
}

fn replay(rig: &Rig, bytes: &'static [u8]) -> Outcome {
    let recording = Recording::open(bytes)?;
    let shapes: Vec<(u64, usize)> = serde_json::from_value(recording.case["tables"].clone())?;
    let features: Vec<usize> = serde_json::from_value(recording.case["features"].clone())?;
    let rate = recording.number("learning_rate")? as f32;
    let optimizer: Optimizer = match recording.case["optimizer"].as_str() {
        Some("EXACT_SGD") => Sgd::new(rate).into(),
        Some("EXACT_ROWWISE_ADAGRAD") => RowwiseAdagrad::new(rate).epsilon(recording.number("eps")? as f32).into(),
        other => return Err(format!("unknown optimizer {other:?}").into()),
    };
    let pooling = if recording.case["pooling"] == "MEAN" { Pooling::Mean } else { Pooling::Sum };
    for placement in PLACEMENTS {
        let mut builder = rig.builder().optimizer(optimizer).pooling(pooling).cache_bytes(2000);
        for (number, &(rows, width)) in shapes.iter().enumerate() {
            builder = builder.table(Table::new(number.to_string(), rows, width).placement(placement));
        }
        let mut tables = features.iter().fold(builder, |builder, table| builder.feature(table.to_string())).build()?;
        for (table, &(rows, _)) in shapes.iter().enumerate() {
            tables.write_rows(&table.to_string(), 0..rows, &recording.values(&format!("before.{table}"))?)?;
        }
        for step in 0..3 {
            let (ids, offsets) =
                (recording.values(&format!("ids.{step}"))?, recording.values(&format!("offsets.{step}"))?);
            let handle = tables.prefetch(&rig.batch(recording.number("batch")? as usize, &ids, &offsets)?)?;
            let (output, name) = (tables.forward(&handle)?, format!("output.{step}"));
            assert_close(&name, &output.read()?, &recording.values::<f32>(&name)?);
            tables.backward(
                handle,
                &Tensor::upload(&rig.device, &recording.values(&format!("grad.{step}"))?, output.shape())?,
            )?;
        }
        for (table, &(rows, _)) in shapes.iter().enumerate() {
            let name = format!("after.{table}");
            assert_close(&name, &tables.read_rows(&table.to_string(), 0..rows)?, &recording.values::<f32>(&name)?);
        }
        assert_eq!(tables.steps()?, 3);
    }
    Ok(())
}

fn recorded_calibration(rig: &Rig) -> Outcome {
    recalibrate::<f32>(rig, include_bytes!("../../vectors/hbc-f32.safetensors"))?;
    recalibrate::<f16>(rig, include_bytes!("../../vectors/hbc-f16.safetensors"))?;
    recalibrate::<bf16>(rig, include_bytes!("../../vectors/hbc-bf16.safetensors"))
}

fn recalibrate<T: Real>(rig: &Rig, bytes: &'static [u8]) -> Outcome {
    let recording = Recording::open(bytes)?;
    let (bins, segments) = (recording.number("bins")? as usize, recording.number("segments")? as usize);
    let builder = Calibrator::builder(&rig.device, bins)
        .positive_weight(recording.number("positive_weight")?)
        .in_use_above(recording.number("use_after")? as u64)
        .bin_weight(recording.number("bin_weight")?);
    let logits = rig.vector(&recording.values::<T>("logits")?)?;
    let values = rig.vector(&recording.values::<i64>("segment_values")?)?;
    let lengths = rig.vector(&recording.values::<i64>("segment_lengths")?)?;
    let by_feature = Logits::with_jagged_segments(&logits, &values, &lengths);
    for (variant, builder, logits) in [
        ("plain", builder.clone(), Logits::from(&logits)),
        ("by_feature", builder.clone().segments(segments), by_feature),
        ("generic", builder.segments(segments).boundaries(&recording.values("boundaries")?), by_feature),
    ] {
        let mut calibrator = builder.build()?;
        let counts = bins * (calibrator.segments() + 1);
        calibrator.set_counts(&recording.values("examples")?[..counts], &recording.values("positives")?[..counts])?;
        let (predictions, bin_ids) = calibrator.apply_with_bins(logits)?;
        assert_eq!(bin_ids.read()?, recording.values::<i64>(&format!("{variant}.bins"))?, "{variant}");
        let expected = recording.values::<T>(&format!("{variant}.predictions"))?;
        assert_close(variant, &widened(&predictions.read()?), &widened(&expected));
    }
    Ok(())
}
