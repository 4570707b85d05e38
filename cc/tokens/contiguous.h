// Parameters of the contiguous quantize and dequantize kernels. At memory speed a thread has about
// 200 instructions for its chunk, so they serve only contiguous rows of 8-bit or 4-bit codes, and
// work with narrow strides. A thread block's x axis runs along a head row, which is one head of one
// row.
#pragma once

#include <algorithm>
#include <optional>

#include "tokens/kernels.h"

namespace jaxkv {

constexpr int kHalf = kChunk / 2;

// Whether each chunk of codes of type T has an e4m3 scale to itself. No other FP4 is served unless
// it is `ContiguousParams::packed`.
template <class T, bool Packed>
constexpr bool kScaledByChunk = T::kBits == 4 && !Packed;

// A `View` whose slot has at most two digits.
struct NarrowView {
  int64_t layer_stride;
  int32_t slot_step, block_step, head_stride;

  __device__ int64_t offset(uint32_t layer, int32_t slot, int32_t block, int32_t head) const {
    return layer * layer_stride + int64_t{slot} * slot_step + int64_t{block} * block_step +
           int64_t{head} * head_stride;
  }

  static std::optional<NarrowView> of(const View& v) {
    NarrowView narrow{v.layer_stride, int32_t(v.slot.step[0]), int32_t(v.slot.step[1]),
                      int32_t(v.head_stride)};
    bool fits = narrow.slot_step == v.slot.step[0] && narrow.block_step == v.slot.step[1] &&
                narrow.head_stride == v.head_stride && v.slot.rank <= 2;
    return fits ? std::optional(narrow) : std::nullopt;
  }
  bool operator==(const NarrowView& o) const {
    return layer_stride == o.layer_stride && slot_step == o.slot_step &&
           block_step == o.block_step && head_stride == o.head_stride;
  }
};

// K and V differ only in their three addresses.
struct ContiguousParams {
  uint32_t head_rows, width;
  Divisor heads;
  Indices slots, layers;
  char *dense[2], *codes[2], *scales[2];
  uint32_t num_slots, num_layers, coded, tail;
  Divisor block;
  NarrowView code_view, scale_view;
  uint32_t lanes;        // threads that share a scale
  uint32_t group_shift;  // from a thread's x to its scale
  uint32_t num_scales;
  Scale scale;
  Recipe recipe;
  bool computed;
  // One head, one layer and scales that are powers of two, as in most packed formats. Their calls
  // are short, so kernels that know this while compiling are faster.
  bool packed;
  bool halves;  // A row ends with half a chunk, and so its codes are aligned only for that.

  // With `reduces`, the threads that share a scale must be able to exchange values.
  static std::optional<ContiguousParams> of(const QuantizeParams& c, bool reduces) {
    const KvView &k = c.kv[0], &v = c.kv[c.num_kv - 1];
    auto codes = NarrowView::of(k.codes), scales = NarrowView::of(k.scales);
    Divisor block = (k.codes.slot.rank == 2 ? k.codes : k.scales).slot.place[0];
    auto fits = [&](const KvView& p) {
      return p.vectorizable && p.codes.alignment() >= kHalf && p.codes.column.rank == 1 &&
             p.codes.column.step[0] == 1 && p.code == k.code && p.scale == k.scale &&
             p.width == k.width && p.coded == k.coded && p.tail == k.tail &&
             p.codes.heads == k.codes.heads && p.codes.layers == k.codes.layers &&
             p.codes.slot.size == k.codes.slot.size &&
             p.scales.column.size == k.scales.column.size && NarrowView::of(p.codes) == codes &&
             NarrowView::of(p.scales) == scales &&
             (p.codes.slot.rank < 2 || p.codes.slot.place[0].value == block.value) &&
             (p.scales.slot.rank < 2 || p.scales.slot.place[0].value == block.value);
    };
    const bool halves = k.width % kChunk == kHalf && k.group.value == k.width;
    if (!(c.chunked || halves) || alignment(c.dense[0], c.dense[1]) < 16) return {};
    if (bits_of(k.code) > 8 || !codes || !scales || !fits(k) || !fits(v)) return {};
    uint32_t lanes = ceil_div(k.group.value, kChunk), log_lanes = ceil_log2(lanes);
    bool grouped = k.group.value < k.width;
    if ((grouped && lanes != 1u << log_lanes) || k.coded % k.group.value) return {};
    if (reduces) lanes = 1 << log_lanes;
    if ((reduces && lanes > kWarp) || k.width > kChunk * kQuantizeThreads) return {};
    bool packed = !halves && c.num_kv == 1 && k.codes.heads == 1 && c.layers.step == 0 &&
                  k.computed && k.recipe.power_of_two &&
                  (k.code == Code::kE4M3 || bits_of(k.code) == 4);
    bool by_chunk = bits_of(k.code) == 4 && k.computed && !k.recipe.power_of_two &&
                    k.group.value == kChunk && k.scales.column.size == k.width / kChunk;
    if (by_chunk != (k.scale == Scale::kE4M3)) return {};
    if (!packed && ((bits_of(k.code) == 4 && !by_chunk) || k.coded < k.width)) return {};
    return ContiguousParams{c.rows * k.codes.heads,
                            k.width,
                            Divisor(k.codes.heads),
                            c.slots,
                            c.layers,
                            {c.dense[0], c.dense[1]},
                            {k.codes.data, v.codes.data},
                            {k.scales.data, v.scales.data},
                            k.codes.slot.size,
                            k.codes.layers,
                            k.coded,
                            k.tail,
                            block,
                            *codes,
                            *scales,
                            lanes,
                            log_lanes,
                            k.scale == Scale::kNone ? 0 : k.scales.column.size,
                            k.scale,
                            k.recipe,
                            k.computed,
                            packed,
                            halves};
  }

