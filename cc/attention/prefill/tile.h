// What the prefill kernels are specialized for, and how their tiles lie in shared memory.
#pragma once

#include "attention/operands.h"
#include "attention/params.h"

namespace jaxkv {

// Stands for every one-byte code, which only the loader tells apart.
struct AnyByte {
  static constexpr int kBits = 8;
};

// Rows of type T, padded with zeros to these widths.
//
// One-byte keys become float16 exactly, and their scales multiply the logits. Values are scaled as
// they are loaded, into bfloat16, which has the range for any scale.
template <class T, uint32_t KeyWidth, uint32_t ValueWidth>
struct Shape {
  static constexpr bool kQuantized = T::kBits == 8;
  static constexpr uint32_t kKeyWidth = KeyWidth, kValueWidth = ValueWidth;
  template <bool IsValue>
  static constexpr uint32_t kWidthOf = IsValue ? ValueWidth : KeyWidth;
  using Key = std::conditional_t<kQuantized, F16, T>;
  using Value = std::conditional_t<kQuantized, BF16, T>;
};

// Calls `f` with the smallest shape that holds the cache's rows.
template <class F>
void visit_shape(const AttentionParams& a, F f) {
  visit<8, 16>(a.key.code, [&](auto code) {
    using T = std::conditional_t<decltype(code)::kBits == 8, AnyByte, decltype(code)>;
    const uint32_t key = a.key.width, value = a.value.width;
    if (key <= 64 && value <= 64) return f(Shape<T, 64, 64>{});
    if (key <= 128 && value <= 128) return f(Shape<T, 128, 128>{});
    if (key <= 192 && value <= 128) return f(Shape<T, 192, 128>{});
    f(Shape<T, 256, 256>{});
  });
}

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

constexpr uint32_t kLoaderWarps = 4;

// A tile of K or of V in one-byte codes, as they lie in the cache. It is empty for other caches.
template <class C, bool = C::kQuantized>
struct Staging {};

template <class C>
struct alignas(128) Staging<C, true> {
  char codes[C::kKeys * C::kKeyWidth];
  float scales[C::kKeys];
  uint32_t live[4];
  bool done;  // there are no more tiles
};

template <bool Second, class A, class B>
__device__ __forceinline__ auto& either(A& first, B& second) {
  if constexpr (Second) {
    return second;
  } else {
    return first;
  }
}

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
