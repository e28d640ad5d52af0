// A block's product of up to 64 tokens with stored weights, two strips for each of its eight warps.
//
// Tokens pass through shared memory and are shared by the warps; weights are widened once, in
// registers, and meet every token there.
#pragma once

#include "device/gemv/weight_strip.cuh"

namespace thor_trt {

class TokenTile {
  static constexpr int kGapBytes = 2 * kChunkBytes;
  static constexpr int kPitch = chunk_offset(32, kGapBytes) + kChunkBytes;  // Two NVFP4 steps.

 public:
  static constexpr int kTokens = 64, kWarps = 8, kThreads = kWarps * kWarp;
  static constexpr int kTiles = kTokens / kMmaTokens;
  static constexpr int kStageBytes = kTokens * kPitch, kSharedBytes = 2 * kStageBytes;

  // Multiplies the first `kUsed` tiles of eight tokens. `fill(target, token, column, valid)` writes
  // a token's eight BF16 values from `column` on, or zeros; it may use asynchronous copies.
  template <Format kFormat, int kUsed, class Fill>
  __device__ __forceinline__ void multiply(const Strip (&strips)[2], int columns, Fill fill) {
    constexpr int kStepChunks = kStepBytes / element_bits(kFormat), kChunks = 2 * kStepChunks;
    constexpr int kDepth = kChunks * kChunkValues, kTileBytes = kMmaTokens * kPitch;
    const auto fill_stage = [&](int stage, int depth) {
      const int chunk = threadIdx.x % kChunks, column = depth + chunk * kChunkValues;
      uint8_t* target = memory_ + stage * kStageBytes + chunk_offset(chunk, kGapBytes);
#pragma unroll 4
      for (int token = threadIdx.x / kChunks; token < kUsed * kMmaTokens;
           token += kThreads / kChunks) {
        fill(target + token * kPitch, token, column, column < columns);
      }
      commit_copies();
    };

    constexpr bool kScaled = kFormat == Format::kNvfp4;
    WeightBatch<2, 1> steps[2];
    steps[0].fetch<kScaled>(strips, 0);
    steps[1].fetch<kScaled>(strips, kStepBytes);
    fill_stage(0, 0);
    for (int depth = 0, stage = 0; depth < columns; depth += kDepth, stage ^= 1) {
      wait_for_copies<0>();
      __syncthreads();
      if (depth + kDepth < columns) fill_stage(stage ^ 1, depth + kDepth);
      const uint8_t* token = memory_ + stage * kStageBytes + threadIdx.x % kWarp / 4 * kPitch;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        steps[i].template multiply<kFormat, kUsed, kGapBytes>(
            sums_, token + chunk_offset(i * kStepChunks, kGapBytes), kTileBytes);
        steps[i].fetch<kScaled>(strips,
                                (depth + kDepth) / 8 * element_bits(kFormat) + i * kStepBytes);
      }
    }
  }

  // Calls `use(token, half, first, second)` with this lane's sums for both strips, in the strips'
  // row `strip_row(row_of_sum(2 * half))`.
  template <class Use>
  __device__ __forceinline__ void for_each_sum(Use use) const {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        use(tile * kMmaTokens + token_of_sum(i), i / 2, sums_[tile][0][i], sums_[tile][1][i]);
      }
    }
  }

  // Shared memory as a matrix of results, from which whole chunks can be stored.
  template <class T>
  __device__ T& result(int token, int column) const {
    return reinterpret_cast<T*>(memory_ + token * kPitch)[column];
  }

 private:
  uint8_t* memory_ = dynamic_shared();
  float sums_[kTiles][2][4] = {};
};

}  // namespace thor_trt
