// One warp's pass over some tiles of one head, for one or two groups of query rows.
#pragma once

#include "attention/decode/schedule.h"
#include "attention/decode/softmax.h"
#include "attention/params.h"

namespace jaxkv {

// The rows of a head are its query heads for the first token, then for the second, and so on.
// A unit is as many of them as one warp serves.
struct Rows {
  uint32_t head, first;

  __device__ Rows(const Attention& a, uint32_t unit, uint32_t count) {
    uint32_t units = (a.tokens * a.group.value + count - 1) / count;
    head = unit / units;
    first = unit % units * count;
  }
  // `a.tokens` or more for a row that does not exist.
  __device__ uint32_t token(const Attention& a, uint32_t r) const { return (first + r) / a.group; }
  __device__ uint32_t line(const Attention& a, uint32_t r) const {
    return (token(a, r) * a.key.codes.heads + head) * a.group.value + (first + r) % a.group;
  }
};

// A warp's shared memory: tiles during a pass, and each row's partial result after it.
template <class Tile>
union Desk {
  Tile tiles[2];
  float partials[Tile::kRows][Tile::kWidth + 4];
};

template <class Tile>
class Pass {
 public:
  __device__ Pass(const Attention& a, Rows rows, const Segment& segment, Desk<Tile>& desk)
      : a(a),
        rows_(rows),
        segment_(segment),
        layer_(a.layers.at(segment.sequence, 0)),
        desk_(desk) {}

  // Attends to the segment's tiles at `begin`, `begin + stride` and so on. Each tile's successor is
  // requested as soon as it is in registers, and the table is read one tile further ahead.
  __device__ __forceinline__ void run(uint32_t begin, uint32_t stride) {
    if (begin >= segment_.end) return;
    auto &keys = desk_.tiles[0], &values = desk_.tiles[1];
    uint32_t first = look_up(begin), block = look_up(begin + stride);
    typename Tile::Query query;
    load_query(query);
    Token next = locate(begin, first);
    request(keys, a.key, next);
    request(values, a.value, next);
    JAXKV_UNROLL
    for (int group = 0; group < Tile::kGroups; ++group) prepare(group, query[group]);

    _Pragma("unroll 1") for (uint32_t at = begin; at < segment_.end; at += stride) {
      typename Tile::Fragments fragments;
      typename Tile::Scores scores = {};
      auto tokens = spread(at, next);
      next = locate(at + stride, block);
      block = look_up(at + 2 * stride);
      keys.template receive<false>(fragments);
      request(keys, a.key, next);
      Tile::score(fragments, query, scores);
      JAXKV_UNROLL
      for (int group = 0; group < Tile::kGroups; ++group) {
        softmax_[group].weigh(scores[group], sums_[group], tokens, a.window, a.soft_cap);
      }
      values.template receive<true>(fragments);
      request(values, a.value, next);
      Tile::accumulate(fragments, scores, sums_);
    }
    await_copies<0>();
  }

  __device__ __forceinline__ void save() const {
    JAXKV_UNROLL
    for (int i = 0; i < 2 * Tile::kGroups; ++i) {
      int group = i / 2, row = i % 2;
      float* partial = desk_.partials[8 * group + lane() % 4 * 2 + row];
      JAXKV_UNROLL
      for (int j = 0; j < 2 * Tile::kSteps; ++j) {
        partial[Tile::sum_column(j / 2, j % 2 * 2)] = sums_[group][j / 2][j % 2 * 2 + row];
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
  };

  __device__ __forceinline__ uint32_t look_up(uint32_t at) const {
    const int32_t* table = a.tables + uint64_t{segment_.sequence} * a.table_width;
    uint32_t position = at + lane();
    bool inside = lane() < Tile::kTokens && position < segment_.end;
    return inside ? __ldg(table + position / a.block_size) : -1;
  }

  __device__ __forceinline__ Token locate(uint32_t at, uint32_t block) const {
    bool live = block < a.key.codes.slot.size / a.block_size && layer_ < a.key.codes.layers;
    uint32_t slot = live ? block * a.block_size.value + (at + lane()) % a.block_size : 0;
    auto scale = [&](const KvView& part) {
      if (!Tile::kBytewise || part.scale == Scale::kNone || !live) return 1.f;
      return __ldg(reinterpret_cast<const float*>(part.scales.row(layer_, slot, rows_.head)));
    };
    return {slot, __ballot_sync(kWholeWarp, live), scale(a.key), scale(a.value)};
  }

  __device__ __forceinline__ void request(Tile& tile, const KvView& part,
                                          const Token& token) const {
    tile.request(part.codes.row(layer_, token.slot, rows_.head), token.live, part.width);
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
      uint32_t r = 8 * group + lane() / 4, width = rows_.token(a, r) < a.tokens ? a.key.width : 0;
      uint64_t line = uint64_t{segment_.sequence} * a.lines() + rows_.line(a, r);
      auto* pairs = reinterpret_cast<const uint32_t*>(a.query + line * a.key.width * 2);
      JAXKV_UNROLL
      for (int i = 0; i < 2 * Tile::kSteps; ++i) {
        query[group][i / 2][i % 2] =
            i / 2 * 16 < width ? __ldg(pairs + Tile::query_column(i / 2, i % 2) / 2) : 0;
      }
    }
  }

  __device__ __forceinline__ void prepare(int group, uint32_t (&query)[Tile::kSteps][2]) {
    bool ready = (a.type == Code::kF16) == std::is_same_v<Operand, F16>;
    float factor = ready ? a.scale : a.scale * convert(query);
    JAXKV_UNROLL
    for (int row = 0; row < 2; ++row) {
      uint32_t r = lane() % 4 * 2 + row;
      softmax_[group].factors[row] = __shfl_sync(kWholeWarp, factor, 4 * r);
      softmax_[group].positions[row] = segment_.length - a.tokens + rows_.token(a, 8 * group + r);
    }
  }

  // From one 16-bit type to the other. A row bound for float16 is first divided by a power of two
  // that brings it into range, which is returned.
  __device__ __forceinline__ static float convert(uint32_t (&query)[Tile::kSteps][2]) {
    constexpr bool kToF16 = std::is_same_v<Operand, F16>;
    float amax = 0;
    JAXKV_UNROLL
    for (int i = 0; i < 2 * Tile::kSteps; ++i) {
      Two two = BF16::decode(query[i / 2][i % 2]);
      amax = fmaxf(amax, fmaxf(fabsf(two.a), fabsf(two.b)));
    }
    for (int d : {1, 2}) amax = kToF16 ? fmaxf(amax, __shfl_xor_sync(kWholeWarp, amax, d)) : 1;
    uint32_t exponent = min(max(to_bits(amax) >> 23, 1u), 253u);
    float inverse = from_bits((254 - exponent) << 23);
    JAXKV_UNROLL
    for (int i = 0; i < 2 * Tile::kSteps; ++i) {
      uint32_t& pair = query[i / 2][i % 2];
      Two two = kToF16 ? BF16::decode(pair) : F16::decode(pair);
      pair = Operand::encode(two.a * inverse, two.b * inverse);
    }
    return from_bits(exponent << 23);
  }

  const Attention& a;
  const Rows rows_;
  const Segment segment_;
  const uint32_t layer_;
  Desk<Tile>& desk_;
  typename Tile::Sums sums_ = {};
  Softmax<Tile> softmax_[Tile::kGroups];
};

}  // namespace jaxkv
