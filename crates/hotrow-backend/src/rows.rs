//! Arrays of rows: what a row holds, how rows are laid out, and how they are split into pages that fit a binding.

use std::{ops::Range, sync::Arc};

use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, f16};

use crate::{Buffer, Encoding, Result, records::UNFETCHED, saturate};

/// A planar page's state starts at a multiple of this, so that it can be bound apart from the weights.
const STATE_ALIGNMENT_WORDS: usize = 64;

/// What one row holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowFormat {
    /// How its weights are stored.
    pub encoding: Encoding,
    /// How many weights it has.
    pub width: u32,
    /// The 32-bit words of its optimizer state.
    pub state: u32,
}

impl RowFormat {
    /// The 32-bit words of its weights.
    pub fn words(self) -> u32 {
        self.encoding.bytes(self.width as usize).div_ceil(4) as u32
    }

    /// The bytes of weights and state.
    pub fn bytes(self) -> usize {
        4 * (self.words() + self.state) as usize
    }

    /// Words from one [`RowOrder::Packed`] row to the next. If the weights are a multiple of 16 bytes, so is
    /// this, which keeps every row aligned for 16-byte accesses.
    pub fn packed_pitch(self) -> usize {
        let words = self.bytes() / 4;
        if self.words().is_multiple_of(4) { words.next_multiple_of(4) } else { words }
    }

    /// The format of the weights alone.
    pub fn without_state(self) -> Self {
        Self { state: 0, ..self }
    }

    /// Whether a row's weights or its state are [`UNFETCHED`].
    pub fn is_unfetched(self, row: &[u32]) -> bool {
        row[0] == UNFETCHED || self.state > 0 && row[self.words() as usize] == UNFETCHED
    }

    /// Whether a row's words hold no NaN and no infinity.
    pub fn is_finite(self, row: &[u32]) -> bool {
        let (singles, halves, exponent) = self.floats();
        // A fold has no early exit, so it vectorizes.
        row[singles].iter().fold(true, |all, &bits| all & f32::from_bits(bits).is_finite())
            & cast_slice::<_, u16>(&row[halves]).iter().fold(true, |all, &bits| all & (bits & exponent != exponent))
    }

    /// Turns each NaN of a row into 0, and each infinity into the largest float of its sign.
    pub fn make_finite(self, row: &mut [u32]) {
        if self.is_finite(row) {
            return;
        }
        let (singles, halves, exponent) = self.floats();
        row[singles].iter_mut().for_each(|bits| *bits = saturate(f32::from_bits(*bits), f32::MAX).to_bits());
        for bits in cast_slice_mut::<_, u16>(&mut row[halves]).iter_mut().filter(|bits| **bits & exponent == exponent) {
            *bits = if *bits & 0x7fff == exponent { *bits - 1 } else { 0 };
        }
    }

    /// The words of a row that are `f32`, those that are pairs of 16-bit floats, and the exponent bits of such a float.
    fn floats(self) -> (Range<usize>, Range<usize>, u16) {
        let (weights, end) = (self.words() as usize, self.bytes() / 4);
        match self.encoding {
            Encoding::F32 => (0..end, 0..0, 0),
            Encoding::F16 => (weights..end, 0..weights, f16::INFINITY.to_bits()),
            Encoding::Bf16 => (weights..end, 0..weights, bf16::INFINITY.to_bits()),
            Encoding::Int8 | Encoding::Int4 => (weights..end, 0..1, f16::INFINITY.to_bits()),
        }
    }
}

/// How weights and state are laid out in a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowOrder {
    /// All weights, then all state: rows stay aligned, and a forward pass reads no state. For rows being computed on.
    Planar,
    /// Each row's state after its weights: one address translation fetches both, and random access over the link is
    /// limited by translations and not by bytes. For rows at home or in a staging buffer.
    Packed,
}

/// Consecutive rows that fit one binding. Offsets count 32-bit words.
#[derive(Clone)]
pub struct Page {
    /// The memory.
    pub buffer: Buffer,
    /// The index of its first row among the [`Rows`] that it is part of.
    pub first: u64,
    /// How many rows it holds.
    pub rows: u64,
    /// From one row's weights to the next, which may be more than they take.
    pub pitch: usize,
    /// Where the first row's state starts.
    pub state_start: usize,
    /// From one row's state to the next.
    pub state_pitch: usize,
}

/// Rows of one format. They take several pages only where [`crate::Limits::binding_bytes`] demands it.
#[derive(Clone)]
pub struct Rows {
    /// What each row holds.
    pub format: RowFormat,
    /// The pages, in order; none if there are no rows. All but the last hold as many rows as a binding can.
    pub pages: Arc<[Page]>,
}

impl Rows {
    /// No rows.
    pub fn none(format: RowFormat) -> Self {
        Self { format, pages: Arc::new([]) }
    }

    /// Lays out `count` rows in as many pages as bindings of `binding_bytes` demand. `allocate` is given a page's bytes.
    pub fn allocate(
        count: u64,
        format: RowFormat,
        order: RowOrder,
        binding_bytes: usize,
        mut allocate: impl FnMut(usize) -> Result<Buffer>,
    ) -> Result<Self> {
        let (width, state) = (format.words() as usize, format.state as usize);
        let (row_words, slack) = match order {
            RowOrder::Planar => (width + state, STATE_ALIGNMENT_WORDS),
            RowOrder::Packed => (format.packed_pitch(), 0),
        };
        // A row too wide for a binding gets a page of its own, which the launcher then refuses by name.
        let page_rows = ((binding_bytes / 4 - slack) / row_words).max(1);
        let page = |first: u64| {
            let rows = (count - first).min(page_rows as u64) as usize;
            let planar_state = (rows * width).next_multiple_of(STATE_ALIGNMENT_WORDS);
            let (pitch, state_start, state_pitch, words) = match order {
                RowOrder::Planar => (width, planar_state, state, planar_state + rows * state),
                RowOrder::Packed => (row_words, width, row_words, rows * row_words),
            };
            Ok(Page { buffer: allocate(4 * words)?, first, rows: rows as u64, pitch, state_start, state_pitch })
        };
        Ok(Self { format, pages: (0..count).step_by(page_rows).map(page).collect::<Result<_>>()? })
    }

    /// How many rows there are.
    pub fn count(&self) -> u64 {
        self.pages.last().map_or(0, |page| page.first + page.rows)
    }
}

/// One group's rows, addressed by a 32-bit slot: first those of `main`, then those of `near`, then those of `far`.
#[derive(Clone)]
pub struct Slots {
    /// A group of device tables, a cached group's ways, or a piece of rows on their way in or out.
    pub main: Rows,
    /// The group's part of the overflow area in device memory. Its pitches are those of `main`.
    pub near: Rows,
    /// Host-visible memory for the rest of the overflow area: the arena that all groups share, or the group's home.
    pub far: Rows,
}

impl Slots {
    /// How many slots there are.
    pub fn count(&self) -> u64 {
        self.main.count() + self.near.count() + self.far.count()
    }

    /// Every page, with its first slot.
    pub fn pages(&self) -> impl Iterator<Item = (u64, &Page)> {
        let parts =
            [(0, &self.main), (self.main.count(), &self.near), (self.main.count() + self.near.count(), &self.far)];
        parts.into_iter().flat_map(|(first, rows)| rows.pages.iter().map(move |page| (first + page.first, page)))
    }
}

impl From<Rows> for Slots {
    fn from(main: Rows) -> Self {
        Self { near: Rows::none(main.format), far: Rows::none(main.format), main }
    }
}
