//! Waits, allocations and the order of work, seen through the launcher's counters and a gate.

use std::time::Instant;

use hotrow::{
    BackendKind, Batch, Placement, Tables, Tensor,
    internals::{self, Path, Tuning},
};
use hotrow_backend::{Backend, Buffer, Memory, Stream};

use super::{PLACEMENTS, ROW_BYTES, cases, pattern, patterned, train};
use crate::{Outcome, gate::Gate, target::Rig, watch::Watched};

cases! {
    a_warm_step_neither_allocates_nor_waits,
    a_step_does_not_wait_for_later_prefetches if |traits| traits.overlaps,
    a_flush_waits_for_a_held_write_back if |traits| !traits.direct,
    a_flush_waits_for_its_own_write_back if |traits| !traits.direct,
    finishing_several_batches_at_once_needs_no_more_room if |traits| !traits.small_bindings,
    a_row_on_its_way_out_is_not_fetched_stale if |traits| traits.overlaps && !traits.direct,
    a_refill_needs_no_host_thread if |traits| traits.direct,
    a_caller_far_ahead_of_the_device_is_held_back if |traits| traits.overlaps,
    uploads_behind_held_work_neither_wait_nor_overwrite_each_other if |traits| traits.overlaps,
    buffers_grow_for_a_larger_batch_and_that_is_counted,
    two_threads_share_a_device,
    the_guards_catch_an_overrun,
    timing_kernels_changes_no_row,
}

const ROWS: u64 = 2000;
const IDS: u64 = 100;

fn stocked(rig: &Rig, placement: Placement, slots: u64) -> Outcome<Tables> {
    patterned(rig.builder().cache_bytes(slots * ROW_BYTES).ids_per_batch(IDS as usize), placement, &[(ROWS, 4)])
}

fn a_warm_step_neither_allocates_nor_waits(rig: &Rig) -> Outcome {
    const STEPS: u64 = 30;
    for placement in PLACEMENTS {
        let mut tables = stocked(rig, placement, 64)?;
        let batch = |step: u64| rig.singles((0..IDS).map(|position| (step * 61 + position * position) % ROWS));
        let (mut current, mut warm) = (tables.prefetch(&batch(0)?)?, rig.device.counters());
        for step in 1..STEPS + 4 {
            if step == 4 {
                warm = rig.device.counters();
            }
            let next = tables.prefetch(&batch(step)?)?;
            let output = tables.forward(&current)?;
            tables.backward(std::mem::replace(&mut current, next), &rig.ones(output.shape())?)?;
        }
        let end = rig.device.counters();
        assert!(end.launches >= warm.launches + 4 * STEPS);
        assert_eq!((end.allocations, end.device_bytes), (warm.allocations, warm.device_bytes));
        let own_prefetches = if placement == Placement::Host && !rig.traits.direct { STEPS } else { 0 };
        assert!(end.waits - warm.waits <= own_prefetches, "{} waits", end.waits - warm.waits);
        assert_eq!(tables.cache_stats()?.write_backs > 0, placement == Placement::Host);
        assert!(rig.device.counters().waits > end.waits, "a real wait must be counted");
    }
    Ok(())
}

fn a_step_does_not_wait_for_later_prefetches(rig: &Rig) -> Outcome {
    let mut tables = stocked(rig, Placement::Host, 64)?;
    let mut prefetch = |step: u64| Ok(tables.prefetch(&rig.singles(step * IDS..(step + 1) * IDS)?)?);
    // The first round sizes the buffers, which waits for every stream.
    (0..3).map(&mut prefetch).collect::<Outcome<Vec<_>>>()?;
    let (current, _next) = (prefetch(3)?, prefetch(4)?);
    let next_planned = rig.watched.now(Stream::Plan);
    let last = prefetch(5)?;
    let output = tables.forward(&current)?;
    tables.backward(current, &rig.ones(output.shape())?)?;
    assert!(!rig.watched.now(Stream::Compute).covers(next_planned));
    tables.forward(&last)?;
    assert!(rig.watched.now(Stream::Compute).covers(next_planned));
    Ok(())
}

fn timing_kernels_changes_no_row(rig: &Rig) -> Outcome {
    // SAFETY: no kernel or copy is queued through it.
    let (mut tables, launcher) = (stocked(rig, Placement::Host, 8)?, unsafe { internals::launcher(&rig.device) });
    let start = Instant::now();
    launcher.start_timing();
    train(rig, &mut tables, &rig.singles(0..IDS)?)?;
    match launcher.stop_timing() {
        Err(error)
            if error.kind() == hotrow::ErrorKind::Unavailable
                && rig.traits.kind == BackendKind::Wgpu
                && !rig.traits.direct => {}
        times => {
            let times = times?;
            assert!(
                ["pool", "update"].iter().all(|name| !times[name].is_zero() && times[name] < start.elapsed()),
                "{times:?}"
            );
        }
    }
    assert_eq!(tables.read_rows("t0", 0..IDS)?, pattern(0, 0..IDS, 4, -1.0));
    assert!(launcher.stop_timing()?.is_empty());
    Ok(())
}

