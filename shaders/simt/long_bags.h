// Pools a bag so long that one team of threads would outlast all the rest. A block takes some columns of the bag. All its
// threads load rows, and a few add them up in position order.
#pragma once
#include "rows.h"

// The row at a position, which is null if it reads as zeros, and its per-sample weight.
struct Addend { const u32* row; float weight; };

// The bag that a block pools, or NONE. Blocks start from the positions that are multiples of `long_bag`, since every long
// bag includes at least one. If a bag includes several, only the blocks of the first pool it.
template <class Params, class Offset> DEVICE u32 own_long_bag(const Params& p, Offset offset) {
  u32 anchor = blockIdx.x / p.blocks_a_bag * p.long_bag, bag = find_bag(anchor, p.bags, p.bags_per_id, offset);
  if (bag == p.bags) return NONE;
  return offset(bag + 1) - offset(bag) < p.long_bag || anchor - offset(bag) >= p.long_bag ? NONE : bag;
}

DEVICE u32 first_long_column(u32 blocks_a_bag) { return blockIdx.x % blocks_a_bag * LONG_BAG_CHUNKS * 4; }

// Sums the block's columns, and has some threads call `store` with a column and its chunk. Every thread must call it.
template <class Find, class Store> DEVICE void sum_long_bag(u32 start, u32 end, u32 first_column, u32 width, Find find, Store store) {
  // With seven loads, two blocks fit the 64 KiB of shared memory that AMD's data-centre GPUs have.
  constexpr u32 TEAMS = BLOCK / LONG_BAG_CHUNKS, LOADS = WAVE == 64 ? 7 : 8, ROWS = TEAMS * LOADS;
  __shared__ float4 rows[ROWS][LONG_BAG_CHUNKS];
  __shared__ const u32* found[ROWS];
  __shared__ float weights[ROWS];
  u32 team = threadIdx.x / LONG_BAG_CHUNKS, lane = threadIdx.x % LONG_BAG_CHUNKS, column = first_column + lane * 4;
  auto own_addend = [&](u32 first) { return threadIdx.x < ROWS && first + threadIdx.x < end ? find(first + threadIdx.x) : Addend{}; };
  float4 sum = zero_chunk();
  Addend next = own_addend(start);
  for (u32 first = start; first < end; first += ROWS) {
    if (threadIdx.x < ROWS) found[threadIdx.x] = next.row;
    __syncthreads();
    if (WEIGHTED && threadIdx.x < ROWS) weights[threadIdx.x] = next.weight;
    Stored stored[LOADS];
#pragma unroll
    for (u32 k = 0; k < LOADS; k++) {
      const u32* row = found[k * TEAMS + team];
      stored[k] = row && column < width ? load_stored(row, column, width - column, width % 4 == 0) : Stored{};
    }
    next = own_addend(first + ROWS);
#pragma unroll
    for (u32 k = 0; k < LOADS; k++) rows[k * TEAMS + team][lane] = decode(stored[k], column);
    __syncthreads();
    u32 count = team == 0 ? min(ROWS, end - first) : 0;
#pragma unroll 8
    for (u32 row = 0; row < count; row++) sum = add_scaled(sum, WEIGHTED ? weights[row] : 1, rows[row][lane]);
  }
  if (team == 0 && column < width) store(column, sum);
}

// Writes a chunk of a bag's result.
template <class Params> DEVICE void store_sum(const Params& p, u32 element, u32 width, u32 column, u32 length, float4 sum) {
  if (p.mean && length > 0) sum = scaled(1.0f / length, sum);
  store_elements(p.output, p.format, element, sum, width - column, width % 4 == 0 && element % 4 == 0);
}
