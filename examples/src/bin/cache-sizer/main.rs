//! Replays a click log through hotrow's cache at several sizes, on the CPU.

mod optimum;
mod plot;
mod replay;
mod row;

use std::{io::Write, num::NonZeroUsize, path::PathBuf};

use anyhow::{Result, ensure};
use clap::Parser;
use hotrow::{BackendKind, CachePolicy, Device};
use hotrow_examples::{log::LogArguments, program};
use indicatif::{BinaryBytes, ProgressBar, ProgressStyle};
use optimum::Optimum;
use replay::Replay;

/// The default cache sizes, as shares of all the tables' rows.
const SHARES: [f64; 8] = [0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0];

/// Prints the hit rate that a click log would have in caches of several sizes, beside the best that any policy could
/// reach. Each column is a table in host memory. It needs no GPU: every backend counts the same hits.
#[derive(Parser)]
#[command(name = "cache-sizer")]
struct Arguments {
    #[command(flatten)]
    log: LogArguments,
    /// Cache sizes, such as 64KiB,1MiB,2GB [default: from 0.5% to all of the tables]
    #[arg(long, value_delimiter = ',', value_parser = |size: &str| parse_size::parse_size(size))]
    sizes: Vec<u64>,
    #[command(flatten)]
    row: row::RowArguments,
    /// Rows of the log in a step. They are taken in the file's order
    #[arg(long, default_value = "256")]
    batch: NonZeroUsize,
    /// Passes over the log
    #[arg(long, default_value = "1")]
    epochs: NonZeroUsize,
    /// Batches that are prefetched at once
    #[arg(long, default_value = "2")]
    in_flight: NonZeroUsize,
    /// The share of the steps that fills the cache, and is not counted
    #[arg(long, default_value_t = 0.25, value_parser = warm_up, allow_negative_numbers = true)]
    warm_up: f64,
    /// Write the curves to this SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
}

fn warm_up(text: &str) -> Result<f64> {
    let share = text.parse()?;
    ensure!((0.0..1.0).contains(&share), "it must be at least 0 and below 1");
    Ok(share)
}

/// The hit rates at one size of cache.
struct Point {
    bytes: u64,
    /// Percentages, in the order of [`CURVES`].
    hit_rates: [f64; 3],
}

const CURVES: [&str; 3] = ["frequency", "LRU", "optimum"];

fn main() -> std::process::ExitCode {
    program::exit_code(run(&Arguments::parse()))
}

fn run(arguments: &Arguments) -> Result<()> {
    let device = Device::open(BackendKind::Cpu)?;
    let out = &mut program::Printer { outlasts_reader: arguments.plot.is_some() };
    let row_bytes = arguments.row.bytes(&device)?;
    let (log, origin) = arguments.log.load::<u32>(0)?;
    arguments
        .plot
        .iter()
        .try_for_each(|path| program::check_writable("--plot", path, arguments.log.file.as_deref()))?;
    let replay = Replay::new(&log, arguments)?;
    let (requests, rows) = (Optimum::of(&replay, 0).requests, replay.table_rows.iter().sum::<u64>());
    let counted = replay.steps - replay.warm_steps;
    let per_step = requests as f64 / counted as f64;
    writeln!(out, "log     {origin}: {} rows, {} columns", log.labels.len(), log.columns.len())?;
    writeln!(out, "tables  {rows} rows of {row_bytes} bytes, {} in all", BinaryBytes(rows * row_bytes))?;
    writeln!(
        out,
        "steps   {counted} counted after {} of warm-up, with {per_step:.0} distinct rows each\n",
        replay.warm_steps
    )?;

    let mut sizes = arguments.sizes.clone();
    if sizes.is_empty() {
        sizes.extend(SHARES.map(|share| (share * rows as f64).ceil() as u64 * row_bytes));
    }
    sizes.sort_unstable();
    sizes.dedup();
    let style = ProgressStyle::with_template("{wide_bar} {percent}%, {eta} left")?;
    let bar = ProgressBar::new((2 * sizes.len()).saturating_mul(replay.steps) as u64).with_style(style);
    let [first, second, third] = CURVES;
    writeln!(
        out,
        "{:>12} {:>11} {:>7} {first:>10} {second:>7} {third:>8} {:>16}",
        "cache", "rows", "share", "fetched a step"
    )?;
    let mut points = Vec::new();
    for bytes in sizes {
        let cached = bytes / row_bytes;
        let hits = |policy| replay.hits(&device, policy, cached, &bar);
        let hits = [hits(CachePolicy::Frequency)?, hits(CachePolicy::Lru)?, Optimum::of(&replay, cached).hits];
        let hit_rates @ [frequency, lru, optimum] = hits.map(|hits| 100.0 * hits as f64 / requests as f64);
        let [size, fetched] =
            [bytes, (requests - hits[0]) * row_bytes / counted as u64].map(|bytes| BinaryBytes(bytes).to_string());
        let (held, share) = (cached.min(rows), 100.0 * cached.min(rows) as f64 / rows as f64);
        bar.suspend(|| {
            writeln!(
                out,
                "{size:>12} {held:>11} {share:>6.1}% {frequency:>9.1}% {lru:>6.1}% {optimum:>7.1}% {fetched:>16}"
            )
        })?;
        points.push(Point { bytes, hit_rates });
    }
    bar.finish_and_clear();
    arguments.plot.iter().try_for_each(|path| plot::write(path, &points))
}
