// The causal convolution and SiLU of one q or k head's chunk, by four warps.
#pragma once

#include "ops/gated_delta_net/layer.cuh"

namespace thor_trt::gated_delta_net {

constexpr int kTeamThreads = 4 * kWarp;

// A thread's eight tokens of eight channels. Padding is never read.
class Patch {
 public:
  static constexpr int kEdge = 8, kRowLanes = kWidth / kEdge;

  // `head` counts through q and then k.
  __device__ Patch(const Layer& layer, int64_t sequence, int first_token, int length, int head) {
    const int channel = head * kWidth + column(), first = first_token + first_row() - kHistory;
    weights_ = load<Words<kEdge * kTaps / 2>>(layer.conv_weight + channel * kTaps);
    const uint16_t* x = layer.x + (sequence * layer.tokens + first) * layer.x_columns + channel;
#pragma unroll
    for (int i = 0; i < kHistory + kEdge; ++i) {
      rows_[i] = {};
      if (i < kHistory && first < 0) {
        const int64_t row = slot_of(layer, sequence) * layer.conv_rows() + i;
        if (layer.positions[sequence] > 0 && length > 0) {
          rows_[i] = load<Words<4>>(layer.conv_state + row * layer.conv_width() + channel);
        }
      } else if (first + i < length) {
        rows_[i] = load<Words<4>>(x + i * layer.x_columns);
      }
    }
  }

  // Calls `use(row, column, values)` for each token.
  template <class Use>
  __device__ void convolve(Use use) const {
    auto weights = unpack_bf16(weights_);
#pragma unroll
    for (float& weight : weights.items) weight *= 0.5f;
#pragma unroll
    for (int i = 0; i < kEdge; ++i) {
      Floats<kEdge> values{};
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        const auto inputs = unpack_bf16(rows_[i + tap]);
#pragma unroll
        for (int c = 0; c < kEdge; ++c) values[c] += weights[c * kTaps + tap] * inputs[c];
      }
#pragma unroll
      for (int c = 0; c < kEdge; ++c) values[c] = quick_silu(values[c]);
      use(first_row() + i, column(), values);
    }
  }

 private:
  __device__ static int first_row() { return threadIdx.x % kTeamThreads / kRowLanes * kEdge; }
  __device__ static int column() { return threadIdx.x % kRowLanes * kEdge; }

  Words<kEdge * kTaps / 2> weights_;
  Words<4> rows_[kHistory + kEdge];
};

}  // namespace thor_trt::gated_delta_net
