// One private stream for each device, on which work runs beside XLA's.
#pragma once

#include <functional>

#include "core/portable.h"

namespace jaxkv {

// Calls `enqueue` with the side stream, which first waits for all that `stream` holds so far.
void beside(Stream stream, const std::function<void(Stream)>& enqueue);

}  // namespace jaxkv
