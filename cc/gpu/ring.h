// Rings of buffers in shared memory, through which a Hopper kernel's warpgroups pass tiles.
#pragma once

#include "gpu/hopper.h"

namespace jaxkv {

// A place in a ring of buffers. It counts two laps, as barriers know a lap by its parity.
template <uint32_t Stages>
struct Cursor {
  uint32_t count = 0;

  __device__ uint32_t phase() const { return count >= Stages; }
  __device__ uint32_t stage() const { return count - phase() * Stages; }
  __device__ Cursor previous() const { return {count ? count - 1 : 2 * Stages - 1}; }
  __device__ void advance() { count = count + 1 < 2 * Stages ? count + 1 : 0; }
};

// Buffers that some warpgroups fill, and others read. `Copied` ones are filled asynchronously.
template <uint32_t Stages, bool Copied>
struct Ring {
  Barrier full[Stages], empty[Stages];

  __device__ void init(uint32_t readers, uint32_t writers = 1) {
    for (Barrier& barrier : full) barrier.init((1 + Copied) * writers * kWarpgroup);
    for (Barrier& barrier : empty) barrier.init(readers * kWarpgroup);
  }

  // For the writer. The first lap passes at once.
  __device__ void acquire(Cursor<Stages> at) { empty[at.stage()].wait(at.phase() ^ 1); }
  __device__ void commit(Cursor<Stages> at) {
    Copied ? full[at.stage()].arrive_with_copies() : full[at.stage()].arrive();
  }

  // For the readers.
  __device__ void await(Cursor<Stages> at) { full[at.stage()].wait(at.phase()); }
  __device__ void release(Cursor<Stages> at) { empty[at.stage()].arrive(); }
};

}  // namespace jaxkv
