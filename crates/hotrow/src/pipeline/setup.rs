//! Allocating a pipeline: the rows of device tables, the cache and its homes, and what kernels are told of the tables.

use std::sync::Arc;

use hotrow_backend::{
    Info, Launcher, Memory, RowOrder, Rows, Slots, Stream, host,
    kernel::{Group, InitRows, Layout},
    key_map::KeyMap,
    records::Progress,
};

use super::{Pipeline, Shapes, Sizer, Training, Workspaces, workspace};
use crate::{
    BadIds, CachePolicy, Device, MemoryUse, Placement, Pooling, Result,
    cache::{Cache, CacheShape, Home},
    fault::Source,
    home::{HostRows, Path, Store},
    keys::{self, Keys},
    memory::Allocator,
    tables::Catalog,
};

/// Buffers start with room for batches of this many ids, unless the rows are so wide that they would take more than
/// [`LEAST_ROOM_BYTES`]. Small batches of any size thus never make them grow.
const LEAST_ROOM_IDS: usize = 4096;
const LEAST_ROOM_BYTES: usize = 1 << 20;
/// Up to this many batches keep their rows pinned, or `batches_in_flight` if that is more. The oldest of any more are
/// parked, so that outputs that are kept by mistake do not make every later plan slower.
const MOST_PINNED_BATCHES: usize = 64;
/// About the most scratch space of a sort and an update for each id, beside the partial sums of long runs.
const SCRATCH_BYTES_AN_ID: usize = 40;

/// Choices that only tests make.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tuning {
    /// The path of host tables, if the device has it. By default it is the fastest.
    pub path: Option<Path>,
    /// How many overflow entries of each group are in device memory.
    pub near_overflow_rows: Option<u64>,
    /// Whether buffers start with no more room than `ids_per_batch` asks for, so that small batches make them grow.
    pub starts_empty: bool,
    /// The number of the first row, so that small tables can have row numbers of any size.
    pub row_shift: u64,
}

/// The builder's settings that bear on a pipeline, once they have been checked.
pub struct Setup {
    pub pooling: Pooling,
    pub bad_ids: BadIds,
    pub allows_padding: bool,
    pub ages_keys_when_idle: bool,
    pub padding_key: Option<hotrow_backend::Key>,
    pub training: Option<Training>,
    pub policy: CachePolicy,
    pub cache_bytes: u64,
    /// The ids of a usual batch, or 0 if they are not known.
    pub ids_per_batch: usize,
    pub batches_in_flight: usize,
    /// What the store takes.
    pub store_memory: MemoryUse,
    pub tuning: Tuning,
}

/// The rows of a set of tables, before they are given their initial weights.
struct Allocated {
    groups: Vec<Group>,
    cache: Option<Cache>,
    key_map: Option<KeyMap>,
    sizer: Sizer,
    /// All but the cache's area and the batches' workspaces.
    lasting_memory: MemoryUse,
}

impl Setup {
    pub(super) fn cache_shape(&self, info: &Info, catalog: &Catalog) -> Result<CacheShape> {
        CacheShape::new(info, catalog, self.cache_bytes, self.training.is_some(), self.tuning.path)
    }

    /// The catalog with its pools at their first size.
    fn with_first_pools(&self, catalog: &Catalog) -> Catalog {
        catalog.with_pools(&keys::first_capacities(catalog, self.ids_per_batch as u64, self.tuning.starts_empty))
    }

    /// The memory that does not follow the batches, with room for so many `waiting` keys. It allocates nothing.
    pub(super) fn lasting_memory(&self, launcher: &Launcher, catalog: &Catalog, waiting: u64) -> Result<MemoryUse> {
        Ok(self.allocate(&Allocator::dry(launcher), catalog, waiting)?.lasting_memory)
    }

    /// Allocates all the rows that kernels reach, and counts those of the host tables on the staged path.
    fn allocate(&self, allocator: &Allocator<'_>, catalog: &Catalog, waiting: u64) -> Result<Allocated> {
        let Tuning { near_overflow_rows, starts_empty, .. } = self.tuning;
        let widest = catalog.groups.iter().map(|group| group.format.bytes()).fold(1, usize::max);
        let least_ids = if starts_empty { 0 } else { LEAST_ROOM_IDS.min(LEAST_ROOM_BYTES / widest) };
        let sizer = Sizer::new(self.ids_per_batch.max(least_ids), self.batches_in_flight);
        let key_map =
            (!catalog.pools().is_empty()).then(|| keys::allocate(allocator, catalog, waiting, None)).transpose()?;
        let mut groups = Vec::new();
        for (number, shape) in catalog.groups.iter().enumerate() {
            let count = if shape.placement == Placement::Device { shape.row_count() } else { 0 };
            let main = allocator.rows(
                &catalog.describe_group(number),
                count,
                shape.format,
                RowOrder::Planar,
                Memory::Device,
            )?;
            let (tables, features, rows) = (shape.tables.clone(), shape.features.clone(), shape.rows.clone());
            let is_cached = shape.placement != Placement::Device;
            groups.push(Group { tables, features, rows, is_cached, slots: Slots::from(main) });
        }
        let shape = self.cache_shape(allocator.info(), catalog)?;
        for group in shape.groups.iter().filter(|group| group.path == Path::Staged && !catalog.is_on_disk(group.number))
        {
            allocator.note(MemoryUse::on_host((group.rows as usize).saturating_mul(4 * group.format.packed_pitch())));
        }
        let has_cache = !shape.groups.is_empty();
        let cache =
            has_cache.then(|| Cache::new(allocator, catalog, shape, self.policy, sizer.room(), near_overflow_rows));
        Ok(Allocated {
            groups,
            cache: cache.transpose()?,
            key_map,
            sizer,
            lasting_memory: allocator.used() + self.store_memory,
        })
    }

