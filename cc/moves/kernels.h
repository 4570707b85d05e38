// What the move kernels share. A thread finds one row's addresses, and moves U of its words.
#pragma once

#include <algorithm>

#include "core/chunk.h"
#include "gpu/launch.h"
#include "moves/params.h"

namespace jaxkv {

constexpr int kMoveThreads = 256;
constexpr uint32_t kMaxBlocks = 1 << 25;  // so that 32 strides of the grid do not overflow

// Threads of a block that share a row. They cover whole 128-byte lines where the row has any, and
// whole squares of scattered words.
inline uint32_t lanes_for(const Region& region, uint32_t unroll) {
  int64_t words = size_of(region.target.word);
  int64_t line = std::max(std::min(128 / region.word, kWarp), region.word / region.grain);
  int64_t lanes = ceil_div(words, unroll * line) * line;
  return std::min<int64_t>({lanes, words, kMoveThreads / region.span});
}

// Whether a move can pass over padding a warp at a time. A load must write its padding.
inline bool can_skip(const Move& move, const Region& region, uint32_t lanes) {
  return region.span == 1 && lanes % kWarp == 0 &&
         (move.target.rows.values || (move.source.rows.values && !move.fill));
}

// The thread blocks for a move that skips. A GPU starts too few a microsecond for padding to have
// its own, so each takes several tiles. With more `waves` of them, they end closer
// together.
inline uint32_t skipping_blocks(uint32_t threads, uint32_t waves) {
  return waves * multiprocessors() * (attribute(cudaDevAttrMaxThreadsPerMultiProcessor) / threads);
}

// Calls `f` with those of `first`, `first + step` and so on, below `end`, that are `wanted`. The
// warp must agree on all of these. Its lanes try 32 at once.
template <class Wanted, class F>
__device__ __forceinline__ void for_each_wanted(uint32_t first, uint32_t step, uint32_t end,
                                                Wanted wanted, F f) {
  for (; first < end; first += kWarp * step) {
    const uint32_t mine = first + lane() * step;
    for (uint32_t rest = __ballot_sync(kWholeWarp, mine < end && wanted(mine)); rest;
         rest &= rest - 1) {
      f(first + (__ffs(rest) - 1) * step);
    }
  }
}

// Where a row of the call lies on each side. `m` has a `Move`'s selections and `fill`.
struct RowPair {
  uint32_t from, from_layer, to, to_layer;
  bool found, wanted;  // it has a source; it is written
};

template <bool Dense, class M, class S>
__device__ __forceinline__ RowPair find_row(const M& m, const S& source, const S& target,
                                            uint32_t row) {
  RowPair r{Dense ? row : m.source.rows.at(row, row), Dense ? 0 : m.source.layers.at(row, 0),
            m.target.rows.at(row, row), m.target.layers.at(row, 0)};
  r.found = source.holds(r.from_layer, r.from);
  r.wanted = target.holds(r.to_layer, r.to) & (r.found | m.fill);
  return r;
}

template <int U>
struct Accesses {
  const char* from[U];
  char* to[U];
  bool reads[U], writes[U];
};

// For every `step`th word of `row` from `position` on.
template <int U, bool Dense, class M, class S>
__device__ __forceinline__ Accesses<U> locate(const M& m, const S& source, const S& target,
                                              Pair pair, uint32_t row, bool inside,
                                              uint32_t position, uint32_t step) {
  const RowPair at = find_row<Dense>(m, source, target, row);
  const bool found = inside & at.found, wanted = inside & at.wanted;
  const char* source_row = pair.source + source.offset(at.from_layer, at.from, 0);
  char* target_row = pair.target + target.offset(at.to_layer, at.to, 0);
  Accesses<U> r;
  JAXKV_UNROLL
  for (int u = 0; u < U; ++u, position += step) {
    bool exists = position < target.word.size;
    r.from[u] = source_row + source.word(position);
    r.to[u] = target_row + target.word(position);
    r.reads[u] = exists & found & (Dense || wanted);
    r.writes[u] = exists & wanted;
  }
  return r;
}

template <class W, int U>
__device__ __forceinline__ void copy_words(const Accesses<U>& r) {
  W word[U] = {};
  JAXKV_UNROLL
  for (int u = 0; u < U; ++u) {
    if (r.reads[u]) word[u] = read<W>(r.from[u]);
  }
  JAXKV_UNROLL
  for (int u = 0; u < U; ++u) {
    if (r.writes[u]) write(r.to[u], word[u]);
  }
}

// A `small` move ends soonest with one word for each thread. This one declines what it cannot do.
bool run_contiguous(const Move& move, bool small, Stream stream);
// `max_blocks` binds a move with an `unroll` of 4, and is at most `kMaxBlocks`. In a `paced` move,
// each warp waits for the link before it writes more.
void run_tiled(const Move& move, int unroll, uint32_t max_blocks, bool paced, Stream stream);

}  // namespace jaxkv
