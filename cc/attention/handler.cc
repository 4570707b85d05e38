// Reads the plan of jaxkv/_attention/plan.py.
#include "attention/floats.h"
#include "xla/targets.h"

namespace jaxkv {
namespace {

template <class T>
T* optional_array(Plan& plan, Plan::Name name, int64_t rows, int64_t columns = 1) {
  return plan.has(name) ? plan.array<T>(name, rows, columns) : nullptr;
}

void read_value(Plan& plan, AttentionParams& a) {
  a.value = plan.kv_view("value");
  const View &k = a.key.codes, &v = a.value.codes;
  require(a.key.code == a.value.code && a.key.scale == a.value.scale && k.layers == v.layers &&
              k.heads == v.heads && k.slot.size == v.slot.size,
          "K and V differ");
  for (const KvView* kv : {&a.key, &a.value}) {
    const bool nvfp4 = a.has_nibbles() && kv->scale == Scale::kE4M3 && kv->group.value == kRun &&
                       kv->coded == kv->width && kv->scales.column.size * kRun == kv->width;
    require(nvfp4 || !kv->is_packed(), "attention cannot read such rows");
  }
}

void read_cache(Plan& plan, AttentionParams& a) {
  const KvView& key = a.value = a.key = plan.kv_view("key");
  require(key.codes.heads > 0 && key.codes.layers > 0, "the cache is empty");
  require(key.scale == Scale::kNone || bits_of(key.code) <= 8, "attention cannot read such scales");
  require(!key.is_packed() || (key.width | key.coded | key.group.value) % kRun == 0,
          "attention cannot read such rows");
  a.latent = !plan.has("value");
  if (!a.latent) read_value(plan, a);
  a.value.width = plan.integer("value_dim", a.latent ? 1 : a.value.width, a.value.width);

  a.page_size = Divisor(plan.integer("block_size", 1));
  a.block_size = a.lengths ? a.page_size : Divisor(1);
  a.num_blocks = key.codes.slot.size / a.block_size;
}

void read_scratch(Plan& plan, AttentionParams& a) {
  constexpr int64_t kWord = sizeof(Word16);
  auto read_rows = [&](Plan::Name name, uint32_t rows) {
    return reinterpret_cast<float*>(plan.array<Word16>(name, rows, a.partial_width() / 4));
  };
  a.schedule =
      reinterpret_cast<char*>(plan.array<Word16>("schedule", a.batch + 1, kScheduleBytes / kWord));
  a.partial_rows = plan.integer("partial_rows");
  a.partials = read_rows("partials", a.partial_rows);
  a.decode_rows = plan.integer("decode_rows");
  a.decode_partials = read_rows("decode_partials", a.decode_rows);
  require(a.decode_rows >= uint64_t{2} * a.decode_tokens * a.query_heads(),
          "there is too little scratch");
  a.carry_rows = plan.integer("carry_rows");
  a.carries = read_rows("carries", a.carry_rows);
}

AttentionParams read_attention(Plan& plan) {
  AttentionParams a{};
  a.kernel = plan.choice<Kernel>("kernel");
  a.batch = plan.integer("batch", 1, 1 << 25);
  a.lengths = optional_array<int32_t>(plan, "lengths", a.batch);
  read_cache(plan, a);
  a.num_tokens = plan.integer("num_tokens", 1, (1 << 30) / a.heads());
  a.tokens = a.num_tokens / a.batch;
  a.decode_tokens = plan.integer("decode_tokens", 0, 8);
  a.group = Divisor(plan.integer("group", 1, (1 << 30) / a.heads() / a.num_tokens));
  a.table_width = plan.integer("table_width", 1, kMaxIndex / 2 / a.block_size.value);
  require(int64_t{a.batch} * (a.capacity() / 16 + 32) <= 1 << 30, "the tables are too large");
  a.scale = plan.real("scale");
  a.window = plan.integer("window", 1);
  a.soft_cap = plan.real("soft_cap");
  a.mask_width = plan.integer("mask_width", 0, 32 * kMaskWords);
  a.batch_invariant = plan.flag("batch_invariant");
  a.type = plan.choice<Code>("dtype");
  require(bits_of(a.type) >= 16, "a query has 16 or 32 bits");

  const int64_t rows = a.num_tokens * a.query_heads(), bytes = bits_of(a.type) / 8;
  a.layers = plan.indices("layers", a.batch);
  a.windows = plan.indices("windows", a.batch);
  a.scales = plan.indices("scales", a.batch);
  a.tables = plan.array<int32_t>("tables", a.batch, a.table_width);
  a.starts = optional_array<int32_t>(plan, "starts", a.batch + 1);
  a.masks = optional_array<uint32_t>(plan, "masks", a.num_tokens, kMaskWords);
  a.sinks = optional_array<float>(plan, "sinks", a.query_heads());
  a.query = plan.array<char>("query", rows, a.key.width * bytes);
  a.output = plan.array<char>("output", rows, a.value.width * bytes);
  a.lse = optional_array<float>(plan, "lse", rows);
  require(a.starts || (a.num_tokens % a.batch == 0 &&
                       (a.decode_tokens == 0 || a.decode_tokens == a.tokens)),
          "the query does not have the batch's tokens");
  read_scratch(plan, a);
  return a;
}

}  // namespace

void targets::attend(Plan& call, Stream stream) {
  jaxkv::attend(call.record("plan", read_attention), stream);
}

}  // namespace jaxkv
