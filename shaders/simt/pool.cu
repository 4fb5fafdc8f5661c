// The forward pass for pooled bags. A bag is summed in position order, so its bits do not depend on where its rows are.
//
// pool: a block takes a tile, and a thread one chunk of a bag's sum. Reads offsets, slots, rows and, if WEIGHTED,
//   weights; writes the output. Blocks go feature after feature, so that one table's hot rows stay in the GPU's caches.
// pool_long: takes the bags of at least `long_bag` ids, which `pool` leaves out.
#include "long_bags.h"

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
  if (p.verdict->kind == BAD_OFFSET) return;
  u32 bag = own_long_bag(p, [&](u32 index) { return p.offsets[index]; }), number = p.first_feature;
  if (bag == NONE) return;
  while (number < p.end_feature && bag - p.features[number].first_bag >= p.features[number].samples) number++;
  u32 start = p.offsets[bag], end = p.offsets[bag + 1], first_column = first_long_column(p.blocks_a_bag);
  if (number == p.end_feature || first_column >= p.features[number].width) return;
  const Feature& feature = p.features[number];
  const GroupView& group = p.groups[feature.group - p.first_group];
  auto find = [&](u32 position) {
    Slot slot = p.slots[position];
    return Addend{slot == NONE ? nullptr : weights_of(group.slots, slot), WEIGHTED ? p.weights[position] : 1};
  };
  sum_long_bag(start, end, first_column, group.width, find, [&](u32 column, float4 sum) {
    store_sum(p, element_of(feature, bag - feature.first_bag, column), group.width, column, end - start, sum);
  });
}
