//! What tells one run's checkpoint or store from another's. It is given to the tables as their seed, which both keep
//! and this model draws nothing from.

use hotrow_examples::dataset::Dataset;

use crate::Arguments;

/// Names what differs between two runs whose marks do.
pub const OTHER_RUN: &str = "a run with another log, --label, --positive-at, --ignore, --bucket, --min-count, \
                             --keep-negatives, --seed, --batch or --dim";

pub struct RunMark {
    /// Covers every label and id, and so the log and each option that says how to read it.
    pub full: u64,
    /// Covers only the seed and the sizes. Release 0.1.0 wrote this one.
    pub of_sizes: u64,
}

impl RunMark {
    pub fn new(data: &Dataset, arguments: &Arguments) -> Self {
        let (rows, batch) = (data.train.len() as u64, arguments.batch.get() as u64);
        let of_sizes = arguments.seed ^ rows.reverse_bits() ^ batch.rotate_left(16);
        let mut checksum = crc32fast::Hasher::new();
        checksum.update(bytemuck::cast_slice(&data.labels));
        data.ids.iter().for_each(|column| checksum.update(bytemuck::cast_slice(column)));
        Self { full: of_sizes ^ (u64::from(checksum.finalize()) << 1 | 1), of_sizes }
    }
}
