// Attention to some of a row's keys: how such results add up, and how the sum becomes the output.
//
// Each rounding is spelled out, as batch invariance needs every kernel to get the same bits.
#pragma once

#include "attention/floats.h"
#include "gpu/ptx.h"

namespace jaxkv {

constexpr float kLog2E = 1.44269504f, kLn2 = 0.693147181f;
constexpr float kLowest = -3e38f;  // finite, so that a row with no key yet makes no NaN

// The factors that bring two sums to one unit.
struct Blend {
  float first, second;

  __device__ float operator()(float x, float y) const {
    return __fmaf_rn(x, first, __fmul_rn(y, second));
  }
};

// A sum of softmax weights, in units of 2**unit. Weighted values beside it share that unit.
struct alignas(8) SoftmaxSum {
  float unit = kLowest, total = 0;

  __device__ Blend merge(SoftmaxSum other) {
    const float both = fmaxf(unit, other.unit);
    const Blend blend{fast_exp2(unit - both), fast_exp2(other.unit - both)};
    *this = {both, blend(total, other.total)};
    return blend;
  }

  // What turns the weighted values into the output.
  __device__ float normalizer(float sink) const {
    return total == 0 ? 0 : __fdividef(1, total + fast_exp2(__fmaf_rn(sink, kLog2E, -unit)));
  }

  __device__ float lse(float sink) const {
    if (total == 0) return sink;
    const float keys = __fmul_rn(unit + fast_log2(total), kLn2);
    const float lesser = fast_exp2(__fmul_rn(-fabsf(keys - sink), kLog2E));
    return __fmaf_rn(fast_log2(1 + lesser), kLn2, fmaxf(keys, sink));
  }
};

// Adding 0 turns -0 into 0, as a zero's sign can depend on keys that the row does not see.
__device__ __forceinline__ float normalize(float x, float normalizer) {
  return __fmaf_rn(x, normalizer, 0);
}

// The last 16 bytes of a row of scratch. A query row's splits have consecutive rows there.
struct alignas(16) PartialTail {
  SoftmaxSum sum;
  uint32_t query_row;
  uint16_t splits;  // in the first of them; 0 in the others
  uint16_t exists;  // whether the token's position is 0 or more
};

// Four columns of one row. In memory, its `SoftmaxSum` follows the row's `width` values.
struct Partial {
  Floats<4> values = {};
  SoftmaxSum sum;

  __device__ static Partial load(const float* row, uint32_t column, uint32_t width) {
    const float4 x = *reinterpret_cast<const float4*>(row + column);
    return {{x.x, x.y, x.z, x.w}, *reinterpret_cast<const SoftmaxSum*>(row + width)};
  }

  __device__ void store_values(float* row, uint32_t column) const {
    const float* x = values.at;
    *reinterpret_cast<float4*>(row + column) = {x[0], x[1], x[2], x[3]};
  }

  __device__ void store(float* row, uint32_t column, uint32_t width) const {
    store_values(row, column);
    if (column == 0) *reinterpret_cast<SoftmaxSum*>(row + width) = sum;
  }

  __device__ void merge(const Partial& other) {
    const Blend blend = sum.merge(other.sum);
    JAXKV_UNROLL
    for (int i = 0; i < 4; ++i) values.at[i] = blend(values.at[i], other.values.at[i]);
  }

  __device__ void finish(const AttentionParams& a, uint32_t query_row, uint32_t column,
                         bool exists) const {
    const float sink = a.sink(query_row, exists), normalizer = sum.normalizer(sink);
    Floats<4> x;
    JAXKV_UNROLL
    for (int i = 0; i < 4; ++i) x.at[i] = normalize(values.at[i], normalizer);
    store_output(a, query_row, column, x);
    if (a.lse && column == 0) a.lse[query_row] = sum.lse(sink);
  }
};

}  // namespace jaxkv
