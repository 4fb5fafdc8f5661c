// The backward pass for one group. A team of `lanes` threads takes a run or a segment.
//
// sum_segments: reads the gradient; writes a partial sum for each segment of each run longer than SEGMENT.
// update: reads the gradient or the partial sums; writes the rows and state that are in one page.
// count_step: one thread. Raises the step counter if the batch updates anything.
//
// A gradient larger than a binding is gathered first, a stretch of sorted items at a time, and summed in the same order:
// gather_terms: a thread a chunk of an item. Copies its term to `sums` if that is in this window of the gradient.
// sum_gathered: a thread a chunk of a run. Sums it in place, carrying a run that goes on into the next stretch.
// update then reads each finished run's sum as `partials`.

struct UpdateParams {
    group: u32,
    group_count: u32,
    chunks: u32,
    lanes: u32,
    first_table: u32,
    end_table: u32,
    first_slot: u32,
    end_slot: u32,
    adagrad: u32,
    epsilon: f32,
    gathered: u32,
    first_item: u32,
    end_item: u32,
    // Which half of `carry` this stretch reads.
    parity: u32,
    // The words of the gradient that the window starts at, and that its whole samples start and end at.
    window_start: u32,
    first_cell: u32,
    end_cell: u32,
}

@group(0) @binding(0) var<uniform> p: UpdateParams;
@group(0) @binding(1) var<uniform> verdict_kind: u32;
@group(0) @binding(2) var<storage> group_runs: array<u32>;
@group(0) @binding(3) var<storage> runs: array<Run>;
@group(0) @binding(4) var<storage> run_of: array<u32>;
@group(0) @binding(5) var<storage> terms: array<Term>;
@group(0) @binding(6) var<storage> gradient: array<Chunk>;
@group(0) @binding(7) var<storage> tables: array<TableEntry>;
@group(0) @binding(8) var<storage> partials: array<Chunk>;
@group(0) @binding(9) var<storage, read_write> sums: array<Chunk>;
@group(0) @binding(10) var<storage, read_write> carry: array<Chunk>;
@group(0) @binding(11) var<storage, read_write> weights: array<Chunk>;
@group(0) @binding(12) var<storage, read_write> state: array<f32>;
@group(0) @binding(13) var<storage, read_write> steps: Wide;

var<workgroup> lane_squares: array<f32, BLOCK>;
var<workgroup> team_rates: array<f32, BLOCK>;

@compute @workgroup_size(1)
fn count_step() {
    if verdict_kind == SOUND && group_runs[p.group_count] > 0u { steps = wide_add(steps, wide(1u)); }
}

// Within SEGMENT items, at most one long run begins and at most one other begins a later segment.
fn partial_of(segment_start: u32, first_of_run: bool) -> u32 {
    return (segment_start / SEGMENT * 2u + u32(first_of_run)) * p.chunks;
}

fn sum_segment(start: u32, end: u32, chunk: u32) -> Chunk {
    var sum = Chunk();
    for (var item = start; item < end; item++) {
        let term = terms[item];
        sum = fma(gradient[term.cell / CHUNK + chunk], Chunk(term.scale), sum);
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
        for (var chunk = thread.number.x % p.lanes; chunk < p.chunks; chunk += p.lanes) {
            sums[partial * p.chunks + chunk] = sum_segment(start, min(start + SEGMENT, run_end), chunk);
        }
    }
}

fn sum_run(start: u32, end: u32, chunk: u32) -> Chunk {
    if p.gathered != 0u { return partials[(max(start, p.first_item) - p.first_item) * p.chunks + chunk]; }
    if end - start <= SEGMENT { return sum_segment(start, end, chunk); }
    var sum = Chunk();
    for (var item = start; item < end; item += SEGMENT) { sum += partials[partial_of(item, item == start) + chunk]; }
    return sum;
}

