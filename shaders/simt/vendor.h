// Everything that differs between GPU vendors. WAVE, the lanes in a wave, comes from the device.
#pragma once

typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#define KERNEL(name, Params) \
  extern "C" __global__ void __launch_bounds__(BLOCK) name(const __grid_constant__ Params p)
#define DEVICE static __device__ __forceinline__

// One bit a lane. Every lane of a wave must reach each of these calls.
typedef u32 WaveMask;
static_assert(sizeof(WaveMask) * 8 == WAVE, "a bit for each lane");
DEVICE WaveMask wave_ballot(bool vote) { return __ballot_sync(~0u, vote); }
DEVICE u32 wave_count(WaveMask lanes) { return __popc(lanes); }
DEVICE float wave_xor(float value, u32 lanes) { return __shfl_xor_sync(~0u, value, lanes); }
DEVICE u32 wave_up(u32 value, u32 lanes) { return __shfl_up_sync(~0u, value, lanes); }
DEVICE void wave_barrier() { __syncwarp(); }
