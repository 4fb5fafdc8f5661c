//! The inputs of the `bag`, `growth`, `job` and `options` cases, and what their results must be.

use anyhow::{Result, ensure};
use fastrand::Rng;
use hotrow::{Adagrad, Adam, Batch, Device, Optimizer, RowwiseAdagrad, Sgd, Tables, Tensor, WeightDecay};
use rayon::prelude::*;

use super::{
    bag_shape::Shape,
    floats::{Real, normal},
};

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
    /// Row-wise Adagrad with L2 decay and a largest norm.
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

    /// What `row` must be after its first update, when the optimizer's state comes from this gradient alone.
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

/// Batches on the device, and what it takes to check the first: one bag of each table is recomputed on the host.
pub struct Inputs<'a> {
    pub shape: &'a Shape,
    pub batches: Vec<Batch>,
    pub gradient: Tensor<f32>,
    gradient_values: Vec<f32>,
    first_ids: Vec<i64>,
    /// See [`Shape::offsets`].
    offsets: Vec<usize>,
    /// How many distinct rows of each table the first batch has.
    distinct_rows: Vec<usize>,
    /// The per-sample weights, if it has any.
    weights: Option<Vec<f32>>,
}

impl<'a> Inputs<'a> {
    pub fn new(device: &Device, shape: &'a Shape, batches: usize) -> Result<Self> {
        let (first_ids, columns, offsets) = (shape.draw_ids(0, 0), shape.columns(shape.tables), shape.offsets());
        let gradient_values = normal(&mut Rng::with_seed(1), shape.batch * columns);
        let distinct = |table: usize| {
            let ids = &first_ids[offsets[table * shape.batch]..offsets[(table + 1) * shape.batch]];
            ids.iter().collect::<std::collections::HashSet<_>>().len()
        };
        Ok(Self {
            shape,
            batches: shape.batches(device, batches, 0)?,
            gradient: Tensor::upload(device, &gradient_values, &shape.output())?,
            gradient_values,
            distinct_rows: (0..shape.tables).into_par_iter().map(distinct).collect(),
            first_ids,
            offsets,
            weights: None,
        })
    }

    pub fn weighted(mut self, device: &Device) -> Result<Self> {
        let values = self.weights.insert(normal(&mut Rng::with_seed(2), self.first_ids.len()));
        let weights = Tensor::upload(device, values, &[values.len()])?;
        self.batches = self.batches.into_iter().map(|batch| batch.weights(&weights)).collect();
        Ok(self)
    }

    /// The fewest bytes that a forward pass moves, given the sizes of a stored weight and of an output element.
    pub fn forward_bytes(&self, weight_bits: usize, output_bytes: usize) -> usize {
        let (shape, per_id) = (self.shape, if self.weights.is_some() { 12 } else { 8 });
        let weights = self.distinct_rows.iter().enumerate().map(|(table, rows)| rows * shape.width(table));
        per_id * self.first_ids.len()
            + 8 * shape.tables * shape.batch
            + weights.sum::<usize>() * weight_bits / 8
            + output_bytes * self.gradient_values.len()
    }

    /// The fewest bytes that a training step moves: a forward pass, the gradient, and each row and its state both ways.
    pub fn train_bytes(&self, weight_bits: usize, tables: &Tables) -> Result<usize> {
        let mut bytes = self.forward_bytes(weight_bits, 4) + size_of_val(&*self.gradient_values);
        for (table, rows) in self.distinct_rows.iter().enumerate() {
            bytes += 2 * rows * tables.bytes_per_row(&table.to_string())?;
        }
        Ok(bytes)
    }

    /// The sample whose bag is checked: the last one that has ids. Odd tables skip the very last sample, so that a
    /// ragged batch has both a longest bag and a usual one checked.
    fn checked_sample(&self, table: usize) -> usize {
        (0..self.shape.batch - table % 2).rfind(|&sample| self.shape.length(table, sample) > 0).unwrap_or(0)
    }

    fn checked_bag(&self, table: usize) -> std::ops::Range<usize> {
        let bag = table * self.shape.batch + self.checked_sample(table);
        self.offsets[bag]..self.offsets[bag + 1]
    }

