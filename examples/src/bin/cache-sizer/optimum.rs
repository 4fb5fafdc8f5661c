//! The most hits that any policy could have, even one that knew the future.
//!
//! A hit is a row that was kept from one use to its next. Like hotrow, the best policy keeps a row for free while its
//! batch is in flight, and until the next batch has looked for it. For the steps after that it needs a slot. So this is
//! choosing the most intervals that fit on so many slots: take them in order of their ends, and give each the slot that
//! has been free for the shortest time before its start.

use std::{collections::BTreeMap, ops::Range};

use crate::replay::Replay;

const NEVER: usize = usize::MAX;

/// The counted steps' demand for rows.
pub struct Reuses {
    /// Distinct rows, summed over the steps.
    pub requests: u64,
    /// Those that hit with no cache at all.
    free: u64,
    /// For others that were used before: the steps for which they need a slot, in order of their ends.
    gaps: Vec<Range<usize>>,
}

impl Reuses {
    pub fn of(replay: &Replay<'_>) -> Self {
        let mut reuses = Self { requests: 0, free: 0, gaps: Vec::new() };
        let mut last_uses: Vec<_> = replay.table_rows.iter().map(|&rows| vec![NEVER; rows as usize]).collect();
        for step in 0..replay.steps {
            for (ids, last_uses) in replay.ids(step).zip(&mut last_uses) {
                for &id in ids {
                    let last = std::mem::replace(&mut last_uses[id as usize], step);
                    if last == step || step < replay.warm_steps {
                        continue;
                    }
                    reuses.requests += 1;
                    match last {
                        NEVER => {}
                        _ if step - last <= replay.in_flight => reuses.free += 1,
                        _ => reuses.gaps.push(last + replay.in_flight..step),
                    }
                }
            }
        }
        reuses
    }

    pub fn most_hits(&self, slots: u64) -> u64 {
        let mut free_since = BTreeMap::from_iter((slots > 0).then_some((0, slots)));
        let mut hits = self.free;
        for gap in &self.gaps {
            let Some((&since, count)) = free_since.range_mut(..=gap.start).next_back() else { continue };
            *count -= 1;
            if *count == 0 {
                free_since.remove(&since);
            }
            *free_since.entry(gap.end).or_default() += 1;
            hits += 1;
        }
        hits
    }
}

#[test]
fn no_choice_of_rows_to_keep_does_better() {
    for seed in 0..200 {
        let draw = |stream, index| (8.0 * hotrow_examples::random::uniform(seed, stream, index)) as usize;
        let mut gaps: Vec<_> = (0..10).map(|index| draw(0, index)..draw(0, index) + 1 + draw(1, index) / 2).collect();
        gaps.sort_by_key(|gap| gap.end);
        let slots = seed % 4;
        let fits = |&kept: &u32| {
            let held = |step| (0..10).filter(|&gap| kept >> gap & 1 == 1 && gaps[gap].contains(&step)).count();
            (0..12).all(|step| held(step) as u64 <= slots)
        };
        let best = (0..1 << 10).filter(fits).map(u32::count_ones).max().unwrap();
        assert_eq!(Reuses { requests: 10, free: 0, gaps }.most_hits(slots), u64::from(best), "seed {seed}");
    }
}
