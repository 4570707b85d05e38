// One thread block resolves one row. The selected positions go into a hash table, every entry
// looks its token up there, and one prefix sum pairs the misses with the oldest spare entries.
// One multiprocessor's instruction rate sets the time, so the common sizes are unrolled.
#include "gpu/launch.h"
#include "sparse/handover.h"
#include "sparse/params.h"

namespace jaxkv {
namespace {

constexpr int kThreads = 1024;
constexpr int kMostItems = kMaxEntries / kThreads;
constexpr uint32_t kSharedBits = ceil_log2(2 * kMaxSharedColumns);

// Maps a position to the largest value offered for it. Columns offer their claim and entries their
// slot, so a resident position ends with its slot and any other with the claim of its first
// column, in whatever order the threads run. Keys come first, then values; a cell is a byte offset.
struct Table {
  static constexpr int32_t kEmpty = INT32_MIN;
  char* memory;
  uint32_t bits;

  // Below every slot, -1 included.
  __device__ static int32_t claim(int column) { return -2 - column; }

  __device__ int32_t* key(int32_t cell) const { return reinterpret_cast<int32_t*>(memory + cell); }
  __device__ int32_t& value(int32_t cell) const { return key(cell)[1 << bits]; }

  __device__ void clear() const {
    int4* mine = reinterpret_cast<int4*>(memory) + threadIdx.x;
    for (int i = 0; i < (1 << bits) / 2; i += kThreads) mine[i] = {kEmpty, kEmpty, kEmpty, kEmpty};
  }

  // Returns the cell. Without `Insert`, an absent position gives -1.
  template <bool Insert>
  __device__ int32_t offer(uint32_t position, int32_t offered) const {
    // A run of positions has no collisions at the first probe. Later probes follow a full-period
    // generator: with a fixed step, evenly spaced positions would make chains of hundreds.
    uint32_t hash = position * 0x9E3779B1u, cell;
    int32_t found;
    do {
      cell = hash >> (32 - bits) << 2;
      hash = hash * 0x915F77F5u + 1;
      found = Insert ? atomicCAS(key(cell), kEmpty, position) : *key(cell);
    } while (found != position && found != kEmpty);
    if (!Insert && found == kEmpty) return -1;
    atomicMax(&value(cell), offered);
    return cell;
  }
};

// A thread's share of a row's columns or entries. Each warp takes one run of them, 32 at a time.
template <int Items>
struct Share {
  int count, first;

  __device__ explicit Share(int size)
      : count(Items < kMostItems ? Items : (size + kThreads - 1) / kThreads),
        first(threadIdx.x / kWarp * kWarp * count + threadIdx.x % kWarp) {}

