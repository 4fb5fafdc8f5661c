// The forward pass for pooled bags. A bag is summed in position order, so its bits do not depend on where its rows are.
//
// pool: a thread takes HELD chunks of a bag's sum, for some features and windows of the output. Reads
//   offsets, slots, weights and the pages of rows that those features reach; writes the output.
// pool_long: takes the bags of at least `long_bag` ids, which `pool` leaves out because one would outlast all the rest.
//   A block takes some columns of one bag. All its threads load rows, and a few add them up in position order.

@group(0) @binding(0) var<uniform> p: PoolParams;
@group(0) @binding(1) var<uniform> verdict_kind: u32;
@group(0) @binding(2) var<storage> features: array<Feature>;
@group(0) @binding(3) var<storage> offsets: array<u32>;
@group(0) @binding(4) var<storage> slots: array<Slot>;

// What to add to a slot of the feature in hand to get its row's number among the pages.
var<private> slot_shift: u32;

fn turn_to(feature: Feature) {
    row_width = feature.width;
    slot_shift = of_group(p.slot_shifts, feature.group - p.first_group);
}

fn slot_at(position: u32, end: u32) -> Slot { return select(NONE, slots[position], position < end); }

// A thread's two chunks are half a row apart, or side by side if one word has the codes of both.
fn chunks_apart() -> u32 { return select(chunk_count() / 2u, 1u, ENCODING == FORMAT_INT4) * (HELD - 1u); }

fn row_in(slot: Slot, chunk: u32) -> StoredTwo {
    if slot == NONE { return StoredTwo(); }
    return load_two(slot + slot_shift, chunk, chunks_apart());
}

fn weight_at(position: u32, end: u32) -> f32 {
    if !WEIGHTED { return 1.0; }
    return bitcast<f32>(select(0u, slots[p.weights_start + min(position, end - 1u)], position < end));
}

fn decode_two(stored: StoredTwo, chunk: u32) -> Held {
    // A compiler does not see for itself that these are the two halves of one word.
    if ENCODING == FORMAT_INT4 && HELD == 2u { return Held(decode(stored.one, 0u), decode(stored.one, 1u)); }
    return Held(decode(stored.one, chunk), decode(stored.other, chunk + chunks_apart()));
}

// Adds the rows of two positions, from `position` on, to a thread's sums.
fn add_two_rows(sums: Held, early: StoredTwo, late: StoredTwo, position: u32, end: u32, chunk: u32) -> Held {
    let first = decode_two(early, chunk);
    let second = decode_two(late, chunk);
    if !WEIGHTED {
        return Held(rounded4(rounded4(sums.one + first.one) + second.one), rounded4(rounded4(sums.other + first.other) + second.other));
    }
    let factors = vec2(weight_at(position, end), weight_at(position + 1u, end));
    return Held(
        add_product(add_product(sums.one, first.one, factors.x), second.one, factors.y),
        add_product(add_product(sums.other, first.other, factors.x), second.other, factors.y),
    );
}

fn sum_bag(start: u32, end: u32, chunk: u32) -> Held {
    var sums = Held(hidden_zeros(), hidden_zeros());
    var position = start;
    // A thread keeps four chunks in flight, or eight of the small quantized ones.
    let takes_four_rows = HELD == 1u || ENCODING == FORMAT_INT8 || ENCODING == FORMAT_INT4;
    for (; takes_four_rows && position + 3u < end; position += 4u) {
        let found = vec4(slots[position], slots[position + 1u], slots[position + 2u], slots[position + 3u]);
        let a = row_in(found.x, chunk);
        let b = row_in(found.y, chunk);
        let c = row_in(found.z, chunk);
        let d = row_in(found.w, chunk);
        sums = add_two_rows(add_two_rows(sums, a, b, position, end, chunk), c, d, position + 2u, end, chunk);
    }
    for (; position < end; position += 2u) {
        let found = vec2(slots[position], slot_at(position + 1u, end));
        sums = add_two_rows(sums, row_in(found.x, chunk), row_in(found.y, chunk), position, end, chunk);
    }
    return sums;
}

// A bag's output. Adding zero turns -0 into 0, which the zeros that pad a window of positions may or may not have done.
fn finished(sum: Chunk, length: u32) -> Chunk {
    let total = rounded4(sum + hidden_zeros());
    if !MEAN { return total; }
    return rounded4(total * rounded(1.0 / f32(length)));
}

fn feature_of(tile: u32) -> u32 {
    // Exact when the features have equally many tiles.
    let guess = min(p.first_feature + (tile - p.first_tile) / p.usual_tiles, p.end_feature - 1u);
    let tiles = (features[guess].samples * ((features[guess].width + 3u) / 4u) + POOL_TILE - 1u) / POOL_TILE;
    if tile - features[guess].first_tile < tiles { return guess; }
    var first = p.first_feature + 1u;
    var end = p.end_feature;
    while first < end {
        let middle = (first + end) / 2u;
        if features[middle].first_tile <= tile { first = middle + 1u; } else { end = middle; }
    }
    return first - 1u;
}

