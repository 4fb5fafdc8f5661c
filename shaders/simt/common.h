// Helpers for every kernel. A block has BLOCK threads.
#pragma once
// There is no such file: hotrow-simt writes it for each module, from the structs that Rust declares.
#include "records.h"

constexpr u32 WAVES = BLOCK / WAVE;

DEVICE u64 thread_number() { return u64(blockIdx.x) * BLOCK + threadIdx.x; }
DEVICE u64 thread_count() { return u64(gridDim.x) * BLOCK; }

// Shares the items from `first` up to `end` among all threads of the launch.
#define FOR_EACH(item, first, end) for (u64 item = (first) + thread_number(); item < (end); item += thread_count())

// The moves that follow a list's header.
DEVICE Move* moves_in(ListHeader* list) { return reinterpret_cast<Move*>(list + 1); }

DEVICE bool is_finite(float value) { return (__float_as_uint(value) & 0x7f800000u) != 0x7f800000u; }

DEVICE u32 mix(u32 bits) {
  bits = (bits ^ (bits >> 16)) * 0x85ebca6bu;
  bits = (bits ^ (bits >> 13)) * 0xc2b2ae35u;
  return bits ^ (bits >> 16);
}

// The first index from `first` up to `end` at which `below` is false; it must be true only for a prefix.
template <class Below> DEVICE u32 partition_point(u32 first, u32 end, Below below) {
  while (first < end) {
    u32 middle = first + (end - first) / 2;
    if (below(middle)) first = middle + 1; else end = middle;
  }
  return first;
}

// The bag that holds a position, or `bags` for padding. It stays in bounds even if the offsets are bad. The first guess
// is right when all bags are equally long.
template <class Offset> DEVICE u32 find_bag(u32 position, u32 bags, float bags_per_id, Offset offset) {
  if (bags == 0) return 0;
  u32 guess = min(u32((position + 0.5f) * bags_per_id), bags - 1);
  if (offset(guess) <= position && position < offset(guess + 1)) return guess;
  return partition_point(0, bags, [&](u32 bag) { return offset(bag + 1) <= position; });
}

// Reads a caller's i32 or, if `wide`, i64. A negative value comes out huge, so one comparison checks both bounds.
DEVICE u64 integer_at(const void* values, bool wide, u32 index) {
  return wide ? static_cast<const i64*>(values)[index] : static_cast<const int*>(values)[index];
}

// Records `index` if it is the lowest so far. It is stored inverted, so that 0 means none. Reading first keeps an input
// that is all bad from queueing every thread on one atomic.
DEVICE void note_first(u32* inverted, u32 index) {
  if (*static_cast<volatile u32*>(inverted) < ~index) atomicMax(inverted, ~index);
}

// Returns the sum of `value` over the earlier threads of the block, and sets `total` to the sum over all its threads.
// Every thread must call it.
template <class T> DEVICE T block_scan(T value, T& total) {
  __shared__ T wave_totals[WAVES];
  u32 lane = threadIdx.x % WAVE, wave = threadIdx.x / WAVE;
  T inclusive = value;
  for (u32 distance = 1; distance < WAVE; distance *= 2) {
    T earlier = wave_up(inclusive, distance);
    if (lane >= distance) inclusive += earlier;
  }
  if (lane == WAVE - 1) wave_totals[wave] = inclusive;
  __syncthreads();
  T before = 0;
  total = 0;
  for (u32 other = 0; other < WAVES; other++) {
    if (other < wave) before += wave_totals[other];
    total += wave_totals[other];
  }
  __syncthreads();
  return before + inclusive - value;
}
