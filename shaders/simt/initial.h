// A row's initial weights. hotrow-backend's `init.rs` has the rule.
#pragma once
#include "floats.h"

DEVICE int normal_steps(u32 bits) {
  u32 more = mix(bits + 0x9e3779b9u), fractions = mix(more + 0x9e3779b9u);
  return int(((wave_count(bits) + wave_count(more)) << 16) + (fractions >> 16) + (fractions & 0xffff)) - 0x20ffff;
}

DEVICE u32 initial_word(const InitialValues& values, Key key, u32 word, u32 width, u32 encoding) {
  u32 row_hash = mix(mix(u32(key) ^ values.row_salt) + u32(key >> 32));
  auto weight = [&](u32 column) {
    u32 random = mix(row_hash ^ mix(column + values.column_salt));
    return column < width ? (values.is_normal ? normal_steps(random) : int(random) >> 8) * values.step : 0.0f;
  };
  auto pair = [&](auto kind) { return kind.narrow(weight(2 * word)) | u32(kind.narrow(weight(2 * word + 1))) << 16; };
  if (values.step == 0) return 0;
  if (encoding == FORMAT_F32) return __float_as_uint(weight(word));
  return encoding == FORMAT_F16 ? pair(Float<FORMAT_F16>()) : pair(Float<FORMAT_BF16>());
}
