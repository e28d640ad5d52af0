// Sends a prefill's tokens to their experts, and adds up what comes back.
//
// Atomics decide a pair's place among its expert's rows. No result depends on that place, and each
// token's sum runs in the order of its choices, so the output is deterministic.
#include "ops/fused_moe/route.cuh"

namespace thor_trt::fused_moe {
namespace {

constexpr int kRouteWarps = 4, kCombineThreads = 256;

__global__ void moe_route_kernel(const __grid_constant__ Moe moe, const Sorted sorted) {
  __shared__ uint32_t scratch[kRouteWarps][Chooser::bytes(kMaxExperts) / sizeof(uint32_t)];
  const int warp = threadIdx.x / kWarp, token = blockIdx.x * kRouteWarps + warp;
  if (token >= moe.x.rows) return;
  const Choice choice = Chooser(scratch[warp]).choose(moe, token);
  if (const int place = threadIdx.x % kWarp; place < moe.top_k) {
    sorted.experts[token * moe.top_k + place] = choice.expert;
    sorted.weights[token * moe.top_k + place] = choice.weight;
  }
  sorted.shared_weights[token] =
      shared_weight(moe, sorted.normalised.data + token * moe.x.row_bytes());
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

// One block, with a thread for each expert.
__global__ __launch_bounds__(kMaxExperts) void moe_sort_kernel(const Sorted sorted, int tokens,
                                                               int top_k, int tiles) {
  __shared__ int cursors[kMaxExperts];
  const int expert = threadIdx.x;
  const int pairs = tokens * top_k;
  cursors[expert] = 0;
  for (int i = threadIdx.x; i < tiles; i += kMaxExperts) {
    const int first = i * kTileTokens;
    sorted.tiles[i] = {kSharedExpert, first, min(max(tokens - first, 0), kTileTokens)};
  }
  __syncthreads();
#pragma unroll 4
  for (int i = threadIdx.x; i < pairs; i += kMaxExperts) atomicAdd(&cursors[sorted.experts[i]], 1);
  __syncthreads();

  const int rows = cursors[expert], first_row = sum_before(rows);
  const bool aligned = sorted.routed_tiles;
  const int size = aligned ? kAlignedTileRows : kTileTokens, end = first_row + rows;
  const int start = aligned && rows ? first_row / size * size : first_row;
  const int count = ceil_div(end - start, size), before = sum_before(count);
  Tile* tile = sorted.tiles + shared_tiles(tokens) + before;
  for (int row = start; row < end; row += size) {
    const int first = max(row, first_row);
    *tile++ = {expert, first, min(row + size, end) - first};
  }
  if (aligned && expert == kMaxExperts - 1) *sorted.routed_tiles = before + count;
  cursors[expert] = first_row;
  __syncthreads();
#pragma unroll 4
  for (int i = threadIdx.x; i < pairs; i += kMaxExperts) {
    const int row = atomicAdd(&cursors[sorted.experts[i]], 1);
    sorted.pairs[row] = i;
    if (aligned) sorted.tokens[row] = i / top_k;
  }
}

__global__ void moe_combine_kernel(const __grid_constant__ Moe moe, const Sorted sorted) {
  const int token = blockIdx.x, row_bytes = moe.x.row_bytes();
  for (int byte = threadIdx.x * kChunkBytes; byte < row_bytes;
       byte += kCombineThreads * kChunkBytes) {
    Floats<kChunkValues> sum{};
    const auto add = [&](const uint8_t* rows, int64_t row, float weight) {
      const auto values = unpack_bf16(load<Words<4>>(rows + row * row_bytes + byte));
#pragma unroll
      for (int i = 0; i < kChunkValues; ++i) sum[i] = fmaf(values[i], weight, sum[i]);
    };
    add(sorted.shared_outputs, token, sorted.shared_weights[token]);
#pragma unroll 4
    for (int pair = token * moe.top_k; pair < (token + 1) * moe.top_k; ++pair) {
      add(sorted.outputs, pair, sorted.weights[pair]);
    }
    add(moe.x.data, token, 1);
    store(moe.y + int64_t{token} * row_bytes + byte, pack_bf16<kChunkValues>(sum.items));
  }
}

}  // namespace

void sort_by_expert(const Moe& moe, const Sorted& sorted, Stream stream) {
  const int tokens = moe.x.rows, tiles = most_tiles(tokens, moe.top_k, moe.router.rows);
  launch_kernel(moe_route_kernel, ceil_div(tokens, kRouteWarps), kRouteWarps * kWarp, 0, stream,
                moe, sorted);
  launch_kernel(moe_sort_kernel, 1, kMaxExperts, 0, stream, sorted, tokens, moe.top_k, tiles);
}

void combine_experts(const Moe& moe, const Sorted& sorted, Stream stream) {
  launch_kernel(moe_combine_kernel, moe.x.rows, kCombineThreads, 0, stream, moe, sorted);
}

}  // namespace thor_trt::fused_moe
