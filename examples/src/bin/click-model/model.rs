//! A factorization machine on hotrow's tables: `logit = bias + sum of w + sum over pairs of columns of dot(v, v')`.

use std::ops::Range;

use anyhow::{Result, ensure};
use hotrow::{Batch, Device, Placement, Prefetched, RowwiseAdagrad, Table, Tables, TablesBuilder, Tensor};
use hotrow_examples::{
    dataset::{Dataset, Ids},
    metrics::sigmoid,
    random::uniform,
};

use crate::{Arguments, DIVERGED, store::Unflushed};

/// The initial factors are within this of 0.
const FACTOR_BOUND: f32 = 0.01;

pub struct Model<'a> {
    pub device: &'a Device,
    data: &'a Dataset,
    dim: usize,
    pub tables: Unflushed,
}

impl<'a> Model<'a> {
    /// A table of factors `v` for each column, then one of linear weights `w` for each, then the bias.
    pub fn builder(device: &Device, data: &Dataset, arguments: &Arguments) -> TablesBuilder {
        let (dim, placement) = (arguments.dim.get(), Placement::from(arguments.placement));
        let table = |kind: &str, column: usize, width| {
            let name = format!("{kind}{column}");
            let table = match &data.ids {
                Ids::Numbered { counts, .. } => Table::new(name, counts[column].into(), width),
                Ids::Keys(_) if arguments.min_count > 1 => Table::keyed(name, width).admit_after(arguments.min_count),
                Ids::Keys(_) => Table::keyed(name, width),
            };
            table.placement(placement).initial_bound(if arguments.keys && kind == "v" { FACTOR_BOUND } else { 0.0 })
        };
        let factors = (0..data.ids.columns()).map(|column| table("v", column, dim).learning_rate(arguments.lr));
        let linear = (0..data.ids.columns()).map(|column| table("w", column, 1));
        let bias = Table::new("bias", 1, 1).placement(placement).initial_bound(0.0);
        let mut builder = Tables::builder(device)
            .optimizer(RowwiseAdagrad::new(arguments.linear_lr).epsilon(1.0))
            .cache_bytes(arguments.cache_size);
        if let Some(store) = &arguments.store {
            builder = builder.store(store).host_cache_bytes(arguments.l2_size);
        }
        let all = factors.chain(linear).chain([bias]);
        all.fold(builder, TablesBuilder::table)
    }

    /// `tables` must have been built from [`Self::builder`].
    pub fn new(device: &'a Device, data: &'a Dataset, arguments: &Arguments, tables: Tables) -> Self {
        Self { device, data, dim: arguments.dim.get(), tables: Unflushed(tables) }
    }

    /// Writes the initial factors of numbered tables, which must match the NumPy reference's. Keyed ones seed themselves.
    pub fn draw_factors(&mut self, seed: u64) -> Result<()> {
        let Ids::Numbered { counts, .. } = &self.data.ids else { return Ok(()) };
        for (column, &rows) in counts.iter().enumerate() {
            let initial = |index| ((2.0 * uniform(seed, 16 + column as u64, index) - 1.0) / 100.0) as f32;
            let weights: Vec<_> = (0..rows as usize * self.dim).map(initial).collect();
            self.tables.write_rows(&format!("v{column}"), 0..rows.into(), &weights)?;
        }
        Ok(())
    }

    /// How many tokens have a row in the keyed tables, and how many are waiting for one.
    pub fn count_keys(&mut self) -> Result<(u64, u64)> {
        (0..self.data.ids.columns()).try_fold((0, 0), |(keys, waiting), column| {
            let stats = self.tables.key_stats(&format!("w{column}"))?;
            Ok((keys + stats.keys, waiting + stats.waiting))
        })
    }

    pub fn set_learning_rates(&mut self, factors: f32, others: f32) -> Result<()> {
        self.tables.set_learning_rate(others)?;
        for column in 0..self.data.ids.columns() {
            self.tables.set_table_learning_rate(&format!("v{column}"), factors)?;
        }
        Ok(())
    }

    /// Trains on each batch of rows in turn.
    pub fn train(&mut self, batches: impl Iterator<Item = Range<usize>>) -> Result<()> {
        let mut waiting = None;
        for rows in batches {
            // This batch's table rows are fetched while the one before it computes.
            if let Some((batch, rows)) = waiting.replace((self.prefetch(rows.clone())?, rows)) {
                self.step(batch, rows)?;
            }
        }
        waiting.map_or(Ok(()), |(batch, rows)| self.step(batch, rows))
    }

    pub fn logits(&mut self, rows: Range<usize>) -> Result<Vec<f32>> {
        let batch = self.batch(rows)?;
        let pooled = self.tables.lookup(&batch)?;
        Ok(pooled.read()?.chunks(pooled.shape()[1]).map(|sample| self.logit(sample).0).collect())
    }

    /// Every bag holds one id. Bags go feature after feature, in the order of the tables.
    fn batch(&self, rows: Range<usize>) -> Result<Batch> {
        let mut ids = self.data.ids.of_rows(&rows).repeat(2);
        ids.resize(ids.len() + rows.len(), 0);
        Ok(Batch::one_hot(rows.len(), &Tensor::vector(self.device, &ids)?))
    }

    fn prefetch(&mut self, rows: Range<usize>) -> Result<Prefetched> {
        let batch = self.batch(rows)?;
        Ok(self.tables.prefetch(&batch)?)
    }

    /// One training step. The dense part is small, so the host runs it, replacing each pooled value by its gradient.
    fn step(&mut self, batch: Prefetched, rows: Range<usize>) -> Result<()> {
        let pooled = self.tables.forward(&batch)?;
        let mut values = pooled.read()?;
        for (sample, &label) in values.chunks_mut(pooled.shape()[1]).zip(&self.data.labels[rows]) {
            let (logit, sums) = self.logit(sample);
            let error = sigmoid(logit.into()) as f32 - f32::from(label);
            let (factors, linear) = sample.split_at_mut(self.data.ids.columns() * self.dim);
            factors.iter_mut().zip(sums.iter().cycle()).for_each(|(factor, sum)| *factor = error * (sum - *factor));
            linear.fill(error);
        }
        ensure!(values.iter().all(|gradient| gradient.is_finite()), DIVERGED);
        Ok(self.tables.backward(batch, &Tensor::upload(self.device, &values, pooled.shape())?)?)
    }

    /// One sample's logit, and the sum of its columns' factors.
    fn logit(&self, sample: &[f32]) -> (f32, Vec<f32>) {
        let (factors, linear) = sample.split_at(self.data.ids.columns() * self.dim);
        let across = |dimension: usize| factors[dimension..].iter().step_by(self.dim);
        let sums: Vec<f32> = (0..self.dim).map(|dimension| across(dimension).sum()).collect();
        let pairs =
            |(dimension, sum): (usize, &f32)| sum * sum - across(dimension).map(|factor| factor * factor).sum::<f32>();
        (linear.iter().sum::<f32>() + sums.iter().enumerate().map(pairs).sum::<f32>() / 2.0, sums)
    }
}
