// Copies queries, and tiles of a paged cache, into shared memory.
//
// Each of four warps has a quarter of a tile's tokens, and each lane looks one of them up. A few
// lanes then copy each row with `cp.async`, which takes any page size and reads no byte that is not
// wanted. Codes land in a staging area, from which widen.h takes them.
#pragma once

#include "attention/pages.h"
#include "attention/prefill/tile.h"
#include "attention/schedule.h"

namespace jaxkv {

// For one item.
template <class C>
class Loader {
 public:
  static constexpr uint32_t kTokens = C::kKeys / kLoaderWarps;  // of one warp

  __device__ __forceinline__ Loader(const AttentionParams& a, const KvPages& pages,
                                    const Work& work, uint32_t warp)
      : a(a),
        pages_(pages),
        work_(work),
        warp_(warp),
        sequence_(uniform(work.sequence.index)),
        begin_(uniform(work.begin)),
        count_(uniform(work.end) - begin_),
        position_(work.origin + first_token() + lane() % kTokens) {}

  __device__ uint32_t first_token() const { return warp_ * kTokens; }

  // Rows up to a multiple of 64 are filled, with zeros where there is no query.
  __device__ __forceinline__ void request_query(Swizzled<C::kRows, C::kKeyWidth>& tile) const {
    constexpr uint32_t kRows = C::kRows / kLoaderWarps;
    const uint32_t first = warp_ * kRows, row = first + lane_here() % kRows,
                   rows = uniform(work_.rows);
    if (first / 64 * 64 >= rows) return;
    const uint32_t own = row < rows ? work_.query_row(a, row) : kNoSlot, bytes = 2 * a.key.width;
    if (alignment(a.query) == 16)
      return request_rows<kRows>(tile, first, a.query, own, bytes, bytes);
    const auto* values = reinterpret_cast<const uint16_t*>(a.query) + uint64_t{own} * a.key.width;
    JAXKV_NO_UNROLL
    for (uint32_t i = lane_here() / kRows; i < C::kKeyWidth; i += kWarp / kRows) {
      reinterpret_cast<uint16_t*>(&tile.at(row, i / 8))[i % 8] =
          row < rows && i < a.key.width ? values[i] : 0;
    }
  }

  // Of this lane's token in a step.
  __device__ uint32_t position(uint32_t step) const { return position_ + step * C::kKeys; }

  // The table's entry for that token. It is read a step before `locate` needs it, and only after
  // the last entry was used, or that use would wait for this read too.
  __device__ __forceinline__ uint32_t look_up(uint32_t step) const {
    return position(step) - begin_ < count_ ? a.block_at(sequence_, position(step)) : ~0u;
  }
  __device__ __forceinline__ uint32_t locate(uint32_t step, uint32_t block) const {
    return a.slot_in(block, position(step));
  }

  // `live` has a bit for each of the warp's tokens that is read.
  __device__ __forceinline__ void note_live(uint32_t (&words)[4], uint32_t live) const {
    if (lane() == 0) reinterpret_cast<Word<kTokens / 8>*>(words)[warp_] = live;
  }

  // Starts copying 16-bit rows.
  template <bool IsValue, uint32_t Width>
  __device__ __forceinline__ void request(Swizzled<C::kKeys, Width>& tile, uint32_t slot) const {
    const KvView& kv = IsValue ? a.value : a.key;
    const Pages& pages = IsValue ? pages_.value : pages_.key;
    request_rows<kTokens>(tile, first_token(), work_.codes[IsValue], pages.row(a, slot), pages.unit,
                          2 * kv.width);
  }

  // Starts copying rows of codes.
  template <bool IsValue>
  __device__ __forceinline__ void request(Staging<C>& staging, uint32_t slot) const {
    a.has_nibbles() ? request_codes<IsValue, 4>(staging, slot)
                    : request_codes<IsValue, 8>(staging, slot);
  }

