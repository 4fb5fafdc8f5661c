//! The backward pass, and the settings that change from step to step.

use std::mem::offset_of;

use hotrow_backend::{
    Buffer, Download, Format, Stream,
    kernel::{Report, ScreenGradient, Update, WeightGradient},
    records::{Progress, Rule, TableEntry},
};
use hotrow_store::Contents;

use super::{Optimizer, Prefetched, Tables, optimizer::check_rate};
use crate::{
    Float, Result, Tensor,
    error::{ensure, error},
};

const MOST_STEPS: u64 = Contents::MOST_STEPS;

pub struct Training {
    pub optimizer: Optimizer,
    pub rule: Rule,
    pub max_gradient: Option<f32>,
    pub check_gradients: bool,
    /// As on the device.
    pub tables: Vec<TableEntry>,
    pub has_own_rate: Vec<bool>,
}

/// A gradient as the backward kernels read it.
struct Screened {
    buffer: Buffer,
    /// Keeps a converted copy's memory out of the pool.
    _copy: Option<Tensor<f32>>,
}

impl Tables {
    /// Sums the gradient of each distinct row of the batch, and applies the optimizer to it once. `gradient` has the
    /// shape of the forward pass's result. A batch that is refused for a bad id, offset or gradient changes nothing.
    ///
    /// # Errors
    /// If there is no optimizer, the batch is forward-only or from other tables, or `gradient` has the wrong shape.
    pub fn backward<T: Float>(&mut self, mut batch: Prefetched, gradient: &Tensor<T>) -> Result<()> {
        let (rule, report) = (self.training()?.rule, self.checks_gradients().then(|| batch.checked.report.clone()));
        let gradient = self.screen(&batch, gradient, report)?;
        let step = Update { batch: self.located(&batch.checked), gradient: gradient.buffer, rule };
        batch.trained = true;
        match self.device.launcher().run(Stream::Compute, step).map_err(crate::Error::from) {
            // Some of the tables may have been updated. The other kinds come before any is.
            Err(cause) if cause.kind() == crate::ErrorKind::Device => self.guarded(|_| Err(cause))?,
            queued => queued?,
        }
        Ok(self.device.launcher().end_step()?)
    }

    /// The gradient of each of the batch's [`crate::Batch::weights`], from the rows as they are now. So call it before
    /// [`Self::backward`]. It needs no optimizer. Padding and bad ids get 0.
    ///
    /// # Errors
    /// If the batch has no weights, is forward-only or is from other tables, or `gradient` has the wrong shape.
    pub fn weights_gradient<T: Float>(&mut self, batch: &Prefetched, gradient: &Tensor<T>) -> Result<Tensor<f32>> {
        self.weights_gradient_into(batch, gradient, None)
    }

    pub(crate) fn weights_gradient_into<T: Float>(
        &mut self,
        batch: &Prefetched,
        gradient: &Tensor<T>,
        into: Option<&Tensor<f32>>,
    ) -> Result<Tensor<f32>> {
        ensure!(batch.checked.index.weighted, InvalidInput, "the batch has no weights");
        let gradient = self.screen(batch, gradient, None)?;
        let results = Tensor::result(&self.device, &[batch.checked.index.ids], into)?;
        let (batch, launcher) = (self.located(&batch.checked), self.device.launcher());
        let step = WeightGradient { batch, gradient: gradient.buffer, results: results.storage.buffer.clone() };
        launcher.run(Stream::Compute, step)?;
        launcher.end_call()?;
        Ok(results)
    }

    /// Sets the learning rate of the tables that have none of their own, for the backward passes after this call.
    /// It does not wait.
    ///
    /// # Errors
    /// If there is no optimizer, every table has a rate of its own, or the rate is negative or not finite.
    pub fn set_learning_rate(&mut self, learning_rate: f32) -> Result<()> {
        check_rate(learning_rate, "the optimizer")?;
        let is_used = self.training()?.has_own_rate.contains(&false);
        ensure!(is_used, InvalidInput, "every table has its own learning rate; use `set_table_learning_rate`");
        self.change_entries(|training| {
            let sharing = training.tables.iter_mut().zip(&training.has_own_rate).filter(|(_, own)| !**own);
            sharing.for_each(|(table, _)| table.learning_rate = learning_rate);
        })
    }

    #[cfg(feature = "binding")]
    pub(crate) fn share_learning_rate(&mut self, learning_rate: f32) -> Result<()> {
        check_rate(learning_rate, "the optimizer")?;
        self.training.iter_mut().for_each(|training| training.has_own_rate.fill(false));
        self.set_learning_rate(learning_rate)
    }

