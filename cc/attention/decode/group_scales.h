// NVFP4's scales, one e4m3 for each 16 values, on their way to the lanes that hold those values.
#pragma once

#include "attention/operands.h"

namespace jaxkv {

// Lane i has those of token i of 32.
template <int Width>
struct GroupScales {
  // Pairs of float16, for each 8 tokens and each 32 columns.
  using Pairs = uint32_t[4][Width / 32];

  uint32_t words[Width / 64] = {};

  // Whole words are not waited for here.
  __device__ __forceinline__ void load(const char* row, uint32_t width) {
    const uint32_t count = width / 16;
    if (alignment(row, count) >= 4) {
      JAXKV_UNROLL
      for (uint32_t i = 0; i < Width / 64; ++i) {
        if (4 * i < count) words[i] = __ldg(reinterpret_cast<const uint32_t*>(row) + i);
      }
    } else {
      JAXKV_UNROLL
      for (uint32_t i = 0; i < Width / 16; ++i) {
        if (i < count) words[i / 4] |= uint32_t{read<uint8_t>(row + i)} << i % 4 * 8;
      }
    }
  }

  // Of 8 tokens by 32 columns, lane 4 * g + t has K's token g from column 8 * t on, or V's tokens
  // 2 * t and 2 * t + 1 from column 4 * g on.
  template <bool IsValue>
  __device__ __forceinline__ void spread(Pairs& pairs) const {
    const uint32_t g = lane() / 4, t = lane() % 4;
    JAXKV_UNROLL
    for (int i = 0; i < Width / 64; ++i) {
      uint32_t word = words[i];
      if (IsValue) {  // The even lane takes both tokens' even groups, and the odd lane the others.
        word = __byte_perm(word, __shfl_xor_sync(kWholeWarp, word, 1), t % 2 ? 0x3715 : 0x6240);
      }
      JAXKV_UNROLL
      for (int j = 0; j < 4; ++j) {
        uint32_t own = __shfl_sync(kWholeWarp, word, 8 * j + (IsValue ? 2 * t + g / 4 : g));
        if (!IsValue) own = __byte_perm(own, 0, t / 2 ? 0x3311 : 0x2200);
        widen<E4M3, false>(own, pairs[j][2 * i], pairs[j][2 * i + 1]);
      }
    }
  }
};

}  // namespace jaxkv