fn learning_rate(key: Wide) -> f32 {
    var first = p.first_table + 1u;
    var end = p.end_table;
    while first < end {
        let middle = (first + end) / 2u;
        if wide_below(key, tables[middle].first_key) { end = middle; } else { first = middle + 1u; }
    }
    return tables[first - 1u].learning_rate;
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

@compute @workgroup_size(BLOCK)
fn update(
    @builtin(workgroup_id) block: vec3<u32>,
    @builtin(num_workgroups) blocks: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
) {
    if verdict_kind != SOUND { return; }
    var bounds = vec2(group_runs[p.group], group_runs[p.group + 1u]);
    if p.gathered != 0u { bounds = vec2(first_run_past(p.first_item), first_run_past(p.end_item)); }
    let teams = BLOCK / p.lanes;
    let team = thread / p.lanes;
    let lane = thread % p.lanes;
    // The whole block goes round together, because teams add up their lanes across barriers.
    for (var first = bounds.x + block.x * teams; first < bounds.y; first += blocks.x * teams) {
        let number = min(first + team, bounds.y - 1u);
        let run = runs[number];
        let end = runs[number + 1u].start;
        let live = first + team < bounds.y && lane < p.chunks && run.slot >= p.first_slot && run.slot < p.end_slot;
        let row = run.slot - p.first_slot;
        var held = Chunk();
        var squares = 0.0;
        if live {
            // Only the first chunk is kept. A wider row sums its others twice.
            held = sum_run(run.start, end, lane);
            squares = squares_of(held);
            for (var chunk = lane + p.lanes; p.adagrad != 0u && chunk < p.chunks; chunk += p.lanes) {
                squares += squares_of(sum_run(run.start, end, chunk));
            }
        }
        lane_squares[thread] = squares;
        workgroupBarrier();
        if live && lane == 0u {
            var rate = learning_rate(run.key);
            if p.adagrad != 0u {
                for (var other = 1u; other < p.lanes; other++) { squares += lane_squares[thread + other]; }
                let moment = state[row] + squares / f32(p.chunks * CHUNK);
                state[row] = moment;
                rate /= sqrt(moment) + p.epsilon;
            }
            team_rates[team] = rate;
        }
        workgroupBarrier();
        if live {
            weights[row * p.chunks + lane] -= team_rates[team] * held;
            for (var chunk = lane + p.lanes; chunk < p.chunks; chunk += p.lanes) {
                weights[row * p.chunks + chunk] -= team_rates[team] * sum_run(run.start, end, chunk);
            }
        }
    }
}

fn in_group(item: u32) -> bool {
    return verdict_kind == SOUND && item >= runs[group_runs[p.group]].start && item < runs[group_runs[p.group + 1u]].start;
}

@compute @workgroup_size(BLOCK)
fn gather_terms(thread: Thread) {
    for (var number = thread.number.x; number < (p.end_item - p.first_item) * p.chunks; number += thread_count(thread)) {
        let item = p.first_item + number / p.chunks;
        let cell = terms[item].cell;
        if in_group(item) && cell >= p.first_cell && cell < p.end_cell {
            sums[number] = gradient[(cell - p.window_start) / CHUNK + number % p.chunks];
        }
    }
}

@compute @workgroup_size(BLOCK)
fn sum_gathered(thread: Thread) {
    for (var number = thread.number.x; number < (p.end_item - p.first_item) * p.chunks; number += thread_count(thread)) {
        let first = p.first_item + number / p.chunks;
        let chunk = number % p.chunks;
        let start = runs[run_of[first]].start;
        let end = runs[run_of[first] + 1u].start;
        if !in_group(first) || first != max(start, p.first_item) { continue; }
        var total = Chunk();
        var segment = Chunk();
        if start < first {
            total = carry[2u * p.parity * p.chunks + chunk];
            segment = carry[(2u * p.parity + 1u) * p.chunks + chunk];
        }
        for (var item = first; item < min(end, p.end_item); item++) {
            segment = fma(sums[(item - p.first_item) * p.chunks + chunk], Chunk(terms[item].scale), segment);
            if (item + 1u - start) % SEGMENT == 0u || item + 1u == end {
                total += segment;
                segment = Chunk();
            }
        }
        sums[number] = total;
        if end > p.end_item {
            carry[2u * (1u - p.parity) * p.chunks + chunk] = total;
            carry[(2u * (1u - p.parity) + 1u) * p.chunks + chunk] = segment;
        }
    }
}
