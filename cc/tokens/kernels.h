// What the kernels that quantize and dequantize share.
#pragma once

#include "gpu/launch.h"
#include "tokens/params.h"

namespace jaxkv {

constexpr int kQuantizeThreads = 256;

// Numbers the pieces of a dense array `[rows, heads, width]`.
struct Pieces {
  Divisor per_head, heads;
  uint32_t count = 0;

  struct Place {
    uint32_t row, head, piece;
  };

  Pieces() = default;
  Pieces(uint32_t rows, const KvView& kv, uint32_t values)
      : per_head(ceil_div(kv.width, values)),
        heads(kv.codes.heads),
        count(rows * heads.value * per_head.value) {}

  __device__ Place operator[](uint32_t index) const {
    uint32_t head_row = index / per_head, row = head_row / heads;
    return {row, head_row - row * heads.value, index - head_row * per_head.value};
  }
};

// The largest of a value among `lanes` neighbours, a power of two.
__device__ __forceinline__ float group_max(float value, uint32_t lanes) {
  JAXKV_UNROLL
  for (int step = 1; step < kWarp && step < lanes; step *= 2) {
    value = fmaxf(value, __shfl_xor_sync(kWholeWarp, value, step));
  }
  return value;
}

// Faster kernels for the usual shapes. They decline the rest.
bool quantize_contiguous(const QuantizeParams& params, Stream stream);
bool dequantize_contiguous(const QuantizeParams& params, Stream stream);

}  // namespace jaxkv
