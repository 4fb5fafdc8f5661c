use hotrow_backend::{
    Result,
    kernel::{Binning, Calibrate, CountBins, PrepareBins},
    records::{BAD_EXAMPLE, Bin, Fault},
};
use rayon::prelude::*;

use crate::view::{self, View};

/// Logits in one task.
const TASK_LOGITS: usize = 4096;

/// The probability and its bin.
fn place(binning: &Binning, logit: f32) -> (f64, usize) {
    let shifted = (f64::from(logit) + binning.shift) as f32;
    let probability = 1.0 / (1.0 + f64::from((-shifted).exp()));
    // The cast takes NaN and negative numbers to 0.
    let edge_above = ((probability - binning.lower) / binning.step).ceil() as usize;
    (probability, edge_above.clamp(1, binning.bins as usize) - 1)
}

pub fn count_bins(step: &CountBins) -> Result<()> {
    let examples =
        view::read::<f32>(&step.logits, step.count)?.iter().zip(view::read::<f32>(&step.labels, step.count)?);
    let bad =
        examples.clone().enumerate().find(|&(_, (logit, &label))| logit.is_nan() || (label != 0.0 && label != 1.0));
    if let Some((position, (logit, label))) = bad {
        let value = u64::from(label.to_bits()) << 32 | u64::from(logit.to_bits());
        let (position, samples) = (position as u32, step.count as u32);
        return view::report(&step.report, Fault { kind: BAD_EXAMPLE, position, value, samples, ..Fault::default() });
    }
    let bins = view::write::<Bin>(&step.bins, step.binning.bins as usize)?;
    for (&logit, &label) in examples {
        let bin = &mut bins[place(&step.binning, logit).1];
        bin.examples += 1;
        bin.positives += u64::from(label == 1.0);
    }
    Ok(())
}

pub fn prepare_bins(step: &PrepareBins) -> Result<()> {
    let bins = view::read::<Bin>(&step.bins, step.count as usize)?;
    for (rate, bin) in view::write::<f32>(&step.rates, bins.len())?.iter_mut().zip(bins) {
        let positives = bin.positives as f64 + f64::from(bin.loaded_positives);
        let examples = bin.examples as f64 + f64::from(bin.loaded_examples);
        *rate = if bin.examples >= bin.examples_needed { (positives / examples) as f32 } else { -1.0 };
    }
    Ok(())
}

pub fn calibrate(step: &Calibrate) -> Result<()> {
    let rates = view::read::<f32>(&step.rates, step.binning.bins as usize)?;
    let bin_ids = step.bin_ids.as_ref().map(View::<i64>::of).transpose()?;
    let logits = view::read::<f32>(&step.logits, step.count)?.par_iter().with_min_len(TASK_LOGITS);
    logits.zip(view::write::<f32>(&step.predictions, step.count)?).enumerate().for_each(
        |(index, (&logit, prediction))| {
            let (raw, bin) = place(&step.binning, logit);
            let rate = f64::from(rates[bin]);
            *prediction = if rate < 0.0 { raw } else { rate * step.bin_weight + raw * (1.0 - step.bin_weight) } as f32;
            if let Some(bin_ids) = bin_ids {
                *bin_ids.at(index) = bin as i64;
            }
        },
    );
    Ok(())
}
