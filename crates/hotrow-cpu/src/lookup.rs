//! `look_up` checks a request, and pools it from the rows where they lie: a device table's in place, a host table's at
//! home, and a disk table's in a copy that the caller fetches. It uses no cache and changes nothing, so any number of
//! threads may run it at once. A small request stays on the calling thread.

use std::{cell::Cell, ops::Range};

use hotrow_backend::{
    Buffer, Format, Key, Place, Result, Slot, ensure, host,
    kernel::{Lookup, PatchIndex, Readable},
    key_map::{KeyClock, KeyMap},
    records::{BAD_ID, Fault, Feature, NONE, Progress, SKIPPED_ID},
};
use rayon::prelude::*;

use crate::{
    Context, Execute, Isa,
    check_ids::copy_offsets,
    find_keys::{BURST, Index, TASK_POSITIONS},
    patch::find_patched,
    pool::{Bags, task_count},
    rows::{RowsView, SlotsView},
    view::{IntegersView, Shared, split_off},
};

/// A request of up to this many tasks' work is done sooner by one thread than it is handed to several.
const MOST_OWN_TASKS: usize = 4;
/// The limit for a thread outside the pool. It must sleep and be woken, and a server's other threads want the cores too.
const MOST_OUTSIDERS_TASKS: usize = 32;
/// A thread keeps the lists of a request with up to this many ids and bags for its next one.
const MOST_KEPT_ITEMS: usize = 1 << 16;

/// A request in host memory, whose lengths fit its tables.
#[derive(Clone, Copy)]
pub struct HostRequest<'a> {
    /// The bags of each feature.
    pub samples: usize,
    /// The ids of all the bags, feature after feature.
    pub ids: IntegersView<'a>,
    /// Nothing for one id a bag.
    pub offsets: Option<IntegersView<'a>>,
    /// A weight for each id.
    pub weights: Option<&'a [f32]>,
}

/// Returns the packed weights of the rows at some places of a group on disk.
pub type FetchRows<'a> = &'a dyn Fn(usize, &[Place]) -> Result<Vec<u32>>;

/// A request's offsets, and the slot and the weight of each id.
#[derive(Default)]
struct Lists {
    offsets: Vec<u32>,
    slots: Vec<Slot>,
    weights: Vec<f32>,
    /// Each id's row among its group's in the patch, or [`NONE`]. It is empty if there is no patch.
    patched: Vec<u32>,
}

thread_local!(static LISTS: Cell<Option<Box<Lists>>> = const { Cell::new(None) });

/// Fills `output`, and returns the request's first fault. Bad offsets give zeros, and a bad id reads as zeros. A group with
/// rows in memory has fewer than 2^32, those of the patch included.
///
/// # Safety
/// Nothing writes the tables' keys meanwhile, or a row that the patch lacks, and the rows of host tables are up to date in their own places.
pub unsafe fn look_up(
    isa: Isa,
    tables: &Readable,
    request: HostRequest<'_>,
    (output, format): (&mut [u8], Format),
    fetch: FetchRows<'_>,
) -> Result<Option<Fault>> {
    let mut lists = LISTS.take().unwrap_or_default();
    // SAFETY: the caller rules out writers of the keys.
    let keys = tables.keys.as_deref().map(|map| unsafe { keys_of(map) }).transpose()?;
    let (bags, ids) = (request.samples * tables.sample.features.len(), request.ids.len());
    let patch = tables.patch.as_ref().map(|patch| {
        // SAFETY: a patch never changes.
        unsafe { first(&patch.cells, patch.cell_count) }.map(|cells| PatchIndex { cells, salt: patch.salt })
    });
    let fault =
        Finder { isa, tables, request, keys, patch: patch.transpose()? }.pool(&mut lists, output, format, fetch)?;
    if ids.max(bags) <= MOST_KEPT_ITEMS {
        LISTS.set(Some(lists));
    }
    Ok(fault.map(|fault| {
        let feature = (fault.bag as usize / request.samples.max(1)).min(tables.sample.features.len() - 1) as u32;
        Fault {
            feature,
            samples: fault.bag - feature * request.samples as u32,
            bags: bags as u32,
            ids: ids as u32,
            ..fault
        }
    }))
}

/// A buffer's first values. Nothing may write them while the slice lives.
unsafe fn first<T: bytemuck::Pod>(buffer: &Buffer, count: u32) -> Result<&[T]> {
    // SAFETY: the caller rules out writers.
    Ok(unsafe { buffer.host()?.slice(0..count as usize) })
}

