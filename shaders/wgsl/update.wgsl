// The backward pass for one group. A team of `lanes` threads takes a run or a segment.
//
// count_step: one thread. Raises the step counter if the batch updates anything.
// sum_segments: reads the gradient; writes a partial sum for each segment of each run longer than SEGMENT.
// update: reads the gradient or the partial sums; writes the rows and state that are in one page.
//
// A gradient larger than a binding is gathered first, a stretch of sorted items at a time, and summed in the same order:
// gather_terms: a thread a chunk of an item. Copies its term to `sums` if that is in this window of the gradient.
// sum_gathered: a thread a chunk of a run. Sums it in place, carrying a run that goes on into the next stretch.
// update then reads each finished run's sum as `partials`.

struct UpdateParams {
    rule: Rule,
    group: u32,
    group_count: u32,
    width: u32,
    state_pitch: u32,
    lanes: u32,
    first_table: u32,
    end_table: u32,
    first_slot: u32,
    end_slot: u32,
    // Whether slots rise with keys, as those of device tables do. A page's runs are then consecutive.
    slots_rise: u32,
    gathered: u32,
    first_item: u32,
    end_item: u32,
    // Which half of `carry` this stretch reads.
    parity: u32,
    first_cell: u32,
    end_cell: u32,
}

@group(0) @binding(0) var<uniform> p: UpdateParams;
@group(0) @binding(1) var<uniform> verdict_kind: u32;
@group(0) @binding(2) var<storage> group_runs: array<u32>;
@group(0) @binding(3) var<storage> runs: array<Run>;
@group(0) @binding(4) var<storage> run_of: array<u32>;
@group(0) @binding(5) var<storage> terms: array<Term>;
@group(0) @binding(6) var<uniform> progress: Progress;
@group(0) @binding(7) var<storage> tables: array<TableEntry>;
@group(0) @binding(8) var<storage> partials: array<Chunk>;
@group(0) @binding(9) var<storage, read_write> sums: array<Chunk>;
@group(0) @binding(10) var<storage, read_write> carry: array<Chunk>;
@group(0) @binding(11) var<storage, read_write> counted: Progress;

@compute @workgroup_size(1)
fn count_step() {
    if verdict_kind != SOUND || group_runs[p.group_count] == 0u { return; }
    counted.steps = wide_add(counted.steps, wide(1u));
    if !is_adam() { return; }
    counted.first_bias = bias_after(p.rule.beta1, counted.steps);
    counted.second_bias = bias_after(p.rule.beta2, counted.steps);
}

// Within SEGMENT items, at most one long run begins and at most one other begins a later segment.
fn partial_of(segment_start: u32, first_of_run: bool) -> u32 {
    return (segment_start / SEGMENT * 2u + u32(first_of_run)) * chunk_count();
}

fn sum_segment(start: u32, end: u32, chunk: u32) -> Chunk {
    var sum = Chunk();
    for (var item = start; item < end; item++) {
        let term = terms[item];
        sum = fma(load_gradient(term.cell + 4u * chunk, chunk), Chunk(term.scale), sum);
    }
    return sum;
}

@compute @workgroup_size(BLOCK)
fn sum_segments(thread: Thread) {
    if verdict_kind != SOUND { return; }
    let first_item = runs[group_runs[p.group]].start;
    let end_item = runs[group_runs[p.group + 1u]].start;
    let teams = thread_count(thread) / p.lanes;
    for (var partial = first_item / SEGMENT * 2u + thread.number.x / p.lanes; partial / 2u * SEGMENT < end_item; partial += teams) {
        // A long run that begins in this stretch covers its last item. Any other covers its first.
        let first_of_run = partial % 2u == 1u;
        let stretch = partial / 2u * SEGMENT;
        let witness = select(stretch, stretch + SEGMENT - 1u, first_of_run);
        if witness < first_item || witness >= end_item { continue; }
        let run_start = runs[run_of[witness]].start;
        let run_end = runs[run_of[witness] + 1u].start;
        let start = stretch + run_start % SEGMENT;
        if run_end - run_start <= SEGMENT || (run_start >= stretch) != first_of_run || start >= run_end { continue; }
        for (var chunk = thread.number.x % p.lanes; chunk < chunk_count(); chunk += p.lanes) {
            sums[partial * chunk_count() + chunk] = sum_segment(start, min(start + SEGMENT, run_end), chunk);
        }
    }
}

