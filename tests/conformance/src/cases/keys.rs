//! Keyed tables in training: seeded scenarios against a plain map, and the cases that need their own numbers.

use fastrand::Rng;
use hotrow::{
    BadIds, Batch,
    ErrorKind::{InvalidInput, Limit},
    KeyStats, Moment, Placement, Pooling, Precision, RowwiseAdagrad, Sgd, Table, Tables, Tensor,
    internals::Tuning,
};

use super::{ALL_PLACEMENTS, PLACEMENTS, assert_error, cases, tiny_caches, train, values_of_bad};
use crate::{
    Outcome,
    reference_keys::{KeyRules, Keys, key_of},
    rules::Row,
    scenario::{Scenario, Setup},
    target::{Rig, Traits},
};

cases! {
    keyed_tables_match_a_plain_map,
    every_i64_is_a_key_of_its_own,
    a_key_starts_as_the_row_of_that_id_does,
    a_key_counts_its_occurrences_whatever_their_weights,
    a_batch_that_is_not_trained_adds_no_key,
    a_bad_batch_adds_no_key,
    keys_age_by_the_steps_that_are_taken,
    the_keys_trained_longest_ago_leave_a_large_table if |traits| !traits.small_bindings,
    tables_that_stay_full_evict_as_a_plain_map_does if |traits| traits.as_shipped,
    an_endless_stream_of_keys_takes_flat_memory_and_no_wait if |traits| !traits.small_bindings,
    the_keys_that_are_expected_need_no_growth if Traits::is_the_cpu,
    a_waiting_key_costs_far_less_than_a_row if |traits| traits.as_shipped,
    pools_of_many_widths_take_room_for_their_own_ids if |traits| traits.as_shipped,
    with_no_room_for_a_key_nothing_is_dropped if |traits| traits.small_bindings,
    a_keyed_table_is_quantized_for_serving,
    wrong_settings_and_calls_for_keys_are_refused if Traits::is_the_cpu,
}

fn keyed_tables_match_a_plain_map(rig: &Rig) -> Outcome {
    let usual = match (rig.device.is_emulated(), rig.traits.as_shipped) {
        (false, _) => 24,
        (true, true) => 12,
        (true, false) => 6,
    };
    for seed in 0..std::env::var("HOTROW_SEEDS").map_or(Ok(usual), |seeds| seeds.parse())? {
        let rng = &mut Rng::with_seed(!seed);
        let setups =
            [Setup::random(rng, 1), Setup::random(rng, 3), Setup::random_with_disk(rng), Setup::random_with_disk(rng)];
        // A keyed table may grow to any size, so it takes all the cache that it is given.
        let setups = setups.map(|setup| Setup { cache_bytes: setup.cache_bytes.min(1 << 20), ..setup });
        let check = || Scenario::random_keyed(seed).check(rig, &setups);
        // Guarded buffers are never freed, so most seeds go without.
        if seed % 4 > 0 { rig.watched.without_guards(check) } else { check() }?;
    }
    Ok(())
}

/// Table "t" under SGD at rate 1, whose rows start as zeros and are `placed` behind tiny caches.
pub fn keyed(rig: &Rig, placement: Placement, rules: impl Fn(Table) -> Table) -> Outcome<Tables> {
    let table = rules(Table::keyed("t", 1).initial_bound(0.0).placement(placement));
    Ok(tiny_caches(rig, placement)?.table(table).optimizer(Sgd::new(1.0)).build()?)
}

pub fn singles(rig: &Rig, keys: impl IntoIterator<Item = i64>) -> Outcome<Batch> {
    rig.singles(keys.into_iter().map(i64::cast_unsigned))
}

/// The keys, waiting keys, admissions, expiries and evictions of table "t".
pub fn counts(tables: &mut Tables) -> Outcome<[u64; 5]> {
    let KeyStats { keys, waiting, admissions, expiries, evictions, .. } = tables.key_stats("t")?;
    Ok([keys, waiting, admissions, expiries, evictions])
}

fn every_i64_is_a_key_of_its_own(rig: &Rig) -> Outcome {
    let keys = [i64::MIN, -(1 << 49) + 5, -1, 0, 1, 5, (1 << 49) + 5, i64::MAX];
    for placement in ALL_PLACEMENTS {
        let mut tables = keyed(rig, placement, |table| table)?;
        for end in 1..=keys.len() {
            train(rig, &mut tables, &singles(rig, keys[..end].iter().copied())?)?;
        }
        let expected = [-8.0, -7.0, -6.0, -5.0, -4.0, -3.0, -2.0, -1.0];
        assert_eq!(
            (tables.keys("t")?, tables.lookup(&singles(rig, keys)?)?.read()?),
            (keys.to_vec(), expected.to_vec())
        );
        let narrow = Batch::one_hot(3, &rig.vector(&[-1_i32, 5, i32::MIN])?);
        assert_eq!(tables.lookup(&narrow)?.read()?, [-6.0, -3.0, 0.0]);
    }
    Ok(())
}

