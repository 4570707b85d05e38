// Brings latent rows into shared memory as 16-bit values, where they serve as both K and V.
//
// Each of four warps has a quarter of a tile's tokens. 16-bit values are copied with `cp.async`.
// Codes are fetched into registers, a step before their tile is free, and become the bfloat16
// values that `load` would give.
#pragma once

#include "attention/latent/rows.h"
#include "attention/schedule.h"
#include "attention/tile.h"

namespace jaxkv {

// What is read in place of a token that is not wanted, and of a scale that the format lacks.
__device__ const Word16 kZeroRow[kMostPanels * kPanel / 16] = {};
__device__ const float kNoScale = 1;

// For one item.
template <class C>
class Gather {
 public:
  static constexpr uint32_t kTokens = C::kKeys / kLoaderWarps, kPasses = kTokens / 8;  // of a warp

  // Lane i has the warp's token i % kTokens.
  struct Tokens {
    const char *codes, *scales;
    uint32_t live;  // a bit for each lane whose token is read
  };

  // Four lanes share a row, and each has 16 codes of a panel.
  template <uint32_t Panels>
  struct Codes {
    Word16 words[Panels][kPasses];
    uint32_t scales[Panels][kPasses];
  };

  __device__ __forceinline__ Gather(const AttentionParams& a, const LatentRows& rows,
                                    const Work& work, uint32_t warp)
      : a(a), rows_(rows), work_(work), warp_(warp) {}

  // The table's entry for this lane's token. Read it a step before `locate` needs it.
  __device__ __forceinline__ uint32_t look_up(uint32_t step) const {
    const bool wanted = work_.begin <= position(step) && position(step) < work_.end;
    return wanted ? __ldg(a.entry_at(work_.sequence.index, position(step))) : ~0u;
  }

  __device__ __forceinline__ Tokens locate(uint32_t step, uint32_t block) const {
    const uint32_t slot = a.slot_in(block, position(step));
    const char* zeros = reinterpret_cast<const char*>(kZeroRow);
    Tokens t{zeros, zeros, __ballot_sync(kWholeWarp, slot != kNoSlot)};
    if (slot != kNoSlot) t.codes = work_.codes[0] + a.key.codes.slot(slot);
    if (C::kCoded && slot != kNoSlot) {
      t.scales = a.key.scale == Scale::kNone ? reinterpret_cast<const char*>(&kNoScale)
                                             : work_.scales[0] + a.key.scales.slot(slot);
    }
    return t;
  }

  __device__ __forceinline__ void prefetch(const Tokens& t) const {
    if (!(t.live >> lane() & 1)) return;
    if (rows_.tune & 2) {
#if __CUDA_ARCH__ >= 900
      if (lane() < kTokens)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(t.codes), "r"(rows_.bytes));
#endif
      return;
    }
    const uint32_t end = rows_.bytes + uintptr_t(t.codes) % 128;
    JAXKV_NO_UNROLL
    for (uint32_t at = lane() / kTokens * 128; at < end; at += kWarp / kTokens * 128) {
      prefetch_to_l2(t.codes + min(at, rows_.bytes - 1));
    }
  }

  __device__ __forceinline__ void note_live(KeyInfo<C>& info, const Tokens& t) const {
    if (lane() == 0) reinterpret_cast<Word<kTokens / 8>*>(info.live)[warp_] = t.live;
  }

  // Starts copying those of these panels that are not codes. Past the row's end they are zeros.
  template <uint32_t First, uint32_t End, class Tile>
  __device__ __forceinline__ void copy(Tile& tile, const Tokens& t) const {
    const uint32_t coded = C::kCoded ? rows_.coded_panels : 0, lane = lane_here();
    if (coded >= End) return;
    JAXKV_UNROLL
    for (uint32_t first = 0; first < kTokens; first += 4) {
      const uint32_t token = first + lane / 8;
      const char* source =
          of_token(t.codes, token) + int32_t(rows_.tail - coded * 128 + lane % 8 * 16);
      const uint32_t target = tile.address(warp_ * kTokens + token, lane % 8);
      JAXKV_UNROLL
      for (uint32_t panel = First; panel < End; ++panel) {
        if (panel < coded) continue;
        copy_or_clear<16>(target + panel * Tile::kPanelBytes, source + panel * 128,
                          (t.live >> token & 1) && panel < rows_.panels);
      }
    }
  }

