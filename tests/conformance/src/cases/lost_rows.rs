//! One flipped bit in a store: which rows it costs, and mending them.

use std::{
    fs,
    ops::RangeInclusive,
    path::{Path, PathBuf},
};

use hotrow::{
    Adam,
    ErrorKind::Io,
    Moment,
    Placement::{self, Disk},
    Table, Tables, TablesBuilder, internals,
};
use hotrow_store::disk::DiskTuning;

use super::{PLACEMENTS, assert_error, cases, declared, over_store, pattern, patterned, train};
use crate::{
    Outcome,
    target::{Rig, Traits},
};

cases! {
    lost_rows_are_listed_and_rewritten,
    lost_rows_of_tables_in_memory_are_mended_on_disk,
    an_open_table_in_memory_loses_nothing if Traits::is_the_cpu,
    rewriting_every_row_needs_no_list if Traits::is_the_cpu,
    a_damaged_index_or_filter_loses_nothing if Traits::is_the_cpu,
    merges_get_past_damage_and_no_older_row_comes_back if Traits::is_the_cpu,
    a_rewritten_lost_row_has_no_state if Traits::is_the_cpu,
}

const ROWS: u64 = 20_000;
const SAYS: &[&str] = &["damaged", "\"t0\"", "`lost_rows`", "`reset_lost_rows`"];

fn settings(rig: &Rig, store: &Path) -> TablesBuilder {
    over_store(rig, store, 0).cache_bytes(1 << 16)
}

fn open(rig: &Rig, store: &Path, placement: Placement) -> hotrow::Result<Tables> {
    declared(settings(rig, store), placement, &[(ROWS, 4)]).build()
}

/// The file of rows that was written last.
fn newest_file(store: &Path) -> Outcome<PathBuf> {
    let files =
        store.read_dir()?.flatten().flat_map(|flush| flush.path().join("tables").read_dir()).flatten().flatten();
    Ok(files.max_by_key(|file| file.file_name().to_string_lossy().parse::<u64>().ok()).ok_or("no file")?.path())
}

/// Flips a bit of the row that has these weights.
pub fn damage(store: &Path, weights: &[f32]) -> Outcome {
    let (path, row): (_, &[u8]) = (newest_file(store)?, bytemuck::cast_slice(weights));
    let mut bytes = fs::read(&path)?;
    let offset = bytes.windows(row.len()).position(|window| window == row).ok_or("no such row")?;
    bytes[offset] ^= 1;
    Ok(fs::write(path, bytes)?)
}

/// A store filled with the pattern, in which the block that has row 7,000 is damaged.
fn damaged_store(rig: &Rig) -> Outcome<PathBuf> {
    let store = rig.folder()?;
    patterned(settings(rig, &store), Disk, &[(ROWS, 4)])?.flush()?;
    damage(&store, &pattern(0, [7000], 4, 0.0)).map(|()| store)
}

fn ids_in(ranges: &[RangeInclusive<u64>]) -> Vec<u64> {
    ranges.iter().cloned().flatten().collect()
}

fn lost_rows_are_listed_and_rewritten(rig: &Rig) -> Outcome {
    let (store, checkpoint) = (damaged_store(rig)?, rig.folder()?.join("checkpoint"));
    let mut tables = open(rig, &store, Disk)?;
    assert_error(tables.read_rows("t0", [7000]), Io, SAYS);
    assert_error(tables.lookup(&rig.singles([7000])?).and_then(|output| output.read()), Io, SAYS);
    assert_error(tables.save(&checkpoint), Io, SAYS);
    train(rig, &mut tables, &rig.singles([0])?)?;
    tables.flush()?;

    let lost = tables.lost_rows("t0")?;
    let ids = ids_in(&lost);
    assert!(lost.len() == 1 && lost[0].contains(&7000) && ids.len() < 200, "{lost:?}");
    let others = || (1..ROWS).filter(|id| !lost[0].contains(id));
    assert_eq!(tables.read_rows("t0", others())?, pattern(0, others(), 4, 0.0));
    tables.write_rows("t0", [ids[0]], &pattern(0, [ids[0]], 4, 0.0))?;
    tables.close()?;

    let mut tables = open(rig, &store, Disk)?;
    assert_error(tables.read_rows("t0", [ids[1]]), Io, SAYS);
    assert_error(tables.save(&checkpoint), Io, SAYS);
    assert_eq!(ids_in(&tables.lost_rows("t0")?), ids[1..]);
    assert_error(tables.lookup(&rig.singles([ids[1]])?).and_then(|output| output.read()), Io, SAYS);
    tables.write_rows("t0", ids.clone(), &pattern(0, ids.clone(), 4, 0.0))?;
    assert_eq!(tables.lookup(&rig.singles([ids[1]])?)?.read()?, pattern(0, [ids[1]], 4, 0.0));
    assert_eq!(tables.lost_rows("t0")?, []);
    tables.save(&checkpoint)?;
    tables.close()?;

    let mut loaded = open(rig, &rig.folder()?, Disk)?;
    loaded.load(&checkpoint)?;
    for mut tables in [loaded, open(rig, &store, Disk)?] {
        assert!(tables.read_rows("t0", 0..ROWS)? == [pattern(0, [0], 4, -1.0), pattern(0, 1..ROWS, 4, 0.0)].concat());
    }
    Ok(())
}

