// Sparse attention's hot buffer: each request keeps N tokens on the device under LRU, and its
// newest token in entry N. A resolve finds the selected positions; a fetch copies the misses.
#pragma once

#include "moves/params.h"

namespace jaxkv {

constexpr uint32_t kMaxEntries = 32768;

// A row's hash table lies in shared memory up to this many columns, and beyond it in scratch.
constexpr uint32_t kMaxSharedColumns = 4096;

// The cells of a table in scratch. Each is two int32.
constexpr uint32_t scratch_cells(uint32_t columns) {
  return columns > kMaxSharedColumns ? 2u << ceil_log2(columns) : 0;
}

struct Resolve {
  uint32_t rows, width;  // B, K
  Divisor group;
  uint32_t num_requests, entries;  // R, N
  uint32_t layers;                 // a row is padding unless `layer` is below this
  bool layered;                    // `tokens` and `lru` have a layer axis
  bool narrow;                     // `lru` is int16
  uint32_t max_length;
  uint32_t host_size;  // a host slot counts if it is below this

  Indices requests, lengths, layer;
  const int32_t* selected;     // [B, K]
  const int32_t* entry_slots;  // [R, N + 1]
  const int32_t* host_slots;   // [R, max_length]
  int32_t* tokens;             // [L, R, N]
  char* lru;                   // [L, R, N]

  // Each [B, columns]. A row of `sources` and `targets` lists its misses, then -1.
  int32_t *slots, *sources, *targets;
  int32_t* scratch;  // [B, 2, scratch_cells]

  JAXKV_INLINE uint32_t columns() const { return width * group.value; }
  // What was selected for a column: a position or a group.
  JAXKV_INLINE int32_t choice(uint32_t row, uint32_t column) const {
    return selected[row * width + column / group];
  }
};

// One row of a resolve, and its request's state. Nothing that is read from a buffer is trusted.
struct Request {
  const Resolve& r;
  int32_t length;  // 0 for padding, whose pointers are those of request 0
  int32_t* tokens;
  char* lru;
  const int32_t *slots, *host_slots;

  JAXKV_INLINE Request(const Resolve& r, uint32_t row) : r(r), length(r.lengths.at(row, 0)) {
    uint32_t id = r.requests.at(row, row), layer = r.layer.at(row, 0);
    if (id >= r.num_requests || layer >= r.layers) id = layer = length = 0;
    uint64_t state = (uint64_t{r.layered ? layer : 0} * r.num_requests + id) * r.entries;
    tokens = r.tokens + state;
    lru = r.lru + state * (r.narrow ? 2 : 4);
    slots = r.entry_slots + uint64_t{id} * (r.entries + 1);
    host_slots = r.host_slots + uint64_t{id} * r.max_length;
  }

  // Otherwise position p is in entry p, or the row is padding.
  JAXKV_INLINE bool swaps() const { return length > int32_t(r.entries); }

  // The position that a column stands for, or -1.
  JAXKV_INLINE int32_t position(int32_t choice, int32_t column) const {
    if (r.group.value == 1) return choice < 0 || choice >= length || column >= length ? -1 : choice;
    int64_t position = int64_t{choice} * r.group.value + column % r.group;
    return choice < 0 || position >= length ? -1 : position;
  }

  // Both give -1 where there is no slot.
  JAXKV_INLINE int32_t slot(int32_t entry) const { return slots[entry] < 0 ? -1 : slots[entry]; }
  JAXKV_INLINE int32_t host_slot(uint32_t position) const {
    int32_t slot = position < r.max_length ? host_slots[position] : -1;
    return uint32_t(slot) < r.host_size ? slot : -1;
  }

  // Calls `f` with the entries, oldest first. They may be out of range.
  template <class F>
  JAXKV_INLINE void visit_lru(F f) const {
    r.narrow ? f(reinterpret_cast<int16_t*>(lru)) : f(reinterpret_cast<int32_t*>(lru));
  }
};

void run(const Resolve& resolve, Stream stream);

// Runs the move whose rows are a resolve's misses, in one layer. It must directly follow that
// resolve.
void fetch(const Resolve& resolve, const Move& move, Stream stream);

}  // namespace jaxkv
