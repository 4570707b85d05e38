// Targets whose plan is a `Move`. jaxkv/_plan/move.py writes it.
#include "xla/plan.h"

namespace jaxkv {
namespace {

Move read_move(Reader& plan) {
  Move move;
  move.rows = plan.integer(1);
  move.source = {plan.indices(move.rows), plan.indices(move.rows)};
  move.target = {plan.indices(move.rows), plan.indices(move.rows)};
  move.fill = plan.flag();
  move.link = plan.integer(0, kFromHost | kToHost);
  move.regions = plan.regions();
  return move;
}

}  // namespace

void targets::move(Reader& plan, Stream stream) { run(read_move(plan), stream); }
void targets::fork(Reader& plan, Stream stream) { jaxkv::fork(read_move(plan), stream); }
void targets::join(Reader&, Stream stream) { jaxkv::join(stream); }

}  // namespace jaxkv
