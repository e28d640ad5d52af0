// Vector loads and stores, and asynchronous copies to shared memory.
#pragma once

#include <cstdint>

namespace thor_trt {

constexpr int kChunkBytes = 16;  // The widest access of one thread.

template <class T, int kCount>
struct alignas(sizeof(T) * kCount < kChunkBytes ? sizeof(T) * kCount : kChunkBytes) Vector {
  T items[kCount];

  __device__ T& operator[](int i) { return items[i]; }
  __device__ const T& operator[](int i) const { return items[i]; }
};

template <int kCount>
using Words = Vector<uint32_t, kCount>;
template <int kCount>
using Floats = Vector<float, kCount>;

template <class T>
__device__ T load(const void* address) {
  return *static_cast<const T*>(address);
}

template <class T>
__device__ void store(void* address, const T& value) {
  *static_cast<T*>(address) = value;
}

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The block's dynamic shared memory; all lanes must call this together. The shuffle stops the
// compiler from working the address out again, from a slow special register, inside hot loops.
template <class T = uint8_t>
__device__ T* dynamic_shared() {
  extern __shared__ __align__(1024) uint8_t dynamic_memory[];
  return static_cast<T*>(
      __cvta_shared_to_generic(__shfl_sync(~0u, shared_address(dynamic_memory), 0)));
}

// Writes zeros, and reads nothing, unless `valid`.
__device__ inline void copy_chunk_async(void* shared, const void* global, bool valid = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(global), "r"(valid ? kChunkBytes : 0)
               : "memory");
}

__device__ inline void copy_word_async(void* shared, const void* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(shared)), "l"(global)
               : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPendingGroups>
__device__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPendingGroups) : "memory");
}

}  // namespace thor_trt
