// One warp's pass over some tiles of one head, for one or two groups of query rows.
#pragma once

#include "attention/decode/softmax.h"
#include "attention/even_split.h"

namespace jaxkv {

// As many of one head's packed rows as a warp serves.
struct RowGroup {
  uint32_t head, first;

  __device__ RowGroup(const AttentionParams& a, uint32_t index, uint32_t rows) {
    uint32_t groups = (a.decode_tokens * a.group.value + rows - 1) / rows;
    head = index / groups;
    first = index % groups * rows;
  }
  // The row exists if its sequence has this token.
  __device__ uint32_t token(const AttentionParams& a, uint32_t r) const {
    return (first + r) / a.group;
  }
  // Among its sequence's query rows.
  __device__ uint32_t row(const AttentionParams& a, uint32_t r) const {
    return (token(a, r) * a.heads() + head) * a.group.value + (first + r) % a.group;
  }
};

// A warp's shared memory: tiles during a pass, and each row's partial result after it.
template <class Tile>
union SharedStorage {
  Tile tiles[2];
  float partials[Tile::kRows][Tile::kWidth + 4];
};

template <class Tile>
class Mainloop {
 public:
  __device__ Mainloop(const AttentionParams& a, RowGroup rows, const Segment& segment,
                      SharedStorage<Tile>& shared)
      : a(a), rows_(rows), segment_(segment), shared_(shared) {}

  // Attends to the segment's tiles at `begin`, `begin + stride` and so on. Each tile's successor is
  // requested as soon as it is in registers, and the table is read one tile further ahead.
  __device__ __forceinline__ void run(uint32_t begin, uint32_t stride) {
    if (begin >= segment_.end) return;
    auto &keys = shared_.tiles[0], &values = shared_.tiles[1];
    uint32_t first = look_up(begin), block = look_up(begin + stride);
    typename Tile::Query query;
    load_query(query);
    Token next = locate(begin, first);
    request(keys, a.key, next);
    request(values, a.value, next);
    JAXKV_UNROLL
    for (int group = 0; group < Tile::kGroups; ++group) prepare(group, query[group]);

    JAXKV_NO_UNROLL
    for (uint32_t at = begin; at < segment_.end; at += stride) {
      typename Tile::Fragments fragments;
      typename Tile::Scores scores = {};
      typename Tile::Scales scales;
      auto tokens = spread(at, next);
      const auto value_groups = next.groups[1];
      if constexpr (Tile::kNibbles) next.groups[0].template spread<false>(scales);
      next = locate(at + stride, block);
      block = look_up(at + 2 * stride);
      keys.template receive<false>(fragments);
      request(keys, a.key, next);
      Tile::score(fragments, scales, query, scores);
      JAXKV_UNROLL
      for (int group = 0; group < Tile::kGroups; ++group) {
        softmax_[group].weigh(scores[group], sums_[group], tokens, segment_.sequence.window,
                              a.soft_cap);
      }
      if constexpr (Tile::kNibbles) value_groups.template spread<true>(scales);
      values.template receive<true>(fragments);
      request(values, a.value, next);
      Tile::accumulate(fragments, scales, scores, sums_);
    }
    await_copies<0>();
  }

  __device__ __forceinline__ void save() const {
    JAXKV_UNROLL
    for (int i = 0; i < 2 * Tile::kGroups; ++i) {
      int group = i / 2, row = i % 2;
      float* partial = shared_.partials[8 * group + lane() % 4 * 2 + row];
      JAXKV_UNROLL
      for (int j = 0; j < 2 * Tile::kSteps; ++j) {
        partial[Tile::sum_column(j / 2, j % 2 * 2)] =
            sums_[group][j / 2][j % 2 * 2 + row] * Tile::kUnit;
      }
      float top = softmax_[group].tops[row], total = softmax_[group].total(row);
      if (lane() < 8) partial[Tile::kWidth + lane() / 4] = lane() < 4 ? top : total;
    }
  }

 private:
  using Operand = typename Tile::Operand;

  // Lane i describes token i of a tile.
  struct Token {
    uint32_t slot;
    uint32_t live;  // a bit for each token of the tile that exists
    float key_scale, value_scale;
    GroupScales<Tile::kWidth> groups[2];  // of K and V
  };

  __device__ __forceinline__ uint32_t look_up(uint32_t at) const {
    uint32_t position = at + lane();
    bool inside = lane() < Tile::kTokens && position < segment_.end;
    return inside ? __ldg(a.entry_at(segment_.sequence.index, position)) : -1;
  }

