// The convolution of a decode step, for one head's q, k and v.
#pragma once

#include "ops/gated_delta_net/head_state.cuh"

namespace thor_trt::gated_delta_net {

using Features = Floats<kLaneFeatures>;

enum Field { kQ, kK, kV, kFields };

// Where a block's channels lie.
struct Channels {
  int64_t slot;
  int key_head, head;

  __device__ int first(const Layer& layer, int field) const {
    return (field * layer.key_heads + (field == kV ? head : key_head)) * kWidth;
  }
  __device__ int64_t state_row(const Layer& layer, int field, int row) const {
    return (slot * layer.conv_rows() + row) * layer.conv_width() + first(layer, field);
  }
};

// The convolution's inputs pass through shared memory, since the registers are full of the state.
// Each method is for one warp and one field.
template <int kTokens>
class alignas(kChunkBytes) StepWindow {
 public:
  // The fetches are asynchronous.
  __device__ void fetch_history(const Layer& layer, const Channels& at, int field, int begin,
                                int end) {
    const uint16_t* source = layer.conv_state + at.state_row(layer, field, 0);
    fetch_rows(rows_[field], source, layer.conv_width(), begin, end);
  }

  __device__ void fetch_tokens(const Layer& layer, const Channels& at, int field, int tokens) {
    const uint16_t* x = layer.x + int64_t{blockIdx.y} * tokens * layer.x_columns;
    const int channel = at.first(layer, field);
    fetch_rows(rows_[field] + kStateRows, x + channel, layer.x_columns, 0, tokens);
    fetch_rows(weights_[field], layer.conv_weight + channel * kTaps, kWidth, 0, kTaps);
  }

  // A lane's features of token `t`. The history starts at the row `accepted`, or is zero if that
  // is negative.
  __device__ Features convolve(int field, int accepted, int t) const {
    const int feature = lane_index() * kLaneFeatures;
    const auto weights = unpack_bf16(
        load<Words<kLaneFeatures * kTaps / 2>>(&weights_[field][0][0] + feature * kTaps));
    Features sums{};
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      const auto inputs = unpack_bf16(read(field, accepted, t + tap, feature));
#pragma unroll
      for (int c = 0; c < kLaneFeatures; ++c)
        sums[c] = fmaf(weights[c * kTaps + tap], inputs[c], sums[c]);
    }
#pragma unroll
    for (int c = 0; c < kLaneFeatures; ++c) sums[c] = silu(sums[c]);
    return sums;
  }

  // The history after the first token, and then the drafts. With no token, the history as it was.
  __device__ void store_state(const Layer& layer, const Channels& at, int field, int accepted,
                              int length) const {
    const int feature = lane_index() * kLaneFeatures;
    uint16_t* target = layer.next_conv_state + at.state_row(layer, field, 0) + feature;
#pragma unroll
    for (int row = 0; row < kHistory + kTokens - 1; ++row) {
      if (row >= kHistory && row >= kHistory + length - 1) break;
      store(target + row * layer.conv_width(), read(field, accepted, row + (length > 0), feature));
    }
  }

 private:
  static constexpr int kStateRows = kHistory + kMaxDrafts;

  // Half a warp takes a row.
  __device__ static void fetch_rows(uint16_t (*rows)[kWidth], const uint16_t* source,
                                    int64_t stride, int begin, int end) {
    constexpr int kRowLanes = kWarp / 2;
    const int feature = lane_index() % kRowLanes * (kWidth / kRowLanes);
#pragma unroll 1
    for (int row = begin + lane_index() / kRowLanes; row < end; row += 2) {
      copy_chunk_async(rows[row] + feature, source + row * stride + feature);
    }
  }

  // `index` counts through the history and then the tokens.
  __device__ Words<kLaneFeatures / 2> read(int field, int accepted, int index, int feature) const {
    const int row = index + (index < kHistory ? max(accepted, 0) : kStateRows - kHistory);
    const auto words = load<Words<kLaneFeatures / 2>>(rows_[field][row] + feature);
    const bool zero = index < kHistory && accepted < 0;
    return {zero ? 0 : words[0], zero ? 0 : words[1]};
  }

  uint16_t rows_[kFields][kStateRows + kTokens][kWidth];
  uint16_t weights_[kFields][kTaps][kWidth];  // As stored: each channel's taps together.
};

}  // namespace thor_trt::gated_delta_net
