//! The public face of a set of tables: [`Tables`], its builder, and the catalog of what was built. The facade checks
//! arguments and hands the work on: steps to `pipeline/`, and rows and files to `io/`.

mod bad_input;
mod batch;
mod builder;
mod catalog;
mod chunks;
mod config;
mod load_options;
mod optimizer;
mod pending;
mod prefetcher;
mod row_layout;
mod rows_and_files;
mod settings;
mod stats;

use std::{fmt, sync::Arc};

pub use bad_input::Skipped;
pub use batch::{Batch, Inputs, Samples, check_counts};
pub use builder::TablesBuilder;
pub use catalog::{Catalog, Entry, GroupShape};
pub use chunks::RowChunk;
pub use config::{BadIds, Placement, Pooling, Precision, Rounding, Table};
use hotrow_store::Contents;
pub use load_options::LoadOptions;
pub use optimizer::{Adagrad, Adam, Moment, Optimizer, RowwiseAdagrad, Sgd, WeightDecay, check_rate};
pub use prefetcher::Prefetcher;
pub use row_layout::RowLayout;
pub use settings::Settings;
pub use stats::{Stats, TableStats};

use crate::{
    CacheStats, Device, Float, KeyStats, MemoryUse, Prefetched, Result, StoreStats, Tensor, ensure,
    home::Store,
    io::LongCalls,
    pipeline::{Pipeline, Purpose},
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
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) pipeline: Pipeline,
    pub(crate) settings: Settings,
    pub(crate) long_calls: LongCalls,
    pub(crate) skipped: Skipped,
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
        self.pipeline.poll_faults()?;
        self.pipeline.prefetch(batch, Purpose::Train)
    }

    /// Prefetches a batch that will have no backward pass. Its rows come without their optimizer state and are never
    /// written back on its account, and if all tables are on the device it needs no sort.
    ///
    /// # Errors
    /// As for [`Self::prefetch`].
    pub fn prefetch_forward_only(&mut self, batch: &Batch) -> Result<Prefetched> {
        self.pipeline.poll_faults()?;
        self.pipeline.prefetch(batch, Purpose::ForwardOnly)
    }

    /// Pools a batch's bags from the rows as they are after all the backward passes so far. [`Samples`] and
    /// [`Pooling::None`] give the result's shape. If the batch is [bad](crate#bad-input), reading the result fails.
    ///
    /// # Errors
    /// If the batch was prefetched by other tables, or there is no room for the result. A handle that has given up its
    /// pins (see [`Prefetched`]) can also fail as [`Self::prefetch`] does, for lack of room.
    pub fn forward(&mut self, batch: &Prefetched) -> Result<Tensor<f32>> {
        self.forward_as(batch)
    }

    /// [`Self::forward`] with any type of result. Sums are taken in `f32`, and rounded once, to the nearest.
    ///
    /// # Errors
    /// As for [`Self::forward`].
    pub fn forward_as<T: Float>(&mut self, batch: &Prefetched) -> Result<Tensor<T>> {
        self.pipeline.forward(batch, None)
    }

    /// [`Self::prefetch_forward_only`] and [`Self::forward`] in one call.
    ///
    /// # Errors
    /// As for [`Self::prefetch`] and [`Self::forward`].
    pub fn lookup(&mut self, batch: &Batch) -> Result<Tensor<f32>> {
        self.lookup_as(batch)
    }

    /// [`Self::lookup`] with any type of result.
    ///
    /// # Errors
    /// As for [`Self::lookup`].
    pub fn lookup_as<T: Float>(&mut self, batch: &Batch) -> Result<Tensor<T>> {
        self.pipeline.lookup(batch, None)
    }

    /// Sums the gradient of each distinct row of the batch, and applies the optimizer to it once. `gradient` has the
    /// shape of the forward pass's result. No weight or state becomes NaN or infinite: what would overflow stops
    /// at the largest float. A bad id, offset or gradient makes a [bad batch](crate#bad-input), which changes nothing.
    ///
    /// # Errors
    /// If there is no optimizer, the batch is forward-only or from other tables, or `gradient` has the wrong shape.
    pub fn backward<T: Float>(&mut self, batch: Prefetched, gradient: &Tensor<T>) -> Result<()> {
        self.pipeline.backward(batch, gradient, false)
    }

    /// The gradient of each of the batch's [`crate::Batch::weights`], from the rows as they are now. So call it before
    /// [`Self::backward`]. It needs no optimizer. Padding and bad ids get 0.
    ///
    /// # Errors
    /// If the batch has no weights, is forward-only or is from other tables, or `gradient` has the wrong shape.
    pub fn weights_gradient<T: Float>(&mut self, batch: &Prefetched, gradient: &Tensor<T>) -> Result<Tensor<f32>> {
        self.pipeline.weights_gradient(batch, gradient, None)
    }

    /// Sets the learning rate of the tables that have none of their own, for the backward passes after this call.
    /// It does not wait.
    ///
    /// # Errors
    /// If there is no optimizer, every table has a rate of its own, or the rate is negative or not finite.
    pub fn set_learning_rate(&mut self, learning_rate: f32) -> Result<()> {
        check_rate(learning_rate, "the optimizer")?;
        let is_used = self.settings.rates()?.iter().any(|rate| !rate.is_own);
        ensure!(is_used, InvalidInput, "every table has its own learning rate; use `set_table_learning_rate`");
        self.settings.change_rates(&mut self.pipeline, |rates| {
            rates.iter_mut().filter(|rate| !rate.is_own).for_each(|rate| rate.value = learning_rate.into())
        })
    }

    /// Sets the learning rate of one table, which from then on has a rate of its own.
    ///
    /// # Errors
    /// If there is no optimizer or no such table, or the rate is negative or not finite.
    pub fn set_table_learning_rate(&mut self, table: &str, learning_rate: f32) -> Result<()> {
        let number = self.catalog.number_of(table)?;
        check_rate(learning_rate, format_args!("table {table:?}"))?;
        self.settings.change_rates(&mut self.pipeline, |rates| {
            (rates[number].value, rates[number].is_own) = (learning_rate.into(), true)
        })
    }

    /// The learning rate that the next backward pass will use for `table`.
    ///
    /// # Errors
    /// If there is no optimizer or no such table.
    pub fn table_learning_rate(&self, table: &str) -> Result<f32> {
        Ok(self.settings.rates()?[self.catalog.number_of(table)?].value as f32)
    }

    /// Waits, and returns the count of steps: calls of [`Self::backward`] that changed a row, and calls of [`Self::update`]
    /// that were not skipped.
    ///
    /// # Errors
    /// If there has been a [bad batch](crate#bad-input), or the device has failed.
    pub fn steps(&self) -> Result<u64> {
        let steps = self.pipeline.progress()?.steps;
        self.pipeline.take_fault().map(|()| steps)
    }

    /// Sets the count of [steps](Self::steps), on which [`crate::Adam`] and stochastic rounding depend, so that a run
    /// can be resumed.
    ///
    /// # Errors
    /// If there is no optimizer, or `steps` is above 2^62.
    pub fn set_steps(&mut self, steps: u64) -> Result<()> {
        self.settings.optimizer()?;
        ensure!(steps <= Contents::MOST_STEPS, Limit, "`steps` is {steps}, and the limit is {}", Contents::MOST_STEPS);
        self.pipeline.check_usable()?;
        self.pipeline.note_change();
        self.pipeline.set_steps(steps)
    }

    /// The seed that the tables were built with, or that came with their store or checkpoint.
    pub fn seed(&self) -> u64 {
        self.settings.seed
    }

    /// Waits, and returns how many ids [`BadIds::Skip`] has skipped, in all prefetches and lookups.
    ///
    /// # Errors
    /// If there has been a [bad batch](crate#bad-input), or the device has failed.
    pub fn skipped_ids(&self) -> Result<u64> {
        let skipped = self.pipeline.progress()?.skipped_ids;
        self.pipeline.take_fault().map(|()| skipped)
    }

    /// A warning about the ids that [`BadIds::Skip`] has skipped, in the steps that have run since this was last called.
    /// It names the first of them. It does not wait.
    pub fn take_skip_warning(&self) -> Option<String> {
        self.skipped.take()
    }

    /// The bytes that a row of `table` takes on the device or of `cache_bytes`, its optimizer state included.
    ///
    /// # Errors
    /// If there is no such table.
    pub fn bytes_per_row(&self, table: &str) -> Result<usize> {
        Ok(self.pipeline.format(self.catalog.entry(table)?.group).bytes())
    }

    /// The memory that the tables hold now. It does not wait. It includes scratch space that they share with the other
    /// tables and operators of their device.
    pub fn memory_use(&self) -> MemoryUse {
        self.pipeline.memory_use()
    }

    /// Waits, and returns what the cache has done since the tables were built.
    ///
    /// # Errors
    /// If there has been a [bad batch](crate#bad-input), or the device has failed.
    pub fn cache_stats(&self) -> Result<CacheStats> {
        self.pipeline.cache_stats(None)
    }

    /// Waits, and returns what the cache has done for one table. A device table's counts are all 0. Keyed tables
    /// of one width, precision and placement share their rows, so each has the counts of them all.
    ///
    /// # Errors
    /// If there is no such table, there has been a [bad batch](crate#bad-input), or the device has failed.
    pub fn table_cache_stats(&self, table: &str) -> Result<CacheStats> {
        self.pipeline.cache_stats(Some(self.catalog.number_of(table)?))
    }

    /// Waits, and returns the counts of a [keyed table](Table::keyed). It visits every key of all the tables.
    ///
    /// # Errors
    /// If there is no such keyed table, there has been a [bad batch](crate#bad-input), or the device has failed.
    pub fn key_stats(&mut self, table: &str) -> Result<KeyStats> {
        let number = self.catalog.keyed_number_of(table)?;
        let census = self.pipeline.census(false)?;
        self.pipeline.take_fault().map(|()| census.tables[number])
    }

    /// Waits, and returns where the disk tables' rows have come from since the tables were built.
    ///
    /// # Errors
    /// If there has been a [bad batch](crate#bad-input), or the device has failed.
    pub fn store_stats(&self) -> Result<StoreStats> {
        self.pipeline.launcher().wait_idle()?;
        self.pipeline.wait()?;
        Ok(self.pipeline.store().map(Store::stats).unwrap_or_default())
    }
}

impl fmt::Debug for Tables {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tables: Vec<_> = self.catalog.entries.iter().map(|entry| &entry.table).collect();
        formatter
            .debug_struct("Tables")
            .field("device", self.pipeline.device())
            .field("tables", &tables)
            .finish_non_exhaustive()
    }
}
