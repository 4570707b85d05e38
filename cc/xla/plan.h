// Reads a plan: the list of integers that jaxkv/_plan writes for one call.
//
// Python has checked the shapes. This checks only what protects memory: that the furthest byte a
// description can reach lies inside its buffer.
#pragma once

#include <vector>

#include "core/format.h"
#include "moves/params.h"

namespace jaxkv {

struct Buffer {
  char* data;
  int64_t bytes;
};

class Reader {
 public:
  // `buffers` holds the operands, then the results.
  Reader(const int64_t* fields, size_t count, std::vector<Buffer> buffers);

  int64_t integer(int64_t low = 0, int64_t high = kMaxIndex);
  bool flag() { return integer(0, 1); }
  float real() { return from_bits(integer(0, UINT32_MAX)); }
  template <class Enum>
  Enum choice(Enum last) {
    return static_cast<Enum>(integer(0, static_cast<int>(last)));
  }

  Buffer buffer();
  // A buffer that must hold at least `bytes`.
  char* buffer(int64_t bytes);
  // A buffer and a base offset, from which `reach` bytes must be inside it.
  char* address(int64_t reach);
  // An int32 buffer of one value or of `rows`; or none.
  Indices indices(uint32_t rows);

  Digit digit();
  Axis axis();
  View view(int64_t column_bytes);
  Part part();
  // A list of regions, for rows that `Selection`s choose.
  std::vector<Region> regions();

 private:
  Strides strides();

  const int64_t *next_, *end_;
  std::vector<Buffer> buffers_;
};

// One function for each FFI target: it reads its plan and enqueues the work.
namespace targets {
void move(Reader& plan, Stream stream);
void fork(Reader& plan, Stream stream);
void join(Reader& plan, Stream stream);
void quantize(Reader& plan, Stream stream);
void dequantize(Reader& plan, Stream stream);
void index_blocks(Reader& plan, Stream stream);
void rescale(Reader& plan, Stream stream);
void resolve(Reader& plan, Stream stream);
void swap_in(Reader& plan, Stream stream);
void attend(Reader& plan, Stream stream);
}  // namespace targets

}  // namespace jaxkv
