// Kernels that take each position's row by itself, with no pooling. A launch serves some pages of one group, numbered by
// slot, and some windows of the output or its gradient. Every launch writes zeros for the positions that have no row.
//
// sequence: one thread per chunk of a position. Reads the position's row number, slot and weights; writes the output.
// weight_gradient: a team of `lanes` threads per position. Reads the position's row number, slot, weights and term,
//   and the gradient; writes the gradient of its per-sample weight.

@group(0) @binding(0) var<uniform> p: PositionParams;
@group(0) @binding(1) var<uniform> verdict_kind: u32;
@group(0) @binding(2) var<storage> rows: array<Row>;
@group(0) @binding(3) var<storage> slots: array<Slot>;
@group(0) @binding(4) var<storage> terms: array<Term>;
@group(0) @binding(5) var<storage, read_write> results: array<f32>;

fn slot_at(position: u32) -> Slot { return select(slots[position], NONE, verdict_kind == BAD_OFFSET); }

fn is_bound(position: u32, slot: Slot) -> bool {
    let row = rows[position];
    return slot >= p.first_slot && slot < p.end_slot && !wide_below(row, p.first_row) && wide_below(row, p.end_row);
}

fn row_chunk(slot: Slot, chunk: u32) -> Chunk {
    return within_row(decode(load_stored(slot, chunk), chunk), chunk);
}

@compute @workgroup_size(BLOCK)
fn sequence(thread: Thread) {
    row_width = p.width;
    for (var number = thread.number.x; number < p.id_count * chunk_count(); number += thread_count(thread.blocks)) {
        let position = number / chunk_count();
        let chunk = number % chunk_count();
        let element = position * p.width + 4u * chunk;
        let slot = slot_at(position);
        if element < p.first_element || element >= p.end_element { continue; }
        if slot == NONE {
            store_output(element, chunk, Chunk());
        } else if is_bound(position, slot) {
            store_output(element, chunk, row_chunk(slot, chunk));
        }
    }
}

@compute @workgroup_size(BLOCK)
fn weight_gradient(
    @builtin(workgroup_id) block: vec3<u32>,
    @builtin(num_workgroups) blocks: vec3<u32>,
    invocation: Invocation,
) {
    row_width = p.width;
    let thread = index_in_block(invocation);
    let teams = BLOCK / p.lanes;
    let lane = thread % p.lanes;
    // A whole block leaves the loop together, because teams add up their lanes across barriers.
    for (var first = block.x * teams; first < p.id_count; first += blocks.x * teams) {
        let position = min(first + thread / p.lanes, p.id_count - 1u);
        let slot = slot_at(position);
        let term = terms[position];
        let live = is_bound(position, slot) && term.element >= p.first_element && term.element < p.end_element;
        var sum = 0.0;
        for (var chunk = lane; live && chunk < chunk_count(); chunk += p.lanes) {
            let gradient = load_gradient(term.element + 4u * chunk, chunk);
            sum = rounded(sum + dot_product(row_chunk(slot, chunk), gradient));
        }
        sum = team_sum(thread, p.lanes, live, vec2(sum)).x;
        if lane == 0u && first + thread / p.lanes < p.id_count && (live || slot == NONE) {
            results[position] = select(0.0, rounded(term.scale * sum), live);
        }
    }
}
