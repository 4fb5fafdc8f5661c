//! Which flush in a store's folder is the store, and which others may be deleted.
//!
//! Before a new flush takes its name, the old one gets a *marker*: an empty file that names the new one. Only a flush
//! with such a marker is ever deleted, and the marker goes with it. So a backup that is put in the folder is safe, even
//! if it is a copy of the flush that was just replaced.

use std::{
    fmt,
    fs::{self, File},
    io::{self, Read},
    ops::Range,
    path::{Path, PathBuf},
};

use hotrow_backend::{Error, Result, error};

use super::{
    lock::{LOCK, SCRATCH_PREFIX},
    tree,
};
use crate::files::{names_in, sync_folder};

pub const MANIFEST: &str = "manifest";
const MANIFEST_START: &str = "hotrow.store ";
const FLUSH_PREFIX: &str = "hotrow-flush-";
const MARKER_PREFIX: &str = "hotrow-replaced-by-";

const MOST_ATTEMPTS: usize = 1000;

/// The number in a flush's name. A backup that is opened as a store has none: its files lie in the folder itself.
type Number = Option<u64>;

/// Tells a flush from another of the same name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Identity {
    number: Number,
    manifest_crc32: u32,
}

impl Identity {
    fn marker(self) -> String {
        format!("{MARKER_PREFIX}{}-{:08x}", self.number.unwrap_or(0), self.manifest_crc32)
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} (checksum {:08x})", describe(self.number), self.manifest_crc32)
    }
}

/// The flushes in a store's folder.
pub struct Flushes {
    store: PathBuf,
    last: Option<Identity>,
    /// The flushes that `last` has replaced, and that are not yet removed.
    replaced: Vec<Number>,
}

impl Flushes {
    /// Lists the flushes in `store`. It fails if there are two, and neither has replaced the other.
    pub fn find(store: &Path) -> Result<Self> {
        Self::among(store, numbers(store)?)
    }

    fn among(store: &Path, mut replaced: Vec<Number>) -> Result<Self> {
        let identify = |number| {
            let manifest = or_empty(fs::read(folder_of(store, number).join(MANIFEST)))?;
            io::Result::Ok(Identity { number, manifest_crc32: crc32fast::hash(&manifest) })
        };
        let last = replaced.pop().map(identify).transpose()?;
        for (&older, last) in replaced.iter().zip(last.iter().cycle()) {
            // A removal that was cut short at its very end leaves an empty folder.
            let names = names_in(&folder_of(store, older))?;
            if !names.contains(&last.marker()) && !names.iter().all(|name| is_marker(name)) {
                return Err(two_flushes(older, last.number));
            }
        }
        Ok(Self { store: store.into(), last, replaced })
    }

    pub fn last(&self) -> Option<Identity> {
        self.last
    }

    pub fn last_folder(&self) -> Option<PathBuf> {
        self.last.map(|last| folder_of(&self.store, last.number))
    }

    /// Makes `draft`, a synced folder with this manifest, the last flush, durably. A failure changes nothing.
    pub fn replace_with(mut self, draft: &Path, manifest: &[u8]) -> Result<Identity> {
        let number = self.last.and_then(|last| last.number).unwrap_or(0).checked_add(1);
        let number =
            number.ok_or_else(|| error!(InvalidInput, "its flush has the highest number there is; rename it"))?;
        let new = Identity { number: Some(number), manifest_crc32: crc32fast::hash(manifest) };
        self.replaced.extend(self.last.map(|last| last.number));
        let older: Vec<_> = self.replaced.iter().map(|&number| folder_of(&self.store, number)).collect();
        if let Err(error) = self.put_in_place(draft, new, &older) {
            // Remove the markers. A backup would copy them, and the next try may make the very flush that they name.
            for folder in older.iter().filter(|_| draft.exists()) {
                let _ = fs::remove_file(folder.join(new.marker()));
            }
            return Err(error);
        }
        self.remove_replaced();
        Ok(new)
    }

