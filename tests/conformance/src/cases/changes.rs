//! Change files: what they hold, and that tables of any kind stay level with their trainer.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use fastrand::Rng;
use hotrow::{
    Adam, Batch,
    ErrorKind::{InvalidInput, Io},
    LoadOptions,
    Placement::{self, Device, Disk, Host},
    Precision::{self, F16, F32, Int4, Int8},
    Table, Tables, TablesBuilder,
};
use safetensors::SafeTensors;

use super::{ALL_PLACEMENTS, assert_error, cases, over_store, pattern, patterned, tiny_caches, train};
use crate::{Outcome, scenario::skewed, target::Rig};

cases! {
    a_change_file_has_only_what_changed,
    a_step_marks_tables_of_many_widths,
    tables_stay_level_through_change_files as Long,
    a_file_out_of_its_sequence_is_refused,
    a_checkpoint_between_change_files_keeps_or_restarts_the_run,
    changes_need_a_checkpoint_to_follow,
    tables_unlike_their_checkpoint_start_a_new_run,
    a_follower_never_evicts_what_its_trainer_has,
    a_new_key_has_no_state_from_the_key_that_had_its_place,
    a_failed_save_leaves_its_changes_for_the_next,
    a_store_resumes_its_run,
    changes_to_a_vast_table_follow_its_changed_rows,
    a_change_file_of_version_1_opens,
}

pub const ROWS: u64 = 200;
pub const NAMES: [&str; 4] = ["a", "b", "aging", "full"];

pub fn declare(builder: TablesBuilder, placement: Placement, precision: Option<Precision>) -> TablesBuilder {
    let [aging, full] = [Table::keyed("aging", 8), Table::keyed("full", 8)];
    let keyed =
        if precision.is_some() { [aging, full] } else { [aging.expire_after(3).admit_after(2), full.max_keys(25)] };
    let tables = [Table::new("a", ROWS, 8), Table::new("b", ROWS, 5).precision(F16)].into_iter().chain(keyed);
    let placed = tables.map(|table| precision.into_iter().fold(table.placement(placement), Table::precision));
    placed.fold(builder, TablesBuilder::table)
}

pub fn trainer(rig: &Rig, placement: Placement) -> Outcome<Tables> {
    Ok(declare(tiny_caches(rig, placement)?, placement, None).optimizer(Adam::new(0.1)).build()?)
}

/// Trains a few steps, and now and then writes rows too. The keys drift, so that old ones leave.
pub fn change(rig: &Rig, tables: &mut Tables, rng: &mut Rng, round: i64) -> Outcome {
    for _ in 0..rng.usize(..3) {
        let id = |position| skewed(rng, ROWS) as i64 + if position < 24 { 0 } else { 7 * round - 50 };
        train(rig, tables, &Batch::one_hot(12, &rig.vector(&Vec::from_iter((0..48).map(id)))?))?;
    }
    if rng.bool() {
        let (name, id) = (NAMES[rng.usize(..4)], rng.u64(..ROWS));
        tables.write_rows(name, [id], &vec![rng.f32(); if name == "b" { 5 } else { 8 }])?;
    }
    Ok(())
}

/// New paths for a checkpoint and for a change file.
pub fn paths(rig: &Rig) -> Outcome<[PathBuf; 2]> {
    let folder = rig.folder()?;
    Ok(["model", "changes"].map(|name| folder.join(name)))
}

/// Each table's ids and stored bytes.
fn contents(tables: &mut Tables) -> Outcome<Vec<(Vec<u64>, Vec<u8>)>> {
    let of_table = |name: &str| {
        let ids = tables.keys(name).map_or_else(|_| (0..ROWS).collect(), bytemuck::cast_vec);
        Ok((ids.clone(), tables.export_rows(name, ids, 1)?))
    };
    NAMES.into_iter().map(of_table).collect()
}

fn integers(path: &Path, name: &str) -> Outcome<Vec<i64>> {
    Ok(bytemuck::pod_collect_to_vec(SafeTensors::deserialize(&fs::read(path)?)?.tensor(name)?.data()))
}

