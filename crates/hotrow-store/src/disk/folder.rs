//! A store's folder, which is what makes a flush atomic.
//!
//! The engine works in a scratch folder that no later process reads. A flush hard-links the engine's SSTables into a
//! draft folder, copies its small files, syncs the draft and renames it. Opening a store links the SSTables back into a
//! new scratch folder. So rows that are written back after a flush stay out of it with no version on each row, and a
//! flush costs only the changed rows and one link for each file.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
};

use hotrow_backend::{Error, Result, error};
use parking_lot::Mutex;

use super::{
    engine::EngineFile,
    flushes::{self, Flushes, Identity, MANIFEST},
    lock::Lock,
    manifest::{Listed, Manifest},
};
use crate::{
    Contents,
    files::{damaged, sync_folder},
};

/// How much of the end of an SSTable the manifest's checksum covers.
const TAIL_BYTES: u64 = 512;

/// A temporary folder. It is removed when it is dropped or, after a crash, when the store is next opened.
pub type Scratch = tempfile::TempDir;

pub struct Folder {
    path: PathBuf,
    lock: Lock,
    /// The flush that was opened or last made here, and so the only one that the next may replace.
    last: Mutex<Option<Identity>>,
}

impl Folder {
    /// Makes the folder if there is none, and locks it against other processes and other tables.
    pub fn lock(path: &Path) -> Result<Self> {
        let path = std::path::absolute(path)?;
        let missing: Vec<_> = path.ancestors().take_while(|folder| !folder.exists()).collect();
        fs::create_dir_all(&path)?;
        missing.iter().filter_map(|made| made.parent()).try_for_each(sync_folder)?;
        flushes::check_is_not_in_a_store(&path)?;
        let lock = Lock::take(&path)?;
        flushes::set_aside_version_1(&path)?;
        Ok(Self { last: Flushes::find(&path)?.last().into(), path, lock })
    }

    /// What the last flush holds, if there was one.
    pub fn manifest(&self) -> Result<Option<Manifest>> {
        let Some(flush) = self.flushes()?.last_folder() else {
            return flushes::check_holds_no_rows(&self.path).map(|()| None);
        };
        read_manifest(&flush).map(Some)
    }

    /// Removes the scratch folders of a process that died, and makes an empty one.
    pub fn first_scratch(&self) -> Result<Scratch> {
        self.lock.remove_leftovers()?;
        // Try a hard link now, rather than fail at the first flush on a file system that has none.
        let scratch = self.scratch()?;
        let [file, link] = ["file", "link"].map(|name| scratch.path().join(name));
        fs::write(&file, "")?;
        fs::hard_link(&file, &link).map_err(|error| Error::from(error).during("cannot make a hard link"))?;
        [file, link].iter().try_for_each(fs::remove_file)?;
        Ok(scratch)
    }

    pub fn scratch(&self) -> Result<Scratch> {
        Ok(tempfile::Builder::new().prefix(&self.lock.scratch_prefix()).tempdir_in(&self.path)?)
    }

    /// Checks the files of the last flush, and links or copies them `into` an engine's folder.
    pub fn restore(&self, manifest: &Manifest, into: &Path) -> Result<()> {
        let flushes = self.flushes()?;
        let flush = flushes.last_folder().ok_or_else(|| damaged("its flush is missing"))?;
        for listed @ Listed { path, is_sstable, .. } in &manifest.files {
            let (from, to, (_, data)) = (flush.join(path), into.join(path), open_listed(&flush, listed)?);
            to.parent().map_or(Ok(()), fs::create_dir_all)?;
            if *is_sstable { fs::hard_link(from, to) } else { fs::write(to, data) }?;
        }
        // The process that made this flush may have died before it was durable, or before the older one went.
        sync_folder(&self.path)?;
        flushes.remove_replaced();
        Ok(())
    }

