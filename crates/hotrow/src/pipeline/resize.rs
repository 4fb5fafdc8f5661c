//! Giving the buffers the size that `room.rs` asks for, and what happens when there is no memory for that.

use hotrow_backend::kernel::BatchIndex;

use super::{Pipeline, Room};
use crate::{
    ErrorKind, Result,
    cache::{Area, Cache, warn_of_no_near_entries},
};

impl Pipeline {
    /// Resizes the buffers if a batch calls for that, and then runs `plan`. If there is a cache, the batch must be
    /// sorted, with the plan stream behind all compute work so far. If memory is lacking, the cache stays as it was.
    pub(super) fn with_room_for(
        &mut self,
        index: &BatchIndex,
        plan: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let surplus = (self.in_flight.pinned.len() + 1).saturating_sub(self.most_pinned);
        self.guarded(|this| this.park_oldest(surplus))?;
        let pinned_ids = self.cache.as_ref().map_or(0, |cache| cache.demand.pinned_ids);
        let need = Room { ids: index.ids.max(self.in_flight.most_pinned_ids()), held_ids: pinned_ids + index.ids };
        let Some(room) = self.sizer.wanted(need) else { return self.guarded(plan) };
        let is_smaller = self.sizer.room().holds(need);
        if !self.resize_area(room, index, is_smaller)? {
            return self.guarded(plan);
        }
        self.sizer.set(room);
        self.guarded(plan)?;
        if is_smaller {
            self.free_spare_buffers();
        }
        Ok(())
    }

    /// Notes a batch of so many ids, and frees the spare buffers if those have long been too large. With a cache, only plans
    /// count.
    pub(super) fn shrink_without_cache(&mut self, ids: usize) {
        let need = Room { ids, held_ids: ids };
        if let Some(room) = self.cache.is_none().then(|| self.sizer.wanted(need)).flatten() {
            if self.sizer.room().holds(need) {
                self.free_spare_buffers();
            }
            self.sizer.set(room);
        }
    }

    /// Gives the cache an area with `room` for batches like `index`. Returns false if there is no memory for a smaller
    /// one beside the present one, which then stays.
    fn resize_area(&mut self, room: Room, index: &BatchIndex, is_smaller: bool) -> Result<bool> {
        let whole = |this: &Self| {
            let allocate =
                |cache: &Cache| this.await_plans().and_then(|()| cache.area_for(this.launcher(), room, index));
            this.cache.as_ref().map(allocate).transpose()
        };
        let take = |this: &mut Self, area: Option<Area>| {
            this.guarded(|this| area.map_or(Ok(()), |area| this.replace_area(area)))
        };
        match whole(self) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory && is_smaller => return Ok(false),
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {}
            area => return take(self, area?).map(|()| true),
        }
        // The whole area may fit once the old one is gone, so a lean one takes its place meanwhile.
        self.free_spare_buffers();
        take(self, self.cache.as_ref().map(|cache| cache.area_without_near(self.launcher(), room)).transpose()?)?;
        match whole(self) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => warn_of_no_near_entries(&error),
            area => take(self, area?)?,
        }
        Ok(true)
    }

    /// Frees the buffers that are kept only to be used again.
    pub(super) fn free_spare_buffers(&mut self) {
        self.workspaces.retire_all();
        self.launcher().free_scratch();
        self.device.0.buffers.empty();
    }
}
