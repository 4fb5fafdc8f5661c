// Copies rows between their slots and `outside`, which is their home or a buffer of packed rows, and writes initial
// values.
//
// move_rows: a team of `lanes` threads per move of one group. Copies the row one way, or for a swap both ways, if its
//   slot is in one of three bound pages and its other end is in the bound page of `outside`.
// publish_moves: one thread per move. Copies some of a list's moves, and their count, to where workers can read them.
// init_rows: one thread per word. Writes the initial values of the part of a table that is in one page.

struct MoveList { count: u32, @align(16) moves: array<Move> }

@group(0) @binding(0) var<uniform> p: TransferParams;
@group(0) @binding(1) var<storage> list: MoveList;
@group(0) @binding(2) var<storage> ends: array<u32>;
@group(0) @binding(3) var<storage, read_write> published: MoveList;
@group(0) @binding(4) var<storage, read_write> outside: array<u32>;
@group(0) @binding(5) var<storage, read_write> slots0: array<u32>;
@group(0) @binding(6) var<storage, read_write> slots1: array<u32>;
@group(0) @binding(7) var<storage, read_write> slots2: array<u32>;

// The index within a page of the array's row `index`, or NONE if the page does not hold it.
fn index_in(page: PageView, index: Wide) -> u32 {
    let position = wide_sub(index, page.first);
    return select(NONE, position.x, wide_below(position, wide(page.rows)));
}

fn word_of(page: PageView, row: u32, word: u32) -> u32 {
    return select(page.state_start + row * page.state_pitch + word - p.words, row * page.pitch + word, word < p.words);
}

fn load_slot(page: u32, word: u32) -> u32 {
    if page == 0u { return slots0[word]; }
    if page == 1u { return slots1[word]; }
    return slots2[word];
}

fn store_slot(page: u32, word: u32, bits: u32) {
    if page == 0u { slots0[word] = bits; } else if page == 1u { slots1[word] = bits; } else { slots2[word] = bits; }
}

// The first and end positions of the moves that this launch is for.
fn own_positions() -> vec2<u32> {
    let first = select(0u, ends[max(p.first_bucket, 1u) - 1u], p.first_bucket > 0u);
    return clamp(min(vec2(first, ends[p.end_bucket - 1u]), vec2(list.count)), vec2(p.first_position), vec2(p.end_position));
}

@compute @workgroup_size(BLOCK)
fn move_rows(thread: Thread) {
    let own = own_positions();
    for (var position = own.x + thread.number.x / p.lanes; position < own.y; position += thread_count(thread.blocks) / p.lanes) {
        let listed = list.moves[position];
        let page = u32(listed.slot >= p.slots[1].first.x) + u32(listed.slot >= p.slots[2].first.x);
        let slot_row = index_in(p.slots[page], wide(listed.slot));
        let row = select(index_in(p.outside, listed.place), position - own.x, p.cell_words > 0u);
        if slot_row == NONE || row == NONE { continue; }
        let start = (own.x - p.first_position) * p.cell_words + row * p.outside.pitch;
        let kind = listed.tag % MOVE_KINDS;
        for (var word = select(0u, p.words, kind == STATE_ONLY) + thread.number.x % p.lanes; word < p.words + p.state; word += p.lanes) {
            let slot_word = word_of(p.slots[page], slot_row, word);
            var leaving = 0u;
            if p.inward == 0u || kind == SWAP { leaving = load_slot(page, slot_word); }
            if p.inward != 0u { store_slot(page, slot_word, outside[start + word]); }
            if p.inward == 0u || kind == SWAP { outside[start + word] = leaving; }
        }
    }
}

@compute @workgroup_size(BLOCK)
fn publish_moves(thread: Thread) {
    let own = own_positions();
    if thread.number.x == 0u { published.count = own.y - own.x; }
    for (var number = thread.number.x; number < own.y - own.x; number += thread_count(thread.blocks)) {
        published.moves[number] = list.moves[own.x + number];
    }
}

fn initial_bits(row_hash: u32, column: u32) -> u32 {
    let steps = bitcast<i32>(mix_bits(row_hash ^ mix_bits(column + p.column_salt))) >> 8u;
    return select(bitcast<u32>(f32(steps) * p.step), 0u, p.step == 0.0 || column >= p.width);
}

@compute @workgroup_size(BLOCK)
fn init_rows(thread: Thread) {
    for (var number = thread.number.x; number < p.rows * p.words; number += thread_count(thread.blocks)) {
        let key = wide_add(p.first_key, wide(number / p.words));
        let word = number % p.words;
        let row_hash = mix_bits(mix_bits(key.x ^ p.row_salt) + key.y);
        var bits = 0u;
        if p.encoding == FORMAT_F32 { bits = initial_bits(row_hash, word); }
        if p.encoding == FORMAT_F16 || p.encoding == FORMAT_BF16 {
            let odd = narrow(p.encoding, initial_bits(row_hash, 2u * word + 1u));
            bits = narrow(p.encoding, initial_bits(row_hash, 2u * word)) | (odd << 16u);
        }
        outside[word_of(p.outside, p.first_in_page + number / p.words, word)] = bits;
    }
}
