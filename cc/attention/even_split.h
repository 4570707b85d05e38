// How decodes are divided. The host does not know the lengths, so every thread block works this out
// itself, which saves a launch.
//
// The sequences' tiles are laid end to end, and each split takes an equal share of them. So time
// follows the sum of the lengths, however uneven they are. Where it is no slower, each sequence
// gets the same number of splits instead, and no split has to start a second sequence.
#pragma once

#include "attention/schedule.h"

namespace jaxkv {

JAXKV_INLINE uint32_t rows_per_sequence(const AttentionParams& a) {
  return a.decode_tokens * a.query_heads();
}

// A split leaves at most two sequences unfinished: its first, and its last, which it opens.
__device__ inline uint32_t partial_index(const AttentionParams& a, uint32_t split, bool opens) {
  return (2 * split + opens) * rows_per_sequence(a);
}

__device__ inline float* partial_row(const AttentionParams& a, uint32_t split, bool opens,
                                     uint32_t row) {
  return a.decode_partials + uint64_t{partial_index(a, split, opens) + row} * a.partial_width();
}

__device__ __forceinline__ void finish_row(const AttentionParams& a, const Partial& result,
                                           const Sequence& s, uint32_t row, uint32_t column) {
  const bool exists = a.sinks && s.prefix + int32_t(row / a.query_heads()) >= 0;
  result.finish(a, s.first_token * a.query_heads() + row, column, exists);
}

// Whoever opens a sequence must have written its `split_ranges`.
void launch_merge_splits(const AttentionParams& params, uint32_t splits, Stream stream);

// The positions that any query token of a sequence sees.
struct Extent {
  uint32_t begin, end;
  bool served;  // by this kernel

  __device__ Extent(const AttentionParams& a, uint32_t b) {
    const uint32_t length = a.length(b);
    const uint32_t tokens = a.start_of(b + 1) - a.start_of(b);
    const uint32_t reach = max(int32_t(a.windows.at(b, a.window)), 0) + (tokens - 1);
    served = a.is_decode(tokens);
    end = min(length, a.capacity());
    begin = min(length - min(reach, length), end);
  }
};

// Some tiles of one sequence.
struct Segment {
  Sequence sequence;
  uint32_t begin, end;  // positions
  SplitRange splits;
};

template <int Tokens>
class EvenSplit {
 public:
  EvenSplit() = default;

  // This is one of `splits`, and attends to `round` tiles at a time.
  __device__ __forceinline__ EvenSplit(const AttentionParams& a, uint32_t split, uint32_t splits,
                                       uint32_t round)
      : split_(split), gap_(2 * round), stop_(a.batch), sequence_(0), start_(0) {
    uint32_t total = 0, longest = 0;
    for (uint32_t b = lane(); b < a.batch; b += kWarp) {
      total += cost(Extent(a, b));
      longest = max(longest, tiles(Extent(a, b)));
    }
    share_ = max((__reduce_add_sync(kWholeWarp, total) + splits - 1) / splits, round);

    uint32_t each = splits / a.batch;
    if (__reduce_max_sync(kWholeWarp, longest) > each * (share_ + gap_)) {
      skip_to_share(a);
    } else if ((sequence_ = split / each) < a.batch) {
      share_ = max((tiles(Extent(a, sequence_)) + each - 1) / each, round);
      start_ = sequence_ * each * share_;
      stop_ = sequence_ + 1;
    }
  }

  __device__ __forceinline__ bool next(const AttentionParams& a, Segment& segment) {
    uint32_t low = split_ * share_, high = low + share_;
    while (sequence_ < stop_ && start_ < high) {
      uint32_t sequence = sequence_++, start = start_;
      Extent extent = Extent(a, sequence);
      uint32_t count = tiles(extent);
      start_ += cost(extent);
      if (count == 0 || start + count <= low) continue;
      segment = {a.sequence(sequence),
                 extent.begin + (max(low, start) - start) * Tokens,
                 min(extent.begin + min(high - start, count) * Tokens, extent.end),
                 {start / share_, (start + count - 1) / share_}};
      return true;
    }
    return false;
  }

 private:
  // An empty sequence has a tile too, so that someone writes its zeros.
  __device__ static uint32_t tiles(Extent extent) {
    return extent.served ? max((extent.end - extent.begin + Tokens - 1) / Tokens, 1u) : 0;
  }
  __device__ uint32_t cost(Extent extent) const { return tiles(extent) + extent.served * gap_; }

  // Passes the sequences that end before this split's share, 32 at a time.
  __device__ __forceinline__ void skip_to_share(const AttentionParams& a) {
    for (uint32_t passed = kWarp; passed == kWarp && sequence_ < a.batch; sequence_ += passed) {
      uint32_t b = sequence_ + lane();
      uint32_t end = inclusive_sum(b < a.batch ? cost(Extent(a, b)) : 0);
      bool behind = start_ + end <= split_ * share_;
      passed = __popc(__ballot_sync(kWholeWarp, behind));
      start_ += __reduce_max_sync(kWholeWarp, behind ? end : 0);
    }
  }

  uint32_t split_;
  uint32_t gap_;  // what starting on another sequence costs, in tiles
  uint32_t stop_, share_, sequence_, start_;
};

}  // namespace jaxkv
