//! Applying change files to a reader while it answers requests. `patch.rs` says how each of those sees one whole version.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use hotrow_store::{Position, Progress, checkpoint::ChangeFiles};
use parking_lot::MutexGuard;

use super::{Reader, opening::Served, patch::HostPatch, shared::View};
use crate::{
    Result, Tables,
    io::{LongCalls, Pieces, Staged, Target},
};

/// Where requests take turns, the changes take one for this many bytes of rows, and wait for the device once in so many.
const BYTES_A_TURN: usize = 64 << 10;
const TURNS_A_WAIT: usize = 128;
/// Files are applied together until they have this many bytes, since each application copies the map of keys.
const BYTES_TOGETHER: u64 = 64 << 20;
/// A reader remembers at least this many of the positions that it has passed.
const PASSED_POSITIONS: usize = 1 << 14;

impl Reader {
    /// Applies the next [change file](crate::Tables::save_changes), or a folder in which the ranks of a sharded model have
    /// saved theirs. Lookups go on meanwhile, each sees all of the changes or none, and the cache keeps its rows. The changed
    /// rows take memory until it returns, and so does a copy of the map of keys.
    ///
    /// # Errors
    /// If the file is damaged, is not the next of this run, or does not fit the tables. If an [edit](Self::edit) has written
    /// rows, or there is no room. The reader is then as it was.
    pub fn load_changes(&self, path: impl AsRef<Path>) -> Result<()> {
        let (_turn, path) = (self.source.lock(), path.as_ref());
        self.finish_patch()?;
        self.apply_files(path.into(), &mut |_| None).map(drop)
    }

    /// Applies, in order, all the change files in `folder` that are next for this reader, and returns how many there were. If
    /// the folder then has later ones, which need another checkpoint, it [refreshes](Self::refresh) and goes on. It looks at
    /// the files whose names end in `.safetensors`, and at the folders of sharded models.
    ///
    /// # Errors
    /// As for [`Self::load_changes`], or if the reader is still behind: a file cannot be read, is missing, or needs a checkpoint
    /// that is not at the reader's path. The files before that one have then been applied.
    pub fn catch_up(&self, folder: impl AsRef<Path>) -> Result<usize> {
        let (mut source, mut files, mut count) = (self.source.lock(), ChangeFiles::default(), 0);
        files.add_folder(folder.as_ref())?;
        loop {
            while let Some(first) = self.finish_patch().map(|()| files.take_next(self.served().position))? {
                count += self.apply_files(first, &mut |position| files.take_next(position))?;
            }
            let Served { position, steps, passed } = self.served();
            let level = files.check_is_level(position, steps, &passed);
            // Rows can be written with no step, so a run that has taken as many may still be the newer one.
            if level.is_ok() && !files.has_another_run(position, steps) {
                return Ok(count);
            }
            match (source.as_mut().map_or(Ok(false), |source| self.refresh_from(source)), level) {
                (Ok(true), _) => {}
                (Err(cause), Err(behind)) => return Err(behind.followed_by(cause)),
                (refreshed, level) => return refreshed.and(level).map(|()| count),
            }
        }
    }

    pub(super) fn served(&self) -> Served {
        let version = self.version.read();
        let position = version.tables().pipeline.changes.as_ref().map(|changes| changes.position);
        Served { position, steps: version.steps, passed: version.passed.clone() }
    }

    /// Applies the file at `path` together with some that `next` says follow it, and returns how many files that makes. If a
    /// later one cannot be read, it applies the earlier ones before it fails.
    fn apply_files(
        &self,
        mut path: PathBuf,
        next: &mut dyn FnMut(Option<Position>) -> Option<PathBuf>,
    ) -> Result<usize> {
        let named = |path: &Path| format!("cannot load changes from {}", path.display());
        let (progress, first) =
            (Arc::new(Progress::start(format!("loading changes from {}", path.display()))), named(&path));
        let shared = self.version.read().shared.clone();
        let long_calls = shared.tables.lock().long_calls.reporting_to(progress.clone());
        let target = self.lanes.check_none_captured().and_then(|()| shared.tables.lock().io().change_target());
        let mut target: Target = target.map_err(|error| error.during(&first))?;
        let (mut files, mut passed, mut bytes) = (Vec::new(), Vec::new(), 0);
        let read = loop {
            let before = target.position;
            match target.read(&path, &long_calls) {
                Ok(file) => {
                    bytes += file.bytes;
                    files.push(file);
                    passed.extend(before);
                }
                Err(error) => break Err(error.during(named(&path))),
            }
            match (bytes < BYTES_TOGETHER).then(|| next(target.position)).flatten() {
                Some(later) => path = later,
                None => break Ok(files.len()),
            }
        };
        if !files.is_empty() {
            Staged::joined(files)
                .and_then(|all| self.apply(all, passed, &long_calls))
                .map_err(|error| error.during(first))?;
            progress.finish(bytes);
        }
        read
    }

