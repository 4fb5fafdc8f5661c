//! Trains a factorization machine on a click log, with its tables behind hotrow's cache, and calibrates it.

mod checkpoint;
mod model;
mod run_mark;
mod store;

use std::{io::Write, num::NonZeroUsize, ops::Range, path::PathBuf, time::Instant};

use anyhow::{Result, ensure};
use clap::Parser;
use hotrow::{BackendKind, Calibrator, Device, Placement, Tables, Tensor};
use hotrow_examples::{
    dataset::{Dataset, Ids, batches},
    dump,
    log::{LogArguments, Token},
    metrics::{Metrics, sigmoid},
    program::{self, Printer, tell},
};
use indicatif::{ProgressBar, ProgressStyle};
use model::Model;
use run_mark::RunMark;

/// The calibrator is fitted on this many rows at a time, since each call also visits every bin.
const FIT_ROWS: usize = 1 << 16;
const DIVERGED: &str = "training diverged; lower --lr and --linear-lr";

/// Trains a factorization machine on a click log, with its tables behind hotrow's cache, and calibrates it.
#[derive(Parser)]
#[command(name = "click-model")]
struct Arguments {
    #[command(flatten)]
    log: LogArguments,
    /// Factors for each token
    #[arg(long, default_value = "16")]
    dim: NonZeroUsize,
    /// Passes over the training rows, those of a checkpoint included
    #[arg(long, default_value_t = 3)]
    epochs: usize,
    /// Rows in a step
    #[arg(long, default_value = "256")]
    batch: NonZeroUsize,
    /// The learning rate of the factors
    #[arg(long, default_value_t = 0.2)]
    lr: f32,
    /// The learning rate of the linear weights and the bias
    #[arg(long, default_value_t = 0.3)]
    linear_lr: f32,
    /// Hash each token to a 64-bit key, and train keyed tables, so that no dictionary is needed
    #[arg(long)]
    keys: bool,
    /// Tokens that training sees less often than this share one id. With --keys, they read zeros until it has
    #[arg(long, default_value_t = 1)]
    min_count: u32,
    /// The share of non-clicks to train on. Calibration undoes the bias
    #[arg(long, default_value_t = 1.0, value_parser = share)]
    keep_negatives: f64,
    /// Calibration bins
    #[arg(long, default_value_t = 20)]
    bins: usize,
    /// Decides the split, the sampling and the initial factors. Seeds that differ by 65,536 are alike
    #[arg(long, default_value_t = 0, allow_negative_numbers = true, value_parser = |seed: &str| seed.parse::<i128>().map(|seed| seed as u64))]
    seed: u64,
    /// Write the test rows' labels, logits and calibrated probabilities to this CSV file
    #[arg(long, value_name = "FILE")]
    dump: Option<PathBuf>,
    /// cpu, wgpu, cuda or hip (build with `--features hip`) [default: the best that is there]
    #[arg(long)]
    backend: Option<BackendKind>,
    /// Where the tables live
    #[arg(long, value_enum, default_value = "host")]
    placement: Home,
    /// The device cache for host and disk tables, such as 64KiB or 2GB
    #[arg(long, default_value = "1MiB", value_parser = size)]
    cache_size: u64,
    /// The cache in host memory for disk tables
    #[arg(long, default_value = "64MiB", value_parser = size)]
    l2_size: u64,
    /// The folder to keep the tables in. A run that succeeds replaces what an earlier run on the same log left there
    #[arg(long, value_name = "DIR", required_if_eq("placement", "disk"))]
    store: Option<PathBuf>,
    /// Replace what --store holds even if it is another model
    #[arg(long, requires = "store")]
    overwrite_store: bool,
    /// Save the model to this file after each epoch, and resume from it if it is there
    #[arg(long, value_name = "PATH")]
    checkpoint: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Home {
    Device,
    Host,
    Disk,
}

impl From<Home> for Placement {
    fn from(home: Home) -> Self {
        match home {
            Home::Device => Self::Device,
            Home::Host => Self::Host,
            Home::Disk => Self::Disk,
        }
    }
}

fn size(text: &str) -> Result<u64> {
    Ok(parse_size::parse_size(text)?)
}

fn share(text: &str) -> Result<f64> {
    let share = text.parse()?;
    ensure!(share > 0.0 && share <= 1.0, "it must be above 0 and at most 1");
    Ok(share)
}

fn main() -> std::process::ExitCode {
    program::exit_code(run(&Arguments::parse()))
}

fn run(arguments: &Arguments) -> Result<()> {
    let has_files = [&arguments.dump, &arguments.store, &arguments.checkpoint].iter().any(|path| path.is_some());
    let out = &mut Printer { outlasts_reader: has_files };
    let device = arguments.backend.map_or_else(Device::best, Device::open)?;
    writeln!(out, "backend    {} ({})", device.backend(), device.name())?;
    let builder = Calibrator::builder(&device, arguments.bins).positive_weight(arguments.keep_negatives);
    let mut calibrator = builder.in_use_above(20).bin_weight(0.9995).build()?;
    let mut data = load(arguments, out)?;
    checkpoint::check_path(arguments)?;
    arguments
        .dump
        .iter()
        .try_for_each(|path| program::check_writable("--dump", path, arguments.log.file.as_deref()))?;

    let (builder, mark) = (Model::builder(&device, &data, arguments), RunMark::new(&data, arguments));
    let has_store = arguments.store.is_some();
    let stored_mark = if has_store && !arguments.overwrite_store { store::mark_of(builder.clone())? } else { None };
    let mut model = Model::new(&device, &data, arguments, builder.seed(mark.full).overwrite_store(has_store).build()?);
    let epochs_done = checkpoint::resume_or_start(&mut model, &data, arguments, &mark, out)?;
    store::check_mark(stored_mark, [mark.full, model.tables.seed()])?;
    let speed = train(&mut model, &data, arguments, epochs_done)?;
    let caveat = if device.is_emulated() { ", emulated on the CPU: not a GPU's speed" } else { "" };
    writeln!(out, "speed      {speed:.0} samples a second{caveat}")?;
    if arguments.keys {
        let (keys, waiting) = model.count_keys()?;
        writeln!(out, "keys       {keys} have a row, and {waiting} are below --min-count")?;
    }
    print_traffic(&model.tables, arguments.placement, out)?;

    let upload = |values: &[f32]| Tensor::vector(&device, values);
    for rows in batches(&data.fit, FIT_ROWS) {
        let labels: Vec<_> = data.labels[rows.clone()].iter().copied().map(f32::from).collect();
        calibrator.accumulate(&upload(&finite_logits(&mut model, rows, arguments)?)?, &upload(&labels)?)?;
    }
    let logits = finite_logits(&mut model, data.test.clone(), arguments)?;
    let mut tables = model.tables;
    // Free the ids, so that scoring can reuse their memory.
    data.ids = Ids::Keys(Vec::new());

    let labels = &data.labels[data.test.clone()];
    let calibrated = calibrator.apply(&upload(&logits)?)?.read()?;

    writeln!(out, "raw        {}", Metrics::new(labels, logits.iter().map(|&logit| sigmoid(logit.into()))))?;
    writeln!(out, "calibrated {}", Metrics::new(labels, calibrated.iter().copied().map(f64::from)))?;
    arguments.dump.iter().try_for_each(|path| dump::write(path, &data.test_numbers(), labels, &logits, &calibrated))?;
    Ok(tables.flush()?)
}

fn finite_logits(model: &mut Model<'_>, rows: Range<usize>, arguments: &Arguments) -> Result<Vec<f32>> {
    let mut logits = Vec::with_capacity(rows.len());
    for batch in batches(&rows, arguments.batch.get()) {
        logits.extend(model.logits(batch)?);
    }
    ensure!(logits.iter().all(|logit| logit.is_finite()), DIVERGED);
    Ok(logits)
}

fn load(arguments: &Arguments, out: &mut Printer) -> Result<Dataset> {
    let (data, origin) = if arguments.keys {
        read(arguments, |columns, _| Ids::Keys(columns))?
    } else {
        read(arguments, |columns, trained| Ids::numbered(columns, trained, arguments.min_count))?
    };
    let ids = match &data.ids {
        Ids::Numbered { counts, .. } => format!(", {} ids", counts.iter().copied().map(u64::from).sum::<u64>()),
        Ids::Keys(_) => String::new(),
    };
    writeln!(out, "log        {origin}, {} columns{ids}", data.ids.columns())?;
    Ok(data)
}

/// Also says where the log came from, and how many rows it has.
fn read<T: Token>(arguments: &Arguments, ids_of: impl FnOnce(Vec<Vec<T>>, usize) -> Ids) -> Result<(Dataset, String)> {
    let (log, origin) = arguments.log.load(arguments.seed)?;
    let origin = format!("{origin}: {} rows", log.labels.len());
    Ok((Dataset::new(log, arguments.seed, arguments.keep_negatives, ids_of)?, origin))
}

/// Trains the remaining epochs, and returns the speed in samples a second.
fn train(model: &mut Model<'_>, data: &Dataset, arguments: &Arguments, epochs_done: usize) -> Result<f64> {
    let (epochs, start) = (arguments.epochs, Instant::now());
    let style = ProgressStyle::with_template("epoch {msg} {wide_bar} {pos}/{len} steps, {eta} left")?;
    for epoch in epochs_done + 1..=epochs {
        let batches = batches(&data.train, arguments.batch.get());
        let bar =
            ProgressBar::new(batches.len() as u64).with_style(style.clone()).with_message(format!("{epoch}/{epochs}"));
        model.train(bar.wrap_iter(batches))?;
        bar.finish_and_clear();
        checkpoint::save(model, data, arguments)?;
        tell(format_args!("epoch {epoch}/{epochs} done after {:.1} s", start.elapsed().as_secs_f64()));
    }
    model.device.wait()?;
    Ok(epochs.saturating_sub(epochs_done) as f64 * data.train.len() as f64 / start.elapsed().as_secs_f64())
}

fn print_traffic(tables: &Tables, placement: Home, out: &mut Printer) -> Result<()> {
    let stats = tables.cache_stats()?;
    match stats.hit_rate() {
        Some(rate) => writeln!(
            out,
            "hit rate   {:.1}% ({} hits, {} misses, {} evictions)",
            100.0 * rate,
            stats.hits,
            stats.misses,
            stats.evictions
        )?,
        None => writeln!(out, "hit rate   none: no row went through the cache")?,
    }
    if placement == Home::Disk {
        let stats = tables.store_stats()?;
        writeln!(
            out,
            "misses     {} from L2, {} from disk, {} new",
            stats.host_hits, stats.disk_reads, stats.fresh_rows
        )?;
    }
    Ok(())
}