@compute @workgroup_size(BLOCK)
fn pool(@builtin(workgroup_id) block: vec3<u32>, @builtin(num_workgroups) blocks: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    // A block takes a part of one tile, so its threads share a feature, which a GPU then holds once for a whole wave.
    let parts_a_tile = POOL_TILE / HELD / BLOCK;
    for (var part = p.first_tile * parts_a_tile + block.x; part < p.end_tile * parts_a_tile; part += blocks.x) {
        let feature = features[feature_of(part / parts_a_tile)];
        turn_to(feature);
        let in_feature = (part - feature.first_tile * parts_a_tile) * BLOCK + thread;
        let lanes = chunk_count() / HELD;
        let chunk = in_feature % lanes * select(1u, HELD, ENCODING == FORMAT_INT4);
        let sample = in_feature / lanes;
        let element = feature.first_element + sample * feature.pitch + 4u * chunk;
        if sample >= feature.samples || element < p.first_element || element >= p.end_element { continue; }
        var bounds = vec2(offsets[feature.first_bag + sample], offsets[feature.first_bag + sample + 1u]);
        if verdict_kind == BAD_OFFSET || p.only_zeroes != 0u { bounds = vec2(0u); }
        if bounds.y - bounds.x >= p.long_bag { continue; }
        var sums: Held;
        // The compiler makes a copy of the loop for each branch, and the first has only the quick way to widen f16.
        if ENCODING != FORMAT_F32 && ENCODING != FORMAT_BF16 && !SOFTWARE && converts_exactly() {
            is_known_to_convert = true;
            sums = sum_bag(bounds.x, bounds.y, chunk);
        } else {
            is_known_to_convert = false;
            sums = sum_bag(bounds.x, bounds.y, chunk);
        }
        let length = max(bounds.y - bounds.x, 1u);
        store_output(element, chunk, finished(sums.one, length));
        if HELD > 1u { store_output(element + 4u * chunks_apart(), chunk + chunks_apart(), finished(sums.other, length)); }
    }
}

const LONG_TEAMS = BLOCK / LONG_BAG_CHUNKS;
const LONG_LOADS = 6u;
const LONG_ROWS = LONG_TEAMS * LONG_LOADS;

var<workgroup> long_rows: array<array<Chunk, LONG_BAG_CHUNKS>, LONG_ROWS>;
var<workgroup> long_weights: array<f32, LONG_ROWS>;

// The bag that holds a position, or `bags` for padding. There must be at least one bag.
fn bag_of(position: u32) -> u32 {
    let guess = min(u32((f32(position) + 0.5) * p.bags_per_id), p.bags - 1u);
    // FXC takes the result of a function with an early return to differ between threads, and then refuses the barriers.
    let is_right = offsets[guess] <= position && position < offsets[guess + 1u];
    var first = select(0u, guess, is_right);
    var end = select(p.bags, guess, is_right);
    while first < end {
        let middle = (first + end) / 2u;
        if offsets[middle + 1u] <= position { first = middle + 1u; } else { end = middle; }
    }
    return first;
}

@compute @workgroup_size(BLOCK)
fn pool_long(@builtin(workgroup_id) block: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if verdict_kind == BAD_OFFSET { return; }
    let blocks_a_bag = (p.width + 4u * LONG_BAG_CHUNKS - 1u) / (4u * LONG_BAG_CHUNKS);
    // Every long bag covers a multiple of `long_bag`. The blocks of the first such position take the bag.
    let anchor = block.x / blocks_a_bag * p.long_bag;
    let bag = bag_of(anchor);
    if bag == p.bags { return; }
    let start = offsets[bag];
    let end = offsets[bag + 1u];
    if end - start < p.long_bag || anchor - start >= p.long_bag { return; }
    var number = p.first_feature;
    while number < p.end_feature && bag - features[number].first_bag >= features[number].samples { number++; }
    if number == p.end_feature { return; }
    turn_to(features[number]);
    let first_chunk = block.x % blocks_a_bag * LONG_BAG_CHUNKS;
    if 4u * first_chunk >= features[number].width { return; }

    let team = thread / LONG_BAG_CHUNKS;
    let lane = thread % LONG_BAG_CHUNKS;
    let chunk = first_chunk + lane;
    let element = features[number].first_element + (bag - features[number].first_bag) * features[number].pitch + 4u * chunk;
    let live = chunk < chunk_count() && element >= p.first_element && element < p.end_element;
    var sum = hidden_zeros();
    for (var first = start; first < end; first += LONG_ROWS) {
        var stored: array<Stored, LONG_LOADS>;
        for (var k = 0u; k < LONG_LOADS; k++) { stored[k] = row_in(slot_at(first + k * LONG_TEAMS + team, select(0u, end, live)), chunk).one; }
        if thread < LONG_ROWS { long_weights[thread] = weight_at(first + thread, end); }
        for (var k = 0u; k < LONG_LOADS; k++) { long_rows[k * LONG_TEAMS + team][lane] = decode(stored[k], chunk); }
        workgroupBarrier();
        for (var four = 0u; team == 0u && four < min(LONG_ROWS, end - first); four += 4u) {
            for (var k = 0u; k < 4u; k++) { sum = add_product(sum, long_rows[four + k][lane], long_weights[four + k]); }
        }
        workgroupBarrier();
    }
    if live && team == 0u { store_output(element, chunk, finished(sum, end - start)); }
}
