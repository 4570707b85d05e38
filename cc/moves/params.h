// A move copies rows of bytes between strided regions. Plain stores and loads, copies,
// transfers, clearing and head scatter are all moves.
#pragma once

#include <vector>

#include "core/address.h"

namespace jaxkv {

constexpr int kRowDigits = 3;
constexpr int kWordDigits = 7;  // a plan's five, and the two that `in_words_of` may add

// How one side of a region is addressed.
struct Strides {
  Digit layer;           // chosen at run time
  Axis row;              // a slot or a block, chosen at run time
  Axis word;             // every word of a row
  int64_t grain_stride;  // between the grains of a word
};

struct Pair {
  const char* source;
  char* target;
};

// Pairs of buffers that share one geometry: K and V, or all the layers of a list.
struct Region {
  int word;   // bytes that a thread moves at once: 1, 2, 4, 8 or 16
  int grain;  // below `word` if one side holds a word in scattered pieces of this size
  int span;   // consecutive rows that neighbouring threads take; a power of two up to 32
  Strides source, target;
  std::vector<Pair> pairs;

  // The same bytes as whole words of that size, which is at most a grain's.
  Region in_words_of(int bytes) const {
    Region narrow{bytes, bytes, span, source, target, pairs};
    for (Strides* side : {&narrow.source, &narrow.target}) {
      for (Digit digit : {Digit{word / grain, side->grain_stride}, Digit{grain / bytes, bytes}}) {
        if (digit.size > 1) side->word.insert(side->word.begin(), digit);
      }
    }
    return narrow;
  }
};

// Which row and layer of one side each row of the call means. Absent: the same row, layer 0.
struct Selection {
  Indices rows, layers;
};

struct Move {
  uint32_t rows;
  Selection source, target;
  bool fill;    // a row with no source is written as zeros, not skipped
  bool staged;  // a source row that has no target may never have been written, so is not read
  bool from_host, to_host;
  std::vector<Region> regions;
};

// `Strides` in the form that kernels evaluate.
template <int RowDigits = kRowDigits, int WordDigits = kWordDigits>
struct Side {
  Digits<RowDigits> row;
  Digits<WordDigits> word;
  int64_t layer_stride = 0, grain_stride = 0;
  uint32_t layers = 0;

  Side() = default;
  explicit Side(const Strides& s)
      : row(s.row),
        word(s.word),
        layer_stride(s.layer.stride),
        grain_stride(s.grain_stride),
        layers(s.layer.size) {}

  JAXKV_INLINE bool holds(uint32_t layer, uint32_t at) const {
    return layer < layers && at < row.size;
  }
  JAXKV_INLINE int64_t offset(uint32_t layer, uint32_t at, uint32_t position) const {
    return layer * layer_stride + row(at) + word(position);
  }
};

void run(const Move& move, Stream stream);
// Between two buffers that do not overlap, in any memory.
void copy_bytes(char* target, const char* source, int64_t bytes, Stream stream);

// `fork` starts a move beside `stream`, after all that is enqueued there. `join` makes `stream`
// wait for every move forked on its device.
void fork(const Move& move, Stream stream);
void join(Stream stream);
size_t delay_forks(bool delay);  // Only in the CPU back end, for tests.

}  // namespace jaxkv
