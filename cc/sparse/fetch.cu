// Copies a resolve's misses. Only the device knows how many there are, so each list gets a team of
// warps from all over the GPU, and each warp takes one token at a time until the list ends.
#include <algorithm>

#include "core/chunk.h"
#include "gpu/launch.h"
#include "sparse/handover.h"
#include "sparse/params.h"

namespace jaxkv {
namespace {

constexpr int kInFlight = 4;   // loads of one thread
constexpr int kMaxPieces = 4;  // K, V and their scales
constexpr uint32_t kWarps = 8, kAllWarps = 1024, kLeastTeam = 32;

// One pair of a region, with the grains of a word as words of their own.
struct Piece {
  Pair pair;
  Side<kRowDigits, kWordDigits + 1> source, target;
  int bytes;
};

struct Fetch {
  MissList lists;
  Indices source_layer, target_layer;
  uint32_t length;  // of a list
  Piece pieces[kMaxPieces];
};

template <class Word>
__device__ void copy_token(const Piece& piece, const char* source, char* target) {
  const uint32_t size = piece.source.word.size;
  for (uint32_t first = threadIdx.x; first < size; first += kInFlight * kWarp) {
    Word words[kInFlight];
#pragma unroll
    for (uint32_t k = 0, at = first; k < kInFlight; ++k, at += kWarp) {
      if (at < size) words[k] = read<Word>(source + piece.source.word(at));
    }
#pragma unroll
    for (uint32_t k = 0, at = first; k < kInFlight; ++k, at += kWarp) {
      if (at < size) write(target + piece.target.word(at), words[k]);
    }
  }
}

// The grid is lists by parts of a team by pieces.
__global__ void fetch_tokens(const __grid_constant__ Fetch f) {
  const Piece& piece = f.pieces[blockIdx.z];
  const uint32_t from_layer = f.source_layer.at(0, 0), to_layer = f.target_layer.at(0, 0);
  const uint32_t team = gridDim.y * blockDim.y;
  for (uint32_t miss = threadIdx.y * gridDim.y + blockIdx.y; miss < f.length; miss += team) {
    const auto [from, to] = f.lists.await(blockIdx.x * f.length + miss);
    if (from < 0) break;
    if (!(piece.source.holds(from_layer, from) & piece.target.holds(to_layer, to))) continue;
    const char* source = piece.pair.source + piece.source.offset(from_layer, from, 0);
    char* target = piece.pair.target + piece.target.offset(to_layer, to, 0);
    visit_word(piece.bytes, [&](auto word) { copy_token<decltype(word)>(piece, source, target); });
  }
  outlast_resolve();
}

Side<kRowDigits, kWordDigits + 1> by_grains(Strides strides, const Region& region) {
  if (region.grain < region.word) {
    strides.word.insert(strides.word.begin(), {region.word / region.grain, strides.grain_stride});
  }
  return Side<kRowDigits, kWordDigits + 1>(strides);
}

}  // namespace

void fetch(const Resolve& r, const Move& move, Stream stream) {
  Fetch f{{r.sources, r.targets}, move.source.layers, move.target.layers, r.columns()};
  uint32_t pieces = 0;
  for (const Region& region : move.regions) {
    for (Pair pair : region.pairs) {
      require(pieces < kMaxPieces, "a token has too many pieces");
      f.pieces[pieces++] = {pair, by_grains(region.source, region),
                            by_grains(region.target, region), region.grain};
    }
  }
  const uint32_t team = std::min(std::max(kAllWarps / r.rows, kLeastTeam), f.length);

  cudaFuncAttributes compiled;
  check(cudaFuncGetAttributes(&compiled, fetch_tokens));
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{dim3(r.rows, ceil_div(team, kWarps), pieces),
                            dim3(kWarp, kWarps),
                            0,
                            static_cast<cudaStream_t>(stream),
                            &early,
                            compiled.ptxVersion >= 90};
  check(cudaLaunchKernelEx(&config, fetch_tokens, f));
}

}  // namespace jaxkv
