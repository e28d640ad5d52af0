// out = epilogue(a @ b.T), with `a` and `b` in one format.
#pragma once

#include "core/gpu.h"
#include "device/matrix.h"

namespace thor_trt {

// Applied in this order. A null pointer leaves its step out.
struct Epilogue {
  const float* row_scales = nullptr;
  const float* global_scales = nullptr;  // Each for `columns_per_scale` output columns.
  int32_t columns_per_scale = 1;         // 1, or a multiple of 8.
  float factor = 1;
  const uint8_t* bias = nullptr;  // BF16.
  bool gelu = false;
  ModulationRow gate;
  const uint8_t* residual = nullptr;  // BF16, shaped as `out`.
  const float* out_scales = nullptr;  // One divisor per row, unless `out` is BF16.
  Matrix out;
};

struct Gemm {
  Matrix a, b;
  Epilogue epilogue;
  // Split-N: all rows meet one shard of `b` before the next is read, so that it stays in L2.
  int32_t shards = 1;
};

void gemm_portable(const Gemm& gemm, const Gpu& gpu, Stream stream);
void gemm_sm90(const Gemm& gemm, const Gpu& gpu, Stream stream);  // No NVFP4.

}  // namespace thor_trt
