//! A store's folder, which is what makes a flush atomic.
//!
//! The engine works in a scratch folder that no later process reads. A flush links the engine's sealed files into a
//! draft, copies the small ones, syncs it, and renames it. The flush with the highest number is the store.

use std::{
    collections::BTreeSet,
    fs::{self, File, TryLockError},
    io::{self, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
};

use hotrow_backend::{Error, Result};

use super::{
    engine::EngineFile,
    manifest::{Listed, Manifest},
};
use crate::{
    Contents,
    files::{damaged, sync_folder},
};

const LOCK: &str = "hotrow-lock";
const FLUSH_PREFIX: &str = "hotrow-flush-";
const SCRATCH_PREFIX: &str = "hotrow-scratch-";
const MANIFEST: &str = "manifest";
const TAIL_BYTES: u64 = 512;

/// A folder that goes when it is dropped, or else when the store is next opened.
pub type Scratch = tempfile::TempDir;

pub struct Folder {
    path: PathBuf,
    lock: File,
}

impl Folder {
    /// Makes the folder if there is none, and keeps others out of it.
    pub fn lock(path: &Path) -> Result<Self> {
        let path = std::path::absolute(path)?;
        let missing: Vec<_> = path.ancestors().take_while(|folder| !folder.exists()).collect();
        fs::create_dir_all(&path)?;
        missing.iter().filter_map(|made| made.parent()).try_for_each(sync_folder)?;
        let lock = File::options().create(true).truncate(false).write(true).open(path.join(LOCK))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path, lock }),
            Err(TryLockError::WouldBlock) => Err(Error::Io("it is in use, by another process or other tables".into())),
            Err(TryLockError::Error(error)) => Err(Error::from(error).during("cannot lock it")),
        }
    }

    /// What the last flush holds, if there was one.
    pub fn manifest(&self) -> Result<Option<Manifest>> {
        let read = |number| Manifest::decode(&fs::read(self.flush(number).join(MANIFEST)).map_err(absent(MANIFEST))?);
        self.flushes()?.pop_last().map(read).transpose()
    }

    /// Removes the scratch folders of a process that died, and makes an empty one.
    pub fn first_scratch(&self) -> Result<Scratch> {
        for name in self.names(SCRATCH_PREFIX)? {
            fs::remove_dir_all(self.path.join(format!("{SCRATCH_PREFIX}{name}")))?;
        }
        // Better to learn this now than at the first flush.
        let scratch = self.scratch()?;
        let link = scratch.path().join(LOCK);
        fs::hard_link(self.path.join(LOCK), &link)
            .map_err(|error| Error::from(error).during("cannot make a hard link"))?;
        fs::remove_file(link)?;
        Ok(scratch)
    }

    pub fn scratch(&self) -> Result<Scratch> {
        Ok(tempfile::Builder::new().prefix(SCRATCH_PREFIX).tempdir_in(&self.path)?)
    }

    /// Checks the files of the last flush, and gives them to an engine's folder.
    pub fn restore(&self, manifest: &Manifest, into: &Path) -> Result<()> {
        let flush = self.flush(self.flushes()?.pop_last().unwrap_or(0));
        for Listed { path, bytes, is_sealed, crc32 } in &manifest.files {
            let (from, to) = (flush.join(path), into.join(path));
            let found = from.metadata().map_err(absent(path))?.len();
            if found != *bytes {
                return Err(damaged(format_args!("its file `{path}` has {found} bytes, and should have {bytes}")));
            }
            let data = read_checked_part(&from, *is_sealed)?;
            if crc32fast::hash(&data) != *crc32 {
                return Err(damaged(format_args!("the checksum of its file `{path}` is wrong")));
            }
            to.parent().map_or(Ok(()), fs::create_dir_all)?;
            if *is_sealed { fs::hard_link(from, to) } else { fs::write(to, data) }?;
        }
        // The process that made this flush may have died before it was durable, or before the older one went.
        sync_folder(&self.path)?;
        self.remove_older_flushes();
        Ok(())
    }

    /// Makes an engine's files the store, durably, or else leaves it as it was.
    pub fn commit(&self, contents: Contents, engine_folder: &Path, files: &[EngineFile]) -> Result<()> {
        let draft = self.scratch()?;
        let (mut manifest, mut folders) =
            (Manifest { contents, files: Vec::new() }, BTreeSet::from([draft.path().into()]));
        for &EngineFile { ref path, is_sealed } in files {
            let (from, to) = (engine_folder.join(path), draft.path().join(path));
            if let Some(folder) = to.parent().filter(|&folder| folders.insert(PathBuf::from(folder))) {
                fs::create_dir_all(folder)?;
            }
            let data = read_checked_part(&from, is_sealed)?;
            if is_sealed { fs::hard_link(from, &to) } else { write_synced(&to, &data) }?;
            let (path, crc32) = (path.to_string_lossy().replace('\\', "/"), crc32fast::hash(&data));
            manifest.files.push(Listed { path, bytes: to.metadata()?.len(), is_sealed, crc32 });
        }
        write_synced(&draft.path().join(MANIFEST), &manifest.encode()?)?;
        folders.iter().rev().try_for_each(|folder| sync_folder(folder))?;

        let flush = self.flush(self.flushes()?.last().map_or(1, |last| last.saturating_add(1)));
        fs::rename(draft.path(), &flush)?;
        if let Err(error) = sync_folder(&self.path) {
            // If this fails too, the store is still one whole flush.
            let _ = fs::rename(&flush, draft.path());
            return Err(error.into());
        }
        self.remove_older_flushes();
        Ok(())
    }

    /// They only take space, so a failure is none of the caller's. The next flush tries again.
    fn remove_older_flushes(&self) {
        let remove = |flushes: BTreeSet<u64>| {
            flushes.into_iter().rev().skip(1).try_for_each(|number| fs::remove_dir_all(self.flush(number)))
        };
        if let Err(error) = self.flushes().and_then(remove) {
            tracing::warn!("cannot remove an old flush from {}: {error}", self.path.display());
        }
    }

    fn flush(&self, number: u64) -> PathBuf {
        self.path.join(format!("{FLUSH_PREFIX}{number}"))
    }

    fn flushes(&self) -> io::Result<BTreeSet<u64>> {
        Ok(self.names(FLUSH_PREFIX)?.iter().filter_map(|number| number.parse().ok()).collect())
    }

    /// What follows `prefix` in the names that have it.
    fn names(&self, prefix: &str) -> io::Result<Vec<String>> {
        let rest = |entry: fs::DirEntry| Some(entry.file_name().to_str()?.strip_prefix(prefix)?.to_owned());
        fs::read_dir(&self.path)?.filter_map(|entry| entry.map(rest).transpose()).collect()
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        // Closing is not enough while a forked child shares the file.
        let _ = self.lock.unlock();
    }
}

fn absent(path: &str) -> impl Fn(io::Error) -> Error {
    move |error| match error.kind() {
        io::ErrorKind::NotFound => damaged(format_args!("its file `{path}` is missing")),
        _ => error.into(),
    }
}

fn read_checked_part(path: &Path, is_sealed: bool) -> io::Result<Vec<u8>> {
    let (mut file, mut data) = (File::open(path)?, Vec::new());
    if is_sealed {
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(TAIL_BYTES)))?;
    }
    file.read_to_end(&mut data)?;
    Ok(data)
}

fn write_synced(path: &Path, data: &[u8]) -> io::Result<()> {
    let mut file = File::create_new(path)?;
    file.write_all(data)?;
    file.sync_all()
}
