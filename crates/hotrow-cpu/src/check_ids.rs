use bytemuck::Pod;
use hotrow_backend::{
    Buffer, Result,
    kernel::{BatchShape, CheckIds},
    records::{BAD_ID, BAD_OFFSET, Fault, NONE, Progress, SOUND, Term, Verdict},
};
use rayon::prelude::*;

use crate::view::{self, View};

/// Bags in one task.
const TASK_BAGS: usize = 512;

pub fn check_ids(step: &CheckIds) -> Result<()> {
    let (layout, index) = (&step.layout, &step.index);
    let offsets = view::write::<u32>(&index.offsets, index.shape.bags + 1)?;
    let mut found = match &step.offsets {
        Some(given) if given.wide => copy_offsets::<i64>(&given.buffer, index.ids, offsets)?,
        Some(given) => copy_offsets::<i32>(&given.buffer, index.ids, offsets)?,
        None => {
            offsets.iter_mut().zip(0..).for_each(|(offset, position)| *offset = position);
            None
        }
    };
    let used = if found.is_some() { 0 } else { offsets[index.shape.bags] as usize };
    if found.is_none() {
        let bad = if step.ids.wide { copy_ids::<i64>(step, offsets)? } else { copy_ids::<i32>(step, offsets)? };
        if layout.skips_bad_ids {
            view::only::<Progress>(&layout.progress)?.skipped_ids += bad.count;
        } else {
            found = bad.first;
        }
    }
    view::write(&index.slots, index.ids)?[used..].fill(NONE);
    if index.weighted {
        view::write(&index.slots, 2 * index.ids)?[index.ids + used..].fill(0.0_f32);
    }
    if step.with_keys {
        view::write(&index.keys, index.ids)?[used..].fill(layout.end_key);
    }
    view::only::<Verdict>(&index.verdict)?.kind = found.map_or(SOUND, |fault| fault.kind);
    found.map_or(Ok(()), |fault| {
        view::report(&step.report, placed(&index.shape, Fault { ids: index.ids as u32, ..fault }))
    })
}

/// Adds the feature and sample of its bag.
fn placed(shape: &BatchShape, fault: Fault) -> Fault {
    let feature = shape.features.partition_point(|feature| feature.first_bag <= fault.bag) - 1;
    Fault { feature: feature as u32, samples: fault.bag - shape.features[feature].first_bag, ..fault }
}

fn copy_offsets<T: Pod + Into<i64>>(given: &Buffer, ids: usize, own: &mut [u32]) -> Result<Option<Fault>> {
    let mut allowed = 0..=0;
    for (position, &offset) in view::read::<T>(given, own.len())?.iter().enumerate() {
        let value = offset.into();
        if !allowed.contains(&value) {
            let (position, value) = (position as u32, value as u64);
            return Ok(Some(Fault { kind: BAD_OFFSET, position, bag: position.max(1) - 1, value, ..Fault::default() }));
        }
        own[position] = value as u32;
        allowed = value..=ids as i64;
    }
    Ok(None)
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

fn copy_ids<T: Pod + Into<i64> + Sync>(step: &CheckIds, offsets: &[u32]) -> Result<BadIds> {
    let (layout, index) = (&step.layout, &step.index);
    let ids = view::read::<T>(&step.ids.buffer, index.ids)?;
    let weights = step.weights.as_ref().map(|weights| view::read::<f32>(weights, index.ids)).transpose()?;
    let (slots, keys, terms) = (View::of(&index.slots)?, View::of(&index.keys)?, View::of(&index.terms)?);
    let own_weights = View::<f32>::of(&index.slots)?.skip(index.ids);
    let of_features = index.shape.features.par_iter().map(|feature| {
        let copy_bag = |sample: u32| {
            let bag = feature.first_bag + sample;
            let positions = offsets[bag as usize] as usize..offsets[bag as usize + 1] as usize;
            let ids = ids[positions.clone()].iter().map(|&id| id.into() as u64);
            for (slot, id) in slots.slice_mut(positions.clone()).iter_mut().zip(ids.clone()) {
                *slot = if id < feature.rows { feature.first_slot.saturating_add(id as u32) } else { NONE };
            }
            if let Some(weights) = weights {
                for (position, id) in positions.clone().zip(ids.clone()) {
                    *own_weights.at(position) = if id < feature.rows { weights[position] } else { 0.0 };
                }
            }
            if step.with_keys {
                for (key, id) in keys.slice_mut(positions.clone()).iter_mut().zip(ids.clone()) {
                    *key = if id < feature.rows { feature.first_key + id } else { layout.end_key };
                }
                let scale = if layout.mean { 1.0 / positions.len() as f32 } else { 1.0 };
                let bag_cell = feature.first_cell + sample * feature.pitch;
                for (term, position) in terms.slice_mut(positions.clone()).iter_mut().zip(positions.clone()) {
                    *term =
                        Term { cell: if layout.sequence { position as u32 * feature.width } else { bag_cell }, scale };
                }
            }
            let mut bad = positions.zip(ids).filter(|&(_, id)| id >= feature.rows);
            let (position, value) = bad.next()?;
            let first = Some(Fault { kind: BAD_ID, position: position as u32, bag, value, ..Fault::default() });
            Some(BadIds { count: 1 + bad.count() as u64, first })
        };
        (0..feature.samples)
            .into_par_iter()
            .with_min_len(TASK_BAGS)
            .filter_map(copy_bag)
            .reduce(BadIds::default, BadIds::then)
    });
    Ok(of_features.with_min_len(TASK_BAGS / index.shape.usual_samples() as usize).reduce(BadIds::default, BadIds::then))
}
