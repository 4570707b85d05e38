// Online softmax for a group of 8 query rows. Lane 4 * g + t serves rows 2 * t and 2 * t + 1.
#pragma once

#include "attention/decode/tile.h"
#include "attention/partial.h"

namespace jaxkv {

// What a lane knows of the tokens g, 8 + g and so on of a tile.
template <int Count>
struct Tokens {
  uint32_t first;  // token g's position
  uint32_t live;   // bit 8 * i says whether the i-th exists
  float key_scales[Count], value_scales[Count];
};

template <class Tile>
struct RowSoftmax {
  static constexpr int kCount = 2 * Tile::kBands;

  float factors[2];      // from products to logits
  int32_t positions[2];  // the rows' own
  // Weights are in units of 2**top. The 8 lanes of a row each have a share of its total.
  float tops[2] = {kLowest, kLowest}, totals[2] = {};

  // Turns products into the weights of V's codes. If the unit has to grow, `sums` follow it.
  __device__ __forceinline__ void weigh(float (&scores)[Tile::kBands][4],
                                        float (&sums)[Tile::kSteps][4],
                                        const Tokens<kCount>& tokens, uint32_t window, float cap) {
    auto each = [&](auto f) {
      JAXKV_UNROLL
      for (int i = 0; i < 2 * kCount; ++i) f(scores[i / 4][i % 4], i / 2, i % 2);
    };
    each([&](float& x, int token, int row) { x = x * factors[row] * tokens.key_scales[token]; });
    if (cap > 0) each([&](float& x, int, int) { x = cap * tanhf(__fdividef(x, cap)); });

    // The unit bounds each weight with its V scale included, so that weights fit float16.
    float highest[2] = {tops[0], tops[1]};
    each([&](float& x, int token, int row) {
      uint32_t age = positions[row] - tokens.first - 8 * token;
      x = age < window && (tokens.live >> 8 * token & 1) ? x * kLog2E : -INFINITY;
      float scale = fmaxf(fabsf(tokens.value_scales[token]), 0x1p-60f);
      const float logit = Tile::kBytewise ? x + fast_log2(scale) : x;
      highest[row] = fmaxf(highest[row], logit - kTopWeight<typename Tile::Operand>);
    });
    if (__any_sync(kWholeWarp, fmaxf(highest[0] - tops[0], highest[1] - tops[1]) > kSlack)) {
      JAXKV_UNROLL
      for (int row = 0; row < 2; ++row) raise(row, highest[row], sums);
    }

    each([&](float& x, int token, int row) {
      x = fast_exp2(x - tops[row]);
      totals[row] += x;
      x *= tokens.value_scales[token];
    });
  }

  __device__ __forceinline__ float total(int row) const {
    float sum = totals[row];
    JAXKV_UNROLL
    for (int d = 4; d < kWarp; d *= 2) sum += __shfl_xor_sync(kWholeWarp, sum, d);
    return sum;
  }

 private:
  __device__ __forceinline__ void raise(int row, float top, float (&sums)[Tile::kSteps][4]) {
    JAXKV_UNROLL
    for (int d = 4; d < kWarp; d *= 2) top = fmaxf(top, __shfl_xor_sync(kWholeWarp, top, d));
    float decay = fast_exp2(tops[row] - top);
    tops[row] = top;
    totals[row] *= decay;
    JAXKV_UNROLL
    for (auto& four : sums) four[row] *= decay, four[row + 2] *= decay;
  }
};

}  // namespace jaxkv
