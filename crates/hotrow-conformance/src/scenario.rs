//! A seeded sequence of calls, and the ways of setting up tables that must not change its results.

use std::collections::HashMap;

use fastrand::Rng;
use hotrow::{
    Batch, CachePolicy, CacheStats, Placement, Pooling, Prefetched, RowwiseAdagrad, Sgd, Table, Tables, Tensor,
    internals::{self, Tuning},
};

use crate::{
    Outcome,
    reference::{self, Bags, Model, assert_close},
    target::Rig,
};

/// A call or a few. Numbers are of batches.
#[derive(Clone, Debug)]
pub enum Step {
    Train(usize),
    /// Forward passes on both, then backward passes in the other order.
    TrainCrossed(usize, usize),
    Evaluate(usize),
    /// Prefetched and dropped.
    Abandon(usize),
    Lookup(usize),
    Flush,
    Write {
        table: usize,
        ids: Vec<u64>,
    },
}

pub struct Scenario {
    pub seed: u64,
    /// Rows and width.
    pub tables: Vec<(u64, usize)>,
    pub features: Vec<usize>,
    pub mean: bool,
    pub adagrad: bool,
    pub batches: Vec<Bags>,
    pub steps: Vec<Step>,
}

/// All that may change speed alone.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    /// A bit for each table that is in host memory, repeating after 64.
    pub hosted: u64,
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
        Self { hosted: u64::MAX, cache_bytes, policy: CachePolicy::Frequency, depth, tuning: Tuning::default() }
    }

    pub fn random(rng: &mut Rng, depth: usize) -> Self {
        let tuning = Tuning {
            near_overflow_rows: [None, Some(0), Some(rng.u64(1..40))][rng.usize(..3)],
            // The second makes keys straddle 2^32.
            key_shift: [0, (1 << 32) - 50, 1 << 57][rng.usize(..3)],
            ..Tuning::default()
        };
        let cache_bytes = [0, rng.u64(..2000), rng.u64(..20_000), rng.u64(..200_000), 1 << 30][rng.usize(..5)];
        let policy = if rng.bool() { CachePolicy::Frequency } else { CachePolicy::Lru };
        Self { hosted: if rng.bool() { u64::MAX } else { rng.u64(..) }, cache_bytes, policy, depth, tuning }
    }
}

/// Every output, then every table.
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

const EPSILON: f32 = 0.5;

/// An id whose chance falls steeply with its rank.
pub fn skewed(rng: &mut Rng, rows: u64) -> u64 {
    (((rows + 1) as f64).powf(rng.f64()) as u64 - 1).min(rows - 1) * 7919 % rows
}

impl Scenario {
    /// Trains on each batch in turn.
    pub fn training(tables: Vec<(u64, usize)>, features: Vec<usize>, batches: Vec<Bags>) -> Self {
        let steps = (0..batches.len()).map(Step::Train).collect();
        Self { seed: 1, tables, features, mean: false, adagrad: true, batches, steps }
    }

    pub fn random(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let widths: &[usize] = if rng.bool() { &[4, 4, 8, 36, 132] } else { &[1, 1, 2, 3, 5, 16, 33, 130] };
        let table = |_| {
            ([rng.u64(1..4), rng.u64(20..200), rng.u64(200..900)][rng.usize(..3)], widths[rng.usize(..widths.len())])
        };
        let tables: Vec<_> = (0..1 + seed % 4).map(table).collect();
        let mut features: Vec<_> = (0..tables.len()).chain((0..seed % 3).map(|_| rng.usize(..tables.len()))).collect();
        rng.shuffle(&mut features);
        let mut scenario =
            Self { seed, mean: rng.bool(), adagrad: rng.usize(..4) > 0, ..Self::training(tables, features, vec![]) };
        for _ in 0..14 {
            let step = match rng.usize(..12) {
                0 => Step::TrainCrossed(scenario.add_batch(rng), scenario.add_batch(rng)),
                1 => Step::Evaluate(scenario.add_batch(rng)),
                2 => Step::Abandon(scenario.add_batch(rng)),
                3 => Step::Lookup(scenario.add_batch(rng)),
                4 => Step::Flush,
                5 => {
                    let table = rng.usize(..scenario.tables.len());
                    Step::Write { table, ids: (0..9).map(|_| skewed(rng, scenario.tables[table].0)).collect() }
                }
                _ => Step::Train(scenario.add_batch(rng)),
            };
            scenario.steps.push(step);
        }
        scenario
    }

    fn add_batch(&mut self, rng: &mut Rng) -> usize {
        let samples = if rng.usize(..12) == 0 { 0 } else { rng.usize(1..30) };
        let bags = self.features.iter().map(|&table| {
            let bag = |sample| {
                let length = if sample == 0 && rng.usize(..10) == 0 { rng.usize(100..300) } else { rng.usize(..5) };
                (0..length).map(|_| skewed(rng, self.tables[table].0)).collect()
            };
            (0..samples).map(bag).collect()
        });
        self.batches.push(bags.collect());
        self.batches.len() - 1
    }

