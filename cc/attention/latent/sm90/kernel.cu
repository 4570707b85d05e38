// Attention over latent rows with `wgmma`, for Hopper: dense or sparse, in any format.
//
// A thread block fills a multiprocessor, and a tile is 64 rows by 64 keys. The sums of V take half
// of its registers, so two warpgroups share them by columns (consumers.h). Two more load one tile
// while they work on the other (producer.h). The query and the two tiles take 72 KiB of shared
// memory each, or 64 and 80 with rows of 640 values.
#include "attention/latent/sm90/consumers.h"
#include "attention/latent/sm90/producer.h"

namespace jaxkv {
namespace latent {
namespace {

template <class C>
__global__ void __launch_bounds__(kThreads, 1)
    latent_sm90_kernel(const __grid_constant__ AttentionParams a,
                       const __grid_constant__ LatentRows rows, Sharing sharing) {
  auto& shared = shared_storage<SharedStorage<C>>();
  const uint32_t warpgroup = uniform(threadIdx.x / kWarpgroup);
  if (threadIdx.x == 0) shared.init();
  __syncthreads();
  shared.queue.begin(sharing);
  if (warpgroup < kProducers) {
    give_up_registers<C::kProducerRegisters>();
    Producer<C>(a, rows, shared).run(sharing);
  } else if (warpgroup == kProducers) {
    take_registers<C::kScorerRegisters>();
    Consumer<C>(a, shared).template run<true>(sharing);
  } else {
    take_registers<C::kSummerRegisters>();
    Consumer<C>(a, shared).template run<false>(sharing);
  }
}

template <uint32_t Panels>
void launch_for(const AttentionParams& a, Stream stream) {
  auto launch_shape = [&](auto shape) {
    using C = decltype(shape);
    static_assert(sizeof(SharedStorage<C>) <= 227 << 10);
    launch_latent<C>(latent_sm90_kernel<C>, kThreads, sizeof(SharedStorage<C>), stream, a);
  };
  bits_of(a.key.code) < 16 ? launch_shape(Sm90<true, Panels>{})
                           : launch_shape(Sm90<false, Panels>{});
}

}  // namespace
}  // namespace latent

void attend_latent_sm90(const AttentionParams& a, Stream stream) {
  a.key.width <= 8 * kPanel   ? latent::launch_for<8>(a, stream)
  : a.key.width <= 9 * kPanel ? latent::launch_for<9>(a, stream)
                              : latent::launch_for<10>(a, stream);
}

}  // namespace jaxkv
