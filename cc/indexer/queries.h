// A tile's queries and weights, in shared memory.
#pragma once

#include "gpu/ptx.h"
#include "indexer/params.h"

namespace jaxkv::indexer {

// A token's query is panels of 64 heads by 128 swizzled bytes, padded with zeros.
template <class T, uint32_t Tokens>
class Queries {
 public:
  static constexpr uint32_t kPanelBytes = kHeads * 128, kTokenBytes = T::kSteps / 4 * kPanelBytes;

  // Where a head's word of 16 bytes lies among its token's.
  __device__ static uint32_t offset(uint32_t head, uint32_t word) {
    return word / 8 * kPanelBytes + head * 128 + (word ^ head) % 8 * 16;
  }

  __device__ uint32_t address(uint32_t token) const { return shared_address(bytes_[token]); }

  // Of the heads whose products the lane holds: two of every eight.
  __device__ Floats<kHeads / 4> weights(uint32_t token) const {
    const auto* own = reinterpret_cast<const char*>(weights_[token][lane() % 4]);
    return Chunk<F32, kHeads / 4>::load(own).decode();
  }

  // For all threads. Each takes a quarter of a head at a time.
  __device__ __forceinline__ void load(const SelectParams& s, uint32_t first, uint32_t tokens) {
    JAXKV_NO_UNROLL
    for (uint32_t i = threadIdx.x; i < tokens * kHeads * 4; i += blockDim.x) {
      const uint32_t token = i / 4 / kHeads, head = i / 4 % kHeads, quarter = i % 4;
      const uint64_t row = uint64_t{first + token} * s.heads + head;
      float weight = head < s.heads ? s.weights[row] : 0;
      const bool exists = head < s.heads && quarter * kQuarter < s.keys.width;
      const Operands x = convert(s, row * s.keys.width + quarter * kQuarter, exists, weight);
      constexpr uint32_t kWords = Operands::kBytes / 16, kSpread = T::kSpread;
      JAXKV_UNROLL
      for (uint32_t w = 0; w < kWords; ++w) {
        const uint32_t* from = x.words + w / kSpread * 4 * kSpread + w % kSpread;
        write(bytes_[token] + offset(head, quarter * kWords + w),
              Word16{{from[0], from[kSpread], from[2 * kSpread], from[3 * kSpread]}});
      }
      if (quarter == 0) weights_[token][head / 2 % 4][head / 8 * 2 + head % 2] = weight;
    }
  }

 private:
  static constexpr uint32_t kQuarter = kWidth / 4;
  using Operand = typename T::Operand;
  using Operands = Chunk<Operand, kQuarter>;

  template <class Given>
  __device__ __forceinline__ static Chunk<Given, kQuarter> fetch(const SelectParams& s, uint64_t at,
                                                                 bool exists) {
    constexpr uint32_t kBytes = Given::kBits / 8;
    if (!exists) return {};
    return Chunk<Given, kQuarter>::load(s.query + at * kBytes, kBytes, alignment(s.query) == 16);
  }

  // float16 has less range than bfloat16. So a power of two brings a head's largest magnitude to
  // the top of it, and the weight makes up for that.
  __device__ __forceinline__ static Operands convert(const SelectParams& s, uint64_t at,
                                                     bool exists, float& weight) {
    if constexpr (Operand::kBits == 8) {
      return fetch<E4M3>(s, at, exists);
    } else if constexpr (std::is_same_v<Operand, BF16>) {
      if (s.type == Code::kBF16) return fetch<BF16>(s, at, exists);
      return fetch<E4M3>(s, at, exists).template as<BF16>();
    } else {
      if (s.type == Code::kE4M3) return fetch<E4M3>(s, at, exists).template as<F16>();
      const Operands given = fetch<F16>(s, at, exists);
      if (s.type == Code::kF16) return given;
      const Floats<kQuarter> x = bit_cast<Chunk<BF16, kQuarter>>(given).decode();
      float amax = 0;
      JAXKV_UNROLL
      for (float value : x.at) amax = fmaxf(amax, fabsf(value));
      for (int d = 1; d < 4; d *= 2) amax = fmaxf(amax, __shfl_xor_sync(kWholeWarp, amax, d));
      const uint32_t divisor = (max(to_bits(amax) >> 23, 15u) - 14) << 23;
      weight *= from_bits(divisor);
      return Operands::encode(x * from_bits(2 * to_bits(1) - divisor));
    }
  }

  alignas(1024) char bytes_[Tokens][kTokenBytes];
  float weights_[Tokens][4][kHeads / 4 + 4];  // padded, to spread the banks
};

}  // namespace jaxkv::indexer
