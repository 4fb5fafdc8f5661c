//! Hooks for the conformance suite and the benchmarks. Not part of the public API.

use std::sync::Arc;

use hotrow_backend::{Backend, Launcher};
use hotrow_store::disk::DiskTuning;

use crate::{BackendKind, Batch, Device, Reader, ReaderBuilder, Result, Tables, TablesBuilder, Tensor, io::Version};
pub use crate::{home::Path, pipeline::Tuning};

/// A device over any backend, such as one wrapped to watch or hold its work.
pub fn device_over(kind: BackendKind, backend: Arc<dyn Backend>) -> Result<Device> {
    Device::over(kind, backend)
}

/// The way to a device's backend.
///
/// # Safety
/// Any kernel or copy that is queued through it must keep the contract of [`hotrow_cpu::CpuBackend::open`].
#[expect(unsafe_code, reason = "a launcher can queue kernels that race")]
pub unsafe fn launcher(device: &Device) -> &Launcher {
    device.launcher()
}

/// Changes what tables otherwise choose for themselves.
pub fn tuned(mut builder: TablesBuilder, tuning: Tuning) -> TablesBuilder {
    builder.tuning = tuning;
    builder
}

/// Changes what the tables' store otherwise chooses for itself.
pub fn disk_tuned(mut builder: TablesBuilder, tuning: DiskTuning) -> TablesBuilder {
    builder.store.tuning = tuning;
    builder
}

/// Reads rows as their home has them, whatever the cache holds.
pub fn read_home(tables: &mut Tables, table: &str, ids: impl IntoIterator<Item = u64>) -> Result<Vec<f32>> {
    tables.io().read_rows(table, ids, Version::AtHome)
}

/// The lookup of the Python package's small evaluation batches, which reads misses at home.
pub fn lookup_lightly(tables: &mut Tables, batch: &Batch) -> Result<Tensor<f32>> {
    tables.pipeline.look_up_lightly(batch, None)
}

/// Changes what a reader's tables otherwise choose for themselves.
pub fn tuned_reader(mut builder: ReaderBuilder, tuning: Tuning) -> ReaderBuilder {
    builder.tables.tuning = tuning;
    builder
}

/// Has a reader's cache learn from the requests so far, without waiting for its thread to.
pub fn learn(reader: &Reader) -> Result<()> {
    reader.learn_now().map(drop)
}

/// Answers a request, and has the cache learn from it. A plain lookup goes unnoted if the cache is learning just then.
pub fn learn_from(reader: &Reader, request: &crate::Request<'_>) -> Result<Vec<f32>> {
    reader.without_learning(|| reader.lookup(request)).and_then(|values| learn(reader).map(|()| values))
}

/// The ids that a reader's cache has, with the name of each one's table.
pub fn cached_ids(reader: &Reader) -> Result<Vec<(String, Vec<u64>)>> {
    let tables = reader.cached_ids()?.into_iter();
    Ok(tables.map(|(table, ids)| (table, ids.into_iter().map(|(id, _)| id.0).collect())).collect())
}

/// Starts or stops tracking changes, as a checkpoint starts it, and waits.
pub fn track_changes(tables: &mut Tables, is_tracked: bool) -> Result<()> {
    tables.pipeline.settle()?;
    tables.io().track_from(is_tracked.then(Default::default), Default::default(), false, None);
    tables.pipeline.launcher().wait_idle()
}

/// How many pins the cache's directory holds.
pub fn pins(tables: &mut Tables) -> Result<u64> {
    tables.pipeline.settle()?;
    tables.pipeline.cache().map_or(Ok(0), |cache| cache.pins(tables.pipeline.launcher()))
}

/// How many rows the overflow area has room for in device memory.
pub fn near_slots(tables: &Tables) -> u64 {
    tables.pipeline.cache().map_or(0, |cache| cache.area.directory.near_entries.into())
}
