//! The rows of device tables, caches, homes and staging buffers. Several streams use one buffer of rows at once, each
//! at rows of its own, so reaching a row is unsafe.

use hotrow_backend::{Buffer, Result, RowFormat, Rows, Slot, Slots, host};

use crate::view::{Buffers, Shared, Strided};

/// The weights and optimizer state of [`Rows`], which on this backend never take more than one page.
#[derive(Clone, Copy)]
pub struct RowsView<'a> {
    pub weights: Strided<'a, u32>,
    pub state: Strided<'a, f32>,
}

impl<'a> RowsView<'a> {
    pub fn of(buffers: &'a Buffers, rows: &'a Rows) -> Result<Self> {
        Self::through(rows, |buffer| buffers.rows(buffer))
    }

    /// `words_of` gives the words of the rows' buffer.
    #[inline]
    pub fn through(rows: &'a Rows, words_of: impl FnOnce(&'a Buffer) -> Result<Shared<'a, u32>>) -> Result<Self> {
        let (weight_words, state_words) = (rows.format.words() as usize, rows.format.state as usize);
        let Some(page) = rows.pages.first() else {
            return Ok(Self { weights: Strided::empty(weight_words), state: Strided::empty(state_words) });
        };
        let words = words_of(&page.buffer)?;
        Ok(Self {
            weights: Strided::new(words, 0, page.rows as usize, weight_words, page.pitch),
            state: Strided::new(words, page.state_start, page.rows as usize, state_words, page.state_pitch),
        })
    }

    /// Prefetches the first line of a row's weights and of its state, which translates their addresses.
    #[inline(always)]
    pub fn prefetch_start(&self, index: usize) {
        host::prefetch_line(self.weights.address(index));
        host::prefetch_line(self.state.address(index));
    }

    /// `rows` packed rows of `format`, from word `first` of a buffer.
    pub fn packed(words: Shared<'a, u32>, first: usize, rows: usize, format: RowFormat) -> Self {
        let (weight_words, pitch) = (format.words() as usize, format.packed_pitch());
        Self {
            weights: Strided::new(words, first, rows, weight_words, pitch),
            state: Strided::new(words, first + weight_words, rows, format.state as usize, pitch),
        }
    }
}

/// The rows of [`Slots`], reached by [`Slot`].
#[derive(Clone, Copy)]
pub struct SlotsView<'a> {
    main: RowsView<'a>,
    near: RowsView<'a>,
    far: RowsView<'a>,
}

impl<'a> From<RowsView<'a>> for SlotsView<'a> {
    #[inline]
    fn from(main: RowsView<'a>) -> Self {
        let none = RowsView { weights: Strided::empty(main.weights.length()), state: Strided::empty(0) };
        Self { main, near: none, far: none }
    }
}

impl<'a> SlotsView<'a> {
    pub fn of(buffers: &'a Buffers, slots: &'a Slots) -> Result<Self> {
        let view = |rows| RowsView::of(buffers, rows);
        Ok(Self { main: view(&slots.main)?, near: view(&slots.near)?, far: view(&slots.far)? })
    }

    /// Adds rows whose slots follow the main ones.
    pub fn followed_by(self, near: RowsView<'a>) -> Self {
        Self { near, ..self }
    }

    /// The rows that hold `slot`, and its index among them.
    #[inline(always)]
    pub fn find(&self, Slot(slot): Slot) -> (&RowsView<'a>, usize) {
        let Some(overflow) = (slot as usize).checked_sub(self.main.weights.rows()) else {
            return (&self.main, slot as usize);
        };
        overflow.checked_sub(self.near.weights.rows()).map_or((&self.near, overflow), |index| (&self.far, index))
    }

    /// The weights in `slot`, unless it is [`Slot::NONE`].
    ///
    /// # Safety
    /// No task or stream may write the slot's weights while the slice lives.
    #[inline(always)]
    pub unsafe fn weights(&self, slot: Slot) -> Option<&'a [u32]> {
        let (main, index) = (&self.main.weights, slot.0 as usize);
        if index < main.rows() {
            // SAFETY: the caller rules out writers of the slot.
            return Some(unsafe { main.row(index) });
        }
        std::hint::cold_path();
        if slot == Slot::NONE {
            return None;
        }
        let (rows, index) = self.find(slot);
        // SAFETY: the caller rules out writers of the slot.
        let overflowed = unsafe { rows.weights.row(index) };
        // With one length on both paths, the compiler can hoist the bounds checks out of a caller's loop over slots.
        Some(&overflowed[..main.length()])
    }

    /// Prefetches the weights in `slots`: all of their cache lines if `whole`, and otherwise the first line of each.
    #[inline(never)]
    pub fn prefetch_weights(&self, slots: &[Slot], whole: bool) {
        let (bytes, mut first) = (if whole { 4 * self.main.weights.length() } else { 1 }, 0);
        for rows in [self.main.weights, self.near.weights, self.far.weights].into_iter().filter(|rows| rows.rows() > 0)
        {
            let indices = slots.iter().map(|slot| (slot.0 as usize).wrapping_sub(first));
            host::prefetch_each(indices.filter(|&index| index < rows.rows()).map(|index| rows.address(index)), bytes);
            first += rows.rows();
        }
    }

    /// Prefetches `count` words from `first` of the weights in `slot`, which need not be in bounds.
    #[inline(always)]
    pub fn prefetch_words(&self, Slot(slot): Slot, first: usize, count: usize) {
        if (slot as usize) < self.main.weights.rows() {
            host::prefetch(self.main.weights.address(slot as usize).wrapping_add(4 * first), 4 * count);
        }
    }

    /// Prefetches the first line of each slot's weights and of its state.
    #[inline(never)]
    pub fn prefetch_starts(&self, slots: impl Iterator<Item = Slot>) {
        slots.map(|slot| self.find(slot)).for_each(|(rows, index)| rows.prefetch_start(index));
    }

    /// Prefetches a whole row, whose weights take `bytes`.
    #[inline(always)]
    pub fn prefetch_row(&self, slot: Slot, bytes: usize) {
        let (rows, index) = self.find(slot);
        host::prefetch(rows.weights.address(index), bytes);
        if rows.state.length() > 1 {
            host::prefetch(rows.state.address(index), 4 * rows.state.length());
        }
    }
}
