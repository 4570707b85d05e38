// The warpgroup that draws items, and keeps their queries, keys and values coming.
//
// A warp asks the copy engine for its tokens if they are runs of 16 within pages, and all wanted.
// Otherwise, as at a sequence's end or with small pages, its lanes copy them.
#pragma once

#include "attention/prefill/loader.h"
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
    // Each round draws an item between the first and the last steps of the item before it.
    for (uint32_t step = 0, steps = 0;; ++item_) {
      if (warp_ == 0) draw();
      JAXKV_NO_UNROLL
      for (uint32_t drawn = 0; drawn < 2; ++drawn) {
        if (drawn) {
          sync_named(kProducerBarrier, kWarpgroup);
          if (uniform(shared_.work[item_ % 4].rows) == 0) return finish();
          step = 0, steps = uniform(shared_.work[item_ % 4].steps);
        }
        const uint32_t end = drawn ? steps - min(kLead, steps - 1) : steps;
        if (step < end) send_steps(item_ - !drawn, step, end);
        step = end;
      }
    }
  }

 private:
  static constexpr uint32_t kTokens = Loader<C>::kTokens, kBoxes = kTokens / PageMaps::kRows;
  // The next item is drawn this many steps before the end, so that its query is not late.
  static constexpr uint32_t kLead = 3;

  // Where the warp's tokens of one step lie.
  struct Tokens {
    uint32_t slot, live;
    bool boxed;
    uint32_t blocks[kBoxes], offsets[kBoxes];
    uint32_t head, layer;
    bool read_once;
  };

  __device__ __forceinline__ void draw() {
    Work& next = shared_.work[item_ % 4];
    WorkQueue<C::kRows, C::kKeys>::next(a, item_ ? &shared_.work[(item_ - 1) % 4] : nullptr, next);
    __syncwarp();
    if (next.rows > 0) prefetch_table(next, 0);
  }

  // An item without rows ends the consumers.
  __device__ __forceinline__ void finish() {
    shared_.query_ring.acquire({item_ % 2});
    shared_.query_ring.commit({});
    if constexpr (C::kQuantized) {
      shared_.staging_ring.acquire(at_);
      if (threadIdx.x == 0) shared_.staging[at_.stage()].done = true;
      shared_.staging_ring.commit(at_);
    }
    await_all_copies();
  }

  // For 32 steps. Memory that is busy with decodes takes longer than a step to answer.
  __device__ __forceinline__ void prefetch_table(const Work& work, uint32_t step) const {
    const uint32_t position = work.origin + (step + lane_here()) * C::kKeys;
    if (position < work.end) prefetch_to_l1(a.entry_at(work.sequence.index, position));
  }

  __device__ __forceinline__ void send_query(const Loader<C>& loader, uint32_t item) {
    const Cursor<1> at{item % 2};
    shared_.query_ring.acquire(at);
    loader.request_query(shared_.query);
    if (alignment(a.query) < 16) fence_for_wgmma();
    shared_.query_ring.commit(at);
  }

  __device__ __forceinline__ void send_steps(uint32_t item, uint32_t step, uint32_t end) {
    const Work& w = shared_.work[item % 4];
    const Loader<C> loader(a, pages_, w, warp_);
    uint32_t block = loader.look_up(step);
    const bool aligned = uniform(maps_.usable && w.origin % PageMaps::kRows == 0);
    Tokens t;
    t.head = uniform(w.head), t.layer = uniform(w.sequence.layer);
    // A narrow item is the only reader of its keys, so L2 should keep other data instead.
    t.read_once = uniform(w.first_row == 0 && w.rows <= 64);
    if (C::kQueryInRegisters && step == 0) send_query(loader, item);

    JAXKV_NO_UNROLL
    for (; step < end; ++step) {
      t.slot = loader.locate(step, block);
      t.live = __ballot_sync(kWholeWarp, t.slot != kNoSlot);
      t.boxed = aligned && t.live == ~0u;
      JAXKV_UNROLL
      for (uint32_t i = 0; i < kBoxes; ++i) {
        t.blocks[i] = __shfl_sync(kWholeWarp, block, i * PageMaps::kRows);
        t.offsets[i] =
            __shfl_sync(kWholeWarp, loader.position(step) % a.block_size, i * PageMaps::kRows);
      }
      send<false>(loader, t);
      block = loader.look_up(step + 1);
      send<true>(loader, t);
      // A query that stays in shared memory holds its buffer until its item's last keys.
      if (!C::kQueryInRegisters && step == 0) send_query(loader, item);
      if (step % 16 == 15 && warp_ == 1) prefetch_table(w, step + 8);
    }
  }

  template <bool IsValue>
  __device__ __forceinline__ void send(const Loader<C>& loader, const Tokens& t) {
    const uint32_t stage = at_.stage();
    if constexpr (C::kQuantized) {
      Staging<C>& staging = shared_.staging[stage];
      shared_.staging_ring.acquire(at_);
      loader.template request_scales<IsValue>(staging, t.slot);
      if (!IsValue) loader.note_live(staging.live, t.live);
      request<IsValue>(loader, t, staging, shared_.staging_ring.full[stage]);
      at_.advance();
    } else {
      auto& ring = IsValue ? shared_.value_ring : shared_.key_ring;
      ring.acquire(at_);
      if (!IsValue) loader.note_live(shared_.info[stage].live, t.live);
      request<IsValue>(loader, t, either<IsValue>(shared_.keys, shared_.values)[stage],
                       ring.full[stage]);
      if (IsValue) at_.advance();
    }
  }

  // Starts the copy of the warp's tokens, and arrives at the barrier that then waits for it.
  template <bool IsValue, class Tile>
  __device__ __forceinline__ void request(const Loader<C>& loader, const Tokens& t, Tile& tile,
                                          Barrier& barrier) const {
    if (__builtin_expect(!t.boxed, 0)) {
      loader.template request<IsValue>(tile, t.slot);
    } else if (elect_one()) {
      request_boxes<IsValue>(loader, t, tile, barrier);
    }
    barrier.arrive_with_copies();
  }

  template <bool IsValue, class Tile>
  __device__ __forceinline__ void request_boxes(const Loader<C>& loader, const Tokens& t,
                                                Tile& tile, Barrier& barrier) const {
    constexpr uint32_t kWidth = C::template kWidthOf<IsValue>;
    const uint32_t row_bytes = C::kQuantized ? kWidth >> a.has_nibbles() : 2 * kWidth;
    barrier.include_bytes(kTokens * row_bytes);
    JAXKV_UNROLL
    for (uint32_t box = 0; box < kBoxes; ++box) {
      const uint32_t row = loader.first_token() + box * PageMaps::kRows;
      auto copy = [&](void* target, uint32_t column) {
        copy_box(target, IsValue ? maps_.value : maps_.key, barrier, t.read_once,
                 {column, t.offsets[box], t.blocks[box], t.head, t.layer});
      };
      if constexpr (C::kQuantized) {
        copy(tile.codes + row * row_bytes, 0);
      } else {
        JAXKV_UNROLL
        for (uint32_t i = 0; i < kWidth / 64; ++i) {
          copy(tile.bytes + i * tile.kPanelBytes + row * 128, 64 * i);
        }
      }
    }
  }

  const AttentionParams& a;
  const KvPages& pages_;
  const PageMaps& maps_;
  SharedStorage<C>& shared_;
  const uint32_t warp_;
  uint32_t item_ = 0;
  Cursor<C::kQuantized ? C::kStaged : C::kStages> at_;
};

}  // namespace jaxkv
