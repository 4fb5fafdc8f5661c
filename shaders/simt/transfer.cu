// Hands moves to worker threads, and writes initial values.
//
// publish_moves: one thread per move. Copies some of a list's moves, and their count, to where workers can read them.
// init_rows: one thread per word. Writes one table's initial values.
#include "chunk.h"

KERNEL(publish_moves, TransferParams) {
  u32 end = min(min(p.ends[p.buckets - 1], p.list->count), p.end_position), count = end - min(end, p.first_position);
  if (thread_number() == 0) p.published->count = count;
  FOR_EACH(number, 0, count) moves_in(p.published)[number] = moves_in(p.list)[p.first_position + number];
}

// hotrow-backend's `Distribution` has the rule.
DEVICE int normal_steps(u32 bits) {
  u32 more = mix(bits + 0x9e3779b9u), fractions = mix(more + 0x9e3779b9u);
  return int(((wave_count(bits) + wave_count(more)) << 16) + (fractions >> 16) + (fractions & 0xffff)) - 0x20ffff;
}

KERNEL(init_rows, TransferParams) {
  FOR_EACH(number, 0, p.rows * p.words) {
    u64 row = number / p.words;
    Key key = p.first_key + row;
    u32 word = number % p.words, row_hash = mix(mix(u32(key) ^ p.row_salt) + u32(key >> 32)), bits = 0;
    auto weight = [&](u32 column) {
      u32 random = mix(row_hash ^ mix(column + p.column_salt));
      return column < p.width ? (p.is_normal ? normal_steps(random) : int(random) >> 8) * p.step : 0.0f;
    };
    auto pair = [&](auto kind) { return kind.narrow(weight(2 * word)) | u32(kind.narrow(weight(2 * word + 1))) << 16; };
    if (p.step != 0 && p.encoding == FORMAT_F32) bits = __float_as_uint(weight(word));
    if (p.step != 0 && p.encoding == FORMAT_F16) bits = pair(Float<FORMAT_F16>());
    if (p.step != 0 && p.encoding == FORMAT_BF16) bits = pair(Float<FORMAT_BF16>());
    p.weights[row * p.pitch + word] = bits;
  }
}
