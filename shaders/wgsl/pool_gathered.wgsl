// The forward pass for a group whose bags reach more pages than a launch can bind, with the parameters and bindings of
// pool.wgsl. `pool` first zeroes the bags. Then, for each window of positions:
//
// gather_rows: runs once for each set of pages, which are numbered by slot. A team of GATHER_LANES threads per position
//   decodes the position's row into `gathered`, if it is in those pages.
// pool_gathered: one thread per chunk of a position. The threads of a bag's first position in the window add the bag's
//   gathered rows to its sum so far, which keeps the order of the sum. `features` are in the order of their bags.

@group(0) @binding(5) var<storage, read_write> gathered: array<Chunk>;

@compute @workgroup_size(BLOCK)
fn gather_rows(thread: Thread) {
    row_width = p.width;
    let teams = thread_count(thread.blocks) / GATHER_LANES;
    for (var number = thread.number.x / GATHER_LANES; number < p.end_position - p.first_position; number += teams) {
        let slot = slots[p.first_position + number];
        if slot < p.page0.start || slot >= p.end_slot { continue; }
        for (var chunk = thread.number.x % GATHER_LANES; chunk < chunk_count(); chunk += GATHER_LANES) {
            gathered[number * chunk_count() + chunk] = decode(load_stored(slot, chunk), chunk);
        }
    }
}

fn feature_with(bag: u32) -> Feature {
    var first = 1u;
    var end = p.end_feature;
    while first < end {
        let middle = (first + end) / 2u;
        if features[middle].first_bag <= bag { first = middle + 1u; } else { end = middle; }
    }
    return features[first - 1u];
}

@compute @workgroup_size(BLOCK)
fn pool_gathered(thread: Thread) {
    if verdict_kind == BAD_OFFSET { return; }
    row_width = p.width;
    for (var number = thread.number.x; number < (p.end_position - p.first_position) * chunk_count(); number += thread_count(thread.blocks)) {
        let first = p.first_position + number / chunk_count();
        let chunk = number % chunk_count();
        let bag = bag_of(first);
        if bag == p.bags || first != max(offsets[bag], p.first_position) { continue; }
        let feature = feature_with(bag);
        let element = feature.first_element + (bag - feature.first_bag) * feature.pitch + 4u * chunk;
        if feature.group != p.first_group || element < p.first_element || element >= p.end_element { continue; }
        let end = offsets[bag + 1u];
        var sum = load_output(element, chunk);
        for (var position = first; position < min(end, p.end_position); position++) {
            let row = select(gathered[(position - p.first_position) * chunk_count() + chunk], Chunk(), slots[position] == NONE);
            sum = add_product(sum, row, weight_at(position, end));
        }
        if end <= p.end_position { sum = finished(sum, end - offsets[bag]); }
        store_output(element, chunk, sum);
    }
}
