// The formats of a caller's floats. WGSL leaves 16-bit rounding to the driver, and a driver may assume that no float is
// NaN or infinite, so all of this works on bits.

const MAGNITUDE_BITS = 0x7fffffffu;
const INFINITY_BITS = 0x7f800000u;
// The exponents of f32 and f16 are this far apart.
const REBIAS_BITS = 112u << 23u;
const SMALLEST_F16 = 0x1p-24f;

fn is_finite(bits: u32) -> bool { return (bits & MAGNITUDE_BITS) < INFINITY_BITS; }
fn is_nan(bits: u32) -> bool { return (bits & MAGNITUDE_BITS) > INFINITY_BITS; }

// The f32 bits of the low half of `short`, which is in a 16-bit format.
fn widen(format: u32, short: u32) -> u32 {
    if format == FORMAT_BF16 { return short << 16u; }
    let magnitude = short & 0x7fffu;
    let normal = (magnitude << 13u) + select(REBIAS_BITS, 2u * REBIAS_BITS, magnitude >= 0x7c00u);
    return ((short & 0x8000u) << 16u) | select(normal, bitcast<u32>(f32(magnitude) * SMALLEST_F16), magnitude < 0x400u);
}

// Shifts right, rounding to the nearest; a tie goes to the even one.
fn shift_rounding(bits: u32, shift: u32) -> u32 {
    return (bits + (1u << (shift - 1u)) - 1u + ((bits >> shift) & 1u)) >> shift;
}

// Rounds f32 bits to a 16-bit format.
fn narrow(format: u32, bits: u32) -> u32 {
    if format == FORMAT_BF16 { return select(shift_rounding(bits, 16u), 0x7fc0u, is_nan(bits)); }
    let magnitude = bits & MAGNITUDE_BITS;
    var short = min(shift_rounding(magnitude - REBIAS_BITS, 13u), 0x7c00u);
    if magnitude < REBIAS_BITS + (1u << 23u) {
        short = shift_rounding((magnitude & 0x7fffffu) | 0x800000u, min(126u - (magnitude >> 23u), 25u));
    }
    return select(((bits >> 16u) & 0x8000u) | short, 0x7e00u, is_nan(bits));
}
