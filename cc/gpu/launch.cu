#include "gpu/device.h"
#include "gpu/launch.h"

namespace jaxkv {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  std::string message = cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion) {
    message += ". This build serves compute capabilities " JAXKV_CUDA_ARCHITECTURES
               "; reinstall with JAXKV_CUDA_ARCHITECTURES set to this GPU's";
  }
  throw std::runtime_error(message);
}

void require_driver() {
  int driver;  // 0 without one, as when a program is exported for another machine
  check(cudaDriverGetVersion(&driver));
  if (driver == 0 || driver / 1000 >= CUDART_VERSION / 1000) return;
  throw std::runtime_error("this jaxkv was built with CUDA " +
                           std::to_string(CUDART_VERSION / 1000) + ", but the driver serves CUDA " +
                           std::to_string(driver / 1000) +
                           "; update the driver, or reinstall with CUDACXX set to an older nvcc");
}

int current_device() {
  int device;
  check(cudaGetDevice(&device));
  return device;
}

int attribute(cudaDeviceAttr name) {
  int value;
  check(cudaDeviceGetAttribute(&value, name, current_device()));
  return value;
}

void allow_shared(const void* kernel, size_t bytes) {
  if (bytes <= 32 << 10) return;
  const std::lock_guard lock(this_device().mutex);
  cudaFuncAttributes now;
  check(cudaFuncGetAttributes(&now, kernel));
  if (bytes <= size_t(now.maxDynamicSharedSizeBytes)) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
}

bool prepare_launch(const void* kernel, size_t shared_bytes, Stream stream) {
  allow_shared(kernel, shared_bytes);
  if (stream != kLoadOnly) return true;
  cudaFuncAttributes unused;
  check(cudaFuncGetAttributes(&unused, kernel));  // which loads it
  return false;
}

}  // namespace jaxkv