    /// Makes an engine's files the last flush, durably. A failure changes nothing.
    pub fn commit(&self, contents: Contents, engine_folder: &Path, files: &[EngineFile]) -> Result<()> {
        let draft = self.scratch()?;
        let (mut manifest, mut folders) =
            (Manifest { contents, files: Vec::new() }, BTreeSet::from([draft.path().into()]));
        for &EngineFile { ref path, is_sstable } in files {
            let (from, to) = (engine_folder.join(path), draft.path().join(path));
            if let Some(folder) = to.parent().filter(|&folder| folders.insert(PathBuf::from(folder))) {
                fs::create_dir_all(folder)?;
            }
            let data = read_checked_part(&File::open(&from)?, is_sstable)?;
            if is_sstable { fs::hard_link(from, &to) } else { write_synced(&to, &data) }?;
            let (path, crc32) = (path.to_string_lossy().replace('\\', "/"), crc32fast::hash(&data));
            manifest.files.push(Listed { path, bytes: to.metadata()?.len(), is_sstable, crc32 });
        }
        let manifest = manifest.encode()?;
        write_synced(&draft.path().join(MANIFEST), &manifest)?;
        folders.iter().rev().try_for_each(|folder| sync_folder(folder))?;
        let made = self.flushes().and_then(|flushes| flushes.replace_with(draft.path(), &manifest));
        // The kind must be `Io`: callers take `InvalidInput` from a flush to mean that the flush was made all the same.
        *self.last.lock() = Some(made.map_err(|error| error!(Io, "{error}"))?);
        Ok(())
    }

    /// Links or copies an engine's files into a new scratch folder, from which another engine can open.
    pub fn copy(&self, engine_folder: &Path, files: &[EngineFile]) -> Result<Scratch> {
        let copy = self.scratch()?;
        for EngineFile { path, is_sstable } in files {
            let (from, to) = (engine_folder.join(path), copy.path().join(path));
            to.parent().map_or(Ok(()), fs::create_dir_all)?;
            if *is_sstable { fs::hard_link(from, to) } else { fs::write(to, fs::read(from)?) }?;
        }
        Ok(copy)
    }

    /// Lists the flushes. Fails if the last is not the one that this `Folder` opened or made.
    fn flushes(&self) -> Result<Flushes> {
        let (found, ours) = (Flushes::find(&self.path)?, *self.last.lock());
        let name = |flush: Option<Identity>| flush.map_or("no flush".into(), |flush| flush.to_string());
        if found.last() == ours {
            return Ok(found);
        }
        Err(error!(
            Io,
            "these tables come from {}, and someone else has left {} in its place; `save` them to a checkpoint",
            name(ours),
            name(found.last())
        ))
    }
}

pub fn read_manifest(flush: &Path) -> Result<Manifest> {
    Manifest::decode(&fs::read(flush.join(MANIFEST)).map_err(absent(MANIFEST))?)
}

/// Opens one of a flush's files, and checks it. Returns it with the bytes that its checksum covers.
pub fn open_listed(flush: &Path, Listed { path, bytes, is_sstable, crc32 }: &Listed) -> Result<(File, Vec<u8>)> {
    let found = flush.join(path).metadata().map_err(absent(path))?.len();
    if found != *bytes {
        return Err(damaged(format_args!("its file `{path}` has {found} bytes, and should have {bytes}")));
    }
    let file = File::open(flush.join(path))?;
    let data = read_checked_part(&file, *is_sstable)?;
    if crc32fast::hash(&data) != *crc32 {
        return Err(damaged(format_args!("the checksum of its file `{path}` is wrong")));
    }
    Ok((file, data))
}

fn absent(path: &str) -> impl Fn(io::Error) -> Error {
    move |error| match error.kind() {
        io::ErrorKind::NotFound => damaged(format_args!("its file `{path}` is missing")),
        _ => error.into(),
    }
}

fn read_checked_part(mut file: &File, is_sstable: bool) -> io::Result<Vec<u8>> {
    let mut data = Vec::new();
    if is_sstable {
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
