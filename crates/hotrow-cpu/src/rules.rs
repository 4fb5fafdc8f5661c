//! What each optimizer does to one row.

use hotrow_backend::records::{ADAGRAD, ADAM, Progress, REGULARIZED_ADAGRAD, ROWWISE_ADAGRAD, Rule, SGD};

use crate::vector;

/// `1 - beta^steps`, built from such differences so that a `beta` near 1 loses nothing.
pub fn bias_after(beta: f32, steps: u64) -> f32 {
    let (mut bias, mut doubled) = (0.0, 1.0 - beta);
    for bit in 0..u64::BITS - steps.leading_zeros() {
        if steps >> bit & 1 == 1 {
            bias += doubled * (1.0 - bias);
        }
        doubled *= 2.0 - doubled;
    }
    bias
}

#[inline(always)]
fn mean_square(values: &[f32]) -> f32 {
    vector::dot(values, values) / values.len() as f32
}

/// Leaves `gradient` spoilt.
#[inline(always)]
pub fn apply(
    rule: &Rule,
    progress: &Progress,
    rate: f32,
    weights: &mut [f32],
    state: &mut [f32],
    gradient: &mut [f32],
) {
    match rule.kind {
        SGD => vector::add_scaled(weights, -rate, gradient),
        ADAGRAD => {
            for ((weight, squares), gradient) in weights.iter_mut().zip(state).zip(&*gradient) {
                *squares += gradient * gradient;
                *weight -= rate * gradient / (squares.sqrt() + rule.epsilon);
            }
        }
        ROWWISE_ADAGRAD => {
            state[0] += mean_square(gradient);
            vector::add_scaled(weights, -rate / (state[0].sqrt() + rule.epsilon), gradient);
        }
        REGULARIZED_ADAGRAD => {
            vector::add_scaled(gradient, rule.l2, weights);
            state[0] += mean_square(gradient);
            scale(weights, 1.0 - rate * rule.decay);
            vector::add_scaled(weights, -rate / (state[0].sqrt() + rule.epsilon), gradient);
            let norm = vector::dot(weights, weights).sqrt();
            if rule.max_norm > 0.0 && norm > rule.max_norm {
                scale(weights, rule.max_norm / norm);
            }
        }
        _ => adam(rule, progress, rate, weights, state, gradient),
    }
}

#[inline(always)]
fn scale(weights: &mut [f32], factor: f32) {
    weights.iter_mut().for_each(|weight| *weight *= factor);
}

#[inline(always)]
fn adam(rule: &Rule, progress: &Progress, rate: f32, weights: &mut [f32], state: &mut [f32], gradient: &[f32]) {
    let (first, second) = state.split_at_mut(weights.len());
    let (gain, correction, keep) = (rate / progress.first_bias, 1.0 / progress.second_bias, 1.0 - rate * rule.decay);
    let divisor = |second: &mut f32, square: f32| {
        *second = rule.beta2 * *second + (1.0 - rule.beta2) * square;
        (*second * correction).sqrt() + rule.epsilon
    };
    let step = |weight: &mut f32, first: &mut f32, gradient: f32, divisor: f32| {
        *first = rule.beta1 * *first + (1.0 - rule.beta1) * gradient;
        *weight = keep * *weight - gain * *first / divisor;
    };
    let columns = weights.iter_mut().zip(first).zip(gradient);
    if rule.kind == ADAM {
        for (((weight, first), &gradient), second) in columns.zip(second) {
            step(weight, first, gradient, divisor(second, gradient * gradient));
        }
    } else {
        let divisor = divisor(&mut second[0], mean_square(gradient));
        for ((weight, first), &gradient) in columns {
            step(weight, first, gradient, divisor);
        }
    }
}

#[test]
fn the_bias_is_close_for_any_step() {
    for (beta, steps) in [0.0, 0.9, 0.999, 0.999_999]
        .into_iter()
        .flat_map(|beta: f32| [1, 2, 3, 1000, 1 << 40].map(|steps| (beta, steps)))
    {
        let exact = 1.0 - f64::from(beta).powf(steps as f64);
        assert!((f64::from(bias_after(beta, steps)) / exact - 1.0).abs() < 1e-6, "{beta}, {steps}");
    }
}
