// Reads the plans of jaxkv/_tokens/plan.py.
#include <utility>

#include "tokens/params.h"
#include "xla/targets.h"

namespace jaxkv {
namespace {

QuantizeParams read_quantize(Plan& plan) {
  QuantizeParams c{};
  c.rows = plan.integer("rows", 1);
  c.slots = plan.indices("slots", c.rows);
  c.layers = plan.indices("layers", c.rows);
  c.value = plan.choice<Code>("dtype");
  require(bits_of(c.value) >= 16, "values have 16 or 32 bits");
  c.chunked = plan.flag("chunked");
  auto operands = plan.list("operands", [&](Plan& operand) {
    const KvView kv = operand.kv_view("kv");
    require(c.chunked ? (kv.width | kv.coded | kv.group.value) % kChunk == 0 : bits_of(kv.code) > 4,
            "rows do not split into chunks");
    int64_t row = int64_t{kv.codes.heads} * kv.width;
    require(0 < row && row <= kMaxIndex && c.rows * row / (c.chunked ? kChunk / 2 : 1) <= kMaxIndex,
            "there are too many values");
    return std::pair(kv, operand.array<char>("values", c.rows, row * bits_of(c.value) / 8));
  });
  require(operands.size() == 1 || operands.size() == 2, "a cache has K, or K and V");
  for (auto [kv, values] : operands) {
    // Single codes are aligned wherever they lie, and only packed formats have scales that are not.
    kv.vectorizable |= !c.chunked && kv.scales.alignment() >= bytes_of(kv.scale);
    // A chunk of FP4 is 8 bytes, and so may its rows be.
    kv.vectorizable |= kv.scale == Scale::kE4M3 && bits_of(kv.code) == 4 && kv.coded == kv.width &&
                       kv.codes.column.step[0] == 1 && kv.codes.alignment() >= kChunk / 2;
    c.kv[c.num_kv] = kv;
    c.dense[c.num_kv++] = values;
  }
  c.dense_vectorizable = !c.chunked || alignment(c.dense[0], c.dense[1]) == 16;
  return c;
}

BlockIndex read_index(Plan& plan) {
  BlockIndex index;
  index.rows = plan.integer("rows", 1);
  index.block_size = plan.integer("block_size", 1);
  index.num_slots = plan.integer("num_slots", 1);
  index.table_log2 = plan.integer("table_log2", ceil_log2(index.rows) + 2, 30);
  auto* entries = plan.array<BlockIndex::Entry>("buffer", ceil_div(index.bytes(), 8));
  index.data = reinterpret_cast<char*>(entries);
  return index;
}

}  // namespace

void targets::quantize(Plan& call, Stream stream) {
  jaxkv::quantize(call.record("plan", read_quantize), stream);
}

void targets::dequantize(Plan& call, Stream stream) {
  jaxkv::dequantize(call.record("plan", read_quantize), stream);
}

void targets::index_blocks(Plan& call, Stream stream) {
  auto [index, slots] = call.record("plan", [](Plan& plan) {
    BlockIndex index = plan.record("table", read_index);
    return std::pair(index, plan.indices("slots", index.rows));
  });
  jaxkv::index_blocks(index, slots, stream);
}

void targets::rescale(Plan& call, Stream stream) {
  auto [index, params] = call.record("plan", [](Plan& plan) {
    const QuantizeParams c = plan.record("quantize", read_quantize);
    const uint32_t block_size = plan.integer("block_size", 1);
    BlockIndex index{c.rows, block_size, c.kv[0].codes.slot.size};
    if (plan.has("table")) index = plan.record("table", read_index);
    require(index.has_table() ? index.block_size == block_size : c.rows <= kMaxUnindexed,
            "the store has no index of its blocks");
    return std::pair(index, c);
  });
  require(params.layers.step == 0 && params.rows == index.rows, "the index is another store's");
  for (uint32_t p = 0; p < params.num_kv; ++p) {
    const KvView& kv = params.kv[p];
    require(kv.computed && bits_of(kv.code) == 8 && kv.coded == kv.width &&
                kv.scale == Scale::kFloat && kv.scales.alignment() >= 4 &&
                kv.codes.heads == params.kv[0].codes.heads &&
                kv.codes.layers == params.kv[0].codes.layers &&
                kv.codes.slot.size == index.num_slots && kv.codes.slot.size % index.block_size == 0,
            "this is no per-block format");
  }
  jaxkv::rescale(params, index, stream);
}

}  // namespace jaxkv
