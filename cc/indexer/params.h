// DeepSeek's indexer: a score for each of a token's keys, and the positions of the k best.
#pragma once

#include "core/run.h"

namespace jaxkv::indexer {

// A float's bits as an unsigned number of the same order. 0 and -0 have one rank. NaN and -inf,
// which are never chosen, have rank 0.
template <class Bits>
struct Ranking {
  using Rank = std::conditional_t<sizeof(Bits) == 8, uint64_t, uint32_t>;
  static constexpr uint32_t kBits = 8 * sizeof(Bits);
  static constexpr Rank kSign = Rank{1} << (kBits - 1);

  Rank infinity;

  JAXKV_INLINE explicit Ranking(uint32_t mantissa_bits)
      : infinity(kSign - (Rank{1} << mantissa_bits)) {}

  JAXKV_INLINE Rank operator()(Bits bits) const {
    const Rank rank = bits >= kSign ? kSign - (bits - kSign) : kSign + bits;
    return rank - (kSign - infinity + 1) < 2 * infinity ? rank : 0;
  }
};

struct TopKParams {
  uint32_t rows, width, k;
  uint32_t bits, mantissa_bits;  // of a score
  const char* scores;            // [rows, width]
  const uint32_t* counts;        // [rows]: how much of each row to look at; or null, for all
  int32_t* positions;            // [rows, k]

  // Calls `f` with an unsigned integer of a score's size.
  template <class F>
  void visit_bits(F f) const {
    bits == 16 ? f(uint16_t{}) : bits == 32 ? f(uint32_t{}) : f(uint64_t{});
  }
};

// jaxkv/_sparse/indexer_plan.py says which calls each one serves.
enum class Kernel { kTensorCores, kTensorCoresSm80, kGeneric };

inline const char* name_of(Kernel kernel) {
  switch (kernel) {
    case Kernel::kTensorCores:
      return "tensor_cores";
    case Kernel::kTensorCoresSm80:
      return "tensor_cores_sm80";
    case Kernel::kGeneric:
      return "generic";
  }
  return nullptr;
}

constexpr uint32_t kWidth = 128, kHeads = 64;  // at most, on tensor cores
constexpr uint32_t kUnit = 128;                // keys; a row of `scores` is whole units
constexpr uint32_t kRoundTokens = 1024;        // at most

// One query token. Every field is in range, whatever the operands hold.
struct Token {
  uint32_t sequence;
  uint32_t count;  // of the keys that it chooses among
};

// Consecutive query tokens, whose scores fit in scratch together.
struct Round {
  uint32_t first, tokens;
};

struct SelectParams {
  Kernel kernel;
  uint32_t batch, num_tokens, heads, k;
  Divisor tokens;  // of each sequence, without `starts`
  Divisor block_size;
  uint32_t num_blocks, table_width;
  Code type;  // of the query
  KvView keys;
  Indices layers;
  const int32_t* tables;  // [batch, table_width]
  const int32_t* counts;  // [num_tokens]
  const int32_t* starts;  // [batch + 1], or null
  const char* query;      // [num_tokens, heads, keys.width]
  const float* weights;   // [num_tokens, heads]
  int32_t* positions;     // [num_tokens, k]

  // Scratch for one round.
  uint32_t round_tokens;
  float* scores;     // [round_tokens, score_width]
  uint32_t* scored;  // [round_tokens]: each token's `count`

  JAXKV_INLINE uint32_t capacity() const { return table_width * block_size.value; }
  JAXKV_INLINE uint32_t score_width() const { return (capacity() + kUnit - 1) / kUnit * kUnit; }
  JAXKV_INLINE uint32_t start_of(uint32_t b) const { return starts ? starts[b] : b * tokens.value; }

  JAXKV_INLINE Token token(uint32_t n) const {
    const uint32_t count = least<uint32_t>(greatest(counts[n], 0), capacity());
    uint32_t b = starts ? 0 : n / tokens;
    for (uint32_t end = starts ? batch : 0; b + 1 < end;) {
      const uint32_t middle = (b + end) / 2;
      start_of(middle) <= n ? b = middle : end = middle;
    }
    const bool exists = start_of(b) <= n && n < start_of(b + 1);
    return {b, exists && layers.at(b, 0) < keys.codes.layers ? count : 0};
  }

  // The table's entry for a position below `capacity`.
  JAXKV_INLINE uint32_t block_at(uint32_t b, uint32_t position) const {
    return tables[uint64_t{b} * table_width + position / block_size];
  }
  JAXKV_INLINE uint32_t slot_in(uint32_t block, uint32_t position) const {
    return block < num_blocks ? block * block_size.value + position % block_size : kNoSlot;
  }

  // The last step of a round.
  TopKParams choice(Round round) const {
    return {round.tokens,
            score_width(),
            k,
            32,
            23,
            reinterpret_cast<const char*>(scores),
            scored,
            positions + uint64_t{round.first} * k};
  }
};

// NaN stays NaN, so that a key which holds one is never chosen.
JAXKV_INLINE float relu(float x) {
#ifdef __CUDA_ARCH__
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
  return x;
#else
  return x < 0 ? 0 : x;
#endif
}

void top_k(const TopKParams& params, Stream stream);
void select(const SelectParams& params, Stream stream);

}  // namespace jaxkv::indexer
