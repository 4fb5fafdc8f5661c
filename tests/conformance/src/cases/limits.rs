//! The limits that a device states: each can be reached, and one more is refused by name.

use hotrow::{
    BackendKind, Batch, Calibrator,
    ErrorKind::{Limit, OutOfMemory},
    Placement, Sgd, Table, TablesBuilder,
};
use hotrow_backend::Backend;

use super::{assert_error, cases, over_store, small, train};
use crate::{
    Outcome,
    target::{Rig, Traits},
};

cases! {
    one_past_each_is_refused_by_name,
    the_widest_and_the_longest_tables_train if |traits| !traits.small_bindings,
    the_most_tables_train if |traits| !traits.small_bindings,
    the_most_ids_train_and_one_more_is_refused if |traits| traits.small_bindings,
    the_most_bins_calibrate if |traits| traits.small_bindings,
    no_submit_grows_with_the_tables if |traits| traits.small_bindings,
    a_forward_pass_grows_with_its_bags_alone if |traits| traits.kind == BackendKind::Wgpu && traits.direct,
    vast_settings_do_not_overflow if Traits::is_the_cpu,
}

fn many(builder: TablesBuilder, count: usize) -> TablesBuilder {
    (0..count).map(|number| Table::new(number.to_string(), 2, 1).initial_bound(0.0)).fold(builder, TablesBuilder::table)
}

fn one_past_each_is_refused_by_name(rig: &Rig) -> Outcome {
    let (limits, with) = (rig.device.limits(), |table| rig.builder().table(table));
    let features = |count| (0..count).fold(with(Table::new("a", 1, 1)), |builder, _| builder.feature("a"));
    for (builder, limit) in [
        (with(Table::new("a", 1, limits.width + 1)), limits.width as u64),
        (with(Table::new("a", limits.device_rows + 1, 1)), limits.device_rows),
        (with(Table::new("a", limits.rows + 1, 1).placement(Placement::Disk)), limits.rows),
        (many(rig.builder(), limits.tables + 1), limits.tables as u64),
        (features(limits.tables + 1), limits.tables as u64),
        (features(1).batches_in_flight(1025), 1024),
    ] {
        assert_error(builder.build(), Limit, &[&format!("is {limit}"), &(limit + 1).to_string()]);
    }
    let bins = |bins, segments| Calibrator::builder(&rig.device, bins).segments(segments).build();
    assert_error(bins(limits.segment_bins + 1, 0), Limit, &[&limits.segment_bins.to_string()]);
    assert_error(bins(1, limits.bins), Limit, &[&limits.bins.to_string()]);
    Ok(())
}

fn the_widest_and_the_longest_tables_train(rig: &Rig) -> Outcome {
    let limits = rig.device.limits();
    let table = Table::new("a", limits.rows, limits.width).placement(Placement::Disk).initial_bound(0.0);
    let mut tables = over_store(rig, &rig.folder()?, 0).table(table).optimizer(Sgd::new(1.0)).build()?;
    train(rig, &mut tables, &rig.singles([limits.rows - 1])?)?;
    tables.flush()?;
    let expected = [vec![0.0; limits.width], vec![-1.0; limits.width]].concat();
    assert!(tables.read_rows("a", [limits.rows - 2, limits.rows - 1])? == expected);
    Ok(())
}

fn the_most_tables_train(rig: &Rig) -> Outcome {
    let count = rig.device.limits().tables;
    let mut tables = many(rig.builder(), count).optimizer(Sgd::new(1.0)).build()?;
    let batch = Batch::one_hot(1, &rig.vector(&vec![1; count])?);
    train(rig, &mut tables, &batch)?;
    assert!(tables.lookup(&batch)?.read()? == vec![-1.0; count]);
    Ok(())
}

fn the_most_ids_train_and_one_more_is_refused(rig: &Rig) -> Outcome {
    let most = rig.device.limits().ids_per_batch;
    for placement in super::PLACEMENTS {
        let mut tables = small(rig, placement, &[(4, 4)])?;
        let bag = |ids: usize| rig.batch(1, &vec![0; ids], &[0, ids as i64]);
        assert_error(tables.prefetch(&bag(most + 1)?), Limit, &[&format!("limit is {most}")]);
        train(rig, &mut tables, &bag(most)?)?;
        assert_eq!(tables.read_rows("t0", [0])?, super::pattern(0, [0], 4, -(most as f32)));
    }
    Ok(())
}