    fn learning_rate(table: usize) -> f32 {
        0.01 * (1 + table % 3) as f32
    }

    /// Multiples of 1/64 for sum pooling, so that even a very long run has an exact sum to compare with.
    fn gradient(&self, batch: usize) -> (Vec<f32>, [usize; 2]) {
        let shape = [self.batches[batch][0].len(), self.features.iter().map(|&table| self.tables[table].1).sum()];
        let (mut rng, inexact) = (Rng::with_seed(self.seed << 20 | batch as u64), shape[0] < 1000);
        let value = |_| if inexact { rng.f32() - 0.5 } else { rng.i32(-32..32) as f32 / 64.0 };
        ((0..shape[0] * shape[1]).map(value).collect(), shape)
    }

    fn written(&self, table: usize, ids: &[u64]) -> Vec<f32> {
        (0..ids.len() * self.tables[table].1).map(|index| (index % 17) as f32 / 64.0).collect()
    }

    fn build(&self, rig: &Rig, setup: Setup) -> Outcome<Tables> {
        let mut builder =
            rig.tuned(setup.tuning).seed(self.seed).cache_bytes(setup.cache_bytes).cache_policy(setup.policy);
        for (number, &(rows, width)) in self.tables.iter().enumerate() {
            let placement = if setup.hosted >> (number % 64) & 1 == 1 { Placement::Host } else { Placement::Device };
            let table = Table::new(number.to_string(), rows, width).placement(placement).initial_bound(0.1);
            builder = builder.table(if number == 0 { table } else { table.learning_rate(Self::learning_rate(number)) });
        }
        builder = self.features.iter().fold(builder, |builder, table| builder.feature(table.to_string()));
        builder = builder.pooling(if self.mean { Pooling::Mean } else { Pooling::Sum });
        let rate = Self::learning_rate(0);
        let builder = if self.adagrad {
            builder.optimizer(RowwiseAdagrad::new(rate).epsilon(EPSILON))
        } else {
            builder.optimizer(Sgd::new(rate))
        };
        Ok(builder.build()?)
    }

    /// Batches take turns with the four pairs of integer types.
    fn upload(&self, rig: &Rig, batch: usize) -> Outcome<Batch> {
        let bags = &self.batches[batch];
        let ids: Vec<_> = bags.iter().flatten().flatten().map(|&id| id as i64).collect();
        let mut offsets = vec![0];
        bags.iter().flatten().for_each(|bag| offsets.push(offsets[offsets.len() - 1] + bag.len() as i64));
        let narrow = |values: &[i64]| rig.vector(&values.iter().map(|&value| value as i32).collect::<Vec<_>>());
        Ok(match batch % 4 {
            0 => rig.batch(bags[0].len(), &ids, &offsets)?,
            1 => Batch::new(bags[0].len(), &narrow(&ids)?, &narrow(&offsets)?),
            2 => Batch::new(bags[0].len(), &narrow(&ids)?, &rig.vector(&offsets)?),
            _ => Batch::new(bags[0].len(), &rig.vector(&ids)?, &narrow(&offsets)?),
        })
    }

    fn read_all(&self, tables: &mut Tables) -> Outcome<Vec<Vec<f32>>> {
        let read = |(table, &(rows, _)): (usize, &(u64, usize))| Ok(tables.read_rows(&table.to_string(), 0..rows)?);
        self.tables.iter().enumerate().map(read).collect()
    }

    /// Runs the steps with no wait between them but their own.
    pub fn run(&self, rig: &Rig, setup: Setup) -> Outcome<(Trace, CacheStats)> {
        let mut tables = self.build(rig, setup)?;
        let mut ahead = Ahead { scenario: self, rig, depth: setup.depth, next: 0, handles: HashMap::new() };
        let mut outputs = Vec::new();
        let backward = |tables: &mut Tables, handle, batch| -> Outcome {
            let (gradient, shape) = self.gradient(batch);
            Ok(tables.backward(handle, &Tensor::upload(&rig.device, &gradient, &shape)?)?)
        };
        for step in &self.steps {
            match *step {
                Step::Train(batch) => {
                    let handle = ahead.take(&mut tables, batch)?;
                    outputs.push(tables.forward(&handle)?);
                    backward(&mut tables, handle, batch)?;
                }
                Step::TrainCrossed(first, second) => {
                    let handles = (ahead.take(&mut tables, first)?, ahead.take(&mut tables, second)?);
                    outputs.extend([tables.forward(&handles.0)?, tables.forward(&handles.1)?]);
                    backward(&mut tables, handles.1, second)?;
                    backward(&mut tables, handles.0, first)?;
                }
                Step::Evaluate(batch) => {
                    let handle = ahead.take(&mut tables, batch)?;
                    outputs.push(tables.forward(&handle)?);
                }
                Step::Abandon(batch) => drop(ahead.take(&mut tables, batch)?),
                Step::Lookup(batch) => outputs.push(tables.lookup(&self.upload(rig, batch)?)?),
                Step::Flush => tables.flush()?,
                Step::Write { table, ref ids } => {
                    tables.write_rows(&table.to_string(), ids.clone(), &self.written(table, ids))?
                }
            }
        }
        let newest = self.read_all(&mut tables)?;
        tables.flush()?;
        for (table, (newest, &(rows, _))) in newest.iter().zip(&self.tables).enumerate() {
            assert!(
                internals::read_home(&mut tables, &table.to_string(), 0..rows)? == *newest,
                "{setup:?}: the flush missed a row"
            );
        }
        drop(ahead);
        assert_eq!(internals::pins(&mut tables)?, 0, "{setup:?}");
        let outputs = outputs.iter().map(Tensor::read).collect::<Result<Vec<_>, _>>()?;
        Ok((Trace([outputs, newest].concat()), tables.cache_stats()?))
    }

