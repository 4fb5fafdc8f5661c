// Copies rows between their slots and `outside`, which is their home or a buffer of packed rows. The module also has one
// of moves1 and moves4.wgsl, which says what a unit is. hotrow-wgpu's pages.rs explains the lines that start with `#`.
//
// move_rows: one thread per unit of a move of one group, so that neighbours ask the link for consecutive bytes. Copies
//   the unit one way, or for a swap both ways, if the launch has the pages of both its ends.
// publish_moves: one thread per move. Copies some of a list's moves, and their count, to where workers can read them.

struct MoveList { count: u32, @align(16) moves: array<Move> }

@group(0) @binding(0) var<uniform> p: TransferParams;
@group(0) @binding(1) var<storage> list: MoveList;
@group(0) @binding(2) var<storage> ends: array<u32>;
@group(0) @binding(3) var<storage, read_write> published: MoveList;
#each slot_page: @group(0) @binding(100 + $) var<storage, read_write> slots$: array<u32>;
#each outside_page: @group(0) @binding(200 + $) var<storage, read_write> outside$: array<Unit>;

// The indices in a slot's page of the unit that starts at `word` of its packed row. Those past the end of the unit or
// the row repeat the last.
fn slot_words(slot: Slot, word: u32, page: PageEntry) -> vec4<u32> {
    let row = slot - page.start;
    let first = select(page.state_start + row * page.state_pitch + word - p.words, row * page.pitch + word, word < p.words);
    return first + min(vec4(0u, 1u, 2u, 3u), vec4(min(UNIT_WORDS, p.words + p.state - word) - 1u));
}

#each slot_page: fn load_from$(at: vec4<u32>) -> vec4<u32> { return vec4(slots$[at.x], slots$[at.y], slots$[at.z], slots$[at.w]); }
// An index may repeat, so the true last word must be written last.
#each slot_page: fn store_to$(at: vec4<u32>, words: vec4<u32>) { slots$[at.w] = words.w; slots$[at.z] = words.z; slots$[at.y] = words.y; slots$[at.x] = words.x; }

fn load_slot(slot: Slot, word: u32) -> Unit {
    #find slot_page(slot): return to_unit(load_from$(slot_words(slot, word, p.slot_page$)));
}

fn store_slot(slot: Slot, word: u32, unit: Unit) {
    #find slot_page(slot): store_to$(slot_words(slot, word, p.slot_page$), vec4(unit));
}

fn outside_unit(row: u32, word: u32, page: PageEntry) -> u32 { return ((row - page.start) * page.pitch + word) / UNIT_WORDS; }

fn load_outside(row: u32, word: u32) -> Unit {
    #find outside_page(row): return outside$[outside_unit(row, word, p.outside_page$)];
}

fn store_outside(row: u32, word: u32, unit: Unit) {
    #find outside_page(row): outside$[outside_unit(row, word, p.outside_page$)] = unit;
}

// The first and end positions of the moves that this launch is for.
fn own_positions() -> vec2<u32> {
    let first = select(0u, ends[max(p.first_bucket, 1u) - 1u], p.first_bucket > 0u);
    return clamp(min(vec2(first, ends[p.end_bucket - 1u]), vec2(list.count)), vec2(p.first_position), vec2(p.end_position));
}

// `number` is the move's among those of the launch, and `skipped` the words of `outside` before the first one's row.
fn move_unit(listed: Move, word: u32, number: u32, skipped: u32) {
    let kind = listed.tag % MOVE_KINDS;
    let row = select(wide_sub(listed.place, p.first_place), wide(number), p.cell_words > 0u);
    let is_bound = listed.slot >= p.slot_page0.start && listed.slot < p.end_slot && wide_below(row, wide(p.outside_rows));
    if !is_bound || (kind == STATE_ONLY && word < p.words) { return; }
    let leaves = p.inward == 0u || kind == SWAP;
    var arriving = Unit();
    var leaving = Unit();
    if p.inward != 0u { arriving = load_outside(row.x, skipped + word); }
    if leaves { leaving = load_slot(listed.slot, word); }
    if p.inward != 0u { store_slot(listed.slot, word, arriving); }
    if leaves { store_outside(row.x, skipped + word, leaving); }
}

@compute @workgroup_size(BLOCK)
fn move_rows(thread: Thread) {
    let own = own_positions();
    let units = (p.words + p.state + UNIT_WORDS - 1u) / UNIT_WORDS;
    let step = vec2(thread_count(thread.blocks) / units, thread_count(thread.blocks) % units);
    var position = own.x + thread.number.x / units;
    var unit = thread.number.x % units;
    // The next move is loaded while this one's row is crossing the link.
    var next = list.moves[position];
    while position < own.y {
        let listed = next;
        let number = position - own.x;
        let word = unit * UNIT_WORDS;
        let wraps = unit + step.y >= units;
        position += step.x + u32(wraps);
        unit += step.y - select(0u, units, wraps);
        next = list.moves[min(position, own.y - 1u)];
        move_unit(listed, word, number, (own.x - p.first_position) * p.cell_words);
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