    fn apply(&self, staged: Staged, passed: Vec<Position>, long_calls: &LongCalls) -> Result<()> {
        let shared = self.version.read().shared.clone();
        let takes_turns = self.version.read().takes_turns()?;
        let catalog = shared.tables.lock().catalog.clone();
        let mut patch = HostPatch::new(staged, &catalog)?;
        let on_device = (!takes_turns).then(|| patch.upload(self.device.launcher(), &catalog)).transpose()?;

        // The cache must not learn from here until the changes are written.
        let mut is_patched = shared.is_patched.lock();
        let (view, made_room) = shared.make_room_for(&patch.staged, takes_turns)?;
        let made_room = made_room.map(|keys| patch.keys = keys);
        let mut version = self.version.write();
        let ready =
            made_room.and_then(|()| self.lanes.check_none_captured()).and_then(|()| long_calls.check_interrupt());
        let older = version.show(view, ready.is_ok().then(|| (Arc::new(patch), on_device)));
        if ready.is_ok() {
            *is_patched = true;
            let forgotten = if version.passed.len() > 2 * PASSED_POSITIONS { PASSED_POSITIONS } else { 0 };
            version.passed.drain(..forgotten);
            version.passed.extend(passed);
        }
        drop((version, older));
        if let Err(error) = ready.map(|()| self.write_patch(is_patched))? {
            tracing::warn!(
                "the changes are served from memory, and the next call will try again to write them: {error}"
            );
        }
        Ok(())
    }

    /// Writes the changes that lookups already see into the tables, if there are any. The caller must hold the turn.
    pub(super) fn finish_patch(&self) -> Result<()> {
        let shared = self.version.read().shared.clone();
        self.write_patch(shared.is_patched.lock())
    }

    fn write_patch(&self, mut is_patched: MutexGuard<'_, bool>) -> Result<()> {
        let Some(patch) = self.version.read().patch.clone() else { return Ok(()) };
        let shared = self.version.read().shared.clone();
        let takes_turns = self.version.read().takes_turns()?;
        let is_in_place = self.version.read().is_in_place();
        // Lookups that started before the patch may still be reading the rows.
        self.lanes.settle()?;
        let mut tables = shared.tables.lock();
        if takes_turns { write_in_turns(&patch, &mut tables, is_in_place) } else { write_hidden(&patch, &mut tables) }?;
        tables.io().end_changes(&patch.staged)?;
        let view = View::of(&mut tables)?;
        drop(tables);
        let older = self.version.write().show(view, None);
        *is_patched = false;
        drop(older);
        self.lanes.settle()
    }
}

/// Writes rows that no request reads meanwhile.
fn write_hidden(patch: &HostPatch, tables: &mut MutexGuard<'_, Tables>) -> Result<()> {
    let pieces = &mut Pieces::default();
    for part in patch.staged.pieces() {
        tables.io().uninterrupted(|io| io.write_staged(&patch.staged, &patch.keys, [part], pieces))?;
        MutexGuard::bump(tables);
    }
    Ok(())
}

/// Writes the rows that requests have not, and lets a waiting request have its turn after every few.
fn write_in_turns(patch: &HostPatch, tables: &mut MutexGuard<'_, Tables>, is_in_place: bool) -> Result<()> {
    let parts = patch.staged.parts(|table| BYTES_A_TURN.div_ceil(table.format.bytes()));
    for ((position, changes), turn) in parts.zip(1..) {
        let table = &patch.staged.tables[position];
        patch.write(tables, changes.map(|change| (table.number, table.id_of(change))), is_in_place)?;
        (turn % TURNS_A_WAIT == 0).then(|| tables.pipeline.launcher().wait_idle()).transpose()?;
        MutexGuard::bump(tables);
    }
    Ok(())
}
