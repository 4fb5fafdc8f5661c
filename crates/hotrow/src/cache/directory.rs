//! Allocating the cache's directory, listing its rows, and emptying it.

use std::ops::Range;

use hotrow_backend::{
    Buffer, Download, Launcher, Memory, Place, Stream,
    kernel::{CopyBytes, Directory, Lasting},
    records::{COUNT_MASK, GroupTally, Miss, Overflow, Set, TableTally, Tally, VALID, move_list_bytes},
};

use super::{CachePolicy, shape::CacheShape};
use crate::{Result, home::MAP_BYTES_A_ROW, memory::Allocator, tables::Catalog};

/// Overflow entries for each hash chain. Few of them are in use at once.
const ENTRIES_A_CHAIN: usize = 4;
/// A directory is cleared this much at a time.
const ZEROS_BYTES: usize = 4 << 20;

/// The sets, the map and the counts of an empty cache.
pub fn lasting(
    allocator: &Allocator<'_>,
    catalog: &Catalog,
    shape: &CacheShape,
    policy: CachePolicy,
) -> Result<Lasting> {
    let sets = shape.sets();
    let page_sets = (allocator.info().limits.binding_bytes / size_of::<Set>()).min(sets as usize);
    let page = |first: u32| {
        let range = first..sets.min(first.saturating_add(page_sets as u32));
        let buffer = allocator.buffer("the cache's directory", range.len() * size_of::<Set>(), Memory::Device)?;
        Ok((range, buffer))
    };
    let tally_bytes = size_of::<Tally>() + shape.records.len() * size_of::<GroupTally>();
    Ok(Lasting {
        lru: policy == CachePolicy::Lru,
        pages: (0..sets).step_by(page_sets).map(page).collect::<Result<_>>()?,
        map: map_of_places(allocator, shape)?,
        tally: allocator.buffer("the cache's counters", tally_bytes, Memory::Device)?,
        tables: catalog.entries.len() as u32,
        table_tallies: allocator.holding("the cache's counters", &empty_tallies(catalog))?,
    })
}

pub fn empty_tallies(catalog: &Catalog) -> Vec<TableTally> {
    catalog
        .entries
        .iter()
        .map(|entry| TableTally { first_row: catalog.first_row(entry), ..Default::default() })
        .collect()
}

/// Waits, and returns the rows in one `part` of a range of `sets`, each with its count of uses. Nothing past the last part.
pub fn places(
    launcher: &Launcher,
    lasting: &Lasting,
    sets: Range<u32>,
    part: u32,
) -> Result<Option<Vec<(Place, u32)>>> {
    const SETS_A_PART: u32 = 1 << 11;
    let Some(first) = sets.clone().step_by(SETS_A_PART as usize).nth(part as usize) else { return Ok(None) };
    let mut places = Vec::new();
    for (paged, buffer) in &lasting.pages {
        let own = first.max(paged.start)..sets.end.min(first.saturating_add(SETS_A_PART)).min(paged.end);
        let (mut sets, offset) =
            (vec![Set::default(); own.len()], (own.start - paged.start) as usize * size_of::<Set>());
        if !own.is_empty() {
            launcher.download(&mut [Download { buffer, offset, into: bytemuck::cast_slice_mut(&mut sets) }])?;
        }
        let ways = sets.iter().flat_map(|set| set.state.into_iter().zip(set.low).zip(set.high));
        let place = |((state, low), high)| (Place(u64::from(high) << 32 | u64::from(low)), state & COUNT_MASK);
        places.extend(ways.filter(|((state, _), _)| state & VALID != 0).map(place));
    }
    Ok(Some(places))
}

/// A map in which every row has its own place.
pub fn map_of_places(allocator: &Allocator<'_>, shape: &CacheShape) -> Result<Buffer> {
    let bytes = shape.mapped_rows as usize * MAP_BYTES_A_ROW as usize;
    allocator.buffer("the map of the host tables' rows", bytes, Memory::Device)
}

