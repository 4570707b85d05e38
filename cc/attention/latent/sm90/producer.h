// The warpgroups that draw items, and keep their queries and latent rows coming.
#pragma once

#include "attention/latent/gather.h"
#include "attention/latent/sm90/pipeline.h"

namespace jaxkv::latent {

template <class C>
class Producer {
 public:
  __device__ Producer(const AttentionParams& a, const LatentRows& rows, SharedStorage<C>& shared)
      : a(a), rows_(rows), shared_(shared), warp_(uniform(threadIdx.x / kWarp)) {}

  __device__ __forceinline__ void run(Sharing sharing) {
    for (uint32_t item = 0;; ++item) {
      Work& work = shared_.work[item % 4];
      const Work* last = item ? &shared_.work[(item - 1) % 4] : nullptr;
      if (warp_ == 0) shared_.queue.next(a, sharing, last, work);
      sync_named(kProducerBarrier, kProducers * kWarpgroup);
      if (uniform(work.rows) > 0) {
        send_item(work, item);
        continue;
      }
      shared_.query_ring.acquire({item % 2});  // An item without rows ends the consumers.
      shared_.query_ring.commit({});
      return await_all_copies();
    }
  }

 private:
  using Token = typename Gather<C>::Token;

  __device__ __forceinline__ void send_item(const Work& work, uint32_t item) {
    const Gather<C> gather(a, rows_, work, warp_);
    const uint32_t entries[2] = {gather.look_up(0), gather.look_up(1)};
    shared_.query_ring.acquire({item % 2});
    gather.template copy_query<C::kQueryPanels>(shared_.query);
    shared_.query_ring.commit({});
    const Token first = gather.locate(0, entries[0]);
    const uint32_t steps = uniform(work.steps);
    if constexpr (C::kCoded) {
      visit<4, 8>(a.key.code,
                  [&](auto code) { send_codes<decltype(code)>(gather, first, entries[1], steps); });
    } else {
      send_plain(gather, first, entries[1], steps);
    }
  }

  // `entry` is always the table's for the next step.
  __device__ __forceinline__ void send_plain(const Gather<C>& gather, Token token, uint32_t entry,
                                             uint32_t steps) {
    JAXKV_NO_UNROLL
    for (uint32_t step = 0; step < steps; ++step, at_.advance()) {
      auto& tile = shared_.tiles[at_.stage()];
      shared_.left_ring.acquire(at_);
      gather.note_live(shared_.info[at_.stage()], token.live);
      gather.template copy<0, kHalf>(tile, token);
      shared_.left_ring.commit(at_);
      shared_.right_ring.acquire(at_);
      gather.template copy<kHalf, C::kPanels>(tile, token);
      shared_.right_ring.commit(at_);
      token = gather.locate(step + 1, entry);
      entry = gather.look_up(step + 2);
    }
  }

  // Registers hold one step's codes, and L2 is asked for the next step's.
  template <class T>
  __device__ __forceinline__ void send_codes(const Gather<C>& gather, Token token, uint32_t entry,
                                             uint32_t steps) {
    JAXKV_NO_UNROLL
    for (uint32_t step = 0; step < steps; ++step, at_.advance()) {
      auto& tile = shared_.tiles[at_.stage()];
      typename Gather<C>::Codes codes{};
      gather.template fetch<T>(codes, token);
      const uint32_t live = token.live;
      token = gather.locate(step + 1, entry);
      entry = gather.look_up(step + 2);
      gather.prefetch(token);
      shared_.left_ring.acquire(at_);
      gather.note_live(shared_.info[at_.stage()], live);
      gather.template fill<T, 0, kHalf>(tile, codes);
      shared_.left_ring.commit(at_);
      shared_.right_ring.acquire(at_);
      gather.template fill<T, kHalf, C::kPanels>(tile, codes);
      shared_.right_ring.commit(at_);
    }
  }

  const AttentionParams& a;
  const LatentRows& rows_;
  SharedStorage<C>& shared_;
  const uint32_t warp_;
  Cursor<kStages> at_;
};

}  // namespace jaxkv::latent
