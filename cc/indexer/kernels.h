// The launches of the indexer's kernels.
#pragma once

#include "indexer/params.h"

namespace jaxkv::indexer {

// Each fills `scored`, and that many of each token's `scores`.
void score_sm90(const SelectParams& params, Round round, Stream stream);
void score_sm80(const SelectParams& params, Round round, Stream stream);
void score_generic(const SelectParams& params, Round round, Stream stream);

void launch_top_k(const TopKParams& params, bool after_scores, Stream stream);

}  // namespace jaxkv::indexer
