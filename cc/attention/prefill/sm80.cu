// Attention with `mma`, for every GPU from sm_80 on.
//
// Four warps load a tile of 64 keys (32 for heads of 256) and attend to it. Each warp has two slabs
// of 16 rows, so that one `ldmatrix` of K or V feeds four products, or one slab for heads over 128.
// V is loaded during the product with K, and the next K during the product with V. Shared memory is
// at most 76 KiB, so two thread blocks fit on an A100 and one on any card.
#include "attention/epilogue.h"
#include "attention/kernels.h"
#include "attention/prefill/loader.h"
#include "attention/prefill/widen.h"
#include "attention/softmax.h"

namespace jaxkv {
namespace {

constexpr uint32_t kWarps = kLoaderWarps;

template <class Shape>
struct Sm80 : Shape {
  static constexpr uint32_t kSlabs = Shape::kKeyWidth <= 128 ? 2 : 1, kRows = 64 * kSlabs;
  static constexpr uint32_t kKeys = Shape::kKeyWidth <= 192 ? 64 : 32;
};

template <class C>
struct SharedStorage {
  Swizzled<C::kRows, C::kKeyWidth> query;
  Swizzled<C::kKeys, C::kKeyWidth> keys;
  Swizzled<C::kKeys, C::kValueWidth> values;
  Staging<C> staging;
  KeyInfo<C> info;
  Work work;
};

// One item, for `Slabs` slabs of each warp. Slab s of warp w starts at row 64 * s + 16 * w.
template <class C, uint32_t Slabs>
class Mainloop {
 public:
  __device__ Mainloop(const AttentionParams& a, const KvPages& pages, SharedStorage<C>& shared)
      : a(a), shared_(shared), loader_(a, pages, shared.work, threadIdx.x / kWarp) {}

  __device__ __forceinline__ void run() {
    const Work& work = shared_.work;
    const bool has_rows = Slabs > 1 || uniform(first_row(0) < work.rows);
    loader_.request_query(shared_.query);
    uint32_t slot = loader_.locate(0, loader_.look_up(0));
    request<false>(slot);
    await_copies<0>();
    __syncthreads();
    each_slab([&](uint32_t s) { softmax_[s].start(a, work, shared_.query, first_row(s)); });

    JAXKV_NO_UNROLL
    for (uint32_t step = 0, steps = uniform(work.steps); step < steps; ++step) {
      receive<false>();
      request<true>(slot);
      const uint32_t block = loader_.look_up(step + 1);
      typename Rows::Scores scores[Slabs] = {};
      if (has_rows) {
        score(scores);
        const uint32_t first_key = work.origin + step * C::kKeys;
        each_slab([&](uint32_t s) {
          Rows::scale(a, shared_.info, scores[s]);
          softmax_[s].cap(a, scores[s]);
        });
        if (!Rows::sees_all(work, shared_.info, first_key)) {
          each_slab([&](uint32_t s) {
            Rows::mask(a, work, shared_.info, first_row(s), first_key, scores[s]);
          });
        }
      }
      receive<true>();
      slot = loader_.locate(step + 1, block);
      if (step + 1 < steps) request<false>(slot);
      if (has_rows) accumulate(scores);
    }
    each_slab([&](uint32_t s) {
      write_rows<C::kRows>(a, work, first_row(s), softmax_[s].sums, sums_[s]);
    });
  }

 private:
  using Rows = Softmax<C>;

  __device__ static uint32_t first_row(uint32_t slab) {
    return 64 * slab + threadIdx.x / kWarp * 16;
  }

  template <class F>
  __device__ __forceinline__ static void each_slab(F f) {
    f(0);
    if constexpr (Slabs > 1) f(1);
  }

  template <bool IsValue>
  __device__ __forceinline__ void request(uint32_t slot) {
    const uint32_t live = __ballot_sync(kWholeWarp, slot != kNoSlot);
    if constexpr (C::kQuantized) {
      if (!IsValue) loader_.note_live(shared_.staging.live, live);
      loader_.template request_scales<IsValue>(shared_.staging, slot);
      loader_.template request<IsValue>(shared_.staging, slot);
    } else {
      if (!IsValue) loader_.note_live(shared_.info.live, live);
      loader_.template request<IsValue>(either<IsValue>(shared_.keys, shared_.values), slot);
    }
    close_copies();
  }

