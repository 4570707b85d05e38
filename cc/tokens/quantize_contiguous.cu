// Quantizes and scatters in one pass. Each thread keeps one chunk in registers.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "tokens/contiguous.h"

namespace jaxkv {
namespace {

// As `Floats::amax`, but two 16-bit values at a time.
template <class In>
__device__ __forceinline__ float amax_of(const Chunk<In, kChunk>& values) {
  if constexpr (In::kBits == 16) {
    using Pair = std::conditional_t<std::is_same_v<In, BF16>, __nv_bfloat162, __half2>;
    auto pair = [&](int at) { return __habs2(reinterpret_cast<const Pair&>(values.words[at])); };
    auto four = [&](int at) {
      return __hmax2(__hmax2(pair(at), pair(at + 1)), __hmax2(pair(at + 2), pair(at + 3)));
    };
    Pair both = __hmax2(four(0), four(4));
    float largest = fmaxf(__low2float(both), __high2float(both));
    if (largest < from_bits(kInfinity)) return largest;
  }
  return values.decode().amax();
}

// As `E2M1::round` of each product, but two values at a time. `inverse` is a power of two, so
// only the sums round.
__device__ __forceinline__ Chunk<E2M1, kChunk> to_fp4(const Chunk<BF16, kChunk>& values,
                                                      float inverse) {
  auto twice = [](float x) { return __float2bfloat162_rn(x); };
  const __nv_bfloat162 steep = twice(2 * inverse), even = twice(inverse), flat = twice(inverse / 2);
  uint32_t bytes[kChunk / 2];
  JAXKV_UNROLL
  for (int i = 0; i < kChunk / 2; ++i) {
    auto x = reinterpret_cast<const __nv_bfloat162&>(values.words[i]), m = __habs2(x);
    auto low = __hmin2(__hfma2(m, steep, twice(128)), __hfma2(m, even, twice(130)));
    auto high = __hmin2(__hfma2(m, flat, twice(132)), twice(135));
    auto code = __hmax2(__hmin2_nan(low, high), twice(128));
    auto sign = __hmul2(x, even);  // A product that is NaN is positive.
    uint32_t two = (reinterpret_cast<uint32_t&>(code) & 0x00070007) |
                   (reinterpret_cast<uint32_t&>(sign) >> 12 & 0x00080008);
    bytes[i] = two | two >> 12;
  }
  auto word = [&](int at) {
    return __byte_perm(__byte_perm(bytes[at], bytes[at + 1], 0x40),
                       __byte_perm(bytes[at + 2], bytes[at + 3], 0x40), 0x5410);
  };
  return {{word(0), word(4)}};
}

// As `Recipe::encode` with an e4m3 scale. The quotient of a bfloat16 is far enough from a midpoint
// of two codes, unless it is one, that rounding it to bfloat16 changes no code.
__device__ __forceinline__ Chunk<BF16, kChunk> divide(Chunk<BF16, kChunk> values, float scale,
                                                      float inverse) {
  const Reciprocal r(scale, inverse, 8);
  const auto high = __float2bfloat162_rn(r.high), low = __float2bfloat162_rn(r.low);
  JAXKV_UNROLL
  for (uint32_t& word : values.words) {
    const auto x = reinterpret_cast<const __nv_bfloat162&>(word),
               quotient = __hfma2(x, high, __hmul2(x, low));
    word = reinterpret_cast<const uint32_t&>(quotient);
  }
  return values;
}

// The first threads of a head row also take half a chunk of its tail each. One warp then writes the
// whole row, which is faster than two where rows lie at random.
template <class In, class T, bool Packed, bool Halves = false>
__global__ void __launch_bounds__(kQuantizeThreads, 6)
    quantize_contiguous_kernel(const __grid_constant__ ContiguousParams c) {
  const HeadRow<Packed> head_row(c);
  if (head_row.index >= c.head_rows) return;
  constexpr bool kByChunk = kScaledByChunk<T, Packed>;
  const bool computed = Packed || kByChunk || c.computed;
  // A static scale comes first, as the test of its layer would wait for every load under way.
  float scale = 1;
  if (!computed && c.num_scales) {
    if (uint32_t layer = head_row.layer(c); layer < c.num_layers)
      scale = read<float>(c.scales[head_row.kv] + c.scale_view.offset(layer, 0, 0, head_row.head));
  }
  const uint32_t layer = head_row.layer(c), slot = head_row.slot(c);
  const uint32_t at = threadIdx.x * kChunk, in_tail = threadIdx.x * kHalf;
  const bool has_tail = Packed && c.coded + in_tail < c.width;
  const char* dense = head_row.template dense<In>(c);
  Chunk<In, kChunk> values;
  Chunk<In, kHalf> tail;
  auto for_each_half = [&](auto f) {
    JAXKV_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (at + i * kHalf < c.width) f(i);
    }
  };
  // A chunk of the tail may have a scale too.
  if constexpr (Halves) {
    for_each_half([&](int i) {
      const auto half = Chunk<In, kHalf>::load(dense + (at + i * kHalf) * (In::kBits / 8));
      memcpy(values.words + i * sizeof half / 4, &half, sizeof half);
    });
  } else if (at < c.width) {
    values = Chunk<In, kChunk>::load(dense + at * (In::kBits / 8));
  }
  if (has_tail) tail = Chunk<In, kHalf>::load(dense + (c.coded + in_tail) * (In::kBits / 8));
  const Place place(c, head_row, layer, slot);

