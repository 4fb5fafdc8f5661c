//! The pending gradient: backward passes that have changed no row yet, and wait for one update.
//!
//! Each pass leaves a *part*, which is its batch and its output's gradient. The parts are merged when their sum is first
//! needed. Their ids and their gradients are laid end to end, and sorted again as one batch. From there on, the plan and
//! the update are those of any batch, so the results have the same bits under any cache.

use std::sync::Arc;

use hotrow_backend::{
    Slot, Stream,
    kernel::{AppendBatch, BatchIndex, BatchShape, CopyBytes, CountIdleStep, Factor, GradientNorm, ScaleTerms},
    records::{Feature, Verdict},
};

use super::{
    Pipeline, Prefetched, Purpose,
    in_flight::{Checked, Stage},
    step::Screening,
    workspace::Needs,
};
use crate::{Batch, Float, Result, Tensor, ensure, tensor::Storage};

pub(super) struct Part {
    batch: Prefetched,
    /// An `f32` for each element of the batch's output.
    gradient: Arc<Storage>,
    /// The size of this part and all earlier ones together.
    merged_size: Size,
}

/// The size of a merged batch.
#[derive(Clone, Copy, Default)]
struct Size {
    ids: usize,
    elements: usize,
    /// Each part has one more than its bags. So between two parts there is a bag of no feature, for the first's padding.
    offsets: usize,
}

impl Pipeline {
    /// Adds the gradient of a prefetched batch. With `may_overflow`, one that is not finite skips the update, and is no error.
    pub fn accumulate<T: Float>(&mut self, batch: Prefetched, gradient: &Tensor<T>, may_overflow: bool) -> Result<()> {
        let screening = Screening { checks: self.training()?.checks_gradients, may_overflow, is_kept: true };
        let merged_size = self.size_with(&batch.checked().index)?;
        let gradient = self.screen(&batch, gradient, screening)?;
        batch.checked().outcome.note_trained();
        self.keep(Part { batch, gradient, merged_size });
        self.launcher().end_call()
    }

    /// [`Self::accumulate`] for a batch that was not prefetched. Its rows are fetched only for the update.
    pub fn accumulate_batch<T: Float>(
        &mut self,
        batch: &Batch,
        gradient: &Tensor<T>,
        may_overflow: bool,
    ) -> Result<()> {
        self.training()?;
        self.guarded(Self::catch_up)?;
        let checked = self.check_ids(batch, true, true)?;
        let batch = self.in_flight.add(checked, Purpose::Train, Stage::Unsorted);
        self.accumulate(batch, gradient, may_overflow)
    }

    fn merged_size(&self) -> Size {
        self.pending.last().map(|part| part.merged_size).unwrap_or_default()
    }

    /// The size of the parts with one more, unless that passes the limits of one batch.
    fn size_with(&self, index: &BatchIndex) -> Result<Size> {
        let (Size { ids, elements, offsets }, limits) = (self.merged_size(), self.device.limits());
        let size =
            Size { ids: ids + index.ids, elements: elements + index.elements, offsets: offsets + index.shape.bags + 1 };
        for (count, what, most) in [
            (size.ids, "ids", limits.ids_per_batch),
            (size.elements, "elements of output", limits.output_elements),
            (size.offsets, "offsets", limits.output_elements),
        ] {
            ensure!(count <= most, Limit, "the pending batches would have {count} {what}, and the limit is {most}");
        }
        Ok(size)
    }

    fn keep(&mut self, part: Part) -> Arc<Part> {
        self.in_flight.note_pending(part.batch.number());
        self.pending.push(Arc::new(part));
        self.pending[self.pending.len() - 1].clone()
    }

    pub fn discard_gradient(&mut self) {
        self.pending.clear();
    }

    pub(super) fn pending_bytes(&self) -> usize {
        self.pending.iter().map(|part| part.gradient.buffer.bytes()).sum()
    }

    /// The gradient's norm, into `into` if that is given. Unless it `measures`, it is 0 for any gradient that is not skipped.
    pub fn gradient_norm(&mut self, measures: bool, into: Option<&Tensor<f32>>) -> Result<Tensor<f32>> {
        let (part, norm) = (self.merged()?, Tensor::result(&self.device, &[], into)?);
        let (batch, gradient) = (self.with_named_runs(&part.batch.checked().index)?, part.gradient.buffer.clone());
        let kernel = GradientNorm { batch, gradient: measures.then_some(gradient), norm: norm.storage.buffer.clone() };
        self.launcher().run(Stream::Compute, kernel)?;
        self.launcher().end_call().map(|()| norm)
    }

