// Turns the sums of eight adjacent columns into a projection's outputs.
#pragma once

#include "device/base/numbers.cuh"
#include "device/gemv/gemv.h"

namespace thor_trt {

class ChunkScales {
  static constexpr int kColumns = 8;

 public:
  using Values = Floats<kColumns>;

  __device__ ChunkScales(const Projection& projection, int column) {
    if (column >= projection.weight.rows) return;
    const float* scales = projection.global_scales + column / projection.rows_per_scale;
#pragma unroll
    for (int i = 0; i < kColumns; ++i) factors_[i] = scales[projection.rows_per_scale == 1 ? i : 0];
    if (projection.bias) bias_ = unpack_bf16(load<Words<4>>(projection.bias + 2 * column));
  }

  __device__ Values operator()(Values y, float row_scale) const {
#pragma unroll
    for (int i = 0; i < kColumns; ++i) y[i] = fmaf(y[i] * row_scale, factors_[i], bias_[i]);
    return y;
  }

 private:
  Values factors_{}, bias_{};
};

}  // namespace thor_trt
