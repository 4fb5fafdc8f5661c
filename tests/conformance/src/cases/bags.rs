//! Small bags with known results.

use fastrand::Rng;
use hotrow::{Placement, Pooling, Precision, RowwiseAdagrad, Table};

use super::{PLACEMENTS, ROW_BYTES, cases, pattern, patterned, small, train};
use crate::{
    Outcome,
    reference::assert_close,
    rules::Rule,
    scenario::{Scenario, Setup, skewed},
    target::Rig,
};

cases! {
    ids_past_the_last_offset_are_padding,
    narrow_widths,
    wide_widths,
    long_bags_among_short_ones,
    every_size_of_team_updates_its_rows,
    many_widths_share_launches if |traits| !traits.small_bindings,
    empty_batches_and_bags,
    initial_values_are_fixed,
    initial_values_are_uniform_and_differ_by_seed_and_name,
    normal_initial_values_are_the_same_in_any_placement_and_part_of_a_store,
    a_shard_starts_as_its_part_of_the_whole_table,
    writing_rows_keeps_their_optimizer_state,
    a_lookup_of_device_tables_is_cheaper_than_a_prefetch,
    launches_do_not_grow_with_the_tables,
}

fn ids_past_the_last_offset_are_padding(rig: &Rig) -> Outcome {
    for placement in PLACEMENTS {
        let mut tables = small(rig, placement, &[(4, 4)])?;
        let output = train(rig, &mut tables, &rig.batch(2, &[1, 2, 3, -1, -1], &[0, 2, 3])?)?;
        assert_eq!(output.read()?, [30., 32., 34., 36., 30., 31., 32., 33.]);
        assert_eq!(tables.read_rows("t0", 0..4)?, [pattern(0, [0], 4, 0.0), pattern(0, 1..4, 4, -1.0)].concat());
    }
    Ok(())
}

fn narrow_widths(rig: &Rig) -> Outcome {
    for placement in PLACEMENTS {
        let mut tables = small(rig, placement, &[(4, 1), (4, 3), (4, 5)])?;
        let output = tables.lookup(&rig.batch(1, &[1, 2, 1, 2, 1, 2], &[0, 2, 4, 6])?)?;
        assert_eq!(output.read()?, [30., 2030., 2032., 2034., 4030., 4032., 4034., 4036., 4038.]);
    }
    Ok(())
}

fn wide_widths(rig: &Rig) -> Outcome {
    for (placement, width) in PLACEMENTS.into_iter().flat_map(|placement| [(placement, 1028), (placement, 2052)]) {
        let mut tables = small(rig, placement, &[(3, width)])?;
        let output = train(rig, &mut tables, &rig.singles([1])?)?;
        assert_eq!(output.read()?, (0..width).map(|column| 10.0 + column as f32).collect::<Vec<_>>());
        assert_eq!(
            tables.read_rows("t0", [1, 2])?,
            [pattern(0, [1], width, -1.0), pattern(0, [2], width, 0.0)].concat()
        );
    }
    Ok(())
}

/// A GPU has a separate kernel for bags of 256 ids or more, which finds each by a position that is a multiple of 256.
fn long_bags_among_short_ones(rig: &Rig) -> Outcome {
    let rng = &mut Rng::with_seed(1);
    let lengths = [[256, 0, 255, 1], [3, 257, 0, 700], [0, 0, 2, 256]];
    for (widths, pooling, precisions) in [
        ([8, 72], Pooling::Sum, vec![Precision::F32]),
        ([67, 3], Pooling::Mean, vec![Precision::F32]),
        ([8, 6], Pooling::Mean, vec![Precision::F16, Precision::F32]),
    ] {
        // Id 40 is a bad one.
        let mut bag = |length| (0..length).map(|_| rng.u64(..=40)).collect();
        let batches = (0..3).map(|_| lengths.map(|feature| feature.map(&mut bag).into()).into()).collect();
        let tables = Scenario::training(widths.map(|width| (40, width)).into(), vec![1, 0, 1], batches);
        let scenario = Scenario { pooling, precisions, weighted: true, skips_bad_ids: true, ..tables };
        scenario.check(rig, &[Setup::cached(2000, 2)])?;
    }
    Ok(())
}

/// The widest row decides how many chunks a lane holds. Each width here leaves a team's last lanes with fewer.
fn every_size_of_team_updates_its_rows(rig: &Rig) -> Outcome {
    let rng = &mut Rng::with_seed(2);
    for (width, rule) in [28, 36, 68, 260, 516, 1028].into_iter().zip(Rule::ALL.into_iter().cycle()) {
        // One run is long enough for partial sums.
        let mut feature =
            || (0..12).map(|_| (0..14).map(|id| if id < 3 { skewed(rng, 30) } else { 7 }).collect()).collect();
        let batches = (0..2).map(|_| vec![feature(), feature()]).collect();
        let scenario = Scenario { rule, ..Scenario::training(vec![(30, width), (30, 12)], vec![0, 1], batches) };
        scenario.check(rig, &[Setup { hosted: 1, ..Setup::cached(5000, 1) }])?;
    }
    Ok(())
}

