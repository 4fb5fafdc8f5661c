//! Who hears of a bad batch, and when.

use hotrow::{BadIds, Batch, Calibrator, ErrorKind::InvalidInput, Prefetcher, Tensor, group_index_select, internals};
use parking_lot::Mutex;

use super::{PLACEMENTS, ROW_BYTES, assert_error, cases, pattern, patterned, small, train, values_of_bad};
use crate::{Outcome, target::Rig};

cases! {
    only_a_bad_requests_output_fails,
    a_bad_batch_that_is_prefetched_ahead_spares_a_good_one,
    other_tables_do_not_hear_of_it,
    a_loop_that_never_waits_hears_within_a_few_steps,
    operators_that_are_never_read_hear_too,
    the_record_of_a_fault_is_clean_when_it_is_used_again,
    skipped_ids_are_named_without_a_wait,
    padding_can_be_refused,
    a_matrix_of_ids_has_a_row_for_each_feature,
    a_prefetcher_yields_every_batch,
}

/// Lets the device finish, as a framework's own wait does. hotrow's host side learns nothing from it.
fn let_the_device_finish(rig: &Rig) -> Outcome {
    // SAFETY: no kernel or copy is queued through it.
    Ok(unsafe { internals::launcher(&rig.device) }.wait_idle()?)
}

fn only_a_bad_requests_output_fails(rig: &Rig) -> Outcome {
    let requests = if rig.device.is_emulated() { 20 } else { 250 };
    for placement in PLACEMENTS {
        let tables = Mutex::new(small(rig, placement, &[(50, 4)])?);
        let serve = |thread: u64| {
            for request in 0..requests {
                let id = if (request + thread).is_multiple_of(10) { 1000 + request } else { request % 50 };
                let batch = rig.singles([id]).unwrap();
                let output = tables.lock().lookup(&batch).unwrap();
                match id < 50 {
                    true => assert_eq!(output.read().unwrap(), pattern(0, [id], 4, 0.0)),
                    false => assert_error(output.read(), InvalidInput, &[&format!("id {id} at")]),
                }
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|thread| _ = scope.spawn(move || serve(thread))));
    }
    Ok(())
}

fn a_bad_batch_that_is_prefetched_ahead_spares_a_good_one(rig: &Rig) -> Outcome {
    for placement in PLACEMENTS {
        let mut tables = small(rig, placement, &[(4, 4)])?;
        let bad = tables.prefetch(&rig.singles([9])?)?;
        for step in 0..5 {
            assert_eq!(train(rig, &mut tables, &rig.singles([1])?)?.read()?, pattern(0, [1], 4, -step as f32));
        }
        assert_eq!(values_of_bad(&tables.forward(&bad)?, &["batch 0: id 9"])?, [0.0; 4]);
        tables.flush()?;
    }
    Ok(())
}

fn other_tables_do_not_hear_of_it(rig: &Rig) -> Outcome {
    let (mut ours, mut theirs) = (small(rig, PLACEMENTS[0], &[(4, 4)])?, small(rig, PLACEMENTS[1], &[(4, 4)])?);
    train(rig, &mut theirs, &rig.singles([9])?)?;
    for _ in 0..3 {
        train(rig, &mut ours, &rig.singles([1])?)?.read()?;
    }
    ours.flush()?;
    assert_eq!((ours.read_rows("t0", [1])?, rig.vector(&[7])?.read()?), (pattern(0, [1], 4, -3.0), vec![7]));
    assert_error(theirs.lookup(&rig.singles([1])?), InvalidInput, &["batch 0: id 9"]);
    assert_eq!(theirs.lookup(&rig.singles([1])?)?.read()?, pattern(0, [1], 4, 0.0));
    Ok(())
}

fn a_loop_that_never_waits_hears_within_a_few_steps(rig: &Rig) -> Outcome {
    let nan = Tensor::upload(&rig.device, &[f32::NAN; 8], &[2, 4])?;
    let (good, ones) = (rig.singles([1, 2])?, rig.ones(&[2, 4])?);
    for placement in PLACEMENTS {
        for (batch, gradient, says) in [
            (&rig.singles([1, 1 << 60])?, Some(&ones), "batch 0: id 1152921504606846976 at position 1"),
            (&rig.batch(2, &[1, 2], &[0, 2, 1])?, Some(&ones), "has offset 1 at position 2"),
            (&good, Some(&nan), "element 0 of `gradient`"),
            (&rig.singles([4, 1])?, None, "id 4"),
        ] {
            let (mut tables, mut kept) = (small(rig, placement, &[(4, 4)])?, Vec::new());
            let mut step = || {
                let Some(gradient) = gradient else { return tables.lookup(batch).map(drop) };
                let handle = tables.prefetch(batch)?;
                kept.push(tables.forward(&handle)?);
                tables.backward(handle, gradient)
            };
            let heard = (0..3).try_for_each(|_| step().inspect(|()| let_the_device_finish(rig).unwrap()));
            assert_error(heard, InvalidInput, &[says]);
            _ = rig.device.wait();
            assert_eq!(tables.read_rows("t0", 0..4)?, pattern(0, 0..4, 4, 0.0));
        }
    }
    Ok(())
}

