// Hopper's warpgroup products, tensor copies and barriers, over CUTLASS's wrappers. Only for
// sm_90a.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "gpu/launch.h"
#include "gpu/ptx.h"

namespace jaxkv {

constexpr uint32_t kWarpgroup = 4 * kWarp;

// An `mbarrier` in shared memory. A phase ends when all its arrivals have come.
struct Barrier {
  using Impl = cutlass::arch::ClusterTransactionBarrier;
  uint64_t state;

  __device__ void init(uint32_t arrivals) { Impl::init(&state, arrivals); }
  // Publishes this thread's reads and writes. One arrival for a whole warp would do, after
  // `__syncwarp`, but compute-sanitizer could not check that.
  __device__ void arrive() { Impl::arrive(&state); }
  // Two arrivals: one now, and one when the thread's `cp.async` copies so far have landed.
  __device__ void arrive_with_copies() {
    cutlass::arch::cpasync_barrier_arrive_noinc(&state);
    arrive();
  }
  // Before an arrival, this makes the phase wait also for that many bytes from the copy engine.
  __device__ void include_bytes(uint32_t bytes) { Impl::expect_transaction(&state, bytes); }
  // Until the phase of that parity has ended.
  __device__ void wait(uint32_t parity) { Impl::wait(&state, parity); }
};

// True in one lane. The compiler knows that, and issues what follows once.
__device__ __forceinline__ bool elect_one() { return cute::elect_one_sync(); }

using TensorMap = CUtensorMap;

// Of five axes, the first contiguous, in boxes of `rows` by `columns` of the first two.
inline TensorMap tensor_map(char* data, const Axis& axes, uint32_t columns, uint32_t rows,
                            bool swizzled) {
  static const auto encode = [] {
    void* function;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault));
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  cuuint64_t sizes[5], strides[5];
  for (int i = 0; i < 5; ++i) {
    sizes[i] = axes[i].size;
    strides[i] = axes[i].size > 1 ? axes[i].stride : 16;
  }
  const cuuint32_t box[5] = {columns, rows, 1, 1, 1}, steps[5] = {1, 1, 1, 1, 1};
  TensorMap map;
  const auto type =
      axes[0].stride == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  const auto swizzle = swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE;
  require(encode(&map, type, 5, data, sizes, strides + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                 swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                 CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS,
          "the copy engine cannot address the cache");
  return map;
}

// Starts copying the box at these coordinates. What lies outside the tensor arrives as zeros.
__device__ __forceinline__ void copy_box(void* shared, const TensorMap& map, Barrier& barrier,
                                         bool read_once, const uint32_t (&at)[5]) {
  using Hint = cute::TMA::CacheHintSm90;
  const Hint hint = read_once ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL;
  cute::SM90_TMA_LOAD_5D::copy(&map, &barrier.state, uint64_t(hint), shared, at[0], at[1], at[2],
                               at[3], at[4]);
}

__device__ __forceinline__ void sync_named(uint32_t barrier, uint32_t threads) {
  cutlass::arch::NamedBarrier::sync(threads, cutlass::arch::ReservedNamedBarriers(barrier));
}

// The same for warps that reach it in different parts of the code.
__device__ __forceinline__ void sync_apart(uint32_t barrier, uint32_t threads) {
  using namespace cutlass::arch;
  NamedBarrier(threads, ReservedNamedBarriers(barrier)).arrive_and_wait_unaligned();
}

// Makes this thread's ordinary writes to shared memory visible to `wgmma`.
__device__ __forceinline__ void fence_for_wgmma() { cutlass::arch::fence_view_async_shared(); }

template <uint32_t Left>
__device__ __forceinline__ void give_up_registers() {
  cutlass::arch::warpgroup_reg_dealloc<Left>();
}
template <uint32_t Total>
__device__ __forceinline__ void take_registers() {
  cutlass::arch::warpgroup_reg_alloc<Total>();
}

// A matrix in shared memory whose rows are 128 swizzled bytes. A transposed one continues in
// further such panels, `panel_bytes` apart.
struct Descriptor {
  uint32_t low;

