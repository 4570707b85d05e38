// Ends a scheduled call: merges each split row from left to right, and clears the rows of padding.
// A warp takes one row at a time, and a lane four of its columns.
#include "attention/schedule.h"

namespace jaxkv {
namespace {

constexpr uint32_t kWarps = 9;  // odd, so that rows a power of two apart spread over all warps
constexpr uint32_t kInFlight = 8;

__global__ void __launch_bounds__(kWarps* kWarp)
    merge_kernel(const __grid_constant__ AttentionParams a) {
  await_previous_kernel();
  const ScheduleHeader header = *Schedule(a).header;
  const uint32_t warp = threadIdx.x / kWarp * gridDim.x + blockIdx.x, warps = gridDim.x * kWarps;
  const uint32_t stride = a.partial_width(), width = stride - 4;

  for (uint32_t at = warp; at < header.partial_rows; at += warps) {
    const float* first = a.partials + uint64_t{at} * stride;
    const PartialTail tail = *reinterpret_cast<const PartialTail*>(first + width);
    for (uint32_t column = 4 * lane(); tail.splits && column < width; column += 4 * kWarp) {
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
  const uint32_t rows = greatest(a.partial_rows, a.starts ? a.num_tokens * a.query_heads() : 0);
  const uint32_t blocks = least<uint32_t>(ceil_div(rows, kWarps), 2 * multiprocessors());
  if (blocks) launch_early(merge_kernel, {blocks | 1, kWarps * kWarp}, stream, a);
}

}  // namespace jaxkv
