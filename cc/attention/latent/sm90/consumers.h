// The two warpgroups that attend. The scorer multiplies by the keys, does the softmax, and sums the
// left half of V. It passes its weights to the summer, which has the right half.
#pragma once

#include "attention/epilogue.h"
#include "attention/latent/sm90/pipeline.h"

namespace jaxkv::latent {

template <class C>
class Consumer {
 public:
  __device__ Consumer(const AttentionParams& a, SharedStorage<C>& shared) : a(a), shared_(shared) {}

  template <bool IsScorer>
  __device__ __forceinline__ void run(Sharing sharing) {
    for (uint32_t item = 0;; ++item) {
      shared_.query_ring.await({item % 2});
      const Work& work = shared_.work[item % 4];
      if (uniform(work.rows) == 0) return;
      JAXKV_UNROLL
      for (float& sum : sums_) sum = 0;
      LatentSoftmax<C> softmax(work);
      IsScorer ? score_item(work, softmax) : sum_item(work, softmax);
      const uint32_t column = IsScorer ? 0 : kHalf * kPanel;
      if (sharing == Sharing::kInPairs) return add_up_in_pair(work, column, softmax.sums);
      Epilogue<kRows, kHalf * kPanel / 2>(a, work, 16 * warp(), column, sums_)
          .write(softmax.sums, [] { sync_apart(kRowsBarrier + warp(), 2 * kWarp); });
    }
  }

 private:
  static constexpr uint32_t kExtraSteps = 4 * (C::kPanels - C::kQueryPanels);
  using Scores = typename Softmax<C>::Scores;
  using Weights = typename Softmax<C>::Weights;
  using Extra = uint32_t[kExtraSteps ? kExtraSteps : 1][4];

  __device__ static uint32_t warp() { return threadIdx.x / kWarp % 4; }
  __device__ static uint32_t row(int r) { return 16 * warp() + lane() / 4 + 8 * r; }

  __device__ __forceinline__ void score_item(const Work& work, LatentSoftmax<C>& softmax) {
    if (alignment(a.query) < 16) fence_for_wgmma();
    Extra extra;
    read_extra(work, extra);
    JAXKV_NO_UNROLL
    for (uint32_t step = 0, steps = uniform(work.steps); step < steps; ++step, at_.advance()) {
      const uint32_t stage = uniform(at_.stage());
      const KeyInfo<C>& info = shared_.info[stage];
      Scores scores;
      start_scores(stage, extra, scores);
      const bool plain = softmax.is_plain(a, work, info, step);
      await_products<0>(scores);
      if (step + 1 == steps) shared_.query_ring.release({});
      if (__builtin_expect(!plain, 0)) softmax.prepare(a, work, info, 16 * warp(), step, scores);
      softmax.weigh(a, scores);
      Weights weights;
      softmax.pack(scores, weights);
      if (softmax.changed_units()) softmax.rescale(sums_);
      pass_on(stage, weights, softmax.sums, step + 1 == steps);
      start_values(stage, 0, [&](uint32_t key) { return weights + key / 4; });
      await_products<0>(sums_);
      shared_.left_ring.release(at_);
    }
  }

  __device__ __forceinline__ void sum_item(const Work& work, LatentSoftmax<C>& softmax) {
    shared_.query_ring.release({});
    JAXKV_NO_UNROLL
    for (uint32_t step = 0, steps = uniform(work.steps); step < steps; ++step, at_.advance()) {
      const uint32_t stage = uniform(at_.stage());
      shared_.right_ring.await(at_);
      shared_.weighed[stage].wait(at_.phase());
      JAXKV_UNROLL
      for (int r = 0; r < 2; ++r) {
        const SoftmaxSum sum = shared_.sums[stage][row(r)];
        softmax.decays[r] = fast_exp2(softmax.sums[r].unit - sum.unit);
        softmax.sums[r] = {sum.unit, lane() % 4 ? 0 : sum.total};
      }
      if (softmax.changed_units()) softmax.rescale(sums_);
      const Descriptor weights(address(stage, C::kWeightsPanel));
      start_values(stage, kHalf, [&](uint32_t key) { return weights + 2 * key; });
      await_products<0>(sums_);
      shared_.right_ring.release(at_);
    }
  }

  __device__ uint32_t address(uint32_t stage, uint32_t panel) const {
    return shared_address(&shared_.tiles[stage]) + panel * kPanelBytes;
  }

