// What each optimizer does to one chunk of a row, for the RULE that the pipeline is made for.

#each page: @group(0) @binding(300 + $) var<storage, read_write> state$: array<f32>;

// A chunk's weights, gradient, and first and second moments, as far as the rule has them.
struct ChunkData { weights: Chunk, gradient: Chunk, first: Chunk, second: Chunk }

// The new weight is `keep` times the old one, less `gain` times the gradient or first moment. A row-wise optimizer's
// divisor is part of the gain. `correction` undoes the bias of Adam's second moment.
struct Factors { keep: f32, gain: f32, correction: f32 }

fn is_adam() -> bool { return RULE == ADAM || RULE == PARTIAL_ROWWISE_ADAM; }
// Whether a row has one second moment, or one for each column. SGD has neither.
fn is_rowwise() -> bool { return RULE == ROWWISE_ADAGRAD || RULE == REGULARIZED_ADAGRAD || RULE == PARTIAL_ROWWISE_ADAM; }
fn is_columnwise() -> bool { return RULE == ADAGRAD || RULE == ADAM; }

// Clamps values to plus or minus the float that has `limit_bits`. NaN becomes 0.
fn saturate_to(values: Chunk, limit_bits: u32) -> Chunk {
    let bits = bitcast<vec4<u32>>(values);
    let magnitudes = bits & vec4(MAGNITUDE_BITS);
    let held = (bits ^ magnitudes) | min(magnitudes, vec4(limit_bits));
    return bitcast<Chunk>(select(held, vec4(0u), magnitudes > vec4(INFINITY_BITS)));
}

// An update clamps the summed gradient and the new weights to these limits, so that a row stays finite.
// hotrow-backend's `Update` has the rule.
const LARGEST_BITS = INFINITY_BITS - 1u;
fn gradient_limit_bits() -> u32 { return select(SQUARED_LIMIT_BITS, LARGEST_BITS, RULE == SGD); }
fn largest_weight_bits() -> u32 {
    return select(select(0x7f7f0000u, 0x477fe000u, ENCODING == FORMAT_F16), LARGEST_BITS, ENCODING == FORMAT_F32);
}

// Adam's bias correction, 1 - beta^steps. It is built by squaring from terms of the form 1 - beta^n, so that a beta
// near 1 loses no precision.
fn bias_after(beta: f32, steps: Wide) -> f32 {
    var bias = 0.0;
    var doubled = rounded(1.0 - beta);
    for (var bit = 0u; bit < 64u; bit++) {
        if ((steps[bit / 32u] >> (bit % 32u)) & 1u) != 0u { bias = joined_bias(bias, doubled); }
        doubled = joined_bias(doubled, doubled);
    }
    return bias;
}

// 1 - beta^(m + n), from 1 - beta^m and 1 - beta^n.
fn joined_bias(one: f32, other: f32) -> f32 { return rounded(one + rounded(other * rounded(1.0 - one))); }

// Where a row's second moments start within its state. Its first moments start at 0.
fn second_start() -> u32 { return select(0u, p.width, is_adam()); }
fn state_of(row: u32, page: PageEntry) -> u32 { return (row - page.start) * page.state_pitch; }

fn load_row_moment(row: u32) -> f32 {
    #find page(row): return state$[state_of(row, p.page$) + second_start()];
}

fn store_row_moment(row: u32, value: f32) {
    #find page(row): state$[state_of(row, p.page$) + second_start()] = value;
}

#each page: fn load_moments_from$(at: vec4<u32>) -> Chunk { return Chunk(state$[at.x], state$[at.y], state$[at.z], state$[at.w]); }
// Indices past the row's end repeat its last column, so the true last column must be written last.
#each page: fn store_moments_to$(at: vec4<u32>, values: Chunk) { state$[at.w] = values.w; state$[at.z] = values.z; state$[at.y] = values.y; state$[at.x] = values.x; }

fn load_moments(row: u32, start: u32, chunk: u32) -> Chunk {
    let columns = chunk_indices(start + 4u * chunk, chunk);
    #find page(row): return load_moments_from$(state_of(row, p.page$) + columns);
}

fn store_moments(row: u32, start: u32, chunk: u32, values: Chunk) {
    let columns = chunk_indices(start + 4u * chunk, chunk);
    #find page(row): store_moments_to$(state_of(row, p.page$) + columns, values);
}

fn moving_average(average: Chunk, newest: Chunk, beta: f32) -> Chunk {
    return add_product(rounded4(newest * rounded(1.0 - beta)), average, beta);
}

fn add_square(second: Chunk, square: Chunk) -> Chunk {
    if is_adam() { return moving_average(second, square, p.rule.beta2); }
    return saturate_to(rounded4(second + square), LARGEST_BITS);
}

fn divisor(second: Chunk, factors: Factors) -> Chunk {
    var corrected = second;
    if is_adam() { corrected = rounded4(second * factors.correction); }
    return rounded4(rounded4(sqrt(corrected)) + p.rule.epsilon);
}

fn apply(factors: Factors, before: ChunkData) -> ChunkData {
    var data = before;
    var direction = data.gradient;
    if is_adam() {
        data.first = moving_average(data.first, data.gradient, p.rule.beta1);
        direction = data.first;
    }
    if is_columnwise() {
        data.second = add_square(data.second, rounded4(data.gradient * data.gradient));
        direction = rounded4(direction / divisor(data.second, factors));
    }
    if is_adam() || RULE == REGULARIZED_ADAGRAD { data.weights = rounded4(data.weights * factors.keep); }
    data.weights = add_product(data.weights, direction, -factors.gain);
    return data;
}
