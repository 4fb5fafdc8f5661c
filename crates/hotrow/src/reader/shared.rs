//! A version's tables, as lookups, the learner and the writer of changes share them.

use std::sync::Arc;

use hotrow_backend::kernel::Readable;
use parking_lot::{Mutex, RwLock};

use super::lanes::Lanes;
use crate::{
    Result, Tables,
    io::{KeyPlaces, Staged},
};

/// Locks are taken in the order of the fields.
pub struct Shared {
    /// Whether lookups see a patch. Held while the cache learns, and while changes are written.
    pub is_patched: Mutex<bool>,
    /// The tables with their cache, for lanes. A request that cannot have them reads every row at home.
    pub cached: RwLock<Option<Arc<Readable>>>,
    pub tables: Mutex<Tables>,
    pub lanes: Arc<Lanes>,
}

/// The tables at one moment.
pub struct View {
    pub readable: Readable,
    pub steps: u64,
}

impl Shared {
    pub fn new(tables: Tables, lanes: &Arc<Lanes>) -> Self {
        Self { is_patched: Mutex::default(), cached: RwLock::default(), tables: tables.into(), lanes: lanes.clone() }
    }

    /// Has the cache learn from the notebook. Returns how many rows that had.
    pub fn learn(&self, has_lanes: bool) -> Result<usize> {
        // Under a patch the homes are being written, and its view of them and of the keys may be older than the tables'.
        let is_patched = self.is_patched.lock();
        if *is_patched {
            return Ok(0);
        }
        if !has_lanes {
            return self.tables.lock().pipeline.learn();
        }
        let mut cached = self.cached.write();
        // A graph may run at any time, so the cache that it reads must never change.
        if self.lanes.check_none_captured().is_err() {
            return Ok(0);
        }
        // If the plan fails, the cache may hold anything.
        *cached = None;
        self.lanes.settle()?;
        let pipeline = &mut self.tables.lock().pipeline;
        let rows = pipeline.learn()?;
        pipeline.settle()?;
        *cached = Some(Arc::new(pipeline.readable()?));
        Ok(rows)
    }

    /// Gives keyed tables room for changes. Unless requests `take_turns`, the tables go on with a map of keys of their own,
    /// and the view has the old one. Even if there was no room, the view must then be shown. The caller holds `is_patched`.
    pub fn make_room_for(&self, staged: &Staged, take_turns: bool) -> Result<(View, Result<KeyPlaces>)> {
        let must_copy = !take_turns && self.tables.lock().io().changes_keys(staged);
        if must_copy {
            // A pool that grows replaces a part of the cache.
            drop(self.cached.write().take());
            self.lanes.settle()?;
        }
        let tables = &mut *self.tables.lock();
        let before = View::of(tables)?;
        let copied = if must_copy { tables.pipeline.copy_key_map() } else { Ok(()) };
        let outcome = copied.and_then(|()| tables.io().make_room_for_changes(staged));
        Ok((if outcome.is_ok() { before } else { View::of(tables)? }, outcome))
    }
}

impl View {
    pub fn of(tables: &mut Tables) -> Result<Self> {
        tables.pipeline.settle()?;
        // Reading the steps also waits for the uploads before it, which lanes do not.
        Ok(Self { readable: tables.pipeline.readable()?, steps: tables.pipeline.steps()? })
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // A device that has failed runs nothing more.
        _ = self.lanes.settle();
    }
}
