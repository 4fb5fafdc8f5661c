use std::ops::Range;

use hotrow_backend::{
    Buffer, Result,
    kernel::{Binning, Calibrate, CountBins, PrepareBins},
    records,
};
use hotrow_shaders::wgsl;

use super::{BINDING_ALIGNMENT, Binding, Queue, part, whole};
use crate::shader::Module;

pub const CALIBRATION: Module = Module { name: "calibration", files: &[wgsl::CALIBRATION] };

records! {
    pub struct CalibrationParams {
        batch: u64,
        shift: f32,
        lower: f32,
        bins_per_unit: f32,
        bin_weight: f32,
        first: u32,
        count: u32,
        total: u32,
        bin_count: u32,
        source: u32,
        with_bin_ids: u32,
    }
}

/// Splits `total` elements so that each part fits a binding, even as 8-byte bin ids.
fn windows(
    queue: &Queue<'_, '_>,
    binning: Binning,
    total: usize,
) -> impl Iterator<Item = (Range<usize>, CalibrationParams)> {
    let each = queue.binding_bytes() / 8 / BINDING_ALIGNMENT * BINDING_ALIGNMENT;
    (0..total).step_by(each).map(move |first| {
        let count = each.min(total - first);
        let params = CalibrationParams {
            shift: binning.shift as f32,
            lower: binning.lower as f32,
            bins_per_unit: binning.step.recip() as f32,
            first: first as u32,
            count: count as u32,
            total: total as u32,
            bin_count: binning.bins,
            ..CalibrationParams::default()
        };
        (first..first + count, params)
    })
}

fn elements<'a, T>(buffer: &'a Buffer, range: &Range<usize>) -> Result<Binding<'a>> {
    part(buffer, range.start * size_of::<T>()..range.end * size_of::<T>())
}

pub(super) fn count_bins(queue: &Queue<'_, '_>, step: &CountBins) -> Result<()> {
    queue.clear(&step.verdict, step.verdict.bytes())?;
    for (entry, single) in [("check_examples", false), ("report_examples", true), ("count_bins", false)] {
        for (range, params) in windows(queue, step.binning, step.count) {
            let params = CalibrationParams { batch: step.report.batch, source: step.report.source, ..params };
            let bindings = [
                ("logits", elements::<f32>(&step.logits, &range)?),
                ("labels", elements::<f32>(&step.labels, &range)?),
                ("bins", whole(&step.bins)?),
                ("verdict", whole(&step.verdict)?),
                ("fault", whole(&step.report.fault)?),
            ];
            queue.threads((CALIBRATION, entry), if single { 1 } else { range.len() }, &params, &bindings)?;
        }
    }
    Ok(())
}

pub(super) fn prepare_bins(queue: &Queue<'_, '_>, step: &PrepareBins) -> Result<()> {
    let params = CalibrationParams { bin_count: step.count, ..CalibrationParams::default() };
    let bindings = [("bins", whole(&step.bins)?), ("rates", whole(&step.rates)?)];
    queue.threads((CALIBRATION, "prepare_bins"), step.count as usize, &params, &bindings)
}

pub(super) fn calibrate(queue: &Queue<'_, '_>, step: &Calibrate) -> Result<()> {
    for (range, params) in windows(queue, step.binning, step.count) {
        let params = CalibrationParams {
            bin_weight: step.bin_weight as f32,
            with_bin_ids: step.bin_ids.is_some().into(),
            ..params
        };
        let unused = || part(&step.predictions, 0..0);
        let bindings = [
            ("logits", elements::<f32>(&step.logits, &range)?),
            ("rates", whole(&step.rates)?),
            ("predictions", elements::<f32>(&step.predictions, &range)?),
            ("bin_ids", step.bin_ids.as_ref().map_or_else(unused, |bin_ids| elements::<i64>(bin_ids, &range))?),
        ];
        queue.threads((CALIBRATION, "calibrate"), range.len(), &params, &bindings)?;
    }
    Ok(())
}
