// What the prefill kernels are specialized for, and where their codes wait.
#pragma once

#include "attention/params.h"
#include "attention/tile.h"

namespace jaxkv {

constexpr uint32_t kLoaderWarps = 4;  // that fill a tile, each a quarter of its rows

// Stands for every code of 4 or 8 bits, which only the loader tells apart.
struct AnyByte {
  static constexpr int kBits = 8;
};

// Rows of type T, padded with zeros to these widths.
//
// One-byte keys become float16 exactly, and their scales multiply the logits. Values are scaled as
// they are loaded, into bfloat16, which has the range for any scale. FP4 keys are scaled as they
// are loaded too, which is exact in float16.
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
  visit<4, 16>(a.key.code, [&](auto code) {
    using T = std::conditional_t<decltype(code)::kBits <= 8, AnyByte, decltype(code)>;
    const uint32_t key = a.key.width, value = a.value.width;
    if (key <= 64 && value <= 64) return f(Shape<T, 64, 64>{});
    if (key <= 128 && value <= 128) return f(Shape<T, 128, 128>{});
    if (key <= 192 && value <= 128) return f(Shape<T, 192, 128>{});
    f(Shape<T, 256, 256>{});
  });
}

// A tile of K or of V in codes, as they lie in the cache. It is empty for other caches.
template <class C, bool = C::kQuantized>
struct Staging {};

template <class C>
struct alignas(128) Staging<C, true> {
  char codes[C::kKeys * C::kKeyWidth];
  float scales[C::kKeys];
  uint32_t live[4];
  bool done;  // there are no more tiles

  // FP4 fills half of `codes`. A token's scales start at this byte of it.
  __device__ static uint32_t group_scales(uint32_t token) { return sizeof codes / 2 + 16 * token; }
};

template <bool Second, class A, class B>
__device__ __forceinline__ auto& either(A& first, B& second) {
  if constexpr (Second) {
    return second;
  } else {
    return first;
  }
}

}  // namespace jaxkv
