use hotrow_backend::{
    Result,
    kernel::{Binning, Calibrate, CountBins, PrepareBins},
    records,
};

use super::{Queue, address_of};
use crate::Address;

records! {
    pub struct CalibrationParams {
        logits: Address,
        labels: Address,
        bins: Address,
        rates: Address,
        predictions: Address,
        bin_ids: Address,
        verdict: Address,
        fault: Address,
        batch: u64,
        shift: f64,
        lower: f64,
        step: f64,
        bin_weight: f64,
        count: u32,
        bin_count: u32,
        source: u32,
        padding: u32,
    }
}

fn binning_params(Binning { shift, lower, step, bins }: Binning, count: usize) -> CalibrationParams {
    CalibrationParams { shift, lower, step, bin_count: bins, count: count as u32, ..CalibrationParams::default() }
}

pub(super) fn count_bins(queue: &Queue<'_, '_>, step: &CountBins) -> Result<()> {
    let params = CalibrationParams {
        logits: address_of(&step.logits)?,
        labels: address_of(&step.labels)?,
        bins: address_of(&step.bins)?,
        verdict: address_of(&step.verdict)?,
        fault: address_of(&step.report.fault)?,
        batch: step.report.batch,
        source: step.report.source,
        ..binning_params(step.binning, step.count)
    };
    queue.threads("check_examples", step.count, &params)?;
    queue.threads("report_examples", 1, &params)?;
    queue.threads("count_bins", step.count, &params)
}

pub(super) fn prepare_bins(queue: &Queue<'_, '_>, step: &PrepareBins) -> Result<()> {
    let (bins, rates) = (address_of(&step.bins)?, address_of(&step.rates)?);
    let params = CalibrationParams { bins, rates, bin_count: step.count, ..CalibrationParams::default() };
    queue.threads("prepare_bins", step.count as usize, &params)
}

pub(super) fn calibrate(queue: &Queue<'_, '_>, step: &Calibrate) -> Result<()> {
    let params = CalibrationParams {
        logits: address_of(&step.logits)?,
        rates: address_of(&step.rates)?,
        predictions: address_of(&step.predictions)?,
        bin_ids: step.bin_ids.as_ref().map_or(Ok(0), address_of)?,
        bin_weight: step.bin_weight,
        ..binning_params(step.binning, step.count)
    };
    queue.threads("calibrate", step.count, &params)
}
