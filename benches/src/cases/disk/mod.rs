//! The `disk` cases: one table of 512-byte rows, far larger than its caches, in hotrow or in a bare engine.

#[cfg(feature = "engines")]
mod embedded;
mod engine;
mod machine;
#[cfg(unix)]
mod plain;
mod rocksdb;
mod tables;

use std::{
    path::{Path, PathBuf},
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use engine::{Bare, EngineKind};
use fastrand::Rng;
use hotrow::Device;
use tables::Trained;

use crate::timing::Figures;

const WIDTH: usize = 128;
const ROW_BYTES: usize = 4 * WIDTH;
/// Few enough that most of their rows are not back in the system's cache.
const COLD_STEPS: u64 = 8;
/// The rows whose ids are multiples of this are checked.
const CHECKED_STRIDE: u64 = 101;

#[derive(Default, clap::Args)]
#[group(id = "disk-arguments")]
pub struct Arguments {
    /// Run the disk cases, in a temporary folder inside this one
    #[arg(long = "disk", value_name = "DIR")]
    pub folder: Option<PathBuf>,
    /// Run them on this bare engine, in place of hotrow
    #[arg(long, value_enum, requires = "folder")]
    engine: Option<EngineKind>,
}

#[derive(serde::Deserialize)]
pub struct Shape {
    rows: u64,
    batch: usize,
    steps: u64,
    cache_mib: u64,
    host_cache_mib: u64,
}

impl Shape {
    /// The batches that reach every row once, scattered.
    fn fill(&self) -> impl Iterator<Item = Vec<u64>> + use<> {
        let (rows, batch) = (self.rows, self.batch as u64);
        (0..rows / batch)
            .map(move |step| (step * batch..(step + 1) * batch).map(|id| id * 2_654_435_761 % rows).collect())
    }

    /// Batches of distinct, uniform ids.
    fn uniform(&self, seed: u64, steps: u64) -> impl Iterator<Item = Vec<u64>> + use<> {
        let (rows, batch, mut rng) = (self.rows, self.batch, Rng::with_seed(seed));
        (0..steps).map(move |_| {
            let mut ids = Vec::new();
            while ids.len() < batch {
                ids.resize_with(batch, || rng.u64(..rows));
                ids.sort_unstable();
                ids.dedup();
            }
            ids
        })
    }
}

/// Rows that start at zero, and fall by one each time that they are trained.
trait Subject {
    fn step(&mut self, ids: Vec<u64>, training: bool) -> Result<()>;
    /// Ends the steps, and makes their changes durable.
    fn flush(&mut self) -> Result<()>;
    fn read(&mut self, id: u64) -> Result<Vec<f32>>;
}

struct Run<'a> {
    shape: &'a Shape,
    folder: &'a Path,
    /// How often each checked row was trained.
    trained: Vec<u16>,
    results: Vec<(&'static str, Figures)>,
}

impl Run<'_> {
    /// Times work that returns how many rows it handled.
    fn measure(&mut self, variant: &'static str, work: impl FnOnce(&mut Self) -> Result<u64>) -> Result<()> {
        let start = Instant::now();
        let (rows, peak_bytes) = machine::with_peak_memory(|| work(self))?;
        let (seconds, mib) = (start.elapsed().as_secs_f64(), |bytes: u64| bytes as f64 / f64::from(1 << 20));
        let figures = vec![
            ("wall_us", 1e6 * seconds * self.shape.batch as f64 / rows as f64),
            ("rows_a_second", rows as f64 / seconds),
            ("process_peak_mib", mib(peak_bytes)),
            ("disk_mib", mib(machine::bytes_in(self.folder))),
        ];
        self.results.push((variant, figures));
        Ok(())
    }

    fn steps(
        &mut self,
        subject: &mut impl Subject,
        batches: impl Iterator<Item = Vec<u64>>,
        training: bool,
    ) -> Result<u64> {
        let mut rows = 0;
        for ids in batches {
            let checked = ids.iter().filter(|&id| training && id % CHECKED_STRIDE == 0);
            checked.for_each(|&id| self.trained[(id / CHECKED_STRIDE) as usize] += 1);
            rows += ids.len() as u64;
            subject.step(ids, training)?;
        }
        subject.flush()?;
        Ok(rows)
    }

    fn all_steps(&mut self, subject: &mut impl Subject) -> Result<()> {
        let shape = self.shape;
        self.measure("fill", |run| run.steps(subject, shape.fill(), true))?;
        self.measure("train", |run| run.steps(subject, shape.uniform(1, shape.steps), true))?;
        self.measure("forward", |run| run.steps(subject, shape.uniform(2, shape.steps), false))?;
        if machine::uncache(self.folder)? {
            self.measure("forward-cold", |run| run.steps(subject, shape.uniform(3, COLD_STEPS), false))?;
        }
        self.check(subject)
    }

    fn check(&self, subject: &mut impl Subject) -> Result<()> {
        ensure!(!self.trained.contains(&0), "the fill missed rows");
        for (id, &count) in (0..).step_by(CHECKED_STRIDE as usize).zip(&self.trained) {
            ensure!(subject.read(id)? == [-f32::from(count); WIDTH], "row {id} is wrong");
        }
        Ok(())
    }
}

pub fn run(device: &Device, shape: &Shape, arguments: &Arguments) -> Result<Vec<(&'static str, Figures)>> {
    let within = arguments.folder.as_ref().context("there is no --disk")?;
    let folder = tempfile::tempdir_in(within).with_context(|| format!("cannot write in {}", within.display()))?;
    let (store, checkpoint) = (folder.path().join("store"), folder.path().join("checkpoint"));
    let trained = vec![0; shape.rows.div_ceil(CHECKED_STRIDE) as usize];
    let mut run = Run { shape, folder: &store, trained, results: Vec::new() };
    if let Some(kind) = arguments.engine {
        run.all_steps(&mut Bare::open(kind, &store, (shape.cache_mib + shape.host_cache_mib) << 20)?)?;
        return Ok(run.results);
    }
    let mut subject = Trained::open(device, &store, shape)?;
    run.all_steps(&mut subject)?;
    run.measure("save", |_| Ok(subject.tables.save(&checkpoint).map(|()| shape.rows)?))?;
    run.measure("load", |_| Ok(subject.tables.load(&checkpoint).map(|()| shape.rows)?))?;
    run.check(&mut subject)?;
    run.results[0].1.push(("peak_mib", device.counters().peak_device_bytes as f64 / f64::from(1 << 20)));
    Ok(run.results)
}

#[test]
fn a_small_shape_runs_and_passes_its_check() {
    let shape = Shape { rows: 4096, batch: 256, steps: 3, cache_mib: 0, host_cache_mib: 1 };
    let device = Device::open(hotrow::BackendKind::Cpu).unwrap();
    for engine in [None].into_iter().chain(cfg!(unix).then_some(Some(EngineKind::Plain))) {
        let results = run(&device, &shape, &Arguments { folder: Some(std::env::temp_dir()), engine }).unwrap();
        assert_eq!([results[0].0, results[1].0, results[2].0], ["fill", "train", "forward"]);
        assert!(results.iter().all(|(_, figures)| figures.iter().all(|&(_, value)| value > 0.0)), "{results:?}");
    }
}
