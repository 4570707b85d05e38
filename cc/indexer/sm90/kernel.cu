// Scores with `wgmma`, for Hopper; see mainloop.h.
//
// Three warpgroups fill a multiprocessor, so that one's sums overlap the others' products. A tile
// has 12 tokens in FP8, and 6 in 16 bits. Shared memory holds 96 KiB of their queries, up to 99 of
// keys and 13 of schedule.
#include "gpu/hopper.h"
#include "indexer/kernels.h"
#include "indexer/mainloop.h"

namespace jaxkv::indexer {
namespace {

template <class T>
struct Sm90 : T {
  static constexpr uint32_t kGroups = 3, kTokens = 96 / T::Operand::kBits, kSharedBytes = 227 << 10;

  __device__ static void publish_queries() { fence_for_wgmma(); }

  __device__ __forceinline__ static void multiply(Products (&c)[2],
                                                  const typename T::Fragments& keys,
                                                  uint32_t query) {
    JAXKV_UNROLL
    for (uint32_t half = 0; half < 2; ++half) {
      begin_products(c[half]);
      JAXKV_UNROLL
      for (uint32_t step = 0; step < T::kSteps; ++step) {
        const Descriptor b = Descriptor(query) + Queries<T, kTokens>::offset(0, 2 * step);
        wgmma<typename T::Operand, false>(c[half], keys[half][step], b, step > 0);
      }
      close_products();
    }
  }

  __device__ __forceinline__ static void await(Products (&c)[2], uint32_t half) {
    half == 0 ? await_products<1>(c[0]) : await_products<0>(c[1]);
  }
};

}  // namespace

void score_sm90(const SelectParams& s, Round round, Stream stream) {
  auto start = [&](auto types) { launch_scores<Sm90<decltype(types)>>(s, round, stream); };
  const bool is_fp8 = s.type == Code::kE4M3 && s.keys.code == Code::kE4M3;
  if (is_fp8 && s.keys.scale != Scale::kExponent) return start(Types<E4M3, E4M3>{});
  visit_types(s.keys.code, start);
}

}  // namespace jaxkv::indexer
