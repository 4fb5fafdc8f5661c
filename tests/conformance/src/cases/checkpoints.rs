//! Saving and loading tables. The cases in `random.rs` also resume from a checkpoint, in other placements.

use std::path::{Path, PathBuf};

use hotrow::{
    Adagrad, Adam, BackendKind, Batch,
    ErrorKind::{InvalidInput, Io},
    Moment,
    Placement::{self, Device, Disk, Host},
    Precision, RowwiseAdagrad, Sgd, Table, Tables, bf16, f16, internals,
};
use hotrow_cpu::Isa;
use safetensors::{Dtype, SafeTensors, tensor::TensorView};

use super::{ALL_PLACEMENTS, assert_error, cases, declared, over_store, pattern, patterned, tiny_caches, train};
use crate::{
    Outcome,
    target::{self, Rig},
};

cases! {
    a_save_needs_no_flush_and_a_load_leaves_no_old_row,
    a_load_replaces_the_store_and_the_rows_that_it_lacks,
    a_checkpoint_has_a_tensor_for_each_table_and_moment,
    a_checkpoint_crosses_backends if |traits| traits.kind != BackendKind::Cpu,
    tables_of_several_parts_are_saved_whole if |traits| traits.as_shipped,
    a_checkpoint_serves_without_an_optimizer,
    quantized_tables_are_saved_as_they_are,
    plain_weights_load,
    a_save_completes_and_returns_bad_input,
    a_refused_load_changes_nothing if |traits| traits.as_shipped,
}

fn tensor<T: bytemuck::Pod>(path: &Path, name: &str) -> Outcome<(Dtype, Vec<usize>, Vec<T>)> {
    let bytes = std::fs::read(path)?;
    let tensor = SafeTensors::deserialize(&bytes)?.tensor(name)?;
    Ok((tensor.dtype(), tensor.shape().into(), bytemuck::pod_collect_to_vec(tensor.data())))
}

pub fn plain(rig: &Rig, tensors: &[(&str, Dtype, &[usize], &[u8])]) -> Outcome<PathBuf> {
    let view =
        |&(name, dtype, shape, data): &(_, _, &[usize], _)| Ok((name, TensorView::new(dtype, shape.into(), data)?));
    let path = rig.folder()?.join("plain.safetensors");
    std::fs::write(&path, safetensors::serialize(tensors.iter().map(view).collect::<Outcome<Vec<_>>>()?, None)?)?;
    Ok(path)
}

fn a_save_needs_no_flush_and_a_load_leaves_no_old_row(rig: &Rig) -> Outcome {
    let (saved, sevens) = (rig.folder()?.join("saved"), rig.folder()?.join("sevens"));
    let mut source = declared(rig.builder(), Device, &[(8, 4)]).build()?;
    source.write_rows("t0", 0..8, &[7.0; 32])?;
    source.save(&sevens)?;
    for placement in ALL_PLACEMENTS {
        let mut tables = patterned(tiny_caches(rig, placement)?, placement, &[(8, 4)])?;
        let bag = rig.batch(1, &[3, 3], &[0, 2])?;
        train(rig, &mut tables, &bag)?;
        tables.save(&saved)?;
        assert_eq!(tensor::<f32>(&saved, "t0.weight")?.2[12..16], [28.0, 29.0, 30.0, 31.0]);
        // Changed rows are now in the ways, in the overflow area and in L2.
        train(rig, &mut tables, &rig.singles(0..8)?)?;
        train(rig, &mut tables, &rig.singles(2..6)?)?;
        tables.load(&sevens)?;
        assert_eq!(tables.lookup(&rig.singles([3])?)?.read()?, [7.0; 4]);
        tables.flush()?;
        for _ in 0..2 {
            assert_eq!(tables.lookup(&rig.singles(0..8)?)?.read()?, [7.0; 32]);
            assert_eq!(internals::read_home(&mut tables, "t0", 0..8)?, [7.0; 32]);
        }
        assert_eq!((tables.steps()?, internals::pins(&mut tables)?), (0, 0));
    }
    Ok(())
}

