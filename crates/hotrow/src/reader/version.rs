//! One whole version of a reader's tables, and the way in which it answers requests.

use std::{mem::replace, sync::Arc};

use hotrow_backend::{
    Place, Rows,
    kernel::{Group, Notes, Patch, Readable},
    records::Fault,
};
use hotrow_cpu::{HostRequest, IntegersView, Isa};
use hotrow_store::{Position, disk::DiskRows};
use parking_lot::MutexGuard;

use super::{
    Feature, Request,
    lanes::Lanes,
    learner::Learner,
    patch::HostPatch,
    shared::{Shared, View},
};
use crate::{
    BackendKind, Batch, Device, Error, Float, Integer, Pooling, Result, Tables, Tensor,
    cache::Notebook,
    ensure, error,
    fault::Describe,
    pipeline::check_size,
    tables::{Catalog, Skipped, check_counts},
};

pub struct Version {
    /// First, so that its thread ends before the tables do.
    learner: Option<Learner>,
    pub shared: Arc<Shared>,
    /// The tables with no cache.
    at_home: Arc<Readable>,
    way: Way,
    /// Nothing if there is no cache that learns from lookups in place.
    notebook: Option<Arc<Notebook>>,
    /// The changes that lookups see, and that are still being written into the tables.
    pub patch: Option<Arc<HostPatch>>,
    /// The positions that change files have taken it past, the oldest first.
    pub passed: Vec<Position>,
    catalog: Arc<Catalog>,
    device: Device,
    describe: Arc<Describe>,
    pub skipped: Skipped,
    pub steps: u64,
}

enum Way {
    /// On the calling thread, with the store of each group that is on disk.
    OnHost { isa: Isa, stores: Vec<Option<DiskRows>> },
    /// On a stream of the request's own.
    OnLanes,
    /// Requests take turns to queue their kernels, and then each waits for its own. wgpu has one queue, and only a plan
    /// brings a disk's rows to a GPU.
    InTurns { is_in_place: bool },
    /// An edit has left the tables unable to work.
    Refused(Error),
}

impl Version {
    pub fn new(mut tables: Tables, lanes: &Arc<Lanes>) -> Result<Self> {
        let mut version = Self {
            learner: None,
            at_home: Arc::new(tables.pipeline.readable()?),
            way: Way::Refused(error!(Device, "the reader has not started")),
            notebook: None,
            patch: None,
            passed: Vec::new(),
            catalog: tables.catalog.clone(),
            device: tables.pipeline.device().clone(),
            describe: tables.pipeline.describer(),
            skipped: tables.skipped.clone(),
            steps: 0,
            shared: Arc::new(Shared::new(tables, lanes)),
        };
        version.edit(|_| Ok(())).map(|()| version)
    }

    /// There must be no patch.
    pub fn edit<T>(&mut self, edit: impl FnOnce(&mut Tables) -> Result<T>) -> Result<T> {
        self.learner = None;
        let shared = self.shared.clone();
        shared.lanes.settle()?;
        self.way = Way::Refused(error!(Device, "an edit of these tables panicked"));
        let tables = &mut *shared.tables.lock();
        let outcome = edit(tables);
        // The program may have put other tables in their place.
        let is_same = Arc::ptr_eq(&tables.catalog, &self.catalog);
        let started = if is_same {
            self.choose_way(tables)
        } else {
            Err(error!(InvalidInput, "an edit has replaced the tables"))
        };
        if let Err(error) = started {
            self.way = Way::Refused(error.clone());
            return outcome.and(Err(error));
        }
        if self.notebook.is_some() {
            let ways = tables.pipeline.cache().map_or(0, |cache| cache.shape().ways());
            let (shared, has_lanes) = (self.shared.clone(), self.has_lanes());
            self.learner = Some(Learner::start(ways, move || shared.learn(has_lanes))?);
        }
        outcome
    }

    /// Looks at the tables as they now are.
    fn choose_way(&mut self, tables: &mut Tables) -> Result<()> {
        let view = View::of(tables)?;
        let (pipeline, readable) = (&mut tables.pipeline, &view.readable);
        let backend = pipeline.device().backend();
        self.notebook = pipeline.notebook()?;
        let groups = || readable.groups.iter().zip(&readable.homes).enumerate();
        let is_on_disk = |group: usize| pipeline.catalog().is_on_disk(group);
        let is_in_memory = |(_, (group, home)): (usize, (&Group, &Rows))| {
            !group.is_cached
                || !home.pages.is_empty() && (backend != BackendKind::Cpu || home.count() < u32::MAX.into())
        };
        self.way = match backend {
            BackendKind::Cpu if groups().all(|group| is_on_disk(group.0) || is_in_memory(group)) => {
                let store_of = |group| pipeline.store().filter(|_| is_on_disk(group)).map(|store| store.rows(group));
                Way::OnHost { isa: Isa::best(), stores: (0..readable.groups.len()).map(store_of).collect() }
            }
            BackendKind::Cuda | BackendKind::Hip if groups().all(is_in_memory) => Way::OnLanes,
            BackendKind::Cpu | BackendKind::Cuda | BackendKind::Hip | BackendKind::Wgpu => {
                Way::InTurns { is_in_place: pipeline.cache().is_none() || pipeline.reads_misses_at_home() }
            }
        };
        self.show(view, None);
        Ok(())
    }

