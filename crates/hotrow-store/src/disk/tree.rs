//! SSTables of rows by engine key, and the policy for merging them, over `lsm-tree`.
//!
//! `lsm-tree` has no log and starts no threads. docs/performance.md compares it with other engines. A *merge* is what
//! it calls a compaction, an *unmerged* file is one in level 0, and a *version* is its numbered list of files.

use std::{
    collections::HashSet,
    fs,
    ops::{ControlFlow, Range},
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
    sync::Arc,
};

use hotrow_backend::{Error, ErrorKind, Result, error};
use lsm_tree::{
    AbstractTree, AnyTree, Cache, CompressionType, Config, DescriptorTable, SeqNo, SequenceNumberCounter, Table,
    compaction::{Leveled, MoveDown},
    config::{
        BloomConstructionPolicy::BitsPerKey, CompressionPolicy, FilterPolicy, FilterPolicyEntry::Bloom, PinningPolicy,
    },
};
use parking_lot::{RwLock, RwLockUpgradableReadGuard};

use super::{
    damage::{Damage, LOST},
    descriptors::{self, Reserved},
    engine::EngineFile,
    index_cache::IndexCache,
    mergers::{self, Mergers},
    salvage,
    search::{Lookup, Snapshot},
    space::{self, Waste},
    sstable::{self, is_damage},
};
use crate::files::{damaged, names_in};

/// A merge waits for this many new files. More would cost reads, and fewer would copy rows more often.
const LEAST_MERGED: u8 = 16;
/// A read may have to look in every unmerged file, so no more should be added once there are this many. A merge takes
/// all the unmerged files, so the further merges fall behind, the fewer times they copy each row.
pub const MOST_UNMERGED: usize = 64;
/// One thread merges slower than a disk writes.
const MERGES_AT_ONCE: usize = 4;
/// The files that concurrent merges have open, besides one from each sorted run.
const MERGING_FILES: usize = 3 * MERGES_AT_ONCE;
/// `lsm-tree`'s bookkeeping is quadratic in the number of files. Beyond this many, files are made larger.
const FEW_FILES: u64 = 256;
/// The sequence number at which reads see the newest row, and merges keep no older one.
const NEWEST: SeqNo = SeqNo::MAX;
pub const SSTABLE_FOLDER: &str = "tables";
/// The file that starts with the number of the current version.
pub const CURRENT: &str = "current";

pub struct Tree {
    tree: AnyTree,
    /// The files that reads see. `lsm-tree`'s own list is locked while it syncs the next version, which would stall
    /// reads.
    snapshot: RwLock<Arc<Snapshot>>,
    indexes: IndexCache,
    pub damage: Damage,
    mergers: Mergers,
    folder: PathBuf,
    least_file_bytes: u64,
    /// [`MOST_UNMERGED`], or fewer if a merge could not have that many open.
    most_unmerged: usize,
}

/// Calls `lsm-tree`, and converts its errors. It panics on some damage, and a worker that died would leave writers
/// waiting, so a panic becomes an error too.
pub fn attempt_as<T>(kind_of_damage: ErrorKind, work: impl FnOnce() -> lsm_tree::Result<T>) -> Result<T> {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(lsm_tree::Error::Io(error))) => {
            descriptors::make_room_after(&error);
            Err(error.into())
        }
        Ok(Err(error)) => Err(Error::new(kind_of_damage, damaged(format_args!("{error:?}")).to_string())),
        Err(_) => Err(error!(Io, "its engine panicked")),
    }
}

/// Calls a tree that is already open, in which damage is an I/O error and no longer the caller's bad input.
pub fn attempt<T>(work: impl FnOnce() -> lsm_tree::Result<T>) -> Result<T> {
    attempt_as(ErrorKind::Io, work)
}

fn sstable_path(file: &Table) -> PathBuf {
    Path::new(SSTABLE_FOLDER).join(file.id().to_string())
}

fn is_numbered(path: &str, prefix: &str) -> bool {
    path.strip_prefix(prefix).is_some_and(|rest| rest.parse::<u64>().is_ok_and(|number| number.to_string() == rest))
}

/// Whether a tree could have a file at this path, which has forward slashes.
fn is_own_path(path: &str) -> bool {
    [CURRENT, LOST].contains(&path) || is_numbered(path, "v") || is_numbered(path, &format!("{SSTABLE_FOLDER}/"))
}

