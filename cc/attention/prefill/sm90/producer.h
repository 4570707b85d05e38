// The warpgroup that draws items, and keeps their queries, keys and values coming.
#pragma once

#include "attention/prefill/sm90/pipeline.h"

namespace jaxkv {

template <class C>
class Producer {
 public:
  __device__ Producer(const AttentionParams& a, const KvPages& pages, SharedStorage<C>& shared)
      : a(a), pages_(pages), shared_(shared) {}

  __device__ __forceinline__ void run() {
    for (uint32_t item = 0;; ++item) {
      Work& work = shared_.work[item % 4];
      if (uniform(loader_thread() < kWarp)) {
        WorkQueue<C::kRows, C::kKeys>::next(a, item ? &shared_.work[(item - 1) % 4] : nullptr,
                                            work);
      }
      sync_named(kProducerBarrier, kLoaderThreads);
      if (uniform(work.rows) == 0) {
        send_query(work, item);
        return await_all_copies();
      }
      const Loader<C::kKeys> loader(a, pages_, work);
      if constexpr (C::kQuantized) {
        send_widened(loader, work, item);
      } else {
        send_copied(loader, work, item);
      }
    }
  }

 private:
  __device__ __forceinline__ void send_query(const Work& work, uint32_t item) {
    const Cursor<1> at{item % 2};
    shared_.query_ring.acquire(at);
    request_query(a, work, shared_.query);
    if (alignment(a.query) < 16) fence_for_wgmma();
    shared_.query_ring.commit_copies(at);
    shared_.query_ring.commit_writes(at);
  }

  __device__ __forceinline__ void send_copied(const Loader<C::kKeys>& loader, const Work& work,
                                              uint32_t item) {
    uint32_t block = loader.look_up(0);
    if (C::kQueryInRegisters) send_query(work, item);
    JAXKV_NO_UNROLL
    for (uint32_t step = 0, steps = uniform(work.steps); step < steps; ++step, at_.advance()) {
      const uint32_t slot = loader.locate(step, block);
      block = loader.look_up(step + 1);
      shared_.key_ring.acquire(at_);
      loader.template request<false>(shared_.keys[at_.stage()], slot);
      shared_.key_ring.commit_copies(at_);
      loader.describe(shared_.info[at_.stage()], slot, 1);
      shared_.key_ring.commit_writes(at_);
      // A query that stays in shared memory holds its buffer until its item's last keys.
      if (!C::kQueryInRegisters && step == 0) send_query(work, item);
      shared_.value_ring.acquire(at_);
      loader.template request<true>(shared_.values[at_.stage()], slot);
      shared_.value_ring.commit_copies(at_);
    }
  }

  // Codes are requested `kStaged` steps before they are widened, and scales one step before.
  __device__ __forceinline__ void send_widened(const Loader<C::kKeys>& loader, const Work& work,
                                               uint32_t item) {
    constexpr int32_t kAhead = C::kStaged;
    uint32_t block = loader.look_up(0), slots[kAhead + 1] = {};  // from the present step on
    float key_scale = 1, value_scale = 1;
    JAXKV_NO_UNROLL
    for (int32_t step = -kAhead, steps = uniform(work.steps); step < steps; ++step) {
      auto& staging = shared_.staging[uint32_t(step) % kAhead];
      const bool more = step + kAhead < steps;
      const uint32_t slot = slots[kAhead] = loader.locate(step + kAhead, block);
      block = loader.look_up(step + kAhead + 1);
      if (TUNE(PREFETCH, 1) && kAhead > 1) {
        if (auto* scale = loader.template scale_address<false>(slot)) prefetch_to_l2(scale);
        if (auto* scale = loader.template scale_address<true>(slot)) prefetch_to_l2(scale);
      }
      const float next_key_scale = step >= -1 ? loader.template load_scale<false>(slots[1]) : 1;
      const float next_value_scale = step >= -1 ? loader.template load_scale<true>(slots[1]) : 1;

      if (step == 0) send_query(work, item);
      if (step >= 0) {
        await_copies<2 * kAhead - 1>();
        shared_.key_ring.acquire(at_);
        loader.template widen_into<false>(shared_.keys[at_.stage()], staging.key, 1);
        loader.describe(shared_.info[at_.stage()], slots[0], key_scale);
        fence_for_wgmma();
        shared_.key_ring.commit_writes(at_);
      }
      if (more) loader.template request<false>(staging.key, slot);
      close_copies();
      if (step >= 0) {
        await_copies<2 * kAhead - 1>();
        shared_.value_ring.acquire(at_);
        loader.template widen_into<true>(shared_.values[at_.stage()], staging.value, value_scale);
        fence_for_wgmma();
        shared_.value_ring.commit_writes(at_);
        at_.advance();
      }
      if (more) loader.template request<true>(staging.value, slot);
      close_copies();

      key_scale = next_key_scale, value_scale = next_value_scale;
      JAXKV_UNROLL
      for (int i = 0; i < kAhead; ++i) slots[i] = slots[i + 1];
    }
  }

  const AttentionParams& a;
  const KvPages& pages_;
  SharedStorage<C>& shared_;
  Cursor<C::kStages> at_;
};

}  // namespace jaxkv
