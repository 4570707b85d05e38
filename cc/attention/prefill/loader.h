// Copies queries, and tiles of a paged cache, into shared memory.
//
// Each of the loading warps has an equal share of a tile's tokens, and each lane looks one of them
// up. A few lanes then copy each row with `cp.async`, which takes any page size and reads no byte
// that is not wanted. One-byte codes land in a staging area, and their warp widens them.
#pragma once

#include "attention/prefill/pages.h"
#include "attention/prefill/tile.h"
#include "attention/schedule.h"

namespace jaxkv {

// Rows of one-byte codes, as they lie in the cache.
template <uint32_t Keys, uint32_t Width>
struct alignas(128) Staging {
  char rows[Keys][Width];
};

// Empty for a cache that needs none.
template <class C, bool = C::kQuantized>
struct KvStaging {};

template <class C>
struct KvStaging<C, true> {
  Staging<C::kKeys, C::kKeyWidth> key;
  Staging<C::kKeys, C::kValueWidth> value;
};

template <bool Second, class A, class B>
__device__ __forceinline__ auto& either(A& first, B& second) {
  if constexpr (Second) {
    return second;
  } else {
    return first;
  }
}

// For one item. The thread block's first `C::kLoaderWarps` warps make every call.
template <class C>
class Loader {
 public:
  static constexpr uint32_t kTokens = C::kKeys / C::kLoaderWarps;  // of one warp

  __device__ Loader(const AttentionParams& a, const KvPages& pages, const Work& work, uint32_t warp)
      : a(a), pages_(pages), work_(work), warp_(warp) {}

  __device__ uint32_t first_token() const { return warp_ * kTokens; }

  // Rows up to a multiple of 64 are filled, with zeros where there is no query.
  __device__ __forceinline__ void request_query(Swizzled<C::kRows, C::kKeyWidth>& tile) const {
    constexpr uint32_t kRows = C::kRows / C::kLoaderWarps;
    const uint32_t first = warp_ * kRows, row = first + lane() % kRows, rows = uniform(work_.rows);
    if (first / 64 * 64 >= rows) return;
    const uint32_t own = row < rows ? work_.query_row(a, row) : kNoSlot, bytes = 2 * a.key.width;
    if (alignment(a.query) == 16) return request_rows<kRows>(tile, first, a.query, own, bytes, bytes);
    const auto* values = reinterpret_cast<const uint16_t*>(a.query) + uint64_t{own} * a.key.width;
    JAXKV_NO_UNROLL
    for (uint32_t i = lane() / kRows; i < C::kKeyWidth; i += kWarp / kRows) {
      reinterpret_cast<uint16_t*>(&tile.at(row, i / 8))[i % 8] =
          row < rows && i < a.key.width ? values[i] : 0;
    }
  }

  // The table's entry for this lane's token of a step. It is read a step before `locate` needs it,
  // and only after the last entry was used, or that use would wait for this read too.
  __device__ __forceinline__ uint32_t look_up(uint32_t step) const {
    const uint32_t at = position(step);
    return work_.begin <= at && at < work_.end ? a.block_at(work_.sequence.index, at) : ~0u;
  }
  __device__ __forceinline__ uint32_t locate(uint32_t step, uint32_t block) const {
    return a.slot_in(block, position(step));
  }

  template <bool IsValue>
  __device__ __forceinline__ const float* scale_address(uint32_t slot) const {
    const Pages& pages = pages_.scales;
    const char* start = head_start((IsValue ? a.value : a.key).scales);
    return reinterpret_cast<const float*>(start + uint64_t{pages.row(a, slot)} * pages.unit);
  }
  template <bool IsValue>
  __device__ __forceinline__ float load_scale(uint32_t slot) const {
    return a.key.scale != Scale::kNone && slot != kNoSlot ? __ldg(scale_address<IsValue>(slot)) : 1;
  }

  __device__ __forceinline__ void describe(KeyInfo<C>& info, uint32_t slot, float scale) const {
    const uint32_t live = __ballot_sync(kWholeWarp, slot != kNoSlot);
    if (lane() == 0) reinterpret_cast<Word<kTokens / 8>*>(info.live)[warp_] = live;
    if (C::kQuantized && lane() < kTokens) info.scales[info.place(first_token() + lane())] = scale;
  }

  // Starts copying 16-bit rows.
  template <bool IsValue, uint32_t Width>
  __device__ __forceinline__ void request(Swizzled<C::kKeys, Width>& tile, uint32_t slot) const {
    const KvView& kv = IsValue ? a.value : a.key;
    const Pages& pages = IsValue ? pages_.value : pages_.key;
    request_rows<kTokens>(tile, first_token(), head_start(kv.codes), pages.row(a, slot), pages.unit,
                          2 * kv.width);
  }

