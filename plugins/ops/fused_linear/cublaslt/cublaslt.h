// A layer's GEMM through cuBLASLt, with one call for each of a fused matrix's parts.
//
// cuBLASLt scales all of a call's NVFP4 sums by one number. So it applies the epilogue itself only
// if the rows share a scale; otherwise, or if it refuses, a pass over its plain sums does.
#pragma once

#include "core/workspace.h"
#include "device/gemm/gemm.h"
#include "ops/fused_linear/cublaslt/cublaslt_steps.h"

namespace thor_trt::cublaslt {

// Why there is no cuBLASLt with a GEMM in `format` for the current GPU, or null if there is.
const char* refusal(Format format);

class Product {
 public:
  Product(bool rows_share_a_scale, Workspace& workspace);

  // Both take a GEMM with a BF16 output. `tune` reads only its sizes and which pointers are null.
  // `launch` takes the heuristic's first algorithm for a shape that was not tuned.
  void tune(const Gemm& gemm) const;
  void launch(const Gemm& gemm, const Gpu& gpu, Stream stream) const;

 private:
  bool may_fuse(const Gemm& gemm) const;
  bool multiply(const Gemm& gemm, bool fused, Stream stream) const;

  bool rows_share_a_scale_;
  Factors* factors_;
  void* workspace_;
};

}  // namespace thor_trt::cublaslt
