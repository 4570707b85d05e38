// Writes a warp's 16 rows from its registers: to the output, or to scratch if more keys follow.
#pragma once

#include "attention/schedule.h"

namespace jaxkv {

// A lane's two rows, from `first_column` on. Its `values` lie as `Softmax` describes.
template <uint32_t TileRows, uint32_t N>
class Epilogue {
 public:
  __device__ __forceinline__ Epilogue(const AttentionParams& a, const Work& work,
                                      uint32_t first_row, uint32_t first_column, float (&values)[N])
      : a(a), work_(work), first_row_(first_row), first_column_(first_column), values_(values) {}

  // `sync` waits for all the warps that have columns of these rows.
  template <class Sync>
  __device__ __forceinline__ void write(const SoftmaxSum (&shares)[2], Sync sync) {
    if (uniform(first_row_ >= work_.rows)) return;
    const bool resumes = uniform(work_.resumes), is_final = uniform(work_.is_final());
    each_row([&](int r) {
      sums_[r] = shares[r];
      for (int d = 1; d < 4; d *= 2)
        sums_[r].total += __shfl_xor_sync(kWholeWarp, sums_[r].total, d);
    });
    if (resumes) add_carry(), sync();
    is_final ? write_output() : write_partial();
  }

 private:
  template <class F>
  __device__ __forceinline__ static void each_row(F f) {
    f(0), f(1);
  }
  __device__ uint32_t row(int r) const { return first_row_ + lane() / 4 + 8 * r; }
  __device__ bool has_row(int r) const { return row(r) < work_.rows; }
  __device__ uint32_t width(int r) const {
    return has_row(r) ? max(a.value.width, first_column_) - first_column_ : 0;
  }
  // Whether this lane writes what a row has only once.
  __device__ bool leads(int r) const { return has_row(r) && first_column_ == 0 && lane() % 4 == 0; }
  __device__ float& at(int r, uint32_t column, int i) { return values_[column / 2 + 2 * r + i]; }

  // Calls `f` with each pair of a row of scratch, and the two values that belong there.
  template <class F>
  __device__ __forceinline__ void each_pair(int r, float* scratch, F f) {
    const uint32_t columns = width(r);
    JAXKV_UNROLL
    for (uint32_t column = 0; column < 2 * N; column += 8) {
      auto* pair = reinterpret_cast<float2*>(scratch + first_column_ + column) + lane() % 4;
      f(column < columns, *pair, at(r, column, 0), at(r, column, 1));
    }
  }

  __device__ __forceinline__ void add_carry() {
    each_row([&](int r) {
      float* carry = work_.carry(a, TileRows, row(r));
      SoftmaxSum earlier =
          has_row(r) ? *reinterpret_cast<SoftmaxSum*>(carry + a.value.width) : SoftmaxSum{};
      const Blend blend = earlier.merge(sums_[r]);
      sums_[r] = earlier;
      each_pair(r, carry, [&](bool exists, const float2& pair, float& x, float& y) {
        const float2 carried = exists ? pair : float2{};
        x = blend(carried.x, x), y = blend(carried.y, y);
      });
    });
  }

  __device__ __forceinline__ void write_partial() {
    each_row([&](int r) {
      float* partial = work_.partial(a, TileRows, row(r));
      each_pair(r, partial, [](bool exists, float2& pair, float x, float y) {
        if (exists) pair = {x, y};
      });
      if (leads(r)) work_.store_tail(a, partial, row(r), sums_[r]);
    });
  }

  // Both rows go through each stage together, as every branch costs a wait.
  __device__ __forceinline__ void write_output() {
    const uint32_t indices[2] = {work_.query_row(a, row(0)), work_.query_row(a, row(1))};
    const uint32_t widths[2] = {width(0), width(1)};
    float sinks[2] = {-INFINITY, -INFINITY};
    if (a.sinks || a.lse) {
      each_row([&](int r) {
        sinks[r] = a.sink(indices[r], work_.exists(a, row(r)));
        if (a.lse && leads(r)) a.lse[indices[r]] = sums_[r].lse(sinks[r]);
      });
    }
    const float normalizers[2] = {sums_[0].normalizer(sinks[0]), sums_[1].normalizer(sinks[1])};
    uint32_t pairs[N / 2];  // of the two rows in turn
    auto encode = [&](auto type) {
      JAXKV_UNROLL
      for (uint32_t i = 0; i < N / 2; ++i) {
        pairs[i] = type.encode(normalize(values_[2 * i], normalizers[i % 2]),
                               normalize(values_[2 * i + 1], normalizers[i % 2]));
      }
    };
    a.type == Code::kF16 ? encode(F16{}) : encode(BF16{});

    // Neighbouring lanes trade pairs, so that each writes 8 bytes and four a whole sector.
    const uint32_t odd = lane() % 2, first = 8 * odd + lane() % 4 / 2 * 4;
    Word8 fours[N / 4];
    JAXKV_UNROLL
    for (uint32_t i = 0; i < N / 4; ++i) {
      const uint32_t low = pairs[i / 2 * 4 + i % 2], high = pairs[i / 2 * 4 + i % 2 + 2];
      const uint32_t traded = __shfl_xor_sync(kWholeWarp, odd ? low : high, 1);
      fours[i] = {{odd ? traded : low, odd ? high : traded}};
    }
    auto store = [&](auto word) {
      JAXKV_UNROLL
      for (uint32_t i = 0; i < N / 4; ++i) {
        const uint32_t column = first + i / 2 * 16;
        char* address = a.output +
                        (uint64_t{indices[i % 2]} * a.value.width + first_column_ + first) * 2 +
                        i / 2 * 32;
        if (column < widths[i % 2]) word(address, fours[i]);
      }
    };
    if (alignment(a.output) >= 8)
      return store([](char* to, Word8 four) { jaxkv::write(to, four); });
    store([](char* to, Word8 four) {
      JAXKV_UNROLL
      for (int i = 0; i < 4; ++i)
        jaxkv::write<uint16_t>(to + 2 * i, four.words[i / 2] >> i % 2 * 16);
    });
  }

  const AttentionParams& a;
  const Work& work_;
  const uint32_t first_row_, first_column_;
  float (&values_)[N];
  SoftmaxSum sums_[2];
};

// For whole rows, from `first_row` on of a tile of `TileRows`.
template <uint32_t TileRows, uint32_t N>
__device__ __forceinline__ void write_rows(const AttentionParams& a, const Work& work,
                                           uint32_t first_row, const SoftmaxSum (&sums)[2],
                                           float (&values)[N]) {
  Epilogue<TileRows, N>(a, work, first_row, 0, values).write(sums, [] { __syncwarp(); });
}

}  // namespace jaxkv
