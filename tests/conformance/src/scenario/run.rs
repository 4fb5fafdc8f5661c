//! Runs a scenario on hotrow.

use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
};

use hotrow::{BadIds, Batch, CacheStats, Placement, Prefetched, Samples, Table, Tables, Tensor, internals};
use hotrow_backend::{
    Encoding, Key, RowFormat,
    init::{Distribution, Initializer},
};
use hotrow_store::disk::DiskTuning;

use super::{Edit, Scenario, Setup, Step, Trace, written};
use crate::{Outcome, reference::Input, target::Rig};

const INITIAL_BOUND: f32 = 0.1;

impl Scenario {
    fn build(&self, rig: &Rig, setup: Setup, store: Option<&Path>) -> Outcome<Tables> {
        self.build_placed(rig, setup, self.seed, store, |table| setup.placement(table))
    }

    /// Each table's weights before any step. Those of a keyed table are what its keys read in training.
    pub(super) fn initial_weights(&self, rig: &Rig) -> Outcome<Vec<Vec<f32>>> {
        let mut weights = self.read_weights(&mut self.build(rig, Setup::resident(), None)?)?;
        for &table in self.keyed.keys() {
            let initializer = Initializer::new(self.seed, &table.to_string(), Distribution::Uniform, INITIAL_BOUND);
            let format = RowFormat { encoding: Encoding::F32, width: self.tables[table].1 as u32, state: 0 };
            for (row, id) in weights[table].chunks_mut(format.width as usize).zip(self.all_ids(table)) {
                initializer.fill(Key(id), format, bytemuck::cast_slice_mut(row));
            }
        }
        Ok(weights)
    }

    fn all_ids(&self, table: usize) -> impl Iterator<Item = u64> {
        (0..self.tables[table].0).map(move |id| self.id_for(table, id))
    }

    /// New tables with other placements that go on from `tables`: from their `store`, or else from a checkpoint, and then
    /// with another seed.
    fn moved(&self, rig: &Rig, setup: Setup, tables: &mut Tables, store: Option<&Path>) -> Outcome<Tables> {
        let all = [Placement::Device, Placement::Host, Placement::Disk];
        let other = |table: usize| {
            let mut others = all.into_iter().filter(|&other| other != setup.placement(table));
            if (table + self.seed as usize).is_multiple_of(2) { others.next() } else { others.next_back() }.unwrap()
        };
        if store.is_some() {
            tables.close()?;
            return self.build_placed(rig, setup, self.seed, store, other);
        }
        let (mut moved, path) = (self.build_placed(rig, setup, !self.seed, None, other)?, rig.folder()?.join("half"));
        tables.save(&path)?;
        moved.load(&path)?;
        Ok(moved)
    }

    fn build_placed(
        &self,
        rig: &Rig,
        setup: Setup,
        seed: u64,
        store: Option<&Path>,
        placement_of: impl Fn(usize) -> Placement,
    ) -> Outcome<Tables> {
        let mut builder = rig
            .tuned(setup.tuning)
            .seed(seed)
            .host_cache_bytes(setup.host_cache_bytes)
            .cache_bytes(setup.cache_bytes)
            .pooling(self.pooling)
            .bad_ids(if self.skips_bad_ids { BadIds::Skip } else { BadIds::Refuse })
            .check_gradients(self.check_gradients)
            .optimizer(self.rule.optimizer(Self::learning_rate(0)));
        for (number, (&(rows, width), &precision)) in self.tables.iter().zip(self.precisions.iter().cycle()).enumerate()
        {
            let name = number.to_string();
            let table =
                self.keyed.get(&number).map_or(Table::new(&name, rows, width), |rules| rules.table(&name, width));
            let table = table.placement(placement_of(number)).precision(precision).initial_bound(INITIAL_BOUND);
            builder = builder.table(if number == 0 { table } else { table.learning_rate(Self::learning_rate(number)) });
        }
        if (0..self.tables.len()).any(|table| placement_of(table) != Placement::Device) {
            builder = builder.cache_policy(setup.policy);
        }
        if store.is_some() || (0..self.tables.len()).any(|table| placement_of(table) == Placement::Disk) {
            let tuning = DiskTuning { buffer_bytes: Some(256 << 10), ..DiskTuning::default() };
            builder = internals::disk_tuned(
                builder.store(store.map_or_else(|| rig.folder(), |store| Ok(store.into()))?),
                tuning,
            );
        }
        builder = self.features.iter().fold(builder, |builder, table| builder.feature(table.to_string()));
        Ok(self.max_gradient.into_iter().fold(builder, |builder, limit| builder.max_gradient(limit)).build()?)
    }