fn lost_rows_of_tables_in_memory_are_mended_on_disk(rig: &Rig) -> Outcome {
    let store = damaged_store(rig)?;
    let assert_refused = || {
        for placement in PLACEMENTS {
            assert_error(open(rig, &store, placement), Io, &[SAYS, &["placement"]].concat());
        }
    };
    assert_refused();
    let mut tables = open(rig, &store, Disk)?;
    let ids = ids_in(&tables.lost_rows("t0")?);
    tables.flush()?;
    tables.close()?;
    assert_refused();

    let initial = open(rig, &rig.folder()?, Disk)?.read_rows("t0", ids.clone())?;
    let mut tables = open(rig, &store, Disk)?;
    assert_error(tables.lookup(&rig.singles([ids[0]])?).and_then(|output| output.read()), Io, SAYS);
    tables.reset_lost_rows("t0")?;
    assert_eq!(tables.lookup(&rig.singles([ids[0]])?)?.read()?, initial[..4]);
    tables.save(rig.folder()?.join("checkpoint"))?;
    drop(tables);
    let mut expected = pattern(0, 0..ROWS, 4, 0.0);
    expected[4 * ids[0] as usize..][..initial.len()].copy_from_slice(&initial);
    for placement in PLACEMENTS {
        let mut tables = open(rig, &store, placement)?;
        assert!(tables.lost_rows("t0")?.is_empty() && tables.read_rows("t0", 0..ROWS)? == expected);
    }
    Ok(())
}

fn an_open_table_in_memory_loses_nothing(rig: &Rig) -> Outcome {
    let store = rig.folder()?;
    let mut tables = patterned(settings(rig, &store), Placement::Device, &[(ROWS, 4)])?;
    tables.flush()?;
    damage(&store, &pattern(0, [7000], 4, 0.0))?;
    assert_eq!(tables.lost_rows("t0")?, []);
    drop(tables);
    assert!(open(rig, &store, Placement::Device)?.read_rows("t0", 0..ROWS)? == pattern(0, 0..ROWS, 4, 0.0));
    Ok(())
}

fn rewriting_every_row_needs_no_list(rig: &Rig) -> Outcome {
    let mut tables = open(rig, &damaged_store(rig)?, Disk)?;
    tables.write_rows("t0", 0..ROWS, &pattern(0, 0..ROWS, 4, 1.0))?;
    tables.save(rig.folder()?.join("checkpoint"))?;
    assert!(tables.read_rows("t0", 0..ROWS)? == pattern(0, 0..ROWS, 4, 1.0));
    Ok(())
}

fn a_damaged_index_or_filter_loses_nothing(rig: &Rig) -> Outcome {
    let store = rig.folder()?;
    patterned(settings(rig, &store), Disk, &[(ROWS, 4)])?.flush()?;
    let path = newest_file(&store)?;
    let whole = fs::read(&path)?;
    // A block starts with `LSM`, 3 and its kind: 1 for an index, of the rows or of the filter, and 2 for a filter.
    let is_header = |&offset: &usize| matches!(whole[offset..], [b'L', b'S', b'M', 3, 1 | 2, ..]);
    let headers: Vec<_> = (0..whole.len()).filter(is_header).collect();
    assert!(headers.len() >= 5, "{headers:?}");
    for header in headers {
        let mut bytes = whole.clone();
        bytes[header + 40] ^= 1;
        fs::write(&path, bytes)?;
        let mut tables = open(rig, &store, Disk)?;
        assert!(tables.read_rows("t0", 0..ROWS)? == pattern(0, 0..ROWS, 4, 0.0), "at {header}");
        tables.save(rig.folder()?.join("checkpoint"))?;
        assert_eq!(tables.lost_rows("t0")?, [], "at {header}");
        assert!(tables.read_rows("t0", 0..ROWS)? == pattern(0, 0..ROWS, 4, 0.0), "at {header}");
        tables.discard();
    }
    Ok(())
}

