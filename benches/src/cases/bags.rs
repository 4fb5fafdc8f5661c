//! The `bag` and `cached` cases.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use hotrow::{
    Adam, Batch, Device, Optimizer, Placement, Precision, RowwiseAdagrad, Table, Tables, TablesBuilder, Tensor,
};
use rayon::prelude::*;

use crate::timing::{self, Figures, ROUNDS};

pub const ROTATING_BATCHES: usize = 8;
const CACHE_WARM_STEPS: usize = 200;
const CACHE_ROUND_STEPS: usize = 20;
pub const LEARNING_RATE: f32 = 0.01;

#[derive(Clone, Copy, Default, PartialEq, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rule {
    #[default]
    RowwiseAdagrad,
    Adam,
}

#[derive(serde::Deserialize)]
pub struct Shape {
    pub tables: usize,
    pub rows: u64,
    pub dim: usize,
    pub batch: usize,
    pub bag: usize,
    alpha: f64,
    #[serde(default)]
    optimizer: Rule,
    /// The cache's share of the bytes of the weights, for tables in host memory.
    cache: Option<f64>,
}

impl Shape {
    fn ids_a_table(&self) -> usize {
        self.batch * self.bag
    }

    /// Batch `number`, table after table: a power law over scattered rows.
    pub fn draw_ids(&self, number: usize) -> Vec<i64> {
        let (exponent, mut ids) = (1.0 - self.alpha, vec![0; self.tables * self.ids_a_table()]);
        let span = ((self.rows + 1) as f64).powf(exponent) - 1.0;
        ids.par_chunks_mut(self.ids_a_table()).enumerate().for_each(|(table, ids)| {
            let mut rng = Rng::with_seed(Rng::with_seed((number * self.tables + table) as u64).u64(..));
            ids.fill_with(|| {
                let rank = (((span * rng.f64() + 1.0).powf(1.0 / exponent) - 1.0) as u64).min(self.rows - 1);
                ((rank * 2_654_435_761 + table as u64 * 40_503) % self.rows) as i64
            });
        });
        ids
    }

    pub fn offsets(&self, device: &Device) -> Result<Tensor<i64>> {
        let offsets: Vec<_> = (0..=self.tables * self.batch).map(|bag| (bag * self.bag) as i64).collect();
        Ok(Tensor::upload(device, &offsets, &[offsets.len()])?)
    }

    /// Its tables, with no optimizer.
    pub fn builder(&self, device: &Device, precision: Precision) -> TablesBuilder {
        let element_bytes = if precision == Precision::F32 { 4 } else { 2 };
        let weight_bytes = (self.tables * self.dim * element_bytes) as f64 * self.rows as f64;
        let placement = if self.cache.is_some() { Placement::Host } else { Placement::Device };
        let table = |number: usize| {
            Table::new(number.to_string(), self.rows, self.dim).placement(placement).precision(precision)
        };
        let builder = Tables::builder(device)
            .cache_bytes((self.cache.unwrap_or(0.0) * weight_bytes) as u64)
            .ids_per_batch(self.tables * self.ids_a_table());
        (0..self.tables).map(table).fold(builder, TablesBuilder::table)
    }

    fn optimizer(&self) -> Optimizer {
        match self.optimizer {
            Rule::RowwiseAdagrad => RowwiseAdagrad::new(LEARNING_RATE).into(),
            Rule::Adam => Adam::new(LEARNING_RATE).into(),
        }
    }
}

pub fn run(device: &Device, shape: &Shape, precision: Precision) -> Result<Vec<(&'static str, Figures)>> {
    let (upload, offsets) =
        (|values: Vec<i64>| Tensor::upload(device, &values, &[values.len()]), shape.offsets(device)?);
    // With a cache, every step has a batch that it has not seen.
    let count =
        if shape.cache.is_some() { CACHE_WARM_STEPS + 2 * ROUNDS * CACHE_ROUND_STEPS + 1 } else { ROTATING_BATCHES };
    let batch = |number| Ok(Batch::new(shape.batch, &upload(shape.draw_ids(number))?, &offsets));
    let batches = (0..count).map(batch).collect::<Result<Vec<_>>>()?;
    let values = timing::normal(&mut Rng::with_seed(1), shape.batch * shape.tables * shape.dim);
    let gradient = Tensor::upload(device, &values, &[shape.batch, shape.tables * shape.dim])?;

    let input_bytes = device.counters().device_bytes;
    let mut tables = shape.builder(device, precision).optimizer(shape.optimizer()).build()?;
    // Stochastic rounding may move a weight below 0.0625 by a whole step.
    let tolerance = if precision == Precision::F32 { 1e-5 } else { 4e-5 };
    let first = first_step(shape, &mut tables, &batches[0], (&gradient, &values), tolerance)?;
    let mut results = match shape.cache {
        Some(_) => cached(device, tables, &batches, &gradient, input_bytes)?,
        None => resident(device, tables, &batches, &gradient)?,
    };
    results.push(("first-step", first));
    Ok(results)
}

