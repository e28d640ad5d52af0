// What host code needs to know about the GPU. It includes no CUDA header.
#pragma once

#include <cstdint>

namespace thor_trt {

using Stream = void*;  // A cudaStream_t.

struct Gpu {
  int capability = 0;  // 90 for Hopper, 110 for Thor.
  int multiprocessors = 0;
  int64_t l2_bytes = 0;
  bool has_code = false;  // Whether this build holds kernels for it.
};

// The calling thread's device. Throws Error if there is none. Safe during graph capture.
Gpu current_gpu();

}  // namespace thor_trt
