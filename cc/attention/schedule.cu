// Writes the schedule that schedule.h describes. It is one thread block, whose threads take the
// sequences in turn. Its choice of splits depends on the operands alone, so equal calls give equal
// bytes.
#include "attention/schedule.h"

namespace jaxkv {
namespace {

using Count = unsigned long long;

constexpr uint32_t kThreads = 256;
constexpr uint32_t kBuckets = 2 * kWarp;  // for each queue, by the logarithm of an item's keys
constexpr uint32_t kMostSplits = 128;
constexpr uint32_t kSectionBytes = 16 << 20;
// A step of the decode kernel, as a share of a narrow step's time.
constexpr float kDecodeCost = 0.6f;

// The size of a sequence's work. A step is one tile of keys for one item.
struct Load {
  bool narrow;
  uint32_t rows, tiles;  // of one head
  uint32_t steps;        // of its longest item
  uint32_t cost;         // of its average item, in narrow steps

  __device__ Load(const AttentionParams& a, Tiling t, const Sequence& s, uint32_t begin)
      : rows(s.tokens * a.group.value), tiles((rows + t.rows - 1) / t.rows) {
    const uint32_t longest = min(s.end - begin, s.window + t.rows / a.group);
    const uint32_t shortest = min(uint32_t(max(s.prefix, 0)), longest);
    narrow = rows <= t.rows / 2 && !a.latent;  // A latent row is too long to split freely.
    steps = (longest + t.keys - 1) / t.keys;
    cost = (narrow ? steps : steps + shortest / t.keys) + 1;
  }

