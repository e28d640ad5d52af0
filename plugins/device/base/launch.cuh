// Launches a kernel and reports its failure.
#pragma once

#include "core/cuda_check.cuh"
#include "core/gpu.h"

namespace thor_trt {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

// The most dynamic shared memory that a block of `kernel` can have.
template <class Kernel>
int shared_memory_left(Kernel kernel) {
  int device = 0, most = 0;
  cudaFuncAttributes attributes{};
  check_cuda(cudaGetDevice(&device), "found no GPU");
  check_cuda(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
             "could not query the GPU");
  check_cuda(cudaFuncGetAttributes(&attributes, kernel), "could not load a kernel");
  return most - static_cast<int>(attributes.sharedSizeBytes);
}

// The limit is the kernel's, not the launch's, so it must not fall while another thread launches.
template <class Kernel>
void allow_all_shared_memory(Kernel kernel) {
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  shared_memory_left(kernel)),
             "could not raise a kernel's shared memory");
}

// For kernels with at most 16 KiB of static shared memory, which counts towards the default 48.
template <class Kernel>
void allow_shared_memory(Kernel kernel, int bytes) {
  constexpr int kAlwaysAllowed = 32 << 10;
  if (bytes > kAlwaysAllowed) allow_all_shared_memory(kernel);
}

// How many blocks of `kernel` the whole GPU runs at once.
template <class Kernel>
int resident_blocks(Kernel kernel, int threads, int shared_bytes, const Gpu& gpu) {
  allow_all_shared_memory(kernel);  // Past the limit, static memory included, the answer is 0.
  int blocks = 0;
  check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, shared_bytes),
             "could not size a kernel's grid");
  require(blocks > 0, "a block with ", shared_bytes,
          " bytes of shared memory does not fit the GPU");
  return blocks * gpu.multiprocessors;
}

template <class Kernel, class... Args>
void launch_kernel(Kernel kernel, dim3 grid, int threads, int shared_bytes, Stream stream,
                   const Args&... args) {
  allow_shared_memory(kernel, shared_bytes);
  kernel<<<grid, threads, shared_bytes, static_cast<cudaStream_t>(stream)>>>(args...);
  check_cuda(cudaGetLastError(), "a kernel did not launch");
}

}  // namespace thor_trt
