// The instructions that kernels need beyond CUDA C++. All but FP8's exist from sm_80 on.
//
// A register holds a pair of 16-bit numbers. A warp holds an 8 x 8 matrix in one register: lane
// 4 * g + t has columns 2 * t and 2 * t + 1 of row g.
#pragma once

#include "core/chunk.h"
#include "gpu/warp.h"

namespace jaxkv {

// A kernel's dynamic shared memory.
template <class T>
__device__ __forceinline__ T& shared_storage() {
  extern __shared__ __align__(1024) char storage[];
  return *reinterpret_cast<T*>(storage);
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// `lane()`, read where it is written. What follows from it is then not moved out of a loop, to hold
// registers for a branch that is seldom taken.
__device__ __forceinline__ uint32_t lane_here() {
  uint32_t lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

__device__ __forceinline__ void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// From global memory that the kernel does not write. The load stays where it is written, however
// much later its result is used.
template <class T>
__device__ __forceinline__ T read_only(const char* address) {
  T x;
  if constexpr (sizeof(T) == 16) {
    asm volatile("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.words[0]), "=r"(x.words[1]), "=r"(x.words[2]), "=r"(x.words[3])
                 : "l"(address));
  } else {
    asm volatile("ld.global.nc.v2.u32 {%0, %1}, [%2];"
                 : "=r"(x.words[0]), "=r"(x.words[1])
                 : "l"(address));
  }
  return x;
}

// Starts a copy of 4, 8 or 16 bytes to shared memory. If they are not wanted, it reads nothing and
// writes zeros.
template <int Bytes>
__device__ __forceinline__ void copy_or_clear(uint32_t shared, const char* source, bool wanted) {
#define JAXKV_COPY(level)                                                    \
  asm volatile("{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async." level        \
               ".shared.global [%0], [%1], %3, p;}"                          \
               :                                                             \
               : "r"(shared), "l"(source), "r"(uint32_t{wanted}), "n"(Bytes) \
               : "memory")
  if constexpr (Bytes == 16) {
    JAXKV_COPY("cg");
  } else {
    JAXKV_COPY("ca");
  }
#undef JAXKV_COPY
}

// The same for 16 bytes that are read once: L2 is told to keep other data instead.
__device__ __forceinline__ void stream_or_clear(uint32_t shared, const char* source, bool wanted) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile(
      "{.reg .pred p; setp.eq.u32 p, %2, 0; "
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, p, %3;}"
      :
      : "r"(shared), "l"(source), "r"(uint32_t{wanted}), "l"(policy)
      : "memory");
}

// Makes one batch of the copies started since the last.
__device__ __forceinline__ void close_copies() { asm volatile("cp.async.commit_group;"); }

// Waits for the warp's batches, but for the last `Pending`.
template <int Pending>
__device__ __forceinline__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(Pending) : "memory");
  __syncwarp();
}

__device__ __forceinline__ void await_all_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// Four matrices from shared memory. Lane 8 * m + r gives the address of row r of matrix m.
template <bool Transposed>
__device__ __forceinline__ void load_matrices(uint32_t (&m)[4], uint32_t shared) {
#define JAXKV_LDMATRIX(option)                                                              \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])                             \
               : "r"(shared)                                                                \
               : "memory")
  if constexpr (Transposed) {
    JAXKV_LDMATRIX(".trans");
  } else {
    JAXKV_LDMATRIX("");
  }
#undef JAXKV_LDMATRIX
}

// c += a b, for 16 x 16 by 16 x 8. `a` is its top left, bottom left, top right and bottom right
// quarters; `b` is the transposes of b's halves; `c` is the top half, then the bottom.
template <class T>
__device__ __forceinline__ void multiply_add(float* c, const uint32_t* a, const uint32_t* b) {
#define JAXKV_MMA(type)                                                           \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type             \
               ".f32"                                                             \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                   \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (std::is_same_v<T, BF16>) {
    JAXKV_MMA("bf16");
  } else {
    JAXKV_MMA("f16");
  }
#undef JAXKV_MMA
}

__device__ __forceinline__ uint32_t transpose(uint32_t matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

// a * b + c, on pairs of float16.
__device__ __forceinline__ uint32_t fma_halves(uint32_t a, uint32_t b, uint32_t c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

#ifdef JAXKV_HARDWARE_FP8
// The low two codes and the high two, as pairs of float16.
__device__ __forceinline__ void e4m3_to_halves(uint32_t codes, uint32_t& low, uint32_t& high) {
  asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b;}"
      : "=r"(low), "=r"(high)
      : "r"(codes));
}
#endif

__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace jaxkv
