//! Embedding bags.

mod batch;
mod builder;
mod catalog;
mod checkpoint;
mod config;
mod flush;
mod layout;
mod long_calls;
mod lost_rows;
mod marks;
mod optimizer;
#[cfg(feature = "binding")]
mod partial_load;
mod pieces;
mod prefetcher;
mod rows;
mod schedule;
mod state;
mod store;
mod training;
mod unfetched;
mod workspace;

use std::{fmt, sync::Arc};

pub use batch::{Batch, Prefetched, Samples};
use batch::{Checked, Delivery, Finished};
pub use builder::TablesBuilder;
#[cfg(feature = "internals")]
pub use builder::Tuning;
use catalog::Catalog;
pub use config::{BadIds, Placement, Pooling, Precision, Rounding, Table};
use hotrow_backend::{
    Download, Stream,
    kernel::{Group, Layout, Located, Pool},
    records::Progress,
};
use layout::Shapes;
use long_calls::LongCalls;
pub use optimizer::{Adagrad, Adam, Moment, Optimizer, RowwiseAdagrad, Sgd, WeightDecay};
use parking_lot::Mutex;
#[cfg(feature = "internals")]
pub use pieces::Version;
pub use prefetcher::Prefetcher;
use store::Store;
pub use store::StoreStats;
use training::Training;
use workspace::Workspaces;

use crate::{
    CacheStats, Device, Error, Float, Result, Tensor,
    cache::{Cache, Demand},
    fault::Source,
};

/// A set of embedding tables that are looked up and trained together.
///
/// On one device, results have the same bits whatever the placement, the size of the cache and the number of batches
/// in flight. They follow the order of the calls to [`Self::forward`] and [`Self::backward`].
///
/// With a [store](TablesBuilder::store), dropping them flushes as [`Self::close`] does, unless the thread is panicking.
///
/// ```
/// use hotrow::{Batch, Device, Sgd, Table, Tables, Tensor};
///
/// let device = Device::best()?;
/// let mut tables = Tables::builder(&device).table(Table::new("item", 100, 2)).optimizer(Sgd::new(0.5)).build()?;
/// tables.write_rows("item", [7], &[1.0, 2.0])?;
///
/// let batch = tables.prefetch(&Batch::one_hot(1, &Tensor::vector(&device, &[7])?))?;
/// let pooled = tables.forward(&batch)?;
/// tables.backward(batch, &Tensor::upload(&device, &[1.0, 1.0], pooled.shape())?)?;
/// assert_eq!([pooled.read()?, tables.read_rows("item", [7])?], [[1.0, 2.0], [0.5, 1.5]]);
/// # Ok::<(), hotrow::Error>(())
/// ```
pub struct Tables {
    pub(crate) store: Option<Store>,
    seed: u64,
    pub(crate) device: Device,
    pub(crate) caches: Vec<Cache>,
    catalog: Arc<Catalog>,
    layout: Arc<Layout>,
    groups: Arc<[Group]>,
    shapes: Shapes,
    training: Option<Training>,
    source: Source,
    workspaces: Workspaces,
    finished: Arc<Finished>,
    demand: Demand,
    /// That of the batch whose rows a worker is still packing.
    undelivered: Option<Delivery>,
    /// What every call returns, once the tables are closed or a failure has left a step half queued.
    broken: Option<Error>,
    /// What every call returns after a load or a revert that stopped part way, until another succeeds.
    pub(crate) half_loaded: Option<Error>,
    pub(crate) long_calls: LongCalls,
    /// The first id that was skipped since the caller last asked, in words, and how many were.
    #[cfg_attr(not(any(feature = "binding", feature = "internals")), expect(dead_code))]
    skipped: Arc<Mutex<Option<(String, u64)>>>,
}

impl Tables {
    /// Starts the settings of a set of tables.
    pub fn builder(device: &Device) -> TablesBuilder {
        TablesBuilder::new(device)
    }

    /// Copies and sorts a batch's ids, and starts to bring its rows to the device. Call it a step or more ahead, and
    /// the rows arrive while earlier batches compute.
    ///
    /// # Errors
    /// If the batch has the wrong number of offsets or weights, passes a limit, or needs memory that is not there.
    /// If an earlier one was a [bad batch](crate#bad-input), which the error names by its number, counting prefetches
    /// and lookups from 0. If a write to the store has failed: no row is lost, and the next call tries the write again.
    /// After any error the batch is not taken.
    pub fn prefetch(&mut self, batch: &Batch) -> Result<Prefetched> {
        self.source.poll()?;
        self.begin(batch, true)
    }

    /// The same for a batch that will have no backward pass. Its rows come without their optimizer state and are never
    /// written back on its account, and if all tables are on the device it needs no sort.
    ///
    /// # Errors
    /// As for [`Self::prefetch`].
    pub fn prefetch_forward_only(&mut self, batch: &Batch) -> Result<Prefetched> {
        self.source.poll()?;
        self.begin(batch, false)
    }

    /// Pools a batch's bags from the rows as they are after all the backward passes so far. [`Samples`] and
    /// [`Pooling::None`] give the result's shape. If the batch is [bad](crate#bad-input), reading the result fails.
    ///
    /// # Errors
    /// If the batch was prefetched by other tables, or there is no room for the result.
    pub fn forward(&mut self, batch: &Prefetched) -> Result<Tensor<f32>> {
        self.forward_as(batch)
    }

