//! Host memory and host threads, as every backend and the store use them.

mod loans;
mod room;
mod threads;

use std::ops::Range;

use bytemuck::Pod;
use memmap2::{MmapOptions, MmapRaw};
use rayon::prelude::*;

pub use self::{
    loans::{InPlaceView, Loans},
    room::{check_fits, check_promised, check_spare, free_bytes},
    threads::{Threads, can_run_alone, is_own_thread, run_alone, share, threads},
};
use crate::{Result, error};

/// The size of a cache line.
pub const LINE_BYTES: usize = 64;

/// Prefetches the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch_line(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Prefetches all the cache lines of `bytes` at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch(address: *const u8, bytes: usize) {
    prefetch_lines(address, bytes.div_ceil(LINE_BYTES), bytes);
}

/// Prefetches `bytes` at `address`. `lines` follows from `bytes`, and is passed so that it can be a constant.
#[inline(always)]
fn prefetch_lines(address: *const u8, lines: usize, bytes: usize) {
    (0..lines).for_each(|line| prefetch_line(address.wrapping_add(LINE_BYTES * line)));
    // Bytes that start within a line may reach into one more.
    prefetch_line(address.wrapping_add(bytes.saturating_sub(1)));
}

/// [`prefetch`] for many addresses, unrolled for the usual sizes.
#[inline(always)]
pub fn prefetch_each(addresses: impl Iterator<Item = *const u8>, bytes: usize) {
    match bytes.div_ceil(LINE_BYTES) {
        1 => addresses.for_each(|address| prefetch_lines(address, 1, bytes)),
        2 => addresses.for_each(|address| prefetch_lines(address, 2, bytes)),
        4 => addresses.for_each(|address| prefetch_lines(address, 4, bytes)),
        8 => addresses.for_each(|address| prefetch_lines(address, 8, bytes)),
        lines => addresses.for_each(|address| prefetch_lines(address, lines, bytes)),
    }
}

/// Memory that threads and devices share. Only streams and events keep their accesses apart, so borrowing
/// from a shared one is unsafe.
pub struct HostMemory {
    address: *mut u8,
    bytes: usize,
    /// The mapping, unless the memory is adopted from a caller.
    map: Option<MmapRaw>,
}

// SAFETY: the memory is tied to no thread, and any thread may unmap it.
unsafe impl Send for HostMemory {}
// SAFETY: through a shared reference only unsafe methods reach the memory, and their callers rule out races.
unsafe impl Sync for HostMemory {}

impl HostMemory {
    /// Allocates at least one byte, zeroed and page-aligned. On Linux a forked child does not inherit it.
    pub fn new(bytes: usize) -> Result<Self> {
        check_fits(bytes)?;
        let map = MmapOptions::new().len(bytes.max(1)).map_anon();
        let map = map.map_err(|error| error!(OutOfMemory, "{bytes} bytes of host memory: {error}"))?;
        // Only a hint: random rows miss the TLB less in huge pages.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        // After a fork, each page that training writes would be copied for a child that cannot use it. Before Linux 5.9
        // the parent could even be moved off the pages that its device has pinned.
        #[cfg(target_os = "linux")]
        if let Err(error) = map.advise(memmap2::Advice::DontFork) {
            tracing::warn!("a forked child will inherit {bytes} bytes of hotrow's memory: {error}");
        }
        let map = MmapRaw::from(map);
        room::note_mapped(map.as_ptr(), map.len());
        Ok(Self { address: map.as_mut_ptr(), bytes: map.len(), map: Some(map) })
    }

    /// Wraps a caller's own memory.
    ///
    /// # Safety
    /// `address` is a multiple of 16, and the range stays allocated until the work on it has run. Until then the caller
    /// writes none of it, and reads none that the work writes.
    pub unsafe fn adopted(address: *mut u8, bytes: usize) -> Self {
        Self { address, bytes, map: None }
    }

    /// Faults in new memory on all threads, since a driver that pins it would use only one.
    pub fn prepare_for_pinning(&mut self) -> Result<()> {
        let pages = self.as_mut_bytes().par_chunks_mut(4096).with_min_len(512);
        threads()?.install(|| pages.for_each(|page| *std::hint::black_box(&mut page[0]) = 0))
    }

    /// All of the bytes. Panics if they are adopted, since their owner may be using them.
    pub fn as_mut_bytes(&mut self) -> &mut [u8] {
        assert!(self.map.is_some(), "adopted memory cannot be borrowed exclusively");
        // SAFETY: the mapping belongs to `self` alone, and `self` is borrowed exclusively.
        unsafe { self.slice_mut(0..self.bytes) }
    }

    /// The first byte.
    pub fn address(&self) -> *mut u8 {
        self.address
    }

    /// The size in bytes.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Elements `range`, reading the memory as an array of `T`.
    ///
    /// # Safety
    /// Nothing may write that range while the slice lives.
    #[inline(always)]
    pub unsafe fn slice<T: Pod>(&self, range: Range<usize>) -> &[T] {
        // SAFETY: `start_of` checks the bounds, any bits are a `T`, and the caller rules out writers.
        unsafe { std::slice::from_raw_parts(self.start_of(&range), range.end - range.start) }
    }

    /// Elements `range`, to write.
    ///
    /// # Safety
    /// Nothing else may touch that range while the slice lives.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "threads write disjoint ranges of one allocation")]
    pub unsafe fn slice_mut<T: Pod>(&self, range: Range<usize>) -> &mut [T] {
        // SAFETY: `start_of` checks the bounds, any bits are a `T`, and the caller rules out other users.
        unsafe { std::slice::from_raw_parts_mut(self.start_of(&range), range.end - range.start) }
    }

    #[inline(always)]
    fn start_of<T>(&self, range: &Range<usize>) -> *mut T {
        const { assert!(align_of::<T>() <= 16, "adopted memory is aligned to only 16 bytes") };
        assert!(range.start <= range.end && range.end <= self.bytes() / size_of::<T>(), "outside the allocation");
        self.address().cast::<T>().wrapping_add(range.start)
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        self.map.iter().for_each(|map| room::note_unmapped(map.as_ptr(), map.len()));
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_fork_does_not_get_hotrows_memory() {
    let is_left_out = |memory: &HostMemory| {
        let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let holds_it = |line: &str| {
            let bounds = line.split(['-', ' ']).take(2).map_while(|bound| usize::from_str_radix(bound, 16).ok());
            matches!(bounds.collect::<Vec<_>>()[..], [start, end] if (start..end).contains(&memory.address().addr()))
        };
        let flags = maps.lines().skip_while(|line| !holds_it(line)).find(|line| line.starts_with("VmFlags:"));
        flags.unwrap().split(' ').any(|flag| flag == "dc")
    };
    assert!(is_left_out(&HostMemory::new(1 << 20).unwrap()));
    let mut own = [0_u128; 1];
    // SAFETY: the array is aligned, and outlives the wrapper, through which nothing is read or written.
    assert!(!is_left_out(&unsafe { HostMemory::adopted(own.as_mut_ptr().cast(), 16) }));
}
