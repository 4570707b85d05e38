// Targets whose plan starts with a `Resolve`. jaxkv/_plan/sparse.py writes it.
#include "sparse/params.h"
#include "xla/plan.h"

namespace jaxkv {
namespace {

int32_t* int32s(Reader& plan, int64_t rows, int64_t columns) {
  Buffer found = plan.buffer();
  require(columns == 0 || rows <= found.bytes / 4 / columns, "a buffer is too small");
  return reinterpret_cast<int32_t*>(found.data);
}

Resolve read_resolve(Reader& plan) {
  Resolve r;
  r.num_requests = plan.integer(1);
  r.entries = plan.integer(1, kMaxEntries);
  r.width = plan.integer(1, r.entries);
  r.group = Divisor(plan.integer(1, r.entries / r.width));
  r.rows = plan.integer(1, kMaxIndex / r.columns());
  r.layers = plan.integer(1);
  r.layered = plan.flag();
  r.narrow = plan.flag();
  r.max_length = plan.integer();
  r.host_size = plan.integer();

  r.requests = plan.indices(r.rows);
  r.lengths = plan.indices(r.rows);
  r.layer = plan.indices(r.rows);
  r.selected = int32s(plan, r.rows, r.width);
  r.entry_slots = int32s(plan, r.num_requests, r.entries + 1);
  r.host_slots = int32s(plan, r.num_requests, r.max_length);
  int64_t states = int64_t{r.layered ? r.layers : 1} * r.num_requests;
  r.tokens = int32s(plan, states, r.entries);
  r.lru = plan.buffer(states * r.entries * (r.narrow ? 2 : 4));
  for (int32_t** result : {&r.slots, &r.sources, &r.targets}) {
    *result = int32s(plan, r.rows, r.columns());
  }
  uint32_t cells = scratch_cells(r.columns());
  r.scratch = cells ? int32s(plan, r.rows, 2 * cells) : nullptr;
  return r;
}

}  // namespace

void targets::resolve(Reader& plan, Stream stream) { run(read_resolve(plan), stream); }

void targets::swap_in(Reader& plan, Stream stream) {
  const Resolve r = read_resolve(plan);
  Move move;
  move.rows = r.rows * r.columns();
  move.source = {{r.sources, 1}, plan.indices(move.rows)};
  move.target = {{r.targets, 1}, plan.indices(move.rows)};
  move.fill = false;
  move.link = kFromHost;
  move.regions = plan.regions();
  run(r, stream);
  fetch(r, move, stream);
}

}  // namespace jaxkv
