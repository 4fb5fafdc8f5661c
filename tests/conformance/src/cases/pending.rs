//! The pending gradient: an update that is apart from the backward passes. The seeded scenarios have such steps too.

use hotrow::{Adagrad, Batch, ErrorKind, Placement, Table, Tables};

use super::{ALL_PLACEMENTS, PLACEMENTS, assert_error, cases, pattern, patterned, small, tiny_caches};
use crate::{Outcome, reference::assert_close, target::Rig};

cases! {
    micro_batches_make_one_adagrad_step,
    an_update_with_no_rows_counts_a_step,
    a_factor_that_is_not_finite_skips_the_update,
    a_bad_batch_adds_nothing_to_the_others,
    a_fused_step_leaves_the_pending_gradient_alone,
    more_batches_than_can_have_pins_make_one_update,
    the_pending_gradient_outlives_a_load,
    warm_accumulation_neither_allocates_nor_waits if |_| !hotrow_backend::is_debugging(),
    bad_factors_are_refused_and_lose_nothing,
    a_batch_that_passes_the_limit_is_refused_at_once if |traits| traits.small_bindings,
}

/// Adds `value` to the gradient of each weight of each of the batch's rows.
fn accumulate(rig: &Rig, tables: &mut Tables, batch: &Batch, value: f32) -> Outcome {
    let handle = tables.prefetch(batch)?;
    let shape = tables.forward(&handle)?.shape().to_vec();
    let gradient = hotrow::Tensor::upload(&rig.device, &vec![value; shape.iter().product()], &shape)?;
    Ok(tables.accumulate(handle, &gradient)?)
}

fn micro_batches_make_one_adagrad_step(rig: &Rig) -> Outcome {
    for placement in ALL_PLACEMENTS {
        let table = Table::new("t0", 8, 4).placement(placement).initial_bound(0.0);
        let mut tables = tiny_caches(rig, placement)?.table(table).optimizer(Adagrad::new(0.1)).build()?;
        (0..4).try_for_each(|_| accumulate(rig, &mut tables, &rig.singles([7])?, 0.25))?;
        assert_eq!(tables.read_rows("t0", [7])?, [0.0; 4]);
        assert_eq!(tables.gradient_norm()?.read()?, [2.0]);
        tables.update()?;
        assert_close("row 7", &tables.read_rows("t0", [7])?, &[-0.1; 4]);
        assert_eq!((tables.steps()?, tables.gradient_norm()?.read()?), (1, vec![0.0]));
    }
    Ok(())
}

fn an_update_with_no_rows_counts_a_step(rig: &Rig) -> Outcome {
    for placement in PLACEMENTS {
        let mut tables = small(rig, placement, &[(8, 4)])?;
        let [empty, padded, no_bags] = [rig.singles([])?, rig.batch(1, &[3], &[0, 0])?, rig.batch(0, &[3], &[0])?];
        let steps = [&[][..], &[&empty], &[&padded], &[&no_bags], &[&no_bags, &no_bags], &[&empty, &padded, &no_bags]];
        for (batches, step) in steps.into_iter().zip(1..) {
            batches.iter().try_for_each(|batch| accumulate(rig, &mut tables, batch, 1.0))?;
            assert_eq!(tables.clip_gradient_norm(1.0)?.read()?, [0.0]);
            tables.update()?;
            assert_eq!(tables.steps()?, step);
        }
        assert_eq!(tables.read_rows("t0", 0..8)?, pattern(0, 0..8, 4, 0.0));
    }
    Ok(())
}

fn a_factor_that_is_not_finite_skips_the_update(rig: &Rig) -> Outcome {
    for placement in ALL_PLACEMENTS {
        let mut tables = patterned(tiny_caches(rig, placement)?, placement, &[(8, 4)])?;
        for (before, after, factor) in [(0, 0, f32::NAN), (1, 0, f32::INFINITY), (2, 0, f32::NAN), (1, 2, f32::NAN)] {
            (0..before).try_for_each(|id| accumulate(rig, &mut tables, &rig.singles([id, 7])?, 1.0))?;
            tables.scale_gradient_by(&rig.vector(&[factor])?)?;
            (0..after).try_for_each(|id| accumulate(rig, &mut tables, &rig.singles([id, 7])?, 1.0))?;
            assert_eq!(tables.gradient_norm()?.read()?, [f32::INFINITY]);
            tables.update()?;
        }
        accumulate(rig, &mut tables, &rig.singles(0..8)?, 1.0)?;
        tables.discard_gradient();
        assert_eq!((tables.steps()?, tables.read_rows("t0", 0..8)?), (0, pattern(0, 0..8, 4, 0.0)));
        accumulate(rig, &mut tables, &rig.singles(0..8)?, 1.0)?;
        tables.scale_gradient_by(&rig.vector(&[-2.0])?)?;
        tables.update()?;
        assert_eq!((tables.steps()?, tables.read_rows("t0", 0..8)?), (1, pattern(0, 0..8, 4, 2.0)));
    }
    Ok(())
}

fn a_bad_batch_adds_nothing_to_the_others(rig: &Rig) -> Outcome {
    for placement in PLACEMENTS {
        let mut tables = small(rig, placement, &[(8, 4)])?;
        for (bad, value, message) in [
            (rig.singles([3, 8])?, 1.0, "id 8 at position 1"),
            (rig.batch(2, &[3, 3], &[0, 9, 2])?, 1.0, "has offset 9"),
            (rig.singles([3])?, f32::NAN, "element 0 of `gradient`"),
        ] {
            accumulate(rig, &mut tables, &rig.singles([2])?, 1.0)?;
            accumulate(rig, &mut tables, &bad, value)?;
            assert_error(rig.device.wait(), ErrorKind::InvalidInput, &[message]);
            accumulate(rig, &mut tables, &rig.singles([2])?, 1.0)?;
            assert_eq!(tables.gradient_norm()?.read()?, [4.0]);
            tables.update()?;
        }
        assert_eq!(tables.read_rows("t0", [2, 3])?, [pattern(0, [2], 4, -6.0), pattern(0, [3], 4, 0.0)].concat());
    }
    Ok(())
}

