//! The calls of [`Tables`] that keep the update apart from the backward pass.

use hotrow_backend::kernel::Factor;

use super::optimizer::check_not_negative;
use crate::{Batch, Float, Prefetched, Result, Tables, Tensor, ensure};

impl Tables {
    /// A backward pass that changes no row: it adds the batch's gradient to the *pending gradient*, which
    /// [`Self::update`] applies. A [bad batch](crate#bad-input) adds nothing.
    ///
    /// ```
    /// use hotrow::{Adagrad, Batch, Device, Table, Tables, Tensor};
    ///
    /// let (device, item) = (Device::best()?, Table::new("item", 100, 1).initial_bound(0.0));
    /// let mut tables = Tables::builder(&device).table(item).optimizer(Adagrad::new(0.5)).build()?;
    /// for gradient in [1.0, 3.0] {
    ///     let batch = tables.prefetch(&Batch::one_hot(1, &Tensor::vector(&device, &[7])?))?;
    ///     let pooled = tables.forward(&batch)?;
    ///     tables.accumulate(batch, &Tensor::upload(&device, &[gradient], pooled.shape())?)?;
    /// }
    /// tables.scale_gradient(0.5)?;
    /// let norm = tables.clip_gradient_norm(1.0)?;
    /// tables.update()?;
    /// assert!((norm.read()?[0] - 2.0).abs() < 1e-6 && (tables.read_rows("item", [7])?[0] + 0.5).abs() < 1e-6);
    /// assert_eq!(tables.steps()?, 1);
    /// # Ok::<(), hotrow::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`Self::backward`], or if the pending batches would together pass the [limits](crate::Limits) of one batch.
    pub fn accumulate<T: Float>(&mut self, batch: Prefetched, gradient: &Tensor<T>) -> Result<()> {
        self.pipeline.accumulate(batch, gradient, false)
    }

    /// [`Self::accumulate`] for a batch that these tables have not looked up, such as another replica's.
    ///
    /// # Errors
    /// As for [`Self::prefetch`] and [`Self::accumulate`].
    pub fn accumulate_batch<T: Float>(&mut self, batch: &Batch, gradient: &Tensor<T>) -> Result<()> {
        self.pipeline.poll_faults()?;
        self.pipeline.accumulate_batch(batch, gradient, false)
    }

    /// The Euclidean norm of the pending gradient over all the tables, with each row's gradient summed first. The
    /// result has one value and no dimensions. It is infinite if the update is to be skipped. It does not wait.
    ///
    /// # Errors
    /// As for [`Self::update`].
    pub fn gradient_norm(&mut self) -> Result<Tensor<f32>> {
        self.pipeline.gradient_norm(true, None)
    }

    /// Multiplies the gradient that is pending now by `factor`.
    ///
    /// # Errors
    /// If `factor` is not finite, or as for [`Self::update`].
    pub fn scale_gradient(&mut self, factor: f32) -> Result<()> {
        ensure!(factor.is_finite(), InvalidInput, "`factor` is {factor}, and must be finite");
        self.pipeline.scale_gradient(Factor::Number(factor))
    }

    /// [`Self::scale_gradient`] by the one value of a tensor, with no wait. If that is not finite, the next
    /// [`Self::update`] is skipped: it changes no row, and counts no step.
    ///
    /// # Errors
    /// If `factor` does not have one value, or as for [`Self::update`].
    pub fn scale_gradient_by(&mut self, factor: &Tensor<f32>) -> Result<()> {
        let shape = factor.shape();
        ensure!(factor.storage.len == 1, InvalidInput, "`factor` has shape {shape:?}, and must have one value");
        self.pipeline.scale_gradient(Factor::InBuffer(factor.storage.buffer_on(self.pipeline.device(), "factor")?))
    }

    /// Scales the pending gradient down to `max_norm` if its [norm](Self::gradient_norm) is above that, and returns the
    /// norm that it had. If that is not finite, the next [`Self::update`] is skipped. It does not wait.
    ///
    /// # Errors
    /// If `max_norm` is negative or not finite, or as for [`Self::update`].
    pub fn clip_gradient_norm(&mut self, max_norm: f32) -> Result<Tensor<f32>> {
        check_not_negative(max_norm, "`max_norm`")?;
        let norm = self.gradient_norm()?;
        self.pipeline.scale_gradient(Factor::Clipping { norm: norm.storage.buffer.clone(), max_norm }).map(|()| norm)
    }

    /// Applies the optimizer once to each row of the pending gradient, and clears the gradient. It counts one
    /// [step](Self::steps), even if there is no such row.
    ///
    /// # Errors
    /// If there is no optimizer, a write to the store has failed, or the pending batches need memory that is not there.
    /// The gradient is then still pending.
    pub fn update(&mut self) -> Result<()> {
        self.pipeline.update()
    }

    /// Clears the pending gradient, with no update and no step.
    pub fn discard_gradient(&mut self) {
        self.pipeline.discard_gradient();
    }
}