fn a_change_file_has_only_what_changed(rig: &Rig) -> Outcome {
    let [model, path] = paths(rig)?;
    for placement in ALL_PLACEMENTS {
        let tables = [Table::new("t", 100, 2), Table::new("u", 100, 2), Table::keyed("k", 2).expire_after(2)];
        let builder = tables.map(|table| table.placement(placement).initial_bound(0.0)).into_iter();
        let builder = builder.fold(tiny_caches(rig, placement)?, TablesBuilder::table);
        let mut tables = builder.optimizer(hotrow::Sgd::new(1.0)).build()?;
        let step = |tables: &mut Tables, ids: [i64; 3]| train(rig, tables, &Batch::one_hot(1, &rig.vector(&ids)?));
        step(&mut tables, [1, 1, -5])?;
        step(&mut tables, [1, 1, 6])?;
        tables.save(&model)?;
        step(&mut tables, [99, 0, 7])?;
        tables.lookup(&Batch::one_hot(1, &rig.vector(&[50, 50, 50])?))?;
        tables.write_rows("u", [30], &[3.0, 4.0])?;
        let lists = || ["t.ids", "u.ids", "k.ids", "k.removed"].map(|name| integers(&path, name).unwrap());
        tables.save_changes(&path)?;
        assert_eq!(lists(), [vec![99], vec![0, 30], vec![7], vec![-5]], "{placement:?}");
        let (bytes, weights) = (fs::read(&path)?, [-1.0_f32, -1.0, 3.0, 4.0]);
        assert_eq!(
            SafeTensors::deserialize(&bytes)?.tensor("u.weight")?.data(),
            bytemuck::cast_slice::<_, u8>(&weights)
        );
        tables.save_changes(&path)?;
        assert!(lists().iter().all(Vec::is_empty));
        // Key 6 goes and comes back, key 7 goes, and key 8 comes and goes.
        for key in [8, 9, 6] {
            step(&mut tables, [2, 2, key])?;
        }
        tables.save_changes(&path)?;
        assert_eq!(lists(), [vec![2], vec![2], vec![6, 9], vec![7]], "{placement:?}");
    }
    Ok(())
}

/// They have more pages of marks than one launch takes.
fn a_step_marks_tables_of_many_widths(rig: &Rig) -> Outcome {
    let ([model, path], widths) = (paths(rig)?, 1..=35);
    let tables = widths.clone().map(|width| Table::new(width.to_string(), 50, width as usize));
    let mut tables = tables.fold(rig.builder(), TablesBuilder::table).optimizer(hotrow::Sgd::new(1.0)).build()?;
    tables.save(&model)?;
    train(rig, &mut tables, &Batch::one_hot(1, &rig.vector(&Vec::from_iter(widths.clone()))?))?;
    tables.save_changes(&path)?;
    for width in widths {
        assert_eq!(integers(&path, &format!("{width}.ids"))?, [width]);
    }
    assert_eq!(tables.steps()?, 1);
    Ok(())
}

fn tables_stay_level_through_change_files(rig: &Rig) -> Outcome {
    let (rng, [model, path]) = (&mut Rng::with_seed(34), paths(rig)?);
    for (from, to, precision) in [(Device, Disk, Int8), (Host, Device, Int4), (Disk, Host, F32), (Disk, Disk, F16)] {
        let (mut trained, mut removed) = (trainer(rig, from)?, 0);
        let build = |placement| Outcome::Ok(declare(tiny_caches(rig, placement)?, placement, Some(precision)).build()?);
        let mut served = build(to)?;
        change(rig, &mut trained, rng, 0)?;
        trained.save(&model)?;
        served.load(&model)?;
        for round in 0..10 {
            change(rig, &mut trained, rng, round)?;
            // Cached rows must be replaced too.
            served.lookup(&Batch::one_hot(1, &rig.vector(&[0, 0, 7 * round - 50, 7 * round - 50])?))?;
            trained.save_changes(&path)?;
            served.load_changes(&path)?;
            removed += integers(&path, "aging.removed")?.len().min(integers(&path, "full.removed")?.len());
            assert_eq!(served.steps()?, trained.steps()?);
        }
        let mut expected = build(Device)?;
        NAMES.into_iter().try_for_each(|name| expected.copy_table(name, &mut trained, name))?;
        // An unwritten row of a table in a wider precision has its own initial weights, unrounded.
        let compared = |tables: &mut Tables| {
            contents(tables).map(|mut all| {
                all.drain(1..1 + usize::from(precision == F32));
                all
            })
        };
        assert!(
            removed > 0 && compared(&mut served)? == compared(&mut expected)?,
            "{from:?} to {to:?} in {precision:?}"
        );
    }
    Ok(())
}

/// A trainer that has saved "0" as a checkpoint, and "1" to "3" with one more row set to `value` in each.
fn run_in(rig: &Rig, folder: &Path, start: f32, value: f32) -> Outcome<Tables> {
    let mut tables = patterned(rig.builder(), Device, &[(6, 2)])?;
    tables.write_rows("t0", [0], &[start; 2])?;
    tables.save(folder.join("0"))?;
    for row in 1..4 {
        tables.write_rows("t0", [row], &[value; 2])?;
        tables.save_changes(folder.join(row.to_string()))?;
    }
    Ok(tables)
}