fn a_fused_step_leaves_the_pending_gradient_alone(rig: &Rig) -> Outcome {
    for placement in PLACEMENTS {
        let mut tables = small(rig, placement, &[(8, 4)])?;
        accumulate(rig, &mut tables, &rig.singles([1, 2])?, 10.0)?;
        super::train(rig, &mut tables, &rig.singles([2, 1, 2, 1])?)?;
        assert_eq!(tables.read_rows("t0", [1, 2])?, pattern(0, [1, 2], 4, -2.0));
        tables.update()?;
        assert_eq!((tables.steps()?, tables.read_rows("t0", [1, 2])?), (2, pattern(0, [1, 2], 4, -12.0)));
    }
    Ok(())
}

fn more_batches_than_can_have_pins_make_one_update(rig: &Rig) -> Outcome {
    for placement in ALL_PLACEMENTS {
        let mut tables = patterned(tiny_caches(rig, placement)?, placement, &[(40, 4)])?;
        (0..80).try_for_each(|batch| accumulate(rig, &mut tables, &rig.singles([batch % 40])?, 1.0))?;
        tables.update()?;
        assert_eq!((tables.steps()?, tables.read_rows("t0", 0..40)?), (1, pattern(0, 0..40, 4, -2.0)));
        assert_eq!(hotrow::internals::pins(&mut tables)?, 0);
    }
    Ok(())
}

fn the_pending_gradient_outlives_a_load(rig: &Rig) -> Outcome {
    for (placement, batches) in ALL_PLACEMENTS.into_iter().flat_map(|placement| [(placement, 1), (placement, 2)]) {
        let (mut tables, path) =
            (patterned(tiny_caches(rig, placement)?, placement, &[(8, 4)])?, rig.folder()?.join("saved"));
        tables.save(&path)?;
        super::train(rig, &mut tables, &rig.singles(0..8)?)?;
        (0..batches).try_for_each(|_| accumulate(rig, &mut tables, &rig.singles(0..8)?, 1.0))?;
        tables.load(&path)?;
        tables.update()?;
        assert_eq!(tables.read_rows("t0", 0..8)?, pattern(0, 0..8, 4, -(batches as f32)));
    }
    Ok(())
}

fn warm_accumulation_neither_allocates_nor_waits(rig: &Rig) -> Outcome {
    for placement in PLACEMENTS.into_iter().filter(|&placement| placement == Placement::Device || rig.traits.direct) {
        let (mut tables, mut warm) = (small(rig, placement, &[(500, 4)])?, rig.device.counters());
        for step in 0..8 {
            warm = if step == 3 { rig.device.counters() } else { warm };
            for batch in 0..3 {
                let ids = (0..200).map(|position| (step * 61 + batch * position) % 500);
                accumulate(rig, &mut tables, &rig.singles(ids)?, 1.0)?;
            }
            tables.clip_gradient_norm(1.0)?;
            tables.update()?;
        }
        let end = rig.device.counters();
        assert_eq!((end.allocations, end.waits), (warm.allocations, warm.waits));
    }
    Ok(())
}

fn bad_factors_are_refused_and_lose_nothing(rig: &Rig) -> Outcome {
    let mut tables = small(rig, Placement::Host, &[(8, 4)])?;
    accumulate(rig, &mut tables, &rig.singles([7])?, 1.0)?;
    assert_error(tables.scale_gradient(f32::NAN), ErrorKind::InvalidInput, &["`factor` is NaN"]);
    assert_error(tables.scale_gradient_by(&rig.ones(&[2])?), ErrorKind::InvalidInput, &["shape [2]"]);
    assert_error(tables.clip_gradient_norm(-1.0), ErrorKind::InvalidInput, &["`max_norm` is -1"]);
    let wrong_shape = tables.accumulate_batch(&rig.singles([7])?, &rig.ones(&[2, 4])?);
    assert_error(wrong_shape, ErrorKind::InvalidInput, &["`gradient` has shape [2, 4]"]);
    tables.update()?;
    assert_eq!(tables.read_rows("t0", [7])?, pattern(0, [7], 4, -1.0));
    let mut frozen = rig.builder().table(Table::new("t0", 8, 4)).build()?;
    assert_error(frozen.update(), ErrorKind::InvalidInput, &["without an optimizer"]);
    Ok(())
}

fn a_batch_that_passes_the_limit_is_refused_at_once(rig: &Rig) -> Outcome {
    let (mut tables, most) = (small(rig, Placement::Device, &[(8, 4)])?, rig.device.limits().ids_per_batch);
    let ids = most / 2 + 1;
    let batch = rig.batch(1, &vec![7; ids], &[0, ids as i64])?;
    accumulate(rig, &mut tables, &batch, 1.0)?;
    let second = tables.accumulate_batch(&batch, &rig.ones(&[1, 4])?);
    assert_error(second, ErrorKind::Limit, &[&format!("would have {} ids", 2 * ids)]);
    tables.update()?;
    assert_eq!(tables.read_rows("t0", [7])?, pattern(0, [7], 4, -(ids as f32)));
    Ok(())
}
