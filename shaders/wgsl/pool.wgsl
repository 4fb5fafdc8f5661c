// pool: a thread a chunk of a bag's sum, for some features of one group and one window of the output.
// Reads offsets, slots, weights and up to four pages of rows; writes the output.
//
// Rows on more pages are gathered first, a stretch of positions at a time:
// gather_rows: a thread a chunk of a position's row. Decodes those that are in `page0` into `gathered`.
// pool then reads that copy as `page0`, and goes on from the sums so far, which keeps their order.

struct PoolParams {
    // The first slot of each page; NONE for a page that is not in use.
    page_starts: vec4<u32>,
    width: u32,
    first_feature: u32,
    end_feature: u32,
    first_tile: u32,
    end_tile: u32,
    usual_tiles: u32,
    first_cell: u32,
    end_cell: u32,
    weights_start: u32,
    mean: u32,
    gathered: u32,
    first_position: u32,
    end_position: u32,
    @size(12) padding: u32,
}

@group(0) @binding(0) var<uniform> p: PoolParams;
@group(0) @binding(1) var<uniform> verdict_kind: u32;
@group(0) @binding(2) var<storage> features: array<Feature>;
@group(0) @binding(3) var<storage> offsets: array<u32>;
@group(0) @binding(4) var<storage> slots: array<u32>;
@group(0) @binding(5) var<storage, read_write> gathered: array<Chunk>;

fn row_at(position: u32, end: u32, chunk: u32) -> Stored {
    if position >= end { return Stored(); }
    let slot = slots[position];
    if slot == NONE { return Stored(); }
    if p.gathered != 0u { return load_stored(0u, position - p.first_position, chunk); }
    if slot < p.page_starts.y { return load_stored(0u, slot - p.page_starts.x, chunk); }
    if slot < p.page_starts.z { return load_stored(1u, slot - p.page_starts.y, chunk); }
    if slot < p.page_starts.w { return load_stored(2u, slot - p.page_starts.z, chunk); }
    return load_stored(3u, slot - p.page_starts.w, chunk);
}

// The weights of four positions.
fn weights_at(position: u32, end: u32) -> vec4<f32> {
    // Drivers may regroup a chain of plain additions, which would make a sum depend on where a stretch begins.
    if p.weights_start == 0u { return vec4(f32(min(p.width, 1u))); }
    let positions = position + vec4(0u, 1u, 2u, 3u);
    let at = p.weights_start + min(positions, vec4(end - 1u));
    return bitcast<vec4<f32>>(select(vec4(0u), vec4(slots[at.x], slots[at.y], slots[at.z], slots[at.w]), positions < vec4(end)));
}

fn feature_of(tile: u32) -> u32 {
    // Exact when the features have equally many bags.
    let guess = min(p.first_feature + (tile - p.first_tile) / p.usual_tiles, p.end_feature - 1u);
    let tiles = (features[guess].samples * chunk_count() + POOL_TILE - 1u) / POOL_TILE;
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
    for (var number = p.first_tile * POOL_TILE + thread.number.x; number < p.end_tile * POOL_TILE; number += thread_count(thread)) {
        let feature = features[feature_of(number / POOL_TILE)];
        let in_feature = number - feature.first_tile * POOL_TILE;
        let chunk = in_feature % chunk_count();
        let sample = in_feature / chunk_count();
        let cell = feature.first_cell + sample * feature.pitch + 4u * chunk;
        if sample >= feature.samples || cell < p.first_cell || cell >= p.end_cell { continue; }
        var bounds = vec2(offsets[feature.first_bag + sample], offsets[feature.first_bag + sample + 1u]);
        if verdict_kind == BAD_OFFSET { bounds = vec2(0u); }
        let first = max(bounds.x, p.first_position);
        let end = min(bounds.y, p.end_position);

        var sum = Chunk();
        if p.first_position > 0u {
            if first >= end { continue; }
            sum = load_output(cell - p.first_cell, chunk);
        }
        for (var position = first; position < end; position += 4u) {
            let a = row_at(position, end, chunk);
            let b = row_at(position + 1u, end, chunk);
            let c = row_at(position + 2u, end, chunk);
            let d = row_at(position + 3u, end, chunk);
            let factors = weights_at(position, end);
            sum = fma(decode(a, chunk), factors.xxxx, sum);
            sum = fma(decode(b, chunk), factors.yyyy, sum);
            sum = fma(decode(c, chunk), factors.zzzz, sum);
            sum = fma(decode(d, chunk), factors.wwww, sum);
        }
        if p.mean != 0u && first < end && end == bounds.y { sum *= 1.0 / f32(bounds.y - bounds.x); }
        store_output(cell - p.first_cell, chunk, sum);
    }
}

@compute @workgroup_size(BLOCK)
fn gather_rows(thread: Thread) {
    for (var number = thread.number.x; number < (p.end_position - p.first_position) * chunk_count(); number += thread_count(thread)) {
        let slot = slots[p.first_position + number / chunk_count()];
        let chunk = number % chunk_count();
        if slot >= p.page_starts.x && slot < p.page_starts.y {
            gathered[number] = decode(load_stored(0u, slot - p.page_starts.x, chunk), chunk);
        }
    }
}
