#include "device/gemm/gemm_sm110.cuh"

namespace thor_trt {

template void gemm_sm110<0>(const Gemm&, const Gpu&, Stream);

}  // namespace thor_trt
