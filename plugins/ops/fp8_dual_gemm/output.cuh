// What every dual GEMM kernel shares: the order of its tiles, and how it stores.
#pragma once

#include "device/tile_order.h"
#include "device/weight_strip.cuh"
#include "ops/fp8_dual_gemm/fp8_dual_gemm.h"

namespace thor_trt::fp8_dual_gemm {

inline TileOrder tile_order(const DualGemm& args, int rows, int columns) {
  return {Gemm{args.x, args.gate.weight, {}, args.shards}, rows, columns};
}

// Turns the sums of eight adjacent columns into one product's outputs.
class ChunkScales {
 public:
  using Values = Floats<kChunkValues>;

  __device__ ChunkScales(const Projection& projection, int column) {
    if (column >= projection.weight.rows) return;
    const float* scales = projection.global_scales + column / projection.rows_per_scale;
#pragma unroll
    for (int i = 0; i < kChunkValues; ++i)
      factors_[i] = scales[projection.rows_per_scale == 1 ? i : 0];
    if (projection.bias) bias_ = unpack_bf16(load<Words<4>>(projection.bias + 2 * column));
  }

  __device__ Values operator()(Values y, float row_scale) const {
#pragma unroll
    for (int i = 0; i < kChunkValues; ++i) y[i] = fmaf(y[i] * row_scale, factors_[i], bias_[i]);
    return y;
  }

 private:
  Values factors_{}, bias_{};
};

__device__ inline ChunkScales::Values gated(const DualGemm& args, ChunkScales::Values gate,
                                            const ChunkScales::Values& up) {
  if (args.activation == Activation::kGelu) {
#pragma unroll
    for (int i = 0; i < kChunkValues; ++i) gate[i] = gelu(gate[i]) * up[i];
  } else {
#pragma unroll
    for (int i = 0; i < kChunkValues; ++i) gate[i] *= sigmoid(gate[i]) * up[i];
  }
  return gate;
}

// The factor that `store_output` takes.
__device__ inline float output_factor(const DualGemm& args) {
  return args.out_scale ? reciprocal(*args.out_scale) : 1;
}

__device__ inline void store_output(const DualGemm& args, int row, int column,
                                    const Floats<kChunkValues>& y, float factor) {
  if (row >= args.x.rows || column >= args.gate.weight.rows) return;
  const int64_t element = row * args.gate.weight.rows + column;
  if (args.out_scale) return store(args.out + element, pack_e4m3<kChunkValues>(y.items, factor));
  store(args.out + 2 * element, pack_bf16<kChunkValues>(y.items));
}

}  // namespace thor_trt::fp8_dual_gemm
