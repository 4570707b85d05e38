// Stores and loads that change the number type, for any shape, layout and code.
#include <algorithm>

#include "tokens/kernels.h"

namespace jaxkv {
namespace {

// For K and V: the pieces that threads take, and how many share one.
struct Work {
  Pieces pieces[2];
  uint32_t log_lanes[2] = {};

  dim3 blocks(const QuantizeParams& c) const {
    auto threads = [&](int p) { return int64_t{pieces[p].count} << log_lanes[p]; };
    return dim3(ceil_div(std::max(threads(0), threads(1)), kQuantizeThreads), c.num_kv);
  }
};

// A few neighbouring lanes take each group that shares a scale. They read it once for the scale
// and again, from L1, for the codes.
template <class In, int V>
__global__ void quantize_kernel(const __grid_constant__ QuantizeParams c,
                                const __grid_constant__ Work w) {
  const int p = blockIdx.y;
  const KvView& kv = c.kv[p];
  const uint32_t lanes = 1 << w.log_lanes[p], lane = threadIdx.x & (lanes - 1);
  const uint32_t index = (uint64_t{blockIdx.x} * kQuantizeThreads + threadIdx.x) >> w.log_lanes[p];
  if (index >= w.pieces[p].count) return;
  const Pieces::Place place = w.pieces[p][index];
  const uint32_t row = place.row, head = place.head, g = place.piece;
  const uint32_t slot = c.slots.at(row, row), layer = c.layers.at(row, 0);
  auto for_each_chunk = [&](auto&& f) {
    uint32_t begin = g * kv.group.value, end = min(begin + kv.group.value, kv.width);
    for (uint32_t at = begin + lane * V; at < end; at += lanes * V) {
      f(at, c.load_values<In, V>(p, row, head, at));
    }
  };

  float amax = 0;
  if (kv.computed) {
    for_each_chunk([&](uint32_t, auto values) { amax = fmaxf(amax, values.decode().amax()); });
    amax = group_max(amax, lanes);
  }
  if (!kv.codes.holds(layer, slot)) return;
  float scale = kv.computed ? kv.recipe.scale_for(amax) : kv.load_scale(layer, slot, head, g);
  if (kv.computed && lane == 0) kv.store_scale(layer, slot, head, g, scale);
  char* codes = kv.codes.row(layer, slot, head);
  float inverse = 1 / scale;
  visit(kv.code, [&](auto code) {
    for_each_chunk([&](uint32_t at, auto values) {
      kv.quantize<decltype(code)>(codes, at, values, scale, inverse);
    });
  });
}

template <class Out, int V>
__global__ void dequantize_kernel(const __grid_constant__ QuantizeParams c,
                                  const __grid_constant__ Work w) {
  const int p = blockIdx.y;
  const uint32_t index = blockIdx.x * kQuantizeThreads + threadIdx.x;
  if (index >= w.pieces[p].count) return;
  const Pieces::Place place = w.pieces[p][index];
  c.dequantize_chunk<Out, V>(p, place.row, place.head, place.piece * V);
}

// The contiguous kernels need K and V alike. A large call gains by taking them one at a time.
bool one_at_a_time(const QuantizeParams& c, void (*run)(const QuantizeParams&, Stream),
                   Stream stream) {
  if (c.num_kv == 1 || c.kv[0].width == c.kv[1].width || c.rows < 1024) return false;
  for (int p = 0; p < 2; ++p) {
    QuantizeParams one = c;
    one.num_kv = 1;
    one.kv[0] = c.kv[p];
    one.dense[0] = c.dense[p];
    run(one, stream);
  }
  return true;
}

}  // namespace

void quantize(const QuantizeParams& c, Stream stream) {
  if (quantize_contiguous(c, stream) || one_at_a_time(c, quantize, stream)) return;
  visit_dense(c, [&](auto in, auto chunk) {
    constexpr int V = decltype(chunk)::value;
    Work w;
    for (uint32_t p = 0; p < c.num_kv; ++p) {
      uint32_t group = c.kv[p].group.value;
      w.pieces[p] = Pieces(c.rows, c.kv[p], group);
      w.log_lanes[p] = ceil_log2(std::min<int64_t>(ceil_div(group, 2 * V), kWarp));
    }
    launch(quantize_kernel<decltype(in), V>, {w.blocks(c), kQuantizeThreads}, stream, c, w);
  });
}

void dequantize(const QuantizeParams& c, Stream stream) {
  if (dequantize_contiguous(c, stream) || one_at_a_time(c, dequantize, stream)) return;
  visit_dense(c, [&](auto out, auto chunk) {
    constexpr int V = decltype(chunk)::value;
    Work w;
    for (uint32_t p = 0; p < c.num_kv; ++p) w.pieces[p] = Pieces(c.rows, c.kv[p], V);
    launch(dequantize_kernel<decltype(out), V>, {w.blocks(c), kQuantizeThreads}, stream, c, w);
  });
}

}  // namespace jaxkv
