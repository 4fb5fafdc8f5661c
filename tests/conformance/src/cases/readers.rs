//! Readers: the bits of `lookup`, from many threads at once.

use std::{
    path::Path,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use fastrand::Rng;
use hotrow::{
    BackendKind, BadIds, Batch,
    ErrorKind::InvalidInput,
    Placement::{self, Device, Disk, Host},
    Pooling,
    Precision::{self, Bf16, F16, F32, Int4, Int8},
    Reader, Request, RowwiseAdagrad, Table, Tables, TablesBuilder, f16, internals,
};
use hotrow_store::disk::Flush;

use super::{ALL_PLACEMENTS, assert_error, cases, over_store, pattern, patterned, tiny_caches, train};
use crate::{Outcome, scenario::skewed, target::Rig};

cases! {
    many_threads_get_the_bits_of_lookup as Long,
    a_large_request_gets_the_bits_of_lookup if |traits| !traits.small_bindings,
    a_bad_request_fails_alone,
    a_request_that_fails_half_way_leaves_no_fault if |traits| traits.kind != BackendKind::Cpu,
    a_refresh_moves_tables_that_no_longer_fit_off_the_device if |traits| !traits.small_bindings,
    bad_ids_may_be_skipped,
    the_cache_learns_what_is_hot if |traits| traits.direct && traits.kind != BackendKind::Cpu,
    each_lookup_sees_one_version_across_refreshes,
    an_edit_reaches_later_lookups,
    light_lookups_see_the_rows_of_training,
}

const ROWS: u64 = 300;
const THREADS: usize = 6;
const FEATURES: [&str; 5] = ["b", "a", "keyed", "c", "a"];

/// A request and its own slices.
struct Drawn {
    samples: usize,
    ids: Vec<i64>,
    offsets: Option<Vec<i32>>,
    weights: Option<Vec<f32>>,
}

impl Drawn {
    fn new(rng: &mut Rng, samples: usize, longest: i32, pooling: Pooling) -> Self {
        let bags = samples * FEATURES.len();
        let offsets = (longest > 1).then(|| {
            let mut offsets = vec![0];
            (0..bags).for_each(|bag| offsets.push(offsets[bag] + rng.i32(0..=longest)));
            offsets
        });
        let count = offsets.as_ref().map_or(bags, |offsets| offsets[bags] as usize);
        let ids = (0..count).map(|_| skewed(rng, ROWS) as i64).collect();
        let weights = (pooling != Pooling::None && rng.bool()).then(|| (0..count).map(|_| rng.f32() - 0.5).collect());
        Self { samples, ids, offsets, weights }
    }

    fn request(&self) -> Request<'_> {
        let with_offsets = self.offsets.as_ref().map(|offsets| Request::new(self.samples, &self.ids, offsets));
        let request = with_offsets.unwrap_or(Request::one_hot(self.samples, &self.ids));
        self.weights.iter().fold(request, |request, weights| request.weights(weights))
    }

    fn batch(&self, rig: &Rig) -> Outcome<Batch> {
        let ids = &rig.vector(&self.ids)?;
        let batch = match &self.offsets {
            Some(offsets) => Batch::new(self.samples, ids, &rig.vector(offsets)?),
            None => Batch::one_hot(self.samples, ids),
        };
        let Some(weights) = &self.weights else { return Ok(batch) };
        Ok(batch.weights(&rig.vector(weights)?))
    }
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

fn declare(builder: TablesBuilder, pooling: Pooling, change: impl Fn(Table) -> Table) -> TablesBuilder {
    let [a, b, c, keyed] = if pooling == Pooling::None { [12; 4] } else { [8, 133, 3, 8] };
    let tables = [
        Table::new("a", ROWS, a),
        Table::new("b", ROWS, b).precision(F16),
        Table::new("c", ROWS, c).precision(Bf16),
        Table::keyed("keyed", keyed).admit_after(2),
    ];
    let builder = tables.into_iter().map(change).fold(builder.pooling(pooling), TablesBuilder::table);
    FEATURES.into_iter().fold(builder, TablesBuilder::feature)
}

/// Tables on disk, in which some rows are trained and some were never written. They are in `store`, and in `checkpoint`.
fn trained(rig: &Rig, rng: &mut Rng, pooling: Pooling, [store, checkpoint]: [&Path; 2]) -> Outcome<Tables> {
    let builder = declare(over_store(rig, store, 50), pooling, |table| table.placement(Disk));
    let mut tables = builder.optimizer(RowwiseAdagrad::new(0.5)).build()?;
    for _ in 0..2 {
        train(rig, &mut tables, &Drawn::new(rng, 20, 6, pooling).batch(rig)?)?;
    }
    tables.flush()?;
    tables.save(checkpoint)?;
    Ok(tables)
}

/// The tables that a reader of this precision must agree with. A cache keeps their lookups off a reader's kernels.
fn converted(rig: &Rig, trained: &mut Tables, pooling: Pooling, precision: Option<Precision>) -> Outcome<Tables> {
    let change = |table: Table| precision.into_iter().fold(table.placement(Host), Table::precision);
    let mut tables = declare(rig.builder().cache_bytes(5000), pooling, change).build()?;
    for name in ["a", "b", "c", "keyed"] {
        tables.copy_table(name, trained, name)?;
    }
    Ok(tables)
}

fn open(rig: &Rig, path: &Path, placement: Placement, precision: Option<Precision>) -> hotrow::Result<Reader> {
    let builder = rig.reader().placement(placement).cache_bytes(20_000).host_cache_bytes(5000);
    precision.into_iter().fold(builder, hotrow::ReaderBuilder::precision).open(path)
}

/// Runs `work` on each of [`THREADS`] threads, with its number.
fn on_threads(work: impl Fn(usize) -> hotrow::Result<()> + Sync) -> hotrow::Result<()> {
    std::thread::scope(|scope| {
        let work = &work;
        let threads = Vec::from_iter((0..THREADS).map(|thread| scope.spawn(move || work(thread))));
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

fn many_threads_get_the_bits_of_lookup(rig: &Rig) -> Outcome {
    let rng = &mut Rng::with_seed(33);
    let settings =
        [(Pooling::Sum, None), (Pooling::Mean, Some(Int8)), (Pooling::None, Some(Int4)), (Pooling::Sum, Some(F32))];
    for (turn, (pooling, precision)) in settings.into_iter().enumerate() {
        let paths = [rig.folder()?, rig.folder()?.join("checkpoint")];
        let mut trained = trained(rig, rng, pooling, [&paths[0], &paths[1]])?;
        let mut tables = converted(rig, &mut trained, pooling, precision)?;
        let mut expected = Vec::new();
        for (samples, longest) in [(0, 3), (1, 1), (1, 700), (2, 5), (7, 1), (33, 9)] {
            let drawn = Drawn::new(rng, samples, longest, pooling);
            let batch = drawn.batch(rig)?;
            expected.push((drawn, bits(&tables.lookup(&batch)?.read()?), tables.lookup_as::<f16>(&batch)?.read()?));
        }
        assert!(expected[5].1.iter().filter(|&&value| value != 0).count() > 1000);
        for (number, placement) in ALL_PLACEMENTS.into_iter().enumerate() {
            let reader = open(rig, &paths[(turn + number) % 2], placement, precision)?;
            assert_eq!((reader.steps(), reader.pooling()), (2, pooling));
            assert!(reader.features().iter().map(|feature| &feature.table).eq(FEATURES));
            on_threads(|thread| {
                let mut order = Vec::from_iter(&expected);
                Rng::with_seed(thread as u64).shuffle(&mut order);
                for (drawn, singles, halves) in order {
                    let what = format!("{} samples, {pooling:?}, {precision:?}, {placement:?}", drawn.samples);
                    if thread % 3 == 0 {
                        internals::learn(&reader)?;
                        let mut output = vec![f16::NAN; halves.len()];
                        reader.lookup_into(&drawn.request(), &mut output)?;
                        assert!(output == *halves, "{what}");
                    } else {
                        assert!(bits(&reader.lookup(&drawn.request())?) == *singles, "{what}");
                    }
                }
                Ok(())
            })?;
        }
    }
    Ok(())
}

/// Large enough that the CPU shares it among threads, and that a GPU checks it in a launch of its own.
fn a_large_request_gets_the_bits_of_lookup(rig: &Rig) -> Outcome {
    let (rng, paths) = (&mut Rng::with_seed(34), [rig.folder()?, rig.folder()?.join("checkpoint")]);
    let mut trained = trained(rig, rng, Pooling::Sum, [&paths[0], &paths[1]])?;
    // The CPU shares only a very large request among its threads.
    let drawn = Drawn::new(rng, if rig.traits.kind == BackendKind::Cpu { 8000 } else { 400 }, 20, Pooling::Sum);
    let expected = bits(&trained.lookup(&drawn.batch(rig)?)?.read()?);
    for placement in ALL_PLACEMENTS {
        assert!(bits(&open(rig, &paths[0], placement, None)?.lookup(&drawn.request())?) == expected, "{placement:?}");
    }
    Ok(())
}

/// A checkpoint of one table that is filled with [`pattern`], plus `change`.
fn save_pattern(rig: &Rig, path: &Path, change: f32) -> Outcome {
    let mut tables = patterned(rig.builder(), Device, &[(ROWS, 4)])?;
    tables.write_rows("t0", 0..ROWS, &pattern(0, 0..ROWS, 4, change))?;
    Ok(tables.save(path)?)
}

fn a_bad_request_fails_alone(rig: &Rig) -> Outcome {
    let path = rig.folder()?.join("checkpoint");
    save_pattern(rig, &path, 0.0)?;
    for placement in ALL_PLACEMENTS {
        let reader = open(rig, &path, placement, None)?;
        on_threads(|thread| {
            for round in 0..4 {
                let (id, bad) = (thread as i64 + round, 1000 + thread as i64);
                let refused =
                    |request: Request<'_>, says: &[&str]| assert_error(reader.lookup(&request), InvalidInput, says);
                match thread {
                    0 => refused(Request::new(2, &[id, id], &[0, 2, 1]), &["offset"]),
                    1 => refused(Request::new(1, &[id, id], &[0, 1]), &["offset"]),
                    2 => refused(Request::one_hot(1, &[-1]), &["t0", "-1"]),
                    3 | 4 => refused(Request::one_hot(2, &[id, bad]), &["t0", "position 1", &bad.to_string()]),
                    _ => refused(Request::one_hot(1, &[id]).weights(&[]), &["weights"]),
                }
                assert_eq!(reader.lookup(&Request::one_hot(1, &[id]))?, pattern(0, [id as u64], 4, 0.0));
            }
            Ok(())
        })?;
        assert_error(reader.lookup_into(&Request::one_hot(1, &[3]), &mut [0.0; 5]), InvalidInput, &["[1, 4]", "5"]);
        assert_error(reader.lookup(&Request::new(usize::MAX, &[3], &[0, 1])), InvalidInput, &["offsets"]);
    }
    Ok(())
}

fn a_request_that_fails_half_way_leaves_no_fault(rig: &Rig) -> Outcome {
    let path = rig.folder()?.join("checkpoint");
    save_pattern(rig, &path, 0.0)?;
    let reader = open(rig, &path, Disk, None)?;
    *rig.watched.failing_kernel.lock() = Some("pool");
    assert!(reader.lookup(&Request::one_hot(1, &[-1])).is_err() && rig.watched.failing_kernel.lock().is_none());
    for _ in 0..2 {
        assert_eq!(reader.lookup(&Request::one_hot(1, &[3]))?, pattern(0, [3], 4, 0.0));
    }
    Ok(())
}

fn a_refresh_moves_tables_that_no_longer_fit_off_the_device(rig: &Rig) -> Outcome {
    const KEYS: u64 = 4000;
    let store = rig.folder()?;
    let mut trainer = rig.builder().store(&store).table(Table::keyed("k", 512)).build()?;
    trainer.write_rows("k", [1], &[1.0; 512])?;
    trainer.flush()?;
    assert_eq!(Flush::open(&store)?.places_in(0)?, 1);
    let reader = rig.reader().open(&store)?;
    trainer.write_rows("k", 0..KEYS, &vec![2.0; 512 * KEYS as usize])?;
    trainer.close()?;
    // A GPU hands out the free places in any order.
    assert!((KEYS..2 * KEYS).contains(&Flush::open(&store)?.places_in(0)?));
    assert_eq!(reader.features()[0].placement, Device);
    *rig.watched.most_device_bytes.lock() = Some(4 * 512 * KEYS as usize - 1);
    assert!(reader.refresh()?);
    assert_eq!((reader.features()[0].placement, reader.lookup(&Request::one_hot(1, &[9]))?), (Host, vec![2.0; 512]));
    Ok(())
}

fn bad_ids_may_be_skipped(rig: &Rig) -> Outcome {
    let path = rig.folder()?.join("checkpoint");
    save_pattern(rig, &path, 0.0)?;
    for placement in ALL_PLACEMENTS {
        let reader = rig.reader().placement(placement).bad_ids(BadIds::Skip).allow_padding(true).open(&path)?;
        let request = Request::new(1, &[-1, 2, 300, 5], &[0, 3]).weights(&[f32::NAN, 1.0, 1.0, 1.0]);
        assert_eq!(reader.lookup(&request)?, pattern(0, [2], 4, 0.0));
        assert!(reader.take_skip_warning().is_some_and(|warning| warning.contains("-1")), "{placement:?}");
        assert_eq!(reader.take_skip_warning(), None);
    }
    Ok(())
}

fn the_cache_learns_what_is_hot(rig: &Rig) -> Outcome {
    let path = rig.folder()?.join("checkpoint");
    save_pattern(rig, &path, 0.0)?;
    let (reader, start) = (open(rig, &path, Host, None)?, Instant::now());
    while reader.cache_stats()?.hits < 30 {
        assert_eq!(reader.lookup(&Request::one_hot(10, &Vec::from_iter(40..50)))?, pattern(0, 40..50, 4, 0.0));
        assert!(start.elapsed() < Duration::from_secs(60), "{:?}", reader.cache_stats()?);
    }
    assert_eq!(reader.cache_stats()?.misses, 10);
    Ok(())
}

fn each_lookup_sees_one_version_across_refreshes(rig: &Rig) -> Outcome {
    const VERSIONS: usize = 4;
    let path = rig.folder()?.join("checkpoint");
    for placement in ALL_PLACEMENTS {
        save_pattern(rig, &path, 0.0)?;
        let (reader, is_over) = (open(rig, &path, placement, None)?, AtomicBool::new(false));
        let (ids, refresh) = (Vec::from_iter(0..40), |version| -> Outcome {
            assert!(!reader.refresh()?);
            save_pattern(rig, &path, version as f32)?;
            assert!(reader.refresh()?);
            assert_eq!(reader.lookup(&Request::one_hot(1, &[0]))?[0], version as f32);
            Ok(())
        });
        let read = || -> hotrow::Result<()> {
            let mut seen = 0.0;
            while !is_over.load(Relaxed) {
                let values = reader.lookup(&Request::one_hot(40, &ids))?;
                assert!(values[0] >= seen && values == pattern(0, 0..40, 4, values[0]), "{placement:?}");
                seen = values[0];
                std::thread::sleep(Duration::from_micros(100));
            }
            Ok(())
        };
        std::thread::scope(|scope| -> Outcome {
            let threads = [(); 2].map(|()| scope.spawn(read));
            let refreshed =
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| (1..=VERSIONS).try_for_each(refresh)));
            is_over.store(true, Relaxed);
            threads.into_iter().try_for_each(|thread| thread.join().expect("a lookup was wrong"))?;
            refreshed.expect("a refresh was wrong")
        })?;
        patterned(rig.builder(), Device, &[(ROWS, 5)])?.save(&path)?;
        assert_error(reader.refresh(), InvalidInput, &["features"]);
        assert_eq!(reader.lookup(&Request::one_hot(1, &[0]))?[0], VERSIONS as f32);
    }
    Ok(())
}

fn an_edit_reaches_later_lookups(rig: &Rig) -> Outcome {
    for placement in ALL_PLACEMENTS {
        let tables =
            [Table::new("t", 9, 4), Table::keyed("k", 4)].map(|table| table.placement(placement).precision(Int8));
        let reader = tables.into_iter().fold(tiny_caches(rig, placement)?, TablesBuilder::table).build_reader()?;
        for value in [1.0, 2.0] {
            // So many keys make their pool grow.
            let keys = if rig.traits.small_bindings { 1000 } else { 5000 } * value as u64;
            reader.edit(|tables| tables.write_rows("t", [3], &[value; 4]))?;
            reader.edit(|tables| tables.write_rows("k", 0..keys, &vec![value; 4 * keys as usize]))?;
            for _ in 0..3 {
                assert_eq!(reader.lookup(&Request::one_hot(1, &[3, 3]))?, [value; 8], "{placement:?}");
                internals::learn(&reader)?;
            }
        }
        assert_error(reader.refresh(), InvalidInput, &["not opened from"]);
    }
    assert_error(
        declare(rig.builder(), Pooling::Sum, |table| table).optimizer(RowwiseAdagrad::new(1.0)).build_reader(),
        InvalidInput,
        &["optimizer"],
    );
    Ok(())
}

/// Python's `eval` looks small batches up in place, on tables whose cache has changed rows and rows out of place.
fn light_lookups_see_the_rows_of_training(rig: &Rig) -> Outcome {
    let rng = &mut Rng::with_seed(35);
    let build = |placement| {
        let builder = declare(rig.builder().cache_bytes(6000), Pooling::Sum, |table| table.placement(placement));
        builder.optimizer(RowwiseAdagrad::new(0.5)).build()
    };
    let (mut resident, mut cached) = (build(Device)?, build(Host)?);
    for _ in 0..6 {
        let [trained, ahead, served] = [(); 3].map(|()| Drawn::new(rng, 8, 6, Pooling::Sum).batch(rig));
        let (trained, served) = (trained?, served?);
        train(rig, &mut resident, &trained)?;
        train(rig, &mut cached, &trained)?;
        let _in_flight = cached.prefetch_forward_only(&ahead?)?;
        let outputs = [(); 2].map(|()| internals::lookup_lightly(&mut cached, &served));
        let expected = bits(&resident.lookup(&served)?.read()?);
        for output in outputs {
            assert!(bits(&output?.read()?) == expected);
        }
    }
    Ok(())
}
