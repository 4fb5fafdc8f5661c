// The forward pass for pooled bags. A bag is summed in position order, so its bits do not depend on where its rows are.
//
// pool: one thread per chunk of a bag's sum, for some features of up to four groups and one window of the output. Reads
//   offsets, slots, weights and up to four pages of rows; writes the output.
// pool_long: takes the bags of at least `long_bag` ids, which `pool` leaves out because one would outlast all the rest.
//   A block takes some columns of one bag. All its threads load rows, and a few add them up in position order.
// gather_rows: for rows on more pages than a launch can bind, which are copied together first, a window of positions at
//   a time. A thread takes a chunk of a position's row, and decodes it into `gathered` if it is in `page0`. `pool` then
//   reads the copy as `page0`, and goes on from the sums so far, which keeps their order.

@group(0) @binding(0) var<uniform> p: PoolParams;
@group(0) @binding(1) var<uniform> verdict_kind: u32;
@group(0) @binding(2) var<storage> features: array<Feature>;
@group(0) @binding(3) var<storage> offsets: array<u32>;
@group(0) @binding(4) var<storage> slots: array<Slot>;
@group(0) @binding(5) var<storage, read_write> gathered: array<Chunk>;

var<private> slot_shift: u32;

fn turn_to(feature: Feature) {
    row_width = feature.width;
    slot_shift = p.slot_shifts[feature.group - p.first_group];
}

fn row_at(position: u32, end: u32, chunk: u32) -> Stored {
    if position >= end { return Stored(); }
    let slot = slots[position];
    if slot == NONE { return Stored(); }
    if p.gathered != 0u { return load_stored(0u, (position - p.first_position) * 4u * chunk_count(), chunk); }
    let index = slot + slot_shift;
    if index < p.page_starts.y { return load_stored(0u, index * p.pitches.x, chunk); }
    if index < p.page_starts.z { return load_stored(1u, (index - p.page_starts.y) * p.pitches.y, chunk); }
    if index < p.page_starts.w { return load_stored(2u, (index - p.page_starts.z) * p.pitches.z, chunk); }
    return load_stored(3u, (index - p.page_starts.w) * p.pitches.w, chunk);
}

// The weights of four positions.
fn weights_at(position: u32, end: u32) -> vec4<f32> {
    if p.weights_start == 0u { return vec4(1.0); }
    let positions = position + vec4(0u, 1u, 2u, 3u);
    let at = p.weights_start + min(positions, vec4(end - 1u));
    return bitcast<vec4<f32>>(select(vec4(0u), vec4(slots[at.x], slots[at.y], slots[at.z], slots[at.w]), positions < vec4(end)));
}

// A bag's output. Adding zero turns -0 into 0, which the zeros that pad a window of positions may or may not have done.
fn finished(sum: Chunk, length: u32) -> Chunk {
    let total = rounded4(sum + hidden_zeros());
    if p.mean == 0u { return total; }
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
fn pool(thread: Thread) {
    for (var number = p.first_tile * POOL_TILE + thread.number.x; number < p.end_tile * POOL_TILE; number += thread_count(thread.blocks)) {
        let feature = features[feature_of(number / POOL_TILE)];
        turn_to(feature);
        let in_feature = number - feature.first_tile * POOL_TILE;
        let chunk = in_feature % chunk_count();
        let sample = in_feature / chunk_count();
        let element = feature.first_element + sample * feature.pitch + 4u * chunk;
        if sample >= feature.samples || element < p.first_element || element >= p.end_element { continue; }
        var bounds = vec2(offsets[feature.first_bag + sample], offsets[feature.first_bag + sample + 1u]);
        if verdict_kind == BAD_OFFSET { bounds = vec2(0u); }
        if bounds.y - bounds.x >= p.long_bag { continue; }
        let first = max(bounds.x, p.first_position);
        let end = min(bounds.y, p.end_position);

        var sum = hidden_zeros();
        if p.first_position > 0u {
            if first >= end { continue; }
            sum = load_output(element - p.first_element, chunk);
        }
        for (var position = first; position < end; position += 4u) {
            let a = row_at(position, end, chunk);
            let b = row_at(position + 1u, end, chunk);
            let c = row_at(position + 2u, end, chunk);
            let d = row_at(position + 3u, end, chunk);
            if p.weights_start == 0u {
                sum = rounded4(rounded4(sum + decode(a, chunk)) + decode(b, chunk));
                sum = rounded4(rounded4(sum + decode(c, chunk)) + decode(d, chunk));
            } else {
                let factors = weights_at(position, end);
                sum = add_product(add_product(sum, decode(a, chunk), factors.x), decode(b, chunk), factors.y);
                sum = add_product(add_product(sum, decode(c, chunk), factors.z), decode(d, chunk), factors.w);
            }
        }
        if first < end && end == bounds.y { sum = finished(sum, bounds.y - bounds.x); }
        store_output(element - p.first_element, chunk, sum);
    }
}

const LONG_TEAMS = BLOCK / LONG_BAG_CHUNKS;
const LONG_LOADS = 6u;
const LONG_ROWS = LONG_TEAMS * LONG_LOADS;

var<workgroup> long_rows: array<array<Chunk, LONG_BAG_CHUNKS>, LONG_ROWS>;
var<workgroup> long_weights: array<f32, LONG_ROWS>;

// The bag that holds a position, or `bags` for padding. There is at least one bag, or `pool_long` is not launched.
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
        for (var k = 0u; k < LONG_LOADS; k++) { stored[k] = row_at(first + k * LONG_TEAMS + team, select(0u, end, live), chunk); }
        if thread < LONG_ROWS { long_weights[thread] = weights_at(first + thread, end).x; }
        for (var k = 0u; k < LONG_LOADS; k++) { long_rows[k * LONG_TEAMS + team][lane] = decode(stored[k], chunk); }
        workgroupBarrier();
        for (var four = 0u; team == 0u && four < min(LONG_ROWS, end - first); four += 4u) {
            for (var k = 0u; k < 4u; k++) { sum = add_product(sum, long_rows[four + k][lane], long_weights[four + k]); }
        }
        workgroupBarrier();
    }
    if live && team == 0u { store_output(element - p.first_element, chunk, finished(sum, end - start)); }
}

@compute @workgroup_size(BLOCK)
fn gather_rows(thread: Thread) {
    row_width = p.width;
    for (var number = thread.number.x; number < (p.end_position - p.first_position) * chunk_count(); number += thread_count(thread.blocks)) {
        let slot = slots[p.first_position + number / chunk_count()];
        let chunk = number % chunk_count();
        if slot >= p.first_slot && slot < p.end_slot {
            gathered[number] = decode(load_stored(0u, (slot - p.first_slot) * p.pitches.x, chunk), chunk);
        }
    }
}
