//! Memory that follows the batches: buffers that grow and shrink, and what the builder says that they will take.

use hotrow::{
    Adam, Batch, ErrorKind, MemoryUse,
    Placement::{self, Disk, Host},
    Sgd, Table, TablesBuilder,
    internals::{self, Path, Tuning, near_slots},
};

use super::{PLACEMENTS, ROW_BYTES, assert_error, cases, pattern, patterned, train};
use crate::{Outcome, target::Rig};

cases! {
    each_group_gets_near_entries_for_its_own_ids if |traits| !traits.small_bindings && traits.path != Path::Direct,
    growing_with_batches_in_flight_changes_no_row_and_no_count,
    running_out_of_memory_while_growing_loses_nothing as Long,
    with_no_memory_for_near_entries_the_cache_does_without if |traits| traits.swaps && !traits.small_bindings,
    small_batches_work_after_one_is_refused_for_memory if |traits| !traits.small_bindings,
    a_large_batch_s_memory_is_given_back if |traits| !traits.small_bindings,
    batches_that_are_kept_cost_no_more_than_their_ids as Long,
    many_widths_take_the_launches_and_buffers_of_one if |traits| !traits.small_bindings,
    the_builder_foretells_the_memory if |traits| !traits.small_bindings,
}

fn total(MemoryUse { device_bytes, host_bytes, .. }: MemoryUse) -> u64 {
    device_bytes + host_bytes
}

fn starting_empty(rig: &Rig) -> TablesBuilder {
    rig.tuned(Tuning { starts_empty: true, ..Tuning::default() })
}

/// The rows are wide, so that a batch calls for more than the smallest overflow area.
fn each_group_gets_near_entries_for_its_own_ids(rig: &Rig) -> Outcome {
    let mut tables = patterned(rig.builder().cache_bytes(0), Host, &[(2000, 2044), (2000, 2048)])?;
    let least = near_slots(&tables);
    train(rig, &mut tables, &rig.batch(1, &Vec::from_iter([7].into_iter().chain(0..399)), &[0, 1, 400])?)?;
    // The first table keeps its least share, and the second has two such batches and a quarter more.
    assert_eq!((least, near_slots(&tables)), (128, 64 + 399 * 5 / 2));
    assert!(tables.read_rows("t1", 0..399)? == pattern(1, 0..399, 2048, -1.0));
    Ok(())
}

fn growing_with_batches_in_flight_changes_no_row_and_no_count(rig: &Rig) -> Outcome {
    let mut counts = Vec::new();
    for builder in [rig.builder(), starting_empty(rig)] {
        let mut tables = patterned(builder.cache_bytes(16 * ROW_BYTES), Host, &[(400, 4)])?;
        let (mut current, mut rows) = (tables.prefetch(&rig.singles(0..25)?)?, 0..25);
        for end in [50, 100, 200, 400] {
            let next = tables.prefetch(&rig.singles(rows.end - 5..end)?)?;
            let output = tables.forward(&current)?;
            tables.backward(std::mem::replace(&mut current, next), &rig.ones(output.shape())?)?;
            let shared = if rows.start == 0 { 0..0 } else { rows.start..rows.start + 5 };
            assert_eq!(
                output.read()?,
                [pattern(0, shared.clone(), 4, -1.0), pattern(0, shared.end..rows.end, 4, 0.0)].concat()
            );
            rows = rows.end - 5..end;
        }
        let stats = tables.cache_stats()?;
        counts.push((stats.hits, stats.misses, internals::pins(&mut tables)?));
    }
    assert_eq!(counts, [(20, 400, 205); 2]);
    Ok(())
}

fn running_out_of_memory_while_growing_loses_nothing(rig: &Rig) -> Outcome {
    let (small, large) = (rig.singles(0..40)?, rig.singles(0..200)?);
    let (mut refused, mut recovered) = (0, 0);
    'sweep: for allowed in 0.. {
        // After one failed allocation the cache frees what it can, and tries again. After two, the call fails.
        for failures in [1, 2] {
            let builder = starting_empty(rig).cache_bytes(16 * ROW_BYTES);
            let mut tables = rig.watched.without_guards(|| patterned(builder, Host, &[(200, 4)]))?;
            train(rig, &mut tables, &small)?;
            let pinning = tables.prefetch(&small)?;
            *rig.watched.further_failures.lock() = failures - 1;
            *rig.watched.allocations_left.lock() = Some(allowed);
            let outcome = rig.watched.without_guards(|| tables.prefetch(&large));
            if rig.watched.allocations_left.lock().take().is_some_and(|_| failures == 1) {
                break 'sweep;
            }
            let handle = if outcome.is_ok() {
                recovered += 1;
                assert!(near_slots(&tables) > 100 || rig.traits.path == Path::Direct, "after {allowed} allocations");
                outcome?
            } else {
                assert_error(outcome, ErrorKind::OutOfMemory, &["injected"]);
                refused += 1;
                assert_eq!(tables.forward(&pinning)?.read()?, pattern(0, 0..40, 4, -1.0));
                rig.watched.without_guards(|| tables.prefetch(&large))?
            };
            tables.backward(handle, &rig.ones(&[200, 4])?)?;
            tables.backward(pinning, &rig.ones(&[40, 4])?)?;
            let expected = [pattern(0, 0..40, 4, -3.0), pattern(0, 40..200, 4, -1.0)].concat();
            assert!(tables.read_rows("t0", 0..200)? == expected, "after {allowed} allocations");
        }
    }
    assert!(refused > 0 && recovered > 0, "{refused} and {recovered}");
    Ok(())
}

