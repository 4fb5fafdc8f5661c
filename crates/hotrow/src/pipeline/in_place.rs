//! Lookups that read each row where it lies, with no sort and no plan, and the plans by which the cache learns from them.

use std::sync::Arc;

use hotrow_backend::{
    Buffer, Launcher, Memory, Row, Rows, Slot, Stream,
    kernel::{BatchIndex, BatchShape, CopyBytes, Lookup, Notes, Readable},
    records::{LookupVerdict, Verdict},
};

use super::{Pipeline, Purpose, in_flight::Checked, workspace::Needs};
use crate::{
    BackendKind, Batch, Float, Result, Tensor,
    cache::{Cache, Home, Notebook},
    tables::Inputs,
};

/// A batch of up to this many ids takes longer to launch than to run.
const SMALL_BATCH_IDS: usize = 1 << 16;
/// In shorter bags, a GPU spends longer on sharing out the rows than it saves. With one id a bag it takes a third longer.
const SHORT_BAG: usize = 4;
/// A cache that has made this many plans learns once in as many lookups. A newer one learns sooner.
#[cfg(any(feature = "binding", feature = "internals"))]
const LOOKUPS_A_PLAN: u32 = 256;

/// What lookups in place need, from the first one on.
pub(super) struct InPlace {
    sample: Arc<BatchShape>,
    features: Buffer,
    grouped_features: Buffer,
    verdict: Buffer,
    notebook: Option<Arc<Notebook>>,
    /// The lookups since the cache last learnt.
    #[cfg(any(feature = "binding", feature = "internals"))]
    unlearnt: u32,
}

impl InPlace {
    pub fn bytes(&self) -> usize {
        let buffers = [&self.features, &self.grouped_features, &self.verdict].map(Buffer::bytes);
        buffers.iter().sum::<usize>() + self.notebook.as_ref().map_or(0, |notebook| notebook.bytes())
    }
}

impl Pipeline {
    /// Whether the device's kernels gain by a cache, and can read every row that it lacks at home.
    pub fn reads_misses_at_home(&self) -> bool {
        let info = self.launcher().info();
        let is_readable = |cache: &Cache| cache.shape().groups.iter().all(|group| group.is_readable_at_home(info));
        info.has_link() && self.cache.as_ref().is_some_and(is_readable)
    }

    /// Whether a batch of device tables is looked up sooner in place. It changes nothing that a user can see.
    pub(super) fn is_quicker_in_place(&self, batch: &Batch) -> bool {
        let Some(samples) = batch.samples().shared().filter(|_| self.cache.is_none()) else { return false };
        let (ids, bags) = (batch.id_count(), samples.saturating_mul(self.catalog.features.len()));
        match self.device.backend() {
            BackendKind::Cuda | BackendKind::Hip => {
                ids <= SMALL_BATCH_IDS || !self.layout.sequence && ids / SHORT_BAG >= bags
            }
            BackendKind::Cpu => ids <= SMALL_BATCH_IDS,
            // It would make the same launches.
            BackendKind::Wgpu => false,
        }
    }

    /// [`Self::lookup`], but a small batch reads its misses at home, and the cache learns from a sample of such batches.
    #[cfg(any(feature = "binding", feature = "internals"))]
    pub fn look_up_lightly<T: Float>(&mut self, batch: &Batch, into: Option<&Tensor<T>>) -> Result<Tensor<T>> {
        let is_small = batch.id_count() <= SMALL_BATCH_IDS && batch.samples().shared().is_some();
        if !is_small || !self.reads_misses_at_home() {
            return self.lookup(batch, into);
        }
        self.poll_faults()?;
        let notes = self.notebook()?.and_then(|notebook| notebook.reserve(batch.id_count()));
        let pooled = self.look_up_in_place(batch, into, notes)?;
        let due = self.cache.as_ref().map_or(0, Cache::plans).min(LOOKUPS_A_PLAN);
        let unlearnt = &mut self.in_place()?.unlearnt;
        *unlearnt = if *unlearnt >= due { 0 } else { *unlearnt + 1 };
        (*unlearnt == 0).then(|| self.learn()).transpose()?;
        Ok(pooled)
    }

    /// A whole step, for a batch whose features share their samples. Any cache must read its misses at home.
    pub fn look_up_in_place<T: Float>(
        &mut self,
        batch: &Batch,
        into: Option<&Tensor<T>>,
        notes: Option<Notes>,
    ) -> Result<Tensor<T>> {
        self.guarded(Self::catch_up)?;
        let Inputs { ids, offsets, weights } = batch.inputs(&self.device, &self.layout, self.catalog.features.len())?;
        let (id_count, samples) = (batch.id_count(), batch.samples().of(0));
        let pooled = Tensor::result(&self.device, &self.shapes.checked_output(batch.samples(), id_count)?, into)?;
        let (tables, verdict) = (Arc::new(self.readable()?), self.in_place()?.verdict.clone());
        self.await_cache()?;
        let (launcher, outcome) = (self.launcher(), self.faults.next_batch());
        pooled.storage.result_of(&outcome);
        self.faults.check(launcher, &outcome, |report| {
            let kernel = Lookup {
                tables,
                samples,
                id_count,
                ids,
                offsets,
                weights,
                output: pooled.storage.buffer.clone(),
                format: T::FORMAT,
                marks_bad_output: false,
                marks_checks: false,
                verdict,
                report,
                notes,
            };
            launcher.run(Stream::Compute, kernel)
        })?;
        self.shrink_without_cache(id_count);
        self.launcher().end_step().map(|()| pooled)
    }

