// Ends a scheduled call: merges each split row from left to right, and clears the rows of padding.
// A warp takes 128 columns of one row at a time, and a lane four of them.
#include "attention/schedule.h"

namespace jaxkv {
namespace {

constexpr uint32_t kWarps = 9;  // odd, so that rows a power of two apart spread over all warps
constexpr uint32_t kInFlight = 8;

__global__ void __launch_bounds__(kWarps* kWarp)
    merge_kernel(const __grid_constant__ AttentionParams a, Divisor chunks) {
  await_previous_kernel();
  const ScheduleHeader header = *Schedule(a).header;
  const uint32_t warp = threadIdx.x / kWarp * gridDim.x + blockIdx.x, warps = gridDim.x * kWarps;
  const uint32_t stride = a.partial_width(), width = a.partial_tail();

  for (uint32_t at = warp; at < header.partial_rows * chunks.value; at += warps) {
    const float* first = a.partials + uint64_t{at / chunks} * stride;
    const PartialTail tail = *reinterpret_cast<const PartialTail*>(first + width);
    const uint32_t column = 4 * (at % chunks * kWarp + lane());
    if (tail.splits && column < width) {
      Partial all;
      for (uint32_t split = 0; split < tail.splits; split += kInFlight) {
        Partial some[kInFlight];
        JAXKV_UNROLL
        for (uint32_t i = 0; i < kInFlight; ++i) {
          if (split + i >= tail.splits) break;
          some[i] = Partial::load(first + uint64_t{split + i} * stride, column, width);
        }
        JAXKV_UNROLL
        for (const Partial& one : some) all.merge(one);
      }
      all.finish(a, tail.query_row, column, tail.exists);
    }
  }

  const uint32_t rows = a.num_tokens * a.query_heads();
  for (uint32_t row = header.first_padding + warp; row < rows; row += warps) {
    for (uint32_t column = 4 * lane(); column < width; column += 4 * kWarp) {
      Partial().finish(a, row, column, false);
    }
  }
}

}  // namespace

void launch_merge(const AttentionParams& a, Stream stream) {
  const uint32_t rows = a.num_tokens * a.query_heads(), chunks = ceil_div(a.value.width, 4 * kWarp);
  const int64_t warps = greatest<int64_t>(int64_t{a.partial_rows} * chunks, a.starts ? rows : 0);
  const uint32_t blocks =
      least<int64_t>(ceil_div(warps, kWarps), (chunks > 1 ? 3 : 2) * multiprocessors());
  if (blocks) launch_early(merge_kernel, {blocks | 1, kWarps * kWarp}, stream, a, Divisor(chunks));
}

}  // namespace jaxkv
