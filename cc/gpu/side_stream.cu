#include "gpu/device.h"
#include "gpu/launch.h"
#include "gpu/side_stream.h"
#include "moves/params.h"

namespace jaxkv {
namespace {

// Makes the device's side stream and its event, if this is their first use.
std::unique_lock<std::mutex> lock_side_stream(Device& device) {
  std::unique_lock lock(device.mutex);
  if (!device.event) check(cudaEventCreateWithFlags(&device.event, cudaEventDisableTiming));
  if (!device.side_stream) {
    // At the highest priority, its few blocks need not wait behind a step's many.
    int lowest, highest;
    check(cudaDeviceGetStreamPriorityRange(&lowest, &highest));
    check(cudaStreamCreateWithPriority(&device.side_stream, cudaStreamNonBlocking, highest));
  }
  return lock;
}

// A wait refers to the latest record before it, so one event serves every hand-over.
void order(const Device& device, Stream first, Stream then) {
  check(cudaEventRecord(device.event, static_cast<cudaStream_t>(first)));
  check(cudaStreamWaitEvent(static_cast<cudaStream_t>(then), device.event));
}

}  // namespace

Stream beside(Stream stream) {
  Device& device = this_device();
  const auto lock = lock_side_stream(device);
  if (stream == kLoadOnly) return stream;
  order(device, stream, device.side_stream);
  return device.side_stream;
}

void join(Stream stream) {
  Device& device = this_device();
  const auto lock = lock_side_stream(device);
  if (stream != kLoadOnly) order(device, device.side_stream, stream);
}

}  // namespace jaxkv
