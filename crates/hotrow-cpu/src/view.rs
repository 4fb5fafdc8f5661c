//! Buffers as kernels see them. All of this crate's access to shared memory is here.
//!
//! Bounds are checked. What is not checked is the rule that a GPU kernel also lives by: streams and events keep two
//! kernels off the same elements, and within a kernel each task writes only its own.

use std::{marker::PhantomData, ops::Range};

use bytemuck::Pod;
use hotrow_backend::{
    Buffer, Result, Rows, Slots,
    host::{self, HostMemory},
    kernel::{BatchIndex, Integers, MoveList, Report},
    records::{Fault, Move, SOUND},
};

/// A buffer as an array of `T`.
#[derive(Clone, Copy)]
pub struct View<'a, T> {
    start: *mut T,
    len: usize,
    memory: PhantomData<&'a HostMemory>,
}

// SAFETY: a view is a reference to `HostMemory`, which threads share under the module's rule.
unsafe impl<T: Pod> Send for View<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Pod> Sync for View<'_, T> {}

impl<'a, T: Pod> View<'a, T> {
    pub fn of(buffer: &'a Buffer) -> Result<Self> {
        Ok(Self { start: buffer.host()?.address().cast(), len: buffer.bytes() / size_of::<T>(), memory: PhantomData })
    }

    fn empty() -> Self {
        Self { start: std::ptr::dangling_mut(), len: 0, memory: PhantomData }
    }

    #[inline(always)]
    fn start_of(self, range: &Range<usize>) -> *mut T {
        assert!(range.start <= range.end && range.end <= self.len, "outside the buffer");
        self.start.wrapping_add(range.start)
    }

    /// The elements from `first` on.
    pub fn skip(self, first: usize) -> Self {
        Self { start: self.start_of(&(first..self.len)), len: self.len - first, ..self }
    }

    #[inline(always)]
    pub fn slice(self, range: Range<usize>) -> &'a [T] {
        // SAFETY: the range is inside page-aligned memory, any bits are a `T`, and by the module's rule none writes it.
        unsafe { std::slice::from_raw_parts(self.start_of(&range), range.end - range.start) }
    }

    #[inline(always)]
    pub fn slice_mut(self, range: Range<usize>) -> &'a mut [T] {
        // SAFETY: as for `slice`; by the module's rule nothing else touches the range.
        unsafe { std::slice::from_raw_parts_mut(self.start_of(&range), range.end - range.start) }
    }

    #[inline(always)]
    pub fn get(self, index: usize) -> T {
        self.slice(index..index + 1)[0]
    }

    #[inline(always)]
    pub fn at(self, index: usize) -> &'a mut T {
        &mut self.slice_mut(index..index + 1)[0]
    }

    /// Asks for `count` elements from `first`, which need not be in bounds.
    #[inline(always)]
    pub fn prefetch(self, first: usize, count: usize) {
        host::prefetch(self.start.wrapping_add(first).cast(), count * size_of::<T>());
    }
}

/// The first `count` elements of a buffer.
pub fn read<T: Pod>(buffer: &Buffer, count: usize) -> Result<&[T]> {
    Ok(View::of(buffer)?.slice(0..count))
}

/// The first `count` elements of a buffer, to write.
pub fn write<T: Pod>(buffer: &Buffer, count: usize) -> Result<&mut [T]> {
    Ok(View::of(buffer)?.slice_mut(0..count))
}

/// The one `T` that a buffer holds.
pub fn only<T: Pod>(buffer: &Buffer) -> Result<&mut T> {
    Ok(View::of(buffer)?.at(0))
}

