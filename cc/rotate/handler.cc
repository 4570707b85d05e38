// Reads the plan of jaxkv/_rotate/plan.py.
#include "rotate/params.h"
#include "xla/targets.h"

namespace jaxkv {
namespace rotate {
namespace {

Code read_type(Plan& plan, Plan::Name name) {
  const Code type = plan.choice<Code>(name);
  require(bits_of(type) >= 16, "values have 16 or 32 bits");
  return type;
}

// Null if the field is None.
char* read_floats(Plan& plan, Plan::Name name, Code type, int64_t rows, int64_t columns) {
  return plan.has(name) ? plan.array<char>(name, rows, columns * bits_of(type) / 8) : nullptr;
}

// The cache's K or V, which is written a piece at a time.
KvView read_stored(Plan& plan, const Part& part) {
  const KvView kv = plan.kv_view("kv");
  const auto& column = kv.codes.column;
  require(kv.width == part.width && kv.coded == kv.width && kv.codes.heads == part.heads.value,
          "the cache's rows are not the part's");
  require(column.rank == 1 || column.place[0].value % kPiece == 0, "a piece's columns are apart");
  require(bits_of(kv.code) == 4
              ? kv.group.value == 2 * kPiece && (part.width | 2 * part.pairs) % (4 * kPiece) == 0
              : kv.group.value == kv.width,
          "groups do not fit the pieces");
  return kv;
}

KvView dense_view(char* data, const RotateParams& c, const Part& part) {
  const int64_t bytes = bits_of(c.type) / 8, head = part.width * bytes;
  KvView kv{{data, 0, head, 1, part.heads.value, Digits<3>({{c.rows, part.heads.value * head}}),
             Digits<2>({{part.width, bytes}})}};
  kv.code = c.type;
  kv.vectorizable = kv.codes.alignment() == 16;
  kv.width = kv.coded = part.width;
  return kv;
}

Part read_part(Plan& plan, const RotateParams& c) {
  Part part{};
  part.heads = Divisor(plan.integer("heads", 1, kMaxIndex / c.rows));
  part.width = plan.integer("width", 1, kMaxIndex / part.heads.value);
  part.pairs = plan.integer("pairs", 0, part.width / 2);
  part.row_bytes = plan.integer("row_bytes");
  const int64_t values = part.heads.value * part.width;
  part.source =
      plan.address("source", int64_t{c.rows - 1} * part.row_bytes + values * bits_of(c.type) / 8);
  part.weights = read_floats(plan, "weights", c.weight_type, 1, part.width);
  part.slots = plan.indices("slots", c.rows);
  part.layers = plan.indices("layers", c.rows);
  char* output = read_floats(plan, "output", c.type, c.rows, values);
  require(plan.has("kv") == !output && !part.slots.values == bool(output) &&
              !(output && part.layers.values),
          "a part needs one destination");
  part.kv = output ? dense_view(output, c, part) : read_stored(plan, part);
  part.converts = part.kv.code != c.type;
  return part;
}

RotateParams read_rotate(Plan& plan) {
  RotateParams c{};
  c.rows = plan.integer("rows", 1);
  c.type = read_type(plan, "dtype");
  c.angle_type = read_type(plan, "angle_dtype");
  c.weight_type = read_type(plan, "weight_dtype");
  c.eps = plan.real("eps");
  c.interleaved = plan.flag("interleaved");
  const auto parts = plan.list("parts", [&](Plan& part) { return read_part(part, c); });
  require(parts.size() == 2 || parts.size() == 3, "the parts are Q and K, or Q, K and V");
  const uint32_t pairs = parts[kQuery].pairs;
  c.cos = read_floats(plan, "cos", c.angle_type, c.rows, pairs);
  c.sin = read_floats(plan, "sin", c.angle_type, c.rows, pairs);
  c.aligned = alignment(c.cos, c.sin) == 16;
  c.in_pieces = true;
  for (const Part& part : parts) {
    require(part.heads.value % parts[kKey].heads.value == 0 && part.pairs <= pairs,
            "the parts do not match");
    c.aligned &= alignment(part.source, part.row_bytes, part.weights) == 16;
    c.in_pieces &= (part.width | 2 * part.pairs) % (2 * kPiece) == 0 && part.width <= 64 * kPiece;
    c.parts[c.num_parts++] = part;
  }
  for (const Part& part : parts)
    require(c.in_pieces || !part.slots.values, "only pieces are stored");
  require(!pairs || (c.cos && c.sin), "pairs have no angles");
  return c;
}

}  // namespace
}  // namespace rotate

void targets::rotate(Plan& call, Stream stream) {
  rotate::run(call.record("plan", rotate::read_rotate), stream);
}

}  // namespace jaxkv
