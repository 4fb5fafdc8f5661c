// Checks a batch and copies it into the library's own buffers, so that no later kernel reads the caller's ids.
//
// check_ids: threads loop over the offsets, and then over the ids. Reads the caller's ids and offsets. Writes the batch's own
//   offsets, slots, rows and terms. Notes the first bad value in the verdict, and counts the ids that it skips.
// copy_weights: one thread per id. check_ids leaves 1 where the weight of a good id goes, and 0 for any other. This
//   multiplies that by the bits of the caller's weight.
// report_ids: one thread. Turns the notes into the batch's verdict and fault.

@group(0) @binding(0) var<uniform> p: CheckParams;
@group(0) @binding(1) var<storage> ids: array<u32>;
@group(0) @binding(2) var<storage> offsets: array<u32>;
@group(0) @binding(3) var<storage> features: array<Feature>;
@group(0) @binding(4) var<storage, read_write> verdict: Verdict;
@group(0) @binding(5) var<storage, read_write> fault: Fault;
@group(0) @binding(6) var<storage, read_write> own_offsets: array<u32>;
@group(0) @binding(7) var<storage, read_write> slots: array<Slot>;
@group(0) @binding(8) var<storage, read_write> rows: array<Row>;
@group(0) @binding(9) var<storage, read_write> terms: array<Term>;
@group(0) @binding(10) var<storage> weights: array<u32>;
@group(0) @binding(11) var<storage, read_write> progress: Progress;

var<workgroup> block_skipped: atomic<u32>;

fn id_at(position: u32) -> Key {
    if p.wide_ids != 0u { return Wide(ids[2u * position], ids[2u * position + 1u]); }
    return sign_extended(ids[position]);
}

fn wide_offset(index: u32) -> Wide {
    if p.has_offsets == 0u { return wide(index); }
    if p.wide_offsets != 0u { return Wide(offsets[2u * index], offsets[2u * index + 1u]); }
    return sign_extended(offsets[index]);
}

// Negative and huge offsets all read as past the end.
fn offset(index: u32) -> u32 {
    let value = wide_offset(index);
    return select(NONE, value.x, value.y == 0u);
}

// The bag that holds a position, or `bags` for padding. Stays in bounds whatever the offsets are.
fn bag_of(position: u32) -> u32 {
    if p.has_offsets == 0u { return position; }
    if p.bags == 0u { return 0u; }
    // Exact when bags are equally long.
    let guess = min(u32((f32(position) + 0.5) * p.bags_per_id), p.bags - 1u);
    if offset(guess) <= position && position < offset(guess + 1u) { return guess; }
    var first = 0u;
    var end = p.bags;
    while first < end {
        let middle = (first + end) / 2u;
        if offset(middle + 1u) <= position { first = middle + 1u; } else { end = middle; }
    }
    return first;
}

fn feature_of(bag: u32) -> u32 {
    let guess = min(bag / p.usual_samples, p.feature_count - 1u);
    if bag - features[guess].first_bag < features[guess].samples { return guess; }
    var first = 1u;
    var end = p.feature_count;
    while first < end {
        let middle = (first + end) / 2u;
        if features[middle].first_bag <= bag { first = middle + 1u; } else { end = middle; }
    }
    return first - 1u;
}