    /// A bag's elements in the output, and in the gradient.
    fn elements(&self, table: usize, sample: usize) -> std::ops::Range<usize> {
        let (shape, [_, columns]) = (self.shape, self.shape.output());
        let start = sample * columns + shape.columns(table) * if shape.unpooled { shape.batch } else { 1 };
        start..start + self.shape.width(table)
    }

    fn weight(&self, position: usize) -> f64 {
        self.weights.as_ref().map_or(1.0, |weights| weights[position].into())
    }

    /// The rows of each table's checked bag.
    pub fn read_rows(&self, tables: &mut Tables) -> Result<Vec<Vec<f32>>> {
        let ids = |table| self.first_ids[self.checked_bag(table)].iter().map(|&id| id as u64);
        (0..self.shape.tables).map(|table| Ok(tables.read_rows(&table.to_string(), ids(table))?)).collect()
    }

    pub fn check_forward<T: Real>(&self, rows: &[Vec<f32>], output: &Tensor<T>) -> Result<()> {
        let output = output.read()?;
        for (table, rows) in rows.iter().enumerate() {
            let bag = self.checked_bag(table);
            // An `f32` sum of thousands of terms rounds thousands of times.
            let tolerance = TOLERANCE * (bag.len() as f64 / 20.0).max(1.0);
            for (column, pooled) in output[self.elements(table, self.checked_sample(table))].iter().enumerate() {
                let terms = bag.clone().zip(rows[column..].iter().step_by(self.shape.width(table)));
                let sum = terms.map(|(position, &value)| self.weight(position) * f64::from(value)).sum();
                ensure!(
                    pooled.is_near(sum, tolerance),
                    "the forward pass is wrong in table {table}: {} is not {sum}",
                    Into::<f32>::into(*pooled)
                );
            }
        }
        Ok(())
    }

    pub fn check_weights_gradient(&self, rows: &[Vec<f32>], results: &Tensor<f32>) -> Result<()> {
        let results = results.read()?;
        for (table, rows) in rows.iter().enumerate() {
            for (position, row) in self.checked_bag(table).zip(rows.chunks(self.shape.width(table))) {
                let terms = row.iter().zip(&self.gradient_values[self.elements(table, self.checked_sample(table))]);
                let product = terms.map(|(&weight, &element)| f64::from(weight) * f64::from(element)).sum();
                ensure!(
                    results[position].is_near(product, TOLERANCE),
                    "the weights' gradient is wrong in table {table}"
                );
            }
        }
        Ok(())
    }

    /// Checks the first row of each checked bag after the tables' first step, to within [`TOLERANCE`] plus `slack`.
    pub fn check_update(
        &self,
        before: &[Vec<f32>],
        after: &[Vec<f32>],
        rule: Rule,
        max_gradient: f32,
        slack: f64,
    ) -> Result<()> {
        for (table, (before, after)) in before.iter().zip(after).enumerate() {
            let (bag, mut total) = (self.checked_bag(table), vec![0.0; self.shape.width(table)]);
            let samples =
                (0..self.shape.batch).flat_map(|sample| std::iter::repeat_n(sample, self.shape.length(table, sample)));
            let positions = (self.offsets[table * self.shape.batch]..).zip(samples);
            for (position, sample) in
                positions.filter(|&(position, _)| self.first_ids[position] == self.first_ids[bag.start])
            {
                for (total, element) in total.iter_mut().zip(&self.gradient_values[self.elements(table, sample)]) {
                    *total += self.weight(position) * f64::from(element.clamp(-max_gradient, max_gradient));
                }
            }
            let expected = rule.first_update(&before[..total.len()], total);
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
    let shape = serde_json::json!({"tables": 2, "rows": 100, "dim": [8, 5], "batch": 1024, "bag": 3, "longest": 50, "alpha": 1.05});
    let shape: Shape = serde_json::from_value(shape).unwrap();
    let inputs = Inputs::new(&device, &shape, 1).unwrap();
    let mut tables = shape.builder(&device, hotrow::Precision::F32).optimizer(Rule::Sgd.optimizer()).build().unwrap();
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
