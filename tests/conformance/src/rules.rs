//! Each optimizer, as hotrow's setting and as a plain f64 reference.

use hotrow::{Adagrad, Adam, Moment, Optimizer, RowwiseAdagrad, Sgd, WeightDecay};

/// Large, so that no update magnifies a rounding error.
const EPSILON: f32 = 0.5;
const BETAS: (f32, f32) = (0.75, 0.875);
const DECAY: f32 = 0.25;
const MAX_NORM: f32 = 0.25;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    Sgd,
    Adagrad,
    Rowwise,
    RowwiseL2,
    RowwiseDecoupledWithMaxNorm,
    Adam,
    SparseAdam,
    PartialRowwiseAdam,
}

#[derive(Clone, Default)]
pub struct Row {
    pub weights: Vec<f64>,
    pub first: Vec<f64>,
    pub second: Vec<f64>,
}

impl Row {
    pub fn moment(&mut self, moment: Moment) -> &mut Vec<f64> {
        if moment == Moment::First { &mut self.first } else { &mut self.second }
    }
}

impl Rule {
    pub const ALL: [Self; 8] = [
        Self::Rowwise,
        Self::Adam,
        Self::Sgd,
        Self::RowwiseL2,
        Self::Adagrad,
        Self::PartialRowwiseAdam,
        Self::RowwiseDecoupledWithMaxNorm,
        Self::SparseAdam,
    ];

    pub fn optimizer(self, rate: f32) -> Optimizer {
        let rowwise = RowwiseAdagrad::new(rate).epsilon(EPSILON);
        let adam = |adam: Adam| adam.epsilon(EPSILON).betas(BETAS.0, BETAS.1).weight_decay(DECAY).into();
        match self {
            Self::Sgd => Sgd::new(rate).into(),
            Self::Adagrad => Adagrad::new(rate).epsilon(EPSILON).into(),
            Self::Rowwise => rowwise.into(),
            Self::RowwiseL2 => rowwise.weight_decay(WeightDecay::L2(DECAY)).into(),
            Self::RowwiseDecoupledWithMaxNorm => {
                rowwise.weight_decay(WeightDecay::Decoupled(DECAY)).max_norm(MAX_NORM).into()
            }
            Self::Adam => adam(Adam::new(rate)),
            Self::SparseAdam => adam(Adam::sparse(rate)),
            Self::PartialRowwiseAdam => adam(Adam::partial_rowwise(rate)),
        }
    }

    /// Each moment that the optimizer keeps, with its length in a row of `width`.
    pub fn moments(self, width: usize) -> Vec<(Moment, usize)> {
        match self {
            Self::Sgd => vec![],
            Self::Adagrad => vec![(Moment::Second, width)],
            Self::Adam | Self::SparseAdam => vec![(Moment::First, width), (Moment::Second, width)],
            Self::PartialRowwiseAdam => vec![(Moment::First, width), (Moment::Second, 1)],
            _ => vec![(Moment::Second, 1)],
        }
    }

    pub fn new_row(self, weights: &[f32]) -> Row {
        let mut row =
            Row { weights: weights.iter().map(|&weight| weight.into()).collect(), first: vec![], second: vec![] };
        self.moments(weights.len()).into_iter().for_each(|(moment, length)| row.moment(moment).resize(length, 0.0));
        row
    }

    pub fn apply(self, Row { weights, first, second }: &mut Row, gradient: &[f64], rate: f64, step: i32) {
        let [epsilon, beta1, beta2, decay, max_norm] = [EPSILON, BETAS.0, BETAS.1, DECAY, MAX_NORM].map(f64::from);
        let l2 = if self == Self::RowwiseL2 { decay } else { 0.0 };
        let gradient: Vec<_> = gradient.iter().zip(&*weights).map(|(value, weight)| value + l2 * weight).collect();
        let is_adam = !first.is_empty();
        let columns_a_moment = gradient.len() / second.len().max(1);
        for (second, columns) in second.iter_mut().zip(gradient.chunks(columns_a_moment)) {
            let square = columns.iter().map(|value| value * value).sum::<f64>() / columns.len() as f64;
            *second = if is_adam { beta2 * *second + (1.0 - beta2) * square } else { *second + square };
        }
        for (column, (weight, value)) in weights.iter_mut().zip(gradient).enumerate() {
            let second = second.get(column / columns_a_moment).copied().unwrap_or_default();
            let change = match self {
                Self::Sgd => value,
                Self::Adagrad | Self::Rowwise | Self::RowwiseL2 => value / (second.sqrt() + epsilon),
                Self::RowwiseDecoupledWithMaxNorm => value / (second.sqrt() + epsilon) + decay * *weight,
                Self::Adam | Self::SparseAdam | Self::PartialRowwiseAdam => {
                    first[column] = beta1 * first[column] + (1.0 - beta1) * value;
                    let (first, second) = (first[column] / (1.0 - beta1.powi(step)), second / (1.0 - beta2.powi(step)));
                    let epsilon =
                        if self == Self::SparseAdam { epsilon / (1.0 - beta2.powi(step)).sqrt() } else { epsilon };
                    first / (second.sqrt() + epsilon) + decay * *weight
                }
            };
            *weight -= rate * change;
        }
        let norm = weights.iter().map(|weight| weight * weight).sum::<f64>().sqrt();
        if self == Self::RowwiseDecoupledWithMaxNorm && norm > max_norm {
            weights.iter_mut().for_each(|weight| *weight *= max_norm / norm);
        }
    }
}