    /// The same with any type of result. Sums are taken in `f32`, and rounded once, to the nearest.
    ///
    /// # Errors
    /// As for [`Self::forward`].
    pub fn forward_as<T: Float>(&mut self, batch: &Prefetched) -> Result<Tensor<T>> {
        self.forward_into(batch, None)
    }

    pub(crate) fn forward_into<T: Float>(&mut self, batch: &Prefetched, into: Option<&Tensor<T>>) -> Result<Tensor<T>> {
        // Device tables can be pooled while the batch is still being sorted.
        self.await_batch(batch, !self.caches.is_empty())?;
        let pooled = self.pool(&batch.checked, into)?;
        self.device.launcher().end_call()?;
        Ok(pooled)
    }

    /// [`Self::prefetch_forward_only`] and [`Self::forward`] in one call.
    ///
    /// # Errors
    /// As for those.
    pub fn lookup(&mut self, batch: &Batch) -> Result<Tensor<f32>> {
        self.lookup_as(batch)
    }

    /// The same with any type of result.
    ///
    /// # Errors
    /// As for [`Self::lookup`].
    pub fn lookup_as<T: Float>(&mut self, batch: &Batch) -> Result<Tensor<T>> {
        self.lookup_into(batch, None)
    }

    pub(crate) fn lookup_into<T: Float>(&mut self, batch: &Batch, into: Option<&Tensor<T>>) -> Result<Tensor<T>> {
        let pooled = if self.caches.is_empty() {
            self.source.poll()?;
            self.guarded(Self::catch_up)?;
            let checked = self.check_ids(batch, None)?;
            self.workspaces.give_back(&checked.index, None);
            self.pool(&checked, into)?
        } else {
            let prefetched = self.prefetch_forward_only(batch)?;
            self.forward_into(&prefetched, into)?
        };
        self.device.launcher().end_step()?;
        Ok(pooled)
    }

    /// Waits, and returns how many ids [`BadIds::Skip`] has skipped, in all prefetches and lookups.
    ///
    /// # Errors
    /// If there has been a [bad batch](crate#bad-input), or the device has failed.
    pub fn skipped_ids(&self) -> Result<u64> {
        Ok(self.progress()?.skipped_ids)
    }

    /// Describes the ids that have been skipped, in the steps that have run since it was last called. It does not wait.
    #[cfg(any(feature = "binding", feature = "internals"))]
    pub(crate) fn take_skipped(&self) -> Option<String> {
        let (first, count) = self.skipped.lock().take()?;
        Some(format!("{count} ids were outside their tables, and were skipped. The first: {first}"))
    }

    /// The bytes that a row of `table` takes on the device or of `cache_bytes`, its optimizer state included.
    ///
    /// # Errors
    /// If there is no such table.
    pub fn bytes_per_row(&self, table: &str) -> Result<usize> {
        Ok(self.groups[self.catalog.entry(table)?.group].format().bytes())
    }

    /// Waits, and returns what the cache has done since the tables were built.
    ///
    /// # Errors
    /// If there has been a [bad batch](crate#bad-input), or the device has failed.
    pub fn cache_stats(&self) -> Result<CacheStats> {
        CacheStats::read(&self.device, &self.source, &self.caches, |cache| 0..self.groups[cache.group()].tables.len())
    }

    /// The same for one table. All its counts are 0 if it is on the device.
    ///
    /// # Errors
    /// If there is no such table, and as for [`Self::steps`].
    pub fn table_cache_stats(&self, table: &str) -> Result<CacheStats> {
        let number = self.catalog.number_of(table)?;
        CacheStats::read(&self.device, &self.source, &self.caches, |cache| {
            let tables = &self.groups[cache.group()].tables;
            if tables.contains(&number) { number - tables.start..number - tables.start + 1 } else { 0..0 }
        })
    }

    fn progress(&self) -> Result<Progress> {
        let mut progress = Progress::default();
        let into = bytemuck::bytes_of_mut(&mut progress);
        self.source
            .download(self.device.launcher(), &mut [Download { buffer: &self.layout.progress, offset: 0, into }])?;
        Ok(progress)
    }

    /// Waits for the queued steps, and returns the error of a bad batch among them.
    fn wait(&self) -> Result<()> {
        self.source.download(self.device.launcher(), &mut [])
    }

    fn located(&self, batch: &Checked) -> Located {
        Located { layout: self.layout.clone(), groups: self.groups.clone(), index: batch.index.clone() }
    }

    fn pool<T: Float>(&self, batch: &Checked, into: Option<&Tensor<T>>) -> Result<Tensor<T>> {
        let pooled = Tensor::result(&self.device, &batch.output, into)?;
        pooled.storage.result_of(&batch.outcome);
        let step = Pool { batch: self.located(batch), output: pooled.storage.buffer.clone(), format: T::FORMAT };
        self.device.launcher().run(Stream::Compute, step)?;
        Ok(pooled)
    }
}

impl fmt::Debug for Tables {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tables: Vec<_> = self.catalog.entries.iter().map(|entry| &entry.table).collect();
        formatter.debug_struct("Tables").field("device", &self.device).field("tables", &tables).finish_non_exhaustive()
    }
}
