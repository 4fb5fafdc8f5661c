//! Embedding bags: the order of a step's kernels, and the events between them.

mod batch;
mod builder;
mod catalog;
mod config;
mod rows;
mod workspace;

use std::{fmt, sync::Arc};

use batch::Finished;
pub use batch::{Batch, Prefetched};
pub use builder::{TablesBuilder, Tuning};
use catalog::Catalog;
pub use config::{Optimizer, Placement, Pooling, RowwiseAdagrad, Sgd, Table};
use hotrow_backend::{
    Buffer, Download, Event, Stream,
    kernel::{BatchIndex, CheckIds, Group, GroupIds, Layout, Locate, Pool, Rule, Update},
};
use workspace::Workspaces;

use crate::{
    CacheStats, Device, Error, Result, Tensor,
    cache::{Cache, Demand},
    error::{ensure, error},
    fault::Source,
};

/// A set of embedding tables that are looked up and trained together. The [crate] page has an example.
///
/// On one device, results have the same bits whatever the placement, the size of the cache and the number of batches
/// in flight. They follow the order of the calls to [`Self::forward`] and [`Self::backward`].
pub struct Tables {
    pub(crate) device: Device,
    pub(crate) caches: Vec<Cache>,
    catalog: Arc<Catalog>,
    layout: Arc<Layout>,
    groups: Arc<[Group]>,
    rule: Option<Rule>,
    steps: Buffer,
    source: Source,
    workspaces: Workspaces,
    finished: Arc<Finished>,
    demand: Demand,
    /// The batch whose rows a worker is still packing, on the staged path.
    undelivered: Option<Arc<BatchIndex>>,
    /// A failure that left a change half made.
    broken: Option<Error>,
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
    /// If the batch has the wrong number of offsets, passes a limit, or needs memory that is not there. A bad id or
    /// offset is returned by the next wait, which names the batch by its number, counting prefetches and lookups from 0.
    pub fn prefetch(&mut self, batch: &Batch) -> Result<Prefetched> {
        self.begin(batch, true)
    }

    /// The same for a batch that will have no backward pass. Its rows come without their optimizer state and are never
    /// written back on its account, and if all tables are on the device it needs no sort.
    ///
    /// # Errors
    /// As for [`Self::prefetch`].
    pub fn prefetch_forward_only(&mut self, batch: &Batch) -> Result<Prefetched> {
        self.begin(batch, false)
    }

    /// Pools a batch's bags from the rows as they are after all the backward passes so far. The result has a row for
    /// each sample, with the features side by side. A bad id adds zeros, and bad offsets make the whole result zeros.
    ///
    /// # Errors
    /// If the batch was prefetched by other tables, or there is no room for the result.
    pub fn forward(&mut self, batch: &Prefetched) -> Result<Tensor<f32>> {
        // Device tables can be pooled while the batch is still being sorted.
        self.await_batch(batch, !self.caches.is_empty())?;
        let pooled = self.pool(&batch.index)?;
        self.device.launcher().end_call()?;
        Ok(pooled)
    }

    /// Sums the gradient of each distinct row of the batch, and applies the optimizer to it once. `gradient` has the
    /// shape of the forward pass's result. A batch with a bad id or offset changes nothing.
    ///
    /// # Errors
    /// If there is no optimizer, the batch was prefetched by other tables, or `gradient` has the wrong shape.
    pub fn backward(&mut self, mut batch: Prefetched, gradient: &Tensor<f32>) -> Result<()> {
        let rule = self.rule.ok_or_else(|| error!(InvalidInput, "these tables were built without an optimizer"))?;
        ensure!(batch.trainable, InvalidInput, "the batch came from `prefetch_forward_only`");
        let (given, needed) = (gradient.shape(), [batch.index.samples, self.layout.output_width]);
        ensure!(given == needed, InvalidInput, "`gradient` has shape {given:?}, and the batch needs {needed:?}");
        let gradient = gradient.storage.buffer_on(&self.device, "gradient")?;
        self.await_batch(&batch, true)?;
        let (layout, groups, index) = (self.layout.clone(), self.groups.clone(), batch.index.clone());
        batch.trained = true;
        let launcher = self.device.launcher();
        launcher.run(Stream::Compute, Update { layout, groups, index, gradient, rule, steps: self.steps.clone() })?;
        Ok(launcher.end_step()?)
    }

