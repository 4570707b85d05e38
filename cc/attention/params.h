// Causal attention of a few query tokens for each sequence over a paged cache.
#pragma once

#include "core/format.h"

namespace jaxkv {

// Head sizes are multiples of the first, up to the second.
constexpr uint32_t kHeadStep = 16, kWidestHead = 256;

// The workers that hold partial results of one sequence.
struct alignas(8) Workers {
  uint32_t first, last;
};

// The positions that any query of a sequence sees.
struct Extent {
  uint32_t begin, end;
  int32_t length;
};

struct Attention {
  uint32_t batch, tokens;
  Divisor group;  // query heads for each head of the cache
  Divisor block_size;
  uint32_t table_width, window;
  float scale, soft_cap;  // a cap of 0 is none
  Code type;              // of the query and the output
  KvView key, value;
  Indices layers;
  const int32_t* tables;   // [batch, table_width]
  const int32_t* lengths;  // [batch]
  const char* query;       // [batch, lines, key.width]
  char* output;            // [batch, lines, value.width]

  // Scratch. A worker leaves at most two sequences unfinished: its first and its last.
  uint32_t workers;
  float* partials;   // [workers, 2, lines, partial_width]
  Workers* holders;  // [batch]

  // A line is one query head of one token.
  JAXKV_INLINE uint32_t lines() const { return tokens * key.codes.heads * group.value; }
  // Weighted values, then the logarithm of their unit and the sum of the weights, then padding.
  JAXKV_INLINE uint32_t partial_width() const { return value.width + 4; }

  JAXKV_INLINE float* partial(uint32_t worker, bool opens_sequence, uint32_t line) const {
    return partials + (uint64_t{2 * worker + opens_sequence} * lines() + line) * partial_width();
  }

  JAXKV_INLINE Extent extent(uint32_t sequence) const {
    int32_t length = lengths[sequence] > 0 ? lengths[sequence] : 0;
    uint32_t capacity = table_width * block_size.value, reach = window + tokens - 1;
    uint32_t end = uint32_t(length) < capacity ? length : capacity;
    uint32_t begin = uint32_t(length) > reach ? length - reach : 0;
    return {begin < end ? begin : end, end, length};
  }
};

void attend(const Attention& attention, Stream stream);

}  // namespace jaxkv
