// Clusters: neighbouring thread blocks that run together, and read each other's shared memory.
// Before sm_90, a cluster is one thread block.
#pragma once

#include "gpu/launch.h"

namespace jaxkv {

constexpr uint32_t kLargestCluster = 8;

template <class Kernel>
uint32_t largest_cluster(Kernel kernel) {
  return can_start_early(kernel) ? kLargestCluster : 1;  // Both came with sm_90.
}

// As `launch_with`. `shape` divides the grid, and its size is at most `largest_cluster`.
template <class... Parameters, class... Arguments>
void launch_clusters(dim3 shape, bool early, void (*kernel)(Parameters...), Grid grid,
                     Stream stream, const Arguments&... arguments) {
  if (shape.x * shape.y == 1) return launch_with(early, kernel, grid, stream, arguments...);
  if (!prepare_launch(reinterpret_cast<const void*>(kernel), grid.shared_bytes, stream)) return;
  cudaLaunchAttribute options[] = {{cudaLaunchAttributeClusterDimension},
                                   {cudaLaunchAttributeProgrammaticStreamSerialization}};
  options[0].val.clusterDim = {shape.x, shape.y, 1};
  options[1].val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{grid.blocks,       grid.threads,
                            grid.shared_bytes, static_cast<cudaStream_t>(stream),
                            options,           1u + early};
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

struct Cluster {
  uint32_t size, rank;

  // `__syncthreads` for all its thread blocks. None may end while another still reads its memory.
  __device__ __forceinline__ void sync() const {
#if __CUDA_ARCH__ >= 900
    if (size > 1) {
      __cluster_barrier_arrive();
      return __cluster_barrier_wait();
    }
#endif
    __syncthreads();
  }

  // The same place in another thread block's shared memory.
  template <class T>
  __device__ __forceinline__ const T* in_block(uint32_t other, const T* shared) const {
#if __CUDA_ARCH__ >= 900
    // With `__cluster_map_shared_rank`, nvcc 13.2 drops the base of `shared` where `size` is 1.
    if (size > 1) asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(other));
#endif
    return shared;
  }
};

}  // namespace jaxkv
