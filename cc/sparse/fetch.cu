// Copies a resolve's misses. Only the device knows how many there are, so each list gets warps from
// all over the GPU, and each warp takes one token at a time until the list ends.
#include <algorithm>

#include "core/chunk.h"
#include "gpu/launch.h"
#include "sparse/handover.h"
#include "sparse/params.h"

namespace jaxkv {
namespace {

constexpr int kInFlight = 4;    // loads of one thread
constexpr int kMaxRegions = 4;  // K, V and their scales
constexpr uint32_t kWarps = 8, kAllWarps = 1024, kMinWarpsPerList = 32;

// One pair of a region, with the grains of a word as words of their own.
struct TokenRegion {
  Pair pair;
  Side<> source, target;
  int bytes;
};

struct Fetch {
  MissList lists;
  Indices source_layer, target_layer;
  uint32_t length;  // of a list
  TokenRegion regions[kMaxRegions];
};

template <class Word>
__device__ void copy_token(const TokenRegion& region, const char* source, char* target) {
  const uint32_t size = region.source.word.size;
  for (uint32_t first = threadIdx.x; first < size; first += kInFlight * kWarp) {
    Word words[kInFlight];
#pragma unroll
    for (uint32_t k = 0, at = first; k < kInFlight; ++k, at += kWarp) {
      if (at < size) words[k] = read<Word>(source + region.source.word(at));
    }
#pragma unroll
    for (uint32_t k = 0, at = first; k < kInFlight; ++k, at += kWarp) {
      if (at < size) write(target + region.target.word(at), words[k]);
    }
  }
}

// The grid's axes are lists, the thread blocks that share a list, and regions.
__global__ void fetch_tokens(const __grid_constant__ Fetch f) {
  const TokenRegion& region = f.regions[blockIdx.z];
  const uint32_t from_layer = f.source_layer.at(0, 0), to_layer = f.target_layer.at(0, 0);
  const uint32_t warps_per_list = gridDim.y * blockDim.y;
  for (uint32_t miss = threadIdx.y * gridDim.y + blockIdx.y; miss < f.length;
       miss += warps_per_list) {
    const auto [from, to] = f.lists.await(blockIdx.x * f.length + miss);
    if (from < 0) break;
    if (!(region.source.holds(from_layer, from) & region.target.holds(to_layer, to))) continue;
    const char* source = region.pair.source + region.source.offset(from_layer, from, 0);
    char* target = region.pair.target + region.target.offset(to_layer, to, 0);
    visit_word(region.bytes,
               [&](auto word) { copy_token<decltype(word)>(region, source, target); });
  }
  outlast_resolve();
}

}  // namespace

void fetch(const Resolve& r, const Move& move, Stream stream) {
  Fetch f{{r.sources, r.targets}, move.source.layers, move.target.layers, r.columns()};
  uint32_t regions = 0;
  for (const Region& planned : move.regions) {
    const Region region = planned.in_words_of(planned.grain);
    for (Pair pair : region.pairs) {
      require(regions < kMaxRegions, "a token has too many regions");
      f.regions[regions++] = {pair, Side<>(region.source), Side<>(region.target), region.word};
    }
  }
  const uint32_t warps_per_list =
      std::min(std::max(kAllWarps / r.rows, kMinWarpsPerList), f.length);

  const dim3 blocks(r.rows, ceil_div(warps_per_list, kWarps), regions);
  launch_early(fetch_tokens, {blocks, {kWarp, kWarps}}, stream, f);
}

}  // namespace jaxkv
