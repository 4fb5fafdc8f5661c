//! Fits histogram bins to a file of logits and labels, and reports on held-out rows whether they help.

mod plot;
mod scored;

use std::{io::Write, path::PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use hotrow::{BackendKind, Calibrator, Device, Logits, Tensor};
use hotrow_examples::{delimited::Decimal, program, random::shuffled};
use scored::{Row, Scored};

/// Fits histogram bins to a file of logits and labels, and reports on held-out rows whether they help.
///
/// Columns are given by name, or by position from 1.
#[derive(Parser)]
#[command(name = "calibrate")]
struct Arguments {
    /// A file with commas, tabs or semicolons, which may be gzipped
    file: PathBuf,
    /// The column of logits: a model's scores before the sigmoid
    #[arg(long, value_name = "COLUMN")]
    logit: String,
    /// The column of labels: 0 and 1, false and true, or no and yes
    #[arg(long, value_name = "COLUMN")]
    label: String,
    /// A column whose every value gets its own bins. Rows where it is empty share a further set
    #[arg(long, value_name = "COLUMN")]
    segment: Option<String>,
    /// The decimal mark, for a file whose numbers leave it in doubt
    #[arg(long)]
    decimal: Option<Decimal>,
    /// Draw the reliability diagram
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// Save the calibrator, for `Calibrator::load`
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// The share of negatives that training kept
    #[arg(long, visible_alias = "keep-negatives", default_value_t = 1.0)]
    positive_weight: f64,
    /// Bins in each segment
    #[arg(long, default_value_t = 20)]
    bins: usize,
    /// Give the bins equal numbers of rows, and not equal widths
    #[arg(long)]
    equal_counts: bool,
    /// A bin is used only if it has more rows than this
    #[arg(long, default_value_t = 20)]
    in_use_above: u64,
    /// The share of rows that the report is on. The others fit the bins
    #[arg(long, default_value_t = 0.5)]
    held_out: f64,
    /// Decides which rows are held out
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// cpu, wgpu, cuda or hip (build with `--features hip`) [default: the best that is there]
    #[arg(long)]
    backend: Option<BackendKind>,
}

/// Some rows, on the device.
struct Part {
    logits: Tensor<f32>,
    labels: Tensor<f32>,
    segments: Option<Tensor<i32>>,
}

impl Part {
    fn upload(device: &Device, rows: &[Row], segmented: bool) -> hotrow::Result<Self> {
        fn column<T: hotrow::Element>(device: &Device, rows: &[Row], cell: fn(&Row) -> T) -> hotrow::Result<Tensor<T>> {
            Tensor::vector(device, &rows.iter().map(cell).collect::<Vec<_>>())
        }
        Ok(Self {
            logits: column(device, rows, |row| row.logit)?,
            labels: column(device, rows, |row| row.label.into())?,
            segments: segmented.then(|| column(device, rows, |row| row.segment)).transpose()?,
        })
    }

    fn logits(&self) -> Logits<'_, f32> {
        self.segments.as_ref().map_or((&self.logits).into(), |segments| Logits::with_segments(&self.logits, segments))
    }
}

fn main() -> std::process::ExitCode {
    program::exit_code(run(&Arguments::parse()))
}

fn run(arguments: &Arguments) -> Result<()> {
    let file = &arguments.file;
    for (flag, output) in [("--plot", &arguments.plot), ("--save", &arguments.save)] {
        output.iter().try_for_each(|output| program::check_output(flag, output, file))?;
    }
    let [plot, save] = [&arguments.plot, &arguments.save].map(|path| path.as_deref().map(program::resolved));
    ensure!(plot.is_none() || plot != save, "--plot and --save name the same file");
    let is_svg = |path: &PathBuf| path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("svg"));
    ensure!(arguments.plot.iter().all(is_svg), "--plot writes SVG, so its file must end in .svg");
    let Scored { rows, segments } =
        Scored::read(arguments).with_context(|| format!("cannot read {}", file.display()))?;
    let (fit, held_out) = split(rows, arguments)?;

    let device = arguments.backend.map_or_else(Device::best, Device::open)?;
    let mut builder = Calibrator::builder(&device, arguments.bins)
        .positive_weight(arguments.positive_weight)
        .in_use_above(arguments.in_use_above)
        .segments(segments.len());
    if arguments.equal_counts {
        builder = builder.equal_counts(&fit.iter().map(|row| row.logit).collect::<Vec<_>>());
    }
    let mut calibrator = builder.build()?;
    let parts =
        (Part::upload(&device, &fit, !segments.is_empty())?, Part::upload(&device, &held_out, !segments.is_empty())?);
    calibrator.accumulate(parts.0.logits(), &parts.0.labels)?;
    let report = calibrator.report(parts.1.logits(), &parts.1.labels)?;

    arguments.save.iter().try_for_each(|path| calibrator.save(path))?;
    arguments.plot.iter().try_for_each(|path| plot::write(path, &report))?;

    let out = &mut std::io::stdout().lock();
    writeln!(out, "backend    {} ({})", device.backend(), device.name())?;
    writeln!(out, "rows       {} to fit the bins, {} held out", fit.len(), held_out.len())?;
    if !segments.is_empty() {
        // Whoever loads the calibrator needs every segment's number.
        let shown = if arguments.save.is_some() { usize::MAX } else { 10 };
        let numbered = segments.iter().take(shown).enumerate().map(|(number, name)| format!("{number}={name:?}"));
        let more = if segments.len() > shown { " ..." } else { "" };
        writeln!(out, "segments   {}: {}{more}", segments.len(), numbered.collect::<Vec<_>>().join(" "))?;
    }
    let examples = calibrator.counts()?.0;
    let in_use = examples.iter().filter(|&&examples| examples > arguments.in_use_above as f64).count();
    writeln!(out, "in use     {in_use} of {} bins\n\n{report}", examples.len())?;
    Ok(())
}

/// The rows to fit on, and those to hold out.
fn split(rows: Vec<Row>, &Arguments { held_out: share, seed, .. }: &Arguments) -> Result<(Vec<Row>, Vec<Row>)> {
    ensure!(share > 0.0 && share < 1.0, "--held-out is {share}, and must be above 0 and below 1");
    let mut fit: Vec<_> = shuffled(seed, 3, rows.len()).into_iter().map(|row| rows[row]).collect();
    let held_out = ((rows.len() as f64 * share).round() as usize).clamp(1, rows.len() - 1);
    let held_out = fit.split_off(rows.len() - held_out);
    Ok((fit, held_out))
}
