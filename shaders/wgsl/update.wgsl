// The backward pass: applies the optimizer to each run's row. It is bound by latency before bandwidth, so a row gets a
// small team whose lanes hold up to two chunks each, and a block has several rows in flight.
//
// count_step: one thread. Raises the step count if the batch updates anything, and writes Adam's bias corrections.
// mark_rows: reads a group's runs; sets the bit of each one whose row is in a page of marks. It may also do the work of
//   count_step, which saves a launch.
// update: one team per run. Sums the run's gradient with run_sums.wgsl; reads and writes the rows and optimizer state
//   that are in the launch's pages, which are numbered by slot.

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
@group(0) @binding(14) var<storage, read_write> marks: array<atomic<u32>>;

@compute @workgroup_size(1)
fn count_step() {
    raise_step();
}

@compute @workgroup_size(BLOCK)
fn mark_rows(thread: Thread) {
    if verdict_kind != SOUND { return; }
    if thread.number.x == 0u && p.counts_step != 0u { raise_step(); }
    for (var run = group_runs[p.group] + thread.number.x; run < group_runs[p.group + 1u]; run += thread_count(thread.blocks)) {
        let index = wide_sub(runs[run].row, p.first_marked);
        if wide_below(index, wide(p.marked_count)) { atomicOr(&marks[index.x / 32u], 1u << (index.x % 32u)); }
    }
}

fn raise_step() {
    if verdict_kind != SOUND || group_runs[p.group_count] == 0u { return; }
    counted.steps = wide_add(counted.steps, wide(1u));
    if !is_adam() { return; }
    counted.first_bias = bias_after(p.rule.beta1, counted.steps);
    counted.second_bias = bias_after(p.rule.beta2, counted.steps);
    if p.adds_epsilon_first == 0u { return; }
    counted.first_bias = rounded(counted.first_bias / rounded(sqrt(counted.second_bias)));
    counted.second_bias = 1.0;
}