  // The query's panels that do not fit in shared memory.
  __device__ __forceinline__ void read_extra(const Work& work, Extra& extra) const {
    auto read = [&](auto pair_at) {
      JAXKV_UNROLL
      for (int r = 0; r < 2; ++r) {
        const auto* values = reinterpret_cast<const uint16_t*>(a.query) + kValuePanels * kPanel +
                             uint64_t{work.query_row(a, row(r))} * a.key.width + lane() % 4 * 2;
        JAXKV_UNROLL
        for (uint32_t i = 0; i != 2 * kExtraSteps; ++i) {
          extra[i / 2][i % 2 * 2 + r] = row(r) < work.rows ? pair_at(values + 8 * i) : 0;
        }
      }
    };
    if (alignment(a.query) >= 4) {
      read([](const uint16_t* at) { return __ldg(reinterpret_cast<const uint32_t*>(at)); });
    } else {
      read([](const uint16_t* at) { return __ldg(at) | uint32_t{__ldg(at + 1)} << 16; });
    }
  }

  // The fence is here, as in a producer it would wait for the loads that are under way.
  __device__ __forceinline__ void await_half(Ring<kStages, !C::kCoded>& ring) {
    ring.await(at_);
    if (C::kCoded) fence_for_wgmma();
  }

  __device__ __forceinline__ void start_scores(uint32_t stage, const Extra& extra, Scores& x) {
    const Descriptor query(shared_address(&shared_.query)), keys(address(stage, 0));
    await_half(shared_.left_ring);
    begin_products(x);
    JAXKV_UNROLL
    for (uint32_t i = 0; i < 4 * C::kPanels; ++i) {
      const uint32_t offset = i / 4 * kPanelBytes + i % 4 * 32;
      if (i == 4 * kHalf) {
        close_products();
        await_half(shared_.right_ring);
        begin_products(x);
      }
      if (i < 4 * C::kQueryPanels) {
        wgmma<BF16>(x, query + offset, keys + offset, i > 0);
      } else {
        wgmma<BF16, false>(x, extra[i - 4 * C::kQueryPanels], keys + offset, true);
      }
    }
    close_products();
  }

  __device__ __forceinline__ void pass_on(uint32_t stage, const Weights& weights,
                                          const SoftmaxSum (&shares)[2], bool last) {
    // The summer has read the last lap's. This never waits, but compute-sanitizer needs to see it.
    shared_.right_ring.acquire(at_);
    // Wider rows fill the weights' panel, which other warps may still be reading.
    if (C::kPanels > C::kWeightsPanel) sync_named(kScorerBarrier, kWarpgroup);
    auto& tile = shared_.tiles[stage];
    JAXKV_UNROLL
    for (uint32_t i = 0; i < kKeys / 4; ++i) {
      tile.at(row(i % 2), 8 * C::kWeightsPanel + i / 2).words[lane() % 4] = weights[i];
    }
    JAXKV_UNROLL
    for (int r = 0; r < 2; ++r) {
      SoftmaxSum sum = shares[r];
      for (int d = 1; last && d < 4; d *= 2) sum.total += __shfl_xor_sync(kWholeWarp, sum.total, d);
      if (lane() % 4 == 0) shared_.sums[stage][row(r)] = sum;
    }
    fence_for_wgmma();
    shared_.weighed[stage].arrive();
  }

  template <class F>
  __device__ __forceinline__ void start_values(uint32_t stage, uint32_t panel, F weights_of) {
    const Descriptor values(address(stage, panel), kPanelBytes);
    begin_products(sums_);
    JAXKV_UNROLL
    for (uint32_t key = 0; key < kKeys; key += 16) {
      // One product of 256 columns needs more registers than a thread starts with.
      JAXKV_UNROLL
      for (uint32_t i = 0; i < kHalf; i += 2) {
        auto& sums = *reinterpret_cast<float (*)[kPanel]>(sums_ + i * kPanel / 2);
        wgmma<BF16, true>(sums, weights_of(key), values + i * kPanelBytes + key * 128, true);
      }
    }
    close_products();
  }

  __device__ __forceinline__ void add_up_in_pair(const Work& work, uint32_t column,
                                                 const SoftmaxSum (&shares)[2]) {
    sync_apart(kResultsBarrier, 2 * kWarpgroup);
    JAXKV_UNROLL
    for (int r = 0; r < 2; ++r) {
      if (16 * warp() < work.rows) shared_.results.store(row(r), r, column, shares[r], sums_);
    }
    shared_.results.finish(a, work, threadIdx.x / kWarp % 8, 8);
  }

  const AttentionParams& a;
  SharedStorage<C>& shared_;
  Cursor<kStages> at_;
  float sums_[kHalf * kPanel / 2];
};

}  // namespace jaxkv::latent
