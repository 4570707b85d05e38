#include <vector>

#include "rotate/params.h"
#include "tokens/params.h"

namespace jaxkv::rotate {
namespace {

// Writes the part's heads of one row, side by side.
void finish_row(const RotateParams& c, const Part& part, uint32_t row, char* to) {
  const int64_t head_bytes = int64_t{part.width} * bits_of(c.type) / 8;
  if (!part.weights && !part.pairs) {
    memcpy(to, part.row(row), part.heads.value * head_bytes);
    return;
  }
  for (uint32_t head = 0; head < part.heads.value; ++head, to += head_bytes) {
    double squares = 0;
    for (uint32_t at = 0; part.weights && at < part.width; ++at) {
      const float x = c.input(part, row, head, at);
      squares += x * x;
    }
    const float factor = c.norm_factor(part, squares);
    for (uint32_t at = 0; at < part.width; ++at) c.finish(part, row, head, at, factor, to);
  }
}

// As `store` does: values of the cache's own type keep their bits, and others are quantized.
void store_row(const RotateParams& c, const Part& part, uint32_t row, char* values) {
  const KvView& kv = part.kv;
  const uint32_t slot = part.slots.at(row, row), layer = part.layers.at(row, 0);
  if (!kv.codes.holds(layer, slot)) return;
  if (part.converts) {
    const int32_t at[] = {int32_t(slot), int32_t(layer)};
    const bool chunked = kv.codes.column.rank == 1;
    return quantize({1, 1, {at}, {at + 1}, c.type, chunked, true, {values}, {kv}}, nullptr);
  }
  const int bytes = bits_of(c.type) / 8;
  for (uint32_t head = 0; head < kv.codes.heads; ++head) {
    char* codes = kv.codes.row(layer, slot, head);
    for (uint32_t at = 0; at < kv.width; ++at, values += bytes) {
      memcpy(codes + kv.codes.column(at), values, bytes);
    }
  }
}

}  // namespace

void run(const RotateParams& c, Stream) {
  for (uint32_t p = 0; p < c.num_parts; ++p) {
    const Part& part = c.parts[p];
    std::vector<char> values(int64_t{part.heads.value} * part.width * bits_of(c.type) / 8);
    for (uint32_t row = 0; row < c.rows; ++row) {
      finish_row(c, part, row, values.data());
      store_row(c, part, row, values.data());
    }
  }
}

}  // namespace jaxkv::rotate
