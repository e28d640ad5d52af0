// The online softmax that prefill and decode share: 16 rows a warp, 32 keys a step.
#pragma once

#include "ops/gated_attention/head_row.cuh"

namespace thor_trt::gated_attention {

constexpr int kWarps = 4, kThreads = kWarps * kWarp;
constexpr int kWidthTiles = kWidth / kTileEdge, kStepTiles = kStepKeys / kTileEdge;
constexpr int kTileRowBytes = 2 * kTileEdge;
constexpr int kRowBytes = 2 * kWidth + kChunkBytes;  // A tile's rows fall in different banks.

// A step's keys and then its values. Before the first step, the second stage holds the queries.
struct alignas(kChunkBytes) Stage {
  uint8_t rows[2 * kStepKeys][kRowBytes];
};
constexpr int kSharedBytes = 2 * sizeof(Stage);

// How the steps that every new token sees are shared out. Splits from `used` on have nothing to do.
struct Shares {
  int steps, steps_each, used;

  __device__ Shares(const Span& span, const Splits& splits, int fewest_steps = 1)
      : steps(span.start / kStepKeys + 1),
        steps_each(max((steps + splits.count - 1) / splits.count, fewest_steps)),
        used(span.length ? (steps + steps_each - 1) / steps_each : 0) {}
};

// Keys from `end` on become zeros, since a cache may hold anything there.
__device__ inline void fetch_step(Stage& stage, const Layer& layer, int64_t cache, int step,
                                  int end) {
  const int byte = lane_index() * kChunkBytes;
#pragma unroll
  for (int first = 0; first < kStepKeys; first += kWarps) {
    const int row = first + threadIdx.x / kWarp, key = step * kStepKeys + row;
    const int64_t source = cache + min(key, end - 1) * kWidth + byte / 2;
    copy_chunk_async(&stage.rows[row][byte], layer.keys + source, key < end);
    copy_chunk_async(&stage.rows[kStepKeys + row][byte], layer.values + source, key < end);
  }
  commit_copies();
}

// Sums `kTiles` tiles of the output's columns. A lane has two rows: `sum_row(0)` and `sum_row(2)`.
template <int kTiles>
struct Attender {
  Fragment queries[kWidthTiles];
  TileSums sums[kTiles] = {};
  float peak[2] = {-INFINITY, -INFINITY};
  float lane_total[2] = {};

  __device__ explicit Attender(const uint8_t* first_query) {
#pragma unroll
    for (int j = 0; j < kWidthTiles; ++j) {
      queries[j] = load_tile(first_query + j * kTileRowBytes, kRowBytes);
    }
  }

  // With the same queries.
  __device__ void restart() {
#pragma unroll
    for (int j = 0; j < kTiles; ++j) sums[j] = {};
    peak[0] = peak[1] = -INFINITY;
    lane_total[0] = lane_total[1] = 0;
  }

  __device__ float total(int half) const { return sum_over_lanes<4>(lane_total[half]); }

  // One of the lane's rows, whose columns start at `first_tile`. `total` is that row's.
  __device__ void store_partial(Partial& partial, int half, int first_tile, float total) const {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const float* pair = &sums[i / 2][i % 2 * 4 + 2 * half];
      store(&partial.sums[first_tile * kTileEdge + 8 * i + sum_column(0)],
            Floats<2>{pair[0], pair[1]});
    }
    if (first_tile == 0 && sum_column(0) == 0) {
      partial.peak = peak[half];
      partial.total = total;
    }
  }

  // Each row sees the step's keys up to its `last_key`, and must see one in its first step.
  __device__ void step(const Stage& stage, int first_tile, const int (&last_key)[2]) {
    constexpr float kScale = kLog2OfE / 16;  // 16 = sqrt(kWidth)
    TileSums scores[kStepTiles] = {};
#pragma unroll
    for (int j = 0; j < kWidthTiles; ++j) {
#pragma unroll
      for (int i = 0; i < kStepTiles; ++i) {
        add_product<true>(scores[i], queries[j],
                          load_right(&stage.rows[i * kTileEdge][j * kTileRowBytes], kRowBytes));
      }
    }

    float highest[2] = {peak[0], peak[1]}, shrink[2];
#pragma unroll
    for (int i = 0; i < 8 * kStepTiles; ++i) {
      float& score = scores[i / 8][i % 8];
      const int half = i / 2 % 2, key = i / 8 * kTileEdge + sum_column(i % 8);
      score = key <= last_key[half] ? score * kScale : -INFINITY;
      highest[half] = fmaxf(highest[half], score);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      highest[half] = fmaxf(highest[half], __shfl_xor_sync(kAllLanes, highest[half], 1));
      highest[half] = fmaxf(highest[half], __shfl_xor_sync(kAllLanes, highest[half], 2));
      shrink[half] = fast_exp2(peak[half] - highest[half]);
      peak[half] = highest[half];
      lane_total[half] *= shrink[half];
    }
    if (__any_sync(kAllLanes, shrink[0] != 1 || shrink[1] != 1)) {
#pragma unroll
      for (int i = 0; i < 8 * kTiles; ++i) sums[i / 8][i % 8] *= shrink[i / 2 % 2];
    }

#pragma unroll
    for (int i = 0; i < kStepTiles; ++i) {
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        scores[i][e] = fast_exp2(scores[i][e] - peak[e / 2 % 2]);
        lane_total[e / 2 % 2] += scores[i][e];
      }
      const Fragment weights = pack_bf16<8>(&scores[i][0]);
      const uint8_t* values = &stage.rows[kStepKeys + i * kTileEdge][first_tile * kTileRowBytes];
#pragma unroll
      for (int j = 0; j < kTiles; ++j) {
        add_product<true>(sums[j], weights,
                          load_right_transposed(values + j * kTileRowBytes, kRowBytes));
      }
    }
  }
};

}  // namespace thor_trt::gated_attention
