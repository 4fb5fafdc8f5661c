//! One whole version of a reader's tables, and the way in which it answers requests.

use std::sync::Arc;

use hotrow_backend::{Place, kernel::Readable, records::Fault};
use hotrow_cpu::{HostRequest, IntegersView, Isa};
use hotrow_store::disk::DiskRows;
use parking_lot::{Mutex, MutexGuard, RwLock};

use super::{Feature, Request, lanes::Lanes, learner::Learner};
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
    shared: Arc<Shared>,
    catalog: Arc<Catalog>,
    device: Device,
    describe: Arc<Describe>,
    pub skipped: Skipped,
    pub steps: u64,
}

/// What lookups and the learner share.
struct Shared {
    tables: Mutex<Tables>,
    /// The tables with no cache.
    at_home: Arc<Readable>,
    way: Way,
    lanes: Arc<Lanes>,
    /// Nothing if there is no cache that learns from lookups in place.
    notebook: Option<Arc<Notebook>>,
}

enum Way {
    /// On the calling thread, with the store of each group that is on disk.
    OnHost { isa: Isa, stores: Vec<Option<DiskRows>> },
    /// On a stream of the request's own. The lock has the tables with their cache. The learner holds it while it changes
    /// the cache, and a request that cannot have it then reads every row at home.
    OnLanes(RwLock<Arc<Readable>>),
    /// Requests take turns to queue their kernels, and then each waits for its own. wgpu has one queue, and only a plan
    /// brings a disk's rows to a GPU.
    InTurns { is_in_place: bool },
    /// An edit has left the tables unable to work.
    Refused(Error),
}

impl Version {
    pub fn new(mut tables: Tables, lanes: &Arc<Lanes>) -> Result<Self> {
        let (catalog, device) = (tables.catalog.clone(), tables.pipeline.device().clone());
        let (describe, skipped) = (tables.pipeline.describer(), tables.skipped.clone());
        let at_home = Arc::new(Readable { directory: None, ..tables.pipeline.readable()? });
        let way = Way::Refused(error!(Device, "the reader has not started"));
        let shared = Arc::new(Shared { tables: tables.into(), at_home, way, lanes: lanes.clone(), notebook: None });
        let mut version = Self { learner: None, shared, catalog, device, describe, skipped, steps: 0 };
        version.edit(|_| Ok(())).map(|()| version)
    }

    pub fn edit<T>(&mut self, edit: impl FnOnce(&mut Tables) -> Result<T>) -> Result<T> {
        self.learner = None;
        let shared = Arc::get_mut(&mut self.shared).ok_or_else(|| error!(Device, "the learner has not ended"))?;
        shared.lanes.settle()?;
        shared.way = Way::Refused(error!(Device, "an edit of these tables panicked"));
        let (tables, catalog) = (shared.tables.get_mut(), &self.catalog);
        let outcome = edit(tables);
        // The program may have put other tables in their place.
        let is_same = Arc::ptr_eq(&tables.catalog, catalog);
        let started =
            if is_same { shared.choose_way() } else { Err(error!(InvalidInput, "an edit has replaced the tables")) };
        match started {
            Ok(steps) => self.steps = steps,
            Err(error) => {
                shared.way = Way::Refused(error.clone());
                return outcome.and(Err(error));
            }
        }
        if shared.notebook.is_some() {
            let ways = shared.tables.get_mut().pipeline.cache().map_or(0, |cache| cache.shape().ways());
            let shared = self.shared.clone();
            self.learner = Some(Learner::start(ways, move || shared.learn())?);
        }
        outcome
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
        let (tables, features) = (&self.shared.at_home, self.catalog.features.len());
        check_counts(&tables.layout, features, &samples.into(), ids, counts)?;
        let shape = tables.output(samples, ids);
        check_size(&shape.map(|length| length as u128), samples as u128 * features as u128).map(|()| shape)
    }

