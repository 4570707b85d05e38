// Who attends to what. The host does not know the lengths, so every warp works this out itself.
//
// The sequences' tiles are laid end to end, and each worker takes an equal share of that line. So
// time follows the sum of the lengths, however uneven they are. Where it is no slower, each
// sequence gets the same number of workers instead, and no worker has to start twice.
#pragma once

#include "attention/decode/tile.h"
#include "attention/params.h"

namespace jaxkv {

// Some tiles of one sequence.
struct Segment {
  uint32_t sequence, begin, end;  // positions
  int32_t length;
  Workers holders;
};

template <int Tokens>
class Schedule {
 public:
  // A worker attends to `round` tiles at a time.
  __device__ __forceinline__ Schedule(const Attention& a, uint32_t worker, uint32_t round)
      : a(a), worker_(worker), gap_(2 * round), stop_(a.batch) {
    uint32_t total = 0, longest = 0;
    for (uint32_t b = lane(); b < a.batch; b += kWarp) {
      total += tiles(a.extent(b)) + gap_;
      longest = max(longest, tiles(a.extent(b)));
    }
    share_ = max((__reduce_add_sync(kWholeWarp, total) + a.workers - 1) / a.workers, round);

    uint32_t each = a.workers / a.batch;
    if (__reduce_max_sync(kWholeWarp, longest) > each * (share_ + gap_)) {
      skip_to_share();
    } else if ((sequence_ = worker / each) < a.batch) {
      share_ = max((tiles(a.extent(sequence_)) + each - 1) / each, round);
      start_ = sequence_ * each * share_;
      stop_ = sequence_ + 1;
    }
  }

  __device__ __forceinline__ bool next(Segment& segment) {
    uint32_t low = worker_ * share_, high = low + share_;
    while (sequence_ < stop_ && start_ < high) {
      uint32_t sequence = sequence_++, start = start_;
      Extent extent = a.extent(sequence);
      uint32_t count = tiles(extent);
      start_ += count + gap_;
      if (start + count <= low) continue;
      segment = {sequence,
                 extent.begin + (max(low, start) - start) * Tokens,
                 min(extent.begin + min(high - start, count) * Tokens, extent.end),
                 extent.length,
                 {start / share_, (start + count - 1) / share_}};
      return true;
    }
    return false;
  }

 private:
  // An empty sequence has a tile too, so that someone writes its zeros.
  __device__ static uint32_t tiles(Extent extent) {
    return max((extent.end - extent.begin + Tokens - 1) / Tokens, 1u);
  }

  // Passes the sequences that end before the worker's share, 32 at a time.
  __device__ __forceinline__ void skip_to_share() {
    for (uint32_t passed = kWarp; passed == kWarp && sequence_ < a.batch; sequence_ += passed) {
      uint32_t b = sequence_ + lane(), end = b < a.batch ? tiles(a.extent(b)) + gap_ : 0;
      for (int d = 1; d < kWarp; d *= 2) {
        uint32_t before = __shfl_up_sync(kWholeWarp, end, d);
        if (lane() >= d) end += before;
      }
      bool behind = start_ + end <= worker_ * share_;
      passed = __popc(__ballot_sync(kWholeWarp, behind));
      start_ += __reduce_max_sync(kWholeWarp, behind ? end : 0);
    }
  }

  const Attention& a;
  const uint32_t worker_;
  const uint32_t gap_;  // what starting on another sequence costs, in tiles
  uint32_t stop_, share_, sequence_ = 0, start_ = 0;
};

}  // namespace jaxkv