fn a_file_out_of_its_sequence_is_refused(rig: &Rig) -> Outcome {
    let [ours, forked, other] = [rig.folder()?, rig.folder()?, rig.folder()?];
    let (mut trained, _, _) =
        (run_in(rig, &ours, 0.0, -1.0)?, run_in(rig, &forked, 0.0, -2.0)?, run_in(rig, &other, 5.0, -1.0)?);
    let mut bytes = fs::read(ours.join("2"))?;
    fs::write(ours.join("short"), &bytes[..bytes.len() - 1])?;
    let weight = bytes.windows(4).rposition(|word| word == (-1.0_f32).to_le_bytes()).ok_or("no weight")?;
    bytes[weight] ^= 1;
    fs::write(ours.join("flipped"), bytes)?;
    let (mut served, reader) = (patterned(rig.builder(), Device, &[(6, 2)])?, rig.reader().open(ours.join("0"))?);
    assert_error(served.load_changes(ours.join("1")), InvalidInput, &["no checkpoint"]);
    assert_error(served.load(ours.join("1")), InvalidInput, &["is a change file"]);
    served.load(ours.join("0"))?;
    served.load_changes(ours.join("1")).and(reader.load_changes(ours.join("1")))?;
    let (before, all) = (served.read_rows("t0", 0..6)?, hotrow::Request::one_hot(6, &[0, 1, 2, 3, 4, 5]));
    for (path, why) in [
        (ours.join("3"), "need number 2 first"),
        (ours.join("1"), "already have number 1"),
        (forked.join("2"), "another run that started at the same checkpoint"),
        (other.join("2"), "belongs to run"),
        (ours.join("short"), "damaged"),
        (ours.join("flipped"), "checksum"),
        (ours.join("0"), "no change file"),
    ] {
        assert_error(served.load_changes(&path), InvalidInput, &[why]);
        assert_error(reader.load_changes(&path), InvalidInput, &[why]);
        assert_eq!([&served.read_rows("t0", 0..6)?, &reader.lookup(&all)?], [&before; 2]);
    }
    for name in ["2", "3"] {
        served.load_changes(ours.join(name)).and(reader.load_changes(ours.join(name)))?;
    }
    assert_eq!([&served.read_rows("t0", 0..6)?, &reader.lookup(&all)?], [&trained.read_rows("t0", 0..6)?; 2]);
    trained.save_changes(ours.join("4"))?;
    served.write_rows("t0", [5], &[9.0; 2])?;
    assert_error(served.load_changes(ours.join("4")), InvalidInput, &["trained or written since"]);
    Ok(())
}

fn a_checkpoint_between_change_files_keeps_or_restarts_the_run(rig: &Rig) -> Outcome {
    let folder = rig.folder()?;
    let (mut trained, path) = (run_in(rig, &folder, 0.0, -1.0)?, |name: &str| folder.join(name));
    let build = || Tables::builder(&rig.device).table(Table::new("item", 8, 2).precision(Int8)).build();
    let (mut old, mut new, renaming) = (build()?, build()?, LoadOptions::default().rename("t0", "item"));
    old.load_with(path("0"), &renaming)?;
    ["1", "2", "3"].into_iter().try_for_each(|name| old.load_changes(path(name)))?;
    trained.save(path("level"))?;
    new.load_with(path("level"), &renaming)?;
    trained.write_rows("t0", [4], &[7.0; 2])?;
    trained.save_changes(path("4"))?;
    for served in [&mut old, &mut new] {
        served.load_changes(path("4"))?;
        assert_eq!(served.read_rows("item", [3, 4])?, [-1.0, -1.0, 7.0, 7.0]);
    }
    trained.write_rows("t0", [5], &[8.0; 2])?;
    trained.save(path("ahead")).and_then(|()| trained.save_changes(path("5")))?;
    assert_eq!(integers(&path("5"), "t0.ids")?, [0; 0]);
    assert_error(old.load_changes(path("5")), InvalidInput, &["load the checkpoint that it follows"]);
    Ok(old.load_with(path("ahead"), &renaming).and_then(|()| old.load_changes(path("5")))?)
}

