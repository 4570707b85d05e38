// The Hopper latent kernel's tile sizes, and the shared memory through which its warps talk.
#pragma once

#include "attention/latent/work.h"
#include "gpu/ring.h"

namespace jaxkv::latent {

// Named barriers. 0 is `__syncthreads`, and the rows' are one for each pair of consumer warps.
constexpr uint32_t kProducerBarrier = 1, kScorerBarrier = 2, kRowsBarrier = 3;

constexpr uint32_t kRows = 64, kKeys = 64, kStages = 2;
constexpr uint32_t kHalf = kValuePanels / 2;         // panels of V that each consumer sums
constexpr uint32_t kWeightsPanel = kMostPanels - 1;  // holds the weights, once the keys are scored

template <bool Coded, uint32_t Panels>
struct Sm90 : LatentShape<BF16, Coded, kRows, kKeys> {
  static constexpr uint32_t kPanels = Panels;
  static constexpr uint32_t kProducerRegisters = Coded ? 128 : 104;
  static constexpr uint32_t kSummerRegisters = 160;
  static constexpr uint32_t kScorerRegisters = 3 * 168 - kProducerRegisters - kSummerRegisters;
};

using Tile = Swizzled<kKeys, kMostPanels * kPanel>;

template <class C>
struct SharedStorage {
  Swizzled<kRows, kValuePanels * kPanel> query;  // The scorer keeps further panels in registers.
  Tile tiles[kStages];
  SoftmaxSum sums[kStages][kRows];  // The totals are valid in an item's last step.
  KeyInfo<C> info[kStages];
  Work work[4];  // An item is published with its query, so the producer is at most two ahead.
  Ring<1, true> query_ring;
  Ring<kStages, true> left_ring, right_ring;  // of a tile's first `kHalf` panels, and of the rest
  Barrier weighed[kStages];

  __device__ void init() {
    query_ring.init(2);
    left_ring.init(1);
    right_ring.init(1);
    for (Barrier& barrier : weighed) barrier.init(kWarpgroup);
  }
};

}  // namespace jaxkv::latent
