// The Hopper kernel's tile sizes, and the shared memory through which its warps talk.
#pragma once

#include "attention/prefill/tile.h"
#include "attention/schedule.h"
#include "gpu/ring.h"

namespace jaxkv {

constexpr uint32_t kConsumers = 2;  // warpgroups, of 64 rows each

// Named barriers. 0 is `__syncthreads`, and the query's are one for each consumer.
constexpr uint32_t kProducerBarrier = 1, kQueryBarrier = 2;

template <class Shape>
struct Sm90 : Shape {
  static constexpr uint32_t kWidth = Shape::kKeyWidth, kRows = 64 * kConsumers;
  static constexpr uint32_t kKeys = kWidth <= (Shape::kQuantized ? 128 : 192) ? 128 : 64;
  // Tiles of K, and of V, that are ready for the tensor cores or on their way.
  static constexpr uint32_t kStages = kWidth == 64                          ? 4
                                      : kWidth == 128 && !Shape::kQuantized ? 3
                                                                            : 2;
  // Tiles of codes, of K and V in turn, that are on their way before those.
  static constexpr uint32_t kStaged = kWidth <= 192 ? 3 : 2;
  // This saves a third of the shared-memory traffic of the product with K.
  static constexpr bool kQueryInRegisters = kWidth <= (Shape::kQuantized ? 64 : 128);
  static constexpr uint32_t kWarpgroups = 1 + Shape::kQuantized + kConsumers;
  // The consumers share what the others give up of the registers that all threads start with.
  static constexpr uint32_t kProducerRegisters = 40, kWidenerRegisters = 56;
  static constexpr uint32_t kConsumerRegisters =
      Shape::kQuantized ? (4 * 128 - kProducerRegisters - kWidenerRegisters) / kConsumers
                        : (3 * 168 - kProducerRegisters) / kConsumers;
};

template <class C>
struct SharedStorage {
  Swizzled<C::kRows, C::kKeyWidth> query;
  Swizzled<C::kKeys, C::kKeyWidth> keys[C::kStages];
  Swizzled<C::kKeys, C::kValueWidth> values[C::kStages];
  Staging<C> staging[C::kStaged];
  KeyInfo<C> info[C::kStages];
  // An item is published with its query. As there is one buffer for those, the producer is never
  // more than three items past the one whose results the consumers are writing.
  Work work[4];
  Ring<1, true> query_ring;
  Ring<C::kStages, !C::kQuantized> key_ring, value_ring;
  Ring<C::kStaged, true> staging_ring;

  __device__ void init() {
    query_ring.init(kConsumers);
    key_ring.init(kConsumers);
    value_ring.init(kConsumers);
    if constexpr (C::kQuantized) {
      staging_ring.init(1);
      for (Staging<C>& tile : staging) tile.done = false;
    }
    fence_for_wgmma();  // The copy engine sees memory as the tensor cores do.
  }
};

}  // namespace jaxkv
