// Brings latent rows into shared memory as 16-bit values, where they serve as both K and V.
//
// Each warp has eight of a tile's tokens, and each token four lanes. Plain rows are copied with
// `cp.async`. Rows of codes are fetched into registers before their tile is free, and become the
// bfloat16 values that `load` would give.
#pragma once

#include "attention/latent/rows.h"
#include "attention/schedule.h"
#include "attention/tile.h"

namespace jaxkv {

// What is read in place of a token that is not wanted, and of a scale that the format lacks. No row
// of codes, with its scales and its bfloat16 panel, is as long as the widest plain row.
__device__ const Word16 kZeroRow[kMostPanels * kPanel * 2 / 16] = {};
__device__ const float kNoScale = 1;

// For one item.
template <class C>
class Gather {
 public:
  struct Token {
    const char *codes, *scales;
    uint32_t live;  // a bit for each of the warp's tokens that is read
  };

  // 16 values of each panel, and a word of the row's scales, or for FP4 three. A bfloat16 panel
  // takes the last two.
  struct Codes {
    Word16 words[C::kPanels + 1];
    uint32_t scales[3];
  };

  __device__ __forceinline__ Gather(const AttentionParams& a, const LatentRows& rows,
                                    const Work& work, uint32_t warp)
      : a(a), rows_(rows), work_(work), warp_(warp) {}

  // The table's entry for this lane's token. Read it a step before `locate` needs it.
  __device__ __forceinline__ uint32_t look_up(uint32_t step) const {
    const uint32_t at = position(step);
    const bool wanted = at - work_.begin < work_.end - work_.begin;
    return wanted ? __ldg(a.entry_at(work_.sequence.index, at)) : ~0u;
  }

  __device__ __forceinline__ Token locate(uint32_t step, uint32_t entry) const {
    const bool live = entry < a.num_blocks;
    const uint32_t divided = a.lengths ? position(step) : entry, quotient = divided / a.page_size;
    const uint32_t block = a.lengths ? entry : quotient;
    const uint32_t token = divided - quotient * a.page_size.value;
    auto place = [&](const char* start, const Pages& pages) {
      const uint32_t units = block * pages.block_step + token * pages.token_step;
      return live ? start + uint64_t{units} * pages.unit : reinterpret_cast<const char*>(kZeroRow);
    };
    const char* no_scale = reinterpret_cast<const char*>(&kNoScale);
    return {place(work_.codes[0], rows_.codes),
            place(a.key.scale == Scale::kNone ? no_scale : work_.scales[0], rows_.scales),
            __reduce_add_sync(kWholeWarp, uint32_t{live && lane() % 4 == 0} << lane() / 4)};
  }

  __device__ __forceinline__ void note_live(KeyInfo<C>& info, uint32_t live) const {
    if (lane() == 0) reinterpret_cast<uint8_t*>(info.live)[warp_] = live;
  }

  // Starts copying these panels of plain rows. Past the row's end they are zeros.
  template <uint32_t First, uint32_t End, class Tile>
  __device__ __forceinline__ void copy(Tile& tile, const Token& t) const {
    auto each_word = [&](auto copy) {
      JAXKV_UNROLL
      for (uint32_t first = 0; first < 8; first += 4) {
        const uint32_t token = first + lane() / 8, word = lane() % 8;
        const uintptr_t row = __shfl_sync(kWholeWarp, uintptr_t(t.codes), 4 * token);
        const uint32_t target = tile.address(8 * warp_ + token, word);
        JAXKV_UNROLL
        for (uint32_t panel = First; panel < End; ++panel) {
          copy(target + panel * Tile::kPanelBytes,
               reinterpret_cast<const char*>(row) + 16 * word + 128 * panel,
               (t.live >> token & 1) && (panel < C::kLeastPanels || panel < rows_.panels));
        }
      }
    };
    if (rows_.read_once) {
      each_word([](auto... arguments) { stream_or_clear(arguments...); });
    } else {
      each_word([](auto... arguments) { copy_or_clear<16>(arguments...); });
    }
  }

  // Of a row of codes.
  __device__ __forceinline__ void prefetch(const Token& t) const {
    JAXKV_UNROLL
    for (uint32_t first = 0; first < 8; first += 4) {
      prefetch_to_l2(t.codes + min((first + lane() % 4) * 128, rows_.last_byte));
    }
  }

