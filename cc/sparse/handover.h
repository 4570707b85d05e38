// Hands a resolve's misses to a fetch that is already running, so the link starts before the
// resolve ends. The resolve never waits for the fetch. Before sm_90 they run one after the other.
#pragma once

#include "gpu/launch.h"

namespace jaxkv {

// Stands for a slot that is not known yet. Every other value is a slot or -1.
constexpr int32_t kPending = -2;

struct MissList {
  volatile int32_t *sources, *targets;

  __device__ void put(uint32_t at, int32_t source, int32_t target) const {
    sources[at] = source;
    targets[at] = target;
  }

  __device__ int2 await(uint32_t at) const {
    int2 miss;
    do miss = {sources[at], targets[at]};
    while (miss.x == kPending || miss.y == kPending);
    return miss;
  }
};

// For each block of a resolve, once a barrier has followed the filling of its list with `kPending`.
inline __device__ void start_fetch() {
  if (threadIdx.x == 0) {
    __threadfence();
    let_next_kernel_start();
  }
}

// What follows on the stream waits for the fetch alone, so the fetch must end last.
inline __device__ void outlast_resolve() {
  if ((blockIdx.x | blockIdx.y | blockIdx.z | threadIdx.y) == 0) await_previous_kernel();
}

}  // namespace jaxkv
