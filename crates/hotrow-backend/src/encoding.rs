//! How a table stores its weights.

use half::{bf16, f16, slice::HalfFloatSliceExt};

use crate::records::{FORMAT_BF16, FORMAT_F16, FORMAT_F32, FORMAT_INT4, FORMAT_INT8};

/// The format of a row's weights. A row takes whole 32-bit words, and zeros fill its last one. All zeros is a row
/// of zeros in every encoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(u32)]
pub enum Encoding {
    /// IEEE single precision.
    F32 = FORMAT_F32,
    /// IEEE half precision.
    F16 = FORMAT_F16,
    /// The upper half of an `f32`.
    Bf16 = FORMAT_BF16,
    /// An `f16` scale, an `f16` bias, then a byte `q` for each weight `q * scale + bias`.
    Int8 = FORMAT_INT8,
    /// An `f16` scale, an `f16` bias, then four bits `q` for each weight `q * scale + bias`, low bits first.
    Int4 = FORMAT_INT4,
}

const HEADER_BYTES: usize = 4;

/// Converts an `f16`. Unlike the `half` crate's conversion, this vectorizes with whatever instructions its caller has.
#[inline(always)]
fn widen_f16(bits: u16) -> f32 {
    const REBIAS: u32 = 112 << 23;
    let (sign, magnitude) = (u32::from(bits & 0x8000) << 16, u32::from(bits & 0x7fff));
    let normal = (magnitude << 13) + if magnitude >= 0x7c00 { 2 * REBIAS } else { REBIAS };
    let subnormal = magnitude as i32 as f32 / 16_777_216.0;
    f32::from_bits(sign | if magnitude < 0x400 { subnormal.to_bits() } else { normal })
}

/// Clamps `value` to plus or minus `limit`. NaN becomes 0.
#[inline(always)]
pub fn saturate(value: f32, limit: f32) -> f32 {
    let held = if value > limit { limit } else { value };
    let held = if held < -limit { -limit } else { held };
    if value.is_nan() { 0.0 } else { held }
}

#[inline(always)]
fn scale_and_bias(row: &[u32]) -> (f32, f32) {
    (widen_f16(row[0] as u16), widen_f16((row[0] >> 16) as u16))
}

impl Encoding {
    /// Whether a row has a scale and a bias.
    pub fn is_quantized(self) -> bool {
        matches!(self, Self::Int8 | Self::Int4)
    }

    /// The largest finite weight or, in a quantized row, scale or bias.
    pub fn largest(self) -> f32 {
        match self {
            Self::F32 => f32::MAX,
            Self::Bf16 => bf16::MAX.into(),
            Self::F16 | Self::Int8 | Self::Int4 => f16::MAX.into(),
        }
    }

    /// The bytes of a row, before it is filled up to whole words.
    pub fn bytes(self, width: usize) -> usize {
        match self {
            Self::F32 => 4 * width,
            Self::F16 | Self::Bf16 => 2 * width,
            Self::Int8 => HEADER_BYTES + width,
            Self::Int4 => HEADER_BYTES + width.div_ceil(2),
        }
    }

    /// Fills `weights` from the columns of `row` that start at `column`. Only adding a quantized row's bias rounds.
    #[inline(always)]
    pub fn decode(self, row: &[u32], column: usize, weights: &mut [f32]) {
        #[inline(always)]
        fn convert<T: bytemuck::Pod>(words: &[u32], first: usize, weights: &mut [f32], widen: impl Fn(T) -> f32) {
            let stored = &bytemuck::cast_slice(words)[first..first + weights.len()];
            for (weight, &stored) in weights.iter_mut().zip(stored) {
                *weight = widen(stored);
            }
        }
        match self {
            Self::F32 => convert(row, column, weights, f32::from_bits),
            Self::F16 => convert(row, column, weights, widen_f16),
            Self::Bf16 => convert(row, column, weights, |bits: u16| f32::from_bits(u32::from(bits) << 16)),
            Self::Int8 => {
                let (scale, bias) = scale_and_bias(row);
                convert(&row[1..], column, weights, |code: u8| f32::from(code) * scale + bias);
            }
            Self::Int4 => {
                let ((scale, bias), words) = (scale_and_bias(row), &row[1..]);
                for (weights, word) in weights.chunks_mut(8).zip(column / 8..) {
                    let pair = u64::from(words[word]) | u64::from(words.get(word + 1).copied().unwrap_or(0)) << 32;
                    let codes = (pair >> (column % 8 * 4)) as u32;
                    for (index, weight) in weights.iter_mut().enumerate() {
                        *weight = (codes >> (4 * index) & 15) as i32 as f32 * scale + bias;
                    }
                }
            }
        }
    }

