// Finds, norms and rotates one head of one token.
#pragma once

#include "device/base/fragments.cuh"
#include "ops/gated_attention/kernels.h"

namespace thor_trt::gated_attention {

// The places in the cache of a sequence's new tokens. It has none if its slot is outside the pool.
struct Span {
  int slot, start, length;

  __device__ Span(const Layer& layer, int sequence)
      : slot(layer.slots ? layer.slots[sequence] : sequence),
        start(min(max(layer.positions[sequence], 0), layer.capacity)),
        length(min(max(layer.lengths[sequence], 0), min(layer.tokens, layer.capacity - start))) {
    if (slot < 0 || slot >= layer.pool) length = 0;
  }
};

// `head` counts through the queries, the gates, the keys and the values.
__device__ inline const uint16_t* x_head(const Layer& layer, int64_t sequence, int token,
                                         int head) {
  return layer.x + (sequence * layer.tokens + token) * layer.x_columns() + head * kWidth;
}

__device__ inline int64_t cache_offset(const Layer& layer, int64_t slot, int key_head) {
  return (slot * layer.key_heads + key_head) * layer.capacity * kWidth;
}

// RoPE on one pair of features. `turns` is that pair's entry in `Layer::turns`.
__device__ inline void rotate(float& a, float& b, uint64_t turns, int position) {
  constexpr float kRadiansPerUnit = 6.28318530718f * 0x1p-32f;
  const float angle = static_cast<int32_t>(turns * position >> 32) * kRadiansPerUnit;
  const float cos = __cosf(angle), sin = __sinf(angle), first = a * cos - b * sin;
  b = b * cos + a * sin;
  a = first;
}

// A lane has one rotary pair and six of the other features.
struct LaneFeatures {
  static constexpr int kRuns = (kWidth - 2 * kRotaryPairs) / (2 * kWarp);
  static_assert(kRotaryPairs == kWarp);

  __device__ static int run_start(int run) {
    return 2 * (kRotaryPairs + run * kWarp + lane_index());
  }
};

// A norm's gain and RoPE's frequency, for this lane's features.
struct Rotation : LaneFeatures {
  float pair_gain[2];
  Floats<2> run_gain[kRuns];
  uint64_t turns;
  float epsilon;

  __device__ Rotation(const Layer& layer, const float* gain)
      : pair_gain{gain[lane_index()], gain[kRotaryPairs + lane_index()]},
        turns(layer.turns[lane_index()]),
        epsilon(layer.epsilon) {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) run_gain[i] = load<Floats<2>>(gain + run_start(i));
  }
};

// One head in BF16, spread over a warp.
class HeadRow : LaneFeatures {
 public:
  __device__ HeadRow() : pair_{}, runs_{} {}

  __device__ explicit HeadRow(const uint16_t* row)
      : pair_{row[lane_index()], row[kRotaryPairs + lane_index()]} {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) runs_[i] = load<uint32_t>(row + run_start(i));
  }

  __device__ void norm_and_rotate(const Rotation& rotation, int position) {
    float a = bf16_to_float(pair_[0]), b = bf16_to_float(pair_[1]), squares = a * a + b * b;
    const auto rest = unpack_bf16(runs_);
#pragma unroll
    for (int i = 0; i < 2 * kRuns; ++i) squares += rest[i] * rest[i];
    const float factor = rsqrtf(sum_over_lanes<kWarp>(squares) / kWidth + rotation.epsilon);
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      runs_[i] = pack_bf16(rest[2 * i] * factor * rotation.run_gain[i][0],
                           rest[2 * i + 1] * factor * rotation.run_gain[i][1]);
    }
    a *= factor * rotation.pair_gain[0];
    b *= factor * rotation.pair_gain[1];
    rotate(a, b, rotation.turns, position);
    const uint32_t rotated = pack_bf16(a, b);
    pair_[0] = rotated;
    pair_[1] = rotated >> 16;
  }

  __device__ void store_at(void* target) const {
    auto* row = static_cast<uint16_t*>(target);
    row[lane_index()] = pair_[0];
    row[kRotaryPairs + lane_index()] = pair_[1];
#pragma unroll
    for (int i = 0; i < kRuns; ++i) store(row + run_start(i), runs_[i]);
  }

 private:
  uint16_t pair_[2];
  Words<4> runs_{};  // The first `kRuns` are used.
};

}  // namespace thor_trt::gated_attention
