// The launches of attention's kernels.
#pragma once

#include "attention/params.h"

namespace jaxkv {

void attend_decode(const AttentionParams& params, Stream stream);
void attend_sm80(const AttentionParams& params, Stream stream);
void attend_sm90(const AttentionParams& params, Stream stream);
void attend_latent_sm80(const AttentionParams& params, Stream stream);
void attend_latent_sm90(const AttentionParams& params, Stream stream);
void attend_generic(const AttentionParams& params, Stream stream);

}  // namespace jaxkv