    /// What the tables will take while the batches are as the settings say. It allocates nothing.
    pub fn memory_needed(&self, launcher: &Launcher, catalog: &Catalog) -> Result<MemoryUse> {
        let Allocated { cache, lasting_memory, .. } =
            self.allocate(&Allocator::dry(launcher), &self.with_first_pools(catalog), 0)?;
        let widest = catalog.groups.iter().map(|group| group.format.width as usize).fold(0, usize::max);
        let bytes_an_id = workspace::BYTES_AN_ID * self.batches_in_flight + SCRATCH_BYTES_AN_ID + widest.div_ceil(12);
        let of_batches = MemoryUse::on_device(self.ids_per_batch * bytes_an_id);
        Ok(lasting_memory + cache.iter().map(Cache::area_memory).sum() + of_batches)
    }
}

impl Pipeline {
    /// Allocates the rows, and gives the ones in memory the initial weights of `seed`.
    pub fn new(
        device: &Device,
        catalog: &Catalog,
        store: Option<Store>,
        faults: Source,
        setup: Setup,
        seed: u64,
    ) -> Result<Self> {
        let launcher = device.launcher();
        device.0.buffers.empty();
        let catalog = &Arc::new(setup.with_first_pools(catalog));
        let Allocated { groups, mut cache, key_map, sizer, lasting_memory } =
            setup.allocate(&Allocator::new(launcher), catalog, 0)?;
        let tables_of = |group: usize| {
            let entries = catalog.entries[catalog.groups[group].tables.clone()].iter();
            entries.map(|entry| (entry.places.clone(), entry.table.initializer(seed)))
        };
        cache.iter_mut().try_for_each(|cache| {
            cache.house_staged_groups(|group| match store.as_ref().filter(|_| catalog.is_on_disk(group)) {
                Some(store) => Ok(HostRows::Disk(store.rows(group))),
                None => HostRows::in_memory(
                    catalog.groups[group].row_count(),
                    catalog.groups[group].format,
                    tables_of(group),
                )
                .map_err(|error| error.during(catalog.describe_group(group))),
            })
        })?;
        host::check_promised()?;
        for (number, group) in groups.iter().enumerate() {
            let rows: &Rows = match cache.as_ref().and_then(|cache| cache.home(number)) {
                None => &group.slots.main,
                Some(Home::Kernels(rows)) => rows,
                Some(Home::Workers(_)) => continue,
            };
            for (table, initializer) in tables_of(number) {
                launcher.run(Stream::Compute, InitRows { rows: rows.clone(), table, initializer })?;
            }
        }
        let mut pipeline = Self {
            layout: Arc::new(upload_layout(launcher, catalog, &setup)?),
            store,
            device: device.clone(),
            catalog: catalog.clone(),
            groups: groups.into(),
            cache,
            keys: key_map.map(|map| Keys::new(launcher, map)).transpose()?,
            training: setup.training,
            shapes: Shapes::new(catalog, setup.pooling),
            workspaces: Workspaces::new(setup.ids_per_batch, catalog.groups.len()),
            sizer,
            in_flight: Default::default(),
            in_place: None,
            is_cache_being_read: false,
            pending: Vec::new(),
            most_pinned: setup.batches_in_flight.max(MOST_PINNED_BATCHES),
            lasting_memory,
            faults,
            overruns: Default::default(),
            refusal: Default::default(),
            changes: None,
            is_served: false,
            setup,
        };
        pipeline.take_cache_slots();
        if pipeline.keys.is_some() {
            pipeline.census(true)?;
        }
        Ok(pipeline)
    }
}

fn upload_layout(launcher: &Launcher, catalog: &Catalog, setup: &Setup) -> Result<Layout> {
    Ok(Layout {
        tables: launcher.allocate_from("the list of tables", &catalog.table_entries())?,
        group_rows: launcher.allocate_from("the list of tables", &catalog.group_rows())?,
        groups: catalog.groups.len(),
        end_row: catalog.end_row,
        progress: launcher.allocate("the step counter", size_of::<Progress>(), Memory::Device)?,
        mean: setup.pooling == Pooling::Mean,
        sequence: setup.pooling == Pooling::None,
        skips_bad_ids: setup.bad_ids == BadIds::Skip,
        allows_padding: setup.allows_padding,
    })
}
