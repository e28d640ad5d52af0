#include "ops/fp8_dual_gemm/sm110.cuh"

namespace thor_trt::fp8_dual_gemm {

template void dual_gemm_sm110<1>(const DualGemm&, const Gpu&, Stream);

}  // namespace thor_trt::fp8_dual_gemm
