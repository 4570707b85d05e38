// Attention as loops. Keys are taken in tiles at fixed positions, and no row's arithmetic depends
// on another's, so every call is batch-invariant.
#include <algorithm>
#include <array>

#include "attention/floats.h"
#include "attention/mask.h"

namespace jaxkv {
namespace {

constexpr uint32_t kKeys = 32;
constexpr uint32_t kRows = 256;  // that share one reading of the keys

// The keys and values of one tile, as float32.
struct Tile {
  uint32_t live;                               // a bit for each token that was read
  std::vector<std::array<float, kKeys>> keys;  // by column, so that the compiler can vectorize
  std::array<std::vector<float>, kKeys> values;

  explicit Tile(const AttentionParams& a) : keys(a.key.width + kRun) {
    values.fill(std::vector<float>(a.value.width + kRun));
  }

  void load(const AttentionParams& a, const Sequence& s, uint32_t head, uint32_t first,
            uint32_t wanted) {
    live = 0;
    for (uint32_t j = 0; j < kKeys; ++j) {
      if (!(wanted >> j & 1)) continue;
      const uint32_t slot = a.slot_in(a.block_at(s.index, first + j), first + j);
      live |= uint32_t{slot != kNoSlot} << j;
      for (uint32_t column = 0; column < a.key.width; column += kRun) {
        const Floats<kRun> x = load_run(a.key, s.layer, slot, head, column);
        for (uint32_t i = 0; i < kRun; ++i) keys[column + i][j] = x.at[i];
      }
      for (uint32_t column = 0; column < a.value.width; column += kRun) {
        std::copy_n(load_run(a.value, s.layer, slot, head, column).at, kRun, &values[j][column]);
      }
    }
  }
};

// One query row's online softmax. Its sums are doubles, as they may grow over millions of keys.
struct Row {
  uint32_t index;
  Visible visible;
  std::vector<float> query;
  std::vector<double> sums;
  double top, total;

  // The sink is the first logit, and has no value.
  Row(const AttentionParams& a, const Sequence& s, uint32_t head, uint32_t packed)
      : index(a.query_row(s, head, packed)),
        visible(a, s, packed / a.group),
        query(a.key.width),
        sums(a.value.width),
        top(a.sink(index, s.prefix + int32_t(packed / a.group) >= 0)),
        total(top != -INFINITY) {
    for (uint32_t i = 0; i < a.key.width; ++i) query[i] = load_query(a, index, i);
  }

  void add(const Tile& tile, uint32_t seen, float scale, float cap, std::vector<float>& weighted) {
    std::array<float, kKeys> logits{};
    for (size_t i = 0; i < query.size(); ++i) {
      for (uint32_t j = 0; j < kKeys; ++j) logits[j] += query[i] * tile.keys[i][j];
    }
    double highest = top;
    for (uint32_t j = 0; j < kKeys; ++j) {
      if (!(seen >> j & 1)) continue;
      logits[j] = cap > 0 ? cap * std::tanh(logits[j] * scale / cap) : logits[j] * scale;
      highest = std::max<double>(highest, logits[j]);
    }
    const double decay = highest == top ? 1 : std::exp(top - highest);
    top = highest;
    total *= decay;
    weighted.assign(sums.size(), 0);
    for (uint32_t j = 0; j < kKeys; ++j) {
      if (!(seen >> j & 1) || logits[j] == -INFINITY) continue;
      const float weight = std::exp(float(logits[j] - top));
      total += weight;
      for (size_t i = 0; i < sums.size(); ++i) weighted[i] += weight * tile.values[j][i];
    }
    for (size_t i = 0; i < sums.size(); ++i) sums[i] = sums[i] * decay + weighted[i];
  }

  void finish(const AttentionParams& a) const {
    for (uint32_t i = 0; i < a.value.width; ++i) {
      store_output<1>(a, index, i, {total == 0 ? 0 : float(sums[i] / total)});
    }
    if (a.lse) a.lse[index] = top + std::log(total);
  }
};

void attend_rows(const AttentionParams& a, const Sequence& s, uint32_t head, uint32_t first_row) {
  std::vector<Row> rows;
  uint32_t begin = s.end, end = 0;
  for (uint32_t r = first_row; r < std::min(first_row + kRows, s.tokens * a.group.value); ++r) {
    const Visible& visible = rows.emplace_back(a, s, head, r).visible;
    begin = std::min(begin, visible.begin);
    end = std::max(end, visible.end);
  }
  Tile tile(a);
  std::vector<float> weighted;
  for (uint32_t first = begin / kKeys * kKeys; first < end; first += kKeys) {
    uint32_t wanted = 0;
    for (const Row& row : rows) wanted |= row.visible.bits(first);
    tile.load(a, s, head, first, wanted);
    for (Row& row : rows) {
      const uint32_t seen = row.visible.bits(first) & tile.live;
      if (seen) row.add(tile, seen, s.scale, a.soft_cap, weighted);
    }
  }
  for (const Row& row : rows) row.finish(a);
}

}  // namespace

void attend(const AttentionParams& a, Stream) {
  const uint64_t rows = uint64_t{a.num_tokens} * a.query_heads();
  memset(a.output, 0, rows * a.value.width * (bits_of(a.type) / 8));
  if (a.lse) std::fill_n(a.lse, rows, -INFINITY);
  for (uint32_t b = 0; b < a.batch; ++b) {
    if (!a.in_order(b)) return;
  }
  for (uint32_t b = 0; b < a.batch; ++b) {
    const Sequence s = a.sequence(b);
    for (uint32_t head = 0; head < a.heads(); ++head) {
      for (uint32_t r = 0; r < s.tokens * a.group.value; r += kRows) attend_rows(a, s, head, r);
    }
  }
}

}  // namespace jaxkv