@compute @workgroup_size(BLOCK)
fn check_ids(thread: Thread) {
    for (var index = thread.number.x; index <= p.bags; index += thread_count(thread.blocks)) {
        let value = offset(index);
        let in_order = select(value >= offset(max(index, 1u) - 1u), value == 0u, index == 0u);
        let leaves_ids = index == p.bags && value < p.id_count && p.allows_padding == 0u;
        if (!in_order || value > p.id_count || leaves_ids) && atomicLoad(&verdict.first_bad_offset) < ~index {
            atomicMax(&verdict.first_bad_offset, ~index);
        }
        own_offsets[index] = value;
    }
    var skipped = 0u;
    // A block takes consecutive ids, so a thread seldom has to look for another feature.
    let rounds = (p.id_count + thread_count(thread.blocks) - 1u) / thread_count(thread.blocks);
    let first = thread.number.x / BLOCK * rounds * BLOCK + thread.number.x % BLOCK;
    var feature = Feature();
    var feature_end = 0u;
    for (var position = first; position < min(first + rounds * BLOCK, p.id_count); position += BLOCK) {
        // The id's load is the slowest, so it starts first.
        let id = id_at(position);
        // Without terms, any bag of the right feature will do.
        var bag = feature.first_bag;
        if p.with_rows != 0u || position >= feature_end { bag = bag_of(position); }
        var slot = NONE;
        var row = p.end_row;
        var term = Term(0u, 0.0);
        var is_good = false;
        if bag < p.bags {
            if bag - feature.first_bag >= feature.samples {
                feature = features[feature_of(bag)];
                feature_end = offset(feature.first_bag + feature.samples);
            }
            let is_keyed = all(feature.rows == Wide());
            is_good = is_keyed || wide_below(id, feature.rows);
            if is_good {
                row = select(wide_add(feature.first_row, id), id, is_keyed);
                if feature.first_slot != NONE { slot = feature.first_slot + id.x; }
                if is_keyed { slot = KEYED_SLOT + feature.first_row.x; }
                term = Term(feature.first_element + (bag - feature.first_bag) * feature.pitch, 1.0);
                if p.sequence != 0u { term.element = position * feature.width; }
                if p.mean != 0u && p.with_rows != 0u { term.scale = 1.0 / f32(offset(bag + 1u) - offset(bag)); }
            } else {
                skipped++;
                if atomicLoad(&verdict.first_bad_item) < ~position { atomicMax(&verdict.first_bad_item, ~position); }
            }
        }
        slots[position] = slot;
        if p.weights_start != 0u { slots[p.weights_start + position] = u32(is_good); }
        if p.with_rows != 0u {
            rows[position] = row;
            terms[position] = term;
        }
    }
    if p.skips_bad_ids != 0u { count_skipped(thread.number.x % BLOCK == 0u, skipped); }
}

// Adds up the ids that a block has skipped. Every thread must call it, and one of them `leads`.
fn count_skipped(leads: bool, skipped: u32) {
    if leads { atomicStore(&block_skipped, 0u); }
    workgroupBarrier();
    if skipped > 0u { atomicAdd(&block_skipped, skipped); }
    workgroupBarrier();
    if leads && atomicLoad(&block_skipped) > 0u { atomicAdd(&verdict.skipped, atomicLoad(&block_skipped)); }
}

@compute @workgroup_size(BLOCK)
fn copy_weights(thread: Thread) {
    for (var position = thread.number.x; position < p.id_count; position += thread_count(thread.blocks)) {
        slots[p.weights_start + position] *= weights[position];
    }
}

@compute @workgroup_size(1)
fn report_ids() {
    let bad_offset = atomicExchange(&verdict.first_bad_offset, 0u);
    let bad_id = atomicExchange(&verdict.first_bad_item, 0u);
    let skipped = atomicExchange(&verdict.skipped, 0u);
    var found = Fault(Wide(), SOUND, 0u, 0u, 0u, p.id_count, 0u, p.bags, skipped);
    if bad_offset != 0u {
        found.kind = BAD_OFFSET;
        found.position = ~bad_offset;
        found.bag = max(found.position, 1u) - 1u;
        found.value = wide_offset(found.position);
    } else if bad_id != 0u {
        found.kind = select(BAD_ID, SKIPPED_ID, p.skips_bad_ids != 0u);
        found.position = ~bad_id;
        found.bag = bag_of(found.position);
        found.value = id_at(found.position);
        progress.skipped_ids = wide_add(progress.skipped_ids, wide(skipped));
    }
    verdict.kind = select(found.kind, SOUND, found.kind == SKIPPED_ID);
    if found.kind == SOUND { return; }
    found.feature = feature_of(found.bag);
    found.samples = found.bag - features[found.feature].first_bag;
    fault = found;
}