  // Calls `f(item, index)` in step with the whole warp, so `index` may be past the end.
  template <class F>
  __device__ void each(F f) const {
#pragma unroll(Items < kMostItems ? Items : 4)
    for (int k = 0; k < count; ++k) f(k, first + k * kWarp);
  }
};

// How many lanes before this one raise `flag`, plus `counted`, which advances past the warp.
__device__ int rank_of(bool flag, int& counted) {
  uint32_t flags = __ballot_sync(kWholeWarp, flag);
  int rank = counted + __popc(flags & ((1u << threadIdx.x % kWarp) - 1));
  counted += __popc(flags);
  return rank;
}

struct Sums {
  uint32_t before, total;  // over the earlier warps, and over all
};

__device__ Sums block_sums(uint32_t value) {
  __shared__ uint32_t sums[kThreads / kWarp];
  const uint32_t lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  value = __reduce_add_sync(kWholeWarp, value);
  if (lane == 0) sums[warp] = value;
  __syncthreads();
  return {__reduce_add_sync(kWholeWarp, lane < warp ? sums[lane] : 0),
          __reduce_add_sync(kWholeWarp, sums[lane])};
}

// The shuffle keeps the address in a register, which is otherwise worked out again at each use.
__device__ char* shared_memory() {
  extern __shared__ __align__(16) char shared[];
  uint32_t address = __shfl_sync(kWholeWarp, uint32_t(__cvta_generic_to_shared(shared)), 0);
  return static_cast<char*>(__cvta_shared_to_generic(address));
}

template <int Entries, int Columns>
__global__ __launch_bounds__(kThreads, 1) void resolve_rows(const __grid_constant__ Resolve r,
                                                            uint32_t scratch_bits) {
  const int M = r.columns(), N = r.entries;
  const Share<Columns> columns(M);
  const Share<Entries> entries(N);
  const uint32_t row = blockIdx.x;
  int32_t* slots = r.slots + row * M;
  const MissList list{r.sources + row * M, r.targets + row * M};
  char* memory = shared_memory();
  Table table{memory, kSharedBits};
  if (Columns == kMostItems && r.scratch) {
    table = {reinterpret_cast<char*>(r.scratch + (uint64_t{row} << scratch_bits) * 2),
             scratch_bits};
  }
  uint8_t* hits = reinterpret_cast<uint8_t*>(memory) + (8 << kSharedBits);

  int32_t position[Columns];
  columns.each([&](int k, int c) { position[k] = c < M ? r.choice(row, c) : -1; });
  const Request request(r, row);
  columns.each([&](int, int c) {
    if (c < M) list.put(c, kPending, kPending);
  });
  table.clear();

  // The state arrives while the columns fill the table.
  int32_t token[Entries], slot[Entries], order[Entries];
  entries.each([&](int k, int i) {
    token[k] = i < N ? request.tokens[i] : -1;
    slot[k] = i < N ? request.slots[i] : -1;
  });
  request.visit_lru([&](auto* lru) {
    entries.each([&](int k, int place) { order[k] = place < N ? lru[place] : -1; });
  });
  const int32_t newest = request.length - 1, newest_slot = request.slots[N];
  columns.each([&](int k, int c) { position[k] = request.position(position[k], c); });
  __syncthreads();
  start_fetch();
  if (!request.swaps()) {
    columns.each([&](int k, int c) {
      if (c >= M) return;
      slots[c] = position[k] < 0 ? -1 : request.slot(position[k]);
      list.put(c, -1, -1);
    });
    return;
  }

  int32_t cell[Columns];
  columns.each([&](int k, int c) {
    bool wanted = position[k] >= 0 && position[k] != newest;
    cell[k] = wanted ? table.offer<true>(position[k], Table::claim(c)) : -1;
  });
  __syncthreads();

  entries.each([&](int k, int entry) {
    hits[entry] = token[k] >= 0 && table.offer<false>(token[k], max(slot[k], -1)) >= 0;
  });
  __syncthreads();

  // Count spare entries in the low half of a word, and misses in the high half.
  int32_t source[Columns];
  bool spare[Entries];
  uint32_t counts = 0;
  columns.each([&](int k, int c) {
    bool missed = cell[k] >= 0 && table.value(cell[k]) == Table::claim(c);
    source[k] = missed ? request.host_slot(position[k]) : -1;
  });
  entries.each([&](int k, int) { counts += spare[k] = uint32_t(order[k]) < N && !hits[order[k]]; });
  columns.each([&](int k, int) { counts += (source[k] >= 0) << 16; });
  const Sums sums = block_sums(counts);
  const int spares = sums.total & 0xFFFF, misses = min(int(sums.total >> 16), spares);

  // The lists come first, as a fetch may be waiting for them.
  if (misses > 0) {
    int32_t* evicted = table.key(0);  // which no one reads again
    int counted = sums.before & 0xFFFF;
    entries.each([&](int k, int) {
      if (counted >= misses) return;
      int rank = rank_of(spare[k], counted);
      if (spare[k] && rank < misses) evicted[rank] = order[k];
    });
    __syncthreads();
    counted = sums.before >> 16;
    columns.each([&](int k, int) {
      int rank = rank_of(source[k] >= 0, counted);
      if (source[k] < 0 || rank >= misses) return;
      int entry = evicted[rank];
      list.put(rank, source[k], table.value(cell[k]) = request.slot(entry));
      request.tokens[entry] = position[k];
    });
    __syncthreads();
  }

  columns.each([&](int k, int c) {
    int32_t found = position[k] == newest ? newest_slot : cell[k] < 0 ? -1 : table.value(cell[k]);
    if (c < M) slots[c] = max(found, -1);
    if (c < M && c >= misses) list.put(c, -1, -1);
  });

  // The new order: entries left alone, those just filled, then hits.
  int counted = sums.before & 0xFFFF;
  request.visit_lru([&](auto* lru) {
    entries.each([&](int k, int place) {
      int rank = rank_of(spare[k], counted);
      int to = spare[k] ? rank - misses + (rank < misses ? spares : 0) : spares + place - rank;
      if (place < N) lru[to] = order[k];
    });
  });
}

template <int Entries, int Columns>
bool launch_if_it_fits(const Resolve& r, Stream stream) {
  if (r.entries > Entries * kThreads || r.columns() > Columns * kThreads) return false;
  constexpr size_t bytes = (8 << kSharedBits) + Entries * kThreads;
  auto kernel = resolve_rows<Entries, Columns>;
  launch(kernel, {r.rows, kThreads, bytes}, stream, r, ceil_log2(scratch_cells(r.columns())));
  return true;
}

}  // namespace

void run(const Resolve& r, Stream stream) {
  launch_if_it_fits<4, 2>(r, stream) || launch_if_it_fits<8, 4>(r, stream) ||
      launch_if_it_fits<kMostItems, kMostItems>(r, stream);
}

}  // namespace jaxkv
