// Per-block stores. One warp owns each block and head that a store touches, so nothing races.
#include <algorithm>

#include "tokens/kernels.h"

namespace jaxkv {
namespace {

constexpr int kWarps = kQuantizeThreads / kWarp;

// A grid of one block clears the index itself, which is quicker than a memset before it.
__global__ void index_kernel(BlockIndex index, Indices slots) {
  uint32_t row = blockIdx.x * blockDim.x + threadIdx.x;
  uint32_t slot = row < index.rows ? slots.at(row, row) : index.num_slots;
  if (gridDim.x == 1) {
    for (uint32_t at = row; at <= index.mask(); at += blockDim.x) index.table()[at] = index.kEmpty;
    for (uint32_t at = row; at <= index.rows; at += blockDim.x) index.last()[at] = ~0u;
    __syncthreads();
  }
  index.add(slot, row);
}

template <class In, int V>
__device__ __forceinline__ void rescale_block(const QuantizeParams& c, const BlockIndex& index,
                                              int p, Divisor chunks, uint32_t layer, uint32_t head,
                                              uint32_t first) {
  const KvView& kv = c.kv[p];
  const uint32_t lane = threadIdx.x % kWarp;
  // Calls `f` with each chunk's slot, its start, and the row that the store brings for it, if any.
  auto for_each_chunk = [&](auto&& f) {
    for (uint32_t done = 0; done < index.block_size; done += kWarp) {
      uint32_t tokens = min(index.block_size - done, kWarp), items = tokens * chunks.value;
      uint32_t mine = lane < tokens ? index.row_of(first + done + lane) : index.kNoRow;
      for (uint32_t item = lane; item - lane < items; item += kWarp) {
        uint32_t token = item / chunks, row = __shfl_sync(kWholeWarp, mine, token);
        if (item < items) f(first + done + token, (item - token * chunks.value) * V, row);
      }
    }
  };
  auto values = [&](uint32_t row, uint32_t at) {
    return Chunk<In, V>::load(c.values<In>(p, row, head, at));
  };

  // Unlike `load_scale`, this does not wait for the old scale before the values are asked for.
  char* scale_at = kv.scales.row(layer, first, head);
  float old = read<float>(scale_at), amax = 0;
  for_each_chunk([&](uint32_t, uint32_t at, uint32_t row) {
    if (row < c.rows) amax = fmaxf(amax, values(row, at).decode().amax());
  });
  // Magnitudes are ordered as their bits are.
  BlockScale scale(kv, old, from_bits(__reduce_max_sync(kWholeWarp, to_bits(amax))));
  __syncwarp();
  if (lane == 0) write(scale_at, scale.value);

  float inverse = 1 / scale.value;
  visit<8, 8>(kv.code, [&](auto code) {
    for_each_chunk([&](uint32_t slot, uint32_t at, uint32_t row) {
      char* codes = kv.codes.row(layer, slot, head);
      if (row < c.rows) {
        kv.quantize<decltype(code)>(codes, at, values(row, at), scale.value, inverse);
      } else if (scale.grew()) {
        kv.shrink<decltype(code), V>(codes, at, scale.shrink);
      }
    });
  });
}

// Only the device knows how many blocks there are, so a fixed grid strides over them.
template <class In, int V>
__global__ void __launch_bounds__(kQuantizeThreads)
    rescale_kernel(const __grid_constant__ QuantizeParams c, BlockIndex index, Divisor key_chunks,
                   Divisor value_chunks, Divisor heads) {
  const int p = blockIdx.y;
  const uint32_t layer = c.layers.at(0, 0), units = index.num_blocks() * heads.value;
  if (layer >= c.kv[p].codes.layers) return;
  for (uint32_t unit = blockIdx.x * kWarps + threadIdx.x / kWarp; unit < units;
       unit += gridDim.x * kWarps) {
    uint32_t first = index.blocks()[unit / heads] * index.block_size;
    rescale_block<In, V>(c, index, p, p ? value_chunks : key_chunks, layer, unit % heads, first);
  }
}

}  // namespace

void index_blocks(const BlockIndex& index, Indices slots, Stream stream) {
  uint32_t blocks = ceil_div(index.rows, kQuantizeThreads);
  if (blocks > 1 && stream != kLoadOnly)
    check(cudaMemsetAsync(index.data, 0xFF, index.bytes(), static_cast<cudaStream_t>(stream)));
  launch(index_kernel, {blocks, kQuantizeThreads}, stream, index, slots);
}

void rescale(const QuantizeParams& planned, const BlockIndex& index, Stream stream) {
  QuantizeParams c = planned;
  c.chunked &= c.dense_vectorizable;  // Misaligned values go one by one.
  uint32_t heads = c.kv[0].codes.heads;
  int64_t most = int64_t{std::min(index.rows, index.num_slots / index.block_size)} * heads;
  dim3 blocks(std::min<int64_t>(ceil_div(most, kWarps), multiprocessors() * 32), c.num_kv);
  visit_dense(c, [&](auto in, auto chunk) {
    constexpr int V = decltype(chunk)::value;
    launch(rescale_kernel<decltype(in), V>, {blocks, kQuantizeThreads}, stream, c, index,
           Divisor(c.kv[0].width / V), Divisor(c.kv[c.num_kv - 1].width / V), Divisor(heads));
  });
}

}  // namespace jaxkv
