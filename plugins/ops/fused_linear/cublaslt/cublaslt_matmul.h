// One cuBLASLt call: out = epilogue(alpha * x @ weight.T + beta * residual).
//
// cuBLASLt's matrices are column-major, so it computes out.T, with the weight as its transposed A.
// That is the one layout that its FP4 and FP8 kernels take, and it tiles block scales as we do.
#pragma once

#include <memory>
#include <vector>

#include "core/gpu.h"
#include "device/base/matrix.h"
#include "ops/fused_linear/cublaslt/cublaslt_api.h"

namespace thor_trt::cublaslt {

constexpr int64_t kWorkspaceBytes = 32 << 20;  // As cuBLAS recommends from Hopper on.

struct Operands {
  Matrix x, weight;
  uint8_t* out = nullptr;  // BF16, as are the next two.
  const uint8_t* residual = nullptr;
  const uint8_t* bias = nullptr;
  int64_t out_pitch = 0;  // In elements; also the residual's.
  bool gelu = false;
  // On the device. Without them alpha is 1, and beta is 1 if there is a residual.
  const float *alpha = nullptr, *beta = nullptr;
};

class Matmul {
 public:
  explicit Matmul(const Operands& operands);

  // The heuristic's suggestions, best first. None if cuBLASLt refuses this call.
  std::vector<Algorithm> algorithms() const;
  bool accepts(const Algorithm& algorithm) const;
  // False if cuBLASLt refuses it only now, as some releases do with a bias.
  bool run(const Algorithm& algorithm, void* workspace, Stream stream) const;

 private:
  using Object = std::shared_ptr<void>;

  Object layout(Format format, int64_t rows, int64_t columns, int64_t pitch) const;

  const Api& api_;
  const Operands operands_;
  Object operation_, weight_, x_, out_;
};

}  // namespace thor_trt::cublaslt