/// Tables on the staged path, whose work the gate can hold. Every kernel and buffer has been used, since a driver may
/// wait for the device to load or allocate.
fn warm(rig: &Rig) -> Outcome<Tables> {
    let builder = rig.tuned(Tuning { path: Some(Path::Staged), ..Tuning::default() }).cache_bytes(2 * ROW_BYTES);
    let mut tables = patterned(builder, Placement::Host, &[(ROWS, 4)])?;
    for _ in 0..2 {
        train(rig, &mut tables, &rig.singles(ROWS - IDS..ROWS)?)?;
        tables.flush()?;
    }
    Ok(tables)
}

/// Shuts the gate, does `first`, and sees that a flush does not return until the gate opens.
pub fn assert_flush_is_held(rig: &Rig, tables: &mut Tables, first: impl FnOnce(&mut Tables) -> Outcome) -> Outcome {
    let gate = &rig.watched.gate;
    std::thread::scope(|scope| {
        gate.shut_during(|| {
            first(tables)?;
            let flushing = scope.spawn(|| (tables.flush(), gate.returned()).0);
            assert!(gate.caller_is_held() && !flushing.is_finished(), "the flush returned with a write-back held");
            gate.open();
            Ok(flushing.join().map_err(|_| "the flush panicked")??)
        })
    })
}

fn a_flush_waits_for_its_own_write_back(rig: &Rig) -> Outcome {
    let mut tables = warm(rig)?;
    train(rig, &mut tables, &rig.singles(0..10)?)?;
    rig.device.wait()?;
    assert_flush_is_held(rig, &mut tables, |_| Ok(()))?;
    assert_eq!(internals::read_home(&mut tables, "t0", 0..10)?, pattern(0, 0..10, 4, -1.0));
    Ok(())
}

/// The rows are wide, so that a batch is more than the smallest staging buffer holds.
fn finishing_several_batches_at_once_needs_no_more_room(rig: &Rig) -> Outcome {
    const WIDTH: usize = 2048;
    let builder = rig.builder().cache_bytes(1 << 16).ids_per_batch(400).batches_in_flight(3);
    let (mut tables, gradient) = (patterned(builder, Placement::Host, &[(2400, WIDTH)])?, rig.ones(&[400, WIDTH])?);
    let batches = (0..6).map(|number| rig.singles(400 * number..400 * (number + 1))).collect::<Outcome<Vec<_>>>()?;
    let mut marks = Vec::new();
    for batches in batches.chunks(3) {
        let handles = batches.iter().map(|batch| tables.prefetch(batch)).collect::<Result<Vec<_>, _>>()?;
        handles.into_iter().try_for_each(|handle| tables.backward(handle, &gradient))?;
        let counters = rig.device.counters();
        marks.push((counters.allocations, rig.traits.direct.then_some(counters.waits)));
    }
    assert_eq!(marks[0], marks[1]);
    assert!(tables.read_rows("t0", 0..2400)? == pattern(0, 0..2400, WIDTH, -1.0));
    Ok(())
}

fn a_flush_waits_for_a_held_write_back(rig: &Rig) -> Outcome {
    let mut tables = warm(rig)?;
    // Two of these rows take the ways, and the others overflow. The next batch pushes all of them out.
    train(rig, &mut tables, &rig.singles((0..IDS).map(|position| position % 10))?)?;
    let evicting = rig.singles((0..IDS).map(|position| 10 + position % 5))?;
    let before = tables.cache_stats()?;
    assert_flush_is_held(rig, &mut tables, |tables| Ok(tables.prefetch(&evicting).map(drop)?))?;
    let after = tables.cache_stats()?;
    assert_eq!((after.evictions - before.evictions, after.write_backs - before.write_backs), (2, 10));
    assert_eq!(internals::read_home(&mut tables, "t0", 0..10)?, pattern(0, 0..10, 4, -10.0));
    Ok(())
}

fn a_row_on_its_way_out_is_not_fetched_stale(rig: &Rig) -> Outcome {
    let (mut tables, gate) = (warm(rig)?, &rig.watched.gate);
    let batches = [rig.singles(0..IDS)?, rig.singles(IDS..2 * IDS)?];
    let gradient = rig.ones(&[IDS as usize, 4])?;
    drop(train(rig, &mut tables, &batches[0])?);
    let before = rig.device.counters();
    gate.shut_during(|| -> Outcome {
        for step in 1..6 {
            let handle = tables.prefetch(&batches[step % 2])?;
            tables.backward(handle, &gradient)?;
            assert!([Stream::Host, Stream::Fetch, Stream::Compute].into_iter().all(|stream| gate.holds(stream)));
        }
        Ok(())
    })?;
    assert_eq!(rig.device.counters().waits, before.waits);
    assert_eq!(tables.read_rows("t0", 0..2 * IDS)?, pattern(0, 0..2 * IDS, 4, -3.0));
    Ok(())
}

