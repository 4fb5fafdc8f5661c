//! Loading a checkpoint into tables that have changed since, and reading tables' statistics and all their rows.

use hotrow::{
    Adam, Batch,
    ErrorKind::InvalidInput,
    LoadOptions, Moment,
    Placement::{self, Disk, Host},
    Precision::{F16, F32, Int8},
    RowwiseAdagrad, Table, Tables, TablesBuilder,
};

use super::{ALL_PLACEMENTS, assert_error, cases, tiny_caches, train};
use crate::{Outcome, target::Rig};

cases! {
    a_checkpoint_loads_into_more_rows_and_another_precision,
    other_tables_and_optimizers_each_take_an_option,
    a_refusal_lists_every_mismatch,
    statistics_name_each_table,
    rows_are_read_in_chunks,
}

fn of(rig: &Rig, placement: Placement, tables: impl IntoIterator<Item = Table>) -> Outcome<TablesBuilder> {
    let placed = tables.into_iter().map(|table| table.placement(placement));
    Ok(placed.fold(tiny_caches(rig, placement)?, TablesBuilder::table))
}

/// Tables "a" and "b" of 10 rows and the keyed "k", after a step on id 3 of each.
fn trained(rig: &Rig, placement: Placement) -> Outcome<Tables> {
    let tables = [Table::new("a", 10, 4), Table::new("b", 10, 4), Table::keyed("k", 4)];
    let mut tables = of(rig, placement, tables)?.optimizer(Adam::new(0.5)).seed(7).build()?;
    train(rig, &mut tables, &Batch::one_hot(1, &rig.vector(&[3, 3, 3])?))?;
    Ok(tables)
}

fn a_checkpoint_loads_into_more_rows_and_another_precision(rig: &Rig) -> Outcome {
    let path = rig.folder()?.join("model");
    for (from, to) in [(Host, Disk), (Disk, Host), (Disk, Disk), (Placement::Device, Placement::Device)] {
        let mut old = trained(rig, from)?;
        old.save(&path)?;
        let grown = |precision| {
            let tables = [Table::new("a", 25, 4), Table::new("b", 10, 4), Table::keyed("k", 4)];
            of(rig, to, tables.map(|table| table.precision(precision)))
        };
        for precision in [F32, F16] {
            let build = |seed| Outcome::Ok(grown(precision)?.optimizer(Adam::new(0.5)).seed(seed).build()?);
            let (mut new, mut expected) = (build(1)?, build(7)?);
            new.write_rows("a", [2, 20], &[9.0; 8])?;
            new.load(&path)?;
            expected.write_rows("a", 0..10, &old.read_rows("a", 0..10)?)?;
            assert_eq!(
                new.read_rows("a", 0..25)?,
                expected.read_rows("a", 0..25)?,
                "{from:?} to {to:?} in {precision:?}"
            );
            for (name, moment) in [("a", Moment::First), ("k", Moment::Second)] {
                assert_eq!(new.read_state(name, [3], moment)?, old.read_state(name, [3], moment)?);
            }
            assert_eq!((new.steps()?, new.read_state("a", [20], Moment::First)?), (1, vec![0.0; 4]));
        }
        let (mut served, mut expected) = (grown(Int8)?.build()?, grown(Int8)?.build()?);
        served.load(&path)?;
        expected.write_rows("b", 0..10, &old.read_rows("b", 0..10)?)?;
        assert_eq!(served.export_rows("b", 0..10, 1)?, expected.export_rows("b", 0..10, 1)?, "{from:?} to {to:?}");
    }
    Ok(())
}

fn other_tables_and_optimizers_each_take_an_option(rig: &Rig) -> Outcome {
    let (path, none) = (rig.folder()?.join("model"), LoadOptions::default);
    for placement in ALL_PLACEMENTS {
        let mut old = trained(rig, placement)?;
        old.save(&path)?;
        let row = old.read_rows("a", [3])?;
        let build = |names: &[&str]| {
            let table = |&name: &&str| if name == "k" { Table::keyed(name, 4) } else { Table::new(name, 10, 4) };
            Outcome::Ok(of(rig, placement, names.iter().map(table))?.optimizer(Adam::new(0.5)).seed(7))
        };

        let mut fewer = build(&["a"])?.build()?;
        assert_error(fewer.load(&path), InvalidInput, &["also has table \"b\"", "skip_extra_tables"]);
        fewer.load_with(&path, &none().skip_extra_tables(true))?;
        assert_eq!(fewer.read_rows("a", 0..10)?, old.read_rows("a", 0..10)?);

        let mut more = build(&["a", "b", "c", "k"])?.build()?;
        more.write_rows("c", [1], &[5.0; 4]).and(more.write_rows("a", [1], &[5.0; 4]))?;
        assert_error(more.load(&path), InvalidInput, &["no table \"c\"", "keep_missing_tables"]);
        more.load_with(&path, &none().keep_missing_tables(true))?;
        assert_eq!(
            (more.read_rows("c", [1])?, more.read_rows("a", 0..10)?),
            (vec![5.0; 4], old.read_rows("a", 0..10)?)
        );
        assert_eq!((more.keys("k")?, more.steps()?), (vec![3], 1));

        // "b" is then the file's "a", and the file's "b" would be dropped unless it is renamed too.
        let mut renamed = build(&["b", "z", "k"])?.build()?;
        let one = none().rename("a", "b");
        assert_error(renamed.load_with(&path, &one), InvalidInput, &["no table \"z\"", "also has table \"b\""]);
        assert_error(renamed.load_with(&path, &one.clone().rename("y", "z")), InvalidInput, &["\"y\" to \"z\""]);
        renamed.load_with(&path, &one.rename("b", "z"))?;
        assert_eq!(
            (renamed.read_rows("b", [3])?, renamed.read_rows("z", [3])?),
            (row.clone(), old.read_rows("b", [3])?)
        );

        let mut other = build(&["a", "b", "k"])?.optimizer(RowwiseAdagrad::new(0.25)).build()?;
        train(rig, &mut other, &Batch::one_hot(1, &rig.vector(&[3, 3, 3])?))?;
        assert_error(other.load(&path), InvalidInput, &["Adam there", "reset_optimizer"]);
        other.load_with(&path, &none().reset_optimizer(true))?;
        assert_eq!((other.read_rows("a", [3])?, other.read_state("a", [3], Moment::Second)?), (row, vec![0.0]));
        assert_eq!((other.steps()?, other.table_learning_rate("a")?), (0, 0.25));
    }
    Ok(())
}

