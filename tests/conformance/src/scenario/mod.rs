//! A seeded sequence of calls, and the ways of setting up tables that must not change its results.

mod draw;
mod expected;
mod run;

use std::{collections::BTreeMap, ops::Range};

pub use draw::skewed;
use fastrand::Rng;
use hotrow::{
    CachePolicy, Placement, Pooling, Precision,
    internals::{Path, Tuning},
};

use crate::{
    Outcome,
    reference::{Bags, Input, assert_close},
    reference_keys::{KeyRules, key_of},
    rules::Rule,
    target::Rig,
};

/// One or a few calls on the tables. A `usize` is an index into [`Scenario::batches`].
#[derive(Clone, Debug)]
pub enum Step {
    Train(usize),
    /// Forward passes on both, then backward passes in the other order.
    TrainCrossed(usize, usize),
    /// One update for all the batches. The gradient is scaled by `factor` before the last is added, and clipped after.
    Accumulate {
        batches: Range<usize>,
        factor: Option<f32>,
        max_norm: Option<f32>,
    },
    Evaluate(usize),
    /// Prefetched and dropped.
    Abandon(usize),
    Lookup(usize),
    Flush,
    /// Sets the shared learning rate, which only the first table uses.
    SetRate(f32),
    Edit {
        edit: Edit,
        table: usize,
        ids: Vec<u64>,
    },
}

#[derive(Clone, Copy, Debug)]
pub enum Edit {
    Weights,
    State,
    ResetState,
}

#[derive(Clone)]
pub struct Scenario {
    pub seed: u64,
    /// Each table's rows and width.
    pub tables: Vec<(u64, usize)>,
    /// Table `n` has precision `n % precisions.len()`.
    pub precisions: Vec<Precision>,
    /// The rules of the tables that are keyed, by number. Their ids stand for the keys that [`key_of`] gives.
    pub keyed: BTreeMap<usize, KeyRules>,
    pub features: Vec<usize>,
    pub pooling: Pooling,
    pub rule: Rule,
    pub max_gradient: Option<f32>,
    pub check_gradients: bool,
    pub skips_bad_ids: bool,
    /// Whether two batches in three have weights.
    pub weighted: bool,
    pub batches: Vec<Bags>,
    pub steps: Vec<Step>,
}

/// The settings that may change a run's speed, and must not change its results.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    /// A bit for each table that is off the device, repeating after 64.
    pub hosted: u64,
    /// A bit for each table that is on disk if it is off the device, repeating after 64.
    pub on_disk: u64,
    pub host_cache_bytes: u64,
    /// Whether, half way, the run goes on from a checkpoint or a store, with each table in another placement.
    pub moves_half_way: bool,
    pub cache_bytes: u64,
    pub policy: CachePolicy,
    pub depth: usize,
    pub tuning: Tuning,
}

impl Setup {
    pub fn resident() -> Self {
        Self { hosted: 0, ..Self::cached(0, 1) }
    }

    pub fn cached(cache_bytes: u64, depth: usize) -> Self {
        Self {
            hosted: u64::MAX,
            on_disk: 0,
            host_cache_bytes: 0,
            moves_half_way: false,
            cache_bytes,
            policy: CachePolicy::Frequency,
            depth,
            tuning: Tuning::default(),
        }
    }

    pub fn random(rng: &mut Rng, depth: usize) -> Self {
        let tuning = Tuning {
            near_overflow_rows: [None, Some(0), Some(rng.u64(1..40))][rng.usize(..3)],
            // The second shift makes row numbers straddle 2^32.
            row_shift: [0, (1 << 32) - 50, 1 << 57][rng.usize(..3)],
            path: Some([Path::Swapping, Path::Swapping, Path::Direct, Path::Staged][rng.usize(..4)]),
            starts_empty: rng.bool(),
        };
        let cache_bytes = [0, rng.u64(..2000), rng.u64(..20_000), rng.u64(..200_000), 1 << 30][rng.usize(..5)];
        let policy = if rng.bool() { CachePolicy::Frequency } else { CachePolicy::Lru };
        Self {
            hosted: if rng.bool() { u64::MAX } else { rng.u64(..) },
            policy,
            tuning,
            ..Self::cached(cache_bytes, depth)
        }
    }

    pub fn random_with_disk(rng: &mut Rng) -> Self {
        let depth = rng.usize(1..=4);
        Self {
            on_disk: if rng.bool() { u64::MAX } else { rng.u64(..) },
            host_cache_bytes: [0, rng.u64(..5000), rng.u64(..100_000), 1 << 22][rng.usize(..4)],
            moves_half_way: rng.u8(..4) > 0,
            ..Self::random(rng, depth)
        }
    }

