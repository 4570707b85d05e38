// Scores in float32 without tensor cores, for any type, width, alignment and number of heads.
//
// A thread takes one key of one token. 8 KiB of shared memory hold 16 heads by 128 columns of that
// token's query at a time.
#include "gpu/launch.h"
#include "gpu/ptx.h"
#include "indexer/floats.h"
#include "indexer/kernels.h"

namespace jaxkv::indexer {
namespace {

constexpr uint32_t kThreads = 256, kTileHeads = 16, kTileColumns = 128;

struct SharedStorage {
  alignas(16) float query[kTileHeads][kTileColumns];
};

// Adds the tile's share to the key's products with the heads from `head` on.
__device__ __forceinline__ void multiply_tile(const SelectParams& s, uint32_t n, uint32_t layer,
                                              uint32_t slot, uint32_t head, uint32_t column,
                                              float (&products)[kTileHeads]) {
  auto& query = shared_storage<SharedStorage>().query;
  const uint32_t columns = min(kTileColumns, s.keys.width - column);
  __syncthreads();
  JAXKV_NO_UNROLL
  for (uint32_t i = threadIdx.x; i < kTileHeads * kTileColumns; i += kThreads) {
    const uint32_t h = i / kTileColumns, c = i % kTileColumns;
    query[h][c] = head + h < s.heads && c < columns ? load_query(s, n, head + h, column + c) : 0;
  }
  __syncthreads();
  JAXKV_NO_UNROLL
  for (uint32_t c = 0; slot != kNoSlot && c < columns; c += kRun) {
    const Floats<kRun> key = load_run(s.keys, layer, slot, 0, column + c);
    JAXKV_UNROLL
    for (uint32_t i = 0; i < kTileHeads * kRun; ++i) {
      products[i / kRun] += query[i / kRun][c + i % kRun] * key.at[i % kRun];
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    generic_kernel(const __grid_constant__ SelectParams s, Round round) {
  const uint32_t row = blockIdx.y, n = round.first + row;
  const auto [b, count] = s.token(n);
  if (blockIdx.x == 0 && threadIdx.x == 0) s.scored[row] = count;
  for (uint32_t first = blockIdx.x * kThreads; first < count; first += gridDim.x * kThreads) {
    const uint32_t position = first + threadIdx.x;
    const uint32_t slot = position < count ? s.slot_in(s.block_at(b, position), position) : kNoSlot;
    float sum = slot == kNoSlot ? from_bits(kNaN) : 0;
    for (uint32_t head = 0; head < s.heads; head += kTileHeads) {
      float products[kTileHeads] = {};
      for (uint32_t column = 0; column < s.keys.width; column += kTileColumns) {
        multiply_tile(s, n, s.layers.at(b, 0), slot, head, column, products);
      }
      JAXKV_UNROLL
      for (uint32_t h = 0; h < kTileHeads; ++h) {
        if (head + h >= s.heads) break;
        sum += s.weights[uint64_t{n} * s.heads + head + h] * relu(products[h]);
      }
    }
    if (position < count) s.scores[row * s.score_width() + position] = sum;
  }
}

}  // namespace

void score_generic(const SelectParams& s, Round round, Stream stream) {
  const uint32_t splits =
      least(ceil_div(s.capacity(), kThreads), ceil_div(32 * multiprocessors(), round.tokens));
  launch(generic_kernel, {{splits, round.tokens}, kThreads, sizeof(SharedStorage)}, stream, s,
         round);
}

}  // namespace jaxkv::indexer
