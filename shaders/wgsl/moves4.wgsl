// Moves rows whose weights are a multiple of 16 bytes, 16 bytes at a time. Packed, such a row is padded to whole units.

alias Unit = vec4<u32>;
const UNIT_WORDS = 4u;

fn to_unit(words: vec4<u32>) -> Unit { return words; }
