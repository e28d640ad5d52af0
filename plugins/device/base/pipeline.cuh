// Barriers and bulk copies for warp-specialised kernels, from sm_90 on.
#pragma once

#include <cutlass/arch/barrier.h>

#include "device/base/launch.cuh"
#include "device/base/memory.cuh"

namespace thor_trt {

constexpr int kWarpgroup = 4 * kWarp;

// The compiler knows this to be the same across a warp, and so keeps what follows from it uniform.
__device__ inline int warpgroup_index() {
  return __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0);
}

class Barrier {
 public:
  __device__ void init(int arrivals) { barrier_.init(arrivals); }
  __device__ void arrive() { barrier_.arrive(); }
  __device__ void arrive_in_block(uint32_t rank, bool enabled) { barrier_.arrive(rank, enabled); }
  __device__ void arrive_expecting(uint32_t bytes) { barrier_.arrive_and_expect_tx(bytes); }
  __device__ uint64_t* word() { return reinterpret_cast<uint64_t*>(&barrier_); }

  // Traps after some seconds: a fault must end the kernel, not hang the GPU.
  __device__ void wait(uint32_t parity) const {
    asm volatile(
        "{\n"
        ".reg .pred done, late;\n"
        ".reg .u32 start, waited;\n"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@done bra DONE;\n"
        "mov.u32 start, %%globaltimer_hi;\n"  // Counts 4.3 s.
        "RETRY:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@done bra DONE;\n"
        "mov.u32 waited, %%globaltimer_hi;\n"
        "sub.u32 waited, waited, start;\n"
        "setp.gt.u32 late, waited, 2;\n"
        "@!late bra RETRY;\n"
        "trap;\n"
        "DONE:\n"
        "}" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }

 private:
  cutlass::arch::ClusterTransactionBarrier barrier_;
};

// A role's position in a ring of stages.
template <int kStages>
struct RingCursor {
  uint32_t stage = 0, parity = 0;

  __device__ void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};

template <int kStages>
struct RingBarriers {
  Barrier full[kStages], empty[kStages];

  __device__ void init(int producers, int consumers) {
    for (int i = 0; i < kStages; ++i) full[i].init(producers), empty[i].init(consumers);
  }
  __device__ void wait_full(RingCursor<kStages> at) const { full[at.stage].wait(at.parity); }
  __device__ void wait_empty(RingCursor<kStages> at) const { empty[at.stage].wait(at.parity ^ 1); }
};

__device__ inline void bulk_copy(void* shared, const void* global, uint32_t bytes, Barrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(shared_address(&done))
      : "memory");
}

// To the same address, and barrier, in each block of the cluster that `blocks` has a bit for.
__device__ inline void bulk_multicast(void* shared, const void* global, uint32_t bytes,
                                      Barrier& done, uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(shared_address(&done)), "h"(blocks)
      : "memory");
}

}  // namespace thor_trt
