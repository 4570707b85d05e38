// Who attends to what, for the prefill, latent and generic kernels.
//
// Only the device knows the lengths. So one small kernel sorts the sequences, longest first, and
// decides how many ways to split their keys. The attention kernel's thread blocks then draw items
// from two queues until both are empty, and a last kernel merges the splits and clears the padding.
//
// An item is one tile of a head's packed rows, on one split of its keys. Narrow items have so few
// rows that memory sets their time, and wide ones are bound by arithmetic. Some thread blocks start
// with each queue, so that the two kinds run side by side. For the same reason, thread blocks that
// are not needed leave at once, and the decode kernel runs a flat batch's decodes in their place.
#pragma once

#include "attention/kernels.h"
#include "attention/mask.h"
#include "attention/partial.h"
#include "gpu/launch.h"

namespace jaxkv {

// With `batch_invariant`, every row is the left-to-right merge of its results over segments of this
// many positions, whether one thread block takes them in turn or several take one each.
constexpr uint32_t kSegment = 2048;

// A kernel's tile of rows by keys, and its grid.
struct Tiling {
  uint32_t rows, keys, blocks;
  bool beside_decodes;  // the decode kernel can start before this one ends
};

struct alignas(16) ScheduleHeader {
  uint32_t next[2], end[2];  // the items of the wide and the narrow queue
  uint32_t entries;
  uint32_t wide_blocks, blocks;  // that start with the wide queue, and that take any work
  bool has_decodes;
  uint32_t partial_rows, first_padding;
};

struct alignas(16) ScheduleEntry {
  Sequence sequence;
  uint32_t begin;  // of the keys that it sees
  uint32_t splits, first_partial;
  uint32_t section;  // heads whose items are interleaved; their keys should fit in L2
};

// What the scheduling kernel keeps for each sequence between its passes.
struct alignas(16) ScheduleDraft {
  ScheduleEntry entry;
  uint32_t bucket, rank, first_item;
};

// The splits of the decode kernel that hold partial results of one sequence.
struct alignas(8) SplitRange {
  uint32_t first, last;
};

struct Schedule {
  ScheduleHeader* header;
  ScheduleEntry* entries;  // sorted
  ScheduleDraft* drafts;
  SplitRange* split_ranges;
  uint32_t* first_items;  // of each entry

  __device__ explicit Schedule(const AttentionParams& a)
      : header(reinterpret_cast<ScheduleHeader*>(a.schedule)),
        entries(reinterpret_cast<ScheduleEntry*>(header + 1)),
        drafts(reinterpret_cast<ScheduleDraft*>(entries + a.batch)),
        split_ranges(reinterpret_cast<SplitRange*>(drafts + a.batch)),
        first_items(reinterpret_cast<uint32_t*>(split_ranges + a.batch)) {}
};
static_assert(sizeof(ScheduleEntry) + sizeof(ScheduleDraft) + sizeof(SplitRange) + 4 <=
              kScheduleBytes);

// The start of a scheduled kernel. The kernel after it may then read the schedule too.
__device__ __forceinline__ void await_schedule() {
  await_previous_kernel();
  let_next_kernel_start();
}

// An item, or with `batch_invariant` one segment of it.
struct alignas(16) Work {
  uint32_t origin, steps;             // of its tiles of keys; there is at least one
  uint32_t common_begin, common_end;  // the keys that every row sees
  uint32_t begin, end;                // the keys to read
  uint32_t rows, first_row, head;     // no rows means no more work
  uint32_t split, splits;
  uint32_t first_partial, partial_step;  // the rows of `partials` that its rows go to
  uint32_t item_end;                     // of the keys, in all segments
  bool resumes;                          // an earlier segment's result waits in `carries`
  float key_scale;                       // if all the keys share one; otherwise 1
  const char *codes[2], *scales[2];      // where K's and V's start, for this layer and head
  alignas(16) Sequence sequence;

