//! Calibration's kernels. In those that take logits, a task takes consecutive logits.
//!
//! - `count_bins` reads logits, segments and labels, and adds to the bins' counts, under a lock.
//! - `prepare_bins` reads the bins' counts and writes their rates, on one thread.
//! - `read_bins` reads a caller's own counts and writes their rates, on one thread. It takes no boundaries, since the
//!   host can always read those of a CPU call.
//! - `calibrate` reads logits, segments and rates, and writes the predictions and, if asked, the bin ids.

use hotrow_backend::{
    Result,
    kernel::{Calibrate, CountBins, OwnCounts, PrepareBins, Rates, ReadBins},
    records::{BAD_COUNT, BAD_EXAMPLE, Bin, Fault},
};
use rayon::prelude::*;

use crate::{
    Context, Execute,
    binning::{Binned, Binner, STRIP, TASK_LOGITS},
    floats::narrow,
    isa::Isa,
    view::{Buffers, optional_shares, split_off},
};

fn first_bad_example(binner: &Binner<'_>, labels: &[f32]) -> Option<Fault> {
    labels.par_chunks(STRIP).enumerate().with_min_len(32).find_map_first(|(strip, labels)| {
        let (positions, mut widened) = (strip * STRIP..strip * STRIP + labels.len(), [0.0; STRIP]);
        let mut examples = binner.logits_at(&positions, &mut widened).iter().zip(labels).zip(positions);
        let ((logit, label), position) =
            examples.find(|&((logit, &label), _)| logit.is_nan() || (label != 0.0 && label != 1.0))?;
        let value = u64::from(label.to_bits()) << 32 | u64::from(logit.to_bits());
        Some(Fault { kind: BAD_EXAMPLE, position: position as u32, value, ..Fault::default() })
    })
}

impl Execute for CountBins {
    fn execute(&self, Context { buffers, isa, .. }: Context<'_>) -> Result<()> {
        let (binner, labels) =
            (Binner::new(buffers, &self.logits)?, buffers.read::<f32>(&self.labels, 0..self.logits.count)?);
        if binner.first_bad_length.is_some() {
            return Ok(());
        }
        if let Some(fault) = first_bad_example(&binner, labels) {
            return buffers.report(&self.logits.report, fault);
        }
        let counts = parking_lot::Mutex::new(buffers.write::<Bin>(&self.bins, 0..self.logits.binning.all_bins())?);
        binner.tasks().for_each(|task| {
            let mut bins = Vec::with_capacity(task.len());
            binner.for_each_strip(
                isa,
                task.clone(),
                #[inline(always)]
                |binned| bins.extend_from_slice(binned.bins),
            );
            let mut counts = counts.lock();
            for (bin, &label) in bins.into_iter().zip(&labels[task]) {
                counts[bin as usize].examples += 1;
                counts[bin as usize].positives += u64::from(label == 1.0);
            }
        });
        Ok(())
    }
}

impl Execute for PrepareBins {
    fn execute(&self, Context { buffers, .. }: Context<'_>) -> Result<()> {
        let bins = buffers.read::<Bin>(&self.bins, 0..self.count as usize)?;
        for (rate, bin) in buffers.write::<f32>(&self.rates, 0..bins.len())?.iter_mut().zip(bins) {
            let positives = bin.positives as f64 + f64::from(bin.loaded_positives);
            let examples = bin.examples as f64 + f64::from(bin.loaded_examples);
            *rate = if bin.examples >= bin.examples_needed {
                (positives / examples * self.bin_weight) as f32
            } else {
                -1.0
            };
        }
        Ok(())
    }
}

fn bad_count((bin, count): (usize, f64)) -> Fault {
    Fault { kind: BAD_COUNT, position: bin as u32, value: count.to_bits(), ..Fault::default() }
}

fn arrays_of<'a>(buffers: &'a Buffers, counts: &'a OwnCounts, bins: usize) -> Result<(&'a [f64], &'a [f64])> {
    Ok((buffers.read(&counts.examples, 0..bins)?, buffers.read(&counts.positives, 0..bins)?))
}

