// Norms, rotates, quantizes and stores in one pass, with no shared memory.
//
// A thread block takes some heads of Q, of K or of V, with its x axis along a head. A thread holds
// two pieces of 8 values, from the same place in both halves of the values that rotate, or of the
// rest. So it has both sides of its pairs, and a warp's accesses are contiguous. A small call takes
// as long as its chain of loads, so all are issued before any is used.
#include <algorithm>

#include "rotate/params.h"
#include "tokens/kernels.h"

namespace jaxkv::rotate {
namespace {

constexpr uint32_t kThreads = 128, kAngles = kPiece / 2;

// For angles and weights whose type is known only at run time.
struct AnyFloat {};

// V floats, which are decoded later, as that waits for them.
template <class T, int V>
struct Fetched {
  Chunk<T, V> chunk;

  __device__ void load(const char* array, Code, uint64_t at, bool aligned) {
    chunk = Chunk<T, V>::load(array + at * (T::kBits / 8), T::kBits / 8, aligned);
  }
  __device__ Floats<V> decode(Code) const { return chunk.decode(); }
};

template <int V>
struct Fetched<AnyFloat, V> {
  uint32_t words[V] = {};

  __device__ void load(const char* array, Code type, uint64_t at, bool aligned) {
    auto fetch = [&](auto fetched) {
      fetched.load(array, type, at, aligned);
      memcpy(words, &fetched, sizeof fetched);
    };
    type == Code::kF32 ? fetch(Fetched<F32, V>{}) : fetch(Fetched<BF16, V>{});
  }
  __device__ Floats<V> decode(Code type) const {
    auto as = [&](auto chunk) {
      memcpy(chunk.words, words, sizeof chunk);
      return chunk.decode();
    };
    if (type == Code::kF32) return as(Chunk<F32, V>{});
    return type == Code::kBF16 ? as(Chunk<BF16, V>{}) : as(Chunk<F16, V>{});
  }
};

// Which head a thread works on, and where its two pieces start.
struct Place {
  uint32_t row, head, column[2];
  bool spare;  // A lane past the head's end follows the first, but adds and writes nothing.
  bool rotates;

  __device__ Place(const Part& part, uint32_t block) {
    const uint32_t index = block * blockDim.y + threadIdx.y;
    row = index / part.heads;
    head = index - row * part.heads.value;
    spare = threadIdx.x * kPiece >= part.width / 2;
    const uint32_t at = spare ? 0 : threadIdx.x * kPiece;
    rotates = at < part.pairs;
    column[0] = rotates ? at : at + part.pairs;
    column[1] = at + (rotates ? part.pairs : part.width / 2);
  }
};

// Where the pieces go. `Contiguous` promises aligned, contiguous rows, and slots of two digits.
template <bool Contiguous>
struct Target {
  const KvView& kv;
  const Place& at;
  uint32_t layer, slot;
  char* row;
  bool writes;

  __device__ Target(const KvView& kv, const Place& at, uint32_t layer, uint32_t slot)
      : kv(kv), at(at), layer(layer), slot(slot), writes(!at.spare & kv.codes.holds(layer, slot)) {
    View codes = kv.codes;
    if (Contiguous) codes.slot.rank = 2;
    row = codes.row(layer, slot, at.head);
  }

  template <class T>
  __device__ void store(int i, const Chunk<T, kPiece>& chunk, bool wanted = true) const {
    if (!(writes & wanted)) return;
    Contiguous ? chunk.store(row + at.column[i] / kPiece * chunk.kBytes)
               : kv.store_codes(row, at.column[i], chunk);
  }