    /// Batches take turns with the four pairs of integer types, or with the two that can hold any key.
    fn upload(&self, rig: &Rig, batch: usize) -> Outcome<Batch> {
        let Input { bags, variable, weights } = self.input(batch);
        let counts: Vec<_> = bags.iter().map(Vec::len).collect();
        let samples: Samples = if variable { (&counts).into() } else { counts[0].into() };
        let ids = bags
            .iter()
            .zip(&self.features)
            .flat_map(|(bags, &table)| bags.iter().flatten().map(move |&id| self.id_for(table, id)));
        let ids = Vec::from_iter(ids.map(u64::cast_signed));
        let mut offsets = vec![0];
        bags.iter().flatten().for_each(|bag| offsets.push(offsets[offsets.len() - 1] + bag.len() as i64));
        let is_one_hot = bags.iter().flatten().all(|bag| bag.len() == 1);
        let narrow = |values: &[i64]| rig.vector(&values.iter().map(|&value| value as i32).collect::<Vec<_>>());
        let batch = match if self.keyed.is_empty() { batch % 4 } else { batch % 2 * 3 } {
            0 if is_one_hot => Batch::one_hot(samples, &rig.vector(&ids)?),
            1 if is_one_hot => Batch::one_hot(samples, &narrow(&ids)?),
            0 => Batch::new(samples, &rig.vector(&ids)?, &rig.vector(&offsets)?),
            1 => Batch::new(samples, &narrow(&ids)?, &narrow(&offsets)?),
            2 => Batch::new(samples, &narrow(&ids)?, &rig.vector(&offsets)?),
            _ => Batch::new(samples, &rig.vector(&ids)?, &narrow(&offsets)?),
        };
        weights.into_iter().try_fold(batch, |batch, weights| Ok(batch.weights(&rig.vector(&weights)?)))
    }

    fn read_weights(&self, tables: &mut Tables) -> Outcome<Vec<Vec<f32>>> {
        (0..self.tables.len()).map(|table| Ok(tables.read_rows(&table.to_string(), self.all_ids(table))?)).collect()
    }

    /// What [`crate::reference_keys::Keys::summary`] gives, for each keyed table.
    fn key_summaries(&self, tables: &mut Tables) -> Outcome<BTreeMap<usize, Vec<f32>>> {
        let summary = |&table: &usize| {
            let (keys, stats) = (tables.keys(&table.to_string())?, tables.key_stats(&table.to_string())?);
            assert_eq!(keys.len() as u64, stats.keys);
            let has = self.all_ids(table).map(|key| u64::from(keys.binary_search(&key.cast_signed()).is_ok()));
            let counts = has.chain([stats.keys, stats.waiting, stats.admissions, stats.expiries, stats.evictions]);
            Ok((table, counts.map(|count| count as f32).collect()))
        };
        self.keyed.keys().map(summary).collect()
    }

    fn edit_rows(&self, tables: &mut Tables, edit: Edit, table: usize, ids: &[u64]) -> hotrow::Result<()> {
        let (name, mut ids) = (&table.to_string(), Vec::from_iter(ids.iter().map(|&id| self.id_for(table, id))));
        if self.keyed.contains_key(&table) && !matches!(edit, Edit::Weights) {
            let keys = tables.keys(name)?;
            ids.retain(|key| keys.contains(&key.cast_signed()));
        }
        let (width, count, ids) = (self.tables[table].1, ids.len(), ids.into_iter());
        match edit {
            Edit::Weights => tables.write_rows(name, ids, &written(count * width)),
            Edit::ResetState => tables.reset_state(name, ids),
            Edit::State => (self.rule.moments(width).into_iter()).try_for_each(|(moment, length)| {
                tables.write_state(name, ids.clone(), moment, &written(count * length))
            }),
        }
    }

