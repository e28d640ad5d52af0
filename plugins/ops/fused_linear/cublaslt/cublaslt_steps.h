// What the cuBLASLt tactics need from CUDA: two small kernels, and room to time algorithms.
#pragma once

#include <functional>
#include <string>

#include "device/gemm/gemm.h"

namespace thor_trt::cublaslt {

constexpr int kMostCalls = 8;  // For one layer.

// What cuBLASLt multiplies each call's sums by, and the residual.
struct Factors {
  struct alignas(16) Scalar {
    float value;
  };
  Scalar alphas[kMostCalls], beta;
};

// For an epilogue whose rows all have one scale, and which has one global scale for each call.
void find_factors(const Epilogue& epilogue, int calls, Factors* factors, Stream stream);

// `epilogue.out` holds plain sums in BF16. This applies the whole epilogue to them, in place.
void finish_sums(const Epilogue& epilogue, Stream stream);

std::string library_name();

// Runs `work`, which may allocate and wait, without harm to a graph that is being captured.
void beside_any_capture(const std::function<void()>& work);

// Runs `work` with a stream of its own, and memory whose bytes are finite in every format.
void with_own_memory(int64_t bytes, const std::function<void(uint8_t*, Stream)>& work);

}  // namespace thor_trt::cublaslt
