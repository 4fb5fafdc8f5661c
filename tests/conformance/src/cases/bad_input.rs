//! Bad input and failures: each gives a clear error and loses nothing.

use hotrow::{
    BackendKind, Batch, Device,
    ErrorKind::{self, InvalidInput, Limit, OutOfMemory},
    Placement, RowwiseAdagrad, Sgd, Table, Tensor,
    internals::Tuning,
};

use super::{PLACEMENTS, ROW_BYTES, assert_error, cases, pattern, patterned, small, train, values_of_bad};
use crate::{Outcome, target::Rig};

cases! {
    an_id_outside_its_table,
    the_first_bad_id_is_kept_and_later_batches_apply,
    bad_input_outlives_its_tables,
    the_wrong_number_of_offsets,
    offsets_that_fall_or_overrun,
    wrong_arguments,
    wrong_settings,
    tables_that_cannot_fit as Alone,
    a_batch_past_the_binding_limit if |traits| traits.small_bindings,
    a_launch_past_the_vendors_limits if |traits| traits.kind != BackendKind::Cpu,
    large_batches_do_not_spoil_later_ones if |traits| traits.small_bindings,
    running_out_of_memory_at_any_point_loses_nothing,
    a_failed_plan_makes_the_tables_refuse_work,
}

fn an_id_outside_its_table(rig: &Rig) -> Outcome {
    for placement in PLACEMENTS {
        let mut tables = small(rig, placement, &[(4, 4), (4, 4)])?;
        // The last two ids would pass as 1 and 0 if only their low words were looked at.
        let mut batches: Vec<_> =
            [4, -1, (1 << 32) + 1, i64::MIN].map(|id| (id, rig.batch(1, &[1, id, 2], &[0, 2, 3]))).into();
        batches.push((-1, Ok(Batch::new(1, &rig.vector(&[1, -1, 2])?, &rig.vector(&[0, 2, 3])?))));
        for (number, (id, batch)) in batches.into_iter().enumerate() {
            let output = train(rig, &mut tables, &batch?)?;
            assert_error(
                output.read(),
                InvalidInput,
                &[&format!("batch {number}: id {id} at position 1"), "\"t0\"", "4 rows"],
            );
            assert_eq!(output.read()?, [10., 11., 12., 13., 1020., 1021., 1022., 1023.]);
        }
        let output = tables.lookup(&rig.batch(1, &[0, 7], &[0, 1, 2])?)?;
        assert_error(rig.device.wait(), InvalidInput, &["id 7 at position 1", "\"t1\""]);
        assert_eq!(values_of_bad(&output, &["id 7"])?, [0., 1., 2., 3., 0., 0., 0., 0.]);
        tables.flush()?;
        assert_eq!((tables.steps()?, tables.cache_stats()?.write_backs), (0, 0));
        assert_eq!(
            [tables.read_rows("t0", 0..4)?, tables.read_rows("t1", 0..4)?],
            [0, 1].map(|table| pattern(table, 0..4, 4, 0.0))
        );
    }
    Ok(())
}

fn the_first_bad_id_is_kept_and_later_batches_apply(rig: &Rig) -> Outcome {
    for placement in PLACEMENTS {
        let mut tables = small(rig, placement, &[(4, 4)])?;
        let ids =
            [vec![0], (0..1000).map(|position| if position < 700 { 1 } else { position }).collect(), vec![9], vec![2]];
        // All are started first, since a prefetch would return an error that had arrived by then.
        let handles = ids.map(|ids| Outcome::Ok((ids.len(), tables.prefetch(&rig.singles(ids)?)?)));
        for handle in handles {
            let (samples, handle) = handle?;
            tables.backward(handle, &rig.ones(&[samples, 4])?)?;
        }
        assert_error(tables.flush(), InvalidInput, &["batch 1: id 700 at position 700", "sample 700", "1 later"]);
        let expected = [(0, -1.0), (1, 0.0), (2, -1.0)].map(|(row, change)| pattern(0, [row], 4, change)).concat();
        assert_eq!((hotrow::internals::read_home(&mut tables, "t0", 0..3)?, tables.steps()?), (expected, 2));
    }
    Ok(())
}

