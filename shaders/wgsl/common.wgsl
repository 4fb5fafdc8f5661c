// Helpers for every kernel. A block, which WGSL calls a workgroup, has BLOCK threads. Before this file, hotrow-wgpu's
// module.rs declares the constants and structs that the module shares with Rust.

// A 64-bit integer: the low word, then the high one.
alias Wide = vec2<u32>;

// Only an entry point may read `blocks`, so no other function takes a Thread. On DirectX 12, naga supplies the number of
// blocks to the entry point alone, and any other function would read the block's index in its place.
struct Thread {
    @builtin(global_invocation_id) number: vec3<u32>,
    @builtin(num_workgroups) blocks: vec3<u32>,
}

fn thread_count(blocks: vec3<u32>) -> u32 { return blocks.x * BLOCK; }

fn of_group(words: GroupWords, group: u32) -> u32 { return select(words.low, words.high, group >= 4u)[group % 4u]; }

fn wide(value: u32) -> Wide { return Wide(value, 0u); }
fn sign_extended(word: u32) -> Wide { return Wide(word, u32(bitcast<i32>(word) >> 31u)); }
fn wide_below(a: Wide, b: Wide) -> bool { return a.y < b.y || (a.y == b.y && a.x < b.x); }
fn wide_add(a: Wide, b: Wide) -> Wide { return Wide(a.x + b.x, a.y + b.y + u32(a.x + b.x < a.x)); }
fn wide_sub(a: Wide, b: Wide) -> Wide { return Wide(a.x - b.x, a.y - b.y - u32(a.x < b.x)); }

fn mix_bits(input: u32) -> u32 {
    var bits = (input ^ (input >> 16u)) * 0x85ebca6bu;
    bits = (bits ^ (bits >> 13u)) * 0xc2b2ae35u;
    return bits ^ (bits >> 16u);
}
