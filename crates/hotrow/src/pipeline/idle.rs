//! Bringing the pipeline to rest between steps, so that rows can be read, written, saved or flushed.

use hotrow_backend::{
    Place,
    records::{DIRTY, DISPLACED},
};

use super::Pipeline;
use crate::{CacheStats, Result, ensure};

impl Pipeline {
    /// Finishes all queued work, so that the newest copy of every row is in its slot if it has one, and else at home.
    pub fn settle(&mut self) -> Result<()> {
        self.guarded(Self::catch_up)?;
        self.wait_and_check_cache()?;
        self.store.iter().try_for_each(|store| store.check_poison())?;
        self.fetch_again()
    }

    /// Sends every dirty row home, and waits. It stops with an error at a disk that is failing, for which the rows
    /// would pile up in memory. The pipeline must have settled.
    pub fn drain(&mut self) -> Result<()> {
        self.check_store()?;
        // `check_store` returns the failure that stopped the writes, unless the disk has just recovered.
        while !self.guarded(|this| this.clean_cache(DIRTY | DISPLACED, true))? {
            self.check_store()?;
        }
        self.wait_and_check_cache()
    }

    /// Sends every dirty row home, and waits, even if the disk is full: the store then keeps them in host memory.
    /// The pipeline must have settled.
    pub fn drain_despite_failure(&mut self) -> Result<()> {
        self.guarded(|this| this.clean_cache(DIRTY | DISPLACED, false))?;
        self.wait_and_check_cache()
    }

    /// Waits for all queued work, and fails if any of it overran the cache, so that no row is then read or committed.
    fn wait_and_check_cache(&self) -> Result<()> {
        self.launcher().wait_for_faults()?;
        self.overruns.check()
    }

    /// Queues the write-back of the rows whose state has one of the `wanted` bits. Returns false if it
    /// `stops_at_failure`, and did.
    fn clean_cache(&mut self, wanted: u32, stops_at_failure: bool) -> Result<bool> {
        let Some(mut mover) = self.mover() else { return Ok(true) };
        for sweep in mover.cache.sweeps(true) {
            if stops_at_failure && mover.cache.has_disk() {
                mover.launcher.wait_idle()?;
                if mover.cache.is_disk_failing() {
                    return Ok(false);
                }
            }
            mover.clean(sweep, wanted)?;
            // One submit for a whole cache could outlast a driver's watchdog.
            mover.launcher.submit()?;
        }
        mover.cache.demand.note_clean();
        Ok(true)
    }

    /// Empties the cache, and loses any change to a row in it. The pipeline must have settled, with no batch alive.
    pub fn forget_cached_rows(&mut self) -> Result<()> {
        self.guarded(|this| {
            // The pending gradient outlives the rows, and fetches them again for its update.
            if !this.in_flight.pinned.is_empty() {
                this.park_oldest(this.in_flight.pinned.len())?;
                this.wait_and_check_cache()?;
            }
            // A displaced row has no copy at home at all.
            if this.cache().is_some_and(|cache| cache.shape().mapped_rows > 0) {
                this.clean_cache(DISPLACED, false)?;
                this.wait_and_check_cache()?;
            }
            this.cache.iter_mut().try_for_each(|cache| cache.forget(this.device.launcher()))?;
            this.launcher().wait_idle()
        })
    }

    /// Waits, and returns one `part` of a group's cached rows, each with its count of uses. Nothing past the last part.
    pub fn cached_places(&mut self, group: usize, part: u32) -> Result<Option<Vec<(Place, u32)>>> {
        self.settle()?;
        self.cache.as_ref().map_or(Ok(None), |cache| cache.places(self.launcher(), group, part))
    }

    /// Waits, and sets the cache's statistics to zero.
    pub fn restart_cache_stats(&mut self) -> Result<()> {
        self.settle()?;
        self.cache.iter().try_for_each(|cache| CacheStats::restart(self.launcher(), cache, &self.catalog))
    }

    pub fn has_pending_gradient(&self) -> bool {
        !self.pending.is_empty()
    }

    pub fn check_none_alive(&self) -> Result<()> {
        let alive = self.in_flight.alive() - self.pending.len();
        ensure!(alive == 0, InvalidInput, "{alive} prefetched batches are alive; finish or drop them first");
        Ok(())
    }
}
