// Decodes a group's rows, which are `row_width` wide. A thread works on a chunk of a row: four columns, or what is left
// at the row's end. The module also has one of words1, words2 and words4.wgsl, which loads and stores a chunk, and one
// of teams_block and teams_wave.wgsl, which adds up a team's lanes. A `row` argument is a row's number among those of
// the launch's pages: hotrow-wgpu's pages.rs explains that, and the lines that start with `#`.

override ENCODING = FORMAT_F32;
override RULE = SGD;
// The chunks of a row that a thread holds, and for an update whether a row has more than its team holds.
override HELD = 1u;
override WIDE = false;
// Whether a forward pass has per-sample weights, and whether it takes the mean.
override WEIGHTED = false;
override MEAN = false;
// Whether the device is emulated. Mesa 22 would compile a shader that asks `converts_exactly` anew for each launch, and leak.
override SOFTWARE = false;

// The width of the rows in hand. Each entry point sets it, since one launch may serve several groups.
var<private> row_width: u32;

alias Chunk = vec4<f32>;
// A chunk as it is in memory, so that several loads can be in flight before any is decoded: four f32, two pairs of
// 16-bit weights, or a header and a word of codes. All zeros decodes as zeros.
alias Stored = vec4<u32>;
// Two chunks of one row, for which `load_two` finds the page only once.
struct StoredTwo { one: Stored, other: Stored }
// A thread's chunks of a row. It has HELD of them, one or two. They are named, and not in an array, because FXC takes many
// seconds over loops that index arrays.
struct Held { one: Chunk, other: Chunk }

// A kernel that only reads rows binds `page`, and one that changes them `weights`.
#each page: @group(0) @binding(100 + $) var<storage> page$: array<Unit>;
#each page: @group(0) @binding(200 + $) var<storage, read_write> weights$: array<Unit>;

fn load_stored(row: u32, chunk: u32) -> Stored { return load_two(row, chunk, 0u).one; }

fn chunk_count() -> u32 { return (row_width + 3u) / 4u; }

// The indices of a chunk's four columns, from `first`. Columns past the row's end repeat the index of its last.
fn chunk_indices(first: u32, chunk: u32) -> vec4<u32> {
    return first + min(vec4(0u, 1u, 2u, 3u), vec4(row_width - 1u - 4u * chunk));
}

// Zeroes the columns past the row's end.
fn within_row(values: Chunk, chunk: u32) -> Chunk {
    return select(Chunk(), values, 4u * chunk + vec4(0u, 1u, 2u, 3u) < vec4(row_width));
}

// The device's own conversion from f16 is several times as fast as `widen`, but may flush subnormals or lose infinity.
fn converts_exactly() -> bool {
    return all(bitcast<vec2<u32>>(unpack2x16float(0x7c000001u | p.zero)) == vec2(bitcast<u32>(SMALLEST_F16), INFINITY_BITS));
}

fn widen_pair(format: u32, word: u32) -> vec2<f32> {
    if format == FORMAT_F16 && !SOFTWARE && converts_exactly() { return unpack2x16float(word); }
    return bitcast<vec2<f32>>(vec2(widen(format, word & 0xffffu), widen(format, word >> 16u)));
}

// A code times an f16 scale is exact, so a compiler may fuse the bias's addition or not.
fn dequantized(codes: vec4<u32>, header: vec2<f32>) -> Chunk { return rounded4(Chunk(codes) * header.x + header.y); }

// Columns past the row's end may hold anything.
fn decode(stored: Stored, chunk: u32) -> Chunk {
    if ENCODING == FORMAT_F32 { return bitcast<Chunk>(stored); }
    if ENCODING == FORMAT_F16 || ENCODING == FORMAT_BF16 {
        return Chunk(widen_pair(ENCODING, stored.x), widen_pair(ENCODING, stored.y));
    }
    var codes = (vec4(stored.y) >> vec4(0u, 8u, 16u, 24u)) & vec4(255u);
    if ENCODING == FORMAT_INT4 {
        // A GPU can pick a byte as it converts it. So the codes are made bytes, in a way that the compiler cannot undo.
        let bytes = (vec2(stored.y, stored.y >> 4u) & vec2(0x0f0f0f0fu)) | vec2(p.zero);
        codes = (bytes.xyxy >> (vec4(0u, 0u, 8u, 8u) + chunk % 2u * 16u)) & vec4(255u);
    }
    return dequantized(codes, widen_pair(FORMAT_F16, stored.x));
}
