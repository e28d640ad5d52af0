// A prefill's router: logits = normalised @ router.T, in FP32.
//
// A warp takes 32 tokens and 32 experts. With few tokens a block's warps share one such square and
// split its depth, so that every multiprocessor still has a block.
#include "device/base/early_launch.cuh"
#include "device/base/mma.cuh"
#include "device/base/spread.cuh"
#include "ops/fused_moe/fused_moe.h"

namespace thor_trt::fused_moe {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarp, kSquare = 32;
constexpr int kSharedBytes = 96 << 10;

template <int kTokens, int kExperts, int kStageChunks>
__global__ __launch_bounds__(kThreads) void moe_router_kernel(const __grid_constant__ Moe moe,
                                                              const Matrix x) {
  constexpr int kRows = kTokens + kExperts, kAcross = kExperts / kSquare;
  constexpr int kSquares = kTokens / kSquare * kAcross, kSplits = kWarps / kSquares;
  using Stage = Words<4>[kRows][kStageChunks];
  constexpr int kStages = kSharedBytes / sizeof(Stage), kRowsAtOnce = kThreads / kStageChunks;
  Stage* stages = dynamic_shared<Stage>();
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int tokens = x.rows, experts = moe.router.rows, chunks = x.row_bytes() / kChunkBytes;
  const int first_token = blockIdx.y * kTokens, first_expert = blockIdx.x * kExperts;

  // Rows past either matrix's end repeat its last.
  const int own_row = threadIdx.x / kStageChunks, own_chunk = threadIdx.x % kStageChunks;
  const uint8_t* sources[kRows / kRowsAtOnce];
#pragma unroll
  for (int i = 0; i < kRows / kRowsAtOnce; ++i) {
    const int row = own_row + i * kRowsAtOnce;
    sources[i] =
        i < kTokens / kRowsAtOnce
            ? x.data + min(first_token + row, tokens - 1) * x.row_bytes()
            : moe.router.data + min(first_expert + row - kTokens, experts - 1) * x.row_bytes();
  }
  const int steps = ceil_div(chunks, kStageChunks);
  const auto fill = [&](int step) {
    const int chunk = step * kStageChunks + own_chunk;
#pragma unroll
    for (int i = 0; i < kRows / kRowsAtOnce && step < steps; ++i) {
      copy_chunk_async(&stages[step % kStages][own_row + i * kRowsAtOnce][own_chunk ^ own_row % 8],
                       sources[i] + min(chunk, chunks - 1) * kChunkBytes, chunk < chunks);
    }
    commit_copies();
  };

  wait_for_previous_kernel();
  for (int step = 0; step < kStages - 1; ++step) fill(step);

  const int square = warp % kSquares, split = warp / kSquares;
  const int token_row = square / kAcross * kSquare + lane % 16;
  const int expert_row = kTokens + square % kAcross * kSquare + lane % 16;
  float sums[2][4][4] = {};
  for (int step = 0; step < steps; ++step) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    fill(step + kStages - 1);
    const Stage& stage = stages[step % kStages];
#pragma unroll
    for (int i = 0; i < kStageChunks; i += 2 * kSplits) {
      const int chunk = (i + 2 * split + lane / 16) ^ lane % 8;
      const Words<4> a[] = {load_matrices(&stage[token_row][chunk]),
                            load_matrices(&stage[token_row + 16][chunk])};
      const Words<4> b[] = {load_matrices(&stage[expert_row][chunk]),
                            load_matrices(&stage[expert_row + 16][chunk])};
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const int m = j / 4, n = j % 4;
        mma_16x8x16<true>(sums[m][n], a[m], b[n / 2][n % 2], b[n / 2][2 + n % 2]);
      }
    }
  }

  auto* partial = reinterpret_cast<float (*)[kSquare][kSquare + 8]>(stages);  // For each warp.
  __syncthreads();
#pragma unroll
  for (int j = 0; j < 16; ++j) {
    const int m = j / 8, half = j / 4 % 2, n = j % 4;
    store(&partial[warp][16 * m + 8 * half + lane / 4][8 * n + lane % 4 * 2],
          Floats<2>{sums[m][n][2 * half], sums[m][n][2 * half + 1]});
  }
  __syncthreads();
#pragma unroll 4
  for (int i = threadIdx.x; i < kTokens * kExperts; i += kThreads) {
    const int token = i / kExperts, expert = i % kExperts;
    const int first_warp = token / kSquare * kAcross + expert / kSquare;
    float sum = 0;
#pragma unroll
    for (int j = 0; j < kWarps; j += kSquares) {
      sum += partial[first_warp + j][token % kSquare][expert % kSquare];
    }
    if (first_token + token < tokens && first_expert + expert < experts) {
      moe.logits[(first_token + token) * experts + first_expert + expert] = sum;
    }
  }
}

template <int kTokens, int kExperts, int kStageChunks>
void launch(const Moe& moe, const Sorted& sorted, const Gpu& gpu, Stream stream) {
  const dim3 grid(ceil_div(moe.router.rows, kExperts), ceil_div(moe.x.rows, kTokens));
  const auto kernel = moe_router_kernel<kTokens, kExperts, kStageChunks>;
  const int shared_bytes = shared_bytes_to_spread(kernel, grid.x * grid.y, kSharedBytes, gpu);
  launch_early(kernel, grid, kThreads, shared_bytes, gpu, stream, moe, sorted.normalised);
}

}  // namespace

void score_experts(const Moe& moe, const Sorted& sorted, const Gpu& gpu, Stream stream) {
  const int squares = ceil_div(moe.router.rows, kSquare) * ceil_div(moe.x.rows, kSquare);
  squares <= 3 * gpu.multiprocessors ? launch<kSquare, kSquare, 16>(moe, sorted, gpu, stream)
                                     : launch<128, 64, 8>(moe, sorted, gpu, stream);
}

}  // namespace thor_trt::fused_moe
