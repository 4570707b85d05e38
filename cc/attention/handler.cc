// The target whose plan is an `Attention`. jaxkv/_plan/attention.py writes it.
#include "attention/params.h"
#include "xla/targets.h"

namespace jaxkv {
namespace {

KvView read_rows(Plan& plan, Plan::Name name) {
  KvView kv = plan.kv_view(name);
  require(Code::kBF16 <= kv.code && kv.code <= Code::kI8 && kv.coded == kv.width &&
              kv.width % kHeadStep == 0 && kv.width <= kWidestHead && kv.codes.column.rank == 1 &&
              kv.vectorizable && kv.scale != Scale::kExponent,
          "attention cannot read such rows");
  return kv;
}

Attention read_attention(Plan& plan) {
  Attention a{};
  a.key = read_rows(plan, "key");
  a.value = read_rows(plan, "value");
  const View &k = a.key.codes, &v = a.value.codes;
  require(a.key.code == a.value.code && k.layers == v.layers && k.heads == v.heads &&
              k.slot.size == v.slot.size && k.heads > 0,
          "K and V differ");
  a.block_size = Divisor(plan.integer("block_size", 1));
  a.batch = plan.integer("batch", 1);
  a.tokens = plan.integer("tokens", 1, kMaxIndex / a.batch / k.heads);
  a.group = Divisor(plan.integer("group", 1, kMaxIndex / a.batch / k.heads / a.tokens));
  a.table_width = plan.integer("table_width", 1, kMaxIndex / 2 / a.block_size.value);
  require(a.batch * (int64_t{a.table_width} * a.block_size.value / 16 + 32) <= 1 << 30,
          "the tables are too large");
  a.scale = plan.real("scale");
  a.window = plan.integer("window", 1);
  a.soft_cap = plan.real("soft_cap");
  a.type = plan.choice<Code>("type");
  require(bits_of(a.type) == 16, "queries have 16 bits");
  a.workers = plan.integer("workers", 1, 4096);

  int64_t batch = a.batch, lines = a.lines();
  a.layers = plan.indices("layers", a.batch);
  a.tables = plan.array<int32_t>("tables", batch, a.table_width);
  a.lengths = plan.array<int32_t>("lengths", batch);
  a.query = plan.array<char>("query", batch * lines, a.key.width * 2);
  a.output = plan.array<char>("output", batch * lines, a.value.width * 2);
  int64_t floats = lines * a.workers * 2 * a.partial_width();
  a.partials = plan.array<float>("scratch", floats + 2 * batch);
  a.holders = reinterpret_cast<Workers*>(a.partials + floats);
  return a;
}

}  // namespace

void targets::attend(Plan& call, [[maybe_unused]] Stream stream) {
  [[maybe_unused]] Attention a = call.record("plan", read_attention);
#ifdef JAXKV_CUDA_ARCHITECTURES  // The CPU back end attends through `load`.
  jaxkv::attend(a, stream);
#endif
}

}  // namespace jaxkv
