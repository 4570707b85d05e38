// Kernel launches, and CUDA errors as exceptions.
#pragma once

#include <cuda_runtime.h>

#include "core/portable.h"
#include "gpu/warp.h"

namespace jaxkv {

// Throws unless `status` is success.
void check(cudaError_t status);

// The device whose context XLA made current for this handler.
int current_device();
int attribute(cudaDeviceAttr name);
inline int multiprocessors() { return attribute(cudaDevAttrMultiProcessorCount); }

struct Grid {
  dim3 blocks, threads;
  size_t shared_bytes = 0;
};

// Past 48 KiB, static shared memory included, a kernel must ask for it. This never lowers its
// limit, which another thread's launch or a recorded graph may need.
void allow_shared(const void* kernel, size_t bytes);

// How many thread blocks of a kernel the GPU holds at once.
template <class Kernel>
uint32_t resident_blocks(Kernel kernel, uint32_t threads, size_t shared_bytes) {
  allow_shared(reinterpret_cast<const void*>(kernel), shared_bytes);
  int each;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, threads, shared_bytes));
  return each * multiprocessors();
}

// Returns whether to launch the kernel, which for `kLoadOnly` it only loads.
bool prepare_launch(const void* kernel, size_t shared_bytes, Stream stream);

template <class... Parameters, class... Arguments>
void launch_with(bool early, void (*kernel)(Parameters...), Grid grid, Stream stream,
                 const Arguments&... arguments) {
  if (!prepare_launch(reinterpret_cast<const void*>(kernel), grid.shared_bytes, stream)) return;
  cudaLaunchAttribute dependent{cudaLaunchAttributeProgrammaticStreamSerialization};
  dependent.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{grid.blocks,       grid.threads,
                            grid.shared_bytes, static_cast<cudaStream_t>(stream),
                            &dependent,        early};
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

template <class Kernel, class... Arguments>
void launch(Kernel kernel, Grid grid, Stream stream, const Arguments&... arguments) {
  launch_with(false, kernel, grid, stream, arguments...);
}

// Whether the kernel's code is for sm_90 or newer, which has programmatic dependent launch.
template <class Kernel>
bool can_start_early(Kernel kernel) {
  cudaFuncAttributes compiled;
  check(cudaFuncGetAttributes(&compiled, kernel));
  return compiled.ptxVersion >= 90;
}

// The kernel may then start while the one before it runs. It must call `await_previous_kernel`
// before it relies on that one's results, and some thread must do so before it ends.
template <class Kernel, class... Arguments>
void launch_early(Kernel kernel, Grid grid, Stream stream, const Arguments&... arguments) {
  launch_with(can_start_early(kernel), kernel, grid, stream, arguments...);
}

__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

__device__ __forceinline__ void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

}  // namespace jaxkv
