//! From a log to ids: the split, the sampling of negatives, and a dictionary for each column unless its tokens are keys.

use std::ops::Range;

use anyhow::{Context, Result, ensure};

use crate::{log::Log, random::uniform, shuffle::Shuffle};

/// Each column's id for each row.
pub enum Ids {
    /// Rare and unseen tokens have id 0.
    Numbered {
        /// The ids.
        columns: Vec<Vec<u32>>,
        /// How many ids each column has.
        counts: Vec<u32>,
    },
    /// The tokens' keys.
    Keys(Vec<Vec<i64>>),
}

impl Ids {
    /// Gives an id to each token that the first `trained` rows show `min_count` times.
    pub fn numbered(mut columns: Vec<Vec<u32>>, trained: usize, min_count: u32) -> Self {
        let counts = columns.iter_mut().map(|column| encode(column, trained, min_count)).collect();
        Self::Numbered { columns, counts }
    }

    /// How many columns there are.
    pub fn columns(&self) -> usize {
        match self {
            Self::Numbered { columns, .. } => columns.len(),
            Self::Keys(columns) => columns.len(),
        }
    }

    /// The ids of some rows, column after column.
    pub fn of_rows(&self, rows: &Range<usize>) -> Vec<i64> {
        match self {
            Self::Numbered { columns, .. } => {
                columns.iter().flat_map(|column| &column[rows.clone()]).map(|&id| id.into()).collect()
            }
            Self::Keys(columns) => columns.iter().flat_map(|column| &column[rows.clone()]).copied().collect(),
        }
    }
}

/// A log that is ready to train on. Its rows are shuffled.
pub struct Dataset {
    /// Whether each row is a click.
    pub labels: Vec<bool>,
    /// The rows' ids.
    pub ids: Ids,
    /// Four fifths of the log's rows, less the negatives that were dropped.
    pub train: Range<usize>,
    /// Half of the other rows, to fit the calibrator on.
    pub fit: Range<usize>,
    /// The remaining rows, to score the model on.
    pub test: Range<usize>,
    shuffle: Shuffle,
}

impl Dataset {
    /// Keeps a share of the training negatives. `ids_of` gets the shuffled columns, and how many rows are for training.
    pub fn new<T: Copy>(
        mut log: Log<T>,
        seed: u64,
        keep_negatives: f64,
        ids_of: impl FnOnce(Vec<Vec<T>>, usize) -> Ids,
    ) -> Result<Self> {
        let rows = log.labels.len();
        let count =
            rows.try_into().ok().with_context(|| format!("the log has {rows} rows; the limit is {}", u32::MAX))?;
        let (shuffle, fit_start) = (Shuffle { seed, rows: count }, rows * 4 / 5);
        shuffle.apply(&mut log, |rank, row, is_click| {
            rank >= fit_start || is_click || uniform(seed, 2, row as usize) < keep_negatives
        });
        let Log { labels, columns } = log;
        let train = 0..fit_start - (rows - labels.len());
        ensure!(!train.is_empty(), "--keep-negatives leaves no row to train on");
        let fit = train.end..train.end.midpoint(labels.len());
        let test = fit.end..labels.len();
        Ok(Self { labels, ids: ids_of(columns, train.end), train, fit, test, shuffle })
    }

    /// Each test row's number in the original log.
    pub fn test_numbers(&self) -> Vec<u32> {
        self.shuffle.last(self.test.len())
    }
}

/// Splits `rows` into ranges of at most `size`.
pub fn batches(rows: &Range<usize>, size: usize) -> impl ExactSizeIterator<Item = Range<usize>> + use<> {
    let end = rows.end;
    rows.clone().step_by(size).map(move |start| start..end.min(start.saturating_add(size)))
}

/// Replaces tokens with ids, numbered from 1 in the order that the first `trained` rows show them. A token seen there
/// fewer than `min_count` times gets id 0. Returns how many ids there are.
fn encode(column: &mut [u32], trained: usize, min_count: u32) -> u32 {
    let tokens = column.iter().max().map_or(0, |&last| last as usize + 1);
    let (mut seen, mut ids, mut count) = (vec![0; tokens], vec![0; tokens], 1);
    let trained = || column[..trained].iter().map(|&token| token as usize);
    trained().for_each(|token| seen[token] += 1);
    for token in trained() {
        if ids[token] == 0 && seen[token] >= min_count {
            (ids[token], count) = (count, count + 1);
        }
    }
    column.iter_mut().for_each(|token| *token = ids[*token as usize]);
    count
}
