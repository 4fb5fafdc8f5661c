//! A loop over batches that keeps some prefetched.

use std::{collections::VecDeque, fmt, iter::Fuse};

use crate::{Batch, Prefetched, Result, Tables, pipeline::Purpose};

/// Goes through a job's batches, and prefetches each a step before it yields it.
///
/// It is no [`Iterator`], because the loop needs the tables between two calls of [`Self::next`].
///
/// ```
/// use hotrow::{Batch, Device, Prefetcher, Sgd, Table, Tables, Tensor};
///
/// let device = Device::best()?;
/// let mut tables = Tables::builder(&device).table(Table::new("item", 100, 2)).optimizer(Sgd::new(0.5)).build()?;
/// let mut batches = Prefetcher::new(0..10, |&id| Ok(Batch::one_hot(1, &Tensor::vector(&device, &[id])?)));
/// while let Some((_id, batch)) = batches.next(&mut tables)? {
///     let pooled = tables.forward(&batch)?;
///     tables.backward(batch, &Tensor::upload(&device, &[1.0, 1.0], pooled.shape())?)?;
/// }
/// assert_eq!(tables.steps()?, 10);
/// # Ok::<(), hotrow::Error>(())
/// ```
#[must_use]
pub struct Prefetcher<I: Iterator, F> {
    items: Fuse<I>,
    batch_of: F,
    batches_ahead: usize,
    purpose: Purpose,
    /// The oldest first.
    ahead: VecDeque<Result<(I::Item, Prefetched)>>,
}

impl<I: Iterator, F: FnMut(&I::Item) -> Result<Batch>> Prefetcher<I, F> {
    /// An item is whatever a step needs, such as ids and labels, and `batch_of` makes its batch.
    pub fn new(items: impl IntoIterator<IntoIter = I>, batch_of: F) -> Self {
        Self {
            items: items.into_iter().fuse(),
            batch_of,
            batches_ahead: 1,
            purpose: Purpose::Train,
            ahead: VecDeque::new(),
        }
    }

    /// How many batches are prefetched beyond the one that is yielded. The default is 1.
    pub fn batches_ahead(self, batches_ahead: usize) -> Self {
        Self { batches_ahead, ..self }
    }

    /// Prefetches as [`Tables::prefetch_forward_only`] does.
    pub fn forward_only(self) -> Self {
        Self { purpose: Purpose::ForwardOnly, ..self }
    }

    /// The next item and its batch, until there is none.
    ///
    /// # Errors
    /// The error of `batch_of` or of the prefetch, in place of its item. Or that of an earlier
    /// [bad batch](crate#bad-input), which costs no item. Calling it again goes on from there.
    pub fn next(&mut self, tables: &mut Tables) -> Result<Option<(I::Item, Prefetched)>> {
        tables.pipeline.poll_faults()?;
        while self.ahead.len() <= self.batches_ahead
            && let Some(item) = self.items.next()
        {
            let prefetched = (self.batch_of)(&item).and_then(|batch| tables.pipeline.prefetch(&batch, self.purpose));
            self.ahead.push_back(prefetched.map(|prefetched| (item, prefetched)));
        }
        self.ahead.pop_front().transpose()
    }
}

impl<I: Iterator, F> fmt::Debug for Prefetcher<I, F> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Prefetcher").field("prefetched", &self.ahead.len()).finish_non_exhaustive()
    }
}
