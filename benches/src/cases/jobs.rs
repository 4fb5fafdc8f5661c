//! The `job` cases: training as a user's script does it, with default settings and new ids at every step.

use anyhow::Result;
use hotrow::{CacheStats, Precision, Table, Tables};

use super::{bag_inputs::Inputs, bag_shape::Shape, bags::Pipelined};
use crate::{
    cores,
    meter::{Bench, Pace, Work},
    timer::MOST_FRESH_CALLS,
};

pub const VARIANTS: [&str; 2] = ["plain", "ahead"];
/// The steps that settle a loop's buffers, where no cache needs warming.
const SHORT_WARM_STEPS: usize = 4;

pub fn run(bench: &mut Bench, shape: &Shape) -> Result<()> {
    let (device, optimizer) = (bench.device, shape.optimizer.optimizer());
    let warm_steps = if shape.cache.is_some() { shape.warm_steps } else { SHORT_WARM_STEPS };
    let ahead_from = 1 + warm_steps + MOST_FRESH_CALLS;
    let inputs = Inputs::new(device, shape, ahead_from + 1 + SHORT_WARM_STEPS + MOST_FRESH_CALLS)?;
    // The Python package's `cache_load_factor` counts optimizer state too.
    let row_bytes = |width| Table::new("", 1, width).bytes_per_row(optimizer).unwrap_or(0);
    let builder = shape.tables_builder(device, Precision::F32).cache_bytes(shape.cache_bytes(row_bytes));
    let tables = &mut builder.optimizer(optimizer).build()?;
    let before = inputs.read_rows(tables)?;
    inputs.check_forward(&before, &inputs.train(tables, &inputs.batches[0])?)?;
    inputs.check_update(&before, &inputs.read_rows(tables)?, shape.optimizer, f32::INFINITY, 0.0)?;

    let (train_bytes, _confined) = (inputs.train_bytes(32, tables)?, shape.cores.map(cores::confine).transpose()?);
    let mut plain = Plain { tables, inputs: &inputs, next: 1 };
    bench.measure("plain", Pace::Fresh(warm_steps), train_bytes, &mut plain)?;
    let (current, batches, gradient) =
        (tables.prefetch(&inputs.batches[ahead_from])?, &inputs.batches, Some(&inputs.gradient));
    let mut ahead = Pipelined { current, tables, batches, next: ahead_from + 1, gradient };
    if let Some(measured) = bench.measure("ahead", Pace::Fresh(SHORT_WARM_STEPS), train_bytes, &mut ahead)? {
        let used = ahead.tables.memory_use();
        let figures = [("device_mib", used.device_bytes), ("host_mib", used.host_bytes)];
        measured.notes.extend(figures.map(|(name, bytes)| (name.into(), (bytes >> 20) as f64)));
    }
    inputs.check_forward(&inputs.read_rows(ahead.tables)?, &ahead.tables.lookup(&inputs.batches[0])?)
}

/// Steps with no prefetch ahead.
struct Plain<'a> {
    tables: &'a mut Tables,
    inputs: &'a Inputs<'a>,
    next: usize,
}

impl Work for Plain<'_> {
    fn call(&mut self) -> Result<()> {
        self.next += 1;
        self.inputs.train(self.tables, &self.inputs.batches[(self.next - 1) % self.inputs.batches.len()]).map(drop)
    }

    fn cache_stats(&self) -> Result<CacheStats> {
        Ok(self.tables.cache_stats()?)
    }
}