/// A caller's ids, offsets or lengths.
#[derive(Clone, Copy)]
pub enum IntegersView<'a> {
    Narrow(&'a [i32]),
    Wide(&'a [i64]),
}

impl<'a> IntegersView<'a> {
    pub fn of(Integers { buffer, wide }: &'a Integers, count: usize) -> Result<Self> {
        if *wide { read(buffer, count).map(Self::Wide) } else { read(buffer, count).map(Self::Narrow) }
    }

    pub fn len(self) -> usize {
        match self {
            Self::Narrow(values) => values.len(),
            Self::Wide(values) => values.len(),
        }
    }

    #[inline(always)]
    pub fn get(self, index: usize) -> i64 {
        match self {
            Self::Narrow(values) => values[index].into(),
            Self::Wide(values) => values[index],
        }
    }
}

/// Makes `found` the device's fault, unless it has one.
pub fn report(report: &Report, found: Fault) -> Result<()> {
    let fault = only::<Fault>(&report.fault)?;
    if fault.kind == SOUND {
        *fault = Fault { batch: report.batch, source: report.source, ..found };
    }
    Ok(())
}

/// A batch's per-sample weights; none if it has none.
pub fn weights(index: &BatchIndex) -> Result<&[f32]> {
    let start = index.weights_start() as usize;
    Ok(View::of(&index.slots)?.slice(start..2 * start))
}

/// A list's live moves.
pub fn listed(list: &MoveList) -> Result<&mut [Move]> {
    Ok(View::of(&list.buffer)?.slice_mut(1..1 + View::<u32>::of(&list.buffer)?.get(0) as usize))
}

/// A list being filled.
pub struct GrowingList<'a> {
    count: &'a mut u32,
    moves: &'a mut [Move],
}

impl<'a> GrowingList<'a> {
    /// Empties `list`.
    pub fn start(list: &'a MoveList) -> Result<Self> {
        let count = only(&list.buffer)?;
        *count = 0;
        Ok(Self { count, moves: View::of(&list.buffer)?.slice_mut(1..1 + list.capacity) })
    }

    pub fn push(&mut self, row: u64, slot: u32, run: u32) {
        self.moves[*self.count as usize] = Move { row, slot, run };
        *self.count += 1;
    }

    pub fn moves(&mut self) -> &mut [Move] {
        &mut self.moves[..*self.count as usize]
    }
}

/// Rows, which on this backend never take more than one page.
#[derive(Clone, Copy)]
pub struct RowsView<'a> {
    words: View<'a, u32>,
    rows: usize,
    weight_words: usize,
    state_words: usize,
    pitch: usize,
    state_start: usize,
    state_pitch: usize,
}

impl<'a> RowsView<'a> {
    pub fn of(rows: &'a Rows) -> Result<Self> {
        let (weight_words, state_words) = (rows.format.words() as usize, rows.format.state as usize);
        let none =
            Self { words: View::empty(), rows: 0, weight_words, state_words, pitch: 0, state_start: 0, state_pitch: 0 };
        let Some(page) = rows.pages.first() else { return Ok(none) };
        let (pitch, state_start, state_pitch) = (page.pitch, page.state_start, page.state_pitch);
        Ok(Self { words: View::of(&page.buffer)?, rows: page.rows as usize, pitch, state_start, state_pitch, ..none })
    }

    #[inline(always)]
    pub fn weights(&self, row: usize) -> &'a [u32] {
        self.words.slice(row * self.pitch..row * self.pitch + self.weight_words)
    }

    #[inline(always)]
    pub fn weights_mut(&self, row: usize) -> &'a mut [u32] {
        self.words.slice_mut(row * self.pitch..row * self.pitch + self.weight_words)
    }

    #[inline(always)]
    pub fn state_mut(&self, row: usize) -> &'a mut [f32] {
        let first = self.state_start + row * self.state_pitch;
        bytemuck::cast_slice_mut(self.words.slice_mut(first..first + self.state_words))
    }

    #[inline(always)]
    pub fn prefetch_weights(&self, row: usize, words: Range<usize>) {
        self.words.prefetch(row * self.pitch + words.start, words.end - words.start);
    }

    #[inline(always)]
    pub fn prefetch_row(&self, row: usize) {
        self.prefetch_weights(row, 0..self.weight_words);
        self.words.prefetch(self.state_start + row * self.state_pitch, self.state_words);
    }
}

/// [`Slots`].
#[derive(Clone, Copy)]
pub struct SlotsView<'a> {
    near: RowsView<'a>,
    spill: RowsView<'a>,
}

impl<'a> SlotsView<'a> {
    pub fn of(slots: &'a Slots) -> Result<Self> {
        Ok(Self { near: RowsView::of(&slots.near)?, spill: RowsView::of(&slots.spill)? })
    }

    /// The rows that hold `slot`, and its place among them.
    #[inline(always)]
    pub fn find(&self, slot: u32) -> (&RowsView<'a>, usize) {
        let slot = slot as usize;
        if slot < self.near.rows { (&self.near, slot) } else { (&self.spill, slot - self.near.rows) }
    }
}
