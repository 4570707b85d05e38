// The latent kernels' softmax. It sees no scales, as rows are dequantized on their way in.
#pragma once

#include "attention/softmax.h"

namespace jaxkv {

template <class C>
struct LatentSoftmax : Softmax<C> {
  using Base = Softmax<C>;

  __device__ explicit LatentSoftmax(const Work& work) {
    this->start_row(0, work.sequence.scale);
    this->start_row(1, work.sequence.scale);
  }

  // Whether a step's products need nothing before `weigh`.
  __device__ __forceinline__ static bool is_plain(const AttentionParams& a, const Work& work,
                                                  const KeyInfo<C>& info, uint32_t step) {
    return Base::sees_all(work, info, work.origin + step * C::kKeys) &
           (uniform(work.sequence.scale < 0) == 0) & (a.soft_cap == 0);
  }

  __device__ __forceinline__ void prepare(const AttentionParams& a, const Work& work,
                                          const KeyInfo<C>& info, uint32_t first_row, uint32_t step,
                                          typename Base::Scores& x) const {
    if (work.sequence.scale < 0) {
      JAXKV_UNROLL
      for (float& product : x) product = -product;
    }
    this->cap(a, x);
    Base::mask(a, work, info, first_row, work.origin + step * C::kKeys, x);
  }
};

}  // namespace jaxkv
