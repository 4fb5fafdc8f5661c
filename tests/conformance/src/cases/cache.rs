//! What the cache keeps, moves and counts.

use hotrow::{
    CachePolicy, CacheStats,
    ErrorKind::InvalidInput,
    Placement::Host,
    RowwiseAdagrad, Sgd, Table, Tables,
    internals::{self, Tuning},
};

use super::{ROW_BYTES, assert_error, cases, pattern, patterned, small, train};
use crate::{Outcome, target::Rig};

cases! {
    two_pinned_batches_that_overfill_the_cache,
    forward_passes_alone_leak_nothing as Long,
    an_empty_fetch_and_an_empty_flush,
    a_flush_includes_pinned_and_overflow_rows,
    bytes_written_back_follow_the_dirty_victims,
    each_table_has_its_own_counts,
    only_training_fetches_optimizer_state,
    forward_passes_after_training_write_nothing_back,
    a_cache_as_large_as_its_tables_misses_each_row_once,
    narrow_rows_do_not_pay_for_wide_ones,
    a_victim_takes_the_place_of_a_miss if |traits| traits.swaps,
    a_displaced_row_that_never_changed_is_not_lost,
    a_flush_takes_launches_for_its_rows_and_not_for_the_cache if |traits| !traits.small_bindings,
}

pub const SLOTS: u64 = 64;

pub fn cached(rig: &Rig, rows: u64, slots: u64) -> Outcome<Tables> {
    patterned(rig.builder().cache_bytes(slots * ROW_BYTES), Host, &[(rows, 4)])
}

/// Looks the ids up, and returns how many distinct ones missed.
pub fn misses_of(rig: &Rig, tables: &mut Tables, ids: impl IntoIterator<Item = u64>) -> Outcome<u64> {
    let before = tables.cache_stats()?.misses;
    tables.lookup(&rig.singles(ids)?)?;
    Ok(tables.cache_stats()?.misses - before)
}

fn two_pinned_batches_that_overfill_the_cache(rig: &Rig) -> Outcome {
    let mut tables = cached(rig, 3 * SLOTS, SLOTS)?;
    let ranges = [0..SLOTS, SLOTS..2 * SLOTS];
    let handles =
        [tables.prefetch(&rig.singles(ranges[0].clone())?)?, tables.prefetch(&rig.singles(ranges[1].clone())?)?];
    for (handle, rows) in handles.into_iter().zip(ranges) {
        assert_eq!(tables.forward(&handle)?.read()?, pattern(0, rows, 4, 0.0));
        tables.backward(handle, &rig.ones(&[SLOTS as usize, 4])?)?;
    }
    tables.flush()?;
    let expected = [pattern(0, 0..2 * SLOTS, 4, -1.0), pattern(0, 2 * SLOTS..3 * SLOTS, 4, 0.0)].concat();
    assert_eq!(internals::read_home(&mut tables, "t0", 0..3 * SLOTS)?, expected);
    let CacheStats { hits, misses, overflows, evictions, write_backs, bytes_fetched, .. } = tables.cache_stats()?;
    assert_eq!([hits, misses, overflows, evictions, write_backs], [0, 2 * SLOTS, SLOTS, 0, 2 * SLOTS]);
    assert_eq!(bytes_fetched, 2 * SLOTS * ROW_BYTES);
    Ok(())
}

fn forward_passes_alone_leak_nothing(rig: &Rig) -> Outcome {
    let calls: u64 = if rig.device.is_emulated() { 2500 } else { 10_000 };
    // Few pages even with 64 KiB bindings, since each takes a launch.
    let mut tables = patterned(rig.builder().cache_bytes(SLOTS * 4), Host, &[(2 * calls, 1)])?;
    let mut marks = Vec::new();
    for call in 0..calls {
        let handle = tables.prefetch(&rig.singles([2 * call, 2 * call + 1])?)?;
        let output = tables.forward(&handle)?;
        if [100, calls - 1000, calls - 1].contains(&call) {
            assert_eq!(output.read()?, pattern(0, [2 * call, 2 * call + 1], 1, 0.0));
            let (counters, stats) = (rig.device.counters(), tables.cache_stats()?);
            marks.push(((counters.allocations, counters.device_bytes), stats.misses - stats.overflows));
        }
    }
    assert_eq!(marks[0].0, marks[2].0, "memory grew");
    assert!(marks[2].1 > marks[1].1 + 100, "new rows are no longer admitted: {marks:?}");
    assert_eq!((internals::pins(&mut tables)?, tables.cache_stats()?.write_backs), (0, 0));
    let handle = tables.prefetch(&rig.singles([1, 2, 1])?)?;
    assert_eq!(internals::pins(&mut tables)?, 2, "{handle:?}");
    Ok(())
}

