// An asynchronous copy to shared memory by way of L1.
#pragma once

#include "device/base/memory.cuh"

namespace thor_trt {

// As `copy_chunk_async`. It is the faster of the two for a few rows that every block reads, and the
// slower for what is read once.
__device__ inline void copy_cached_chunk_async(void* shared, const void* global, bool valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(global), "r"(valid ? kChunkBytes : 0)
               : "memory");
}

}  // namespace thor_trt
