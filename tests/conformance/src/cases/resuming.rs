//! What a run takes from its store, a checkpoint or a PyTorch state, and what stays its own.

use hotrow::{
    Adagrad, Adam, ErrorKind::InvalidInput, Moment, Optimizer, Placement::Disk, Precision, Sgd, Table, Tables,
    TablesBuilder,
};
use safetensors::Dtype::{F32, I64};

use super::{ALL_PLACEMENTS, assert_error, cases, checkpoints::plain, over_store, tiny_caches, train};
use crate::{Outcome, target::Rig};

cases! {
    a_run_that_is_built_as_before_resumes_at_the_saved_rate,
    a_frozen_table_stays_frozen,
    a_store_opens_with_the_seed_that_it_was_built_with,
    a_file_of_a_pytorch_state_loads_whole,
    files_that_are_not_finite_are_refused_unless_of_version_1,
}

fn zeros(name: &str) -> Table {
    Table::new(name, 2, 2).initial_bound(0.0)
}

fn a_run_that_is_built_as_before_resumes_at_the_saved_rate(rig: &Rig) -> Outcome {
    let (store, path) = (rig.folder()?, rig.folder()?.join("saved"));
    let build = |builder: TablesBuilder, rate| builder.table(zeros("t")).optimizer(Sgd::new(rate)).build();
    let mut tables = build(rig.builder().store(&store), 0.5)?;
    tables.set_learning_rate(0.25)?;
    tables.save(&path)?;
    drop(tables);
    for (built, resumed) in [(0.5, 0.25), (0.001, 0.001)] {
        let (mut loaded, mut reopened) = (build(rig.builder(), built)?, build(rig.builder().store(&store), built)?);
        loaded.load(&path)?;
        for tables in [&mut loaded, &mut reopened] {
            train(rig, tables, &rig.singles([1])?)?;
            assert_eq!((tables.read_rows("t", [1])?, tables.table_learning_rate("t")?), (vec![-resumed; 2], resumed));
        }
        reopened.discard();
    }
    Ok(())
}

fn a_frozen_table_stays_frozen(rig: &Rig) -> Outcome {
    let path = rig.folder()?.join("saved");
    let build = |table| rig.builder().table(table).optimizer(Sgd::new(0.1)).build();
    build(zeros("t"))?.save(&path)?;
    let mut tables = build(zeros("t").learning_rate(0.0))?;
    tables.load(&path)?;
    train(rig, &mut tables, &rig.singles([1])?)?;
    assert_eq!((tables.read_rows("t", [1])?, tables.table_learning_rate("t")?), (vec![0.0; 2], 0.0));
    Ok(())
}

fn a_store_opens_with_the_seed_that_it_was_built_with(rig: &Rig) -> Outcome {
    let (store, path, table) = (rig.folder()?, rig.folder()?.join("saved"), Table::new("t", 50, 4).placement(Disk));
    let open = |store, seed| over_store(rig, store, 8).table(table.clone()).seed(seed).build();
    let other_store = rig.folder()?;
    let mut other = open(&other_store, 2)?;
    other.save(&path)?;
    open(&store, 1)?.load(&path)?;
    for seed in [1, 2] {
        let mut tables = open(&store, seed)?;
        assert_eq!((tables.seed(), tables.read_rows("t", 0..50)?), (2, other.read_rows("t", 0..50)?));
    }
    assert_error(open(&store, 3), InvalidInput, &["its seed is 2, and `seed` is 3"]);
    Ok(())
}

