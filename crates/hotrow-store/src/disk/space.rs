//! How much of a tree's files may be rows that newer ones hide, and how much is too much.

use std::ops::RangeInclusive;

/// The sizes of a tree's files, in bytes.
#[derive(Clone, Copy, Default)]
pub struct Space {
    /// The most that files which share no key hold between them. The newest rows take at least this.
    pub needed: u64,
    total: u64,
}

/// A size of the files beyond what is needed, as a share of that, at which they are all merged into one run.
#[derive(Clone, Copy)]
pub enum Waste {
    /// A flush merges them first, since it keeps its files until the next.
    TooMuchToKeep = 50,
    /// They are merged while writers go on.
    WorthMerging = 100,
    /// Writers wait for that merge.
    TooMuchToWrite = 150,
}

impl Space {
    /// From each file's keys and size.
    pub fn of(files: impl Iterator<Item = (RangeInclusive<u64>, u64)>) -> Self {
        let mut files: Vec<_> = files.collect();
        files.sort_unstable_by_key(|(keys, _)| *keys.end());
        // What the first so many files need.
        let mut needed = vec![0];
        for (place, (keys, bytes)) in files.iter().enumerate() {
            let apart = files.partition_point(|(earlier, _)| earlier.end() < keys.start());
            needed.push(needed[place].max(needed[apart] + bytes));
        }
        Self { needed: needed[files.len()], total: files.iter().map(|(_, bytes)| bytes).sum() }
    }

    /// The first `slack` bytes are free, so that a small store is seldom merged.
    pub fn has(self, waste: Waste, slack: u64) -> bool {
        self.total - self.needed > self.needed * waste as u64 / 100 + slack
    }
}

/// How much larger each merged level may be than the one above it, given how many lie above the last.
///
/// Each would be ten times the size, and the last but one could then be as large as the last, and hide all of it. So
/// they grow only as fast as keeps it to a quarter.
pub fn level_ratios(first_level_bytes: u64, upper_levels: usize, space: Space) -> Vec<f32> {
    const USUAL: f32 = 10.0;
    let (steps, growth) = (upper_levels.saturating_sub(1), space.needed as f32 / 4.0 / first_level_bytes as f32);
    let mut ratios = vec![growth.powf(1.0 / steps.max(1) as f32).clamp(1.0, USUAL); steps];
    ratios.push(USUAL);
    ratios
}

#[test]
fn only_files_that_overlap_can_be_waste() {
    let apart = Space::of([(0..=9, 100), (10..=19, 100), (20..=20, 1)].into_iter());
    assert!(apart.needed == 201 && !apart.has(Waste::TooMuchToKeep, 0));
    let covered = Space::of([(0..=9, 100), (5..=15, 150), (10..=19, 100)].into_iter());
    assert!(covered.needed == 200 && covered.has(Waste::TooMuchToKeep, 49) && !covered.has(Waste::WorthMerging, 0));
}