/// The files in a folder that are named as a tree's are.
pub fn files_in(folder: &Path) -> std::io::Result<Vec<PathBuf>> {
    let mut paths = names_in(folder)?;
    if folder.join(SSTABLE_FOLDER).is_dir() {
        paths.extend(names_in(&folder.join(SSTABLE_FOLDER))?.iter().map(|name| format!("{SSTABLE_FOLDER}/{name}")));
    }
    let paths = paths.iter().filter(|path| is_own_path(path)).map(|path| folder.join(path));
    Ok(paths.filter(|path| path.is_file()).collect())
}

/// Checks that `paths` could be a tree's [`Tree::files`]. Without [`CURRENT`] a tree opens as new, and loses every row.
pub fn check_paths<'a>(paths: impl Iterator<Item = &'a str>) -> Result<()> {
    let mut seen = HashSet::new();
    for path in paths {
        if !is_own_path(path) || !seen.insert(path) {
            return Err(damaged(format_args!("it lists {path:?}, which is no file of a store, or is listed twice")));
        }
    }
    let is_whole = seen.contains(CURRENT) && seen.iter().any(|path| is_numbered(path, "v"));
    if is_whole { Ok(()) } else { Err(damaged("its manifest leaves out a file that every store has")) }
}

impl Tree {
    /// Opens or creates a tree. `least_file_bytes` is the smallest target size of a file, and the index cache's size.
    pub fn open(folder: &Path, least_file_bytes: u64) -> Result<Self> {
        let writes = SequenceNumberCounter::default();
        let config = || {
            Config::new(folder, writes.clone(), SequenceNumberCounter::default())
                // Reads never go through `lsm-tree`. With no table of descriptors, it would keep every file open.
                .use_descriptor_table(Some(Arc::new(DescriptorTable::new(1))))
                .use_cache(Arc::new(Cache::with_capacity_bytes(0)))
                .with_compaction_filter_factory(Some(Arc::new(mergers::Hook)))
                // The default follows a feature that any other crate in the build could turn on.
                .data_block_compression_policy(CompressionPolicy::all(CompressionType::None))
                // New files use the first level's policy. They are many, so their filters need few false positives.
                .filter_policy(FilterPolicy::new([16.0, 16.0, 10.0].map(|bits| Bloom(BitsPerKey(bits)))))
                // Indexes and filters are paged, so that memory does not follow the number of rows.
                .index_block_partitioning_policy(PinningPolicy::all(true))
                .filter_block_partitioning_policy(PinningPolicy::all(true))
                .index_block_pinning_policy(PinningPolicy::all(false))
                .filter_block_pinning_policy(PinningPolicy::all(false))
        };
        let tree = attempt_as(ErrorKind::InvalidInput, || {
            if let Some(tree) = sstable::unless_damaged(config().open())? {
                return Ok(tree);
            }
            // Opening reads each file's top-level indexes, which can be made again from its rows.
            for path in files_in(folder)?.iter().filter(|path| path.starts_with(folder.join(SSTABLE_FOLDER))) {
                if !sstable::is_undamaged(path)? {
                    sstable::rewrite_from_rows(path)?;
                }
            }
            config().open()
        })?;
        writes.set(tree.get_highest_seqno().map_or(0, |highest| highest + 1));
        let most_unmerged = descriptors::merging_budget().saturating_sub(2 * MERGING_FILES);
        let opened = Self {
            tree,
            snapshot: RwLock::default(),
            indexes: IndexCache::new(least_file_bytes as usize),
            damage: Damage::read(folder)?,
            mergers: Mergers::start(MERGES_AT_ONCE)?,
            folder: folder.into(),
            least_file_bytes,
            most_unmerged: most_unmerged.clamp(LEAST_MERGED.into(), MOST_UNMERGED),
        };
        opened.change(|| Ok(())).map(|()| opened)
    }

    /// Reads all of the tree in `folder`, drops its damaged blocks, and records whose rows they had. If this fails, an
    /// older row may have taken a lost one's place, and the folder must not be used.
    pub fn repair(folder: &Path, least_file_bytes: u64) -> Result<()> {
        let opened = Self::open(folder, least_file_bytes)?;
        let snapshot = opened.snapshot.read().clone();
        let survey = attempt(|| salvage::survey(&snapshot, &opened.indexes))?;
        opened.damage.lose(survey.lost);
        opened.damage.write(folder)?;
        attempt(|| {
            if !survey.stale.is_empty() {
                let mut file = opened.tree.ingestion()?;
                survey.stale.iter().try_for_each(|key| file.write_tombstone(key.to_be_bytes()))?;
                file.finish()?;
            }
            survey.damaged.into_iter().try_for_each(salvage::drop_damaged_blocks)
        })
    }