fn an_empty_fetch_and_an_empty_flush(rig: &Rig) -> Outcome {
    let mut tables = small(rig, Host, &[(4, 4)])?;
    for _ in 0..2 {
        assert_eq!(tables.lookup(&rig.batch(1, &[1, 2], &[0, 2])?)?.read()?, [30., 32., 34., 36.]);
    }
    tables.flush()?;
    tables.flush()?;
    let stats = tables.cache_stats()?;
    assert_eq!((stats.hits, stats.misses, stats.write_backs, stats.hit_rate()), (2, 2, 0, Some(0.5)));
    Ok(())
}

fn a_flush_includes_pinned_and_overflow_rows(rig: &Rig) -> Outcome {
    // With near entries no row is trained where it lies at home.
    let builder = rig.tuned(Tuning { near_overflow_rows: Some(8), ..Tuning::default() }).cache_bytes(2 * ROW_BYTES);
    let (mut tables, batch) = (patterned(builder, Host, &[(8, 4)])?, rig.singles(0..8)?);
    let pinning = tables.prefetch(&batch)?;
    for steps in 1..3 {
        train(rig, &mut tables, &batch)?;
        assert_eq!(internals::read_home(&mut tables, "t0", 0..8)?, pattern(0, 0..8, 4, 1.0 - steps as f32));
        assert_eq!(tables.read_rows("t0", 0..8)?, pattern(0, 0..8, 4, -steps as f32));
        tables.flush()?;
        assert_eq!(internals::read_home(&mut tables, "t0", 0..8)?, pattern(0, 0..8, 4, -steps as f32));
    }
    assert_eq!(tables.forward(&pinning)?.read()?, pattern(0, 0..8, 4, -2.0));
    Ok(())
}

fn bytes_written_back_follow_the_dirty_victims(rig: &Rig) -> Outcome {
    let mut downloaded = Vec::new();
    for dirty in [0, 1, SLOTS] {
        let mut tables =
            patterned(rig.builder().cache_bytes(SLOTS * ROW_BYTES).ids_per_batch(2000), Host, &[(3000, 4)])?;
        tables.lookup(&rig.singles(0..SLOTS)?)?;
        train(rig, &mut tables, &rig.singles(0..dirty)?)?;
        // Far more ids than victims, and hot enough to take every way.
        let evicting = rig.singles((0..2000).map(|position| 1000 + position % 200))?;
        rig.device.wait()?;
        let before = rig.device.counters().bytes_downloaded;
        drop(tables.prefetch(&evicting)?);
        rig.device.wait()?;
        downloaded.push(rig.device.counters().bytes_downloaded - before);
        let stats = tables.cache_stats()?;
        assert_eq!((stats.evictions, stats.write_backs, stats.bytes_written_back), (SLOTS, dirty, dirty * ROW_BYTES));
        let expected = [pattern(0, 0..dirty, 4, -1.0), pattern(0, dirty..SLOTS, 4, 0.0)].concat();
        assert_eq!(internals::read_home(&mut tables, "t0", 0..SLOTS)?, expected);
    }
    // A worker reads each victim's row, and its 16-byte entry in the list of moves.
    let each = if rig.traits.direct { 0 } else { ROW_BYTES + 16 };
    assert_eq!([downloaded[1] - downloaded[0], downloaded[2] - downloaded[0]], [each, SLOTS * each]);
    assert!(!rig.traits.direct || downloaded[0] < 100, "{downloaded:?}");
    Ok(())
}

fn each_table_has_its_own_counts(rig: &Rig) -> Outcome {
    let host = |name, width| Table::new(name, 40, width).placement(Host);
    let builder = rig.builder().table(host("a", 4)).table(Table::new("resident", 4, 4)).table(host("b", 4));
    let mut tables = builder.cache_bytes(16 * ROW_BYTES).optimizer(Sgd::new(1.0)).build()?;
    let ids: Vec<_> = (0..16).chain([0]).collect();
    train(rig, &mut tables, &rig.batch(1, &ids, &[0, 16, 17, 17])?)?;
    // Row 0 of "a" stays, and 15 of the 20 rows of "b" take the other ways.
    let ids: Vec<_> = [0].into_iter().chain(0..20).collect();
    drop(tables.prefetch(&rig.batch(1, &ids, &[0, 1, 1, 21])?)?);
    let counts = |CacheStats { hits, misses, overflows, evictions, write_backs, bytes_fetched, .. }| {
        [hits, misses, overflows, evictions, write_backs, bytes_fetched / ROW_BYTES]
    };
    assert_eq!(counts(tables.table_cache_stats("a")?), [1, 16, 0, 15, 15, 16]);
    assert_eq!(counts(tables.table_cache_stats("b")?), [0, 20, 5, 0, 0, 20]);
    assert_eq!(counts(tables.table_cache_stats("resident")?), [0; 6]);
    assert_eq!(counts(tables.cache_stats()?), [1, 36, 5, 15, 15, 36]);
    assert_error(tables.table_cache_stats("c"), InvalidInput, &["no table called \"c\""]);
    Ok(())
}

