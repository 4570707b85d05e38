// Addresses: a layout is digits and strides by the time a kernel sees it.
#pragma once

#include <cstdint>
#include <vector>

#include "core/portable.h"

namespace jaxkv {

// Division of a number below 2**31 by a precomputed multiplier.
struct Divisor {
  uint32_t value = 1, multiplier = 1, shift = 0;

  Divisor() = default;
  explicit Divisor(uint32_t d) : value(d), shift(ceil_log2(d)) {
    multiplier = (((uint64_t{1} << shift) - d) << 32) / d + 1;
  }
  JAXKV_INLINE friend uint32_t operator/(uint32_t n, const Divisor& d) {
    return (multiply_high(n, d.multiplier) + n) >> d.shift;
  }
  JAXKV_INLINE friend uint32_t operator%(uint32_t n, const Divisor& d) {
    return n - n / d * d.value;
  }
};

// One digit of an index: how many values it takes, and the bytes between two of them.
struct Digit {
  int64_t size = 1, stride = 0;
};

// The digits of an index, least significant first.
using Axis = std::vector<Digit>;

inline int64_t size_of(const Axis& axis) {
  int64_t size = 1;
  for (Digit digit : axis) size *= digit.size;
  return size;
}

// An axis of at most N digits, in the form that kernels evaluate. Each step includes the carry
// out of the digit below, so the quotients are independent and no remainder is needed.
template <int N>
struct Digits {
  int64_t step[N] = {};
  Divisor place[N > 1 ? N - 1 : 1];
  uint32_t size = 1;
  uint32_t rank = 0;

  Digits() = default;
  explicit Digits(const Axis& axis) : rank(axis.size()) {
    require(axis.size() <= N, "an axis has too many digits");
    int64_t carry = 0;
    for (uint32_t k = 0; k < rank; ++k) {
      if (k > 0) place[k - 1] = Divisor(size);
      step[k] = axis[k].stride - carry;
      carry = axis[k].size * axis[k].stride;
      size *= axis[k].size;
    }
  }

  // The byte offset of `index`, which must be below `size`.
  JAXKV_INLINE int64_t operator()(uint32_t index) const {
    int64_t offset = index * step[0];
    if constexpr (N > 1) offset += index / place[0] * step[1];
    JAXKV_UNROLL
    for (int k = 2; k < N; ++k) {
      if (k >= int(rank)) break;
      offset += index / place[k - 1] * step[k];
    }
    return offset;
  }
};

// One run-time integer for each row of a call, or one that all rows share. Values come back
// unsigned, so a single comparison refuses both the negative and the too large.
struct Indices {
  const int32_t* values = nullptr;
  uint32_t step = 0;

  JAXKV_INLINE uint32_t at(uint32_t row, uint32_t absent) const {
    return values ? values[row * step] : absent;
  }
};

// One strided region of a cache (K's codes, say, or V's scales) by layer, slot, head and column.
struct View {
  char* data = nullptr;
  int64_t layer_stride = 0, head_stride = 0;
  uint32_t layers = 1, heads = 1;
  Digits<3> slot;
  Digits<2> column;

  JAXKV_INLINE bool holds(uint32_t layer, uint32_t at) const {
    return layer < layers && at < slot.size;
  }
  // Of every row, and of every run of columns within one.
  int alignment() const {
    return jaxkv::alignment(data, layer_stride, head_stride, slot.step[0], slot.step[1],
                            slot.step[2], column.step[1]);
  }
  // Where the row starts; add `column(c)`.
  JAXKV_INLINE char* row(uint32_t layer, uint32_t at, uint32_t head) const {
    return data + layer * layer_stride + slot(at) + head * head_stride;
  }
};

}  // namespace jaxkv
