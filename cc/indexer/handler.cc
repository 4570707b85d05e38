// Reads the plans of jaxkv/_sparse/indexer_plan.py.
#include "indexer/params.h"
#include "xla/targets.h"

namespace jaxkv {
namespace indexer {
namespace {

TopKParams read_top_k(Plan& plan) {
  TopKParams t{};
  t.rows = plan.integer("rows", 1);
  t.width = plan.integer("width", 1);
  t.k = plan.integer("k", 1);
  t.bits = plan.integer("bits", 16, 64);
  require(count_bits(t.bits) == 1, "a score has 16, 32 or 64 bits");
  // The first digit of a rank must hold the sign and the whole exponent.
  t.mantissa_bits = plan.integer("mantissa_bits", t.bits - 12, t.bits - 2);
  t.visit_bits([&](auto bits) {
    t.scores = reinterpret_cast<char*>(plan.array<decltype(bits)>("scores", t.rows, t.width));
  });
  t.positions = plan.array<int32_t>("positions", t.rows, t.k);
  return t;
}

SelectParams read_select(Plan& plan) {
  SelectParams s{};
  s.kernel = plan.choice<Kernel>("kernel");
  s.keys = plan.kv_view("keys");
  const KvView& kv = s.keys;
  require(kv.codes.heads == 1 && kv.codes.layers > 0 && kv.coded == kv.width &&
              (bits_of(kv.code) >= 8 || (kv.width % kRun == 0 && kv.codes.column.rank == 1)),
          "the indexer cannot read such rows");
  s.block_size = Divisor(plan.integer("block_size", 1));
  s.num_blocks = kv.codes.slot.size / s.block_size;
  s.batch = plan.integer("batch", 1);
  s.num_tokens = plan.integer("num_tokens", 1);
  s.tokens = Divisor(greatest(s.num_tokens / s.batch, 1u));
  s.heads = plan.integer("heads", 1, kMaxIndex / kv.width);
  s.table_width = plan.integer("table_width", 1, (1 << 27) / s.block_size.value);
  s.k = plan.integer("k", 1);
  s.type = plan.choice<Code>("dtype");
  require(bits_of(s.type) >= 8, "a query has at least 8 bits");

  const int64_t query_bytes = int64_t{s.heads} * kv.width * (bits_of(s.type) / 8);
  s.query = plan.array<char>("query", s.num_tokens, query_bytes);
  s.weights = plan.array<float>("weights", s.num_tokens, s.heads);
  s.tables = plan.array<int32_t>("tables", s.batch, s.table_width);
  s.counts = plan.array<int32_t>("counts", s.num_tokens);
  s.layers = plan.indices("layers", s.batch);
  s.starts = plan.has("starts") ? plan.array<int32_t>("starts", s.batch + int64_t{1}) : nullptr;
  require(s.starts || s.num_tokens % s.batch == 0, "the query does not have the batch's tokens");
  s.positions = plan.array<int32_t>("positions", s.num_tokens, s.k);

  s.round_tokens =
      plan.integer("round_tokens", 1, least(kRoundTokens, (1 << 27) / s.score_width()));
  s.scores = plan.array<float>("scores", s.round_tokens, s.score_width());
  s.scored = plan.array<uint32_t>("scored", s.round_tokens);
  return s;
}

}  // namespace
}  // namespace indexer

void targets::top_k(Plan& call, Stream stream) {
  indexer::top_k(call.record("plan", indexer::read_top_k), stream);
}

void targets::select(Plan& call, Stream stream) {
  indexer::select(call.record("plan", indexer::read_select), stream);
}

}  // namespace jaxkv
