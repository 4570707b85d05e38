// Gathers and dequantizes in one pass. The threads that share a scale take half a chunk each, and
// then the next halves, so that every store of theirs is contiguous.
#include "tokens/contiguous.h"

namespace jaxkv {
namespace {

// A thread's share of one line, on its way from the cache.
template <class T>
struct Gathered {
  uint32_t first, scale = 0;
  bool has_scale;
  Chunk<BF16, kHalf> halves[2];  // of the tail, or codes in their first words

  __device__ uint32_t at(const LeanCoding& c, int half) const {
    return first + half * c.lanes * kHalf;
  }

  __device__ void load(const LeanCoding& c, const Place& place, uint32_t lane) {
    first = (2 * threadIdx.x - lane) * kHalf;
    has_scale = place.has_scale;
    if (has_scale)
      scale = c.scale == Scale::kFloat ? read<uint32_t>(place.scale) : read<uint8_t>(place.scale);
    if (place.exists & (first < c.coded)) {
      for (int i = 0; i < 2; ++i) {
        auto codes = c.load<Chunk<T, kHalf>>(place.codes + at(c, i) * T::kBits / 8);
        memcpy(&halves[i], &codes, sizeof codes);
      }
    } else if (place.exists) {
      for (int i = 0; i < 2; ++i) {
        if (at(c, i) < c.width)
          halves[i] = Chunk<BF16, kHalf>::load(place.codes + c.tail + (at(c, i) - c.coded) * 2);
      }
    }
  }

  template <class Out>
  __device__ void store(const LeanCoding& c, char* dense) {
    asm volatile("" : "+r"(scale)::"memory");  // Every load is under way before this first use.
    float factor = !has_scale                 ? 1
                   : c.scale == Scale::kFloat ? from_bits(scale)
                                              : from_exponent(scale);
    auto put = [&](int i, const Chunk<Out, kHalf>& values) {
      c.store(dense + at(c, i) * (Out::kBits / 8), values);
    };
    if (first < c.coded) {
      for (int i = 0; i < 2; ++i) {
        Chunk<T, kHalf> codes;
        memcpy(&codes, &halves[i], sizeof codes);
        put(i, Chunk<Out, kHalf>::encode(codes.decode() * factor));
      }
    } else {
      for (int i = 0; i < 2; ++i) {
        if (at(c, i) < c.width) put(i, halves[i].template as<Out>());
      }
    }
  }
};

template <class Out, class T, bool Packed, int U>
__global__ void __launch_bounds__(kCodingThreads, U == 1 ? 0 : 4)
    dequantize_lean_kernel(const __grid_constant__ LeanCoding c) {
  static_assert(Packed || U == 1, "the lines must share a layer");
  Line<Packed> lines[U];
  uint32_t slots[U];
  JAXKV_UNROLL
  for (int u = 0; u < U; ++u) slots[u] = (lines[u] = Line<Packed>(c, u, U)).slot(c);
  const uint32_t layer = lines[0].layer(c);
  // Later blocks then find their slots in L2.
  if (uint64_t row = uint64_t{blockIdx.x * blockDim.y + threadIdx.y} * kWarp;
      c.slots.step && threadIdx.x == 0 && row * c.heads.value < c.lines) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(c.slots.values + row));
  }
  Gathered<T> gathered[U];
  JAXKV_UNROLL
  for (int u = 0; u < U; ++u) gathered[u].load(c, {c, lines[u], layer, slots[u]}, lines[u].lane);
  JAXKV_UNROLL
  for (int u = 0; u < U; ++u) {
    if (lines[u].index >= c.lines) return;
    gathered[u].template store<Out>(c, lines[u].template dense<Out>(c));
  }
}

// Where it takes four lines for each thread to have the whole call under way at once, that saves a
// tenth of the time. Smaller and larger calls gain nothing.
bool gains_from_depth(const LeanCoding& c) {
  const int64_t threads = ceil_div(int64_t{c.lines} * c.across(), multiprocessors());
  return attribute(cudaDevAttrMaxThreadsPerMultiProcessor) < threads && threads <= 4096;
}

}  // namespace

bool dequantize_lean(const Coding& c, Stream stream) {
  auto lean = LeanCoding::of(c, false);
  if (!lean) return false;
  const bool deep = lean->packed && gains_from_depth(*lean);
  visit_lean(c, *lean, [&](auto out, auto code, auto packed) {
    using Out = decltype(out);
    using T = decltype(code);
    constexpr int kDepth = packed.value ? 4 : 1;
    auto kernel = deep ? dequantize_lean_kernel<Out, T, packed.value, kDepth>
                       : dequantize_lean_kernel<Out, T, packed.value, 1>;
    launch(kernel, lean->grid(c.parts, lean->across(), deep ? kDepth : 1), stream, *lean);
  });
  return true;
}

}  // namespace jaxkv
