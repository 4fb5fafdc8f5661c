//! Sums of scaled rows. A row of up to 128 columns is summed in registers, in one pass over the rows, and a wider one
//! in several passes.

use std::ops::Range;

use crate::vector::{LANES, Vector};

/// The most columns that one pass over the rows sums.
const PASS: usize = 128;

/// Rows to add up.
pub trait Addends: Copy {
    type Row: Copy;

    /// An item's row and its factor, unless the item adds nothing.
    fn row(self, item: usize) -> Option<(Self::Row, f32)>;

    /// `N` columns of `row`, from column `first`.
    fn columns_of<V: Vector<N>, const N: usize>(row: Self::Row, first: usize) -> [f32; N];

    /// May prefetch `count` columns from `first` of a later item's row.
    #[inline(always)]
    fn prefetch_after(self, _item: usize, _first: usize, _count: usize) {}
}

/// Sums the items' rows into `sum`, in order. It starts from zero, unless it `resumes` from what `sum` holds.
#[inline(always)]
pub fn sum_into<V: Vector<LANES>>(mut sum: &mut [f32], resumes: bool, addends: impl Addends, items: Range<usize>) {
    let mut first = 0;
    while !sum.is_empty() {
        let length = match sum.len() {
            0..4 => 1,
            rest @ 4..=PASS => rest,
            rest => PASS.min((rest - LANES) / LANES * LANES),
        };
        let pass = Pass { sum: sum.split_off_mut(..length).unwrap_or_default(), first, resumes, items: items.clone() };
        match length {
            0..4 => pass.run::<[f32; 1], 1, 1, _>(addends),
            4..8 => pass.run::<[f32; 4], 4, 2, _>(addends),
            8..16 => pass.run::<[f32; 8], 8, 2, _>(addends),
            16 => pass.run::<V, LANES, 1, _>(addends),
            17..=32 => pass.run::<V, LANES, 2, _>(addends),
            33..=48 => pass.run::<V, LANES, 3, _>(addends),
            49..=64 => pass.run::<V, LANES, 4, _>(addends),
            65..=80 => pass.run::<V, LANES, 5, _>(addends),
            81..=96 => pass.run::<V, LANES, 6, _>(addends),
            97..=112 => pass.run::<V, LANES, 7, _>(addends),
            _ => pass.run::<V, LANES, 8, _>(addends),
        }
        first += length;
    }
}

/// One pass over the items, which sums `sum.len()` columns from column `first`.
struct Pass<'a> {
    sum: &'a mut [f32],
    first: usize,
    resumes: bool,
    items: Range<usize>,
}

impl Pass<'_> {
    /// The last vector ends at the last column, and so may overlap the one before. Summing some columns twice, to the
    /// same bits, costs less than a further pass for the remainder would.
    #[inline(always)]
    fn run<V: Vector<N>, const N: usize, const VECTORS: usize, A: Addends>(self, addends: A) {
        let last = self.sum.len() - N;
        let start_of = |vector: usize| if vector + 1 < VECTORS { vector * N } else { last };
        let mut vectors = [V::of([0.0; N]); VECTORS];
        if self.resumes {
            for (number, vector) in vectors.iter_mut().enumerate() {
                *vector = V::of(*self.sum[start_of(number)..].first_chunk().expect("within the sum"));
            }
        }
        for item in self.items {
            addends.prefetch_after(item, self.first, VECTORS * N);
            let Some((row, factor)) = addends.row(item) else { continue };
            for (number, vector) in vectors.iter_mut().enumerate() {
                *vector = vector.plus_scaled(factor, A::columns_of::<V, N>(row, self.first + start_of(number)));
            }
        }
        for (number, vector) in vectors.iter().enumerate() {
            self.sum[start_of(number)..][..N].copy_from_slice(&vector.lanes());
        }
    }
}

#[test]
fn every_width_is_summed_in_order_and_can_be_resumed() {
    #[derive(Clone, Copy)]
    struct Rows<'a>(&'a [Vec<f32>]);
    impl<'a> Addends for Rows<'a> {
        type Row = &'a [f32];

        fn row(self, item: usize) -> Option<(Self::Row, f32)> {
            (item != 2).then(|| (&self.0[item][..], item as f32 + 0.3))
        }

        fn columns_of<V: Vector<N>, const N: usize>(row: Self::Row, first: usize) -> [f32; N] {
            *row[first..].first_chunk().unwrap()
        }
    }
    for width in 1..=3 * PASS + 17 {
        let rows: Vec<Vec<_>> =
            (0..7).map(|item| (0..width).map(|column| ((item * 1000 + column) as f32).sin()).collect()).collect();
        let total = |column: usize| {
            [0, 1, 3, 4, 5, 6].iter().fold(0.0, |sum, &item| sum + (item as f32 + 0.3) * rows[item][column])
        };
        let mut sum = vec![f32::NAN; width];
        sum_into::<[f32; LANES]>(&mut sum, false, Rows(&rows), 0..4);
        sum_into::<[f32; LANES]>(&mut sum, true, Rows(&rows), 4..7);
        assert_eq!(sum, (0..width).map(total).collect::<Vec<_>>(), "{width} columns");
    }
}
