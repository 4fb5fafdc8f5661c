//! Embedding bags in plain f64, sharing no code with the kernels.

use std::collections::BTreeMap;

use hotrow::Pooling;

use crate::{
    reference_keys::Keys,
    rules::{Row, Rule},
};

pub struct Table {
    pub learning_rate: f64,
    pub rows: Vec<Row>,
    pub keys: Option<Keys>,
}

impl Table {
    fn uses(&self, row: usize, is_training: bool) -> bool {
        self.keys.as_ref().is_none_or(|keys| keys.uses(row, is_training))
    }

    fn width(&self) -> usize {
        self.rows[0].weights.len()
    }
}

pub struct Model {
    pub tables: Vec<Table>,
    pub features: Vec<usize>,
    pub pooling: Pooling,
    pub rule: Rule,
    pub max_gradient: f64,
    pub steps: i32,
    /// The gradient of each table and row.
    pub pending: BTreeMap<(usize, usize), Vec<f64>>,
    /// How often each table and row occurs in that gradient.
    pub occurrences: BTreeMap<(usize, usize), u32>,
}

/// The ids of each feature's bags.
pub type Bags = Vec<Vec<Vec<u64>>>;

pub struct Input<'a> {
    pub bags: &'a Bags,
    /// Whether the output goes feature by feature, and not sample by sample.
    pub variable: bool,
    pub weights: Option<Vec<f32>>,
}

/// An id that is inside its table.
struct Use {
    position: usize,
    table: usize,
    row: usize,
    /// Where its row goes in the output.
    element: usize,
    factor: f64,
    weight: f64,
}

impl Model {
    /// The valid ids of a batch, and the number of elements in its output.
    fn uses(&self, input: &Input) -> (Vec<Use>, usize) {
        let widths: Vec<_> = self.features.iter().map(|&table| self.tables[table].width()).collect();
        let (mut uses, mut position, mut elements) = (Vec::new(), 0, 0);
        for (feature, (&table, bags)) in self.features.iter().zip(input.bags).enumerate() {
            for (sample, bag) in bags.iter().enumerate() {
                let side_by_side = sample * widths.iter().sum::<usize>() + widths[..feature].iter().sum::<usize>();
                for &id in bag {
                    let element = match self.pooling {
                        Pooling::None => position * widths[0],
                        _ if input.variable => elements,
                        _ => side_by_side,
                    };
                    let factor = if self.pooling == Pooling::Mean { 1.0 / bag.len() as f64 } else { 1.0 };
                    let weight = input.weights.as_ref().map_or(1.0, |weights| weights[position].into());
                    if id < self.tables[table].rows.len() as u64 {
                        uses.push(Use { position, table, row: id as usize, element, factor, weight });
                    }
                    position += 1;
                }
                elements += widths[feature];
            }
        }
        (uses, if self.pooling == Pooling::None { position * widths[0] } else { elements })
    }

    fn clipped(&self, gradient: &[f32]) -> Vec<f64> {
        gradient.iter().map(|&value| f64::from(value).clamp(-self.max_gradient, self.max_gradient)).collect()
    }

    pub fn forward(&self, input: &Input, is_training: bool) -> Vec<f64> {
        let (mut uses, elements) = self.uses(input);
        uses.retain(|each| self.tables[each.table].uses(each.row, is_training));
        let mut output = vec![0.0; elements];
        for Use { table, row, element, factor, weight, .. } in uses {
            let row = &self.tables[table].rows[row].weights;
            output[element..].iter_mut().zip(row).for_each(|(sum, value)| *sum += factor * weight * value);
        }
        output
    }

    pub fn weights_gradient(&self, input: &Input, gradient: &[f32]) -> Vec<f64> {
        let (gradient, mut results) =
            (self.clipped(gradient), vec![0.0; input.bags.iter().flatten().flatten().count()]);
        for Use { position, table, row, element, factor, .. } in self.uses(input).0 {
            let factor = if self.tables[table].uses(row, true) { factor } else { 0.0 };
            let row = &self.tables[table].rows[row].weights;
            results[position] =
                factor * row.iter().zip(&gradient[element..]).map(|(left, right)| left * right).sum::<f64>();
        }
        results
    }

    pub fn backward(&mut self, input: &Input, gradient: &[f32]) {
        self.accumulate(input, gradient);
        if !self.pending.is_empty() {
            self.update();
        }
    }

    pub fn accumulate(&mut self, input: &Input, gradient: &[f32]) {
        let gradient = self.clipped(gradient);
        for Use { table, row, element, factor, weight, .. } in self.uses(input).0 {
            *self.occurrences.entry((table, row)).or_default() += 1;
            let total = self.pending.entry((table, row)).or_insert_with(|| vec![0.0; self.tables[table].width()]);
            total.iter_mut().zip(&gradient[element..]).for_each(|(total, given)| *total += factor * weight * given);
        }
    }

    pub fn scale(&mut self, factor: f64) {
        self.pending.values_mut().flatten().for_each(|value| *value *= factor);
    }

    /// Returns the norm before the clipping.
    pub fn clip(&mut self, max_norm: f64) -> f64 {
        let kept = self.pending.iter().filter(|((table, row), _)| self.tables[*table].uses(*row, true));
        let norm = kept.flat_map(|(_, total)| total).map(|value| value * value).sum::<f64>().sqrt();
        self.scale((max_norm / (norm + 1e-6)).min(1.0));
        norm
    }

    pub fn update(&mut self) {
        self.steps += 1;
        for ((table, row), total) in std::mem::take(&mut self.pending) {
            if self.tables[table].uses(row, true) {
                let Table { learning_rate, rows, .. } = &mut self.tables[table];
                self.rule.apply(&mut rows[row], &total, *learning_rate, self.steps);
            }
        }
        let occurrences = std::mem::take(&mut self.occurrences);
        for (table, Table { rows, keys, .. }) in self.tables.iter_mut().enumerate() {
            let own = occurrences.range((table, 0)..(table + 1, 0)).map(|(&(_, row), &count)| (row, count));
            keys.iter_mut().for_each(|keys| keys.end_step(own.clone(), rows));
        }
    }
}

/// Every element must be within 1e-5 absolute plus 1e-5 relative.
#[track_caller]
pub fn assert_close(what: &str, got: &[f32], expected: &[impl Copy + Into<f64>]) {
    assert_eq!(got.len(), expected.len(), "{what}");
    for (index, (&got, &expected)) in got.iter().zip(expected).enumerate() {
        let (got, expected) = (f64::from(got), expected.into());
        let close = approx::abs_diff_eq!(got, expected, epsilon = 1e-5 + 1e-5 * expected.abs());
        assert!(close, "{what}, element {index}: {got}, not {expected}");
    }
}
