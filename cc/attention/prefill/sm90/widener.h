// The warpgroup that stands between the producer and the consumers if the cache has codes.
#pragma once

#include "attention/prefill/sm90/pipeline.h"
#include "attention/prefill/widen.h"

namespace jaxkv {

// It knows nothing of items. The producer ends it with a staged tile that says so.
template <class T, class C>
__device__ __forceinline__ void widen_until_done(SharedStorage<C>& shared) {
  const uint32_t warp = uniform(threadIdx.x / kWarp % 4);
  Cursor<C::kStaged> from;
  Cursor<C::kStages> to;
  auto pass = [&](auto is_value, auto& ring, auto& tiles) {
    ring.acquire(to);
    widen_tile<T, is_value.value>(shared.staging[from.stage()], warp, tiles[to.stage()],
                                  shared.info[to.stage()]);
    shared.staging_ring.release(from);
    from.advance();
    fence_for_wgmma();
    ring.commit(to);
  };
  for (;; to.advance()) {
    shared.staging_ring.await(from);
    if (uniform(shared.staging[from.stage()].done)) return;
    pass(std::false_type{}, shared.key_ring, shared.keys);
    shared.staging_ring.await(from);
    pass(std::true_type{}, shared.value_ring, shared.values);
  }
}

}  // namespace jaxkv
