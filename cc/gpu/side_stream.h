// One private stream for each device, on which work runs beside XLA's.
#pragma once

#include "core/portable.h"

namespace jaxkv {

// The side stream, which now waits for all that `stream` holds so far.
Stream beside(Stream stream);

}  // namespace jaxkv
