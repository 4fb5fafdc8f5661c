//! The tables and batches of the `bag`, `cached` and `options` cases, and what their results must be.

use anyhow::{Result, ensure};
use fastrand::Rng;
use hotrow::{
    Adagrad, Adam, Batch, Device, Optimizer, Placement, Precision, RowwiseAdagrad, Sgd, Table, Tables, TablesBuilder,
    Tensor, WeightDecay,
};
use rayon::prelude::*;

use super::floats::{Real, normal};

pub const ROTATING_BATCHES: usize = 8;
const LEARNING_RATE: f32 = 0.01;
const DECAY: f32 = 0.01;
const MAX_NORM: f32 = 1.0;
const TOLERANCE: f64 = 1e-5;

#[derive(Clone, Copy, Default, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rule {
    #[default]
    RowwiseAdagrad,
    /// The same with L2 decay and a largest norm.
    Regularized,
    Adagrad,
    Adam,
    PartialAdam,
    Sgd,
}

impl Rule {
    pub fn optimizer(self) -> Optimizer {
        let rowwise = RowwiseAdagrad::new(LEARNING_RATE);
        match self {
            Self::RowwiseAdagrad => rowwise.into(),
            Self::Regularized => rowwise.weight_decay(WeightDecay::L2(DECAY)).max_norm(MAX_NORM).into(),
            Self::Adagrad => Adagrad::new(LEARNING_RATE).into(),
            Self::Adam => Adam::new(LEARNING_RATE).into(),
            Self::PartialAdam => Adam::partial_rowwise(LEARNING_RATE).into(),
            Self::Sgd => Sgd::new(LEARNING_RATE).into(),
        }
    }

    /// A row after its first update, when the state is the gradient's square.
    fn first_update(self, row: &[f32], mut gradient: Vec<f64>) -> Vec<f64> {
        let norm = |values: &[f64]| values.iter().map(|value| value * value).sum::<f64>().sqrt();
        let (decay, max_norm) =
            if matches!(self, Self::Regularized) { (DECAY, MAX_NORM) } else { (0.0, f32::INFINITY) };
        gradient.iter_mut().zip(row).for_each(|(total, weight)| *total += f64::from(decay * weight));
        let root_mean_square = norm(&gradient) / (row.len() as f64).sqrt();
        let step = |total: f64| match self {
            Self::Sgd => total,
            Self::Adagrad | Self::Adam => total.signum(),
            _ => total / root_mean_square,
        };
        let updated: Vec<_> = row
            .iter()
            .zip(gradient)
            .map(|(&weight, total)| f64::from(weight) - f64::from(LEARNING_RATE) * step(total))
            .collect();
        let scale = (f64::from(max_norm) / norm(&updated)).min(1.0);
        updated.into_iter().map(|weight| weight * scale).collect()
    }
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
    pub optimizer: Rule,
    /// The cache's share of the bytes of the weights, for tables in host memory.
    pub cache: Option<f64>,
    /// Of training, before a cache is measured.
    #[serde(default = "usual_warm_steps")]
    pub warm_steps: usize,
}

fn usual_warm_steps() -> usize {
    200
}

impl Shape {
    fn ids_a_table(&self) -> usize {
        self.batch * self.bag
    }

    /// Batch `number`, table after table: a power law over scattered rows.
    fn draw_ids(&self, number: usize, shift: i64) -> Vec<i64> {
        let (exponent, mut ids) = (1.0 - self.alpha, vec![0; self.tables * self.ids_a_table()]);
        let span = ((self.rows + 1) as f64).powf(exponent) - 1.0;
        ids.par_chunks_mut(self.ids_a_table()).enumerate().for_each(|(table, ids)| {
            let mut rng = Rng::with_seed(Rng::with_seed((number * self.tables + table) as u64).u64(..));
            ids.fill_with(|| {
                let rank = (((span * rng.f64() + 1.0).powf(1.0 / exponent) - 1.0) as u64).min(self.rows - 1);
                ((rank * 2_654_435_761 + table as u64 * 40_503) % self.rows) as i64 + shift
            });
        });
        ids
    }

