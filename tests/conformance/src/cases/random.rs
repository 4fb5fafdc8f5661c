//! Seeded scenarios, held to the f64 reference and to the promise that the cache changes only speed.

use fastrand::Rng;
use hotrow::{BackendKind, CachePolicy, Pooling, Precision, internals::Tuning};
use hotrow_cpu::Isa;

use super::cases;
use crate::{
    Outcome,
    reference::Bags,
    rules::Rule,
    scenario::{Scenario, Setup, skewed},
    target::{self, Rig},
};

cases! {
    the_cache_changes_only_speed,
    cache_counts_are_those_of_the_cpu if |traits| traits.kind != BackendKind::Cpu,
    a_large_cache_has_the_cpus_counts if |traits| traits.kind != BackendKind::Cpu && traits.as_shipped,
    every_instruction_set_gives_the_same_bits if |traits| traits.kind == BackendKind::Cpu,
    small_bindings_give_the_same_bits as Long if |traits| traits.small_bindings,
    launches_of_many_pages_give_the_same_bits if |traits| traits.kind == BackendKind::Wgpu && traits.as_shipped,
    runs_of_every_length_around_a_segment,
    batches_of_every_size_around_a_tile if |traits| !traits.small_bindings,
    many_different_widths,
    every_optimizer_on_narrow_and_wide_rows as Long,
    a_large_skewed_batch as Long if |traits| !traits.small_bindings,
    a_very_long_bag_and_run if |traits| !traits.small_bindings,
}

fn bags_of(features: usize, samples: usize, mut bag: impl FnMut(usize, usize) -> Vec<u64>) -> Bags {
    (0..features).map(|feature| (0..samples).map(|sample| bag(feature, sample)).collect()).collect()
}

fn the_cache_changes_only_speed(rig: &Rig) -> Outcome {
    let usual = if rig.device.is_emulated() && !rig.traits.as_shipped { 8 } else { 24 };
    let seeds = std::env::var("HOTROW_SEEDS").map_or(Ok(usual), |seeds| seeds.parse())?;
    for seed in 0..seeds {
        let rng = &mut Rng::with_seed(!seed);
        let mut setups = [1, 2, 3, 4].map(|depth| Setup::random(rng, depth)).to_vec();
        setups.push(Setup::random_with_disk(rng));
        let check = || Scenario::random(seed).check(rig, &setups);
        // Guarded buffers are never freed, so some seeds go without.
        if seed % 5 == 0 { rig.watched.without_guards(check) } else { check() }?;
    }
    Ok(())
}

fn assert_counts_are_the_cpus(rig: &Rig, scenario: &Scenario, setups: &[Setup]) -> Outcome {
    let cpu = Rig::new(target::CPU, target::cpu(Isa::best())?)?;
    for &setup in setups {
        let (ours, theirs) = (scenario.run(rig, setup)?.1, scenario.run(&cpu, setup)?.1);
        assert!(ours == theirs && ours.evictions > 0 && ours.hits > 0, "{setup:?}: {ours:?} and {theirs:?}");
    }
    Ok(())
}

fn cache_counts_are_those_of_the_cpu(rig: &Rig) -> Outcome {
    let rng = &mut Rng::with_seed(3);
    let batches = (0..60).map(|_| bags_of(2, 100, |_, _| vec![skewed(rng, 3000), skewed(rng, 3000)])).collect();
    let scenario = Scenario::training(vec![(3000, 4), (3000, 4)], vec![0, 1], batches);
    let lru = Setup { policy: CachePolicy::Lru, ..Setup::cached(9000, 2) };
    let setups = [Setup::cached(500, 1), Setup::cached(4000, 2), Setup::cached(60_000, 3), lru];
    assert_counts_are_the_cpus(rig, &scenario, &setups)
}

/// The CPU plans a cache of this size in three parts, of which the last is short.
fn a_large_cache_has_the_cpus_counts(rig: &Rig) -> Outcome {
    let rng = &mut Rng::with_seed(12);
    let batches = (0..8).map(|_| bags_of(2, 500, |_, _| (0..10).map(|_| rng.u64(..40_000)).collect())).collect();
    let (scenario, setup) = (Scenario::training(vec![(40_000, 1); 2], vec![0, 1], batches), Setup::cached(280_000, 2));
    assert_counts_are_the_cpus(rig, &scenario, &[setup, Setup { policy: CachePolicy::Lru, ..setup }])
}

