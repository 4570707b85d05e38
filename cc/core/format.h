// Formats: how a row of values becomes codes and scales, and back.
#pragma once

#include "core/chunk.h"

namespace jaxkv {

enum class Scale { kNone, kFloat, kExponent, kE4M3 };

// As NumPy spells it; null past the last type.
inline const char* name_of(Scale scale) {
  switch (scale) {
    case Scale::kNone:
      return "None";
    case Scale::kFloat:
      return "float32";
    case Scale::kExponent:
      return "float8_e8m0fnu";
    case Scale::kE4M3:
      return E4M3::kName;
  }
  return nullptr;
}

inline int bytes_of(Scale scale) {
  switch (scale) {
    case Scale::kFloat:
      return 4;
    case Scale::kExponent:
    case Scale::kE4M3:
      return 1;
    case Scale::kNone:
      break;
  }
  return 0;
}

JAXKV_INLINE float from_exponent(uint32_t byte) {
  return from_bits(byte == 0 ? 1 << 22 : byte == 255 ? kNaN : byte << 23);
}

// `1 / scale` for an e4m3 scale, as the sum of two positive terms. `fma(x, high, x * low)` is then
// so near `x / scale` that it meets or passes a midpoint of two e2m1 codes just when that does: a
// midpoint times the scale has at most seven bits. Zeros, infinities and NaNs stay what they are.
struct Reciprocal {
  float high, low;

  // `high` has at most `bits` significant bits.
  JAXKV_INLINE Reciprocal(float scale, float inverse, int bits = 24)
      : high(from_bits((to_bits(inverse) - 1) & (~0u << (24 - bits)))),
        low(fmaf(-scale, high, 1) * inverse) {}
};

// How a store works out a group's scale.
struct Recipe {
  float floor, qmax;
  bool power_of_two;
  bool e4m3;  // scales are rounded to that type, and the codes are e2m1

  JAXKV_INLINE float scale_for(float amax) const {
    float least = fmaxf(amax, floor);
    if (!power_of_two) {
      const float exact = least / qmax;
      return e4m3 ? E4M3::decode(E4M3::encode(exact, 0)).a : exact;
    }
    // The rounded quotient is at most 2**k just when `least` is at most qmax * 2**k.
    return from_bits((to_bits(least) - to_bits(qmax) + 0x7FFFFF + to_bits(1)) & kInfinity);
  }

  // `1 / scale`, for what `scale_for` gives.
  JAXKV_INLINE float inverse_of(float scale) const {
    return power_of_two ? from_bits(2 * to_bits(1) - to_bits(scale)) : 1 / scale;
  }

  // The codes of `x`. Values are divided by an e4m3 scale, and multiplied by any other's inverse.
  template <class T, int V>
  JAXKV_INLINE Chunk<T, V> encode(Floats<V> x, float scale, float inverse) const {
    if (T::kBits != 4 || !e4m3) return Chunk<T, V>::encode(x * inverse);
    const Reciprocal r(scale, inverse);
    JAXKV_UNROLL
    for (int i = 0; i < V; ++i) x.at[i] = fmaf(x.at[i], r.high, x.at[i] * r.low);
    return Chunk<T, V>::encode(x);
  }
};

// K or V of a cache: where its bytes lie and what they mean.
struct KvView {
  View codes;
  View scales;  // one column for each group; a static or per-block scale repeats by stride 0
  Code code;
  Scale scale;
  bool computed;      // a store works out the scales, where it would otherwise read them
  bool vectorizable;  // chunks of codes, and scales, are contiguous and aligned
  uint32_t width;     // values in a row
  uint32_t coded;     // those before this one are codes; the rest are bfloat16
  uint32_t tail;      // the byte of the row at which the rest start
  Divisor group;      // values that share a scale
  Recipe recipe;

  // Whether a row is more than whole bytes of codes with at most one float32 scale.
  JAXKV_INLINE bool is_packed() const {
    return code == Code::kE2M1 || scale == Scale::kExponent || coded < width || group.value < width;
  }

