//! Kernels that visit the key of each run of a batch. A task takes consecutive runs.
//!
//! - `fill_keys` reads the runs and their records, and writes the slots of the keys that are not admitted.
//! - `name_runs` reads the runs and their records, and writes a copy of the runs.
//! - `train_keys` reads the runs, and writes their records, the counters and the clock.

use hotrow_backend::{
    Result, Row,
    kernel::{FillKeys, Filling, NameRuns, TrainKeys},
    key_map::{KeyClock, KeyMap, KeyRecord},
    records::{ADMISSIONS, ADMITTED_KEY, CHANGED, EXPIRIES, KEYS, Run, SKIPPED, SOUND, WAITING_ROW},
};
use rayon::prelude::*;

use crate::{
    Context, Execute,
    rows::SlotsView,
    view::{Buffers, split_off},
};

const TASK_RUNS: usize = 4096;

/// The records that have rows, and the clock.
fn records_and_clock<'a>(buffers: &'a Buffers, map: &'a KeyMap) -> Result<(&'a [KeyRecord], u64)> {
    Ok((buffers.read(&map.records, 0..map.rows() as usize)?, buffers.read::<KeyClock>(&map.clock, 0..1)?[0].now))
}

impl Execute for FillKeys {
    fn execute(&self, Context { buffers, isa, .. }: Context<'_>) -> Result<()> {
        let Self { map, index, group, filling, .. } = self;
        if *filling == Filling::Admitted && buffers.verdict(index)? != SOUND {
            return Ok(());
        }
        let ((records, now), slots) = (records_and_clock(buffers, map)?, SlotsView::of(buffers, &self.slots)?);
        let bounds = buffers.read::<u32>(&index.group_runs, *group..group + 2)?;
        let runs = buffers.read::<Run>(&index.runs, bounds[0] as usize..bounds[1] as usize + 1)?;
        runs.par_windows(2).with_min_len(TASK_RUNS).for_each(|pair| {
            let record = &records[(pair[0].row - map.first_row) as usize];
            let Some(table) = record.table().map(|table| &map.tables[table]) else { return };
            let (count, waits) = (record.count_at(table, now), table.admit_after > 0);
            let is_initial = match filling {
                _ if count == ADMITTED_KEY => return,
                Filling::ForReading => false,
                Filling::ForTraining => !waits,
                Filling::Admitted if waits && table.raised(count, pair[1].start - pair[0].start) == ADMITTED_KEY => {
                    true
                }
                Filling::Admitted => return,
            };
            let (rows, row) = slots.find(pair[0].slot);
            // SAFETY: each run has a slot of its own, the batch's fetch has finished, and its pins keep later fetches off
            // the weights. A later fetch writes the state only of a row that is pinned for reading alone.
            let (weights, state) = unsafe {
                (rows.weights.row_mut(row), (*filling != Filling::ForReading).then(|| rows.state.row_mut(row)))
            };
            weights.fill(0);
            state.into_iter().for_each(|state| state.fill(0.0));
            if is_initial {
                isa.run(
                    #[inline(always)]
                    || table.initial.initializer().fill(record.key, self.slots.main.format, weights),
                );
            }
        });
        Ok(())
    }
}

impl Execute for NameRuns {
    fn execute(&self, Context { buffers, .. }: Context<'_>) -> Result<()> {
        let Self { map, layout, index, named } = self;
        let (records, now) = records_and_clock(buffers, map)?;
        let count = buffers.read::<u32>(&index.group_runs, 0..layout.groups + 1)?[layout.groups] as usize + 1;
        let name_of = |row: Row| {
            let record = records.get(row.0.checked_sub(map.first_row.0)? as usize)?;
            let (number, table) = record.table().map(|number| (number as u64, &map.tables[number]))?;
            let waits = table.admit_after > 0 && record.count_at(table, now) != ADMITTED_KEY;
            let low = record.key.0 & 0xffff << 32 | u64::from(record.digest());
            Some(if waits { WAITING_ROW } else { Row((u64::from(map.first_table) + number) << 48 | low) })
        };
        let runs =
            buffers.write::<Run>(named, 0..count)?.par_iter_mut().zip(buffers.read::<Run>(&index.runs, 0..count)?);
        runs.with_min_len(TASK_RUNS)
            .for_each(|(named, run)| *named = Run { row: name_of(run.row).unwrap_or(run.row), ..*run });
        Ok(())
    }
}

impl Execute for TrainKeys {
    fn execute(&self, Context { buffers, .. }: Context<'_>) -> Result<()> {
        let (Self { map, layout, index, .. }, verdict) = (self, buffers.verdict(&self.index)?);
        let group_runs = buffers.read::<u32>(&index.group_runs, 0..layout.groups + 1)?;
        let updates = verdict == SOUND && index.may_have_rows() && group_runs[layout.groups] > 0;
        let clock = buffers.only::<KeyClock>(&map.clock)?;
        let now = clock.now;
        clock.now += u64::from(updates || self.counts_idle && verdict != SKIPPED);
        if !updates {
            return Ok(());
        }
        let (first, end) = (group_runs[self.first_group()] as usize, group_runs[layout.groups] as usize);
        let runs = buffers.read::<Run>(&index.runs, first..end + 1)?;
        // Runs are in the order of their records, so each task can have a range of those to itself.
        let (mut rest, mut first_row) =
            (buffers.write::<KeyRecord>(&map.records, 0..map.rows() as usize)?, map.first_row);
        let tasks = (0..end - first).step_by(TASK_RUNS).map(|start| {
            let runs = &runs[start..=(start + TASK_RUNS).min(end - first)];
            let end_row = runs[runs.len() - 2].row + 1;
            (runs, split_off(&mut rest, (end_row - first_row) as usize), std::mem::replace(&mut first_row, end_row))
        });
        let events = Vec::from_iter(tasks).into_par_iter().map(|(runs, records, first_row)| {
            let mut events = Vec::new();
            for [run, next] in runs.array_windows() {
                let record = &mut records[(run.row - first_row) as usize];
                let Some(table) = record.table().map(|table| &map.tables[table]) else { continue };
                let count = record.count_at(table, now);
                let raised = table.raised(count, next.start - run.start);
                if count != ADMITTED_KEY && record.count == ADMITTED_KEY {
                    events.extend([(table.event_counters + EXPIRIES, 1), (table.census_counters + KEYS, -1)]);
                }
                if count != ADMITTED_KEY && raised == ADMITTED_KEY {
                    events.extend([(table.event_counters + ADMISSIONS, 1), (table.census_counters + KEYS, 1)]);
                }
                (record.count, record.trained_at, record.state) = (raised, now + 1, record.state | CHANGED);
            }
            events
        });
        let counters = buffers.write::<i64>(&map.counters, 0..map.counters.bytes() / size_of::<i64>())?;
        for (counter, change) in events.collect::<Vec<_>>().into_iter().flatten() {
            counters[counter as usize] += change;
        }
        Ok(())
    }
}