fn every_instruction_set_gives_the_same_bits(rig: &Rig) -> Outcome {
    let rng = &mut Rng::with_seed(4);
    // Each width takes a different code path, and a long bag is summed in several passes.
    let widths = [1, 5, 12, 16, 32, 40, 64, 70, 92, 100, 127, 128, 256];
    let mut bag = |_, sample| (0..if sample == 0 { 70 } else { 4 }).map(|_| skewed(rng, 50)).collect();
    let batches = (0..3).map(|_| bags_of(widths.len(), 200, &mut bag)).collect();
    let (tables, features) = (widths.map(|width| (50, width)).into(), (0..widths.len()).collect());
    let scenario = Scenario { pooling: Pooling::Mean, ..Scenario::training(tables, features, batches) };
    let precisions = vec![Precision::F16, Precision::Bf16];
    let narrow = Scenario { rule: Rule::Adam, weighted: true, precisions, ..scenario.clone() }.accumulating(2);
    let best = (scenario.run_checked(rig)?, narrow.run(rig, Setup::resident())?.0);
    for isa in Isa::ALL {
        match target::cpu(isa) {
            Ok(backend) => {
                let rig = &Rig::new(target::CPU, backend)?;
                scenario.run_checked(rig)?.assert_same_bits(&best.0, &isa.to_string());
                narrow.run(rig, Setup::resident())?.0.assert_same_bits(&best.1, &isa.to_string());
            }
            Err(error) if !isa.is_available() => eprintln!("SKIPPED {isa}: {error}"),
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// Tables, cache, directory, staging buffers, output and gradient all span several bindings, and runs cross windows.
fn small_bindings_give_the_same_bits(rig: &Rig) -> Outcome {
    let (roomy, rng) = (Rig::new(target::WGPU, (target::WGPU.open)()?)?, &mut Rng::with_seed(6));
    for ([wide, narrow], pooling, rule, precision) in [
        ([68, 4], Pooling::Mean, Rule::Rowwise, Precision::F32),
        ([67, 3], Pooling::Sum, Rule::Rowwise, Precision::F32),
        ([68, 4], Pooling::Mean, Rule::Adam, Precision::F16),
        ([67, 3], Pooling::Sum, Rule::RowwiseDecoupledWithMaxNorm, Precision::Bf16),
        ([67, 3], Pooling::Sum, Rule::Sgd, Precision::F32),
        ([20, 20], Pooling::None, Rule::PartialRowwiseAdam, Precision::F32),
        // These widths give teams that fit the narrowest wave. A baseline device has no wave operations to use on them.
        ([60, 16], Pooling::Sum, Rule::Rowwise, Precision::F32),
    ] {
        let bag =
            &mut |feature: usize, _| (0..rng.usize(..4)).map(|_| skewed(rng, [3, 20_000, 1500][feature])).collect();
        let accumulates = rule == Rule::Sgd;
        let mut batches: Vec<_> = (0..4).map(|_| bags_of(3, if accumulates { 200 } else { 300 }, &mut *bag)).collect();
        batches[1][1].truncate(100);
        let scenario = Scenario {
            pooling,
            rule,
            precisions: vec![precision],
            weighted: pooling != Pooling::None,
            max_gradient: (rule == Rule::Adam).then_some(0.3),
            check_gradients: rule != Rule::Rowwise,
            ..Scenario::training(vec![(1500, wide), (20_000, narrow)], vec![0, 1, 0], batches)
        };
        let scenario = if accumulates { scenario.accumulating(2) } else { scenario };
        let expected = match precision {
            Precision::F32 => scenario.run_checked(&roomy)?,
            _ => scenario.run(&roomy, Setup::resident())?.0,
        };
        let spilling = Tuning { near_overflow_rows: Some(10), ..Tuning::default() };
        let on_disk = Setup { on_disk: u64::MAX, moves_half_way: true, ..Setup::cached(300_000, 2) };
        for setup in [
            Setup::resident(),
            Setup::cached(300_000, 2),
            Setup { tuning: spilling, ..Setup::cached(9000, 2) },
            on_disk,
        ] {
            scenario.run(rig, setup)?.0.assert_same_bits(&expected, &format!("{setup:?}"));
        }
    }
    Ok(())
}

/// The table has 73 pages, which is more than any launch takes, and the output three windows.
fn launches_of_many_pages_give_the_same_bits(rig: &Rig) -> Outcome {
    let (paged, rng) = (Rig::new(target::WGPU, target::wgpu_with_many_pages()?)?, &mut Rng::with_seed(8));
    let bag = &mut |_, _| (0..rng.usize(..4)).map(|_| rng.u64(..18_000)).collect();
    let scenario =
        Scenario::training(vec![(18_000, 64)], vec![0], (0..3).map(|_| bags_of(1, 600, &mut *bag)).collect());
    let expected = scenario.run_checked(rig)?;
    for setup in [Setup::resident(), Setup::cached(1_000_000, 2)] {
        scenario.run(&paged, setup)?.0.assert_same_bits(&expected, &format!("{setup:?}"));
    }
    paged.finish()
}

fn runs_of_every_length_around_a_segment(rig: &Rig) -> Outcome {
    let lengths = [128, 129, 127, 256, 1, 257, 130, 2, 384, 385, 126, 129];
    let rng = &mut Rng::with_seed(7);
    let mut ids: Vec<_> = (0..).zip(lengths).flat_map(|(id, length)| vec![id; length]).collect();
    // Each batch's first run has another length, which shifts where all the other runs start.
    let batches = [0, 1, 64, 127].map(|shift| {
        rng.shuffle(&mut ids);
        let first = vec![vec![0; shift]].into_iter().chain(std::iter::repeat(vec![]));
        vec![first.take(ids.len().div_ceil(3)).collect(), ids.chunks(3).map(<[u64]>::to_vec).collect()]
    });
    for width in [1, 260] {
        let scenario = Scenario::training(vec![(1, width), (12, width)], vec![0, 1], batches.to_vec());
        scenario.check(rig, &[Setup::cached(0, 2)])?;
        // Small bindings have room for the ids of only one of these batches.
        let together = if rig.traits.small_bindings { 1 } else { 3 };
        scenario.accumulating(together).check(rig, &[Setup { hosted: 1, ..Setup::cached(0, 1) }])?;
    }
    Ok(())
}

/// The sort takes other paths for one tile and for a few, and leaves early where a wave or a block has no items.
fn batches_of_every_size_around_a_tile(rig: &Rig) -> Outcome {
    let rng = &mut Rng::with_seed(10);
    let batches = [2049, 1, 64, 65, 256, 257, 513, 2047, 4097, 0, 2048, 4096, 16_384, 16_385].map(|count| {
        let ids: Vec<_> = (0..count).map(|_| skewed(rng, 900)).collect();
        vec![ids.chunks(50).map(<[u64]>::to_vec).collect()]
    });
    let shifted = |row_shift| Setup { tuning: Tuning { row_shift, ..Tuning::default() }, ..Setup::cached(4000, 2) };
    Scenario::training(vec![(900, 4)], vec![0], batches.to_vec()).check(rig, &[0, (1 << 32) - 450].map(shifted))
}

fn many_different_widths(rig: &Rig) -> Outcome {
    let rng = &mut Rng::with_seed(8);
    let batches = (0..2).map(|_| bags_of(40, 9, |_, _| vec![rng.u64(..20), rng.u64(..20)])).collect();
    let scenario = Scenario::training((1..=40).map(|width| (20, width)).collect(), (0..40).rev().collect(), batches);
    let setups = [Setup { hosted: 0x55_5555_5555, ..Setup::cached(8000, 2) }];
    scenario.check(rig, &setups)?;
    scenario.accumulating(2).check(rig, &setups)
}

/// Kernels keep narrow rows in registers, and take wide ones in several rounds.
fn every_optimizer_on_narrow_and_wide_rows(rig: &Rig) -> Outcome {
    let rng = &mut Rng::with_seed(11);
    for (rule, widths) in Rule::ALL
        .into_iter()
        .flat_map(|rule| [[4, 128, 1028], [1, 127, 1031], [32, 64, 92]].map(|widths| (rule, widths)))
    {
        let batches = (0..3).map(|_| bags_of(3, 60, |_, _| vec![0, 0, 0, rng.u64(..5)])).collect();
        let scenario = Scenario::training(widths.map(|width| (5, width)).into(), vec![0, 1, 2], batches);
        let setups = [Setup::cached(0, 2), Setup { on_disk: u64::MAX, moves_half_way: true, ..Setup::cached(0, 2) }];
        Scenario { rule, weighted: true, pooling: Pooling::Mean, ..scenario }.check(rig, &setups)?;
    }
    Ok(())
}

fn a_large_skewed_batch(rig: &Rig) -> Outcome {
    let rng = &mut Rng::with_seed(9);
    // A few ids of the last batch are outside their table.
    let id = |rng: &mut Rng, batch| if batch == 2 && rng.usize(..3000) == 0 { 300_000 } else { skewed(rng, 300_000) };
    let batches =
        (0..3).map(|batch| bags_of(2, 30_000, |_, _| (0..rng.usize(..20)).map(|_| id(rng, batch)).collect())).collect();
    let scenario =
        Scenario { skips_bad_ids: true, ..Scenario::training(vec![(300_000, 8), (300_000, 8)], vec![0, 1], batches) };
    scenario.check(rig, &[Setup::cached(1 << 20, 2)])?;
    scenario.accumulating(3).check(rig, &[Setup { hosted: 1, ..Setup::cached(1 << 20, 2) }])
}

/// The bag and the run are longer than any loop that software Vulkan will finish.
fn a_very_long_bag_and_run(rig: &Rig) -> Outcome {
    const LENGTH: usize = 300_000;
    for placement in super::PLACEMENTS {
        let mut tables = super::small(rig, placement, &[(2, 4)])?;
        let output = super::train(rig, &mut tables, &rig.batch(1, &vec![1; LENGTH], &[0, LENGTH as i64])?)?;
        assert_eq!(output.read()?, [10, 11, 12, 13].map(|weight| (weight * LENGTH) as f32));
        assert_eq!(tables.read_rows("t0", [1])?, super::pattern(0, [1], 4, -(LENGTH as f32)));
    }
    Ok(())
}
