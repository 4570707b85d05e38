#include <mutex>
#include <utility>

#include "core/chunk.h"
#include "moves/params.h"

namespace jaxkv {
namespace {

template <class Grain>
void move_pair(const Move& move, const Region& region, Pair pair) {
  const Side<> source(region.source), target(region.target);
  for (uint32_t row = 0; row < move.rows; ++row) {
    uint32_t from = move.source.rows.at(row, row), from_layer = move.source.layers.at(row, 0);
    uint32_t to = move.target.rows.at(row, row), to_layer = move.target.layers.at(row, 0);
    bool found = source.holds(from_layer, from);
    if (!target.holds(to_layer, to) || !(found || move.fill)) continue;
    for (uint32_t word = 0; word < target.word.size; ++word) {
      const char* in = found ? pair.source + source.offset(from_layer, from, word) : nullptr;
      char* out = pair.target + target.offset(to_layer, to, word);
      for (int g = 0; g < region.word / int(sizeof(Grain)); ++g) {
        write(out + g * target.grain_stride,
              found ? read<Grain>(in + g * source.grain_stride) : Grain{});
      }
    }
  }
}

std::mutex mutex;  // guards the two below
bool delaying = false;
std::vector<Move> delayed;

}  // namespace

void run(const Move& move, Stream) {
  for (const Region& region : move.regions) {
    for (Pair pair : region.pairs) {
      visit_word(region.grain, [&](auto grain) { move_pair<decltype(grain)>(move, region, pair); });
    }
  }
}

void copy_bytes(char* target, const char* source, int64_t bytes, Stream) {
  memcpy(target, source, bytes);
}

// With no link to keep busy, a forked move runs at once, unless a test has asked for a delay.
void fork(const Move& move, Stream stream) {
  if (std::lock_guard lock(mutex); delaying) return delayed.push_back(move);
  run(move, stream);
}

void join(Stream stream) {
  std::lock_guard lock(mutex);
  for (const Move& move : std::exchange(delayed, {})) run(move, stream);
}

// For tests: a delayed move runs at the next join, the latest that a GPU could run it, so a buffer
// that is read or reused too early gives wrong bytes. Returns how many moves were never joined.
size_t delay_forks(bool delay) {
  std::lock_guard lock(mutex);
  delaying = delay;
  return std::exchange(delayed, {}).size();
}

}  // namespace jaxkv
