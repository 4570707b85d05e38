// Writes a warp's 16 rows from its registers: to the output, or to scratch if more keys follow.
#pragma once

#include "attention/schedule.h"

namespace jaxkv {

// Lane 4 * g + t has a pair of a row's values in each 8 columns. Neighbouring lanes trade pairs, so
// that each writes 8 bytes and the four a whole sector.
template <uint32_t N>
__device__ __forceinline__ void store_row(const AttentionParams& a, uint64_t index, uint32_t width,
                                          uint32_t (&pairs)[N]) {
  const uint32_t odd = lane() % 2, first = 8 * odd + lane() % 4 / 2 * 4;
  char* row = a.output + index * (2 * width) + 2 * first;
  JAXKV_UNROLL
  for (uint32_t i = 0; i < N; i += 2) {
    const uint32_t traded = __shfl_xor_sync(kWholeWarp, odd ? pairs[i] : pairs[i + 1], 1);
    pairs[i] = odd ? traded : pairs[i];
    pairs[i + 1] = odd ? pairs[i + 1] : traded;
  }
  if (alignment(a.output) >= 8) {
    JAXKV_UNROLL
    for (uint32_t i = 0; i < N; i += 2) {
      if (first + 8 * i < width) write(row + 16 * i, Word8{{pairs[i], pairs[i + 1]}});
    }
    return;
  }
  JAXKV_UNROLL
  for (uint32_t i = 0; i < 2 * N; ++i) {
    if (first + i / 4 * 16 >= width) continue;
    write<uint16_t>(row + i / 4 * 32 + i % 4 * 2, pairs[i / 2] >> i % 2 * 16);
  }
}

// `values` lie as `Softmax` describes, for rows `first_row` on of a tile of `TileRows`.
template <uint32_t TileRows, uint32_t N>
__device__ __forceinline__ void write_rows(const AttentionParams& a, const Work& work,
                                           uint32_t first_row, const SoftmaxSum (&sums)[2],
                                           float (&values)[N]) {
  if (uniform(first_row >= work.rows)) return;
  const bool resumes = uniform(work.resumes), is_final = uniform(work.is_final());
  JAXKV_UNROLL
  for (int r = 0; r < 2; ++r) {
    const uint32_t row = first_row + lane() / 4 + 8 * r, t = lane() % 4;
    const uint32_t width = row < work.rows ? a.value.width : 0;
    auto at = [&](uint32_t column, int i) -> float& { return values[column / 2 + 2 * r + i]; };
    auto each_pair = [&](float* scratch, auto f) {
      JAXKV_UNROLL
      for (uint32_t column = 0; column < 2 * N; column += 8) {
        auto* pair = reinterpret_cast<float2*>(scratch + column) + t;
        if (column < width) f(*pair, at(column, 0), at(column, 1));
      }
    };
    SoftmaxSum sum = sums[r];
    for (int d = 1; d < 4; d *= 2) sum.total += __shfl_xor_sync(kWholeWarp, sum.total, d);

    if (resumes) {
      float* carry = work.carry(a, TileRows, row);
      SoftmaxSum earlier = width ? *reinterpret_cast<SoftmaxSum*>(carry + width) : SoftmaxSum{};
      const Blend blend = earlier.merge(sum);
      sum = earlier;
      each_pair(carry, [&](float2 pair, float& x, float& y) {
        x = blend(pair.x, x), y = blend(pair.y, y);
      });
      __syncwarp();
    }
    if (!is_final) {
      float* partial = work.partial(a, TileRows, row);
      each_pair(partial, [](float2& pair, float x, float y) { pair = {x, y}; });
      if (width && t == 0) work.store_tail(a, partial, row, sum);
      continue;
    }

    const uint32_t index = work.query_row(a, row);
    const float sink = a.sink(index, work.exists(a, row)), normalizer = sum.normalizer(sink);
    if (a.lse && width && t == 0) a.lse[index] = sum.lse(sink);
    uint32_t pairs[N / 4];
    auto encode = [&](auto type) {
      JAXKV_UNROLL
      for (uint32_t i = 0; i < N / 4; ++i) {
        pairs[i] =
            type.encode(normalize(at(8 * i, 0), normalizer), normalize(at(8 * i, 1), normalizer));
      }
    };
    a.type == Code::kF16 ? encode(F16{}) : encode(BF16{});
    store_row(a, index, width, pairs);
  }
}

}  // namespace jaxkv
