// Finds and decodes a group's rows, in the ENCODING that the module is compiled for.
#pragma once
#include "chunk.h"
#include "slots.h"

constexpr bool IS_QUANTIZED = ENCODING == FORMAT_INT8 || ENCODING == FORMAT_INT4;

// A Stored is a chunk as it is in memory, so that several loads can be in flight before any is decoded. All zeros
// decodes as zeros. `left` is the number of columns up to the row's end, and `aligned` promises a whole, aligned chunk.
// `decode_shrunk` gives the weights over SHRINKAGE, which is a power of two, so sums of them round as the weights' do.
#if ENCODING == FORMAT_F32

typedef float4 Stored;

DEVICE Stored load_stored(const u32* row, u32 column, u32 left, bool aligned) {
  return load_chunk(reinterpret_cast<const float*>(row) + column, left, aligned);
}

DEVICE float4 decode_shrunk(Stored stored, u32) { return stored; }

#elif ENCODING == FORMAT_F16 || ENCODING == FORMAT_BF16

typedef Pack<u32, 2> Stored;

DEVICE Stored load_stored(const u32* row, u32 column, u32 left, bool aligned) {
  const u32* at = row + column / 2;
  return aligned ? *reinterpret_cast<const Stored*>(at) : Stored{{at[0], left > 2 ? at[1] : 0}};
}

DEVICE float4 decode_shrunk(Stored stored, u32) {
  auto widen = [&](u32 k) { return Float<ENCODING>::widen(u16(stored.each[k / 2] >> k % 2 * 16)); };
  return make_float4(widen(0), widen(1), widen(2), widen(3));
}

#else

constexpr u32 CODE_BITS = ENCODING == FORMAT_INT8 ? 8 : 4;

struct Stored { u32 header, codes; };

DEVICE Stored load_stored(const u32* row, u32 column, u32, bool) { return {row[0], row[1 + column / (32 / CODE_BITS)]}; }

// A chunk of a row, with the scale and bias of `first`, which is another chunk of that row.
DEVICE Stored with_header_of(Stored first, Stored chunk) { return {first.header, chunk.codes}; }

// Converting a code to a float is slow. So its bits are read as a subnormal number, which is the code times 2^-149, and
// the scale makes up for the 2^111 that it can without overflowing. That leaves this factor.
constexpr float SHRINKAGE = 0x1p38f;

// Columns past the row's end come out as its bias.
DEVICE float4 decode_shrunk(Stored stored, u32 column) {
  float scale = f16_to_float(u16(stored.header)), bias = f16_to_float(u16(stored.header >> 16)) * (1 / SHRINKAGE);
  u32 codes = stored.codes >> column * CODE_BITS % 32;
  auto value = [&](u32 k) {
    // One instruction picks a byte, or masks four bits where they are.
    u32 shift = CODE_BITS == 8 ? 0 : 4 * k, code = CODE_BITS == 8 ? byte_of(codes, k) : codes & 15u << shift;
    return fmaf(__uint_as_float(code), scale * (0x1p111f / (1u << shift)), bias);
  };
  return make_float4(value(0), value(1), value(2), value(3));
}

#endif

#if ENCODING != FORMAT_INT8 && ENCODING != FORMAT_INT4
constexpr float SHRINKAGE = 1;
DEVICE Stored with_header_of(Stored, Stored chunk) { return chunk; }
#endif

DEVICE float4 restored(float4 shrunk) {
  if (!IS_QUANTIZED) return shrunk;
  return make_float4(shrunk.x * SHRINKAGE, shrunk.y * SHRINKAGE, shrunk.z * SHRINKAGE, shrunk.w * SHRINKAGE);
}

DEVICE float4 decode(Stored stored, u32 column) { return restored(decode_shrunk(stored, column)); }

DEVICE float4 load_weights(const u32* row, u32 column, u32 width) {
  return decode(load_stored(row, column, width - column, width % 4 == 0), column);
}