fn with_no_memory_for_near_entries_the_cache_does_without(rig: &Rig) -> Outcome {
    let mut tables = patterned(starting_empty(rig).cache_bytes(0), Host, &[(200, 1024)])?;
    let batch = rig.singles(0..200)?;
    *rig.watched.most_device_bytes.lock() = Some(100 * 4 * 1024);
    let handle = tables.prefetch(&batch);
    *rig.watched.most_device_bytes.lock() = None;
    assert_eq!(near_slots(&tables), 0);
    tables.backward(handle?, &rig.ones(&[200, 1024])?)?;
    assert!(tables.read_rows("t0", 0..200)? == pattern(0, 0..200, 1024, -1.0));
    Ok(())
}

const MANY_IDS: u64 = 30_000;

/// One bag of all the table's rows.
fn large_batch(rig: &Rig) -> Outcome<Batch> {
    rig.batch(1, &Vec::from_iter(0..MANY_IDS as i64), &[0, MANY_IDS as i64])
}

fn small_batches_work_after_one_is_refused_for_memory(rig: &Rig) -> Outcome {
    let (large, one) = (large_batch(rig)?, rig.singles([7])?);
    // The first allocations are the workspace's, and the later ones the cache's.
    for allowed in [8, 20] {
        let mut tables = patterned(rig.builder().cache_bytes(0), Host, &[(MANY_IDS, 4)])?;
        let before = tables.memory_use();
        *rig.watched.further_failures.lock() = 1;
        *rig.watched.allocations_left.lock() = Some(allowed);
        assert_error(tables.lookup(&large), ErrorKind::OutOfMemory, &["injected"]);
        *rig.watched.allocations_left.lock() = None;
        let handles = [tables.prefetch(&one)?, tables.prefetch(&one)?];
        assert_eq!(tables.forward(&handles[1])?.read()?, pattern(0, [7], 4, 0.0));
        assert!(total(tables.memory_use()) < total(before) + MANY_IDS, "{before:?} and {:?}", tables.memory_use());
    }
    Ok(())
}

fn a_large_batch_s_memory_is_given_back(rig: &Rig) -> Outcome {
    for placement in PLACEMENTS {
        let mut tables = patterned(rig.builder().cache_bytes(64 * ROW_BYTES), placement, &[(MANY_IDS, 4)])?;
        let (one, gradient) = (rig.singles([7])?, rig.ones(&[1, 4])?);
        let (mut current, before) = (tables.prefetch(&large_batch(rig)?)?, total(tables.memory_use()));
        drop(tables.prefetch(&one)?);
        assert!(total(tables.memory_use()) < before + MANY_IDS, "a small batch was sized for the large one");
        // A batch is always in flight.
        for _ in 0..70 {
            let next = tables.prefetch(&one)?;
            tables.backward(std::mem::replace(&mut current, next), &gradient)?;
        }
        let after = total(tables.memory_use());
        let mut fresh = patterned(rig.builder().cache_bytes(64 * ROW_BYTES), placement, &[(MANY_IDS, 4)])?;
        train(rig, &mut fresh, &one)?;
        assert!(after < total(fresh.memory_use()) + MANY_IDS && after + 50 * MANY_IDS < before, "{before} and {after}");
        let expected =
            [pattern(0, 0..7, 4, -1.0), pattern(0, [7], 4, -70.0), pattern(0, 8..MANY_IDS, 4, -1.0)].concat();
        assert!(tables.read_rows("t0", 0..MANY_IDS)? == expected);
    }
    Ok(())
}

