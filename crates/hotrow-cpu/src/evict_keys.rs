//! `evict_keys` reads the shortlist and its records, and forgets the keys of lowest rank. If the shortlist has run out, tasks
//! first collect the ranks of consecutive records, from which it writes the shortlist and the horizons anew.

use hotrow_backend::{
    Result, host,
    kernel::EvictKeys,
    key_map::{Cut, KeyMap, KeyRecord, KeyTable},
    records::{ADMITTED_KEY, EVICTIONS, EXPIRIES, KEYS, LEAST_EXCESS},
};
use rayon::prelude::*;

use crate::{Context, Execute, key_sweep::parts};

const TASK_RECORDS: usize = 16384;
/// The shortlist's records are prefetched this far ahead.
const AHEAD: usize = 32;

/// A key's `trained_at`, and its record's number. The rest of a rank is worked out only where these tie.
type Candidate = (u64, u32);

/// Keeps the `count` keys of lowest rank, of which the highest is then the last.
fn keep_lowest(keys: &mut Vec<Candidate>, count: usize, records: &[KeyRecord]) {
    if let Some(last) = count.checked_sub(1) {
        let latest = keys.select_nth_unstable_by_key(last, |&(trained_at, _)| trained_at).1.0;
        keys.retain(|&(trained_at, _)| trained_at <= latest);
        let rank =
            |&(trained_at, number): &Candidate| if trained_at < latest { 0 } else { records[number as usize].rank() };
        keys.select_nth_unstable_by_key(last, rank);
    }
    keys.truncate(count);
}

/// How many of a table's keys would be too many, if it had so many `more`.
fn excess_of(table: &KeyTable, counters: &[u64], more: u64) -> usize {
    let keys = counters[(table.census_counters + KEYS) as usize];
    (keys + more).saturating_sub(table.max_keys.into()).min(keys) as usize
}

fn by_table(map: &KeyMap, keys: impl Iterator<Item = (usize, Candidate)>) -> Vec<Vec<Candidate>> {
    let mut lists = vec![Vec::new(); map.tables.len()];
    keys.for_each(|(table, key)| lists[table].push(key));
    lists
}

/// Each table's keys that are still within its horizon.
fn shortlisted(map: &KeyMap, records: &[KeyRecord], shortlist: &[u32], horizons: &[Cut]) -> Vec<Vec<Candidate>> {
    let within = shortlist.iter().enumerate().filter_map(|(entry, &number)| {
        let ahead = shortlist.get(entry + AHEAD).map_or(0, |&ahead| ahead as usize);
        host::prefetch_line(records.as_ptr().wrapping_add(ahead).cast());
        let record = &records[number as usize];
        let table = record.table().filter(|&table| record.count == ADMITTED_KEY && horizons[table].takes_in(record))?;
        Some((table, (record.trained_at, number)))
    });
    by_table(map, within)
}

/// Each table's keys for a new shortlist.
fn oldest(map: &KeyMap, records: &[KeyRecord], counters: &[u64]) -> Vec<Vec<Candidate>> {
    let wanted = Vec::from_iter(map.tables.iter().map(|table| {
        let excess = (excess_of(table, counters, 0) as u64).max(LEAST_EXCESS.into());
        excess_of(table, counters, (u64::from(table.max_keys) * excess).isqrt())
    }));
    let admitted = records.par_iter().enumerate().with_min_len(TASK_RECORDS).filter_map(|(number, record)| {
        let table = record.table().filter(|&table| wanted[table] > 0 && record.count == ADMITTED_KEY)?;
        Some((table, (record.trained_at, number as u32)))
    });
    let mut lists = by_table(map, admitted.collect_vec_list().into_iter().flatten());
    lists.par_iter_mut().zip(wanted).for_each(|(keys, wanted)| keep_lowest(keys, wanted, records));
    lists
}

impl Execute for EvictKeys {
    fn execute(&self, Context { buffers, .. }: Context<'_>) -> Result<()> {
        let (map, (records, counters, now)) = (&*self.map, parts(buffers, &self.map)?);
        let excess = Vec::from_iter(map.tables.iter().map(|table| excess_of(table, counters, 0)));
        if excess.iter().all(|&excess| excess == 0) {
            return Ok(());
        }
        let shortlist = buffers.write::<u32>(&map.shortlist, 0..map.rows() as usize)?;
        let (horizons, length) = (buffers.write::<Cut>(&map.cuts, 0..map.tables.len())?, map.length_counter() as usize);
        let mut lists = shortlisted(map, records, &shortlist[..counters[length] as usize], horizons);
        if lists.iter().zip(&excess).any(|(keys, &excess)| keys.len() < excess) {
            lists = oldest(map, &records[..map.rows() as usize], counters);
            for (horizon, keys) in horizons.iter_mut().zip(&lists) {
                *horizon = keys.last().map(|&(_, number)| Cut::at(&records[number as usize])).unwrap_or_default();
            }
            shortlist.iter_mut().zip(lists.iter().flatten()).for_each(|(entry, &(_, number))| *entry = number);
            counters[length] = lists.iter().map(Vec::len).sum::<usize>() as u64;
        }
        for ((table, mut keys), excess) in map.tables.iter().zip(lists).zip(excess) {
            keep_lowest(&mut keys, excess, records);
            for (_, number) in keys {
                let record = &mut records[number as usize];
                let event = if record.count_at(table, now) == 0 { EXPIRIES } else { EVICTIONS };
                counters[(table.event_counters + event) as usize] += 1;
                record.forget();
            }
            counters[(table.census_counters + KEYS) as usize] -= excess as u64;
        }
        Ok(())
    }
}
