// Select's backward pass for two members in one launch. Both fit their bindings and have 16-byte units. Even blocks
// take the first member, and odd blocks the other.
//
// sum_long_picks_of_pair, sum_picks_of_pair: run select.wgsl's sum_long_picks and sum_picks on the block's member.

alias StoredSums = Sums;

@group(0) @binding(0) var<uniform> members: PairSumParams;
@group(0) @binding(20) var<storage> input: array<vec4<u32>>;
@group(0) @binding(21) var<storage, read_write> output: array<vec4<u32>>;
@group(0) @binding(22) var<storage> other_input: array<vec4<u32>>;
@group(0) @binding(23) var<storage, read_write> other_output: array<vec4<u32>>;

var<private> p: SelectParams;
var<private> is_other: bool;

fn load_unit(index: u32) -> vec4<u32> {
    if is_other { return other_input[index]; }
    return input[index];
}

fn store_unit(index: u32, unit: vec4<u32>) {
    if is_other { other_output[index] = unit; } else { output[index] = unit; }
}

fn to_stored(sums: Sums) -> StoredSums { return sums; }
fn from_stored(sums: StoredSums) -> Sums { return sums; }

// Takes the block's member, and returns the walk that the thread would have in a launch for that member alone.
fn take_member(thread: u32, threads: u32) -> Walk {
    let block = thread / BLOCK;
    is_other = block % 2u == 1u;
    p = members.one;
    if block % 2u == 1u { p = members.other; }
    return Walk(block / 2u * BLOCK + thread % BLOCK, threads / 2u);
}

@compute @workgroup_size(BLOCK)
fn sum_long_picks_of_pair(thread: Thread) { sum_later_segments(take_member(thread.number.x, thread_count(thread.blocks))); }

@compute @workgroup_size(BLOCK)
fn sum_picks_of_pair(thread: Thread) { sum_rows(take_member(thread.number.x, thread_count(thread.blocks))); }
