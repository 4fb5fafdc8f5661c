// pool: a thread a chunk of a bag's sum, for some features of one group and the samples in one window of the output.
// Reads offsets, slots and up to four pages of rows; writes the output.
//
// Rows on more pages are gathered first, a stretch of positions at a time:
// gather_rows: a thread a chunk of a position's row. Copies those that are in `page0` to `gathered`.
// pool then reads that copy as `page0`, and goes on from the sums so far, which keeps their order.

struct PoolParams {
    // The first slot of each page; NONE for a page that is not in use.
    page_starts: vec4<u32>,
    chunks: u32,
    first_feature: u32,
    features: u32,
    samples: u32,
    first_sample: u32,
    window_samples: u32,
    // Where `first_sample` starts in the window, in words.
    window_skip: u32,
    output_width: u32,
    mean: u32,
    gathered: u32,
    first_position: u32,
    end_position: u32,
}

@group(0) @binding(0) var<uniform> p: PoolParams;
@group(0) @binding(1) var<uniform> verdict_kind: u32;
@group(0) @binding(2) var<storage> features: array<Feature>;
@group(0) @binding(3) var<storage> offsets: array<u32>;
@group(0) @binding(4) var<storage> slots: array<u32>;
@group(0) @binding(5) var<storage> page0: array<Chunk>;
@group(0) @binding(6) var<storage> page1: array<Chunk>;
@group(0) @binding(7) var<storage> page2: array<Chunk>;
@group(0) @binding(8) var<storage> page3: array<Chunk>;
@group(0) @binding(9) var<storage, read_write> output: array<Chunk>;
@group(0) @binding(10) var<storage, read_write> gathered: array<Chunk>;

fn row_at(position: u32, end: u32, chunk: u32) -> Chunk {
    if position >= end { return Chunk(); }
    let slot = slots[position];
    if slot == NONE { return Chunk(); }
    if p.gathered != 0u { return page0[(position - p.first_position) * p.chunks + chunk]; }
    if slot < p.page_starts.y { return page0[(slot - p.page_starts.x) * p.chunks + chunk]; }
    if slot < p.page_starts.z { return page1[(slot - p.page_starts.y) * p.chunks + chunk]; }
    if slot < p.page_starts.w { return page2[(slot - p.page_starts.z) * p.chunks + chunk]; }
    return page3[(slot - p.page_starts.w) * p.chunks + chunk];
}

@compute @workgroup_size(BLOCK)
fn pool(thread: Thread) {
    for (var number = thread.number.x; number < p.features * p.window_samples * p.chunks; number += thread_count(thread)) {
        let chunk = number % p.chunks;
        let sample = number / p.chunks % p.window_samples;
        let feature = features[p.first_feature + number / p.chunks / p.window_samples];
        let bag = feature.index * p.samples + p.first_sample + sample;
        let cell = (p.window_skip + sample * p.output_width + feature.column) / CHUNK + chunk;
        var bounds = vec2(offsets[bag], offsets[bag + 1u]);
        if verdict_kind == BAD_OFFSET { bounds = vec2(0u); }
        let first = max(bounds.x, p.first_position);
        let end = min(bounds.y, p.end_position);

        var sum = Chunk();
        if p.first_position > 0u {
            if first >= end { continue; }
            sum = output[cell];
        }
        for (var position = first; position < end; position += 4u) {
            let a = row_at(position, end, chunk);
            let b = row_at(position + 1u, end, chunk);
            let c = row_at(position + 2u, end, chunk);
            let d = row_at(position + 3u, end, chunk);
            sum = add_in_order(add_in_order(add_in_order(add_in_order(sum, a), b), c), d);
        }
        if p.mean != 0u && first < end && end == bounds.y { sum *= 1.0 / f32(bounds.y - bounds.x); }
        output[cell] = sum;
    }
}

// Drivers may regroup a chain of plain additions, which would make a sum depend on where a stretch begins.
fn add_in_order(sum: Chunk, row: Chunk) -> Chunk { return fma(row, Chunk(f32(min(p.chunks, 1u))), sum); }

@compute @workgroup_size(BLOCK)
fn gather_rows(thread: Thread) {
    for (var number = thread.number.x; number < (p.end_position - p.first_position) * p.chunks; number += thread_count(thread)) {
        let slot = slots[p.first_position + number / p.chunks];
        if slot >= p.page_starts.x && slot < p.page_starts.y {
            gathered[number] = page0[(slot - p.page_starts.x) * p.chunks + number % p.chunks];
        }
    }
}
