//! Making a scenario from a seed.

use fastrand::Rng;
use hotrow::{Pooling, Precision};

use super::{Edit, Scenario, Step};
use crate::{reference_keys::KeyRules, rules::Rule};

/// An id whose chance falls steeply with its rank.
pub fn skewed(rng: &mut Rng, rows: u64) -> u64 {
    (((rows + 1) as f64).powf(rng.f64()) as u64 - 1).min(rows - 1) * 7919 % rows
}

impl Scenario {
    pub fn random(seed: u64) -> Self {
        Self::drawn(seed, 16, 900)
    }

    /// Most of its tables are keyed, each with any mix of rules.
    pub fn random_keyed(seed: u64) -> Self {
        let (mut scenario, rng) = (Self::drawn(seed, 32, 240), &mut Rng::with_seed(seed << 8));
        for table in (0..scenario.tables.len()).filter(|&table| table != 1 || seed % 8 > 3) {
            let admit_after = rng.bool().then(|| rng.u32(1..5));
            let (expire_after, max_keys) = (rng.bool().then(|| rng.u64(1..6)), rng.bool().then(|| rng.u64(9..60)));
            scenario.keyed.insert(table, KeyRules { admit_after, expire_after, max_keys });
            // A keyed table has no bad ids.
            let features = scenario.batches.iter_mut().flat_map(|bags| bags.iter_mut().zip(&scenario.features));
            let ids = features.filter(|(_, read)| **read == table).flat_map(|(bags, _)| bags).flatten();
            ids.for_each(|id| *id %= scenario.tables[table].0);
        }
        scenario
    }

    fn drawn(seed: u64, steps: usize, most_rows: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let pooling = if seed % 5 == 3 { Pooling::None } else { [Pooling::Sum, Pooling::Mean][rng.usize(..2)] };
        let mut widths = if rng.bool() { vec![4, 4, 8, 36, 132] } else { vec![1, 1, 2, 3, 5, 16, 33, 130] };
        if pooling == Pooling::None {
            widths = vec![widths[rng.usize(..widths.len())]];
        }
        let table = |_| {
            (
                [rng.u64(1..4), rng.u64(20..200), rng.u64(200..most_rows)][rng.usize(..3)],
                widths[rng.usize(..widths.len())],
            )
        };
        let tables: Vec<_> = (0..1 + seed % 4).map(table).collect();
        let mut features: Vec<_> = (0..tables.len()).chain((0..seed % 3).map(|_| rng.usize(..tables.len()))).collect();
        rng.shuffle(&mut features);
        let mut precisions = vec![Precision::F32];
        if seed % 6 == 5 {
            precisions.extend([Precision::F16, Precision::Bf16]);
            rng.shuffle(&mut precisions);
        }
        let mut scenario = Self {
            seed,
            precisions,
            pooling,
            rule: Rule::ALL[(seed + seed / 8) as usize % Rule::ALL.len()],
            max_gradient: (rng.usize(..4) == 0).then_some(0.3),
            check_gradients: rng.usize(..4) == 0,
            skips_bad_ids: rng.usize(..3) == 0,
            weighted: pooling != Pooling::None && rng.bool(),
            ..Self::training(tables, features, vec![])
        };
        for _ in 0..steps {
            let step = match rng.usize(..18) {
                0 => Step::TrainCrossed(scenario.add_batch(rng), scenario.add_batch(rng)),
                1 => Step::Evaluate(scenario.add_batch(rng)),
                2 => Step::Abandon(scenario.add_batch(rng)),
                3 => Step::Lookup(scenario.add_batch(rng)),
                4 => Step::Flush,
                5 => Step::SetRate(0.03 * rng.f32()),
                kind @ 6..9 => {
                    let (edit, table) =
                        ([Edit::Weights, Edit::State, Edit::ResetState][kind - 6], rng.usize(..scenario.tables.len()));
                    Step::Edit { edit, table, ids: (0..9).map(|_| skewed(rng, scenario.tables[table].0)).collect() }
                }
                9..12 => {
                    let first = scenario.batches.len();
                    (0..rng.usize(..5)).for_each(|_| _ = scenario.add_batch(rng));
                    let (factor, max_norm) =
                        (rng.bool().then(|| rng.f32() - 0.25), rng.bool().then(|| 8.0 * rng.f32()));
                    Step::Accumulate { batches: first..scenario.batches.len(), factor, max_norm }
                }
                _ => Step::Train(scenario.add_batch(rng)),
            };
            scenario.steps.push(step);
        }
        scenario
    }

    fn add_batch(&mut self, rng: &mut Rng) -> usize {
        let count = |rng: &mut Rng| if rng.usize(..12) == 0 { 0 } else { rng.usize(1..30) };
        let (shared, is_variable, is_one_hot) = (count(rng), rng.usize(..4) == 0, rng.usize(..6) == 0);
        let bags = self.features.iter().map(|&table| {
            let (rows, samples) = (self.tables[table].0, if is_variable { count(rng) } else { shared });
            let bag = |sample| {
                let length = if sample == 0 && rng.usize(..10) == 0 { rng.usize(100..300) } else { rng.usize(..5) };
                let id = |_| match rng.usize(..16) {
                    0 if self.skips_bad_ids => rows,
                    1 if self.skips_bad_ids => u64::MAX,
                    _ => skewed(rng, rows),
                };
                (0..if is_one_hot { 1 } else { length }).map(id).collect()
            };
            (0..samples).map(bag).collect()
        });
        self.batches.push(bags.collect());
        self.batches.len() - 1
    }
}