  template <bool IsValue>
  __device__ __forceinline__ void request_scales(Staging<C>& staging, uint32_t slot) const {
    if (lane() >= kTokens || !(IsValue || a.key.computed)) return;
    const uint32_t token = first_token() + lane();
    if (a.key.scale == Scale::kNone) {
      staging.scales[token] = 1;
      return;
    }
    const Pages& pages = pages_.scales[IsValue];
    const char* row = work_.scales[IsValue] + uint64_t{pages.row(a, slot)} * pages.unit;
    if (!a.has_nibbles()) {
      return copy_or_clear<4>(shared_address(staging.scales + token), row, slot != kNoSlot);
    }
    char* target = staging.codes + staging.group_scales(token);
    const uint32_t count = slot == kNoSlot ? 0 : (IsValue ? a.value : a.key).width / 16;
    JAXKV_NO_UNROLL
    for (uint32_t i = 0; i < C::template kWidthOf<IsValue> / 16; i += pages_.scale_words ? 4 : 1) {
      pages_.scale_words ? copy_or_clear<4>(shared_address(target + i), row + i, i < count)
                         : void(target[i] = i < count ? row[i] : 0);
    }
  }

 private:
  template <bool IsValue, uint32_t Bits>
  __device__ __forceinline__ void request_codes(Staging<C>& staging, uint32_t slot) const {
    constexpr uint32_t kWidth = C::template kWidthOf<IsValue> * Bits / 8;  // bytes
    // A cache line, if rows are made of those.
    constexpr uint32_t kLanes = kWidth % 128 == 0 ? 8 : kWidth % 64 == 0 ? 4 : 2;
    const KvView& kv = IsValue ? a.value : a.key;
    const Pages& pages = IsValue ? pages_.value : pages_.key;
    const uint32_t lane = lane_here(), row = first_token() + lane / kLanes;
    const uint32_t first = shared_address(staging.codes) + row * kWidth + lane % kLanes * 16;
    auto each = [&](auto f) {
      each_word<kTokens, kWidth, kLanes>(
          work_.codes[IsValue], pages.row(a, slot), pages.unit, kv.width * Bits / 8,
          [&](int pass, int i, const char* source, int32_t left) {
            f(first + pass * (kWarp / kLanes) * kWidth + i * 16 * kLanes, source, left);
          });
    };
    if (pages.aligned) {
      each([](uint32_t to, const char* from, int left) { copy_or_clear<16>(to, from, left > 0); });
    } else {
      each([](uint32_t to, const char* from, int left) {
        copy_or_clear<8>(to, from, left > 0);
        copy_or_clear<8>(to + 8, from + 8, left > 8);
      });
    }
  }

  // Lane i's `own` row is that many units from `start`, or absent if it is `kNoSlot`. Calls
  // `f(pass, i, address, left)` for this lane's i-th word in each pass over the warp's rows. `left`
  // counts the row's bytes from there on, and is not positive if there are none.
  template <uint32_t Rows, uint32_t MostBytes, uint32_t Lanes, class F>
  __device__ __forceinline__ static void each_word(const char* start, uint32_t own, uint32_t unit,
                                                   int32_t bytes, F f) {
    static_assert(Rows * Lanes % kWarp == 0);
    const int32_t lane = lane_here(), skipped = lane % Lanes * 16;
    JAXKV_UNROLL
    for (uint32_t pass = 0; pass < Rows * Lanes / kWarp; ++pass) {
      const uint32_t row = __shfl_sync(kWholeWarp, own, pass * (kWarp / Lanes) + lane / Lanes);
      const char* source = start + skipped + uint64_t{row} * unit;
      JAXKV_UNROLL
      for (int32_t at = 0; at < int32_t(MostBytes); at += 16 * Lanes) {
        f(pass, at / 16 / Lanes, source + at, row == kNoSlot ? 0 : bytes - skipped - at);
      }
    }
  }

  template <uint32_t Rows, class Tile>
  __device__ __forceinline__ static void request_rows(Tile& tile, uint32_t first, const char* start,
                                                      uint32_t own, uint32_t unit, int32_t bytes) {
    const uint32_t lane = lane_here(), row = first + lane / 8, word = lane % 8;
    // Rows that are four apart differ in one bit of the swizzle.
    const uint32_t targets[2] = {tile.address(row, word), tile.address(row + 4, word)};
    each_word<Rows, 2 * Tile::kWidth, 8>(
        start, own, unit, bytes, [&](int pass, int i, const char* source, int32_t left) {
          const uint32_t target = targets[pass % 2] + pass / 2 * 8 * 128 + i * Tile::kPanelBytes;
          copy_or_clear<16>(target, source, left > 0);
        });
  }

  const AttentionParams& a;
  const KvPages& pages_;
  const Work& work_;
  const uint32_t warp_, sequence_, begin_, count_, position_;
};

}  // namespace jaxkv
