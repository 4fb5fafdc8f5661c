// Calibration: counts examples into bins, and turns logits into calibrated predictions.
//
// A block takes a block range of logits, a tile at a time. A thread takes ITEMS logits of a tile in pairs, so that a
// pair's bin ids are one 16-byte store. With segment lengths, finding a logit's segment value takes a running sum of
// the lengths. No block may wait for another, so a pass before sums each block range. In a small batch, each block
// sums all the lengths before it instead, which saves that launch.
//
// sum_lengths: reads lengths; writes each block range's total, and a packed copy that later passes read more cheaply.
// check_examples: reads logits and labels; notes the first bad example in the verdict. Reports a bad length.
// report_examples: one thread. Turns the notes into the verdict and, if the call has none yet, its fault.
// count_bins: reads logits, labels and segment values; adds each example to its bin, unless the verdict is bad.
// prepare_bins: one thread per bin. Reads its counts; writes its rate.
// calibrate: one block per tile. Reads logits and rates; writes predictions and bin ids.
// calibrate_segments: `calibrate` for logits with segment values, which takes more registers. Reports a bad length.
//
// With OWN, the last two read a caller's own counts and boundaries in place of rates and edges, which saves the launches
// of read_bins.cu. Blocks beyond the logits' then only help to check those arrays.
#include "own_counts.h"

constexpr u32 LOGITS_A_TILE = ITEMS * BLOCK, PAIRS = ITEMS / 2;
// A thread's lengths of one tile are packed into one word, which is NONE if any is too long for its bits.
constexpr u32 PACKED_BITS = 32 / ITEMS, PACKED_MASK = (1u << PACKED_BITS) - 1;

#define FOR_EACH_TILE(tile) \
  for (u32 tile = blockIdx.x * p.block_range; tile < min((blockIdx.x + 1) * p.block_range, p.count); tile += LOGITS_A_TILE)

// The position of the thread's `k`th logit of a tile.
DEVICE u32 position_in(u32 tile, u32 k) { return tile + (k / 2 * BLOCK + threadIdx.x) * 2 + k % 2; }

// Caps a length at one more than the number of values. That is still a bad length, and keeps sums from overflowing.
DEVICE u32 capped(const CalibrationParams& p, u64 length) { return min(length, p.value_count + 1ull); }

// Loads ITEMS consecutive lengths, and returns their sum.
DEVICE u64 load_lengths(const CalibrationParams& p, u32 first, u32 (&lengths)[ITEMS]) {
  u64 sum = 0;
  auto take = [&](auto pack) {
#pragma unroll
    for (u32 k = 0; k < ITEMS; k++) sum += lengths[k] = capped(p, i64(pack.each[k]));
  };
  if (p.wide_lengths) take(load_pack<i64, ITEMS>(p.lengths, first, p.count, first + ITEMS <= p.count));
  else take(load_pack<int, ITEMS>(p.lengths, first, p.count, first + ITEMS <= p.count));
  return sum;
}

KERNEL(sum_lengths, CalibrationParams) {
  u32 lengths[ITEMS];
  u64 sum = 0, total;
  FOR_EACH_TILE(tile) {
    sum += load_lengths(p, tile + threadIdx.x * ITEMS, lengths);
    u32 packed = 0;
#pragma unroll
    for (u32 k = 0; k < ITEMS; k++) packed |= lengths[k] > PACKED_MASK ? NONE : lengths[k] << k * PACKED_BITS;
    p.packed_lengths[tile / ITEMS + threadIdx.x] = packed;
  }
  block_scan(sum, total);
  if (threadIdx.x == 0) p.totals[blockIdx.x] = capped(p, total);
}

// Does what `load_lengths` does, from the packed copy if there is one. `sum_lengths` skips the last block range.
DEVICE u64 recall_lengths(const CalibrationParams& p, u32 first, u32 (&lengths)[ITEMS]) {
  u32 packed = p.totals && (blockIdx.x + 1) * p.block_range < p.count ? p.packed_lengths[first / ITEMS] : NONE, sum = 0;
  if (packed == NONE) return load_lengths(p, first, lengths);
#pragma unroll
  for (u32 k = 0; k < ITEMS; k++) sum += lengths[k] = packed >> k * PACKED_BITS & PACKED_MASK;
  return sum;
}