/// More groups than any backend's launch takes, each with a long run and some with a long bag.
fn many_widths_share_launches(rig: &Rig) -> Outcome {
    const TABLES: usize = 35;
    let rng = &mut Rng::with_seed(3);
    for width_step in [4, 2] {
        let mut feature = |table: usize| {
            let lengths = [if table.is_multiple_of(3) { 270 } else { 170 }, 0, 5];
            lengths.map(|length| (0..length).map(|at| if at % 5 == 0 { rng.u64(..20) } else { 7 }).collect()).into()
        };
        let batches = (0..2).map(|_| (0..TABLES).map(&mut feature).collect()).collect();
        let tables = (1..=TABLES).map(|table| (20 + table as u64, width_step * table)).collect();
        let scenario = Scenario::training(tables, (0..TABLES).collect(), batches);
        scenario.check(rig, &[Setup { hosted: 0b1001_0110, ..Setup::cached(3000, 1) }])?;
    }
    Ok(())
}

fn empty_batches_and_bags(rig: &Rig) -> Outcome {
    for placement in PLACEMENTS {
        let mut tables = patterned(rig.builder().cache_bytes(ROW_BYTES).pooling(Pooling::Mean), placement, &[(4, 4)])?;
        for padding in [&[][..], &[1, 9]] {
            let output = train(rig, &mut tables, &rig.batch(0, padding, &[0])?)?;
            assert_eq!((output.shape(), output.read()?), (&[0, 4][..], vec![]));
            assert_eq!(train(rig, &mut tables, &rig.batch(2, padding, &[0, 0, 0])?)?.read()?, [0.0; 8]);
        }
        assert_eq!((tables.read_rows("t0", 0..4)?, tables.steps()?), (pattern(0, 0..4, 4, 0.0), 0));
        assert_eq!(tables.read_rows("t0", [])?, [0.0; 0]);
    }
    Ok(())
}

/// Initial values are part of the stored format. The expected bits come from a separate implementation of the hash.
fn initial_values_are_fixed(rig: &Rig) -> Outcome {
    for placement in PLACEMENTS {
        let mut tables = rig
            .builder()
            .table(Table::new("first", 5, 3).placement(placement).initial_bound(0.0))
            .table(Table::new("item", 70_000, 3).placement(placement).initial_bound(0.05))
            .table(Table::new("normal", 5, 3).placement(placement).initial_deviation(0.5))
            .seed(0x1_0000_0007)
            .cache_bytes(100)
            .build()?;
        let bits = |weights: Vec<f32>| weights.into_iter().map(f32::to_bits).collect::<Vec<_>>();
        assert_eq!(
            bits(tables.read_rows("item", [0, 69_999])?),
            [0xbd22_8e48, 0x3d16_59a8, 0xbd48_7ed2, 0xbb1d_5c80, 0x3c28_b700, 0xbd11_ae9b]
        );
        assert_eq!(bits(tables.read_rows("normal", [4])?), [0x3f00_2e49, 0xbd2c_0141, 0x3e17_5cb5]);
        assert_eq!(bits(tables.read_rows("first", 0..5)?), [0; 15]);
    }
    Ok(())
}

fn initial_values_are_uniform_and_differ_by_seed_and_name(rig: &Rig) -> Outcome {
    let weights = |seed, name| {
        rig.builder().table(Table::new(name, 2000, 20).initial_bound(2.0)).seed(seed).build()?.read_rows(name, 0..2000)
    };
    let base = weights(0, "a")?;
    let mut quarters = [0; 4];
    base.iter().for_each(|weight| quarters[(weight + 2.0).floor() as usize] += 1);
    assert!(quarters.iter().all(|count| (9600..10_400).contains(count)), "{quarters:?}");
    for other in [weights(1, "a")?, weights(1 << 32, "a")?, weights(0, "b")?, base[1..].to_vec(), base[20..].to_vec()] {
        let covariance = base.iter().zip(&other).map(|(ours, theirs)| ours * theirs).sum::<f32>() / other.len() as f32;
        assert!(covariance.abs() < 0.03, "{covariance}");
    }
    Ok(())
}

