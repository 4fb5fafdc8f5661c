//! Random numbers that any language can reproduce.

/// Number `index` of a seed's `stream`, uniform in `[0, 1)`. It is SplitMix64 on a counter.
pub fn uniform(seed: u64, stream: u64, index: usize) -> f64 {
    let counter = (seed << 48).wrapping_add(stream << 40).wrapping_add(index as u64);
    let mut bits = counter.wrapping_add(0x9e37_79b9_7f4a_7c15);
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    ((bits ^ bits >> 31) >> 11) as f64 / (1u64 << 53) as f64
}
