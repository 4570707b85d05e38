// Yardsticks as XLA FFI handlers: the least a kernel can do, the plainest copy kernel, and the
// driver's own copy.

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace {

ffi::Error ToError(cudaError_t status) {
  if (status == cudaSuccess) return ffi::Error::Success();
  return ffi::Error::Internal(cudaGetErrorString(status));
}

__global__ void WriteWord(uint32_t* word) { *word = 1; }

// The result aliases the operand, so calls form a chain, as stores to one cache do.
ffi::Error Touch(cudaStream_t stream, ffi::AnyBuffer, ffi::Result<ffi::AnyBuffer> buffer) {
  WriteWord<<<1, 1, 0, stream>>>(static_cast<uint32_t*>(buffer->untyped_data()));
  return ToError(cudaGetLastError());
}

// Either side may be in device or pinned host memory. The result aliases the first operand.
ffi::Error Copy(cudaStream_t stream, ffi::AnyBuffer, ffi::AnyBuffer source,
                ffi::Result<ffi::AnyBuffer> target) {
  if (source.size_bytes() != target->size_bytes()) {
    return ffi::Error::InvalidArgument("source and target differ in size");
  }
  return ToError(cudaMemcpyAsync(target->untyped_data(), source.untyped_data(), source.size_bytes(),
                                 cudaMemcpyDefault, stream));
}

__global__ void CopyWords(uint4* target, const uint4* source) {
  size_t at = size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  target[at] = source[at];
}

// On the device, of a multiple of 2 KiB.
ffi::Error Stream(cudaStream_t stream, ffi::AnyBuffer, ffi::AnyBuffer source,
                  ffi::Result<ffi::AnyBuffer> target) {
  CopyWords<<<std::min(source.size_bytes(), target->size_bytes()) / 2048, 128, 0, stream>>>(
      static_cast<uint4*>(target->untyped_data()), static_cast<uint4*>(source.untyped_data()));
  return ToError(cudaGetLastError());
}

auto BindAliased() {
  return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>().Arg<ffi::AnyBuffer>();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(benchmark_touch, Touch, BindAliased().Ret<ffi::AnyBuffer>(),
                              {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(benchmark_copy, Copy,
                              BindAliased().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(benchmark_stream, Stream,
                              BindAliased().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>());
