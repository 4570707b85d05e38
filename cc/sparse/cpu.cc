#include <algorithm>
#include <optional>
#include <unordered_map>

#include "sparse/params.h"

namespace jaxkv {
namespace {

// Updates a long request's entries, lists its misses, and turns `positions` into slots.
void swap(const Request& request, uint32_t entries, std::vector<int32_t>& positions,
          int32_t* sources, int32_t* targets) {
  const int32_t newest = request.length - 1;
  std::unordered_map<int32_t, std::optional<int32_t>> slots;
  for (int32_t position : positions) {
    if (position >= 0 && position != newest) slots.try_emplace(position);
  }

  std::vector<bool> hit(entries);
  for (uint32_t entry = 0; entry < entries; ++entry) {
    auto found = slots.find(request.tokens[entry]);
    if (found == slots.end()) continue;
    hit[entry] = true;
    found->second = std::max(found->second.value_or(-1), request.slot(entry));
  }

  std::vector<uint32_t> order(entries);
  request.visit_lru([&](auto* lru) { std::copy_n(lru, entries, order.begin()); });
  auto is_spare = [&](uint32_t entry) { return entry < entries && !hit[entry]; };
  auto hits = std::stable_partition(order.begin(), order.end(), is_spare), oldest = order.begin();

  slots[-1] = -1;
  slots[newest] = request.slot(entries);
  for (int32_t& position : positions) {
    std::optional<int32_t>& slot = slots[position];
    if (!slot && oldest != hits && request.host_slot(position) >= 0) {
      request.tokens[*oldest] = position;
      *sources++ = request.host_slot(position);
      slot = *targets++ = request.slot(*oldest++);
    }
    position = slot.value_or(-1);
  }

  std::rotate(order.begin(), oldest, hits);
  request.visit_lru([&](auto* lru) { std::copy_n(order.begin(), entries, lru); });
}

}  // namespace

void run(const Resolve& r, Stream) {
  const uint32_t columns = r.columns();
  std::fill_n(r.sources, r.rows * columns, -1);
  std::fill_n(r.targets, r.rows * columns, -1);
  std::vector<int32_t> found(columns);
  for (uint32_t row = 0; row < r.rows; ++row) {
    const Request request(r, row);
    for (uint32_t c = 0; c < columns; ++c) found[c] = request.position(r.choice(row, c), c);
    if (request.swaps()) {
      swap(request, r.entries, found, r.sources + row * columns, r.targets + row * columns);
    } else {
      for (int32_t& position : found) position = position < 0 ? -1 : request.slot(position);
    }
    std::copy(found.begin(), found.end(), r.slots + row * columns);
  }
}

void fetch(const Resolve&, const Move& move, Stream stream) { run(move, stream); }

}  // namespace jaxkv
