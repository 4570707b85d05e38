// Shares a round's work evenly among the thread blocks, whatever the counts.
//
// A tile is a few consecutive tokens of one sequence, which read their keys together. Every thread
// block lays the tiles' costs end to end, and takes its part of the sum. That is quicker than a
// kernel which does it once.
#pragma once

#include "gpu/warp.h"
#include "indexer/params.h"

namespace jaxkv::indexer {

struct Tile {
  uint32_t row, tokens;  // within the round
  uint32_t sequence;
  uint32_t count;  // the largest of its tokens'

  __device__ uint32_t units() const { return (count + kUnit - 1) / kUnit; }
  // Costs count the products of one token with one unit of keys. Loads take time as well.
  __device__ uint32_t unit_cost() const { return tokens + 2; }
  __device__ uint32_t query_cost() const { return 2 * tokens + 6; }
  __device__ uint32_t cost() const { return count ? query_cost() + units() * unit_cost() : 0; }

  // How many of its units start before that much of its cost is spent.
  __device__ uint32_t units_before(int32_t spent) const {
    return min(units(), (max(spent - int32_t(query_cost()), 0) + unit_cost() - 1) / unit_cost());
  }
};

// In shared memory. All threads make each call.
template <uint32_t TileTokens>
class Schedule {
 public:
  __device__ __forceinline__ void build(const SelectParams& s, Round round) {
    for (uint32_t row = threadIdx.x; row < round.tokens; row += blockDim.x) {
      const Token token = tokens_[row] = s.token(round.first + row);
      places_[row] =
          (round.first + row - max(s.start_of(token.sequence), round.first)) % TileTokens;
      if (blockIdx.x == 0) s.scored[row] = token.count;
    }
    __syncthreads();
    for (uint32_t row = threadIdx.x; row < round.tokens; row += blockDim.x) {
      costs_[row] = starts_tile(row) ? tile_at(row, round).cost() : 0;
    }
    __syncthreads();
  }

  // Calls `f(tile, first unit, end unit)` for this thread block's share.
  template <class F>
  __device__ __forceinline__ void for_each(Round round, F f) const {
    auto of_lane = [&](uint32_t row) {
      return row + lane() < round.tokens ? costs_[row + lane()] : 0;
    };
    uint32_t total = 0;
    for (uint32_t row = 0; row < round.tokens; row += kWarp) total += of_lane(row);
    const uint32_t share = (__reduce_add_sync(kWholeWarp, total) + gridDim.x - 1) / gridDim.x;

    int32_t begin = blockIdx.x * share;  // counted from the start of the tile at `row`
    for (uint32_t row = 0; row < round.tokens && begin + int32_t(share) > 0;) {
      const uint32_t cost = of_lane(row), end = inclusive_sum(cost);
      const uint32_t passed = __popc(__ballot_sync(kWholeWarp, int32_t(end) <= max(begin, 0)));
      if (passed > 0) {
        begin -= __shfl_sync(kWholeWarp, end, passed - 1);
        row += passed;
      }
      if (passed == kWarp) continue;
      Tile tile = tile_at(row, round);
      tile.tokens = uniform(tile.tokens), tile.count = uniform(tile.count);
      const uint32_t first = tile.units_before(begin), last = tile.units_before(begin + share);
      if (first < last) f(tile, first, last);
      begin -= tile.cost();
      row += tile.tokens;
    }
  }

 private:
  // A change of sequence alone starts a tile only where `starts` is out of order.
  __device__ bool starts_tile(uint32_t row) const {
    return row == 0 || places_[row] == 0 || tokens_[row].sequence != tokens_[row - 1].sequence;
  }

  __device__ Tile tile_at(uint32_t row, Round round) const {
    Tile tile{row, 0, tokens_[row].sequence, 0};
    do {
      tile.count = max(tile.count, tokens_[row + tile.tokens++].count);
    } while (row + tile.tokens < round.tokens && !starts_tile(row + tile.tokens));
    return tile;
  }

  Token tokens_[kRoundTokens];
  uint32_t costs_[kRoundTokens];  // of the tile that starts at a token, or 0
  uint8_t places_[kRoundTokens];  // within its tile
};

}  // namespace jaxkv::indexer
