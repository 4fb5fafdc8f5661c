//! The optimizers, their settings, and the state that each keeps with a row.

use std::{fmt, ops::Range};

use hotrow_backend::records::{ADAGRAD, ADAM, PARTIAL_ROWWISE_ADAM, REGULARIZED_ADAGRAD, ROWWISE_ADAGRAD, Rule, SGD};
use hotrow_store::OptimizerKind;

use crate::{Result, ensure};

/// GPUs may flush smaller values to zero, and backends would then disagree.
pub const SMALLEST_SETTING: f32 = 1e-30;

/// How [`crate::Tables::backward`] changes a row: an [`Sgd`], an [`Adagrad`], a [`RowwiseAdagrad`] or an [`Adam`].
/// A row that is not in the batch gets no update and no decay.
///
/// ```
/// use hotrow::{Adam, Device, Table, Tables};
///
/// let adam = Adam::new(0.001).betas(0.9, 0.99).weight_decay(0.01);
/// let mut tables = Tables::builder(&Device::best()?).table(Table::new("item", 100, 8)).optimizer(adam).build()?;
/// tables.set_learning_rate(0.0005)?;
/// assert_eq!(tables.table_learning_rate("item")?, 0.0005);
/// # Ok::<(), hotrow::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Optimizer {
    pub(super) learning_rate: f32,
    pub(super) rule: Rule,
    /// Also kept here, because 0 in the rule means no limit, while a caller's 0 must be refused.
    max_norm: Option<f32>,
    pub(super) adds_epsilon_first: bool,
}

/// One part of a row's optimizer state. All state starts as zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Moment {
    /// The `m` of [`Adam`]: a float for each column.
    First,
    /// The `v` of every optimizer but [`Sgd`]: a float for each column, or one for the row if it is row-wise.
    Second,
}

pub fn check_rate(rate: f32, whose: impl fmt::Display) -> Result<()> {
    check_not_negative(rate, format_args!("the learning rate of {whose}"))
}

pub fn check_not_negative(value: f32, name: impl fmt::Display) -> Result<()> {
    ensure!(value >= 0.0 && value.is_finite(), InvalidInput, "{name} is {value}, and must be finite and not negative");
    Ok(())
}

pub fn check_positive(value: f32, name: &str) -> Result<()> {
    let usable = (SMALLEST_SETTING..=f32::MAX).contains(&value);
    ensure!(usable, InvalidInput, "`{name}` is {value}, and must be finite and at least 1e-30");
    Ok(())
}

impl Optimizer {
    fn new(learning_rate: f32, kind: u32) -> Self {
        let rule = Rule { kind, epsilon: 1e-8, ..Rule::default() };
        Self { learning_rate, rule, max_norm: None, adds_epsilon_first: false }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Rule { epsilon, beta1, beta2, l2, decay, .. } = self.rule;
        check_rate(self.learning_rate, "the optimizer")?;
        check_positive(epsilon, "epsilon")?;
        for (beta, name) in [(beta1, "beta1"), (beta2, "beta2")] {
            ensure!((0.0..1.0).contains(&beta), InvalidInput, "`{name}` is {beta}, and must be at least 0 and below 1");
        }
        [l2, decay].into_iter().try_for_each(|decay| check_not_negative(decay, "the weight decay"))?;
        self.max_norm.map_or(Ok(()), |norm| check_positive(norm, "max_norm"))
    }

    pub(super) fn kind(&self) -> OptimizerKind {
        match self.rule.kind {
            ADAGRAD => OptimizerKind::Adagrad,
            ROWWISE_ADAGRAD | REGULARIZED_ADAGRAD => OptimizerKind::RowwiseAdagrad,
            ADAM => OptimizerKind::Adam,
            PARTIAL_ROWWISE_ADAM => OptimizerKind::PartialRowwiseAdam,
            _ => OptimizerKind::Sgd,
        }
    }

    /// Where a moment is among the state words of a row of `width`. It is empty if there is no such moment.
    pub(crate) fn moment_words(&self, moment: Moment, width: usize) -> Range<usize> {
        let [first, second] = self.kind().moments(width);
        match moment {
            Moment::First => first,
            Moment::Second => second,
        }
    }
}

macro_rules! optimizers {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        #[must_use]
        pub struct $name(Optimizer);

        impl From<$name> for Optimizer {
            fn from($name(optimizer): $name) -> Self {
                optimizer
            }
        }
    )*};
}