impl Execute for ReadBins {
    fn execute(&self, Context { buffers, .. }: Context<'_>) -> Result<()> {
        if self.boundaries.is_some() {
            return Err(OwnCounts::refusal());
        }
        let (examples, positives) = arrays_of(buffers, &self.counts, self.binning.all_bins())?;
        let counts = examples.iter().copied().zip(positives.iter().copied());
        let found = self.counts.rule.apply(counts, buffers.write(&self.rates, 0..examples.len())?);
        found.map_or(Ok(()), |found| buffers.report(&self.report, bad_count(found)))
    }
}

impl Execute for Calibrate {
    fn execute(&self, Context { buffers, isa, .. }: Context<'_>) -> Result<()> {
        let all_bins = self.logits.binning.all_bins();
        let counts = match &self.rates {
            Rates::Own { counts, boundaries: None } => counts,
            Rates::Own { .. } => return Err(OwnCounts::refusal()),
            Rates::Prepared(rates) => {
                let rates = buffers.read::<f32>(rates, 0..all_bins)?;
                return blend(
                    self,
                    buffers,
                    isa,
                    #[inline(always)]
                    |bins, found| found.iter_mut().zip(bins).for_each(|(rate, &bin)| *rate = rates[bin as usize]),
                );
            }
        };
        // With fewer logits than bins, reading only the logits' bins costs less than `read_bins` does.
        let ((examples, positives), any_bad) = (arrays_of(buffers, counts, all_bins)?, std::sync::OnceLock::new());
        blend(self, buffers, isa, |bins, found| {
            let of_bins = bins.iter().map(|&bin| (examples[bin as usize], positives[bin as usize]));
            if let Some((index, count)) = counts.rule.apply(of_bins, found) {
                any_bad.get_or_init(|| (bins[index] as usize, count));
            }
        })?;
        any_bad.into_inner().map_or(Ok(()), |found| buffers.report(&self.logits.report, bad_count(found)))
    }
}

/// Writes each logit's prediction, which blends its probability with its bin's rate. `find_rates` is given a strip's
/// bins, and writes their rates.
fn blend(
    kernel: &Calibrate,
    buffers: &Buffers,
    isa: Isa,
    find_rates: impl Fn(&[u32], &mut [f32]) + Sync,
) -> Result<()> {
    let (binner, format) = (Binner::new(buffers, &kernel.logits)?, kernel.logits.format);
    let count = kernel.logits.count;
    let predictions = buffers.write::<u8>(&kernel.predictions, 0..count * format.bytes())?;
    let bin_ids = kernel.bin_ids.as_ref().map(|bin_ids| buffers.write::<i64>(bin_ids, 0..count)).transpose()?;
    let outputs =
        predictions.par_chunks_mut(TASK_LOGITS * format.bytes()).zip(optional_shares(bin_ids, count, TASK_LOGITS));
    binner.tasks().zip(outputs).for_each(|(task, (mut predictions, mut bin_ids))| {
        binner.for_each_strip(
            isa,
            task,
            #[inline(always)]
            |Binned { probabilities, bins }| {
                let blended = &mut [0.0; STRIP][..bins.len()];
                find_rates(bins, blended);
                // If the loop read this field, the compiler would gather it again for every lane.
                let raw_weight = kernel.raw_weight;
                for (rate, &raw) in blended.iter_mut().zip(probabilities) {
                    *rate = if *rate < 0.0 { raw } else { *rate + raw * raw_weight };
                }
                narrow(format, blended, split_off(&mut predictions, bins.len() * format.bytes()));
                if let Some(bin_ids) = &mut bin_ids {
                    split_off(bin_ids, bins.len()).iter_mut().zip(bins).for_each(|(id, &bin)| *id = bin.into());
                }
            },
        );
    });
    Ok(())
}