    /// The tables as they are now. It holds until their cache is resized, or a pool of keyed tables grows.
    pub fn readable(&mut self) -> Result<Readable> {
        let InPlace { sample, features, grouped_features, .. } = self.in_place()?;
        let (sample, features, grouped_features) = (sample.clone(), features.clone(), grouped_features.clone());
        let home_of = |group: usize| match self.cache.as_ref().and_then(|cache| cache.home(group)) {
            Some(Home::Kernels(rows)) => rows.clone(),
            Some(Home::Workers(_)) | None => Rows::none(self.format(group)),
        };
        Ok(Readable {
            layout: self.layout.clone(),
            groups: self.groups.clone(),
            homes: (0..self.groups.len()).map(home_of).collect(),
            sample,
            features,
            grouped_features,
            directory: self.cache.as_ref().map(|cache| cache.area.directory.clone()),
            keys: self.keys.as_ref().map(|keys| keys.map.clone()),
            padding_key: self.setup.padding_key,
            patch: None,
        })
    }

    /// Nothing unless there is a cache that reads its misses at home.
    pub fn notebook(&mut self) -> Result<Option<Arc<Notebook>>> {
        Ok(self.in_place()?.notebook.clone())
    }

    /// Plans the cache for the notebook's rows, as for a batch that is never pooled, and empties the notebook. The
    /// compute stream must be behind the lookups that wrote it. Returns how many rows it had.
    pub fn learn(&mut self) -> Result<usize> {
        let Some(notebook) = self.notebook()? else { return Ok(0) };
        let ids = notebook.take();
        if ids == 0 {
            return Ok(0);
        }
        self.plan_unpooled(ids, |launcher, index| {
            let parts = [
                (&notebook.rows, &index.rows, size_of::<Row>()),
                (&notebook.no_slots, &index.slots, size_of::<Slot>()),
            ];
            parts.into_iter().try_for_each(|(from, to, size)| {
                let (from, to, bytes) = (from.clone(), to.clone(), ids * size);
                launcher.run(Stream::Compute, CopyBytes { from, from_offset: 0, to, to_offset: 0, bytes })
            })
        })?;
        Ok(ids)
    }

    /// Has the cache take rows as if a batch had used them, and waits.
    pub fn plan_rows(&mut self, rows: impl Iterator<Item = Row>) -> Result<()> {
        let rows = Vec::from_iter(rows);
        if rows.is_empty() {
            return Ok(());
        }
        self.plan_unpooled(rows.len(), |launcher, index| {
            launcher.upload(&index.rows, 0, &rows)?;
            launcher.upload(&index.slots, 0, &vec![Slot::NONE; rows.len()])
        })?;
        self.settle()
    }

    /// Plans a batch of so many `ids`, whose rows and slots `fill` writes on the compute stream.
    fn plan_unpooled(&mut self, ids: usize, fill: impl FnOnce(&Launcher, &BatchIndex) -> Result<()>) -> Result<()> {
        self.guarded(Self::catch_up)?;
        self.cache.iter().try_for_each(|cache| cache.check_held(self.launcher(), cache.demand.pinned_ids + ids))?;
        let shape = Arc::new(BatchShape { features: Vec::new(), grouped: Vec::new(), bags: 0, is_merged: true });
        let index = self.take_workspace(Needs { shape, ids, elements: 0, weighted: false, with_rows: true })?;
        self.launcher().upload(&index.verdict, 0, &[Verdict::default()])?;
        fill(self.launcher(), &index)?;
        let checked = Checked { index, output: Vec::new(), outcome: Arc::default(), takes_rows: false };
        self.sort_and_plan(checked, Purpose::ForwardOnly, true).map(drop)
    }

    fn in_place(&mut self) -> Result<&mut InPlace> {
        let in_place = match self.in_place.take() {
            Some(in_place) => in_place,
            None => {
                let (launcher, sample) = (self.device.launcher(), self.shapes.of_one_sample());
                let cache = self.cache.as_ref().filter(|cache| cache.shape().ways() > 0 && self.reads_misses_at_home());
                InPlace {
                    features: launcher.allocate_from("the list of features", &sample.features)?,
                    grouped_features: launcher.allocate_from("the list of features", &sample.grouped)?,
                    verdict: launcher.allocate("a lookup's verdict", size_of::<LookupVerdict>(), Memory::Device)?,
                    notebook: cache.map(|cache| Notebook::new(launcher, cache.shape()).map(Arc::new)).transpose()?,
                    sample: Arc::new(sample),
                    #[cfg(any(feature = "binding", feature = "internals"))]
                    unlearnt: 0,
                }
            }
        };
        Ok(self.in_place.insert(in_place))
    }
}
