// Online softmax for 16 rows, as one warp holds them after `mma` or `wgmma`.
//
// Lane 4 * g + t has rows g and g + 8. Its element i belongs to the second of those if i / 2 is
// odd, and to column i / 4 * 8 + 2 * t + i % 2. What happens to a row depends on that row alone,
// and a tile that it does not see changes no bit of it.
#pragma once

#include "attention/schedule.h"
#include "attention/tile.h"

namespace jaxkv {

// Whether `Softmax::start` rewrites the query.
template <class C>
__device__ __forceinline__ bool converts_query(const AttentionParams& a, const Work& work) {
  return (a.type == Code::kF16) != std::is_same_v<typename C::Key, F16> ||
         __any_sync(kWholeWarp, work.sequence.scale * work.key_scale < 0);
}

template <class C>
struct Softmax {
  static constexpr uint32_t kKeys = C::kKeys;
  using Scores = float[kKeys / 2];
  using Weights = uint32_t[kKeys / 4];
  using Info = KeyInfo<C>;

  SoftmaxSum sums[2];  // each of a row's four lanes has a share of its total
  float factors[2];    // from products to logits; positive, so the largest product stays largest
  float decays[2];     // how the last tile changed the units

  // Begins an item, and brings rows `first_row` on of its query to the keys' type.
  template <class Tile>
  __device__ __forceinline__ void start(const AttentionParams& a, const Work& work, Tile& query,
                                        uint32_t first_row) {
    const float scale = work.sequence.scale * work.key_scale;
    JAXKV_UNROLL
    for (int r = 0; r < 2; ++r) {
      float divisor = 1;
      if (converts_query<C>(a, work)) {
        divisor = convert_row(a, query, first_row + lane() / 4 + 8 * r, scale);
      }
      start_row(r, scale * divisor);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void start_row(int r, float scale) {
    sums[r] = {};
    factors[r] = fabsf(scale) < 0x1p-126f ? 0x1p-126f : fabsf(scale);  // `fmaxf` would hide a NaN.
  }

  // Whether every row sees every key of the tile.
  __device__ __forceinline__ static bool sees_all(const Work& work, const Info& info,
                                                  uint32_t first_key) {
    const bool common = (work.common_begin <= first_key) & (first_key + kKeys <= work.common_end);
    return __all_sync(kWholeWarp, common & (info.live[lane() % (kKeys / 32)] == ~0u));
  }

  // Multiplies the products by their keys' scales, unless `start` or the loader has done so.
  __device__ __forceinline__ static void scale(const AttentionParams& a, const Info& info,
                                               Scores& x) {
    if (!a.scales_logits()) return;
    JAXKV_UNROLL
    for (uint32_t i = 0; C::kQuantized && i < kKeys / 2; i += 8) {
      const float4 s = reinterpret_cast<const float4*>(info.scales)[i / 2 + lane() % 4];
      x[i + 0] *= s.x, x[i + 1] *= s.y, x[i + 2] *= s.x, x[i + 3] *= s.y;
      x[i + 4] *= s.z, x[i + 5] *= s.w, x[i + 6] *= s.z, x[i + 7] *= s.w;
    }
  }

  __device__ __forceinline__ void cap(const AttentionParams& a, Scores& x) const {
    if (a.soft_cap == 0) return;
    const float inverse = __fdividef(1, a.soft_cap);
    JAXKV_UNROLL
    for (uint32_t i = 0; i < kKeys / 2; ++i)
      x[i] = fast_tanh(x[i] * (factors[i / 2 % 2] * inverse));
  }

  __device__ __forceinline__ static void mask(const AttentionParams& a, const Work& work,
                                              const Info& info, uint32_t first_row,
                                              uint32_t first_key, Scores& x) {
    // Each of a row's lanes works out 32 of its keys.
    const Sequence sequence = work.sequence;
    const uint32_t w = lane() % (kKeys / 32), live = info.live[w], row = first_row + lane() / 4;
    const uint32_t tokens[2] = {work.token(a, row), work.token(a, row + 8)};
    uint32_t own[2];
    auto look = [&] {
      JAXKV_UNROLL
      for (int r = 0; r < 2; ++r)
        own[r] = Visible(a, sequence, tokens[r]).bits(first_key + 32 * w) & live;
    };
    // The compiler makes a version without branches for when there is no tree.
    if (a.masks) {
      look();
      __syncwarp();
    } else {
      look();
    }
    JAXKV_UNROLL
    for (int r = 0; r < 2; ++r) {
      JAXKV_UNROLL
      for (uint32_t word = 0; word < kKeys / 32; ++word) {
        const uint32_t seen = __shfl_sync(kWholeWarp, own[r], word, 4) >> lane() % 4 * 2;
        JAXKV_UNROLL
        for (uint32_t i = 0; i < 8; ++i) {
          if (!(seen >> (i / 2 * 8 + i % 2) & 1))
            x[16 * word + i / 2 * 4 + 2 * r + i % 2] = -INFINITY;
        }
      }
    }
  }

  // Turns logits into weights.
  __device__ __forceinline__ void weigh(const AttentionParams& a, Scores& x) {
    constexpr float kTop = kTopWeight<typename C::Value>;
    JAXKV_UNROLL
    for (int r = 0; r < 2; ++r) {
      auto at = [&](uint32_t i) -> float& { return x[i / 2 * 4 + 2 * r + i % 2]; };
      const float factor = (a.soft_cap > 0 ? a.soft_cap : factors[r]) * kLog2E;
      float tops[4] = {at(0), at(1), at(2), at(3)};
      JAXKV_UNROLL
      for (uint32_t i = 4; i < kKeys / 4; ++i) tops[i % 4] = fmaxf(tops[i % 4], at(i));
      float top = fmaxf(fmaxf(tops[0], tops[1]), fmaxf(tops[2], tops[3]));
      for (int d = 1; d < 4; d *= 2) top = fmaxf(top, __shfl_xor_sync(kWholeWarp, top, d));

      const float old = sums[r].unit, wanted = __fmaf_rn(top, factor, -kTop);
      const float unit = wanted > old + kSlack ? wanted : old;
      float totals[2];
      JAXKV_UNROLL
      for (uint32_t i = 0; i < kKeys / 4; ++i) {
        at(i) = fast_exp2(__fmaf_rn(at(i), factor, -unit));
        totals[i % 2] = i < 2 ? at(i) : totals[i % 2] + at(i);
      }
      decays[r] = fast_exp2(old - unit);
      sums[r] = {unit, __fmaf_rn(sums[r].total, decays[r], totals[0] + totals[1])};
    }
  }

  // Always false, but the compiler must finish all of `weigh` before it can branch on this.
  __device__ __forceinline__ bool has_negative_total() const {
    return __any_sync(kWholeWarp, sums[0].total + sums[1].total < 0);
  }

  // Whether `weigh` changed a unit of any row.
  __device__ __forceinline__ bool changed_units() const {
    return __any_sync(kWholeWarp, (decays[0] != 1) | (decays[1] != 1));
  }

  // Brings the weighted values of earlier tiles to the new units.
  template <uint32_t N>
  __device__ __forceinline__ void rescale(float (&values)[N]) const {
    JAXKV_UNROLL
    for (uint32_t i = 0; i < N; ++i) values[i] *= decays[i / 2 % 2];
  }

  // As the left operand of the product with V, four registers for each 16 keys.
  __device__ __forceinline__ static void pack(const Scores& x, Weights& weights) {
    JAXKV_UNROLL
    for (uint32_t i = 0; i < kKeys / 4; ++i) weights[i] = C::Value::encode(x[2 * i], x[2 * i + 1]);
  }

 private:
  // Returns what the row was divided by, which has the sign of `scale`.
  template <class Tile>
  __device__ __forceinline__ static float convert_row(const AttentionParams& a, Tile& query,
                                                      uint32_t row, float scale) {
    using Key = typename C::Key;
    auto each_word = [&](auto f) {
      _Pragma("unroll 2") for (uint32_t i = 0; i < Tile::kWidth / 32; ++i) {
        f(query.at(row, i / 2 * 8 + lane() % 4 * 2 + i % 2));
      }
    };
    float divisor = 1;
    if (std::is_same_v<Key, F16> && a.type == Code::kBF16) {
      QueryRange range;
      each_word([&](Word16 word) {
        for (uint32_t pair : word.words) range.include(pair);
      });
      divisor = range.divisor();
    }
    if (scale < 0) divisor = -divisor;
    each_word([&](Word16& place) {
      Word16 word = place;
      for (uint32_t& pair : word.words) pair = to_operand<Key>(a.type, pair, divisor);
      place = word;
    });
    return divisor;
  }
};

}  // namespace jaxkv
