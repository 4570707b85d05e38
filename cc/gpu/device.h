// What jaxkv keeps for each GPU. No lock is shared between two of them.
#pragma once

#include <cuda_runtime.h>

#include <mutex>
#include <unordered_set>

namespace jaxkv {

// Lives as long as the process: CUDA may be shut down before a destructor would run.
struct Device {
  std::mutex mutex;                     // guards the rest, and the attributes of its kernels
  std::unordered_set<uint64_t> loaded;  // the calls whose kernels are loaded
  cudaStream_t side_stream = nullptr;
  cudaEvent_t event = nullptr;
};

// The one whose context XLA made current for this handler.
Device& this_device();

}  // namespace jaxkv
