//! [`Vector`] in the registers of x86-64. Only `Isa::run_on_vectors` names these types, once it has found their instructions.

use std::{arch::x86_64::*, mem::transmute};

use bytemuck::{cast_slice, pod_read_unaligned};
use hotrow_backend::Encoding;

use crate::vector::{LANES, Vector};

/// A byte for each of the [`LANES`] codes of a quantized row, from column `first`.
#[inline(always)]
fn codes_of(encoding: Encoding, row: &[u32], first: usize) -> __m128i {
    let bytes: &[u8] = cast_slice(&row[1..]);
    if encoding == Encoding::Int8 {
        return pod_read_unaligned(&bytes[first..][..LANES]);
    }
    let mut pairs: u64 = pod_read_unaligned(&bytes[first / 2..][..LANES / 2]);
    if first % 2 == 1 {
        pairs = pairs >> 4 | u64::from(bytes[(first + LANES) / 2]) << 60;
    }
    // SAFETY: every x86-64 processor has SSE2.
    unsafe {
        let pairs = _mm_cvtsi64_si128(pairs.cast_signed());
        _mm_and_si128(_mm_unpacklo_epi8(pairs, _mm_srli_epi64::<4>(pairs)), _mm_set1_epi8(15))
    }
}

/// Each part of a vector is one register. `$halves` widens a register's `f16`s, and `$bytes` a part's share of the codes.
macro_rules! vector {
    (
        $name:ident: [$register:ty; $($part:literal),+],
        $add:ident, $multiply:ident, $multiply_add:ident, $splat:ident, $floats:ident, $halves:ident, $bytes:ident
    ) => {
        #[derive(Clone, Copy)]
        pub struct $name([$register; [$($part),+].len()]);

        impl Vector<LANES> for $name {
            #[inline(always)]
            fn of(lanes: [f32; LANES]) -> Self {
                // SAFETY: the registers hold `LANES` floats, and any bits are valid in them.
                unsafe { transmute::<[f32; LANES], Self>(lanes) }
            }

            #[inline(always)]
            fn lanes(self) -> [f32; LANES] {
                // SAFETY: the registers hold `LANES` floats, and any bits are a valid `f32`.
                unsafe { transmute::<Self, [f32; LANES]>(self) }
            }

            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                // SAFETY: `run_on_vectors` hands out this type only after finding its instructions.
                unsafe { Self([$($add(self.0[$part], other.0[$part])),+]) }
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                // SAFETY: `run_on_vectors` hands out this type only after finding its instructions.
                unsafe { Self([$($multiply(self.0[$part], other.0[$part])),+]) }
            }

            #[inline(always)]
            fn decode(encoding: Encoding, row: &[u32], first: usize) -> Self {
                const PART: usize = size_of::<$register>() / size_of::<f32>();
                match encoding {
                    Encoding::F32 | Encoding::Bf16 => Self::of(Vector::decode(encoding, row, first)),
                    Encoding::F16 => {
                        let halves = &cast_slice::<_, u16>(row)[first..][..LANES];
                        // SAFETY: `run_on_vectors` hands out this type only after finding its instructions.
                        unsafe { Self([$($halves(pod_read_unaligned(cast_slice(&halves[$part * PART..][..PART])))),+]) }
                    }
                    // SAFETY: `run_on_vectors` hands out this type only after finding its instructions.
                    Encoding::Int8 | Encoding::Int4 => unsafe {
                        let header = _mm_cvtph_ps(_mm_cvtsi32_si128(row[0].cast_signed()));
                        let (scale, bias, codes) = ($splat(header), $splat(_mm_movehdup_ps(header)), codes_of(encoding, row, first));
                        // A code times a scale is exact, so fusing changes no bit.
                        Self([$($multiply_add($floats($bytes(_mm_srli_si128::<{ 8 * $part }>(codes))), scale, bias)),+])
                    },
                }
            }
        }
    };
}

vector! {
    Avx512: [__m512; 0],
    _mm512_add_ps, _mm512_mul_ps, _mm512_fmadd_ps, _mm512_broadcastss_ps, _mm512_cvtepi32_ps, _mm512_cvtph_ps, _mm512_cvtepu8_epi32
}
vector! {
    Avx2: [__m256; 0, 1],
    _mm256_add_ps, _mm256_mul_ps, _mm256_fmadd_ps, _mm256_broadcastss_ps, _mm256_cvtepi32_ps, _mm256_cvtph_ps, _mm256_cvtepu8_epi32
}

#[test]
fn every_set_decodes_as_plain_code_does() {
    use crate::isa::{Isa, Work};
    struct Check<'a>(Encoding, &'a [u32], usize);
    impl Work for Check<'_> {
        fn run<V: Vector<LANES>>(self) {
            let Self(encoding, row, first) = self;
            let plain: [f32; LANES] = Vector::decode(encoding, row, first);
            assert_eq!(
                V::decode(encoding, row, first).lanes().map(f32::to_bits),
                plain.map(f32::to_bits),
                "{encoding:?} {first}"
            );
        }
    }
    for encoding in [Encoding::F16, Encoding::Int8, Encoding::Int4] {
        for width in LANES..3 * LANES {
            // The masks leave finite numbers, and subnormal ones.
            for mask in [0xbfff_bfff, 0x83ff_83ff] {
                let words = 0..encoding.bytes(width).div_ceil(4) as u32;
                let row = Vec::from_iter(words.map(|word| (word + 7 * width as u32).wrapping_mul(0x9e37_79b9) & mask));
                for (isa, first) in
                    Isa::ALL.into_iter().flat_map(|isa| (0..=width - LANES).map(move |first| (isa, first)))
                {
                    isa.run_on_vectors(Check(encoding, &row, first));
                }
            }
        }
    }
}
