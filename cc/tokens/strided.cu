// Stores and loads that change the number type, for any shape, layout and code.
#include <algorithm>

#include "tokens/kernels.h"

namespace jaxkv {
namespace {

// For K and V: the pieces that threads take, and how many share one.
struct Work {
  Pieces pieces[2];
  uint32_t log_lanes[2] = {};

  dim3 blocks(const Coding& c) const {
    auto threads = [&](int p) { return int64_t{pieces[p].count} << log_lanes[p]; };
    return dim3(ceil_div(std::max(threads(0), threads(1)), kCodingThreads), c.parts);
  }
};

// A few neighbouring lanes take each group that shares a scale. They read it once for the scale
// and again, from L1, for the codes.
template <class In, int V>
__global__ void quantize_kernel(const __grid_constant__ Coding c, const __grid_constant__ Work w) {
  const int p = blockIdx.y;
  const Part& part = c.part[p];
  const uint32_t lanes = 1 << w.log_lanes[p], lane = threadIdx.x & (lanes - 1);
  const uint32_t index = (uint64_t{blockIdx.x} * kCodingThreads + threadIdx.x) >> w.log_lanes[p];
  if (index >= w.pieces[p].count) return;
  const Pieces::Place place = w.pieces[p][index];
  const uint32_t row = place.row, head = place.head, g = place.piece;
  const uint32_t slot = c.slots.at(row, row), layer = c.layers.at(row, 0);
  auto for_each_chunk = [&](auto&& f) {
    uint32_t begin = g * part.group.value, end = min(begin + part.group.value, part.width);
    for (uint32_t at = begin + lane * V; at < end; at += lanes * V) {
      f(at, Chunk<In, V>::load(c.values<In>(p, row, head, at)));
    }
  };

  float amax = 0;
  if (part.computed) {
    for_each_chunk([&](uint32_t, auto values) { amax = fmaxf(amax, values.decode().amax()); });
    amax = team_max(amax, lanes);
  }
  if (!part.codes.holds(layer, slot)) return;
  float scale = part.computed ? part.recipe.scale_for(amax) : part.load_scale(layer, slot, head, g);
  if (part.computed && lane == 0) part.store_scale(layer, slot, head, g, scale);
  char* codes = part.codes.row(layer, slot, head);
  float inverse = 1 / scale;
  visit(part.code, [&](auto code) {
    for_each_chunk([&](uint32_t at, auto values) {
      part.quantize<decltype(code)>(codes, at, values, inverse);
    });
  });
}

template <class Out, int V>
__global__ void dequantize_kernel(const __grid_constant__ Coding c,
                                  const __grid_constant__ Work w) {
  const int p = blockIdx.y;
  const uint32_t index = blockIdx.x * kCodingThreads + threadIdx.x;
  if (index >= w.pieces[p].count) return;
  const Pieces::Place place = w.pieces[p][index];
  c.dequantize_chunk<Out, V>(p, place.row, place.head, place.piece * V);
}

}  // namespace

void quantize(const Coding& c, Stream stream) {
  if (quantize_lean(c, stream)) return;
  visit_dense(c, [&](auto in, auto chunk) {
    constexpr int V = decltype(chunk)::value;
    Work w;
    for (uint32_t p = 0; p < c.parts; ++p) {
      uint32_t group = c.part[p].group.value;
      w.pieces[p] = Pieces(c.rows, c.part[p], group);
      w.log_lanes[p] = ceil_log2(std::min<int64_t>(ceil_div(group, 2 * V), kWarp));
    }
    launch(quantize_kernel<decltype(in), V>, {w.blocks(c), kCodingThreads}, stream, c, w);
  });
}

void dequantize(const Coding& c, Stream stream) {
  if (dequantize_lean(c, stream)) return;
  visit_dense(c, [&](auto out, auto chunk) {
    constexpr int V = decltype(chunk)::value;
    Work w;
    for (uint32_t p = 0; p < c.parts; ++p) w.pieces[p] = Pieces(c.rows, c.part[p], V);
    launch(dequantize_kernel<decltype(out), V>, {w.blocks(c), kCodingThreads}, stream, c, w);
  });
}

}  // namespace jaxkv
