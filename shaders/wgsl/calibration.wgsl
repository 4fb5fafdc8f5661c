// Each launch sees one window of the caller's tensors: `count` elements from `first`.
//
// check_examples: a thread an example. Notes the first bad one.
// report_examples: one thread, for each window. If the note is in it, makes it the device's fault, unless it has one.
// count_bins: a thread an example. Adds it to its bin, unless there is a note.
// prepare_bins: a thread a bin. Reads its counts; writes its rate.
// calibrate: a thread a logit. Reads its bin's rate; writes the prediction and the bin.

struct CalibrationParams {
    batch: Wide,
    shift: f32,
    lower: f32,
    bins_per_unit: f32,
    bin_weight: f32,
    first: u32,
    count: u32,
    total: u32,
    bin_count: u32,
    source: u32,
    with_bin_ids: u32,
}

@group(0) @binding(0) var<uniform> p: CalibrationParams;
@group(0) @binding(1) var<storage> logits: array<u32>;
@group(0) @binding(2) var<storage> labels: array<u32>;
@group(0) @binding(3) var<storage, read_write> bins: array<Bin>;
@group(0) @binding(4) var<storage, read_write> rates: array<f32>;
@group(0) @binding(5) var<storage, read_write> predictions: array<u32>;
@group(0) @binding(6) var<storage, read_write> bin_ids: array<Wide>;
@group(0) @binding(7) var<storage, read_write> verdict: Verdict;
@group(0) @binding(8) var<storage, read_write> fault: Fault;

const ONE_BITS = 0x3f800000u;
const MAGNITUDE_BITS = 0x7fffffffu;

// Drivers may assume that no float is NaN or infinite, so those are told by their bits.
fn is_nan(bits: u32) -> bool { return (bits & MAGNITUDE_BITS) > 0x7f800000u; }

fn probability(logit: u32) -> f32 {
    let finite = bitcast<f32>((logit & ~MAGNITUDE_BITS) | min(logit & MAGNITUDE_BITS, bitcast<u32>(1e30f)));
    let shifted = finite + p.shift;
    return select(1.0 / (1.0 + exp(-clamp(shifted, -87.0, 87.0))), 0.0, shifted < -87.0);
}

fn bin_of(raw: f32) -> u32 {
    return u32(clamp(ceil((raw - p.lower) * p.bins_per_unit) - 1.0, 0.0, f32(p.bin_count - 1u)));
}

@compute @workgroup_size(BLOCK)
fn check_examples(thread: Thread) {
    for (var index = thread.number.x; index < p.count; index += thread_count(thread)) {
        let bad = is_nan(logits[index]) || (labels[index] != ONE_BITS && (labels[index] & MAGNITUDE_BITS) != 0u);
        let note = ~(p.first + index);
        if bad && atomicLoad(&verdict.first_bad_item) < note { atomicMax(&verdict.first_bad_item, note); }
    }
}

@compute @workgroup_size(1)
fn report_examples() {
    let position = ~atomicLoad(&verdict.first_bad_item);
    let index = position - p.first;
    if index < p.count && fault.kind == SOUND {
        fault = Fault(p.batch, Wide(logits[index], labels[index]), p.source, BAD_EXAMPLE, position, 0u, p.total, 0u);
    }
}

@compute @workgroup_size(BLOCK)
fn count_bins(thread: Thread) {
    if atomicLoad(&verdict.first_bad_item) != 0u { return; }
    for (var index = thread.number.x; index < p.count; index += thread_count(thread)) {
        let bin = bin_of(probability(logits[index]));
        if atomicAdd(&bins[bin].examples[0], 1u) == NONE { atomicAdd(&bins[bin].examples[1], 1u); }
        if labels[index] != ONE_BITS { continue; }
        if atomicAdd(&bins[bin].positives[0], 1u) == NONE { atomicAdd(&bins[bin].positives[1], 1u); }
    }
}

fn to_float(value: Wide) -> f32 { return f32(value.y) * 4294967296.0 + f32(value.x); }

@compute @workgroup_size(BLOCK)
fn prepare_bins(thread: Thread) {
    for (var bin = thread.number.x; bin < p.bin_count; bin += thread_count(thread)) {
        let examples = Wide(atomicLoad(&bins[bin].examples[0]), atomicLoad(&bins[bin].examples[1]));
        let positives = Wide(atomicLoad(&bins[bin].positives[0]), atomicLoad(&bins[bin].positives[1]));
        var rate = -1.0;
        if !wide_below(examples, bins[bin].examples_needed) {
            rate = (to_float(positives) + bins[bin].loaded_positives) / (to_float(examples) + bins[bin].loaded_examples);
        }
        rates[bin] = rate;
    }
}

@compute @workgroup_size(BLOCK)
fn calibrate(thread: Thread) {
    for (var index = thread.number.x; index < p.count; index += thread_count(thread)) {
        let logit = logits[index];
        let raw = probability(logit);
        let bin = select(bin_of(raw), 0u, is_nan(logit));
        let rate = rates[bin];
        let blended = select(rate * p.bin_weight + raw * (1.0 - p.bin_weight), raw, rate < 0.0);
        predictions[index] = select(bitcast<u32>(blended), logit, is_nan(logit));
        if p.with_bin_ids != 0u { bin_ids[index] = wide(bin); }
    }
}
