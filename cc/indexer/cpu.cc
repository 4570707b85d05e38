// The indexer on the CPU, a token at a time.
#include <algorithm>
#include <functional>

#include "indexer/floats.h"

namespace jaxkv::indexer {
namespace {

template <class Bits>
void choose(const TopKParams& t, uint32_t row) {
  using Rank = typename Ranking<Bits>::Rank;
  const Ranking<Bits> ranking(t.mantissa_bits);
  const char* scores = t.scores + uint64_t{row} * t.width * sizeof(Bits);
  std::vector<Rank> ranks(t.counts ? t.counts[row] : t.width);
  for (size_t i = 0; i < ranks.size(); ++i)
    ranks[i] = ranking(read<Bits>(scores + i * sizeof(Bits)));

  // All above the k-th rank are chosen, and the first `ties` of those that equal it.
  Rank threshold = 0;
  int64_t ties = 0;
  if (ranks.size() > t.k) {
    std::vector<Rank> best = ranks;
    std::nth_element(best.begin(), best.begin() + t.k - 1, best.end(), std::greater<>());
    threshold = best[t.k - 1];
    if (threshold > 0) ties = std::count(best.begin(), best.begin() + t.k, threshold);
  }
  int32_t *next = t.positions + uint64_t{row} * t.k, *end = next + t.k;
  for (size_t i = 0; i < ranks.size(); ++i) {
    if (ranks[i] > threshold || (ranks[i] == threshold && ties-- > 0)) *next++ = i;
  }
  std::fill(next, end, -1);
}

// `query` is [width, heads], so that the inner loop is over independent sums.
float score(const SelectParams& s, uint32_t layer, uint32_t slot, const float* query,
            const float* weights, std::vector<float>& products) {
  products.assign(s.heads, 0);
  for (uint32_t column = 0; column < s.keys.width; column += kRun) {
    const Floats<kRun> key = load_run(s.keys, layer, slot, 0, column);
    for (uint32_t i = 0; i < least(kRun, s.keys.width - column); ++i, query += s.heads) {
      for (uint32_t head = 0; head < s.heads; ++head) products[head] += query[head] * key.at[i];
    }
  }
  float sum = 0;
  for (uint32_t head = 0; head < s.heads; ++head) sum += weights[head] * relu(products[head]);
  return sum;
}

}  // namespace

void top_k(const TopKParams& t, Stream) {
  t.visit_bits([&](auto bits) {
    for (uint32_t row = 0; row < t.rows; ++row) choose<decltype(bits)>(t, row);
  });
}

void select(const SelectParams& s, Stream stream) {
  std::vector<float> query(s.keys.width * s.heads), products;
  for (uint32_t n = 0; n < s.num_tokens; ++n) {
    const auto [b, count] = s.token(n);
    const float* weights = s.weights + uint64_t{n} * s.heads;
    for (uint32_t i = 0; count && i < query.size(); ++i) {
      query[i] = load_query(s, n, i % s.heads, i / s.heads);
    }
    for (uint32_t position = 0; position < count; ++position) {
      const uint32_t slot = s.slot_in(s.block_at(b, position), position);
      s.scores[position] = slot == kNoSlot
                               ? from_bits(kNaN)
                               : score(s, s.layers.at(b, 0), slot, query.data(), weights, products);
    }
    s.scored[0] = count;
    top_k(s.choice({n, 1}), stream);
  }
}

}  // namespace jaxkv::indexer
