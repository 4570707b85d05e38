// Chooses a move's kernel and grid.
#include "gpu/side_stream.h"
#include "moves/kernels.h"

namespace jaxkv {
namespace {

// Enough to fill the host link, also where the device's side is scattered.
constexpr uint32_t kLinkBlocks = 128;

int64_t words_of(const Move& move) {
  int64_t words = 0;
  for (const Region& r : move.regions) words += size_of(r.target.word) * r.pairs.size() * move.rows;
  return words;
}

}  // namespace

void run(const Move& move, Stream stream) {
  bool small = words_of(move) <= int64_t{multiprocessors()} * 2048;
  if (run_contiguous(move, small, stream)) return;
  uint32_t blocks = (move.from_host || move.to_host) && !small ? kLinkBlocks : kMaxBlocks;
  run_tiled(move, small ? 1 : 4, blocks, false, stream);
}

void copy_bytes(char* target, const char* source, int64_t bytes, Stream stream) {
  if (stream == kLoadOnly) return;
  check(
      cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, static_cast<cudaStream_t>(stream)));
}

void fork(const Move& move, Stream stream) {
  // Writes that outrun the link queue up in the GPU, where they hold up the step's own memory
  // traffic. So they are paced, with just enough of them under way to fill PCIe 5.
  const bool out = move.to_host;
  run_tiled(move, 4, out ? 20 : 24, out, beside(stream));
}

}  // namespace jaxkv