fn table_of(row: Row) -> TableEntry {
    var first = p.first_table + 1u;
    var end = p.end_table;
    while first < end {
        let middle = (first + end) / 2u;
        if wide_below(row, tables[middle].first_row) { end = middle; } else { first = middle + 1u; }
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

// The first and the end of the group's runs whose sums are ready.
fn finished_runs() -> vec2<u32> {
    var bounds = vec2(group_runs[p.group], group_runs[p.group + 1u]);
    if p.gathered != 0u { bounds = vec2(first_run_past(p.first_item), first_run_past(p.end_item)); }
    return bounds;
}

// The first run within `bounds` whose slot is at least `slot`.
fn first_run_from(slot: Slot, bounds: vec2<u32>) -> u32 {
    var first = bounds.x;
    var end = bounds.y;
    while first < end {
        let middle = (first + end) / 2u;
        if runs[middle].slot < slot { first = middle + 1u; } else { end = middle; }
    }
    return first;
}

// The chunks that a lane holds, as in `Held`. If it holds only one, the other is zeros.
struct HeldData { one: ChunkData, other: ChunkData }
// A chunk's weights and moments, before they are decoded.
struct StoredData { weights: Stored, first: Chunk, second: Chunk }

fn load_chunk(row: u32, chunk: u32) -> StoredData {
    var stored = StoredData(load_own(row, chunk), Chunk(), Chunk());
    if is_adam() { stored.first = load_moments(row, 0u, chunk); }
    if is_columnwise() { stored.second = load_moments(row, second_start(), chunk); }
    return stored;
}

fn with_gradient(stored: StoredData, chunk: u32, sum: Chunk) -> ChunkData {
    var weights = decode(stored.weights, chunk);
    var gradient = sum;
    if RULE == REGULARIZED_ADAGRAD {
        weights = within_row(weights, chunk);
        gradient = add_product(sum, weights, p.rule.l2);
    }
    return ChunkData(weights, saturate_to(gradient, gradient_limit_bits()), stored.first, stored.second);
}

// Loads the chunks that a lane holds, with their summed gradient. The row's loads are in flight during the sum.
fn load_chunks(items: vec2<u32>, row: u32, chunk: u32) -> HeldData {
    let one = load_chunk(row, chunk);
    var other = StoredData();
    if holds_other(chunk) { other = load_chunk(row, chunk + p.lanes); }
    let sums = sum_run(items.x, items.y, chunk);
    return HeldData(with_gradient(one, chunk, sums.one), with_gradient(other, chunk + p.lanes, sums.other));
}

fn store_chunk(data: ChunkData, row: u32, chunk: u32, hash: u32) {
    store_own(row, chunk, encode(saturate_to(data.weights, largest_weight_bits()), chunk, hash));
    if is_adam() { store_moments(row, 0u, chunk, data.first); }
    if is_columnwise() { store_moments(row, second_start(), chunk, data.second); }
}

fn store_chunks(factors: Factors, chunks: HeldData, row: u32, chunk: u32, hash: u32) {
    store_chunk(apply(factors, chunks.one), row, chunk, hash);
    if holds_other(chunk) { store_chunk(apply(factors, chunks.other), row, chunk + p.lanes, hash); }
}

fn squares_of(one: Chunk, other: Chunk) -> f32 {
    if HELD == 1u { return dot_product(one, one); }
    return rounded(dot_product(one, one) + dot_product(other, other));
}

fn gradient_squares(chunks: HeldData) -> f32 { return squares_of(chunks.one.gradient, chunks.other.gradient); }

fn updated_squares(factors: Factors, chunks: HeldData) -> f32 {
    return squares_of(apply(factors, chunks.one).weights, apply(factors, chunks.other).weights);
}

@compute @workgroup_size(BLOCK)
fn update(
    @builtin(workgroup_id) block: vec3<u32>,
    @builtin(num_workgroups) blocks: vec3<u32>,
    invocation: Invocation,
) {
    row_width = p.width;
    let thread = index_in_block(invocation);
    if verdict_kind != SOUND { return; }
    var bounds = finished_runs();
    if p.slots_rise != 0u { bounds = vec2(first_run_from(p.first_slot, bounds), first_run_from(p.end_slot, bounds)); }
    let teams = BLOCK / p.lanes;
    let team = thread / p.lanes;
    let lane = thread % p.lanes;
    // A block takes consecutive runs, so the blocks that run together read one table's gradient, which then stays in
    // the GPU's cache.
    let share = ((bounds.y - bounds.x + teams - 1u) / teams + blocks.x - 1u) / blocks.x * teams;
    let start = bounds.x + block.x * share;
    let end = min(start + share, bounds.y);
    // A whole block leaves the loop together, because teams may add up their lanes across barriers.
    for (var first = start; first < end; first += teams) {
        let number = min(first + team, end - 1u);
        let run = runs[number];
        let items = vec2(run.start, runs[number + 1u].start);
        let live = first + team < end && lane < chunk_count() && run.slot >= p.first_slot && run.slot < p.end_slot;
        // If a row is wider than its team holds, the gradient of the other chunks is summed again in each pass over the
        // row.
        let stride = HELD * p.lanes;
        let later = select(chunk_count(), lane + stride, live);
        var held = HeldData();
        var table = TableEntry();
        var moment = 0.0;
        if live {
            if is_rowwise() && lane == 0u { moment = load_row_moment(run.slot); }
            held = load_chunks(items, run.slot, lane);
            table = table_of(run.row);
        }

        var factors = Factors(rounded(1.0 - rounded(table.learning_rate * p.rule.decay)), table.learning_rate, 1.0);
        if is_adam() {
            factors.gain = rounded(factors.gain / progress.first_bias);
            factors.correction = rounded(1.0 / progress.second_bias);
        }
        if is_rowwise() {
            var squares = gradient_squares(held);
            if WIDE {
                for (var chunk = later; chunk < chunk_count(); chunk += stride) {
                    squares = rounded(squares + gradient_squares(load_chunks(items, run.slot, chunk)));
                }
            }
            let totals = team_sum(thread, p.lanes, live, vec2(moment, squares));
            let second = add_square(Chunk(totals.x), Chunk(rounded(totals.y / f32(p.width))));
            factors.gain = rounded(factors.gain / divisor(second, factors).x);
            if live && lane == 0u { store_row_moment(run.slot, second.x); }
        }
        if RULE == REGULARIZED_ADAGRAD && p.rule.max_norm > 0.0 {
            var squares = updated_squares(factors, held);
            if WIDE {
                for (var chunk = later; chunk < chunk_count(); chunk += stride) {
                    squares = rounded(squares + updated_squares(factors, load_chunks(items, run.slot, chunk)));
                }
            }
            let norm = rounded(sqrt(team_sum(thread, p.lanes, live, vec2(squares)).x));
            let shrink = select(1.0, rounded(p.rule.max_norm / norm), norm > p.rule.max_norm);
            factors = Factors(rounded(factors.keep * shrink), rounded(factors.gain * shrink), 1.0);
        }
        let hash = hash_in(hash_in(table.noise_salt, progress.steps), wide_sub(run.row, table.first_row));
        if live { store_chunks(factors, held, run.slot, lane, hash); }
        if WIDE {
            for (var chunk = later; chunk < chunk_count(); chunk += stride) {
                store_chunks(factors, load_chunks(items, run.slot, chunk), run.slot, chunk, hash);
            }
        }
    }
}
