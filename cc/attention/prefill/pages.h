// K's or V's rows in a form that takes one multiplication to address.
#pragma once

#include <numeric>
#include <optional>

#include "attention/params.h"
#include "gpu/launch.h"

namespace jaxkv {

// A token's row is a 32-bit number of units from its head's start, so one shuffle can pass it on.
struct Pages {
  uint32_t unit;                    // bytes
  uint32_t token_step, block_step;  // units
  bool aligned;                     // rows are whole words of 16 bytes; otherwise of 8

  // None unless each row is one run of such words. Only one-byte codes may need the shorter.
  static std::optional<Pages> of(const AttentionParams& a, const KvView& kv) {
    const View& view = kv.codes;
    const int64_t bytes = bits_of(kv.code) / 8, size = a.block_size.value;
    const int64_t token = size > 1 ? view.slot(1) : 0;
    const int64_t block = a.num_blocks > 1 ? view.slot(size) : 0;
    const int64_t unit = token || block ? std::gcd(token, block) : 16;
    const int word = alignment(view.alignment(), kv.width * bytes);
    const bool paged =
        view.slot.rank < 2 || (view.slot.rank == 2 && view.slot.place[0].value == size);
    const bool contiguous = view.column.rank == 1 && view.column.step[0] == bytes;
    const bool fits = unit <= kMaxIndex && view.slot(view.slot.size - 1) / unit < kNoSlot;
    if (bytes > 2 || kv.width > kWidestHead || word < 8 * bytes || !paged || !contiguous || !fits ||
        (bytes == 2 && kv.scale != Scale::kNone)) {
      return {};
    }
    return Pages{uint32_t(unit), uint32_t(token / unit), uint32_t(block / unit), word == 16};
  }

  __device__ uint32_t row(const AttentionParams& a, uint32_t slot) const {
    const uint32_t block = slot / a.block_size, token = slot - block * a.block_size.value;
    return slot == kNoSlot ? kNoSlot : block * block_step + token * token_step;
  }
};

struct KvPages {
  Pages key, value;

  explicit KvPages(const AttentionParams& a)
      : key(*Pages::of(a, a.key)), value(*Pages::of(a, a.value)) {}
};

}  // namespace jaxkv