    /// Runs `work` that reads whole files, and so cannot get past a damaged block. If it meets one, a repair is due.
    fn attempt_noting_damage<T>(&self, work: impl FnOnce() -> lsm_tree::Result<T>) -> Result<T> {
        attempt(|| work().inspect_err(|error| _ = is_damage(error).then(|| self.damage.note_damaged_block())))
    }

    /// Runs `work`, and then updates the snapshot to the files that it leaves, even if it failed.
    fn change<T>(&self, work: impl FnOnce() -> lsm_tree::Result<T>) -> Result<T> {
        let outcome = self.attempt_noting_damage(work);
        // This lock keeps an older snapshot from replacing a newer one, and lets reads go on.
        let shown = self.snapshot.upgradable_read();
        let newest = attempt(|| {
            let version = self.tree.current_version();
            shown.next(self.tree.id(), version.iter_levels().flat_map(|level| level.iter()).map(|run| &run[..]))
        });
        // Dropping the old snapshot may delete files, so it is dropped after the lock is released.
        let old =
            newest.map(|newest| std::mem::replace(&mut *RwLockUpgradableReadGuard::upgrade(shown), newest.into()));
        outcome.and_then(|value| old.map(|_| value))
    }

    /// Passes `found` the label that came with each key, and what the files have for the key. Sorted keys are fastest.
    pub fn get<T>(&self, keys: impl Iterator<Item = (u64, T)>, mut found: impl FnMut(T, Lookup)) -> Result<()> {
        let snapshot = self.snapshot.read().clone();
        attempt(|| {
            let mut search = snapshot.search(&self.indexes);
            for (key, label) in keys {
                match search.find(key)? {
                    Lookup::Absent if self.damage.covers(key) => found(label, Lookup::Damaged),
                    lookup => found(label, lookup),
                }
            }
            Ok(())
        })
    }

    #[cfg(test)]
    pub fn row(&self, key: u64) -> Option<Vec<u8>> {
        let mut copy = None;
        let keep = |(), lookup| {
            if let Lookup::Row(row) = lookup {
                copy = Some(row.to_vec());
            }
        };
        self.get([(key, ())].into_iter(), keep).unwrap();
        copy
    }

    pub fn scan(&self, keys: Range<u64>, visit: &mut dyn FnMut(u64, &[u8]) -> ControlFlow<()>) -> Result<()> {
        let snapshot = self.snapshot.read().clone();
        self.attempt_noting_damage(|| snapshot.scan(&self.indexes, keys, visit))
    }

