// Scores and chooses for as many tokens at a time as scratch holds, with the kernel that suits this
// GPU and these addresses.
#include "gpu/launch.h"
#include "indexer/kernels.h"

namespace jaxkv::indexer {
namespace {

// The plan chose from shapes. A cache that is a slice of a larger array may still be misaligned.
bool tensor_cores_serve(const SelectParams& s) {
  const KvView& kv = s.keys;
  const bool is_16_bits = kv.code == Code::kBF16 || kv.code == Code::kF16;
  const bool is_plain = kv.scale == Scale::kNone && (is_16_bits || kv.code == Code::kE4M3);
  const bool one_scale =
      kv.scale == Scale::kFloat && kv.code == Code::kE4M3 && kv.scales.column.size == 1;
  const bool four_scales = kv.scale == Scale::kExponent && kv.scales.column.size == 4 &&
                           (kv.code == Code::kE4M3 || kv.code == Code::kE2M1);
  const bool query_fits = s.type == Code::kE4M3 || s.type == Code::kBF16 ||
                          (s.type == Code::kF16 && kv.code != Code::kBF16);
  return (is_plain || ((one_scale || four_scales) && kv.scales.alignment() >= 4)) && query_fits &&
         s.heads <= kHeads && kv.width <= kWidth && kv.width % 32 == 0 &&
         kv.codes.column.rank == 1 && kv.codes.column.step[0] == 1 + is_16_bits &&
         kv.codes.alignment() >= 4;
}

auto scoring_kernel(const SelectParams& s) {
  switch (tensor_cores_serve(s) ? s.kernel : Kernel::kGeneric) {
    case Kernel::kTensorCores:
#ifdef JAXKV_HOPPER
      if (attribute(cudaDevAttrComputeCapabilityMajor) == 9) return score_sm90;
#endif
      [[fallthrough]];
    case Kernel::kTensorCoresSm80:
      return score_sm80;
    case Kernel::kGeneric:
      break;
  }
  return score_generic;
}

}  // namespace

void top_k(const TopKParams& t, Stream stream) { launch_top_k(t, false, stream); }

void select(const SelectParams& s, Stream stream) {
  const auto score = scoring_kernel(s);
  for (uint32_t first = 0; first < s.num_tokens; first += s.round_tokens) {
    const Round round{first, least(s.round_tokens, s.num_tokens - first)};
    score(s, round, stream);
    launch_top_k(s.choice(round), true, stream);
  }
}

}  // namespace jaxkv::indexer
