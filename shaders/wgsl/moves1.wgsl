// Moves rows a word at a time, which suits any row.

alias Unit = u32;
const UNIT_WORDS = 1u;

fn to_unit(words: vec4<u32>) -> Unit { return words.x; }
