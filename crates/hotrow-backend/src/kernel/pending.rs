//! The kernels that merge, measure and scale gradients that are waiting for their update.

use std::sync::Arc;

use super::{Accesses, BatchIndex, Description, Layout, Located, holds};
use crate::{Buffer, Result, Row};

/// Copies a batch's rows, terms and offsets into a merged index, and multiplies each term by its id's weight.
///
/// A batch whose verdict is not [`crate::records::SOUND`] becomes padding. If its verdict is
/// [`crate::records::SKIPPED`], so is that of the merged index.
#[derive(Clone)]
pub struct AppendBatch {
    /// The checked batch.
    pub from: Arc<BatchIndex>,
    /// The merged index.
    pub to: Arc<BatchIndex>,
    /// [`Layout::end_row`].
    pub end_row: Row,
    /// Where the batch's ids start in `to`.
    pub first_position: u32,
    /// Where its offsets start in `to`. It has one more offset than it has bags.
    pub first_bag: u32,
    /// Where its gradient starts in the merged gradient.
    pub first_element: u32,
}

impl Description for AppendBatch {
    fn is_empty(&self) -> bool {
        false
    }

    fn check(&self) -> Result<()> {
        self.from.check_slots()?;
        self.from.check_runs()?;
        self.to.check_runs()?;
        holds::<Row>("rows", &self.to.rows, self.first_position as usize + self.from.ids)?;
        holds::<u32>("offsets", &self.to.offsets, self.first_bag as usize + self.from.shape.bags + 1)
    }

    fn accesses(&self) -> Accesses {
        let Self { from, to, .. } = self;
        Accesses::default().reads([&from.verdict, &from.offsets, &from.slots, &from.rows, &from.terms]).writes([
            &to.verdict,
            &to.offsets,
            &to.rows,
            &to.terms,
        ])
    }
}

/// What a gradient is multiplied by.
#[derive(Clone)]
pub enum Factor {
    /// A number that the host knows.
    Number(f32),
    /// The one `f32` in a buffer.
    InBuffer(Buffer),
    /// `min(1, max_norm / (norm + 1e-6))`, as in PyTorch.
    Clipping {
        /// One `f32`.
        norm: Buffer,
        /// The largest norm that is left as it is.
        max_norm: f32,
    },
}

impl Factor {
    /// Its [`crate::records::FACTOR_NUMBER`] or a constant after it, its number, and its buffer.
    pub fn parts(&self) -> (u32, f32, Option<&Buffer>) {
        match self {
            Self::Number(number) => (crate::records::FACTOR_NUMBER, *number, None),
            Self::InBuffer(buffer) => (crate::records::FACTOR_IN_BUFFER, 0.0, Some(buffer)),
            Self::Clipping { norm, max_norm } => (crate::records::FACTOR_CLIPPING, *max_norm, Some(norm)),
        }
    }
}

/// Scales a sorted batch's gradient, by multiplying its terms in both orders. That touches 16 bytes an id, and not a row.
/// If the value in the factor's buffer is not finite, it makes the verdict [`crate::records::SKIPPED`] instead.
#[derive(Clone)]
pub struct ScaleTerms {
    /// The sorted batch.
    pub index: Arc<BatchIndex>,
    /// The factor.
    pub factor: Factor,
}

impl Description for ScaleTerms {
    fn is_empty(&self) -> bool {
        false
    }

    fn check(&self) -> Result<()> {
        self.index.check_runs()?;
        self.factor.parts().2.map_or(Ok(()), |buffer| holds::<f32>("factor", buffer, 1))
    }

    fn accesses(&self) -> Accesses {
        let index = &self.index;
        Accesses::default().reads(self.factor.parts().2).writes([&index.verdict, &index.terms, &index.sorted_terms])
    }
}

/// Finds the Euclidean norm of the runs' summed gradients, but for those of [`crate::records::WAITING_ROW`]. It is infinite if the verdict is
/// [`crate::records::SKIPPED`], and 0 if the batch is bad in another way.
///
/// Runs are in the order of their groups, which follows from the tables' placement. So a backend must add their squares
/// in another order, or exactly, for the norm to keep its bits.
#[derive(Clone)]
pub struct GradientNorm {
    /// The sorted batch. Its rows are not read, and need not be in their slots.
    pub batch: Located,
    /// An `f32` for each element of the batch's output. Without it the gradient counts as zeros, which is a cheap way to
    /// learn whether the batch is skipped.
    pub gradient: Option<Buffer>,
    /// Gets one `f32`.
    pub norm: Buffer,
}

impl GradientNorm {
    /// The gradient, unless there is nothing to add up.
    pub fn summed(&self) -> Option<&Buffer> {
        self.gradient.as_ref().filter(|_| self.batch.index.may_have_rows())
    }
}

impl Description for GradientNorm {
    fn is_empty(&self) -> bool {
        false
    }

    fn check(&self) -> Result<()> {
        let index = &self.batch.index;
        index.check_runs()?;
        self.gradient.iter().try_for_each(|gradient| holds::<f32>("gradient", gradient, index.elements))?;
        holds::<f32>("norm", &self.norm, 1)
    }

    fn accesses(&self) -> Accesses {
        let index = &self.batch.index;
        Accesses::default()
            .reads([&index.verdict, &index.group_runs, &index.runs, &index.run_of, &index.positions])
            .reads([&index.sorted_terms, &self.batch.runs])
            .reads(&self.gradient)
            .writes([&self.norm])
    }
}

/// Counts a step if [`super::Update`] will count none for the batch, unless its verdict is [`crate::records::SKIPPED`].
#[derive(Clone)]
pub struct CountIdleStep {
    /// The tables.
    pub layout: Arc<Layout>,
    /// The sorted batch.
    pub index: Arc<BatchIndex>,
}

impl Description for CountIdleStep {
    fn is_empty(&self) -> bool {
        false
    }

    fn check(&self) -> Result<()> {
        holds::<u32>("group_runs", &self.index.group_runs, self.layout.groups + 1)
    }

    fn accesses(&self) -> Accesses {
        Accesses::default().reads([&self.index.verdict, &self.index.group_runs]).writes([&self.layout.progress])
    }
}
