// Converts between a caller's tensors and the f32 ones that the other kernels take, a window at a time.
//
// narrow_output: one thread per two elements. Reads an f32 output; writes it rounded to 16 bits.
// screen_gradient: one thread per four elements, whose loads are in flight together. Reads a caller's gradient. If
//   `writes`, writes it as clipped f32. If `checks`, notes the first element that is not finite in the verdict.
// screen_weights: one thread per per-sample weight. Notes the first that is not finite in the verdict.
// report_gradient: one thread. Turns the notes into the batch's verdict and fault, unless the batch had already failed.

@group(0) @binding(0) var<uniform> p: ScreenParams;
@group(0) @binding(1) var<storage> input: array<u32>;
@group(0) @binding(2) var<storage, read_write> output: array<u32>;
@group(0) @binding(3) var<storage> slots: array<Slot>;
@group(0) @binding(4) var<storage, read_write> verdict: Verdict;
@group(0) @binding(5) var<storage, read_write> fault: Fault;

@compute @workgroup_size(BLOCK)
fn narrow_output(thread: Thread) {
    for (var pair = thread.number.x; 2u * pair < p.elements; pair += thread_count(thread.blocks)) {
        var odd = output[pair] >> 16u;
        if 2u * pair + 1u < p.elements { odd = narrow(p.format, input[2u * pair + 1u]); }
        output[pair] = narrow(p.format, input[2u * pair]) | (odd << 16u);
    }
}

fn bits_at(elements: vec4<u32>) -> vec4<u32> {
    let at = elements >> vec4(u32(p.format != FORMAT_F32));
    let words = vec4(input[at.x], input[at.y], input[at.z], input[at.w]);
    if p.format == FORMAT_F32 { return words; }
    let shorts = (words >> (elements % 2u * 16u)) & vec4(0xffffu);
    return vec4(widen(p.format, shorts.x), widen(p.format, shorts.y), widen(p.format, shorts.z), widen(p.format, shorts.w));
}

fn screen(element: u32, bits: u32) {
    if element >= p.elements { return; }
    if p.checks != 0u && !is_finite(bits) && atomicLoad(&verdict.first_bad_item) < ~(p.first_element + element) {
        atomicMax(&verdict.first_bad_item, ~(p.first_element + element));
    }
    let clipped = (bits & ~MAGNITUDE_BITS) | min(bits & MAGNITUDE_BITS, p.limit_bits);
    if p.writes != 0u { output[element] = select(clipped, bits, is_nan(bits)); }
}

@compute @workgroup_size(BLOCK)
fn screen_gradient(thread: Thread) {
    let in_block = thread.number.x % BLOCK;
    for (var first = 4u * thread.number.x - 3u * in_block; first < p.elements; first += 4u * thread_count(thread.blocks)) {
        let elements = first + vec4(0u, 1u, 2u, 3u) * BLOCK;
        let bits = bits_at(min(elements, vec4(p.elements - 1u)));
        if p.writes == 0u && all((bits & vec4(MAGNITUDE_BITS)) < vec4(INFINITY_BITS)) { continue; }
        screen(elements.x, bits.x);
        screen(elements.y, bits.y);
        screen(elements.z, bits.z);
        screen(elements.w, bits.w);
    }
}

@compute @workgroup_size(BLOCK)
fn screen_weights(thread: Thread) {
    for (var position = thread.number.x; position < p.weight_count; position += thread_count(thread.blocks)) {
        if !is_finite(slots[p.weight_count + position]) && atomicLoad(&verdict.first_bad_offset) < ~position {
            atomicMax(&verdict.first_bad_offset, ~position);
        }
    }
}

@compute @workgroup_size(1)
fn report_gradient() {
    let bad_weight = atomicExchange(&verdict.first_bad_offset, 0u);
    let bad_element = atomicExchange(&verdict.first_bad_item, 0u);
    if verdict.kind != SOUND || (bad_weight | bad_element) == 0u { return; }
    verdict.kind = select(select(BAD_GRADIENT, SKIPPED, p.may_overflow != 0u), BAD_WEIGHT, bad_weight != 0u);
    if verdict.kind == SKIPPED { return; }
    let position = ~select(bad_element, bad_weight, bad_weight != 0u);
    fault = Fault(Wide(), verdict.kind, position, 0u, 0u, 0u, 0u, 0u, 0u);
}
