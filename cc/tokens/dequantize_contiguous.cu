// Gathers and dequantizes in one pass. The threads that share a scale take half a chunk each, and
// then the next halves, so that every store of theirs is contiguous.
#include "gpu/ptx.h"
#include "tokens/contiguous.h"

namespace jaxkv {
namespace {

// The words in which a chunk moves with a cache hint.
template <class C>
using Bits = std::conditional_t<(C::kBytes >= 16), uint4,
                                std::conditional_t<C::kBytes == 8, uint2, uint32_t>>;

struct LoadParams : ContiguousParams {
  // Where neighbouring tokens' scales share a sector of 32 bytes, values and codes should leave L2
  // first. Not so with a scale for each chunk.
  bool streaming =
      computed && scale != Scale::kE4M3 && 0 < scale_view.slot_step && scale_view.slot_step < 32;

  template <class C>
  __device__ C load(const char* address) const {
    if (!streaming) return C::load(address);
    constexpr int kWords = C::kBytes / sizeof(Bits<C>);
    Bits<C> words[kWords];
    for (int i = 0; i < kWords; ++i)
      words[i] = __ldcs(reinterpret_cast<const Bits<C>*>(address) + i);
    C chunk;
    memcpy(&chunk, words, sizeof chunk);
    return chunk;
  }

  template <class C>
  __device__ void store(char* address, const C& chunk) const {
    if (!streaming) return chunk.store(address);
    constexpr int kWords = C::kBytes / sizeof(Bits<C>);
    Bits<C> words[kWords];
    memcpy(words, &chunk, sizeof chunk);
    for (int i = 0; i < kWords; ++i) __stcs(reinterpret_cast<Bits<C>*>(address) + i, words[i]);
  }
};

// A thread's share of one head row, on its way from the cache.
template <class T, bool Packed>
struct Gathered {
  uint32_t first, scale = 0;
  bool has_scale;
  Chunk<BF16, kHalf> halves[2];  // of the tail, or codes in their first words

  __device__ uint32_t at(const ContiguousParams& c, int half) const {
    return first + half * c.lanes * kHalf;
  }

  __device__ void load(const LoadParams& c, const Place& place, uint32_t lane) {
    first = (2 * threadIdx.x - lane) * kHalf;
    has_scale = place.has_scale;
    if (has_scale)
      scale = c.scale == Scale::kFloat ? read<uint32_t>(place.scale) : read<uint8_t>(place.scale);
    if (place.exists & (first < c.coded)) {
      for (int i = 0; i < 2; ++i) {
        if (!Packed && i && at(c, i) >= c.width) break;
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
  __device__ void store(const LoadParams& c, char* dense) {
    asm volatile("" : "+r"(scale)::"memory");  // Every load is under way before this first use.
    float factor = !has_scale                 ? 1
                   : c.scale == Scale::kFloat ? from_bits(scale)
                                              : from_exponent(scale);
    auto put = [&](int i, const Chunk<Out, kHalf>& values) {
      c.store(dense + at(c, i) * (Out::kBits / 8), values);
    };
    if (first < c.coded) {
      for (int i = 0; i < 2; ++i) {
        if (!Packed && i && at(c, i) >= c.width) break;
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

// The same where each chunk has a scale. All the threads of a head row then take their halves in
// turn, so a thread's two have different scales.
struct GatheredByChunk {
  Chunk<E2M1, kHalf> codes[2];
  uint32_t scales[2] = {};

  __device__ static uint32_t half(int i) { return threadIdx.x + i * blockDim.x; }

  __device__ void load(const LoadParams& c, const Place& place, uint32_t) {
    if (!place.exists) return;
    for (int i = 0; i < 2; ++i) {
      scales[i] = read<uint8_t>(place.scale - threadIdx.x + half(i) / 2);
      codes[i] = c.load<Chunk<E2M1, kHalf>>(place.codes + half(i) * (kHalf / 2));
    }
  }

  template <class Out>
  __device__ void store(const LoadParams& c, char* dense) const {
    using Values = Chunk<Out, kHalf>;
    for (int i = 0; i < 2; ++i) {
      c.store(dense + half(i) * Values::kBytes,
              Values::encode(codes[i].decode() * E4M3::decode(scales[i]).a));
    }
  }
};

template <class Out, class T, bool Packed, int U>
__global__ void __launch_bounds__(kQuantizeThreads, U == 1 ? 0 : 4)
    dequantize_contiguous_kernel(const __grid_constant__ LoadParams c) {
  static_assert(Packed || U == 1, "the head_rows must share a layer");
  HeadRow<Packed> head_rows[U];
  uint32_t slots[U];
  JAXKV_UNROLL
  for (int u = 0; u < U; ++u) slots[u] = (head_rows[u] = HeadRow<Packed>(c, u, U)).slot(c);
  const uint32_t layer = head_rows[0].layer(c);
  // Later blocks then find their slots in L2.
  if (uint64_t row = uint64_t{blockIdx.x * blockDim.y + threadIdx.y} * kWarp;
      c.slots.step && threadIdx.x == 0 && row * c.heads.value < c.head_rows) {
    prefetch_to_l2(c.slots.values + row);
  }
  std::conditional_t<kScaledByChunk<T, Packed>, GatheredByChunk, Gathered<T, Packed>> gathered[U];
  JAXKV_UNROLL
  for (int u = 0; u < U; ++u)
    gathered[u].load(c, {c, head_rows[u], layer, slots[u]}, head_rows[u].lane);
  JAXKV_UNROLL
  for (int u = 0; u < U; ++u) {
    if (head_rows[u].index >= c.head_rows) return;
    gathered[u].template store<Out>(c, head_rows[u].template dense<Out>(c));
  }
}

// Where it takes four head rows for each thread to have the whole call under way at once, that
// saves a tenth of the time. Smaller and larger calls gain nothing.
bool gains_from_depth(const ContiguousParams& c) {
  const int64_t threads = ceil_div(int64_t{c.head_rows} * c.across(), multiprocessors());
  return attribute(cudaDevAttrMaxThreadsPerMultiProcessor) < threads && threads <= 4096;
}

}  // namespace

bool dequantize_contiguous(const QuantizeParams& c, Stream stream) {
  auto plan = ContiguousParams::of(c, false);
  if (!plan) return false;
  const bool deep = plan->packed && gains_from_depth(*plan);
  visit_contiguous(c, *plan, [&](auto out, auto code, auto packed) {
    using Out = decltype(out);
    using T = decltype(code);
    constexpr int kDepth = packed.value ? 4 : 1;
    auto kernel = deep ? dequantize_contiguous_kernel<Out, T, packed.value, kDepth>
                       : dequantize_contiguous_kernel<Out, T, packed.value, 1>;
    launch(kernel, plan->grid(c.num_kv, plan->across(), deep ? kDepth : 1), stream,
           LoadParams{*plan});
  });
  return true;
}

}  // namespace jaxkv