fn a_load_replaces_the_store_and_the_rows_that_it_lacks(rig: &Rig) -> Outcome {
    let (path, shapes) = (rig.folder()?.join("few"), [(50, 4)]);
    let mut source = declared(over_store(rig, &rig.folder()?, 8).seed(5), Disk, &shapes).build()?;
    train(rig, &mut source, &rig.singles([49, 2, 17])?)?;
    source.lookup(&rig.singles(20..40)?)?;
    source.save(&path)?;
    let expected = source.read_rows("t0", 0..50)?;
    assert_eq!(tensor::<i64>(&path, "t0.ids")?, (Dtype::I64, vec![3], vec![2, 17, 49]));
    for placement in [Device, Host] {
        let mut tables = patterned(tiny_caches(rig, placement)?, placement, &shapes)?;
        tables.load(&path)?;
        assert_eq!(tables.read_rows("t0", 0..50)?, expected);
        tables.save(&path)?;
        assert_eq!(tensor::<f32>(&path, "t0.weight")?, (Dtype::F32, vec![50, 4], expected.clone()));
    }

    let store = rig.folder()?;
    let mut tables = patterned(over_store(rig, &store, 8), Disk, &shapes)?;
    tables.flush()?;
    tables.load(&path)?;
    tables.flush()?;
    train(rig, &mut tables, &rig.singles(0..50)?)?;
    tables.discard();
    let mut tables = declared(over_store(rig, &store, 8), Disk, &shapes).build()?;
    assert_eq!((tables.read_rows("t0", 0..50)?, tables.steps()?, tables.seed()), (expected, 1, 5));
    // The rows that were still initial have taken no space.
    tables.save(&path)?;
    assert_eq!(tensor::<i64>(&path, "t0.ids")?.2, [2, 17, 49]);
    Ok(())
}

/// Two trained tables of ten rows, under partial row-wise Adam, whose state has padding.
fn trained(rig: &Rig, placement: Placement, steps: usize) -> Outcome<Tables> {
    let user = Table::new("user", 10, 3).precision(Precision::F16).placement(placement).learning_rate(0.25);
    let builder = tiny_caches(rig, placement)?.optimizer(Adam::partial_rowwise(0.1)).seed(steps as u64);
    let mut tables = builder.table(user).table(Table::new("item", 10, 4).placement(placement)).build()?;
    for _ in 0..steps {
        train(rig, &mut tables, &Batch::one_hot(10, &rig.vector(&(0..20).map(|id| id % 10).collect::<Vec<_>>())?))?;
    }
    Ok(tables)
}

fn a_checkpoint_has_a_tensor_for_each_table_and_moment(rig: &Rig) -> Outcome {
    let path = rig.folder()?.join("adam");
    for placement in ALL_PLACEMENTS {
        let mut tables = trained(rig, placement, 2)?;
        tables.set_learning_rate(0.03)?;
        tables.save(&path)?;
        for (name, width) in [("user", 3), ("item", 4)] {
            for (part, moment, width) in [("first", Moment::First, width), ("second", Moment::Second, 1)] {
                let expected = (Dtype::F32, vec![10, width], tables.read_state(name, 0..10, moment)?);
                assert_eq!(tensor(&path, &format!("{name}.{part}_moment"))?, expected);
            }
        }
        assert_eq!(tensor(&path, "user.weight")?, (Dtype::F16, vec![10, 3], tables.export_rows("user", 0..10, 1)?));

        let mut loaded = trained(rig, placement, 0)?;
        loaded.set_table_learning_rate("item", 0.9)?;
        loaded.load(&path)?;
        let rates = |tables: &Tables| ["user", "item"].map(|name| tables.table_learning_rate(name).ok());
        assert_eq!((rates(&loaded), loaded.steps()?, loaded.seed()), ([Some(0.25), Some(0.03)], 2, 2));
        loaded.save(path.with_extension("again"))?;
        assert!(std::fs::read(&path)? == std::fs::read(path.with_extension("again"))?);
        loaded.set_learning_rate(0.5)?;
        assert_eq!(rates(&loaded), [Some(0.25), Some(0.5)]);
    }
    assert_eq!(path.with_file_name("").read_dir()?.count(), 2);
    Ok(())
}

fn a_checkpoint_crosses_backends(rig: &Rig) -> Outcome {
    let (cpu, folder) = (&Rig::new(target::CPU, target::cpu(Isa::best())?)?, rig.folder()?);
    for (placement, between) in [(Device, Disk), (Host, Device), (Disk, Host)] {
        trained(rig, placement, 2)?.save(folder.join("ours"))?;
        let (mut theirs, mut ours) = (trained(cpu, between, 1)?, trained(rig, placement, 1)?);
        theirs.load(folder.join("ours"))?;
        theirs.save(folder.join("theirs"))?;
        ours.load(folder.join("theirs"))?;
        ours.save(folder.join("again"))?;
        assert!(std::fs::read(folder.join("ours"))? == std::fs::read(folder.join("again"))?, "{placement:?}");
    }
    Ok(())
}

fn tables_of_several_parts_are_saved_whole(rig: &Rig) -> Outcome {
    let (path, shapes) = (rig.folder()?.join("large"), [(3, 2048), (2100, 2048)]);
    let mut tables = patterned(rig.builder(), Device, &shapes)?;
    for placement in [Disk, Host, Disk, Device] {
        tables.save(&path)?;
        tables = declared(tiny_caches(rig, placement)?, placement, &shapes).build()?;
        tables.load(&path)?;
    }
    assert!(tables.read_rows("t1", 0..2100)? == pattern(1, 0..2100, 2048, 0.0));
    Ok(())
}

