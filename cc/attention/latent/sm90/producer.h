// The warpgroup that draws items, and keeps their queries and latent rows coming.
#pragma once

#include "attention/latent/gather.h"
#include "attention/latent/sm90/pipeline.h"

namespace jaxkv::latent {

template <class C>
class Producer {
 public:
  __device__ Producer(const AttentionParams& a, const LatentRows& rows, SharedStorage<C>& shared)
      : a(a), rows_(rows), shared_(shared), warp_(uniform(threadIdx.x / kWarp)) {}

  __device__ __forceinline__ void run() {
    for (uint32_t item = 0;; ++item) {
      Work& work = shared_.work[item % 4];
      if (warp_ == 0) draw_item<C>(a, item ? &shared_.work[(item - 1) % 4] : nullptr, work);
      sync_named(kProducerBarrier, kWarpgroup);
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
  static constexpr uint32_t kExtra = C::kPanels - kValuePanels;

  __device__ __forceinline__ void send_item(const Work& work, uint32_t item) {
    const Gather<C> gather(a, rows_, work, warp_);
    typename Gather<C>::template Codes<kHalf> left, right;
    uint32_t block = gather.look_up(1);
    auto now = gather.locate(0, gather.look_up(0));
    if constexpr (C::kCoded) {
      gather.template fetch<0, kHalf>(left, now);
      gather.template fetch<kHalf, kHalf>(right, now);
    }
    if (item > 0) gather.prefetch(now);
    shared_.query_ring.acquire({item % 2});
    gather.template copy_query<kRows>(shared_.query);
    if (alignment(a.query) < 16) fence_for_wgmma();
    shared_.query_ring.commit({});

    const uint32_t lead = 1 + (rows_.tune >> 2 & 3);
    uint32_t ahead = rows_.tune & 1 ? gather.look_up(lead) : 0;
    JAXKV_NO_UNROLL
    for (uint32_t step = 0, steps = uniform(work.steps); step < steps; ++step, at_.advance()) {
      Tile& tile = shared_.tiles[at_.stage()];
      const auto next = gather.locate(step + 1, block);
      if (rows_.tune & 1) {
        gather.prefetch(gather.locate(step + lead, ahead));
        ahead = gather.look_up(step + lead + 1);
      }
      block = gather.look_up(step + 2);

      shared_.left_ring.acquire(at_);
      gather.note_live(shared_.info[at_.stage()], now);
      gather.template copy<0, kHalf>(tile, now);
      if constexpr (C::kCoded) gather.template fill<0, kHalf>(tile, left), fence_for_wgmma();
      shared_.left_ring.commit(at_);
      if constexpr (C::kCoded) gather.template fetch<0, kHalf>(left, next);

      shared_.right_ring.acquire(at_);
      gather.template copy<kHalf, C::kPanels>(tile, now);
      if constexpr (C::kCoded) {
        gather.template fill<kHalf, kHalf>(tile, right);
        if (kExtra && rows_.coded_panels > kValuePanels) {  // No registers hold these in advance.
          gather.template fetch<kValuePanels, kExtra>(right, now);
          gather.template fill<kValuePanels, kExtra>(tile, right);
        }
        fence_for_wgmma();
      }
      shared_.right_ring.commit(at_);
      if constexpr (C::kCoded) gather.template fetch<kHalf, kHalf>(right, next);
      now = next;
    }
  }

  const AttentionParams& a;
  const LatentRows& rows_;
  SharedStorage<C>& shared_;
  const uint32_t warp_;
  Cursor<kStages> at_;
};

}  // namespace jaxkv::latent