    /// Has later lookups see `view`, under a `patch` if one is given. Returns the old view, which may be slow to free.
    pub fn show(&mut self, view: View, patch: Option<(Arc<HostPatch>, Option<Arc<Patch>>)>) -> impl Sized + use<> {
        let (patch, on_device) = patch.unzip();
        let readable = Readable { patch: on_device.flatten(), ..view.readable };
        let at_home = Arc::new(Readable { directory: None, ..readable.clone() });
        let cached = self.notebook.as_ref().map(|_| Arc::new(readable));
        self.steps = patch.as_ref().map_or(view.steps, |patch| patch.staged.steps);
        self.learner.iter().for_each(Learner::wake);
        (
            replace(&mut self.at_home, at_home),
            replace(&mut *self.shared.cached.write(), cached),
            replace(&mut self.patch, patch),
        )
    }

    /// Whether requests take turns, and need no plan.
    pub fn is_in_place(&self) -> bool {
        matches!(self.way, Way::InTurns { is_in_place: true })
    }

    /// Whether requests take turns at the tables. It fails if the tables cannot work.
    pub fn takes_turns(&self) -> Result<bool> {
        match &self.way {
            Way::OnHost { .. } | Way::OnLanes => Ok(false),
            Way::InTurns { .. } => Ok(true),
            Way::Refused(error) => Err(error.clone()),
        }
    }