fn a_checkpoint_serves_without_an_optimizer(rig: &Rig) -> Outcome {
    let (path, mut source) = (rig.folder()?.join("adam"), trained(rig, Disk, 2)?);
    source.save(&path)?;
    for placement in ALL_PLACEMENTS {
        let user = Table::new("user", 10, 3).precision(Precision::F16).placement(placement);
        let mut tables = tiny_caches(rig, placement)?.table(user).table(Table::new("item", 10, 4)).build()?;
        tables.load(&path)?;
        tables.save(path.with_extension("served"))?;
        let mut again = trained(rig, placement, 1)?;
        again.load(path.with_extension("served"))?;
        for name in ["user", "item"] {
            assert_eq!(tables.read_rows(name, 0..10)?, source.read_rows(name, 0..10)?);
            assert_eq!(again.read_rows(name, 0..10)?, source.read_rows(name, 0..10)?);
            assert_eq!(again.read_state(name, 0..10, Moment::Second)?, [0.0; 10]);
        }
        assert_eq!((tables.steps()?, again.steps()?), (2, 0));
    }
    Ok(())
}

fn quantized_tables_are_saved_as_they_are(rig: &Rig) -> Outcome {
    let path = rig.folder()?.join("quantized");
    let build = |placement| -> Outcome<_> {
        let table = |name, precision| Table::new(name, 6, 5).precision(precision).placement(placement);
        Ok(tiny_caches(rig, placement)?
            .table(table("8", Precision::Int8))
            .table(table("4", Precision::Int4))
            .build()?)
    };
    let batch = Batch::one_hot(3, &rig.vector(&[0, 1, 5, 0, 1, 5])?);
    let mut tables = build(Device)?;
    ["8", "4"].into_iter().try_for_each(|name| tables.write_rows(name, 1..6, &pattern(0, 1..6, 5, 0.5)))?;
    let (bytes, output) = (tables.export_rows("4", 0..6, 1)?, tables.lookup(&batch)?.read()?);
    for placement in [Disk, Host] {
        tables.save(&path)?;
        tables = build(placement)?;
        tables.load(&path)?;
        assert_eq!((&tables.export_rows("4", 0..6, 1)?, &tables.lookup(&batch)?.read()?), (&bytes, &output));
    }
    assert_eq!(tensor(&path, "4.weight")?, (Dtype::U8, vec![5, 7], bytes[7..].into()));
    Ok(())
}

fn plain_weights_load(rig: &Rig) -> Outcome {
    let weights = pattern(0, 0..5, 3, 0.0);
    let (halves, brains): (Vec<_>, Vec<_>) =
        weights.iter().map(|&one| (f16::from_f32(one), bf16::from_f32(one))).unzip();
    let tensors: [(_, _, &[usize], &[u8]); 4] = [
        ("a.weight", Dtype::F32, &[5, 3], bytemuck::cast_slice(&weights)),
        ("b", Dtype::F16, &[5, 3], bytemuck::cast_slice(&halves)),
        ("sparse.embedding_bags.c.weight", Dtype::BF16, &[5, 3], bytemuck::cast_slice(&brains)),
        ("dense.bias", Dtype::U8, &[3], &[1, 2, 3]),
    ];
    let path = plain(rig, &tensors)?;
    for (placement, precision) in ALL_PLACEMENTS.into_iter().zip([Precision::F32, Precision::Bf16, Precision::F16]) {
        let table = |name| Table::new(name, 5, 3).placement(placement).precision(precision);
        let builder = tiny_caches(rig, placement)?.optimizer(RowwiseAdagrad::new(0.5));
        let mut tables = builder.table(table("a")).table(table("b")).table(table("c")).build()?;
        train(rig, &mut tables, &Batch::one_hot(1, &rig.vector(&[1, 1, 1])?))?;
        tables.load(&path)?;
        for name in ["a", "b", "c"] {
            assert_eq!(tables.read_rows(name, 0..5)?, weights);
            assert_eq!(tables.read_state(name, 0..5, Moment::Second)?, [0.0; 5]);
        }
        assert_eq!((tables.steps()?, tables.table_learning_rate("a")?), (0, 0.5));
    }
    let table = |name| Table::new(name, 5, 3).precision(Precision::Int8);
    let mut tables = rig.builder().table(table("a")).table(table("b")).build()?;
    tables.load(&path)?;
    tables.write_rows("b", 0..5, &weights)?;
    assert_eq!(tables.export_rows("a", 0..5, 1)?, tables.export_rows("b", 0..5, 1)?);
    let mut lone = declared(rig.builder(), Device, &[(5, 3)]).build()?;
    lone.load(plain(rig, &[("weight", Dtype::F32, &[5, 3], bytemuck::cast_slice(&weights))])?)?;
    assert_eq!(lone.read_rows("t0", 0..5)?, weights);
    Ok(())
}

