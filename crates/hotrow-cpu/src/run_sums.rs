//! Sums a run's gradient: in segments from the run's own start, and then the segments in order. So the bits do not depend
//! on how the runs are shared out.

use std::ops::Range;

use hotrow_backend::{
    host,
    records::{SEGMENT, Term},
};

use crate::{
    lookahead::Lookahead,
    sum::{Addends, sum_into},
    vector::{self, LANES, Vector},
};

/// A batch's sorted terms, as scaled rows of the gradient.
#[derive(Clone, Copy)]
pub struct Terms<'a> {
    pub terms: &'a [Term],
    pub gradient: &'a [f32],
    pub width: usize,
}

impl<'a> Addends for Terms<'a> {
    type Row = &'a [f32];

    #[inline(always)]
    fn row(self, item: usize) -> Option<(Self::Row, f32)> {
        let Term { element, scale } = self.terms[item];
        Some((&self.gradient[element as usize..][..self.width], scale))
    }

    #[inline(always)]
    fn columns_of<V: Vector<N>, const N: usize>(row: Self::Row, first: usize) -> [f32; N] {
        *row[first..].first_chunk().expect("within the row")
    }
}

impl Terms<'_> {
    #[inline(never)]
    fn prefetch(&self, items: Range<usize>) {
        let rows =
            self.terms[items].iter().map(|term| self.gradient.as_ptr().wrapping_add(term.element as usize).cast());
        host::prefetch_each(rows, 4 * self.width);
    }

    #[inline(always)]
    pub fn sum_run<V: Vector<LANES>>(
        self,
        items: Range<usize>,
        lookahead: &mut Lookahead,
        sum: &mut [f32],
        partial: &mut [f32],
    ) {
        let mut start = items.start;
        while start < items.end {
            let (is_first, segment) = (start == items.start, start..items.end.min(start + SEGMENT as usize));
            if let Some(due) = lookahead.due_before(segment.end) {
                self.prefetch(due);
            }
            start = segment.end;
            sum_into::<V>(if is_first { &mut *sum } else { &mut *partial }, false, self, segment);
            if !is_first {
                vector::add_scaled_row::<V>(sum, 1.0, partial);
            }
        }
    }
}
