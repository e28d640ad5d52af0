#pragma once

#include <cuda_runtime.h>

#include "core/error.h"

namespace thor_trt {

inline void check_cuda(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // So that a later, unrelated call does not report it again.
  throw Error(concat(what, ": ", cudaGetErrorString(status)));
}

}  // namespace thor_trt
