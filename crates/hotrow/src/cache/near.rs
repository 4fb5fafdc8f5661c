//! Sharing out the near overflow entries, which are in device memory, among the groups.
//!
//! Only a fraction of a batch's ids miss, so room for the worst case would mostly lie idle. A row that finds no near
//! entry takes a far one, which is slower, so a wrong guess here costs only speed. Each group has entries of its own,
//! because a miss can swap only with a victim of its own width.

use hotrow_backend::{Download, Launcher, kernel::BatchIndex, records::Run};

use super::shape::{CacheShape, GroupShape};
use crate::Result;

/// The least that the groups have together.
const LEAST_BYTES: f64 = (1 << 20) as f64;
/// The groups have at most half as much as their ways take, or this if it is more.
const SMALL_BUDGET_BYTES: f64 = (256 << 20) as f64;

/// For each cached group, the overflow entries that it is expected to need for each id in flight.
#[derive(Clone)]
pub struct Needs(Vec<f64>);

impl Needs {
    /// What is usual, if the features have equally many ids.
    pub fn guessed(shape: &CacheShape) -> Self {
        // As many bytes as the weights of a quarter of the ids. With state for each column a row is two or three times
        // as large, and a quarter of the ids could outgrow the cache.
        let need = |GroupShape { feature_share, format, .. }: &GroupShape| {
            feature_share * format.without_state().bytes() as f64 / format.bytes() as f64 / 4.0
        };
        Self(shape.groups.iter().map(need).collect())
    }

    /// Waits, and returns what batches like a sorted one will need. The compute stream must be behind the sort.
    pub fn measured(launcher: &Launcher, shape: &CacheShape, index: &BatchIndex) -> Result<Self> {
        let mut bounds = vec![0_u32; shape.records.len() + 1];
        if index.ids > 0 {
            let into = bytemuck::cast_slice_mut(&mut bounds);
            launcher.download(&mut [Download { buffer: &index.group_runs, offset: 0, into }])?;
        }
        if bounds.last() == Some(&0) {
            return Ok(Self::guessed(shape));
        }
        let mut firsts = vec![Run::default(); bounds.len()];
        let ranges = bounds.iter().zip(&mut firsts).map(|(&run, first)| Download {
            buffer: &index.runs,
            offset: run as usize * size_of::<Run>(),
            into: bytemuck::bytes_of_mut(first),
        });
        launcher.download(&mut Vec::from_iter(ranges))?;
        let need = |&GroupShape { number, ways, .. }: &GroupShape| {
            let rows = f64::from(bounds[number + 1] - bounds[number]);
            let ids = f64::from(firsts[number + 1].start - firsts[number].start).max(1.0);
            // The more a batch repeats its own rows, the more of them are hot enough to be cached. With power laws of
            // exponent 0 to 1.3 and caches of 2% to 10%, this is 1 to 1.8 times the rows that miss.
            (rows * (rows / ids).sqrt()).max(rows - f64::from(ways)) / index.ids as f64
        };
        Ok(Self(shape.groups.iter().map(need).collect()))
    }

    /// Each group's near entries, when `held_ids` are in flight.
    pub fn entries(&self, shape: &CacheShape, held_ids: usize) -> Vec<u64> {
        let (held, row_bytes) = (held_ids as f64, |group: &GroupShape| group.format.bytes() as f64);
        let wanted = shape.groups.iter().zip(&self.0).map(|(group, need)| {
            // The batch that was measured may be far from the usual.
            let least = (LEAST_BYTES / shape.groups.len() as f64 / row_bytes(group)).max(f64::from(group.ways) / 8.0);
            let most = if group.gains_by_near { held.min(group.displaceable_rows() as f64) } else { 0.0 };
            (need * held).max(least).min(most)
        });
        let wanted = Vec::from_iter(wanted);
        let bytes: f64 = shape.groups.iter().zip(&wanted).map(|(group, entries)| entries * row_bytes(group)).sum();
        let of_ways: f64 = shape.groups.iter().map(|group| f64::from(group.ways) * row_bytes(group)).sum();
        let scale = ((of_ways / 2.0).max(SMALL_BUDGET_BYTES) / bytes).min(1.0);
        wanted.into_iter().map(|entries| (entries * scale) as u64).collect()
    }
}
