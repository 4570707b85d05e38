// Per-block stores. One team of warps owns each block and head that a store touches, so nothing
// races. Each warp takes a few of the block's tokens, and reads their values twice: for the scale,
// and from L1 for the codes.
#include <algorithm>

#include "gpu/ptx.h"
#include "tokens/kernels.h"

namespace jaxkv {
namespace {

constexpr uint32_t kLargestTeam = 16, kTokensPerWarp = 16;
constexpr uint32_t kNoRow = BlockIndex::kNoRow;

__global__ void index_kernel(BlockIndex index, Indices slots) {
  const uint32_t row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row < index.rows) index.add(slots.at(row, row), row);
}

// A thread block's axes are lanes, the warps of a team, and teams. A team of several has it alone.
struct Teams {
  Divisor chunks[2];  // in a row of K and of V
  Divisor heads, block_size;
  uint32_t tokens;  // of one warp
};

// `row_of(slot)` is the row that the store brings for a slot, if any. The whole warp calls it.
template <class In, int V, class RowOf>
__device__ __forceinline__ void rescale_block(const QuantizeParams& c, const Teams& teams,
                                              uint32_t layer, uint32_t head, uint32_t first,
                                              RowOf row_of) {
  const int p = blockIdx.y;
  const KvView& kv = c.kv[p];
  const Divisor chunks = teams.chunks[p];
  const uint32_t begin = first + threadIdx.y * teams.tokens;
  const uint32_t end = min(begin + teams.tokens, first + teams.block_size.value);
  // Unlike `load_scale`, this does not wait for the old scale before the values are asked for.
  char* scale_at = kv.scales.row(layer, first, head);
  float old = read<float>(scale_at), amax = 0;

  auto rows_from = [&](uint32_t slot) { return row_of(slot + lane() < end ? slot + lane() : ~0u); };
  const uint32_t first_rows = rows_from(begin);
  // Calls `f` with each chunk's slot, its start, and its row. Without `all`, it may leave out some
  // that have no row.
  auto for_each_chunk = [&](bool all, auto&& f) {
    for (uint32_t slot = begin; slot < end; slot += kWarp) {
      const uint32_t mine = slot == begin ? first_rows : rows_from(slot);
      const uint32_t wanted = __ballot_sync(kWholeWarp, all ? slot + lane() < end : mine < c.rows);
      if (!wanted) continue;
      const uint32_t items = (kWarp - __clz(wanted)) * chunks.value;
      for (uint32_t item = (__ffs(wanted) - 1) * chunks.value + lane(); item - lane() < items;
           item += kWarp) {
        const uint32_t token = item / chunks, row = __shfl_sync(kWholeWarp, mine, token);
        if (item < items) f(slot + token, (item - token * chunks.value) * V, row);
      }
    }
  };
  auto values = [&](uint32_t row, uint32_t at) {
    return Chunk<In, V>::load(c.values<In>(p, row, head, at));
  };

  for_each_chunk(false, [&](uint32_t, uint32_t at, uint32_t row) {
    if (row < c.rows) amax = fmaxf(amax, values(row, at).decode().amax());
  });
  // Magnitudes are ordered as their bits are.
  uint32_t largest = __reduce_max_sync(kWholeWarp, to_bits(amax));
  if (blockDim.y > 1) {
    __shared__ uint32_t of_warp[kLargestTeam];
    __syncthreads();
    if (lane() == 0) of_warp[threadIdx.y] = largest;
    __syncthreads();
    largest = __reduce_max_sync(kWholeWarp, lane() < blockDim.y ? of_warp[lane()] : 0);
  }
  const BlockScale scale(kv, old, from_bits(largest));
  __syncwarp();
  if ((threadIdx.x | threadIdx.y) == 0) write(scale_at, scale.value);

  if (V > 1 && scale.grew()) {  // The loop below would wait for memory in each of its turns.
    for_each_chunk(true, [&](uint32_t slot, uint32_t at, uint32_t row) {
      if (row >= c.rows) prefetch_to_l2(kv.codes.row(layer, slot, head) + kv.codes.column(at));
    });
  }
  const float inverse = 1 / scale.value;
  visit<8, 8>(kv.code, [&](auto code) {
    for_each_chunk(scale.grew(), [&](uint32_t slot, uint32_t at, uint32_t row) {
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
__global__ void __launch_bounds__(kLargestTeam* kWarp)
    indexed_kernel(const __grid_constant__ QuantizeParams c, const __grid_constant__ Teams teams,
                   BlockIndex index) {
  const uint32_t layer = c.layers.at(0, 0), units = index.num_blocks() * teams.heads.value;
  if (layer >= c.kv[0].codes.layers) return;
  for (uint32_t unit = blockIdx.x * blockDim.z + threadIdx.z; unit < units;
       unit += gridDim.x * blockDim.z) {
    const uint32_t first = index.blocks()[unit / teams.heads] * index.block_size;
    rescale_block<In, V>(c, teams, layer, unit % teams.heads, first,
                         [&](uint32_t slot) { return slot == ~0u ? kNoRow : index.row_of(slot); });
  }
}

// A team for each row and head. It owns that row's block unless an earlier row goes there too.
template <class In, int V>
__global__ void __launch_bounds__(kLargestTeam* kWarp)
    searching_kernel(const __grid_constant__ QuantizeParams c, const __grid_constant__ Teams teams,
                     BlockIndex) {
  constexpr int kRounds = kMaxUnindexed / kWarp;
  const uint32_t unit = blockIdx.x * blockDim.z + threadIdx.z, row = unit / teams.heads;
  if (row >= c.rows) return;
  const uint32_t layer = c.layers.at(0, 0), slot = c.slots.at(row, row);
  uint32_t slots[kRounds];
  JAXKV_UNROLL
  for (uint32_t k = 0, at = lane(); k < kRounds; ++k, at += kWarp) {
    slots[k] = at < c.rows ? c.slots.at(at, at) : ~0u;
  }
  const uint32_t first = slot - slot % teams.block_size;
  auto in_block = [&](int k) { return slots[k] - first < teams.block_size.value; };
  bool earlier = false;
  JAXKV_UNROLL
  for (int k = 0; k < kRounds; ++k) earlier |= in_block(k) && k * kWarp + lane() < row;
  if (__any_sync(kWholeWarp, earlier) || !c.kv[0].codes.holds(layer, slot)) return;

  rescale_block<In, V>(c, teams, layer, unit % teams.heads, first, [&](uint32_t wanted) {
    const uint32_t lowest = uniform(wanted);
    uint32_t found = kNoRow;  // Of rows with one slot, the last stays.
    JAXKV_UNROLL
    for (int k = 0; k < kRounds; ++k) {
      uint32_t near = __ballot_sync(kWholeWarp, in_block(k) && slots[k] - lowest < kWarp);
      for (; near; near &= near - 1) {
        const int from = __ffs(near) - 1;
        if (__shfl_sync(kWholeWarp, slots[k], from) == wanted) found = k * kWarp + from;
      }
    }
    return found;
  });
}

}  // namespace

void index_blocks(const BlockIndex& index, Indices slots, Stream stream) {
  uint32_t blocks = ceil_div(index.rows, kQuantizeThreads);
  if (stream != kLoadOnly)
    check(cudaMemsetAsync(index.data, 0xFF, index.bytes(), static_cast<cudaStream_t>(stream)));
  launch(index_kernel, {blocks, kQuantizeThreads}, stream, index, slots);
}

void rescale(const QuantizeParams& planned, const BlockIndex& index, Stream stream) {
  QuantizeParams c = planned;
  c.chunked &= c.dense_vectorizable;  // Misaligned values go one by one.
  const uint32_t heads = c.kv[0].codes.heads;
  const uint32_t warps =
      std::min<int64_t>(ceil_div(index.block_size, kTokensPerWarp), kLargestTeam);
  const dim3 threads(kWarp, warps, warps > 1 ? 1 : kQuantizeThreads / kWarp);
  const int64_t most =
      index.has_table() ? std::min(c.rows, index.num_slots / index.block_size) : c.rows;
  const int64_t limit =
      index.has_table() ? multiprocessors() * 256 / (threads.y * threads.z) : kMaxIndex;
  const dim3 blocks(std::min(ceil_div(most * heads, threads.z), limit), c.num_kv);
  visit_dense(c, [&](auto in, auto chunk) {
    using In = decltype(in);
    constexpr int V = decltype(chunk)::value;
    const Teams teams{{Divisor(c.kv[0].width / V), Divisor(c.kv[c.num_kv - 1].width / V)},
                      Divisor(heads),
                      Divisor(index.block_size),
                      uint32_t(ceil_div(index.block_size, warps))};
    launch(index.has_table() ? indexed_kernel<In, V> : searching_kernel<In, V>, {blocks, threads},
           stream, c, teams, index);
  });
}

}  // namespace jaxkv
