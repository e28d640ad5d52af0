#include "ops/fused_linear/cublaslt/cublaslt_matmul.h"

#include "ops/fused_linear/cublaslt/cublaslt_steps.h"

namespace thor_trt::cublaslt {
namespace {

constexpr int kMostAlgorithms = 8;

template <class Value>
void set(Api::SetAttribute* function, void* object, Constant attribute, Value value) {
  check_status(function(object, attribute, &value, sizeof value), "setting a cuBLASLt attribute");
}

int32_t epilogue_of(const Operands& operands) {
  const int32_t steps =
      (operands.bias ? CUBLASLT_EPILOGUE_BIAS : 0) | (operands.gelu ? CUBLASLT_EPILOGUE_GELU : 0);
  return steps ? steps : CUBLASLT_EPILOGUE_DEFAULT;
}

// cublasLt.h also gives INVALID_VALUE for a combination of attributes that it lacks. That is taken
// as a refusal only where a plainer call is left to try.
bool is_refusal(int status, const Operands& operands) {
  const bool plain = epilogue_of(operands) == CUBLASLT_EPILOGUE_DEFAULT && !operands.alpha;
  return status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_ARCH_MISMATCH ||
         (status == CUBLAS_STATUS_INVALID_VALUE && !plain);
}

}  // namespace

Matmul::Matmul(const Operands& operands) : api_(api()), operands_(operands) {
  const Matrix &x = operands.x, &weight = operands.weight;
  weight_ = layout(weight.format, weight.columns, weight.rows, weight.columns);
  x_ = layout(x.format, x.columns, x.rows, x.columns);
  out_ = layout(Format::kBf16, weight.rows, x.rows, operands.out_pitch);

  void* operation = nullptr;
  check_status(api_.MatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F),
               "cublasLtMatmulDescCreate");
  operation_ = Object(operation, api_.MatmulDescDestroy);
  const auto describe = [&](Constant attribute, auto value) {
    set(api_.MatmulDescSetAttribute, operation, attribute, value);
  };
  describe(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  describe(CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue_of(operands));
  if (operands.bias) describe(CUBLASLT_MATMUL_DESC_BIAS_POINTER, operands.bias);
  if (operands.alpha) describe(CUBLASLT_MATMUL_DESC_POINTER_MODE, CUBLASLT_POINTER_MODE_DEVICE);
  if (x.format != Format::kNvfp4) return;
  describe(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3);
  describe(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3);
  describe(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, weight.block_scales);
  describe(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, x.block_scales);
}

Matmul::Object Matmul::layout(Format format, int64_t rows, int64_t columns, int64_t pitch) const {
  const Constant type = format == Format::kNvfp4  ? CUDA_R_4F_E2M1
                        : format == Format::kE4m3 ? CUDA_R_8F_E4M3
                                                  : CUDA_R_16BF;
  void* created = nullptr;
  check_status(api_.MatrixLayoutCreate(&created, type, rows, columns, pitch),
               "cublasLtMatrixLayoutCreate");
  return {created, api_.MatrixLayoutDestroy};
}

std::vector<Algorithm> Matmul::algorithms() const {
  void* preference = nullptr;
  check_status(api_.MatmulPreferenceCreate(&preference), "cublasLtMatmulPreferenceCreate");
  const Object owner(preference, api_.MatmulPreferenceDestroy);
  const auto prefer = [&](Constant attribute, auto value) {
    set(api_.MatmulPreferenceSetAttribute, preference, attribute, value);
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspaceBytes);
  // The other ways to split K add their partial sums in BF16.
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  for (Constant operand :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    prefer(operand, static_cast<uint32_t>(kTensorAlignment));
  }

  HeuristicResult results[kMostAlgorithms] = {};
  int count = 0;
  const int status = api_.MatmulAlgoGetHeuristic(api_.handle, operation_.get(), weight_.get(),
                                                 x_.get(), out_.get(), out_.get(), preference,
                                                 kMostAlgorithms, results, &count);
  if (is_refusal(status, operands_)) return {};
  check_status(status, "cublasLtMatmulAlgoGetHeuristic");
  std::vector<Algorithm> found;
  for (int i = 0; i < count; ++i) {
    if (results[i].status == CUBLAS_STATUS_SUCCESS) found.push_back(results[i].algorithm);
  }
  return found;
}

bool Matmul::accepts(const Algorithm& algorithm) const {
  HeuristicResult result{};
  const int status = api_.MatmulAlgoCheck(api_.handle, operation_.get(), weight_.get(), x_.get(),
                                          out_.get(), out_.get(), &algorithm, &result);
  return status == CUBLAS_STATUS_SUCCESS && result.workspace_bytes <= size_t{kWorkspaceBytes};
}

bool Matmul::run(const Algorithm& algorithm, void* workspace, Stream stream) const {
  const Operands& in = operands_;
  const float alpha = 1, beta = in.residual ? 1 : 0;
  int status = CUBLAS_STATUS_SUCCESS;
  beside_any_capture([&] {  // An algorithm's first run loads its code.
    status = api_.Matmul(api_.handle, operation_.get(), in.alpha ? in.alpha : &alpha,
                         in.weight.data, weight_.get(), in.x.data, x_.get(),
                         in.alpha ? in.beta : &beta, in.residual ? in.residual : in.out, out_.get(),
                         in.out, out_.get(), &algorithm, workspace, kWorkspaceBytes, stream);
  });
  if (is_refusal(status, operands_)) return false;
  check_status(status, "cublasLtMatmul");
  return true;
}

}  // namespace thor_trt::cublaslt