fn bad_input_outlives_its_tables(rig: &Rig) -> Outcome {
    drop(small(rig, Placement::Host, &[(4, 4)])?.prefetch(&rig.singles([5])?)?);
    assert_error(rig.device.wait(), InvalidInput, &["id 5", "\"t0\""]);
    Ok(())
}

fn the_wrong_number_of_offsets(rig: &Rig) -> Outcome {
    let mut tables = small(rig, Placement::Device, &[(8, 4), (8, 4)])?;
    let values: Vec<_> = (0..8).collect();
    assert_error(tables.prefetch(&rig.batch(4, &values, &values)?), InvalidInput, &["need 9 offsets", "has 8"]);
    assert_error(tables.lookup(&rig.batch(0, &[], &[])?), InvalidInput, &["need 1 offsets"]);
    assert_error(tables.lookup(&rig.batch(usize::MAX, &values, &values)?), InvalidInput, &["offsets"]);
    Ok(())
}

fn offsets_that_fall_or_overrun(rig: &Rig) -> Outcome {
    for placement in PLACEMENTS {
        // The tables differ in size, so that an id taken for the other's would be out of bounds.
        let mut tables = small(rig, placement, &[(900, 4), (2, 8)])?;
        for (offsets, says) in [
            ([0, 3, 2, 4, 4], "bag 1 (table \"t0\", feature 0, sample 1) has offset 2"),
            ([0, 1, 2, 3, 5], "bag 3 (table \"t1\", feature 1, sample 1) has offset 5"),
            ([0, 4, 0, 4, 4], "bag 1"),
            ([0, -1, 2, 3, 4], "bag 0 (table \"t0\", feature 0, sample 0) has offset -1"),
            ([0, 1, (1 << 32) + 2, 3, 4], "has offset 4294967298"),
            ([1, 1, 2, 3, 4], "has offset 1 at position 0"),
        ] {
            let output = train(rig, &mut tables, &rig.batch(2, &[899, 898, 1, 0], &offsets)?)?;
            assert_error(rig.device.wait(), InvalidInput, &[says]);
            assert_eq!(values_of_bad(&output, &[says])?, [0.0; 24]);
        }
        assert_eq!(tables.cache_stats()?.misses, 0);
        tables.lookup(&rig.batch(0, &[1], &[1])?)?;
        assert_error(rig.device.wait(), InvalidInput, &["has offset 1 at position 0"]);
        assert_eq!(
            (tables.read_rows("t0", 0..900)?, tables.read_rows("t1", 0..2)?),
            (pattern(0, 0..900, 4, 0.0), pattern(1, 0..2, 8, 0.0))
        );
    }
    Ok(())
}

fn wrong_arguments(rig: &Rig) -> Outcome {
    let (mut tables, batch) = (small(rig, Placement::Host, &[(4, 4)])?, rig.singles([1, 2])?);
    let mut frozen = rig.builder().table(Table::new("t0", 4, 4)).build()?;
    let (gradient, elsewhere) = (rig.ones(&[2, 4])?, Device::open(BackendKind::Cpu)?);
    let foreign = Tensor::upload(&elsewhere, &[1.0; 8], &[2, 4])?;
    for (gradient, says) in
        [(&rig.ones(&[4, 2])?, "shape [4, 2], and the batch needs [2, 4]"), (&foreign, "another `Device`")]
    {
        let handle = tables.prefetch(&batch)?;
        assert_error(tables.backward(handle, gradient), InvalidInput, &["`gradient`", says]);
    }
    assert_error(frozen.forward(&tables.prefetch(&batch)?), InvalidInput, &["other tables"]);
    assert_error(tables.backward(frozen.prefetch(&batch)?, &gradient), InvalidInput, &["other tables"]);
    let handle = frozen.prefetch(&batch)?;
    assert_error(frozen.backward(handle, &gradient), InvalidInput, &["optimizer"]);
    let foreign = Batch::new(1, &Tensor::upload(&elsewhere, &[1], &[1])?, &rig.vector(&[0, 1])?);
    assert_error(tables.lookup(&foreign), InvalidInput, &["`ids`", "another `Device`"]);
    assert_error(tables.read_rows("t9", [0]), InvalidInput, &["no table called \"t9\""]);
    assert_error(tables.read_rows("t0", 0..u64::MAX), InvalidInput, &["id 4 at position 4", "\"t0\""]);
    assert_error(tables.write_rows("t0", [0, 4], &[7.0; 8]), InvalidInput, &["id 4 at position 1", "\"t0\""]);
    assert_error(tables.write_rows("t0", [0, 1], &[7.0; 7]), InvalidInput, &["8 weights, not 7"]);
    assert_error(Tensor::upload(&rig.device, &[1.0; 3], &[2, 2]), InvalidInput, &["[2, 2]", "3 values"]);
    assert_error(Tensor::upload(&rig.device, &[0; 0], &[1 << 32, 1 << 32]), InvalidInput, &["0 values"]);
    assert_eq!((tables.read_rows("t0", 0..4)?, hotrow::internals::pins(&mut tables)?), (pattern(0, 0..4, 4, 0.0), 0));
    Ok(())
}