/// The file that `safetensors.torch.save_file(model.state_dict())` writes for a module called `sparse` under Adam.
fn state_file(rig: &Rig, version: i64, weights: [f32; 4], second_moment: [f32; 4]) -> Outcome<std::path::PathBuf> {
    use bytemuck::bytes_of;
    let tensors: [(_, _, &[usize], &[u8]); 10] = [
        ("dense.weight", F32, &[1], bytes_of(&9.0_f32)),
        ("sparse.t.weight", F32, &[2, 2], bytes_of(&weights)),
        ("sparse.t.first_moment", F32, &[2, 2], bytes_of(&[0.5_f32; 4])),
        ("sparse.t.second_moment", F32, &[2, 2], bytes_of(&second_moment)),
        ("sparse.version", I64, &[], bytes_of(&version)),
        ("sparse.seed", I64, &[], bytes_of(&-2_i64)),
        ("sparse.steps", I64, &[], bytes_of(&50_i64)),
        ("sparse.learning_rate", F32, &[], bytes_of(&0.25_f32)),
        ("sparse.initial_bound", F32, &[], bytes_of(&0.0_f32)),
        ("sparse.built_learning_rate", F32, &[], bytes_of(&0.5_f32)),
    ];
    plain(rig, &tensors[..if version == 1 { 9 } else { 10 }])
}

fn under(builder: TablesBuilder, table: Table, optimizer: impl Into<Optimizer>) -> Outcome<Tables> {
    Ok(builder.table(table).optimizer(optimizer).build()?)
}

fn a_file_of_a_pytorch_state_loads_whole(rig: &Rig) -> Outcome {
    let path = state_file(rig, 2, [1.0, 2.0, 3.0, 4.0], [0.125; 4])?;
    for placement in ALL_PLACEMENTS {
        let mut tables = under(tiny_caches(rig, placement)?, zeros("t").placement(placement), Adam::new(0.5))?;
        tables.load(&path)?;
        let moments = [tables.read_state("t", 0..2, Moment::First)?, tables.read_state("t", 0..2, Moment::Second)?];
        assert_eq!((tables.read_rows("t", 0..2)?, moments), (vec![1.0, 2.0, 3.0, 4.0], [vec![0.5; 4], vec![0.125; 4]]));
        assert_eq!((tables.steps()?, tables.seed(), tables.table_learning_rate("t")?), (50, u64::MAX - 1, 0.25));
    }
    let mut served = rig.builder().table(zeros("t").precision(Precision::F16)).build()?;
    served.load(&path)?;
    assert_eq!(served.read_rows("t", 0..2)?, [1.0, 2.0, 3.0, 4.0]);
    assert_error(
        under(rig.builder(), zeros("t"), Adagrad::new(0.5))?.load(&path),
        InvalidInput,
        &["another optimizer"],
    );
    let mut larger = under(rig.builder(), Table::new("t", 3, 2), Adam::new(0.5))?;
    assert_error(larger.load(&path), InvalidInput, &["`sparse.t.weight` is F32 of shape [2, 2]", "shape [3, 2]"]);
    assert_error(larger.load(state_file(rig, 4, [0.0; 4], [0.0; 4])?), InvalidInput, &["version 4"]);
    Ok(())
}

fn files_that_are_not_finite_are_refused_unless_of_version_1(rig: &Rig) -> Outcome {
    let (bad_weights, bad_moment) = ([1.0, f32::NAN, f32::NEG_INFINITY, 4.0], [1.0, 1.0, f32::INFINITY, 1.0]);
    let mut tables = under(rig.builder(), zeros("t"), Adam::new(0.5))?;
    for (path, says) in [
        (state_file(rig, 2, bad_weights, [0.0; 4])?, "row 0"),
        (state_file(rig, 2, [1.0; 4], bad_moment)?, "row 1"),
        (state_file(rig, 2, [1.0; 4], [-1.0; 4])?, "negative"),
        (plain(rig, &[("t", F32, &[2, 2], bytemuck::bytes_of(&bad_weights))])?, "row 0"),
    ] {
        assert_error(tables.load(path), InvalidInput, &[says, "not finite"]);
    }
    assert_eq!(tables.read_rows("t", 0..2)?, [0.0; 4]);
    tables.load(state_file(rig, 1, bad_weights, bad_moment)?)?;
    assert_eq!(tables.read_rows("t", 0..2)?, [1.0, 0.0, f32::MIN, 4.0]);
    assert_eq!(tables.read_state("t", 0..2, Moment::Second)?, [1.0, 1.0, f32::MAX, 1.0]);
    Ok(())
}