fn sum_run(start: u32, end: u32, chunk: u32) -> Chunk {
    if p.gathered != 0u { return partials[(max(start, p.first_item) - p.first_item) * chunk_count() + chunk]; }
    if end - start <= SEGMENT { return sum_segment(start, end, chunk); }
    var sum = Chunk();
    for (var item = start; item < end; item += SEGMENT) { sum += partials[partial_of(item, item == start) + chunk]; }
    return sum;
}

fn table_of(key: Wide) -> TableEntry {
    var first = p.first_table + 1u;
    var end = p.end_table;
    while first < end {
        let middle = (first + end) / 2u;
        if wide_below(key, tables[middle].first_key) { end = middle; } else { first = middle + 1u; }
    }
    return tables[first - 1u];
}

// The first of the group's runs that ends after `item`.
fn first_run_past(item: u32) -> u32 {
    var first = group_runs[p.group];
    var end = group_runs[p.group + 1u];
    while first < end {
        let middle = (first + end) / 2u;
        if runs[middle + 1u].start <= item { first = middle + 1u; } else { end = middle; }
    }
    return first;
}

// The first run within `bounds` whose slot is at least `slot`.
fn first_run_from(slot: u32, bounds: vec2<u32>) -> u32 {
    var first = bounds.x;
    var end = bounds.y;
    while first < end {
        let middle = (first + end) / 2u;
        if runs[middle].slot < slot { first = middle + 1u; } else { end = middle; }
    }
    return first;
}

fn load_piece(items: vec2<u32>, row: u32, chunk: u32) -> Piece {
    var piece = Piece(decode(load_own(row, chunk), chunk), Chunk(), Chunk(), Chunk());
    if is_adam() { piece.first = load_moment(first_start(row), chunk); }
    if is_columnwise() { piece.second = load_moment(second_start(row), chunk); }
    piece.gradient = sum_run(items.x, items.y, chunk);
    if RULE == REGULARIZED_ADAGRAD {
        piece.weights = within_row(piece.weights, chunk);
        piece.gradient = fma(piece.weights, Chunk(p.rule.l2), piece.gradient);
    }
    return piece;
}

fn store_piece(piece: Piece, row: u32, chunk: u32, hash: u32) {
    store_own(row, chunk, encode(piece.weights, chunk, hash));
    if is_adam() { store_moment(first_start(row), chunk, piece.first); }
    if is_columnwise() { store_moment(second_start(row), chunk, piece.second); }
}

fn squares_of(values: Chunk) -> f32 { return dot(values, values); }

