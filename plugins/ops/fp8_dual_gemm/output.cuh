// What every dual GEMM kernel shares: the order of its tiles, and how it stores.
#pragma once

#include "device/gemm/tile_order.h"
#include "device/gemv/chunk_scales.cuh"
#include "device/gemv/weight_strip.cuh"
#include "ops/fp8_dual_gemm/fp8_dual_gemm.h"

namespace thor_trt::fp8_dual_gemm {

inline TileOrder tile_order(const DualGemm& args, int rows, int columns) {
  return {Gemm{args.x, args.gate.weight, {}, args.shards}, rows, columns};
}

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
