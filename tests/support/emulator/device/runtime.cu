// The sm_90 functions that stand for Blackwell's instructions. Each module links its own copy.
// Here: a block's start and end, and the conversions.
#include <cuda_fp16.h>

#include "copies.cuh"
#include "issue.cuh"
#include "warps.cuh"

namespace emulator {

constexpr uint32_t kStorages = 4 * 136;  // Four resident blocks on each SM.
static __device__ Storage storages[kStorages];

EMULATOR_ENTRY void emulator_enter(Site site, uint32_t uses_tensor_memory, uint32_t registers,
                                   uint32_t wait_ms, uint32_t strict_waits) {
  if (thread_index() == 0) {
    Block& self = block();
    memset(&self, 0, sizeof self);
    self.deadline_ns = now_ns() + wait_ms * 1'000'000ull;
    self.strict_waits = strict_waits;
    self.largest_allocation = kColumns;
    for (uint16_t& count : self.registers) count = registers;
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.proxy.async;" ::"r"(relay_barrier())
                 : "memory");
    uint32_t index;
    asm("mov.u32 %0, %%smid;" : "=r"(index));
    for (index *= 4; uses_tensor_memory && !self.storage; ++index) {
      Storage& storage = storages[index % kStorages];
      if (!atomicCAS(&storage.in_use, 0, 1)) self.storage = &storage;
      keep_waiting(site, "too many blocks that use tensor memory are resident");
    }
  }
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// The block's last thread stays until the cluster has ended, as the others read its state.
EMULATOR_ENTRY void emulator_leave(Site site) {
  Block& self = block();
  __threadfence();
  if (atomicAdd(&self.threads_left, 1) + 1 < blockDim.x * blockDim.y * blockDim.z) return;
  require(!self.allocated, site, "the block ends without freeing its tensor memory");
  for (uint32_t rank = 0; rank < __clusterSizeInBlocks(); ++rank) {
    Block& other = block(rank);
    require(rank == own_rank() || !find_commit(other, other.demanded, 0), site,
            "missing wait: the block ends before a commit from this rank has reached it", rank);
  }
  for (uint32_t rank = 0; rank < __clusterSizeInBlocks(); ++rank)
    atomicAdd(&block(rank).blocks_left, 1);
  while (*static_cast<volatile uint32_t*>(&self.blocks_left) < __clusterSizeInBlocks())
    keep_waiting(site, "deadlock: this block has ended, but its cluster never did");
  if (self.storage) unlock(self.storage->in_use);
}

EMULATOR_ENTRY uint32_t emulator_to_e2m1x2(Site, uint32_t upper, uint32_t lower) {
  return round_to_e2m1(as_float(upper)) << 4 | round_to_e2m1(as_float(lower));
}

EMULATOR_ENTRY uint32_t emulator_from_e2m1x2(Site, uint32_t pair) {
  const auto half = [](uint32_t code) -> uint32_t {
    return __half_as_ushort(__float2half(widen(code, Format::kE2m1)));
  };
  return half(pair >> 4) << 16 | half(pair);
}

}  // namespace emulator
