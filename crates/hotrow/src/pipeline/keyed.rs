//! The keyed tables' part in a step. All of it runs on the compute stream, in the order of the calls. Each method does
//! nothing if no table is keyed.

use std::sync::Arc;

use hotrow_backend::{
    Download, Stream,
    kernel::{BatchIndex, EvictKeys, FillKeys, Filling, FindKeys, HoldKeys, Located, NameRuns, SweepKeys, TrainKeys},
    key_map::KeyMap,
    records::{Fault, POOL_FULL},
};

use super::{Pipeline, Prefetched, Purpose};
use crate::{
    Result, error,
    keys::{Census, Keys, Needs, Plan},
};

impl Pipeline {
    pub fn keys(&self) -> Result<&Keys> {
        self.keys.as_ref().ok_or_else(|| error!(InvalidInput, "no table is keyed"))
    }

    /// The keys, to change them other than by a step. No batch's slots then count as filled, and the shortlist is void.
    pub fn keys_mut(&mut self) -> Result<&mut Keys> {
        let keys = self.keys.as_mut().ok_or_else(|| error!(InvalidInput, "no table is keyed"))?;
        (keys.filled, keys.has_shortlist) = (None, false);
        Ok(keys)
    }

    /// Gives the keys of a checked batch their rows. Unless it `takes_rows`, only admitted keys get one, and the batch must
    /// be pooled before any other work is queued.
    pub(super) fn find_keys(&mut self, index: &BatchIndex, takes_rows: bool) -> Result<()> {
        if self.keys.is_none() || index.ids == 0 {
            return Ok(());
        }
        if takes_rows {
            self.reserve_rows_for(index)?;
        }
        let (rows, slots, verdict) = (index.rows.clone(), index.slots.clone(), index.verdict.clone());
        let (map, padding) = (self.keys()?.map.clone(), self.setup.padding_key);
        self.run_find(FindKeys { map, rows, slots, verdict, ids: index.ids, takes_rows, padding })
    }

    /// A search that is only half queued would leave its claims in the index, so that ends the tables.
    pub fn run_find(&mut self, kernel: FindKeys) -> Result<()> {
        match self.launcher().run(Stream::Compute, kernel) {
            Err(cause) if cause.kind() == crate::ErrorKind::Device => self.guarded(|_| Err(cause)),
            queued => queued,
        }
    }

    /// Makes sure that every id of a batch could be a new key. It waits only if the pools may have to grow.
    fn reserve_rows_for(&mut self, index: &BatchIndex) -> Result<()> {
        let (ids, device) = (index.ids as u64, self.device.clone());
        let (launcher, plan) = (device.launcher(), Plan::new(&self.catalog, ids, self.setup.tuning.starts_empty));
        let Some(keys) = &mut self.keys else { return Ok(()) };
        let is_outgrown = keys.ledger.is_outgrown_by(ids, plan.spare_rows(ids));
        if keys.ledger.needs_reading(ids)
            && let Some(counters) = keys.reading.finish(launcher)?
        {
            self.note_pools(&counters, false)?;
        }
        if is_outgrown || !self.keys()?.ledger.has_room_for(ids, plan.comfortable_rows(ids)) {
            let rows = self.ids_of_pools(index)?;
            let needs = Needs { rows, ids, held_ids: self.in_flight.ids(), waiting: 0 };
            if !(self.keys()?.ledger.is_lean && self.has_free(&needs.rows)?) {
                self.make_room(&needs, plan)?;
            }
        }
        let Some(sweeps) = self.keys.as_mut().and_then(|keys| keys.ledger.spend(ids)) else { return Ok(()) };
        if sweeps {
            self.guarded(Self::sweep_keys)?;
        }
        self.guarded(|this| this.keys.iter_mut().try_for_each(|keys| keys.reading.start(launcher, &keys.map.counters)))
    }

    /// Waits, and returns how many of a checked batch's ids each pool has. The ledger is then current.
    fn ids_of_pools(&mut self, index: &BatchIndex) -> Result<Vec<u64>> {
        let (features, map) = (&index.shape.features, self.keys()?.map.clone());
        let mut counters = vec![0_u64; KeyMap::pool_counters(map.waiting_pool()) as usize];
        let mut ranges =
            vec![Download { buffer: &map.counters, offset: 0, into: bytemuck::cast_slice_mut(&mut counters) }];
        // A range costs about as much as some thousands of offsets do.
        let (mut starts, mut offsets) = (vec![0_u32; features.len() + 1], Vec::<u32>::new());
        let first_bags = features.iter().map(|feature| feature.first_bag as usize).chain([index.shape.bags]);
        if index.shape.bags < 4096 * features.len() {
            offsets = crate::heap::zeroed(index.shape.bags + 1)?;
            ranges.push(Download { buffer: &index.offsets, offset: 0, into: bytemuck::cast_slice_mut(&mut offsets) });
        } else {
            ranges.extend(first_bags.clone().zip(&mut starts).map(|(bag, start)| Download {
                buffer: &index.offsets,
                offset: bag * size_of::<u32>(),
                into: bytemuck::bytes_of_mut(start),
            }));
        }
        self.launcher().download(&mut ranges)?;
        if !offsets.is_empty() {
            starts = first_bags.map(|bag| offsets[bag]).collect();
        }
        let mut ids = vec![0; map.waiting_pool()];
        for (feature, [start, end]) in
            features.iter().zip(starts.array_windows()).filter(|(feature, _)| feature.is_keyed())
        {
            // Bad offsets can be anything, and give no key a row.
            let own = &mut ids[feature.group as usize - self.catalog.first_pool()];
            *own = (*own + u64::from(end.saturating_sub(*start))).min(index.ids as u64);
        }
        self.note_pools(&counters, true).map(|()| ids)
    }

