// A warpgroup that attends with 64 rows of each item.
//
// A step starts the product with one tile's keys and that with the tile before's values, and does
// the softmax of the first while the second runs. Steps go on from one item into the next, and an
// item's results are written in the first step of its successor.
#pragma once

#include "attention/epilogue.h"
#include "attention/prefill/sm90/pipeline.h"
#include "attention/softmax.h"

namespace jaxkv {

template <class C>
class Consumer {
 public:
  __device__ Consumer(const AttentionParams& a, SharedStorage<C>& shared, uint32_t index)
      : a(a), shared_(shared), index_(index) {}

  __device__ __forceinline__ void run() {
    await_item();
    while (rows_ > 0) has_rows() ? run_items() : skip_item();
  }

 private:
  using Rows = Softmax<C>;

  __device__ const Work& work() const { return shared_.work[item_ % 4]; }
  __device__ const Work& last_work() const { return shared_.work[(item_ - 1) % 4]; }
  __device__ uint32_t first_row() const { return 64 * index_ + threadIdx.x / kWarp % 4 * 16; }
  __device__ bool has_rows() const { return rows_ > 64 * index_; }
  __device__ void release_query() { shared_.query_ring.release({}); }

  __device__ __forceinline__ void await_item() {
    shared_.query_ring.await({++item_ % 2});
    rows_ = uniform(work().rows);
    steps_ = uniform(work().steps);
  }

  // Runs items for as long as they have rows for this consumer.
  __device__ __forceinline__ void run_items() {
    start_item();
    start_scores(await_keys());
    weigh<0>(0);
    end_step();
    for (;;) {
      clear_sums();
      JAXKV_NO_UNROLL
      for (uint32_t step = 1; step < steps_; ++step) {
        run_step<false>(step);
      }
      await_item();
      if (!has_rows()) break;
      const SoftmaxSum finished[2] = {softmax_.sums[0], softmax_.sums[1]};
      start_item();
      run_step<true>(0);
      write_rows<C::kRows>(a, last_work(), first_row(), finished, sums_);
    }
    start_sums(await_values());
    finish_sums();
    write_rows<C::kRows>(a, last_work(), first_row(), softmax_.sums, sums_);
  }

  // An idle consumer still follows the rings, so that it never mistakes one lap for another.
  __device__ __forceinline__ void skip_item() {
    release_query();
    for (uint32_t step = 0; step < steps_; ++step, key_.advance()) {
      shared_.key_ring.await(key_);
      shared_.key_ring.release(key_);
      shared_.value_ring.await(key_);
      shared_.value_ring.release(key_);
    }
    await_item();
  }

  // In an item's first step, the sums are still those of the item before.
  template <bool First>
  __device__ __forceinline__ void run_step(uint32_t step) {
    start_scores(await_keys());
    start_sums(await_values());
    weigh<1>(step);
    // Never taken. It keeps ptxas from putting the wait for the sums before the softmax. All warps
    // of a warpgroup must wait at one place, so the rare rescaling cannot serve as this branch.
    if (__builtin_expect(softmax_.has_negative_total(), 0)) await_products<0>(sums_);
    finish_sums();
    if (!First && __builtin_expect(softmax_.changed_units(), 0)) softmax_.rescale(sums_);
    end_step();
  }

  __device__ __forceinline__ void end_step() {
    Rows::pack(scores_, weights_);
    key_.advance();
  }

  __device__ __forceinline__ void start_item() {
    softmax_.start(a, work(), shared_.query, first_row());
    if constexpr (C::kQueryInRegisters) {
      JAXKV_UNROLL
      for (uint32_t i = 0; i < C::kKeyWidth / 16; ++i) {
        load_matrices<false>(query_[i],
                             shared_.query.address(first_row() + lane() % 16, 2 * i + lane() / 16));
      }
      release_query();
    } else if (converts_query<C>(a, work())) {
      fence_for_wgmma();
      sync_named(kQueryBarrier + index_, kWarpgroup);
    }
  }

  __device__ __forceinline__ void clear_sums() {
    JAXKV_UNROLL
    for (uint32_t i = 0; i < C::kValueWidth / 2; ++i) sums_[i] = 0;
  }

  __device__ __forceinline__ Descriptor await_keys() {
    const Descriptor keys(shared_address(&shared_.keys[uniform(key_.stage())]));
    shared_.key_ring.await(key_);
    return keys;
  }

  __device__ __forceinline__ Descriptor await_values() {
    const uint32_t stage = uniform(key_.previous().stage());
    shared_.value_ring.await(key_.previous());
    return Descriptor(shared_address(&shared_.values[stage]), C::kKeys * 128);
  }

  __device__ __forceinline__ void start_scores(Descriptor keys) {
    const Descriptor query(shared_address(&shared_.query) + index_ * 64 * 128);
    begin_products(scores_);
    JAXKV_UNROLL
    for (uint32_t i = 0; i < C::kKeyWidth / 16; ++i) {
      const Descriptor b = keys + (i / 4 * C::kKeys * 128 + i % 4 * 32);
      if constexpr (C::kQueryInRegisters) {
        wgmma<typename C::Key, false>(scores_, query_[i], b, i > 0);
      } else {
        wgmma<typename C::Key>(scores_, query + (i / 4 * C::kRows * 128 + i % 4 * 32), b, i > 0);
      }
    }
    close_products();
  }

  // In parts of 128 columns: ptxas refuses a wider product in a thread block of four warpgroups.
  __device__ __forceinline__ void start_sums(Descriptor values) {
    constexpr uint32_t kPart = least(C::kValueWidth, 128u), kParts = C::kValueWidth / kPart;
    begin_products(sums_);
    JAXKV_UNROLL
    for (uint32_t i = 0; i < C::kKeys / 16 * kParts; ++i) {
      const uint32_t key = i / kParts * 16, column = i % kParts * kPart;
      wgmma<typename C::Value, true>(reinterpret_cast<float (&)[kPart / 2]>(sums_[column / 2]),
                                     weights_ + key / 4,
                                     values + (column / 64 * C::kKeys + key) * 128, true);
    }
    close_products();
  }

  // Waits for the scores, which `Later` batches of products follow.
  template <int Later>
  __device__ __forceinline__ void weigh(uint32_t step) {
    const KeyInfo<C>& info = shared_.info[key_.stage()];
    const uint32_t first_key = work().origin + step * C::kKeys;
    const bool plain = Rows::sees_all(work(), info, first_key) & (a.soft_cap == 0);
    await_products<Later>(scores_);
    if (!C::kQueryInRegisters && step + 1 == steps_) release_query();
    Rows::scale(a, info, scores_);
    if (__builtin_expect(!plain, 0)) {
      softmax_.cap(a, scores_);
      if (a.soft_cap == 0 || !Rows::sees_all(work(), info, first_key)) {
        Rows::mask(a, work(), info, first_row(), first_key, scores_);
      }
    }
    shared_.key_ring.release(key_);
    softmax_.weigh(a, scores_);
  }

  __device__ __forceinline__ void finish_sums() {
    await_products<0>(sums_);
    shared_.value_ring.release(key_.previous());
  }

  const AttentionParams& a;
  SharedStorage<C>& shared_;
  const uint32_t index_;
  uint32_t item_ = ~0u, rows_, steps_;
  Cursor<C::kStages> key_;  // of the keys; the values are one step behind
  Rows softmax_;
  uint32_t query_[C::kQueryInRegisters ? C::kKeyWidth / 16 : 1][4];
  typename Rows::Scores scores_;
  typename Rows::Weights weights_;
  float sums_[C::kValueWidth / 2];
};

}  // namespace jaxkv
