// A latent cache's rows, as panels of 64 values: first those of codes, then those of 16-bit values.
#pragma once

#include <optional>

#include "attention/params.h"

namespace jaxkv {

constexpr uint32_t kPanel = 64, kMostPanels = 10, kValuePanels = 8;

struct LatentRows {
  uint32_t panels, coded_panels;
  uint32_t tail;         // the byte at which the 16-bit values start
  uint32_t bytes;        // of codes, 16-bit values and any scales between them
  uint32_t group_shift;  // from a column to its scale's index
  uint32_t tune = getenv("TUNE") ? atoi(getenv("TUNE")) : 0;

  // None unless the latent kernels can read this cache for this query.
  static std::optional<LatentRows> of(const AttentionParams& a) {
    const KvView& kv = a.key;
    const uint32_t bits = bits_of(kv.code), coded = bits < 16 ? kv.coded : 0;
    const uint32_t group = kv.group.value < kv.width ? kv.group.value : 1 << 30;
    const uint32_t tail = coded ? kv.tail : 0;
    const bool fits = (kv.width | coded) % kPanel == 0 && kv.width <= kMostPanels * kPanel &&
                      a.value.width % 8 == 0 && a.value.width <= kValuePanels * kPanel;
    const bool scaled = kv.scale == Scale::kNone ||
                        (count_bits(group) == 1 && ceil_div(coded, group) <= kv.scales.column.size);
    if (!fits || !scaled || !kv.vectorizable || kv.codes.column.rank != 1 || tail % 16 ||
        a.type != (bits < 16 ? Code::kBF16 : kv.code) || (!coded && kv.coded < kv.width)) {
      return {};
    }
    const uint32_t bytes = coded < kv.width ? tail + 2 * (kv.width - coded) : coded * bits / 8;
    return LatentRows{kv.width / kPanel, coded / kPanel, tail, bytes, uint32_t(ceil_log2(group))};
  }
};

}  // namespace jaxkv
