// Scores on tensor cores, for decode and prefill alike, so that a token's do not depend on its
// batch.
//
// Keys are the products' rows and heads their columns, so the sum over heads stays within four
// lanes. A warp copies 32 keys at a time into its own shared memory, and then holds them in
// registers for all the tile's tokens. A group of four warps thus takes a unit of keys, and the
// groups take turns. They meet only to load a tile's queries.
//
// `C` gives the `Types`, the sizes `kGroups` and `kTokens`, and the products themselves.
#pragma once

#include "gpu/launch.h"
#include "indexer/keys.h"
#include "indexer/queries.h"
#include "indexer/schedule.h"

namespace jaxkv::indexer {

// Of 16 keys by 64 heads, as `multiply_add` leaves them for each 8 heads in turn.
using Products = float[kHeads / 2];

template <class C>
class Mainloop {
 public:
  static constexpr uint32_t kThreads = C::kGroups * kUnit;
  static constexpr uint32_t kStages = C::Codes::kBits == 16 ? 1 : 2;

  struct SharedStorage {
    Queries<C, C::kTokens> queries;
    KeyStage<C> stages[kThreads / kWarp][kStages];
    Schedule<C::kTokens> schedule;
  };

  __device__ Mainloop(const SelectParams& s, Round round)
      : s(s),
        round_(round),
        shared_(shared_storage<SharedStorage>()),
        warp_(uniform(threadIdx.x / kWarp)) {}

  __device__ __forceinline__ void run() {
    let_next_kernel_start();
    shared_.schedule.build(s, round_);
    shared_.schedule.for_each(
        round_, [&](const Tile& tile, uint32_t first, uint32_t end) { score(tile, first, end); });
  }

 private:
  __device__ __forceinline__ void score(const Tile& tile, uint32_t first, uint32_t end) {
    const uint32_t b = tile.sequence, layer = s.layers.at(b, 0);
    const uint32_t limit = min(tile.count, end * kUnit);
    // Where no other tile has these keys, L2 should keep the scores instead.
    const bool read_once = s.start_of(b + 1) - s.start_of(b) <= C::kTokens;
    uint32_t position = first * kUnit + warp_ * kWarp + own_key();
    uint32_t live = 0;  // a bit for each stage

    auto look_up = [&](uint32_t ahead) {
      const uint32_t at = position + ahead * kThreads;
      return at < limit ? s.block_at(b, at) : s.num_blocks;
    };
    auto request = [&](uint32_t stage, uint32_t block, uint32_t ahead) {
      const uint32_t slot = s.slot_in(block, position + ahead * kThreads);
      live = (live & ~(1 << stage)) | (slot != kNoSlot) << stage;
      shared_.stages[warp_][stage].request(s.keys, layer, slot, read_once);
      close_copies();
    };

    const uint32_t blocks[2] = {look_up(0), look_up(kStages - 1)};
    uint32_t next_block = look_up(kStages);
    __syncthreads();
    shared_.queries.load(s, round_.first + tile.row, tile.tokens);
    C::publish_queries();
    JAXKV_NO_UNROLL
    for (uint32_t i = 0; i < kStages; ++i) request(i, i ? blocks[1] : blocks[0], i);
    __syncthreads();

    JAXKV_NO_UNROLL
    for (uint32_t unit = first + warp_ / 4, stage = 0; unit < end; unit += C::kGroups) {
      await_copies<kStages - 1>();
      typename C::Fragments keys;
      float scale = shared_.stages[warp_][stage].load(s.keys.scale, keys);
      if (!(live >> stage & 1)) scale = from_bits(kNaN);
      __syncwarp();
      request(stage, next_block, kStages);
      next_block = look_up(kStages + 1);

      uint32_t at = tile.row * s.score_width() + position;
      JAXKV_NO_UNROLL
      for (uint32_t token = 0; token < tile.tokens; ++token, at += s.score_width()) {
        s.scores[at] = sum_over_heads(keys, token) * scale;
      }
      position += kThreads;
      stage = (stage + 1) % kStages;
    }
    await_all_copies();
  }

  // For the lane's own key. Every key's sum has the same order.
  __device__ __forceinline__ float sum_over_heads(const typename C::Fragments& keys,
                                                  uint32_t token) const {
    Products products[2];
    C::multiply(products, keys, shared_.queries.address(token));
    const Floats<kHeads / 4> weights = shared_.queries.weights(token);
    float sums[4] = {};  // of four keys, over a quarter of the heads
    JAXKV_UNROLL
    for (uint32_t half = 0; half < 2; ++half) {
      C::await(products, half);
      JAXKV_UNROLL
      for (uint32_t i = 0; i < kHeads / 2; ++i) {
        float& sum = sums[2 * half + i / 2 % 2];
        sum = fmaf(weights.at[i / 4 * 2 + i % 2], relu(products[half][i]), sum);
      }
    }
    auto trade = [](float lower, float upper, uint32_t bit) {
      const bool is_upper = lane() & bit;
      return (is_upper ? upper : lower) +
             __shfl_xor_sync(kWholeWarp, is_upper ? lower : upper, bit);
    };
    const float low = trade(sums[0], sums[1], 1), high = trade(sums[2], sums[3], 1);
    return trade(low, high, 2);
  }

  const SelectParams& s;
  const Round round_;
  SharedStorage& shared_;
  const uint32_t warp_;
};

template <class C>
__global__ void __launch_bounds__(Mainloop<C>::kThreads, 1)
    score_kernel(const __grid_constant__ SelectParams s, Round round) {
  Mainloop<C>(s, round).run();
}

template <class C>
void launch_scores(const SelectParams& s, Round round, Stream stream) {
  constexpr uint32_t kThreads = Mainloop<C>::kThreads;
  constexpr size_t kBytes = sizeof(typename Mainloop<C>::SharedStorage);
  static_assert(kBytes <= C::kSharedBytes);
  const uint32_t blocks = least(resident_blocks(score_kernel<C>, kThreads, kBytes),
                                round.tokens * (s.score_width() / kUnit));
  launch(score_kernel<C>, {blocks, kThreads, kBytes}, stream, s, round);
}

}  // namespace jaxkv::indexer