fn operators_that_are_never_read_hear_too(rig: &Rig) -> Outcome {
    let mut calibrator = Calibrator::builder(&rig.device, 4).build()?;
    let (values, bad_ids, bad_labels) = (rig.ones(&[1])?, rig.vector(&[5])?, rig.vector(&[2.0])?);
    let paced = |outcome: hotrow::Result<()>| outcome.inspect(|()| let_the_device_finish(rig).unwrap());
    let select = |_| paced(group_index_select(std::slice::from_ref(&values), std::slice::from_ref(&bad_ids)).map(drop));
    assert_error((0..40).try_for_each(select), InvalidInput, &["batch 0: grouped select"]);
    _ = rig.device.wait();
    assert_error(
        (0..40).try_for_each(|_| paced(calibrator.accumulate(&values, &bad_labels))),
        InvalidInput,
        &["label 2"],
    );
    _ = rig.device.wait();
    Ok(())
}

/// This makes more calls than the launcher's ring of fault records holds.
fn the_record_of_a_fault_is_clean_when_it_is_used_again(rig: &Rig) -> Outcome {
    let (mut tables, good) = (small(rig, PLACEMENTS[0], &[(4, 4)])?, rig.singles([1])?);
    let bad = tables.lookup(&rig.singles([9])?)?;
    for _ in 0..600 {
        tables.lookup(&good)?;
    }
    values_of_bad(&bad, &["batch 0: id 9"])?;
    Ok(tables.flush()?)
}

fn skipped_ids_are_named_without_a_wait(rig: &Rig) -> Outcome {
    for placement in PLACEMENTS {
        let mut tables = patterned(rig.builder().cache_bytes(ROW_BYTES).bad_ids(BadIds::Skip), placement, &[(4, 4)])?;
        for ids in [[1, 77, 99], [1, 2, 3]] {
            train(rig, &mut tables, &rig.singles(ids)?)?;
            let_the_device_finish(rig)?;
        }
        let notice = tables.take_skip_warning().ok_or("no notice")?;
        assert!(notice.starts_with("2 ids") && notice.contains("id 77 at position 1"), "{notice}");
        assert_eq!((tables.read_rows("t0", [1])?, tables.take_skip_warning()), (pattern(0, [1], 4, -2.0), None));
    }
    Ok(())
}

fn padding_can_be_refused(rig: &Rig) -> Outcome {
    for placement in PLACEMENTS {
        let mut tables = patterned(rig.builder().cache_bytes(ROW_BYTES).allow_padding(false), placement, &[(5, 4)])?;
        let output = train(rig, &mut tables, &rig.batch(2, &[1, 2, 3, 4], &[0, 1, 2])?)?;
        values_of_bad(&output, &["the last offset is 2 of 4 ids"])?;
        assert_eq!(tables.lookup(&rig.singles(0..5)?)?.read()?, pattern(0, 0..5, 4, 0.0));
    }
    Ok(())
}

fn a_matrix_of_ids_has_a_row_for_each_feature(rig: &Rig) -> Outcome {
    let mut tables = small(rig, PLACEMENTS[0], &[(6, 1), (6, 1)])?;
    let batch =
        |shape: &[usize]| Outcome::Ok(Batch::one_hot(3, &Tensor::upload(&rig.device, &[0, 1, 2, 3, 4, 5], shape)?));
    for shape in [&[3, 2][..], &[3, 2, 1]] {
        assert_error(tables.lookup(&batch(shape)?), InvalidInput, &["a row for each feature: [2, 3]"]);
    }
    let weighted = batch(&[2, 3])?.weights(&rig.ones(&[3, 2])?);
    assert_error(tables.lookup(&weighted), InvalidInput, &["[2, 3], and `weights` [3, 2]"]);
    for shape in [&[2, 3][..], &[6], &[6, 1], &[1, 2, 3]] {
        assert_eq!(tables.lookup(&batch(shape)?)?.read()?, [0., 1030., 10., 1040., 20., 1050.]);
    }
    Ok(())
}

fn a_prefetcher_yields_every_batch(rig: &Rig) -> Outcome {
    let (mut tables, path) = (small(rig, PLACEMENTS[1], &[(11, 4)])?, rig.folder()?.join("saved"));
    // The batch of item 4 has too few ids.
    let batch_of = |&id: &i64| Ok(Batch::one_hot(1 + usize::from(id == 4), &Tensor::vector(&rig.device, &[id])?));
    let (mut batches, mut yielded) = (Prefetcher::new(0..11, batch_of), Vec::new());
    while let Some(next) = batches.next(&mut tables).transpose() {
        yielded.push(next.as_ref().ok().map(|&(id, _)| id));
        if let Ok((id, batch)) = next {
            assert_eq!(internals::pins(&mut tables)?, if [3, 10].contains(&id) { 1 } else { 2 });
            tables.backward(batch, &rig.ones(&[1, 4])?)?;
        }
    }
    assert_eq!((yielded, tables.steps()?), ((0..11).map(|id| (id != 4).then_some(id)).collect(), 10));
    tables.save(&path)?;
    Ok(tables.load(&path)?)
}
