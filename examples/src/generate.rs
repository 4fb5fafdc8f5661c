//! A made-up click log, for when there is no file.

use crate::{log::Log, metrics::sigmoid, random::uniform};

const ROWS: usize = 200_000;
/// Users, items and hours.
const TOKENS: [u32; 3] = [50_000, 20_000, 24];

/// Popularity follows a power law. Each token has a bias, and users and items have tastes that match or clash.
pub fn generate<T: From<u32>>(seed: u64) -> Log<T> {
    // Nothing else in the examples uses the random streams from 128 up.
    let draw = |stream: usize, index: usize| uniform(seed, 128 + stream as u64, index);
    let column =
        |column: usize| (0..ROWS).map(|row| f64::from(TOKENS[column] + 1).powf(draw(column, row)) as u32 - 1).collect();
    let columns: Vec<Vec<u32>> = (0..TOKENS.len()).map(column).collect();
    let label = |row: usize| {
        let hidden = |kind: usize, column: usize| 2.0 * draw(4 * kind + column, columns[column][row] as usize) - 1.0;
        let logit = hidden(1, 0) + hidden(1, 1) + hidden(1, 2) + 3.0 * hidden(2, 0) * hidden(2, 1) - 1.0;
        draw(3, row) < sigmoid(logit)
    };
    let labels = (0..ROWS).map(label).collect();
    Log { labels, columns: columns.into_iter().map(|column| column.into_iter().map(T::from).collect()).collect() }
}
