// Scores with `mma`, for every GPU but Hopper; see mainloop.h.
//
// A thread block is one group of four warps, and a tile has two tokens. That takes at most 80 KiB
// of shared memory: 32 for the queries, 33 for the keys and 13 for the schedule.
#include "indexer/kernels.h"
#include "indexer/mainloop.h"

namespace jaxkv::indexer {
namespace {

template <class T>
struct Sm80 : T {
  static constexpr uint32_t kGroups = 1, kTokens = 2, kSharedBytes = 80 << 10;

  __device__ static void publish_queries() {}

  __device__ __forceinline__ static void multiply(Products (&c)[2],
                                                  const typename T::Fragments& keys,
                                                  uint32_t query) {
    JAXKV_UNROLL
    for (uint32_t i = 0; i < kHeads; ++i) c[i % 2][i / 2] = 0;
    JAXKV_UNROLL
    for (uint32_t step = 0; step < T::kSteps; ++step) {
      JAXKV_UNROLL
      for (uint32_t head = 0; head < kHeads; head += 16) {
        uint32_t b[4];
        const uint32_t row = head + lane() / 16 * 8 + lane() % 8, word = 2 * step + lane() / 8 % 2;
        load_matrices<false>(b, query + Queries<T, kTokens>::offset(row, word));
        JAXKV_UNROLL
        for (uint32_t i = 0; i < 4; ++i) {
          multiply_add<typename T::Operand>(c[i % 2] + head / 2 + i / 2 * 4, keys[i % 2][step],
                                            b + i / 2 * 2);
        }
      }
    }
  }

  __device__ static void await(Products (&)[2], uint32_t) {}
};

}  // namespace

void score_sm80(const SelectParams& s, Round round, Stream stream) {
  visit_types(s.keys.code,
              [&](auto types) { launch_scores<Sm80<decltype(types)>>(s, round, stream); });
}

}  // namespace jaxkv::indexer