/// Times a step that must compile its kernels, with a read of a few rows before it and after it. Then holds the last
/// bag's output, and the update of its first row, to plain arithmetic.
fn first_step(
    shape: &Shape,
    tables: &mut Tables,
    batch: &Batch,
    (gradient, values): (&Tensor<f32>, &[f32]),
    tolerance: f64,
) -> Result<Figures> {
    let (all_ids, name, dim) = (shape.draw_ids(0), (shape.tables - 1).to_string(), shape.dim);
    let ids = &all_ids[all_ids.len() - shape.ids_a_table()..];
    let bag = &ids[ids.len() - shape.bag..];
    let start = Instant::now();
    let before = tables.read_rows(&name, bag.iter().map(|&id| id as u64))?;
    let handle = tables.prefetch(batch)?;
    let output = tables.forward(&handle)?;
    tables.backward(handle, gradient)?;
    let after = tables.read_rows(&name, [bag[0] as u64])?;
    let (micros, output) = (start.elapsed().as_secs_f64() * 1e6, output.read()?);

    let samples = || (0..ids.len()).filter(|&position| ids[position] == bag[0]).map(|position| position / shape.bag);
    let cell = |sample: usize, column: usize| ((sample + 1) * shape.tables - 1) * dim + column;
    let total: Vec<f64> =
        (0..dim).map(|column| samples().map(|sample| f64::from(values[cell(sample, column)])).sum()).collect();
    let root_mean_square = (total.iter().map(|value| value * value).sum::<f64>() / dim as f64).sqrt();
    for column in 0..dim {
        let sum: f32 = before[column..].iter().step_by(dim).sum();
        ensure!((output[cell(shape.batch - 1, column)] - sum).abs() < 1e-5, "the forward pass is wrong");
        let divisor = if shape.optimizer == Rule::Adam { total[column].abs() } else { root_mean_square };
        let change = -f64::from(LEARNING_RATE) * total[column] / divisor;
        ensure!((f64::from(after[column] - before[column]) - change).abs() < tolerance, "the update is wrong");
    }
    Ok(vec![("wall_us", micros)])
}

/// Times a call that takes the batches in turn.
pub fn rotate(device: &Device, batches: &[Batch], mut call: impl FnMut(&Batch) -> Result<()>) -> Result<Figures> {
    let mut turns = batches.iter().cycle();
    timing::warm_and_measure(device, || call(turns.next().context("no batches")?))
}

pub fn train(tables: &mut Tables, batch: &Batch, gradient: &Tensor<f32>) -> Result<()> {
    let batch = tables.prefetch(batch)?;
    tables.forward(&batch)?;
    Ok(tables.backward(batch, gradient)?)
}

fn resident(
    device: &Device,
    mut tables: Tables,
    batches: &[Batch],
    gradient: &Tensor<f32>,
) -> Result<Vec<(&'static str, Figures)>> {
    let forward = rotate(device, batches, |batch| Ok(tables.lookup(batch).map(drop)?))?;
    let train = rotate(device, batches, |batch| train(&mut tables, batch, gradient))?;
    Ok(vec![("forward", forward), ("train", train)])
}

fn cached(
    device: &Device,
    mut tables: Tables,
    batches: &[Batch],
    gradient: &Tensor<f32>,
    input_bytes: u64,
) -> Result<Vec<(&'static str, Figures)>> {
    // The checked step was the first of the warm-up.
    let (mut current, mut later) = (tables.prefetch(&batches[1])?, batches[2..].iter());
    let mut step = |tables: &mut Tables, training: bool| {
        let prefetch = if training { Tables::prefetch } else { Tables::prefetch_forward_only };
        let batch = std::mem::replace(&mut current, prefetch(tables, later.next().context("out of batches")?)?);
        tables.forward(&batch)?;
        if training {
            tables.backward(batch, gradient)?;
        }
        Ok(())
    };
    (1..CACHE_WARM_STEPS).try_for_each(|_| step(&mut tables, true))?;
    let before = tables.cache_stats()?;
    let mut train = timing::measure(device, CACHE_ROUND_STEPS, || step(&mut tables, true))?;
    let (after, steps) = (tables.cache_stats()?, (ROUNDS * CACHE_ROUND_STEPS) as f64);
    let (missed, hit) = ((after.misses - before.misses) as f64 / steps, (after.hits - before.hits) as f64 / steps);
    let peak_mib = (device.counters().peak_device_bytes - input_bytes) as f64 / f64::from(1 << 20);
    train.extend([("peak_mib", peak_mib), ("distinct_rows", missed + hit), ("missed_rows", missed)]);
    Ok(vec![("train", train), ("forward", timing::measure(device, CACHE_ROUND_STEPS, || step(&mut tables, false))?)])
}

#[test]
fn small_shapes_run_and_pass_their_check() {
    let device = Device::open(hotrow::BackendKind::Cpu).unwrap();
    for (cache, optimizer, precision, variants) in [
        (None, Rule::RowwiseAdagrad, Precision::F16, ["forward", "train", "first-step"]),
        (Some(0.1), Rule::Adam, Precision::F32, ["train", "forward", "first-step"]),
    ] {
        let shape = Shape { tables: 2, rows: 1000, dim: 8, batch: 16, bag: 3, alpha: 1.05, optimizer, cache };
        let results = run(&device, &shape, precision).unwrap();
        assert_eq!(results.iter().map(|(variant, _)| *variant).collect::<Vec<_>>(), variants);
        assert!(results.iter().all(|(_, figures)| figures[0].0 == "wall_us" && figures[0].1 > 0.0));
    }
}