    /// Runs the steps without waiting between them, and reads the results at the end.
    pub fn run(&self, rig: &Rig, setup: Setup) -> Outcome<(Trace, CacheStats)> {
        let reopens = setup.moves_half_way && !self.keyed.is_empty() && setup.depth % 2 == 1;
        let store = reopens.then(|| rig.folder()).transpose()?;
        let (mut tables, mut before_move) = (self.build(rig, setup, store.as_deref())?, BTreeMap::new());
        let mut ahead = Ahead { scenario: self, rig, depth: setup.depth, next: 0, handles: HashMap::new() };
        let mut outputs = Vec::new();
        for (number, step) in self.steps.iter().enumerate() {
            if setup.moves_half_way && number == self.steps.len() / 2 {
                before_move = self.key_summaries(&mut tables)?;
                tables = self.moved(rig, setup, &mut tables, store.as_deref())?;
                (ahead.next, ahead.handles) = (0, HashMap::new());
            }
            match *step {
                Step::Train(batch) => outputs.extend(ahead.train(&mut tables, &[batch])?),
                Step::TrainCrossed(first, second) => outputs.extend(ahead.train(&mut tables, &[first, second])?),
                Step::Accumulate { ref batches, factor, max_norm } => {
                    for batch in batches.clone() {
                        factor
                            .filter(|_| batch + 1 == batches.end)
                            .map(|factor| tables.scale_gradient(factor))
                            .transpose()?;
                        outputs.push(ahead.accumulate(&mut tables, batch)?);
                    }
                    outputs.extend(max_norm.map(|max_norm| tables.clip_gradient_norm(max_norm)).transpose()?);
                    tables.update()?;
                }
                Step::Evaluate(batch) => {
                    let handle = ahead.take(&mut tables, batch)?;
                    outputs.push(tables.forward(&handle)?);
                }
                Step::Abandon(batch) => drop(ahead.take(&mut tables, batch)?),
                Step::Lookup(batch) => outputs.push(tables.lookup(&self.upload(rig, batch)?)?),
                Step::Flush => tables.flush()?,
                Step::SetRate(rate) => tables.set_learning_rate(rate)?,
                Step::Edit { edit, table, ref ids } => self.edit_rows(&mut tables, edit, table, ids)?,
            }
        }
        let mut results = outputs.iter().map(Tensor::read).collect::<Result<Vec<_>, _>>()?;
        let newest = self.read_weights(&mut tables)?;
        let mut summaries = self.key_summaries(&mut tables)?;
        for (summary, earlier) in summaries.values_mut().zip(before_move.values()) {
            summary.iter_mut().zip(earlier).rev().take(3).for_each(|(events, earlier)| *events += earlier);
        }
        for (table, &(_, width)) in self.tables.iter().enumerate() {
            results.extend(summaries.remove(&table));
            results.push(newest[table].clone());
            for (moment, _) in self.rule.moments(width) {
                results.push(tables.read_state(&table.to_string(), self.all_ids(table), moment)?);
            }
        }
        results.push(vec![tables.steps()? as f32]);
        tables.flush()?;
        for (table, newest) in newest.iter().enumerate() {
            assert!(
                internals::read_home(&mut tables, &table.to_string(), self.all_ids(table))? == *newest,
                "{setup:?}: the flush missed a row"
            );
        }
        drop(ahead);
        assert_eq!(internals::pins(&mut tables)?, 0, "{setup:?}");
        Ok((Trace(results), tables.cache_stats()?))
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
    /// Runs all the forward passes, then the backward passes in reverse. Returns the outputs, then the gradients of
    /// any per-sample weights.
    fn train(&mut self, tables: &mut Tables, batches: &[usize]) -> Outcome<Vec<Tensor<f32>>> {
        let handles = batches.iter().map(|&batch| self.take(tables, batch)).collect::<Outcome<Vec<_>>>()?;
        let mut results = handles.iter().map(|handle| tables.forward(handle)).collect::<Result<Vec<_>, _>>()?;
        for (index, handle) in handles.into_iter().enumerate().rev() {
            let (batch, shape) = (batches[index], results[index].shape());
            let gradient = self.scenario.gradient(batch, shape.iter().product());
            let gradient = Tensor::upload(&self.rig.device, &gradient, shape)?;
            if self.scenario.input(batch).weights.is_some() {
                results.push(tables.weights_gradient(&handle, &gradient)?);
            }
            tables.backward(handle, &gradient)?;
        }
        Ok(results)
    }

    /// Returns the batch's output. Every third batch is given again with its gradient, as another replica's would be.
    fn accumulate(&mut self, tables: &mut Tables, batch: usize) -> Outcome<Tensor<f32>> {
        let handle = self.take(tables, batch)?;
        let output = tables.forward(&handle)?;
        let gradient = self.scenario.gradient(batch, output.shape().iter().product());
        let gradient = Tensor::upload(&self.rig.device, &gradient, output.shape())?;
        if batch % 3 == 1 {
            tables.accumulate_batch(&self.scenario.upload(self.rig, batch)?, &gradient)?;
        } else {
            tables.accumulate(handle, &gradient)?;
        }
        Ok(output)
    }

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
