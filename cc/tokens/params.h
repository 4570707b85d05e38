// Stores and loads that change the number type: casts, quantization and dequantization.
#pragma once

#include "core/format.h"
#include "tokens/block_index.h"

namespace jaxkv {

// Values in a chunk, for rows and groups that are multiples of it. Other rows go value by value.
constexpr int kChunk = 16;

struct Coding {
  uint32_t rows;
  uint32_t parts;
  Indices slots, layers;
  Code value;  // the type of the dense arrays
  bool chunked;
  char* dense[2];  // [rows, heads, width]
  Part part[2];

  template <class T>
  JAXKV_INLINE char* values(int p, uint32_t row, uint32_t head, uint32_t at) const {
    uint64_t line = uint64_t{row} * part[p].codes.heads + head;
    return dense[p] + (line * part[p].width + at) * (T::kBits / 8);
  }

  // Fills V values of a dense array.
  template <class Out, int V>
  JAXKV_INLINE void dequantize_chunk(int p, uint32_t row, uint32_t head, uint32_t at) const {
    const Part& from = part[p];
    uint32_t slot = slots.at(row, row), layer = layers.at(row, 0);
    Chunk<Out, V> chunk;
    if (from.codes.holds(layer, slot)) {
      float scale = from.load_scale(layer, slot, head, at / from.group);
      const char* codes = from.codes.row(layer, slot, head);
      visit(from.code,
            [&](auto code) { chunk = from.dequantize<decltype(code), Out, V>(codes, at, scale); });
    }
    chunk.store(values<Out>(p, row, head, at));
  }
};

void quantize(const Coding& coding, Stream stream);
void dequantize(const Coding& coding, Stream stream);
void rescale(const Coding& coding, const BlockIndex& index, Stream stream);

// Calls `f(T{}, V)` with the dense arrays' type and the chunk size as an integral constant.
template <class F>
void visit_dense(const Coding& coding, F&& f) {
  auto with = [&](auto type) {
    coding.chunked ? f(type, std::integral_constant<int, kChunk>{})
                   : f(type, std::integral_constant<int, 1>{});
  };
  // `visit_value` is also device code, and so cannot call `f`.
  coding.value == Code::kBF16  ? with(BF16{})
  : coding.value == Code::kF16 ? with(F16{})
                               : with(F32{});
}

}  // namespace jaxkv
