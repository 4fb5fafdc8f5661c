//! From a log to ids: the split, the sampling of negatives, and a dictionary for each column.

use anyhow::{Context, Result, ensure};

use crate::{
    log::Log,
    random::{shuffled, uniform},
};

/// A log that is ready to train on. Rows are numbered as in the log.
pub struct Dataset {
    /// Whether each row is a click.
    pub labels: Vec<bool>,
    /// Each column's id for each row. Rare and unseen tokens have id 0.
    pub ids: Vec<Vec<u32>>,
    /// How many ids each column has.
    pub id_counts: Vec<u32>,
    /// Four fifths of the rows, shuffled, less the negatives that were dropped.
    pub train: Vec<u32>,
    /// Half of the other rows, to fit the calibrator on.
    pub fit: Vec<u32>,
    /// The rest.
    pub test: Vec<u32>,
}

impl Dataset {
    /// Keeps a share of the training negatives, and gives an id to each token that is then seen `min_count` times.
    pub fn new(Log { labels, columns: mut ids }: Log, seed: u64, keep_negatives: f64, min_count: u32) -> Result<Self> {
        let rows = labels.len();
        let count =
            rows.try_into().ok().with_context(|| format!("the log has {rows} rows; the limit is {}", u32::MAX))?;
        let mut train = shuffled(seed, 1, count);
        let fit_start = rows * 4 / 5;
        let test = train.split_off(fit_start.midpoint(rows));
        let fit = train.split_off(fit_start);
        train.retain(|&row| labels[row as usize] || uniform(seed, 2, row as usize) < keep_negatives);
        train.shrink_to_fit();
        ensure!(!train.is_empty(), "--keep-negatives leaves no row to train on");
        let id_counts = ids.iter_mut().map(|column| encode(column, &train, min_count)).collect();
        Ok(Self { labels, ids, id_counts, train, fit, test })
    }

    /// The labels of `rows`.
    pub fn labels_of(&self, rows: &[u32]) -> Vec<bool> {
        rows.iter().map(|&row| self.labels[row as usize]).collect()
    }
}

/// Replaces tokens with ids, numbered from 1 as training first sees them. Returns how many ids there are.
fn encode(column: &mut [u32], train: &[u32], min_count: u32) -> u32 {
    let tokens = column.iter().max().map_or(0, |&last| last as usize + 1);
    let (mut seen, mut ids, mut count) = (vec![0; tokens], vec![0; tokens], 1);
    let trained = || train.iter().map(|&row| column[row as usize] as usize);
    trained().for_each(|token| seen[token] += 1);
    for token in trained() {
        if ids[token] == 0 && seen[token] >= min_count {
            (ids[token], count) = (count, count + 1);
        }
    }
    column.iter_mut().for_each(|token| *token = ids[*token as usize]);
    count
}