fn a_key_starts_as_the_row_of_that_id_does(rig: &Rig) -> Outcome {
    for precision in [Precision::F32, Precision::F16, Precision::Bf16] {
        let build = |table: Table| {
            rig.builder()
                .table(table.precision(precision).initial_deviation(0.5))
                .optimizer(Sgd::new(1.0))
                .seed(9)
                .build()
        };
        let (mut fixed, mut keyed) = (build(Table::new("t", 40, 7))?, build(Table::keyed("t", 7))?);
        let batch = keyed.prefetch(&rig.singles((0..40).rev())?)?;
        assert_eq!(keyed.forward(&batch)?.read()?, fixed.read_rows("t", (0..40).rev())?);
    }
    Ok(())
}

fn a_key_counts_its_occurrences_whatever_their_weights(rig: &Rig) -> Outcome {
    for placement in ALL_PLACEMENTS {
        let mut tables = keyed(rig, placement, |table| table.admit_after(3).initial_bound(1.0))?;
        let batch = singles(rig, [7, 7, 7, 8, 9, 9])?.weights(&rig.vector(&[0.0, 0.0, 0.0, 100.0, 1.0, 1.0])?);
        assert_eq!(train(rig, &mut tables, &batch)?.read()?, [0.0; 6]);
        assert_eq!((tables.keys("t")?, counts(&mut tables)?), (vec![7], [1, 2, 1, 0, 0]));
        train(rig, &mut tables, &batch)?;
        assert_eq!(tables.keys("t")?, [7, 9]);
        let mut fixed = rig.builder().table(Table::new("t", 10, 1).initial_bound(1.0)).build()?;
        assert_eq!(
            tables.read_rows("t", [7, 8, 9])?,
            [fixed.read_rows("t", [7])?[0], 0.0, fixed.read_rows("t", [9])?[0]]
        );
    }
    Ok(())
}

fn a_batch_that_is_not_trained_adds_no_key(rig: &Rig) -> Outcome {
    for placement in ALL_PLACEMENTS {
        let table = Table::keyed("t", 1).placement(placement);
        let mut tables =
            tiny_caches(rig, placement)?.table(table).feature("t").feature("t").optimizer(Sgd::new(1.0)).build()?;
        let batch = Batch::one_hot(2, &rig.vector(&[1_i64, 2, 2, 3])?);
        let (only_read, dropped, discarded) =
            (tables.prefetch_forward_only(&batch)?, tables.prefetch(&batch)?, tables.prefetch(&batch)?);
        assert!(tables.forward(&dropped)?.read()?.iter().all(|&weight| weight != 0.0));
        assert_eq!([tables.forward(&only_read)?.read()?, tables.lookup(&batch)?.read()?], [[0.0; 4]; 2]);
        tables.accumulate(discarded, &rig.ones(&[2, 2])?)?;
        tables.discard_gradient();
        drop(dropped);
        assert_eq!((tables.keys("t")?, counts(&mut tables)?), (vec![], [0; 5]));
        // A batch reads the keys as they are at its forward pass, and not at its prefetch.
        train(rig, &mut tables, &Batch::one_hot(1, &rig.vector(&[2_i64, 4])?))?;
        let two = tables.read_rows("t", [2])?[0];
        assert_eq!(tables.forward(&only_read)?.read()?, [0.0, two, two, 0.0]);
    }
    Ok(())
}

fn a_bad_batch_adds_no_key(rig: &Rig) -> Outcome {
    for placement in PLACEMENTS {
        let builder = tiny_caches(rig, placement)?.table(Table::keyed("t", 1).placement(placement).expire_after(1));
        let mut tables =
            builder.table(Table::new("fixed", 4, 1)).bad_ids(BadIds::Refuse).optimizer(Sgd::new(1.0)).build()?;
        // The third id is padding.
        train(rig, &mut tables, &rig.batch(1, &[50, 3, 60], &[0, 1, 2])?)?;
        values_of_bad(&train(rig, &mut tables, &rig.batch(1, &[51, 4], &[0, 1, 2])?)?, &["id 4"])?;
        let bad_offsets = train(rig, &mut tables, &rig.batch(1, &[52, 53, 0], &[0, 9, 3])?)?;
        assert_eq!(values_of_bad(&bad_offsets, &["offset"])?, [0.0; 2]);
        let batch = tables.prefetch(&rig.batch(1, &[54, 0], &[0, 1, 2])?)?;
        tables.backward(batch, &Tensor::upload(&rig.device, &[f32::NAN, 0.0], &[1, 2])?)?;
        assert_error(tables.keys("t"), InvalidInput, &["not finite"]);
        assert_eq!((tables.keys("t")?, counts(&mut tables)?), (vec![50], [1, 0, 1, 0, 0]));
    }
    Ok(())
}

