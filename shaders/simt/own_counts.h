// A caller's own f64 counts and boundaries that are in device memory. PyTorch's operators pass them with each call: a copy
// to the host would wait, and a cached one could be stale.
#pragma once
#include "binning.h"

constexpr double LARGEST_DOUBLE = 1.7976931348623157e308;

DEVICE bool is_count(double count) { return count >= 0 && count <= LARGEST_DOUBLE; }

// A bin's rate, or -1 if the bin is not in use.
DEVICE float own_rate(const OwnArrays& own, u32 bin) {
  double examples = own.examples[bin], positives = own.positives[bin];
  return is_count(examples) && is_count(positives) && examples > own.in_use_above ? positives / examples * own.bin_weight : -1;
}

// The probability that is compared with boundaries, as hotrow's ops/calibration/edges.rs has it.
DEVICE double exact_probability(float shifted) { return 1 / (1 + double(float(exp(-double(shifted))))); }

// Of several bad values, any one is reported.
DEVICE void report_own(Fault* fault, u32 kind, u32 position, const double* value) {
  if (atomicCAS(&fault->kind, SOUND, kind) != SOUND) return;
  fault->value = *reinterpret_cast<const u64*>(value);
  fault->position = position;
}

// Reports a bad count or boundary. The threads of the launch share out the bins.
DEVICE void check_own(const OwnArrays& own, const Binning& binning, Fault* fault) {
  FOR_EACH(bin, 0, u64(binning.bins) * (binning.segments + 1)) {
    bool has_examples = is_count(own.examples[bin]), has_positives = is_count(own.positives[bin]);
    if (!has_examples || !has_positives) report_own(fault, BAD_COUNT, bin, (has_examples ? own.positives : own.examples) + bin);
    if (!own.boundaries || bin + 1 >= binning.bins) continue;
    double boundary = own.boundaries[bin], before = bin == 0 ? 0 : own.boundaries[bin - 1];
    if (!(before <= boundary && boundary <= 1)) report_own(fault, BAD_BOUNDARY, bin, own.boundaries + bin);
  }
}
