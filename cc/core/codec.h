// Number types: exact conversions between float32 and each stored code.
//
// Each type converts two values at a time, as the hardware does, with the first in the low bits.
// The software paths give the hardware's bytes.
#pragma once

#include <cmath>

#include "core/portable.h"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
#define JAXKV_HARDWARE_FP8
#endif

namespace jaxkv {

struct Two {
  float a, b;
};

JAXKV_INLINE uint32_t to_bits(float x) { return bit_cast<uint32_t>(x); }
JAXKV_INLINE float from_bits(uint32_t bits) { return bit_cast<float>(bits); }

constexpr uint32_t kInfinity = 0x7F800000, kNaN = 0x7FFFFFFF;

// A sign, E exponent bits and M mantissa bits.
template <int E, int M>
struct Minifloat {
  static constexpr int kBits = 1 + E + M;
  static constexpr int kBias = (1 << (E - 1)) - 1;

  // Nearest, ties to even, with magnitudes capped at `limit`.
  JAXKV_INLINE static uint32_t round(float x, float limit, uint32_t nan) {
    constexpr uint32_t lowest = (128 - kBias) << 23;
    float magnitude = fminf(fabsf(x), limit);
    uint32_t exponent = to_bits(fmaxf(magnitude, from_bits(lowest))) & kInfinity;
    // The last place of `anchor` is one step of this binade, so the addition does the rounding.
    uint32_t anchor = exponent + ((23 - M) << 23);
    uint32_t steps = to_bits(magnitude + from_bits(anchor)) - anchor;
    uint32_t code = steps + ((exponent - lowest) >> (23 - M));
    return x != x ? nan : code | (to_bits(x) >> 31 << (E + M));
  }

  // Magnitudes above the code `largest` are NaN, but for the code `infinity`.
  JAXKV_INLINE static float widen(uint32_t code, uint32_t largest, uint32_t infinity) {
    uint32_t magnitude = code & ((1 << (E + M)) - 1), sign = code >> (E + M) << 31;
    if (magnitude > largest) return from_bits(magnitude == infinity ? sign | kInfinity : kNaN);
    return from_bits(sign | magnitude << (23 - M)) * from_bits((254 - kBias) << 23);
  }
};

struct F32 {
  static constexpr const char* kName = "float32";
  static constexpr int kBits = 32;
};

struct BF16 {
  static constexpr const char* kName = "bfloat16";
  static constexpr int kBits = 16;

  JAXKV_INLINE static uint32_t encode(float a, float b) {
#ifdef __CUDA_ARCH__
    uint32_t codes;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(codes) : "f"(b), "f"(a));
    return codes;
#else
    auto one = [](float x) -> uint32_t {
      return x != x ? 0x7FFF : (to_bits(x) + 0x7FFF + (to_bits(x) >> 16 & 1)) >> 16;
    };
    return one(a) | one(b) << 16;
#endif
  }
  JAXKV_INLINE static Two decode(uint32_t codes) {
    return {from_bits(codes << 16), from_bits(codes & 0xFFFF0000)};
  }
};

struct F16 : Minifloat<5, 10> {
  static constexpr const char* kName = "float16";

  JAXKV_INLINE static uint32_t encode(float a, float b) {
#ifdef __CUDA_ARCH__
    uint32_t codes;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(codes) : "f"(b), "f"(a));
    return codes;
#else
    return round(a, 65536, 0x7FFF) | round(b, 65536, 0x7FFF) << 16;  // 65536 is infinity's code
#endif
  }
  JAXKV_INLINE static Two decode(uint32_t codes) {
#ifdef __CUDA_ARCH__
    Two two;
    asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
        : "=f"(two.a), "=f"(two.b)
        : "r"(codes));
    return two;
#else
    return {widen(codes & 0xFFFF, 0x7BFF, 0x7C00), widen(codes >> 16, 0x7BFF, 0x7C00)};
#endif
  }
};

struct E4M3 : Minifloat<4, 3> {
  static constexpr const char* kName = "float8_e4m3fn";

  JAXKV_INLINE static uint32_t encode(float a, float b) {
#ifdef JAXKV_HARDWARE_FP8
    uint16_t codes;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(b), "f"(a));
    return codes;
#else
    return round(a, 448, 0x7F) | round(b, 448, 0x7F) << 8;
#endif
  }
  JAXKV_INLINE static Two decode(uint32_t codes) {
#ifdef JAXKV_HARDWARE_FP8
    uint32_t halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(uint16_t(codes)));
    return F16::decode(halves);
