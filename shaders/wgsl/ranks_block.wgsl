// The parts of group_ids.wgsl in which a block's threads count together, through the block's memory alone.

const MASK_WORDS = BLOCK / 32u;

var<workgroup> scanned: array<vec2<u32>, BLOCK>;
// For each digit, one bit for each thread that holds it.
var<workgroup> holders: array<array<atomic<u32>, BLOCK>, MASK_WORDS>;

// The sums of `values` over the earlier threads of the block. Every thread must call it, and only once.
fn block_scan(invocation: Invocation, values: vec2<u32>) -> vec2<u32> {
    let thread = index_in_block(invocation);
    var sums = values;
    for (var distance = 1u; distance < BLOCK; distance *= 2u) {
        scanned[thread] = sums;
        workgroupBarrier();
        if thread >= distance { sums += scanned[thread - distance]; }
        workgroupBarrier();
    }
    return sums - values;
}

// The index in its tile of a thread's item number `k`.
fn own_index(invocation: Invocation, k: u32) -> u32 { return k * BLOCK + index_in_block(invocation); }

// How many of the threads below `end` hold `digit`.
fn holders_below(digit: u32, end: u32) -> u32 {
    var count = 0u;
    for (var word = 0u; word < MASK_WORDS; word++) {
        let below = select(select(0u, (1u << (end % 32u)) - 1u, word == end / 32u), NONE, word < end / 32u);
        count += countOneBits(atomicLoad(&holders[word][digit]) & below);
    }
    return count;
}

// Writes each thread's `own` items to `ordered`. `digit_start` is where the items with this thread's digit start there.
fn order_tile(invocation: Invocation, digit_start: u32) {
    let thread = index_in_block(invocation);
    var next_index = digit_start;
    for (var k = 0u; k < ITEMS; k++) {
        by_thread[thread] = next_index;
        for (var word = 0u; word < MASK_WORDS; word++) { atomicStore(&holders[word][thread], 0u); }
        workgroupBarrier();
        let digit = digit_of(own[k].x);
        atomicOr(&holders[thread / 32u][digit], 1u << (thread % 32u));
        workgroupBarrier();
        ordered[by_thread[digit] + holders_below(digit, thread)] = own[k];
        next_index += holders_below(thread, BLOCK);
        workgroupBarrier();
    }
}
