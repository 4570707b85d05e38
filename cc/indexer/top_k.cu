// Exact top-k by radix selection, with the positions in rising order.
//
// A cluster of up to 8 thread blocks takes a row, and each of their warps one stretch of it. A pass
// counts the next 12 bits of the ranks in the bucket that holds the k-th best, which narrows that
// bucket. The passes end when all of the bucket is wanted, or all of it ties. A warp lists its
// scores in and above the bucket as soon as they fit, usually after one pass; until then it reads
// its stretch again. Shared memory holds two histograms of 16 KiB, and 4 KiB of list for each warp.
#include "gpu/cluster.h"
#include "gpu/ptx.h"
#include "indexer/kernels.h"

namespace jaxkv::indexer {
namespace {

constexpr uint32_t kWarps = 16, kThreads = kWarps * kWarp;
constexpr uint32_t kDigitBits = 12, kBins = 1 << kDigitBits, kGroup = 2 * kWarp;
static_assert(kBins == kGroup * kGroup && kBins == 8 * kThreads);

// A search goes through the sums first, so that it reads little of other thread blocks' memory.
struct Histogram {
  alignas(16) uint32_t bins[kBins];
  uint32_t sums[kGroup];  // of each group of bins

  __device__ Word16* words() { return reinterpret_cast<Word16*>(bins); }

  __device__ void clear() {
    for (uint32_t i = threadIdx.x; i < kBins / 4; i += kThreads) words()[i] = {};
  }

  __device__ void add_up() {
    for (uint32_t i = threadIdx.x; i < kBins / 4; i += kThreads) {
      const Word16 four = words()[i];
      uint32_t sum = four.words[0] + four.words[1] + four.words[2] + four.words[3];
      for (uint32_t d = 1; d < kGroup / 4; d *= 2) sum += __shfl_xor_sync(kWholeWarp, sum, d);
      if (i % (kGroup / 4) == 0) sums[i / (kGroup / 4)] = sum;
    }
  }
};

// How many scores lie above the bucket, and in it.
struct Tally {
  uint32_t above, inside;
};

// The ranks from `low` to `low + span`, among which is the k-th best.
template <class Rank>
struct Bucket {
  Rank low, span;
  uint32_t wanted;     // of its scores
  Tally row, earlier;  // in the whole row, and in the thread blocks before this one

  __device__ bool holds(Rank rank) const { return rank - low <= span; }
  __device__ bool is_below(Rank rank) const { return rank > low + span; }

  // For one warp: moves into the one of `kGroup` counters that holds the last score wanted.
  __device__ __forceinline__ uint32_t enter(const uint32_t* counters, Cluster cluster) {
    const auto* pair = reinterpret_cast<const Word8*>(counters) + (kWarp - 1 - lane());
    Word8 parts[kLargestCluster] = {};
    JAXKV_UNROLL
    for (uint32_t block = 0; block < kLargestCluster; ++block) {
      if (block < cluster.size) parts[block] = *cluster.in_block(block, pair);
    }
    uint32_t all[2] = {}, before[2] = {};
    JAXKV_UNROLL
    for (uint32_t i = 0; i < 2 * kLargestCluster; ++i) {
      all[i % 2] += parts[i / 2].words[i % 2];
      if (i / 2 < cluster.rank) before[i % 2] += parts[i / 2].words[i % 2];
    }
    const uint32_t sum = inclusive_sum(all[0] + all[1]);  // from the highest counter down
    wanted = min(wanted, __shfl_sync(kWholeWarp, sum, kWarp - 1));
    const bool passed[2] = {sum < wanted, sum - all[0] < wanted};
    auto of_passed = [&](uint32_t lower, uint32_t upper) {
      return __reduce_add_sync(kWholeWarp, passed[0] * lower + passed[1] * upper);
    };
    const uint32_t skipped = of_passed(1, 1), above = of_passed(all[0], all[1]);
    wanted -= above;
    row.above += above;
    earlier.above += of_passed(before[0], before[1]);
    row.inside = __shfl_sync(kWholeWarp, skipped % 2 ? all[0] : all[1], skipped / 2);
    earlier.inside = __shfl_sync(kWholeWarp, skipped % 2 ? before[0] : before[1], skipped / 2);
    return kGroup - 1 - skipped;
  }

