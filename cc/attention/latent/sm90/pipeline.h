// The Hopper latent kernel's tile sizes, and the shared memory through which its warps talk.
#pragma once

#include "attention/latent/sm90/pair.h"
#include "attention/latent/softmax.h"
#include "attention/latent/work.h"
#include "gpu/ring.h"

namespace jaxkv::latent {

// Named barriers. 0 is `__syncthreads`, and the rows' are one for each pair of consumer warps.
constexpr uint32_t kProducerBarrier = 1, kScorerBarrier = 2, kResultsBarrier = 3, kRowsBarrier = 4;

constexpr uint32_t kRows = 64, kKeys = 64, kStages = 2;
constexpr uint32_t kProducers = 2, kThreads = (kProducers + 2) * kWarpgroup;
constexpr uint32_t kHalf = kValuePanels / 2;  // panels of V that each consumer sums
constexpr uint32_t kPanelBytes = kKeys * 128;

template <bool Coded, uint32_t Panels>
struct Sm90 : LatentShape<BF16, Coded, kRows, kKeys, Panels, Panels> {
  static constexpr bool kPairs = true;
  // A tile's last panel holds the weights, once its keys are scored.
  static constexpr uint32_t kWeightsPanel = greatest(Panels - 1, kValuePanels);
  // The widest rows leave no room for all of the query. The scorer keeps the rest in registers.
  static constexpr uint32_t kQueryPanels = Panels < kMostPanels ? Panels : kValuePanels;

  static constexpr uint32_t kScorerRegisters = kQueryPanels == Panels ? 192 : 224;
  static constexpr uint32_t kSummerRegisters = 160;
  static constexpr uint32_t kProducerRegisters =
      (512 - kScorerRegisters - kSummerRegisters) / kProducers;
};

template <class C>
struct SharedStorage {
  Swizzled<kRows, C::kQueryPanels * kPanel> query;
  union {
    Swizzled<kKeys, (C::kWeightsPanel + 1) * kPanel> tiles[kStages];
    PairResults<kRows> results;  // after a pair's only item
  };
  SoftmaxSum sums[kStages][kRows];  // The totals are valid in an item's last step.
  KeyInfo<C> info[kStages];
  Work work[4];  // An item is published with its query, so the producers are at most two ahead.
  LatentQueue<C> queue;
  Ring<1, true> query_ring;
  Ring<kStages, !C::kCoded> left_ring,
      right_ring;  // of a tile's first `kHalf` panels, and the rest
  Barrier weighed[kStages];

  __device__ void init() {
    query_ring.init(2, kProducers);
    left_ring.init(1, kProducers);
    right_ring.init(1, kProducers);
    for (Barrier& barrier : weighed) barrier.init(kWarpgroup);
  }
};

}  // namespace jaxkv::latent
