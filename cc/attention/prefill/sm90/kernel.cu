// Attention with `wgmma`, for Hopper. It serves prompts, chunks and decodes in one launch.
//
// A thread block fills a multiprocessor. One warpgroup loads (producer.h) and two compute
// (consumer.h), on tiles of 128 rows by 128 keys, or by 64 for the widest heads. For heads of 128,
// its 227 KiB of shared memory hold the query and three stages of K and V. Codes wait in
// the third stage's room, until a fourth warpgroup turns them into 16-bit values (widener.h).
#include "attention/kernels.h"
#include "attention/prefill/sm90/consumer.h"
#include "attention/prefill/sm90/producer.h"
#include "attention/prefill/sm90/widener.h"

namespace jaxkv {
namespace {

template <class C>
__global__ void __launch_bounds__(C::kWarpgroups* kWarpgroup, 1)
    sm90_kernel(const __grid_constant__ AttentionParams a, const __grid_constant__ KvPages pages,
                const __grid_constant__ PageMaps maps) {
  auto& shared = shared_storage<SharedStorage<C>>();
  const uint32_t warpgroup = uniform(threadIdx.x / kWarpgroup);
  if (threadIdx.x == 0) shared.init();
  __syncthreads();
  await_schedule();
  if (warpgroup == 0) {
    give_up_registers<C::kProducerRegisters>();
    Producer<C>(a, pages, maps, shared).run();
  } else if (warpgroup >= C::kWarpgroups - kConsumers) {
    take_registers<C::kConsumerRegisters>();
    Consumer<C>(a, shared, warpgroup - (C::kWarpgroups - kConsumers)).run();
  } else if constexpr (C::kQuantized) {
    give_up_registers<C::kWidenerRegisters>();
    visit<4, 8>(a.key.code, [&](auto code) { widen_until_done<decltype(code)>(shared); });
  }
}

}  // namespace

void attend_sm90(const AttentionParams& a, Stream stream) {
  visit_shape(a, [&](auto shape) {
    using C = Sm90<decltype(shape)>;
    static_assert(sizeof(SharedStorage<C>) <= 227 << 10);
    const KvPages pages = *KvPages::of(a);
    launch_scheduled(sm90_kernel<C>, C::kRows, C::kKeys, C::kWarpgroups * kWarpgroup,
                     sizeof(SharedStorage<C>), stream, a, pages, PageMaps::of<C>(a, pages));
  });
}

}  // namespace jaxkv
