//! The `fresh` cases: a reader's lookups while it takes a million changed rows, or a whole checkpoint.

use std::{
    collections::HashSet,
    path::Path,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, ensure};
use hotrow::{Placement, Precision, Reader, internals};

use super::{bag_shape::Shape, serving::Requests};
use crate::meter::{Bench, Pace};

/// Each variant's placement, and whether it takes a whole checkpoint.
pub const VARIANTS: [(&str, Placement, bool); 4] = [
    ("changes", Placement::Device, false),
    ("host-changes", Placement::Host, false),
    ("checkpoint", Placement::Device, true),
    ("host-checkpoint", Placement::Host, true),
];
const CHANGED_ROWS: u64 = 1_000_000;
const IDLE_TIME: Duration = Duration::from_secs(1);
/// The requests from which a cache learns, and those after each of which it has to.
const WARMING_REQUESTS: usize = 5000;
const REQUESTS_A_LESSON: usize = 25;
/// Hit rates are those of batches that no request has had.
const UNSEEN_BATCHES: std::ops::Range<usize> = 1_000_000..1_000_100;

pub fn run(bench: &mut Bench, shape: &Shape) -> Result<()> {
    let (device, requests, folder) = (bench.device, Requests::new(shape), tempfile::tempdir()?);
    let [first, changes, next, served] = ["first", "changes", "next", "served"].map(|name| folder.path().join(name));
    write_files(bench, shape, [&first, &changes, &next])?;
    let replace = |by: &Path| {
        _ = std::fs::remove_file(&served);
        std::fs::hard_link(by, &served)
    };
    for (variant, placement, is_whole) in VARIANTS {
        if !bench.wants(variant) {
            continue;
        }
        replace(&first)?;
        let reader = &Reader::builder(bench.device).precision(Precision::Int8).placement(placement).open(&served)?;
        replace(&next)?;
        let mut client = requests.client(reader, 0);
        for _ in 0..WARMING_REQUESTS / REQUESTS_A_LESSON {
            (0..REQUESTS_A_LESSON).try_for_each(|_| client())?;
            internals::learn(reader)?;
        }
        let idle = latencies_during(&requests, reader, || {
            std::thread::sleep(IDLE_TIME);
            Ok(())
        })?;
        let (old, before, mut busy) = (reader.lookup(&requests.request(0))?, hit_rate(shape, reader)?, Vec::new());
        let mut update = || {
            let update = || if is_whole { reader.refresh().map(drop) } else { reader.load_changes(&changes) };
            latencies_during(&requests, reader, update).map(|latencies| busy = latencies)
        };
        let Some(measured) = bench.measure(variant, Pace::Once(1), 0, &mut update)? else { continue };
        let after = hit_rate(shape, reader)?;
        let new = Reader::builder(device).precision(Precision::Int8).open(&next)?.lookup(&requests.request(0))?;
        ensure!(new != old && reader.lookup(&requests.request(0))? == new, "the reader does not have the new rows");
        let at = |times: &[f64], share: f64| times[((times.len() - 1) as f64 * share) as usize];
        let times = [
            ("idle_p99_us", at(&idle, 0.99)),
            ("idle_most_us", at(&idle, 1.0)),
            ("p99_us", at(&busy, 0.99)),
            ("most_us", at(&busy, 1.0)),
        ];
        let rates = [("hit_percent_before", before), ("hit_percent_after", after)];
        let rates = rates.into_iter().filter_map(|(name, rate)| Some((name, 100.0 * rate?)));
        measured
            .notes
            .extend(times.into_iter().chain(rates).map(|(name, value)| (name.into(), (10.0 * value).round() / 10.0)));
    }
    Ok(())
}

/// A checkpoint, a change file with new weights for the hottest rows of each table, and a checkpoint that has both.
fn write_files(bench: &Bench, shape: &Shape, [first, changes, next]: [&Path; 3]) -> Result<()> {
    let mut tables = shape.tables_builder(bench.device, Precision::F32).build()?;
    let ids_of = |table: usize, count: u64| (0..count).map(move |rank| shape.id_of_rank(table, rank));
    let write = |tables: &mut hotrow::Tables, count_of: &dyn Fn(usize) -> u64, seed: u64| {
        (0..shape.tables).try_for_each(|table| {
            let weights = super::floats::normal(
                &mut fastrand::Rng::with_seed(seed),
                count_of(table) as usize * shape.width(table),
            );
            tables.write_rows(&table.to_string(), ids_of(table, count_of(table)), &weights)
        })
    };
    if shape.keyed {
        write(&mut tables, &|table| shape.rows(table), 1)?;
    }
    tables.save(first)?;
    write(&mut tables, &|_| CHANGED_ROWS / shape.tables as u64, 2)?;
    tables.save_changes(changes)?;
    Ok(tables.save(next)?)
}

/// The share of new requests' ids whose rows are in the cache, if there is one.
fn hit_rate(shape: &Shape, reader: &Reader) -> Result<Option<f64>> {
    let (cached, offsets, mut hits) = (internals::cached_ids(reader)?, shape.offsets(), 0);
    let batches = Vec::from_iter(UNSEEN_BATCHES.map(|number| shape.draw_ids(number, 0)));
    for (table, ids) in &cached {
        let (table, ids) = (table.parse::<usize>()?, HashSet::<_>::from_iter(ids));
        let own =
            batches.iter().flat_map(|batch| &batch[offsets[table * shape.batch]..offsets[(table + 1) * shape.batch]]);
        hits += own.filter(|id| ids.contains(&id.cast_unsigned())).count();
    }
    Ok((!cached.is_empty()).then(|| hits as f64 / (batches.len() * batches[0].len()) as f64))
}

/// The time of each of one thread's requests while `work` runs on another, in microseconds and in order.
fn latencies_during(
    requests: &Requests<'_>,
    reader: &Reader,
    work: impl FnOnce() -> hotrow::Result<()>,
) -> Result<Vec<f64>> {
    let is_over = AtomicBool::new(false);
    let serve = || {
        let (mut client, mut times) = (requests.client(reader, 0), Vec::new());
        while times.is_empty() || !is_over.load(Relaxed) {
            let start = Instant::now();
            client()?;
            times.push(start.elapsed().as_secs_f64() * 1e6);
        }
        times.sort_unstable_by(f64::total_cmp);
        Ok(times)
    };
    std::thread::scope(|scope| {
        let (server, worked) = (scope.spawn(serve), work());
        is_over.store(true, Relaxed);
        worked?;
        server.join().map_err(|_| anyhow!("a thread panicked"))?
    })
}
