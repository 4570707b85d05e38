// Rows of any layout and format as float32, a run of values at a time.
#pragma once

#include "core/format.h"

namespace jaxkv {

constexpr uint32_t kNoSlot = ~0u;
constexpr uint32_t kRun = 16;

// The values of a row from `column` on, which is a multiple of `kRun`. Zeros stand for `kNoSlot`,
// and for those past the end of the row as it is stored.
JAXKV_INLINE Floats<kRun> load_run(const KvView& kv, uint32_t layer, uint32_t slot, uint32_t head,
                                   uint32_t column) {
  Floats<kRun> x{};
  if (slot == kNoSlot || column >= kv.width) return x;
  const char* row = kv.codes.row(layer, slot, head);
  if (column >= kv.coded) {
    return Chunk<BF16, kRun>::load(row + kv.tail + (column - kv.coded) * 2, 2, kv.vectorizable)
        .decode();
  }
  const bool one_run = kv.codes.column.rank == 1 && column + kRun <= kv.width;
  visit(kv.code, [&](auto code) {
    using T = decltype(code);
    if (T::kBits == 4 || (one_run && kv.vectorizable)) {
      x = kv.load_codes<T, kRun>(row, column).decode();
    } else {
      JAXKV_UNROLL
      for (uint32_t i = 0; i < kRun; ++i) {
        if (column + i >= kv.width) break;
        x.at[i] = Chunk<T, 1>::load(row + kv.codes.column(column + i)).decode().at[0];
      }
    }
  });
  return x * kv.load_scale(layer, slot, head, column / kv.group);
}

}  // namespace jaxkv