fn wrong_settings(rig: &Rig) -> Outcome {
    let table = || Table::new("a", 4, 4);
    let with = |table| rig.builder().table(table);
    for (builder, kind, says) in [
        (rig.builder(), InvalidInput, "at least one table"),
        (with(Table::new("a", 0, 4)), InvalidInput, "\"a\" has 0 rows"),
        (with(Table::new("a", 4, 0)), InvalidInput, "width 0"),
        (with(Table::new("a", 4, usize::MAX)), Limit, "limit is 16384"),
        (with(Table::new("a", u64::MAX, 4).placement(Placement::Host)), Limit, "rows"),
        (with(Table::new("a", 1 << 32, 1)), Limit, "limit on a device"),
        (with(table()).table(Table::new("a", 2, 8)), InvalidInput, "two tables are called \"a\""),
        (with(table()).feature("b"), InvalidInput, "no table called \"b\""),
        (with(table()).table(Table::new("b", 2, 8)).feature("a"), InvalidInput, "no feature reads table \"b\""),
        (with(table().placement(Placement::Host)), InvalidInput, "`cache_bytes`"),
        (with(table().initial_bound(f32::NAN)), InvalidInput, "initial bound"),
        (with(table().initial_bound(-1.0)), InvalidInput, "initial bound"),
        (with(table().learning_rate(0.1)), InvalidInput, "no optimizer"),
        (with(table().learning_rate(-0.1)).optimizer(Sgd::new(0.1)), InvalidInput, "learning rate of table \"a\""),
        (with(table()).optimizer(Sgd::new(f32::INFINITY)), InvalidInput, "learning rate of the optimizer"),
        (with(table()).optimizer(RowwiseAdagrad::new(0.1).epsilon(0.0)), InvalidInput, "`epsilon`"),
        (with(table()).ids_per_batch(usize::MAX), Limit, "`ids_per_batch`"),
        (with(table()).batches_in_flight(0), InvalidInput, "`batches_in_flight`"),
    ] {
        assert_error(builder.build(), kind, &[says]);
    }
    Ok(())
}

fn tables_that_cannot_fit(rig: &Rig) -> Outcome {
    // Filling a real GPU with 64 KiB pages would take a million allocations.
    let placements = if rig.traits.small_bindings { &PLACEMENTS[1..] } else { &PLACEMENTS };
    for &placement in placements {
        let builder =
            rig.builder().table(Table::new("huge", 4_000_000_000, 1024).placement(placement)).cache_bytes(1 << 20);
        assert_error(rig.watched.without_guards(|| builder.build()), OutOfMemory, &["out of memory", "\"huge\""]);
    }
    assert_eq!(small(rig, Placement::Host, &[(4, 4)])?.lookup(&rig.singles([1])?)?.read()?, pattern(0, [1], 4, 0.0));
    Ok(())
}

fn a_batch_past_the_binding_limit(rig: &Rig) -> Outcome {
    let mut tables = small(rig, Placement::Host, &[(4, 4)])?;
    assert_error(tables.prefetch(&rig.batch(1, &[1; 5000], &[0, 5000])?), Limit, &["5000 ids", "limit is 4095"]);
    assert_eq!(tables.lookup(&rig.singles([1])?)?.read()?, pattern(0, [1], 4, 0.0));
    Ok(())
}

