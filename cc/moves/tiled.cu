// Any move. A thread block takes a tile: a few whole rows, or a stretch of a long one.
#include "moves/kernels.h"
#include "moves/scattered.h"

namespace jaxkv {
namespace {

// A region, or as many of its pairs as fit one launch, cut into tiles.
struct Tiling {
  Side<> source, target;
  Divisor lanes;      // threads that share a row
  Divisor stretches;  // tiles that share a row
  Divisor pairs;
  uint32_t spans;  // in a tile; a span is `1 << log_span` rows, interleaved word by word
  uint32_t first_tile;
  uint16_t log_span, first_pair, word, grain;
  bool skips;  // each warp is within one row, which it may pass over
};

// The parameters of one launch.
struct TiledParams {
  static constexpr uint32_t kTilings = 4, kPairs = 128;
  uint32_t rows;
  bool fill;
  Selection source, target;
  uint32_t tiles, tilings, pairs;
  Tiling tiling[kTilings];
  Pair pair[kPairs];
};
static_assert(sizeof(TiledParams) < 4096, "the size that every driver takes as parameters");

template <int U>
__device__ __forceinline__ void copy_grains(const Accesses<U>& r, Scattered from, Scattered to) {
  Word16 word[U] = {};
  bool line[U];
  JAXKV_UNROLL
  for (int u = 0; u < U; ++u) line[u] = from.load(r.reads[u] ? r.from[u] : nullptr, word[u]);
  JAXKV_UNROLL
  for (int u = 0; u < U; ++u) {
    if (line[u]) from.transpose(word[u]);
    to.store(r.writes[u] ? r.to[u] : nullptr, word[u]);
  }
}

// A read cannot pass earlier writes on the host link, so the warp reads back one of its last.
template <int U>
__device__ __forceinline__ void await_writes(const Accesses<U>& r) {
  const volatile char* last = nullptr;
  JAXKV_UNROLL
  for (int u = 0; u < U; ++u) last = r.writes[u] ? r.to[u] : last;
  if (__ballot_sync(kWholeWarp, last != nullptr) >> threadIdx.x % kWarp == 1) {
    __nanosleep(*last & 1);  // Any use of the value makes the thread wait for it.
  }
  __syncwarp();
}

// This thread's part of one of a launch's tiles.
template <int U>
struct Share {
  const Tiling* tiling;
  uint32_t pair, row, position;
  bool inside;

  __device__ Share(const TiledParams& params, uint32_t index) {
    uint32_t at = 0;
    while (at + 1 < params.tilings && params.tiling[at + 1].first_tile <= index) ++at;
    const Tiling& t = *(tiling = params.tiling + at);
    const uint32_t tile = index - t.first_tile, place = tile / t.pairs;
    const uint32_t k = threadIdx.x >> t.log_span, span = k / t.lanes;
    pair = t.first_pair + tile % t.pairs;
    row = ((place / t.stretches * t.spans + span - k) << t.log_span) + threadIdx.x;
    position = (place % t.stretches * U - span) * t.lanes.value + k;
    inside = span < t.spans && row < params.rows;
  }
};

template <int U>
__global__ void __launch_bounds__(kMoveThreads, 4)
    tiled_kernel(const __grid_constant__ TiledParams params, bool paced) {
  auto wanted = [&](uint32_t tile) {
    const Share<U> s(params, tile);
    const Tiling& t = *s.tiling;
    return !t.skips || (s.inside && find_row<false>(params, t.source, t.target, s.row).wanted);
  };
  auto move = [&](uint32_t tile) {
    const Share<U> s(params, tile);
    const Tiling& t = *s.tiling;
    Accesses<U> r = locate<U, false>(params, t.source, t.target, params.pair[s.pair],
                                     s.inside ? s.row : 0, s.inside, s.position, t.lanes.value);
    if (t.grain == t.word) {
      visit_word(t.word, [&](auto word) { copy_words<decltype(word)>(r); });
    } else {
      copy_grains(r, {t.source.grain_stride, t.grain}, {t.target.grain_stride, t.grain});
    }
    if (paced) await_writes(r);
  };
  if constexpr (U == 1) {
    move(blockIdx.x);
  } else {
    for_each_wanted(blockIdx.x, gridDim.x, params.tiles, wanted, move);
  }
}

// Adds that many of a region's pairs, from `first` on.
void add(TiledParams& params, const Move& move, const Region& region, size_t first, uint32_t pairs,
         uint32_t unroll) {
  uint32_t lanes = lanes_for(region, unroll);
  Tiling& t = params.tiling[params.tilings++];
  t.source = Side<>(region.source);
  t.target = Side<>(region.target);
  t.lanes = Divisor(lanes);
  t.stretches = Divisor(ceil_div(t.target.word.size, lanes * unroll));
  t.pairs = Divisor(pairs);
  t.spans = kMoveThreads / region.span / lanes;
  t.log_span = ceil_log2(region.span);
  t.first_pair = params.pairs;
  t.first_tile = params.tiles;
  t.word = region.word;
  t.grain = region.grain;
  t.skips = can_skip(move, region, lanes);
  int64_t tiles = ceil_div(params.rows, t.spans * region.span) * t.stretches.value;
  require(tiles <= (kMaxIndex - params.tiles) / pairs, "there are too many bytes to move");
  params.tiles += tiles * pairs;
  std::copy_n(region.pairs.begin() + first, pairs, params.pair + params.pairs);
  params.pairs += pairs;
}

}  // namespace

void run_tiled(const Move& move, int unroll, uint32_t max_blocks, bool paced, Stream stream) {
  TiledParams params{move.rows, move.fill, move.source, move.target};
  auto flush = [&] {
    uint32_t blocks = params.tiles;
    if (unroll > 1) {
      auto skips = [](const Tiling& t) { return t.skips; };
      const bool any = std::any_of(params.tiling, params.tiling + params.tilings, skips);
      blocks = std::min({blocks, max_blocks, any ? skipping_blocks(kMoveThreads, 4) : blocks});
    }
    launch(unroll == 1 ? tiled_kernel<1> : tiled_kernel<4>, {blocks, kMoveThreads}, stream, params,
           paced);
    params.tiles = params.tilings = params.pairs = 0;
  };
  for (const Region& region : move.regions) {
    for (size_t done = 0; done < region.pairs.size();) {
      if (params.tilings == TiledParams::kTilings || params.pairs == TiledParams::kPairs) flush();
      uint32_t pairs =
          std::min<size_t>(region.pairs.size() - done, TiledParams::kPairs - params.pairs);
      add(params, move, region, done, pairs, unroll);
      done += pairs;
    }
  }
  if (params.tilings) flush();
}

}  // namespace jaxkv
