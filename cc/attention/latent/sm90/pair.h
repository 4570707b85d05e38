// The end of a list of slots that a pair of thread blocks shared. Each puts its results in its own
// shared memory, and adds up both blocks' for every other row. That saves the merge kernel, and its
// scratch's way to L2 and back.
#pragma once

#include "attention/latent/rows.h"
#include "attention/schedule.h"
#include "gpu/cluster.h"

namespace jaxkv::latent {

template <uint32_t Rows>
struct alignas(16) PairResults {
  static constexpr uint32_t kWidth = kValuePanels * kPanel, kChunks = kWidth / 4 / kWarp;

  float rows[Rows][kWidth + 8];

  // A lane's share of a row's total, and its values as `Softmax` describes them.
  template <uint32_t N>
  __device__ __forceinline__ void store(uint32_t row, int r, uint32_t column, SoftmaxSum share,
                                        const float (&values)[N]) {
    for (int d = 1; d < 4; d *= 2) share.total += __shfl_xor_sync(kWholeWarp, share.total, d);
    if (column + lane() % 4 == 0) *reinterpret_cast<SoftmaxSum*>(rows[row] + kWidth) = share;
    auto* pairs = reinterpret_cast<float2*>(rows[row] + column) + lane() % 4;
    JAXKV_UNROLL
    for (uint32_t i = 0; i < N; i += 4) pairs[i] = {values[i + 2 * r], values[i + 2 * r + 1]};
  }

  // For all the warps that stored. The others must have ended, or be about to.
  __device__ __forceinline__ void finish(const AttentionParams& a, const Work work, uint32_t warp,
                                         uint32_t warps) const {
    const Cluster pair{2, blockIdx.y % 2};
    pair.sync();
    JAXKV_NO_UNROLL
    for (uint32_t row = 2 * warp + pair.rank; row < work.rows; row += 2 * warps) {
      Partial halves[2][kChunks];
      JAXKV_UNROLL
      for (uint32_t i = 0; i < 2 * kChunks; ++i) {
        const float* values = pair.in_block(i % 2, &rows[row][0]);
        halves[i % 2][i / 2] = Partial::load(values, 4 * (i / 2 * kWarp + lane()), kWidth);
      }
      SoftmaxSum sum = halves[0][0].sum;
      const Blend blend = sum.merge(halves[1][0].sum);
      const uint32_t index = work.query_row(a, row);
      const float sink = a.sink(index, work.exists(a, row)), normalizer = sum.normalizer(sink);
      if (a.lse && lane() == 0) a.lse[index] = sum.lse(sink);
      JAXKV_UNROLL
      for (uint32_t i = 0; i < kChunks; ++i) {
        const uint32_t column = 4 * (i * kWarp + lane());
        Floats<4> x = halves[0][i].values;
        for (int j = 0; j < 4; ++j) {
          x.at[j] = normalize(blend(x.at[j], halves[1][i].values.at[j]), normalizer);
        }
        char* output = a.output + (uint64_t{index} * a.value.width + column) * 2;
        if (column < a.value.width)
          Chunk<BF16, 4>::encode(x).store(output, 2, alignment(a.output) >= 8);
      }
    }
    pair.sync();
  }
};

}  // namespace jaxkv::latent