  __device__ explicit Descriptor(uint32_t address, uint32_t panel_bytes = 16)
      : low(address / 16 % (1 << 14) | panel_bytes / 16 << 16) {}
  __device__ Descriptor operator+(uint32_t bytes) const {
    Descriptor moved = *this;
    moved.low += bytes / 16;
    return moved;
  }
  // The high half names the swizzle, and the 1,024 bytes from eight rows to the next.
  __device__ uint64_t bits() const { return uint64_t{1 << 30 | 1024 / 16} << 32 | low; }
};

namespace gmma {

using cute::SM90::GMMA::Major;
using cute::SM90::GMMA::ScaleOut;

template <class T, uint32_t N, Major B>
struct Atoms;

#define JAXKV_ATOMS(T, N)                                                            \
  template <Major B>                                                                 \
  struct Atoms<T, N, B> {                                                            \
    using Registers = cute::SM90::GMMA::MMA_64x##N##x16_F32##T##T##_RS<Major::K, B>; \
    using Shared = cute::SM90::GMMA::MMA_64x##N##x16_F32##T##T##_SS<Major::K, B>;    \
  }
JAXKV_ATOMS(BF16, 64);
JAXKV_ATOMS(BF16, 128);
JAXKV_ATOMS(F16, 64);
JAXKV_ATOMS(F16, 128);
#undef JAXKV_ATOMS

// An FP8 product is 32 deep, and so takes as many bytes as the others.
template <>
struct Atoms<E4M3, 64, Major::K> {
  using Registers = cute::SM90::GMMA::MMA_64x64x32_F32E4M3E4M3_RS_TN<>;
};

template <class Atom, size_t... I, class... Operands>
__device__ __forceinline__ void fma(float* c, bool adds, std::index_sequence<I...>,
                                    Operands... ab) {
  Atom::fma(ab..., c[I]..., adds ? ScaleOut::One : ScaleOut::Zero);
}

}  // namespace gmma

// Starts c = a b, or c += a b, for 64 x 16 by 16 x 2N. In memory, b's rows are the result's
// columns, unless it is `Transposed`. `a` is four registers, as for `multiply_add`.
template <class T, bool Transposed, uint32_t N>
__device__ __forceinline__ void wgmma(float (&c)[N], const uint32_t* a, Descriptor b, bool adds) {
  using Atom =
      typename gmma::Atoms<T, 2 * N, Transposed ? gmma::Major::MN : gmma::Major::K>::Registers;
  gmma::fma<Atom>(c, adds, std::make_index_sequence<N>(), a[0], a[1], a[2], a[3], b.bits());
}

template <class T, bool Transposed = false, uint32_t N>
__device__ __forceinline__ void wgmma(float (&c)[N], Descriptor a, Descriptor b, bool adds) {
  using Atom =
      typename gmma::Atoms<T, 2 * N, Transposed ? gmma::Major::MN : gmma::Major::K>::Shared;
  gmma::fma<Atom>(c, adds, std::make_index_sequence<N>(), a.bits(), b.bits());
}

// Keeps the compiler from moving any use of these registers across this point.
template <uint32_t N>
__device__ __forceinline__ void pin(float (&c)[N]) {
  JAXKV_UNROLL
  for (uint32_t i = 0; i < N; ++i) cute::warpgroup_fence_operand(c[i]);
}

// A batch of products into `c` stands between these two.
template <uint32_t N>
__device__ __forceinline__ void begin_products(float (&c)[N]) {
  pin(c);
  cute::warpgroup_arrive();
}
__device__ __forceinline__ void close_products() { cute::warpgroup_commit_batch(); }

// Waits for the batch into `c`, which `Later` batches follow.
template <int Later, uint32_t N>
__device__ __forceinline__ void await_products(float (&c)[N]) {
  cute::warpgroup_wait<Later>();
  pin(c);
}

}  // namespace jaxkv
