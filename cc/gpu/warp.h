// What the lanes of a warp do together.
#pragma once

#include <cstdint>

namespace jaxkv {

constexpr int kWarp = 32;
constexpr uint32_t kWholeWarp = 0xFFFFFFFF;

__device__ __forceinline__ uint32_t lane() { return threadIdx.x % kWarp; }

// A value that all lanes have. Knowing that, the compiler keeps what follows from it in uniform
// registers, and needs no code for divergent branches.
__device__ __forceinline__ uint32_t uniform(uint32_t value) {
  return __shfl_sync(kWholeWarp, value, 0);
}

// The sum over this lane and those before it.
template <class T>
__device__ __forceinline__ T inclusive_sum(T value) {
  for (uint32_t d = 1; d < kWarp; d *= 2) {
    const T before = __shfl_up_sync(kWholeWarp, value, d);
    if (lane() >= d) value += before;
  }
  return value;
}

}  // namespace jaxkv