  // `rounds` is how many such items each thread block would run, if the whole batch were like them.
  __device__ uint32_t splits(float rounds) const {
    const uint32_t most = min(max(steps / 2, 1u), kMostSplits);
    auto for_rounds = [&](float wanted) { return uint32_t(fminf(wanted / rounds, most)); };
    // A narrow split costs little, and small items keep memory busy to the end.
    if (narrow) {
      return max(max(for_rounds(1), 1u), min(for_rounds(8), steps / 8));
    }
    // A wide split writes a whole tile to scratch, which costs about three steps.
    uint32_t best = 1;
    float least_time = ceilf(rounds) * steps;
    for (int wanted = 1; wanted <= 4; ++wanted) {
      const uint32_t count = for_rounds(wanted);
      if (count < 2) continue;
      const float time = wanted * ((steps + count - 1) / count + 3.f);
      if (time < least_time) best = count, least_time = time;
    }
    return best;
  }
};

__device__ void add_across_warp(Count* sum, Count value) {
  for (int d = kWarp / 2; d > 0; d /= 2) value += __shfl_xor_sync(kWholeWarp, value, d);
  if (lane() == 0 && value) atomicAdd(sum, value);
}

// How many heads to interleave: as many as fit in L2, if that leaves enough items to balance.
__device__ uint32_t section_of(const AttentionParams& a, Tiling t, const Load& load) {
  const Count head_bytes =
      Count{load.steps} * t.keys * (a.key.width + a.value.width) * bits_of(a.key.code) / 8;
  uint32_t heads = a.heads();
  while (heads % 2 == 0 && heads * head_bytes > kSectionBytes &&
         heads / 2 * load.tiles >= 2 * t.blocks) {
    heads /= 2;
  }
  return heads;
}

// How many of `blocks` take items of that cost, while the others take the rest. It is rounded up to
// where they finish in whole rounds.
__device__ uint32_t blocks_for(uint32_t items, float cost, float rest, uint32_t blocks) {
  if (items == 0) return 0;
  const uint32_t rounds = fminf(items * (cost + rest) / (cost * blocks), items);
  return rest == 0 || rounds == 0 ? blocks : min((items + rounds - 1) / rounds, blocks);
}

struct Totals {
  Count costs[3];  // wide, narrow, and the decode kernel's
  Count partial_rows;
  Count buckets[kBuckets];  // sequences above items, so that one atomic gives a place in both
};

__global__ void __launch_bounds__(kThreads)
    schedule_kernel(const __grid_constant__ AttentionParams a, Tiling t) {
  __shared__ Totals totals;
  let_next_kernel_start();
  const Schedule schedule(a);
  // A thread's first sequence stays in registers, which is all of them in most batches.
  ScheduleDraft own;
  auto each = [&](uint32_t batch, auto f) {
    for (uint32_t b = threadIdx.x; b < batch; b += kThreads) {
      ScheduleDraft draft = b < kThreads ? own : schedule.drafts[b];
      f(b, draft);
      if (b < kThreads) own = draft;
      if (b >= kThreads) schedule.drafts[b] = draft;
    }
  };

  if (threadIdx.x < 3) totals.costs[threadIdx.x] = 0;
  bool in_order = true;
  Count costs[3] = {};
  for (uint32_t b = threadIdx.x; b < a.batch; b += kThreads) {
    const Sequence s = a.sequence(b);
    if (!(in_order &= a.in_order(b))) break;
    const ScheduleDraft draft{{s, first_visible(a, s)}};
    const Load load(a, t, s, draft.entry.begin);
    const Count cost = Count{load.cost} * load.tiles * a.heads();
    const uint32_t kind = a.is_decode(s.tokens) ? 2 : load.narrow;
    JAXKV_UNROLL
    for (uint32_t i = 0; i < 3; ++i) costs[i] += kind == i ? cost : 0;
    if (b < kThreads) own = draft;
    if (b >= kThreads) schedule.drafts[b] = draft;
  }
  const uint32_t batch = __syncthreads_and(in_order) ? a.batch : 0;
  JAXKV_UNROLL
  for (uint32_t i = 0; i < 3; ++i) add_across_warp(&totals.costs[i], costs[i]);

  // If the splits do not fit in scratch, try again as for half as many thread blocks.
  for (float blocks = t.blocks;; blocks /= 2) {
    if (threadIdx.x < kBuckets) totals.buckets[threadIdx.x] = 0;
    if (threadIdx.x == 0) totals.partial_rows = 0;
    __syncthreads();
    const float share =
        (totals.costs[0] + totals.costs[1] + t.beside_decodes * totals.costs[2]) / blocks;
    each(batch, [&](uint32_t, ScheduleDraft& draft) {
      ScheduleEntry& e = draft.entry;
      if (e.sequence.tokens <= a.decode_tokens) return;
      const Load load(a, t, e.sequence, e.begin);
      e.splits = load.splits(share / load.cost);
      if (a.batch_invariant && e.splits > 1) {
        e.splits = (e.sequence.end - 1) / kSegment - e.begin / kSegment + 1;
        if (e.splits > UINT16_MAX) e.splits = 1;
      }
      if (e.splits > 1) {
        e.first_partial = atomicAdd(&totals.partial_rows, Count{load.rows} * a.heads() * e.splits);
      }
      e.section = section_of(a, t, load);
      draft.bucket = load.narrow * kWarp + __clz(load.steps / e.splits | 1);
      const uint32_t items = load.tiles * a.heads() * e.splits;
      const Count place = atomicAdd(&totals.buckets[draft.bucket], Count{1} << 32 | items);
      draft.rank = place >> 32, draft.first_item = place;
    });
    __syncthreads();
    if (totals.partial_rows <= a.partial_rows) break;
    __syncthreads();
  }

  if (threadIdx.x < kWarp) {
    Count before = 0;
    uint32_t ends[2];
    JAXKV_UNROLL
    for (uint32_t queue = 0; queue < 2; ++queue) {
      Count& bucket = totals.buckets[queue * kWarp + lane()];
      const Count through = before + inclusive_sum(bucket);
      bucket = through - bucket;
      ends[queue] = before = __shfl_sync(kWholeWarp, through, kWarp - 1);
    }
    const float wide = totals.costs[0], narrow = totals.costs[1];
    const float decodes = t.beside_decodes * kDecodeCost * totals.costs[2];
    const uint32_t blocks = blocks_for(ends[1], wide + narrow, decodes, t.blocks);
    if (lane() == 0) {
      *schedule.header = {{0, ends[0]},
                          {ends[0], ends[1]},
                          uint32_t(before >> 32),
                          blocks_for(ends[0], wide, narrow, blocks),
                          blocks,
                          batch > 0 && totals.costs[2] > 0,
                          uint32_t(totals.partial_rows),
                          a.start_of(batch) * (batch > 0) * a.query_heads()};
    }
  }
  __syncthreads();
  each(batch, [&](uint32_t, const ScheduleDraft& draft) {
    if (draft.entry.sequence.tokens <= a.decode_tokens) return;
    const Count start = totals.buckets[draft.bucket];
    const uint32_t at = (start >> 32) + draft.rank;
    schedule.entries[at] = draft.entry;
    schedule.first_items[at] = uint32_t(start) + draft.first_item;
  });
}

}  // namespace

void launch_schedule(const AttentionParams& a, Tiling tiling, Stream stream) {
  launch(schedule_kernel, {1, kThreads}, stream, a, tiling);
}

}  // namespace jaxkv