  __device__ uint32_t token(const AttentionParams& a, uint32_t row) const {
    return (first_row + min(row, rows - 1)) / a.group;
  }
  __device__ uint32_t query_row(const AttentionParams& a, uint32_t row) const {
    return a.query_row(sequence, head, first_row + row);
  }
  __device__ bool exists(const AttentionParams& a, uint32_t row) const {
    return sequence.prefix + int32_t(token(a, row)) >= 0;
  }

  // Where this thread block keeps a row between segments.
  __device__ float* carry(const AttentionParams& a, uint32_t tile_rows, uint32_t row) const {
    return a.carries + uint64_t{blockIdx.x * tile_rows + row} * a.partial_width();
  }
  __device__ bool is_final() const { return splits == 1 && end == item_end; }
  // Where a row's result goes if it is not final.
  __device__ float* partial(const AttentionParams& a, uint32_t tile_rows, uint32_t row) const {
    if (splits == 1) return carry(a, tile_rows, row);
    return a.partials + uint64_t{first_partial + row * partial_step} * a.partial_width();
  }
  __device__ void store_tail(const AttentionParams& a, float* partial, uint32_t row,
                             SoftmaxSum sum) const {
    *reinterpret_cast<PartialTail*>(partial + a.partial_tail()) = {
        sum, query_row(a, row), uint16_t(split == 0 ? splits : 0), exists(a, row)};
  }
};

// Draws a thread block's work. One whole warp makes each call.
template <uint32_t Rows, uint32_t Keys>
class WorkQueue {
 public:
  // `last` is what the call before gave, or null at first. It may be `work` itself.
  __device__ __forceinline__ static void next(const AttentionParams& a, const Work* last,
                                              Work& work) {
    const bool resumes = uniform(last && last->end < last->item_end);
    const Schedule schedule(a);
    const uint32_t item = resumes ? 0 : draw(*schedule.header);
    const uint32_t at = resumes || item == kNone ? 0 : find(schedule, item);
    __syncwarp();
    if (lane() > 0) return;
    if (item == kNone) {
      work.rows = 0;
      return;
    }
    if (resumes) {
      work = *last;
      work.begin = work.end;
    } else {
      describe(a, schedule.entries[at], item - schedule.first_items[at], work);
    }
    const uint32_t begin = work.begin, segment_end = (begin / kSegment + 1) * kSegment;
    work.resumes = resumes;
    work.end = a.batch_invariant ? min(work.item_end, segment_end) : work.item_end;
    // Tiles that start with a page load faster, but a short window would need one more of them.
    const uint32_t multiple = a.batch_invariant ? Keys : work.end - begin > 2 * Keys ? kWarp : 1;
    work.origin = begin & -multiple;
    work.steps = max((work.end - work.origin + Keys - 1) / Keys, 1u);
  }

 private:
  static constexpr uint32_t kNone = ~0u;

  __device__ __forceinline__ static uint32_t draw(ScheduleHeader& header) {
    uint32_t item = kNone;
    if (lane() == 0 && blockIdx.x < header.blocks) {
      uint32_t queue = blockIdx.x >= header.wide_blocks;
      for (int tries = 0; tries < 2 && item == kNone; ++tries, queue ^= 1) {
        const uint32_t drawn = atomicAdd(&header.next[queue], 1);
        if (drawn < header.end[queue]) item = drawn;
      }
    }
    return uniform(item);
  }

  // The entry that holds an item, by a search that narrows 32 times in each round.
  __device__ __forceinline__ static uint32_t find(const Schedule& schedule, uint32_t item) {
    uint32_t low = 0, high = uniform(schedule.header->entries);
    while (high - low > 1) {
      const uint32_t step = (high - low + kWarp - 1) / kWarp, at = low + lane() * step;
      const bool before = at < high && schedule.first_items[at] <= item;
      low += (__popc(__ballot_sync(kWholeWarp, before)) - 1) * step;
      high = min(high, low + step);
    }
    return low;
  }