    /// So many batches, with `shift` added to every id.
    pub fn batches(&self, device: &Device, count: usize, shift: i64) -> Result<Vec<Batch>> {
        let upload = |values: Vec<i64>| Tensor::upload(device, &values, &[values.len()]);
        let offsets = upload((0..=self.tables * self.batch).map(|bag| (bag * self.bag) as i64).collect())?;
        let batch = |number| Ok(Batch::new(self.batch, &upload(self.draw_ids(number, shift))?, &offsets));
        (0..count).map(batch).collect()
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
}

/// Batches on the device, and what it takes to check the first. The last bag of each table is held to plain arithmetic.
pub struct Inputs<'a> {
    pub shape: &'a Shape,
    pub batches: Vec<Batch>,
    pub gradient: Tensor<f32>,
    gradient_values: Vec<f32>,
    first_ids: Vec<i64>,
    distinct_rows: usize,
    /// The per-sample weights, if it has any.
    weights: Option<Vec<f32>>,
}

impl<'a> Inputs<'a> {
    pub fn new(device: &Device, shape: &'a Shape, batches: usize) -> Result<Self> {
        let (first_ids, columns) = (shape.draw_ids(0, 0), shape.tables * shape.dim);
        let gradient_values = normal(&mut Rng::with_seed(1), shape.batch * columns);
        let distinct = |ids: &[i64]| ids.iter().collect::<std::collections::HashSet<_>>().len();
        Ok(Self {
            shape,
            batches: shape.batches(device, batches, 0)?,
            gradient: Tensor::upload(device, &gradient_values, &[shape.batch, columns])?,
            gradient_values,
            distinct_rows: first_ids.par_chunks(shape.ids_a_table()).map(distinct).sum(),
            first_ids,
            weights: None,
        })
    }

    pub fn weighted(mut self, device: &Device) -> Result<Self> {
        let values = self.weights.insert(normal(&mut Rng::with_seed(2), self.first_ids.len()));
        let weights = Tensor::upload(device, values, &[values.len()])?;
        self.batches = self.batches.into_iter().map(|batch| batch.weights(&weights)).collect();
        Ok(self)
    }

    /// The fewest bytes that a forward pass moves, with so many bits a stored weight and bytes an output element.
    pub fn forward_bytes(&self, weight_bits: usize, output_bytes: usize) -> usize {
        let (shape, per_id) = (self.shape, if self.weights.is_some() { 12 } else { 8 });
        per_id * self.first_ids.len()
            + 8 * shape.tables * shape.batch
            + self.distinct_rows * shape.dim * weight_bits / 8
            + output_bytes * self.gradient_values.len()
    }

    /// The same for a step, which also reads the gradient, and reads and writes each row with its state.
    pub fn train_bytes(&self, weight_bits: usize, tables: &Tables) -> Result<usize> {
        Ok(self.forward_bytes(weight_bits, 4)
            + size_of_val(&*self.gradient_values)
            + 2 * self.distinct_rows * tables.bytes_per_row("0")?)
    }

    fn last_bag(&self, table: usize) -> std::ops::Range<usize> {
        let end = (table + 1) * self.shape.ids_a_table();
        end - self.shape.bag..end
    }

    /// The place in the output, and in the gradient, of the bag that the id at `position` is in.
    fn cells(&self, position: usize) -> std::ops::Range<usize> {
        let Shape { tables, dim, bag, batch, .. } = *self.shape;
        let start = (position / bag % batch * tables + position / bag / batch) * dim;
        start..start + dim
    }

    fn weight(&self, position: usize) -> f64 {
        self.weights.as_ref().map_or(1.0, |weights| weights[position].into())
    }

    /// The rows of each table's last bag.
    pub fn read_rows(&self, tables: &mut Tables) -> Result<Vec<Vec<f32>>> {
        let ids = |table| self.first_ids[self.last_bag(table)].iter().map(|&id| id as u64);
        (0..self.shape.tables).map(|table| Ok(tables.read_rows(&table.to_string(), ids(table))?)).collect()
    }

