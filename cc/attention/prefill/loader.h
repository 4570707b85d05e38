// Copies queries, and tiles of a paged cache, into shared memory. Four warps make every call.
//
// Each warp has a quarter of a tile's tokens, and each lane looks one of them up. A few lanes then
// copy each row with `cp.async`, which takes any page size and reads no byte that is not wanted.
// One-byte codes land in a staging area, and the thread that asked for them widens them.
#pragma once

#include "attention/prefill/pages.h"
#include "attention/prefill/tile.h"
#include "attention/schedule.h"

namespace jaxkv {

constexpr uint32_t kLoaderWarps = 4, kLoaderThreads = kLoaderWarps * kWarp;

__device__ __forceinline__ uint32_t loader_thread() { return threadIdx.x % kLoaderThreads; }

template <uint32_t Keys, uint32_t Width>
struct Staging {
  Word16 words[Keys * Width / 16 / kLoaderThreads][kLoaderThreads];
};

// Empty for a cache that needs none.
template <class Shape, uint32_t Keys, bool = Shape::kQuantized>
struct KvStaging {};

template <class Shape, uint32_t Keys>
struct KvStaging<Shape, Keys, true> {
  Staging<Keys, Shape::kKeyWidth> key;
  Staging<Keys, Shape::kValueWidth> value;
};

// Rows up to a multiple of 64 are filled, with zeros where there is no query.
template <class Tile>
__device__ __forceinline__ void request_query(const AttentionParams& a, const Work& work,
                                              Tile& tile) {
  const uint32_t rows = work.rows, first_row = work.first_row, head = work.head;
  const Sequence sequence = work.sequence;
  auto each_word = [&](auto f) {
    JAXKV_NO_UNROLL
    for (uint32_t pass = 0; pass / 64 * 64 < rows; pass += kLoaderThreads / 8) {
      const uint32_t row = pass + loader_thread() / 8, word = loader_thread() % 8;
      const uint64_t index = a.query_row(sequence, head, first_row + min(row, rows - 1));
      const char* source = a.query + index * (2 * a.key.width) + 16 * word;
      JAXKV_UNROLL
      for (uint32_t skip = 0; skip < Tile::kWidth / 8; skip += 8) {
        f(row, word + skip, source + 16 * skip, (row < rows) & (8 * (word + skip) < a.key.width));
      }
    }
  };
  if (alignment(a.query) == 16) {
    return each_word([&](uint32_t row, uint32_t word, const char* source, bool wanted) {
      copy_or_clear<16>(tile.address(row, word), source, wanted);
    });
  }
  each_word([&](uint32_t row, uint32_t word, const char* source, bool wanted) {
    auto* values = reinterpret_cast<uint16_t*>(&tile.at(row, word));
    JAXKV_NO_UNROLL
    for (uint32_t i = 0; i < 8; ++i) values[i] = wanted ? read<uint16_t>(source + 2 * i) : 0;
  });
}

template <uint32_t Keys>
class Loader {
 public:
  __device__ Loader(const AttentionParams& a, const KvPages& pages, const Work& work)
      : a(a), pages_(pages), work_(work) {}

  // The table's entry for this lane's token of a step. It is read a step before `locate` needs it.
  __device__ __forceinline__ uint32_t look_up(uint32_t step) const {
    const uint32_t at = position(step);
    return work_.begin <= at && at < work_.end ? a.block_at(work_.sequence.index, at) : ~0u;
  }
  __device__ __forceinline__ uint32_t locate(uint32_t step, uint32_t block) const {
    return a.slot_in(block, position(step));
  }

  template <bool IsValue>
  __device__ __forceinline__ const float* scale_address(uint32_t slot) const {
    const KvView& kv = IsValue ? a.value : a.key;
    if (kv.scale == Scale::kNone || slot == kNoSlot) return nullptr;
    return reinterpret_cast<const float*>(kv.scales.row(work_.sequence.layer, slot, work_.head));
  }
  template <bool IsValue>
  __device__ __forceinline__ float load_scale(uint32_t slot) const {
    const float* address = scale_address<IsValue>(slot);
    return address ? __ldg(address) : 1;
  }

  template <bool Quantized>
  __device__ __forceinline__ static void describe(KeyInfo<Keys, Quantized>& info, uint32_t slot,
                                                  float scale) {
    const uint32_t live = __ballot_sync(kWholeWarp, slot != kNoSlot);
    if (lane() == 0) reinterpret_cast<Word<kTokens / 8>*>(info.live)[warp()] = live;
    if (Quantized && lane() < kTokens) info.scales[info.place(own_token())] = scale;
  }

  // Starts copying 16-bit rows.
  template <bool IsValue, uint32_t Width>
  __device__ __forceinline__ void request(Swizzled<Keys, Width>& tile, uint32_t slot) const {
    const uint32_t token = warp() * kTokens + lane() / 8, word = lane() % 8;
    // Rows that are four apart differ in one bit of the swizzle.
    const uint32_t targets[2] = {tile.address(token, word), tile.address(token + 4, word)};
    each_word<IsValue, 2 * Width, 8>(slot, [&](int pass, int i, const char* source, int32_t bytes) {
      const uint32_t target = targets[pass % 2] + pass / 2 * 8 * 128 + i * tile.kPanelBytes;
      copy_or_clear<16>(target, source, bytes > 0);
    });
  }

