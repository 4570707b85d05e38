// The target whose plan is an `Attention`. jaxkv/_plan/attention.py writes it.
#include "attention/params.h"
#include "xla/plan.h"

// The CPU back end attends through `load`.
#ifdef JAXKV_CUDA_ARCHITECTURES

namespace jaxkv {
namespace {

bool aligned(const View& view, int64_t bytes) {
  int64_t bits = reinterpret_cast<intptr_t>(view.data) | view.layer_stride | view.head_stride;
  for (int64_t step : view.slot.step) bits |= step;
  return bits % bytes == 0;
}

Part read_rows(Reader& plan) {
  Part part = plan.part();
  require(Code::kBF16 <= part.code && part.code <= Code::kI8 && part.coded == part.width &&
              part.width % kHeadStep == 0 && part.width <= kWidestHead &&
              part.codes.column.rank == 1 && part.codes.column.step[0] * 8 == bits_of(part.code) &&
              aligned(part.codes, 16),
          "attention cannot read such rows");
  require(part.scale == Scale::kNone || (part.scale == Scale::kFloat && aligned(part.scales, 4)),
          "attention cannot read such scales");
  return part;
}

}  // namespace

void targets::attend(Reader& plan, Stream stream) {
  Attention a{};
  a.key = read_rows(plan);
  a.value = read_rows(plan);
  const View &k = a.key.codes, &v = a.value.codes;
  require(a.key.code == a.value.code && k.layers == v.layers && k.heads == v.heads &&
              k.slot.size == v.slot.size && k.heads > 0,
          "K and V differ");
  a.block_size = Divisor(plan.integer(1));
  a.batch = plan.integer(1);
  a.tokens = plan.integer(1, kMaxIndex / a.batch / k.heads);
  a.group = Divisor(plan.integer(1, kMaxIndex / a.batch / k.heads / a.tokens));
  a.table_width = plan.integer(1, kMaxIndex / 2 / a.block_size.value);
  require(a.batch * (int64_t{a.table_width} * a.block_size.value / 16 + 32) <= 1 << 30,
          "the tables are too large");
  a.scale = plan.real();
  a.window = plan.integer(1);
  a.soft_cap = plan.real();
  a.type = plan.choice(Code::kF16);
  require(a.type != Code::kF32, "queries have 16 bits");
  a.workers = plan.integer(1, 4096);

  int64_t batch = a.batch, lines = a.lines();
  a.layers = plan.indices(a.batch);
  a.tables = reinterpret_cast<const int32_t*>(plan.buffer(batch * a.table_width * 4));
  a.lengths = reinterpret_cast<const int32_t*>(plan.buffer(batch * 4));
  a.query = plan.buffer(batch * lines * a.key.width * 2);
  a.output = plan.buffer(batch * lines * a.value.width * 2);
  int64_t floats = lines * a.workers * 2 * a.partial_width();
  a.partials = reinterpret_cast<float*>(plan.buffer(floats * 4 + batch * sizeof(Workers)));
  a.holders = reinterpret_cast<Workers*>(a.partials + floats);
  jaxkv::attend(a, stream);
}

}  // namespace jaxkv

#endif
