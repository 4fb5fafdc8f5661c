//! A borrow checker at run time, for the memory that one kernel or host job is given.
//!
//! The compiler cannot tell that two buffers are the same memory, as they are when a caller passes one tensor as both
//! an input and a result. So each slice is checked once, by address, against all that the work has borrowed before.

use std::{borrow::Cow, cell::RefCell, collections::BTreeMap, ops::Range, sync::Arc};

use bytemuck::Pod;

use super::HostMemory;
use crate::{Buffer, HostView, Result, ensure};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Shared,
    Exclusive,
    /// Reached only through raw pointers, so that loans of this kind may overlap each other.
    Raw,
}

/// Lends slices of host memory to one kernel or host job, and refuses any that would alias a mutable one.
pub struct Loans {
    /// The end and kind of each loan, by its first address. Loans that overlap are merged, so no entries
    /// overlap.
    by_start: RefCell<BTreeMap<usize, (usize, Kind)>>,
}

impl Loans {
    /// Starts with nothing lent.
    ///
    /// # Safety
    /// While a slice that it has lent lives, no other work, on the host or on a device, may write those bytes, or read
    /// them if the slice is mutable.
    pub unsafe fn new() -> Self {
        Self { by_start: RefCell::default() }
    }

    /// Elements `range` of `memory`, as an array of `T`. Fails if any of them is lent for writing.
    pub fn read<'a, T: Pod>(&'a self, memory: &'a HostMemory, range: Range<usize>) -> Result<&'a [T]> {
        let elements = self.lend(memory, range, Kind::Shared)?;
        // SAFETY: the elements are inside `memory`, and any bits are a `T`. No mutable loan overlaps them, and the
        // caller of `new` has ruled out other writers.
        Ok(unsafe { &*elements })
    }

    /// Elements `range` of `memory`, to write. Fails if any of them is lent already.
    #[expect(clippy::mut_from_ref, reason = "the loan is checked to be exclusive")]
    pub fn write<'a, T: Pod>(&'a self, memory: &'a HostMemory, range: Range<usize>) -> Result<&'a mut [T]> {
        let elements = self.lend(memory, range, Kind::Exclusive)?;
        // SAFETY: the elements are inside `memory`, and any bits are a `T`. No other loan overlaps them, and the caller
        // of `new` has ruled out other work.
        Ok(unsafe { &mut *elements })
    }

    /// Lends elements `range` of `memory` to `work` for writing, and ends the loan when it returns.
    pub fn write_with<T: Pod, R>(
        &self,
        memory: &HostMemory,
        range: Range<usize>,
        work: impl FnOnce(&mut [T]) -> R,
    ) -> Result<R> {
        let elements = self.write::<T>(memory, range)?;
        // An empty slice has no entry, and may start where another loan does.
        let start = (size_of_val(elements) > 0).then(|| elements.as_ptr().addr());
        let result = work(elements);
        if let Some(start) = start {
            self.by_start.borrow_mut().remove(&start);
        }
        Ok(result)
    }

    /// Keeps elements `range` of `memory` out of all loans of slices, and makes no reference to them. This is for
    /// memory of which other work is using some parts at the same time.
    pub fn reserve<T>(&self, memory: &HostMemory, range: Range<usize>) -> Result<*mut [T]> {
        self.lend(memory, range, Kind::Raw)
    }

    fn lend<T>(&self, memory: &HostMemory, range: Range<usize>, kind: Kind) -> Result<*mut [T]> {
        let first = memory.start_of::<T>(&range);
        let (mut start, mut end) = (first.addr(), first.addr() + range.len() * size_of::<T>());
        if start < end {
            let mut loans = self.by_start.borrow_mut();
            let overlapping = loans.range(..end).rev().take_while(|(_, (other_end, _))| *other_end > start);
            let overlapping: Vec<_> = overlapping.map(|(&other_start, &loan)| (other_start, loan)).collect();
            let can_share = overlapping.iter().all(|&(_, (_, other))| kind == other && kind != Kind::Exclusive);
            ensure!(can_share, Device, "a buffer that is written overlaps another buffer of the same call");
            for (other_start, (other_end, _)) in overlapping {
                loans.remove(&other_start);
                (start, end) = (start.min(other_start), end.max(other_end));
            }
            loans.insert(start, (end, kind));
        }
        Ok(std::ptr::slice_from_raw_parts_mut(first, range.len()))
    }
}

