//! The part of the cache whose size follows the batches: the overflow area, the lists of moves and the staging buffers.
//! It has room for the worst case of a [`Room`], and is replaced whole when the batches outgrow it, or shrink.

use std::{collections::VecDeque, sync::Arc};

use hotrow_backend::{
    Encoding, Event, HostAccess, Limits, Memory, RowFormat, RowOrder, Rows, Slots,
    kernel::{Directory, MoveList, Route},
    records::{Move, Overflow, WAYS, move_list_bytes},
};

use super::{Fixed, GroupRows, directory, near::Needs, shape::CacheShape, staging::StagingBuffers};
use crate::{MemoryUse, Result, home::Path, memory::Allocator, pipeline::Room};

/// A flush lists at least this many bytes of rows at a time, however small the batches are.
const LEAST_FLUSH_BYTES: usize = 4 << 20;
/// This and the most ways together keep slots within 32 bits.
const MOST_OVERFLOW_ENTRIES: usize = 1 << 30;

/// The most overflow entries that a device can have.
pub fn most_entries(limits: Limits) -> usize {
    (limits.binding_bytes / size_of::<Overflow>()).min(MOST_OVERFLOW_ENTRIES)
}

/// The sorted moves of one plan. Their capacities are those of that plan.
pub struct Lists {
    pub misses: MoveList,
    pub victims: MoveList,
    /// The end of the work outside the plan stream that reads them. The next plan to take them waits for it.
    pub read_until: Option<Event>,
}

pub struct Area {
    pub room: Room,
    /// What its near entries were sized for.
    pub(super) needs: Needs,
    pub directory: Arc<Directory>,
    /// Each cached group's slots.
    pub slots: Vec<Slots>,
    /// The groups whose rows kernels move to and from their home.
    pub direct_routes: Arc<[Route]>,
    /// The groups whose rows workers move.
    pub staged_routes: Arc<[Route]>,
    /// Plans take these in turn. The first are the last plan's.
    pub lists: VecDeque<Lists>,
    /// The most victims that a list can hold.
    pub victim_room: usize,
    pub incoming: StagingBuffers,
    pub outgoing: StagingBuffers,
    pub used: MemoryUse,
}