  // Its barrier also tells that every warp is done with the other tile, and with the staging area.
  template <bool IsValue>
  __device__ __forceinline__ void receive() {
    await_copies<0>();
    if constexpr (C::kQuantized) {
      visit<4, 8>(a.key.code, [&](auto code) {
        widen_tile<decltype(code), IsValue>(shared_.staging, threadIdx.x / kWarp,
                                            either<IsValue>(shared_.keys, shared_.values),
                                            shared_.info);
      });
    }
    __syncthreads();
  }

  // Word `word + 2 * i` of a row, from the address of `word`, which is 0 or 1.
  template <class Tile>
  __device__ __forceinline__ static uint32_t advance(uint32_t address, uint32_t i) {
    return (address ^ i % 4 * 32) + i / 4 * Tile::kPanelBytes;
  }

  __device__ __forceinline__ void score(typename Rows::Scores (&scores)[Slabs]) const {
    const uint32_t query = shared_.query.address(first_row(0) + lane() % 16, lane() / 16);
    const uint32_t keys = shared_.keys.address(lane() % 8 + lane() / 16 * 8, lane() / 8 % 2);
    JAXKV_UNROLL
    for (uint32_t i = 0; i < C::kKeyWidth / 16; ++i) {
      uint32_t q[Slabs][4], k[4];
      each_slab([&](uint32_t s) {
        load_matrices<false>(q[s], advance<decltype(shared_.query)>(query, i) + s * 64 * 128);
      });
      JAXKV_UNROLL
      for (uint32_t key = 0; key < C::kKeys; key += 16) {
        load_matrices<false>(k, advance<decltype(shared_.keys)>(keys, i) + key * 128);
        each_slab([&](uint32_t s) {
          multiply_add<typename C::Key>(scores[s] + key / 2, q[s], k);
          multiply_add<typename C::Key>(scores[s] + key / 2 + 4, q[s], k + 2);
        });
      }
    }
  }

  __device__ __forceinline__ void accumulate(typename Rows::Scores (&scores)[Slabs]) {
    typename Rows::Weights weights[Slabs];
    each_slab([&](uint32_t s) {
      softmax_[s].weigh(a, scores[s]);
      if (softmax_[s].changed_units()) softmax_[s].rescale(sums_[s]);
      Rows::pack(scores[s], weights[s]);
    });
    const uint32_t values = shared_.values.address(lane() % 16, lane() / 16);
    JAXKV_UNROLL
    for (uint32_t key = 0; key < C::kKeys; key += 16) {
      JAXKV_UNROLL
      for (uint32_t i = 0; i < C::kValueWidth / 16; ++i) {
        uint32_t v[4];
        load_matrices<true>(v, advance<decltype(shared_.values)>(values, i) + key * 128);
        each_slab([&](uint32_t s) {
          multiply_add<typename C::Value>(sums_[s] + 8 * i, weights[s] + key / 4, v);
          multiply_add<typename C::Value>(sums_[s] + 8 * i + 4, weights[s] + key / 4, v + 2);
        });
      }
    }
  }

  const AttentionParams& a;
  SharedStorage<C>& shared_;
  const Loader<C> loader_;
  Rows softmax_[Slabs];
  float sums_[Slabs][C::kValueWidth / 2] = {};
};

template <class C>
__global__ void __launch_bounds__(kWarps* kWarp, 2)
    sm80_kernel(const __grid_constant__ AttentionParams a, const __grid_constant__ KvPages pages) {
  auto& shared = shared_storage<SharedStorage<C>>();
  await_schedule();
  for (const Work* last = nullptr;; last = &shared.work) {
    if (uniform(threadIdx.x < kWarp)) WorkQueue<C::kRows, C::kKeys>::next(a, last, shared.work);
    __syncthreads();
    const uint32_t rows = uniform(shared.work.rows);
    if (rows == 0) return;
    if (C::kSlabs == 1 || rows <= 64) {
      Mainloop<C, 1>(a, pages, shared).run();
    } else {
      Mainloop<C, C::kSlabs>(a, pages, shared).run();
    }
    __syncthreads();
  }
}

}  // namespace

void attend_sm80(const AttentionParams& a, Stream stream) {
  visit_shape(a, [&](auto shape) {
    using C = Sm80<decltype(shape)>;
    static_assert(sizeof(SharedStorage<C>) <= 99 << 10, "the least that these GPUs allow");
    launch_scheduled(sm80_kernel<C>, C::kRows, C::kKeys, kWarps * kWarp, sizeof(SharedStorage<C>),
                     stream, a, *KvPages::of(a));
  });
}

}  // namespace jaxkv
