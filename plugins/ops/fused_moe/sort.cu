// Sends a prefill's tokens to their experts.
//
// Atomics decide a pair's place among its expert's rows. No result depends on that place, so the
// output is deterministic.
#include "device/base/spread.cuh"
#include "ops/fused_moe/route.cuh"

namespace thor_trt::fused_moe {
namespace {

constexpr int kRouteWarps = 4;

// It leaves in `sorted.rows` each pair's place among its expert's.
__global__ void moe_route_kernel(const __grid_constant__ Moe moe, const Sorted sorted) {
  const int warp = threadIdx.x / kWarp, token = blockIdx.x * kRouteWarps + warp;
  uint8_t* scratch = dynamic_shared() + warp * Chooser::bytes(moe.router.rows);
  wait_for_previous_kernel();
  if (token >= moe.x.rows) return;
  const Choice choice = Chooser(scratch).choose(moe, token);
  const int lane = threadIdx.x % kWarp, pair = token * moe.top_k + lane;
  if (lane >= moe.top_k) return;
  sorted.experts[pair] = choice.expert;
  sorted.weights[pair] = choice.weight;
  sorted.rows[pair] = atomicAdd(&sorted.counts[choice.expert].value, 1);
}

// The sum over all earlier threads of a block of 32 warps.
__device__ int sum_before(int value) {
  __shared__ int warp_totals[kWarp];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  int sum = value;
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    const int other = __shfl_up_sync(kAllLanes, sum, step);
    if (lane >= step) sum += other;
  }
  __syncthreads();
  if (lane == kWarp - 1) warp_totals[warp] = sum;
  __syncthreads();
  return sum - value + __reduce_add_sync(kAllLanes, lane < warp ? warp_totals[lane] : 0);
}

// Each thread gives one expert's rows.
__device__ void list_tiles(const Sorted& sorted, int tokens, int first_row, int rows) {
  const int expert = threadIdx.x, end = first_row + rows;
  const bool aligned = sorted.layout == Layout::kAligned;
  int size = aligned ? kAlignedTileRows : kTileTokens;
  const int start = aligned && rows ? first_row / size * size : first_row;
  const int count = ceil_div(end - start, size), before = sum_before(count);
  if (!aligned && count > 1) size = round_up((rows + count - 1) / count, kGroupRows);  // Evenly.
  const auto list = [&](int index, Tile tile) {
    sorted.tiles[index] = tile;
    if (sorted.progress) sorted.progress[index] = 0;
  };
  for (int i = 0, row = start; i < count; ++i, row += size) {
    const int first = max(row, first_row);
    list(shared_tiles(tokens) + before + i, {expert, first, min(row + size, end) - first});
  }
  for (int first = threadIdx.x * kTileTokens; first < tokens; first += kMaxExperts * kTileTokens) {
    list(first / kTileTokens, {kSharedExpert, first, min(tokens - first, kTileTokens)});
  }
  if (expert < kMaxExperts - 1) return;
  *sorted.routed_tiles = before + count;
  if (sorted.taken_jobs) *sorted.taken_jobs = 0;
}

// Every block finds where each expert starts. The last lists the tiles, and the others place pairs.
__global__ __launch_bounds__(kMaxExperts) void moe_sort_kernel(const Sorted sorted, int tokens,
                                                               int top_k, int experts) {
  __shared__ int first_rows[kMaxExperts];
  wait_for_previous_kernel();
  const int pair = blockIdx.x * kMaxExperts + threadIdx.x;
  const bool has_pair = pair < tokens * top_k;
  const int expert = has_pair ? sorted.experts[pair] : 0, place = has_pair ? sorted.rows[pair] : 0;
  const int rows = threadIdx.x < experts ? sorted.counts[threadIdx.x].value : 0;
  const int first_row =
      sum_before(sorted.layout == Layout::kPadded ? round_up(rows, kGroupRows) : rows);
  if (blockIdx.x == gridDim.x - 1) return list_tiles(sorted, tokens, first_row, rows);

  first_rows[threadIdx.x] = first_row;
  __syncthreads();
  if (!has_pair) return;
  const int row = sorted.rows[pair] = first_rows[expert] + place;
  sorted.tokens[row] = pair / top_k;
}

}  // namespace

void sort_by_expert(const Moe& moe, const Sorted& sorted, const Gpu& gpu, Stream stream) {
  const int tokens = moe.x.rows, experts = moe.router.rows;
  const int blocks = ceil_div(tokens, kRouteWarps), scratch = kRouteWarps * Chooser::bytes(experts);
  launch_early(moe_route_kernel, blocks, kRouteWarps * kWarp,
               shared_bytes_to_spread(moe_route_kernel, blocks, scratch, gpu), gpu, stream, moe,
               sorted);
  launch_early(moe_sort_kernel, int(ceil_div(tokens * moe.top_k, kMaxExperts)) + 1, kMaxExperts, 0,
               gpu, stream, sorted, tokens, moe.top_k, experts);
}

}  // namespace thor_trt::fused_moe