    pub fn scale_gradient(&mut self, factor: Factor) -> Result<()> {
        let index = self.merged()?.batch.checked().index.clone();
        self.launcher().run(Stream::Compute, ScaleTerms { index, factor })?;
        self.launcher().end_call()
    }

    /// Applies the gradient, and ends the step. If it fails, the gradient is still pending.
    pub fn update(&mut self) -> Result<()> {
        let part = self.merged()?;
        self.check_store()?;
        self.train(&part.batch, &part.gradient.buffer, true)?;
        self.discard_gradient();
        let count = CountIdleStep { layout: self.layout.clone(), index: part.batch.checked().index.clone() };
        self.guarded(|this| this.launcher().run(Stream::Compute, count))?;
        self.launcher().end_step()
    }

    /// Leaves one sorted part, which the compute stream is behind, and returns it. If it fails, nothing is lost.
    fn merged(&mut self) -> Result<Arc<Part>> {
        self.training()?;
        self.check_usable()?;
        self.await_indices(self.pending.iter().map(|part| &part.batch))?;
        let part = if let [only] = &self.pending[..] { only.clone() } else { self.merge()? };
        self.sort_if_unsorted(&part.batch).map(|()| part)
    }

    /// Replaces the parts with one that has them end to end.
    fn merge(&mut self) -> Result<Arc<Part>> {
        self.guarded(Self::catch_up)?;
        let needs = self.merged_needs();
        let gradient = Tensor::<f32>::unwritten(&self.device, &[needs.elements])?.storage;
        let index = self.take_workspace(needs)?;
        // The last batch hears of a row that cannot be fetched for the update.
        let outcome = self.pending.last().map(|part| part.batch.checked().outcome.clone()).unwrap_or_default();
        let checked =
            Checked { index: index.clone(), output: vec![index.elements], outcome, takes_rows: self.keys.is_some() };
        let batch = self.in_flight.add(checked, Purpose::Train, Stage::Unsorted);

        let (launcher, end_row) = (self.launcher(), self.layout.end_row);
        launcher.upload(&index.verdict, 0, &[Verdict::default()])?;
        let (mut first_position, mut first_bag, mut first_element) = (0, 0, 0);
        for part in &self.pending {
            let (from, to) = (part.batch.checked().index.clone(), index.clone());
            for (from, to, first, count, size) in [
                (&from.slots, &to.slots, first_position, from.ids, size_of::<Slot>()),
                (&part.gradient.buffer, &gradient.buffer, first_element, from.elements, size_of::<f32>()),
            ] {
                let (from, to, to_offset) = (from.clone(), to.clone(), first as usize * size);
                launcher
                    .run(Stream::Compute, CopyBytes { from, from_offset: 0, to, to_offset, bytes: count * size })?;
            }
            let append = AppendBatch { from: from.clone(), to, end_row, first_position, first_bag, first_element };
            launcher.run(Stream::Compute, append)?;
            first_position += from.ids as u32;
            first_bag += from.shape.bags as u32 + 1;
            first_element += from.elements as u32;
        }
        self.shrink_without_cache(index.ids);
        self.discard_gradient();
        Ok(self.keep(Part { batch, gradient, merged_size: self.size_with(&index)? }))
    }

    /// What the parts need as one batch, which has each part's features.
    fn merged_needs(&self) -> Needs {
        let Size { ids, elements, offsets } = self.merged_size();
        let (mut features, mut first_bag) = (Vec::new(), 0);
        for BatchShape { features: own, bags, .. } in self.pending.iter().map(|part| &*part.batch.checked().index.shape)
        {
            features.extend(own.iter().map(|&feature| Feature { first_bag: first_bag + feature.first_bag, ..feature }));
            first_bag += *bags as u32 + 1;
        }
        let mut grouped = features.clone();
        grouped.sort_by_key(|feature| (feature.group, feature.first_row));
        let shape = Arc::new(BatchShape { features, grouped, bags: offsets.saturating_sub(1), is_merged: true });
        Needs { shape, ids, elements, weighted: false, with_rows: true }
    }
}