  // For one warp. The histograms count `(rank - low) >> shift`.
  __device__ __forceinline__ Bucket narrowed(const Histogram& counted, uint32_t shift,
                                             Cluster cluster) const {
    Bucket next = *this;
    const uint32_t first = next.enter(counted.sums, cluster) * kGroup;
    next.low += Rank{first + next.enter(counted.bins + first, cluster)} << shift;
    next.span = (Rank{1} << shift) - 1;
    return next;
  }
};

__device__ __forceinline__ uint32_t in_earlier_lanes(uint32_t ballot) {
  return __popc(ballot & ((1u << lane()) - 1));
}

// One warp's part of a row.
template <class Bits>
class Stretch {
 public:
  using Rank = typename Ranking<Bits>::Rank;
  struct alignas(8) Entry {
    Rank rank;
    uint32_t position;
  };
  static constexpr uint32_t kRoom = 4096 / sizeof(Entry);

  __device__ Stretch(const TopKParams& t, uint32_t row, uint32_t index, uint32_t stretches,
                     Entry* list)
      : ranking_(t.mantissa_bits),
        scores_(reinterpret_cast<const Bits*>(t.scores) + uint64_t{row} * t.width),
        list_(list) {
    const uint32_t count = t.counts ? t.counts[row] : t.width;
    const uint32_t length = (count + stretches * kWarp - 1) / (stretches * kWarp) * kWarp;
    begin_ = index * length, end_ = min(begin_ + length, count);
  }

  // Calls `f(rank, position)` in all lanes, in order of position. Spare lanes get rank 0.
  template <class F>
  __device__ __forceinline__ void for_each(F f) const {
    if (listed_ > kRoom) {
      for (uint32_t at = begin_; at < end_; at += kBatch * kWarp) read_batch(at, f);
      return;
    }
    for (uint32_t at = 0; at < listed_; at += kWarp) {
      const Entry entry = at + lane() < listed_ ? list_[at + lane()] : Entry{};
      f(entry.rank, entry.position);
    }
  }

  // From now on, `for_each` may leave out the ranks below `low`.
  __device__ __forceinline__ void drop_below(Rank low) {
    if (listed_ <= kRoom) return;
    listed_ = 0;
    for (uint32_t at = begin_; at < end_ && listed_ <= kRoom; at += kBatch * kWarp) {
      read_batch(at, [&](Rank rank, uint32_t position) {
        const uint32_t kept = __ballot_sync(kWholeWarp, rank >= low);
        const uint32_t place = listed_ + in_earlier_lanes(kept);
        if (rank >= low && place < kRoom) list_[place] = {rank, position};
        listed_ += __popc(kept);
      });
    }
    __syncwarp();
  }

 private:
  static constexpr uint32_t kBatch = 64 / sizeof(Rank);  // loads in flight

  template <class F>
  __device__ __forceinline__ void read_batch(uint32_t at, F f) const {
    const Bits* scores = scores_ + at + lane();
    const int32_t left = end_ - at - lane();
    Bits bits[kBatch];
    JAXKV_UNROLL
    for (int i = 0; i < kBatch; ++i) bits[i] = i * kWarp < left ? scores[i * kWarp] : Bits(-1);
    JAXKV_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (i % 4 == 0 && at + i * kWarp >= end_) break;
      f(ranking_(bits[i]), at + i * kWarp + lane());
    }
  }