  // Starts copying one-byte rows.
  template <bool IsValue, uint32_t Width>
  __device__ __forceinline__ void request(Staging<Keys, Width>& staging, uint32_t slot) const {
    constexpr uint32_t kLanes = kLanesFor<Width>, kEach = Width / 16 / kLanes;
    const uint32_t first = shared_address(&staging.words[0][loader_thread()]);
    auto target = [&](int pass, int i) { return first + (pass * kEach + i) * 16 * kLoaderThreads; };
    if ((IsValue ? pages_.value : pages_.key).aligned) {
      each_word<IsValue, Width, kLanes>(slot, [&](int pass, int i, const char* source, int bytes) {
        copy_or_clear<16>(target(pass, i), source, bytes > 0);
      });
    } else {
      each_word<IsValue, Width, kLanes>(slot, [&](int pass, int i, const char* source, int bytes) {
        copy_or_clear<8>(target(pass, i), source, bytes > 0);
        copy_or_clear<8>(target(pass, i) + 8, source + 8, bytes > 8);
      });
    }
  }

  // Widens the codes that this thread requested. `scale` is that of this lane's token, for V.
  template <bool IsValue, uint32_t Width>
  __device__ __forceinline__ void widen_into(Swizzled<Keys, Width>& tile,
                                             const Staging<Keys, Width>& staging,
                                             float scale) const {
    constexpr uint32_t kLanes = kLanesFor<Width>, kEach = Width / 16 / kLanes;
    // Lanes 4 to 7 of a row write their second word first, which avoids a bank conflict.
    const uint32_t swap = kLanes == 8 && lane() % 8 >= 4;
    visit<8, 8>(a.key.code, [&](auto code) {
      _Pragma("unroll 2") for (uint32_t pass = 0; pass < kTokens * kLanes / kWarp; ++pass) {
        const uint32_t token = pass * (kWarp / kLanes) + lane() / kLanes;
        const float factor = IsValue ? __shfl_sync(kWholeWarp, scale, token) : 1;
        JAXKV_UNROLL
        for (uint32_t i = 0; i < kEach; ++i) {
          const Word16 codes = staging.words[pass * kEach + i][loader_thread()];
          const uint32_t word = 2 * (lane() % kLanes + i * kLanes);
          JAXKV_UNROLL
          for (uint32_t half = 0; half < 2; ++half) {
            const uint32_t *first = codes.words + 2 * half, *other = codes.words + 2 - 2 * half;
            tile.at(warp() * kTokens + token, word + (half ^ swap)) =
                widen_eight<decltype(code), IsValue>(swap ? other[0] : first[0],
                                                     swap ? other[1] : first[1], factor);
          }
        }
      }
    });
  }

 private:
  static constexpr uint32_t kTokens = Keys / kLoaderWarps;  // of one warp
  // Lanes that share a row of one-byte codes: a cache line, where rows are made of those.
  template <uint32_t Width>
  static constexpr uint32_t kLanesFor = Width % 128 == 0 ? 8 : 4;

  __device__ static uint32_t warp() { return loader_thread() / kWarp; }
  __device__ static uint32_t own_token() { return warp() * kTokens + lane() % kTokens; }
  __device__ uint32_t position(uint32_t step) const {
    return work_.origin + step * Keys + own_token();
  }

  // Calls `f(pass, i, address, bytes)` for this thread's i-th word of a row in each pass over the
  // warp's rows. `bytes` counts what the row has from there on, and is not positive if it is
  // absent.
  template <bool IsValue, uint32_t RowBytes, uint32_t Lanes, class F>
  __device__ __forceinline__ void each_word(uint32_t slot, F f) const {
    const KvView& kv = IsValue ? a.value : a.key;
    const Pages& pages = IsValue ? pages_.value : pages_.key;
    const uint32_t own = pages.row(a, slot), skipped = lane() % Lanes * 16;
    const char* start = kv.codes.data + work_.sequence.layer * kv.codes.layer_stride +
                        work_.head * kv.codes.head_stride + skipped;
    const int32_t bytes = (kv.width << (kv.codes.column.step[0] - 1)) - skipped;
    JAXKV_UNROLL
    for (uint32_t pass = 0; pass < kTokens * Lanes / kWarp; ++pass) {
      const uint32_t row = __shfl_sync(kWholeWarp, own, pass * (kWarp / Lanes) + lane() / Lanes);
      const char* source = start + uint64_t{row} * pages.unit;
      JAXKV_UNROLL
      for (int i = 0; i < int(RowBytes / 16 / Lanes); ++i) {
        f(pass, i, source + i * 16 * Lanes, row == kNoSlot ? 0 : bytes - i * 16 * int(Lanes));
      }
    }
  }

  template <class T, bool IsValue>
  __device__ __forceinline__ static Word16 widen_eight(uint32_t low, uint32_t high, float scale) {
    Word16 x;
    widen<T, false>(low, x.words[0], x.words[1]);
    widen<T, false>(high, x.words[2], x.words[3]);
    JAXKV_UNROLL
    for (uint32_t& pair : x.words) {
      const Two two = F16::decode(pair);
      if (IsValue) pair = BF16::encode(two.a * scale, two.b * scale);
    }
    return x;
  }

  const AttentionParams& a;
  const KvPages& pages_;
  const Work& work_;
};

}  // namespace jaxkv
