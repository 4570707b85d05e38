// Queries and outputs of any type as float32, for the CPU back end and the generic kernel.
#pragma once

#include "attention/params.h"

namespace jaxkv {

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