    /// A forward pass with no backward pass to follow. If all tables are on the device, it needs no sort.
    ///
    /// # Errors
    /// As for [`Self::prefetch`] and [`Self::forward`].
    pub fn lookup(&mut self, batch: &Batch) -> Result<Tensor<f32>> {
        let pooled = if self.caches.is_empty() {
            self.guarded(Self::catch_up)?;
            let index = self.check_ids(batch, None)?;
            self.workspaces.give_back(&index, None);
            self.pool(&index)?
        } else {
            let prefetched = self.prefetch_forward_only(batch)?;
            self.forward(&prefetched)?
        };
        self.device.launcher().end_step()?;
        Ok(pooled)
    }

    /// Waits for all queued work, then writes every changed row that is on the device back to its table in host
    /// memory, pinned rows included. The rows stay cached.
    ///
    /// # Errors
    /// As for [`Device::wait`]. The flush is complete even if it returns bad input.
    pub fn flush(&mut self) -> Result<()> {
        self.settle()?;
        self.guarded(|tables| tables.caches.iter_mut().try_for_each(|cache| cache.clean(tables.device.launcher(), 0)))?;
        self.demand.released_ids = 0;
        self.device.wait()
    }

    /// Waits, and returns how many backward passes have changed a row.
    ///
    /// # Errors
    /// As for [`Device::wait`].
    pub fn steps(&self) -> Result<u64> {
        let mut steps = 0;
        self.device.read(vec![Download {
            buffer: &self.steps,
            offset: 0,
            into: bytemuck::bytes_of_mut(&mut steps),
        }])?;
        Ok(steps)
    }

    /// Waits, and returns what the cache has done since the tables were built.
    ///
    /// # Errors
    /// As for [`Device::wait`].
    pub fn cache_stats(&self) -> Result<CacheStats> {
        CacheStats::read(&self.device, &self.caches, |cache| 0..self.groups[cache.group()].tables.len())
    }

    /// The same for one table. All its counts are 0 if it is on the device.
    ///
    /// # Errors
    /// If there is no such table, and as for [`Device::wait`].
    pub fn table_cache_stats(&self, table: &str) -> Result<CacheStats> {
        let number = self.catalog.number_of(table)?;
        CacheStats::read(&self.device, &self.caches, |cache| {
            let tables = &self.groups[cache.group()].tables;
            if tables.contains(&number) { number - tables.start..number - tables.start + 1 } else { 0..0 }
        })
    }

    fn begin(&mut self, batch: &Batch, trainable: bool) -> Result<Prefetched> {
        self.guarded(Self::catch_up)?;
        let ids = batch.ids.len;
        let (largest_ids, pinned_ids) = (self.demand.largest_ids.max(ids), self.demand.pinned_ids + ids);
        let demand = Demand { ids, largest_ids, pinned_ids, ..self.demand };
        let is_sorted = trainable || !self.caches.is_empty();
        let index = self.check_ids(batch, is_sorted.then_some(demand))?;
        let launcher = self.device.launcher();
        if is_sorted {
            // This also puts the backward passes of the batches just released ahead of any write-back of their rows.
            launcher.follow(Stream::Plan, Stream::Compute)?;
            launcher.run(Stream::Plan, GroupIds { layout: self.layout.clone(), index: index.clone() })?;
        }
        self.demand = demand;
        let ready = is_sorted.then(|| self.guarded(|tables| tables.refill(&index, trainable))).transpose()?;
        let prefetched = Prefetched { index, ready, trainable, trained: false, finished: self.finished.clone() };
        self.device.launcher().end_call()?;
        Ok(prefetched)
    }

    /// Runs a change that cannot be undone half way. If it fails, the tables refuse all further work.
    fn guarded<T>(&mut self, change: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if let Some(cause) = &self.broken {
            return Err(error!(Device, "these tables are unusable after an earlier failure: {cause}"));
        }
        // The other kinds promise that nothing was changed.
        change(self).map_err(|cause| self.broken.insert(error!(Device, "{cause}")).clone())
    }

