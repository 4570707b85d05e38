// What the move kernels share. A thread finds one row's addresses, and moves U of its words.
#pragma once

#include <algorithm>

#include "core/chunk.h"
#include "gpu/launch.h"
#include "moves/params.h"

namespace jaxkv {

constexpr int kMoveThreads = 256;

// Threads of a block that share a row. They cover whole 128-byte lines where the row has any, and
// whole squares of scattered words.
inline uint32_t lanes_for(const Region& region, uint32_t unroll) {
  int64_t words = size_of(region.target.word);
  int64_t line = std::max(std::min(128 / region.word, kWarp), region.word / region.grain);
  int64_t lanes = ceil_div(words, unroll * line) * line;
  return std::min<int64_t>({lanes, words, kMoveThreads / region.span});
}

template <int U>
struct Accesses {
  const char* from[U];
  char* to[U];
  bool reads[U], writes[U];
};

// For every `step`th word of `row` from `position` on. `m` has a `Move`'s selections and `fill`.
template <int U, bool Dense, class M, class S>
__device__ __forceinline__ Accesses<U> locate(const M& m, const S& source, const S& target,
                                              Pair pair, uint32_t row, bool inside,
                                              uint32_t position, uint32_t step) {
  uint32_t from = Dense ? row : m.source.rows.at(row, row);
  uint32_t from_layer = Dense ? 0 : m.source.layers.at(row, 0);
  uint32_t to = m.target.rows.at(row, row), to_layer = m.target.layers.at(row, 0);
  bool found = inside & source.holds(from_layer, from);
  bool wanted = inside & target.holds(to_layer, to) & (found | m.fill);
  const char* source_row = pair.source + source.offset(from_layer, from, 0);
  char* target_row = pair.target + target.offset(to_layer, to, 0);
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
// In a `paced` move, each warp waits for the link before it writes more.
void run_tiled(const Move& move, int unroll, uint32_t max_blocks, bool paced, Stream stream);

}  // namespace jaxkv
