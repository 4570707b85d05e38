// Attention over latent rows with `mma`, for every GPU from sm_80 on.
//
// A tile is 16 rows by 32 keys. Each of four warps multiplies a quarter of the keys' columns, and
// they add up their products through shared memory. All then do the same softmax, and each sums 128
// columns of V. Two stages and the products take 88 KiB of shared memory.
#include "attention/epilogue.h"
#include "attention/latent/gather.h"
#include "attention/latent/softmax.h"
#include "attention/latent/work.h"

namespace jaxkv {
namespace {

constexpr uint32_t kWarps = 4, kRows = 16, kKeys = 32;
constexpr uint32_t kColumns = kValuePanels * kPanel / kWarps;

using Tile = Swizzled<kKeys, kMostPanels * kPanel>;

template <class C>
struct SharedStorage {
  Tile tiles[2];  // The query passes through the second.
  float4 products[kWarps][kKeys / 8][kWarp];
  KeyInfo<C> info[2];
  Work work;
  LatentQueue<C> queue;
};

template <class C>
class Mainloop {
 public:
  __device__ Mainloop(const AttentionParams& a, const LatentRows& rows, SharedStorage<C>& shared)
      : a(a),
        rows_(rows),
        shared_(shared),
        warp_(uniform(threadIdx.x / kWarp)),
        gather_(a, rows, shared.work, warp_),
        softmax_(shared.work) {}

  __device__ __forceinline__ void run() {
    const Work& work = shared_.work;
    uint32_t block = gather_.look_up(0);
    gather_.template copy_query<kMostPanels>(shared_.tiles[1]);
    // Each round loads one tile while it attends to the tile before.
    JAXKV_NO_UNROLL
    for (uint32_t next = 0, steps = uniform(work.steps); next <= steps; ++next) {
      Tile& tile = shared_.tiles[next % 2];
      typename Gather<C>::Codes codes{};
      if (next == 1) read_query();
      if (next < steps) {
        const auto token = gather_.locate(next, block);
        block = gather_.look_up(next + 1);
        if constexpr (C::kCoded) {
          visit<4, 8>(a.key.code,
                      [&](auto code) { gather_.template fetch<decltype(code)>(codes, token); });
        } else {
          gather_.template copy<0, kMostPanels>(tile, token);
        }
        gather_.note_live(shared_.info[next % 2], token.live);
      }
      if (next > 0) attend(next - 1);
      if (C::kCoded && next < steps) {
        visit<4, 8>(a.key.code, [&](auto code) {
          gather_.template fill<decltype(code), 0, kMostPanels>(tile, codes);
        });
      }
      await_all_copies();
      __syncthreads();
    }
    Epilogue<kRows, kColumns / 2>(a, work, 0, warp_ * kColumns, sums_).write(softmax_.sums, [] {
      __syncthreads();
    });
  }

 private:
  using Scores = typename Softmax<C>::Scores;

  // A warp has 16 columns of each panel.
  __device__ __forceinline__ void read_query() {
    const uint32_t first = shared_.tiles[1].address(lane() % 16, 2 * warp_ + lane() / 16);
    JAXKV_UNROLL
    for (uint32_t i = 0; i < kMostPanels; ++i) {
      load_matrices<false>(query_[i], first + i * Tile::kPanelBytes);
    }
    __syncthreads();
  }

  __device__ __forceinline__ void attend(uint32_t step) {
    const Tile& tile = shared_.tiles[step % 2];
    const KeyInfo<C>& info = shared_.info[step % 2];
    Scores scores = {};
    const bool plain = softmax_.is_plain(a, shared_.work, info, step);
    score(tile, scores);
    add_across_warps(scores);
    if (!plain) softmax_.prepare(a, shared_.work, info, 0, step, scores);
    softmax_.weigh(a, scores);
    if (softmax_.changed_units()) softmax_.rescale(sums_);
    accumulate(tile, scores);
  }