  const Recipe recipe{c.recipe.floor, c.recipe.qmax, Packed || (!kByChunk && c.recipe.power_of_two),
                      kByChunk};
  if constexpr (kByChunk) {
    scale = recipe.scale_for(amax_of(values));
    if (place.exists) write<uint8_t>(place.scale, E4M3::encode(scale, 0));
  } else if (computed) {
    scale = recipe.scale_for(group_max(amax_of(values), c.lanes));
    if (place.has_scale & (head_row.lane == 0)) {
      c.scale == Scale::kFloat ? write(place.scale, scale)
                               : write<uint8_t>(place.scale, to_bits(scale) >> 23);
    }
  }
  if (!place.exists) return;

  const float inverse = computed ? recipe.inverse_of(scale) : 1 / scale;
  if (at < c.coded) {
    if constexpr (std::is_same_v<In, BF16> && kByChunk) {
      to_fp4(divide(values, scale, inverse), 1).store(place.codes + at / 2);
    } else if constexpr (kByChunk) {
      recipe.encode<T>(values.decode(), scale, inverse).store(place.codes + at / 2);
    } else if constexpr (std::is_same_v<In, BF16> && std::is_same_v<T, E2M1>) {
      to_fp4(values, inverse).store(place.codes + at / 2);
    } else if constexpr (Halves) {
      const auto codes = Chunk<T, kChunk>::encode(values.decode() * inverse);
      for_each_half([&](int i) {
        Chunk<T, kHalf>{{codes.words[2 * i], codes.words[2 * i + 1]}}.store(place.codes + at +
                                                                            i * kHalf);
      });
    } else {
      Chunk<T, kChunk>::encode(values.decode() * inverse).store(place.codes + at * T::kBits / 8);
    }
  }
  if (has_tail) tail.template as<BF16>().store(place.codes + c.tail + in_tail * 2);
}

}  // namespace

bool quantize_contiguous(const QuantizeParams& c, Stream stream) {
  auto plan = ContiguousParams::of(c, c.kv[0].computed);
  if (!plan || (!plan->computed && plan->scale == Scale::kExponent)) return false;
  const uint32_t tail = plan->width - plan->coded;
  const uint32_t scaled = std::max(plan->coded, plan->num_scales * c.kv[0].group.value);
  if (tail && (scaled > kWarp * kChunk || tail > kWarp * kHalf)) return false;
  const uint32_t across = tail ? kWarp : plan->across();
  visit_contiguous(c, *plan, [&](auto in, auto code, auto packed) {
    using In = decltype(in);
    using T = decltype(code);
    constexpr bool kMayHalve = T::kBits == 8 && !packed.value;
    launch(plan->halves ? quantize_contiguous_kernel<In, T, packed.value, kMayHalve>
                        : quantize_contiguous_kernel<In, T, packed.value>,
           plan->grid(c.num_kv, across, 1), stream, *plan);
  });
  return true;
}

}  // namespace jaxkv
