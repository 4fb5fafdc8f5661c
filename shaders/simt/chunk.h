// A thread works on a chunk of a row: four columns, or what is left at the row's end.
#pragma once
#include "common.h"

// One group's live rows, in planar order.
struct GroupView {
  float *weights, *state, *spill_weights, *spill_state;
  u32 near_slots, width, first_table, end_table;
};

DEVICE float* weights_of(const GroupView& group, u32 slot) {
  return slot < group.near_slots ? group.weights + u64(slot) * group.width
                                 : group.spill_weights + u64(slot - group.near_slots) * group.width;
}

DEVICE float* state_of(const GroupView& group, u32 slot) {
  return slot < group.near_slots ? group.state + slot : group.spill_state + (slot - group.near_slots);
}

DEVICE float4 zero_chunk() { return make_float4(0, 0, 0, 0); }

// `left` is the columns from here to the row's end. `aligned` promises four of them, on a 16-byte boundary.
DEVICE float4 load_chunk(const float* at, u32 left, bool aligned) {
  if (aligned) return *reinterpret_cast<const float4*>(at);
  return make_float4(at[0], left > 1 ? at[1] : 0, left > 2 ? at[2] : 0, left > 3 ? at[3] : 0);
}

DEVICE void store_chunk(float* at, float4 chunk, u32 left, bool aligned) {
  if (aligned) {
    *reinterpret_cast<float4*>(at) = chunk;
    return;
  }
  at[0] = chunk.x;
  if (left > 1) at[1] = chunk.y;
  if (left > 2) at[2] = chunk.z;
  if (left > 3) at[3] = chunk.w;
}

// sum + factor * chunk. Fused by hand, so that rounding is not left to the compiler.
DEVICE float4 add_scaled(float4 sum, float factor, float4 chunk) {
  return make_float4(fmaf(factor, chunk.x, sum.x), fmaf(factor, chunk.y, sum.y), fmaf(factor, chunk.z, sum.z),
                     fmaf(factor, chunk.w, sum.w));
}
