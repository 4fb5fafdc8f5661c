// Sums each run's gradient, with the parameters and bindings of update.wgsl. A run is summed in segments of SEGMENT
// terms from its own start, and then the segments in order, so its bits do not depend on where its row is.
//
// sum_segments: one team per segment, with one chunk per lane and `blocks_a_group` blocks for each group. Reads terms
//   and the gradient; writes a partial sum for each segment of each run longer than SEGMENT.
//
// A gradient of more windows than a launch binds is gathered first, a window of sorted items at a time, and summed in the same order.
// `update` then reads each finished run's sum as `partials`.
//
// gather_terms: one thread per chunk of an item. Copies the item's gradient to `sums`, if it is in the bound part of
//   the gradient.
// sum_gathered: one thread per chunk of a run. Sums the run within `sums`, and leaves a run that goes on into the next
//   window of items in `carry`.

// Where a segment's sum is kept. Every SEGMENT items have room for two, because among them at most one long run begins
// and at most one other long run begins a later segment.
fn partial_of(segment_start: u32, first_of_run: bool) -> u32 {
    return (segment_start / SEGMENT * 2u + u32(first_of_run)) * p.partial_pitch;
}

@compute @workgroup_size(BLOCK)
fn sum_segments(@builtin(workgroup_id) block: vec3<u32>, @builtin(local_invocation_index) in_block: u32) {
    if verdict_kind != SOUND { return; }
    let in_launch = block.x / p.blocks_a_group;
    let thread = block.x % p.blocks_a_group * BLOCK + in_block;
    row_width = of_group(p.widths, in_launch);
    let lanes = min(1u << firstLeadingBit(2u * chunk_count() - 1u), BLOCK);
    let first_item = runs[group_runs[p.group + in_launch]].start;
    let end_item = runs[group_runs[p.group + in_launch + 1u]].start;
    let teams = p.blocks_a_group * BLOCK / lanes;
    for (var partial = first_item / SEGMENT * 2u + thread / lanes; partial / 2u * SEGMENT < end_item; partial += teams) {
        // A long run that begins in the SEGMENT items from `base` covers the last of them. An earlier one covers the
        // first.
        let first_of_run = partial % 2u == 1u;
        let base = partial / 2u * SEGMENT;
        let anchor = select(base, base + SEGMENT - 1u, first_of_run);
        if anchor < first_item || anchor >= end_item { continue; }
        let run_start = runs[run_of[anchor]].start;
        let run_end = runs[run_of[anchor] + 1u].start;
        let start = base + run_start % SEGMENT;
        if run_end - run_start <= SEGMENT || (run_start >= base) != first_of_run || start >= run_end { continue; }
        for (var chunk = thread % lanes; chunk < chunk_count(); chunk += lanes) {
            sums[partial * p.partial_pitch + chunk] = sum_addends(start, min(start + SEGMENT, run_end), false, chunk).one;
        }
    }
}

// In an update, a lane's two chunks are `p.lanes` apart.
fn holds_other(chunk: u32) -> bool { return HELD > 1u && chunk + p.lanes < chunk_count(); }

fn held_gradient(element: u32, chunk: u32) -> Held {
    var other = Chunk();
    if holds_other(chunk) { other = load_gradient(element + 4u * (chunk + p.lanes), chunk + p.lanes); }
    return Held(load_gradient(element + 4u * chunk, chunk), other);
}

fn held_partials(first: u32, chunk: u32) -> Held {
    var other = Chunk();
    if holds_other(chunk) { other = partials[first + chunk + p.lanes]; }
    return Held(partials[first + chunk], other);
}

fn add_scaled(sums: Held, addend: Addend) -> Held {
    return Held(add_product(sums.one, addend.held.one, addend.scale), add_product(sums.other, addend.held.other, addend.scale));
}

// One addend of a run: a term, or with `segments` the partial sum of the segment that starts at `item`.
struct Addend { held: Held, scale: f32 }

fn addend(start: u32, item: u32, segments: bool, chunk: u32) -> Addend {
    if segments { return Addend(held_partials(partial_of(item, item == start), chunk), 1.0); }
    return Addend(held_gradient(terms[item].element, chunk), terms[item].scale);
}

fn sum_addends(start: u32, end: u32, segments: bool, chunk: u32) -> Held {
    let step = select(1u, SEGMENT, segments);
    var sums = Held(hidden_zeros(), hidden_zeros());
    var item = start;
    for (; item + 3u * step < end; item += 4u * step) {
        let a = addend(start, item, segments, chunk);
        let b = addend(start, item + step, segments, chunk);
        let c = addend(start, item + 2u * step, segments, chunk);
        let d = addend(start, item + 3u * step, segments, chunk);
        sums = add_scaled(add_scaled(add_scaled(add_scaled(sums, a), b), c), d);
    }
    for (; item < end; item += step) { sums = add_scaled(sums, addend(start, item, segments, chunk)); }
    return sums;
}

fn sum_run(start: u32, end: u32, chunk: u32) -> Held {
    if p.gathered != 0u { return held_partials((max(start, p.first_item) - p.first_item) * chunk_count(), chunk); }
    if end - start > SEGMENT { return sum_addends(start, end, true, chunk); }
    return sum_addends(start, end, false, chunk);
}

fn in_group(item: u32) -> bool {
    return verdict_kind == SOUND && item >= runs[group_runs[p.group]].start && item < runs[group_runs[p.group + 1u]].start;
}

@compute @workgroup_size(BLOCK)
fn gather_terms(thread: Thread) {
    row_width = p.width;
    for (var number = thread.number.x; number < (p.end_item - p.first_item) * chunk_count(); number += thread_count(thread.blocks)) {
        let item = p.first_item + number / chunk_count();
        let chunk = number % chunk_count();
        let element = terms[item].element + 4u * chunk;
        if in_group(item) && element >= p.first_element && element < p.end_element {
            sums[number] = load_gradient(element, chunk);
        }
    }
}

@compute @workgroup_size(BLOCK)
fn sum_gathered(thread: Thread) {
    row_width = p.width;
    for (var number = thread.number.x; number < (p.end_item - p.first_item) * chunk_count(); number += thread_count(thread.blocks)) {
        let first = p.first_item + number / chunk_count();
        let chunk = number % chunk_count();
        let start = runs[run_of[first]].start;
        let end = runs[run_of[first] + 1u].start;
        if !in_group(first) || first != max(start, p.first_item) { continue; }
        var total = hidden_zeros();
        var segment = hidden_zeros();
        if start < first {
            total = carry[2u * p.parity * chunk_count() + chunk];
            segment = carry[(2u * p.parity + 1u) * chunk_count() + chunk];
        }
        for (var item = first; item < min(end, p.end_item); item++) {
            segment = add_product(segment, sums[(item - p.first_item) * chunk_count() + chunk], terms[item].scale);
            if (item + 1u - start) % SEGMENT == 0u || item + 1u == end {
                total = rounded4(total + segment);
                segment = hidden_zeros();
            }
        }
        sums[number] = total;
        if end > p.end_item {
            carry[2u * (1u - p.parity) * chunk_count() + chunk] = total;
            carry[(2u * (1u - p.parity) + 1u) * chunk_count() + chunk] = segment;
        }
    }
}