  // Starts copying one-byte rows.
  template <bool IsValue, uint32_t Width>
  __device__ __forceinline__ void request(Staging<C::kKeys, Width>& staging, uint32_t slot) const {
    constexpr uint32_t kLanes = Width % 128 == 0 ? 8 : 4;  // a cache line, if rows are made of those
    const KvView& kv = IsValue ? a.value : a.key;
    const Pages& pages = IsValue ? pages_.value : pages_.key;
    const uint32_t first =
        shared_address(staging.rows[first_token() + lane() / kLanes]) + lane() % kLanes * 16;
    auto each = [&](auto f) {
      each_word<kTokens, Width, kLanes>(
          head_start(kv.codes), pages.row(a, slot), pages.unit, kv.width,
          [&](int pass, int i, const char* source, int32_t bytes) {
            f(first + pass * (kWarp / kLanes) * Width + i * 16 * kLanes, source, bytes);
          });
    };
    if (pages.aligned) {
      each([](uint32_t to, const char* from, int bytes) { copy_or_clear<16>(to, from, bytes > 0); });
    } else {
      each([](uint32_t to, const char* from, int bytes) {
        copy_or_clear<8>(to, from, bytes > 0);
        copy_or_clear<8>(to + 8, from + 8, bytes > 8);
      });
    }
  }

  // Widens the warp's codes. `scale` is that of this lane's token, for V.
  template <bool IsValue, uint32_t Width>
  __device__ __forceinline__ void widen_into(Swizzled<C::kKeys, Width>& tile,
                                             const Staging<C::kKeys, Width>& staging,
                                             float scale) const {
    constexpr uint32_t kLanes = Width % 128 == 0 ? 16 : 8, kEach = Width / 8 / kLanes;  // of a row
    // Shared memory is slow to answer beside the tensor cores, so eight rows are read at once.
    constexpr uint32_t kPasses = 8 * kLanes / kWarp;
    _Pragma("unroll 2") for (uint32_t done = 0; done < kTokens; done += 8) {
      Word8 codes[kPasses][kEach];
      float factors[kPasses];
      auto token = [&](uint32_t pass) { return done + pass * (kWarp / kLanes) + lane() / kLanes; };
      auto word = [&](uint32_t i) { return lane() % kLanes + i * kLanes; };
      JAXKV_UNROLL
      for (uint32_t at = 0; at < kPasses * kEach; ++at) {
        const uint32_t pass = at / kEach, i = at % kEach;
        codes[pass][i] = read<Word8>(staging.rows[first_token() + token(pass)] + 8 * word(i));
        if (IsValue && i == 0) factors[pass] = __shfl_sync(kWholeWarp, scale, token(pass));
      }
      visit<8, 8>(a.key.code, [&](auto code) {
        JAXKV_UNROLL
        for (uint32_t at = 0; at < kPasses * kEach; ++at) {
          const uint32_t pass = at / kEach, i = at % kEach;
          tile.at(first_token() + token(pass), word(i)) =
              widen_eight<decltype(code), IsValue>(codes[pass][i], IsValue ? factors[pass] : 1);
        }
      });
    }
  }

 private:
  __device__ uint32_t position(uint32_t step) const {
    return work_.origin + step * C::kKeys + first_token() + lane() % kTokens;
  }
  __device__ const char* head_start(const View& view) const {
    return view.data + work_.sequence.layer * view.layer_stride + work_.head * view.head_stride;
  }

  // Lane i's `own` row is that many units from `start`, or absent if it is `kNoSlot`. Calls
  // `f(pass, i, address, left)` for this lane's i-th word in each pass over the warp's rows. `left`
  // counts the row's bytes from there on, and is not positive if there are none.
  template <uint32_t Rows, uint32_t MostBytes, uint32_t Lanes, class F>
  __device__ __forceinline__ static void each_word(const char* start, uint32_t own, uint32_t unit,
                                                   int32_t bytes, F f) {
    const int32_t skipped = lane() % Lanes * 16;
    JAXKV_UNROLL
    for (uint32_t pass = 0; pass < Rows * Lanes / kWarp; ++pass) {
      const uint32_t row = __shfl_sync(kWholeWarp, own, pass * (kWarp / Lanes) + lane() / Lanes);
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
    const uint32_t row = first + lane() / 8, word = lane() % 8;
    // Rows that are four apart differ in one bit of the swizzle.
    const uint32_t targets[2] = {tile.address(row, word), tile.address(row + 4, word)};
    each_word<Rows, 2 * Tile::kWidth, 8>(
        start, own, unit, bytes, [&](int pass, int i, const char* source, int32_t left) {
          const uint32_t target = targets[pass % 2] + pass / 2 * 8 * 128 + i * Tile::kPanelBytes;
          copy_or_clear<16>(target, source, left > 0);
        });
  }

  template <class T, bool IsValue>
  __device__ __forceinline__ static Word16 widen_eight(Word8 codes, float scale) {
    Word16 x;
    widen<T, false>(codes.words[0], x.words[0], x.words[1]);
    widen<T, false>(codes.words[1], x.words[2], x.words[3]);
    JAXKV_UNROLL
    for (int i = 0; IsValue && i < 4; ++i) {
      const Two two = F16::decode(x.words[i]);
      x.words[i] = BF16::encode(two.a * scale, two.b * scale);
    }
    return x;
  }

  const AttentionParams& a;
  const KvPages& pages_;
  const Work& work_;
  const uint32_t warp_;
};

}  // namespace jaxkv
