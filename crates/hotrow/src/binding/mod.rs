//! Hooks for the Python package. Not part of the public API.

mod memory;
mod state;

pub use memory::{CallStart, Delivery, MovableStream, adopt, call_start, download, unwritten};
pub use state::{Dtype, HostMemory, Named, Scalars, load_state, scalars, state};

pub use crate::calibration::arrays::{ArrayCalibrator, Arrays, Bins, Doubles};
use crate::{
    Batch, Calibrator, Device, Float, Integer, Logits, Optimizer, Prefetched, Result, Table, Tables, TablesBuilder,
    Tensor, calibration::Settings, select,
};

/// [`Tables::bytes_per_row`], before the tables are built.
pub fn bytes_per_row(table: &Table, optimizer: Optimizer) -> Result<usize> {
    table.check().map(|()| table.format(Some(optimizer)).bytes())
}

/// The seed of tables that are given none, unless they reopen a store. A new store keeps it, even with no rows.
pub fn default_seed(mut builder: TablesBuilder, seed: u64) -> TablesBuilder {
    builder.default_seed = Some(seed);
    builder
}

/// Whether a device has failed for good.
pub fn has_failed(device: &Device) -> bool {
    device.launcher().submit().is_err()
}

/// Describes the ids that have been skipped, in the steps that have run since this was last called. It does not wait.
pub fn take_skipped(tables: &Tables) -> Option<String> {
    tables.take_skipped()
}

/// Starts a write that is made of several calls. Until [`end_write`] with the same label, it has stopped part way.
pub fn begin_write(tables: &mut Tables, label: &str) {
    tables.long_calls.begin(label);
}

/// See [`begin_write`].
pub fn end_write(tables: &mut Tables, label: &str) {
    tables.long_calls.end(label);
}

/// Whether a load or a write of rows has stopped part way, so that only an explicit flush may commit.
pub fn is_half_written(tables: &Tables) -> bool {
    tables.half_loaded.is_some() || tables.long_calls.check_none_unfinished().is_err()
}

/// Whether the tables have a store, and have not closed it.
pub fn has_store(tables: &Tables) -> bool {
    tables.store.is_some()
}

/// Whether they have a store, and anything to commit to it.
pub fn has_changes(tables: &Tables) -> bool {
    tables.store.as_ref().is_some_and(|store| store.has_changes)
}

/// Has a gradient that is not finite skip this batch's step with no error, as a loss scale needs.
pub fn allow_overflow(batch: &Prefetched) {
    Tables::allow_overflow(batch);
}

/// Sends the changed rows home, and leaves the device's caches empty.
pub fn empty_caches(tables: &mut Tables) -> Result<()> {
    tables.empty_caches()
}

/// Sets the learning rate of every table, even one to which a checkpoint has given its own.
pub fn share_learning_rate(tables: &mut Tables, rate: f32) -> Result<()> {
    tables.share_learning_rate(rate)
}

/// A copy of all that merging needs from a calibrator.
pub struct Tally(Settings, (Vec<f64>, Vec<f64>));

/// The first half of [`Calibrator::merge`], for the other calibrator.
pub fn tally(calibrator: &Calibrator) -> Result<Tally> {
    Ok(Tally(calibrator.settings.clone(), calibrator.counts()?))
}

/// The second half.
pub fn merge(calibrator: &mut Calibrator, Tally(settings, counts): Tally) -> Result<()> {
    calibrator.merge_with(&settings, || Ok(counts))
}

/// [`Tables::forward_as`], into the caller's own tensor.
pub fn forward<T: Float>(tables: &mut Tables, batch: &Prefetched, into: &Tensor<T>) -> Result<()> {
    tables.forward_into(batch, Some(into)).map(drop)
}

/// The same for [`Tables::lookup_as`].
pub fn lookup<T: Float>(tables: &mut Tables, batch: &Batch, into: &Tensor<T>) -> Result<()> {
    tables.lookup_into(batch, Some(into)).map(drop)
}

/// The same for [`Tables::weights_gradient`].
pub fn weights_gradient<T: Float>(
    tables: &mut Tables,
    batch: &Prefetched,
    gradient: &Tensor<T>,
    into: &Tensor<f32>,
) -> Result<()> {
    tables.weights_gradient_into(batch, gradient, Some(into)).map(drop)
}

/// The same for [`Calibrator::apply`] and [`Calibrator::apply_with_bins`].
pub fn calibrate<T: Float>(
    calibrator: &Calibrator,
    logits: Logits<'_, T>,
    into: &Tensor<T>,
    bin_ids: Option<&Tensor<i64>>,
) -> Result<()> {
    calibrator.calibrate(logits, Some(into), bin_ids).map(drop)
}

/// The same for [`crate::group_index_select`].
pub fn select<T: Float>(inputs: &[Tensor<T>], ids: &[Tensor<impl Integer>], into: &[Tensor<T>]) -> Result<()> {
    select::select_into(inputs, ids, into).map(drop)
}

/// The same for [`crate::group_index_select_backward`].
pub fn select_backward<T: Float>(
    gradients: &[Tensor<T>],
    ids: &[Tensor<impl Integer>],
    into: &[Tensor<T>],
) -> Result<()> {
    let shapes: Vec<_> = into.iter().map(Tensor::shape).collect();
    select::select_backward_into(gradients, ids, &shapes, into).map(drop)
}
