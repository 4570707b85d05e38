// Brings codes and queries to the 16-bit type that the tensor cores multiply.
#pragma once

#include "gpu/ptx.h"

namespace jaxkv {

// Four one-byte codes, exactly, as pairs of float16: 0 1 and 2 3, or if `Crossed`, 0 2 and 1 3.
template <class T, bool Crossed>
__device__ __forceinline__ void widen(uint32_t codes, uint32_t& first, uint32_t& second) {
  static_assert(std::is_same_v<T, E4M3> || std::is_same_v<T, E5M2> || std::is_same_v<T, I8>);
#ifdef JAXKV_HARDWARE_FP8
  if constexpr (std::is_same_v<T, E4M3>) {
    return e4m3_to_halves(Crossed ? __byte_perm(codes, 0, 0x3120) : codes, first, second);
  }
#endif
  auto pair = [&](int a, int b) {
    if constexpr (std::is_same_v<T, I8>) {  // 0x6400 + n is 1024 + n; 0xE480 is -1152
      uint32_t biased = __byte_perm(codes ^ 0x80808080, 0x64, 0x4040 | b << 8 | a);
      return fma_halves(biased, 0x3C003C00, 0xE480E480);
    }
    uint32_t high = __byte_perm(codes, 0, 0x0404 | b << 12 | a << 4);
    if constexpr (std::is_same_v<T, E5M2>) return high;
    uint32_t magnitude = high >> 1 & 0x3F803F80, nan = (magnitude + 0x00800080) & 0x40004000;
    return fma_halves((high & 0x80008000) | magnitude | nan, 0x5C005C00, 0);  // times 256
  };
  first = pair(0, Crossed ? 2 : 1);
  second = pair(Crossed ? 1 : 2, 3);
}

// What `widen_nibbles` divides by. Even times an e4m3 scale, the results are exact in float16.
constexpr float kNibbleUnit = 0x1p14f;

// Eight FP4 codes as pairs of float16: i and i + 4. Each code's bits only move to their places.
__device__ __forceinline__ Word16 widen_nibbles(uint32_t codes) {
  const uint32_t even = codes & 0x0F0F0F0F, odd = codes & 0xF0F0F0F0;
  Word16 x{{even << 12 | even << 9, odd << 8 | odd << 5, even << 4 | even << 1, odd | odd >> 3}};
  for (uint32_t& pair : x.words) pair &= 0x8E008E00;
  return x;
}

// Turns pairs of neighbours into pairs of i and i + 4, or back.
template <bool Back>
__device__ __forceinline__ Word16 cross(Word16 x) {
  Word16 y;
  JAXKV_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int first = Back ? i % 2 * 2 : i / 2, second = first + (Back ? 1 : 2);
    const bool high = Back ? i / 2 : i % 2;
    y.words[i] = __byte_perm(x.words[first], x.words[second], high ? 0x7632 : 0x5410);
  }
  return y;
}

// Eight codes of either size, exactly and in order, as float16.
template <class T>
__device__ __forceinline__ Word16 widen_eight(const uint32_t* codes) {
  Word16 x;
  if constexpr (T::kBits == 4) {
    x = cross<true>(widen_nibbles(codes[0]));
    for (uint32_t& pair : x.words) pair = fma_halves(pair, 0x74007400, 0);  // times `kNibbleUnit`
  } else {
    widen<T, false>(codes[0], x.words[0], x.words[1]);
    widen<T, false>(codes[1], x.words[2], x.words[3]);
  }
  return x;
}

// A bfloat16 query row that is bound for float16 is divided by this power of two, which brings its
// largest magnitude between 1 and 2. The logits are multiplied by it again.
struct QueryRange {
  float amax = 0;

  __device__ __forceinline__ void include(uint32_t pair) {
    const Two two = BF16::decode(pair);
    amax = fmaxf(amax, fmaxf(fabsf(two.a), fabsf(two.b)));
  }

  // Four neighbouring lanes hold a row.
  __device__ __forceinline__ float divisor() {
    for (int d = 1; d < 4; d *= 2) amax = fmaxf(amax, __shfl_xor_sync(kWholeWarp, amax, d));
    return from_bits(min(max(to_bits(amax) >> 23, 1u), 253u) << 23);
  }
};

// A pair of the query's values, divided by a power of two of either sign.
template <class Operand>
__device__ __forceinline__ uint32_t to_operand(Code type, uint32_t pair, float divisor) {
  const float inverse = from_bits(2 * to_bits(1) - to_bits(divisor));
  const Two two = type == Code::kF16 ? F16::decode(pair) : BF16::decode(pair);
  return Operand::encode(two.a * inverse, two.b * inverse);
}

// The logarithm of the weight that a row's largest logit gets when it sets the unit. With float16
// weights it is high in their range, so that those of many faint keys do not round to 0.
template <class Operand>
constexpr float kTopWeight = std::is_same_v<Operand, F16> ? 8 : 0;
// Later weights may be 2**kSlack times as large, so that few tiles change the unit.
constexpr float kSlack = 6;

}  // namespace jaxkv
