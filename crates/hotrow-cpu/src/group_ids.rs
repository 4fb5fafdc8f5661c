use std::ops::Range;

use hotrow_backend::{
    Buffer, Result,
    kernel::{GroupIds, Locate},
    records::{NONE, Run, Term},
    sort::{self, FROM_HIGH_WORDS, FROM_LOW_WORDS, Pass},
};
use rayon::prelude::*;

use crate::view::{self, View};

/// As many bits as keep one stretch's counts and write positions in the first-level cache.
const DIGIT_BITS: u32 = 11;
/// The fewest items worth a thread.
const STRETCH_ITEMS: usize = 8192;

/// A word of a key, and the key's position.
type Item = [u32; 2];

pub fn scratch_bytes(step: &GroupIds) -> usize {
    2 * step.index.ids * size_of::<Item>()
}

/// Splits the items among the threads.
fn stretches(count: usize) -> Vec<Range<usize>> {
    let length = count.div_ceil(rayon::current_num_threads()).max(STRETCH_ITEMS);
    (0..count).step_by(length).map(|first| first..count.min(first + length)).collect()
}

pub fn group_ids(step: &GroupIds, scratch: &Buffer) -> Result<()> {
    let count = step.index.ids;
    let keys = view::read::<u64>(&step.index.keys, count)?;
    let (mut sorted, mut spare) = (View::<Item>::of(scratch)?, View::<Item>::of(scratch)?.skip(count));
    for pass in sort::passes(step.layout.end_key, DIGIT_BITS) {
        let last = sorted.slice(0..count);
        match pass.source {
            FROM_LOW_WORDS => scatter_digits(pass, count, spare, |item| [keys[item] as u32, item as u32]),
            FROM_HIGH_WORDS => {
                scatter_digits(pass, count, spare, |item| [(keys[last[item][1] as usize] >> 32) as u32, last[item][1]]);
            }
            _ => scatter_digits(pass, count, spare, |item| last[item]),
        }
        (sorted, spare) = (spare, sorted);
    }
    let sorted = sorted.slice(0..count);
    if step.layout.end_key > u64::from(u32::MAX) {
        write_runs(step, sorted, |item| keys[sorted[item][1] as usize])
    } else {
        write_runs(step, sorted, |item| sorted[item][0].into())
    }
}

fn scatter_digits(pass: Pass, count: usize, output: View<'_, Item>, item_at: impl Fn(usize) -> Item + Sync) {
    let digit_of = |item: Item| (item[0] >> pass.shift) as usize & ((1 << pass.bits) - 1);
    let stretches = stretches(count);
    let count_digits = |stretch: &Range<usize>| {
        let mut counts = vec![0u32; 1 << pass.bits];
        stretch.clone().for_each(|item| counts[digit_of(item_at(item))] += 1);
        counts
    };
    let mut places: Vec<_> = stretches.par_iter().map(count_digits).collect();
    let mut next = 0;
    for digit in 0..1 << pass.bits {
        for counts in &mut places {
            (counts[digit], next) = (next, next + counts[digit]);
        }
    }
    stretches.into_par_iter().zip(places).for_each(|(stretch, mut places)| {
        for item in stretch.map(&item_at) {
            let place = &mut places[digit_of(item)];
            *output.at(*place as usize) = item;
            *place += 1;
        }
    });
}

fn write_runs(step: &GroupIds, sorted: &[Item], key_at: impl Fn(usize) -> u64 + Sync) -> Result<()> {
    let (layout, index) = (&step.layout, &step.index);
    let (slots, terms) = (view::read::<u32>(&index.slots, index.ids)?, view::read::<Term>(&index.terms, index.ids)?);
    let (positions, run_of) = (View::of(&index.positions)?, View::of(&index.run_of)?);
    let (sorted_terms, runs) = (View::of(&index.sorted_terms)?, View::of(&index.runs)?);
    let weights = view::weights(index)?;
    let starts_run = |item: usize| item == 0 || key_at(item) != key_at(item - 1);
    let stretches = stretches(index.ids);
    let mut earlier: Vec<_> =
        stretches.par_iter().map(|items| items.clone().filter(|&item| starts_run(item)).count()).collect();
    let run_count = earlier.iter_mut().fold(0, |total, count| total + std::mem::replace(count, total));
    stretches.into_par_iter().zip(earlier).for_each(|(items, mut started)| {
        for item in items {
            let position = sorted[item][1] as usize;
            if starts_run(item) {
                *runs.at(started) = Run { key: key_at(item), start: item as u32, slot: slots[position] };
                started += 1;
            }
            *positions.at(item) = position as u32;
            *run_of.at(item) = started as u32 - 1;
            let Term { cell, scale } = terms[position];
            *sorted_terms.at(item) = Term { cell, scale: weights.get(position).map_or(scale, |weight| scale * weight) };
        }
    });
    *runs.at(run_count) = Run { key: u64::MAX, start: index.ids as u32, slot: NONE };

    let group_runs = view::write::<u32>(&index.group_runs, layout.groups + 1)?;
    for (first_run, &key) in group_runs.iter_mut().zip(view::read::<u64>(&layout.group_keys, layout.groups + 1)?) {
        *first_run = runs.slice(0..run_count).partition_point(|run| run.key < key) as u32;
    }
    Ok(())
}

pub fn locate(Locate { index }: &Locate) -> Result<()> {
    let (slots, runs) = (View::<u32>::of(&index.slots)?, View::<Run>::of(&index.runs)?);
    let positions = view::read::<u32>(&index.positions, index.ids)?;
    let items = positions.par_iter().zip(view::read::<u32>(&index.run_of, index.ids)?).with_min_len(STRETCH_ITEMS);
    items.for_each(|(&position, &run)| *slots.at(position as usize) = runs.get(run as usize).slot);
    Ok(())
}
