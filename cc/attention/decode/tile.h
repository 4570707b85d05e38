// A tile is K or V of a few tokens of one head, on its way through shared memory to tensor cores.
//
// Tiles are the left operand, 16 tokens by 16 columns at a time, and a group of 8 query rows is the
// right one. So lane 4 * g + t ends up with results for rows 2 * t and 2 * t + 1 of each group.
#pragma once

#include "attention/decode/group_scales.h"

namespace jaxkv {

// Rows of up to Width codes of type T, for Groups groups of query rows.
template <class T, int Width, int Groups>
struct alignas(128) Tile {
  static constexpr bool kBytewise = T::kBits == 8, kNibbles = T::kBits == 4;
  using Operand = std::conditional_t<(T::kBits < 16), F16, T>;  // what the tensor cores multiply
  static constexpr float kUnit = kNibbles ? kNibbleUnit : 1;    // of their operands

  static constexpr int kWidth = Width, kGroups = Groups, kRows = 8 * Groups;
  static constexpr int kRowBytes = Width * T::kBits / 8;
  static constexpr int kTokens = kRowBytes <= 128 ? 32 : 16;
  static constexpr int kBands = kTokens / 16, kSteps = Width / 16;

  // Pair i of a step starts at `query_column(step, i)` of query row g, until `arrange` moves it.
  using Query = uint32_t[Groups][kSteps][2];
  // Element i belongs to query row 2 * t + i % 2 and to token 16 * band + 8 * (i / 2) + g.
  using Scores = float[Groups][kBands][4];
  // Element i belongs to query row 2 * t + i % 2 and to `sum_column(step, i)`.
  using Sums = float[Groups][kSteps][4];
  // The tile in a warp's registers, 32 bytes of 16 tokens at a time.
  using Fragments = uint32_t[kBands][kRowBytes / 32][4];
  using Scales = typename GroupScales<Width>::Pairs;  // unused but for FP4

  __device__ static uint32_t query_column(int step, int i) {
    uint32_t t = lane() % 4;
    if (kNibbles) return step / 2 * 32 + 8 * t + step % 2 * 4 + 2 * i;
    return 16 * step + (kBytewise ? 4 * t + 2 * i : 2 * t + 8 * i);
  }

  __device__ static uint32_t sum_column(int step, int i) {
    uint32_t g = lane() / 4;
    if (kNibbles) return step / 2 * 32 + 4 * g + step % 2 * 2 + i / 2;
    return 16 * step + (kBytewise ? 2 * g + i / 2 : g + i / 2 * 8);
  }

  // Pairs the query's values as FP4 codes are paired.
  __device__ __forceinline__ static void arrange(uint32_t (&query)[kSteps][2]) {
    JAXKV_UNROLL
    for (int step = 0; kNibbles && step < kSteps; step += 2) {
      uint32_t (&a)[2] = query[step], (&b)[2] = query[step + 1];
      const Word16 x = cross<false>({{a[0], a[1], b[0], b[1]}});
      a[0] = x.words[0], a[1] = x.words[1], b[0] = x.words[2], b[1] = x.words[3];
    }
  }

  // Starts one batch of copies. Lane i gives token i's row. Tokens not in the mask `live`, and
  // columns from `width` on, are never read and become zeros.
  __device__ __forceinline__ void request(const char* row, uint32_t live, uint32_t width) {
    uint32_t words = width * T::kBits / 128, word = lane() % kLanes;
    JAXKV_UNROLL
    for (int first = 0; first < kTokens; first += kWarp / kLanes) {
      uint32_t token = first + lane() / kLanes;
      auto start = __shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(row), token) + 16 * word;
      JAXKV_UNROLL
      for (int skip = 0; skip < kRowBytes / 16; skip += kLanes) {
        stream_or_clear(place(token, word) + 16 * skip, reinterpret_cast<char*>(start) + 16 * skip,
                        (live >> token & 1) && word + skip < words);
      }
    }
    close_copies();
  }

