// out = epilogue(rms_norm(x) @ weight.T) for a few rows, which meet every weight format as BF16.
#pragma once

#include "core/gpu.h"
#include "device/quantise/quantise.h"

namespace thor_trt {

constexpr int kGemvRows = 32;  // thor_trt.contracts.GEMV_ROWS

// Only BF16 weights can be wider than this, and their GEMM has the same arithmetic.
constexpr bool suits_gemv(const Matrix& x) {
  return x.rows <= kGemvRows && x.columns <= kMaxQuantiseColumns;
}

// A stored matrix with what follows its product. A null pointer leaves its step out.
struct Projection {
  Matrix weight;
  const float* global_scales = nullptr;
  int32_t rows_per_scale = 1;
  const uint8_t* bias = nullptr;  // BF16.
};

struct RmsNorm {
  const float* weight = nullptr;  // Null for no norm.
  float epsilon = 0;
};

enum class Activation { kNone, kSilu, kGelu };

// Applied in this order.
struct Gemv {
  Matrix x;  // BF16.
  RmsNorm norm;
  uint8_t* normalised = nullptr;  // If given, it gets norm(x) in BF16. Not with NVFP4 weights.
  Projection projection;
  Activation activation = Activation::kNone;
  Projection multiplier;  // If it has rows: of the shape and format of `projection`.
  ModulationRow gate;
  const uint8_t* residual = nullptr;  // BF16.
  const float* out_scale = nullptr;   // If given, it divides the output, which is then E4M3.
  bool out_is_float = false;          // Otherwise BF16.
  void* out = nullptr;
};

// A row's result has the same bits whatever the other rows, and however many there are.
void gemv(const Gemv& args, const Gpu& gpu, Stream stream);

}  // namespace thor_trt