fn a_launch_past_the_vendors_limits(rig: &Rig) -> Outcome {
    let (mut tables, batch) = (small(rig, Placement::Device, &[(4, 4)])?, rig.singles([1])?);
    let mut lookup_with = |blocks, threads| {
        *rig.watched.extra_launch.lock() = Some((blocks, threads));
        tables.lookup(&batch)
    };
    let kernel = if rig.traits.kind == BackendKind::Wgpu { "kernel `check_ids`" } else { "kernel `look_up`" };
    assert_error(lookup_with(1, 1 << 16), Limit, &[kernel, "`extra` needs 65536 threads a block"]);
    assert_error(lookup_with(1 << 32, 1), Limit, &["4294967296 blocks a launch"]);
    match rig.traits.kind {
        BackendKind::Hip => {
            assert_error(lookup_with(1 << 24, 256), Limit, &["4294967296 threads a launch", "allows 4294967295"]);
            lookup_with((1 << 24) - 1, 256)?;
        }
        BackendKind::Cuda => drop(lookup_with(1 << 24, 256)?),
        _ => {}
    }
    assert_eq!(lookup_with(1, 256)?.read()?, pattern(0, [1], 4, 0.0));
    Ok(())
}

fn large_batches_do_not_spoil_later_ones(rig: &Rig) -> Outcome {
    let mut resident = patterned(rig.builder().ids_per_batch(100_000), Placement::Device, &[(4, 4)])?;
    assert_eq!(resident.lookup(&rig.batch(1, &[0; 5000], &[0, 5000])?)?.read()?, [0.0, 5000.0, 10_000.0, 15_000.0]);
    assert_eq!(train(rig, &mut resident, &rig.singles([1])?)?.read()?, pattern(0, [1], 4, 0.0));

    // Each batch fits a binding. One list of the rows that it evicts and those that leave the overflow area would not.
    let mut cached = patterned(rig.builder().cache_bytes(2000 * ROW_BYTES), Placement::Host, &[(12_000, 4)])?;
    for first in [0, 4000, 8000] {
        train(rig, &mut cached, &rig.singles(first..first + 4000)?)?;
    }
    assert_eq!(cached.read_rows("t0", 0..12_000)?, pattern(0, 0..12_000, 4, -1.0));
    Ok(())
}

fn running_out_of_memory_at_any_point_loses_nothing(rig: &Rig) -> Outcome {
    let mut failures = 0;
    for allowed in 0.. {
        let builder = rig
            .tuned(Tuning { near_overflow_rows: Some(2), starts_empty: true, ..Tuning::default() })
            .cache_bytes(4 * ROW_BYTES);
        let mut tables = patterned(builder, Placement::Host, &[(400, 4)])?;
        let held = tables.prefetch(&rig.singles(0..10)?)?;
        train(rig, &mut tables, &rig.singles(0..10)?)?;
        let (larger, gradient) = (rig.singles(5..305)?, rig.ones(&[300, 4])?);

        // After one failure the cache would try again, with less.
        (*rig.watched.allocations_left.lock(), *rig.watched.further_failures.lock()) = (Some(allowed), 1);
        let outcome = tables.prefetch(&larger).and_then(|handle| tables.backward(handle, &gradient));
        *rig.watched.allocations_left.lock() = None;
        if *rig.watched.further_failures.lock() == 1 {
            outcome?;
            break;
        }
        assert_error(outcome, OutOfMemory, &["injected"]);
        failures += 1;
        train(rig, &mut tables, &larger)?;
        let expected =
            [(0..5, -1.0), (5..10, -2.0), (10..305, -1.0)].map(|(rows, change)| pattern(0, rows, 4, change)).concat();
        assert_eq!(tables.forward(&held)?.read()?, expected[..40], "after {allowed} allocations");
        assert_eq!(tables.read_rows("t0", 0..305)?, expected, "after {allowed} allocations");
    }
    assert!(failures >= 10, "only {failures} allocations could fail");
    Ok(())
}

fn a_failed_plan_makes_the_tables_refuse_work(rig: &Rig) -> Outcome {
    let (mut tables, batch) = (small(rig, Placement::Host, &[(4, 4)])?, rig.singles([1])?);
    *rig.watched.failing_kernel.lock() = Some("locate");
    assert_error(tables.prefetch(&batch), ErrorKind::Device, &["kernel `locate`", "injected"]);
    assert_error(tables.lookup(&batch), ErrorKind::Device, &["unusable", "injected"]);
    assert_error(tables.read_rows("t0", [1]), ErrorKind::Device, &["unusable"]);
    Ok(())
}
