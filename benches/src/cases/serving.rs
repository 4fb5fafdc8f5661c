//! The `serve` cases: small requests to a reader, from slices into a slice.

use anyhow::{Result, anyhow, ensure};
use hotrow::{BackendKind, Placement, Precision, Reader, Request};

use super::{bag_shape::Shape, floats::Real};
use crate::meter::{Bench, Pace};

/// Each variant's precision and placement, and its threads if a call is many requests.
pub const VARIANTS: [(&str, Precision, Placement, Option<usize>); 8] = [
    ("f32", Precision::F32, Placement::Device, None),
    ("int8", Precision::Int8, Placement::Device, None),
    ("int4", Precision::Int4, Placement::Device, None),
    ("host", Precision::Int8, Placement::Host, None),
    ("one-thread", Precision::Int8, Placement::Device, Some(1)),
    ("two-threads", Precision::Int8, Placement::Device, Some(2)),
    ("host-one-thread", Precision::Int8, Placement::Host, Some(1)),
    ("host-two-threads", Precision::Int8, Placement::Host, Some(2)),
];
const ROTATING_REQUESTS: usize = 1000;
/// The work of a call that threads share, which must take much longer than starting them does.
const SHARED_CPU_IDS: usize = 2_000_000;
const SHARED_GPU_REQUESTS: usize = 400;

pub struct Requests<'a> {
    shape: &'a Shape,
    ids: Vec<Vec<i64>>,
    offsets: Vec<i64>,
}

pub fn run(bench: &mut Bench, shape: &Shape) -> Result<()> {
    let requests = Requests::new(shape);
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("checkpoint");
    shape.tables_builder(bench.device, Precision::F32).build()?.save(&path)?;
    for (variant, precision, placement, threads) in VARIANTS {
        if !bench.wants(variant) {
            continue;
        }
        let reader = &Reader::builder(bench.device).precision(precision).placement(placement).open(&path)?;
        requests.check(reader)?;
        let mut client = requests.client(reader, 0);
        (0..ROTATING_REQUESTS).try_for_each(|_| client())?;
        let Some(threads) = threads else {
            bench.measure(variant, Pace::Brief, 0, &mut client)?;
            continue;
        };
        let is_cpu = bench.device.backend() == BackendKind::Cpu;
        let each = if is_cpu { SHARED_CPU_IDS / requests.ids[0].len() } else { SHARED_GPU_REQUESTS } / threads;
        let serve = |thread: usize| {
            let mut client = requests.client(reader, thread * ROTATING_REQUESTS / threads);
            (0..each).try_for_each(|_| client())
        };
        let mut call = || {
            std::thread::scope(|scope| {
                let threads = Vec::from_iter((0..threads).map(|thread| scope.spawn(move || serve(thread))));
                threads.into_iter().try_for_each(|thread| thread.join().map_err(|_| anyhow!("a thread panicked"))?)
            })
        };
        bench.measure(variant, Pace::Fresh(2), 0, &mut call)?;
    }
    Ok(())
}

impl<'a> Requests<'a> {
    pub fn new(shape: &'a Shape) -> Self {
        let ids = (0..ROTATING_REQUESTS).map(|number| shape.draw_ids(number, 0)).collect();
        Self { shape, ids, offsets: shape.offsets().into_iter().map(|offset| offset as i64).collect() }
    }

    pub fn request(&self, number: usize) -> Request<'_> {
        Request::new(self.shape.batch, &self.ids[number % ROTATING_REQUESTS], &self.offsets)
    }

    /// Makes one request after another, from number `next` on.
    pub fn client(&self, reader: &Reader, mut next: usize) -> impl FnMut() -> Result<()> {
        let mut output = vec![0.0_f32; self.shape.output().iter().product()];
        move || {
            next += 1;
            Ok(reader.lookup_into(&self.request(next), &mut output)?)
        }
    }

    /// Recomputes the first bag on the host.
    fn check(&self, reader: &Reader) -> Result<()> {
        let (ids, width) = (self.ids[0][..self.offsets[1] as usize].iter().map(|&id| id as u64), self.shape.width(0));
        let rows = reader.edit(|tables| tables.read_rows("0", ids))?;
        for (column, pooled) in reader.lookup(&self.request(0))?[..width].iter().enumerate() {
            let sum = rows[column..].iter().step_by(width).map(|&weight| f64::from(weight)).sum();
            ensure!(pooled.is_near(sum, 1e-5), "the lookup is wrong: {pooled} is not {sum}");
        }
        Ok(())
    }
}
