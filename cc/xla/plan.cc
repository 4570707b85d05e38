#include "xla/plan.h"

namespace jaxkv {
namespace {

// Sizes times strides stay below this, so sums of a few cannot overflow.
constexpr int64_t kMaxBytes = int64_t{1} << 48;

Digit read_digit(Plan& plan) {
  int64_t size = plan.integer("size");
  return {size, plan.integer("stride", 0, kMaxBytes / (size + 1))};
}

View read_view(Plan& plan, int64_t column_bytes) {
  Digit layer = plan.digit("layer"), head = plan.digit("head");
  Axis slot = plan.axis("slot"), column = plan.axis("column");
  int64_t bytes = reach(layer) + reach(head) + reach(slot) + reach(column) + column_bytes;
  return {plan.address("address", bytes),
          layer.size > 1 ? layer.stride : 0,
          head.size > 1 ? head.stride : 0,
          uint32_t(layer.size),
          uint32_t(head.size),
          Digits<3>(slot),
          Digits<2>(column)};
}

KvView read_kv_view(Plan& plan) {
  KvView kv{};
  kv.code = plan.choice<Code>("code");
  kv.computed = plan.flag("computed");
  kv.scale = plan.choice<Scale>("scale");
  kv.recipe = {plan.real("floor"), plan.real("qmax"), plan.flag("power_of_two"),
               kv.scale == Scale::kE4M3};
  kv.width = plan.integer("width", 1);
  kv.coded = plan.integer("coded", 0, kv.width);
  kv.tail = plan.integer("tail");
  kv.group = Divisor(plan.integer("group", 1));

  const int64_t bits = bits_of(kv.code), code_bytes = ceil_div(bits, 8);
  kv.codes = plan.record("codes", [&](Plan& view) { return read_view(view, code_bytes); });
  const int64_t columns = kv.codes.column.size;
  require(columns >= (bits == 4 ? kv.coded / 2 : kv.coded), "a row is too short");
  require(kv.coded == kv.width || kv.tail + int64_t{2} * (kv.width - kv.coded) <= columns,
          "a row is too short for its tail");
  kv.vectorizable = kv.codes.column.step[0] == code_bytes && kv.codes.alignment() == 16;

  require(plan.has("scales") == (kv.scale != Scale::kNone), "scales and their type disagree");
  require(kv.scale != Scale::kNone || !kv.computed, "computed scales have no place");
  if (kv.scale == Scale::kNone) return kv;
  const int64_t scale_bytes = bytes_of(kv.scale);
  kv.scales = plan.record("scales", [&](Plan& view) { return read_view(view, scale_bytes); });
  require(kv.scales.column.size == 1 ||
              (kv.scales.column.rank == 1 && kv.scales.column.step[0] == scale_bytes),
          "a row's scales are apart");
  require(kv.scales.layers == kv.codes.layers && kv.scales.heads == kv.codes.heads &&
              kv.scales.slot.size == kv.codes.slot.size,
          "codes and scales differ in shape");
  kv.vectorizable &= kv.scales.alignment() >= scale_bytes;
  return kv;
}

}  // namespace

int64_t reach(Digit digit) { return digit.size ? (digit.size - 1) * digit.stride : 0; }

int64_t reach(const Axis& axis) {
  int64_t bytes = 0;
  for (Digit digit : axis) bytes += reach(digit);
  return bytes;
}

int64_t Plan::integer(Name name, int64_t low, int64_t high) {
  int64_t value = get<int64_t>(name);
  if (value < low || value > high) refuse(name, "is out of range");
  return value;
}

bool Plan::has(Name name) {
  if (!fields_.contains(name)) refuse(name, "is missing");
  return !fields_.contains<std::string_view>(name) || get<std::string_view>(name) != "None";
}

Buffer Plan::buffer(Name name) {
  uint32_t index = get<uint32_t>(name);
  if (index >= buffers_.size()) refuse(name, "is out of range");
  return buffers_[index];
}

Indices Plan::indices(Name name, uint32_t rows) {
  if (!has(name)) return {};
  Buffer found = buffer(name);
  if (found.bytes != 4 && found.bytes < int64_t{4} * rows) refuse(name, "is too small");
  return {reinterpret_cast<const int32_t*>(found.data), found.bytes != 4};
}

char* Plan::address(Name name, int64_t reach) {
  return record(name, [&](Plan& address) {
    Buffer found = address.buffer("buffer");
    int64_t base = address.integer("base", 0, kMaxBytes);
    if (base + reach > found.bytes) refuse(name, "reaches outside its buffer");
    return found.data + base;
  });
}

Digit Plan::digit(Name name) { return record(name, read_digit); }

Axis Plan::axis(Name name) {
  Axis axis = list(name, read_digit);
  int64_t size = 1;
  for (Digit digit : axis) {
    size *= digit.size;
    if (size == 0 || size > kMaxIndex) refuse(name, "is empty or too long");
  }
  return axis;
}

KvView Plan::kv_view(Name name) { return record(name, read_kv_view); }

void Plan::finish() const {
  if (num_read_ == fields_.size()) return;
  std::string names;
  for (Name name : fields_) names.append(names.empty() ? "one of " : ", ").append(name);
  refuse(names, "is surplus");
}

void Plan::refuse(Name name, const char* problem) { malformed(std::string(name) + " " + problem); }

}  // namespace jaxkv
