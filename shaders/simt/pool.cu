// The forward pass for pooled bags. A bag is summed in position order, so its bits do not depend on where its rows are.
//
// pool: a block takes a tile, and a thread one chunk of a bag's sum. Reads offsets, slots, rows and, if WEIGHTED,
//   weights; writes the output. Blocks go feature after feature, so that one table's hot rows stay in the GPU's caches.
// pool_long: takes the bags of at least `long_bag` ids, which `pool` leaves out because one would outlast all the rest.
//   A block takes some columns of one bag. All its threads load rows, and a few add them up in position order.
#include "rows.h"

static_assert(POOL_TILE == BLOCK, "one block per tile");

constexpr u32 ROWS_IN_FLIGHT = 4;

template <bool ALIGNED> DEVICE float4 sum_bag(const PoolParams& p, const GroupView& group, u32 start, u32 end, u32 column) {
  float4 sum = zero_chunk();
  for (u32 position = start; position < end; position += ROWS_IN_FLIGHT) {
    u32 found[ROWS_IN_FLIGHT];
    float weights[ROWS_IN_FLIGHT];
    Stored rows[ROWS_IN_FLIGHT];
#pragma unroll
    for (u32 k = 0; k < ROWS_IN_FLIGHT; k++) {
      found[k] = position + k < end ? p.slots[position + k] : NONE;
      weights[k] = WEIGHTED && position + k < end ? p.weights[position + k] : 1;
    }
#pragma unroll
    for (u32 k = 0; k < ROWS_IN_FLIGHT; k++)
      rows[k] = found[k] == NONE ? Stored{} : load_stored(weights_of(group.slots, found[k]), column, group.width - column, ALIGNED);
#pragma unroll
    for (u32 k = 0; k < ROWS_IN_FLIGHT; k++) sum = add_scaled(sum, weights[k], decode(rows[k], column));
  }
  return sum;
}

DEVICE u32 element_of(const Feature& feature, u32 sample, u32 column) { return feature.first_element + sample * feature.pitch + column; }

DEVICE void store_sum(const PoolParams& p, u32 element, u32 width, u32 column, u32 length, float4 sum) {
  if (p.mean && length > 0) sum = scaled(1.0f / length, sum);
  store_elements(p.output, p.format, element, sum, width - column, width % 4 == 0 && element % 4 == 0);
}

KERNEL(pool, PoolParams) {
  u32 tile = p.first_tile + blockIdx.x;
  auto reached = [&](u32 index) { return p.features[index].first_tile <= tile; };
  const Feature feature = p.features[partition_point(p.first_feature + 1, p.end_feature, reached) - 1];
  u32 chunks = (feature.width + 3) / 4, in_feature = (tile - feature.first_tile) * BLOCK + threadIdx.x;
  u32 sample = in_feature / chunks, column = in_feature % chunks * 4;
  if (sample >= feature.samples) return;

  u32 bag = feature.first_bag + sample, start = p.offsets[bag], end = p.offsets[bag + 1];
  u32 element = element_of(feature, sample, column);
  if (p.verdict->kind == BAD_OFFSET) end = start = 0;
  if (end - start >= p.long_bag) return;
  const GroupView group = p.groups[feature.group - p.first_group];
  bool aligned = group.width % 4 == 0;
  float4 sum = aligned ? sum_bag<true>(p, group, start, end, column) : sum_bag<false>(p, group, start, end, column);
  store_sum(p, element, group.width, column, end - start, sum);
}

KERNEL(pool_long, PoolParams) {
  constexpr u32 TEAMS = BLOCK / LONG_BAG_CHUNKS, LOADS = 8, ROWS = TEAMS * LOADS;
  __shared__ float4 rows[ROWS][LONG_BAG_CHUNKS];
  __shared__ float weights[ROWS];
  if (p.verdict->kind == BAD_OFFSET) return;
  // Blocks start from the id positions that are multiples of `long_bag`, since every long bag includes at least one.
  // If a bag includes several, only the blocks of the first pool it.
  u32 anchor = blockIdx.x / p.blocks_a_bag * p.long_bag;
  u32 bag = find_bag(anchor, p.bags, p.bags_per_id, [&](u32 index) { return p.offsets[index]; });
  if (bag == p.bags) return;
  u32 start = p.offsets[bag], end = p.offsets[bag + 1], number = p.first_feature;
  if (end - start < p.long_bag || anchor - start >= p.long_bag) return;
  while (number < p.end_feature && bag - p.features[number].first_bag >= p.features[number].samples) number++;
  u32 team = threadIdx.x / LONG_BAG_CHUNKS, lane = threadIdx.x % LONG_BAG_CHUNKS;
  u32 first_column = blockIdx.x % p.blocks_a_bag * LONG_BAG_CHUNKS * 4, column = first_column + lane * 4;
  if (number == p.end_feature || first_column >= p.features[number].width) return;

  const GroupView& group = p.groups[p.features[number].group - p.first_group];
  float4 sum = zero_chunk();
  for (u32 first = start; first < end; first += ROWS) {
    u32 found[LOADS];
    Stored stored[LOADS];
#pragma unroll
    for (u32 k = 0; k < LOADS; k++) {
      u32 position = first + k * TEAMS + team;
      found[k] = position < end && column < group.width ? p.slots[position] : NONE;
    }
#pragma unroll
    for (u32 k = 0; k < LOADS; k++)
      stored[k] = found[k] == NONE ? Stored{} : load_stored(weights_of(group.slots, found[k]), column, group.width - column, group.width % 4 == 0);
    if (WEIGHTED && threadIdx.x < min(ROWS, end - first)) weights[threadIdx.x] = p.weights[first + threadIdx.x];
#pragma unroll
    for (u32 k = 0; k < LOADS; k++) rows[k * TEAMS + team][lane] = decode(stored[k], column);
    __syncthreads();
    u32 count = team == 0 ? min(ROWS, end - first) : 0;
#pragma unroll 8
    for (u32 row = 0; row < count; row++) sum = add_scaled(sum, WEIGHTED ? weights[row] : 1, rows[row][lane]);
    __syncthreads();
  }
  u32 element = element_of(p.features[number], bag - p.features[number].first_bag, column);
  if (team == 0 && column < group.width) store_sum(p, element, group.width, column, end - start, sum);
}