  __device__ __forceinline__ void score(const Tile& tile, Scores& scores) const {
    const uint32_t first = tile.address(lane() % 8 + lane() / 16 * 8, 2 * warp_ + lane() / 8 % 2);
    JAXKV_UNROLL
    for (uint32_t i = 0; i < kMostPanels; ++i) {
      if (i >= kValuePanels && i >= rows_.panels) break;
      JAXKV_UNROLL
      for (uint32_t key = 0; key < kKeys; key += 16) {
        uint32_t k[4];
        load_matrices<false>(k, first + i * Tile::kPanelBytes + key * 128);
        multiply_add<typename C::Key>(scores + key / 2, query_[i], k);
        multiply_add<typename C::Key>(scores + key / 2 + 4, query_[i], k + 2);
      }
    }
  }

  // In one order, so that all warps get the same bits.
  __device__ __forceinline__ void add_across_warps(Scores& scores) const {
    JAXKV_UNROLL
    for (uint32_t i = 0; i < kKeys / 8; ++i) {
      const float* x = scores + 4 * i;
      shared_.products[warp_][i][lane()] = {x[0], x[1], x[2], x[3]};
    }
    __syncthreads();
    JAXKV_UNROLL
    for (uint32_t i = 0; i < kKeys / 8 * kWarps; ++i) {
      const float4 part = shared_.products[i % kWarps][i / kWarps][lane()];
      float* x = scores + i / kWarps * 4;
      if (i % kWarps == 0) x[0] = x[1] = x[2] = x[3] = -0.f;
      x[0] += part.x, x[1] += part.y, x[2] += part.z, x[3] += part.w;
    }
  }

  __device__ __forceinline__ void accumulate(const Tile& tile, const Scores& scores) {
    typename Softmax<C>::Weights weights;
    Softmax<C>::pack(scores, weights);
    const uint32_t first = tile.address(lane() % 16, warp_ * kColumns / 8 + lane() / 16);
    JAXKV_UNROLL
    for (uint32_t key = 0; key < kKeys; key += 16) {
      JAXKV_UNROLL
      for (uint32_t i = 0; i < kColumns / 16; ++i) {
        uint32_t v[4];
        load_matrices<true>(v, (first ^ i % 4 * 32) + i / 4 * Tile::kPanelBytes + key * 128);
        multiply_add<typename C::Value>(sums_ + 8 * i, weights + key / 4, v);
        multiply_add<typename C::Value>(sums_ + 8 * i + 4, weights + key / 4, v + 2);
      }
    }
  }

  const AttentionParams& a;
  const LatentRows& rows_;
  SharedStorage<C>& shared_;
  const uint32_t warp_;
  const Gather<C> gather_;
  LatentSoftmax<C> softmax_;
  uint32_t query_[kMostPanels][4];
  float sums_[kColumns / 2] = {};
};

template <class C>
__global__ void __launch_bounds__(kWarps* kWarp, 2)
    latent_sm80_kernel(const __grid_constant__ AttentionParams a,
                       const __grid_constant__ LatentRows rows, Sharing sharing) {
  auto& shared = shared_storage<SharedStorage<C>>();
  shared.queue.begin(sharing);
  if (C::kCoded && rows.panels < kValuePanels) {  // `fill` leaves the further panels alone.
    auto* words = reinterpret_cast<Word16*>(shared.tiles);
    for (uint32_t i = threadIdx.x; i < sizeof shared.tiles / 16; i += blockDim.x) words[i] = {};
  }
  for (const Work* last = nullptr;; last = &shared.work) {
    if (uniform(threadIdx.x < kWarp)) shared.queue.next(a, sharing, last, shared.work);
    __syncthreads();
    if (uniform(shared.work.rows) == 0) return;
    Mainloop<C>(a, rows, shared).run();
    __syncthreads();
  }
}

template <class Type, bool Coded>
void launch_for(const AttentionParams& a, Stream stream) {
  using C = LatentShape<Type, Coded, kRows, kKeys, 1, kMostPanels>;
  static_assert(sizeof(SharedStorage<C>) <= 99 << 10, "the least that these GPUs allow");
  launch_latent<C>(latent_sm80_kernel<C>, kWarps * kWarp, sizeof(SharedStorage<C>), stream, a);
}

}  // namespace

void attend_latent_sm80(const AttentionParams& a, Stream stream) {
  if (bits_of(a.key.code) < 16) return launch_for<BF16, true>(a, stream);
  a.type == Code::kF16 ? launch_for<F16, false>(a, stream) : launch_for<BF16, false>(a, stream);
}

}  // namespace jaxkv