fn keys_age_by_the_steps_that_are_taken(rig: &Rig) -> Outcome {
    let mut tables = keyed(rig, Placement::Device, |table| table.expire_after(3))?;
    train(rig, &mut tables, &singles(rig, [1])?)?;
    tables.set_steps(1000)?;
    train(rig, &mut tables, &singles(rig, [])?)?;
    tables.update()?;
    train(rig, &mut tables, &singles(rig, [2])?)?;
    assert_eq!(tables.keys("t")?, [1, 2]);
    tables.update()?;
    tables.set_steps(0)?;
    assert_eq!((tables.keys("t")?, tables.lookup(&singles(rig, [1, 2])?)?.read()?), (vec![2], vec![0.0, -1.0]));
    Ok(())
}

fn the_keys_trained_longest_ago_leave_a_large_table(rig: &Rig) -> Outcome {
    let mut tables = keyed(rig, Placement::Device, |table| table.max_keys(7000))?;
    // The clock passes 256, so that ages have two digits.
    (0..254).try_for_each(|_| tables.update())?;
    for step in 0..4 {
        train(rig, &mut tables, &singles(rig, (0..3000).map(|key| (3000 * step + key) << 32).chain([-1]))?)?;
        let keys = tables.keys("t")?;
        let of_step = |step: i64| keys.iter().filter(|&&key| key >= 0 && (key >> 32) / 3000 == step).count();
        let expected = [[3000, 0, 0, 0], [3000, 3000, 0, 0], [999, 3000, 3000, 0], [0, 999, 3000, 3000]][step as usize];
        assert_eq!(([0, 1, 2, 3].map(of_step), keys[0]), (expected, -1));
    }
    assert_eq!(counts(&mut tables)?, [7000, 0, 12_001, 0, 5001]);
    Ok(())
}

/// Most steps choose from a shortlist of the oldest keys, which must follow all that happens to them.
fn tables_that_stay_full_evict_as_a_plain_map_does(rig: &Rig) -> Outcome {
    const IDS: u64 = 3000;
    let rules = [(None, None, 900), (Some(2), Some(40), 70), (None, Some(30), 260)]
        .map(|(admit_after, expire_after, most)| KeyRules { admit_after, expire_after, max_keys: Some(most) });
    let names = ["a", "b", "c"];
    let builder =
        names.iter().zip(rules).fold(rig.builder(), |builder, (name, rules)| builder.table(rules.table(name, 1)));
    let (mut tables, rng) = (builder.optimizer(Sgd::new(1.0)).build()?, &mut Rng::with_seed(1));
    let rows = &mut vec![Row::default(); IDS as usize];
    let mut plain = rules.map(|rules| Keys::new(rules, rows.clone()));
    for step in 1..=300 {
        let samples = if step % 70 == 0 { 300 } else { rng.usize(1..20) };
        let ids = [IDS, 150, IDS].map(|ids| Vec::from_iter((0..samples).map(|_| rng.u64(..ids))));
        let keys = Vec::from_iter(ids.iter().flatten().map(|&id| key_of(id).cast_signed()));
        train(rig, &mut tables, &Batch::one_hot(samples, &Tensor::vector(&rig.device, &keys)?))?;
        for ((name, plain), ids) in names.iter().zip(&mut plain).zip(ids) {
            plain.end_step(ids.into_iter().map(|id| (id as usize, 1)), rows);
            if step % 110 == 0 {
                tables.write_rows(name, (0..30).map(key_of), &[1.0; 30])?;
                plain.write(&Vec::from_iter(0..30), rows);
            }
            if step % 25 == 0 {
                let (keys, stats) = (tables.keys(name)?, tables.key_stats(name)?);
                let has = (0..IDS).map(|id| u64::from(keys.binary_search(&key_of(id).cast_signed()).is_ok()));
                let found = has.chain([stats.keys, stats.waiting, stats.admissions, stats.expiries, stats.evictions]);
                assert!(found.map(|count| count as f64).eq(plain.summary()), "table {name} at step {step}: {stats:?}");
            }
        }
    }
    let stats = tables.key_stats("c")?;
    assert!(stats.expiries > 0 && stats.evictions > 0, "{stats:?}");
    Ok(())
}

