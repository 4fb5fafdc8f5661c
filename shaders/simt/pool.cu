// pool: a thread a chunk of a bag's sum. Reads offsets, slots, rows and, if WEIGHTED, weights; writes the output.
// A block takes a tile. Blocks go feature after feature, so that one table's hot rows stay in the device's caches.
#include "rows.h"

static_assert(POOL_TILE == BLOCK, "a block a tile");

struct PoolParams {
  GroupView groups[GROUPS_A_LAUNCH];
  const Feature* features;
  const Verdict* verdict;
  const u32 *offsets, *slots;
  const float* weights;
  void* output;
  u32 first_group, first_feature, end_feature, first_tile, format, mean;
};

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
      rows[k] = found[k] == NONE ? Stored{} : load_stored(weights_of(group, found[k]), column, group.width - column, ALIGNED);
#pragma unroll
    for (u32 k = 0; k < ROWS_IN_FLIGHT; k++) sum = add_scaled(sum, weights[k], decode(rows[k], column));
  }
  return sum;
}

KERNEL(pool, PoolParams) {
  u32 tile = p.first_tile + blockIdx.x;
  auto reached = [&](u32 index) { return p.features[index].first_tile <= tile; };
  const Feature feature = p.features[partition_point(p.first_feature + 1, p.end_feature, reached) - 1];
  u32 chunks = (feature.width + 3) / 4, in_feature = (tile - feature.first_tile) * BLOCK + threadIdx.x;
  u32 sample = in_feature / chunks, column = in_feature % chunks * 4;
  if (sample >= feature.samples) return;

  u32 bag = feature.first_bag + sample, start = p.offsets[bag], end = p.offsets[bag + 1];
  u32 cell = feature.first_cell + sample * feature.pitch + column;
  if (p.verdict->kind == BAD_OFFSET) end = start = 0;
  const GroupView group = p.groups[feature.group - p.first_group];
  bool aligned = group.width % 4 == 0;
  float4 sum = aligned ? sum_bag<true>(p, group, start, end, column) : sum_bag<false>(p, group, start, end, column);
  if (p.mean && end > start) sum = scaled(1.0f / (end - start), sum);
  store_cells(p.output, p.format, cell, sum, group.width - column, aligned && cell % 4 == 0);
}
