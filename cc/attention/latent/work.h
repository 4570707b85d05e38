// How the latent kernels share a call's work among thread blocks.
#pragma once

#include <algorithm>

#include "attention/even_split.h"
#include "attention/latent/rows.h"
#include "gpu/cluster.h"

namespace jaxkv {

// Rows of `Type`, or of codes that become that type, in tiles of this size. A row has from
// `LeastPanels` to `Panels` panels.
template <class Type, bool Coded, uint32_t Rows, uint32_t Keys, uint32_t LeastPanels,
          uint32_t Panels>
struct LatentShape {
  using Key = Type;
  using Value = Type;
  static constexpr bool kCoded = Coded;
  static constexpr bool kQuantized = false;  // as far as the softmax knows
  static constexpr uint32_t kRows = Rows, kKeys = Keys;
  static constexpr uint32_t kLeastPanels = LeastPanels, kPanels = Panels;
  static constexpr bool kPairs = false;           // whether the kernel can run `Sharing::kInPairs`
  static constexpr uint32_t kLoaders = Keys / 8;  // warps
};

// But for `kScheduled`, the grid is a sequence's tiles of rows by the splits. The tiles thus read
// the same keys at the same time.
enum class Sharing {
  kScheduled,  // prompts, as schedule.h describes
  kEven,       // decodes, as even_split.h does
  kInTurn,     // lists of slots, each of them whole
  kInPairs,    // lists of slots, each of them halved within a cluster of two
};

// In shared memory. One warp draws the items.
template <class C>
class LatentQueue {
 public:
  // The kernel's first call. A flat batch's decodes start as the prompts' thread blocks end.
  __device__ __forceinline__ static void begin(Sharing sharing) {
    sharing == Sharing::kScheduled ? await_schedule() : let_next_kernel_start();
  }

  // `last` is what the call before gave, or null at first. It may be `work` itself.
  __device__ __forceinline__ void next(const AttentionParams& a, Sharing sharing, const Work* last,
                                       Work& work) {
    if (sharing == Sharing::kScheduled) {
      WorkQueue<C::kRows, C::kKeys>::next(a, last, work);
    } else {
      Segment segment;
      const bool found = sharing == Sharing::kEven
                             ? next_even(a, !last, segment)
                             : next_list(a, sharing == Sharing::kInPairs, last, segment);
      __syncwarp();
      if (lane() == 0) found ? describe(a, segment, work) : void(work.rows = 0);
      // What follows waits for this kernel alone, so it must outlast the one before.
      if (!found && blockIdx.x + blockIdx.y == 0) await_previous_kernel();
    }
    __syncwarp();
    if (!a.lengths && uniform(work.rows > 0 && work.steps > kAtOnce)) drop_padding(a, work);
  }

 private:
  static constexpr uint32_t kAtOnce = 4;  // steps that `drop_padding` looks at

  __device__ __forceinline__ bool next_even(const AttentionParams& a, bool first, Segment& s) {
    if (a.starts && !Schedule(a).header->has_decodes) return false;
    auto even = first ? EvenSplit<C::kKeys>(a, blockIdx.y, gridDim.y, 1) : even_;
    const bool found = even.next(a, s);
    __syncwarp();
    if (lane() > 0) return found;
    even_ = even;
    if (found && blockIdx.x == 0 && blockIdx.y == s.splits.first) {
      Schedule(a).split_ranges[s.sequence.index] = s.splits;
    }
    return found;
  }

  __device__ static bool next_list(const AttentionParams& a, bool halved, const Work* last,
                                   Segment& s) {
    const uint32_t b = last ? last->sequence.index + gridDim.y : blockIdx.y >> halved;
    const uint32_t share = (((a.capacity() - 1) / C::kKeys >> halved) + 1) * C::kKeys;
    const uint32_t begin = (blockIdx.y & halved) * share;
    if (b < a.batch) s = {a.sequence(b), begin, begin + share, {}};
    return b < a.batch;
  }

