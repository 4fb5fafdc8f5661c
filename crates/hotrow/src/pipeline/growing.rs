//! Giving the pools of keyed tables more rows. A pool's rows keep their places and slots, but those of later pools get new
//! numbers, which the batches in flight must learn.

use std::sync::Arc;

use bytemuck::Pod;
use hotrow_backend::{
    Buffer, Download, Launcher, Memory, Row, RowOrder, Rows, Slots, Stream,
    kernel::{BatchIndex, CopyBytes, Layout},
    key_map::KeyMap,
    records::Run,
};

use super::Pipeline;
use crate::{
    Error, ErrorKind, Placement, Result,
    cache::Grown,
    heap,
    keys::{self, Needs, Plan},
    memory::{Allocator, copy_rows},
    tables::Catalog,
};

/// All that larger pools need, allocated but not yet in use.
struct Larger {
    catalog: Arc<Catalog>,
    map: KeyMap,
    layout: Layout,
    /// The new rows of the device pools that grow, by group.
    rows: Vec<(usize, Rows)>,
    /// Nothing if no cached pool changes.
    cache: Option<Grown>,
    /// Room for one batch's runs, in which its rows are renumbered.
    numbers: Vec<Run>,
}

impl Pipeline {
    /// Makes sure that the host can give each pool so many more keys with `rows`, and the map so many `waiting` ones. The
    /// pipeline must have settled.
    pub fn reserve_keys(&mut self, rows: Vec<u64>, waiting: u64) -> Result<()> {
        if waiting == 0 && self.has_free(&rows)? {
            return Ok(());
        }
        self.make_room(
            &Needs { rows, ids: 0, held_ids: self.in_flight.ids(), waiting },
            Plan::new(&self.catalog, 0, true),
        )
    }

    /// Waits, sweeps, and grows the pools that are still short of room. If there is no memory, nothing is lost.
    pub(super) fn make_room(&mut self, needs: &Needs, plan: Plan) -> Result<()> {
        let census = self.census(true)?;
        let keys = self.keys()?;
        let [roomy, frugal, least] = plan.tries(&self.catalog, &keys.map, &census, &keys.ledger, needs);
        let mut outcome = self.grow_pools(&roomy);
        let is_lean = !plan.is_roomy || outcome.is_err();
        for capacities in [frugal, least] {
            if outcome.as_ref().is_err_and(is_lack_of_room) {
                self.free_spare_buffers();
                outcome = self.grow_pools(&capacities);
            }
        }
        let ledger = &mut self.keys_mut()?.ledger;
        ledger.is_lean = is_lean || ledger.least_free() < plan.comfortable_rows(needs.ids);
        outcome.map_err(|error| {
            error.during(
                "the keyed tables have no room for more keys; growing copies them, which `expected_keys` avoids",
            )
        })
    }

    /// Makes sure that each pool has so many places, that of the waiting keys last, and more if there is memory. Without
    /// more, the first new key would make it grow.
    pub fn grow_pools_to_hold(&mut self, places: &[u64]) -> Result<()> {
        let pools = self.keys()?.map.pools.clone();
        let roomy = pools
            .array_windows()
            .zip(places)
            .map(|([first, end], &places)| if places > u64::from(end - first) { places + places / 4 } else { 0 });
        match self.grow_pools(&Vec::from_iter(roomy)) {
            Err(error) if is_lack_of_room(&error) => self.grow_pools(places),
            outcome => outcome,
        }
    }

    /// Gives the pools at least these capacities, that of the waiting keys last. The map is then swept, if it has changed.
    fn grow_pools(&mut self, capacities: &[u64]) -> Result<()> {
        let present = self.keys()?.map.pools.array_windows().map(|[first, end]| u64::from(end - first));
        if present.clone().zip(capacities).all(|(present, &wanted)| present >= wanted) {
            return Ok(());
        }
        let capacities = Vec::from_iter(present.zip(capacities).map(|(present, &wanted)| present.max(wanted)));
        let larger = self.allocate_larger(&capacities)?;
        self.guarded(|this| this.take_larger(larger))?;
        self.census(true).map(drop)
    }

    /// Goes on with a copy of the map of keys, so that lookups which have the present one never see it change.
    pub fn copy_key_map(&mut self) -> Result<()> {
        let (launcher, old) = (self.launcher(), &self.keys()?.map);
        let capacities = Vec::from_iter(old.pools.array_windows().map(|[first, end]| u64::from(end - first)));
        let (mut same, from, bytes) = (self.allocate_larger(&capacities)?, old.clock.clone(), old.clock.bytes());
        same.map.clock = launcher.allocate("the map of keys", bytes, Memory::Device)?;
        launcher.run(
            Stream::Compute,
            CopyBytes { from, from_offset: 0, to: same.map.clock.clone(), to_offset: 0, bytes },
        )?;
        self.guarded(|this| this.take_larger(same))?;
        self.census(true).map(drop)
    }

