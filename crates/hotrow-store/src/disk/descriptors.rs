//! The file descriptors of all the stores in the process. They share one budget, and a forked child closes them.

use std::{
    collections::BTreeMap,
    fs::{File, TryLockError},
    io,
    path::Path,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use lsm_tree::{TableId, TreeId};

/// Other threads' reads soon close their files, so a read that finds no descriptor tries this many more times.
const RETRIES: u32 = 20;
const RETRY_PAUSE: Duration = Duration::from_millis(1);

/// Names an SSTable among those of all stores.
pub type FileId = (TreeId, TableId);

struct OpenFiles {
    locks: BTreeMap<u64, File>,
    locks_taken: u64,
    /// SSTables that were read, and are kept open for the next read.
    cached: BTreeMap<FileId, Arc<File>>,
    /// The cached file that was last closed. Files are closed round-robin, in the order of their ids.
    hand: FileId,
    /// How many files merges may have open.
    reserved: usize,
    /// How many files readers hold.
    held: usize,
}

// These are std's and not parking_lot's, because a forked child must be able to unlock them.
static OPEN_FILES: Mutex<OpenFiles> = Mutex::new(OpenFiles {
    locks: BTreeMap::new(),
    locks_taken: 0,
    cached: BTreeMap::new(),
    hand: (0, 0),
    reserved: 0,
    held: 0,
});
static RELEASED: Condvar = Condvar::new();

fn open_files() -> MutexGuard<'static, OpenFiles> {
    OPEN_FILES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// How many files all stores may keep open: a quarter of the process's limit.
fn budget() -> usize {
    sysinfo::System::open_files_limit().map_or(256, |limit| (limit / 4).clamp(16, 8192))
}

/// How much of the budget merges may have between them. Reads keep the rest.
pub fn merging_budget() -> usize {
    budget() / 4 * 3
}

impl OpenFiles {
    /// Removes the cached files that exceed the budget, and returns them so that they are closed outside the lock.
    fn surplus(&mut self, budget: usize) -> Vec<Arc<File>> {
        let mut surplus = Vec::new();
        while self.cached.len() + self.reserved > budget
            && let Some((&next, _)) = self.cached.range(self.hand..).next().or(self.cached.first_key_value())
        {
            self.hand = next;
            surplus.extend(self.cached.remove(&next));
        }
        surplus
    }
}

/// Opens an SSTable, or returns the file that is already open.
pub fn open(id: FileId, path: &Path) -> io::Result<Arc<File>> {
    if let Some(file) = open_files().cached.get(&id) {
        return Ok(file.clone());
    }
    let (file, budget) = (Arc::new(open_patiently(path)?), budget());
    let mut files = open_files();
    files.cached.insert(id, file.clone());
    let surplus = files.surplus(budget);
    drop((files, surplus));
    Ok(file)
}

pub fn close(id: FileId) {
    let file = open_files().cached.remove(&id);
    drop(file);
}

/// If the error is for lack of descriptors, closes every cached file and returns true.
pub fn make_room_after(error: &io::Error) -> bool {
    #[cfg(unix)]
    let codes = [libc::EMFILE, libc::ENFILE];
    #[cfg(not(unix))]
    let codes = [4]; // ERROR_TOO_MANY_OPEN_FILES
    let is_lack = error.raw_os_error().is_some_and(|code| codes.contains(&code));
    if is_lack {
        let cached = std::mem::take(&mut open_files().cached);
        drop(cached);
    }
    is_lack
}

/// Opens a file, and tries again for a short while if there is no descriptor for it.
fn open_patiently(path: &Path) -> io::Result<File> {
    for _ in 0..RETRIES {
        match File::open(path) {
            Err(error) if make_room_after(&error) => std::thread::sleep(RETRY_PAUSE),
            outcome => return outcome,
        }
    }
    File::open(path)
}

/// A share of the budget, for the files that `lsm-tree` itself opens during a merge.
pub struct Reserved(usize);

impl Reserved {
    /// Reserves `count` files, once they fit the merging budget or no other merge holds a reservation.
    pub fn wait_for(count: usize) -> Self {
        let (budget, most) = (budget(), merging_budget());
        let must_wait = |files: &mut OpenFiles| files.reserved > 0 && files.reserved + count > most;
        let mut files = RELEASED.wait_while(open_files(), must_wait).unwrap_or_else(PoisonError::into_inner);
        files.reserved += count;
        let surplus = files.surplus(budget);
        drop((files, surplus));
        Self(count)
    }
}

impl Drop for Reserved {
    fn drop(&mut self) {
        open_files().reserved -= self.0;
        RELEASED.notify_all();
    }
}

/// Files that a reader must keep open, since their trainer may remove their names. They are outside the budget.
pub struct Held(usize);

impl Held {
    /// Raises the process's soft limit on open files, as far as it may, until all held files are a quarter of it.
    pub fn make_room_for(count: usize) -> Self {
        let mut files = open_files();
        files.held += count;
        raise_limit_to(4 * files.held);
        Self(count)
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        open_files().held -= self.0;
    }
}

/// If it fails, opening the files says what is wrong.
#[cfg(unix)]
fn raise_limit_to(files: usize) {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: each call touches only `limit`.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) == 0 && limit.rlim_cur < files as libc::rlim_t {
            limit.rlim_cur = limit.rlim_max.min(files as libc::rlim_t);
            libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
        }
    }
}

/// Windows has no such limit on handles.
#[cfg(not(unix))]
fn raise_limit_to(_: usize) {}

/// A file lock that ends with this process. A plain one would live on in its forked children, such as data loaders.
pub struct UnsharedLock(u64);

impl UnsharedLock {
    pub fn take(path: &Path) -> Result<Self, TryLockError> {
        #[cfg(unix)]
        forks::watch().map_err(TryLockError::Error)?;
        // Lock the list before opening the file, so that no child is forked with a file that it would not close.
        let mut files = open_files();
        let file = File::options().create(true).truncate(false).write(true).open(path).map_err(TryLockError::Error)?;
        file.try_lock()?;
        files.locks_taken += 1;
        let number = files.locks_taken;
        files.locks.insert(number, file);
        Ok(Self(number))
    }
}

impl Drop for UnsharedLock {
    fn drop(&mut self) {
        // Closing is not enough while a child that is just starting shares the file.
        let _ = open_files().locks.remove(&self.0).map(|file| file.unlock());
    }
}

#[cfg(unix)]
mod forks {
    use std::{
        cell::Cell,
        io,
        sync::{MutexGuard, OnceLock},
    };

    use super::{OpenFiles, open_files};

    thread_local!(static HELD: Cell<Option<MutexGuard<'static, OpenFiles>>> = const { Cell::new(None) });

    /// Makes every forked child close the stores' files.
    pub fn watch() -> io::Result<()> {
        static STATUS: OnceLock<i32> = OnceLock::new();
        // SAFETY: the handlers last as long as this library, and touch only what the forking thread has locked.
        match *STATUS.get_or_init(|| unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) }) {
            0 => Ok(()),
            code => Err(io::Error::from_raw_os_error(code)),
        }
    }

    extern "C" fn before() {
        HELD.set(Some(open_files()));
    }

    extern "C" fn in_parent() {
        HELD.take();
    }

    extern "C" fn in_child() {
        if let Some(mut files) = HELD.take() {
            files.locks.clear();
            files.cached.clear();
            files.reserved = 0;
        }
    }
}
