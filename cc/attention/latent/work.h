// What both latent kernels do with an item, but for its loads and products.
#pragma once

#include "attention/latent/rows.h"
#include "attention/softmax.h"

namespace jaxkv {

// Rows of `Type`, or of codes that become that type, in tiles of this size.
template <class Type, bool Coded, uint32_t Rows, uint32_t Keys>
struct LatentShape {
  using Key = Type;
  using Value = Type;
  static constexpr bool kCoded = Coded;
  static constexpr bool kQuantized = false;  // for the softmax, which sees no scales
  static constexpr uint32_t kRows = Rows, kKeys = Keys;
};

// One warp draws an item. A list of slots often ends in padding, which then takes no steps.
template <class C>
__device__ __forceinline__ void draw_item(const AttentionParams& a, const Work* last, Work& work) {
  WorkQueue<C::kRows, C::kKeys, true>::next(a, last, work);
  __syncwarp();
  if (a.lengths || uniform(work.rows) == 0) return;
  constexpr uint32_t kAtOnce = 4;
  const int32_t* slots = a.entry_at(work.sequence.index, work.origin);
  const uint32_t count = work.end - work.origin;
  if (32 * lane() < count) prefetch_to_l1(slots + 32 * lane());
  uint32_t steps = work.steps, used = 0;
  for (; steps > 1 && !used; steps -= min(steps - 1, kAtOnce)) {
    JAXKV_UNROLL
    for (uint32_t i = 0; i < kAtOnce * C::kKeys; i += kWarp) {
      const uint32_t at = steps * C::kKeys - 1 - i - lane();
      const uint32_t slot = at < count ? __ldg(slots + at) : kNoSlot;
      used = max(used, slot < a.num_blocks ? at / C::kKeys + 1 : 0);
    }
    used = __reduce_max_sync(kWholeWarp, used);
  }
  __syncwarp();
  if (lane() == 0) work.steps = max(used, 1u);
}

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

// The splits that finish soonest if each of `items` has `steps`, and costs `overhead` steps more.
inline uint32_t even_splits(uint32_t items, uint32_t steps, uint32_t overhead, uint32_t blocks,
                            uint32_t most) {
  uint32_t best = 1;
  int64_t least_time = ceil_div(items, blocks) * (steps + overhead);
  for (uint32_t splits = 2; splits <= least(least(steps, most), 64u); ++splits) {
    const int64_t rounds = ceil_div(int64_t{items} * splits, blocks);
    const int64_t time = rounds * (ceil_div(steps, splits) + overhead) + overhead;
    if (time < least_time) best = splits, least_time = time;
  }
  return best;
}

template <class C, class Kernel>
void launch_latent(Kernel kernel, uint32_t threads, size_t shared_bytes, Stream stream,
                   AttentionParams a) {
  const LatentRows rows = *LatentRows::of(a);
  if (a.lengths) {
    return launch_scheduled(kernel, C::kRows, C::kKeys, threads, shared_bytes, stream, a, rows);
  }
  const uint32_t blocks = persistent_blocks(kernel, C::kRows, threads, shared_bytes, a);
  const uint32_t items = a.batch * a.heads() * ceil_div(a.group.value, C::kRows);
  const uint32_t most = a.partial_rows / (a.batch * a.query_heads());
  a.even_splits = even_splits(items, ceil_div(a.capacity(), C::kKeys), 2, blocks, most);
  if (getenv("SPLITS")) a.even_splits = atoi(getenv("SPLITS"));
  if (a.batch_invariant && a.even_splits > 1) {
    const uint32_t segments = ceil_div(a.capacity(), kSegment);
    a.even_splits = segments <= least<uint32_t>(most, UINT16_MAX) ? segments : 1;
  }
  launch(kernel, {least(blocks, items * a.even_splits), threads, shared_bytes}, stream, a, rows);
  if (a.even_splits > 1) launch_merge(a, stream);
}

}  // namespace jaxkv
