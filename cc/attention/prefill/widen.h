// Turns staged codes into a tile for the tensor cores. Each of four warps takes a quarter.
#pragma once

#include "attention/prefill/tile.h"

namespace jaxkv {

template <class T, bool IsValue>
__device__ __forceinline__ Word16 operands_of(const uint32_t* codes, float scale) {
  Word16 x = widen_eight<T>(codes);
  JAXKV_UNROLL
  for (uint32_t& pair : x.words) {
    const Two two = F16::decode(pair);
    if (IsValue) pair = BF16::encode(two.a * scale, two.b * scale);
    if (!IsValue && T::kBits == 4) pair = fma_halves(pair, F16::encode(scale, scale), 0);
  }
  return x;
}

// V and FP4 are scaled here. K's other scales, and which keys are live, go to `info`.
template <class T, bool IsValue, class C, uint32_t Width>
__device__ __forceinline__ void widen_tile(const Staging<C>& staging, uint32_t warp,
                                           Swizzled<C::kKeys, Width>& tile, KeyInfo<C>& info) {
  constexpr uint32_t kTokens = C::kKeys / kLoaderWarps;
  constexpr uint32_t kLanes = Width % 128 == 0 ? 16 : 8, kWords = Width / 8 / kLanes;  // of a row
  constexpr uint32_t kRows = 8 * kLanes / kWarp;  // of a lane, in each batch of eight
  const uint32_t first = warp * kTokens + lane() / kLanes * kRows, word = lane() % kLanes;

  // Shared memory is slow to answer beside the tensor cores, so each batch is read a batch ahead.
  struct Batch {
    Chunk<T, 8> codes[kRows * kWords];
    uint32_t group_scales[kRows * kWords];
    Floats<kRows> scales;
  };
  auto load = [&](uint32_t row) {
    Batch batch;
    JAXKV_UNROLL
    for (uint32_t i = 0; i < kRows * kWords; ++i) {
      const uint32_t column = 8 * (word + i % kWords * kLanes);
      const uint32_t token = row + i / kWords;
      batch.codes[i] = Chunk<T, 8>::load(staging.codes + (token * Width + column) * T::kBits / 8);
      if (T::kBits == 4)
        batch.group_scales[i] =
            read<uint8_t>(staging.codes + staging.group_scales(token) + column / 16);
    }
    const auto* scales = reinterpret_cast<const char*>(staging.scales + row);
    batch.scales = IsValue ? Chunk<F32, kRows>::load(scales).decode() : Floats<kRows>{};
    return batch;
  };
  Batch next = load(first);
  const uint32_t token = warp * kTokens + lane() % kTokens;
  const float scale = staging.scales[token];
  const auto live = reinterpret_cast<const Word<kTokens / 8>*>(staging.live)[warp];
  JAXKV_UNROLL
  for (uint32_t done = 0; done < kTokens; done += 8) {
    const Batch batch = next;
    if (done + 8 < kTokens) next = load(first + done + 8);
    JAXKV_UNROLL
    for (uint32_t i = 0; i < kRows * kWords; ++i) {
      const float scale =
          T::kBits == 4 ? E4M3::decode(batch.group_scales[i]).a : batch.scales.at[i / kWords];
      tile.at(first + done + i / kWords, word + i % kWords * kLanes) =
          operands_of<T, IsValue>(batch.codes[i].words, scale);
    }
  }
  if (IsValue) return;
  if (lane() < kTokens) info.scales[info.place(token)] = scale;
  if (lane() == 0) reinterpret_cast<Word<kTokens / 8>*>(info.live)[warp] = live;
}

}  // namespace jaxkv
