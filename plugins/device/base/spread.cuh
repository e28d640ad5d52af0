// Keeps the blocks of a small grid that starts early from crowding onto a few multiprocessors.
#pragma once

#include <algorithm>

#include "core/tensor.h"
#include "device/base/launch.cuh"

namespace thor_trt {

// Such blocks go wherever there is room first. So each asks for more shared memory than it needs,
// and then no multiprocessor holds more than its share.
template <class Kernel>
int shared_bytes_to_spread(Kernel kernel, int blocks, int needed_bytes, const Gpu& gpu) {
  const int share = ceil_div(blocks, gpu.multiprocessors);
  return std::max(needed_bytes, shared_memory_left(kernel) / (share + 1) + 1024);
}

}  // namespace thor_trt