fn only_training_fetches_optimizer_state(rig: &Rig) -> Outcome {
    let builder = rig.builder().table(Table::new("t", 200, 4).placement(Host).initial_bound(0.0));
    let mut tables = builder.cache_bytes(16 * (ROW_BYTES + 4)).optimizer(RowwiseAdagrad::new(1.0)).build()?;
    let (rows, others) = (rig.singles(0..30)?, rig.singles((0..400).map(|position| 100 + position % 100))?);
    train(rig, &mut tables, &rows)?;
    tables.flush()?;
    tables.lookup(&others)?;
    let before = tables.cache_stats()?;
    assert_eq!((before.bytes_fetched, before.write_backs), (30 * (ROW_BYTES + 4) + 100 * ROW_BYTES, 30));

    // This batch pins weights-only rows in ways and overflow entries, where training will then find them.
    let frequent = rig.singles((0..30 * 15).map(|position| position % 30))?;
    let pinning = tables.prefetch_forward_only(&frequent)?;
    assert_eq!(tables.forward(&pinning)?.read()?, [-1.0; 30 * 15 * 4]);
    tables.flush()?;
    let served = tables.cache_stats()?;
    assert_eq!((served.bytes_fetched - before.bytes_fetched, served.write_backs), (30 * ROW_BYTES, 30));
    assert_eq!(served.overflows - before.overflows, 14);
    train(rig, &mut tables, &rows)?;
    let trained = tables.cache_stats()?;
    assert_eq!((trained.bytes_fetched - served.bytes_fetched, trained.misses), (30 * 4, served.misses));
    crate::reference::assert_close("rows", &tables.read_rows("t", 0..30)?, &[-1.0 - 0.5f64.sqrt(); 120]);
    assert_error(tables.backward(pinning, &rig.ones(&[450, 4])?), InvalidInput, &["`prefetch_forward_only`"]);
    Ok(())
}

fn forward_passes_after_training_write_nothing_back(rig: &Rig) -> Outcome {
    for policy in [CachePolicy::Frequency, CachePolicy::Lru] {
        let builder = rig.builder().cache_bytes(SLOTS * ROW_BYTES).cache_policy(policy);
        let mut tables = patterned(builder, Host, &[(1000, 4)])?;
        // This makes every way dirty, and as many overflow entries.
        train(rig, &mut tables, &rig.singles(0..2 * SLOTS)?)?;
        for first in (200..1000).step_by(200) {
            let hotter = (0..600).map(|position| first + position % 200);
            assert_eq!(tables.lookup(&rig.singles(hotter.clone())?)?.read()?, pattern(0, hotter, 4, 0.0));
        }
        assert_eq!(tables.lookup(&rig.singles(0..2 * SLOTS)?)?.read()?, pattern(0, 0..2 * SLOTS, 4, -1.0));
        let served = tables.cache_stats()?;
        assert_eq!([served.hits, served.evictions, served.write_backs], [2 * SLOTS, 0, 0]);

        train(rig, &mut tables, &rig.singles((0..3 * SLOTS).map(|position| 200 + position % SLOTS))?)?;
        assert_eq!(tables.cache_stats()?.write_backs, 2 * SLOTS);
        assert_eq!(internals::read_home(&mut tables, "t0", 0..2 * SLOTS)?, pattern(0, 0..2 * SLOTS, 4, -1.0));
    }
    Ok(())
}

fn a_cache_as_large_as_its_tables_misses_each_row_once(rig: &Rig) -> Outcome {
    let mut tables = cached(rig, 3001, 1 << 40)?;
    assert_eq!([misses_of(rig, &mut tables, 0..2000)?, misses_of(rig, &mut tables, 0..3001)?], [2000, 1001]);
    let stats = tables.cache_stats()?;
    assert_eq!((stats.hits, stats.overflows, stats.evictions), (2000, 0, 0));
    Ok(())
}

fn narrow_rows_do_not_pay_for_wide_ones(rig: &Rig) -> Outcome {
    let builder = rig
        .builder()
        .table(Table::new("narrow", 640, 1).placement(Host))
        .table(Table::new("wide", 640, 99).placement(Host));
    let mut tables = builder.cache_bytes(SLOTS * 400).build()?;
    let ids: Vec<_> = (0..640).chain(0..640).collect();
    tables.lookup(&rig.batch(1, &ids, &[0, 640, 1280])?)?;
    let stats = tables.cache_stats()?;
    assert_eq!((stats.misses - stats.overflows, stats.bytes_fetched), (2 * SLOTS, 640 * 400));
    Ok(())
}

