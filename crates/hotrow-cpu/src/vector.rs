//! Arithmetic on rows. Left to vectorize an unrolled loop by itself, the compiler splits it into vectors of odd sizes
//! at some widths, at up to three times the cost. So those loops are written over [`Vector`], which on x86-64 is
//! explicit vector registers.

use std::{array::from_fn, hint::black_box};

use hotrow_backend::Encoding;

/// The floats in the widest vector.
pub const LANES: usize = 16;

/// `N` floats in registers.
pub trait Vector<const N: usize>: Copy {
    fn of(lanes: [f32; N]) -> Self;
    fn lanes(self) -> [f32; N];
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;

    /// `self + factor * row`, rounded twice.
    #[inline(always)]
    fn plus_scaled(self, factor: f32, row: [f32; N]) -> Self {
        self.plus(Self::of([factor; N]).times(Self::of(row)))
    }

    /// The weights of a stored `row`, from column `first`.
    #[inline(always)]
    fn decode(encoding: Encoding, row: &[u32], first: usize) -> Self {
        let mut lanes = [0.0; N];
        encoding.decode(row, first, &mut lanes);
        Self::of(lanes)
    }
}

impl<const N: usize> Vector<N> for [f32; N] {
    #[inline(always)]
    fn of(lanes: Self) -> Self {
        lanes
    }

    #[inline(always)]
    fn lanes(self) -> Self {
        self
    }

    #[inline(always)]
    fn plus(mut self, other: Self) -> Self {
        for lane in 0..N {
            self[lane] += other[lane];
        }
        self
    }

    #[inline(always)]
    fn times(mut self, other: Self) -> Self {
        for lane in 0..N {
            self[lane] *= other[lane];
        }
        self
    }
}

/// `sum += factor * row`, over the length of the shorter.
#[inline(always)]
pub fn add_scaled(sum: &mut [f32], factor: f32, row: &[f32]) {
    for (sum, value) in sum.iter_mut().zip(row) {
        *sum += factor * value;
    }
}

/// `sum += factor * row`, in whole vectors. The last overlaps the one before, which saves a loop over the remainder.
#[inline(always)]
pub fn add_scaled_row<V: Vector<LANES>>(sum: &mut [f32], factor: f32, row: &[f32]) {
    let row = &row[..sum.len()];
    let (Some(&last_sum), Some(&last)) = (sum.last_chunk(), row.last_chunk()) else {
        return add_scaled(sum, factor, row);
    };
    let (last, before) = (V::of(last_sum).plus_scaled(factor, last), sum.len() - 1);
    for (sum, &values) in sum[..before].as_chunks_mut().0.iter_mut().zip(row.as_chunks().0) {
        *sum = V::of(*sum).plus_scaled(factor, values).lanes();
    }
    sum[before + 1 - LANES..].copy_from_slice(&last.lanes());
}

/// Flattened, the [`LANES`] words from index `n` are a mask that keeps the last `n` lanes.
const KEEP_LAST: [[u32; LANES]; 2] = [[0; LANES], [u32::MAX; LANES]];

/// A dot product, as a partial sum in each lane. [`totals`] adds the lanes.
#[inline(always)]
pub fn multiply<V: Vector<LANES>>(one: &[f32], other: &[f32]) -> [f32; LANES] {
    let other = &other[..one.len()];
    let (Some(&last), Some(&other_last)) = (one.last_chunk(), other.last_chunk()) else {
        let mut lanes = [0.0; LANES];
        lanes.iter_mut().zip(one).zip(other).for_each(|((lane, one), other)| *lane = one * other);
        return lanes;
    };
    let ((vectors, rest), mut sums) = (one.as_chunks(), V::of([0.0; LANES]));
    if !rest.is_empty() {
        let mut lanes = V::of(last).times(V::of(other_last)).lanes();
        for (lane, mask) in lanes.iter_mut().zip(&KEEP_LAST.as_flattened()[rest.len()..][..LANES]) {
            *lane = f32::from_bits(lane.to_bits() & mask);
        }
        sums = V::of(lanes);
    }
    for (&vector, &other) in vectors.iter().zip(other.as_chunks().0) {
        sums = sums.plus(V::of(vector).times(V::of(other)));
    }
    sums.lanes()
}

/// Adds up the lanes of each of several dot products. The compiler vectorizes each stage only if `black_box` hides the
/// next.
#[inline(always)]
pub fn totals<const N: usize>(products: &[[f32; LANES]; N]) -> [f32; N] {
    let mut quarters = [[0.0; 4]; N];
    for (quarter, lanes) in quarters.iter_mut().zip(black_box(products)) {
        *quarter = from_fn(|lane| (lanes[lane] + lanes[lane + 8]) + (lanes[lane + 4] + lanes[lane + 12]));
    }
    let mut totals = [0.0; N];
    for (total, [a, b, c, d]) in totals.iter_mut().zip(black_box(&quarters)) {
        *total = (a + c) + (b + d);
    }
    totals
}

#[inline(always)]
pub fn dot<V: Vector<LANES>>(one: &[f32], other: &[f32]) -> f32 {
    totals(&[multiply::<V>(one, other)])[0]
}

/// Rows of `f32` that each start a cache line, so that no vector straddles two.
pub struct AlignedRows {
    lines: Vec<Line>,
    width: usize,
}

#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Line([f32; LANES]);

impl AlignedRows {
    pub fn new(rows: usize, width: usize) -> Self {
        Self { lines: vec![Line::default(); rows * width.div_ceil(LANES)], width }
    }

    #[inline(always)]
    pub fn rows(&mut self) -> impl Iterator<Item = &mut [f32]> {
        let width = self.width;
        self.lines
            .chunks_exact_mut(width.div_ceil(LANES))
            .map(move |lines| &mut bytemuck::cast_slice_mut(lines)[..width])
    }
}

#[test]
fn each_column_counts_once() {
    for width in 1..70 {
        let (mut one, other): (Vec<_>, Vec<_>) = (1..=width).map(|column| (column as f32, 2.0)).unzip();
        assert_eq!(dot::<[f32; LANES]>(&one, &other), (width * (width + 1)) as f32);
        add_scaled_row::<[f32; LANES]>(&mut one, 1.5, &other);
        assert_eq!(one, (4..width + 4).map(|sum| sum as f32).collect::<Vec<_>>());
    }
}
