// The running softmax of 16 queries per warp, as mma.sync and wgmma both lay sums out: entry
// 4i + 2h + e is row lane / 4 + 8h, column 8i + 2 (lane % 4) + e.
#pragma once

#include "device/attention_tiles.cuh"
#include "device/launch.cuh"
#include "device/numbers.cuh"

namespace thor_trt {

constexpr int kScoreCount = kKeyBlock / 2, kOutputCount = kHeadWidth / 2;  // Per thread.
using Scores = float[kScoreCount];
using Outputs = float[kOutputCount];

constexpr int row_of(int entry) { return entry / 2 % 2; }

__device__ inline void mask_keys(Scores& scores, int valid_keys) {
  const int valid = valid_keys - threadIdx.x % 4 * 2;
#pragma unroll
  for (int i = 0; i < kScoreCount; ++i) {
    if (i / 4 * 8 + i % 2 >= valid) scores[i] = -INFINITY;
  }
}

// The softmax weights as the left operand of their product with V, four words per instruction.
template <Format kFormat>
using Weights = uint32_t[kScoreCount * element_bits(kFormat) / 32];

class RunningSoftmax {
 public:
  // Scores are in units of `unit`.
  __device__ explicit RunningSoftmax(float unit = 1) : to_exponent_(unit * kLog2EOverRootWidth) {}

  // Masks a block's missing keys and takes in its maxima. Gives the factor by which each row's
  // earlier sums shrink.
  __device__ Floats<2> raise_maxima(Scores& scores, int valid_keys) {
    // The rare branch comes second so that the compiler keeps the maxima ahead of what follows.
    Floats<2> maxima = maxima_with(scores);
    if (valid_keys < kKeyBlock) {
      mask_keys(scores, valid_keys);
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

  // Writes sums * unit / total for the warp's queries from `first_query` on.
  __device__ void write(const Outputs& sums, float unit, const Attention& attention, int batch_head,
                        int first_query) const {
    const int heads = attention.layout.heads, lane = threadIdx.x % kWarp;
    const int batch = batch_head / heads, head = batch_head % heads;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float total = total_[row] + __shfl_xor_sync(kAllLanes, total_[row], 1);
      total += __shfl_xor_sync(kAllLanes, total, 2);
      const float factor = __fdividef(unit, total);
      const int query = first_query + lane / 4 + 8 * row;
      const int64_t index = (int64_t{batch} * attention.queries + query) * heads + head;
      uint8_t* target = attention.out + 2 * (index * kHeadWidth + lane % 4 * 8);
#pragma unroll
      for (int run = 0; run < 4; ++run) {  // See channel_slot.
        Words<4> words;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float* pair = sums + 16 * run + 4 * i + 2 * row;
          words[i] = pack_bf16(pair[0] * factor, pair[1] * factor);
        }
        if (query < attention.queries) store(target + 64 * run, words);
      }
    }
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

// The `index`th key block of a query block.
struct KeyBlock {
  int first_key;
  float value_scale;

  __device__ KeyBlock(const Attention& attention, int batch_head, int query_block, int index) {
    const int count = attention.k.padded_tokens / kKeyBlock;
    const int64_t row =
        int64_t{batch_head} * (attention.q.padded_tokens / kQueryBlock) + query_block;
    if (attention.choice.blocks) index = attention.choice.blocks[row * count + index];
    index = max(0, min(index, count - 1));
    first_key = index * kKeyBlock;
    value_scale = attention.v.scales[batch_head * count + index];
  }
};

__device__ inline float score_unit(const Attention& attention, int batch_head) {
  const int head = batch_head % attention.layout.heads;
  return attention.q.scales[head] * attention.k.scales[head];
}

}  // namespace thor_trt