  // Starts reading those of the panels from `First` on that are codes.
  template <uint32_t First, uint32_t Count, uint32_t Room>
  __device__ __forceinline__ void fetch(Codes<Room>& to, const Tokens& t) const {
    const uint32_t lane = lane_here(), skipped = lane % 4 * 16;
    const char *codes[kPasses], *scales[kPasses];
    JAXKV_UNROLL
    for (uint32_t pass = 0; pass < kPasses; ++pass) {
      codes[pass] = of_token(t.codes, 8 * pass + lane / 4);
      scales[pass] = of_token(t.scales, 8 * pass + lane / 4);
    }
    auto each = [&](auto f) {
      JAXKV_UNROLL
      for (uint32_t i = 0; i < Count * kPasses; ++i) {
        const uint32_t panel = i / kPasses, pass = i % kPasses;
        if (First + panel < rows_.coded_panels) f(panel, pass, (First + panel) * kPanel + skipped);
      }
    };
    if (a.key.code == Code::kE2M1) {
      each([&](uint32_t panel, uint32_t pass, uint32_t column) {
        const Word8 half = read_only<Word8>(codes[pass] + column / 2);
        to.words[panel][pass] = {{half.words[0], half.words[1]}};
      });
    } else {
      each([&](uint32_t panel, uint32_t pass, uint32_t column) {
        to.words[panel][pass] = read_only<Word16>(codes[pass] + column);
      });
    }
    auto read_scales = [&](auto type) {
      each([&](uint32_t panel, uint32_t pass, uint32_t column) {
        const auto* row = reinterpret_cast<const decltype(type)*>(scales[pass]);
        to.scales[panel][pass] = __ldg(row + (column >> rows_.group_shift));
      });
    };
    a.key.scale == Scale::kExponent ? read_scales(uint8_t{}) : read_scales(uint32_t{});
  }

  // Writes what `fetch` read. A quarter of a warp covers two rows, and so every bank once.
  template <uint32_t First, uint32_t Count, uint32_t Room, class Tile>
  __device__ __forceinline__ void fill(Tile& tile, const Codes<Room>& from) const {
    const uint32_t lane = lane_here(), shift = a.key.scale == Scale::kExponent ? 23 : 0;
    Word16* targets[2] = {&tile.at(warp_ * kTokens + lane / 4, lane % 4 * 2),
                          &tile.at(warp_ * kTokens + lane / 4, lane % 4 * 2 + 1)};
    visit<4, 8>(a.key.code, [&](auto code) {
      JAXKV_UNROLL
      for (uint32_t i = 0; i < Count * kPasses; ++i) {
        const uint32_t panel = i / kPasses, pass = i % kPasses;
        if (pass == 0 && First + panel >= rows_.coded_panels) break;
        const float scale = from_bits(from.scales[panel][pass] << shift);
        JAXKV_UNROLL
        for (uint32_t half = 0; half < 2; ++half) {
          Chunk<decltype(code), 8> eight;
          memcpy(eight.words, from.words[panel][pass].words + half * code.kBits / 4, sizeof eight);
          targets[half][((First + panel) * Tile::kPanelBytes + pass * 8 * 128) / 16] =
              bit_cast<Word16>(Chunk<BF16, 8>::encode(eight.decode() * scale));
        }
      }
    });
  }

  // Starts copying the first panels of the item's rows. What the query lacks is zeros.
  template <uint32_t Rows, class Tile>
  __device__ __forceinline__ void copy_query(Tile& tile) const {
    JAXKV_NO_UNROLL
    for (uint32_t row = 4 * warp_ + lane_here() / 8; row < Rows; row += 4 * kLoaderWarps) {
      const char* source = a.query + uint64_t{work_.query_row(a, row)} * a.key.width * 2;
      const uint32_t words = row < work_.rows ? 8 * rows_.panels : 0;
      _Pragma("unroll 2") for (uint32_t word = lane_here() % 8; word < Tile::kWidth / 8;
                               word += 8) {
        if (alignment(a.query) == 16) {
          copy_or_clear<16>(tile.address(row, word), source + 16 * word, word < words);
        } else {
          using Eight = Chunk<BF16, 8>;
          tile.at(row, word) =
              bit_cast<Word16>(word < words ? Eight::load(source + 16 * word, 2, false) : Eight{});
        }
      }
    }
  }

 private:
  __device__ uint32_t position(uint32_t step) const {
    return work_.origin + step * C::kKeys + warp_ * kTokens + lane() % kTokens;
  }
  __device__ static const char* of_token(const char* own, uint32_t token) {
    return reinterpret_cast<const char*>(__shfl_sync(kWholeWarp, uintptr_t(own), token));
  }

  const AttentionParams& a;
  const LatentRows& rows_;
  const Work& work_;
  const uint32_t warp_;
};

}  // namespace jaxkv
