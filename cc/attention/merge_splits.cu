// Ends a call that even_split.h has divided: merges the sequences that several splits share.
#include "attention/even_split.h"

namespace jaxkv {
namespace {

// The most warps that merge one row, and the splits that each of them reads at once.
constexpr int kMergeWarps = 16, kAtOnce = 4;

// A thread block for 128 columns of `blockDim.z` rows. A row's warps take turns at the splits.
__global__ void __launch_bounds__(kMergeWarps* kWarp)
    merge_splits(const __grid_constant__ AttentionParams a, Divisor rows) {
  __shared__ alignas(16) float shared[kMergeWarps][4 * kWarp + 4];
  const uint32_t index = blockIdx.x * blockDim.z + threadIdx.z, turn = threadIdx.y;
  const uint32_t warps = blockDim.y, column = 4 * (blockIdx.y * kWarp + lane());
  const uint32_t row = index % rows;
  const Sequence sequence = a.sequence(min(index / rows, a.batch - 1));
  const bool served = index / rows < a.batch && a.is_decode(sequence.tokens) &&
                      row < sequence.tokens * a.query_heads();
  let_next_kernel_start();
  await_previous_kernel();
  const Schedule schedule(a);
  const SplitRange splits = served && (!a.starts || schedule.header->has_decodes)
                                ? schedule.split_ranges[sequence.index]
                                : SplitRange{};
  const bool wanted = splits.first != splits.last && column < a.value.width;

  Partial all;
  for (uint32_t s = splits.first + turn; wanted && s <= splits.last;) {
    Partial some[kAtOnce];
    JAXKV_UNROLL
    for (int i = 0; i < kAtOnce; ++i, s += warps) {
      if (s > splits.last) continue;
      some[i] = Partial::load(partial_row(a, s, s == splits.first, row), column, a.value.width);
    }
    JAXKV_UNROLL
    for (const Partial& one : some) all.merge(one);
  }
  auto* partials = shared + threadIdx.z * warps;
  if (wanted && turn > 0) all.store(partials[turn], 4 * lane(), 4 * kWarp);
  __syncthreads();
  if (!wanted || turn > 0) return;
  for (uint32_t w = 1; w < warps; ++w) all.merge(Partial::load(partials[w], 4 * lane(), 4 * kWarp));
  finish_row(a, all, sequence, row, column);
}

}  // namespace

void launch_merge_splits(const AttentionParams& a, uint32_t splits, Stream stream) {
  const uint32_t warps = least<int64_t>(ceil_div(splits, int64_t{kAtOnce} * a.batch), kMergeWarps);
  const uint32_t rows = greatest(kMergeWarps / 2 / warps, 1u);
  const dim3 blocks(ceil_div(a.batch * rows_per_sequence(a), rows),
                    ceil_div(a.value.width, 4 * kWarp));
  launch_early(merge_splits, {blocks, {kWarp, warps, rows}}, stream, a,
               Divisor(rows_per_sequence(a)));
}

}  // namespace jaxkv