fn a_refusal_lists_every_mismatch(rig: &Rig) -> Outcome {
    let path = rig.folder()?.join("model");
    trained(rig, Host)?.save(&path)?;
    let tables = [Table::new("a", 9, 5), Table::new("k", 10, 4), Table::new("new", 10, 4)];
    let mut tables = of(rig, Host, tables)?.optimizer(RowwiseAdagrad::new(0.5)).build()?;
    let (before, narrowed) = (
        tables.read_rows("a", 0..9)?,
        ["row count of table \"a\" is 10", "width of table \"a\"", "kind of table \"k\""],
    );
    assert_error(
        tables.load(&path),
        InvalidInput,
        &[&narrowed[..], &["no table \"new\"", "has table \"b\"", "optimizer is Adam"]].concat(),
    );
    let all = LoadOptions::default().skip_extra_tables(true).keep_missing_tables(true).reset_optimizer(true);
    assert_error(tables.load_with(&path, &all), InvalidInput, &narrowed);
    assert_eq!(tables.read_rows("a", 0..9)?, before);
    Ok(())
}

fn statistics_name_each_table(rig: &Rig) -> Outcome {
    let tables = [Table::new("z", 10, 4).placement(Host), Table::new("d", 99, 4).placement(Disk), Table::keyed("k", 4)];
    let builder = tables.into_iter().fold(tiny_caches(rig, Disk)?.cache_bytes(1 << 16), TablesBuilder::table);
    let mut tables = builder.optimizer(hotrow::Sgd::new(1.0)).build()?;
    for ids in [[1, 2, 5, 5, 7, 8], [1, 2, 6, 6, 7, 9]] {
        train(rig, &mut tables, &Batch::one_hot(2, &rig.vector(&ids)?))?;
    }
    assert_eq!(tables.stats()?.disk_bytes, 0);
    tables.flush()?;
    let (stats, memory) = (tables.stats()?, tables.memory_use());
    let each = stats.tables.iter().map(|table| {
        (&table.name[..], table.total_bytes, table.cache.hits, table.cache.misses, table.keys.map(|keys| keys.keys))
    });
    assert_eq!(Vec::from_iter(each), [("d", 1584, 0, 2, None), ("k", 48, 0, 0, Some(3)), ("z", 160, 2, 2, None)]);
    assert_eq!((stats.steps, stats.cache, stats.store.fresh_rows), (2, tables.cache_stats()?, 2));
    assert_eq!((stats.device_bytes, stats.host_bytes), (memory.device_bytes, memory.host_bytes));
    assert!(stats.disk_bytes > 0 && stats.waits > 0);
    Ok(())
}

fn rows_are_read_in_chunks(rig: &Rig) -> Outcome {
    let path = rig.folder()?.join("model");
    for placement in ALL_PLACEMENTS {
        let mut tables = trained(rig, placement)?;
        tables.write_rows("k", [!0, 8, 9, 10], &[1.0; 16]).and_then(|()| tables.save(&path))?;
        let reader = rig.reader().placement(placement).open(&path)?;
        for (name, ids) in
            [("a", vec![vec![0, 1, 2, 3], vec![4, 5, 6, 7], vec![8, 9]]), ("k", vec![vec![-1, 3, 8, 9], vec![10]])]
        {
            let chunks = tables.row_chunks(name, 4)?.collect::<hotrow::Result<Vec<_>>>()?;
            assert_eq!(reader.row_chunks(name, 4)?.collect::<hotrow::Result<Vec<_>>>()?, chunks);
            assert_eq!(Vec::from_iter(chunks.iter().map(|chunk| chunk.ids.clone())), ids);
            let weights = Vec::from_iter(chunks.into_iter().flat_map(|chunk| chunk.weights));
            assert_eq!(weights, tables.read_rows(name, ids.concat().into_iter().map(i64::cast_unsigned))?);
        }
        assert_error(tables.row_chunks("a", 0).map(drop), InvalidInput, &["at least one row"]);
    }
    Ok(())
}
