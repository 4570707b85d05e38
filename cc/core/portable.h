// The few things that host and device code spell differently, and small integer helpers.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>
#include <stdexcept>
#include <string>

#ifdef __CUDACC__
#define JAXKV_INLINE __host__ __device__ __forceinline__
// Before a template that calls a function of either side, the host's or the device's.
#define JAXKV_EITHER_SIDE _Pragma("nv_exec_check_disable")
#else
#define JAXKV_INLINE inline
#define JAXKV_EITHER_SIDE
#endif

#ifdef __CUDA_ARCH__
#define JAXKV_UNROLL _Pragma("unroll")
#define JAXKV_NO_UNROLL _Pragma("unroll 1")
#else
#define JAXKV_UNROLL
#define JAXKV_NO_UNROLL
#endif

namespace jaxkv {

// The CUDA stream to enqueue on. The CPU back end ignores it.
using Stream = void*;

// In place of a stream: load the kernels, set their attributes and make streams, but enqueue
// nothing.
inline const Stream kLoadOnly = const_cast<Stream*>(&kLoadOnly);

// These two are of the CUDA back end alone. This one throws if the driver is too old for the build.
void require_driver();
// Calls `load`, unless it has already succeeded for that `call` on the current device.
void load_once(uint64_t call, const std::function<void()>& load);

[[noreturn]] inline void malformed(const std::string& what) {
  throw std::invalid_argument("malformed plan: " + what);
}

// Guards memory against a malformed plan. Python refuses bad input long before this.
inline void require(bool condition, const char* what) {
  if (!condition) malformed(what);
}

// The largest power of two up to 16 that divides these addresses and strides.
template <class... Offsets>
JAXKV_INLINE int alignment(Offsets... offsets) {
  uintptr_t bits = (uintptr_t(offsets) | ... | 16);
  return bits & -bits;
}

constexpr int64_t kMaxIndex = INT32_MAX;

JAXKV_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

constexpr uint32_t ceil_log2(uint64_t n) {
  uint32_t log = 0;
  while ((uint64_t{1} << log) < n) ++log;
  return log;
}

template <class T>
JAXKV_INLINE constexpr T least(T a, T b) {
  return b < a ? b : a;
}

template <class T>
JAXKV_INLINE constexpr T greatest(T a, T b) {
  return a < b ? b : a;
}

JAXKV_INLINE uint32_t count_bits(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __popc(bits);
#else
  return __builtin_popcount(bits);
#endif
}

JAXKV_INLINE uint32_t multiply_high(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
  return __umulhi(a, b);
#else
  return uint64_t{a} * b >> 32;
#endif
}

template <class To, class From>
JAXKV_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Memory access by value. On the device the address must be aligned for T.
template <class T>
JAXKV_INLINE T read(const char* address) {
#ifdef __CUDA_ARCH__
  return *reinterpret_cast<const T*>(address);
#else
  T value;
  memcpy(&value, address, sizeof value);
  return value;
#endif
}

template <class T>
JAXKV_INLINE void write(char* address, const T& value) {
#ifdef __CUDA_ARCH__
  *reinterpret_cast<T*>(address) = value;
#else
  memcpy(address, &value, sizeof value);
#endif
}

}  // namespace jaxkv