fn an_endless_stream_of_keys_takes_flat_memory_and_no_wait(rig: &Rig) -> Outcome {
    let kinds: [fn(Table) -> Table; 3] =
        [|table| table.expire_after(8), |table| table.max_keys(500), |table| table.expire_after(8).admit_after(2)];
    for (placement, rules) in PLACEMENTS.into_iter().flat_map(|placement| kinds.map(|rules| (placement, rules))) {
        let builder = rig.tuned(Tuning { starts_empty: true, ..Tuning::default() }).cache_bytes(4096);
        let mut tables =
            builder.table(rules(Table::keyed("t", 4).placement(placement))).optimizer(Sgd::new(1.0)).build()?;
        let steps = if rig.device.is_emulated() { 60 } else { 400 };
        let batches = (0..2 * steps).map(|step| singles(rig, (0..64).map(|key| 64 * step + key / 4 * 3 + key % 4 % 3)));
        let (batches, gradient, mut readings) =
            (batches.collect::<Outcome<Vec<_>>>()?, rig.ones(&[64, 4])?, Vec::new());
        for half in batches.chunks(steps as usize) {
            for batch in half {
                tables.prefetch(batch).and_then(|batch| tables.backward(batch, &gradient))?;
            }
            let counters = rig.device.counters();
            readings.push((tables.memory_use(), counters.waits, counters.allocations));
        }
        // On wgpu's staged path, the step of any cached table waits for its own prefetch.
        if placement == Placement::Host && !rig.traits.direct && !rig.traits.overlaps {
            readings[0].1 += steps as u64;
        }
        assert!(readings[0] == readings[1] || hotrow_backend::is_debugging(), "{placement:?}: {readings:?}");
        let [keys, _, admissions, expiries, evictions] = counts(&mut tables)?;
        assert!(keys <= 500 && admissions >= 32 * steps as u64 && admissions == keys + expiries + evictions);
    }
    Ok(())
}

fn the_keys_that_are_expected_need_no_growth(rig: &Rig) -> Outcome {
    let table = Table::keyed("t", 512).expected_keys(150_000);
    let mut tables = rig.builder().table(table).optimizer(Sgd::new(1.0)).build()?;
    let mut bytes_after = |steps: std::ops::Range<i64>| -> Outcome<u64> {
        for step in steps {
            train(rig, &mut tables, &singles(rig, 2000 * step..2000 * (step + 1))?)?;
        }
        Ok(tables.memory_use().device_bytes)
    };
    let [first, expected, later] = [bytes_after(0..2)?, bytes_after(2..75)?, bytes_after(75..90)?];
    assert!(first == expected && later > first, "{first}, {expected} and {later} bytes");
    assert_eq!(counts(&mut tables)?[0], 180_000);
    Ok(())
}

fn a_waiting_key_costs_far_less_than_a_row(rig: &Rig) -> Outcome {
    let table = Table::keyed("t", 256).admit_after(2);
    let builder = rig.tuned(Tuning { starts_empty: true, ..Tuning::default() });
    let mut tables = builder.table(table).pooling(Pooling::Sum).optimizer(Sgd::new(1.0)).build()?;
    for step in 0..100 {
        train(rig, &mut tables, &rig.batch(1, &Vec::from_iter(400 * step..400 * (step + 1)), &[0, 400])?)?;
    }
    let bytes_a_key = tables.memory_use().device_bytes / counts(&mut tables)?[1];
    assert!(counts(&mut tables)? == [0, 40_000, 0, 0, 0] && bytes_a_key < 1024 / 5, "{bytes_a_key} bytes a key");
    Ok(())
}

fn pools_of_many_widths_take_room_for_their_own_ids(rig: &Rig) -> Outcome {
    let (widths, each) = (256..264, 500);
    let builder = widths
        .clone()
        .map(|width| Table::keyed(width.to_string(), width))
        .fold(rig.builder(), hotrow::TablesBuilder::table);
    let mut tables = builder.optimizer(Sgd::new(1.0)).build()?;
    let offsets = Vec::from_iter((0..=8).map(|feature| feature * each));
    for step in 0..8 {
        train(
            rig,
            &mut tables,
            &rig.batch(1, &Vec::from_iter((0..8 * each).map(|key| step * each + key % each)), &offsets)?,
        )?;
    }
    assert!(
        widths
            .map(|width| tables.key_stats(&width.to_string()))
            .all(|stats| stats.is_ok_and(|stats| stats.keys == 4000))
    );
    let (used, of_keys) = (tables.memory_use().device_bytes, 8 * 4000 * 1024);
    assert!(used < 5 * of_keys / 2, "{used} bytes for {of_keys} of rows");
    Ok(())
}

