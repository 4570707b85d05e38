// Starts the kernel that the plan names, in the form that suits this GPU and these addresses.
#include "attention/kernels.h"
#include "attention/prefill/pages.h"

namespace jaxkv {
namespace {

// The plan chose from shapes. A cache that is a slice of a larger array may still be misaligned.
bool tensor_cores_serve(const AttentionParams& a) {
  return bits_of(a.type) == 16 && KvPages::of(a);
}

bool decode_serves(const AttentionParams& a) {
  require(!a.starts && !a.masks && !a.batch_invariant, "the decode kernel lacks an option");
  return a.key.vectorizable && a.value.vectorizable && (a.key.width | a.value.width) % 16 == 0;
}

}  // namespace

void attend(const AttentionParams& a, Stream stream) {
  switch (tensor_cores_serve(a) ? a.kernel : Kernel::kGeneric) {
    case Kernel::kDecode:
      if (decode_serves(a)) return attend_decode(a, stream);
      [[fallthrough]];
    case Kernel::kPrefill:
#ifdef JAXKV_HOPPER
      if (attribute(cudaDevAttrComputeCapabilityMajor) == 9) return attend_sm90(a, stream);
#endif
      [[fallthrough]];
    case Kernel::kPrefillSm80:
      return attend_sm80(a, stream);
    case Kernel::kGeneric:
      return attend_generic(a, stream);
  }
}

}  // namespace jaxkv
