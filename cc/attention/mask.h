// Which keys a query token sees: the causal rule, the window and the tree mask, for every back end.
#pragma once

#include "attention/params.h"

namespace jaxkv {

JAXKV_INLINE uint32_t low_bits(int32_t count) {
  return (uint64_t{1} << least(greatest(count, 0), 32)) - 1;
}

JAXKV_INLINE bool has_tree(const AttentionParams& a, const Sequence& s) {
  return a.masks && s.tokens <= a.mask_width;
}

class Visible {
 public:
  uint32_t begin, end;  // no position outside these is seen

  JAXKV_INLINE Visible(const AttentionParams& a, const Sequence& s, uint32_t token)
      : prefix_(s.prefix) {
    const uint32_t causal_end = greatest(s.prefix + int32_t(token) + 1, 0);
    uint32_t before = causal_end, window = s.window;  // it sees `window` positions before `before`
    end = least(causal_end, s.end);
    if (has_tree(a, s) && causal_end > 0) {
      tree_ = a.masks + uint64_t{s.first_token + token} * kMaskWords;
      end = s.end;
      before = spend_on_tree(s, window);
    }
    begin = least(before - least(window, before), end);
  }

  // A bit for each of 32 positions from `first` on.
  JAXKV_INLINE uint32_t bits(uint32_t first) const {
    const uint32_t range = low_bits(end - first) & ~low_bits(begin - first);
    if (!tree_) return range;
    const int32_t column = first - prefix_;
    return range & (uint64_t{word((column >> 5) + 1)} << 32 | word(column >> 5)) >> (column & 31);
  }

 private:
  // The prefix lies in words before the first, and is all admitted.
  JAXKV_INLINE uint32_t word(int32_t at) const {
    return at < 0 ? ~0u : at < int32_t(kMaskWords) ? tree_[at] : 0;
  }

  // Counts the admitted query tokens against `window`, newest first. Returns the position at which
  // it ran out, or else the prefix's end.
  JAXKV_INLINE uint32_t spend_on_tree(const Sequence& s, uint32_t& window) const {
    JAXKV_NO_UNROLL
    for (int32_t at = kMaskWords - 1; at >= 0; --at) {
      uint32_t admitted = tree_[at] & low_bits(s.tokens - 32 * at);
      if (s.prefix < 0) admitted &= ~low_bits(-s.prefix - 32 * at);
      if (const uint32_t count = count_bits(admitted); count <= window) {
        window -= count;
        continue;
      }
      int32_t column = 32;
      JAXKV_NO_UNROLL
      while (window > 0) window -= admitted >> --column & 1;
      return uint32_t(s.prefix) + 32 * at + column;
    }
    return greatest(s.prefix, 0);
  }

  int32_t prefix_;
  const uint32_t* tree_ = nullptr;
};

// The first position that any query token of the sequence sees. Nothing before it may be read.
JAXKV_INLINE uint32_t first_visible(const AttentionParams& a, const Sequence& s) {
  if (s.window >= s.prefix + s.tokens) return 0;
  uint32_t begin = s.end;
  JAXKV_NO_UNROLL
  for (uint32_t token = 0; token < (has_tree(a, s) ? s.tokens : 1); ++token) {
    begin = least(begin, Visible(a, s, token).begin);
  }
  return begin;
}

}  // namespace jaxkv
