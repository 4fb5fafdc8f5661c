use hotrow_backend::{
    Result,
    kernel::{Calibrate, CountBins, OwnCounts, PrepareBins, Rates, ReadBins},
    records::{BAD_COUNT, BAD_EXAMPLE, Bin, Fault},
};
use rayon::prelude::*;

use crate::{
    binning::{BLOCK, Placed, Placer},
    floats::narrow,
    isa::Isa,
    view::{self, View},
};

fn first_bad_example(placer: &Placer<'_>, labels: &[f32]) -> Option<Fault> {
    labels.par_chunks(BLOCK).enumerate().with_min_len(32).find_map_first(|(block, labels)| {
        let (positions, mut room) = (block * BLOCK..block * BLOCK + labels.len(), [0.0; BLOCK]);
        let mut examples = placer.logits_at(&positions, &mut room).iter().zip(labels).zip(positions);
        let ((logit, label), position) =
            examples.find(|&((logit, &label), _)| logit.is_nan() || (label != 0.0 && label != 1.0))?;
        let value = u64::from(label.to_bits()) << 32 | u64::from(logit.to_bits());
        Some(Fault { kind: BAD_EXAMPLE, position: position as u32, value, ..Fault::default() })
    })
}

pub fn count_bins(step: &CountBins, isa: Isa) -> Result<()> {
    let (placer, labels) = (Placer::new(&step.logits)?, view::read::<f32>(&step.labels, step.logits.count)?);
    if placer.first_bad_length.is_some() {
        return Ok(());
    }
    if let Some(fault) = first_bad_example(&placer, labels) {
        return view::report(&step.logits.report, fault);
    }
    let counts = parking_lot::Mutex::new(view::write::<Bin>(&step.bins, step.logits.binning.all_bins())?);
    placer.stretches().for_each(|stretch| {
        let mut bins = Vec::with_capacity(stretch.len());
        placer.place(
            isa,
            stretch.clone(),
            #[inline(always)]
            |placed| bins.extend_from_slice(placed.bins),
        );
        let mut counts = counts.lock();
        for (bin, &label) in bins.into_iter().zip(&labels[stretch]) {
            counts[bin as usize].examples += 1;
            counts[bin as usize].positives += u64::from(label == 1.0);
        }
    });
    Ok(())
}

pub fn prepare_bins(step: &PrepareBins) -> Result<()> {
    let bins = view::read::<Bin>(&step.bins, step.count as usize)?;
    for (rate, bin) in view::write::<f32>(&step.rates, bins.len())?.iter_mut().zip(bins) {
        let positives = bin.positives as f64 + f64::from(bin.loaded_positives);
        let examples = bin.examples as f64 + f64::from(bin.loaded_examples);
        *rate =
            if bin.examples >= bin.examples_needed { (positives / examples * step.bin_weight) as f32 } else { -1.0 };
    }
    Ok(())
}

fn bad_count((bin, count): (usize, f64)) -> Fault {
    Fault { kind: BAD_COUNT, position: bin as u32, value: count.to_bits(), ..Fault::default() }
}

fn arrays_of(counts: &OwnCounts, bins: usize) -> Result<(&[f64], &[f64])> {
    Ok((view::read(&counts.examples, bins)?, view::read(&counts.positives, bins)?))
}

pub fn read_bins(step: &ReadBins) -> Result<()> {
    if step.boundaries.is_some() {
        return Err(OwnCounts::refusal());
    }
    let (examples, positives) = arrays_of(&step.counts, step.binning.all_bins())?;
    let counts = examples.iter().copied().zip(positives.iter().copied());
    let found = step.counts.rule.apply(counts, view::write(&step.rates, examples.len())?);
    found.map_or(Ok(()), |found| view::report(&step.report, bad_count(found)))
}

pub fn calibrate(step: &Calibrate, isa: Isa) -> Result<()> {
    let all_bins = step.logits.binning.all_bins();
    let counts = match &step.rates {
        Rates::Own(counts) => counts,
        Rates::Prepared(rates) => {
            let rates = view::read::<f32>(rates, all_bins)?;
            return blend(
                step,
                isa,
                #[inline(always)]
                |bins, found| found.iter_mut().zip(bins).for_each(|(rate, &bin)| *rate = rates[bin as usize]),
            );
        }
    };
    let ((examples, positives), any_bad) = (arrays_of(counts, all_bins)?, std::sync::OnceLock::new());
    blend(step, isa, |bins, found| {
        let of_bins = bins.iter().map(|&bin| (examples[bin as usize], positives[bin as usize]));
        if let Some((place, count)) = counts.rule.apply(of_bins, found) {
            any_bad.get_or_init(|| (bins[place] as usize, count));
        }
    })?;
    any_bad.into_inner().map_or(Ok(()), |found| view::report(&step.logits.report, bad_count(found)))
}

/// `find_rates` writes the rate of each of some bins.
fn blend(step: &Calibrate, isa: Isa, find_rates: impl Fn(&[u32], &mut [f32]) + Sync) -> Result<()> {
    let (placer, format) = (Placer::new(&step.logits)?, step.logits.format);
    let predictions = View::<u8>::of(&step.predictions)?;
    let bin_ids = step.bin_ids.as_ref().map(View::<i64>::of).transpose()?;
    placer.stretches().for_each(|stretch| {
        placer.place(
            isa,
            stretch,
            #[inline(always)]
            |Placed { positions, probabilities, bins }| {
                let blended = &mut [0.0; BLOCK][..bins.len()];
                find_rates(bins, blended);
                // Read in the loop, it would be gathered again for every lane.
                let raw_weight = step.raw_weight;
                for (rate, &raw) in blended.iter_mut().zip(probabilities) {
                    *rate = if *rate < 0.0 { raw } else { *rate + raw * raw_weight };
                }
                let bytes = positions.start * format.bytes()..positions.end * format.bytes();
                narrow(format, blended, predictions.slice_mut(bytes));
                if let Some(bin_ids) = bin_ids {
                    bin_ids.slice_mut(positions).iter_mut().zip(bins).for_each(|(id, &bin)| *id = bin.into());
                }
            },
        );
    });
    Ok(())
}