/// Small bindings hold few keys.
fn with_no_room_for_a_key_nothing_is_dropped(rig: &Rig) -> Outcome {
    for placement in ALL_PLACEMENTS {
        let (mut tables, most) = (keyed(rig, placement, |table| table)?, rig.device.limits().keys as i64);
        let (mut keys, gradient) = (0, rig.ones(&[100, 1])?);
        let refusal = loop {
            match tables.prefetch(&singles(rig, keys..keys + 100)?) {
                Ok(batch) => tables.backward(batch, &gradient)?,
                refusal => break refusal,
            }
            keys += 100;
        };
        assert_error(refusal, Limit, &["no room for more keys", &most.to_string()]);
        assert_error(tables.write_rows("t", 10_000..10_500, &[1.0; 500]), Limit, &["no room for more keys"]);
        assert!(keys > most * 9 / 10, "only {keys} of {most}");
        train(rig, &mut tables, &singles(rig, [0])?)?;
        let expected = Vec::from_iter((0..keys).map(|key| if key == 0 { -2.0 } else { -1.0 }));
        assert_eq!((tables.keys("t")?, tables.read_rows("t", 0..keys as u64)?), (Vec::from_iter(0..keys), expected));
    }
    Ok(())
}

fn a_keyed_table_is_quantized_for_serving(rig: &Rig) -> Outcome {
    let mut trained = rig.builder().table(Table::keyed("t", 2)).build()?;
    trained.write_rows("t", [u64::MAX, 3], &[0.0, 255.0, 255.0, 0.0])?;
    for placement in ALL_PLACEMENTS {
        let table = Table::keyed("served", 2).precision(Precision::Int8).placement(placement);
        let mut served = tiny_caches(rig, placement)?.table(table).build()?;
        served.write_rows("served", [9], &[1.0, 2.0])?;
        served.copy_table("served", &mut trained, "t")?;
        let batch = served.prefetch(&singles(rig, [3, 9, -1])?)?;
        assert_eq!(
            (served.keys("served")?, served.forward(&batch)?.read()?),
            (vec![-1, 3], vec![255.0, 0.0, 0.0, 0.0, 0.0, 255.0])
        );
    }
    Ok(())
}

fn wrong_settings_and_calls_for_keys_are_refused(rig: &Rig) -> Outcome {
    let (build, table) = (|table| rig.builder().table(table).build(), || Table::keyed("t", 2));
    assert_error(build(Table::new("t", 5, 2).max_keys(3)), InvalidInput, &["`max_keys`", "not keyed"]);
    assert_error(build(table().expire_after(0)), InvalidInput, &["`expire_after`", "at least 1"]);
    assert_error(build(table().admit_after(u32::MAX)), Limit, &["`admit_after`"]);
    assert_error(build(table().expected_keys(1 << 40)), Limit, &["`expected_keys`"]);
    assert_error(build(Table::keyed("t", 0)), InvalidInput, &["width 0"]);
    assert_error(build(table().shard_of("whole", 1, 0)), InvalidInput, &["first row"]);

    let builder = rig.builder().table(table().max_keys(2)).table(Table::new("fixed", 3, 2));
    let mut tables = builder.optimizer(RowwiseAdagrad::new(1.0)).build()?;
    assert_error(tables.keys("fixed"), InvalidInput, &["not keyed"]);
    assert_error(tables.write_rows("t", 0..3, &[1.0; 6]), InvalidInput, &["3 keys", "`max_keys`"]);
    assert_error(tables.write_rows("t", 0..2, &[1.0, 1.0, 1.0, f32::NAN]), InvalidInput, &["row 1"]);
    tables.write_rows("t", [4], &[1.0; 2])?;
    assert_error(tables.write_state("t", [4, u64::MAX], Moment::Second, &[1.0; 2]), InvalidInput, &["no key -1"]);
    assert_eq!((tables.keys("t")?, tables.read_state("t", [4, 5], Moment::Second)?), (vec![4], vec![0.0; 2]));
    assert_error(build(table())?.copy_table("t", &mut tables, "fixed"), InvalidInput, &["keys of width 2"]);
    Ok(())
}
