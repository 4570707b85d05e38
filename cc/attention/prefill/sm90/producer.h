// The warps that draw items, and keep their queries, keys and values coming.
//
// A warp asks the copy engine for its tokens if they are whole runs of 8 or more that are all
// wanted. Otherwise, as at a sequence's end or with small pages, its lanes copy them.
#pragma once

#include "attention/prefill/sm90/page_maps.h"
#include "attention/prefill/sm90/pipeline.h"

namespace jaxkv {

template <class C>
class Producer {
 public:
  __device__ Producer(const AttentionParams& a, const KvPages& pages, const PageMaps& maps,
                      SharedStorage<C>& shared)
      : a(a), pages_(pages), maps_(maps), shared_(shared), warp_(uniform(threadIdx.x / kWarp)) {}

  __device__ __forceinline__ void run() {
    for (draw(nullptr, shared_.work[0]);; ++item_) {
      sync_named(kProducerBarrier, C::kLoaderWarps * kWarp);
      if (uniform(work().rows) == 0) break;
      if constexpr (C::kQuantized) {
        send_widened();
      } else {
        send_copied();
      }
    }
    send_query();
    await_all_copies();
  }

 private:
  static constexpr uint32_t kTokens = Loader<C>::kTokens;
  // The next item is drawn this many steps before the end, so that its query is not late.
  static constexpr int32_t kLead = TUNE(LEAD, 4);

  __device__ const Work& work() const { return shared_.work[item_ % 4]; }
  __device__ Loader<C> loader() const { return {a, pages_, work(), warp_}; }

  __device__ __forceinline__ void draw(const Work* last, Work& next) {
    if (warp_ > 0) return;
    WorkQueue<C::kRows, C::kKeys>::next(a, last, next);
    __syncwarp();
    prefetch_table(next, 0);
  }

  // For 32 steps. Memory that is busy with decodes takes longer than a step to answer.
  __device__ __forceinline__ void prefetch_table(const Work& work, uint32_t step) const {
    const uint32_t position = work.origin + (step + lane()) * C::kKeys;
    if (work.rows == 0 || position >= work.end || !TUNE(TABLE, 1)) return;
    prefetch_to_l1(a.entry_at(work.sequence.index, position));
  }

  __device__ __forceinline__ void look_ahead(int32_t step, int32_t steps) {
    if (step % 16 == 15 && warp_ == 1) prefetch_table(work(), step + 8);
    if (step == max(steps - kLead, 0)) draw(&work(), shared_.work[(item_ + 1) % 4]);
  }

  __device__ __forceinline__ void send_query() {
    const Cursor<1> at{item_ % 2};
    shared_.query_ring.acquire(at);
    loader().request_query(shared_.query);
    if (alignment(a.query) < 16) fence_for_wgmma();
    shared_.query_ring.full[0].include_copies();
    shared_.query_ring.commit(at);
  }

  // Starts the copy of the warp's tokens, for which the barrier's present phase will wait.
  template <bool IsValue, class Tile>
  __device__ __forceinline__ void request(Tile& tile, Barrier& barrier, uint32_t slot) const {
    constexpr uint32_t kWidth = IsValue ? C::kValueWidth : C::kKeyWidth;
    const Work& w = work();
    const uint32_t rows = maps_.rows;
    if (!rows || __any_sync(kWholeWarp, (slot == kNoSlot) | (w.origin & (rows - 1)))) {
      loader().template request<IsValue>(tile, slot);
      return barrier.include_copies();
    }
    // A narrow item is the only reader of its keys, so L2 should keep other data instead.
    const bool once = TUNE(EVICT, 1) && uniform(w.first_row == 0 && w.rows <= 64);
    const uint32_t head = uniform(w.head), layer = uniform(w.sequence.layer);
    if (elect_one()) barrier.expect(kTokens * sizeof(Tile) / C::kKeys);
    JAXKV_NO_UNROLL
    for (uint32_t done = 0; done < kTokens; done += rows) {
      const uint32_t first = __shfl_sync(kWholeWarp, slot, done), row = warp_ * kTokens + done;
      const uint32_t block = first / a.block_size, token = first - block * a.block_size.value;
      if (!elect_one()) continue;
      auto copy = [&](void* target, uint32_t column) {
        copy_box(target, IsValue ? maps_.value : maps_.key, barrier, once,
                 {column, token, block, head, layer});
      };
      if constexpr (C::kQuantized) {
        copy(tile.rows[row], 0);
      } else {
        JAXKV_UNROLL
        for (uint32_t i = 0; i < kWidth / 64; ++i) {
          copy(tile.bytes + i * tile.kPanelBytes + row * 128, 64 * i);
        }
      }
    }
  }