  JAXKV_INLINE float load_scale(uint32_t layer, uint32_t slot, uint32_t head, uint32_t g) const {
    if (scale == Scale::kNone || g >= scales.column.size) return 1;
    const char* address = scales.row(layer, slot, head) + g * scales.column.step[0];
    if (scale == Scale::kFloat)
      return from_bits(Chunk<F32, 1>::load(address, 0, vectorizable).words[0]);
    const uint32_t byte = read<uint8_t>(address);
    return scale == Scale::kE4M3 ? E4M3::decode(byte).a : from_exponent(byte);
  }

  JAXKV_INLINE void store_scale(uint32_t layer, uint32_t slot, uint32_t head, uint32_t g,
                                float value) const {
    if (g >= scales.column.size) return;
    char* address = scales.row(layer, slot, head) + g * scales.column.step[0];
    if (scale == Scale::kFloat)
      return Chunk<F32, 1>{{to_bits(value)}}.store(address, 0, vectorizable);
    write<uint8_t>(address, scale == Scale::kE4M3 ? E4M3::encode(value, 0) : to_bits(value) >> 23);
  }

  // The chunk of codes that starts at value `at` of a row.
  template <class T, int V>
  JAXKV_INLINE Chunk<T, V> load_codes(const char* row, uint32_t at) const {
    const char* address = row + codes.column(T::kBits == 4 ? at / 2 : at);
    return Chunk<T, V>::load(address, codes.column.step[0], vectorizable);
  }

  template <class T, int V>
  JAXKV_INLINE void store_codes(char* row, uint32_t at, const Chunk<T, V>& chunk) const {
    chunk.store(row + codes.column(T::kBits == 4 ? at / 2 : at), codes.column.step[0],
                vectorizable);
  }

  // Stores `values` from value `at` of a row on. T is the type that `code` names.
  template <class T, class In, int V>
  JAXKV_INLINE void quantize(char* row, uint32_t at, const Chunk<In, V>& values, float scale,
                             float inverse) const {
    if (at < coded) {
      store_codes(row, at, recipe.encode<T>(values.decode(), scale, inverse));
    } else {
      values.template as<BF16>().store(row + tail + (at - coded) * 2, 2, vectorizable);
    }
  }

  template <class T, class Out, int V>
  JAXKV_INLINE Chunk<Out, V> dequantize(const char* row, uint32_t at, float factor) const {
    if (at < coded) return Chunk<Out, V>::encode(load_codes<T, V>(row, at).decode() * factor);
    return Chunk<BF16, V>::load(row + tail + (at - coded) * 2, 2, vectorizable).template as<Out>();
  }

  // Encodes a chunk again for a scale that has grown by `1 / factor`.
  template <class T, int V>
  JAXKV_INLINE void shrink(char* row, uint32_t at, float factor) const {
    store_codes(row, at, Chunk<T, V>::encode(load_codes<T, V>(row, at).decode() * factor));
  }
};

// What a per-block store does to one block and head, given the scale that is there and the
// largest magnitude among the tokens that it writes. A scale grows by powers of two, so that the
// codes that stay are not rounded again at each store.
struct BlockScale {
  float value;
  float shrink = 1;  // the factor for the codes that stay

  JAXKV_INLINE BlockScale(const KvView& kv, float old, float amax) {
    const float needed = kv.recipe.scale_for(amax);
    const bool valid = old > 0 && old < from_bits(kInfinity);
    value = valid ? old : needed;
    if (value >= needed) return;
    int from, to;
    const bool once_more = frexpf(old, &from) < frexpf(needed, &to);
    const int doublings = to - from + once_more;
    value = ldexpf(old, doublings);
    // Every finite code is already 0 at 2**-126, and an infinite one must not meet a factor of 0.
    shrink = from_bits((doublings < 126 ? 127 - doublings : 1) << 23);
  }

  JAXKV_INLINE bool grew() const { return shrink < 1; }
};

}  // namespace jaxkv
