// For each query tile, the key tiles whose means have the largest product with its own.
//
// A block scores eight query tiles of one head on the tensor cores, its warps taking turns at 16
// key tiles; then each warp chooses for one query tile. Both operands take their channels in the
// order of one 16-byte load, so neither passes through shared memory.
#include "device/attention/attention_tiles.cuh"
#include "device/base/mma.cuh"
#include "device/base/top_k.cuh"
#include "ops/vsa_attention/vsa_attention.h"

namespace thor_trt::vsa_attention {
namespace {

constexpr int kQueryTiles = 8, kThreads = kQueryTiles * kWarp;
constexpr int kLoads = 4;  // Per lane and mean.

__global__ __launch_bounds__(kThreads) void select_tiles_kernel(
    const __grid_constant__ Summary summary, const BlockChoice choice) {
  extern __shared__ uint32_t ranks[];  // [kQueryTiles, tiles]
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int tiles = summary.grid.tiles(), kept = kept_count(choice, tiles);
  const int64_t first_of_head = int64_t{blockIdx.y} * tiles;
  const auto load_mean = [&](int operand, int tile, Words<4>(&chunks)[kLoads]) {
    const uint8_t* mean =
        summary.means[operand] + 2 * kHeadWidth * (first_of_head + min(tile, tiles - 1));
#pragma unroll
    for (int i = 0; i < kLoads; ++i)
      chunks[i] = load<Words<4>>(mean + (4 * i + lane % 4) * kChunkBytes);
  };

  if (kept < tiles) {
    Words<4> query[kLoads], upper[kLoads], lower[kLoads];
    load_mean(0, blockIdx.x * kQueryTiles + lane / 4, query);
    for (int first = 16 * warp; first < tiles; first += 16 * kQueryTiles) {
      load_mean(kKey, first + lane / 4, upper);
      load_mean(kKey, first + lane / 4 + 8, lower);
      float scores[4] = {};
#pragma unroll
      for (int word = 0; word < 4 * kLoads; word += 2) {
        const int i = word / 4, j = word % 4;
        mma_16x8x16<true>(scores, {upper[i][j], lower[i][j], upper[i][j + 1], lower[i][j + 1]},
                          query[i][j], query[i][j + 1]);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int key = first + lane / 4 + i / 2 * 8;
        if (key < tiles) ranks[(lane % 4 * 2 + i % 2) * tiles + key] = score_rank(scores[i]);
      }
    }
    __syncthreads();
  }
  if (const int tile = blockIdx.x * kQueryTiles + warp; tile < tiles) {
    write_block_choice(ranks + warp * tiles, tiles, kept,
                       choice.blocks + (first_of_head + tile) * tiles);
  }
}

}  // namespace

void select_tiles(const Summary& summary, const BlockChoice& choice, Stream stream) {
  const int tiles = summary.grid.tiles();
  const dim3 grid(ceil_div(tiles, kQueryTiles), summary.layout.batch * summary.layout.heads);
  launch_kernel(select_tiles_kernel, grid, kThreads, kQueryTiles * tiles * sizeof(uint32_t), stream,
                summary, choice);
}

}  // namespace thor_trt::vsa_attention