fn changes_need_a_checkpoint_to_follow(rig: &Rig) -> Outcome {
    let [model, changes] = paths(rig)?;
    let build = |table: Table| rig.builder().table(table).build();
    let mut tables = build(Table::keyed("k", 2))?;
    assert_error(tables.save_changes(&changes), InvalidInput, &["save one first"]);
    tables.write_rows("k", [1, 2, 3], &[1.0; 6])?;
    tables.save(&model)?;
    // A server of that checkpoint would never hear of the key that this load drops.
    let mut stricter = build(Table::keyed("k", 2).max_keys(2))?;
    stricter.load(&model)?;
    assert_error(stricter.save_changes(&changes), InvalidInput, &["save one first"]);
    let mut more = rig.builder().table(Table::keyed("k", 2)).table(Table::new("new", 2, 2)).build()?;
    more.save(changes.with_extension("other"))?;
    more.load_with(&model, &LoadOptions::default().keep_missing_tables(true))?;
    assert_error(more.save_changes(&changes), InvalidInput, &["save one first"]);
    assert!(!changes.exists());
    Ok(())
}

fn tables_unlike_their_checkpoint_start_a_new_run(rig: &Rig) -> Outcome {
    let ([model, changes], [own, _]) = (paths(rig)?, paths(rig)?);
    patterned(rig.builder(), Device, &[(6, 2)])?.save(&model)?;
    let declared = |table: Table| rig.builder().table(table);
    for (builder, name) in [
        (declared(Table::new("item", 6, 2)), "item"),
        (declared(Table::new("t0", 9, 2)), "t0"),
        (declared(Table::new("t0", 6, 2).precision(F16)), "t0"),
        (declared(Table::new("t0", 6, 2)).pooling(hotrow::Pooling::Mean), "t0"),
    ] {
        let mut tables = builder.build()?;
        tables.load_with(&model, &LoadOptions::default().rename("t0", name))?;
        assert_error(tables.save_changes(&changes), InvalidInput, &["would not be level", "save one first"]);
        tables.save(&own).and_then(|()| tables.write_rows(name, [5], &[1.0; 2]))?;
        tables.save_changes(&changes)?;
        assert_error(rig.reader().open(&model)?.load_changes(&changes), InvalidInput, &["belongs to run"]);
        let reader = rig.reader().open(&own)?;
        reader.load_changes(&changes)?;
        assert_eq!(reader.lookup(&hotrow::Request::one_hot(1, &[5]))?, [1.0; 2]);
    }
    Ok(())
}

fn a_follower_never_evicts_what_its_trainer_has(rig: &Rig) -> Outcome {
    let ([model, changes], build) = (paths(rig)?, |table: Table| rig.builder().table(table).build());
    let (mut trained, mut served) = (build(Table::keyed("k", 1))?, build(Table::keyed("k", 1).max_keys(2))?);
    trained.write_rows("k", [1], &[1.0]).and_then(|()| trained.save(&model))?;
    served.load(&model)?;
    trained.write_rows("k", [2, 3], &[2.0, 3.0]).and_then(|()| trained.save_changes(&changes))?;
    assert_error(served.load_changes(&changes), InvalidInput, &["max_keys"]);
    assert_eq!(served.keys("k")?, [1]);
    Ok(())
}

fn a_new_key_has_no_state_from_the_key_that_had_its_place(rig: &Rig) -> Outcome {
    let [model, changes] = paths(rig)?;
    for placement in ALL_PLACEMENTS {
        let build = || -> Outcome<Tables> {
            let table = Table::keyed("k", 2).placement(placement).expire_after(1);
            Ok(tiny_caches(rig, placement)?.table(table).optimizer(Adam::new(0.1)).build()?)
        };
        let step = |tables: &mut Tables, round: i64| {
            train(rig, tables, &Batch::one_hot(300, &rig.vector(&Vec::from_iter(300 * round..300 * (round + 1)))?))
        };
        let (mut trained, mut follower) = (build()?, build()?);
        // The follower's own past leaves state in its places.
        (0..12).try_for_each(|round| step(&mut follower, round).map(drop))?;
        trained.save(&model).and_then(|()| follower.load(&model))?;
        for round in 20..26 {
            step(&mut trained, round)?;
            trained.save_changes(&changes).and_then(|()| follower.load_changes(&changes))?;
            let keys = Vec::from_iter(follower.keys("k")?.into_iter().map(i64::cast_unsigned));
            assert_eq!(follower.read_state("k", keys, hotrow::Moment::Second)?, [0.0; 600], "{placement:?}");
        }
    }
    Ok(())
}

