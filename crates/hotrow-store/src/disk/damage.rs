//! Records which rows were lost to damaged blocks, so that a read of one fails and never returns an older value.

use std::{
    fs, io,
    ops::Range,
    path::Path,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use parking_lot::RwLock;

/// The file of lost engine keys: the start and the end of each range, as 8 little-endian bytes. Most stores have none.
pub const LOST: &str = "lost";

/// What an engine knows of damage to its files.
#[derive(Default)]
pub struct Damage {
    needs_repair: AtomicBool,
    /// Sorted, disjoint ranges of engine keys. A key in one is lost unless the engine has a row for it, which was then
    /// written after the damage.
    lost: RwLock<Vec<Range<u64>>>,
}

impl Damage {
    pub(super) fn read(folder: &Path) -> io::Result<Self> {
        let path = folder.join(LOST);
        Ok(if path.try_exists()? { Self::decode(&fs::read(path)?) } else { Self::default() })
    }

    /// From the bytes of a [`LOST`] file.
    pub(super) fn decode(bytes: &[u8]) -> Self {
        let (words, damage) = (bytemuck::pod_collect_to_vec::<u8, u64>(bytes), Self::default());
        damage.lose(words.as_chunks().0.iter().map(|&[start, end]| start..end));
        damage
    }

    /// Writes the [`LOST`] file if any engine key is lost, and returns whether it did.
    pub(super) fn write(&self, folder: &Path) -> io::Result<bool> {
        let words: Vec<_> = self.lost.read().iter().flat_map(|keys| [keys.start, keys.end]).collect();
        if !words.is_empty() {
            fs::write(folder.join(LOST), bytemuck::cast_slice(&words))?;
        }
        Ok(!words.is_empty())
    }

    /// Notes that a merge or a scan has met a damaged block, which will stop every later one until it is repaired.
    pub(super) fn note_damaged_block(&self) {
        self.needs_repair.store(true, Relaxed);
    }

    pub(super) fn needs_repair(&self) -> bool {
        self.needs_repair.load(Relaxed)
    }

    pub(super) fn lose(&self, more: impl IntoIterator<Item = Range<u64>>) {
        let mut lost = self.lost.write();
        lost.extend(more);
        lost.sort_unstable_by_key(|keys| keys.start);
        lost.dedup_by(|next, kept| {
            let joins = next.start <= kept.end;
            if joins {
                kept.end = kept.end.max(next.end);
            }
            joins
        });
    }

    /// Whether an engine key is lost, given that the engine has no row for it.
    pub(super) fn covers(&self, key: u64) -> bool {
        let lost = self.lost.read();
        lost.get(lost.partition_point(|keys| keys.end <= key)).is_some_and(|keys| keys.contains(&key))
    }

    /// The ranges within `keys` for which [`Self::covers`] holds.
    pub(super) fn within(&self, keys: Range<u64>) -> Vec<Range<u64>> {
        let part = |lost: &Range<u64>| lost.start.max(keys.start)..lost.end.min(keys.end);
        self.lost.read().iter().map(part).filter(|part| !part.is_empty()).collect()
    }

    /// Makes the lost rows among `keys` count as never written.
    pub(super) fn forget(&self, keys: Range<u64>) {
        let kept = [self.within(0..keys.start), self.within(keys.end..u64::MAX)].concat();
        *self.lost.write() = kept;
    }
}