impl Area {
    /// An empty area, with up to so many `near_entries` for each cached group.
    pub(super) fn new(
        allocator: &Allocator<'_>,
        fixed: &Fixed,
        room: Room,
        mut near_entries: Vec<u64>,
        needs: Needs,
    ) -> Result<Self> {
        let (shape, limits) = (&fixed.shape, allocator.info().limits);
        let far_entries = share_entries(shape, most_entries(limits), room.held_ids, &mut near_entries);
        let listable = limits.binding_room(size_of::<Move>());
        let runs = room.ids.min(listable);
        let widest = shape.groups.iter().map(|group| group.format.bytes()).fold(1, usize::max);
        let for_flush = (LEAST_FLUSH_BYTES / widest).max(WAYS as usize);
        let victims_of = |bounds: super::shape::Bounds| {
            let victims = bounds.most_victims(room.ids, room.ids).max(for_flush.min(bounds.rows));
            if shape.trains { victims.min(listable) } else { 0 }
        };
        let victim_room = victims_of(shape.all);

        let sizes = directory::Sizes { near_entries: &near_entries, far_entries, runs, victims: victim_room };
        let directory = directory::around(allocator, &fixed.lasting, shape, sizes)?;
        let (arena, mut slots) = (allocate_arena(allocator, shape, far_entries)?, Vec::new());
        let (mut direct_routes, mut staged_routes) = (Vec::new(), Vec::new());
        for ((group, GroupRows { ways, home }), entries) in shape.groups.iter().zip(&fixed.rows).zip(near_entries) {
            let what = format!("the rows in flight of {}", group.name);
            let near = allocator.rows(&what, entries, group.format, RowOrder::Planar, Memory::Device)?;
            let in_arena = if group.uses_arena() {
                Rows { format: group.format, ..arena.clone() }
            } else {
                Rows::none(group.format)
            };
            let (record, movable) = (&shape.records[group.number], Slots { main: ways.clone(), near, far: in_arena });
            slots.push(if group.spills_home {
                Slots { far: home.clone(), ..movable.clone() }
            } else {
                movable.clone()
            });
            let route = Route {
                buckets: record.first_bucket..record.first_bucket + group.rows.div_ceil(1 << record.bucket_bits) as u32,
                bucket_bits: record.bucket_bits,
                slots: movable,
                home: home.clone(),
                swaps: group.path == Path::Swapping,
            };
            if group.path == Path::Staged { &mut staged_routes } else { &mut direct_routes }.push(route);
        }

        let list = |room: usize| -> Result<_> {
            let allocate = |bytes| allocator.buffer("a list of rows on the move", bytes, Memory::Device);
            let (buffer, ends) = (allocate(move_list_bytes(room.max(1)))?, allocate(4 * shape.buckets as usize)?);
            Ok(MoveList { buffer, capacity: 0, buckets: shape.buckets, ends })
        };
        let lists =
            |_| Ok(Lists { misses: list(shape.all.most_misses(runs))?, victims: list(victim_room)?, read_until: None });
        // With two sets, one plan is made while the rows of the last are on the move. That needs streams that may
        // overlap, and a disk is too slow to gain by it.
        let sets = if allocator.info().host_access != HostAccess::None && !fixed.has_disk { 2 } else { 1 };
        Ok(Self {
            lists: (0..sets).map(lists).collect::<Result<_>>()?,
            incoming: StagingBuffers::new(allocator, &staged_routes, shape.staged.most_misses(runs), sets)?,
            outgoing: StagingBuffers::new(allocator, &staged_routes, victims_of(shape.staged), sets)?,
            room,
            needs,
            directory: Arc::new(directory),
            slots,
            direct_routes: direct_routes.into(),
            staged_routes: staged_routes.into(),
            victim_room,
            used: allocator.used(),
        })
    }
}

/// Returns how many far entries it takes for any `held_ids` to have an entry each, and lowers `near_entries` until all
/// the entries together are at most `most`.
fn share_entries(shape: &CacheShape, most: usize, held_ids: usize, near_entries: &mut [u64]) -> usize {
    let held = shape.all.displaceable(held_ids).min(most) as u64;
    // The ids may all be of one group, so only the smallest share of near entries is sure to be of use.
    let beyond_smallest = shape.groups.iter().filter(|group| group.displaceable_rows() > 0).skip(1).count() as u64;
    let each = (most as u64 - held).checked_div(beyond_smallest).unwrap_or(held).min(held);
    let (mut smallest, mut without_near) = (held, 0);
    for (group, entries) in shape.groups.iter().zip(near_entries) {
        *entries = each.min(*entries).min(group.displaceable_rows());
        smallest = if group.displaceable_rows() > 0 { smallest.min(*entries) } else { smallest };
        without_near += group.displaceable_rows() - *entries;
    }
    (held - smallest).min(without_near) as usize
}

/// Host memory for the far entries of the groups that are not used at home. Each entry has room for the widest row.
fn allocate_arena(allocator: &Allocator<'_>, shape: &CacheShape, far_entries: usize) -> Result<Rows> {
    let formats = Vec::from_iter(shape.groups.iter().filter(|group| group.uses_arena()).map(|group| group.format));
    // Rows whose words are a multiple of 2 or of 4 are loaded so many at a time, and must stay aligned for that.
    let pitch = |words: fn(RowFormat) -> u32| {
        let alignment =
            formats.iter().map(|&format| 1 << words(format).max(1).trailing_zeros().min(2)).fold(1, u32::max);
        formats.iter().copied().map(words).fold(0, u32::max).next_multiple_of(alignment)
    };
    let cell = RowFormat {
        encoding: Encoding::F32,
        width: pitch(RowFormat::words).max(1),
        state: pitch(|format| format.state),
    };
    let count = if formats.is_empty() { 0 } else { far_entries as u64 };
    allocator.rows("the rows in flight", count, cell, RowOrder::Planar, Memory::HostVisible)
}
