//! The `bag`, `cached` and `growth` cases.

use anyhow::{Context, Result};
use hotrow::{Batch, CacheStats, Precision, Prefetched, Tables, Tensor};

use super::{
    bag_inputs::{Inputs, ROTATING_BATCHES, rotating},
    bag_shape::Shape,
};
use crate::{
    meter::{Bench, Pace, Work},
    timer::MOST_FRESH_CALLS,
};

pub const FIRST_STEP: &str = "first-step";
pub const VARIANTS: [&str; 3] = ["forward", "train", FIRST_STEP];

pub fn run(bench: &mut Bench, shape: &Shape, precision: Precision) -> Result<()> {
    let device = bench.device;
    // With a cache, every step has a batch that it has not seen.
    let count = if shape.cache.is_some() { shape.warm_steps + 2 * MOST_FRESH_CALLS + 1 } else { ROTATING_BATCHES };
    let inputs = Inputs::new(device, shape, count)?;
    let input_bytes = device.counters().device_bytes;
    let tables = &mut shape.builder(device, precision).optimizer(shape.optimizer.optimizer()).build()?;
    // Stochastic rounding may move an `f16` weight below 0.0625 by a whole unit in the last place, which is the slack.
    let (weight_bits, slack) = if precision == Precision::F32 { (32, 0.0) } else { (16, 3.1e-5) };
    let (forward_bytes, train_bytes) = (inputs.forward_bytes(weight_bits, 4), inputs.train_bytes(weight_bits, tables)?);

    let (before, mut output) = (inputs.read_rows(tables)?, None);
    let first_step = &mut || inputs.train(tables, &inputs.batches[0]).map(|pooled| output = Some(pooled));
    bench.measure(FIRST_STEP, Pace::Once(1), train_bytes, first_step)?;
    inputs.check_forward(&before, &output.context("the first step did not run")?)?;
    inputs.check_update(&before, &inputs.read_rows(tables)?, shape.optimizer, f32::INFINITY, slack)?;

    if shape.cache.is_none() {
        inputs.check_forward(&inputs.read_rows(tables)?, &tables.lookup(&inputs.batches[0])?)?;
        bench.repeat("forward", forward_bytes, rotating(&inputs.batches, |batch| Ok(tables.lookup(batch)?)))?;
        return bench.repeat("train", train_bytes, rotating(&inputs.batches, |batch| inputs.train(tables, batch)));
    }
    let mut steps = Pipelined {
        current: tables.prefetch(&inputs.batches[1])?,
        tables,
        batches: &inputs.batches,
        next: 2,
        gradient: Some(&inputs.gradient),
    };
    // The checked step was the first of the warm-up.
    if let Some(train) = bench.measure("train", Pace::Fresh(shape.warm_steps - 1), train_bytes, &mut steps)? {
        train
            .notes
            .insert("peak_mib".into(), (device.counters().peak_device_bytes - input_bytes) as f64 / f64::from(1 << 20));
    }
    steps.gradient = None;
    bench.measure("forward", Pace::Fresh(0), forward_bytes, &mut steps)?;
    // `lookup` takes another path than a prefetch. It is checked last, so that the timed cache saw what FBGEMM's did.
    inputs.check_forward(&inputs.read_rows(steps.tables)?, &steps.tables.lookup(&inputs.batches[0])?)
}

/// Steps that prefetch one batch ahead.
pub struct Pipelined<'a> {
    pub tables: &'a mut Tables,
    pub batches: &'a [Batch],
    pub current: Prefetched,
    pub next: usize,
    /// With no gradient, the steps are forward passes alone.
    pub gradient: Option<&'a Tensor<f32>>,
}

impl Work for Pipelined<'_> {
    fn call(&mut self) -> Result<()> {
        let prefetch = if self.gradient.is_some() { Tables::prefetch } else { Tables::prefetch_forward_only };
        // Only Criterion makes enough calls to wrap round to the first batch.
        let next = prefetch(self.tables, &self.batches[self.next % self.batches.len()])?;
        self.next += 1;
        let batch = std::mem::replace(&mut self.current, next);
        self.tables.forward(&batch)?;
        Ok(self.gradient.map_or(Ok(()), |gradient| self.tables.backward(batch, gradient))?)
    }

    fn cache_stats(&self) -> Result<CacheStats> {
        Ok(self.tables.cache_stats()?)
    }
}
