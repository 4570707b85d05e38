// A warp's 32 keys, on their way from the pages to the tensor cores' registers.
#pragma once

#include "attention/operands.h"
#include "indexer/params.h"

namespace jaxkv::indexer {

// How keys are stored, and the type in which they are multiplied.
template <class Codes_, class Operand_>
struct Types {
  using Codes = Codes_;
  using Operand = Operand_;
  static constexpr uint32_t kCodeWords = kWidth * Codes::kBits / 128;  // of 16 bytes, in a key
  static constexpr uint32_t kSpread = Operand::kBits / Codes::kBits;
  static constexpr uint32_t kSteps = kWidth * Operand::kBits / 256;  // products of 32 bytes each
  // Two matrices of 16 keys, as `multiply_add` takes them.
  using Fragments = uint32_t[2][kSteps][4];
};

// Calls `f` with the 16-bit `Types` that hold these codes exactly.
template <class F>
void visit_types(Code code, F f) {
  if (code == Code::kBF16) return f(Types<BF16, BF16>{});
  if (code == Code::kF16) return f(Types<F16, F16>{});
  code == Code::kE4M3 ? f(Types<E4M3, F16>{}) : f(Types<E2M1, F16>{});
}

// The key that a lane looks up, and whose score it ends up with.
__device__ __forceinline__ uint32_t own_key() { return lane() / 4 + lane() % 4 * 8; }
__device__ __forceinline__ uint32_t owner_of(uint32_t key) { return key % 8 * 4 + key / 8; }

// Four power-of-two scales as one float32 and four float16 factors, the largest 2**Top. A group
// whose factor would be below 2**-14 counts as zeros.
template <int Top>
struct GroupScales {
  float common;
  uint32_t factors = 0;  // their high bytes

  __device__ __forceinline__ explicit GroupScales(uint32_t exponents) {
    auto exponent = [&](int group) { return int(exponents >> 8 * group & 0xFF); };
    const int largest = max(max(exponent(0), exponent(1)), max(exponent(2), exponent(3)));
    common = from_exponent(largest) / (1 << Top);
    JAXKV_UNROLL
    for (int i = 0; i < 4; ++i) factors |= max(exponent(i) - largest + 15 + Top, 0) << (8 * i + 2);
  }
};

// Eight FP4 codes as pairs of float16, 2**14 times too small.
__device__ __forceinline__ void widen_fp4(uint32_t codes, uint32_t* pairs) {
  const uint32_t even = (codes << 1 & 0x0E0E0E0E) | (codes << 4 & 0x80808080);
  const uint32_t odd = (codes >> 3 & 0x0E0E0E0E) | (codes & 0x80808080);
  JAXKV_UNROLL
  for (uint32_t i = 0; i < 4; ++i)
    pairs[i] = __byte_perm(even, odd, 0x4000 + 0x1010 * i) & 0xFF00FF00;
}

// In shared memory. Only its own warp touches it.
template <class T>
class KeyStage {
 public:
  // Starts copying each lane's key, if it has one.
  __device__ __forceinline__ void request(const KvView& kv, uint32_t layer, uint32_t slot,
                                          bool read_once) {
    const bool live = slot != kNoSlot;
    if (!__any_sync(kWholeWarp, live)) return;
    const uint64_t own = live ? uint64_t(kv.codes.row(layer, slot, 0)) : 0;
    const uint32_t me = lane_here(), word = me % T::kCodeWords;
    const bool inside = word * (128 / T::Codes::kBits) < kv.width;
    auto for_each_word = [&](auto copy) {
      JAXKV_UNROLL
      for (uint32_t first = 0; first < kWarp; first += kWarp / T::kCodeWords) {
        const uint32_t key = first + me / T::kCodeWords;
        const uint64_t row = __shfl_sync(kWholeWarp, own, owner_of(key));
        copy(address(key, word), reinterpret_cast<const char*>(row + 16 * word), row && inside);
      }
    };
    if (!kv.vectorizable) {  // as with packed pages whose block size is no multiple of 4
      for_each_word([](uint32_t to, const char* from, bool wanted) {
        JAXKV_UNROLL
        for (uint32_t i = 0; i < 16; i += 4) copy_or_clear<4>(to + i, from + i, wanted);
      });
    } else if (read_once) {
      for_each_word([](auto... arguments) { stream_or_clear(arguments...); });
    } else {
      for_each_word([](auto... arguments) { copy_or_clear<16>(arguments...); });
    }
    if (T::Codes::kBits < 16 && kv.scale != Scale::kNone) {
      const char* scale = kv.scales.row(layer, live ? slot : 0, 0);
      copy_or_clear<4>(shared_address(scales_ + lane()), scale, live);
    }
  }

  // Returns the factor that the score of the lane's own key still needs. Widening leaves a lane's
  // values together, so columns change places; `Queries` follows suit.
  __device__ __forceinline__ float load(Scale scale, typename T::Fragments& keys) const {
    const uint32_t me = lane_here();
    JAXKV_UNROLL
    for (uint32_t i = 0; i < T::kCodeWords; ++i) {
      const uint32_t half = i % 2, word = i / 2 * 2;
      uint32_t codes[4];
      load_matrices<false>(codes, address(16 * half + me % 16, word + me / 16));
      JAXKV_UNROLL
      for (uint32_t m = 0; m < 4; ++m) {
        uint32_t wide[T::kSpread] = {codes[m]};
        if constexpr (T::kSpread == 2) widen<E4M3, false>(codes[m], wide[0], wide[1]);
        if constexpr (T::kSpread == 4) widen_fp4(codes[m], wide);
        JAXKV_UNROLL
        for (uint32_t j = 0; j < T::kSpread; ++j) {
          const uint32_t at = (word + m / 2) * T::kSpread + j;
          keys[half][at / 2][at % 2 * 2 + m % 2] = wide[j];
        }
      }
    }
    if constexpr (T::kSpread > 1) {
      if (T::kSpread == 4 || scale == Scale::kExponent) return scale_groups(keys);
    }
    return T::Codes::kBits == 16 || scale == Scale::kNone ? 1 : from_bits(scales_[lane()]);
  }

 private:
  // Swizzled, so that the same word of eight keys covers all banks.
  __device__ __forceinline__ uint32_t address(uint32_t key, uint32_t word) const {
    const uint32_t swizzle = T::kCodeWords == 4 ? key / 2 % 4 : key % 8;
    return shared_address(codes_) + 16 * (key * T::kCodeWords + (word ^ swizzle));
  }

  __device__ __forceinline__ float scale_groups(typename T::Fragments& keys) const {
    constexpr bool kIsFp4 = T::kSpread == 4;
    const GroupScales<kIsFp4 ? 15 : 7> scales(scales_[lane()]);  // as high as float16 allows
    JAXKV_UNROLL
    for (uint32_t row = 0; row < 4; ++row) {
      const uint32_t factors = __shfl_sync(kWholeWarp, scales.factors, row, 4);
      JAXKV_UNROLL
      for (uint32_t at = 0; at < 2 * T::kSteps; ++at) {
        uint32_t& pair = keys[row / 2][at / 2][at % 2 * 2 + row % 2];
        pair = fma_halves(pair, __byte_perm(factors, 0, 0x0404 + at / 4 * 0x1010), 0);
      }
    }
    return scales.common * (kIsFp4 ? 1 << 14 : 1);
  }

  Word16 codes_[kWarp * T::kCodeWords];
  uint32_t scales_[kWarp];
};

}  // namespace jaxkv::indexer