  // Gives the bytes that `jaxkv::quantize` would.
  template <class T>
  __device__ void quantize(const Floats<kPiece> (&x)[2]) const {
    float scale = 1;
    if constexpr (T::kBits == 4) {
      // Two neighbouring lanes hold two groups between them, and each works out one scale.
      const bool odd = threadIdx.x % 2;
      const float first = group_max(x[0].amax(), 2), second = group_max(x[1].amax(), 2);
      const uint32_t group = (odd ? at.column[1] : at.column[0]) / (2 * kPiece);
      scale = kv.recipe.scale_for(odd ? second : first);
      if (writes) kv.store_scale(layer, slot, at.head, group, scale);
    } else if (T::kBits == 8 && kv.computed) {
      scale = kv.recipe.scale_for(group_max(fmaxf(x[0].amax(), x[1].amax()), blockDim.x));
      if (writes && threadIdx.x == 0) kv.store_scale(layer, slot, at.head, 0, scale);
    } else if (T::kBits == 8 && writes) {
      scale = kv.load_scale(layer, 0, at.head, 0);
    }
    const float inverse = 1 / scale;
    JAXKV_UNROLL
    for (int i = 0; i < 2; ++i) {
      auto of_piece = [&](float x) { return T::kBits == 4 ? __shfl_sync(kWholeWarp, x, i, 2) : x; };
      store(i, kv.recipe.encode<T>(x[i], of_piece(scale), of_piece(inverse)));
    }
  }
};

// Over the lanes of a head.
__device__ __forceinline__ float head_sum(float value) {
  JAXKV_UNROLL
  for (int step = 1; step < kWarp && step < blockDim.x; step *= 2) {
    value += __shfl_xor_sync(kWholeWarp, value, step);
  }
  return value;
}

// What a thread needs beside its values.
template <class Angle, class Weight>
struct Tables {
  Fetched<Angle, kAngles> cos[2], sin[2];
  Fetched<Weight, kPiece> weights[2];

  __device__ Tables(const RotateParams& c, const Part& part, const Place& at, bool aligned) {
    for (int i = 0; i < 2 && at.rotates; ++i) {
      const uint32_t pair = c.interleaved ? at.column[i] / 2 : at.column[0] + i * kAngles;
      const uint64_t angle = uint64_t{at.row} * part.pairs + pair;
      cos[i].load(c.cos, c.angle_type, angle, aligned);
      sin[i].load(c.sin, c.angle_type, angle, aligned);
    }
    for (int i = 0; i < 2 && part.weights; ++i) {
      weights[i].load(part.weights, c.weight_type, at.column[i], aligned);
    }
  }

  __device__ void norm(const RotateParams& c, const Part& part, const Place& at,
                       Floats<kPiece> (&x)[2]) const {
    float squares[2] = {};
    JAXKV_UNROLL
    for (int i = 0; i < 2; ++i) {
      for (const float value : x[i].at) squares[i] = fmaf(value, value, squares[i]);
    }
    const float factor = c.norm_factor(part, head_sum(at.spare ? 0 : squares[0] + squares[1]));
    JAXKV_UNROLL
    for (int i = 0; i < 2; ++i) {
      const Floats<kPiece> weight = weights[i].decode(c.weight_type);
      for (int j = 0; j < kPiece; ++j) x[i].at[j] = x[i].at[j] * factor * weight.at[j];
    }
  }

