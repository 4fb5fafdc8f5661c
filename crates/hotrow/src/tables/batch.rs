use std::{fmt, sync::Arc};

use hotrow_backend::{
    Event,
    kernel::{BatchIndex, Integers, Layout},
    records::BID_SHIFT,
};
use parking_lot::Mutex;

use crate::{Device, Integer, Result, Tensor, error::ensure, tensor::Storage};

/// A run's number must fit in a bid.
pub const MOST_IDS: usize = (1 << BID_SHIFT) - 1;
/// Kernels number bags and output elements with 32 bits.
const MOST_OUTPUTS: usize = 1 << 31;

/// The ids of every feature for some samples.
///
/// There is one bag for each feature and sample, feature after feature. Bag `feature * samples + sample` holds the
/// ids from its offset up to the next one. So there is one more offset than there are bags, and the first is 0.
/// Ids past the last offset are padding, and are ignored.
#[derive(Clone)]
pub struct Batch {
    pub(super) samples: usize,
    pub(super) ids: Arc<Storage>,
    offsets: Arc<Storage>,
}

impl Batch {
    /// A batch of `samples` samples. It is checked when it is used.
    pub fn new(samples: usize, ids: &Tensor<impl Integer>, offsets: &Tensor<impl Integer>) -> Self {
        Self { samples, ids: ids.storage.clone(), offsets: offsets.storage.clone() }
    }

    /// Checks all that the host can see, and returns the ids and the offsets.
    pub(super) fn checked(&self, device: &Device, layout: &Layout) -> Result<(Integers, Integers)> {
        let (samples, features, width) = (self.samples, layout.grouped.len(), layout.output_width);
        let (ids, offsets, needed) = (self.ids.len, self.offsets.len, features as u128 * samples as u128 + 1);
        ensure!(
            offsets as u128 == needed,
            InvalidInput,
            "{features} features of {samples} samples need {needed} offsets, and the batch has {offsets}"
        );
        ensure!(ids <= MOST_IDS, Limit, "the batch has {ids} ids, and the limit is {MOST_IDS}");
        let fits = samples.saturating_mul(width) <= MOST_OUTPUTS;
        ensure!(fits, Limit, "the output is {samples} by {width}, and the limit is {MOST_OUTPUTS} elements");
        Ok((self.ids.integers_on(device, "ids")?, self.offsets.integers_on(device, "offsets")?))
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Batch").field("samples", &self.samples).field("ids", &self.ids.len).finish()
    }
}

/// Batches whose handles are gone, and whether each was trained on. Their tables unpin them at the next call.
pub type Finished = Mutex<Vec<(Arc<BatchIndex>, bool)>>;

/// A batch whose rows are on the device, or on their way. It keeps its own copy of the ids, and pins its rows until it
/// is dropped or passed to [`crate::Tables::backward`]. Handles may finish in any order.
#[must_use = "dropping it unpins its rows"]
pub struct Prefetched {
    pub(super) index: Arc<BatchIndex>,
    /// When it is sorted, and its rows are in place; nothing if it needs neither.
    pub(super) ready: Option<Event>,
    /// Whether it was sorted, and its rows came with their state.
    pub(super) trainable: bool,
    pub(super) trained: bool,
    pub(super) finished: Arc<Finished>,
}

impl Drop for Prefetched {
    fn drop(&mut self) {
        self.finished.lock().push((self.index.clone(), self.trained));
    }
}

impl fmt::Debug for Prefetched {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Prefetched")
            .field("samples", &self.index.samples)
            .field("ids", &self.index.ids)
            .finish()
    }
}