    /// Writes and syncs a file of at least one row, given in the order of their keys. They supersede all earlier rows.
    pub fn add<'a>(&self, mut rows: impl Iterator<Item = (u64, &'a [u8])>) -> Result<()> {
        self.change(|| {
            let mut file = self.tree.ingestion()?;
            rows.try_for_each(|(key, row)| file.write(key.to_be_bytes(), row))?;
            file.finish()
        })
    }

    /// How many files were added and not yet merged. A tree that has panicked says none, and fails at its next use.
    pub fn unmerged(&self) -> usize {
        attempt(|| Ok(self.tree.level_table_count(0))).ok().flatten().unwrap_or(0)
    }

    /// Whether no more files should be added until some are merged.
    pub fn is_crowded(&self) -> bool {
        self.unmerged() >= self.most_unmerged
    }

    pub fn bytes(&self) -> u64 {
        self.snapshot.read().files().map(|file| file.table.metadata.file_size).sum()
    }

    pub fn has(&self, waste: Waste) -> bool {
        self.snapshot.read().space.has(waste, self.least_file_bytes / 4)
    }

    pub fn wants_merge(&self) -> bool {
        self.unmerged() >= LEAST_MERGED.into() || self.has(Waste::WorthMerging)
    }

    /// The target size of a merged file. The first level grows with it and is rewritten most often, so it grows only as
    /// the square root of the tree's size.
    fn file_bytes(&self) -> u64 {
        self.least_file_bytes * (self.tree.disk_space() / self.least_file_bytes / FEW_FILES).isqrt().max(1)
    }

    fn reserve_files_to_merge(&self) -> Reserved {
        let runs = self.snapshot.read().run_count();
        Reserved::wait_for(runs + MERGING_FILES)
    }

    /// Merges all the files, which leaves only the newest rows.
    pub fn merge_all(&self) -> Result<()> {
        let _reserved = self.reserve_files_to_merge();
        self.change(|| self.tree.major_compact(self.file_bytes(), NEWEST))
    }

    /// Does the most urgent merges that share no file, and says whether there was one.
    pub fn merge(&self) -> Result<bool> {
        if self.has(Waste::WorthMerging) {
            return self.merge_all().map(|()| true);
        }
        let _reserved = self.reserve_files_to_merge();
        self.change(|| {
            let (version, file_bytes) = (self.tree.current_version(), self.file_bytes());
            let levels = version.iter_levels().skip(1).filter(|level| !level.is_empty()).count();
            let (before, full_files) = (version.id(), self.tree.disk_space() / self.least_file_bytes);
            // Holding the version would keep the merges' input files on disk.
            drop(version);
            let first_level_bytes = file_bytes * u64::from(LEAST_MERGED);
            let ratios = space::level_ratios(first_level_bytes, levels.saturating_sub(1), self.snapshot.read().space);
            let strategy = Leveled::default().with_l0_threshold(LEAST_MERGED).with_table_target_size(file_bytes);
            let strategy = strategy.with_level_ratio_policy(ratios);
            match self.level_above_a_gap() {
                Some(level) => self.tree.compact(Arc::new(MoveDown(level, level + 1)), NEWEST)?,
                None => self.mergers.run(|| self.tree.compact(Arc::new(strategy.clone()), NEWEST))?,
            }
            let is_idle = || self.tree.current_version().id() == before;
            // The strategy may choose no merge even though writers wait. And it never joins files that do not
            // overlap, such as those of many small flushes of rising ids.
            let is_littered = self.tree.table_count() as u64 > FEW_FILES + 4 * full_files;
            if is_idle() && (self.is_crowded() || is_littered) {
                self.tree.major_compact(file_bytes, NEWEST)?;
            }
            Ok(!is_idle())
        })
    }

    /// Finds a merged level with an empty one below it. With debug assertions on, the leveled strategy panics at that.
    fn level_above_a_gap(&self) -> Option<u8> {
        let is_empty = |level: u8| self.tree.level_table_count(level.into()).map(|files| files == 0);
        (1..self.tree.tree_config().level_count)
            .find(|&level| [level, level + 1].map(is_empty) == [Some(false), Some(true)])
    }

    /// The files from which the tree would reopen as it is now, unless a write has failed. No write may be under way.
    pub fn files(&self) -> Result<Vec<EngineFile>> {
        Ok(self.version()?.1)
    }

    /// The number of the current version, and its files. It first writes the file of lost keys, if there are any.
    fn version(&self) -> Result<(u64, Vec<EngineFile>)> {
        let version = attempt(|| Ok(self.tree.current_version()))?;
        let lost = self.damage.write(&self.folder)?.then(|| LOST.into());
        let small = [CURRENT.into(), format!("v{}", version.id())].into_iter().chain(lost);
        let small = small.map(|name: String| (name.into(), false));
        let sstable = version.iter_tables().map(|table| (sstable_path(table), true));
        let files = small.chain(sstable).map(|(path, is_sstable)| EngineFile { path, is_sstable });
        Ok((version.id(), files.collect()))
    }

    /// Whether `version` is the current one on disk. A write that failed at its very end has left its own there.
    fn is_current(&self, version: u64) -> Result<bool> {
        Ok(fs::read(self.folder.join(CURRENT))?.starts_with(&version.to_le_bytes()))
    }

    /// Passes `keep` the [`Self::files`] while no merge can replace them. Returns false, without calling `keep`, if a
    /// merge just has.
    pub fn hold(&self, keep: &mut dyn FnMut(&[EngineFile]) -> Result<()>) -> Result<bool> {
        let (version, files) = self.version()?;
        let _held = attempt(|| Ok(self.tree.get_version_history_lock()))?;
        if self.is_current(version)? { keep(&files).map(|()| true) } else { Ok(false) }
    }

    /// Deletes the files that failed writes left, and makes the version in memory current on disk. No write may be
    /// under way.
    pub fn sweep(&self) -> Result<()> {
        if !self.is_current(attempt(|| Ok(self.tree.current_version().id()))?)? {
            // No key is this short, so this drops nothing, and only writes a new version.
            self.change(|| self.tree.drop_range([0]..=[0]))?;
        }
        let version = attempt(|| Ok(self.tree.current_version()))?;
        let kept: HashSet<_> = version.iter_tables().map(|file| self.folder.join(sstable_path(file))).collect();
        for entry in fs::read_dir(self.folder.join(SSTABLE_FOLDER))? {
            Some(entry?.path()).filter(|path| !kept.contains(path)).map_or(Ok(()), fs::remove_file)?;
        }
        Ok(())
    }
}