/// An evaluation loop that keeps its outputs keeps their batches too. Only the newest 64 then have pins.
fn batches_that_are_kept_cost_no_more_than_their_ids(rig: &Rig) -> Outcome {
    const BATCHES: u64 = 200;
    let mut tables = patterned(starting_empty(rig).cache_bytes(16 * ROW_BYTES), Host, &[(4 * BATCHES, 4)])?;
    let mut prefetch = |number: u64| Ok(tables.prefetch(&rig.singles(4 * number..4 * number + 4)?)?);
    let mut kept = rig.watched.without_guards(|| (0..BATCHES).map(&mut prefetch).collect::<Outcome<Vec<_>>>())?;
    assert_eq!(internals::pins(&mut tables)?, 4 * 64);
    let (most, gradient) = (tables.memory_use().device_bytes, rig.ones(&[4, 4])?);
    for (number, batch) in (0..).zip(kept.drain(..3)) {
        assert_eq!(tables.forward(&batch)?.read()?, pattern(0, 4 * number..4 * number + 4, 4, 0.0));
        tables.backward(batch, &gradient)?;
    }
    drop(kept);
    assert_eq!(tables.read_rows("t0", 0..20)?, [pattern(0, 0..12, 4, -1.0), pattern(0, 12..20, 4, 0.0)].concat());
    assert_eq!((tables.cache_stats()?.misses, internals::pins(&mut tables)?), (4 * BATCHES, 0));
    (0..64).try_for_each(|_| train(rig, &mut tables, &rig.singles([0])?).map(drop))?;
    assert!(tables.memory_use().device_bytes < most / 3, "{most} and {:?}", tables.memory_use());
    Ok(())
}

fn many_widths_take_the_launches_and_buffers_of_one(rig: &Rig) -> Outcome {
    const TABLES: usize = 24;
    for placement in [Host, Disk] {
        let mut costs = Vec::new();
        for widths in [[TABLES; TABLES], std::array::from_fn(|table| table + 1)] {
            let builder = rig.builder().cache_bytes(1 << 14).optimizer(Sgd::new(1.0)).ids_per_batch(1000 * TABLES);
            let builder = if placement == Disk { builder.store(rig.folder()?).host_cache_bytes(0) } else { builder };
            let table =
                |(number, width): (usize, usize)| Table::new(number.to_string(), 4000, width).placement(placement);
            let mut tables = widths.into_iter().enumerate().map(table).fold(builder, TablesBuilder::table).build()?;
            let ids = Vec::from_iter((0..1000 * TABLES as i64).map(|position| position % 50));
            let batch = Batch::one_hot(1000, &rig.vector(&ids)?);
            train(rig, &mut tables, &batch)?;
            tables.flush()?;
            let before = rig.device.counters().launches;
            drop(tables.prefetch(&batch)?);
            let at_home = if placement == Host { 4000 * 4 * widths.iter().sum::<usize>() } else { 0 };
            let launches = rig.device.counters().launches - before;
            costs.push((launches, total(tables.memory_use()) - at_home as u64));
        }
        let [(launches, bytes), (many_launches, many_bytes)] = costs[..] else { unreachable!("two sets were built") };
        // wgpu binds few buffers a launch, so each group's rows take a launch in each direction.
        let for_moves = if rig.traits.overlaps { 0 } else { 2 * (TABLES as u64 - 1) };
        assert!(many_launches <= launches + for_moves && many_bytes < bytes * 5 / 4, "{placement:?}: {costs:?}");
    }
    Ok(())
}

fn the_builder_foretells_the_memory(rig: &Rig) -> Outcome {
    const SAMPLES: usize = 3000;
    let table = |name, rows, width, placement| Table::new(name, rows, width).placement(placement);
    let builder = rig.builder().table(table("a", 2000, 8, Placement::Device)).table(table("b", 20_000, 16, Host));
    let builder = builder.table(table("c", 1 << 40, 4, Disk)).store(rig.folder()?).host_cache_bytes(1 << 20);
    let builder = builder.optimizer(Adam::new(0.1)).cache_bytes(1 << 19).ids_per_batch(3 * SAMPLES);
    let batch =
        Batch::one_hot(SAMPLES, &rig.vector(&Vec::from_iter((0..3 * SAMPLES as i64).map(|position| position % 2000)))?);
    let before = rig.device.counters();
    let needed = builder.memory_needed()?;
    assert_eq!(rig.device.counters(), before);

    let mut tables = builder.clone().build()?;
    let _pinning = tables.prefetch(&batch)?;
    let handle = tables.prefetch(&batch)?;
    let gradient = rig.ones(&[SAMPLES, 28])?;
    tables.backward(handle, &gradient)?;
    let (used, held) = (tables.memory_use(), rig.device.counters().device_bytes - before.device_bytes);
    assert_eq!(used.host_bytes, needed.host_bytes);
    assert!((used.device_bytes..used.device_bytes * 5 / 4).contains(&needed.device_bytes), "{used:?} and {needed:?}");
    // The gradient, which is the caller's, has a buffer of 384 KiB.
    assert!((used.device_bytes..used.device_bytes + 10_000).contains(&(held - (384 << 10))), "{used:?} and {held}");

    let vast = builder.table(table("d", 1 << 44, 16_384, Host)).memory_needed()?;
    assert!(vast.host_bytes >= 3 << 60, "{vast:?}");
    Ok(())
}
