//! Vector instructions. Kernels are written once, over arrays of fixed size, and compiled for each [`Isa`].
//! Nothing is fused or reordered, so all give the same bits.

use std::{array::from_fn, fmt, hint::black_box};

/// A set of vector instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isa {
    /// AVX-512F.
    Avx512,
    /// AVX2.
    Avx2,
    /// NEON.
    Neon,
    /// What every processor of the target has.
    Plain,
}

impl Isa {
    /// All of them, best first.
    pub const ALL: [Self; 4] = [Self::Avx512, Self::Avx2, Self::Neon, Self::Plain];

    /// The best that this processor has.
    pub fn best() -> Self {
        Self::ALL.into_iter().find(|isa| isa.is_available()).unwrap_or(Self::Plain)
    }

    /// Whether this processor has it.
    pub fn is_available(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => is_x86_feature_detected!("avx512f"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => is_x86_feature_detected!("avx2"),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => std::arch::is_aarch64_feature_detected!("neon"),
            other => other == Self::Plain,
        }
    }

    /// Runs `work` compiled for this set. It and all that it calls must be `#[inline(always)]`.
    #[inline(always)]
    pub(crate) fn run(self, work: impl FnOnce()) {
        macro_rules! with {
            ($feature:literal) => {{
                #[target_feature(enable = $feature)]
                fn compiled(work: impl FnOnce()) {
                    work();
                }
                // SAFETY: the guard of the arm has just found the feature.
                unsafe { compiled(work) }
            }};
        }
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 if self.is_available() => with!("avx512f"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 if self.is_available() => with!("avx2"),
            #[cfg(target_arch = "aarch64")]
            Self::Neon if self.is_available() => with!("neon"),
            _ => work(),
        }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Avx512 => "AVX-512",
            Self::Avx2 => "AVX2",
            Self::Neon => "NEON",
            Self::Plain => "plain code",
        })
    }
}

/// `sum += factor * row`.
#[inline(always)]
pub fn add_scaled(sum: &mut [f32], factor: f32, row: &[f32]) {
    for (sum, value) in sum.iter_mut().zip(row) {
        *sum += factor * value;
    }
}

/// The dot product, in an order that vectorizes.
#[inline(always)]
pub fn dot(one: &[f32], other: &[f32]) -> f32 {
    const LANES: usize = 16;
    let ((blocks, rest), (other_blocks, other_rest)) = (one.as_chunks::<LANES>(), other.as_chunks::<LANES>());
    let mut lanes = [0.0; LANES];
    for (block, other) in blocks.iter().zip(other_blocks) {
        for lane in 0..LANES {
            lanes[lane] += block[lane] * other[lane];
        }
    }
    // If it sees how lanes are added, the compiler splits the vectors above into odd pieces.
    let lanes = black_box(lanes);
    let [a, b, c, d] =
        black_box(from_fn(|lane| (lanes[lane] + lanes[lane + 8]) + (lanes[lane + 4] + lanes[lane + 12])));
    rest.iter().zip(other_rest).fold((a + c) + (b + d), |sum, (one, other)| sum + one * other)
}

/// Rows of `f32` that each start a cache line, so that no vector straddles two.
pub struct Room {
    lines: Vec<Line>,
    width: usize,
}

#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Line([f32; 16]);

impl Room {
    pub fn new(rows: usize, width: usize) -> Self {
        Self { lines: vec![Line::default(); rows * width.div_ceil(16)], width }
    }

    #[inline(always)]
    pub fn rows(&mut self) -> impl Iterator<Item = &mut [f32]> {
        let width = self.width;
        self.lines.chunks_exact_mut(width.div_ceil(16)).map(move |lines| &mut bytemuck::cast_slice_mut(lines)[..width])
    }
}
