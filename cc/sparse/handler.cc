// Reads the plans of jaxkv/_sparse/plan.py.
#include "moves/handler.h"

#include <utility>

#include "sparse/params.h"
#include "xla/targets.h"

namespace jaxkv {
namespace {

Resolve read_resolve(Plan& plan) {
  Resolve r;
  r.num_requests = plan.integer("num_requests", 1);
  r.entries = plan.integer("entries", 1, kMaxEntries);
  r.width = plan.integer("width", 1, r.entries);
  r.group = Divisor(plan.integer("group", 1, r.entries / r.width));
  r.rows = plan.integer("rows", 1, kMaxIndex / r.columns());
  r.layers = plan.integer("layers", 1);
  r.layered = plan.flag("layered");
  r.narrow = plan.flag("narrow");
  r.max_length = plan.integer("max_length");
  r.host_size = plan.integer("host_size");

  r.requests = plan.indices("requests", r.rows);
  r.lengths = plan.indices("lengths", r.rows);
  r.layer = plan.indices("layer", r.rows);
  r.selected = plan.array<int32_t>("selected", r.rows, r.width);
  r.entry_slots = plan.array<int32_t>("entry_slots", r.num_requests, r.entries + 1);
  r.host_slots = plan.array<int32_t>("host_slots", r.num_requests, r.max_length);
  int64_t states = int64_t{r.layered ? r.layers : 1} * r.num_requests;
  r.tokens = plan.array<int32_t>("tokens", states, r.entries);
  r.lru = plan.array<char>("lru", states, r.entries * (r.narrow ? 2 : 4));
  r.slots = plan.array<int32_t>("slots", r.rows, r.columns());
  r.sources = plan.array<int32_t>("sources", r.rows, r.columns());
  r.targets = plan.array<int32_t>("targets", r.rows, r.columns());
  uint32_t cells = scratch_cells(r.columns());
  require(plan.has("scratch") == (cells > 0), "only wide selections take scratch");
  r.scratch = cells ? reinterpret_cast<int32_t*>(plan.array<Word16>("scratch", r.rows, cells / 2))
                    : nullptr;
  return r;
}

std::pair<Resolve, Move> read_swap_in(Plan& plan) {
  const Resolve r = plan.record("resolve", read_resolve);
  Move move{r.rows * r.columns()};
  move.source = {{r.sources, 1}, plan.indices("host_layer", move.rows)};
  move.target = {{r.targets, 1}, plan.indices("cache_layer", move.rows)};
  move.from_host = true;
  move.regions = plan.list("regions", read_region);
  return {r, move};
}

}  // namespace

void targets::resolve(Plan& call, Stream stream) { run(call.record("plan", read_resolve), stream); }

void targets::swap_in(Plan& call, Stream stream) {
  auto [resolve, move] = call.record("plan", read_swap_in);
  run(resolve, stream);
  fetch(resolve, move, stream);
}

}  // namespace jaxkv