fn a_victim_takes_the_place_of_a_miss(rig: &Rig) -> Outcome {
    for slots in [0, 16] {
        let builder = rig.builder().cache_bytes(slots * ROW_BYTES).cache_policy(CachePolicy::Lru);
        let mut tables = patterned(builder, Host, &[(100, 4)])?;
        train(rig, &mut tables, &rig.singles(0..16)?)?;
        let _pinning = tables.prefetch(&rig.singles(50..66)?)?;
        assert_eq!(internals::read_home(&mut tables, "t0", 0..16)?, pattern(0, 0..16, 4, -1.0));
        // The misses have the victims' old places, to which nothing was written.
        let mut left = internals::read_home(&mut tables, "t0", 50..66)?;
        left.sort_by(f32::total_cmp);
        assert_eq!(left, pattern(0, 0..16, 4, 0.0));
        assert_eq!(tables.read_rows("t0", 50..66)?, pattern(0, 50..66, 4, 0.0));
    }
    Ok(())
}

/// A batch is fetched for training and then dropped. Its rows leave the cache in each way that they can.
fn a_displaced_row_that_never_changed_is_not_lost(rig: &Rig) -> Outcome {
    type Leave = fn(&Rig, &mut Tables) -> Outcome;
    let leaves: [(Leave, f32); 5] = [
        (|rig, tables| Ok(tables.lookup(&rig.singles(150..200)?).map(drop)?), -1.0),
        (|rig, tables| Ok(tables.prefetch(&rig.singles(150..200)?).map(drop)?), -1.0),
        (|rig, tables| Ok(tables.prefetch(&rig.singles([199])?).map(drop)?), -1.0),
        (|_, tables| Ok(tables.empty_caches()?), -1.0),
        (|_, tables| Ok(tables.revert()?), 0.0),
    ];
    for (leave, change) in leaves {
        let builder = rig.builder().cache_bytes(16 * ROW_BYTES).cache_policy(CachePolicy::Lru).store(rig.folder()?);
        let mut tables = patterned(builder, Host, &[(200, 4)])?;
        tables.flush()?;
        train(rig, &mut tables, &rig.singles(0..40)?)?;
        drop(tables.prefetch(&rig.singles(100..140)?)?);
        leave(rig, &mut tables)?;
        assert_eq!(
            tables.read_rows("t0", 0..200)?,
            [pattern(0, 0..40, 4, change), pattern(0, 40..200, 4, 0.0)].concat()
        );
        assert_eq!(tables.cache_stats()?.write_backs, 40, "only changed rows count");
    }
    Ok(())
}

fn a_flush_takes_launches_for_its_rows_and_not_for_the_cache(rig: &Rig) -> Outcome {
    let mut launches = Vec::new();
    for slots in [64, 4096] {
        let table = Table::new("t", 5000, 1024).placement(Host).initial_bound(0.0);
        let mut tables = rig.builder().table(table).cache_bytes(slots * 4096).optimizer(Sgd::new(1.0)).build()?;
        train(rig, &mut tables, &rig.singles([7])?)?;
        let before = rig.device.counters().launches;
        tables.flush()?;
        launches.push(rig.device.counters().launches - before);
        assert_eq!(internals::read_home(&mut tables, "t", [7])?, [-1.0; 1024]);
    }
    assert_eq!(launches[0], launches[1]);
    Ok(())
}

/// Rows whose numbers share their low 32 bits must stay apart in a set, in the overflow area and at home.
/// This needs 16 GiB of host memory.
pub fn rows_past_32_bits(rig: &Rig) -> Outcome {
    const HIGH: u64 = 1 << 32;
    let ids = [5, HIGH + 5, HIGH - 1, HIGH, 0, HIGH + 99];
    let table = Table::new("t", HIGH + 100, 1).placement(Host);
    let mut tables = rig.builder().table(table).cache_bytes(4 * 4).optimizer(Sgd::new(1.0)).build()?;
    let untouched = tables.read_rows("t", [7, HIGH + 7])?;
    assert_ne!(untouched[0], untouched[1]);
    tables.write_rows("t", ids, &[10.0, 20.0, 30.0, 40.0, 50.0, 60.0])?;
    for (ids, before) in [
        (&ids[..1], &[10.0][..]),
        (&ids[1..2], &[20.0]),
        (&ids, &[9.0, 19.0, 30.0, 40.0, 50.0, 60.0]),
        (&ids, &[8.0, 18.0, 29.0, 39.0, 49.0, 59.0]),
    ] {
        assert_eq!(train(rig, &mut tables, &rig.singles(ids.iter().copied())?)?.read()?, before);
    }
    tables.flush()?;
    assert_eq!(internals::read_home(&mut tables, "t", ids)?, [7.0, 17.0, 28.0, 38.0, 48.0, 58.0]);
    assert_eq!(tables.read_rows("t", [7, HIGH + 7])?, untouched);
    Ok(())
}
