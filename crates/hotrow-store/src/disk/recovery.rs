//! Recovers from a failed write or a damaged block, by opening a new engine on the old one's files.

use std::sync::atomic::Ordering::Relaxed;

use hotrow_backend::{Result, error};

use super::{DiskStore, Open, tree::Tree};

impl DiskStore {
    /// Fails if the store is poisoned, or with a write failure that is not yet reported. If that has been reported,
    /// this tries to recover from it.
    pub fn check(&mut self) -> Result<()> {
        self.shared.poison.check()?;
        let Err(failure) = self.shared.with(|open| open.engine.write_failure().map_or(Ok(()), Err)) else {
            return Ok(());
        };
        // Damage is repaired without an error here. Only a read of a lost row reports it.
        if self.has_met_damage() || self.has_reported_failure.swap(true, Relaxed) {
            self.reopen()
        } else {
            Err(failure)
        }
    }

    /// Runs `work`, which writes to the engine, unless a write has already failed. Notes if it reports a failure.
    pub(super) fn write(&mut self, work: impl Fn(&Open) -> Result<()>) -> Result<()> {
        self.shared.poison.check()?;
        self.despite_damage(|open| {
            let done = open.engine.write_failure().map_or_else(|| work(open), Err);
            self.has_reported_failure.store(done.is_err() && open.engine.write_failure().is_some(), Relaxed);
            done
        })
    }

    /// Runs `work`. If a damaged block stops it, repairs the files and runs it again.
    pub(super) fn despite_damage(&self, mut work: impl FnMut(&Open) -> Result<()>) -> Result<()> {
        match self.shared.with(&mut work) {
            Err(_) if self.has_met_damage() => self.reopen().and_then(|()| self.shared.with(work)),
            outcome => outcome,
        }
    }

    fn has_met_damage(&self) -> bool {
        self.shared.with(|open| Ok(open.engine.damage().needs_repair())).unwrap_or(false)
    }

    /// Opens a new engine on the old one's files, in a folder of its own so that a failure changes nothing.
    fn reopen(&self) -> Result<()> {
        self.shared.with_mut(|open| {
            let mut copy = None;
            open.engine
                .freeze(&mut |files| open.folder()?.copy(open.scratch()?, files).map(|made| copy = Some(made)))?;
            let scratch = copy.ok_or_else(|| error!(Io, "its engine listed no files"))?;
            if open.engine.damage().needs_repair() {
                tracing::warn!("the store at {} has a damaged block; see `lost_rows`", self.shared.path.display());
                Tree::repair(scratch.path(), self.tuning.buffer_bytes() as u64)?;
            }
            // The old engine must stop before its folder goes.
            open.engine = self.tuning.open_engine(scratch.path())?;
            open.scratch = Some(scratch);
            Ok(())
        })?;
        self.has_reported_failure.store(false, Relaxed);
        Ok(())
    }
}
