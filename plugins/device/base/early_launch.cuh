// Lets a short kernel start while the one before it in the stream ends, from sm_90 on.
#pragma once

#include "device/base/launch.cuh"

namespace thor_trt {

// Until this returns, the previous kernel may still be running; all before that one have ended.
// It then lets the next kernel start. Load nothing before it, not even weights: they are inputs
// like any other, so the previous kernel may be the one that writes them.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// A hint, and safe before the wait: L2 is coherent. The address and size are multiples of 16.
__device__ inline void prefetch_to_l2([[maybe_unused]] const void* address,
                                      [[maybe_unused]] uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

// Likewise for one line, at any address.
__device__ inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Blocks, of which each run of `cluster` along x forms a cluster. More than one needs sm_90.
struct Grid {
  Grid(dim3 blocks, unsigned cluster = 1) : blocks(blocks), cluster(cluster) {}
  Grid(int blocks) : Grid(dim3(blocks)) {}

  dim3 blocks;
  unsigned cluster;
};

// Every thread of `kernel` must call `wait_for_previous_kernel`.
template <class Kernel, class... Args>
void launch_early(Kernel kernel, Grid grid, int threads, int shared_bytes, const Gpu& gpu,
                  Stream stream, const Args&... args) {
  // Always, since these kernels' static memory leaves little of the default limit.
  allow_all_shared_memory(kernel);
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {grid.cluster, 1, 1};
  cudaLaunchConfig_t config{};
  config.gridDim = grid.blocks;
  config.blockDim = threads;
  config.dynamicSmemBytes = shared_bytes;
  config.stream = static_cast<cudaStream_t>(stream);
  config.attrs = attributes;
  config.numAttrs = grid.cluster > 1 ? 2 : gpu.capability >= 90;
  check_cuda(cudaLaunchKernelEx(&config, kernel, args...), "a kernel did not launch");
}

}  // namespace thor_trt
