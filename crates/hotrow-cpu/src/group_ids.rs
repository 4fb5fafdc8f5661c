//! Kernels that turn a checked batch into runs, and runs back into positions.
//!
//! - `group_ids` reads each position's row, term and weight. It writes the sorted terms, the runs, each group's first
//!   run and, if a later kernel needs them, the sorted positions. Threads share out the tables, so that each is sorted
//!   within one core's cache, and a large table is split among all threads. Bad ids and padding get no run, and
//!   `run_of` is left unwritten, since no CPU kernel reads it.
//! - `locate` reads the runs and the sorted positions, and writes each position's slot. A task takes consecutive runs.

use std::ops::Range;

use hotrow_backend::{
    Buffer, Key, Result, Row, Slot,
    kernel::{BatchIndex, GroupIds, Locate},
    records::{BAD_OFFSET, Feature, Run, Term},
};
use rayon::prelude::*;

use crate::{
    Context, Execute,
    isa::Isa,
    sort::{Item, sort},
    view::{Buffers, Shared, split_off},
};

/// The most items in one task.
const TASK_ITEMS: usize = 8192;

fn task_ranges(items: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    items.clone().step_by(TASK_ITEMS).map(move |first| first..items.end.min(first + TASK_ITEMS))
}

/// Consecutive positions of one feature, and the items that they become. A bad id becomes no item.
struct Task<'a> {
    feature: &'a Feature,
    positions: Range<usize>,
    items: Range<usize>,
}

fn rows_of(feature: &Feature) -> Range<Row> {
    feature.first_row..feature.first_row + feature.rows
}

/// The features in row order. One of a keyed table has the rows of its whole pool, which is sorted as one table.
fn features_with_rows(index: &BatchIndex, group_rows: &[Row]) -> Vec<Feature> {
    let with_rows = |&feature: &Feature| {
        let [first_row, end_row] = [0, 1].map(|next| group_rows[feature.group as usize + next]);
        if feature.is_keyed() { Feature { first_row, rows: end_row - first_row, ..feature } } else { feature }
    };
    index.shape.grouped.iter().map(with_rows).collect()
}

/// The tasks in row order, and within a table in position order.
fn list_tasks<'a>(
    buffers: &Buffers,
    index: &BatchIndex,
    features: &'a [Feature],
    rows: &[Row],
    isa: Isa,
) -> Result<Vec<Task<'a>>> {
    if buffers.verdict(index)? == BAD_OFFSET {
        return Ok(Vec::new());
    }
    let offsets = buffers.read::<u32>(&index.offsets, 0..index.shape.bags + 1)?;
    let of_features = features.iter().flat_map(|feature| {
        let [first, end] = [0, feature.samples].map(|sample| offsets[(feature.first_bag + sample) as usize] as usize);
        task_ranges(first..end).map(move |positions| Task { feature, positions, items: 0..0 })
    });
    let mut tasks: Vec<_> = of_features.collect();
    tasks.par_iter_mut().for_each(|task| {
        let (rows, end_row) = (&rows[task.positions.clone()], rows_of(task.feature).end);
        isa.run(
            #[inline(always)]
            || task.items.end = rows.iter().filter(|&&row| row < end_row).count(),
        );
    });
    tasks.iter_mut().fold(0, |before, task| {
        task.items = before..before + task.items.end;
        task.items.end
    });
    Ok(tasks)
}

impl Execute for GroupIds {
    fn scratch_bytes(&self) -> Option<usize> {
        Some(self.index.ids * (size_of::<Run>() + size_of::<Item>()))
    }