    /// Runs it on device tables, and holds the results to the reference.
    pub fn run_checked(&self, rig: &Rig) -> Outcome<Trace> {
        let initial = self.read_all(&mut self.build(rig, Setup::resident())?)?;
        let (trace, _) = self.run(rig, Setup::resident())?;
        let expected = self.expected(initial);
        assert_eq!(trace.0.len(), expected.len());
        for (number, (got, expected)) in trace.0.iter().zip(expected).enumerate() {
            assert_close(&format!("seed {}, result {number}", self.seed), got, &expected);
        }
        Ok(trace)
    }

    /// Checks it against the reference, and that each of `setups` gives the same bits.
    pub fn check(&self, rig: &Rig, setups: &[Setup]) -> Outcome {
        let resident = self.run_checked(rig)?;
        for &setup in setups {
            self.run(rig, setup)?.0.assert_same_bits(&resident, &format!("seed {}, {setup:?}", self.seed));
        }
        Ok(())
    }

    fn expected(&self, initial: Vec<Vec<f32>>) -> Vec<Vec<f64>> {
        let table = |(number, (weights, &(rows, width))): (usize, (Vec<f32>, &(u64, usize)))| reference::Table {
            width,
            learning_rate: Self::learning_rate(number).into(),
            weights: weights.into_iter().map(f64::from).collect(),
            moments: vec![0.0; rows as usize],
        };
        let tables = initial.into_iter().zip(&self.tables).enumerate().map(table).collect();
        let epsilon = self.adagrad.then_some(EPSILON.into());
        let mut model = Model { tables, features: self.features.clone(), mean: self.mean, epsilon };
        let mut results = Vec::new();
        for step in &self.steps {
            let (forward, backward) = match *step {
                Step::Train(batch) => (vec![batch], vec![batch]),
                Step::TrainCrossed(first, second) => (vec![first, second], vec![second, first]),
                Step::Evaluate(batch) | Step::Lookup(batch) => (vec![batch], vec![]),
                Step::Abandon(_) | Step::Flush => continue,
                Step::Write { table, ref ids } => {
                    let reference::Table { width, weights, .. } = &mut model.tables[table];
                    for (&id, row) in ids.iter().zip(self.written(table, ids).chunks(*width)) {
                        weights[id as usize * *width..]
                            .iter_mut()
                            .zip(row)
                            .for_each(|(weight, &new)| *weight = new.into());
                    }
                    continue;
                }
            };
            results.extend(forward.into_iter().map(|batch| model.forward(&self.batches[batch])));
            backward.into_iter().for_each(|batch| model.backward(&self.batches[batch], &self.gradient(batch).0));
        }
        results.into_iter().chain(model.tables.into_iter().map(|table| table.weights)).collect()
    }
}

/// Prefetches batches before they are needed.
struct Ahead<'a> {
    scenario: &'a Scenario,
    rig: &'a Rig,
    depth: usize,
    next: usize,
    handles: HashMap<usize, Prefetched>,
}

impl Ahead<'_> {
    fn take(&mut self, tables: &mut Tables, batch: usize) -> Outcome<Prefetched> {
        // The furthest first, so that batches are not always used in the order of their prefetches.
        let end = (batch + self.depth).min(self.scenario.batches.len());
        for later in (self.next.max(batch)..end).rev() {
            let only_read =
                |step: &Step| matches!(*step, Step::Evaluate(batch) | Step::Lookup(batch) if batch == later);
            let prefetch = if self.scenario.steps.iter().any(only_read) {
                Tables::prefetch_forward_only
            } else {
                Tables::prefetch
            };
            self.handles.insert(later, prefetch(tables, &self.scenario.upload(self.rig, later)?)?);
        }
        self.next = self.next.max(end);
        self.handles.retain(|&number, _| number >= batch);
        Ok(self.handles.remove(&batch).ok_or("a batch was used twice")?)
    }
}