/// A host job's view of buffers that the host can touch in place. A range that the job has read cannot then be written.
pub struct InPlaceView {
    buffers: Vec<Arc<HostMemory>>,
    loans: Loans,
}

impl InPlaceView {
    /// Views `buffers`, and touches none of them yet.
    ///
    /// # Safety
    /// While the view is being read or written, no other work, on the host or on a device, may touch the buffers.
    pub unsafe fn new(buffers: &[Buffer]) -> Result<Self> {
        let buffers = buffers.iter().map(|buffer| buffer.host().cloned()).collect::<Result<_>>()?;
        // SAFETY: the loans are all of these buffers, which the caller keeps other work away from.
        Ok(Self { buffers, loans: unsafe { Loans::new() } })
    }
}

impl HostView for InPlaceView {
    fn read(&self, buffer: usize, words: Range<usize>) -> Result<Cow<'_, [u32]>> {
        self.loans.read(&self.buffers[buffer], words).map(Cow::Borrowed)
    }

    fn write(&self, buffer: usize, words: Range<usize>, fill: &mut dyn FnMut(&mut [u32]) -> Result<()>) -> Result<()> {
        self.loans.write_with(&self.buffers[buffer], words, fill)?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn loans() -> Loans {
        // SAFETY: each test has memory of its own, and uses one `Loans` on it at a time.
        unsafe { Loans::new() }
    }

    #[test]
    fn a_loan_is_refused_exactly_when_it_would_alias_a_mutable_one() {
        let memory = HostMemory::new(16).unwrap();
        let ranges = (0..=4).flat_map(|start| (start..=4).map(move |end| start..end));
        let requests: Vec<_> = ranges.flat_map(|range| [(range.clone(), false), (range, true)]).collect();
        let count = requests.len();
        for number in 0..count.pow(3) {
            let (loans, mut granted) = (loans(), Vec::<&(Range<usize>, bool)>::new());
            for request @ (range, writes) in [1, count, count * count].map(|digit| &requests[number / digit % count]) {
                let overlaps = |other: &Range<usize>| range.clone().any(|word| other.contains(&word));
                let aliases = granted.iter().any(|(other, other_writes)| (writes | other_writes) && overlaps(other));
                let is_lent = match writes {
                    true => loans.write::<u32>(&memory, range.clone()).is_ok(),
                    false => loans.read::<u32>(&memory, range.clone()).is_ok(),
                };
                assert_eq!(is_lent, !aliases, "{request:?} after {granted:?}");
                granted.extend(is_lent.then_some(request));
            }
        }
    }

    #[test]
    fn a_job_cannot_alias_a_buffer_that_it_was_given_twice() {
        let memory = Arc::new(HostMemory::new(16).unwrap());
        let view = InPlaceView { buffers: vec![memory.clone(), memory], loans: loans() };
        let mut fill_and_reenter = |words: &mut [u32]| {
            words.fill(7);
            view.write(1, 0..0, &mut |_| Ok(()))?;
            assert!(view.read(1, 1..2).is_err() && view.write(1, 1..2, &mut |_| Ok(())).is_err());
            Ok(())
        };
        view.write(0, 0..2, &mut fill_and_reenter).unwrap();
        let held = view.read(1, 0..3).unwrap();
        assert!(view.write(0, 2..4, &mut |_| Ok(())).is_err());
        assert_eq!(*held, [7, 7, 0]);
    }
}
