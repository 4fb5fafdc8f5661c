//! `check_ids` reads a caller's offsets, ids and weights. It writes the batch's index: the offsets, each position's
//! slot and weight, its row and term if asked, and the verdict. It reports the first bad offset or id.
//!
//! One thread checks the offsets. A task then takes consecutive bags of one feature.

use std::ops::Range;

use bytemuck::Pod;
use hotrow_backend::{
    Key, Result, Row, Slot,
    kernel::{BatchShape, CheckIds, Layout},
    records::{BAD_ID, BAD_OFFSET, Fault, Feature, KEYED_SLOT, Progress, SKIPPED_ID, SOUND, Term, Verdict},
};
use rayon::prelude::*;

use crate::{
    Context, Execute,
    isa::Isa,
    view::{Buffers, split_off, weights_range},
};

/// The most bags in one task.
const TASK_BAGS: usize = 512;

/// What is written for each position of a batch, or of one task. An array that the batch does not need is empty.
struct Outputs<'a> {
    slots: &'a mut [Slot],
    weights: &'a mut [f32],
    rows: &'a mut [Row],
    terms: &'a mut [Term],
}

impl<'a> Outputs<'a> {
    fn of(CheckIds { index, with_rows, .. }: &'a CheckIds, buffers: &'a Buffers) -> Result<Self> {
        let row_count = if *with_rows { index.ids } else { 0 };
        Ok(Self {
            slots: buffers.write(&index.slots, 0..index.ids)?,
            weights: buffers.write(&index.slots, weights_range(index))?,
            rows: buffers.write(&index.rows, 0..row_count)?,
            terms: buffers.write(&index.terms, 0..row_count)?,
        })
    }

    fn split_off(&mut self, count: usize) -> Self {
        let (weight_count, row_count) = (count.min(self.weights.len()), count.min(self.rows.len()));
        Self {
            slots: split_off(&mut self.slots, count),
            weights: split_off(&mut self.weights, weight_count),
            rows: split_off(&mut self.rows, row_count),
            terms: split_off(&mut self.terms, row_count),
        }
    }
}

impl Execute for CheckIds {
    fn execute(&self, Context { buffers, isa, .. }: Context<'_>) -> Result<()> {
        let (layout, index) = (&self.layout, &self.index);
        let offsets = buffers.write::<u32>(&index.offsets, 0..index.shape.bags + 1)?;
        let mut found = match &self.offsets {
            Some(given) if given.wide => {
                copy_offsets::<i64>(layout, index.ids, buffers.read(&given.buffer, 0..offsets.len())?, offsets)
            }
            Some(given) => {
                copy_offsets::<i32>(layout, index.ids, buffers.read(&given.buffer, 0..offsets.len())?, offsets)
            }
            None => {
                offsets.iter_mut().zip(0..).for_each(|(offset, position)| *offset = position);
                None
            }
        };
        let mut unwritten = Outputs::of(self, buffers)?;
        if found.is_none() {
            let copy_ids = if self.ids.wide { copy_ids::<i64> } else { copy_ids::<i32> };
            let bad = copy_ids(self, buffers, offsets, &mut unwritten, isa)?;
            found = bad.first;
            if layout.skips_bad_ids {
                buffers.only::<Progress>(&layout.progress)?.skipped_ids += bad.count;
                found = found.map(|first| Fault { kind: SKIPPED_ID, skipped: bad.count as u32, ..first });
            }
        }
        // What is left is the padding or, if the offsets are bad, every position.
        unwritten.slots.fill(Slot::NONE);
        unwritten.weights.fill(0.0);
        unwritten.rows.fill(layout.end_row);
        buffers.only::<Verdict>(&index.verdict)?.kind =
            found.map(|fault| fault.kind).filter(|&kind| kind != SKIPPED_ID).unwrap_or(SOUND);
        found.map_or(Ok(()), |fault| {
            buffers.report(&self.report, with_feature(&index.shape, Fault { ids: index.ids as u32, ..fault }))
        })
    }
}

/// Adds to a fault the feature and the sample of its bag.
fn with_feature(shape: &BatchShape, fault: Fault) -> Fault {
    let feature = shape.features.partition_point(|feature| feature.first_bag <= fault.bag) - 1;
    Fault {
        feature: feature as u32,
        samples: fault.bag - shape.features[feature].first_bag,
        bags: shape.bags as u32,
        ..fault
    }
}

/// Copies the `given` offsets up to the first bad one, and returns its fault.
pub fn copy_offsets<T: Copy + Into<i64>>(layout: &Layout, ids: usize, given: &[T], own: &mut [u32]) -> Option<Fault> {
    let (last, mut allowed) = (given.len() - 1, 0..=0);
    for (position, &offset) in given.iter().enumerate() {
        let value = offset.into();
        let leaves_ids = position == last && value < ids as i64 && !layout.allows_padding;
        if !allowed.contains(&value) || leaves_ids {
            let (position, value) = (position as u32, value as u64);
            return Some(Fault { kind: BAD_OFFSET, position, bag: position.max(1) - 1, value, ..Fault::default() });
        }
        own[position] = value as u32;
        allowed = value..=ids as i64;
    }
    None
}