  const Ranking<Bits> ranking_;
  const Bits* scores_;
  Entry* list_;
  uint32_t begin_, end_, listed_ = kRoom + 1;
};

template <class Bits>
struct SharedStorage {
  Histogram histograms[2];  // Other thread blocks may still read the last pass's.
  typename Stretch<Bits>::Entry lists[kWarps][Stretch<Bits>::kRoom];
  Bucket<typename Stretch<Bits>::Rank> bucket;
  Tally tallies[kWarps];
};

template <class Bits>
__global__ void __launch_bounds__(kThreads, 2)
    top_k_kernel(const __grid_constant__ TopKParams t, uint32_t cluster_size) {
  using Rank = typename Ranking<Bits>::Rank;
  auto& shared = shared_storage<SharedStorage<Bits>>();
  const Cluster cluster{cluster_size, blockIdx.x % cluster_size};
  const uint32_t row = blockIdx.x / cluster_size, warp = uniform(threadIdx.x / kWarp);
  shared.histograms[0].clear();
  __syncthreads();
  await_previous_kernel();
  Stretch<Bits> stretch(t, row, cluster.rank * kWarps + warp, cluster.size * kWarps,
                        shared.lists[warp]);

  Bucket<Rank> bucket{0, Bits(-1), t.k};
  uint32_t shift = Ranking<Bits>::kBits, pass = 0;
  do {
    shift -= min(shift, kDigitBits);
    Histogram& histogram = shared.histograms[pass++ % 2];
    stretch.for_each([&](Rank rank, uint32_t) {
      if (rank && bucket.holds(rank)) atomicAdd(&histogram.bins[(rank - bucket.low) >> shift], 1);
    });
    __syncthreads();
    histogram.add_up();
    cluster.sync();
    shared.histograms[pass % 2].clear();
    if (warp == 0) {
      const Bucket<Rank> next = bucket.narrowed(histogram, shift, cluster);
      if (lane() == 0) shared.bucket = next;
    }
    __syncthreads();
    bucket = shared.bucket;
    stretch.drop_below(bucket.low);
  } while (shift > 0 && bucket.row.inside > bucket.wanted);

  Tally own{};
  stretch.for_each([&](Rank rank, uint32_t) {
    own.above += bucket.is_below(rank);
    own.inside += bucket.holds(rank);
  });
  own = {__reduce_add_sync(kWholeWarp, own.above), __reduce_add_sync(kWholeWarp, own.inside)};
  if (lane() == 0) shared.tallies[warp] = own;
  cluster.sync();
  const Tally other = lane() < warp ? shared.tallies[lane()] : Tally{};
  Tally before{bucket.earlier.above + __reduce_add_sync(kWholeWarp, other.above),
               bucket.earlier.inside + __reduce_add_sync(kWholeWarp, other.inside)};

  int32_t* positions = t.positions + uint64_t{row} * t.k;
  stretch.for_each([&](Rank rank, uint32_t position) {
    const uint32_t above = __ballot_sync(kWholeWarp, bucket.is_below(rank));
    const uint32_t inside = __ballot_sync(kWholeWarp, bucket.holds(rank));
    const uint32_t ties = before.inside + in_earlier_lanes(inside);
    if (bucket.is_below(rank) || (bucket.holds(rank) && ties < bucket.wanted)) {
      positions[before.above + in_earlier_lanes(above) + min(ties, bucket.wanted)] = position;
    }
    before.above += __popc(above);
    before.inside += __popc(inside);
  });
  const uint32_t chosen = bucket.row.above + bucket.wanted, threads = cluster.size * kThreads;
  for (uint32_t i = chosen + cluster.rank * kThreads + threadIdx.x; i < t.k; i += threads) {
    positions[i] = -1;
  }
}

}  // namespace

void launch_top_k(const TopKParams& t, bool after_scores, Stream stream) {
  constexpr uint32_t kLeastShare = 4096;  // scores that repay a thread block's barriers
  t.visit_bits([&](auto bits) {
    const auto kernel = top_k_kernel<decltype(bits)>;
    const uint32_t most = least(least(largest_cluster(kernel), t.width / kLeastShare),
                                2 * multiprocessors() / t.rows);
    uint32_t size = 1;
    while (2 * size <= most) size *= 2;
    const Grid grid{t.rows * size, kThreads, sizeof(SharedStorage<decltype(bits)>)};
    launch_clusters(size, after_scores && can_start_early(kernel), kernel, grid, stream, t, size);
  });
}

}  // namespace jaxkv::indexer
