//! Sets of vector instructions. Kernels are written once, and compiled for each [`Isa`].
//! Nothing is reordered, and only an exact product is fused, so all give the same bits.

use std::fmt;

use crate::vector::{LANES, Vector};
#[cfg(target_arch = "x86_64")]
use crate::x86;

/// A set of vector instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isa {
    /// AVX-512F.
    Avx512,
    /// AVX2, with FMA and F16C.
    Avx2,
    /// NEON.
    Neon,
    /// What every processor of the target has.
    Plain,
}

impl Isa {
    /// Every set, best first.
    pub const ALL: [Self; 4] = [Self::Avx512, Self::Avx2, Self::Neon, Self::Plain];

    /// The best set that this processor has.
    pub fn best() -> Self {
        Self::ALL.into_iter().find(|isa| isa.is_available()).unwrap_or(Self::Plain)
    }

    /// Whether this processor has the set.
    pub fn is_available(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => is_x86_feature_detected!("avx512f"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => {
                is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
            }
            #[cfg(target_arch = "aarch64")]
            Self::Neon => std::arch::is_aarch64_feature_detected!("neon"),
            other => other == Self::Plain,
        }
    }

    /// Runs `work` compiled for this set. That holds only for code that is inlined here, so `work` and the functions
    /// that it calls must be `#[inline(always)]`.
    #[inline(always)]
    pub(crate) fn run(self, work: impl FnOnce()) {
        // The bound matters: a closure that is not inferred to be `FnOnce` is called through a shim that is not
        // inlined.
        self.run_on_vectors(work);
    }

    /// Runs `work` compiled for this set, and gives it the set's [`Vector`] type. `work` must be `#[inline(always)]`.
    #[inline(always)]
    pub(crate) fn run_on_vectors(self, work: impl Work) {
        macro_rules! with {
            ($feature:literal, $vector:ty) => {{
                #[target_feature(enable = $feature)]
                fn compiled(work: impl Work) {
                    work.run::<$vector>();
                }
                // SAFETY: each match arm that uses this macro has a guard that the processor has the feature.
                unsafe { compiled(work) }
            }};
        }
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 if self.is_available() => with!("avx512f", x86::Avx512),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 if self.is_available() => with!("avx2,fma,f16c", x86::Avx2),
            #[cfg(target_arch = "aarch64")]
            Self::Neon if self.is_available() => with!("neon", [f32; LANES]),
            _ => work.run::<[f32; LANES]>(),
        }
    }
}

/// Code that an [`Isa`] runs, generic over the set's vector type. A closure is `Work` that leaves vectors to the
/// compiler.
pub trait Work {
    fn run<V: Vector<LANES>>(self);
}

impl<F: FnOnce()> Work for F {
    #[inline(always)]
    fn run<V: Vector<LANES>>(self) {
        self();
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
