// A stable radix sort of a batch's positions by row, which then finds the runs of equal rows. A block takes a tile of
// TILE items, and no block waits for another. The module also has one of ranks_block and ranks_wave.wgsl.
//
// count_digits: reads words; writes how often each digit is in each tile, digit after digit.
// scan_counts: one block per digit. Turns the digit's counts into offsets, and writes their total.
// scatter_digits: reads words, positions and offsets; writes words and positions in digit order.
// count_runs: reads the sorted rows; writes how many runs start in each tile, for scan_counts to turn into offsets.
// write_runs: writes the runs, and each item's run.
// find_groups: one thread per group, then one thread per item. Writes where each group's runs start, and the sorted
//   terms.
// locate: one thread per item. Writes the slot of the item's run at the item's position.

// Each thread of a block looks after one digit.
const_assert BLOCK == (1u << DIGIT_BITS);
const ITEMS = TILE / BLOCK;

@group(0) @binding(0) var<uniform> p: GroupParams;
@group(0) @binding(1) var<storage> rows: array<Row>;
@group(0) @binding(2) var<storage> words: array<u32>;
@group(0) @binding(3) var<storage> positions: array<u32>;
@group(0) @binding(4) var<storage, read_write> next_words: array<u32>;
@group(0) @binding(5) var<storage, read_write> next_positions: array<u32>;
@group(0) @binding(6) var<storage, read_write> counts: array<u32>;
@group(0) @binding(7) var<storage, read_write> totals: array<u32>;
@group(0) @binding(8) var<storage, read_write> slots: array<Slot>;
@group(0) @binding(9) var<storage> terms: array<Term>;
@group(0) @binding(10) var<storage, read_write> sorted_terms: array<Term>;
@group(0) @binding(11) var<storage, read_write> run_of: array<u32>;
@group(0) @binding(12) var<storage, read_write> runs: array<Run>;
@group(0) @binding(13) var<storage> group_rows: array<Row>;
@group(0) @binding(14) var<storage, read_write> group_runs: array<u32>;
@group(0) @binding(15) var<uniform> verdict_kind: u32;

// A word that each thread leaves for the others.
var<workgroup> by_thread: array<u32, BLOCK>;
var<workgroup> tile_counts: array<atomic<u32>, BLOCK>;
// A tile's words and positions in digit order, which makes its writes consecutive.
var<workgroup> ordered: array<vec2<u32>, TILE>;
// For each ITEMS items of a tile, how many runs start before them, and a bit for each that starts one.
var<workgroup> marked: array<vec2<u32>, BLOCK>;
// The words and positions of a thread's items.
var<private> own: array<vec2<u32>, ITEMS>;

fn tile_end(tile: u32) -> u32 { return min((tile + 1u) * TILE, p.id_count); }

// Loads the words of a thread's items, and their positions if wanted. The source is tested once, so that the loads are in
// flight together.
fn load_own(invocation: Invocation, tile: u32, with_positions: bool) {
    for (var k = 0u; k < ITEMS; k++) { own[k].y = min(tile * TILE + own_index(invocation, k), p.id_count - 1u); }
    if p.source == FROM_LOW_WORDS {
        for (var k = 0u; k < ITEMS; k++) { own[k].x = rows[own[k].y].x; }
    } else if p.source == FROM_LAST_PASS {
        for (var k = 0u; k < ITEMS; k++) {
            own[k].x = words[own[k].y];
            if with_positions { own[k].y = positions[own[k].y]; }
        }
    } else {
        for (var k = 0u; k < ITEMS; k++) { own[k].y = positions[own[k].y]; }
        for (var k = 0u; k < ITEMS; k++) { own[k].x = rows[own[k].y].y; }
    }
}

fn is_item(invocation: Invocation, tile: u32, k: u32) -> bool { return tile * TILE + own_index(invocation, k) < p.id_count; }

fn digit_of(word: u32) -> u32 { return (word >> p.shift) & ((1u << p.bits) - 1u); }

