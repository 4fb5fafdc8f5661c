//! Asking for rows before they are needed.
//!
//! A prefetch that misses the TLB holds up the instructions behind it. So rows are asked for in bursts, by a loop short
//! enough that many of their address translations overlap.

use std::ops::Range;

/// The bytes of rows in one burst. A few must fit the first-level cache together.
const BURST_BYTES: usize = 8 << 10;
const MOST_BURST_ROWS: usize = 64;

/// A burst where each is used up before the next is asked for.
pub const BURST_ROWS: usize = 32;

/// How far ahead to ask for rows that come one at a time, after a burst has translated their addresses.
pub fn rows_ahead(row_bytes: usize) -> usize {
    (BURST_BYTES / row_bytes).clamp(1, 16)
}

/// Says when to ask for which items.
pub struct Lookahead {
    unasked: Range<usize>,
    /// How many are asked for at a time, and how far ahead.
    pub burst: usize,
}

impl Lookahead {
    /// For items that each bring `row_bytes`.
    pub fn new(items: Range<usize>, row_bytes: usize) -> Self {
        Self { unasked: items, burst: (BURST_BYTES / row_bytes).clamp(1, MOST_BURST_ROWS) }
    }

    /// The items to ask for now, if those before `end` are about to be used.
    #[inline(always)]
    pub fn due_before(&mut self, end: usize) -> Option<Range<usize>> {
        let Range { start, end: last } = self.unasked;
        (start < last.min(end + self.burst)).then(|| {
            self.unasked.start = last.min((end + self.burst).max(start + self.burst));
            start..self.unasked.start
        })
    }
}