  __device__ __forceinline__ void send_copied() {
    uint32_t block = loader().look_up(0);
    if (C::kQueryInRegisters) send_query();
    JAXKV_NO_UNROLL
    for (int32_t step = 0, steps = uniform(work().steps); step < steps; ++step, at_.advance()) {
      const uint32_t slot = loader().locate(step, block), stage = at_.stage();
      shared_.key_ring.acquire(at_);
      request<false>(shared_.keys[stage], shared_.key_ring.full[stage], slot);
      loader().describe(shared_.info[stage], slot, 1);
      shared_.key_ring.commit(at_);
      block = loader().look_up(step + 1);
      // A query that stays in shared memory holds its buffer until its item's last keys.
      if (!C::kQueryInRegisters && step == 0) send_query();
      shared_.value_ring.acquire(at_);
      request<true>(shared_.values[stage], shared_.value_ring.full[stage], slot);
      shared_.value_ring.commit(at_);
      look_ahead(step, steps);
    }
  }

  // Codes are requested `kStaged` steps before they are widened, and scales one step before.
  __device__ __forceinline__ void send_widened() {
    constexpr int32_t kAhead = C::kStaged;
    uint32_t block = loader().look_up(0), slots[kAhead + 1] = {};  // from the present step on
    float key_scale = 1, value_scale = 1;
    JAXKV_NO_UNROLL
    for (int32_t step = -kAhead, steps = uniform(work().steps); step < steps; ++step) {
      const bool more = step + kAhead < steps;
      slots[kAhead] = loader().locate(step + kAhead, block);
      pass<false>(step, more, slots, key_scale);
      block = loader().look_up(step + kAhead + 1);
      if (step == 0) send_query();
      pass<true>(step, more, slots, value_scale);
      JAXKV_UNROLL
      for (int i = 0; i < kAhead; ++i) slots[i] = slots[i + 1];
      if (step < 0) continue;
      at_.advance();
      ++staged_;
      look_ahead(step, steps);
    }
  }

  // Widens one step's K or V, and requests a later step's into the staging area that is then free.
  template <bool IsValue>
  __device__ __forceinline__ void pass(int32_t step, bool more, const uint32_t* slots, float& scale) {
    const uint32_t count = staged_ + min(step, 0), place = count % C::kStaged;
    auto& staging = either<IsValue>(shared_.staging[place].key, shared_.staging[place].value);
    Barrier& arrived = shared_.staged[warp_][place][IsValue];
    if (step >= 0) {
      auto& ring = IsValue ? shared_.value_ring : shared_.key_ring;
      arrived.wait(count / C::kStaged % 2);
      ring.acquire(at_);
      loader().template widen_into<IsValue>(
          either<IsValue>(shared_.keys, shared_.values)[at_.stage()], staging, scale);
      if (!IsValue) loader().describe(shared_.info[at_.stage()], slots[0], scale);
      fence_for_wgmma();
      ring.commit(at_);
    }
    if (step >= -1) scale = loader().template load_scale<IsValue>(slots[1]);
    if (!more) return;
    const uint32_t slot = slots[C::kStaged];
    request<IsValue>(staging, arrived, slot);
    arrived.arrive_as_warp();
    if (TUNE(PREFETCH, 1) && C::kStaged > 1 && a.key.scale != Scale::kNone && slot != kNoSlot) {
      prefetch_to_l2(loader().template scale_address<IsValue>(slot));
    }
  }

  const AttentionParams& a;
  const KvPages& pages_;
  const PageMaps& maps_;
  SharedStorage<C>& shared_;
  const uint32_t warp_;
  uint32_t item_ = 0, staged_ = 0;  // counts of items, and of tiles that were widened
  Cursor<C::kStages> at_;
};

}  // namespace jaxkv
