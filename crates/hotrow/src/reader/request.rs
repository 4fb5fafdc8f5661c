//! A batch in the caller's own slices.

use std::fmt;

use hotrow_cpu::{HostRequest, IntegersView};

use crate::Integer;

/// What a [`crate::Batch`] is to [`crate::Tables`], but for a [`crate::Reader`] and in host memory. There is one bag for
/// each feature and sample, feature after feature.
#[derive(Clone, Copy)]
#[must_use]
pub struct Request<'a>(pub(super) HostRequest<'a>);

impl<'a> Request<'a> {
    /// A bag holds the ids from its offset up to the next one. So there is one more offset than there are bags, the first
    /// is 0, and the last is the number of ids.
    #[inline]
    pub fn new(samples: usize, ids: &'a [impl Integer], offsets: &'a [impl Integer]) -> Self {
        Self(HostRequest { offsets: Some(view_of(offsets)), ..Self::one_hot(samples, ids).0 })
    }

    /// Each bag holds one id, so there are no offsets.
    #[inline]
    pub fn one_hot(samples: usize, ids: &'a [impl Integer]) -> Self {
        Self(HostRequest { samples, ids: view_of(ids), offsets: None, weights: None })
    }

    /// A weight for each id, which multiplies its row. [`crate::Pooling::Mean`] still divides by the bag's length.
    #[inline]
    pub fn weights(self, weights: &'a [f32]) -> Self {
        Self(HostRequest { weights: Some(weights), ..self.0 })
    }
}

#[inline]
fn view_of<T: Integer>(values: &[T]) -> IntegersView<'_> {
    if size_of::<T>() == size_of::<i64>() {
        IntegersView::Wide(bytemuck::cast_slice(values))
    } else {
        IntegersView::Narrow(bytemuck::cast_slice(values))
    }
}

impl fmt::Debug for Request<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Request").field("samples", &self.0.samples).field("ids", &self.0.ids.len()).finish()
    }
}