    /// Why this encoding cannot hold `weights`, if it cannot, as the words between "is" and "table" in an error.
    pub fn refusal(self, weights: &[f32]) -> Option<&'static str> {
        // A fold has no early exit, so it vectorizes.
        let all = |holds: fn(f32) -> bool| weights.iter().fold(true, |all, &weight| all & holds(weight));
        let is_in_range = || match self {
            Self::F32 => true,
            Self::F16 => all(|weight| f16::from_f32(weight).is_finite()),
            Self::Bf16 => all(|weight| bf16::from_f32(weight).is_finite()),
            Self::Int8 | Self::Int4 => {
                let (scale, bias) = fit_scale_and_bias(weights, if self == Self::Int8 { 255.0 } else { 15.0 });
                scale.is_finite() && bias.is_finite()
            }
        };
        if all(f32::is_finite) {
            (!is_in_range()).then_some("out of the range of")
        } else {
            Some("not finite, and cannot go in")
        }
    }

    /// Overwrites `row` with the nearest that it can hold to `weights`, for which it has no [`Self::refusal`].
    pub fn encode(self, weights: &[f32], row: &mut [u32]) {
        row.fill(0);
        match self {
            Self::F32 => row.copy_from_slice(bytemuck::cast_slice(weights)),
            Self::F16 => bytemuck::cast_slice_mut::<_, f16>(row)[..weights.len()].convert_from_f32_slice(weights),
            Self::Bf16 => bytemuck::cast_slice_mut::<_, bf16>(row)[..weights.len()].convert_from_f32_slice(weights),
            Self::Int8 => quantize(weights, 8, row),
            Self::Int4 => quantize(weights, 4, row),
        }
    }
}

/// The weight that `beats` all the others. Several running answers, where one would do, let it vectorize.
fn extreme(weights: &[f32], beats: impl Fn(f32, f32) -> bool) -> f32 {
    let ((chunks, rest), better) =
        (weights.as_chunks::<16>(), |one, other| if beats(other, one) { other } else { one });
    let lanes =
        chunks.iter().fold([weights[0]; 16], |best, chunk| std::array::from_fn(|lane| better(best[lane], chunk[lane])));
    lanes.iter().chain(rest).copied().fold(weights[0], better)
}

/// The scale and bias of a row whose largest code is `top`. Each operation rounds as in FBGEMM, so that a quantized
/// row has the same bytes in both libraries.
fn fit_scale_and_bias(weights: &[f32], top: f32) -> (f16, f16) {
    let (least, most) = (extreme(weights, |one, other| one < other), extreme(weights, |one, other| one > other));
    // Of 0 and -0, the first counts.
    let least =
        if least == 0.0 { weights.iter().copied().find(|&weight| weight == 0.0).unwrap_or(least) } else { least };
    let bias = f16::from_f32(least);
    let scale = Some(f16::from_f32((most - bias.to_f32()) / top)).filter(|scale| scale.to_f32() != 0.0);
    (scale.unwrap_or(f16::ONE), bias)
}

fn quantize(weights: &[f32], bits: usize, row: &mut [u32]) {
    let top = ((1 << bits) - 1) as f32;
    let (scale, bias) = fit_scale_and_bias(weights, top);
    row[0] = u32::from(scale.to_bits()) | u32::from(bias.to_bits()) << 16;
    let (inverse, bias) = (1.0 / scale.to_f32(), bias.to_f32());
    // Adding 2^23 rounds to the nearest integer, and leaves it in the lowest bits. `round_ties_even` is a call on x86-64.
    let code_of = |weight: &f32| (((weight - bias) * inverse).clamp(0.0, top) + 8_388_608.0).to_bits() as u8;
    let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut row[1..]);
    if bits == 8 {
        return bytes.iter_mut().zip(weights).for_each(|(byte, weight)| *byte = code_of(weight));
    }
    let (pairs, last) = weights.as_chunks();
    bytes.iter_mut().zip(pairs).for_each(|(byte, [low, high])| *byte = code_of(low) | code_of(high) << 4);
    last.iter().for_each(|weight| bytes[pairs.len()] = code_of(weight));
}

#[test]
fn every_f16_widens_as_in_half() {
    for bits in 0..=u16::MAX {
        let (ours, theirs) = (widen_f16(bits), f16::from_bits(bits).to_f32());
        assert!(ours.to_bits() == theirs.to_bits() || ours.is_nan() && theirs.is_nan(), "{bits:#x}");
    }
}

#[test]
fn a_rows_extremes_are_found_in_any_column() {
    for (width, column) in (3..40).flat_map(|width| (0..width).map(move |column| (width, column))) {
        let (mut weights, next) = (vec![1.0; width], (column + 1) % width);
        (weights[column], weights[next]) = (-3.0, 12.0);
        assert_eq!(fit_scale_and_bias(&weights, 15.0), (f16::ONE, f16::from_f32(-3.0)));
        (weights[column], weights[next]) = (-0.0, 0.0);
        assert_eq!(fit_scale_and_bias(&weights, 15.0).1.is_sign_negative(), column < next);
    }
}

#[test]
fn four_bit_codes_decode_from_any_column() {
    let (weights, mut row) = ([0.0, 15.0, 3.0, 7.0, 1.0, 9.0, 12.0, 2.0, 5.0], [0; 3]);
    Encoding::Int4.encode(&weights, &mut row);
    for (first, end) in (0..9).flat_map(|first| (first..=9).map(move |end| (first, end))) {
        let mut decoded = vec![f32::NAN; end - first];
        Encoding::Int4.decode(&row, first, &mut decoded);
        assert_eq!(decoded, weights[first..end]);
    }
}