DEVICE u64 values_before_block(const CalibrationParams& p) {
  u64 sum = 0, total = 0;
  if (!p.lengths) return 0;
  if (p.totals) {
    for (u32 block = threadIdx.x; block < blockIdx.x; block += BLOCK) sum += p.totals[block];
  } else {
    u32 lengths[ITEMS];
#pragma unroll 4
    for (u32 tile = 0; tile < blockIdx.x * p.block_range; tile += LOGITS_A_TILE) sum += load_lengths(p, tile + threadIdx.x * ITEMS, lengths);
  }
  block_scan(sum, total);
  return total;
}

// At most one thread of a launch finds the length that first runs past the values. Another may find a bad count.
DEVICE void report_length(const CalibrationParams& p, u32 position) {
  if (p.verdict) p.verdict->first_bad_offset = ~position;
  if (atomicCAS(&p.fault->kind, SOUND, BAD_LENGTH) != SOUND) return;
  *p.fault = {integer_at(p.lengths, p.wide_lengths, position), BAD_LENGTH, position, 0, 0, p.value_count};
}

// Finds the index of the segment value of each of the thread's logits: NONE unless the logit has exactly one. `before`
// counts the values before the tile, and is advanced past it.
DEVICE void find_values(const CalibrationParams& p, u32 tile, u64& before, u32 (&indices)[ITEMS]) {
  __shared__ u32 tile_indices[LOGITS_A_TILE];
  u32 lengths[ITEMS], first = threadIdx.x * ITEMS, first_bad = NONE;
  u64 total, index = before + block_scan(recall_lengths(p, tile + first, lengths), total);
  before += total;
#pragma unroll
  for (u32 k = 0; k < ITEMS; k++) {
    tile_indices[first + k] = lengths[k] == 1 && index < p.value_count ? u32(index) : NONE;
    if (index <= p.value_count && index + lengths[k] > p.value_count) first_bad = first + k;
    index += lengths[k];
  }
  if (first_bad != NONE) report_length(p, tile + first_bad);
  __syncthreads();
#pragma unroll
  for (u32 k = 0; k < ITEMS; k++) indices[k] = tile_indices[position_in(0, k)];
}

// The first bin of the segment of each of the thread's logits. Every thread must call it.
DEVICE void find_segments(const CalibrationParams& p, u32 tile, u64& before, u32 (&bins)[ITEMS]) {
#pragma unroll
  for (u32 k = 0; k < ITEMS; k++) bins[k] = p.values && position_in(tile, k) < p.count ? position_in(tile, k) : NONE;
  if (p.lengths) find_values(p, tile, before, bins);
  auto look_up = [&](auto none) {
    decltype(none) values[ITEMS];
#pragma unroll
    for (u32 k = 0; k < ITEMS; k++) values[k] = bins[k] == NONE ? none : static_cast<const decltype(none)*>(p.values)[bins[k]];
#pragma unroll
    for (u32 k = 0; k < ITEMS; k++) bins[k] = values[k] < p.binning.segments ? (u32(values[k]) + 1) * p.binning.bins : 0;
  };
  if (p.wide_values) look_up(~0ull); else look_up(~0u);
}

DEVICE float logit_at(const CalibrationParams& p, u32 position) {
  float logit;
  with_format(p.format, [&](auto format) {
    logit = format.widen(static_cast<const typename decltype(format)::Stored*>(p.logits)[position]);
  });
  return logit;
}

DEVICE Guess bin_among_boundaries(const CalibrationParams& p, float shifted) {
  double probability = exact_probability(shifted);
  u32 bin = partition_point(0, p.binning.bins - 1, [&](u32 boundary) { return p.own.boundaries[boundary] < probability; });
  return {bin, bin};
}

// The probability and bin of each of the thread's logits. Each stage's loads are in flight together.
template <class F, bool SEGMENTED>
DEVICE void bin_logits(const CalibrationParams& p, u32 tile, u64& before, float (&raws)[ITEMS], u32 (&bins)[ITEMS]) {
  Pack<typename F::Stored, 2> logits[PAIRS];
  auto load = [&](bool whole) {
#pragma unroll
    for (u32 k = 0; k < PAIRS; k++)
      logits[k] = load_pack<typename F::Stored, 2>(p.logits, position_in(tile, 2 * k), p.count, whole);
  };
  if (tile + LOGITS_A_TILE <= p.count) load(true); else load(false);
  if (SEGMENTED) find_segments(p, tile, before, bins);
  float shifted[ITEMS];
  Guess guesses[ITEMS];
#pragma unroll
  for (u32 k = 0; k < ITEMS; k++) {
    shifted[k] = shifted_logit<F>(p.binning, F::widen(logits[k / 2].each[k % 2]));
    raws[k] = probability_of(shifted[k]);
    guesses[k] = OWN && p.own.boundaries ? bin_among_boundaries(p, shifted[k]) : guess_bin(p.binning, p.edges, shifted[k], raws[k]);
  }
  settle_guesses(guesses, p.edges, shifted);
#pragma unroll
  for (u32 k = 0; k < ITEMS; k++) bins[k] = (SEGMENTED ? bins[k] : 0) + guesses[k].first;
}

