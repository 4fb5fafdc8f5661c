// The functions of ranks_block.wgsl for waves of FEWEST_LANES to 64 lanes, which count together without barriers.

const MOST_WAVES = BLOCK / FEWEST_LANES;

var<workgroup> wave_sums: array<vec2<u32>, MOST_WAVES>;
// How many items with each digit each wave has, and then where they start in the tile. Two waves share a word.
var<workgroup> wave_counts: array<array<atomic<u32>, BLOCK>, MOST_WAVES / 2u>;

fn block_scan(invocation: Invocation, values: vec2<u32>) -> vec2<u32> {
    var sums = subgroupExclusiveAdd(values);
    if invocation.lane == invocation.lanes - 1u { wave_sums[invocation.wave] = sums + values; }
    workgroupBarrier();
    for (var wave = 0u; wave < invocation.wave; wave++) { sums += wave_sums[wave]; }
    return sums;
}

fn own_index(invocation: Invocation, k: u32) -> u32 { return (invocation.wave * ITEMS + k) * invocation.lanes + invocation.lane; }

// A bit for each lane of this wave that has the same digit.
fn lanes_with(digit: u32) -> vec2<u32> {
    var lanes = subgroupBallot(true).xy;
    for (var bit = 0u; bit < DIGIT_BITS; bit++) {
        let is_set = ((digit >> bit) & 1u) != 0u;
        let votes = subgroupBallot(is_set).xy;
        lanes &= select(~votes, votes, is_set);
    }
    return lanes;
}

fn count_lanes(lanes: vec2<u32>) -> u32 { return countOneBits(lanes.x) + countOneBits(lanes.y); }

// Each wave ranks its own items among those with the same digit. Then each thread finds where every wave's items with
// its digit start, and last the items are written there.
fn order_tile(invocation: Invocation, digit_start: u32) {
    let thread = index_in_block(invocation);
    let pairs = BLOCK / invocation.lanes / 2u;
    for (var pair = 0u; pair < pairs; pair++) { atomicStore(&wave_counts[pair][thread], 0u); }
    workgroupBarrier();

    let shift = invocation.wave % 2u * 16u;
    let in_word = (1u << (invocation.lane % 32u)) - 1u;
    let earlier_lanes = select(vec2(in_word, 0u), vec2(NONE, in_word), invocation.lane >= 32u);
    var ranks: array<u32, ITEMS>;
    for (var k = 0u; k < ITEMS; k++) {
        let digit = digit_of(own[k].x);
        let peers = lanes_with(digit);
        let earlier = count_lanes(peers & earlier_lanes);
        var counted = 0u;
        if earlier == 0u { counted = atomicAdd(&wave_counts[invocation.wave / 2u][digit], count_lanes(peers) << shift); }
        // The shuffle waits for this round's atomic, which so comes before the next round's.
        let leader = select(32u + firstTrailingBit(peers.y), firstTrailingBit(peers.x), peers.x != 0u);
        ranks[k] = ((subgroupShuffle(counted, leader) >> shift) & 0xffffu) + earlier;
    }
    workgroupBarrier();

    var start = digit_start;
    for (var pair = 0u; pair < pairs; pair++) {
        let both = atomicLoad(&wave_counts[pair][thread]);
        let later_start = start + (both & 0xffffu);
        atomicStore(&wave_counts[pair][thread], start | (later_start << 16u));
        start = later_start + (both >> 16u);
    }
    workgroupBarrier();
    for (var k = 0u; k < ITEMS; k++) {
        let starts = atomicLoad(&wave_counts[invocation.wave / 2u][digit_of(own[k].x)]);
        ordered[((starts >> shift) & 0xffffu) + ranks[k]] = own[k];
    }
}