/// The damaged file has a newer row for every tenth id. The ids are dense, or too far apart to be tried one by one.
fn merges_get_past_damage_and_no_older_row_comes_back(rig: &Rig) -> Outcome {
    for (rows, gap) in [(3000, 1), (3000, 1 << 32), (300, 1)] {
        let (store, hit) = (rig.folder()?, rows / 2);
        let open = |buffer_bytes| {
            let builder =
                internals::disk_tuned(settings(rig, &store), DiskTuning { buffer_bytes, ..Default::default() });
            declared(builder, Disk, &[(1 << 48, 4)]).build()
        };
        let write = |tables: &mut Tables, numbers: &[u64], change| {
            tables.write_rows(
                "t0",
                numbers.iter().map(|number| number * gap),
                &pattern(0, numbers.to_vec(), 4, change),
            )?;
            tables.flush()
        };
        let mut tables = open(None)?;
        write(&mut tables, &Vec::from_iter(0..rows), 0.0)?;
        write(&mut tables, &Vec::from_iter((0..rows).step_by(10)), 0.5)?;
        drop(tables);
        damage(&store, &pattern(0, [hit], 4, 0.5))?;

        let mut tables = open(Some(1 << 16))?;
        for _ in 0..20 {
            write(&mut tables, &Vec::from_iter((1..rows).step_by(2)), 0.25)?;
        }
        drop(tables);
        let mut tables = open(None)?;
        let lost = tables.lost_rows("t0")?;
        let (gone, kept): (Vec<_>, Vec<_>) =
            (0..rows).partition(|number| lost.iter().any(|ids| ids.contains(&(number * gap))));
        // The damaged file's filter may claim a few ids that it never had, but the odd rows are newer than it.
        assert!(gone.contains(&hit) && gone.len() < 200 && gone.iter().all(|number| number % 2 == 0), "{gone:?}");
        gone.iter().for_each(|number| assert_error(tables.read_rows("t0", [number * gap]), Io, SAYS));
        let change = |number| if number % 10 == 0 { 0.5 } else { [0.0, 0.25][number as usize % 2] };
        let expected: Vec<_> = kept.iter().flat_map(|&number| pattern(0, [number], 4, change(number))).collect();
        assert!(tables.read_rows("t0", kept.iter().map(|number| number * gap))? == expected);
        tables.reset_lost_rows("t0")?;
        assert!(tables.read_rows("t0", [hit * gap])?.iter().all(|weight| weight.abs() <= 0.01));
        tables.save(rig.folder()?.join("checkpoint"))?;
    }
    Ok(())
}

fn a_rewritten_lost_row_has_no_state(rig: &Rig) -> Outcome {
    let store = rig.folder()?;
    let open = || settings(rig, &store).table(Table::new("t0", 9, 4).placement(Disk)).optimizer(Adam::new(1.0)).build();
    let mut tables = open()?;
    tables.write_rows("t0", [7], &[3.0; 4])?;
    tables.write_state("t0", [7], Moment::First, &[5.0; 4])?;
    tables.close()?;
    damage(&store, &[3.0; 4])?;
    let mut tables = open()?;
    // Writing only the state of a lost row would leave its weights unknown.
    assert_error(tables.write_state("t0", [7], Moment::First, &[1.0; 4]), Io, SAYS);
    assert_eq!(ids_in(&tables.lost_rows("t0")?), [7]);
    assert_error(tables.lookup(&rig.singles([7])?).and_then(|output| output.read()), Io, SAYS);
    tables.write_rows("t0", [7], &[4.0; 4])?;
    assert_eq!(tables.lookup(&rig.singles([7])?)?.read()?, [4.0; 4]);
    assert_eq!(
        (tables.read_rows("t0", [7])?, tables.read_state("t0", [7], Moment::First)?),
        (vec![4.0; 4], vec![0.0; 4])
    );
    Ok(())
}
