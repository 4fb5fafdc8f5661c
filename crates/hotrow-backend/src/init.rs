//! Seeded initial values. A row that was never written is defined by [`Initializer::fill`], and stores rely on that,
//! so its results must never change.

use half::{bf16, f16};

use crate::{Encoding, Key, RowFormat};

/// How initial values are spread, given a *spread*. Each is a whole number times one step, so it has the same bits on
/// every backend.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Distribution {
    /// Uniform in `[-spread, spread)`.
    #[default]
    Uniform,
    /// Close to normal, with the spread as its standard deviation. It counts the ones among 64 random bits, and adds two
    /// uniform fractions to fill the gaps. The share of values below any point is within 0.001 of the normal one.
    Normal,
}

impl Distribution {
    /// The most that a value can be, in spreads.
    pub fn reach(self) -> f32 {
        match self {
            Self::Uniform => 1.0,
            Self::Normal => 8.25,
        }
    }

    fn steps_in_spread(self) -> f32 {
        match self {
            Self::Uniform => 8_388_608.0,
            // 2^16 times the root of the variance, which is 16 for the count and 1/6 for the fractions.
            Self::Normal => 263_505.78,
        }
    }
}

/// The steps of a [`Distribution::Normal`] value.
#[inline(always)]
fn normal_steps(bits: u32) -> i32 {
    let more = mix(bits.wrapping_add(0x9e37_79b9));
    let fractions = mix(more.wrapping_add(0x9e37_79b9));
    (((bits.count_ones() + more.count_ones()) << 16) + (fractions >> 16) + (fractions & 0xffff)) as i32 - 0x20_ffff
}

/// The initial values of one table, which are rounded to the nearest in its encoding.
#[derive(Clone, Copy, Debug)]
pub struct Initializer {
    /// A hash of the seed and the table's name.
    pub salts: [u32; 2],
    /// The distance between two possible values.
    pub step: f32,
    /// How many steps the values have.
    pub distribution: Distribution,
    /// What is added to each key. It is 0 unless the table is a shard of a larger one.
    pub first_key: Key,
}

crate::records! {
    /// What a GPU needs of an [`Initializer`], but for its first key.
    pub struct InitialValues {
        /// The first of its salts.
        row_salt: u32,
        /// The second.
        column_salt: u32,
        /// See [`Initializer::step`].
        step: f32,
        /// Whether its distribution is [`Distribution::Normal`].
        is_normal: u32,
    }
}

impl InitialValues {
    /// The initializer of a table that starts at key 0.
    #[inline(always)]
    pub fn initializer(&self) -> Initializer {
        let distribution = if self.is_normal == 0 { Distribution::Uniform } else { Distribution::Normal };
        Initializer { salts: [self.row_salt, self.column_salt], step: self.step, distribution, first_key: Key(0) }
    }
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
    pub fn new(seed: u64, name: &str, distribution: Distribution, spread: f32) -> Self {
        let hash = |salt: u32| {
            let seeded = mix(mix(salt ^ seed as u32).wrapping_add((seed >> 32) as u32));
            name.bytes().fold(seeded, |hash, byte| mix(hash.wrapping_add(u32::from(byte) + 1)))
        };
        Self {
            salts: [hash(0x9e37_79b9), hash(0x7f4a_7c15)],
            step: spread / distribution.steps_in_spread(),
            distribution,
            first_key: Key(0),
        }
    }

    /// The values from this row and this column on.
    pub fn starting_at(self, row: u64, column: u32) -> Self {
        Self { first_key: Key(row), salts: [self.salts[0], self.salts[1].wrapping_add(column)], ..self }
    }

    /// Its salts, step and distribution, as a record.
    pub fn values(&self) -> InitialValues {
        let ([row_salt, column_salt], is_normal) = (self.salts, (self.distribution == Distribution::Normal).into());
        InitialValues { row_salt, column_salt, step: self.step, is_normal }
    }

    /// The table's [`crate::records::TableEntry::noise_salt`].
    pub fn noise_salt(&self) -> u32 {
        mix(self.salts[0].wrapping_add(self.salts[1]))
    }

    /// Writes the weights of `key` into zeroed words. A quantized table has no bound, and stays zero.
    #[inline(always)]
    pub fn fill(&self, key: Key, format: RowFormat, words: &mut [u32]) {
        if self.step == 0.0 || format.encoding.is_quantized() {
            // The words are zero already, but writing them maps their pages before the first step needs them.
            return words.fill(0);
        }
        match format.encoding {
            Encoding::F16 => self.fill_with(key, format.width, words, f16::from_f32),
            Encoding::Bf16 => self.fill_with(key, format.width, words, bf16::from_f32),
            _ => self.fill_with(key, format.width, words, f32::to_bits),
        }
    }

    #[inline(always)]
    fn fill_with<T: bytemuck::Pod>(&self, key: Key, width: u32, words: &mut [u32], narrow: impl Fn(f32) -> T) {
        let key = key.0.wrapping_add(self.first_key.0);
        let row_hash = mix(mix(key as u32 ^ self.salts[0]).wrapping_add((key >> 32) as u32));
        let bits = (0..width).map(|column| mix(row_hash ^ mix(column.wrapping_add(self.salts[1]))));
        let (weights, value) = (bytemuck::cast_slice_mut(words).iter_mut().zip(bits), |steps| steps as f32 * self.step);
        match self.distribution {
            Distribution::Uniform => weights.for_each(|(weight, bits)| *weight = narrow(value(bits as i32 >> 8))),
            Distribution::Normal => weights.for_each(|(weight, bits)| *weight = narrow(value(normal_steps(bits)))),
        }
    }
}
