//! A fingerprint (the mark) that tells one run's checkpoint or store from another's. It is passed as the tables' seed,
//! because checkpoints and stores both keep the seed. Only keyed tables draw their initial factors from it.

use hotrow_examples::dataset::{Dataset, Ids};

use crate::Arguments;

/// For error messages: what may differ between two runs that have different marks.
pub const OTHER_RUN: &str = "a run with another log, --label, --positive-at, --ignore, --bucket, --keys, --min-count, \
                             --keep-negatives, --seed, --batch or --dim";

pub struct RunMark {
    /// Covers every label and id, and so the log and each option that says how to read it.
    pub full: u64,
    /// Covers only the seed and the sizes. Checkpoints from release 0.1.0 have this mark.
    pub of_sizes: u64,
}

impl RunMark {
    pub fn new(data: &Dataset, arguments: &Arguments) -> Self {
        let (rows, batch) = (data.train.len() as u64, arguments.batch.get() as u64);
        let of_sizes = arguments.seed ^ rows.reverse_bits() ^ batch.rotate_left(16);
        let mut checksum = crc32fast::Hasher::new();
        checksum.update(bytemuck::cast_slice(&data.labels));
        match &data.ids {
            Ids::Numbered { columns, .. } => columns.iter().for_each(|ids| checksum.update(bytemuck::cast_slice(ids))),
            Ids::Keys(columns) => {
                columns.iter().for_each(|keys| checksum.update(bytemuck::cast_slice(keys)));
                checksum.update(&arguments.min_count.to_le_bytes());
            }
        }
        Self { full: of_sizes ^ (u64::from(checksum.finalize()) << 1 | 1), of_sizes }
    }
}
