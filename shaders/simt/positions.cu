// Kernels that take each position's row by itself, with no pooling. A launch serves some of the groups: it leaves the
// other groups' positions alone, and writes zeros for positions that have no row.
//
// sequence: one thread per chunk of a position. Reads the position's row number, slot and weights; writes the output.
// weight_gradient: a team of `lanes` threads a position. Reads the position's row number, slot, weights and term, and
//   the gradient; writes the gradient of its per-sample weight.
#include "rows.h"

DEVICE Slot slot_at(const PositionParams& p, u32 position) { return p.verdict->kind == BAD_OFFSET ? NONE : p.slots[position]; }

// A position's group among this launch's, or `group_count` or more if it is not there.
DEVICE u32 group_at(const PositionParams& p, u32 position) {
  Row row = p.rows[position];
  return partition_point(0, p.group_count + 1, [&](u32 group) { return p.group_rows[group] <= row; }) - 1;
}

KERNEL(sequence, PositionParams) {
  u32 width = p.groups[0].width, chunks = (width + 3) / 4;
  FOR_EACH(number, 0, p.id_count * chunks) {
    u32 position = u32(number) / chunks, column = u32(number) % chunks * 4;
    u32 slot = slot_at(p, position), group = group_at(p, position);
    if (slot != NONE && group >= p.group_count) continue;
    float4 chunk = slot == NONE ? zero_chunk() : load_weights(weights_of(p.groups[group].slots, slot), column, width);
    store_elements(p.output, p.format, position * width + column, chunk, width - column, width % 4 == 0);
  }
}

KERNEL(weight_gradient, PositionParams) {
  u32 lane = threadIdx.x % p.lanes, in_wave = threadIdx.x % WAVE / p.lanes;
  // A whole wave leaves the loop together, because teams add up their lanes with wave operations.
  for (u32 position = thread_number() / p.lanes; position - in_wave < p.id_count; position += thread_count() / p.lanes) {
    u32 slot = position < p.id_count ? slot_at(p, position) : NONE, group = slot == NONE ? NONE : group_at(p, position);
    float sum = 0, scale = 0;
    if (group < p.group_count) {
      Term term = p.terms[position];
      u32 width = p.groups[group].width;
      const u32* row = weights_of(p.groups[group].slots, slot);
      for (u32 column = lane * 4; column < width; column += p.lanes * 4) {
        float4 gradient = load_chunk(p.gradient + term.element + column, width - column, (width | term.element) % 4 == 0);
        sum = add_products(sum, load_weights(row, column, width), gradient);
      }
      scale = term.scale;
    }
    sum = team_sum(sum, p.lanes);
    if (lane == 0 && position < p.id_count && (slot == NONE || group < p.group_count))
      static_cast<float*>(p.output)[position] = scale * sum;
  }
}
