// Checks a batch and copies it into the library's own buffers, so that no later kernel reads the caller's ids.
//
// check_ids: one thread per offset, then one thread per id. Reads the caller's ids, offsets and weights. Writes the
//   batch's own offsets, slots, weights, rows and terms. Notes the first bad value in the verdict, and counts the ids
//   that it skips.
// report_ids: one thread. Turns the notes into the batch's verdict and fault.
// check_lookup: does what those two do for a lookup, in one launch, and copies nothing. A block takes consecutive ids, and
//   the last block to finish reports. It fills the lookup's notes with `end_row`.
#include "common.h"

DEVICE i64 offset(const CheckParams& p, u32 index) {
  return p.offsets ? integer_at(p.offsets, p.wide_offsets, index) : index;
}

DEVICE u32 bag_of(const CheckParams& p, u32 position) {
  return p.offsets ? find_bag(position, p.bags, p.bags_per_id, [&](u32 index) { return offset(p, index); }) : position;
}

DEVICE u32 feature_of(const CheckParams& p, u32 bag) {
  if (p.is_lookup) return min(bag / max(p.usual_samples, 1u), p.feature_count - 1);
  u32 guess = min(bag / p.usual_samples, p.feature_count - 1);
  if (bag - p.features[guess].first_bag < p.features[guess].samples) return guess;
  return partition_point(1, p.feature_count, [&](u32 feature) { return p.features[feature].first_bag <= bag; }) - 1;
}

DEVICE void check_offsets(const CheckParams& p) {
  FOR_EACH(index, 0, p.bags + 1) {
    i64 value = offset(p, index);
    bool in_order = index == 0 ? value == 0 : value >= offset(p, index - 1);
    bool leaves_ids = index == p.bags && value < p.id_count && !p.allows_padding;
    if (!in_order || value > p.id_count || leaves_ids) note_first(&p.verdict->first_bad_offset, index);
    if (!p.is_lookup) p.own_offsets[index] = u32(value);
  }
}

// Every thread must call it.
DEVICE void count_skipped(const CheckParams& p, u32 skipped) {
  if (!p.skips_bad_ids) return;
  u32 in_block;
  block_scan(skipped, in_block);
  if (threadIdx.x == 0 && in_block > 0) atomicAdd(&p.verdict->skipped, in_block);
}

KERNEL(check_ids, CheckParams) {
  check_offsets(p);
  u32 skipped = 0;
  FOR_EACH(position, 0, p.id_count) {
    u32 bag = bag_of(p, position);
    Slot slot = NONE;
    Row row = p.end_row;
    Term term = {0, 0};
    bool is_good = false;
    if (bag < p.bags) {
      const Feature& feature = p.features[feature_of(p, bag)];
      Key id = integer_at(p.ids, p.wide_ids, position);
      is_good = id < feature.rows || feature.rows == 0;
      if (is_good) {
        row = feature.rows == 0 ? id : feature.first_row + id;
        if (feature.first_slot != NONE) slot = feature.first_slot + u32(id);
        if (feature.rows == 0) slot = KEYED_SLOT + u32(feature.first_row);
        term.element = p.sequence ? position * feature.width : feature.first_element + (bag - feature.first_bag) * feature.pitch;
        term.scale = p.mean ? 1.0f / u32(offset(p, bag + 1) - offset(p, bag)) : 1.0f;
      } else {
        skipped++;
        note_first(&p.verdict->first_bad_item, position);
      }
    }
    p.slots[position] = slot;
    if (p.weights) p.slots[p.id_count + position] = is_good ? __float_as_uint(p.weights[position]) : 0;
    if (p.with_rows) {
      p.rows[position] = row;
      p.terms[position] = term;
    }
  }
  count_skipped(p, skipped);
}

DEVICE void report(const CheckParams& p) {
  const volatile Verdict* noted = p.verdict;
  Verdict found = {SOUND, noted->first_bad_offset, noted->first_bad_item, noted->skipped};
  Fault fault = {0, SOUND, 0, 0, 0, p.id_count, 0, p.bags, found.skipped};
  if (found.first_bad_offset != 0) {
    fault.kind = BAD_OFFSET;
    fault.position = ~found.first_bad_offset;
    fault.bag = max(fault.position, 1u) - 1;
    fault.value = offset(p, fault.position);
  } else if (found.first_bad_item != 0) {
    fault.kind = p.skips_bad_ids ? SKIPPED_ID : BAD_ID;
    fault.position = ~found.first_bad_item;
    fault.bag = bag_of(p, fault.position);
    fault.value = integer_at(p.ids, p.wide_ids, fault.position);
    atomicAdd(&p.progress->skipped_ids, u64(found.skipped));
  }
  *p.verdict = {fault.kind == SKIPPED_ID ? SOUND : fault.kind, 0, 0, 0};
  if (fault.kind == SOUND) return;
  fault.feature = feature_of(p, fault.bag);
  fault.samples = fault.bag - p.features[fault.feature].first_bag * (p.is_lookup ? p.usual_samples : 1);
  *p.fault = fault;
}

KERNEL(report_ids, CheckParams) {
  if (thread_number() == 0) report(p);
}

KERNEL(check_lookup, CheckParams) {
  constexpr u32 IN_FLIGHT = 8;
  u32 share = (p.id_count + gridDim.x - 1) / gridDim.x, end = min((blockIdx.x + 1) * share, p.id_count), skipped = 0;
  // The highest good id of the feature in hand, and the position at which that feature ends.
  Key highest = 0;
  i64 feature_end = 0;
  for (u32 first = blockIdx.x * share + threadIdx.x; first < end; first += IN_FLIGHT * BLOCK) {
    Key ids[IN_FLIGHT];
#pragma unroll
    for (u32 k = 0; k < IN_FLIGHT; k++) ids[k] = integer_at(p.ids, p.wide_ids, min(first + k * BLOCK, end - 1));
#pragma unroll
    for (u32 k = 0; k < IN_FLIGHT; k++) {
      u32 position = first + k * BLOCK;
      if (position >= end) break;
      if (position >= feature_end) {
        u32 bag = bag_of(p, position), feature = feature_of(p, bag);
        // Any id is good in a keyed table, which has 0 rows, and as padding.
        highest = bag < p.bags ? p.features[feature].rows - 1 : ~0ull;
        feature_end = bag < p.bags ? offset(p, (feature + 1) * p.usual_samples) : p.id_count;
      }
      if (ids[k] <= highest) continue;
      skipped++;
      note_first(&p.verdict->first_bad_item, position);
    }
  }
  check_offsets(p);
  FOR_EACH(note, 0, p.noted_rows) p.rows[note] = p.end_row;
  count_skipped(p, skipped);

  __threadfence();
  __syncthreads();
  u32* finished = &reinterpret_cast<LookupVerdict*>(p.verdict)->finished_blocks;
  if (threadIdx.x != 0 || atomicAdd(finished, 1u) != gridDim.x - 1) return;
  __threadfence();
  *finished = 0;
  report(p);
}
