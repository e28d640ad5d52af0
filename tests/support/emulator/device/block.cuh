// A block's state, and how a kernel fails.
#pragma once

#include <cassert>
#include <cstdio>

#include "layouts.h"

// What the rewritten PTX calls.
#define EMULATOR_ENTRY extern "C" __device__ __noinline__

namespace emulator {

using Site = const char*;  // The instruction, and where it is in the source.
struct Storage;

constexpr uint32_t kWholeWarp = ~0u;
constexpr int kRankShift = 24;  // A shared address has its block's rank in the top byte.

// Kernels may take all the shared memory there is, so this lives in the upper half of the
// kilobyte that CUDA sets aside in every block.
constexpr uint32_t kBlockAddress = 512, kReservedBytes = 1024;

struct Block {
  uint64_t relay_barrier;
  uint64_t deadline_ns;
  Storage* storage;
  uint32_t strict_waits;
  uint32_t relay_lock, relay_phase;
  uint32_t threads_left, blocks_left;  // Those that have reached their end.

  // Operations [head, tail) are unfinished, and those before `demanded` may run.
  volatile uint32_t head, tail, demanded;
  volatile uint32_t claimed_items, finished_items;
  uint32_t issued_items, issue_lock;

  volatile uint32_t allocated;  // A bit for every 32 columns.
  volatile uint32_t pair_meetings;
  uint32_t largest_allocation;  // That is still allowed.

  uint32_t named_barriers[16];
  int spare_registers;
  uint16_t registers[32];  // Per thread, for each warp.
};
static_assert(kBlockAddress + sizeof(Block) <= kReservedBytes);

__device__ inline uint32_t own_rank() { return __clusterRelativeBlockRank(); }
__device__ inline uint32_t thread_index() {
  return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
}
__device__ inline uint32_t lane_index() { return thread_index() % 32; }
__device__ inline uint32_t warp_index() { return thread_index() / 32; }
__device__ inline bool leads(uint32_t lanes) { return lane_index() == __ffs(lanes) - 1; }

__device__ inline uint32_t offset_of(uint32_t address) { return field(address, 0, kRankShift); }
__device__ inline uint32_t address_in(uint32_t rank, uint32_t address) {
  return rank << kRankShift | offset_of(address);
}

template <class T>
__device__ inline T* shared_pointer(uint32_t rank, uint32_t address) {
  uint64_t pointer;
  asm("cvta.shared::cluster.u64 %0, %1;"
      : "=l"(pointer)
      : "l"(uint64_t{address_in(rank, address)}));
  return reinterpret_cast<T*>(pointer);
}

__device__ inline Block& block(uint32_t rank = own_rank()) {
  return *shared_pointer<Block>(rank, kBlockAddress);
}

__device__ inline uint64_t now_ns() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

static __device__ uint32_t failed_cluster, reports;

// Every failing warp of the first failing cluster reports, as a deadlock has several sides.
static __device__ __noinline__ void fail(Site site, const char* reason, uint64_t value) {
  constexpr uint64_t kPatienceNs = 50'000'000;
  constexpr uint32_t kMostReports = 32;
  const dim3 id = __clusterIdx(), size = __clusterGridDimInClusters();
  const uint32_t cluster = 1 + id.x + size.x * (id.y + size.y * id.z);
  const uint32_t earlier = atomicCAS(&failed_cluster, 0, cluster);
  uint32_t report = kMostReports;
  if ((!earlier || earlier == cluster) && leads(__activemask())) report = atomicAdd(&reports, 1);
  if (report < kMostReports) {
    printf("emulator: %s (0x%llx) | block %d,%d,%d thread %d | %s\n", reason, value, blockIdx.x,
           blockIdx.y, blockIdx.z, thread_index(), site);
  }
  const uint64_t end = now_ns() + kPatienceNs * (report ? 20 : 1);
  while (now_ns() < end) continue;
  if (!report) __assert_fail(reason, "emulator", 0, site);
  __trap();
}

__device__ inline void require(bool condition, Site site, const char* reason, uint64_t value = 0) {
  if (!condition) fail(site, reason, value);
}

// One turn of a waiting loop. It does not sleep: warps that slept while diverged have hung.
__device__ inline void keep_waiting(Site site, const char* reason, uint64_t value = 0) {
  require(now_ns() < block().deadline_ns, site, reason, value);
}

__device__ inline void lock(uint32_t& word, Site site) {
  while (atomicCAS(&word, 0, 1))
    keep_waiting(site, "deadlock: another thread is stuck in this step");
  __threadfence();
}

__device__ inline void unlock(uint32_t& word) {
  __threadfence();
  atomicExch(&word, 0);
}

// For .sync.aligned instructions.
__device__ inline void require_whole_warp(Site site, uint32_t operand) {
  const uint32_t agreeing = __match_any_sync(kWholeWarp, operand);
  require(agreeing == kWholeWarp, site, "needs a whole warp with the same operands", agreeing);
}

}  // namespace emulator
