// One function for each custom call, defined in its feature's handler.cc. It reads the field "plan"
// of the call's attributes, and enqueues the work.
#pragma once

#include "xla/plan.h"

namespace jaxkv::targets {

void move(Plan& call, Stream stream);
void fork(Plan& call, Stream stream);
void join(Plan& call, Stream stream);
void quantize(Plan& call, Stream stream);
void dequantize(Plan& call, Stream stream);
void index_blocks(Plan& call, Stream stream);
void rescale(Plan& call, Stream stream);
void rotate(Plan& call, Stream stream);
void resolve(Plan& call, Stream stream);
void swap_in(Plan& call, Stream stream);
void top_k(Plan& call, Stream stream);
void select(Plan& call, Stream stream);
void attend(Plan& call, Stream stream);

}  // namespace jaxkv::targets
