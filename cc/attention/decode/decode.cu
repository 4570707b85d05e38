// Decode attention: one kernel attends to shares of the sequences, and one joins their results.
// Every sum has a fixed order, so equal calls give equal bytes.
#include <algorithm>

#include "attention/decode/mainloop.h"
#include "attention/partial.h"

namespace jaxkv {
namespace {

// Two thread blocks of four warps on each multiprocessor keep enough bytes in flight.
constexpr int kWarps = 4, kResident = 2;
// The most warps that join one line, and the workers that each of them reads at once.
constexpr int kJoinWarps = 16, kAtOnce = 4;

// A thread block serves a few units for one worker, with a team of warps for each, which take turns
// at the tiles.
template <class Tile>
__global__ void __launch_bounds__(kWarps* kWarp, kResident)
    attend_shares(const __grid_constant__ Attention a, uint32_t team_log2) {
  extern __shared__ __align__(128) char shared[];
  auto* desks = reinterpret_cast<Desk<Tile>*>(shared);
  uint32_t warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarp, 0), worker = blockIdx.y;
  uint32_t team = 1 << team_log2, turn = warp & (team - 1);
  Rows rows(a, (blockIdx.x * kWarps + warp) >> team_log2, Tile::kRows);

  Schedule<Tile::kTokens> schedule(a, worker, team);
  for (Segment s; schedule.next(s);) {
    bool opens = worker == s.holders.first, alone = s.holders.first == s.holders.last;
    if (opens && blockIdx.x == 0 && threadIdx.x == 0) a.holders[s.sequence] = s.holders;
    Pass<Tile> pass(a, rows, s, desks[warp]);
    pass.run(s.begin + turn * Tile::kTokens, team * Tile::kTokens);
    pass.save();
    __syncthreads();

    _Pragma("unroll 1") for (uint32_t r = turn; r < Tile::kRows && rows.token(a, r) < a.tokens;
                             r += team) {
      uint32_t line = rows.line(a, r);
      _Pragma("unroll 1") for (uint32_t column = 4 * lane(); column < a.value.width;
                               column += 4 * kWarp) {
        Partial all;
        _Pragma("unroll 1") for (uint32_t w = warp - turn; w < warp - turn + team; ++w) {
          all.join(Partial::load(desks[w].partials[r], column, Tile::kWidth));
        }
        alone ? all.finish(a, uint64_t{s.sequence} * a.lines() + line, column)
              : all.store(a.partial(worker, opens, line), column, a.value.width);
      }
    }
    __syncthreads();
  }
}

// A thread block for 128 columns of `blockDim.z` lines. A line's warps take turns at the workers.
__global__ void __launch_bounds__(kJoinWarps* kWarp)
    join_shares(const __grid_constant__ Attention a, Divisor lines) {
  __shared__ alignas(16) float shared[kJoinWarps][4 * kWarp + 4];
  uint32_t index = blockIdx.x * blockDim.z + threadIdx.z, turn = threadIdx.y, team = blockDim.y;
  uint32_t column = 4 * (blockIdx.y * kWarp + lane()), line = index % lines;
  Workers holders = index / lines < a.batch ? a.holders[index / lines] : Workers{};
  bool wanted = holders.first != holders.last && column < a.value.width;

  Partial all;
  for (uint32_t w = holders.first + turn; wanted && w <= holders.last;) {
    Partial some[kAtOnce];
    JAXKV_UNROLL
    for (int i = 0; i < kAtOnce; ++i, w += team) {
      if (w > holders.last) continue;
      some[i] = Partial::load(a.partial(w, w == holders.first, line), column, a.value.width);
    }
    JAXKV_UNROLL
    for (const Partial& one : some) all.join(one);
  }
  auto* partials = shared + threadIdx.z * team;
  if (wanted && turn > 0) all.store(partials[turn], 4 * lane(), 4 * kWarp);
  __syncthreads();
  if (!wanted || turn > 0) return;
  for (uint32_t w = 1; w < team; ++w) all.join(Partial::load(partials[w], 4 * lane(), 4 * kWarp));
  all.finish(a, index, column);
}

void launch_join(const Attention& a, Stream stream) {
  uint32_t team = std::min<int64_t>(ceil_div(a.workers, int64_t{kAtOnce} * a.batch), kJoinWarps);
  uint32_t lines = std::max(kJoinWarps / 2 / team, 1u);
  dim3 blocks(ceil_div(a.batch * a.lines(), lines), ceil_div(a.value.width, 4 * kWarp));
  launch(join_shares, {blocks, {kWarp, team, lines}}, stream, a, Divisor(a.lines()));
}

template <class Tile>
void launch_attention(Attention a, Stream stream) {
  uint32_t units = a.key.codes.heads * ceil_div(a.tokens * a.group.value, Tile::kRows);
  uint32_t warps = multiprocessors() * kResident * kWarps;
  // Starting on a sequence stalls a whole team, so a large batch gets more and smaller ones.
  uint32_t team = kWarps;
  while (team > 1 && 4 * (warps / units / team) < a.batch && units * team / 2 % kWarps == 0) {
    team /= 2;
  }
  a.workers = std::clamp(warps / units / team, 1u, a.workers);

  auto kernel = attend_shares<Tile>;
  constexpr int kShared = kWarps * sizeof(Desk<Tile>);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kShared));
  launch(kernel, {{units * team / kWarps, a.workers}, kWarps * kWarp, kShared}, stream, a,
         ceil_log2(team));
  if (a.workers > 1) launch_join(a, stream);
}

// Two groups of rows read K and V once, where registers allow.
template <class T, int Width>
void launch_for_width(const Attention& a, Stream stream) {
  constexpr int kMostGroups = Width <= 128 ? 2 : 1;
  a.tokens* a.group.value > 8 ? launch_attention<Tile<T, Width, kMostGroups>>(a, stream)
                              : launch_attention<Tile<T, Width, 1>>(a, stream);
}

}  // namespace

void attend(const Attention& a, Stream stream) {
  uint32_t width = std::max(a.key.width, a.value.width);
  auto with = [&](auto type) {
    using T = decltype(type);
    width <= 64    ? launch_for_width<T, 64>(a, stream)
    : width <= 128 ? launch_for_width<T, 128>(a, stream)
                   : launch_for_width<T, 256>(a, stream);
  };
  switch (a.key.code) {
    case Code::kBF16:
      return with(BF16{});
    case Code::kF16:
      return with(F16{});
    case Code::kE4M3:
      return with(E4M3{});
    case Code::kE5M2:
      return with(E5M2{});
    default:
      return with(I8{});
  }
}

}  // namespace jaxkv
