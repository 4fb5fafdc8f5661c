//! Buffers as kernels see them.
//!
//! A kernel borrows its buffers as slices, which [`Buffers`] checks against each other, and then splits them among its
//! tasks. Where tasks write scattered elements, so that no split can express it, they go through [`Shared`], whose
//! accessors are unsafe. Nothing here checks the order between streams: see [`crate::CpuBackend::open`].

use std::{marker::PhantomData, ops::Range};

use bytemuck::Pod;
use hotrow_backend::{
    Buffer, Result,
    host::{HostMemory, Loans},
    kernel::{BatchIndex, Integers, MoveList, Report},
    records::{Fault, SOUND, Verdict},
};
use rayon::{iter::Either, prelude::*};

/// Lends one kernel its buffers. It fails if a range that the kernel writes overlaps any other that it has borrowed.
pub struct Buffers(pub Loans);

fn memory_of<'a, T>(buffer: &'a Buffer, range: &Range<usize>) -> Result<&'a HostMemory> {
    assert!(range.end <= buffer.bytes() / size_of::<T>(), "outside the buffer");
    Ok(buffer.host()?)
}

impl Buffers {
    /// Elements `range` of a buffer.
    pub fn read<'a, T: Pod>(&'a self, buffer: &'a Buffer, range: Range<usize>) -> Result<&'a [T]> {
        self.0.read(memory_of::<T>(buffer, &range)?, range)
    }

    /// Elements `range` of a buffer, to write.
    pub fn write<'a, T: Pod>(&'a self, buffer: &'a Buffer, range: Range<usize>) -> Result<&'a mut [T]> {
        self.0.write(memory_of::<T>(buffer, &range)?, range)
    }

    /// The one `T` that a buffer holds, to write.
    pub fn only<'a, T: Pod>(&'a self, buffer: &'a Buffer) -> Result<&'a mut T> {
        Ok(&mut self.write(buffer, 0..1)?[0])
    }

    /// The words of a buffer of rows, some of which other streams may be using.
    pub fn rows<'a>(&'a self, buffer: &'a Buffer) -> Result<Shared<'a, u32>> {
        let words = self.0.reserve::<u32>(buffer.host()?, 0..buffer.bytes() / 4)?;
        Ok(Shared { start: words.cast(), len: words.len(), memory: PhantomData })
    }

    /// The first `count` of a caller's integers.
    pub fn integers<'a>(&'a self, Integers { buffer, wide }: &'a Integers, count: usize) -> Result<IntegersView<'a>> {
        Ok(match wide {
            true => IntegersView::Wide(self.read(buffer, 0..count)?),
            false => IntegersView::Narrow(self.read(buffer, 0..count)?),
        })
    }

    /// The kind of a batch's verdict: [`SOUND`], or what is wrong.
    pub fn verdict(&self, index: &BatchIndex) -> Result<u32> {
        Ok(self.read::<Verdict>(&index.verdict, 0..1)?[0].kind)
    }

    /// A batch's per-sample weights, which are empty if it is not weighted.
    pub fn weights<'a>(&'a self, index: &'a BatchIndex) -> Result<&'a [f32]> {
        self.read(&index.slots, weights_range(index))
    }

    /// Where the moves of a list lie in its buffer, after the header that counts them.
    pub fn listed(&self, list: &MoveList) -> Result<Range<usize>> {
        Ok(1..1 + self.read::<u32>(&list.buffer, 0..1)?[0] as usize)
    }

    /// Makes `found` the call's fault, unless the call has one already.
    pub fn report(&self, Report { faults, offset }: &Report, found: Fault) -> Result<()> {
        let range = *offset..offset + size_of::<Fault>();
        self.0.write_with(memory_of::<u8>(faults, &range)?, range, |bytes| {
            let fault: &mut Fault = bytemuck::from_bytes_mut(bytes);
            if fault.kind == SOUND {
                *fault = found;
            }
        })
    }
}

/// Where a batch's per-sample weights lie in [`BatchIndex::slots`].
pub fn weights_range(index: &BatchIndex) -> Range<usize> {
    index.weights_start() as usize..2 * index.weights_start() as usize
}

/// Splits the first `count` elements off `rest`.
#[inline(always)]
pub fn split_off<'a, T>(rest: &mut &'a mut [T], count: usize) -> &'a mut [T] {
    rest.split_off_mut(..count).expect("within the buffer")
}

/// Each task's share of an output that a kernel may not have been given, and that has `count` elements if it has.
pub fn optional_shares<T: Send>(
    output: Option<&mut [T]>,
    count: usize,
    share: usize,
) -> impl IndexedParallelIterator<Item = Option<&mut [T]>> {
    match output {
        Some(output) => Either::Left(output[..count].par_chunks_mut(share).map(Some)),
        None => Either::Right((0..count.div_ceil(share)).into_par_iter().map(|_| None)),
    }
}