  // Items run by section, then from the last tile of rows to the first, then by split and head.
  __device__ __forceinline__ static void describe(const AttentionParams& a,
                                                  const ScheduleEntry& entry, uint32_t item,
                                                  Work& work) {
    const Sequence& s = work.sequence = entry.sequence;
    const uint32_t all_rows = s.tokens * a.group.value, tiles = (all_rows + Rows - 1) / Rows;
    const uint32_t splits = entry.splits, place = item / entry.section;
    work.head = place / (tiles * splits) * entry.section + item % entry.section;
    work.splits = work.partial_step = splits;
    work.split = place % splits;
    work.first_row = (tiles - 1 - place / splits % tiles) * Rows;
    work.rows = min(all_rows - work.first_row, Rows);
    work.first_partial =
        entry.first_partial + (work.head * all_rows + work.first_row) * splits + work.split;

    auto start = [&](const View& v) {
      return v.data + s.layer * v.layer_stride + work.head * v.head_stride;
    };
    work.codes[0] = start(a.key.codes), work.scales[0] = start(a.key.scales);
    work.codes[1] = start(a.value.codes), work.scales[1] = start(a.value.scales);
    const bool is_static = !a.key.computed && a.key.scale != Scale::kNone;
    work.key_scale = is_static ? read<float>(work.scales[0]) : 1;

    uint32_t begin = entry.begin, end = s.end;
    work.common_begin = work.common_end = 0;
    if (!has_tree(a, s)) {
      const Visible first(a, s, work.token(a, 0)), last(a, s, work.token(a, Rows));
      begin = first.begin, end = last.end;
      work.common_begin = last.begin, work.common_end = first.end;
    } else if (s.prefix > 0) {
      work.common_begin = s.prefix + s.tokens - min(s.window, s.prefix + s.tokens);
      work.common_end = s.prefix;
    }
    if (splits > 1) {
      const uint32_t origin = a.batch_invariant ? entry.begin & -kSegment : begin / kWarp * kWarp;
      const uint32_t even = (end - origin + splits * Keys - 1) / (splits * Keys) * Keys;
      const uint32_t size = a.batch_invariant ? kSegment : even;
      end = min(end, origin + (work.split + 1) * size);
      begin = min(max(begin, origin + work.split * size), end);
    }
    work.begin = begin, work.item_end = end;
  }
};

void launch_schedule(const AttentionParams& params, Tiling tiling, Stream stream);
void launch_merge(const AttentionParams& params, Stream stream);

// Runs the schedule, then a persistent kernel with as many thread blocks as the GPU holds.
template <class Kernel, class... Arguments>
void start_scheduled(Kernel kernel, uint32_t rows, uint32_t keys, uint32_t threads,
                     size_t shared_bytes, Stream stream, const AttentionParams& a,
                     const Arguments&... arguments) {
  uint32_t blocks = resident_blocks(kernel, threads, shared_bytes);
  if (a.batch_invariant && a.capacity() > kSegment) {
    blocks = least(blocks, a.carry_rows / rows);
    require(blocks > 0, "there are too few carries");
  }
  launch_schedule(a, {rows, keys, blocks, !a.latent && can_start_early(kernel)}, stream);
  launch_early(kernel, {blocks, threads, shared_bytes}, stream, a, arguments...);
}

// The same, followed by the decode kernel and the merge.
template <class Kernel, class... Arguments>
void launch_scheduled(Kernel kernel, uint32_t rows, uint32_t keys, uint32_t threads,
                      size_t shared_bytes, Stream stream, const AttentionParams& a,
                      const Arguments&... arguments) {
  start_scheduled(kernel, rows, keys, threads, shared_bytes, stream, a, arguments...);
  if (a.decode_tokens) attend_decode(a, stream);
  launch_merge(a, stream);
}

}  // namespace jaxkv
