//! Writes tables as a checkpoint or as a store. Either replaces an earlier one only once it is whole.

use std::path::Path;

use hotrow_backend::{
    Key, Place, Result, Slot,
    records::{ADMITTED_KEY, Move},
};
use hotrow_store::{
    Contents,
    checkpoint::{Sequence, Sink, Writer},
    disk::{DiskGroup, DiskSettings, DiskStore, Shelf, StoredKey},
};

use crate::{merge::Merged, meter::Meter};

/// Returns the bytes of the file.
pub fn write_checkpoint(tables: &Merged, path: &Path) -> Result<u64> {
    let contents = tables.contents();
    let listed = (0..contents.tables.len()).map(|table| tables.listing(table)).collect::<Result<Vec<_>>>()?;
    let mut writer =
        Writer::create(path, contents, &listed, tables.position().map_or(Sequence::Starts, Sequence::Repeats))?;
    let mut meter = Meter::start("converting", writer.bytes_left());
    for (table, layout) in contents.tables.iter().enumerate() {
        if layout.is_keyed() {
            let keys = tables.keys(table)?;
            writer.append_keys(contents, table, &keys.ages, &keys.waiting)?;
        }
        tables.read(table, |ids, words| {
            meter.advance(words)?;
            writer.append(contents, table, tables.is_listed(table).then_some(ids), words)
        })?;
    }
    writer.finish()?;
    Ok(path.metadata()?.len())
}

/// Returns the bytes of the store's files.
pub fn write_store(tables: &Merged, path: &Path) -> Result<u64> {
    let is_new = !path.exists();
    fill_store(tables, path).inspect_err(|_| _ = is_new.then(|| std::fs::remove_dir_all(path)))
}

/// Each keyed table gets a pool of its own, with its keys in order.
fn fill_store(tables: &Merged, path: &Path) -> Result<u64> {
    let (contents, numbers) = (tables.contents(), 0..tables.contents().tables.len());
    let group = |table| DiskGroup {
        format: contents.format(table),
        tables: vec![(Place(0), table)],
        cached_rows: 0,
        is_resident: true,
    };
    let groups = numbers.clone().map(group).collect();
    let settings =
        DiskSettings { contents: contents.clone(), overwrite: true, flush: None, groups, tuning: <_>::default() };
    let (mut store, mut meter) = (DiskStore::open(path, settings)?, Meter::start("converting", tables.bytes()));
    let (keyed, numbered): (Vec<_>, Vec<_>) = numbers.partition(|&table| contents.tables[table].is_keyed());
    let mut rows = store.begin_replace(contents)?;
    for table in numbered {
        tables.read(table, |ids, words| {
            meter.advance(words)?;
            rows.write(&contents.tables[table].name, ids, words, !tables.is_listed(table))
        })?;
    }
    rows.finish()?;
    let mut key_clock = 0;
    for &table in &keyed {
        let keys = tables.keys(table)?;
        key_clock = keys.ages.iter().copied().chain(keys.waiting.iter().map(|key| key.age)).fold(key_clock, u64::max);
    }
    let mut waiting_places = (0..).map(Place);
    for table in keyed {
        let (keys, mut places) = (tables.keys(table)?, (0..).map(Place));
        let stored = |place, key, age, count| StoredKey { place, table, key, trained_at: key_clock - age, count };
        let admitted = keys.ids.iter().zip(keys.ages).zip(places.clone());
        let admitted = admitted.map(|((key, age), place)| stored(place, Key(key.cast_unsigned()), age, ADMITTED_KEY));
        store.put_keys(store.pool_of_group(table).map_or(Shelf::Waiting, Shelf::Keys), admitted)?;
        let waiting = keys.waiting.iter().zip(&mut waiting_places);
        store
            .put_keys(Shelf::Waiting, waiting.map(|(key, place)| stored(place, key.key, key.age, key.count as u32)))?;
        tables.read(table, |ids, words| {
            meter.advance(words)?;
            let moves =
                (0..ids.len() as u32).zip(&mut places).map(|(slot, place)| Move { place, slot: Slot(slot), tag: 0 });
            store
                .check()
                .and_then(|()| store.rows(table).scatter(&Vec::from_iter(moves), words, contents.format(table)))
        })?;
    }
    store.commit(Contents { key_clock, position: tables.position(), ..contents.clone() })?;
    Ok(store.disk_bytes())
}
