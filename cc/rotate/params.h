// QK norm and RoPE of a projection's heads, on their way to dense arrays or into a cache.
#pragma once

#include "core/format.h"

namespace jaxkv::rotate {

// Values that a thread moves at once. Plans that store have rows of whole pairs of these.
constexpr uint32_t kPiece = 8;

JAXKV_INLINE float load_float(const char* array, Code type, uint64_t at) {
  float x = 0;
  visit<16, 32>(type, [&](auto t) {
    x = Chunk<decltype(t), 1>::load(array + at * (t.kBits / 8)).decode().at[0];
  });
  return x;
}

// One value of a rotated pair. For the pair's first, `sin` is negated.
JAXKV_INLINE float turn(float own, float other, float cos, float sin) {
  return fmaf(own, cos, other * sin);
}

// Q, K or V. A dense result counts as a plain cache whose slots are the rows.
struct Part {
  const char* source;   // [rows, heads, width], with rows `row_bytes` apart
  const char* weights;  // [width], or null for no norm
  uint32_t row_bytes;
  Divisor heads;
  uint32_t width;
  uint32_t pairs;  // that rotate
  bool converts;   // whether the codes have another type than the source
  Indices slots, layers;
  KvView kv;

  JAXKV_INLINE const char* row(uint32_t at) const { return source + uint64_t{at} * row_bytes; }
};

enum { kQuery, kKey, kValue };

struct RotateParams {
  uint32_t rows, num_parts;
  const char *cos, *sin;  // [rows, pairs]
  Code type, angle_type, weight_type;
  float eps;
  bool interleaved;
  bool in_pieces;  // a warp can hold a head in whole pieces; otherwise all results are dense
  bool aligned;    // sources, angles and weights allow 16-byte accesses
  Part parts[3];

  // The rest goes value by value, for the CPU back end and for heads that are not `in_pieces`.
  JAXKV_INLINE float input(const Part& part, uint32_t row, uint32_t head, uint32_t column) const {
    return load_float(part.row(row), type, head * part.width + column);
  }

  JAXKV_INLINE float norm_factor(const Part& part, float squares) const {
#ifdef __CUDA_ARCH__
    return rsqrtf(__fdividef(squares, part.width) + eps);
#else
    return 1 / sqrtf(squares / part.width + eps);
#endif
  }

  // Writes one finished value of a head whose results start at `to`.
  JAXKV_INLINE void finish(const Part& part, uint32_t row, uint32_t head, uint32_t column,
                           float factor, char* to) const {
    auto normed = [&](uint32_t at) {
      const float x = input(part, row, head, at);
      return part.weights ? x * factor * load_float(part.weights, weight_type, at) : x;
    };
    float x = normed(column);
    if (column < 2 * part.pairs) {
      const bool second = interleaved ? column % 2 : column >= part.pairs;
      const uint32_t apart = interleaved ? 1 : part.pairs;
      const uint32_t pair = interleaved ? column / 2 : column - second * apart;
      const uint64_t angle = uint64_t{row} * part.pairs + pair;
      const float sine = load_float(sin, angle_type, angle);
      x = turn(x, normed(second ? column - apart : column + apart),
               load_float(cos, angle_type, angle), second ? sine : -sine);
    }
    visit<16, 32>(type, [&](auto t) {
      Chunk<decltype(t), 1>::encode({x}).store(to + uint64_t{column} * (t.kBits / 8));
    });
  }
};

void run(const RotateParams& params, Stream stream);

}  // namespace jaxkv::rotate