    fn put_in_place(&self, draft: &Path, new: Identity, older: &[PathBuf]) -> Result<()> {
        for folder in older {
            File::create(folder.join(new.marker()))?;
            sync_folder(folder)?;
        }
        // Of two writers that get here from one flush, only the first can take the name.
        let flush = folder_of(&self.store, new.number);
        fs::rename(draft, &flush).map_err(|error| Error::from(error).during(describe(new.number)))?;
        // If undoing the rename fails too, the store is still one whole flush.
        self.confirm(new).inspect_err(|_| _ = fs::rename(&flush, draft))
    }

    /// Makes a flush's name durable. Fails if the name was free only because another writer is two flushes ahead.
    fn confirm(&self, new: Identity) -> Result<()> {
        sync_folder(&self.store)?;
        let ahead = numbered(&self.store)?.pop().filter(|&highest| highest > new.number);
        ahead.map_or(Ok(()), |highest| Err(two_flushes(new.number, highest)))
    }

    /// Removes the replaced flushes. They only take space, so a failure is just logged, and the next flush tries again.
    pub fn remove_replaced(&self) {
        if let Err(error) = self.replaced.iter().try_for_each(|&number| self.remove(number)) {
            tracing::warn!("cannot remove an old flush from {}: {error}", self.store.display());
        }
    }

    /// Removes one flush. Its markers go last, so that what a kill leaves behind is still marked for removal.
    fn remove(&self, number: Number) -> io::Result<()> {
        let folder = folder_of(&self.store, number);
        let (markers, others): (Vec<_>, Vec<_>) = names_in(&folder)?.into_iter().partition(|name| is_marker(name));
        if number.is_some() && folder.is_symlink() {
            // The link's target is somebody's backup, so only the link and the markers go.
            let backup = folder.canonicalize()?;
            // This removes a link and never follows it. On Windows, `remove_file` takes no link to a folder.
            fs::remove_dir_all(folder)?;
            return markers.iter().try_for_each(|marker| fs::remove_file(backup.join(marker)));
        }
        if number.is_some() {
            for path in others.iter().map(|name| folder.join(name)) {
                if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }?;
            }
        } else {
            tree::files_in(&folder)?.iter().try_for_each(fs::remove_file)?;
            // The folder stays if it has files that are not the store's.
            let _ = fs::remove_dir(folder.join(tree::SSTABLE_FOLDER));
            fs::remove_file(folder.join(MANIFEST))?;
        }
        markers.iter().try_for_each(|marker| fs::remove_file(folder.join(marker)))?;
        number.map_or(Ok(()), |_| fs::remove_dir(folder))
    }
}

/// Renames the flushes that directly precede a flush of version 1, so that no store reads them. Version 1 made no
/// markers, so they may be what a kill left, or may be backups, and are neither refused nor deleted.
pub fn set_aside_version_1(store: &Path) -> Result<()> {
    for number in before_version_1(store)? {
        let kept = store.join(format!("{FLUSH_PREFIX}{number}.old"));
        fs::rename(folder_of(store, Some(number)), &kept)?;
        tracing::warn!("{} is older than the store's last flush, and can be deleted", kept.display());
    }
    Ok(())
}

fn before_version_1(store: &Path) -> io::Result<Range<u64>> {
    let numbers: Vec<_> = numbered(store)?.into_iter().flatten().collect();
    let [first, .., last] = numbers[..] else { return Ok(0..0) };
    let is_version_1 = has_manifest(&folder_of(store, Some(last)), &format!("{MANIFEST_START}1 "))?;
    Ok(if is_version_1 && last - first == numbers.len() as u64 - 1 { first..last } else { 0..0 })
}

