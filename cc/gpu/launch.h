// Kernel launches, and CUDA errors as exceptions.
#pragma once

#include <cuda_runtime.h>

#include "core/portable.h"

namespace jaxkv {

constexpr int kWarp = 32;
constexpr uint32_t kWholeWarp = 0xFFFFFFFF;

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

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), Grid grid, Stream stream,
            const Arguments&... arguments) {
  cudaLaunchConfig_t config{grid.blocks, grid.threads, grid.shared_bytes,
                            static_cast<cudaStream_t>(stream)};
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace jaxkv