    pub fn check_forward<T: Real>(&self, rows: &[Vec<f32>], output: &Tensor<T>) -> Result<()> {
        let output = output.read()?;
        for (table, rows) in rows.iter().enumerate() {
            let bag = self.last_bag(table);
            for (column, pooled) in output[self.cells(bag.start)].iter().enumerate() {
                let terms = bag.clone().zip(rows[column..].iter().step_by(self.shape.dim));
                let sum = terms.map(|(position, &value)| self.weight(position) * f64::from(value)).sum();
                ensure!(pooled.is_near(sum, TOLERANCE), "the forward pass is wrong in table {table}");
            }
        }
        Ok(())
    }

    pub fn check_weights_gradient(&self, rows: &[Vec<f32>], results: &Tensor<f32>) -> Result<()> {
        let results = results.read()?;
        for (table, rows) in rows.iter().enumerate() {
            for (position, row) in self.last_bag(table).zip(rows.chunks(self.shape.dim)) {
                let terms = row.iter().zip(&self.gradient_values[self.cells(position)]);
                let product = terms.map(|(&weight, &cell)| f64::from(weight) * f64::from(cell)).sum();
                ensure!(
                    results[position].is_near(product, TOLERANCE),
                    "the weights' gradient is wrong in table {table}"
                );
            }
        }
        Ok(())
    }

    /// Holds the first row of each last bag, after the tables' first step, to within `slack` more than usual.
    pub fn check_update(
        &self,
        before: &[Vec<f32>],
        after: &[Vec<f32>],
        rule: Rule,
        max_gradient: f32,
        slack: f64,
    ) -> Result<()> {
        for (table, (before, after)) in before.iter().zip(after).enumerate() {
            let (bag, mut total) = (self.last_bag(table), vec![0.0; self.shape.dim]);
            for position in (bag.end - self.shape.ids_a_table()..bag.end)
                .filter(|&position| self.first_ids[position] == self.first_ids[bag.start])
            {
                for (total, cell) in total.iter_mut().zip(&self.gradient_values[self.cells(position)]) {
                    *total += self.weight(position) * f64::from(cell.clamp(-max_gradient, max_gradient));
                }
            }
            let expected = rule.first_update(&before[..self.shape.dim], total);
            ensure!(
                after.iter().zip(expected).all(|(weight, exact)| weight.is_near(exact, TOLERANCE + slack)),
                "the update is wrong in table {table}"
            );
        }
        Ok(())
    }

    pub fn train(&self, tables: &mut Tables, batch: &Batch) -> Result<Tensor<f32>> {
        let batch = tables.prefetch(batch)?;
        let output = tables.forward(&batch)?;
        tables.backward(batch, &self.gradient)?;
        Ok(output)
    }
}

/// A call that takes the batches in turn, and drops its result.
pub fn rotating<T>(batches: &[Batch], mut call: impl FnMut(&Batch) -> Result<T>) -> impl FnMut() -> Result<()> {
    let mut turns = batches.iter().cycle();
    move || turns.next().map(&mut call).transpose().map(drop)
}

#[test]
fn the_checks_refuse_wrong_results() {
    let device = Device::open(hotrow::BackendKind::Cpu).unwrap();
    let shape = serde_json::json!({"tables": 2, "rows": 100, "dim": 8, "batch": 16, "bag": 3, "alpha": 1.05});
    let shape = serde_json::from_value(shape).unwrap();
    let inputs = Inputs::new(&device, &shape, 1).unwrap();
    let mut tables = shape.builder(&device, Precision::F32).optimizer(Rule::Sgd.optimizer()).build().unwrap();
    let before = inputs.read_rows(&mut tables).unwrap();
    let output = inputs.train(&mut tables, &inputs.batches[0]).unwrap();
    let after = inputs.read_rows(&mut tables).unwrap();
    assert_eq!([&before, &after].map(|rows| inputs.check_forward(rows, &output).is_ok()), [true, false]);
    let settings = [(Rule::Sgd, f32::INFINITY), (Rule::Adam, f32::INFINITY), (Rule::Sgd, 0.5)];
    assert_eq!(
        settings.map(|(rule, limit)| inputs.check_update(&before, &after, rule, limit, 0.0).is_ok()),
        [true, false, false]
    );
    assert!(inputs.check_weights_gradient(&before, &output).is_err());
}
