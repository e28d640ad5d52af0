// The parts of the layer's formula that more than one kernel needs.
#pragma once

#include "device/base/early_launch.cuh"
#include "device/base/fragments.cuh"
#include "ops/gated_delta_net/kernels.h"

namespace thor_trt::gated_delta_net {

constexpr float kL2Epsilon = 1e-6f;
constexpr float kQueryScale = 0.08838834764f;  // 1 / sqrt(kWidth)

constexpr int kChunkTiles = kChunkTokens / kTileEdge;
constexpr int kWidthTiles = kWidth / kTileEdge;
constexpr int kTileRowBytes = 2 * kTileEdge;
// Of Q and K in shared memory. The padding puts a tile's rows in different banks.
constexpr int kRowBytes = 2 * kWidth + kChunkBytes;

constexpr int triangle_index(int row, int column) { return row * (row + 1) / 2 + column; }

constexpr int kNoSlot = -1;

// Where a row's states lie. A padding row has none, since its slot may be another row's.
__device__ inline int64_t slot_or_none(const Layer& layer, int slot, int length) {
  return length > 0 && slot >= 0 && slot < layer.pool ? slot : kNoSlot;
}

__device__ inline int64_t slot_of(const Layer& layer, int sequence) {
  return layer.slots ? slot_or_none(layer, layer.slots[sequence], layer.lengths[sequence])
                     : sequence;
}

__device__ inline int true_length(const Layer& layer, int sequence) {
  const int length = min(max(layer.lengths[sequence], 0), layer.tokens);
  return slot_of(layer, sequence) == kNoSlot ? 0 : length;
}

__device__ inline float silu(float x) { return x * logistic(x); }

// SiLU of twice `half`, with one special instruction and not two. It is about as exact as FP16.
__device__ inline float quick_silu(float half) {
  float tanh;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(half));
  return fmaf(half, tanh, half);
}

struct Gate {
  float log2_decay, beta;
};

// Loading is apart from using, so that a kernel can start other loads in between.
struct GateInputs {
  uint16_t b, a;
  float a_log, dt_bias;

  GateInputs() = default;
  __device__ GateInputs(const Layer& layer, int64_t token, int head)
      : b(layer.gates[token * layer.gates_columns + head]),
        a(layer.gates[token * layer.gates_columns + layer.value_heads + head]),
        a_log(layer.a_log[head]),
        dt_bias(layer.dt_bias[head]) {}

  __device__ Gate gate() const {
    constexpr float kSoftplusIsLinear = 20;
    // Nothing survives this decay, and a lower one would cost the running sums their precision.
    constexpr float kLowestLog2 = -64;
    const float x = bf16_to_float(a) + dt_bias;
    const float softplus = x > kSoftplusIsLinear ? x : log1pf(expf(x));
    return {max_or_nan(-kLog2OfE * expf(a_log) * softplus, kLowestLog2),
            logistic(bf16_to_float(b))};
  }
};

// What turns a head's row o, without the query's scale, into its RMS norm.
__device__ inline float norm_factor(float sum_of_squares, float epsilon) {
  return kQueryScale * rsqrtf(sum_of_squares * (kQueryScale * kQueryScale / kWidth) + epsilon);
}

}  // namespace thor_trt::gated_delta_net