fn a_save_completes_and_returns_bad_input(rig: &Rig) -> Outcome {
    for placement in ALL_PLACEMENTS {
        let (path, mut tables) =
            (rig.folder()?.join("saved"), patterned(tiny_caches(rig, placement)?, placement, &[(4, 4)])?);
        train(rig, &mut tables, &rig.singles([4])?)?;
        train(rig, &mut tables, &rig.singles(0..4)?)?;
        assert_error(tables.save(&path), InvalidInput, &["batch 0", "id 4"]);
        assert_eq!(tensor::<f32>(&path, "t0.weight")?.2, pattern(0, 0..4, 4, -1.0));
    }
    Ok(())
}

fn a_refused_load_changes_nothing(rig: &Rig) -> Outcome {
    let (folder, store) = (rig.folder()?, rig.folder()?);
    let (t0, t1) = (Table::new("t0", 2, 4).placement(Disk), Table::new("t1", 2, 4).precision(Precision::F16));
    let mut tables = over_store(rig, &store, 8).table(t0.clone()).table(t1.clone()).optimizer(Sgd::new(1.0)).build()?;
    tables.write_rows("t0", 0..2, &[1.0; 8])?;
    tables.write_rows("t1", 0..2, &[2.0; 8])?;
    let saved = |first: Table, optimizer: hotrow::Optimizer| -> Outcome<_> {
        let path = rig.folder()?.join("other");
        tiny_caches(rig, Disk)?.table(first).table(t1.clone()).optimizer(optimizer).build()?.save(&path)?;
        Ok(path)
    };
    let (sgd, fine, huge) = (Sgd::new(1.0).into(), [0; 32], bytemuck::cast::<_, [u8; 32]>([1e9_f32; 8]));
    let beside_t0 = |others: &[(&str, Dtype, &[usize], &[u8])]| {
        plain(rig, &[&[("t0", Dtype::F32, &[2, 4][..], &fine[..])], others].concat())
    };
    let twice = ["x.t1.weight", "y.t1.weight"].map(|name| (name, Dtype::F32, &[2, 4][..], &fine[..]));
    for (path, says) in [
        (saved(Table::new("t0", 3, 4).placement(Disk), sgd)?, "row count of table \"t0\" is 3 there, and 2 here"),
        (saved(Table::new("t", 2, 4).placement(Disk), sgd)?, "it has no table \"t0\""),
        (saved(Table::new("t0", 2, 5).placement(Disk), sgd)?, "width of table \"t0\" is 5 there, and 4 here"),
        (saved(t0.clone().initial_bound(0.0), sgd)?, "initial bound"),
        (saved(t0.clone(), Adagrad::new(1.0).into())?, "optimizer is Adagrad there, and Sgd here"),
        (beside_t0(&[("weight", Dtype::F32, &[2, 4], &fine)])?, "no tensor for table \"t1\", such as `t1.weight`"),
        (beside_t0(&twice)?, "could be table \"t1\""),
        (beside_t0(&[("t1", Dtype::F32, &[4, 2], &fine)])?, "`t1` has shape [4, 2], and table \"t1\" has [2, 4]"),
        (beside_t0(&[("t1", Dtype::I32, &[2, 4], &fine)])?, "`t1` is I32"),
        (beside_t0(&[("t1", Dtype::F32, &[2, 4], &huge)])?, "row 0 of table \"t1\" is out of the range"),
    ] {
        assert_error(tables.load(&path), InvalidInput, &["cannot load", &path.display().to_string(), says]);
    }
    assert_error(tables.load(folder.join("absent")), Io, &["absent"]);
    assert_error(tables.load(&folder), InvalidInput, &["no flush of a store"]);
    assert_error(tables.save(&folder), Io, &["cannot save", "not a regular file"]);
    assert_error(tables.save(folder.join("absent/file")), Io, &["cannot save"]);
    let alive = tables.prefetch_forward_only(&Batch::one_hot(1, &rig.vector(&[0, 1])?))?;
    assert_error(tables.load(saved(t0, sgd)?), InvalidInput, &["batches are alive"]);
    assert_eq!(tables.forward(&alive)?.read()?, [[1.0; 4], [2.0; 4]].concat());
    assert_eq!((tables.read_rows("t0", 0..2)?, tables.read_rows("t1", 0..2)?), (vec![1.0; 8], vec![2.0; 8]));
    // The lock, the heartbeat and the engine's folder, and no flush.
    assert_eq!(store.read_dir()?.count(), 3);
    Ok(())
}