    fn placement(&self, table: usize) -> Placement {
        match [self.hosted, self.on_disk].map(|bits| bits >> (table % 64) & 1 == 1) {
            [false, _] => Placement::Device,
            [true, false] => Placement::Host,
            [true, true] => Placement::Disk,
        }
    }
}

/// Every output, then every table and its state.
#[derive(PartialEq)]
pub struct Trace(pub Vec<Vec<f32>>);

impl Trace {
    #[track_caller]
    pub fn assert_same_bits(&self, other: &Self, what: &str) {
        assert_eq!(self.0.len(), other.0.len(), "{what}");
        for (number, (ours, theirs)) in self.0.iter().zip(&other.0).enumerate() {
            assert!(
                bytemuck::cast_slice::<_, u32>(ours) == bytemuck::cast_slice::<_, u32>(theirs),
                "{what}: result {number} differs"
            );
        }
    }
}

impl Scenario {
    /// Trains on each batch in turn.
    pub fn training(tables: Vec<(u64, usize)>, features: Vec<usize>, batches: Vec<Bags>) -> Self {
        Self {
            seed: 1,
            tables,
            precisions: vec![Precision::F32],
            keyed: BTreeMap::new(),
            features,
            pooling: Pooling::Sum,
            rule: Rule::Rowwise,
            max_gradient: None,
            check_gradients: false,
            skips_bad_ids: false,
            weighted: false,
            steps: (0..batches.len()).map(Step::Train).collect(),
            batches,
        }
    }

    /// Trains on the same batches, with one clipped update for each `count` of them.
    pub fn accumulating(self, count: usize) -> Self {
        let all = self.batches.len();
        let step =
            |first| Step::Accumulate { batches: first..all.min(first + count), factor: None, max_norm: Some(8.0) };
        Self { steps: (0..all).step_by(count).map(step).collect(), ..self }
    }

    /// Runs the scenario on device tables, and compares the results with the reference.
    pub fn run_checked(&self, rig: &Rig) -> Outcome<Trace> {
        let initial = self.initial_weights(rig)?;
        let (trace, _) = self.run(rig, Setup::resident())?;
        let expected = self.expected(&initial);
        assert_eq!(trace.0.len(), expected.len());
        for (number, (got, expected)) in trace.0.iter().zip(expected).enumerate() {
            assert_close(&format!("seed {}, {:?}, result {number}", self.seed, self.rule), got, &expected);
        }
        Ok(trace)
    }

    /// Checks that each of `setups` gives the same bits as device tables, and that f32 tables match the reference.
    pub fn check(&self, rig: &Rig, setups: &[Setup]) -> Outcome {
        let is_f32 = self.precisions == [Precision::F32];
        let resident = if is_f32 { self.run_checked(rig)? } else { self.run(rig, Setup::resident())?.0 };
        for &setup in setups {
            self.run(rig, setup)?.0.assert_same_bits(&resident, &format!("seed {}, {setup:?}", self.seed));
        }
        Ok(())
    }

    /// What hotrow is given for one of a table's ids.
    fn id_for(&self, table: usize, id: u64) -> u64 {
        if self.keyed.contains_key(&table) { key_of(id) } else { id }
    }

    fn learning_rate(table: usize) -> f32 {
        0.01 * (1 + table % 3) as f32
    }

    fn input(&self, batch: usize) -> Input<'_> {
        let (bags, mut rng) = (&self.batches[batch], Rng::with_seed(!self.seed << 20 | batch as u64));
        let weights = bags.iter().flatten().flatten().map(|_| 2.0 * rng.f32() - 0.5);
        let weights = (self.weighted && batch % 3 < 2).then(|| weights.collect());
        Input { bags, variable: bags.iter().any(|feature| feature.len() != bags[0].len()), weights }
    }

    /// Multiples of 1/64 for a large batch, so that even a very long run has an exact sum to compare with.
    fn gradient(&self, batch: usize, elements: usize) -> Vec<f32> {
        let (mut rng, inexact) = (Rng::with_seed(self.seed << 20 | batch as u64), self.batches[batch][0].len() < 1000);
        (0..elements).map(|_| if inexact { rng.f32() - 0.5 } else { rng.i32(-32..32) as f32 / 64.0 }).collect()
    }
}

fn written(count: usize) -> Vec<f32> {
    (0..count).map(|index| (index % 17) as f32 / 64.0).collect()
}
