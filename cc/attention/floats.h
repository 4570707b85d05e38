// Rows of any layout and type as float32, for the CPU back end and the generic kernel.
#pragma once

#include "attention/params.h"

namespace jaxkv {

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

JAXKV_INLINE float load_query(const AttentionParams& a, uint32_t row, uint32_t column) {
  float x = 0;
  visit<16, 32>(a.type, [&](auto type) {
    const char* address = a.query + (uint64_t{row} * a.key.width + column) * (type.kBits / 8);
    x = Chunk<decltype(type), 1>::load(address).decode().at[0];
  });
  return x;
}

// Writes the values that lie within the row, from `column` on.
template <int V>
JAXKV_INLINE void store_output(const AttentionParams& a, uint32_t row, uint32_t column,
                               const Floats<V>& x) {
  visit<16, 32>(a.type, [&](auto type) {
    using T = decltype(type);
    char* address = a.output + (uint64_t{row} * a.value.width + column) * (T::kBits / 8);
    if (column + V <= a.value.width && alignment(address) >= Chunk<T, V>::kBytes) {
      return Chunk<T, V>::encode(x).store(address);
    }
    JAXKV_UNROLL
    for (int i = 0; i < V; ++i) {
      if (column + i >= a.value.width) break;
      Chunk<T, 1>::encode({x.at[i]}).store(address + i * (T::kBits / 8));
    }
  });
}

}  // namespace jaxkv
