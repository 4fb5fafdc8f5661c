//! What the Python package needs of [`Tables`] beyond the public API. It gives its own tensors for results, so that
//! PyTorch's allocator owns them.

use std::ops::Range;

use hotrow_backend::Key;

use crate::{Batch, Float, Optimizer, Prefetched, Result, Table, Tables, Tensor, tables::check_rate};

/// Checks an optimizer's settings, as building tables with it would.
pub fn check_optimizer(optimizer: Optimizer) -> Result<()> {
    optimizer.check()
}

/// Fills `into` with the initial weights of these rows of `table`, as they are stored and with no padding.
pub fn initial_rows(table: &Table, seed: u64, ids: impl Iterator<Item = u64>, into: &mut [u8]) -> Result<()> {
    table.check()?;
    let (initializer, format) = (table.initializer(seed), table.format(None));
    let mut words = vec![0; format.words() as usize];
    for (row, id) in into.chunks_exact_mut(format.encoding.bytes(table.width)).zip(ids) {
        initializer.fill(Key(id), format, &mut words);
        row.copy_from_slice(&bytemuck::cast_slice(&words)[..row.len()]);
    }
    Ok(())
}

#[doc(hidden)]
impl Tables {
    /// [`Self::forward_as`], into the caller's own tensor.
    pub fn forward_into<T: Float>(&mut self, batch: &Prefetched, into: &Tensor<T>) -> Result<()> {
        self.pipeline.forward(batch, Some(into)).map(drop)
    }

    /// [`Self::lookup_as`], into the caller's own tensor.
    pub fn lookup_into<T: Float>(&mut self, batch: &Batch, into: &Tensor<T>) -> Result<()> {
        self.pipeline.lookup(batch, Some(into)).map(drop)
    }

    /// [`Self::lookup_into`]. On a GPU a small batch reads its misses at home, and the cache learns from a sample of them.
    pub fn lookup_lightly_into<T: Float>(&mut self, batch: &Batch, into: &Tensor<T>) -> Result<()> {
        self.pipeline.look_up_lightly(batch, Some(into)).map(drop)
    }

    /// [`Self::weights_gradient`], into the caller's own tensor.
    pub fn weights_gradient_into<T: Float>(
        &mut self,
        batch: &Prefetched,
        gradient: &Tensor<T>,
        into: &Tensor<f32>,
    ) -> Result<()> {
        self.pipeline.weights_gradient(batch, gradient, Some(into)).map(drop)
    }

    /// [`Self::backward`]. With `may_overflow`, a gradient that is not finite skips the step with no error.
    pub fn backward_scaled<T: Float>(
        &mut self,
        batch: Prefetched,
        gradient: &Tensor<T>,
        may_overflow: bool,
    ) -> Result<()> {
        self.pipeline.backward(batch, gradient, may_overflow)
    }

    /// [`Self::accumulate`]. With `may_overflow`, a gradient that is not finite skips the update with no error.
    pub fn accumulate_scaled<T: Float>(
        &mut self,
        batch: Prefetched,
        gradient: &Tensor<T>,
        may_overflow: bool,
    ) -> Result<()> {
        self.pipeline.accumulate(batch, gradient, may_overflow)
    }

    /// [`Self::accumulate_batch`], with `may_overflow` as for [`Self::accumulate_scaled`]. It leaves an earlier batch's
    /// error to a later call: replicas hear of one at different times, and must all take the same batches.
    pub fn accumulate_batch_scaled<T: Float>(
        &mut self,
        batch: &Batch,
        gradient: &Tensor<T>,
        may_overflow: bool,
    ) -> Result<()> {
        self.pipeline.accumulate_batch(batch, gradient, may_overflow)
    }

    /// [`Self::gradient_norm`], into the caller's own tensor. Unless it `measures`, the result is only 0 or infinity.
    pub fn gradient_norm_into(&mut self, measures: bool, into: &Tensor<f32>) -> Result<()> {
        self.pipeline.gradient_norm(measures, Some(into)).map(drop)
    }

    /// Takes the settings of another optimizer of the same kind, and its learning rate for every table.
    pub fn replace_optimizer(&mut self, optimizer: Optimizer) -> Result<()> {
        self.settings.replace_optimizer(&mut self.pipeline, optimizer)
    }

    /// Sets the learning rate of every table, even one to which a checkpoint has given its own.
    pub fn share_learning_rate(&mut self, learning_rate: f32) -> Result<()> {
        check_rate(learning_rate, "the optimizer")?;
        self.settings.change_rates(&mut self.pipeline, |rates| {
            rates.iter_mut().for_each(|rate| (rate.value, rate.is_own) = (learning_rate.into(), false))
        })
    }

    /// Starts a write that is made of several calls. It counts as having stopped part way until [`Self::end_write`] is
    /// called with the same label.
    pub fn begin_write(&mut self, label: &str) {
        self.long_calls.begin(label);
    }

    /// Ends the write that [`Self::begin_write`] started with this label.
    pub fn end_write(&mut self, label: &str) {
        self.long_calls.end(label);
    }

    /// Whether a load or a write of rows has stopped part way, so that only an explicit flush may commit.
    pub fn is_half_written(&self) -> bool {
        self.pipeline.is_half_loaded() || self.long_calls.check_none_unfinished().is_err()
    }

    /// [`Self::export_rows`], into the caller's own memory and with no padding. It panics if `into` is too short.
    pub fn export_rows_into(&mut self, table: &str, ids: impl IntoIterator<Item = u64>, into: &mut [u8]) -> Result<()> {
        self.io().export_rows_into(table, ids, into)
    }

    /// Waits, and returns the first `most` of `ids` whose rows a disk table has ever trained or written.
    pub fn written_ids(&mut self, table: &str, ids: Range<u64>, most: usize) -> Result<Vec<u64>> {
        self.io().written_ids(table, ids, most)
    }

    /// Whether there is a keyed table of this name.
    pub fn is_keyed(&self, table: &str) -> bool {
        self.catalog.keyed_number_of(table).is_ok()
    }

    /// Waits, and returns each key of a keyed table in ascending order, with its count if it waits or else 0, and its age.
    pub fn described_keys(&mut self, table: &str) -> Result<Vec<[i64; 3]>> {
        self.io().described_keys(table)
    }

    /// Whether the tables have a store, and have not closed it.
    pub fn has_store(&self) -> bool {
        self.pipeline.store().is_some()
    }
}
