// The passes over memory that put a GEMM's operands into its format.
#pragma once

#include "core/gpu.h"
#include "device/base/matrix.h"

namespace thor_trt {

constexpr int kMaxNormColumns = 8192;
constexpr int kMaxQuantiseColumns =
    24576;  // Above 16384 it needs a GPU with 144 KiB of shared memory.

struct LayerNorm {
  enum class Kind { kNone, kPlain, kAffine, kModulated, kRms } kind = Kind::kNone;
  float epsilon = 0;
  const float* weight = nullptr;  // This if RMS; these two if affine,
  const float* bias = nullptr;
  ModulationRow scale, shift;  // and these two if modulated.
};

// out * row_scales = norm(x), each row scaled to its own maximum or to `bound`.
struct QuantiseRows {
  const uint8_t* x = nullptr;            // BF16, shaped as `out`.
  const int32_t* source_rows = nullptr;  // Optional, without a norm: the row of `x` for each row.
  LayerNorm norm;
  Matrix out;
  const float* bound = nullptr;  // Optional. Larger values saturate.
  float* row_scales = nullptr;   // Not for BF16.

  // Optional: the row scales of the GEMM's result, which will be in E4M3 or the format of `out`.
  const float* hidden_bound = nullptr;
  float* hidden_scales = nullptr;
  bool hidden_is_e4m3 = false;
};

void quantise_rows(const QuantiseRows& args, const Gpu& gpu, Stream stream);
// The same bytes, with Thor's FP4 conversion.
void quantise_rows_sm110(const QuantiseRows& args, const Gpu& gpu, Stream stream);

// e4m3 = round(nvfp4 / kWidenedUnit), for tensor cores that have no FP4.
constexpr float kWidenedUnit = 6;
void widen_nvfp4(const Matrix& nvfp4, const Matrix& e4m3, Stream stream);

}  // namespace thor_trt
