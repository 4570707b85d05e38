// A latent cache's rows, as panels of 64 values: codes and at most one panel of bfloat16, or
// 16-bit values alone.
#pragma once

#include "attention/pages.h"

namespace jaxkv {

constexpr uint32_t kPanel = 64, kMostPanels = 10, kValuePanels = 8;

struct LatentRows {
  Pages codes, scales;
  uint32_t panels, coded_panels;
  uint32_t tail;       // the byte at which the 16-bit values start
  uint32_t last_byte;  // of a row of codes
  // A row's scales fill up to four words, or with e4m3 scales one for each panel. Each panel's are
  // in one of them, from which a byte permutation takes them. For each run of 16 values, the word
  // is first shifted by its byte of `run_shifts`.
  uint32_t last_scale_word, run_shifts, scale_shift;
  struct {
    uint32_t word, permutation;
  } panel_scales[kMostPanels];
  bool read_once;  // so L2 should keep other data

  // None unless the latent kernels can read this cache for this query.
  static std::optional<LatentRows> of(const AttentionParams& a) {
    const KvView& kv = a.key;
    const uint32_t bits = bits_of(kv.code), coded = bits < 16 ? kv.coded : 0;
    const uint32_t group = kv.group.value < kv.width ? kv.group.value : 1 << 30;
    const uint32_t tail = coded ? kv.tail : 0, scale_bytes = bytes_of(kv.scale);
    const bool fits = (kv.width | coded) % kPanel == 0 && kv.width <= kMostPanels * kPanel &&
                      a.value.width % 8 == 0 && a.value.width <= kValuePanels * kPanel;
    const uint32_t scale_words = ceil_div(ceil_div(coded, group) * scale_bytes, 4);
    const bool scaled =
        !scale_bytes ||
        (count_bits(group) == 1 && ceil_div(coded, group) <= kv.scales.column.size &&
         (kv.scale == Scale::kE4M3 ? bits == 4 && group == 16 : scale_words <= 4) &&
         group >= 16 * scale_bytes && kv.scales.alignment() >= 4);
    const auto codes = Pages::of(a, kv.codes, 16);
    const auto scales = scale_bytes ? Pages::of(a, kv.scales, scale_bytes) : Pages{};
    if (!fits || !scaled || !codes || !scales || !kv.vectorizable || kv.codes.column.rank != 1 ||
        tail % 16 || a.type != (bits < 16 ? Code::kBF16 : kv.code) ||
        kv.width - kv.coded > (coded ? kPanel : 0)) {
      return {};
    }
    LatentRows rows{*codes, *scales, kv.width / kPanel, coded / kPanel, tail};
    rows.last_byte = (coded < kv.width ? tail + 2 * kPanel : coded * bits / 8) - 1;
    rows.last_scale_word = greatest(scale_words, 1u) - 1;
    rows.scale_shift = scale_bytes == 1 ? 23 : 0;
    for (uint32_t run = 0; run < 4; ++run) rows.run_shifts |= 16 * run / group * 8 << 8 * run;
    for (uint32_t i = 0; i < rows.coded_panels; ++i) {
      const uint32_t byte = i * kPanel / group * scale_bytes;
      rows.panel_scales[i] = {byte / 4, scale_bytes == 1 ? 0x4440 + byte % 4 : 0x3210};
    }
    return rows;
  }
};

}  // namespace jaxkv
