// Reads the plans of jaxkv/_moves/plan.py.
#include "moves/handler.h"

#include "xla/targets.h"

namespace jaxkv {
namespace {

bool power_of_two(int n) { return (n & (n - 1)) == 0; }

Strides read_strides(Plan& plan) {
  return {plan.digit("layer"), plan.axis("row"), plan.axis("word"),
          plan.integer("grain_stride", 0, int64_t{1} << 44)};
}

int64_t reach(const Strides& s, const Region& region) {
  return reach(s.layer) + reach(s.row) + reach(s.word) +
         reach(Digit{region.word / region.grain, s.grain_stride}) + region.grain;
}

Move read_move(Plan& plan) {
  Move move;
  move.rows = plan.integer("rows", 1);
  auto read_selection = [&](Plan& side) {
    return Selection{side.indices("rows", move.rows), side.indices("layers", move.rows)};
  };
  move.source = plan.record("source", read_selection);
  move.target = plan.record("target", read_selection);
  move.fill = plan.flag("fill");
  move.staged = plan.flag("staged");
  move.from_host = plan.flag("from_host");
  move.to_host = plan.flag("to_host");
  move.regions = plan.list("regions", read_region);
  return move;
}

}  // namespace

Region read_region(Plan& plan) {
  Region r;
  r.word = plan.integer("word", 1, 16);
  r.grain = plan.integer("grain", 1, r.word);
  r.span = plan.integer("span", 1, 32);
  require(power_of_two(r.word) && power_of_two(r.grain) && power_of_two(r.span) &&
              (r.grain == r.word || (r.word == 16 && r.grain <= 4)),
          "no kernel moves such words");
  r.source = plan.record("source", read_strides);
  r.target = plan.record("target", read_strides);
  require(size_of(r.source.word) == size_of(r.target.word), "rows differ in length");
  r.pairs = plan.list("pairs", [&](Plan& pair) {
    return Pair{pair.address("source", reach(r.source, r)),
                pair.address("target", reach(r.target, r))};
  });
  require(!r.pairs.empty(), "a region has no buffers");

  // The plan chose its words for buffers that start on 16 bytes.
  int aligned = r.grain;
  for (Pair pair : r.pairs) aligned = std::min(aligned, alignment(pair.source, pair.target));
  return aligned < r.grain ? r.in_words_of(aligned) : r;
}

void targets::move(Plan& call, Stream stream) { run(call.record("plan", read_move), stream); }

void targets::fork(Plan& call, Stream stream) {
  jaxkv::fork(call.record("plan", read_move), stream);
}

// Its plan only names the buffers that XLA must keep until now.
void targets::join(Plan&, Stream stream) { jaxkv::join(stream); }

}  // namespace jaxkv