    /// Whether each pool is known to have so many rows free.
    pub(super) fn has_free(&self, rows: &[u64]) -> Result<bool> {
        let ledger = &self.keys()?.ledger;
        Ok(rows.iter().enumerate().all(|(pool, &rows)| rows <= ledger.surely_free(pool)))
    }

    fn note_pools(&mut self, counters: &[u64], are_current: bool) -> Result<()> {
        if counters[0] != 0 {
            return Err(self.overruns.note(&Fault { kind: POOL_FULL, ..Fault::default() }));
        }
        self.keys.iter_mut().for_each(|keys| keys.ledger.note(counters, are_current));
        Ok(())
    }

    /// Queues a count of the keys, and a sweep.
    pub(super) fn sweep_keys(&mut self) -> Result<()> {
        let (launcher, map) = (self.launcher(), &self.keys()?.map);
        Census::take(launcher, map)?;
        for index in self.in_flight.shared_indices() {
            launcher.run(Stream::Compute, HoldKeys { map: map.clone(), index: index.clone() })?;
        }
        let counters = KeyMap::pool_counters(0) as usize..KeyMap::pool_counters(map.waiting_pool() + 1) as usize;
        launcher.upload(&map.counters, counters.start * size_of::<u64>(), &vec![0_u64; counters.len()])?;
        launcher.run(Stream::Compute, SweepKeys { map: map.clone() })
    }

    /// Waits, and returns the counts of keys. Every key that has expired is forgotten. If it `sweeps`, so are their rows.
    pub fn census(&mut self, sweeps: bool) -> Result<Census> {
        self.guarded(|this| if sweeps { this.sweep_keys() } else { Census::take(this.launcher(), &this.keys()?.map) })?;
        let census = Census::read(self.launcher(), &self.keys()?.map)?;
        self.note_pools(&census.of_pools, true).map(|()| census)
    }

    /// Writes what a pass must see into the slots of a batch's keys that are not admitted, unless that is still there.
    pub(super) fn fill_keys(&mut self, batch: &Prefetched) -> Result<()> {
        let is_stale = self.keys.as_ref().is_some_and(|keys| keys.filled != Some(batch.number()));
        if is_stale && batch.checked().takes_rows {
            let trains = batch.purpose() == Purpose::Train && self.training.is_some();
            self.fill_pools(&batch.checked().index, if trains { Filling::ForTraining } else { Filling::ForReading })?;
            self.keys.iter_mut().for_each(|keys| keys.filled = Some(batch.number()));
        }
        Ok(())
    }

    fn fill_pools(&self, index: &Arc<BatchIndex>, filling: Filling) -> Result<()> {
        let map = &self.keys()?.map;
        for (number, group) in self.groups.iter().enumerate().skip(self.catalog.first_pool()) {
            let admits = self.catalog.entries[group.tables.clone()]
                .iter()
                .any(|entry| entry.table.key_rules.admit_after.is_some());
            if admits || filling != Filling::Admitted {
                let (map, index, slots) = (map.clone(), index.clone(), group.slots.clone());
                self.launcher().run(Stream::Compute, FillKeys { map, index, group: number, slots, filling })?;
            }
        }
        Ok(())
    }

    /// A sorted batch as a backward pass takes it.
    pub(super) fn with_named_runs(&mut self, index: &Arc<BatchIndex>) -> Result<Located> {
        let (located, launcher) = (self.located(index), self.device.launcher());
        let Some(keys) = &mut self.keys else { return Ok(located) };
        let runs = keys.named_runs(launcher, index.ids)?;
        let (map, layout, index, named) = (keys.map.clone(), self.layout.clone(), index.clone(), runs.clone());
        launcher.run(Stream::Compute, NameRuns { map, layout, index, named }).map(|()| Located { runs, ..located })
    }

    /// Follows a batch's update: admits keys, notes that they were trained, and has the oldest leave a table that is too full.
    pub(super) fn train_keys(&mut self, index: &Arc<BatchIndex>, counts_idle: bool) -> Result<()> {
        let Some(keys) = &mut self.keys else { return Ok(()) };
        (keys.filled, keys.latest) = (None, keys.latest + 1);
        let (map, layout) = (keys.map.clone(), self.layout.clone());
        if index.may_have_rows() {
            self.fill_pools(index, Filling::Admitted)?;
        }
        self.launcher().run(Stream::Compute, TrainKeys { map, layout, index: index.clone(), counts_idle })?;
        self.evict_keys()?;
        self.keys.iter_mut().for_each(|keys| keys.has_shortlist |= keys.may_be_overfull());
        Ok(())
    }

    /// Has the oldest keys leave each table that is too full.
    pub fn evict_keys(&self) -> Result<()> {
        let (launcher, keys) = (self.launcher(), self.keys()?);
        if !keys.may_be_overfull() {
            return Ok(());
        }
        if !keys.has_shortlist {
            Census::take(launcher, &keys.map)?;
            launcher.upload(&keys.map.counters, keys.map.length_counter() as usize * size_of::<u64>(), &[0_u64])?;
        }
        // A key that is being written counts as trained by the next step.
        launcher.run(Stream::Compute, EvictKeys { map: keys.map.clone(), latest: keys.latest + 1 })
    }
}
