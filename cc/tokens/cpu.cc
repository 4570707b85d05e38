#include <algorithm>

#include "tokens/params.h"

namespace jaxkv {
namespace {

// The largest finite magnitude among values [begin, end) of one dense row.
template <class In, int V>
float amax(const QuantizeParams& c, int p, uint32_t row, uint32_t head, uint32_t begin,
           uint32_t end) {
  float largest = 0;
  for (uint32_t at = begin; at < end; at += V) {
    largest = fmaxf(largest, c.load_values<In, V>(p, row, head, at).decode().amax());
  }
  return largest;
}

template <class In, int V>
void quantize_range(const QuantizeParams& c, int p, uint32_t row, uint32_t head, char* codes,
                    uint32_t begin, uint32_t end, float scale, float inverse) {
  const KvView& kv = c.kv[p];
  visit(kv.code, [&](auto code) {
    for (uint32_t at = begin; at < end; at += V) {
      auto values = c.load_values<In, V>(p, row, head, at);
      kv.quantize<decltype(code)>(codes, at, values, scale, inverse);
    }
  });
}

template <class In, int V>
void quantize_row(const QuantizeParams& c, int p, uint32_t row, uint32_t head) {
  const KvView& kv = c.kv[p];
  uint32_t slot = c.slots.at(row, row), layer = c.layers.at(row, 0);
  if (!kv.codes.holds(layer, slot)) return;
  for (uint32_t begin = 0, g = 0; begin < kv.width; begin += kv.group.value, ++g) {
    uint32_t end = std::min(kv.width, begin + kv.group.value);
    float scale = kv.computed ? kv.recipe.scale_for(amax<In, V>(c, p, row, head, begin, end))
                              : kv.load_scale(layer, slot, head, g);
    if (kv.computed) kv.store_scale(layer, slot, head, g, scale);
    float inverse = kv.computed ? kv.recipe.inverse_of(scale) : 1 / scale;
    quantize_range<In, V>(c, p, row, head, kv.codes.row(layer, slot, head), begin, end, scale,
                          inverse);
  }
}

template <class In, int V>
void rescale_block(const QuantizeParams& c, const BlockIndex& index, int p, uint32_t head,
                   uint32_t block) {
  const KvView& kv = c.kv[p];
  uint32_t layer = c.layers.at(0, 0);
  uint32_t first = block * index.block_size, end = first + index.block_size;
  if (!kv.codes.holds(layer, first)) return;
  float largest = 0;
  for (uint32_t slot = first; slot < end; ++slot) {
    uint32_t row = index.row_of(slot);
    if (row < c.rows) largest = fmaxf(largest, amax<In, V>(c, p, row, head, 0, kv.width));
  }
  BlockScale scale(kv, kv.load_scale(layer, first, head, 0), largest);
  kv.store_scale(layer, first, head, 0, scale.value);
  for (uint32_t slot = first; slot < end; ++slot) {
    char* codes = kv.codes.row(layer, slot, head);
    if (uint32_t row = index.row_of(slot); row < c.rows) {
      quantize_range<In, V>(c, p, row, head, codes, 0, kv.width, scale.value, 1 / scale.value);
    } else if (scale.grew()) {
      visit<8, 8>(kv.code, [&](auto code) {
        for (uint32_t at = 0; at < kv.width; at += V) {
          kv.shrink<decltype(code), V>(codes, at, scale.shrink);
        }
      });
    }
  }
}

template <class F>
void for_each_head(const QuantizeParams& c, F&& f) {
  for (uint32_t p = 0; p < c.num_kv; ++p) {
    for (uint32_t head = 0; head < c.kv[p].codes.heads; ++head) f(p, head);
  }
}

}  // namespace

void quantize(const QuantizeParams& c, Stream) {
  visit_dense(c, [&](auto in, auto chunk) {
    for (uint32_t row = 0; row < c.rows; ++row) {
      for_each_head(c,
                    [&](int p, int head) { quantize_row<decltype(in), chunk>(c, p, row, head); });
    }
  });
}

void dequantize(const QuantizeParams& c, Stream) {
  visit_dense(c, [&](auto out, auto chunk) {
    for (uint32_t row = 0; row < c.rows; ++row) {
      for_each_head(c, [&](int p, int head) {
        for (uint32_t at = 0; at < c.kv[p].width; at += chunk) {
          c.dequantize_chunk<decltype(out), chunk>(p, row, head, at);
        }
      });
    }
  });
}

void index_blocks(const BlockIndex& index, Indices slots, Stream) {
  memset(index.data, 0xFF, index.bytes());
  for (uint32_t row = 0; row < index.rows; ++row) index.add(slots.at(row, row), row);
}

void rescale(const QuantizeParams& c, const BlockIndex& given, Stream stream) {
  BlockIndex index = given;
  std::vector<BlockIndex::Entry> own;
  if (!index.has_table()) {
    index.table_log2 = ceil_log2(index.rows) + 2;
    own.resize(ceil_div(index.bytes(), sizeof own[0]));
    index.data = reinterpret_cast<char*>(own.data());
    index_blocks(index, c.slots, stream);
  }
  visit_dense(c, [&](auto in, auto chunk) {
    for (uint32_t at = 0; at < index.num_blocks(); ++at) {
      for_each_head(c, [&](int p, int head) {
        rescale_block<decltype(in), chunk>(c, index, p, head, index.blocks()[at]);
      });
    }
  });
}

}  // namespace jaxkv