@compute @workgroup_size(BLOCK)
fn update(
    @builtin(workgroup_id) block: vec3<u32>,
    @builtin(num_workgroups) blocks: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
) {
    if verdict_kind != SOUND { return; }
    var bounds = vec2(group_runs[p.group], group_runs[p.group + 1u]);
    if p.gathered != 0u { bounds = vec2(first_run_past(p.first_item), first_run_past(p.end_item)); }
    if p.slots_rise != 0u { bounds = vec2(first_run_from(p.first_slot, bounds), first_run_from(p.end_slot, bounds)); }
    let teams = BLOCK / p.lanes;
    let team = thread / p.lanes;
    let lane = thread % p.lanes;
    // The whole block goes round together, because teams add up their lanes across barriers.
    for (var first = bounds.x + block.x * teams; first < bounds.y; first += blocks.x * teams) {
        let number = min(first + team, bounds.y - 1u);
        let run = runs[number];
        let items = vec2(run.start, runs[number + 1u].start);
        let live = first + team < bounds.y && lane < chunk_count() && run.slot >= p.first_slot && run.slot < p.end_slot;
        let row = run.slot - p.first_slot;
        // Only the first chunk is kept. A wider row sums its others again for each pass.
        let later = select(chunk_count(), lane + p.lanes, live);
        var held = Piece();
        var table = TableEntry();
        var moment = 0.0;
        if live {
            if is_rowwise() && lane == 0u { moment = state[second_start(row)]; }
            held = load_piece(items, row, lane);
            table = table_of(run.key);
        }

        var factors = Factors(1.0 - table.learning_rate * p.rule.decay, table.learning_rate, 1.0);
        if is_adam() { factors = Factors(factors.keep, factors.gain / progress.first_bias, 1.0 / progress.second_bias); }
        if is_rowwise() {
            var squares = squares_of(held.gradient);
            for (var chunk = later; chunk < chunk_count(); chunk += p.lanes) {
                squares += squares_of(load_piece(items, row, chunk).gradient);
            }
            let totals = team_sum(thread, p.lanes, live, vec2(moment, squares));
            let second = add_square(Chunk(totals.x), Chunk(totals.y / f32(p.width)));
            factors.gain /= divisor(second, factors).x;
            if live && lane == 0u { state[second_start(row)] = second.x; }
        }
        if RULE == REGULARIZED_ADAGRAD && p.rule.max_norm > 0.0 {
            var squares = squares_of(apply(factors, held).weights);
            for (var chunk = later; chunk < chunk_count(); chunk += p.lanes) {
                squares += squares_of(apply(factors, load_piece(items, row, chunk)).weights);
            }
            let norm = sqrt(team_sum(thread, p.lanes, live, vec2(squares)).x);
            let shrink = select(1.0, p.rule.max_norm / norm, norm > p.rule.max_norm);
            factors = Factors(factors.keep * shrink, factors.gain * shrink, 1.0);
        }
        let hash = hash_in(hash_in(table.noise_key, progress.steps), wide_sub(run.key, table.first_key));
        if live { store_piece(apply(factors, held), row, lane, hash); }
        for (var chunk = later; chunk < chunk_count(); chunk += p.lanes) {
            store_piece(apply(factors, load_piece(items, row, chunk)), row, chunk, hash);
        }
    }
}

fn in_group(item: u32) -> bool {
    return verdict_kind == SOUND && item >= runs[group_runs[p.group]].start && item < runs[group_runs[p.group + 1u]].start;
}

@compute @workgroup_size(BLOCK)
fn gather_terms(thread: Thread) {
    for (var number = thread.number.x; number < (p.end_item - p.first_item) * chunk_count(); number += thread_count(thread)) {
        let item = p.first_item + number / chunk_count();
        let chunk = number % chunk_count();
        let cell = terms[item].cell + 4u * chunk;
        if in_group(item) && cell >= p.first_cell && cell < p.end_cell {
            sums[number] = load_gradient(cell - p.first_cell, chunk);
        }
    }
}

@compute @workgroup_size(BLOCK)
fn sum_gathered(thread: Thread) {
    for (var number = thread.number.x; number < (p.end_item - p.first_item) * chunk_count(); number += thread_count(thread)) {
        let first = p.first_item + number / chunk_count();
        let chunk = number % chunk_count();
        let start = runs[run_of[first]].start;
        let end = runs[run_of[first] + 1u].start;
        if !in_group(first) || first != max(start, p.first_item) { continue; }
        var total = Chunk();
        var segment = Chunk();
        if start < first {
            total = carry[2u * p.parity * chunk_count() + chunk];
            segment = carry[(2u * p.parity + 1u) * chunk_count() + chunk];
        }
        for (var item = first; item < min(end, p.end_item); item++) {
            segment = fma(sums[(item - p.first_item) * chunk_count() + chunk], Chunk(terms[item].scale), segment);
            if (item + 1u - start) % SEGMENT == 0u || item + 1u == end {
                total += segment;
                segment = Chunk();
            }
        }
        sums[number] = total;
        if end > p.end_item {
            carry[2u * (1u - p.parity) * chunk_count() + chunk] = total;
            carry[(2u * (1u - p.parity) + 1u) * chunk_count() + chunk] = segment;
        }
    }
}
