//! The keys of a keyed table as a plain map, which does at the end of every step what hotrow puts off.

use std::collections::BTreeMap;

use hotrow_backend::{Key, key_map::KeyRecord};

use crate::rules::Row;

#[derive(Clone, Copy, Debug, Default)]
pub struct KeyRules {
    pub admit_after: Option<u32>,
    pub expire_after: Option<u64>,
    pub max_keys: Option<u64>,
}

impl KeyRules {
    pub fn table(self, name: &str, width: usize) -> hotrow::Table {
        let table = self.admit_after.into_iter().fold(hotrow::Table::keyed(name, width), hotrow::Table::admit_after);
        let table = self.expire_after.into_iter().fold(table, hotrow::Table::expire_after);
        self.max_keys.into_iter().fold(table, hotrow::Table::max_keys)
    }
}

/// The key that stands for a scenario's id. The first few are awkward, and pairs differ only above bit 48.
pub fn key_of(id: u64) -> u64 {
    let awkward = [0, -1, i64::MIN, i64::MAX, 1 << 32, (1 << 32) - 1, -2, 1 << 48];
    let scattered = (id / 2).wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ (id % 2) << 55;
    awkward.get(id as usize).map_or(scattered, |key| key.cast_unsigned())
}

#[derive(Clone, Copy, Default)]
struct Seen {
    is_admitted: bool,
    occurrences: u32,
    step: u64,
}

/// It knows each key by its id in the scenario.
pub struct Keys {
    rules: KeyRules,
    initial: Vec<Row>,
    seen: BTreeMap<usize, Seen>,
    steps: u64,
    /// Admissions, expiries and evictions.
    events: [u64; 3],
}

impl Keys {
    pub fn new(rules: KeyRules, initial: Vec<Row>) -> Self {
        Self { rules, initial, seen: BTreeMap::new(), steps: 0, events: [0; 3] }
    }

    pub fn has(&self, id: usize) -> bool {
        self.seen.get(&id).is_some_and(|seen| seen.is_admitted)
    }

    /// Whether a key's row is read, and its gradient kept. The row of a key that is not admitted has its initial values.
    pub fn uses(&self, id: usize, is_training: bool) -> bool {
        self.has(id) || is_training && self.rules.admit_after.is_none()
    }

    pub fn end_step(&mut self, occurrences: impl Iterator<Item = (usize, u32)>, rows: &mut [Row]) {
        self.steps += 1;
        for (id, occurrences) in occurrences {
            let seen = self.seen.entry(id).or_default();
            (seen.occurrences, seen.step) = (seen.occurrences + occurrences, self.steps);
            if !seen.is_admitted && seen.occurrences >= self.rules.admit_after.unwrap_or(0) {
                (seen.is_admitted, self.events[0]) = (true, self.events[0] + 1);
            }
        }
        let has_expired =
            |_: &usize, seen: &mut Seen| self.rules.expire_after.is_some_and(|steps| self.steps - seen.step >= steps);
        for (id, seen) in self.seen.extract_if(.., has_expired) {
            rows[id] = self.initial[id].clone();
            self.events[1] += u64::from(seen.is_admitted);
        }
        self.evict(&[], rows);
    }

    pub fn write(&mut self, ids: &[u64], rows: &mut [Row]) {
        self.seen
            .extend(ids.iter().map(|&id| (id as usize, Seen { is_admitted: true, occurrences: 0, step: self.steps })));
        self.evict(ids, rows);
    }

    fn evict(&mut self, spared: &[u64], rows: &mut [Row]) {
        let mut admitted =
            Vec::from_iter(self.seen.iter().filter(|(_, seen)| seen.is_admitted).map(|(&id, seen)| (id, seen.step)));
        let tie = |id: usize| KeyRecord::new(0, Key(key_of(id as u64)), 0, 0).rank();
        admitted.sort_by_key(|&(id, step)| (spared.contains(&(id as u64)), step, tie(id)));
        for &(id, _) in &admitted[..admitted.len().saturating_sub(self.rules.max_keys.unwrap_or(u64::MAX) as usize)] {
            self.seen.remove(&id);
            (rows[id], self.events[2]) = (self.initial[id].clone(), self.events[2] + 1);
        }
    }

    /// Whether each id has a row, and then the counts of keys, waiting keys, admissions, expiries and evictions.
    pub fn summary(&self) -> Vec<f64> {
        let has = (0..self.initial.len()).map(|id| u64::from(self.has(id)));
        let keys: u64 = has.clone().sum();
        has.chain([keys, self.seen.len() as u64 - keys]).chain(self.events).map(|count| count as f64).collect()
    }
}
