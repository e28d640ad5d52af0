// tcgen05.mma, cp and commit only join their block's queue. Nothing runs until some thread blocks
// on an mbarrier that a queued commit signals. Then all the cluster's blocked threads do the work.
#pragma once

#include "execute.cuh"

namespace emulator {

// The lanes in `lanes`, which are converged, take one item each. False if nothing may run.
static __device__ __noinline__ bool help(uint32_t issuer, uint32_t lanes) {
  Block& owner = block(issuer);
  uint32_t head = 0, first = 0, taken = 0;
  bool busy = false;
  if (leads(lanes)) {
    head = owner.head;
    busy = head < owner.demanded;
    if (busy) {
      __threadfence();
      const uint32_t end = __ldcg(&owner.storage->queue[head % kQueueLength].end_item);
      first = owner.claimed_items;
      taken = first < end && owner.head == head ? min(__popc(lanes), end - first) : 0;
      auto* claimed = const_cast<uint32_t*>(&owner.claimed_items);
      if (taken && atomicCAS(claimed, first, first + taken) != first) taken = 0;
    }
  }
  const auto share = [&](uint32_t value) { return __shfl_sync(lanes, value, __ffs(lanes) - 1); };
  head = share(head), first = share(first), taken = share(taken), busy = share(busy);
  if (!taken) return busy;

  __threadfence();
  const Operation operation = owner.storage->operation(head);
  const uint32_t place = __popc(lanes & ((1u << lane_index()) - 1));
  if (place < taken) execute(operation, issuer, first - operation.first_item + place);
  __threadfence();
  __syncwarp(lanes);
  auto* finished = const_cast<uint32_t*>(&owner.finished_items);
  if (leads(lanes) && atomicAdd(finished, taken) + taken == operation.end_item)
    owner.head = head + 1;
  return true;
}

__device__ inline void demand(Block& owner, uint32_t end) {
  atomicMax(const_cast<uint32_t*>(&owner.demanded), end);
}

// The place after the first commit from `first` on that signals this block, or 0. An offset of 0
// stands for any mbarrier.
__device__ inline uint32_t find_commit(Block& owner, uint32_t first, uint32_t offset) {
  const uint32_t tail = owner.tail;
  if (first < tail) __threadfence();
  for (uint32_t index = first; index < tail; ++index) {
    const Operation& queued = owner.storage->queue[index % kQueueLength];
    if (field(__ldcg(&queued.targets), own_rank(), 1) &&
        (!offset || __ldcg(&queued.destination) == offset))
      return index + 1;
  }
  return 0;
}

// Runs after each test of an mbarrier that finds its phase incomplete.
EMULATOR_ENTRY void emulator_blocked(Site site, uint32_t barrier) {
  const uint32_t lanes = __activemask();
  for (uint32_t rank = 0; rank < __clusterSizeInBlocks(); ++rank) {
    Block& owner = block(rank);
    const uint32_t head = owner.head;
    if (head == owner.demanded) {
      if (const uint32_t end = find_commit(owner, head, offset_of(barrier))) demand(owner, end);
    }
    __syncwarp(lanes);
    while (help(rank, lanes))
      keep_waiting(site, "out of time: use smaller shapes, or raise --wait-seconds");
  }
  keep_waiting(site, "deadlock: the mbarrier at this address never completed its phase", barrier);
  __syncwarp(lanes);
}

__device__ inline void enqueue(Operation& operation, uint32_t items) {
  Block& self = block();
  lock(self.issue_lock, operation.site);
  while (self.tail - self.head == kQueueLength) {
    demand(self, self.tail - kQueueLength + 1);
    help(own_rank(), 1u << lane_index());
    keep_waiting(operation.site, "out of time: use smaller shapes, or raise --wait-seconds");
  }
  operation.first_item = self.issued_items;
  operation.end_item = self.issued_items += items;
  self.storage->queue[self.tail % kQueueLength] = operation;
  __threadfence();
  self.tail = self.tail + 1;
  unlock(self.issue_lock);
}

// For a whole warp that is about to use `region` directly.
__device__ inline void require_no_operation_on(Site site, Region region, bool writing) {
  const uint32_t own = own_rank();
  for (uint32_t rank = own & ~1; rank <= (own | 1) && rank < __clusterSizeInBlocks(); ++rank) {
    Block& owner = block(rank);
    const uint32_t head = owner.head, tail = owner.tail;
    if (head < tail) __threadfence();
    for (uint32_t index = head + lane_index(); index < tail; index += 32) {
      const Operation queued = owner.storage->operation(index);
      if (rank != own && queued.blocks == 1) continue;
      require(!region.overlaps(queued.written()), site,
              "missing wait: an unfinished tcgen05.mma or cp writes this column", region.first);
      require(!writing || !(region.overlaps(queued.read(0)) || region.overlaps(queued.read(1))),
              site, "missing wait: an unfinished tcgen05.mma reads this column", region.first);
    }
  }
  __syncwarp();
}

}  // namespace emulator