/// Has `read` read the last flush of a store that another process may be flushing. That process removes a flush once it
/// has made the next, so `read` is tried again if it fails and the flushes have changed meanwhile.
pub fn with_last<T>(store: &Path, read: impl Fn(Identity, &Path) -> Result<T>) -> Result<T> {
    let attempt = || {
        let set_aside = before_version_1(store)?;
        let mut numbers = numbers(store)?;
        numbers.retain(|number| number.is_none_or(|number| !set_aside.contains(&number)));
        let Some(last) = Flushes::among(store, numbers)?.last else {
            return check_holds_no_rows(store).and(Err(error!(InvalidInput, "it has no flush of a store")));
        };
        read(last, &folder_of(store, last.number))
    };
    for _ in 0..MOST_ATTEMPTS {
        let (before, outcome) = (numbers(store)?, attempt());
        if outcome.is_ok() || numbers(store)? == before {
            return outcome;
        }
    }
    Err(error!(Io, "it was flushed {MOST_ATTEMPTS} times, each before the last flush could be opened"))
}

/// Refuses to open a store's own flush folder as a store, since flushing that would change it behind its store's back.
pub fn check_is_not_in_a_store(folder: &Path) -> Result<()> {
    let folder = folder.canonicalize()?;
    let is_flush = folder.file_name().and_then(|name| number_in(name.to_str()?)).is_some();
    match folder.parent().filter(|store| is_flush && store.join(LOCK).exists()) {
        Some(store) => {
            Err(error!(InvalidInput, "it is part of the store at {}; open that, or a copy", store.display()))
        }
        None => Ok(()),
    }
}

/// Refuses a folder that has parts of a store and no flush, which would otherwise open as an empty store.
pub fn check_holds_no_rows(store: &Path) -> Result<()> {
    let mut found = tree::files_in(store)?;
    found.retain(|path| path.starts_with(store.join(tree::SSTABLE_FOLDER)));
    for name in names_in(store)?.iter().filter(|name| !name.starts_with(SCRATCH_PREFIX)) {
        let path = store.join(name);
        if name.starts_with(FLUSH_PREFIX) || path.join(MANIFEST).is_file() && has_manifest(&path, MANIFEST_START)? {
            found.push(path);
        }
    }
    found.first().map_or(Ok(()), |path| {
        Err(error!(
            InvalidInput,
            "it has no flush, but it has {}, which is part of a store; a flush is a folder called `{FLUSH_PREFIX}N` \
             with a `{MANIFEST}`, and `overwrite_store` starts afresh",
            path.display()
        ))
    })
}

fn two_flushes(one: Number, other: Number) -> Error {
    let (one, other) = (describe(one), describe(other));
    error!(InvalidInput, "it holds both {one} and {other}, and neither replaced the other; move one of them away")
}

fn describe(number: Number) -> String {
    number.map_or(format!("the flush of its `{MANIFEST}`"), |number| format!("`{FLUSH_PREFIX}{number}`"))
}

fn folder_of(store: &Path, number: Number) -> PathBuf {
    number.map_or(store.into(), |number| store.join(format!("{FLUSH_PREFIX}{number}")))
}

fn is_marker(name: &str) -> bool {
    name.starts_with(MARKER_PREFIX)
}

fn number_in(name: &str) -> Number {
    let digits = name.strip_prefix(FLUSH_PREFIX)?;
    digits.parse().ok().filter(|number: &u64| number.to_string() == digits)
}

/// All the flushes, in order.
fn numbers(store: &Path) -> io::Result<Vec<Number>> {
    let is_backup = store.join(MANIFEST).is_file() && has_manifest(store, MANIFEST_START)?;
    Ok(is_backup.then_some(None).into_iter().chain(numbered(store)?).collect())
}

/// The flushes that have folders of their own, in order.
fn numbered(store: &Path) -> io::Result<Vec<Number>> {
    let mut numbers: Vec<_> = names_in(store)?.iter().map(|name| number_in(name)).filter(Option::is_some).collect();
    numbers.sort_unstable();
    Ok(numbers)
}

fn has_manifest(folder: &Path, start: &str) -> io::Result<bool> {
    let mut found = Vec::new();
    or_empty(File::open(folder.join(MANIFEST)).and_then(|file| file.take(start.len() as u64).read_to_end(&mut found)))?;
    Ok(found == start.as_bytes())
}

fn or_empty<T: Default>(read: io::Result<T>) -> io::Result<T> {
    read.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(T::default()) } else { Err(error) })
}