fn a_failed_save_leaves_its_changes_for_the_next(rig: &Rig) -> Outcome {
    let (rng, [model, path]) = (&mut Rng::with_seed(3), paths(rig)?);
    for placement in ALL_PLACEMENTS {
        let (mut trained, mut served) = (trainer(rig, placement)?, trainer(rig, Device)?);
        trained.save(&model).and_then(|()| served.load(&model))?;
        (0..3).try_for_each(|round| change(rig, &mut trained, rng, round))?;
        assert_error(trained.save_changes(model.join("no-folder")), Io, &["cannot save changes"]);
        assert_error(trained.save_changes(&model), InvalidInput, &["a checkpoint is there"]);
        trained.interrupt_when(|| true);
        assert_error(trained.save_changes(&path), hotrow::ErrorKind::Interrupted, &[]);
        trained.interrupt_when(|| false);
        trained.save_changes(&path).and_then(|()| served.load_changes(&path))?;
        assert!(contents(&mut served)? == contents(&mut trained)?, "{placement:?}");
    }
    Ok(())
}

fn a_store_resumes_its_run(rig: &Rig) -> Outcome {
    let (rng, store, [model, path]) = (&mut Rng::with_seed(5), rig.folder()?, paths(rig)?);
    let open = |placement| declare(over_store(rig, &store, 8), placement, None).optimizer(Adam::new(0.1)).build();
    let mut served = declare(rig.builder(), Device, Some(F32)).build()?;
    let mut trained = open(Disk)?;
    trained.save(&model).and_then(|()| served.load(&model))?;
    let mut keys = BTreeSet::new();
    for (round, placement) in (0..).zip([Host, Disk, Device, Disk]) {
        (0..2).try_for_each(|_| change(rig, &mut trained, rng, 3 * round))?;
        trained.save_changes(&path).and_then(|()| served.load_changes(&path))?;
        trained.flush()?;
        trained.write_rows("a", [0], &[9.0; 8])?;
        trained.revert().and_then(|()| trained.close())?;
        trained = open(placement)?;
        assert_eq!([served.keys("aging")?, served.keys("full")?], [trained.keys("aging")?, trained.keys("full")?]);
        assert_eq!(served.read_rows("a", 0..ROWS)?, trained.read_rows("a", 0..ROWS)?);
        keys.extend(served.keys("full")?);
    }
    assert!(keys.len() > 25);
    // Closing keeps the place of a file that was saved after the last flush.
    change(rig, &mut trained, rng, 12)?;
    trained.flush().and_then(|()| trained.save_changes(&path)).and_then(|()| trained.close())?;
    served.load_changes(&path)?;
    trained = open(Disk)?;
    trained.save_changes(&path).and_then(|()| served.load_changes(&path))?;
    trained.write_rows("a", [0], &[9.0; 8])?;
    trained.close()?;
    assert_error(open(Disk)?.save_changes(&path), InvalidInput, &["save one first"]);
    Ok(())
}

fn changes_to_a_vast_table_follow_its_changed_rows(rig: &Rig) -> Outcome {
    let ([model, path], last) = (paths(rig)?, (1 << 47) - 1);
    let table = Table::new("t", last + 1, 4).placement(Disk);
    let mut trained = tiny_caches(rig, Disk)?.table(table).optimizer(hotrow::Sgd::new(1.0)).build()?;
    trained.write_rows("t", 0..500, &pattern(0, 0..500, 4, 0.0))?;
    trained.save(&model)?;
    let reader = rig.reader().precision(Int8).cache_bytes(1000).open(&model)?;
    train(rig, &mut trained, &rig.singles([3, last])?)?;
    trained.save_changes(&path).and_then(|()| reader.load_changes(&path))?;
    assert_eq!(integers(&path, "t.ids")?, [3, last as i64]);
    let values = reader.lookup(&hotrow::Request::one_hot(2, &[3, last as i64]))?;
    assert!(
        values.iter().zip(trained.read_rows("t", [3, last])?).all(|(served, trained)| (served - trained).abs() < 0.02)
    );
    Ok(())
}

fn a_change_file_of_version_1_opens(rig: &Rig) -> Outcome {
    let folder = rig.folder()?;
    fs::write(folder.join("model"), include_bytes!("../../files/changes-1-base.safetensors"))?;
    fs::write(folder.join("changes"), include_bytes!("../../files/changes-1.safetensors"))?;
    let reader = rig.reader().open(folder.join("model"))?;
    let request = hotrow::Request::one_hot(3, &[0, 1, 2, -5, 6, 7]);
    assert_eq!(reader.lookup(&request)?, [0., 0., -1., -1., -2., -2., -1., -1., 0., 0., 0., 0.]);
    reader.load_changes(folder.join("changes"))?;
    assert_eq!(reader.lookup(&request)?, [0., 0., 0., 0., -2., -2., -1., -1., -1., -1., -1., -1.]);
    assert_eq!(reader.steps(), 3);
    Ok(())
}
