// check_examples: a thread an example. Notes the first bad one.
// report_examples: one thread. Turns that note into the verdict and, if there is none yet, the device's fault.
// count_bins: a thread an example. Adds it to its bin, unless the verdict is bad.
// prepare_bins: a thread a bin. Reads its counts; writes its rate.
// calibrate: a thread a logit. Reads its bin's rate; writes the prediction and the bin.
#include "common.h"

struct CalibrationParams {
  const float *logits, *labels;
  Bin* bins;
  float *rates, *predictions;
  i64* bin_ids;
  Verdict* verdict;
  Fault* fault;
  u64 batch;
  double shift, lower, step, bin_weight;
  u32 count, bin_count, source, padding;
};

DEVICE double probability(const CalibrationParams& p, float logit) { return 1 / (1 + double(expf(-float(logit + p.shift)))); }

DEVICE u32 bin_of(const CalibrationParams& p, double probability) {
  double bin = ceil((probability - p.lower) / p.step) - 1;
  return bin > 0 ? u32(fmin(bin, p.bin_count - 1.0)) : 0;
}

KERNEL(check_examples, CalibrationParams) {
  FOR_EACH(index, 0, p.count) {
    float logit = p.logits[index], label = p.labels[index];
    if (logit != logit || (label != 0 && label != 1)) note_first(&p.verdict->first_bad_item, index);
  }
}

KERNEL(report_examples, CalibrationParams) {
  if (thread_number() != 0) return;
  u32 found = p.verdict->first_bad_item, index = ~found;
  *p.verdict = {found == 0 ? SOUND : BAD_EXAMPLE, 0, 0, 0};
  if (found == 0 || p.fault->kind != SOUND) return;
  u64 bits = u64(__float_as_uint(p.labels[index])) << 32 | __float_as_uint(p.logits[index]);
  *p.fault = {p.batch, bits, p.source, BAD_EXAMPLE, index, 0, p.count, 0};
}

KERNEL(count_bins, CalibrationParams) {
  if (p.verdict->kind != SOUND) return;
  FOR_EACH(index, 0, p.count) {
    Bin& bin = p.bins[bin_of(p, probability(p, p.logits[index]))];
    atomicAdd(&bin.examples, 1ull);
    if (p.labels[index] == 1) atomicAdd(&bin.positives, 1ull);
  }
}

KERNEL(prepare_bins, CalibrationParams) {
  FOR_EACH(index, 0, p.bin_count) {
    Bin bin = p.bins[index];
    double rate = (double(bin.positives) + bin.loaded_positives) / (double(bin.examples) + bin.loaded_examples);
    p.rates[index] = bin.examples >= bin.examples_needed ? rate : -1;
  }
}

KERNEL(calibrate, CalibrationParams) {
  FOR_EACH(index, 0, p.count) {
    double raw = probability(p, p.logits[index]);
    u32 bin = bin_of(p, raw);
    float rate = p.rates[bin];
    p.predictions[index] = rate < 0 ? raw : rate * p.bin_weight + raw * (1 - p.bin_weight);
    if (p.bin_ids) p.bin_ids[index] = bin;
  }
}