  template <bool Interleaved>
  __device__ void rotate(Code type, Floats<kPiece> (&x)[2]) const {
    JAXKV_UNROLL
    for (int i = 0; i < 2; ++i) {
      const Floats<kAngles> cosine = cos[i].decode(type), sine = sin[i].decode(type);
      JAXKV_UNROLL
      for (int j = 0; j < kAngles; ++j) {
        float& a = Interleaved ? x[i].at[2 * j] : x[0].at[i * kAngles + j];
        float& b = Interleaved ? x[i].at[2 * j + 1] : x[1].at[i * kAngles + j];
        const float first = turn(a, b, cosine.at[j], -sine.at[j]);
        b = turn(b, a, cosine.at[j], sine.at[j]);
        a = first;
      }
    }
  }
};

// The grid's x axis has a block of K, one of any V, and those of Q for the same rows. Being
// neighbours, they share the angles in L2. The other two axes count such tiles.
template <class In, class Angle, class Weight>
__global__ void __launch_bounds__(kThreads, std::is_same_v<Weight, BF16> ? 8 : 6)
    rotate_kernel(const __grid_constant__ RotateParams c) {
  constexpr bool kUsual = !std::is_same_v<Angle, AnyFloat>;
  const bool aligned = kUsual || c.aligned;
  const uint32_t tile = blockIdx.z * gridDim.y + blockIdx.y, others = c.num_parts - 1;
  const bool is_query = blockIdx.x >= others;
  const Part& part = c.parts[is_query ? kQuery : kKey + blockIdx.x];
  const Place at(part, is_query ? tile * (gridDim.x - others) + blockIdx.x - others : tile);
  if (at.row >= c.rows) return;

  Fetched<In, kPiece> values[2];
  for (int i = 0; i < 2; ++i) {
    values[i].load(part.row(at.row), c.type, at.head * part.width + at.column[i], aligned);
  }
  const Tables<Angle, Weight> tables(c, part, at, aligned);
  const uint32_t slot = part.slots.at(at.row, at.row), layer = part.layers.at(at.row, 0);

  if (part.weights || part.pairs) {
    Floats<kPiece> x[] = {values[0].chunk.decode(), values[1].chunk.decode()};
    if (part.weights) tables.norm(c, part, at, x);
    if (at.rotates) {
      c.interleaved ? tables.template rotate<true>(c.angle_type, x)
                    : tables.template rotate<false>(c.angle_type, x);
    }
    for (int i = 0; i < 2; ++i) values[i].chunk = Chunk<In, kPiece>::encode(x[i]);
  }

  const Target<kUsual> to(part.kv, at, layer, slot);
  for (int i = 0; i < 2; ++i) to.store(i, values[i].chunk, !part.converts);
  if (!part.converts) return;
  visit(part.kv.code, [&](auto type) {
    if constexpr (!std::is_same_v<decltype(type), In>) {
      to.template quantize<decltype(type)>({values[0].chunk.decode(), values[1].chunk.decode()});
    }
  });
}

// For heads of any size: a warp takes one, value by value.
__global__ void rotate_generic_kernel(const __grid_constant__ RotateParams c) {
  const Part& part = c.parts[blockIdx.y];
  const Place at(part, blockIdx.x);
  if (at.row >= c.rows) return;
  float squares = 0;
  for (uint32_t column = threadIdx.x; part.weights && column < part.width; column += kWarp) {
    const float x = c.input(part, at.row, at.head, column);
    squares = fmaf(x, x, squares);
  }
  const float factor = c.norm_factor(part, head_sum(squares));
  for (uint32_t column = threadIdx.x; column < part.width; column += kWarp) {
    c.finish(part, at.row, at.head, column, factor, part.kv.codes.row(0, at.row, at.head));
  }
}

// The usual types have kernels of their own, for contiguous rows. All give the same bytes.
auto choose_kernel(const RotateParams& c) {
  bool usual = c.aligned;
  for (uint32_t p = 0; p < c.num_parts; ++p) {
    const KvView& kv = c.parts[p].kv;
    usual &= kv.vectorizable && kv.codes.column.rank == 1 && kv.codes.slot.rank <= 2;
  }
  auto are = [&](Code type, Code angle, Code weight) {
    return usual && c.type == type && c.angle_type == angle && c.weight_type == weight;
  };
  if (are(Code::kBF16, Code::kF32, Code::kBF16)) return rotate_kernel<BF16, F32, BF16>;
  if (are(Code::kBF16, Code::kF32, Code::kF32)) return rotate_kernel<BF16, F32, F32>;
  if (are(Code::kBF16, Code::kBF16, Code::kBF16)) return rotate_kernel<BF16, BF16, BF16>;
  if (c.type == Code::kF32) return rotate_kernel<F32, AnyFloat, AnyFloat>;
  if (c.type == Code::kF16) return rotate_kernel<F16, AnyFloat, AnyFloat>;
  return rotate_kernel<BF16, AnyFloat, AnyFloat>;
}

}  // namespace

void run(const RotateParams& c, Stream stream) {
  const uint32_t query_heads = c.parts[kQuery].heads.value, heads = c.parts[kKey].heads.value;
  const uint32_t width = std::max(c.parts[kKey].width, c.parts[kValue].width);
  const uint32_t lanes = c.in_pieces ? 1 << ceil_log2(width / (2 * kPiece)) : kWarp;
  const dim3 threads(lanes, kThreads / lanes);
  if (!c.in_pieces) {
    const dim3 blocks(ceil_div(c.rows * query_heads, threads.y), c.num_parts);
    return launch(rotate_generic_kernel, {blocks, threads}, stream, c);
  }
  const uint32_t tiles = ceil_div(c.rows * heads, threads.y), depth = ceil_div(tiles, 65535);
  const dim3 blocks(c.num_parts - 1 + query_heads / heads, ceil_div(tiles, depth), depth);
  launch(choose_kernel(c), {blocks, threads}, stream, c);
}

}  // namespace jaxkv::rotate
