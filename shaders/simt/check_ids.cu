// check_ids: a thread an offset, then a thread an id. Reads the caller's ids and offsets. Writes the batch's own
// offsets, slots, keys and terms, and notes the first bad value.
// report_ids: one thread. Turns that note into the batch's verdict and, if there is none yet, the device's fault.
#include "common.h"

struct CheckParams {
  const void *ids, *offsets;
  const Feature* features;
  Verdict* verdict;
  Fault* fault;
  u32 *own_offsets, *slots;
  u64* keys;
  Term* terms;
  u64 end_key, batch;
  u32 id_count, bags, samples, output_width, wide_ids, wide_offsets, mean, for_sorting, source;
  float bags_per_id;
};

DEVICE i64 offset(const CheckParams& p, u32 index) { return integer_at(p.offsets, p.wide_offsets, index); }

// The bag that holds a position, or `bags` for padding. Stays in bounds whatever the offsets are.
DEVICE u32 bag_of(const CheckParams& p, u32 position) {
  if (p.bags == 0) return 0;
  // Exact when bags are equally long.
  u32 guess = min(u32((position + 0.5f) * p.bags_per_id), p.bags - 1);
  if (offset(p, guess) <= position && position < offset(p, guess + 1)) return guess;
  return partition_point(0, p.bags, [&](u32 bag) { return offset(p, bag + 1) <= position; });
}

KERNEL(check_ids, CheckParams) {
  FOR_EACH(index, 0, p.bags + 1) {
    i64 value = offset(p, index);
    bool in_order = index == 0 ? value == 0 : value >= offset(p, index - 1);
    if (!in_order || value > p.id_count) note_first(&p.verdict->first_bad_offset, index);
    p.own_offsets[index] = u32(value);
  }
  FOR_EACH(position, 0, p.id_count) {
    u32 bag = bag_of(p, position), slot = NONE;
    u64 key = p.end_key;
    Term term = {0, 0};
    if (bag < p.bags) {
      const Feature& feature = p.features[bag / p.samples];
      u64 id = integer_at(p.ids, p.wide_ids, position);
      if (id < feature.rows) {
        key = feature.first_key + id;
        if (feature.first_slot != NONE) slot = feature.first_slot + u32(id);
        term.cell = bag % p.samples * p.output_width + feature.column;
        term.scale = p.mean ? 1.0f / u32(offset(p, bag + 1) - offset(p, bag)) : 1.0f;
      } else {
        note_first(&p.verdict->first_bad_item, position);
      }
    }
    p.slots[position] = slot;
    if (p.for_sorting) {
      p.keys[position] = key;
      p.terms[position] = term;
    }
  }
}

KERNEL(report_ids, CheckParams) {
  if (thread_number() != 0) return;
  Verdict found = *p.verdict;
  Fault fault = {p.batch, 0, p.source, SOUND, 0, 0, p.samples, p.id_count};
  if (found.first_bad_offset != 0) {
    fault.kind = BAD_OFFSET;
    fault.position = ~found.first_bad_offset;
    fault.bag = max(fault.position, 1u) - 1;
    fault.value = offset(p, fault.position);
  } else if (found.first_bad_item != 0) {
    fault.kind = BAD_ID;
    fault.position = ~found.first_bad_item;
    fault.bag = bag_of(p, fault.position);
    fault.value = integer_at(p.ids, p.wide_ids, fault.position);
  }
  *p.verdict = {fault.kind, 0, 0, 0};
  if (fault.kind != SOUND && p.fault->kind == SOUND) *p.fault = fault;
}
