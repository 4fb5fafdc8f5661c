// Finds and decodes a group's rows, in the ENCODING that the module is compiled for.
#pragma once
#include "chunk.h"
#include "slots.h"

constexpr bool IS_QUANTIZED = ENCODING == FORMAT_INT8 || ENCODING == FORMAT_INT4;

// A Stored is a chunk as it is in memory, so that several loads can be in flight before any is decoded. All zeros
// decodes as zeros. `left` is the number of columns up to the row's end, and `aligned` promises a whole, aligned chunk.
#if ENCODING == FORMAT_F32

typedef float4 Stored;

DEVICE Stored load_stored(const u32* row, u32 column, u32 left, bool aligned) {
  return load_chunk(reinterpret_cast<const float*>(row) + column, left, aligned);
}

DEVICE float4 decode(Stored stored, u32) { return stored; }

#elif ENCODING == FORMAT_F16 || ENCODING == FORMAT_BF16

typedef Pack<u32, 2> Stored;

DEVICE Stored load_stored(const u32* row, u32 column, u32 left, bool aligned) {
  const u32* at = row + column / 2;
  return aligned ? *reinterpret_cast<const Stored*>(at) : Stored{{at[0], left > 2 ? at[1] : 0}};
}

DEVICE float4 decode(Stored stored, u32) {
  auto widen = [&](u32 k) { return Float<ENCODING>::widen(u16(stored.each[k / 2] >> k % 2 * 16)); };
  return make_float4(widen(0), widen(1), widen(2), widen(3));
}

#else

constexpr u32 CODE_BITS = ENCODING == FORMAT_INT8 ? 8 : 4;

struct Stored { u32 header, codes; };

DEVICE Stored load_stored(const u32* row, u32 column, u32, bool) { return {row[0], row[1 + column / (32 / CODE_BITS)]}; }

// Columns past the row's end come out as its bias.
DEVICE float4 decode(Stored stored, u32 column) {
  float scale = f16_to_float(u16(stored.header)), bias = f16_to_float(u16(stored.header >> 16));
  u32 codes = stored.codes >> column * CODE_BITS % 32;
  // A conversion instruction is slow. So a code is left where it is in a half of the word, and becomes the mantissa of the
  // power of two for which its lowest bit is worth 1.
  auto value = [&](u32 k) {
    u32 shift = k * CODE_BITS % 16, half = k * CODE_BITS < 16 ? codes : codes >> 16, power = (150 - shift) << 23;
    return fmaf(__uint_as_float(power | (half & ((1u << CODE_BITS) - 1) << shift)) - __uint_as_float(power), scale, bias);
  };
  return make_float4(value(0), value(1), value(2), value(3));
}

#endif

// A chunk of a row, with the scale and bias of `first`, which is another chunk of that row.
#if ENCODING == FORMAT_INT8 || ENCODING == FORMAT_INT4
DEVICE Stored with_header_of(Stored first, Stored chunk) { return {first.header, chunk.codes}; }
#else
DEVICE Stored with_header_of(Stored, Stored chunk) { return chunk; }
#endif

DEVICE float4 load_weights(const u32* row, u32 column, u32 width) {
  return decode(load_stored(row, column, width - column, width % 4 == 0), column);
}
