//! Filling a new version's caches with the rows that the old version's have, before any request sees it.

use std::collections::HashMap;

use hotrow_backend::{Key, Place};
use parking_lot::Mutex;

use crate::{BackendKind, Result, Tables};

/// A row is planned once for each of these that its count of uses reaches, so that hot rows still outrank newcomers.
const USES_OF_ROUNDS: [u32; 4] = [0, 2, 4, 8];
/// The rows of one plan, or of one read from disk. Requests that take turns on the device wait for no more.
const ROWS_AT_ONCE: usize = 1 << 14;

/// The ids of each table that a cache has, with their counts of uses.
pub type Hot = HashMap<String, Vec<(Key, u32)>>;

/// Fills the caches of `newer` from those of `older`, whose lock it holds only briefly.
pub fn warm(newer: &mut Tables, older: &Mutex<Tables>) -> Result<()> {
    let is_on_cpu = newer.pipeline.device().backend() == BackendKind::Cpu;
    for (table, ids) in hot_ids(older, is_on_cpu)? {
        let catalog = newer.pipeline.catalog().clone();
        let Ok(entry) = catalog.entry(&table) else { continue };
        let is_cached = if is_on_cpu { entry.is_on_disk() } else { newer.pipeline.is_cached(entry.group) };
        let ids = ids.into_iter().filter(|(id, _)| is_cached && (entry.table.is_keyed() || id.0 < entry.table.rows));
        for ids in Vec::from_iter(ids).chunks(ROWS_AT_ONCE) {
            newer.long_calls.check_interrupt()?;
            let places = newer.io().places_of(&table, &Vec::from_iter(ids.iter().map(|&(id, _)| id)))?;
            let used =
                Vec::from_iter(places.into_iter().zip(ids).filter_map(|(place, &(_, uses))| Some((place?, uses))));
            for least in &USES_OF_ROUNDS[..if is_on_cpu { 1 } else { USES_OF_ROUNDS.len() }] {
                let places = used.iter().filter(|(_, uses)| uses >= least).map(|&(place, _)| place);
                match newer.pipeline.store().filter(|_| is_on_cpu) {
                    // A row that cannot be read fails only its own requests.
                    Some(store) => _ = store.rows(entry.group).serve(&Vec::from_iter(places)),
                    None => newer
                        .pipeline
                        .plan_rows(places.map(|place| catalog.groups[entry.group].rows.start + place.0))?,
                }
            }
        }
    }
    newer.pipeline.restart_cache_stats()
}

/// The rows of the device's cache, or on the CPU those of the L2 cache.
pub fn hot_ids(tables: &Mutex<Tables>, is_on_cpu: bool) -> Result<Hot> {
    let (catalog, mut hot) = (tables.lock().catalog.clone(), Hot::new());
    for (group, shape) in catalog.groups.iter().enumerate() {
        let mut places: Vec<(Place, u32)> = Vec::new();
        let on_disk =
            tables.lock().pipeline.store().filter(|_| catalog.is_on_disk(group)).map(|store| store.rows(group));
        match on_disk {
            Some(rows) if is_on_cpu => places.extend(rows.cached()?.into_iter().map(|place| (place, 0))),
            None if is_on_cpu => {}
            Some(_) | None => {
                for part in 0.. {
                    let Some(cached) = tables.lock().pipeline.cached_places(group, part)? else { break };
                    places.extend(cached);
                }
            }
        }
        places.sort_unstable();
        for places in places.chunks(ROWS_AT_ONCE) {
            let ids = tables.lock().io().ids_at(group, &Vec::from_iter(places.iter().map(|&(place, _)| place)))?;
            for (found, &(_, uses)) in ids.into_iter().zip(places) {
                let Some((table, id)) = found.filter(|(table, _)| shape.tables.contains(table)) else { continue };
                let name = &catalog.entries[table].table.name;
                match hot.get_mut(name) {
                    Some(ids) => ids.push((id, uses)),
                    None => _ = hot.insert(name.clone(), vec![(id, uses)]),
                }
            }
        }
    }
    Ok(hot)
}
