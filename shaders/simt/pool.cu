// pool: a thread a chunk of a bag's sum. Reads offsets, slots and rows; writes the output.
// Blocks go feature after feature, so that one table's hot rows stay in the device's caches. A feature has
// `sample_tiles` blocks for each chunk of its width.
#include "chunk.h"

struct PoolParams {
  GroupView groups[GROUPS_A_LAUNCH];
  const Feature* features;
  const Verdict* verdict;
  const u32 *offsets, *slots;
  float* output;
  u32 first_group, first_feature, end_feature, first_chunk, samples, sample_tiles, output_width, mean;
};

constexpr u32 ROWS_IN_FLIGHT = 4;

template <bool ALIGNED>
DEVICE float4 sum_bag(const GroupView& group, const u32* slots, u32 start, u32 end, u32 column) {
  float4 sum = zero_chunk();
  for (u32 position = start; position < end; position += ROWS_IN_FLIGHT) {
    u32 found[ROWS_IN_FLIGHT];
    float4 rows[ROWS_IN_FLIGHT];
#pragma unroll
    for (u32 k = 0; k < ROWS_IN_FLIGHT; k++) found[k] = position + k < end ? slots[position + k] : NONE;
#pragma unroll
    for (u32 k = 0; k < ROWS_IN_FLIGHT; k++)
      rows[k] = found[k] == NONE ? zero_chunk()
                                 : load_chunk(weights_of(group, found[k]) + column, group.width - column, ALIGNED);
#pragma unroll
    for (u32 k = 0; k < ROWS_IN_FLIGHT; k++) sum = add_scaled(sum, 1, rows[k]);
  }
  return sum;
}

KERNEL(pool, PoolParams) {
  u32 chunk_number = p.first_chunk + blockIdx.x / p.sample_tiles;
  auto reached = [&](u32 index) { return p.features[index].first_chunk <= chunk_number; };
  const Feature feature = p.features[partition_point(p.first_feature + 1, p.end_feature, reached) - 1];
  u32 chunks = (feature.width + 3) / 4;
  u32 in_feature = (blockIdx.x - (feature.first_chunk - p.first_chunk) * p.sample_tiles) * BLOCK + threadIdx.x;
  u32 sample = in_feature / chunks, column = in_feature % chunks * 4;
  if (sample >= p.samples) return;

  u32 bag = feature.index * p.samples + sample, start = p.offsets[bag], end = p.offsets[bag + 1];
  if (p.verdict->kind == BAD_OFFSET) end = start = 0;
  const GroupView group = p.groups[feature.group - p.first_group];
  bool aligned = feature.width % 4 == 0;
  float4 sum = aligned ? sum_bag<true>(group, p.slots, start, end, column)
                       : sum_bag<false>(group, p.slots, start, end, column);
  if (p.mean && end > start) sum = add_scaled(zero_chunk(), 1.0f / (end - start), sum);
  store_chunk(p.output + u64(sample) * p.output_width + feature.column + column, sum, feature.width - column,
              aligned && (p.output_width | feature.column) % 4 == 0);
}
