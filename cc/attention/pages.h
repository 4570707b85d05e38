// A cache's rows in a form that takes one multiplication to address.
#pragma once

#include <numeric>
#include <optional>

#include "attention/params.h"
#include "gpu/launch.h"

namespace jaxkv {

// A token's row is a 32-bit number of units from its head's start, so one shuffle can pass it on.
struct Pages {
  uint32_t unit = 0;                        // bytes
  uint32_t token_step = 0, block_step = 0;  // units
  bool aligned = false;                     // rows are whole words of 16 bytes

  // None unless a row's place is a multiple of its block plus one of its token.
  static std::optional<Pages> of(const AttentionParams& a, const View& view, int64_t row_bytes) {
    const Digits<3>& slot = view.slot;
    const int64_t size = a.page_size.value;
    const int64_t token = size > 1 ? slot(1) : 0, block = slot.size > size ? slot(size) : 0;
    const int64_t unit = token || block ? std::gcd(token, block) : 16;
    const bool paged = slot.rank < 2 || (slot.rank == 2 && slot.place[0].value == size);
    if (!paged || unit > kMaxIndex || slot(slot.size - 1) / unit >= kNoSlot) return {};
    return Pages{uint32_t(unit), uint32_t(token / unit), uint32_t(block / unit),
                 alignment(view.alignment(), row_bytes) == 16};
  }

  __device__ uint32_t row(const AttentionParams& a, uint32_t slot) const {
    const uint32_t block = slot / a.page_size, token = slot - block * a.page_size.value;
    return slot == kNoSlot ? kNoSlot : block * block_step + token * token_step;
  }
};

struct KvPages {
  Pages key, value, scales[2];
  bool scale_words;  // each row's scales are whole words of 4 bytes

  // None unless each row is one run of whole groups of 8 codes and 8 bytes, and those are aligned.
  static std::optional<KvPages> of(const AttentionParams& a) {
    const int64_t bits = bits_of(a.key.code), bytes = ceil_div(bits, 8);
    KvPages pages{{}, {}, {}, true};
    for (const KvView* kv : {&a.key, &a.value}) {
      const Digits<2>& column = kv->codes.column;
      const int64_t row_bytes = kv->width * bits / 8;
      const int64_t scale_bytes = kv->width / kv->group * bytes_of(kv->scale);
      const auto codes = Pages::of(a, kv->codes, row_bytes);
      const auto scales = scale_bytes ? Pages::of(a, kv->scales, scale_bytes) : Pages{};
      if (bytes > 2 || kv->width > kWidestHead || column.rank != 1 || column.step[0] != bytes ||
          alignment(kv->codes.alignment(), row_bytes) < 8 * bytes || !codes || !scales) {
        return {};
      }
      (kv == &a.key ? pages.key : pages.value) = *codes;
      pages.scales[kv != &a.key] = *scales;
      pages.scale_words &= alignment(kv->scales.alignment(), scale_bytes) >= 4;
    }
    return pages;
  }
};

}  // namespace jaxkv
