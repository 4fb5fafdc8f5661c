// Kernels for gradients that are waiting for their update.
//
// append_batch: one thread per offset, then one thread per id. Reads a batch's offsets, rows, terms and weights; writes
//   them into a merged index. A bad batch becomes padding.
// append_verdict: one thread. Skips the merged batch if this one is skipped.
// scale_terms: one thread per id. Multiplies its term in both orders or, for a factor that is not finite, skips the batch.
// count_idle_step: one thread. Raises the step count if `update` will not, unless the batch is skipped.
// add_squares: reads `id_count` of the squares that norm.wgsl has left; writes each block's total. With `is_last`, its
//   one block writes the norm instead.

@group(0) @binding(0) var<uniform> p: PendingParams;
@group(0) @binding(1) var<uniform> verdict_kind: u32;
@group(0) @binding(2) var<storage> offsets: array<u32>;
@group(0) @binding(3) var<storage> rows: array<Row>;
@group(0) @binding(4) var<storage> given_terms: array<Term>;
@group(0) @binding(5) var<storage> slots: array<Slot>;
@group(0) @binding(6) var<storage, read_write> merged_offsets: array<u32>;
@group(0) @binding(7) var<storage, read_write> merged_rows: array<Row>;
@group(0) @binding(8) var<storage, read_write> terms: array<Term>;
@group(0) @binding(9) var<storage, read_write> sorted_terms: array<Term>;
@group(0) @binding(10) var<storage, read_write> verdict: Verdict;
@group(0) @binding(11) var<storage> factor: array<u32>;
@group(0) @binding(12) var<storage> group_runs: array<u32>;
@group(0) @binding(13) var<storage, read_write> progress: Progress;
@group(0) @binding(14) var<storage> squares: array<f32>;
@group(0) @binding(15) var<storage, read_write> totals: array<u32>;

@compute @workgroup_size(BLOCK)
fn append_batch(thread: Thread) {
    let is_sound = verdict_kind == SOUND;
    for (var index = thread.number.x; index <= p.bags; index += thread_count(thread.blocks)) {
        merged_offsets[p.first_bag + index] = p.first_position + select(0u, offsets[index], is_sound);
    }
    for (var position = thread.number.x; position < p.id_count; position += thread_count(thread.blocks)) {
        var term = given_terms[position];
        term.element += p.first_element;
        if p.weights_start != 0u { term.scale *= bitcast<f32>(slots[p.weights_start + position]); }
        merged_rows[p.first_position + position] = select(p.end_row, rows[position], is_sound);
        terms[p.first_position + position] = term;
    }
}

@compute @workgroup_size(1)
fn append_verdict() {
    if verdict_kind == SKIPPED { verdict.kind = SKIPPED; }
}

@compute @workgroup_size(BLOCK)
fn scale_terms(thread: Thread) {
    let bits = select(factor[0], bitcast<u32>(p.number), p.factor_kind == FACTOR_NUMBER);
    if !is_finite(bits) {
        if thread.number.x == 0u { verdict.kind = SKIPPED; }
        return;
    }
    var scale = bitcast<f32>(bits);
    if p.factor_kind == FACTOR_CLIPPING { scale = min(p.number / (scale + 1e-6), 1.0); }
    for (var position = thread.number.x; position < p.id_count; position += thread_count(thread.blocks)) {
        terms[position].scale *= scale;
        sorted_terms[position].scale *= scale;
    }
}

@compute @workgroup_size(1)
fn count_idle_step() {
    let updates = verdict_kind == SOUND && p.id_count > 0u && group_runs[p.groups] > 0u;
    if !updates && verdict_kind != SKIPPED { progress.steps = wide_add(progress.steps, wide(1u)); }
}

var<workgroup> sums: array<f32, BLOCK>;

@compute @workgroup_size(BLOCK)
fn add_squares(thread: Thread) {
    let in_block = thread.number.x % BLOCK;
    var sum = 0.0;
    for (var index = thread.number.x; index < p.id_count; index += thread_count(thread.blocks)) { sum += squares[index]; }
    sums[in_block] = sum;
    for (var half = BLOCK / 2u; half > 0u; half /= 2u) {
        workgroupBarrier();
        if in_block < half { sums[in_block] += sums[in_block + half]; }
    }
    if in_block != 0u { return; }
    var bits = bitcast<u32>(sums[0]);
    if p.is_last != 0u { bits = select(INFINITY_BITS, bitcast<u32>(sqrt(sums[0])), verdict_kind != SKIPPED && is_finite(bits)); }
    totals[thread.number.x / BLOCK] = bits;
}