@compute @workgroup_size(BLOCK)
fn count_digits(@builtin(workgroup_id) tile: vec3<u32>, invocation: Invocation) {
    let thread = index_in_block(invocation);
    load_own(invocation, tile.x, false);
    atomicStore(&tile_counts[thread], 0u);
    workgroupBarrier();
    // A tile's high digits are mostly equal, and atomics on one word take turns, so a thread adds up its repeats first.
    var repeats = 0u;
    for (var k = 0u; k < ITEMS; k++) {
        repeats += u32(is_item(invocation, tile.x, k));
        if k + 1u == ITEMS || digit_of(own[k].x) != digit_of(own[min(k + 1u, ITEMS - 1u)].x) {
            atomicAdd(&tile_counts[digit_of(own[k].x)], repeats);
            repeats = 0u;
        }
    }
    workgroupBarrier();
    if (thread >> p.bits) == 0u { counts[thread * p.tiles + tile.x] = atomicLoad(&tile_counts[thread]); }
}

// Four counts, whose loads are in flight together. Those from `end` on are 0.
fn four_counts(first: u32, end: u32) -> vec4<u32> {
    let wanted = first + vec4(0u, 1u, 2u, 3u);
    let at = min(wanted, vec4(end - 1u));
    return select(vec4(0u), vec4(counts[at.x], counts[at.y], counts[at.z], counts[at.w]), wanted < vec4(end));
}

// Writes the offsets of four counts, and returns the next offset.
fn write_offsets(first: u32, end: u32, first_offset: u32, four: vec4<u32>) -> u32 {
    var offset = first_offset;
    for (var k = 0u; k < 4u; k++) {
        if first + k < end { counts[first + k] = offset; }
        offset += four[k];
    }
    return offset;
}

@compute @workgroup_size(BLOCK)
fn scan_counts(@builtin(workgroup_id) digit: vec3<u32>, invocation: Invocation) {
    let thread = index_in_block(invocation);
    let share = (p.tiles + BLOCK - 1u) / BLOCK;
    let first = digit.x * p.tiles + thread * share;
    let end = min(first + share, (digit.x + 1u) * p.tiles);
    var sums = vec4(0u);
    for (var at = first; at < end; at += 8u) { sums += four_counts(at, end) + four_counts(at + 4u, end); }
    var offset = block_scan(invocation, vec2(sums.x + sums.y + sums.z + sums.w)).x;
    for (var at = first; at < end; at += 8u) {
        let early = four_counts(at, end);
        let late = four_counts(at + 4u, end);
        offset = write_offsets(at + 4u, end, write_offsets(at, end, offset, early), late);
    }
    if thread == BLOCK - 1u { totals[digit.x] = offset; }
}

@compute @workgroup_size(BLOCK)
fn scatter_digits(@builtin(workgroup_id) tile: vec3<u32>, invocation: Invocation) {
    let thread = index_in_block(invocation);
    load_own(invocation, tile.x, true);
    // How often this thread's digit is in all tiles, in the tiles before this one, and in those with this one.
    var total = 0u;
    var before = 0u;
    var up_to = 0u;
    if (thread >> p.bits) == 0u {
        total = totals[thread];
        before = counts[thread * p.tiles + tile.x];
        up_to = select(total, counts[thread * p.tiles + min(tile.x + 1u, p.tiles - 1u)], tile.x + 1u < p.tiles);
    }
    // Where the digit starts in this tile, and in all.
    let starts = block_scan(invocation, vec2(up_to - before, total));
    // Items past the end get the last digit, and so stay past the end.
    for (var k = 0u; k < ITEMS; k++) { own[k].x = select(NONE, own[k].x, is_item(invocation, tile.x, k)); }
    order_tile(invocation, starts.x);
    by_thread[thread] = starts.y + before - starts.x;
    workgroupBarrier();
    for (var index = thread; index < tile_end(tile.x) - tile.x * TILE; index += BLOCK) {
        let item = by_thread[digit_of(ordered[index].x)] + index;
        next_words[item] = ordered[index].x;
        next_positions[item] = ordered[index].y;
    }
}