/// The sizes of what a directory has beside its [`Lasting`] part.
pub struct Sizes<'a> {
    /// Each cached group's near entries.
    pub near_entries: &'a [u64],
    pub far_entries: usize,
    /// The most runs of a batch.
    pub runs: usize,
    pub victims: usize,
}

/// A directory with an empty overflow area.
pub fn around(allocator: &Allocator<'_>, lasting: &Lasting, shape: &CacheShape, sizes: Sizes<'_>) -> Result<Directory> {
    let mut groups = shape.records.clone();
    for (group, &entries) in shape.groups.iter().zip(sizes.near_entries) {
        let (record, in_arena) = (&mut groups[group.number], if group.uses_arena() { sizes.far_entries } else { 0 });
        (record.near_entries, record.end_slot) = (entries as u32, group.ways + entries as u32 + in_arena as u32);
    }
    let near_entries = groups.iter_mut().fold(0, |first_entry, group| {
        group.first_entry = first_entry;
        first_entry + group.near_entries
    });
    let entries = near_entries as usize + sizes.far_entries;
    let chains = (entries / ENTRIES_A_CHAIN).next_power_of_two();
    let allocate = |bytes| allocator.buffer("the index of the rows in flight", bytes, Memory::Device);
    Ok(Directory {
        lasting: lasting.clone(),
        group_records: allocator.holding("the cache's groups", &groups)?,
        groups: groups.into(),
        overflow_entries: entries as u32,
        near_entries,
        overflow: allocate(entries * size_of::<Overflow>())?,
        chain_count: chains as u32,
        chains: allocate(4 * chains)?,
        free: allocate(4 * entries)?,
        misses: allocate(sizes.runs * size_of::<Miss>())?,
        probes: allocate(sizes.runs * allocator.info().probe_bytes)?,
        // A binding must hold at least one move.
        loose_victims: allocate(move_list_bytes(sizes.victims.max(1)))?,
    })
}

/// Empties a directory. Its map and its tables' counts of hits and misses stay.
pub fn clear(launcher: &Launcher, directory: &Directory) -> Result<()> {
    let sets = directory.lasting.pages.iter().map(|(_, page)| page);
    let parts = Vec::from_iter(sets.chain([&directory.overflow, &directory.chains, &directory.lasting.tally]));
    let each = parts.iter().map(|buffer| buffer.bytes()).fold(0, usize::max).min(ZEROS_BYTES);
    let zeros = launcher.allocate("zeros for the cache's directory", each, Memory::Device)?;
    for to in parts {
        for to_offset in (0..to.bytes()).step_by(each) {
            let (from, to, bytes) = (zeros.clone(), to.clone(), each.min(to.bytes() - to_offset));
            launcher.run(Stream::Compute, CopyBytes { from, from_offset: 0, to, to_offset, bytes })?;
        }
    }
    Ok(())
}

#[cfg(feature = "internals")]
pub fn pins(launcher: &Launcher, directory: &Directory) -> Result<u64> {
    fn read<T: bytemuck::Pod>(launcher: &Launcher, buffer: &Buffer, count: usize) -> Result<Vec<T>> {
        let mut values = crate::heap::zeroed(count)?;
        launcher.download(&mut [Download { buffer, offset: 0, into: bytemuck::cast_slice_mut(&mut values) }])?;
        Ok(values)
    }
    let entries = read::<Overflow>(launcher, &directory.overflow, directory.overflow_entries as usize)?;
    let mut states: Vec<_> = entries.iter().map(|entry| entry.state).collect();
    for (sets, page) in &directory.lasting.pages {
        states.extend(read::<Set>(launcher, page, sets.len())?.iter().flat_map(|set| set.state));
    }
    Ok(states.into_iter().map(|state| u64::from(state / hotrow_backend::records::PIN)).sum())
}