/// The index of keys, and its clock. Nothing may write them while the index lives.
unsafe fn keys_of(map: &KeyMap) -> Result<(Index<'_>, u64)> {
    // SAFETY: the caller rules out writers.
    unsafe {
        let index =
            Index { map, cells: first(&map.index, map.cells)?, records: first(&map.records, map.record_count())? };
        Ok((index, first::<KeyClock>(&map.clock, 1)?[0].now))
    }
}

#[derive(Clone, Copy)]
struct Finder<'a> {
    isa: Isa,
    tables: &'a Readable,
    request: HostRequest<'a>,
    keys: Option<(Index<'a>, u64)>,
    patch: Option<PatchIndex<'a>>,
}

impl Finder<'_> {
    fn pool(self, lists: &mut Lists, output: &mut [u8], format: Format, fetch: FetchRows<'_>) -> Result<Option<Fault>> {
        let (Self { isa, tables, request, .. }, Lists { offsets, slots, weights, patched }) = (self, lists);
        let (layout, features, ids) = (&*tables.layout, &tables.sample.features, request.ids.len());
        if let Some(fault) = self.copy_offsets(offsets) {
            output.fill(0);
            return Ok(Some(fault));
        }
        let widest = tables.groups.iter().map(|group| group.format().width).fold(0, u32::max);
        if layout.sequence {
            output[offsets[offsets.len() - 1] as usize * widest as usize * format.bytes()..].fill(0);
        }
        let tasks = task_count(ids + offsets.len(), widest);
        let is_shared = tasks > MOST_OWN_TASKS && (tasks > MOST_OUTSIDERS_TASKS || host::is_own_thread());
        let threads = is_shared.then(host::threads).transpose()?;

        slots.resize(ids, Slot::NONE);
        let (mut rest, positions_of) = (&mut slots[..], |feature: &Feature| self.positions_of(feature, offsets));
        let shares = features.iter().map(|feature| (feature, split_off(&mut rest, positions_of(feature).len())));
        let find_in_tasks = |(feature, slots): (&Feature, &mut [Slot])| -> usize {
            let tasks = slots.par_chunks_mut(TASK_POSITIONS).enumerate();
            let first_of = |task: usize| positions_of(feature).start + task * TASK_POSITIONS;
            tasks.map(|(task, slots)| self.find_slots(feature, first_of(task), slots)).sum()
        };
        let bad_ids: usize = match threads {
            Some(threads) => threads.install(|| Vec::from_iter(shares).into_par_iter().map(find_in_tasks).sum())?,
            None => shares.map(|(feature, slots)| self.find_slots(feature, positions_of(feature).start, slots)).sum(),
        };
        let fault = (bad_ids > 0).then(|| self.first_bad_id(offsets, bad_ids)).flatten();
        if let Some(given) = request.weights.filter(|_| bad_ids > 0) {
            given.clone_into(weights);
            self.bad_positions(offsets).for_each(|position| weights[position] = 0.0);
        }
        let weights =
            if bad_ids > 0 && request.weights.is_some() { weights } else { request.weights.unwrap_or_default() };

        patched.resize(if self.patch.is_some() { ids } else { 0 }, NONE);
        for (patch, feature) in
            self.patch.iter().flat_map(|&patch| features.iter().map(move |feature| (patch, feature)))
        {
            let positions = self.positions_of(feature, offsets);
            let (slots, rows) = (&mut slots[positions.clone()], &mut patched[positions.clone()]);
            match request.ids {
                IntegersView::Wide(ids) => find_patched(isa, tables, patch, feature, &ids[positions], slots, rows),
                IntegersView::Narrow(ids) => find_patched(isa, tables, patch, feature, &ids[positions], slots, rows),
            }
        }
        let mut fetched = self.fetch_disk_rows(offsets, slots, fetch)?;
        let fetched = Vec::from_iter(fetched.iter_mut().map(|words| (words.len(), Shared::from(&mut words[..]))));
        let rows_of = |group: usize| {
            let (format, home) = (tables.groups[group].format().without_state(), &tables.homes[group]);
            match fetched.get(group).filter(|_| self.is_on_disk(group)) {
                Some(&(count, words)) => Ok(RowsView::packed(words, 0, count / format.packed_pitch(), format)),
                None if tables.groups[group].is_cached => RowsView::through(home, Shared::of_rows),
                None => RowsView::through(&tables.groups[group].slots.main, Shared::of_rows),
            }
        };
        // A group's rows in the patch are numbered on from its own.
        for feature in features.iter().filter(|_| self.patch.is_some()) {
            let (first, positions) =
                (rows_of(feature.group as usize)?.weights.rows() as u32, self.positions_of(feature, offsets));
            for (slot, &row) in slots[positions.clone()].iter_mut().zip(&patched[positions]) {
                *slot = if row == NONE { *slot } else { Slot(first + row) };
            }
        }
        let slots_of = |group: usize| {
            let Some(patch) = &tables.patch else { return rows_of(group).map(SlotsView::from) };
            let (format, [start, end]) =
                (tables.groups[group].format(), [group, group + 1].map(|at| patch.starts[at] as usize));
            let patch =
                RowsView::packed(Shared::of_rows(&patch.rows)?, start, (end - start) / format.packed_pitch(), format);
            rows_of(group).map(|rows| SlotsView::from(rows).followed_by(patch))
        };
        let bags = Bags { layout, offsets, slots, weights, output: Shared::from(output), format, isa };
        let pool = |feature: &Feature| {
            let (group, feature) = (feature.group as usize, feature.with_samples(request.samples));
            let pool = if is_shared { Bags::pool_in_tasks } else { Bags::pool };
            slots_of(group).map(|rows| pool(&bags, &feature, tables.groups[group].format().encoding, rows))
        };
        match threads {
            Some(threads) => threads.install(|| features.par_iter().try_for_each(pool))?,
            None => features.iter().try_for_each(pool),
        }?;
        Ok(fault)
    }

    fn copy_offsets(self, own: &mut Vec<u32>) -> Option<Fault> {
        let (layout, ids) = (&self.tables.layout, self.request.ids.len());
        own.resize(self.request.samples * self.tables.sample.features.len() + 1, 0);
        match self.request.offsets {
            Some(IntegersView::Wide(given)) => copy_offsets(layout, ids, given, own),
            Some(IntegersView::Narrow(given)) => copy_offsets(layout, ids, given, own),
            None => {
                own.iter_mut().zip(0..).for_each(|(offset, position)| *offset = position);
                None
            }
        }
    }

    #[inline]
    fn positions_of(self, feature: &Feature, offsets: &[u32]) -> Range<usize> {
        let first_bag = feature.first_bag as usize * self.request.samples;
        offsets[first_bag] as usize..offsets[first_bag + self.request.samples] as usize
    }

    #[inline]
    fn is_on_disk(self, group: usize) -> bool {
        self.tables.groups[group].is_cached && self.tables.homes[group].pages.is_empty()
    }

    /// The place of a table's id 0 among the rows of its group.
    #[inline]
    fn first_place(self, feature: &Feature) -> Place {
        Place(feature.first_row - self.tables.groups[feature.group as usize].rows.start)
    }

    /// Gives each position from `first` on the low word of its row's place, or 0 for a disk table that is not keyed. Returns how many ids
    /// are bad.
    #[inline]
    fn find_slots(self, feature: &Feature, first: usize, slots: &mut [Slot]) -> usize {
        let positions = first..first + slots.len();
        match self.request.ids {
            IntegersView::Wide(ids) => self.find_slots_of(feature, &ids[positions], slots),
            IntegersView::Narrow(ids) => self.find_slots_of(feature, &ids[positions], slots),
        }
    }

    #[inline]
    fn find_slots_of<T: Copy + Into<i64>>(self, feature: &Feature, ids: &[T], slots: &mut [Slot]) -> usize {
        let key_of = |&id: &T| Key(id.into().cast_unsigned());
        if let Some((index, now)) = self.keys.filter(|_| feature.is_keyed()) {
            let table = feature.first_row.0 as usize;
            for (ids, slots) in ids.chunks(BURST).zip(slots.chunks_mut(BURST)) {
                index.prefetch(ids.iter().map(|id| (table, key_of(id))));
                for (key, slot) in ids.iter().map(key_of).zip(slots) {
                    let record = index.admitted(table, key, now).filter(|_| self.tables.padding_key != Some(key));
                    *slot = record.map_or(Slot::NONE, |record| Slot(record - index.map.tables[table].first_record));
                }
            }
            return 0;
        }
        let mask = if self.is_on_disk(feature.group as usize) { 0 } else { u32::MAX };
        let (first, rows, mut count) = (self.first_place(feature).0 as u32, feature.rows, 0);
        self.isa.run(
            #[inline(always)]
            || {
                let mut bad = 0;
                for (slot, Key(id)) in slots.iter_mut().zip(ids.iter().map(key_of)) {
                    *slot = if id < rows { Slot(first.wrapping_add(id as u32) & mask) } else { Slot::NONE };
                    bad += usize::from(id >= rows);
                }
                count = bad;
            },
        );
        count
    }

    fn bad_positions(self, offsets: &[u32]) -> impl Iterator<Item = usize> {
        let numbered = self.tables.sample.features.iter().filter(|feature| !feature.is_keyed());
        numbered.flat_map(move |feature| {
            let is_bad = move |&position: &usize| self.request.ids.get(position).cast_unsigned() >= feature.rows;
            self.positions_of(feature, offsets).filter(is_bad)
        })
    }

    fn first_bad_id(self, offsets: &[u32], count: usize) -> Option<Fault> {
        let position = self.bad_positions(offsets).next()?;
        let bag = offsets.partition_point(|&offset| offset as usize <= position) as u32 - 1;
        let (kind, skipped) = if self.tables.layout.skips_bad_ids { (SKIPPED_ID, count as u32) } else { (BAD_ID, 0) };
        let value = self.request.ids.get(position).cast_unsigned();
        Some(Fault { kind, position: position as u32, bag, value, skipped, ..Fault::default() })
    }

    /// Returns a copy of each group's rows that are on disk, and makes their positions' slots point into it. The list is
    /// empty if no table is on disk.
    #[inline]
    fn fetch_disk_rows(self, offsets: &[u32], slots: &mut [Slot], fetch: FetchRows<'_>) -> Result<Vec<Vec<u32>>> {
        let (groups, grouped) = (&self.tables.groups, &self.tables.sample.grouped);
        if !(0..groups.len()).any(|group| self.is_on_disk(group)) {
            return Ok(Vec::new());
        }
        let fetch_group = |group: usize| {
            if !self.is_on_disk(group) {
                return Ok(Vec::new());
            }
            let mut wanted = Vec::new();
            for feature in &grouped[groups[group].features.clone()] {
                let place_at = |position: usize| match feature.is_keyed() {
                    true => Place(slots[position].0.into()),
                    false => self.first_place(feature) + self.request.ids.get(position).cast_unsigned(),
                };
                let positions = self.positions_of(feature, offsets).filter(|&position| slots[position] != Slot::NONE);
                wanted.extend(positions.map(|position| (place_at(position), position)));
            }
            wanted.sort_unstable();
            let mut places = Vec::new();
            for uses in wanted.chunk_by(|one, next| one.0 == next.0) {
                uses.iter().for_each(|&(_, position)| slots[position] = Slot(places.len() as u32));
                places.push(uses[0].0);
            }
            fetch(group, &places)
        };
        (0..groups.len()).map(fetch_group).collect()
    }
}

impl Execute for Lookup {
    fn execute(&self, Context { buffers, isa, .. }: Context<'_>) -> Result<()> {
        ensure!(self.tables.directory.is_none(), Device, "the CPU has no cache to look in");
        let request = HostRequest {
            samples: self.samples,
            ids: buffers.integers(&self.ids, self.id_count)?,
            offsets: self.offsets.as_ref().map(|offsets| buffers.integers(offsets, self.bags() + 1)).transpose()?,
            weights: self.weights.as_ref().map(|weights| buffers.read(weights, 0..self.id_count)).transpose()?,
        };
        let output = buffers.write::<u8>(&self.output, 0..self.elements() * self.format.bytes())?;
        let no_disk = |_, _: &[Place]| Err(hotrow_backend::error!(Device, "a kernel cannot reach a disk"));
        // SAFETY: this is the kernel's turn on the compute stream, which alone writes device tables and keys.
        let fault = unsafe { look_up(isa, &self.tables, request, (output, self.format), &no_disk) }?;
        let Some(fault) = fault else { return Ok(()) };
        buffers.only::<Progress>(&self.tables.layout.progress)?.skipped_ids += u64::from(fault.skipped);
        buffers.report(&self.report, fault)
    }
}