  // The cache has one head, and there is no tree.
  __device__ __forceinline__ static void describe(const AttentionParams& a, const Segment& segment,
                                                  Work& work) {
    const Sequence& s = work.sequence = segment.sequence;
    const uint32_t end = min(segment.end, s.end), begin = min(segment.begin, end);
    const uint32_t length = s.prefix + s.tokens, first_row = blockIdx.x * C::kRows;
    work.origin = work.begin = begin, work.item_end = work.end = end;
    work.steps = max((end - begin + C::kKeys - 1) / C::kKeys, 1u);
    work.common_begin = length - min(s.window, length), work.common_end = max(s.prefix + 1, 0);
    work.rows = min(s.tokens * a.group.value - first_row, C::kRows);
    work.first_row = first_row, work.head = 0, work.resumes = false;
    work.split = blockIdx.y - segment.splits.first;
    work.splits = segment.splits.last - segment.splits.first + 1;
    work.first_partial = partial_index(a, blockIdx.y, work.split == 0) + first_row;
    work.partial_step = 1;
    work.codes[0] = a.key.codes.data + s.layer * a.key.codes.layer_stride;
    work.scales[0] = a.key.scales.data + s.layer * a.key.scales.layer_stride;
  }

  // A list of slots often ends in padding, which then takes no steps.
  __device__ __forceinline__ static void drop_padding(const AttentionParams& a, Work& work) {
    const int32_t* slots = a.entry_at(work.sequence.index, work.origin);
    const uint32_t count = work.end - work.origin;
    if (32 * lane() < count) prefetch_to_l1(slots + 32 * lane());
    uint32_t steps = work.steps, used = 0;
    for (; steps > 1 && !used; steps -= min(steps - 1, kAtOnce)) {
      JAXKV_UNROLL
      for (uint32_t i = 0; i < kAtOnce * C::kKeys; i += kWarp) {
        const uint32_t at = steps * C::kKeys - 1 - i - lane();
        const uint32_t slot = at < count ? __ldg(slots + at) : kNoSlot;
        used = max(used, slot < a.num_blocks ? at / C::kKeys + 1 : 0);
      }
      used = __reduce_max_sync(kWholeWarp, used);
    }
    __syncwarp();
    if (lane() == 0) work.steps = max(used, 1u);
  }

  EvenSplit<C::kKeys> even_;
};

// Lists that are whole or halved need no merge kernel, which is worth an eighth of the GPU.
template <class C>
Sharing share_decodes(const AttentionParams& a, uint32_t splits) {
  auto fills = [&](uint32_t blocks) { return 8 * blocks >= 7 * ceil_div(blocks, splits) * splits; };
  if (a.lengths) return Sharing::kEven;
  if (C::kPairs && 2 * a.batch <= splits && fills(2 * a.batch)) return Sharing::kInPairs;
  return fills(a.batch) ? Sharing::kInTurn : Sharing::kEven;
}

template <class C, class Kernel>
void launch_latent(Kernel kernel, uint32_t threads, size_t shared_bytes, Stream stream,
                   AttentionParams a) {
  LatentRows rows = *LatentRows::of(a);
  const bool has_prompts = a.starts || !a.decode_tokens;
  // A flat batch's decodes are the sequences that fill no more tiles than one token does.
  if (a.starts) a.decode_tokens = least(a.decode_tokens, greatest(C::kRows / a.group.value, 1u));
  if (has_prompts) {
    start_scheduled(kernel, C::kRows, C::kKeys, threads, shared_bytes, stream, a, rows,
                    Sharing::kScheduled);
  }
  if (a.decode_tokens) {
    const uint32_t tiles = ceil_div(rows_per_sequence(a), C::kRows);
    const uint32_t most = least<int64_t>(a.decode_rows / 2 / rows_per_sequence(a),
                                         a.batch * ceil_div(a.capacity(), C::kKeys));
    const uint32_t splits =
        std::clamp(resident_blocks(kernel, threads, shared_bytes) / tiles, 1u, most);
    const Sharing sharing = share_decodes<C>(a, splits);
    const bool pairs = sharing == Sharing::kInPairs;
    AttentionParams decodes = a;
    decodes.partials = a.decode_partials;
    rows.read_once = a.lengths || a.batch < 8 * splits;  // Many lists are a prompt's, and overlap.
    launch_clusters({1, 1u + pairs}, has_prompts && can_start_early(kernel), kernel,
                    {{tiles, pairs ? 2 * a.batch : splits}, threads, shared_bytes}, stream, decodes,
                    rows, sharing);
    if (sharing == Sharing::kEven && splits > 1) launch_merge_splits(a, splits, stream);
  }
  if (has_prompts) launch_merge(a, stream);
}

}  // namespace jaxkv
