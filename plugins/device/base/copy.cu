// A kernel rather than cudaMemcpyAsync, so that a captured op holds only kernels.
#include "device/base/copy.h"
#include "device/base/launch.cuh"

namespace thor_trt {
namespace {

constexpr int kThreads = 256, kBlocksPerMultiprocessor = 8;

__global__ void __launch_bounds__(kThreads)
    copy_kernel(uint4* __restrict__ target, const uint4* __restrict__ source, int64_t count) {
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += gridDim.x * kThreads) {
    target[i] = source[i];
  }
}

}  // namespace

void copy_unless_same(void* target, const void* source, int64_t bytes, const Gpu& gpu,
                      Stream stream) {
  if (target == source) return;
  launch_kernel(copy_kernel, kBlocksPerMultiprocessor * gpu.multiprocessors, kThreads, 0, stream,
                static_cast<uint4*>(target), static_cast<const uint4*>(source),
                bytes / int64_t{sizeof(uint4)});
}

}  // namespace thor_trt
