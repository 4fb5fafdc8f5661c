//! Seeded initial values. A row that was never written is defined by this function, so it must never change.

/// The initial values of one table: uniform in `[-bound, bound)`.
#[derive(Clone, Copy, Debug)]
pub struct Initializer {
    /// A hash of the seed and the table's name.
    pub keys: [u32; 2],
    /// The bound over 2^23.
    pub step: f32,
}

/// A bijection on 32 bits in which every input bit affects every output bit.
#[inline(always)]
pub fn mix(mut bits: u32) -> u32 {
    bits = (bits ^ (bits >> 16)).wrapping_mul(0x85eb_ca6b);
    bits = (bits ^ (bits >> 13)).wrapping_mul(0xc2b2_ae35);
    bits ^ (bits >> 16)
}

impl Initializer {
    /// The values of the table called `name`.
    pub fn new(seed: u64, name: &str, bound: f32) -> Self {
        let key = |salt: u32| {
            let seeded = mix(mix(salt ^ seed as u32).wrapping_add((seed >> 32) as u32));
            name.bytes().fold(seeded, |hash, byte| mix(hash.wrapping_add(u32::from(byte) + 1)))
        };
        Self { keys: [key(0x9e37_79b9), key(0x7f4a_7c15)], step: bound / 8_388_608.0 }
    }

    /// Writes the weights of `row`.
    pub fn fill(&self, row: u64, weights: &mut [f32]) {
        if self.step == 0.0 {
            return weights.fill(0.0);
        }
        let row_hash = mix(mix(row as u32 ^ self.keys[0]).wrapping_add((row >> 32) as u32));
        for (column, weight) in weights.iter_mut().enumerate() {
            let bits = mix(row_hash ^ mix((column as u32).wrapping_add(self.keys[1])));
            *weight = (bits as i32 >> 8) as f32 * self.step;
        }
    }
}
