// Moves of one region of 16-byte words on the device, such as a decode step's store. The grid's
// axes are rows, stretches of a row and pairs, so little arithmetic precedes the first load.
#include <algorithm>

#include "moves/kernels.h"

namespace jaxkv {
namespace {

constexpr int kPairs = 2;

template <int N>
struct ContiguousParams {
  uint32_t rows;
  bool fill;
  Selection source, target;
  Pair pair[kPairs];
  Side<N, N> from, to;
};

// With `Dense`, source row i is row i, so its load need not wait for any index.
template <int U, int N, bool Dense>
__global__ void contiguous_kernel(const __grid_constant__ ContiguousParams<N> m) {
  uint32_t row = blockIdx.x * blockDim.y + threadIdx.y;
  if (row >= m.rows) return;
  copy_words<Word16>(locate<U, Dense>(m, m.from, m.to, m.pair[blockIdx.z], row, true,
                                      blockIdx.y * U * blockDim.x + threadIdx.x, blockDim.x));
}

// For large moves in which each warp is within one row.
template <int U, int N>
__global__ void skipping_kernel(const __grid_constant__ ContiguousParams<N> m) {
  for_each_wanted(
      blockIdx.x * blockDim.y + threadIdx.y, gridDim.x * blockDim.y, m.rows,
      [&](uint32_t row) { return find_row<false>(m, m.from, m.to, row).wanted; },
      [&](uint32_t row) {
        copy_words<Word16>(locate<U, false>(m, m.from, m.to, m.pair[blockIdx.z], row, true,
                                            blockIdx.y * U * blockDim.x + threadIdx.x, blockDim.x));
      });
}

bool dense(const Move& move) {
  return !move.source.rows.values && !move.source.layers.values && !move.staged;
}

template <int U, int N>
void start(const Move& move, bool small, Stream stream) {
  const Region& r = move.regions[0];
  ContiguousParams<N> m{
      move.rows, move.fill, move.source, move.target, {r.pairs.front(), r.pairs.back()}};
  m.from = decltype(m.from)(r.source);
  m.to = decltype(m.to)(r.target);
  uint32_t lanes = lanes_for(r, U);
  // Large moves are a little faster in fewer blocks.
  dim3 threads(lanes, (small ? 1 : 2) * kMoveThreads / lanes);
  dim3 blocks(ceil_div(move.rows, threads.y), ceil_div(m.to.word.size, U * lanes), r.pairs.size());
  auto kernel = dense(move) ? contiguous_kernel<U, N, true> : contiguous_kernel<U, N, false>;
  if constexpr (U > 1) {
    if (can_skip(move, r, lanes)) {
      kernel = skipping_kernel<U, N>;
      const int64_t wanted = skipping_blocks(threads.x * threads.y, 16);
      blocks.x = std::min<int64_t>(blocks.x, ceil_div(wanted, blocks.y * blocks.z));
    }
  }
  launch(kernel, {blocks, threads}, stream, m);
}

}  // namespace

bool run_contiguous(const Move& move, bool small, Stream stream) {
  if (move.from_host || move.to_host || move.regions.size() != 1) return false;
  const Region& r = move.regions[0];
  size_t digits = std::max(
      {r.source.row.size(), r.source.word.size(), r.target.row.size(), r.target.word.size()});
  bool fits_grid = size_of(r.target.word) <= int64_t{UINT16_MAX} * kMoveThreads;
  if (r.grain != 16 || r.span != 1 || digits > (small ? 2 : 4) || r.pairs.size() > kPairs ||
      !fits_grid)
    return false;
  // A second word hides the wait for the source's index, which a store does not have. Clearing
  // has none either, but shares its arithmetic between two.
  bool one_word = small || (dense(move) && !move.fill);
  auto* chosen = digits > 2    ? start<2, 4>
                 : !one_word   ? start<2, 2>
                 : digits == 2 ? start<1, 2>
                               : start<1, 1>;
  chosen(move, small, stream);
  return true;
}

}  // namespace jaxkv