  // Starts reading rows of codes.
  template <class T>
  __device__ __forceinline__ void fetch(Codes& to, const Token& t) const {
    constexpr uint32_t kBytes = 2 * T::kBits;
    const uint32_t run = lane_here() % 4;
    const auto* scales = reinterpret_cast<const uint32_t*>(t.scales);
    JAXKV_UNROLL
    for (uint32_t i = 0; i < (T::kBits == 4 ? 3 : 1); ++i) {
      to.scales[i] = __ldg(scales + min(run + 4 * i, rows_.last_scale_word));
    }
    const char* codes = t.codes + run * kBytes;
    JAXKV_UNROLL
    for (uint32_t panel = 0; panel < C::kPanels; ++panel) {
      if (!is_coded(panel)) break;
      const auto word = read_only<Word<kBytes>>(codes + panel * 4 * kBytes);
      memcpy(&to.words[panel], &word, kBytes);
    }
    if (has_tail()) {
      const char* tail = t.codes + rows_.tail + 32 * run;
      to.words[C::kPanels - 1] = read_only<Word16>(tail);
      to.words[C::kPanels] = read_only<Word16>(tail + 16);
    }
  }

  // Writes what `fetch` read. A quarter of a warp covers two rows, and so every bank once.
  template <class T, uint32_t First, uint32_t End, class Tile>
  __device__ __forceinline__ void fill(Tile& tile, const Codes& from) const {
    constexpr uint32_t kPanelWords = Tile::kPanelBytes / 16;
    const uint32_t lane = lane_here(), row = 8 * warp_ + lane / 4, run = lane % 4;
    Word16* targets[2] = {&tile.at(row, 2 * run), &tile.at(row, 2 * run + 1)};
    const uint32_t run_shift = rows_.run_shifts >> 8 * run & 0xFF;
    JAXKV_UNROLL
    for (uint32_t panel = First; panel < End; ++panel) {
      if (!is_coded(panel)) break;
      const auto [word, permutation] = rows_.panel_scales[panel];
      const uint32_t own =
          T::kBits == 8 || word < 4 ? from.scales[0] : from.scales[greatest(panel / 4, 1u)];
      const uint32_t bits =
          __byte_perm(__shfl_sync(kWholeWarp, own, word, 4) >> run_shift, 0, permutation);
      const bool is_e4m3 = T::kBits == 4 && a.key.scale == Scale::kE4M3;
      const float scale = is_e4m3 ? E4M3::decode(bits).a : from_bits(bits << rows_.scale_shift);
      JAXKV_UNROLL
      for (uint32_t half = 0; half < 2; ++half) {
        const Word16 halves = widen_eight<T>(from.words[panel].words + half * T::kBits / 4);
        const Floats<8> x = bit_cast<Chunk<F16, 8>>(halves).decode() * scale;
        targets[half][panel * kPanelWords] = bit_cast<Word16>(Chunk<BF16, 8>::encode(x));
      }
    }
    if (End == C::kPanels && has_tail()) {
      targets[0][rows_.coded_panels * kPanelWords] = from.words[End - 1];
      targets[1][rows_.coded_panels * kPanelWords] = from.words[End];
    }
  }

  // Starts copying the first panels of the item's rows. What the query lacks is zeros.
  template <uint32_t Panels, class Tile>
  __device__ __forceinline__ void copy_query(Tile& tile) const {
    const uint32_t word = lane() % 8;
    JAXKV_NO_UNROLL
    for (uint32_t row = 4 * warp_ + lane() / 8; row < C::kRows; row += 4 * C::kLoaders) {
      const char* source =
          a.query + uint64_t{work_.query_row(a, row)} * a.key.width * 2 + 16 * word;
      const uint32_t panels = row < work_.rows ? rows_.panels : 0, target = tile.address(row, word);
      if (alignment(a.query) == 16) {
        JAXKV_UNROLL
        for (uint32_t i = 0; i < Panels; ++i) {
          copy_or_clear<16>(target + i * Tile::kPanelBytes, source + 128 * i, i < panels);
        }
        continue;
      }
      JAXKV_NO_UNROLL
      for (uint32_t i = 0; i < Panels; ++i) {
        using Eight = Chunk<BF16, 8>;
        tile.at(row, 8 * i + word) =
            bit_cast<Word16>(i < panels ? Eight::load(source + 128 * i, 2, false) : Eight{});
      }
    }
  }

 private:
  __device__ bool is_coded(uint32_t panel) const {
    return panel + 1 < C::kLeastPanels || panel < rows_.coded_panels;
  }
  __device__ bool has_tail() const { return rows_.coded_panels < rows_.panels; }

  __device__ uint32_t position(uint32_t step) const {
    return work_.origin + step * C::kKeys + 8 * warp_ + lane() / 4;
  }

  const AttentionParams& a;
  const LatentRows& rows_;
  const Work& work_;
  const uint32_t warp_;
};

}  // namespace jaxkv
