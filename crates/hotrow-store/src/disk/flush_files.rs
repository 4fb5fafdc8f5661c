//! The last flush of a store, opened for reading alone. It takes no lock and writes nothing, so any number of processes may
//! open one beside its trainer. It holds its files open, and so outlasts the flush's folder.

use std::{
    collections::HashMap,
    fmt,
    fs::File,
    io::{self, Read},
    ops::ControlFlow,
    path::Path,
    sync::Arc,
};

use hotrow_backend::{ErrorKind, Key, Result, error};
use lsm_tree::{Cache, Checksum, DescriptorTable, Table};
use parking_lot::{MappedRwLockReadGuard, RwLock, RwLockReadGuard};

use super::{
    damage::{Damage, LOST},
    descriptors::Held,
    engine_key,
    flushes::{self, Identity},
    folder::{open_listed, read_manifest},
    index_cache::IndexCache,
    keys::{SHELF_PLACES, Shelf},
    search::Snapshot,
    sstable::{NO_TREE, SsTable},
    tree::{CURRENT, SSTABLE_FOLDER, attempt, attempt_as},
};
use crate::{Contents, files::damaged};

/// One whole flush.
pub struct Flush {
    /// Tells it from the store's other flushes.
    pub identity: Identity,
    /// What it holds.
    pub contents: Contents,
    /// The size of its files.
    pub bytes: u64,
    files: RwLock<Option<(Snapshot, Held)>>,
    pub(super) damage: Damage,
}

impl Flush {
    /// Opens the last flush of the store at `path`.
    pub fn open(path: &Path) -> Result<Self> {
        flushes::with_last(path, Self::open_folder)
    }

    /// Which flush is the last of the store at `path`.
    pub fn last_in(path: &Path) -> Result<Identity> {
        flushes::with_last(path, |identity, _| Ok(identity))
    }

    fn open_folder(identity: Identity, folder: &Path) -> Result<Self> {
        let (manifest, mut files) = (read_manifest(folder)?, HashMap::new());
        manifest.contents.check_is_sound()?;
        let held = Held::make_room_for(manifest.files.len());
        for listed in &manifest.files {
            files.insert(listed.path.clone(), open_listed(folder, listed)?);
        }
        let damage = files.get(LOST).map_or_else(Damage::default, |(_, bytes)| Damage::decode(bytes));
        let mut take = |name: &str| -> Result<(File, Vec<u8>)> {
            files.remove(name).ok_or_else(|| damaged(format_args!("its manifest leaves out `{name}`")))
        };
        let version = u64::from_le_bytes(next(&mut &take(CURRENT)?.1[..]).map_err(damaged)?);
        let (cache, unused) = (Arc::new(Cache::with_capacity_bytes(0)), Arc::new(DescriptorTable::new(1)));
        let runs = runs_in(&take(&format!("v{version}"))?.1).map_err(damaged)?;
        let mut open = |id: u64| {
            let name = format!("{SSTABLE_FOLDER}/{id}");
            let ((file, _), path) = (take(&name)?, folder.join(name));
            attempt_as(ErrorKind::InvalidInput, || {
                let (checksum, descriptors) = (Checksum::from_raw(0), Some(unused.clone()));
                let table = Table::recover(path, checksum, 0, NO_TREE, cache.clone(), descriptors, false, false)?;
                SsTable::holding(&table, file).map(Arc::new)
            })
        };
        let runs = runs.into_iter().map(|run| run.into_iter().map(&mut open).collect()).collect::<Result<_>>()?;
        let bytes = manifest.files.iter().map(|file| file.bytes).sum();
        Ok(Self {
            identity,
            contents: manifest.contents,
            bytes,
            files: Some((Snapshot::of(runs), held)).into(),
            damage,
        })
    }

    /// For a reader that has every row in memory. Open files would keep the space of a flush that has been replaced.
    pub fn close_files(&self) {
        self.files.write().take();
    }

    pub(super) fn snapshot(&self) -> Result<MappedRwLockReadGuard<'_, Snapshot>> {
        let open = RwLockReadGuard::try_map(self.files.read(), |files| files.as_ref().map(|(snapshot, _)| snapshot));
        open.map_err(|_| error!(InvalidInput, "its tables are all in memory, so its files have been closed"))
    }

    /// How many rows a pool of keyed tables needs in memory, which is up to its last key's place.
    pub fn places_in(&self, pool: usize) -> Result<u64> {
        let key_at = |place| engine_key(Shelf::Keys(pool).engine_number(), Key(place));
        let (snapshot, indexes, mut end) = (self.snapshot()?, IndexCache::new(0), 0..SHELF_PLACES);
        while !end.is_empty() {
            let (middle, mut has_more) = (end.start.midpoint(end.end), false);
            let note = |_, _: &[u8]| {
                has_more = true;
                ControlFlow::Break(())
            };
            attempt(|| snapshot.scan(&indexes, key_at(middle)..key_at(end.end), note))?;
            end = if has_more { middle + 1..end.end } else { end.start..middle };
        }
        Ok(end.start)
    }
}

fn next<const BYTES: usize>(rest: &mut &[u8]) -> io::Result<[u8; BYTES]> {
    let mut bytes = [0; BYTES];
    rest.read_exact(&mut bytes).map(|()| bytes)
}

/// The SSTables of each sorted run of a version, the newest run first. `lsm-tree` reads a version only while it opens a
/// tree, for which it must be able to write the folder.
fn runs_in(version: &[u8]) -> io::Result<Vec<Vec<u64>>> {
    /// After a file's id come the kind of its checksum, the checksum and a sequence number.
    const UNUSED_BYTES: usize = 1 + 16 + 8;
    let sections = sfa::Reader::from_reader(&mut io::Cursor::new(version)).map_err(io::Error::other)?;
    let section = sections.toc().section(b"tables").and_then(|section| version.get(section.pos() as usize..));
    let (rest, mut runs) = (&mut section.ok_or_else(|| io::Error::other("its version lists no files"))?, Vec::new());
    for _level in 0..u8::from_le_bytes(next(rest)?) {
        for _run in 0..u8::from_le_bytes(next(rest)?) {
            let files = 0..u32::from_le_bytes(next(rest)?);
            let ids =
                files.map(|_| next(rest).and_then(|id| next::<UNUSED_BYTES>(rest).and(Ok(u64::from_le_bytes(id)))));
            runs.push(ids.collect::<io::Result<_>>()?);
        }
    }
    Ok(runs)
}

impl fmt::Debug for Flush {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.identity, formatter)
    }
}
