// Hopper's warpgroup products and barriers, over CUTLASS's wrappers. Only for sm_90a.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "gpu/ptx.h"

namespace jaxkv {

constexpr uint32_t kWarpgroup = 4 * kWarp;

// An `mbarrier` in shared memory. A phase ends when all its arrivals have come.
class Barrier {
 public:
  __device__ void init(uint32_t arrivals) { Impl::init(&state_, arrivals); }
  __device__ void arrive() { Impl::arrive(&state_); }
  __device__ void arrive_after_copies() { cutlass::arch::cpasync_barrier_arrive_noinc(&state_); }
  // Until the phase of that parity has ended.
  __device__ void wait(uint32_t parity) { Impl::wait(&state_, parity); }

 private:
  using Impl = cutlass::arch::ClusterBarrier;
  uint64_t state_;
};

__device__ __forceinline__ void sync_named(uint32_t barrier, uint32_t threads) {
  cutlass::arch::NamedBarrier::sync(threads, cutlass::arch::ReservedNamedBarriers(barrier));
}
__device__ __forceinline__ void arrive_named(uint32_t barrier, uint32_t threads) {
  cutlass::arch::NamedBarrier::arrive(threads, cutlass::arch::ReservedNamedBarriers(barrier));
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
JAXKV_ATOMS(BF16, 256);
JAXKV_ATOMS(F16, 64);
JAXKV_ATOMS(F16, 128);
JAXKV_ATOMS(F16, 256);
#undef JAXKV_ATOMS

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

template <class T, uint32_t N>
__device__ __forceinline__ void wgmma(float (&c)[N], Descriptor a, Descriptor b, bool adds) {
  using Atom = typename gmma::Atoms<T, 2 * N, gmma::Major::K>::Shared;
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
