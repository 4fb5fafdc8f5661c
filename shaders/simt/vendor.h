// Everything that differs between GPU vendors. WAVE, the lanes in a wave, comes from the device.
// A WaveMask has a bit for each lane. Every lane of a wave must reach each wave_ call.
#pragma once

typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;
typedef float f32;
typedef double f64;

#define DEVICE static __device__ __forceinline__

#ifdef __HIPCC_RTC__

#define KERNEL(name, Params) extern "C" __global__ void __launch_bounds__(BLOCK) name(const Params p)
#define KERNEL_FITTING(blocks, name, Params) KERNEL(name, Params)

#if WAVE == 64
typedef u64 WaveMask;
#else
typedef u32 WaveMask;
#endif
#if defined(__GFX8__) || defined(__GFX9__)
static_assert(WAVE == 64, "hiprtc compiles for 64 lanes on GCN and CDNA, and the device has other waves");
#else
static_assert(WAVE == 32, "hiprtc compiles for 32 lanes on RDNA, and the device has other waves");
#endif

DEVICE WaveMask wave_ballot(bool vote) { return WaveMask(__ballot(vote)); }
DEVICE u32 wave_count(WaveMask lanes) { return __builtin_popcountll(lanes); }
DEVICE float wave_xor(float value, u32 lanes) { return __shfl_xor(value, lanes, WAVE); }
template <class T> DEVICE T wave_up(T value, u32 lanes) { return __shfl_up(value, lanes, WAVE); }
// The lanes of an AMD wave run in step, so this only keeps the compiler from moving memory accesses across it.
DEVICE void wave_barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

DEVICE float f16_to_float(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
DEVICE u16 float_to_f16(float value) { return __builtin_bit_cast(u16, _Float16(value)); }
template <class T> DEVICE void store_once(T* at, T value) { *at = value; }
DEVICE const u32* in_global(const u32* at) { return at; }
DEVICE void keep_in_register(u32&) {}
DEVICE u32 byte_of(u32 word, u32 index) { return word >> 8 * index & 255; }

#else

// STARTS_EARLY is set from compute capability 9.0. CUDA then launches a kernel while the one before it winds down, so
// every kernel must call this before all else. On an H100 that shortens `bag-small/forward`, which is four launches, by
// 6 us. Launching a kernel as soon as the one before it has started gains less.
DEVICE void await_earlier_kernels() {
#if STARTS_EARLY
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

#define KERNEL_BOUNDED(name, Params, ...) \
  DEVICE void name##_body(const Params& p); \
  extern "C" __global__ void __launch_bounds__(__VA_ARGS__) name(const __grid_constant__ Params p) { \
    await_earlier_kernels(); \
    name##_body(p); \
  } \
  DEVICE void name##_body(const Params& p)
#define KERNEL(name, Params) KERNEL_BOUNDED(name, Params, BLOCK)
// A KERNEL that is held to few enough registers for `blocks` blocks to share a multiprocessor.
#define KERNEL_FITTING(blocks, name, Params) KERNEL_BOUNDED(name, Params, BLOCK, blocks)

typedef u32 WaveMask;
static_assert(WAVE == 32, "a bit for each lane");

DEVICE WaveMask wave_ballot(bool vote) { return __ballot_sync(~0u, vote); }
DEVICE u32 wave_count(WaveMask lanes) { return __popc(lanes); }
DEVICE float wave_xor(float value, u32 lanes) { return __shfl_xor_sync(~0u, value, lanes); }
template <class T> DEVICE T wave_up(T value, u32 lanes) { return __shfl_up_sync(~0u, value, lanes); }
DEVICE void wave_barrier() { __syncwarp(); }

DEVICE float f16_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
DEVICE u16 float_to_f16(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
// A store that the cache evicts first, for output that would only push the input out.
template <class T> DEVICE void store_once(T* at, T value) { __stcs(at, value); }
// Promises that a pointer, which has come through shared memory, does not point into it.
DEVICE const u32* in_global(const u32* at) {
  __builtin_assume(__isGlobal(at));
  return at;
}
// Stops the compiler from computing a value again in every round of a loop, to save its register.
DEVICE void keep_in_register(u32& value) { asm volatile("" : "+r"(value)); }
DEVICE u32 byte_of(u32 word, u32 index) { return __byte_perm(word, 0, 0x4440 + index); }

#endif