  __device__ __forceinline__ Token locate(uint32_t at, uint32_t block) const {
    bool live = block < a.num_blocks && segment_.sequence.end > 0;
    uint32_t slot = live ? block * a.block_size.value + (at + lane()) % a.block_size : 0;
    Token token{slot, __ballot_sync(kWholeWarp, live), 1, 1};
    auto read_scales = [&](const KvView& part, float& scale, auto& groups) {
      if (!live || (Tile::kBytewise && part.scale == Scale::kNone)) return;
      const char* row = part.scales.row(segment_.sequence.layer, slot, rows_.head);
      if (Tile::kBytewise) scale = __ldg(reinterpret_cast<const float*>(row));
      if (Tile::kNibbles) groups.load(row, part.width);
    };
    read_scales(a.key, token.key_scale, token.groups[0]);
    read_scales(a.value, token.value_scale, token.groups[1]);
    return token;
  }

  __device__ __forceinline__ void request(Tile& tile, const KvView& part,
                                          const Token& token) const {
    tile.request(part.codes.row(segment_.sequence.layer, token.slot, rows_.head), token.live,
                 part.width);
  }

  __device__ __forceinline__ static auto spread(uint32_t at, const Token& token) {
    uint32_t g = lane() / 4;
    Tokens<Tile::kTokens / 8> tokens{at + g, token.live >> g};
    JAXKV_UNROLL
    for (int i = 0; i < Tile::kTokens / 8; ++i) {
      auto of_token = [&](float scale) {
        return Tile::kBytewise ? __shfl_sync(kWholeWarp, scale, 8 * i + g) : 1.f;
      };
      tokens.key_scales[i] = of_token(token.key_scale);
      tokens.value_scales[i] = of_token(token.value_scale);
    }
    return tokens;
  }

  __device__ __forceinline__ void load_query(typename Tile::Query& query) const {
    JAXKV_UNROLL
    for (int group = 0; group < Tile::kGroups; ++group) {
      uint32_t r = 8 * group + lane() / 4,
               width = rows_.token(a, r) < segment_.sequence.tokens ? a.key.width : 0;
      uint64_t row = segment_.sequence.first_token * a.query_heads() + rows_.row(a, r);
      auto* values = reinterpret_cast<const uint16_t*>(a.query) + row * a.key.width;
      auto load = [&](auto pair_at) {
        JAXKV_UNROLL
        for (int i = 0; i < 2 * Tile::kSteps; ++i) {
          // A row of 16-bit codes may end in the middle of a step.
          const uint32_t first = Tile::kBytewise || Tile::kNibbles ? i / 2 * 16 : 8 * i;
          query[group][i / 2][i % 2] =
              first < width ? pair_at(values + Tile::query_column(i / 2, i % 2)) : 0;
        }
      };
      if (alignment(a.query) >= 4) {
        load([](const uint16_t* at) { return __ldg(reinterpret_cast<const uint32_t*>(at)); });
      } else {
        load([](const uint16_t* at) { return __ldg(at) | uint32_t{__ldg(at + 1)} << 16; });
      }
    }
  }

  __device__ __forceinline__ void prepare(int group, uint32_t (&query)[Tile::kSteps][2]) {
    const Sequence& s = segment_.sequence;
    bool ready = (a.type == Code::kF16) == std::is_same_v<Operand, F16>;
    float factor = Tile::kUnit * (ready ? s.scale : s.scale * convert(query));
    Tile::arrange(query);
    JAXKV_UNROLL
    for (int row = 0; row < 2; ++row) {
      uint32_t r = lane() % 4 * 2 + row;
      softmax_[group].factors[row] = __shfl_sync(kWholeWarp, factor, 4 * r);
      softmax_[group].positions[row] = s.prefix + rows_.token(a, 8 * group + r);
    }
  }

  // From the other 16-bit type. Returns what the row was divided by.
  __device__ __forceinline__ static float convert(uint32_t (&query)[Tile::kSteps][2]) {
    constexpr bool kToF16 = std::is_same_v<Operand, F16>;
    QueryRange range;
    JAXKV_UNROLL
    for (int i = 0; i < 2 * Tile::kSteps; ++i) range.include(query[i / 2][i % 2]);
    const float divisor = kToF16 ? range.divisor() : 1;
    JAXKV_UNROLL
    for (int i = 0; i < 2 * Tile::kSteps; ++i) {
      uint32_t& pair = query[i / 2][i % 2];
      pair = to_operand<Operand>(kToF16 ? Code::kBF16 : Code::kF16, pair, divisor);
    }
    return divisor;
  }

  const AttentionParams& a;
  const RowGroup rows_;
  const Segment segment_;
  SharedStorage<Tile>& shared_;
  typename Tile::Sums sums_ = {};
  RowSoftmax<Tile> softmax_[Tile::kGroups];
};

}  // namespace jaxkv