    /// Sets the learning rate of one table, which from then on has a rate of its own.
    ///
    /// # Errors
    /// If there is no optimizer or no such table, or the rate is negative or not finite.
    pub fn set_table_learning_rate(&mut self, table: &str, learning_rate: f32) -> Result<()> {
        let number = self.catalog.number_of(table)?;
        check_rate(learning_rate, format_args!("table {table:?}"))?;
        self.change_entries(|training| {
            (training.tables[number].learning_rate, training.has_own_rate[number]) = (learning_rate, true);
        })
    }

    /// The learning rate that the next backward pass will use for `table`.
    ///
    /// # Errors
    /// If there is no optimizer or no such table.
    pub fn table_learning_rate(&self, table: &str) -> Result<f32> {
        Ok(self.training()?.tables[self.catalog.number_of(table)?].learning_rate)
    }

    /// Waits, and returns how many backward passes have changed a row.
    ///
    /// # Errors
    /// As for [`crate::Device::wait`].
    pub fn steps(&self) -> Result<u64> {
        Ok(self.progress()?.steps)
    }

    /// Sets that count, on which [`crate::Adam`] and stochastic rounding depend, so that a run can be resumed.
    ///
    /// # Errors
    /// If there is no optimizer, or `steps` is above 2^62.
    pub fn set_steps(&mut self, steps: u64) -> Result<()> {
        self.training()?;
        ensure!(steps <= MOST_STEPS, Limit, "`steps` is {steps}, and the limit is {MOST_STEPS}");
        self.upload_steps(steps)
    }

    pub(super) fn upload_steps(&self, steps: u64) -> Result<()> {
        Ok(self.device.launcher().upload(&self.layout.progress, offset_of!(Progress, steps), &[steps])?)
    }

    /// For a file, which would not open with more than the limit. Unlike [`Self::steps`], this leaves bad input for a
    /// later wait.
    pub(super) fn download_steps(&self) -> Result<u64> {
        let (buffer, offset, mut steps) = (&self.layout.progress, offset_of!(Progress, steps), 0);
        self.device.launcher().download(&mut [Download {
            buffer,
            offset,
            into: bytemuck::bytes_of_mut(&mut steps),
        }])?;
        Ok(MOST_STEPS.min(steps))
    }

    pub(super) fn training(&self) -> Result<&Training> {
        self.training.as_ref().ok_or_else(no_optimizer)
    }

    pub(super) fn checks_gradients(&self) -> bool {
        self.training.as_ref().is_some_and(|training| training.check_gradients)
    }

    pub(super) fn change_entries(&mut self, change: impl FnOnce(&mut Training)) -> Result<()> {
        let training = self.training.as_mut().ok_or_else(no_optimizer)?;
        change(training);
        Ok(self.device.launcher().upload(&self.layout.tables, 0, &training.tables)?)
    }

    /// Checks a gradient against its batch, waits for the batch, and converts and clips the gradient if it must.
    fn screen<T: Float>(
        &mut self,
        batch: &Prefetched,
        gradient: &Tensor<T>,
        report: Option<Report>,
    ) -> Result<Screened> {
        ensure!(batch.trainable, InvalidInput, "the batch came from `prefetch_forward_only`");
        let (given, needed) = (gradient.shape(), &batch.checked.output);
        ensure!(given == needed, InvalidInput, "`gradient` has shape {given:?}, and the batch needs {needed:?}");
        let gradient = gradient.storage.buffer_on(&self.device, "gradient")?;
        self.await_batch(batch, true)?;
        let limit = self.training.as_ref().and_then(|training| training.max_gradient);
        let is_changed = T::FORMAT != Format::F32 || limit.is_some();
        let copy = is_changed.then(|| Tensor::unwritten(&self.device, needed)).transpose()?;
        let screened = copy.as_ref().map(|copy| copy.storage.buffer.clone());
        let (buffer, index) = (screened.as_ref().unwrap_or(&gradient).clone(), batch.checked.index.clone());
        let limit = limit.unwrap_or(f32::INFINITY);
        let step = ScreenGradient { index, gradient, format: T::FORMAT, screened, limit, report };
        self.device.launcher().run(Stream::Compute, step)?;
        Ok(Screened { buffer, _copy: copy })
    }
}

fn no_optimizer() -> crate::Error {
    error!(InvalidInput, "these tables were built without an optimizer")
}