#[test]
fn many_small_files_of_rising_ids_are_joined() {
    let (folder, files) = (tempfile::tempdir().unwrap(), 2 * FEW_FILES);
    let tree = Tree::open(folder.path(), 1 << 20).unwrap();
    for key in 0..files {
        tree.add([(key, &key.to_le_bytes()[..])].into_iter()).unwrap();
        if tree.wants_merge() {
            while tree.merge().unwrap() {}
        }
    }
    assert!(fs::read_dir(folder.path().join(SSTABLE_FOLDER)).unwrap().count() as u64 <= FEW_FILES + 8);
    assert!((0..files).all(|key| tree.row(key).is_some_and(|row| *row == key.to_le_bytes())));
}

#[test]
fn merges_of_clustered_ids_split_no_level_and_keep_the_newest_rows() {
    let (folder, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
    let (tree, mut newest) = (Tree::open(folder.path(), 256).unwrap(), std::collections::HashMap::new());
    for file in 0..1000u64 {
        let (first, row) = (rng.u64(..100_000), [file.to_le_bytes(); 64].concat());
        let keys = (first..).step_by(1 << rng.u32(..8)).take(8);
        newest.extend(keys.clone().map(|key| (key, row.clone())));
        tree.add(keys.map(|key| (key, &row[..]))).unwrap();
        while tree.wants_merge() && tree.merge().unwrap() {
            assert!(tree.tree.current_version().iter_levels().skip(1).all(|level| level.run_count() <= 1));
        }
    }
    assert!(tree.tree.current_version().iter_levels().skip(1).filter(|level| !level.is_empty()).count() >= 3);
    assert!(newest.into_iter().all(|(key, row)| tree.row(key) == Some(row)));
}

#[test]
fn a_scan_gives_each_keys_newest_row_in_order() {
    let (folder, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(2));
    let (tree, mut newest) = (Tree::open(folder.path(), 1 << 12).unwrap(), std::collections::BTreeMap::new());
    for file in 0..40_u8 {
        let (keys, row) = ((rng.u64(..2000)..).step_by(rng.usize(1..9)).take(100), [file; 200]);
        newest.extend(keys.clone().map(|key| (key, file)));
        tree.add(keys.map(|key| (key, &row[..]))).unwrap();
        while tree.wants_merge() && tree.merge().unwrap() {}
        let (first, mut seen) = (rng.u64(..1000), Vec::new());
        let mut note = |key, row: &[u8]| {
            seen.push((key, row[199]));
            ControlFlow::Continue(())
        };
        tree.scan(first..first + 1500, &mut note).unwrap();
        assert!(newest.range(first..first + 1500).map(|(&key, &file)| (key, file)).eq(seen));
    }
}

#[test]
fn a_scan_ignores_damage_to_a_file_of_later_keys() {
    let folder = tempfile::tempdir().unwrap();
    let tree = Tree::open(folder.path(), 1 << 20).unwrap();
    [0..100, 1000..1100].into_iter().for_each(|keys| tree.add(keys.map(|key| (key, &[7; 64][..]))).unwrap());
    let later = tree.snapshot.read().files().find(|file| file.keys.contains(&1000)).unwrap().table.path.clone();
    let mut bytes = fs::read(&*later).unwrap();
    bytes[100] ^= 1;
    fs::write(&*later, bytes).unwrap();
    let scan = |end| tree.scan(0..end, &mut |_, _| ControlFlow::Continue(()));
    assert!(scan(1000).is_ok() && !tree.damage.needs_repair());
    assert!(scan(1001).is_err() && tree.damage.needs_repair());
}
