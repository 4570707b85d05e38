// Targets whose plan is a `Coding`. jaxkv/_plan/coding.py writes it.
#include "tokens/params.h"
#include "xla/plan.h"

namespace jaxkv {
namespace {

Coding read_coding(Reader& plan) {
  Coding c{};
  c.rows = plan.integer(1);
  c.slots = plan.indices(c.rows);
  c.layers = plan.indices(c.rows);
  c.value = plan.choice(Code::kF16);
  c.chunked = plan.flag();
  c.parts = plan.integer(1, 2);
  for (uint32_t p = 0; p < c.parts; ++p) {
    const Part& part = c.part[p] = plan.part();
    require(c.chunked ? (part.width | part.coded | part.group.value) % kChunk == 0
                      : part.code != Code::kE2M1,
            "rows do not split into chunks");
    int64_t row = int64_t{part.codes.heads} * part.width;
    require(0 < row && row <= kMaxIndex && c.rows * row / (c.chunked ? kChunk / 2 : 1) <= kMaxIndex,
            "there are too many values");
    c.dense[p] = plan.buffer(c.rows * row * bits_of(c.value) / 8);
  }
  return c;
}

BlockIndex read_index(Reader& plan) {
  BlockIndex index;
  index.rows = plan.integer(1);
  index.block_size = plan.integer(1);
  index.num_slots = plan.integer(1);
  index.table_log2 = plan.integer(ceil_log2(index.rows) + 2, 30);
  index.data = plan.buffer(index.bytes());
  return index;
}

}  // namespace

void targets::quantize(Reader& plan, Stream stream) { jaxkv::quantize(read_coding(plan), stream); }

void targets::dequantize(Reader& plan, Stream stream) {
  jaxkv::dequantize(read_coding(plan), stream);
}

void targets::index_blocks(Reader& plan, Stream stream) {
  BlockIndex index = read_index(plan);
  jaxkv::index_blocks(index, plan.indices(index.rows), stream);
}

void targets::rescale(Reader& plan, Stream stream) {
  BlockIndex index = read_index(plan);
  Coding coding = read_coding(plan);
  require(coding.layers.step == 0 && coding.rows == index.rows, "the index is another store's");
  for (uint32_t p = 0; p < coding.parts; ++p) {
    const Part& part = coding.part[p];
    require(part.computed && bits_of(part.code) == 8 && part.coded == part.width &&
                part.codes.heads == coding.part[0].codes.heads &&
                part.codes.layers == coding.part[0].codes.layers &&
                part.codes.slot.size == index.num_slots &&
                part.codes.slot.size % index.block_size == 0,
            "this is no per-block format");
  }
  jaxkv::rescale(coding, index, stream);
}

}  // namespace jaxkv
