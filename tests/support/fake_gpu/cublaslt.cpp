// The steps around cuBLASLt. The library itself is cublaslt/library.cpp.
#include <cstdlib>

#include "core/device_memory.h"
#include "fake_gpu.h"
#include "ops/fused_linear/cublaslt/cublaslt_steps.h"

namespace thor_trt::cublaslt {

void find_factors(const Epilogue& epilogue, int calls, Factors* factors, Stream) {
  fake_gpu::count_launch();
  fake_gpu::read(epilogue.row_scales, 4);  // The fake quantiser leaves zero there.
  for (int call = 0; call < calls; ++call) {
    factors->alphas[call] = {epilogue.factor * epilogue.global_scales[call]};
  }
  factors->beta = {epilogue.residual ? 1.0f : 0.0f};
}

// Never the real one, which would take host memory for a GPU's.
std::string library_name() {
  const char* path = std::getenv("THOR_TRT_FAKE_CUBLASLT");
  return path ? path : "libno_cublasLt.so";
}

void beside_any_capture(const std::function<void()>& work) { work(); }

void with_own_memory(int64_t bytes, const std::function<void(uint8_t*, Stream)>& work) {
  int own_stream = 0;
  work(allocate_filled(bytes, 0).get(), &own_stream);
}

}  // namespace thor_trt::cublaslt
