// Starts the kernel that the plan names, in the form that suits this GPU and these addresses.
#include "attention/kernels.h"
#include "attention/latent/rows.h"
#include "attention/pages.h"

namespace jaxkv {
namespace {

// The plan chose from shapes. A cache that is a slice of a larger array may still be misaligned.
bool tensor_cores_serve(const AttentionParams& a) {
  const bool latent = Kernel::kLatentSmall <= a.kernel && a.kernel <= Kernel::kLatentSm80;
  if (bits_of(a.type) != 16 || latent != a.latent) return false;
  return latent ? LatentRows::of(a).has_value() : KvPages::of(a).has_value();
}

bool decode_serves(const AttentionParams& a) {
  if (a.masks || a.batch_invariant) return false;
  if (a.latent) return a.kernel != Kernel::kGeneric && a.heads() == 1;
  if (a.kernel != Kernel::kDecode) return false;
  const KvPages pages = *KvPages::of(a);
  return pages.key.aligned && pages.value.aligned;
}

}  // namespace

void attend(const AttentionParams& planned, Stream stream) {
  AttentionParams a = planned;
  if (!tensor_cores_serve(a)) a.kernel = Kernel::kGeneric;
  if (!decode_serves(a)) a.decode_tokens = 0;
  if (!a.latent && !a.starts && a.is_decode(a.tokens)) return attend_decode(a, stream);
  switch (a.kernel) {
    case Kernel::kDecode:
    case Kernel::kPrefill:
#ifdef JAXKV_HOPPER
      if (attribute(cudaDevAttrComputeCapabilityMajor) == 9) return attend_sm90(a, stream);
#endif
      [[fallthrough]];
    case Kernel::kPrefillSm80:
      return attend_sm80(a, stream);
    case Kernel::kLatent:
#ifdef JAXKV_HOPPER
      if (attribute(cudaDevAttrComputeCapabilityMajor) == 9 && a.type == Code::kBF16 &&
          a.key.width >= kValuePanels * kPanel) {
        return attend_latent_sm90(a, stream);
      }
#endif
      [[fallthrough]];
    case Kernel::kLatentSmall:
    case Kernel::kLatentSm80:
      return attend_latent_sm80(a, stream);
    case Kernel::kGeneric:
      return attend_generic(a, stream);
  }
}

}  // namespace jaxkv
