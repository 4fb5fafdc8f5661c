//! Embedding bags in plain f64, sharing no code with the kernels.

use std::collections::BTreeMap;

pub struct Table {
    pub width: usize,
    pub learning_rate: f64,
    pub weights: Vec<f64>,
    pub moments: Vec<f64>,
}

pub struct Model {
    pub tables: Vec<Table>,
    pub features: Vec<usize>,
    pub mean: bool,
    /// Row-wise Adagrad's epsilon, or nothing for SGD.
    pub epsilon: Option<f64>,
}

/// The ids of each feature's bags.
pub type Bags = Vec<Vec<Vec<u64>>>;

impl Model {
    /// Each bag in output order, with its table and its factor.
    fn bags<'a>(&'a self, bags: &'a Bags) -> impl Iterator<Item = (usize, &'a [u64], f64)> {
        (0..bags[0].len()).flat_map(move |sample| {
            self.features.iter().zip(bags).map(move |(&table, bags)| {
                let bag = &bags[sample][..];
                (table, bag, if self.mean { 1.0 / bag.len() as f64 } else { 1.0 })
            })
        })
    }

    pub fn forward(&self, bags: &Bags) -> Vec<f64> {
        let mut output = Vec::new();
        for (table, bag, factor) in self.bags(bags) {
            let Table { width, weights, .. } = &self.tables[table];
            output.extend(
                (0..*width)
                    .map(|column| bag.iter().map(|&id| factor * weights[id as usize * width + column]).sum::<f64>()),
            );
        }
        output
    }

    pub fn backward(&mut self, bags: &Bags, mut gradient: &[f32]) {
        let mut totals = BTreeMap::new();
        for (table, bag, factor) in self.bags(bags) {
            let width = self.tables[table].width;
            let given = gradient.split_off(..width).unwrap();
            for &id in bag {
                let total = totals.entry((table, id as usize)).or_insert_with(|| vec![0.0; width]);
                total.iter_mut().zip(given).for_each(|(total, &given)| *total += factor * f64::from(given));
            }
        }
        for ((table, row), total) in totals {
            let Table { width, learning_rate, weights, moments } = &mut self.tables[table];
            let mut rate = *learning_rate;
            if let Some(epsilon) = self.epsilon {
                moments[row] += total.iter().map(|value| value * value).sum::<f64>() / *width as f64;
                rate /= moments[row].sqrt() + epsilon;
            }
            weights[row * *width..].iter_mut().zip(total).for_each(|(weight, value)| *weight -= rate * value);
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