#[derive(Default)]
struct BadIds {
    count: u64,
    first: Option<Fault>,
}

impl BadIds {
    fn then(self, later: Self) -> Self {
        Self { count: self.count + later.count, first: self.first.or(later.first) }
    }
}

/// Splits the outputs of every bag's ids off `unwritten`, and writes them.
fn copy_ids<T: Pod + Into<i64> + Sync>(
    kernel: &CheckIds,
    buffers: &Buffers,
    offsets: &[u32],
    unwritten: &mut Outputs<'_>,
    isa: Isa,
) -> Result<BadIds> {
    let (layout, index) = (&kernel.layout, &kernel.index);
    let ids = buffers.read::<T>(&kernel.ids.buffer, 0..index.ids)?;
    let weights = kernel.weights.as_ref().map(|weights| buffers.read::<f32>(weights, 0..index.ids)).transpose()?;
    let copy_bags = |(feature, samples, outputs): (&Feature, Range<u32>, Outputs<'_>)| {
        let feature @ Feature { rows: table_rows, first_bag, .. } = *feature;
        let offsets = &offsets[(first_bag + samples.start) as usize..][..=samples.len()];
        let positions = offsets[0] as usize..offsets[samples.len()] as usize;
        let (ids, mut count) = (ids[positions.clone()].iter().map(|&id| id.into() as u64), 0);
        isa.run(
            #[inline(always)]
            || {
                if feature.is_keyed() {
                    outputs.slots.fill(Slot(KEYED_SLOT + feature.first_row.0 as u32));
                    outputs.weights.copy_from_slice(weights.map_or(&[], |weights| &weights[positions.clone()]));
                    outputs.rows.iter_mut().zip(ids.clone()).for_each(|(row, key)| *row = Row(key));
                    return write_terms(layout, &feature, samples.start, offsets, outputs.terms);
                }
                let (mut bad, end_row) = (0, layout.end_row);
                for (slot, id) in outputs.slots.iter_mut().zip(ids.clone()) {
                    *slot = if id < table_rows { feature.slot_of(Key(id)) } else { Slot::NONE };
                    bad += u64::from(id >= table_rows);
                }
                count = bad;
                if let Some(weights) = weights {
                    let given = weights[positions.clone()].iter().zip(ids.clone());
                    for (own, (&weight, id)) in outputs.weights.iter_mut().zip(given) {
                        *own = if id < table_rows { weight } else { 0.0 };
                    }
                }
                if kernel.with_rows {
                    for (row, id) in outputs.rows.iter_mut().zip(ids.clone()) {
                        *row = if id < table_rows { feature.row_of(Key(id)) } else { end_row };
                    }
                    write_terms(layout, &feature, samples.start, offsets, outputs.terms);
                }
            },
        );
        let (position, value) = (count > 0).then(|| positions.zip(ids).find(|&(_, id)| id >= table_rows))??;
        let bag = first_bag + samples.start + offsets.partition_point(|&offset| offset as usize <= position) as u32 - 1;
        let first = Some(Fault { kind: BAD_ID, position: position as u32, bag, value, ..Fault::default() });
        Some(BadIds { count, first })
    };
    let mut tasks = Vec::with_capacity(index.shape.features.len() + index.shape.bags / TASK_BAGS);
    for feature in &index.shape.features {
        for first in (0..feature.samples).step_by(TASK_BAGS) {
            let samples = first..feature.samples.min(first + TASK_BAGS as u32);
            let [start, end] =
                [samples.start, samples.end].map(|sample| offsets[(feature.first_bag + sample) as usize]);
            tasks.push((feature, samples, unwritten.split_off((end - start) as usize)));
        }
    }
    // Features with few bags go to a thread several at a time.
    let tasks = tasks.into_par_iter().with_min_len(TASK_BAGS / index.shape.usual_samples() as usize);
    Ok(tasks.filter_map(copy_bags).reduce(BadIds::default, BadIds::then))
}

/// Writes the `terms` of consecutive bags of a feature. `offsets` start with that of the bag of `first_sample`.
#[inline(always)]
fn write_terms(layout: &Layout, feature: &Feature, first_sample: u32, offsets: &[u32], mut terms: &mut [Term]) {
    for (&[first, end], sample) in offsets.array_windows().zip(first_sample..) {
        let scale = if layout.mean { 1.0 / (end - first) as f32 } else { 1.0 };
        let terms = split_off(&mut terms, (end - first) as usize);
        if layout.sequence {
            terms
                .iter_mut()
                .zip(first..)
                .for_each(|(term, position)| *term = Term { element: position * feature.width, scale });
        } else {
            terms.fill(Term { element: feature.first_element + sample * feature.pitch, scale });
        }
    }
}