    fn execute(&self, context @ Context { buffers, isa, .. }: Context<'_>) -> Result<()> {
        let scratch = context.scratch()?;
        let (GroupIds { layout, index }, sorter) = (self, Sorter::new(self, buffers, isa)?);
        let group_rows = buffers.read::<Row>(&layout.group_rows, 0..layout.groups + 1)?;
        let (features, mut rest) = (features_with_rows(index, group_rows), Sorted::of(buffers, index, scratch)?);
        let tasks = list_tasks(buffers, index, &features, sorter.rows, isa)?;
        let tables = tasks.chunk_by(|one, next| one.feature.first_row == next.feature.first_row);
        let tables: Vec<_> =
            tables.map(|table| (table, rest.split_off(table.iter().map(|task| task.items.len()).sum()))).collect();
        let lists: Vec<&[Run]> =
            tables.into_par_iter().flat_map_iter(|(table, sorted)| sorter.group_table(table, sorted)).collect();

        let run_count: usize = lists.iter().map(|list| list.len()).sum();
        let runs = buffers.write::<Run>(&index.runs, 0..run_count + 1)?;
        runs[run_count] =
            Run { row: Row(u64::MAX), start: tasks.last().map_or(0, |last| last.items.end as u32), slot: Slot::NONE };
        let mut rest = &mut *runs;
        let shares: Vec<_> = lists.iter().map(|list| split_off(&mut rest, list.len())).collect();
        shares.into_par_iter().zip(lists).for_each(|(share, list)| share.copy_from_slice(list));

        let group_runs = buffers.write::<u32>(&index.group_runs, 0..layout.groups + 1)?;
        for (first_run, &row) in group_runs.iter_mut().zip(group_rows) {
            *first_run = runs.partition_point(|run| run.row < row) as u32;
        }
        Ok(())
    }
}

/// What the sort writes for a batch, or for one of its tables. Each array has an entry for each item.
struct Sorted<'a> {
    /// The low word of a key, and a position or an element.
    items: &'a mut [Item],
    positions: &'a mut [u32],
    terms: &'a mut [Term],
    /// The runs, with gaps: until all are counted, each task's runs start where its items do.
    loose_runs: &'a mut [Run],
}

impl<'a> Sorted<'a> {
    fn of(buffers: &'a Buffers, index: &'a BatchIndex, scratch: &'a Buffer) -> Result<Self> {
        let first_item = index.ids * size_of::<Run>() / size_of::<Item>();
        Ok(Self {
            items: buffers.write(scratch, first_item..first_item + index.ids)?,
            positions: buffers.write(&index.positions, 0..index.ids)?,
            terms: buffers.write(&index.sorted_terms, 0..index.ids)?,
            loose_runs: buffers.write(scratch, 0..index.ids)?,
        })
    }

    fn split_off(&mut self, count: usize) -> Self {
        Self {
            items: split_off(&mut self.items, count),
            positions: split_off(&mut self.positions, count),
            terms: split_off(&mut self.terms, count),
            loose_runs: split_off(&mut self.loose_runs, count),
        }
    }
}

/// Takes a table through every stage while it is in one core's cache.
struct Sorter<'a> {
    isa: Isa,
    /// Whether an item holds its term's element instead of its position, which saves looking the term up. Nothing needs
    /// a position if every scale is 1 and no row is cached.
    holds_elements: bool,
    rows: &'a [Row],
    terms: &'a [Term],
    weights: &'a [f32],
}

impl<'a> Sorter<'a> {
    fn new(GroupIds { layout, index }: &'a GroupIds, buffers: &'a Buffers, isa: Isa) -> Result<Self> {
        let is_on_device = index.shape.features.iter().all(|feature| feature.first_slot != Slot::NONE);
        Ok(Self {
            isa,
            holds_elements: is_on_device && !layout.mean && !index.weighted && !index.shape.is_merged,
            rows: buffers.read(&index.rows, 0..index.ids)?,
            terms: buffers.read(&index.terms, 0..index.ids)?,
            weights: buffers.weights(index)?,
        })
    }

    /// Sorts the positions of one table's tasks. Returns the table's runs, as several consecutive lists.
    fn group_table(&self, table: &[Task<'_>], sorted: Sorted<'a>) -> Vec<&'a [Run]> {
        let mut rest = &mut *sorted.items;
        let shares: Vec<_> = table.iter().map(|task| split_off(&mut rest, task.items.len())).collect();
        table.par_iter().zip(shares).for_each(|(task, items)| self.list_items(task, items));
        let (feature, first_item) = (table[0].feature, table[0].items.start);
        let (items, spare) = (&mut *sorted.items, bytemuck::cast_slice_mut(sorted.terms));
        let bits = u64::BITS - (feature.rows - 1).leading_zeros();
        sort(items, spare, bits.min(32), self.rows.len());
        if bits <= 32 {
            return self.write_table(feature, first_item, sorted, |[low_word, _]| Key(low_word.into()));
        }
        // A table with more than 2^32 rows is always cached, so its items hold positions.
        let key_of = |[_, position]: Item| Key(self.rows[position as usize] - feature.first_row);
        items.par_iter_mut().with_min_len(TASK_ITEMS).for_each(|item| item[0] = (key_of(*item).0 >> 32) as u32);
        sort(items, spare, bits - 32, self.rows.len());
        self.write_table(feature, first_item, sorted, key_of)
    }

