// Results over some of a sequence's tokens, and how they add up.
#pragma once

#include "attention/decode/softmax.h"
#include "attention/params.h"

namespace jaxkv {

// Four columns of a line's attention to some of its tokens, in units of 2**top.
struct Partial {
  float4 sums = {};
  float top = kLowest, total = 0;

  __device__ static Partial load(const float* line, uint32_t column, uint32_t width) {
    float2 tail = *reinterpret_cast<const float2*>(line + width);
    return {*reinterpret_cast<const float4*>(line + column), tail.x, tail.y};
  }

  __device__ void store(float* line, uint32_t column, uint32_t width) const {
    *reinterpret_cast<float4*>(line + column) = sums;
    if (column == 0) *reinterpret_cast<float2*>(line + width) = {top, total};
  }

  __device__ void join(const Partial& other) {
    float both = fmaxf(top, other.top);
    float x = fast_exp2(top - both), y = fast_exp2(other.top - both);
    sums = {sums.x * x + other.sums.x * y, sums.y * x + other.sums.y * y,
            sums.z * x + other.sums.z * y, sums.w * x + other.sums.w * y};
    total = total * x + other.total * y;
    top = both;
  }

  __device__ void finish(const Attention& a, uint64_t line, uint32_t column) const {
    float inverse = total == 0 ? 0 : __fdividef(1, total);
    auto pair = [&](float x, float y) {
      x *= inverse, y *= inverse;
      return a.type == Code::kF16 ? F16::encode(x, y) : BF16::encode(x, y);
    };
    write(a.output + (line * a.value.width + column) * 2,
          Word8{{pair(sums.x, sums.y), pair(sums.z, sums.w)}});
  }
};

}  // namespace jaxkv