  // Waits for the older of two requests, and leaves its tile free for the next. V is transposed.
  template <bool IsValue>
  __device__ __forceinline__ void receive(Fragments& fragments) const {
    uint32_t token = IsValue ? lane() % 8 + lane() / 16 * 8 : lane() % 16;
    uint32_t word = IsValue ? lane() / 8 % 2 : lane() / 16;
    await_copies<1>();
    JAXKV_UNROLL
    for (int i = 0; i < kRowBytes / 32; ++i) {
      uint32_t address = place(token, word + 2 * i % 8) + i / 4 * 128;
      JAXKV_UNROLL
      for (int band = 0; band < kBands; ++band) {
        load_matrices<IsValue>(fragments[band][i], address + band * 16 * kRowBytes);
      }
    }
    __syncwarp();
  }

  // Adds the query's products with these keys to `scores`.
  __device__ __forceinline__ static void score(const Fragments& keys, const Scales& scales,
                                               const Query& query, Scores& scores) {
    each_operand<false>(keys, scales, [&](int group, int band, int step, const uint32_t (&a)[4]) {
      multiply_add<Operand>(scores[group][band], a, query[group][step]);
    });
  }

  // Adds these values, times their weights, to `sums`.
  __device__ __forceinline__ static void accumulate(const Fragments& values, const Scales& scales,
                                                    const Scores& weights, Sums& sums) {
    uint32_t b[Groups][kBands][2];
    JAXKV_UNROLL
    for (int i = 0; i < Groups * kBands * 2; ++i) {
      const float* two = weights[i / 2 / kBands][i / 2 % kBands] + i % 2 * 2;
      b[i / 2 / kBands][i / 2 % kBands][i % 2] = transpose(Operand::encode(two[0], two[1]));
    }
    each_operand<true>(values, scales, [&](int group, int band, int step, const uint32_t (&a)[4]) {
      multiply_add<Operand>(sums[group][step], a, b[group][band]);
    });
  }

 private:
  // Lanes that share a row: a cache line, if it fits.
  static constexpr int kLanes = least(kRowBytes / 16, 8);

  // Where one of a row's first eight 16-byte words lies. Each row shuffles its words differently,
  // so that the same word of eight rows covers all banks.
  __device__ __forceinline__ uint32_t place(uint32_t token, uint32_t word) const {
    uint32_t shuffle = token / (8 / kLanes) % kLanes;
    return shared_address(bytes_) + token * kRowBytes + (word ^ shuffle) * 16;
  }

  template <bool IsValue, class F>
  __device__ __forceinline__ static void each_operand(const Fragments& fragments,
                                                      const Scales& scales, F f) {
    JAXKV_UNROLL
    for (int i = 0; i < kSteps * kBands; ++i) {
      int step = i / kBands, band = i % kBands;
      const uint32_t* m = fragments[band][step * T::kBits / 16];
      uint32_t a[4] = {m[0], m[1], m[2], m[3]};
      if constexpr (kNibbles) {
        JAXKV_UNROLL
        for (int j = 0; j < 4; ++j) {
          const int half = IsValue ? j / 2 : j % 2, pair = step % 2 * 2 + (IsValue ? j % 2 : j / 2);
          const uint32_t codes = m[IsValue ? 2 * half + step / 2 % 2 : step / 2 % 2 * 2 + half];
          a[j] = fma_halves(widen_nibbles(codes).words[pair], scales[2 * band + half][step / 2], 0);
        }
      } else if constexpr (kBytewise && IsValue) {  // two columns of one token, then of the next
        widen<T, true>(m[step % 2], a[0], a[1]);
        widen<T, true>(m[step % 2 + 2], a[2], a[3]);
      } else if constexpr (kBytewise) {
        widen<T, false>(m[step % 2 * 2], a[0], a[2]);
        widen<T, false>(m[step % 2 * 2 + 1], a[1], a[3]);
      }
      JAXKV_UNROLL
      for (int group = 0; group < Groups; ++group) f(group, band, step, a);
    }
  }

  char bytes_[kTokens * kRowBytes];
};

}  // namespace jaxkv