/// A caller's ids, offsets or lengths.
#[derive(Clone, Copy)]
pub enum IntegersView<'a> {
    /// 32 bits each.
    Narrow(&'a [i32]),
    /// 64 bits each.
    Wide(&'a [i64]),
}

impl<'a> IntegersView<'a> {
    /// The integers as they lie in memory.
    pub fn bytes(self) -> &'a [u8] {
        match self {
            Self::Narrow(values) => bytemuck::cast_slice(values),
            Self::Wide(values) => bytemuck::cast_slice(values),
        }
    }

    /// How many there are.
    #[expect(clippy::len_without_is_empty, reason = "no caller needs it")]
    pub fn len(self) -> usize {
        match self {
            Self::Narrow(values) => values.len(),
            Self::Wide(values) => values.len(),
        }
    }

    /// The one at `index`.
    #[inline(always)]
    pub fn get(self, index: usize) -> i64 {
        match self {
            Self::Narrow(values) => values[index].into(),
            Self::Wide(values) => values[index],
        }
    }
}

/// An array that several threads use at once, each at elements of its own. Bounds are checked, and overlap is not.
#[derive(Clone, Copy)]
pub struct Shared<'a, T> {
    start: *mut T,
    len: usize,
    memory: PhantomData<&'a [T]>,
}

// SAFETY: elements are reached only through unsafe methods, whose callers keep threads off each other's elements.
unsafe impl<T: Send + Sync> Send for Shared<'_, T> {}
// SAFETY: a reference allows nothing that a copy does not, and a copy may be sent.
unsafe impl<T: Send + Sync> Sync for Shared<'_, T> {}

impl<'a, T> From<&'a mut [T]> for Shared<'a, T> {
    fn from(elements: &'a mut [T]) -> Self {
        Self { start: elements.as_mut_ptr(), len: elements.len(), memory: PhantomData }
    }
}

impl<'a> Shared<'a, u32> {
    /// The words of a buffer of rows, outside any kernel.
    #[inline]
    pub fn of_rows(buffer: &'a Buffer) -> Result<Self> {
        let memory = buffer.host()?;
        Ok(Self { start: memory.address().cast(), len: memory.bytes() / 4, memory: PhantomData })
    }
}

impl<'a, T> Shared<'a, T> {
    /// # Safety
    /// Nothing else may touch `range` while the slice lives.
    #[inline(always)]
    pub unsafe fn slice_mut(self, range: Range<usize>) -> &'a mut [T] {
        assert!(range.start <= range.end && range.end <= self.len, "outside the buffer");
        // SAFETY: the range is inside an array that lives for `'a`, and the caller has the range to itself.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.end - range.start) }
    }

    /// # Safety
    /// Nothing else may touch element `index` meanwhile.
    #[inline(always)]
    pub unsafe fn set(self, index: usize, value: T) {
        // SAFETY: the caller has the element to itself.
        unsafe { self.slice_mut(index..index + 1)[0] = value }
    }
}

/// Equally long rows, equally far apart, that threads and streams use at once. The bounds of all the rows are checked
/// together, so that reaching one costs a single comparison.
#[derive(Clone, Copy)]
pub struct Strided<'a, T> {
    elements: Shared<'a, T>,
    rows: usize,
    length: usize,
    pitch: usize,
}

impl<'a, T: Pod> Strided<'a, T> {
    /// `rows` rows of `length` words, from word `first` on, with `pitch` words from the start of one to the next.
    pub fn new(words: Shared<'a, u32>, first: usize, rows: usize, length: usize, pitch: usize) -> Self {
        const { assert!(size_of::<T>() == size_of::<u32>()) };
        let (first, pitch) = if length == 0 { (0, 0) } else { (first, pitch) };
        let len = rows.checked_sub(1).map_or(0, |last| last.saturating_mul(pitch).saturating_add(length));
        assert!(length <= pitch, "rows overlap");
        assert!(first.saturating_add(len) <= words.len, "outside the buffer");
        let elements = Shared { start: words.start.wrapping_add(first).cast(), len, memory: PhantomData };
        Self { elements, rows, length, pitch }
    }

    /// No rows, each of `length` words.
    pub fn empty(length: usize) -> Self {
        Self { elements: Shared::from(&mut [][..]), rows: 0, length, pitch: 0 }
    }

    #[inline(always)]
    pub fn rows(&self) -> usize {
        self.rows
    }

    #[inline(always)]
    pub fn length(&self) -> usize {
        self.length
    }

    /// A row's address, for a prefetch. The row need not be in bounds.
    #[inline(always)]
    pub fn address(&self, index: usize) -> *const u8 {
        self.elements.start.wrapping_add(index.wrapping_mul(self.pitch)).cast()
    }

    #[inline(always)]
    fn start_of(&self, index: usize) -> *mut T {
        assert!(index < self.rows, "outside the rows");
        self.address(index).cast_mut().cast()
    }

    /// # Safety
    /// No task or stream may write the row while the slice lives.
    #[inline(always)]
    pub unsafe fn row(&self, index: usize) -> &'a [T] {
        // SAFETY: `new` found every row inside the buffer, any bits are a `T`, and the caller rules out writers.
        unsafe { std::slice::from_raw_parts(self.start_of(index), self.length) }
    }

    /// # Safety
    /// Nothing else may touch the row while the slice lives.
    #[inline(always)]
    pub unsafe fn row_mut(&self, index: usize) -> &'a mut [T] {
        // SAFETY: `new` found every row inside the buffer and apart from the others, any bits are a `T`, and the caller
        // has this row to itself.
        unsafe { std::slice::from_raw_parts_mut(self.start_of(index), self.length) }
    }
}