    pub fn tables(&self) -> MutexGuard<'_, Tables> {
        self.shared.tables.lock()
    }

    pub fn features(&self) -> Vec<Feature> {
        let tables = self.catalog.features.iter().map(|&entry| &self.catalog.entries[entry].table);
        Vec::from_iter(tables.map(|table| Feature {
            table: table.name.clone(),
            rows: (!table.is_keyed()).then_some(table.rows),
            width: table.width,
            precision: table.precision,
            placement: table.placement,
        }))
    }

    pub fn pooling(&self) -> Pooling {
        self.catalog.pooling
    }

    /// Refuses a version that would give a request's values another meaning.
    pub fn check_is_followed_by(&self, newer: &Self) -> Result<()> {
        let [old, new] = [self, newer].map(|version| {
            (
                Vec::from_iter(version.features().into_iter().map(|feature| (feature.table, feature.width))),
                version.pooling(),
            )
        });
        ensure!(old == new, InvalidInput, "the new version has the features and pooling {new:?}, and this one {old:?}");
        Ok(())
    }

    #[inline]
    pub fn output_shape(&self, Request(request): &Request<'_>) -> Result<[usize; 2]> {
        let HostRequest { samples, ids, offsets, weights } = *request;
        self.shape_of_counts(samples, ids.len(), (offsets.map(IntegersView::len), weights.map(<[_]>::len)))
    }

    /// `counts` are those of the offsets and of the weights.
    #[inline]
    pub fn shape_of_counts(
        &self,
        samples: usize,
        ids: usize,
        counts: (Option<usize>, Option<usize>),
    ) -> Result<[usize; 2]> {
        let (tables, features) = (&self.at_home, self.catalog.features.len());
        check_counts(&tables.layout, features, &samples.into(), ids, counts)?;
        let shape = tables.output(samples, ids);
        check_size(&shape.map(|length| length as u128), samples as u128 * features as u128).map(|()| shape)
    }

    /// The request must have passed [`Self::output_shape`], which `output` has.
    #[inline]
    pub fn look_up<T: Float>(&self, Request(request): &Request<'_>, output: &mut [T]) -> Result<()> {
        let (Self { at_home, way, shared, .. }, bytes) = (self, bytemuck::cast_slice_mut(output));
        match way {
            Way::OnHost { isa, stores } => {
                let fetch = |group: usize, places: &[Place]| {
                    stores[group].as_ref().map_or(Ok(Vec::new()), |rows| rows.serve(places))
                };
                // SAFETY: tables with no optimizer change only in `edit`, which needs this version to itself, and under a
                // patch, which hides the rows and has a map of keys that is no longer theirs. With no
                // training, a host table's rows never leave their own places.
                #[expect(unsafe_code, reason = "the CPU cannot check that nothing writes the rows")]
                self.check(unsafe { hotrow_cpu::look_up(*isa, at_home, *request, (bytes, T::FORMAT), &fetch) }?)
            }
            Way::OnLanes => self.with_cache(request.ids.len(), |tables, notes| {
                shared.lanes.look_up(tables, notes, *request, (bytes, T::FORMAT))
            }),
            Way::InTurns { is_in_place } => {
                let (batch, mut tables) = (upload(&self.device, *request)?, self.tables());
                self.patch.iter().try_for_each(|patch| patch.write_for(&mut tables, *request, *is_in_place))?;
                let pooled = match is_in_place {
                    true => tables.pipeline.look_up_in_place::<T>(&batch, None, self.notes_for(batch.id_count())),
                    false => tables.lookup_as(&batch),
                };
                if pooled.is_err() {
                    // Its check may have been queued, and the next request would get that fault.
                    _ = tables.pipeline.wait_for_every_batch();
                }
                drop(tables);
                pooled?.read().map(|values| output.copy_from_slice(&values))
            }
            Way::Refused(error) => Err(error.clone()),
        }
    }

    pub fn has_lanes(&self) -> bool {
        matches!(self.way, Way::OnLanes)
    }

    #[cfg(feature = "binding")]
    pub fn look_up_on<T: Float>(
        &self,
        stream: &hotrow_backend::SideStream,
        is_captured: bool,
        batch: &Batch,
        output: &Tensor<T>,
    ) -> Result<()> {
        let (at_home, lanes) = (&self.at_home, &self.shared.lanes);
        ensure!(self.takes_turns().map(|_| self.has_lanes())?, InvalidInput, "these tables take no stream");
        let (features, ids) = (self.catalog.features.len(), batch.id_count());
        let inputs = batch.inputs(&self.device, &at_home.layout, features)?;
        let samples =
            batch.samples().shared().ok_or_else(|| error!(InvalidInput, "a reader's features share their samples"))?;
        let shape = self.shape_of_counts(samples, ids, batch.counts())?;
        let output = Tensor::result(&self.device, &shape, Some(output))?.storage.buffer.clone();
        let on_device = super::lanes::OnDevice { samples, id_count: ids, inputs, output, format: T::FORMAT };
        if is_captured {
            ensure!(self.patch.is_none(), InvalidInput, "a lookup cannot be captured while changes are being applied");
            return lanes.capture(stream, self.shared.cached.read().as_ref().unwrap_or(at_home), on_device);
        }
        self.with_cache(ids, |tables, notes| lanes.look_up_on(stream, tables, notes, on_device))
    }

    /// Runs a lookup of so many `ids` on a lane: through the cache, unless that is being changed.
    fn with_cache(
        &self,
        ids: usize,
        look_up: impl FnOnce(&Arc<Readable>, Option<Notes>) -> Result<Option<Fault>>,
    ) -> Result<()> {
        let cached = self.shared.cached.try_read();
        self.check(match cached.as_deref() {
            Some(Some(tables)) => look_up(tables, self.notes_for(ids)),
            Some(None) | None => look_up(&self.at_home, None),
        }?)
    }

    /// Reserves room in the notebook, and wakes the learner for its first rows.
    fn notes_for(&self, ids: usize) -> Option<Notes> {
        let notes = self.notebook.as_ref()?.reserve(ids)?;
        self.learner.iter().filter(|_| notes.range.start == 0).for_each(Learner::wake);
        Some(notes)
    }

    #[inline]
    pub fn check(&self, fault: Option<Fault>) -> Result<()> {
        fault.and_then(|fault| (self.describe)(&fault)).map_or(Ok(()), Err)
    }
}

fn upload(device: &Device, HostRequest { samples, ids, offsets, weights }: HostRequest<'_>) -> Result<Batch> {
    fn of_ids<I: Integer>(
        device: &Device,
        samples: usize,
        ids: &[I],
        offsets: Option<IntegersView<'_>>,
    ) -> Result<Batch> {
        let ids = &Tensor::vector(device, ids)?;
        Ok(match offsets {
            Some(IntegersView::Wide(offsets)) => Batch::new(samples, ids, &Tensor::vector(device, offsets)?),
            Some(IntegersView::Narrow(offsets)) => Batch::new(samples, ids, &Tensor::vector(device, offsets)?),
            None => Batch::one_hot(samples, ids),
        })
    }
    let batch = match ids {
        IntegersView::Wide(ids) => of_ids(device, samples, ids, offsets),
        IntegersView::Narrow(ids) => of_ids(device, samples, ids, offsets),
    }?;
    let Some(weights) = weights else { return Ok(batch) };
    Ok(batch.weights(&Tensor::vector(device, weights)?))
}