optimizers! {
    /// Stochastic gradient descent: `w -= learning_rate * g`.
    Sgd;
    /// Adagrad with a float of state for each weight: `v += g * g`, then
    /// `w -= learning_rate * g / (sqrt(v) + epsilon)`.
    Adagrad;
    /// Adagrad with one float of state a row: `v += mean(g * g)`, then `w -= learning_rate * g / (sqrt(v) + epsilon)`.
    RowwiseAdagrad;
    /// Adam: `m = beta1 * m + (1 - beta1) * g` and `v = beta2 * v + (1 - beta2) * g * g`, then
    /// `w -= learning_rate * (m' / (sqrt(v') + epsilon) + weight_decay * w)`. There `m'` is `m / (1 - beta1^t)`, `v'` is
    /// `v / (1 - beta2^t)`, and `t` is [`crate::Tables::steps`] with this step counted.
    Adam;
}

impl Sgd {
    /// `learning_rate` is for the tables that have none of their own.
    pub fn new(learning_rate: f32) -> Self {
        Self(Optimizer::new(learning_rate, SGD))
    }
}

impl Adagrad {
    /// `learning_rate` is for the tables that have none of their own.
    pub fn new(learning_rate: f32) -> Self {
        Self(Optimizer::new(learning_rate, ADAGRAD))
    }

    /// What keeps the divisor above zero. The default is 1e-8.
    pub fn epsilon(mut self, epsilon: f32) -> Self {
        self.0.rule.epsilon = epsilon;
        self
    }
}

/// How [`RowwiseAdagrad`] pulls a row towards zero.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum WeightDecay {
    /// This factor times the row is added to the row's gradient.
    L2(f32),
    /// The row is multiplied by `1 - learning_rate * factor`, whatever its gradient.
    Decoupled(f32),
}

impl RowwiseAdagrad {
    /// `learning_rate` is for the tables that have none of their own.
    pub fn new(learning_rate: f32) -> Self {
        Self(Optimizer::new(learning_rate, ROWWISE_ADAGRAD))
    }

    /// What keeps the divisor above zero. The default is 1e-8.
    pub fn epsilon(mut self, epsilon: f32) -> Self {
        self.0.rule.epsilon = epsilon;
        self
    }

    /// The weight decay. The default is none.
    pub fn weight_decay(mut self, decay: WeightDecay) -> Self {
        let (l2, decay) = match decay {
            WeightDecay::L2(l2) => (l2, 0.0),
            WeightDecay::Decoupled(decay) => (0.0, decay),
        };
        self.0.rule = Rule { kind: REGULARIZED_ADAGRAD, l2, decay, ..self.0.rule };
        self
    }

    /// An updated row whose Euclidean norm is above `max_norm` is scaled down to it. The default is no limit.
    pub fn max_norm(mut self, max_norm: f32) -> Self {
        self.0.rule = Rule { kind: REGULARIZED_ADAGRAD, max_norm, ..self.0.rule };
        self.0.max_norm = Some(max_norm);
        self
    }
}

impl Adam {
    /// `learning_rate` is for the tables that have none of their own.
    pub fn new(learning_rate: f32) -> Self {
        Self(Optimizer::new(learning_rate, ADAM)).betas(0.9, 0.999)
    }

    /// Adam as PyTorch's `SparseAdam` has it, which adds epsilon before it corrects `v`:
    /// `w -= learning_rate * (m' * sqrt(1 - beta2^t) / (sqrt(v) + epsilon) + weight_decay * w)`.
    pub fn sparse(learning_rate: f32) -> Self {
        Self(Optimizer { adds_epsilon_first: true, ..Self::new(learning_rate).0 })
    }

    /// Partial row-wise Adam, which keeps one `v` a row, of `mean(g * g)`, and so half the state.
    pub fn partial_rowwise(learning_rate: f32) -> Self {
        Self(Optimizer::new(learning_rate, PARTIAL_ROWWISE_ADAM)).betas(0.9, 0.999)
    }

    /// What the moments keep of themselves in a step. The defaults are 0.9 and 0.999.
    pub fn betas(mut self, beta1: f32, beta2: f32) -> Self {
        self.0.rule = Rule { beta1, beta2, ..self.0.rule };
        self
    }

    /// What keeps the divisor above zero. The default is 1e-8.
    pub fn epsilon(mut self, epsilon: f32) -> Self {
        self.0.rule.epsilon = epsilon;
        self
    }

    /// The decoupled weight decay. The default is 0.
    pub fn weight_decay(mut self, weight_decay: f32) -> Self {
        self.0.rule.decay = weight_decay;
        self
    }
}
