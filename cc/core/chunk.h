// A chunk is a few consecutive values of a row, held in registers.
#pragma once

#include <type_traits>

#include "core/address.h"
#include "core/codec.h"

namespace jaxkv {

struct alignas(16) Word16 {
  uint32_t words[4];
};
struct alignas(8) Word8 {
  uint32_t words[2];
};

// The widest single access that N bytes allow.
template <int N>
using Word = std::conditional_t<
    (N >= 16), Word16,
    std::conditional_t<
        N == 8, Word8,
        std::conditional_t<N == 4, uint32_t, std::conditional_t<N == 2, uint16_t, uint8_t>>>>;

// Calls `f` with the word of that many bytes.
template <class F>
JAXKV_INLINE void visit_word(int bytes, F&& f) {
  if (bytes == 16) return f(Word<16>{});
  if (bytes == 8) return f(Word<8>{});
  if (bytes == 4) return f(Word<4>{});
  bytes == 2 ? f(Word<2>{}) : f(Word<1>{});
}

template <int V>
struct Floats {
  float at[V];

  JAXKV_INLINE Floats operator*(float factor) const {
    Floats product;
    JAXKV_UNROLL
    for (int i = 0; i < V; ++i) product.at[i] = at[i] * factor;
    return product;
  }

  // The largest magnitude among the finite values.
  JAXKV_INLINE float amax() const {
    float largest = 0;
    JAXKV_UNROLL
    for (int i = 0; i < V; ++i) largest = fmaxf(largest, fabsf(at[i]));
#ifdef __CUDA_ARCH__  // where fmaxf passes over signalling NaNs too
    if (to_bits(largest) < kInfinity) return largest;
#endif
    largest = 0;
    JAXKV_UNROLL
    for (int i = 0; i < V; ++i) {
      if (fabsf(at[i]) < from_bits(kInfinity)) largest = fmaxf(largest, fabsf(at[i]));
    }
    return largest;
  }
};

// V codes of type T. V is 1 or even.
template <class T, int V>
struct Chunk {
  static constexpr int kBytes = (V * T::kBits + 7) / 8;
  static constexpr int kColumnBytes = (T::kBits + 7) / 8;  // two 4-bit codes share a column
  using Access = Word<kBytes>;

  uint32_t words[(kBytes + 3) / 4] = {};

  JAXKV_INLINE static Chunk encode(const Floats<V>& x) {
    Chunk chunk;
    JAXKV_UNROLL
    for (int i = 0; i < V; ++i) {
      if constexpr (T::kBits == 32) {
        chunk.words[i] = x.at[i] != x.at[i] ? kNaN : to_bits(x.at[i]);
      } else if (i % 2 == 0) {
        uint32_t codes = T::encode(x.at[i], V > 1 ? x.at[(i + 1) % V] : 0);
        chunk.words[i * T::kBits / 32] |= codes << i * T::kBits % 32;
      }
    }
    return chunk;
  }

  JAXKV_INLINE Floats<V> decode() const {
    Floats<V> x;
    JAXKV_UNROLL
    for (int i = 0; i < V; ++i) {
      if constexpr (T::kBits == 32) {
        x.at[i] = from_bits(words[i]);
      } else if (i % 2 == 0) {
        Two two = T::decode(words[i * T::kBits / 32] >> i * T::kBits % 32);
        x.at[(i + 1) % V] = two.b;
        x.at[i] = two.a;
      }
    }
    return x;
  }

  // A cast. Values that keep their type keep their bits.
  template <class To>
  JAXKV_INLINE Chunk<To, V> as() const {
    if constexpr (std::is_same_v<T, To>) {
      return *this;
    } else {
      return Chunk<To, V>::encode(decode());
    }
  }

  // Contiguous bytes, aligned for `Access`.
  JAXKV_INLINE static Chunk load(const char* address) {
    Chunk chunk;
    JAXKV_UNROLL
    for (int b = 0; b < kBytes; b += sizeof(Access)) {
      Access word = read<Access>(address + b);
      memcpy(chunk.words + b / 4, &word, sizeof word);
    }
    return chunk;
  }

  JAXKV_INLINE void store(char* address) const {
    JAXKV_UNROLL
    for (int b = 0; b < kBytes; b += sizeof(Access)) {
      Access word;
      memcpy(&word, words + b / 4, sizeof word);
      write(address, word);
      address += sizeof word;
    }
  }

  // Columns `stride` bytes apart, at any alignment. `vectorizable` promises what `load` needs.
  JAXKV_INLINE static Chunk load(const char* address, int64_t stride, bool vectorizable) {
    if (vectorizable) return load(address);
    Chunk chunk;
    JAXKV_UNROLL
    for (int b = 0; b < kBytes; ++b) {
      uint32_t byte = read<uint8_t>(address + b / kColumnBytes * stride + b % kColumnBytes);
      chunk.words[b / 4] |= byte << b % 4 * 8;
    }
    return chunk;
  }

  JAXKV_INLINE void store(char* address, int64_t stride, bool vectorizable) const {
    if (vectorizable) return store(address);
    JAXKV_UNROLL
    for (int b = 0; b < kBytes; ++b) {
      uint8_t byte = words[b / 4] >> b % 4 * 8;
      write(address + b / kColumnBytes * stride + b % kColumnBytes, byte);
    }
  }
};

}  // namespace jaxkv
