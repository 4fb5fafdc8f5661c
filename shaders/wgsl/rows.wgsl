// Decodes a group's rows, which are `row_width` wide. A thread works on a chunk of a row: four columns, or what is left
// at the row's end. The module also has one of words1, words2 and words4.wgsl, which loads and stores a chunk, and one
// of teams_block and teams_wave.wgsl, which adds up a team's lanes. A `start` argument is the word of a page at which a
// row starts.

override ENCODING = FORMAT_F32;
override RULE = SGD;
// The chunks that a lane holds in an update, and whether a row has more than its team holds.
override HELD = 1u;
override WIDE = false;

// The width of the rows in hand. Each entry point sets it, since one launch may serve several groups.
var<private> row_width: u32;

alias Chunk = vec4<f32>;
// A chunk as it is in memory, so that several loads can be in flight before any is decoded: four f32, two pairs of
// 16-bit weights, or a header and a word of codes. All zeros decodes as zeros.
alias Stored = vec4<u32>;

@group(0) @binding(20) var<storage> page0: array<Unit>;
@group(0) @binding(21) var<storage> page1: array<Unit>;
@group(0) @binding(22) var<storage> page2: array<Unit>;
@group(0) @binding(23) var<storage> page3: array<Unit>;
// The page of a kernel that takes one at a time.
@group(0) @binding(24) var<storage, read_write> weights: array<Unit>;

fn unit_at(page: u32, index: u32) -> Unit {
    if page == 0u { return page0[index]; }
    if page == 1u { return page1[index]; }
    if page == 2u { return page2[index]; }
    return page3[index];
}

fn chunk_count() -> u32 { return (row_width + 3u) / 4u; }

// The indices of a chunk's four columns, from `first`. Columns past the row's end repeat the index of its last.
fn chunk_indices(first: u32, chunk: u32) -> vec4<u32> {
    return first + min(vec4(0u, 1u, 2u, 3u), vec4(row_width - 1u - 4u * chunk));
}

// Zeroes the columns past the row's end.
fn within_row(values: Chunk, chunk: u32) -> Chunk {
    return select(Chunk(), values, 4u * chunk + vec4(0u, 1u, 2u, 3u) < vec4(row_width));
}

fn widen_pair(format: u32, word: u32) -> vec2<f32> {
    return bitcast<vec2<f32>>(vec2(widen(format, word & 0xffffu), widen(format, word >> 16u)));
}

// Columns past the row's end may hold anything.
fn decode(stored: Stored, chunk: u32) -> Chunk {
    if ENCODING == FORMAT_F32 { return bitcast<Chunk>(stored); }
    if ENCODING == FORMAT_F16 || ENCODING == FORMAT_BF16 {
        return Chunk(widen_pair(ENCODING, stored.x), widen_pair(ENCODING, stored.y));
    }
    let bits = select(4u, 8u, ENCODING == FORMAT_INT8);
    let codes = (vec4(stored.y) >> ((4u * chunk + vec4(0u, 1u, 2u, 3u)) * bits % 32u)) & vec4((1u << bits) - 1u);
    let header = widen_pair(FORMAT_F16, stored.x);
    return add_product(header.yyyy, Chunk(codes), header.x);
}