fn the_most_bins_calibrate(rig: &Rig) -> Outcome {
    let most = rig.device.limits().bins;
    let (_, bins) = Calibrator::builder(&rig.device, most).build()?.apply_with_bins(&rig.vector(&[20.0])?)?;
    assert_eq!(bins.read()?, [most as i64 - 1]);
    Ok(())
}

/// The tests are built with overflow checks, so a product that wrapped would panic.
fn vast_settings_do_not_overflow(rig: &Rig) -> Outcome {
    let limits = rig.device.limits();
    let vast =
        |number: usize, placement| Table::new(number.to_string(), limits.rows, limits.width).placement(placement);
    for (count, cache, host_cache, ids) in [
        (1, u64::MAX, 0, 0),
        (1, 0, u64::MAX, 0),
        (limits.tables, u64::MAX, u64::MAX, 0),
        (limits.tables, 0, 0, limits.ids_per_batch),
    ] {
        for placement in [Placement::Host, Placement::Disk] {
            let builder = (0..count).map(|number| vast(number, placement)).fold(rig.builder(), TablesBuilder::table);
            let builder = if placement == Placement::Disk { builder.store(rig.folder()?) } else { builder };
            let builder = builder.cache_bytes(cache).host_cache_bytes(host_cache).ids_per_batch(ids);
            let built = rig
                .watched
                .without_guards(|| builder.batches_in_flight(1024).optimizer(hotrow::Adam::new(1.0)).build());
            let error = built.err().ok_or("vast tables were built")?;
            assert!([OutOfMemory, Limit].contains(&error.kind()), "{error}");
        }
    }
    let mut tables = over_store(rig, &rig.folder()?, 0).table(vast(0, Placement::Disk)).build()?;
    assert_error(tables.read_rows("0", 0..limits.rows), OutOfMemory, &["the ids for table"]);
    assert_error(tables.export_rows("0", 0..1 << 24, 4096), OutOfMemory, &["host memory"]);
    Ok(())
}

/// A driver's watchdog resets a device whose submit is long. With small bindings, a submit may zero or initialize one
/// binding's worth of rows.
fn no_submit_grows_with_the_tables(rig: &Rig) -> Outcome {
    const BINDINGS: u64 = 32;
    const ROWS: u64 = 1024;
    let submits_of = |builder: TablesBuilder| -> Outcome<u64> {
        let before = rig.watched.counters().submits.get();
        let _tables = builder.build()?;
        rig.device.wait()?;
        Ok(rig.watched.counters().submits.get() - before)
    };
    let placements = [Placement::Device].into_iter().chain(rig.traits.direct.then_some(Placement::Host));
    for placement in placements {
        // One large table, and then the same rows in tables that are each far smaller than a binding.
        for count in [1, 8 * BINDINGS] {
            let table = |number: u64| Table::new(number.to_string(), BINDINGS * ROWS / count, 16).placement(placement);
            let submits = submits_of((0..count).map(table).fold(rig.builder().cache_bytes(0), TablesBuilder::table))?;
            assert!(submits >= 2 * BINDINGS, "{count} tables took {submits} submits to be zeroed and initialized");
        }
    }
    Ok(())
}

/// With small bindings the table has more pages than any launch binds. Software Vulkan gathers any batch this large.
fn a_forward_pass_grows_with_its_bags_alone(rig: &Rig) -> Outcome {
    const ROWS: u64 = 80_000;
    let mut tables = rig.builder().table(Table::new("a", ROWS, 16).initial_bound(1.0)).build()?;
    let most_bags = if rig.traits.small_bindings { 4_000 } else { 200_000 };
    let [few, many] = [most_bags / 10, most_bags].map(|bags| -> Outcome<u64> {
        let ids = (0..bags).map(|bag| bag * 7919 % ROWS);
        let (batch, threads) = (rig.singles(ids.clone())?, &rig.watched.counters().threads);
        let before = threads.get();
        let pooled = tables.lookup(&batch)?.read()?;
        let launched = threads.get() - before;
        assert!(pooled == tables.read_rows("a", ids)?);
        Ok(launched)
    });
    let (few, many) = (few?, many?);
    assert!(many <= 11 * few, "a tenth of the bags took {few} threads, and all took {many}");
    Ok(())
}
