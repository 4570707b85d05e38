// Keys and queries of any type as float32, for the CPU back end and the generic kernel.
#pragma once

#include "indexer/params.h"

namespace jaxkv::indexer {

// A key's values from `column` on, which is a multiple of `kRun`. Zeros stand for those past its
// end.
JAXKV_INLINE Floats<kRun> load_run(const KvView& kv, uint32_t layer, uint32_t slot,
                                   uint32_t column) {
  Floats<kRun> x{};
  const char* row = kv.codes.row(layer, slot, 0);
  visit(kv.code, [&](auto code) {
    using T = decltype(code);
    const bool one_run = kv.codes.column.rank == 1 && column + kRun <= kv.width;
    if (one_run && (kv.vectorizable || T::kBits == 4)) {
      x = kv.load_codes<T, kRun>(row, column).decode();
      return;
    }
    JAXKV_UNROLL
    for (uint32_t i = 0; i < kRun; ++i) {
      if (column + i >= kv.width) break;
      x.at[i] = Chunk<T, 1>::load(row + kv.codes.column(column + i)).decode().at[0];
    }
  });
  return x * kv.load_scale(layer, slot, 0, column / kv.group);
}

JAXKV_INLINE float load_query(const SelectParams& s, uint32_t token, uint32_t head,
                              uint32_t column) {
  const uint64_t at = (uint64_t{token} * s.heads + head) * s.keys.width + column;
  float x = 0;
  visit<8, 32>(s.type, [&](auto type) {
    x = Chunk<decltype(type), 1>::load(s.query + at * (type.kBits / 8)).decode().at[0];
  });
  return x;
}

}  // namespace jaxkv::indexer