#else
    return {widen(codes & 0xFF, 0x7E, 0), widen(codes >> 8 & 0xFF, 0x7E, 0)};
#endif
  }
};

struct E5M2 : Minifloat<5, 2> {
  static constexpr const char* kName = "float8_e5m2";

  JAXKV_INLINE static uint32_t encode(float a, float b) {
#ifdef JAXKV_HARDWARE_FP8
    uint16_t codes;
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(b), "f"(a));
    return codes;
#else
    return round(a, 57344, 0x7F) | round(b, 57344, 0x7F) << 8;
#endif
  }
  JAXKV_INLINE static Two decode(uint32_t codes) {  // the high byte of a float16
    return F16::decode((codes & 0xFF) << 8 | (codes & 0xFF00) << 16);
  }
};

struct I8 {
  static constexpr const char* kName = "int8";
  static constexpr int kBits = 8;

  JAXKV_INLINE static uint32_t round(float x) {
#ifdef __CUDA_ARCH__
    uint32_t code;
    asm("{.reg .f32 x; max.NaN.f32 x, %1, -127.0; cvt.rni.sat.s8.f32 %0, x;}"
        : "=r"(code)
        : "f"(x));
    return code & 0xFF;
#else
    float clamped = x != x ? 0 : fminf(fmaxf(x, -127), 127);
    return to_bits(clamped + 0x1.8p23f) & 0xFF;  // the sum's last place is 1
#endif
  }
  JAXKV_INLINE static uint32_t encode(float a, float b) { return round(a) | round(b) << 8; }
  JAXKV_INLINE static Two decode(uint32_t codes) {
    return {float(int8_t(codes)), float(int8_t(codes >> 8))};
  }
};

struct E2M1 : Minifloat<2, 1> {
  static constexpr const char* kName = "float4_e2m1fn";

  // The code of a magnitude m is the least of 2m, m + 2, m / 2 + 4 and 7, rounded.
  JAXKV_INLINE static uint32_t round(float x) {
    constexpr float kUnit = 0x1p23f;  // a sum with it has a last place of 1
#ifdef __CUDA_ARCH__
    float eighth = __saturatef(fabsf(x) / 8);
#else
    float eighth = x != x ? 0 : fminf(fabsf(x) / 8, 1);
#endif
    float low = fminf(eighth * 16 + kUnit, eighth * 8 + (kUnit + 2));
    float code = fminf(low, fminf(eighth * 4 + (kUnit + 4), kUnit + 7));
    return (to_bits(code) & 7) | (x == x ? to_bits(x) >> 28 & 8 : 0);
  }
  JAXKV_INLINE static uint32_t encode(float a, float b) { return round(a) | round(b) << 4; }
  JAXKV_INLINE static Two decode(uint32_t codes) {
    return {widen(codes & 15, 7, 0), widen(codes >> 4 & 15, 7, 0)};
  }
};

enum class Code { kF32, kBF16, kF16, kE4M3, kE5M2, kI8, kE2M1 };

// Calls `f` with the type that a code names, if its bits are within the bounds. This is the one
// switch over codes, so the compiler reports a new one here.
JAXKV_EITHER_SIDE
template <int MinBits = 4, int MaxBits = 32, class F>
JAXKV_INLINE void visit(Code code, F&& f) {
#define JAXKV_CASE(T)                                                 \
  case Code::k##T:                                                    \
    if constexpr (MinBits <= T::kBits && T::kBits <= MaxBits) f(T{}); \
    break
  switch (code) {
    JAXKV_CASE(F32);
    JAXKV_CASE(BF16);
    JAXKV_CASE(F16);
    JAXKV_CASE(E4M3);
    JAXKV_CASE(E5M2);
    JAXKV_CASE(I8);
    JAXKV_CASE(E2M1);
  }
#undef JAXKV_CASE
}

JAXKV_INLINE int bits_of(Code code) {
  int bits = 0;
  visit(code, [&](auto type) { bits = type.kBits; });
  return bits;
}

// As NumPy spells it; null past the last code.
inline const char* name_of(Code code) {
  const char* name = nullptr;
  visit(code, [&](auto type) { name = type.kName; });
  return name;
}

}  // namespace jaxkv
