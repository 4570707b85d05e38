// The Hopper kernel's tile sizes, and the shared memory through which its warps talk.
#pragma once

#include "attention/prefill/loader.h"
#include "gpu/hopper.h"

namespace jaxkv {

constexpr uint32_t kConsumers = 2;  // warpgroups, of 64 rows each
constexpr uint32_t kConsumerWarps = 4 * kConsumers;

// Named barriers. 0 is `__syncthreads`; the last two are one for each consumer.
constexpr uint32_t kProducerBarrier = 1, kTurnBarrier = 2, kQueryBarrier = 4;

template <class Shape>
struct Sm90 : Shape {
  static constexpr uint32_t kWidth = Shape::kKeyWidth, kRows = 64 * kConsumers;
  static constexpr uint32_t kKeys = kWidth <= (Shape::kQuantized ? 128 : 192) ? 128 : 64;
  // Tiles of K, and of V, that are ready for the tensor cores or on their way.
  static constexpr uint32_t kStages = kWidth == 64                          ? 4
                                      : kWidth == 128 && !Shape::kQuantized ? TUNE(STAGES, 3)
                                                                            : 2;
  // Tiles of one-byte codes that are on their way before those.
  static constexpr uint32_t kStaged = kWidth <= 192 ? 2 : 1;
  // This saves a third of the shared-memory traffic of the product with K.
  static constexpr bool kQueryInRegisters =
      kWidth <= (Shape::kQuantized ? TUNE(QREG8, 64) : TUNE(QREG, 128));
  // Widening codes takes two warpgroups to keep up with the tensor cores.
  static constexpr uint32_t kProducers = Shape::kQuantized ? TUNE(PRODUCERS, 2) : 1;
  static constexpr uint32_t kLoaderWarps = 4 * kProducers;
  static constexpr uint32_t kThreads = (kProducers + kConsumers) * kWarpgroup;
  // The consumers share what the producers give up of the registers that all threads start with.
  static constexpr uint32_t kProducerRegisters = Shape::kQuantized ? TUNE(PREG8, 56) : TUNE(PREG, 40);
  static constexpr uint32_t kConsumerRegisters =
      (65536 / kThreads / 8 * 8 * (kProducers + kConsumers) - kProducers * kProducerRegisters) / kConsumers;
};

// A place in a ring of buffers. It counts two laps, as barriers know a lap by its parity.
template <uint32_t Stages>
struct Cursor {
  uint32_t count = 0;

  __device__ uint32_t phase() const { return count >= Stages; }
  __device__ uint32_t stage() const { return count - phase() * Stages; }
  __device__ Cursor previous() const { return {count ? count - 1 : 2 * Stages - 1}; }
  __device__ void advance() { count = count + 1 < 2 * Stages ? count + 1 : 0; }
};

// Buffers that the producer fills and both consumers read.
template <uint32_t Stages>
struct Ring {
  Barrier full[Stages], empty[Stages];

  __device__ void init(uint32_t arrivals) {
    for (Barrier& barrier : full) barrier.init(arrivals);
    for (Barrier& barrier : empty) barrier.init(kConsumerWarps);
  }

  // For the producer. The first lap passes at once.
  __device__ void acquire(Cursor<Stages> at) { empty[at.stage()].wait(at.phase() ^ 1); }
  __device__ void commit(Cursor<Stages> at) { full[at.stage()].arrive_as_warp(); }

  // For the consumers.
  __device__ void await(Cursor<Stages> at) { full[at.stage()].wait(at.phase()); }
  __device__ void release(Cursor<Stages> at) { empty[at.stage()].arrive_as_warp(); }
};

template <class C>
struct SharedStorage {
  Swizzled<C::kRows, C::kKeyWidth> query;
  Swizzled<C::kKeys, C::kKeyWidth> keys[C::kStages];
  Swizzled<C::kKeys, C::kValueWidth> values[C::kStages];
  KvStaging<C> staging[C::kStaged];
  KeyInfo<C> info[C::kStages];
  // An item is published with its query. As there is one buffer for those, the producer is never
  // more than three items past the one whose results the consumers are writing.
  Work work[4];
  Ring<1> query_ring;
  Ring<C::kStages> key_ring, value_ring;
  Barrier staged[C::kLoaderWarps][C::kStaged][2];  // for each warp's codes of K and of V

  __device__ void init() {
    query_ring.init(C::kLoaderWarps);
    key_ring.init(C::kLoaderWarps);
    value_ring.init(C::kLoaderWarps);
    for (uint32_t i = 0; C::kQuantized && i < C::kLoaderWarps * C::kStaged * 2; ++i) {
      staged[i / 2 / C::kStaged][i / 2 % C::kStaged][i % 2].init(1);
    }
    fence_for_wgmma();  // The copy engine sees memory as the tensor cores do.
  }
};

}  // namespace jaxkv