KERNEL(check_examples, CalibrationParams) {
  u64 before = values_before_block(p);
  FOR_EACH_TILE(tile) {
    u32 indices[ITEMS];
    if (p.lengths) find_values(p, tile, before, indices);
    for (u32 position = tile + threadIdx.x; position < min(tile + LOGITS_A_TILE, p.count); position += BLOCK) {
      float logit = logit_at(p, position), label = p.labels[position];
      if (logit != logit || (label != 0 && label != 1)) note_first(&p.verdict->first_bad_item, position);
    }
  }
}

KERNEL(report_examples, CalibrationParams) {
  if (thread_number() != 0) return;
  u32 found = p.verdict->first_bad_item, position = ~found;
  *p.verdict = {p.verdict->first_bad_offset != 0 ? BAD_LENGTH : found != 0 ? BAD_EXAMPLE : SOUND, 0, 0, 0};
  if (found == 0 || p.fault->kind != SOUND) return;
  u64 bits = u64(__float_as_uint(p.labels[position])) << 32 | __float_as_uint(logit_at(p, position));
  *p.fault = {bits, BAD_EXAMPLE, position, 0, 0, 0};
}

KERNEL(count_bins, CalibrationParams) {
  if (p.verdict->kind != SOUND) return;
  u64 before = values_before_block(p);
  FOR_EACH_TILE(tile) {
    float raws[ITEMS];
    u32 bins[ITEMS];
    with_format(p.format, [&](auto format) { bin_logits<decltype(format), true>(p, tile, before, raws, bins); });
#pragma unroll
    for (u32 k = 0; k < ITEMS; k++) {
      if (position_in(tile, k) >= p.count) continue;
      atomicAdd(&p.bins[bins[k]].examples, 1ull);
      if (p.labels[position_in(tile, k)] == 1) atomicAdd(&p.bins[bins[k]].positives, 1ull);
    }
  }
}

KERNEL(prepare_bins, CalibrationParams) {
  FOR_EACH(index, 0, p.count) {
    Bin bin = p.bins[index];
    double rate = (double(bin.positives) + bin.loaded_positives) / (double(bin.examples) + bin.loaded_examples);
    p.rates[index] = bin.examples >= bin.examples_needed ? rate * p.bin_weight : -1;
  }
}

template <class F, bool SEGMENTED> DEVICE void calibrate_tile(const CalibrationParams& p, u32 tile, u64& before) {
  float raws[ITEMS], rates[ITEMS];
  u32 bins[ITEMS];
  bin_logits<F, SEGMENTED>(p, tile, before, raws, bins);
#pragma unroll
  for (u32 k = 0; k < ITEMS; k++) rates[k] = OWN ? own_rate(p.own, bins[k]) : p.rates[bins[k]];
  auto prediction = [&](u32 k) { return F::narrow(rates[k] < 0 ? raws[k] : fmaf(raws[k], p.raw_weight, rates[k])); };
#pragma unroll
  for (u32 k = 0; k < ITEMS; k += 2) {
    if (position_in(tile, k) >= p.count) continue;
    u32 pair = position_in(tile, k) / 2;
    static_cast<Pack<typename F::Stored, 2>*>(p.predictions)[pair] = {{prediction(k), prediction(k + 1)}};
    if (p.bin_ids) store_once(reinterpret_cast<uint4*>(p.bin_ids) + pair, make_uint4(bins[k], 0, bins[k + 1], 0));
  }
}

// Checks a caller's own arrays, and returns whether the block has logits.
DEVICE bool begin_calibrating(const CalibrationParams& p) {
  if (OWN) check_own(p.own, p.binning, p.fault);
  return !OWN || blockIdx.x * p.block_range < p.count;
}

KERNEL(calibrate, CalibrationParams) {
  if (!begin_calibrating(p)) return;
  u64 unused = 0;
  with_format(p.format, [&](auto format) { calibrate_tile<decltype(format), false>(p, blockIdx.x * LOGITS_A_TILE, unused); });
}

KERNEL(calibrate_segments, CalibrationParams) {
  if (!begin_calibrating(p)) return;
  u64 before = values_before_block(p);
  with_format(p.format, [&](auto format) { FOR_EACH_TILE(tile) calibrate_tile<decltype(format), true>(p, tile, before); });
}