fn sorted_row(item: u32) -> Row {
    if p.wide_rows != 0u { return rows[positions[item]]; }
    return wide(words[item]);
}

// A bit for each of the ITEMS items from `first` on that starts a run.
fn run_starts(first: u32) -> u32 {
    var loaded: array<Row, ITEMS + 1u>;
    if p.wide_rows != 0u {
        for (var k = 0u; k <= ITEMS; k++) { loaded[k] = rows[positions[min(max(first + k, 1u), p.id_count) - 1u]]; }
    } else {
        for (var k = 0u; k <= ITEMS; k++) { loaded[k] = wide(words[min(max(first + k, 1u), p.id_count) - 1u]); }
    }
    var starts = u32(first == 0u);
    for (var k = 0u; k < ITEMS; k++) { starts |= u32(any(loaded[k] != loaded[k + 1u])) << k; }
    return starts;
}

@compute @workgroup_size(BLOCK)
fn count_runs(@builtin(workgroup_id) tile: vec3<u32>, invocation: Invocation) {
    let thread = index_in_block(invocation);
    let starts = countOneBits(run_starts(tile.x * TILE + thread * ITEMS));
    let earlier = block_scan(invocation, vec2(starts)).x;
    if thread == BLOCK - 1u { counts[tile.x] = earlier + starts; }
}

@compute @workgroup_size(BLOCK)
fn write_runs(@builtin(workgroup_id) tile: vec3<u32>, invocation: Invocation) {
    let thread = index_in_block(invocation);
    // Neighbours take neighbouring items, so that their writes are consecutive. All of a thread's gathers are in flight
    // before its first store.
    var own_slots: array<Slot, ITEMS>;
    for (var k = 0u; k < ITEMS; k++) { own_slots[k] = positions[min(tile.x * TILE + k * BLOCK + thread, p.id_count - 1u)]; }
    let starts = run_starts(tile.x * TILE + thread * ITEMS);
    marked[thread] = vec2(counts[tile.x] + block_scan(invocation, vec2(countOneBits(starts))).x, starts);
    workgroupBarrier();
    for (var k = 0u; k < ITEMS; k++) {
        let index = k * BLOCK + thread;
        if ((marked[index / ITEMS].y >> (index % ITEMS)) & 1u) != 0u { own_slots[k] = slots[own_slots[k]]; }
    }
    for (var k = 0u; k < ITEMS; k++) {
        let index = k * BLOCK + thread;
        let item = tile.x * TILE + index;
        if item >= p.id_count { continue; }
        let marks = marked[index / ITEMS].y << (31u - index % ITEMS);
        let run = marked[index / ITEMS].x + countOneBits(marks) - 1u;
        if (marks >> 31u) != 0u { runs[run] = Run(sorted_row(item), item, own_slots[k]); }
        run_of[item] = run;
        if item == p.id_count - 1u { runs[run + 1u] = Run(Wide(NONE), p.id_count, NONE); }
    }
}

@compute @workgroup_size(BLOCK)
fn find_groups(thread: Thread) {
    let run_count = select(totals[0], 0u, verdict_kind == BAD_OFFSET);
    for (var group = thread.number.x; group <= p.groups; group += thread_count(thread.blocks)) {
        var first = 0u;
        var end = run_count;
        while first < end {
            let middle = (first + end) / 2u;
            if wide_below(runs[middle].row, group_rows[group]) { first = middle + 1u; } else { end = middle; }
        }
        group_runs[group] = first;
    }
    for (var item = thread.number.x; item < p.id_count; item += thread_count(thread.blocks)) {
        var term = terms[positions[item]];
        if p.weights_start != 0u { term.scale *= bitcast<f32>(slots[p.weights_start + positions[item]]); }
        sorted_terms[item] = term;
    }
}

@compute @workgroup_size(BLOCK)
fn locate(thread: Thread) {
    for (var item = thread.number.x; item < p.id_count; item += thread_count(thread.blocks)) {
        slots[positions[item]] = runs[run_of[item]].slot;
    }
}