    /// The request must have passed [`Self::output_shape`], which `output` has.
    #[inline]
    pub fn look_up<T: Float>(&self, Request(request): &Request<'_>, output: &mut [T]) -> Result<()> {
        let (Shared { at_home, lanes, way, .. }, bytes) = (&*self.shared, bytemuck::cast_slice_mut(output));
        match way {
            Way::OnHost { isa, stores } => {
                let fetch = |group: usize, places: &[Place]| {
                    stores[group].as_ref().map_or(Ok(Vec::new()), |rows| rows.serve(places))
                };
                // SAFETY: tables with no optimizer change only in `edit`, which needs this version to itself. With no
                // training, a host table's rows never leave their own places.
                #[expect(unsafe_code, reason = "the CPU cannot check that nothing writes the rows")]
                self.check(unsafe { hotrow_cpu::look_up(*isa, at_home, *request, (bytes, T::FORMAT), &fetch) }?)
            }
            Way::OnLanes(cached) => {
                let cached = cached.try_read();
                let notes = cached.as_ref().and_then(|_| self.notes_for(request.ids.len()));
                self.check(lanes.look_up(cached.as_deref().unwrap_or(at_home), notes, *request, (bytes, T::FORMAT))?)
            }
            Way::InTurns { is_in_place } => {
                let (batch, mut tables) = (upload(&self.device, *request)?, self.tables());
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

    #[cfg(feature = "binding")]
    pub fn has_lanes(&self) -> bool {
        matches!(self.shared.way, Way::OnLanes(_))
    }

    #[cfg(feature = "binding")]
    pub fn look_up_on<T: Float>(
        &self,
        stream: &hotrow_backend::SideStream,
        is_captured: bool,
        batch: &Batch,
        output: &Tensor<T>,
    ) -> Result<()> {
        let Shared { at_home, lanes, way, .. } = &*self.shared;
        let cached = match way {
            Way::OnLanes(cached) => cached,
            Way::Refused(error) => return Err(error.clone()),
            Way::OnHost { .. } | Way::InTurns { .. } => {
                return Err(error!(InvalidInput, "these tables take no stream"));
            }
        };
        let (features, ids) = (self.catalog.features.len(), batch.id_count());
        let inputs = batch.inputs(&self.device, &at_home.layout, features)?;
        let samples =
            batch.samples().shared().ok_or_else(|| error!(InvalidInput, "a reader's features share their samples"))?;
        let shape = self.shape_of_counts(samples, ids, batch.counts())?;
        let output = Tensor::result(&self.device, &shape, Some(output))?.storage.buffer.clone();
        let on_device = super::lanes::OnDevice { samples, id_count: ids, inputs, output, format: T::FORMAT };
        if is_captured {
            return lanes.capture(stream, &cached.read(), on_device);
        }
        let cached = cached.try_read();
        let notes = cached.as_ref().and_then(|_| self.notes_for(ids));
        self.check(lanes.look_up_on(stream, cached.as_deref().unwrap_or(at_home), notes, on_device)?)
    }

    /// Reserves room in the notebook, and wakes the learner for its first rows.
    fn notes_for(&self, ids: usize) -> Option<hotrow_backend::kernel::Notes> {
        let notes = self.shared.notebook.as_ref()?.reserve(ids)?;
        self.learner.iter().filter(|_| notes.range.start == 0).for_each(Learner::wake);
        Some(notes)
    }

    #[inline]
    pub fn check(&self, fault: Option<Fault>) -> Result<()> {
        fault.and_then(|fault| (self.describe)(&fault)).map_or(Ok(()), Err)
    }

    #[cfg(feature = "internals")]
    pub fn learn(&self) -> Result<usize> {
        self.shared.learn()
    }
}

impl Shared {
    /// Looks at the tables as they now are, and returns their count of steps.
    fn choose_way(&mut self) -> Result<u64> {
        let pipeline = &mut self.tables.get_mut().pipeline;
        pipeline.settle()?;
        let (readable, backend) = (pipeline.readable()?, pipeline.device().backend());
        self.at_home = Arc::new(Readable { directory: None, ..readable.clone() });
        self.notebook = pipeline.notebook()?;
        let groups = || readable.groups.iter().zip(&readable.homes).enumerate();
        let is_on_disk = |group: usize| pipeline.catalog().is_on_disk(group);
        let is_in_memory = |(_, (group, home)): (usize, (&hotrow_backend::kernel::Group, &hotrow_backend::Rows))| {
            !group.is_cached
                || !home.pages.is_empty() && (backend != BackendKind::Cpu || home.count() < u32::MAX.into())
        };
        self.way = match backend {
            BackendKind::Cpu if groups().all(|group| is_on_disk(group.0) || is_in_memory(group)) => {
                let store_of = |group| pipeline.store().filter(|_| is_on_disk(group)).map(|store| store.rows(group));
                Way::OnHost { isa: Isa::best(), stores: (0..readable.groups.len()).map(store_of).collect() }
            }
            BackendKind::Cuda | BackendKind::Hip if groups().all(is_in_memory) => {
                Way::OnLanes(if self.notebook.is_some() { Arc::new(readable) } else { self.at_home.clone() }.into())
            }
            BackendKind::Cpu | BackendKind::Cuda | BackendKind::Hip | BackendKind::Wgpu => {
                Way::InTurns { is_in_place: pipeline.cache().is_none() || pipeline.reads_misses_at_home() }
            }
        };
        // It also waits for the uploads above, which lanes do not.
        pipeline.steps()
    }

    /// Has the cache learn from the notebook. Returns how many rows that had.
    fn learn(&self) -> Result<usize> {
        let Way::OnLanes(cached) = &self.way else { return self.tables.lock().pipeline.learn() };
        let mut cached = cached.write();
        // A graph may run at any time, so the cache that it reads must never change.
        if self.lanes.check_none_captured().is_err() {
            return Ok(0);
        }
        // If the plan fails, the cache may hold anything.
        *cached = self.at_home.clone();
        self.lanes.settle()?;
        let pipeline = &mut self.tables.lock().pipeline;
        let rows = pipeline.learn()?;
        pipeline.settle()?;
        *cached = Arc::new(pipeline.readable()?);
        Ok(rows)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // A device that has failed runs nothing more.
        _ = self.lanes.settle();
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