fn normal_initial_values_are_the_same_in_any_placement_and_part_of_a_store(rig: &Rig) -> Outcome {
    let (table, folder) = (Table::new("a", 10_000, 20).initial_deviation(2.0), rig.folder()?);
    let weights = rig.builder().table(table.clone()).build()?.read_rows("a", 0..10_000)?;
    for (deviations, normal_share) in [(-3.0, 0.00135), (-1.0, 0.1587), (0.0, 0.5), (0.5, 0.6915), (2.0, 0.97725)] {
        let share = weights.iter().filter(|&&weight| weight < 2.0 * deviations).count() as f64 / weights.len() as f64;
        assert!(
            (share - normal_share).abs() < 0.01 * f64::sqrt(normal_share * (1.0 - normal_share)),
            "{deviations}: {share}"
        );
    }
    let on_disk = |table: Table| super::over_store(rig, &folder, 8).table(table.placement(Placement::Disk)).build();
    on_disk(table.clone())?.write_rows("a", [0], &weights[..20])?;
    assert_eq!(on_disk(table.clone())?.read_rows("a", 0..10_000)?, weights);
    let refusal = ["initial distribution of table \"a\" is Normal there, and Uniform here"];
    super::assert_error(on_disk(table.initial_bound(2.0)), hotrow::ErrorKind::InvalidInput, &refusal);
    Ok(())
}

fn a_shard_starts_as_its_part_of_the_whole_table(rig: &Rig) -> Outcome {
    // The shard's rows cross a multiple of 2^32.
    let (first, folder) = ((1 << 33) - 2, rig.folder()?);
    let over_store = |folder, table| super::over_store(rig, folder, 8).table(table).build();
    let whole = Table::new("whole", 1 << 40, 8).placement(Placement::Disk);
    let rows = over_store(&folder, whole)?.read_rows("whole", first..first + 5)?;
    let expected: Vec<_> = rows.chunks(8).flat_map(|row| &row[3..7]).copied().collect();
    let (shard, shards_folder) = (|row| Table::new("shard", 5, 4).shard_of("whole", row, 3), rig.folder()?);
    for placement in [Placement::Device, Placement::Host, Placement::Disk] {
        let mut tables = over_store(&shards_folder, shard(first).placement(placement))?;
        assert_eq!(tables.read_rows("shard", 0..5)?, expected);
        tables.write_rows("shard", [0], &expected[..4])?;
    }
    super::assert_error(over_store(&shards_folder, shard(0)), hotrow::ErrorKind::InvalidInput, &["origin of table"]);
    super::assert_error(over_store(&shards_folder, shard(u64::MAX)), hotrow::ErrorKind::Limit, &["ends at row"]);
    Ok(())
}

fn writing_rows_keeps_their_optimizer_state(rig: &Rig) -> Outcome {
    for (placement, cache_bytes) in [(Placement::Device, 0), (Placement::Host, 0), (Placement::Host, 1000)] {
        let table = Table::new("t", 4, 2).placement(placement).initial_bound(0.0);
        let mut tables =
            rig.builder().table(table).cache_bytes(cache_bytes).optimizer(RowwiseAdagrad::new(1.0)).build()?;
        train(rig, &mut tables, &rig.singles([1])?)?;
        tables.lookup(&rig.singles([0])?)?;
        tables.write_rows("t", [1, 2, 1], &[9.0, 9.0, 5.0, 6.0, 3.0, 4.0])?;
        train(rig, &mut tables, &rig.singles([1, 2])?)?;
        let second_step = 0.5f64.sqrt();
        assert_close("rows", &tables.read_rows("t", [1, 2])?, &[3.0 - second_step, 4.0 - second_step, 4.0, 5.0]);
    }
    Ok(())
}

fn launches_during(rig: &Rig, work: impl FnOnce() -> Outcome) -> Outcome<u64> {
    let before = rig.device.counters().launches;
    work().map(|()| rig.device.counters().launches - before)
}

fn a_lookup_of_device_tables_is_cheaper_than_a_prefetch(rig: &Rig) -> Outcome {
    let (mut tables, batch) = (small(rig, Placement::Device, &[(4, 4)])?, rig.singles([1, 2])?);
    let lookup = launches_during(rig, || Ok(tables.lookup(&batch).map(drop)?))?;
    let sorted =
        launches_during(rig, || Ok(tables.prefetch(&batch).and_then(|handle| tables.forward(&handle)).map(drop)?))?;
    assert!(lookup <= 3 && lookup < sorted, "{lookup} and {sorted} launches");
    Ok(())
}

fn launches_do_not_grow_with_the_tables(rig: &Rig) -> Outcome {
    for placement in PLACEMENTS {
        // Both sets have 120 rows in all, since the number of rows decides the passes of the sort.
        let launches = [1, 40].map(|count| {
            let mut tables = small(rig, placement, &vec![(120 / count, 4); count as usize])?;
            let batch = rig.batch(1, &vec![1; count as usize], &(0..=count as i64).collect::<Vec<_>>())?;
            launches_during(rig, || train(rig, &mut tables, &batch).map(drop))
        });
        let [one, many] = launches;
        assert_eq!(one?, many?);
    }
    Ok(())
}