  // Whole reduces, with a chunk for each thread.
  uint32_t across() const { return ceil_div(width, kChunk * lanes) * lanes; }

  // For `across` threads to a head row, which take `depth` head rows each.
  Grid grid(uint32_t num_kv, uint32_t across, uint32_t depth) const {
    dim3 threads(across, std::max(kQuantizeThreads / across, 1u));
    return {dim3(ceil_div(head_rows, threads.y * depth), num_kv), threads};
  }
};

// Where a thread's head row lies. It may be past the last.
template <bool Packed>
struct HeadRow {
  uint32_t kv, index, row, head, group, lane;

  HeadRow() = default;
  // The `u`th of `depth` head rows.
  __device__ explicit HeadRow(const ContiguousParams& c, int u = 0, int depth = 1) {
    kv = Packed ? 0 : blockIdx.y;
    index = (blockIdx.x * depth + u) * blockDim.y + threadIdx.y;
    row = Packed ? min(index, c.head_rows - 1) : min(index, c.head_rows - 1) / c.heads;
    head = Packed ? 0 : index - row * c.heads.value;
    group = threadIdx.x >> c.group_shift;
    lane = threadIdx.x - group * c.lanes;
  }

  __device__ uint32_t slot(const ContiguousParams& c) const { return c.slots.at(row, row); }
  __device__ uint32_t layer(const ContiguousParams& c) const {
    return c.layers.at(Packed ? 0 : row, 0);
  }

  template <class T>
  __device__ char* dense(const ContiguousParams& c) const {
    return c.dense[kv] + uint64_t{index} * (c.width * (T::kBits / 8));
  }
};

// Where a head row's codes and this thread's scale lie in the cache, if `exists`.
struct Place {
  bool exists, has_scale;
  char *codes, *scale;

  template <bool Packed>
  __device__ Place(const ContiguousParams& c, const HeadRow<Packed>& head_row, uint32_t layer,
                   uint32_t slot) {
    exists = (head_row.index < c.head_rows) & (slot < c.num_slots) & (layer < c.num_layers);
    has_scale = exists & (head_row.group < c.num_scales);
    uint32_t block = slot / c.block;
    int64_t code_offset = c.code_view.offset(layer, slot, block, head_row.head);
    int64_t scale_offset = c.scale_view.offset(layer, slot, block, head_row.head) +
                           (c.scale == Scale::kFloat ? 4 * head_row.group : head_row.group);
    // Keeps this arithmetic here, where it overlaps the wait for memory.
    asm volatile("" : "+l"(code_offset), "+l"(scale_offset));
    codes = c.codes[head_row.kv] + code_offset;
    scale = c.scales[head_row.kv] + scale_offset;
  }
};

// Calls `f` with the dense arrays' type, the codes' type, and `narrow.packed` as a constant.
template <class F>
void visit_contiguous(const QuantizeParams& c, const ContiguousParams& narrow, F&& f) {
  visit_dense(c, [&](auto dense, auto) {
    visit<4, 8>(c.kv[0].code, [&](auto code) {
      using T = decltype(code);
      if constexpr (T::kBits == 4 || std::is_same_v<T, E4M3>) {
        if (narrow.packed) return f(dense, code, std::true_type{});
      }
      f(dense, code, std::false_type{});
    });
  });
}

}  // namespace jaxkv
