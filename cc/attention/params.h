// Attention of each sequence's last few or many tokens over a paged cache.
//
// A query row is one head of one token. The rows that read one head of the cache are packed: the
// group's heads for the first token, then for the second, and so on.
//
// In sparse attention each token is a sequence, whose table lists blocks of one slot.
#pragma once

#include "core/run.h"

namespace jaxkv {

// jaxkv/_attention/kernels.py says which calls each one serves.
enum class Kernel { kDecode, kPrefill, kPrefillSm80, kLatentSmall, kLatent, kLatentSm80, kGeneric };

inline const char* name_of(Kernel kernel) {
  switch (kernel) {
    case Kernel::kDecode:
      return "decode";
    case Kernel::kPrefill:
      return "prefill";
    case Kernel::kPrefillSm80:
      return "prefill_sm80";
    case Kernel::kLatentSmall:
      return "latent_small";
    case Kernel::kLatent:
      return "latent";
    case Kernel::kLatentSm80:
      return "latent_sm80";
    case Kernel::kGeneric:
      return "generic";
  }
  return nullptr;
}

constexpr uint32_t kWidestHead = 256;  // on tensor cores
constexpr uint32_t kMaskWords = 4;
// Of `schedule`: a header, and one entry for each sequence.
constexpr int64_t kScheduleBytes = 128;

// One sequence of the batch. Every field is in range, whatever the operands hold.
struct Sequence {
  uint32_t index, layer;
  uint32_t first_token, tokens;  // its part of the query
  int32_t prefix;                // the first query token's position, which may be negative
  uint32_t end;                  // of the positions that the table and the cache hold
  uint32_t window;
  float scale;
};

struct AttentionParams {
  Kernel kernel;
  uint32_t batch, num_tokens;
  uint32_t tokens;         // of each sequence, without `starts`
  uint32_t decode_tokens;  // the decode kernel takes the sequences that have from 1 to this many
  Divisor group;           // query heads for each head of the cache
  Divisor block_size;      // slots that an entry of a table names
  Divisor page_size;       // the cache's own block size
  uint32_t num_blocks, table_width;
  uint32_t window, mask_width;
  float scale, soft_cap;  // a cap of 0 is none
  bool batch_invariant;
  Code type;    // of the query and the output
  bool latent;  // V is the start of K
  KvView key, value;
  Indices layers, windows, scales;  // the last two replace `window` and `scale`
  const int32_t* tables;            // [batch, table_width]
  const int32_t* lengths;           // [batch], or null if every table is full
  const int32_t* starts;            // [batch + 1], or null
  const uint32_t* masks;            // [num_tokens, kMaskWords] bits, or null
  const float* sinks;               // [query_heads], or null
  const char* query;                // [num_tokens, query_heads, key.width]
  char* output;                     // [num_tokens, query_heads, value.width]
  float* lse;                       // [num_tokens, query_heads], or null

  // Scratch for kernels. They split the work no further than it allows.
  char* schedule;
  float* partials;         // [partial_rows, partial_width], for rows whose keys are split
  float* carries;          // [carry_rows, partial_width], for a thread block's unfinished rows
  float* decode_partials;  // [decode_rows, partial_width]
  uint32_t partial_rows, carry_rows, decode_rows;

  JAXKV_INLINE uint32_t heads() const { return key.codes.heads; }
  JAXKV_INLINE uint32_t query_heads() const { return heads() * group.value; }
  JAXKV_INLINE uint32_t capacity() const { return table_width * block_size.value; }
  JAXKV_INLINE uint32_t length(uint32_t b) const {
    return lengths ? greatest(lengths[b], 0) : capacity();
  }
  // With V, that is NVFP4.
  JAXKV_INLINE bool has_nibbles() const { return key.code == Code::kE2M1; }
  // Whether each token has one scale of its own, which kernels apply to its logit.
  JAXKV_INLINE bool scales_logits() const { return key.computed && !has_nibbles(); }
  // A row of scratch is weighted values, in whole words of 16 bytes, then one word of `SoftmaxSum`
  // and bookkeeping. Rows start on sectors of 32 bytes, which are quicker to write whole.
  JAXKV_INLINE uint32_t partial_tail() const { return (value.width + 3) / 4 * 4; }
  JAXKV_INLINE uint32_t partial_width() const { return (value.width + 11) / 8 * 8; }

  // Whether a sequence's offsets follow the rule. If any do not, the whole batch is padding.
  JAXKV_INLINE bool in_order(uint32_t b) const {
    if (!starts) return true;
    const uint32_t first = starts[b], end = starts[b + 1];
    return first <= end && end <= num_tokens && (b > 0 || first == 0);
  }
  JAXKV_INLINE uint32_t start_of(uint32_t b) const { return starts ? starts[b] : b * tokens; }

  JAXKV_INLINE bool is_decode(uint32_t count) const { return count - 1 < decode_tokens; }

  // Its query tokens are in range only if it is `in_order`.
  JAXKV_INLINE Sequence sequence(uint32_t b) const {
    const uint32_t length = this->length(b), layer = layers.at(b, 0);
    const uint32_t first = start_of(b), count = start_of(b + 1) - first;
    const bool exists = layer < key.codes.layers;
    return {b,
            exists ? layer : 0,
            first,
            count,
            int32_t(length - count),
            exists ? least(length, capacity()) : 0,
            uint32_t(greatest(int32_t(windows.at(b, window)), 0)),
            from_bits(scales.at(b, to_bits(scale)))};
  }

  // The index in `query`, `output` and `lse` of a packed row.
  JAXKV_INLINE uint32_t query_row(const Sequence& s, uint32_t head, uint32_t packed) const {
    return ((s.first_token + packed / group) * heads() + head) * group.value + packed % group;
  }

  // The table's entry for a position below `capacity`.
  JAXKV_INLINE const int32_t* entry_at(uint32_t b, uint32_t position) const {
    return tables + uint64_t{b} * table_width + position / block_size;
  }
  JAXKV_INLINE uint32_t block_at(uint32_t b, uint32_t position) const {
    return *entry_at(b, position);
  }
  JAXKV_INLINE uint32_t slot_in(uint32_t block, uint32_t position) const {
    return block < num_blocks ? block * block_size.value + position % block_size : kNoSlot;
  }

  // A row's extra logit. A token before position 0 has none.
  JAXKV_INLINE float sink(uint32_t query_row, bool exists) const {
    return sinks && exists ? sinks[query_row % query_heads()] : -from_bits(kInfinity);
  }
};

void attend(const AttentionParams& params, Stream stream);

}  // namespace jaxkv