fn a_refill_needs_no_host_thread(rig: &Rig) -> Outcome {
    let (mut tables, gate) = (stocked(rig, Placement::Host, 2)?, &rig.watched.gate);
    let batches = [rig.singles(0..IDS)?, rig.singles(IDS..2 * IDS)?];
    gate.shut_during(|| -> Outcome {
        // Each step wants the rows that the last one sent home.
        batches.iter().cycle().take(6).try_for_each(|batch| train(rig, &mut tables, batch).map(drop))?;
        assert!(!gate.holds(Stream::Host));
        assert_eq!(tables.lookup(&batches[0])?.read()?, pattern(0, 0..IDS, 4, -3.0));
        Ok(tables.flush()?)
    })?;
    assert_eq!(internals::read_home(&mut tables, "t0", 0..2 * IDS)?, pattern(0, 0..2 * IDS, 4, -3.0));
    Ok(())
}

fn a_caller_far_ahead_of_the_device_is_held_back(rig: &Rig) -> Outcome {
    let (mut tables, gate) = (warm(rig)?, &rig.watched.gate);
    let (batch, gradient) = (rig.singles(0..IDS)?, rig.ones(&[IDS as usize, 4])?);
    let before = rig.device.counters().stalls;
    assert_training_is_held(gate, &mut tables, &batch, &gradient)?;
    assert!(rig.device.counters().stalls > before);
    assert_eq!(tables.read_rows("t0", 0..IDS)?, pattern(0, 0..IDS, 4, -40.0));
    Ok(())
}

fn uploads_behind_held_work_neither_wait_nor_overwrite_each_other(rig: &Rig) -> Outcome {
    // Each is more than a block of staging memory, and the rounds together are more than all the blocks.
    const WORDS: i32 = 1_300_003;
    // SAFETY: no kernel or copy is queued through it.
    let (launcher, gate) = (unsafe { internals::launcher(&rig.device) }, &rig.watched.gate);
    let values = |number: i32| Vec::from_iter(number * WORDS..(number + 1) * WORDS);
    for round in 0..5 {
        let (numbers, before) = (3 * round..3 * round + 3, rig.device.counters().stalls);
        let tensors = gate.shut_during(|| -> Outcome<Vec<_>> {
            // SAFETY: the job has no buffers.
            unsafe { launcher.run_on_host(Vec::new(), &Default::default, Box::new(|_| Ok(()))) }?;
            launcher.follow(Stream::Compute, Stream::Host)?;
            assert!(gate.holds(Stream::Compute));
            numbers.clone().map(|number| Ok(Tensor::upload(&rig.device, &values(number), &[WORDS as usize])?)).collect()
        })?;
        assert_eq!(rig.device.counters().stalls, before);
        for (tensor, number) in tensors.iter().zip(numbers) {
            assert!(tensor.read()? == values(number), "upload {number} is wrong");
        }
    }
    Ok(())
}

fn buffers_grow_for_a_larger_batch_and_that_is_counted(rig: &Rig) -> Outcome {
    let mut tables = warm(rig)?;
    let mut allocations = Vec::new();
    for _ in 0..4 {
        let before = rig.device.counters().allocations;
        train(rig, &mut tables, &rig.singles(0..10 * IDS)?)?;
        allocations.push(rig.device.counters().allocations - before);
    }
    assert!(allocations[0] > 0 && allocations[3] == 0, "{allocations:?}");
    assert_eq!(tables.read_rows("t0", 0..10 * IDS)?, pattern(0, 0..10 * IDS, 4, -4.0));
    Ok(())
}

fn two_threads_share_a_device(rig: &Rig) -> Outcome {
    let work = |first: u64| -> Outcome {
        let mut tables = stocked(rig, Placement::Host, 16)?;
        for step in 0..20 {
            let rows = first + step % 2 * IDS..first + (step % 2 + 1) * IDS;
            let output = train(rig, &mut tables, &rig.singles(rows.clone())?)?;
            assert_eq!(output.read()?, pattern(0, rows, 4, -((step / 2) as f32)));
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let other = scope.spawn(|| work(500).map_err(|error| error.to_string()));
        work(0)?;
        Ok(other.join().map_err(|_| "the other thread panicked")??)
    })
}

fn the_guards_catch_an_overrun(rig: &Rig) -> Outcome {
    let watched = Watched::new(rig.watched.clone(), &[Memory::Device]);
    let overlong = Buffer::new(watched.allocate(16, Memory::Device)?, 32, None);
    watched.upload(&overlong, 16, &[0; 4])?;
    assert!(watched.check_guards().is_err_and(|error| error.to_string().contains("16 bytes was overrun")));
    Ok(())
}

/// Trains 40 steps, which must not all be queued while the gate is shut.
pub fn assert_training_is_held(gate: &Gate, tables: &mut Tables, batch: &Batch, gradient: &Tensor<f32>) -> Outcome {
    std::thread::scope(|scope| {
        gate.shut_during(|| -> Outcome {
            let step = |_| tables.prefetch(batch).and_then(|handle| tables.backward(handle, gradient));
            let training = scope.spawn(|| ((0..40).try_for_each(step), gate.returned()).0);
            assert!(gate.caller_is_held(), "40 steps were queued behind a held worker");
            gate.open();
            Ok(training.join().map_err(|_| "training panicked")??)
        })
    })
}
