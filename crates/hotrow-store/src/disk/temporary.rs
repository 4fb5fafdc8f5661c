//! Folders for stores that last only as long as their tables.

use std::{fs, path::Path};

use hotrow_backend::Result;

use super::lock::{Lock, SCRATCH_PREFIX};
use crate::files::names_in;

const PREFIX: &str = "hotrow-temporary-";

/// A folder that only its user can read. It is removed when it is dropped or, if the process is killed, when the user next
/// makes one beside it.
#[derive(Debug)]
pub struct TemporaryFolder(tempfile::TempDir);

impl TemporaryFolder {
    /// Makes one in `parent`.
    pub fn new_in(parent: &Path) -> Result<Self> {
        let mut builder = tempfile::Builder::new();
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
        let folder = builder.prefix(PREFIX).tempdir_in(parent)?;
        let user = owner_of(&folder.path().metadata()?);
        for name in names_in(parent)?.iter().filter(|name| name.starts_with(PREFIX)) {
            let path = parent.join(name);
            let is_ours = path.symlink_metadata().is_ok_and(|found| found.is_dir() && owner_of(&found) == user);
            // A store has a scratch folder only once it has been locked, so this never locks one that is about to open.
            let has_opened =
                || names_in(&path).is_ok_and(|names| names.iter().any(|name| name.starts_with(SCRATCH_PREFIX)));
            if is_ours && has_opened() && Lock::take(&path).is_ok() {
                // Another process may be removing it too.
                _ = fs::remove_dir_all(&path);
            }
        }
        Ok(Self(folder))
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        self.0.path()
    }
}

#[cfg(unix)]
fn owner_of(folder: &fs::Metadata) -> u32 {
    std::os::unix::fs::MetadataExt::uid(folder)
}

/// Each user has a temporary folder of their own.
#[cfg(not(unix))]
fn owner_of(_: &fs::Metadata) -> u32 {
    0
}
