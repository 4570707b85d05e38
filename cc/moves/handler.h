// The part of a move's plan that other features' plans hold too.
#pragma once

#include "moves/params.h"
#include "xla/plan.h"

namespace jaxkv {

Region read_region(Plan& plan);

}  // namespace jaxkv
