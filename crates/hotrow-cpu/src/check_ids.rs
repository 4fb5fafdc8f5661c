use bytemuck::Pod;
use hotrow_backend::{
    Result,
    kernel::CheckIds,
    records::{BAD_ID, BAD_OFFSET, Fault, Feature, NONE, SOUND, Term, Verdict},
};
use rayon::prelude::*;

use crate::view::{self, View};

/// Bags in one task.
const TASK_BAGS: usize = 512;

pub fn check_ids(step: &CheckIds) -> Result<()> {
    let index = &step.index;
    let bad_offset = if step.offsets.wide { copy_offsets::<i64>(step)? } else { copy_offsets::<i32>(step)? };
    let (found, used) = if bad_offset.is_some() {
        (bad_offset, 0)
    } else {
        let used = View::<u32>::of(&index.offsets)?.get(step.layout.grouped.len() * index.samples);
        (if step.ids.wide { copy_ids::<i64>(step)? } else { copy_ids::<i32>(step)? }, used as usize)
    };
    view::write(&index.slots, index.ids)?[used..].fill(NONE);
    if step.for_sorting {
        view::write(&index.keys, index.ids)?[used..].fill(step.layout.end_key);
    }
    view::only::<Verdict>(&index.verdict)?.kind = found.map_or(SOUND, |fault| fault.kind);
    let (samples, ids) = (index.samples as u32, index.ids as u32);
    found.map_or(Ok(()), |fault| view::report(&step.report, Fault { samples, ids, ..fault }))
}

fn copy_offsets<T: Pod + Into<i64>>(step: &CheckIds) -> Result<Option<Fault>> {
    let count = step.layout.grouped.len() * step.index.samples + 1;
    let own = view::write::<u32>(&step.index.offsets, count)?;
    let mut allowed = 0..=0;
    for (position, &offset) in view::read::<T>(&step.offsets.buffer, count)?.iter().enumerate() {
        let value = offset.into();
        if !allowed.contains(&value) {
            let (position, value) = (position as u32, value as u64);
            return Ok(Some(Fault { kind: BAD_OFFSET, position, bag: position.max(1) - 1, value, ..Fault::default() }));
        }
        own[position] = value as u32;
        allowed = value..=step.index.ids as i64;
    }
    Ok(None)
}

fn copy_ids<T: Pod + Into<i64> + Sync>(step: &CheckIds) -> Result<Option<Fault>> {
    let (layout, index) = (&step.layout, &step.index);
    let bags = layout.grouped.len() * index.samples;
    let features = view::read::<Feature>(&layout.features, layout.grouped.len())?;
    let offsets = view::read::<u32>(&index.offsets, bags + 1)?;
    let ids = view::read::<T>(&step.ids.buffer, index.ids)?;
    let (slots, keys, terms) = (View::of(&index.slots)?, View::of(&index.keys)?, View::of(&index.terms)?);
    let copy_bag = |bag: usize| {
        let (feature, positions) = (&features[bag / index.samples], offsets[bag] as usize..offsets[bag + 1] as usize);
        let ids = ids[positions.clone()].iter().map(|&id| id.into() as u64);
        for (slot, id) in slots.slice_mut(positions.clone()).iter_mut().zip(ids.clone()) {
            *slot = if id < feature.rows { feature.first_slot.saturating_add(id as u32) } else { NONE };
        }
        if step.for_sorting {
            for (key, id) in keys.slice_mut(positions.clone()).iter_mut().zip(ids.clone()) {
                *key = if id < feature.rows { feature.first_key + id } else { layout.end_key };
            }
            let cell = (bag % index.samples * layout.output_width) as u32 + feature.column;
            let scale = if layout.mean { 1.0 / positions.len() as f32 } else { 1.0 };
            terms.slice_mut(positions.clone()).fill(Term { cell, scale });
        }
        let (position, value) = positions.zip(ids).find(|&(_, id)| id >= feature.rows)?;
        Some(Fault { kind: BAD_ID, position: position as u32, bag: bag as u32, value, ..Fault::default() })
    };
    Ok((0..bags).into_par_iter().with_min_len(TASK_BAGS).filter_map(copy_bag).min_by_key(|fault| fault.position))
}
