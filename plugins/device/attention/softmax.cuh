// The running softmax of 16 queries per warp, as mma.sync and wgmma both lay sums out: entry
// 4i + 2h + e is row lane / 4 + 8h, column 8i + 2 (lane % 4) + e.
#pragma once

#include "device/attention/attention_tiles.cuh"
#include "device/base/launch.cuh"
#include "device/base/numbers.cuh"

namespace thor_trt {

constexpr int kScoreCount = kKeyBlock / 2, kOutputCount = kHeadWidth / 2;  // Per thread.
using Scores = float[kScoreCount];
using Outputs = float[kOutputCount];

constexpr int row_of(int entry) { return entry / 2 % 2; }

// How many of each tile's keys are real, for a step's two tiles.
struct ValidKeys {
  uint32_t counts;

  ValidKeys() = default;
  constexpr ValidKeys(uint32_t first, uint32_t second) : counts(first | second << 16) {}

  __device__ bool all() const { return counts == ValidKeys(kTileTokens, kTileTokens).counts; }

  __device__ void mask(Scores& scores) const {
    const int first = threadIdx.x % 4 * 2;
    const int limits[] = {static_cast<int>(counts & 0xffff) - first,
                          static_cast<int>(counts >> 16) - first};
#pragma unroll
    for (int i = 0; i < kScoreCount; ++i) {
      const int key = i / 4 * 8 + i % 2;
      if (key % kTileTokens >= limits[key / kTileTokens]) scores[i] = -INFINITY;
    }
  }
};

// Likewise for a step's eight runs, a byte each.
struct ValidRuns {
  Words<2> counts;

  __device__ bool all() const { return (counts[0] & counts[1]) == kRunTokens * 0x01010101u; }

  __device__ void mask(Scores& scores) const {
#pragma unroll
    for (int i = 0; i < kScoreCount; ++i) {
      const int key = i / 4 * 8 + i % 2, run = key / kRunTokens;
      const int limit = (counts[run / 4] >> run % 4 * 8 & 0xff) - threadIdx.x % 4 * 2;
      if (key % kRunTokens >= limit) scores[i] = -INFINITY;
    }
  }
};

// The softmax weights as the left operand of their product with V, four words per instruction.
template <Format kFormat>
using Weights = uint32_t[kScoreCount * element_bits(kFormat) / 32];

class RunningSoftmax {
 public:
  // Scores are in units of `unit`.
  __device__ explicit RunningSoftmax(float unit = 1) : to_exponent_(unit * kLog2EOverRootWidth) {}

  // Masks a block's missing keys and takes in its maxima. Gives the factor by which each row's
  // earlier sums shrink.
  template <class Valid>
  __device__ Floats<2> raise_maxima(Scores& scores, Valid valid) {
    // The rare branch comes second so that the compiler keeps the maxima ahead of what follows.
    Floats<2> maxima = maxima_with(scores);
    if (!valid.all()) {
      valid.mask(scores);
      maxima = maxima_with(scores);
    }
    Floats<2> decay;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      decay[row] = fast_exp2((max_[row] - maxima[row]) * to_exponent_);
      max_[row] = maxima[row];
      total_[row] *= decay[row];
    }
    return decay;
  }

  template <Format kFormat>
  __device__ void weigh(const Scores& scores, Weights<kFormat>& weights) {
    const float offsets[] = {fmaf(-max_[0], to_exponent_, kWeightExponent),
                             fmaf(-max_[1], to_exponent_, kWeightExponent)};
#pragma unroll
    for (int first = 0; first < kScoreCount; first += 8) {
      float w[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        w[i] = fast_exp2(fmaf(scores[first + i], to_exponent_, offsets[row_of(i)]));
        total_[row_of(i)] += w[i];
      }
      if constexpr (kFormat == Format::kE4m3) {
        weights[first / 4] = pack_e4m3(w[0], w[1], w[4], w[5]);
        weights[first / 4 + 1] = pack_e4m3(w[2], w[3], w[6], w[7]);
      } else {
#pragma unroll
        for (int i = 0; i < 8; i += 2) weights[(first + i) / 2] = pack_bf16(w[i], w[i + 1]);
      }
    }
  }

  // What turns each row's sums, which are in units of `unit`, into its result.
  __device__ Floats<2> normalisers(float unit) const {
    Floats<2> factors;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float half = total_[row] + __shfl_xor_sync(kAllLanes, total_[row], 1);
      factors[row] = __fdividef(unit, half + __shfl_xor_sync(kAllLanes, half, 2));
    }
    return factors;
  }

 private:
  __device__ Floats<2> maxima_with(const Scores& scores) const {
    float partial[4] = {max_[0], scores[1], max_[1], scores[3]};
#pragma unroll
    for (int i = 0; i < kScoreCount; ++i) {
      if (i != 1 && i != 3) partial[i % 4] = fmaxf(partial[i % 4], scores[i]);
    }
    Floats<2> maxima;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float largest = fmaxf(partial[2 * row], partial[2 * row + 1]);
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 1));
      maxima[row] = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 2));
    }
    return maxima;
  }

  static constexpr float kLog2EOverRootWidth = 1.4426950409f / 11.3137084990f;
  static constexpr float kWeightExponent = 8;  // Lifts the weights into E4M3's normal range.

  float to_exponent_;
  float max_[2] = {-INFINITY, -INFINITY}, total_[2] = {};
};

}  // namespace thor_trt
