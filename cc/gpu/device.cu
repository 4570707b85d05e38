#include "gpu/device.h"
#include "gpu/launch.h"

namespace jaxkv {

Device& this_device() {
  static Device* const devices = [] {
    int count;
    check(cudaGetDeviceCount(&count));
    return new Device[count];
  }();
  return devices[current_device()];
}

void load_once(uint64_t call, const std::function<void()>& load) {
  Device& device = this_device();
  if (std::lock_guard lock(device.mutex); device.loaded.count(call)) return;
  load();
  std::lock_guard lock(device.mutex);
  device.loaded.insert(call);
}

}  // namespace jaxkv