    fn list_items(&self, Task { feature, positions, .. }: &Task<'_>, items: &mut [Item]) {
        let (own_rows, holds_elements) = (rows_of(feature), self.holds_elements);
        let given = self.rows[positions.clone()].iter().zip(&self.terms[positions.clone()]).zip(positions.clone());
        let item_of = |((&row, term), position): ((&Row, &Term), usize)| {
            [(row - own_rows.start) as u32, if holds_elements { term.element } else { position as u32 }]
        };
        if items.len() == positions.len() {
            self.isa.run(
                #[inline(always)]
                || items.iter_mut().zip(given).for_each(|(item, given)| *item = item_of(given)),
            );
        } else {
            let sound = given.filter(|((row, _), _)| own_rows.contains(row));
            items.iter_mut().zip(sound).for_each(|(item, given)| *item = item_of(given));
        }
    }

    /// Writes the terms and runs of a table's sorted items, which start at `first_item` among those of the batch.
    fn write_table(
        &self,
        feature: &Feature,
        first_item: usize,
        Sorted { items, positions, terms, loose_runs }: Sorted<'a>,
        key_of: impl Fn(Item) -> Key + Sync,
    ) -> Vec<&'a [Run]> {
        let tasks = loose_runs.par_chunks_mut(TASK_ITEMS).enumerate();
        let tasks = tasks.zip(positions.par_chunks_mut(TASK_ITEMS)).zip(terms.par_chunks_mut(TASK_ITEMS));
        let lists = tasks.map(|(((task, runs), positions), terms)| {
            let (before, items) = items[..task * TASK_ITEMS + runs.len()].split_at(task * TASK_ITEMS);
            self.write_terms(items, positions, terms);
            let mut last_key = before.last().map_or(Key(u64::MAX), |&item| key_of(item));
            let (feature, mut count) = (*feature, 0);
            for (&item, start) in items.iter().zip(first_item + before.len()..) {
                // Writing a run for every item, and keeping few, avoids a branch that cannot be predicted.
                let key = key_of(item);
                runs[count] = Run { row: feature.row_of(key), start: start as u32, slot: feature.slot_of(key) };
                count += usize::from(key != std::mem::replace(&mut last_key, key));
            }
            &runs[..count]
        });
        lists.collect()
    }

    fn write_terms(&self, items: &[Item], positions: &mut [u32], terms: &mut [Term]) {
        let items = items.iter().zip(terms);
        if self.holds_elements {
            return self.isa.run(
                #[inline(always)]
                || items.for_each(|(&[_, element], term)| *term = Term { element, scale: 1.0 }),
            );
        }
        for ((&[_, position], term), sorted_position) in items.zip(positions) {
            (*sorted_position, *term) = (position, self.terms[position as usize]);
            if let Some(weight) = self.weights.get(position as usize) {
                term.scale *= weight;
            }
        }
    }
}

impl Execute for Locate {
    fn execute(&self, Context { buffers, .. }: Context<'_>) -> Result<()> {
        let Locate { layout, index } = self;
        let slots = Shared::from(buffers.write::<Slot>(&index.slots, 0..index.ids)?);
        let positions = buffers.read::<u32>(&index.positions, 0..index.ids)?;
        let run_count = buffers.read::<u32>(&index.group_runs, 0..layout.groups + 1)?[layout.groups] as usize;
        buffers.read::<Run>(&index.runs, 0..run_count + 1)?.par_windows(2).with_min_len(TASK_ITEMS / 4).for_each(
            |pair| {
                for &position in &positions[pair[0].start as usize..pair[1].start as usize] {
                    // SAFETY: `group_ids` put each position in one run at most, so no other task writes this position's slot.
                    unsafe { slots.set(position as usize, pair[0].slot) };
                }
            },
        );
        Ok(())
    }
}
