// How a tile of queries, keys or values lies in shared memory.
#pragma once

#include "attention/operands.h"

namespace jaxkv {

// Rows of 16-bit values, in panels of 64 columns. Within a panel, each row permutes its eight
// 16-byte words differently. This is the 128-byte swizzle of `wgmma`, and it also spares `ldmatrix`
// any bank conflict.
template <uint32_t Rows, uint32_t Width>
struct alignas(1024) Swizzled {
  static constexpr uint32_t kRows = Rows, kWidth = Width, kPanelBytes = Rows * 128;
  char bytes[Rows * Width * 2];

  __device__ static uint32_t offset(uint32_t row, uint32_t word) {
    return word / 8 * kPanelBytes + row * 128 + ((word ^ row) & 7) * 16;
  }
  __device__ Word16& at(uint32_t row, uint32_t word) {
    return *reinterpret_cast<Word16*>(bytes + offset(row, word));
  }
  __device__ uint32_t address(uint32_t row, uint32_t word) const {
    return shared_address(bytes) + offset(row, word);
  }
};

// What the softmax needs to know of a tile's keys.
template <class C>
struct alignas(16) KeyInfo {
  uint32_t live[4];  // a bit for each key that was read
  // In the order of `place`, so that a lane finds four of its columns in one word.
  float scales[C::kQuantized ? C::kKeys : 4];

  __device__ static uint32_t place(uint32_t key) {
    return key / 16 * 16 + key / 2 % 4 * 4 + key / 8 % 2 * 2 + key % 2;
  }
};

}  // namespace jaxkv
