// From a logit to its probability and its bin within a segment. records.rs explains the edges and the guide.
#pragma once
#include "floats.h"

// NaN stays NaN.
DEVICE float held_to(float value, float limit) { return value > limit ? limit : value < -limit ? -limit : value; }

// logit + shift, rounded once to f32 and then to the logit's format.
template <class F> DEVICE float shifted_logit(const Binning& binning, float logit) {
  logit = held_to(logit, 1e4f);
  float sum = logit + binning.shift, shift_taken = sum - logit;
  float lost = (logit - (sum - shift_taken)) + (binning.shift - shift_taken);
  return F::widen(F::narrow(held_to(sum + (lost + binning.shift_rest), LOGIT_LIMIT)));
}

DEVICE float probability_of(float shifted) { return 1 / (1 + expf(-shifted)); }

// The whole part of `value`, held to 0 through `most`. NaN gives 0.
DEVICE u32 index_of(float value, u32 most) { return u32(fminf(fmaxf(value, 0), most)); }

struct Guess { u32 first, last; };

DEVICE Guess guess_bin(const Binning& binning, const float* edges, float shifted, float probability) {
  u32 last_bin = binning.bins - 1;
  if (binning.cells == 0) {
    float along = probability - binning.origin;
    return {index_of((along - binning.margin) * binning.scale, last_bin),
            index_of((along + binning.margin) * binning.scale, last_bin)};
  }
  const u32* guide = reinterpret_cast<const u32*>(edges + last_bin);
  u32 entry = guide[index_of(truncf(shifted * binning.scale) - binning.origin, binning.cells - 1)];
  u32 first = entry & ((1u << GUIDE_SHIFT) - 1), in_cell = entry >> GUIDE_SHIFT;
  return {first, in_cell == GUIDE_FULL ? last_bin : first + in_cell};
}

DEVICE u32 find_bin(Guess guess, const float* edges, float shifted) {
  return partition_point(guess.first, guess.last, [&](u32 edge) { return edges[edge] < shifted; });
}
