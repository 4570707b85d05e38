// A 16-byte word whose grains of 1, 2 or 4 bytes lie `stride` apart, as in a transposed layout.
//
// Where the words of 16 / grain neighbouring lanes form a square, each lane accesses one whole
// line of it and the lanes exchange grains. Every lane of the warp must make these calls.
#pragma once

#include "core/chunk.h"
#include "gpu/launch.h"

namespace jaxkv {

struct Scattered {
  int64_t stride;
  int grain;

  // 16 aligned bytes to access in place of the word's grains: the word itself, or this lane's
  // line if the whole warp holds squares. Otherwise null.
  __device__ char* line(const char* address) const {
    uint32_t place = stride == grain ? 0 : threadIdx.x * grain % 16;
    auto corner = reinterpret_cast<uintptr_t>(address) - place;
    if (stride == grain) return corner % 16 == 0 ? reinterpret_cast<char*>(corner) : nullptr;
    bool square = __shfl_sync(kWholeWarp, corner, 0, 16 >> grain / 2) == corner;
    if (!__all_sync(kWholeWarp, square && address && (corner | stride) % 16 == 0)) return nullptr;
    return reinterpret_cast<char*>(corner + (place >> grain / 2) * stride);
  }

  // Turns lines into words, or words into lines.
  __device__ void transpose(Word16& word) const {
    uint32_t* w = word.words;
    uint32_t place = threadIdx.x * grain;
    auto across = [&](uint32_t value, int bytes) {
      return __shfl_xor_sync(kWholeWarp, value, bytes >> grain / 2);
    };
    auto trade = [&](uint32_t& low, uint32_t& high, int bytes) {
      uint32_t got = across(place & bytes ? low : high, bytes);
      low = place & bytes ? got : low;
      high = place & bytes ? high : got;
    };
    trade(w[0], w[2], 8);
    trade(w[1], w[3], 8);
    trade(w[0], w[1], 4);
    trade(w[2], w[3], 4);
    for (uint32_t& x : word.words) {
      if (grain <= 2) x = __byte_perm(x, across(x, 2), place & 2 ? 0x3276 : 0x5410);
      if (grain == 1) x = __byte_perm(x, across(x, 1), place & 1 ? 0x3715 : 0x6240);
    }
  }

  // Returns whether `word` is a line, which still needs `transpose`. Null reads nothing.
  __device__ bool load(const char* address, Word16& word) const {
    const char* whole = line(address);
    if (whole) {
      word = read<Word16>(whole);
    } else if (address) {
      by_grain([&](auto type, int at) {
        uint32_t value = read<decltype(type)>(address + at / sizeof type * stride);
        word.words[at / 4] |= value << at % 4 * 8;
      });
    }
    return whole && stride != grain;
  }

  __device__ void store(char* address, Word16 word) const {
    if (char* whole = line(address)) {
      if (stride != grain) transpose(word);
      write(whole, word);
    } else if (address) {
      by_grain([&](auto type, int at) {
        type = word.words[at / 4] >> at % 4 * 8;
        write(address + at / sizeof type * stride, type);
      });
    }
  }

 private:
  // Calls `f` with the grain's type and each grain's byte in the word.
  template <class F>
  __device__ void by_grain(F&& f) const {
    auto each = [&](auto type) {
      JAXKV_UNROLL
      for (int at = 0; at < 16; at += sizeof type) f(type, at);
    };
    grain == 4 ? each(uint32_t{}) : grain == 2 ? each(uint16_t{}) : each(uint8_t{});
  }
};

}  // namespace jaxkv
