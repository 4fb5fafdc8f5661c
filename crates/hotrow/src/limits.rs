//! The largest sizes that hotrow takes.

use hotrow_backend::{
    key_map::KeyRecord,
    records::{BID_SHIFT, Bin, NONE},
};
use hotrow_store::Contents;

/// The largest sizes that a [`crate::Device`] takes, memory aside. Past one, a call returns
/// [`crate::ErrorKind::Limit`] and changes nothing. A later release may raise them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The weights in a row.
    pub width: usize,
    /// The rows of a table in host memory or on disk.
    pub rows: u64,
    /// The rows of a table on the device.
    pub device_rows: u64,
    /// The keys that all the keyed tables of one [`crate::Tables`] have room for. That includes the keys that wait, and
    /// those of the batches in flight.
    pub keys: u64,
    /// The tables in one [`crate::Tables`]. Its features have the same limit.
    pub tables: usize,
    /// The ids in a batch that is trained on, or that reads a cache.
    pub ids_per_batch: usize,
    /// The elements of a batch's output.
    pub output_elements: usize,
    /// A calibrator's bins, in all its segments.
    pub bins: usize,
    /// The bins in one segment.
    pub segment_bins: usize,
    /// The bytes of a [`crate::Tensor`].
    pub tensor_bytes: usize,
}

/// The limits that hold on every device. A device may have lower ones.
pub(crate) const MOST: Limits = Limits {
    width: Contents::MOST_WIDTH as usize,
    rows: Contents::MOST_ROWS,
    // Slots have 32 bits.
    device_rows: NONE as u64 - 1,
    // The index has twice as many cells, which are numbered with 32 bits.
    keys: 1 << 30,
    tables: 32_768,
    // A miss asks for a cache slot with one word, whose low `BID_SHIFT` bits say which of the batch's rows it is.
    ids_per_batch: (1 << BID_SHIFT) - 1,
    // Kernels number the elements with 32 bits.
    output_elements: 1 << 31,
    bins: 1 << 28,
    // Every bin's number within its segment is then exact in an `f32`.
    segment_bins: 1 << 24,
    // Sizes can then be rounded up, or doubled for a wider type, with no overflow.
    tensor_bytes: 1 << 56,
};

impl Limits {
    pub(crate) fn of(device: hotrow_backend::Limits) -> Self {
        let bins = MOST.bins.min(device.binding_bytes / size_of::<Bin>());
        Self {
            ids_per_batch: MOST.ids_per_batch.min(device.sorted_ids),
            output_elements: MOST.output_elements.min(device.buffer_bytes / size_of::<f32>()),
            keys: MOST.keys.min(device.binding_room(size_of::<KeyRecord>()) as u64),
            bins,
            segment_bins: MOST.segment_bins.min(bins),
            tensor_bytes: MOST.tensor_bytes.min(device.buffer_bytes),
            ..MOST
        }
    }
}
