//! Applying change files to a reader while it answers requests. `patch.rs` says how each of those sees one whole version.

use std::{path::Path, sync::Arc};

use hotrow_store::{
    Progress,
    checkpoint::{ChangeFiles, piece_rows},
};
use parking_lot::MutexGuard;

use super::{Reader, patch::HostPatch, shared::View};
use crate::{Result, io::LongCalls};

/// Where requests take turns, the changes take one for this many bytes of rows.
const BYTES_A_TURN: usize = 128 << 10;

impl Reader {
    /// Applies the next [change file](crate::Tables::save_changes), or a folder in which the ranks of a sharded model have
    /// saved theirs. Lookups go on meanwhile, each sees all of the changes or none, and the cache keeps its rows. The changed
    /// rows take memory until it returns, and so does a copy of the map of keys.
    ///
    /// # Errors
    /// If the file is damaged, is not the next of this run, or does not fit the tables. If an [edit](Self::edit) has written
    /// rows, or there is no room. The reader is then as it was.
    pub fn load_changes(&self, path: impl AsRef<Path>) -> Result<()> {
        let _turn = self.source.lock();
        self.apply_file(path.as_ref())
    }

    /// Applies, in order, all the change files in `folder` that are next for this reader, and returns how many there were. It
    /// looks at the files whose names end in `.safetensors`, and at the folders of sharded models. It leaves those of other runs.
    ///
    /// # Errors
    /// As for [`Self::load_changes`], or if a file cannot be read, two are next, or the sequence has a gap. The files before
    /// that one have then been applied.
    pub fn catch_up(&self, folder: impl AsRef<Path>) -> Result<usize> {
        let (_turn, mut files, mut count) = (self.source.lock(), ChangeFiles::default(), 0);
        files.add_folder(folder.as_ref())?;
        let position = || self.version().tables().pipeline.changes.as_ref().map(|changes| changes.position);
        while let Some(path) = self.finish_patch().and_then(|()| files.take_next(position()))? {
            self.apply_file(&path)?;
            count += 1;
        }
        Ok(count)
    }

    fn apply_file(&self, path: &Path) -> Result<()> {
        let progress = Arc::new(Progress::start(format!("loading changes from {}", path.display())));
        let long_calls = self.version().tables().long_calls.reporting_to(progress.clone());
        let applied = self.apply(path, &long_calls).map(|bytes| progress.finish(bytes));
        applied.map_err(|error| error.during(format_args!("cannot load changes from {}", path.display())))
    }

    /// Returns the bytes of the file.
    fn apply(&self, path: &Path, long_calls: &LongCalls) -> Result<u64> {
        self.lanes.check_none_captured()?;
        self.finish_patch()?;
        let (shared, takes_turns) = (self.version().shared.clone(), self.version().takes_turns()?);
        let catalog = shared.tables.lock().catalog.clone();
        let target = shared.tables.lock().io().change_target()?;
        let patch = Arc::new(HostPatch::new(target.read(path, long_calls)?, &catalog)?);
        let on_device = (!takes_turns).then(|| patch.upload(self.device.launcher(), &catalog)).transpose()?;

        let learning = shared.learning.lock();
        let (view, made_room) = shared.make_room_for(&patch.staged, takes_turns)?;
        let mut version = self.version_mut();
        let ready =
            made_room.and_then(|()| self.lanes.check_none_captured()).and_then(|()| long_calls.check_interrupt());
        let older = version.show(view, ready.is_ok().then(|| (patch.clone(), on_device)));
        drop((version, older, learning));
        ready?;
        if let Err(error) = self.finish_patch() {
            tracing::warn!(
                "the changes are served from memory, and the next call will try again to write them: {error}"
            );
        }
        Ok(patch.staged.bytes)
    }

    /// Writes the changes that lookups already see into the tables, if there are any. The caller must hold the turn.
    pub(super) fn finish_patch(&self) -> Result<()> {
        let Some(patch) = self.version().patch.clone() else { return Ok(()) };
        let (shared, takes_turns) = (self.version().shared.clone(), self.version().takes_turns()?);
        let _learning = shared.learning.lock();
        // Lookups that started before the patch may still be reading the rows.
        self.lanes.settle()?;
        let (mut tables, mut piece) = (shared.tables.lock(), None);
        let catalog = tables.catalog.clone();
        for table in &patch.staged.tables {
            let each = if takes_turns { BYTES_A_TURN.div_ceil(table.format.bytes()) } else { piece_rows(table.format) };
            for (ids, are_removed) in [(&table.removed, true), (&table.ids, false)] {
                for part in (0..ids.len()).step_by(each).map(|first| first..ids.len().min(first + each)) {
                    tables.io().uninterrupted(|io| match are_removed {
                        true => io.remove_keys(table, part.clone()),
                        false => io.write_staged(table, part.clone(), &mut piece),
                    })?;
                    takes_turns.then(|| patch.note_written(&catalog, &table.name, &ids[part])).transpose()?;
                    MutexGuard::bump(&mut tables);
                }
            }
        }
        tables.io().end_changes(&patch.staged)?;
        let view = View::of(&mut tables)?;
        drop(tables);
        let older = self.version_mut().show(view, None);
        drop(older);
        self.lanes.settle()
    }
}
