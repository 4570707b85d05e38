// Queries of any type as float32, for the CPU back end and the generic kernel.
#pragma once

#include "indexer/params.h"

namespace jaxkv::indexer {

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
