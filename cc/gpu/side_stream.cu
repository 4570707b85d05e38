#include <map>
#include <mutex>

#include "gpu/launch.h"
#include "gpu/side_stream.h"
#include "moves/params.h"

namespace jaxkv {
namespace {

// Lives as long as the process: CUDA may be shut down before a destructor would run.
struct SideStream {
  cudaStream_t stream;
  cudaEvent_t event;

  SideStream() {
    // At the highest priority, its few blocks need not wait behind a step's many.
    int lowest, highest;
    check(cudaDeviceGetStreamPriorityRange(&lowest, &highest));
    check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest));
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  }

  // A wait refers to the latest record before it, so one event serves every hand-over.
  void order(Stream first, Stream then) const {
    check(cudaEventRecord(event, static_cast<cudaStream_t>(first)));
    check(cudaStreamWaitEvent(static_cast<cudaStream_t>(then), event));
  }
};

std::mutex mutex;
std::map<int, SideStream> by_device;

}  // namespace

void beside(Stream stream, const std::function<void(Stream)>& enqueue) {
  std::lock_guard lock(mutex);
  const SideStream& side = by_device[current_device()];
  side.order(stream, side.stream);
  enqueue(side.stream);
}

void join(Stream stream) {
  std::lock_guard lock(mutex);
  const SideStream& side = by_device[current_device()];
  side.order(side.stream, stream);
}

}  // namespace jaxkv
