// Attention for a few query tokens in each sequence, where memory sets the time and a launch
// counts.
//
// A tile is 16 or 32 keys of one head by 8 or 16 rows, and each of a thread block's four warps runs
// its own, in at most 16 KiB of shared memory. One kernel attends to even splits of the batch's
// keys, and one merges their results. Every sum has a fixed order, so equal calls give equal bytes.
#include <algorithm>

#include "attention/decode/mainloop.h"
#include "attention/kernels.h"
#include "gpu/launch.h"

namespace jaxkv {
namespace {

// Two thread blocks of four warps on each multiprocessor keep enough bytes in flight.
constexpr int kWarps = 4, kResident = 2;

// Beside a prefill kernel, thread blocks start at uneven times. Splits that are this many times
// smaller even that out.
constexpr uint32_t kFiner = 4;
// With more thread blocks than the GPU holds, asking for this much keeps them to `kResident`.
constexpr size_t kPaddedBytes = 80 << 10;

__device__ uint32_t splits_in_use(const AttentionParams& a, uint32_t splits) {
  if (!a.starts) return splits;
  const ScheduleHeader& header = *Schedule(a).header;
  return !header.has_decodes ? 0 : header.blocks > 0 ? gridDim.y : splits;
}

// A thread block serves a few row groups of one split. A group's warps take turns at its tiles.
template <class Tile>
__global__ void __launch_bounds__(kWarps* kWarp, kResident)
    decode_kernel(const __grid_constant__ AttentionParams a, uint32_t log_warps_per_group,
                  uint32_t coarse) {
  auto& storage = shared_storage<SharedStorage<Tile>[kWarps]>();
  const uint32_t warp = uniform(threadIdx.x / kWarp), split = blockIdx.y;
  const uint32_t warps = 1 << log_warps_per_group, turn = warp & (warps - 1);
  const RowGroup rows(a, (blockIdx.x * kWarps + warp) >> log_warps_per_group, Tile::kRows);
  let_next_kernel_start();
  const uint32_t splits = uniform(splits_in_use(a, coarse));
  // What follows waits for this kernel alone, so it must outlast the one before.
  auto end = [&] {
    if (blockIdx.x == 0 && split + 1 == gridDim.y) await_previous_kernel();
  };
  if (split >= splits) return end();

  EvenSplit<Tile::kTokens> schedule(a, split, splits, warps);
  for (Segment s; schedule.next(a, s);) {
    const bool opens = split == s.splits.first, alone = s.splits.first == s.splits.last;
    if (opens && blockIdx.x == 0 && threadIdx.x == 0)
      Schedule(a).split_ranges[s.sequence.index] = s.splits;
    Mainloop<Tile> mainloop(a, rows, s, storage[warp]);
    mainloop.run(s.begin + turn * Tile::kTokens, warps * Tile::kTokens);
    mainloop.save();
    __syncthreads();

    JAXKV_NO_UNROLL
    for (uint32_t r = turn; r < Tile::kRows && rows.token(a, r) < s.sequence.tokens; r += warps) {
      const uint32_t row = rows.row(a, r);
      JAXKV_NO_UNROLL
      for (uint32_t column = 4 * lane(); column < a.value.width; column += 4 * kWarp) {
        Partial all;
        JAXKV_NO_UNROLL
        for (uint32_t w = warp - turn; w < warp - turn + warps; ++w) {
          all.merge(Partial::load(storage[w].partials[r], column, Tile::kWidth));
        }
        alone ? finish_row(a, all, s.sequence, row, column)
              : all.store(partial_row(a, split, opens, row), column, a.value.width);
      }
    }
    __syncthreads();
  }
  end();
}

template <class Tile>
void launch_decode(const AttentionParams& a, Stream stream) {
  const uint32_t groups = a.heads() * ceil_div(a.decode_tokens * a.group.value, Tile::kRows);
  const uint32_t all_warps = multiprocessors() * kResident * kWarps;
  // All of a group's warps wait while it starts on another sequence. A large batch has many such
  // starts, so it gets more splits with fewer warps each.
  uint32_t warps = kWarps;
  while (warps > 1 && 4 * (all_warps / groups / warps) < a.batch &&
         groups * warps / 2 % kWarps == 0) {
    warps /= 2;
  }
  const uint32_t most = greatest(a.decode_rows / 2 / rows_per_sequence(a), 1u);
  const uint32_t splits = std::clamp(all_warps / groups / warps, 1u, most);
  const uint32_t fine = a.starts ? least(kFiner * splits, most) : splits;
  const Grid grid{
      {groups * warps / kWarps, fine},
      kWarps * kWarp,
      greatest<size_t>(kWarps * sizeof(SharedStorage<Tile>), a.starts ? kPaddedBytes : 0)};
  if (a.starts) {
    launch_early(decode_kernel<Tile>, grid, stream, a, ceil_log2(warps), splits);
  } else {
    launch(decode_kernel<Tile>, grid, stream, a, ceil_log2(warps), splits);
  }
  if (fine > 1) launch_merge_splits(a, splits, stream);
}

// Two groups of 8 rows read K and V once, where registers allow.
template <class T, int Width>
void launch_for_width(const AttentionParams& a, Stream stream) {
  constexpr int kMostGroups = Width <= 128 ? 2 : 1;
  const bool many_rows = a.decode_tokens * a.group.value > 8;
  many_rows ? launch_decode<Tile<T, Width, kMostGroups>>(a, stream)
            : launch_decode<Tile<T, Width, 1>>(a, stream);
}

}  // namespace

void attend_decode(const AttentionParams& a, Stream stream) {
  const uint32_t width = greatest(a.key.width, a.value.width);
  visit<4, 16>(a.key.code, [&](auto code) {
    using T = decltype(code);
    width <= 64    ? launch_for_width<T, 64>(a, stream)
    : width <= 128 ? launch_for_width<T, 128>(a, stream)
                   : launch_for_width<T, 256>(a, stream);
  });
}

}  // namespace jaxkv