    /// Does what earlier calls put off: delivering staged rows, and unpinning finished batches.
    fn catch_up(&mut self) -> Result<()> {
        self.deliver()?;
        let launcher = self.device.launcher();
        let finished = std::mem::take(&mut *self.finished.lock());
        for (index, trained) in finished {
            self.caches.iter().try_for_each(|cache| cache.release(launcher, &index, trained))?;
            self.demand.pinned_ids -= index.ids;
            self.demand.released_ids += index.ids;
            self.workspaces.give_back(&index, Some(launcher.record(Stream::Plan)?));
        }
        Ok(())
    }

    /// Catches up and waits, so that every row is either in its slot or at home.
    pub(crate) fn settle(&mut self) -> Result<()> {
        self.guarded(Self::catch_up)?;
        Ok(self.device.launcher().wait_idle()?)
    }

    fn deliver(&mut self) -> Result<()> {
        self.undelivered = None;
        self.caches.iter_mut().try_for_each(|cache| cache.deliver(self.device.launcher()))
    }

    /// Makes room for a batch and copies it in. One that is to be prefetched comes with its `demand` on the caches.
    fn check_ids(&mut self, batch: &Batch, demand: Option<Demand>) -> Result<Arc<BatchIndex>> {
        let (launcher, for_sorting) = (self.device.launcher(), demand.is_some());
        let (ids, offsets) = batch.checked(&self.device, &self.layout)?;
        let bags = batch.samples * self.layout.grouped.len();
        let index = Arc::new(self.workspaces.take(launcher, batch.samples, bags, batch.ids.len, for_sorting)?);
        for cache in &mut self.caches {
            let reserved = demand.map_or(Ok(()), |demand| cache.reserve(launcher, demand, true));
            if cache.slots().count() != self.groups[cache.group()].slots.count() {
                Arc::make_mut(&mut self.groups)[cache.group()].slots = cache.slots().clone();
            }
            reserved?;
        }
        let (layout, report) = (self.layout.clone(), self.source.next_batch());
        launcher.run(Stream::Compute, CheckIds { layout, ids, offsets, index: index.clone(), for_sorting, report })?;
        Ok(index)
    }

    /// Gives a sorted batch's rows their slots, and starts the copies. Returns when they will be ready.
    fn refill(&mut self, index: &Arc<BatchIndex>, training: bool) -> Result<Event> {
        let launcher = self.device.launcher();
        if self.caches.is_empty() || index.ids == 0 {
            return Ok(launcher.record(Stream::Plan)?);
        }
        self.caches.iter_mut().try_for_each(|cache| cache.plan(launcher, index, self.demand, training))?;
        self.demand.released_ids = 0;
        launcher.run(Stream::Plan, Locate { index: index.clone() })?;
        self.caches.iter_mut().try_for_each(|cache| cache.exchange(launcher))?;
        self.undelivered = self.caches.iter().any(Cache::is_staged).then(|| index.clone());
        launcher.follow(Stream::Refill, Stream::Plan)?;
        Ok(launcher.record(Stream::Refill)?)
    }

    /// Checks that a batch is ours and, if it must be `ready`, puts the compute stream behind its prefetch.
    fn await_batch(&mut self, batch: &Prefetched, ready: bool) -> Result<()> {
        ensure!(Arc::ptr_eq(&batch.finished, &self.finished), InvalidInput, "the batch was prefetched by other tables");
        self.guarded(|tables| {
            if tables.undelivered.as_ref().is_some_and(|index| Arc::ptr_eq(index, &batch.index)) {
                tables.deliver()?;
            }
            let launcher = tables.device.launcher();
            if tables.caches.iter().any(Cache::is_staged) {
                launcher.follow(Stream::Compute, Stream::Refill)?;
            }
            Ok(launcher.order_after(Stream::Compute, batch.ready.as_ref().filter(|_| ready))?)
        })
    }

    fn pool(&self, index: &Arc<BatchIndex>) -> Result<Tensor<f32>> {
        let pooled = Tensor::unwritten(&self.device, &[index.samples, self.layout.output_width])?;
        let (layout, groups, output) = (self.layout.clone(), self.groups.clone(), pooled.storage.buffer.clone());
        self.device.launcher().run(Stream::Compute, Pool { layout, groups, index: index.clone(), output })?;
        Ok(pooled)
    }
}

impl fmt::Debug for Tables {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tables: Vec<_> = self.catalog.entries.iter().map(|entry| &entry.table).collect();
        formatter.debug_struct("Tables").field("device", &self.device).field("tables", &tables).finish_non_exhaustive()
    }
}
