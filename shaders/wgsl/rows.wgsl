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

// Set by a kernel that has asked `converts_exactly` ahead of a loop, so that the loop need not.
var<private> is_known_to_convert: bool;

fn widen_pair(format: u32, word: u32) -> vec2<f32> {
    if format == FORMAT_F16 && !SOFTWARE && (is_known_to_convert || converts_exactly()) { return unpack2x16float(word); }
    return bitcast<vec2<f32>>(vec2(widen(format, word & 0xffffu), widen(format, word >> 16u)));
}

// A GPU is slow to convert integers, and quick to widen f16. So each code is read as a subnormal f16, which is the code
// times 2^-24. Its product with the scale is exact, so a compiler may fuse the bias's addition or not.
fn dequantized(stored: Stored, chunk: u32) -> Chunk {
    let word = stored.y;
    var codes = Chunk(widen_pair(FORMAT_F16, word & 0x00ff00ffu), widen_pair(FORMAT_F16, (word >> 8u) & 0x00ff00ffu)).xzyw;
    if ENCODING == FORMAT_INT4 {
        // Each pair has a code of the word's first chunk, and one of its second.
        let pairs = (vec4(word) >> vec4(0u, 4u, 8u, 12u)) & vec4(0x000f000fu);
        let low = Chunk(widen_pair(FORMAT_F16, pairs.x), widen_pair(FORMAT_F16, pairs.y));
        let high = Chunk(widen_pair(FORMAT_F16, pairs.z), widen_pair(FORMAT_F16, pairs.w));
        codes = select(Chunk(low.xz, high.xz), Chunk(low.yw, high.yw), (chunk & 1u) == 1u);
    }
    let header = widen_pair(FORMAT_F16, stored.x);
    return rounded4(codes * (header.x * 16777216.0) + header.y);
}

// Columns past the row's end may hold anything.
fn decode(stored: Stored, chunk: u32) -> Chunk {
    if ENCODING == FORMAT_F32 { return bitcast<Chunk>(stored); }
    if ENCODING == FORMAT_F16 || ENCODING == FORMAT_BF16 {
        return Chunk(widen_pair(ENCODING, stored.x), widen_pair(ENCODING, stored.y));
    }
    return dequantized(stored, chunk);
}