    fn allocate_larger(&self, capacities: &[u64]) -> Result<Larger> {
        let (launcher, (&waiting, of_pools)) = (self.launcher(), capacities.split_last().unwrap_or((&0, &[])));
        let (allocator, catalog) = (Allocator::new(launcher), Arc::new(self.catalog.with_pools(of_pools)));
        let map = keys::allocate(&allocator, &catalog, waiting, Some(&self.keys()?.map))?;
        let changed =
            (0..catalog.groups.len()).filter(|&group| catalog.groups[group].rows != self.catalog.groups[group].rows);
        let (on_device, cached): (Vec<_>, Vec<_>) =
            changed.partition(|&group| catalog.groups[group].placement == Placement::Device);
        let mut rows = Vec::new();
        for group in on_device {
            let (what, shape) = (catalog.describe_group(group), &catalog.groups[group]);
            if shape.row_count() > self.catalog.groups[group].row_count() {
                rows.push((
                    group,
                    allocator.rows(&what, shape.row_count(), shape.format, RowOrder::Planar, Memory::Device)?,
                ));
            }
        }
        // The cache knows where every group starts, cached or not.
        let cache = self.cache.as_ref().filter(|_| !cached.is_empty() || catalog.end_row != self.catalog.end_row);
        let cache =
            cache.map(|cache| cache.grown(launcher, &catalog, self.setup.cache_shape(launcher.info(), &catalog)?));
        let (tables, progress) = (self.layout.tables.clone(), self.layout.progress.clone());
        let group_rows = launcher.allocate_from("the list of tables", &catalog.group_rows())?;
        let layout = Layout { tables, progress, group_rows, end_row: catalog.end_row, ..*self.layout };
        let numbers = heap::zeroed(self.in_flight.indices().map(|index| index.ids + 1).fold(0, usize::max))?;
        let larger = Larger { map, layout, rows, cache: cache.transpose()?, catalog, numbers };
        hotrow_backend::host::check_promised().map(|()| larger)
    }

    fn take_larger(&mut self, Larger { catalog, map, layout, rows, cache, mut numbers }: Larger) -> Result<()> {
        let parked = if cache.is_some() { self.leave_area()? } else { Default::default() };
        let (device, old) = (self.device.clone(), std::mem::replace(&mut self.catalog, catalog.clone()));
        let launcher = device.launcher();
        launcher.wait_idle()?;
        keys::copy_records(launcher, &self.keys()?.map, &map)?;
        self.lasting_memory =
            self.setup.lasting_memory(launcher, &catalog, (map.record_count() - map.rows()).into())?;
        (self.keys_mut()?.map, self.layout) = (Arc::new(map), Arc::new(layout));
        let groups = Arc::make_mut(&mut self.groups);
        groups.iter_mut().zip(&catalog.groups).for_each(|(group, shape)| group.rows = shape.rows.clone());
        for (group, rows) in rows {
            copy_rows(launcher, &groups[group].slots.main, &rows, RowOrder::Planar)?;
            groups[group].slots = Slots::from(rows);
        }
        if let Some((cache, grown)) = self.cache.as_mut().zip(cache) {
            cache.take_grown(launcher, &catalog, grown)?;
        }
        if old.end_row != catalog.end_row {
            self.in_flight.indices().try_for_each(|index| renumber(launcher, index, &old, &catalog, &mut numbers))?;
        }
        launcher.wait_idle()?;
        self.enter_area(parked)
    }
}

fn is_lack_of_room(error: &Error) -> bool {
    [ErrorKind::OutOfMemory, ErrorKind::Limit].contains(&error.kind())
}

/// Gives a batch's rows, and those of its runs if it has any yet, the numbers that they have in the `new` catalog.
fn renumber(launcher: &Launcher, index: &BatchIndex, old: &Catalog, new: &Catalog, room: &mut [Run]) -> Result<()> {
    fn edit<T: Pod>(launcher: &Launcher, buffer: &Buffer, values: &mut [T], change: impl Fn(&mut T)) -> Result<()> {
        launcher.download(&mut [Download { buffer, offset: 0, into: bytemuck::cast_slice_mut(values) }])?;
        values.iter_mut().for_each(change);
        launcher.upload(buffer, 0, values)
    }
    let (before, after) = (old.group_rows(), new.group_rows());
    let renumber = |row: &mut Row| {
        if (before[0]..=old.end_row).contains(row) {
            let group = before.partition_point(|first| first <= row) - 1;
            *row = after[group] + (*row - before[group]);
        }
    };
    edit(launcher, &index.rows, &mut bytemuck::cast_slice_mut(room)[..index.ids], renumber)?;
    edit(launcher, &index.runs, &mut room[..=index.ids], |run| renumber(&mut run.row))
}
