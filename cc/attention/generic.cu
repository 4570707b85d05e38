// Attention in float32 without tensor cores, for any layout, type and head size.
//
// A tile is 64 rows by 32 keys, and each of 8 warps has 8 rows. A lane scores one key, and then
// sums four columns of V. Rows pass through 50 KiB of shared memory 128 columns at a time, so each
// further 128 columns of V cost another pass over K.
#include "attention/kernels.h"
#include "attention/schedule.h"

namespace jaxkv {
namespace {

constexpr uint32_t kWarps = 8, kRowsPerWarp = 8, kRows = kWarps * kRowsPerWarp;
constexpr uint32_t kKeys = kWarp, kColumns = 4 * kWarp;

struct SharedStorage {
  float4 query[kRows][kColumns / 4];
  float4 tile[kKeys][kColumns / 4 + 1];  // K or V; the padding spreads a column over the banks
  uint32_t slots[kKeys];
  Work work;
};

__device__ void load_queries(const AttentionParams& a, SharedStorage& shared, uint32_t first) {
  for (uint32_t i = threadIdx.x; i < kRows * kColumns; i += blockDim.x) {
    const uint32_t row = i / kColumns, column = first + i % kColumns;
    if (row / kRowsPerWarp * kRowsPerWarp >= shared.work.rows) break;
    const bool inside = row < shared.work.rows && column < a.key.width;
    reinterpret_cast<float*>(shared.query)[i] =
        inside ? load_query(a, shared.work.query_row(a, row), column) : 0;
  }
}

// Returns when the whole tile is there. The barrier before it ends the last tile's use.
__device__ __noinline__ void load_tile(const KvView& kv, SharedStorage& shared, uint32_t first) {
  const uint32_t key = threadIdx.x / (kColumns / kRun), column = threadIdx.x * kRun % kColumns;
  const Floats<kRun> x =
      load_run(kv, shared.work.sequence.layer, shared.slots[key], shared.work.head, first + column);
  JAXKV_UNROLL
  for (uint32_t i = 0; i < kRun; i += 4) {
    shared.tile[key][(column + i) / 4] = {x.at[i], x.at[i + 1], x.at[i + 2], x.at[i + 3]};
  }
  __syncthreads();
}

// Turns a row's logits, one in each lane, into weights in the unit that `result` then has.
__device__ __forceinline__ float weigh(float logit, Partial& result) {
  float top = logit;
  for (int d = 1; d < kWarp; d *= 2) top = fmaxf(top, __shfl_xor_sync(kWholeWarp, top, d));
  result.merge({{}, {fmaxf(top, kLowest), 0}});
  const float weight = fast_exp2(logit - result.sum.unit);
  float total = weight;
  for (int d = 1; d < kWarp; d *= 2) total += __shfl_xor_sync(kWholeWarp, total, d);
  result.sum.total += total;
  return weight;
}

// Adds one tile of keys to the results for the columns of V from `value_column` on.
__device__ __forceinline__ void add_tile(const AttentionParams& a, SharedStorage& shared,
                                         uint32_t first_key, uint32_t value_column,
                                         Partial (&results)[kRowsPerWarp]) {
  const Work& work = shared.work;
  const uint32_t first_row = threadIdx.x / kWarp * kRowsPerWarp, position = first_key + lane();
  const bool has_rows = first_row < work.rows;
  const bool wanted = work.begin <= position && position < work.end;
  const uint32_t slot =
      a.slot_in(wanted ? a.block_at(work.sequence.index, position) : ~0u, position);
  if (threadIdx.x < kKeys) shared.slots[lane()] = slot;

  float scores[kRowsPerWarp] = {};
  for (uint32_t column = 0; column < a.key.width; column += kColumns) {
    __syncthreads();
    if (a.key.width > kColumns) load_queries(a, shared, column);
    load_tile(a.key, shared, column);
    for (uint32_t i = 0; has_rows && 4 * i < min(a.key.width - column, kColumns); ++i) {
      const float4 k = shared.tile[lane()][i];
      JAXKV_UNROLL
      for (uint32_t r = 0; r < kRowsPerWarp; ++r) {
        const float4 q = shared.query[first_row + r][i];
        scores[r] = fmaf(q.w, k.w, fmaf(q.z, k.z, fmaf(q.y, k.y, fmaf(q.x, k.x, scores[r]))));
      }
    }
  }
  __syncthreads();
  load_tile(a.value, shared, value_column);
  if (!has_rows) return;

  const Visible visible(a, work.sequence, work.token(a, first_row + lane() % kRowsPerWarp));
  const uint32_t seen = visible.bits(first_key) & __ballot_sync(kWholeWarp, slot != kNoSlot);
  JAXKV_UNROLL
  for (uint32_t r = 0; r < kRowsPerWarp; ++r) {
    float logit = scores[r] * work.sequence.scale;
    if (a.soft_cap > 0) logit = a.soft_cap * tanhf(logit / a.soft_cap);
    const bool sees = __shfl_sync(kWholeWarp, seen, r) >> lane() & 1;
    scores[r] = weigh(sees ? __fmul_rn(logit, kLog2E) : -INFINITY, results[r]);
  }
  // The tile is summed apart, so that many small weights are not lost beside one large one.
  Floats<4> sums[kRowsPerWarp] = {};
  for (uint32_t key = 0; key < kKeys; ++key) {
    const float4 v = shared.tile[key][lane()];
    JAXKV_UNROLL
    for (uint32_t r = 0; r < kRowsPerWarp; ++r) {
      const float w = __shfl_sync(kWholeWarp, scores[r], key), *x = sums[r].at;
      sums[r] = {fmaf(w, v.x, x[0]), fmaf(w, v.y, x[1]), fmaf(w, v.z, x[2]), fmaf(w, v.w, x[3])};
    }
  }
  JAXKV_UNROLL
  for (uint32_t i = 0; i < 4 * kRowsPerWarp; ++i) {
    results[i / 4].values.at[i % 4] += sums[i / 4].at[i % 4];
  }
}

__device__ __noinline__ void write_row(const AttentionParams& a, const Work& work, uint32_t row,
                                       uint32_t column, Partial result) {
  const uint32_t width = a.partial_tail();
  if (work.resumes && column < width) {
    Partial earlier = Partial::load(work.carry(a, kRows, row), column, width);
    earlier.merge(result);
    result = earlier;
  }
  __syncwarp();
  if (column >= width) return;
  if (work.is_final()) return result.finish(a, work.query_row(a, row), column, work.exists(a, row));
  float* partial = work.partial(a, kRows, row);
  result.store_values(partial, column);
  // Last, as every pass reads the carry's old tail.
  if (column + 4 == width) work.store_tail(a, partial, row, result.sum);
}

__global__ void __launch_bounds__(kWarps* kWarp, 2)
    generic_kernel(const __grid_constant__ AttentionParams a) {
  SharedStorage& shared = shared_storage<SharedStorage>();
  const Work& work = shared.work;
  await_schedule();
  for (const Work* last = nullptr;; last = &work) {
    if (threadIdx.x < kWarp) WorkQueue<kRows, kKeys>::next(a, last, shared.work);
    __syncthreads();
    if (work.rows == 0) return;
    load_queries(a, shared, 0);
    for (uint32_t column = 0; column < a.value.width; column += kColumns) {
      Partial results[kRowsPerWarp];
      for (uint32_t step = 0; step < work.steps; ++step) {
        add_tile(a, shared, work.origin + step * kKeys, column, results);
      }
      JAXKV_UNROLL
      for (uint32_t r = 0; r < kRowsPerWarp; ++r) {
        const uint32_t row = threadIdx.x / kWarp * kRowsPerWarp + r;
        if (row < work.rows) write_row(a, work, row, column + 4 * lane(), results[r]);
      }
    }
    __syncthreads();
  }
}

}  // namespace

void attend_generic(const AttentionParams& a, Stream stream) {
  launch_scheduled(generic_kernel, kRows, kKeys, kWarps * kWarp, sizeof(SharedStorage), stream, a);
}

}  // namespace jaxkv
