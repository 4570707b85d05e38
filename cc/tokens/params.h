// Stores and loads that change the number type: casts, quantization and dequantization.
#pragma once

#include "core/format.h"
#include "tokens/block_index.h"

namespace jaxkv {

// Values in a chunk, for rows and groups that are multiples of it. Other rows go value by value.
constexpr int kChunk = 16;

struct QuantizeParams {
  uint32_t rows;
  uint32_t num_kv;
  Indices slots, layers;
  Code value;  // the type of the dense arrays
  bool chunked;
  bool dense_vectorizable;  // their chunks are aligned
  char* dense[2];           // [rows, heads, width]
  KvView kv[2];

  template <class T>
  JAXKV_INLINE char* values(int p, uint32_t row, uint32_t head, uint32_t at) const {
    uint64_t head_row = uint64_t{row} * kv[p].codes.heads + head;
    return dense[p] + (head_row * kv[p].width + at) * (T::kBits / 8);
  }

  template <class In, int V>
  JAXKV_INLINE Chunk<In, V> load_values(int p, uint32_t row, uint32_t head, uint32_t at) const {
    return Chunk<In, V>::load(values<In>(p, row, head, at), In::kBits / 8, dense_vectorizable);
  }

  // Fills V values of a dense array.
  template <class Out, int V>
  JAXKV_INLINE void dequantize_chunk(int p, uint32_t row, uint32_t head, uint32_t at) const {
    const KvView& from = kv[p];
    uint32_t slot = slots.at(row, row), layer = layers.at(row, 0);
    Chunk<Out, V> chunk;
    if (from.codes.holds(layer, slot)) {
      float scale = from.load_scale(layer, slot, head, at / from.group);
      const char* codes = from.codes.row(layer, slot, head);
      visit(from.code,
            [&](auto code) { chunk = from.dequantize<decltype(code), Out, V>(codes, at, scale); });
    }
    chunk.store(values<Out>(p, row, head, at), Out::kBits / 8, dense_vectorizable);
  }
};

void quantize(const QuantizeParams& params, Stream stream);
void dequantize(const QuantizeParams& params, Stream stream);
// Without a table in `index`, the store has at most `kMaxUnindexed` rows, and searches its own
// slots.
constexpr uint32_t kMaxUnindexed = 256;
void rescale(const QuantizeParams& params, const BlockIndex& index, Stream stream);

// Calls `f(T{}, V)` with the dense arrays' type and the chunk size as an integral constant.
template <class F>
void visit_dense(const QuantizeParams& params, F&& f) {
  visit<16, 32>(params.value, [&](auto type) {
    params.chunked ? f(type, std::integral_constant<int, kChunk>{})
                   : f(type, std::integral_constant<int, 1>{});
  });
}

}  // namespace jaxkv
