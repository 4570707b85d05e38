#include "xla/plan.h"

#include <utility>

namespace jaxkv {
namespace {

// `VERSION` in jaxkv/_plan/call.py. Exported programs carry their plans between releases.
constexpr int64_t kPlanVersion = 1;

// Sizes times strides stay below this, so sums of a few cannot overflow.
constexpr int64_t kMaxBytes = int64_t{1} << 48;

int64_t reach(Digit digit) { return digit.size ? (digit.size - 1) * digit.stride : 0; }

int64_t reach(const Axis& axis) {
  int64_t bytes = 0;
  for (Digit digit : axis) bytes += reach(digit);
  return bytes;
}

int64_t reach(const Strides& s, const Region& region) {
  return reach(s.layer) + reach(s.row) + reach(s.word) +
         reach(Digit{region.word / region.grain, s.grain_stride}) + region.grain;
}

bool power_of_two(int n) { return (n & (n - 1)) == 0; }

}  // namespace

Reader::Reader(const int64_t* fields, size_t count, std::vector<Buffer> buffers)
    : next_(fields), end_(fields + count), buffers_(std::move(buffers)) {
  require(integer() == kPlanVersion, "another release of jaxkv wrote it; export the program again");
}

int64_t Reader::integer(int64_t low, int64_t high) {
  require(next_ < end_, "it ends early");
  require(low <= *next_ && *next_ <= high, "a field is out of range");
  return *next_++;
}

Buffer Reader::buffer() { return buffers_[integer(0, int64_t(buffers_.size()) - 1)]; }

char* Reader::buffer(int64_t bytes) {
  Buffer found = buffer();
  require(bytes <= found.bytes, "a buffer is too small");
  return found.data;
}

char* Reader::address(int64_t reach) {
  Buffer found = buffer();
  int64_t base = integer(0, kMaxBytes);
  require(base + reach <= found.bytes, "a region reaches outside its buffer");
  return found.data + base;
}

Indices Reader::indices(uint32_t rows) {
  if (!flag()) return {};
  Buffer found = buffer();
  require(found.bytes == 4 || found.bytes >= int64_t{4} * rows, "there are too few indices");
  return {reinterpret_cast<const int32_t*>(found.data), found.bytes != 4};
}

Digit Reader::digit() {
  int64_t size = integer();
  return {size, integer(0, kMaxBytes / (size + 1))};
}

Axis Reader::axis() {
  Axis axis;
  for (int64_t rank = integer(0, kWordDigits); rank > 0; --rank) {
    axis.push_back(digit());
    require(0 < size_of(axis) && size_of(axis) <= kMaxIndex, "an axis is empty or too long");
  }
  return axis;
}

View Reader::view(int64_t column_bytes) {
  Digit layer = digit(), head = digit();
  Axis slot = axis(), column = axis();
  char* data = address(reach(layer) + reach(head) + reach(slot) + reach(column) + column_bytes);
  return {data,
          layer.stride,
          head.stride,
          uint32_t(layer.size),
          uint32_t(head.size),
          Digits<3>(slot),
          Digits<2>(column)};
}

Part Reader::part() {
  Part p{};
  p.code = choice(Code::kE2M1);
  p.scale = choice(Scale::kExponent);
  p.computed = flag();
  p.recipe.power_of_two = flag();
  p.whole = flag();
  p.width = integer(1);
  p.coded = integer(0, p.width);
  p.tail = integer();
  p.group = Divisor(integer(1));
  p.recipe.floor = real();
  p.recipe.qmax = real();
  int64_t bits = bits_of(p.code);
  p.codes = view(ceil_div(bits, 8));
  int64_t columns = p.codes.column.size;
  require(columns >= (bits == 4 ? p.coded / 2 : p.coded), "a row is too short");
  require(p.coded == p.width || p.tail + int64_t{2} * (p.width - p.coded) <= columns,
          "a row is too short for its tail");
  require(p.scale != Scale::kNone || !p.computed, "computed scales have no place");
  if (p.scale == Scale::kNone) return p;
  int64_t scale_bytes = p.scale == Scale::kFloat ? 4 : 1;
  p.scales = view(scale_bytes);
  require(p.scales.column.size == 1 ||
              (p.scales.column.rank == 1 && p.scales.column.step[0] == scale_bytes),
          "a row's scales are apart");
  require(p.scales.layers == p.codes.layers && p.scales.heads == p.codes.heads &&
              p.scales.slot.size == p.codes.slot.size,
          "codes and scales differ in shape");
  return p;
}

Strides Reader::strides() { return {digit(), axis(), axis(), integer(0, kMaxBytes)}; }

std::vector<Region> Reader::regions() {
  std::vector<Region> regions(integer(0, end_ - next_));
  for (Region& r : regions) {
    r.word = integer(1, 16);
    r.grain = integer(1, r.word);
    r.span = integer(1, 32);
    require(power_of_two(r.word) && power_of_two(r.grain) && power_of_two(r.span) &&
                (r.grain == r.word || (r.word == 16 && r.grain <= 4)),
            "no kernel moves such words");
    r.source = strides();
    r.target = strides();
    require(size_of(r.source.word) == size_of(r.target.word), "rows differ in length");
    r.pairs.resize(integer(1, end_ - next_));
    for (Pair& pair : r.pairs) pair = {address(reach(r.source, r)), address(reach(r.target, r))};
  }
  return regions;
}

}  // namespace jaxkv
