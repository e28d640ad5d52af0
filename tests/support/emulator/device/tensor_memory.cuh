// tcgen05.alloc, dealloc, relinquish_alloc_permit, ld, st and wait.
#pragma once

#include "queue.cuh"

namespace emulator {

constexpr uint32_t kAllocationColumns = 32;
constexpr uint32_t kPoison = ~0u;  // NaN in FP32, in 16 and 8 bits, and as a scale.

__device__ inline uint32_t allocation_bits(uint32_t first, uint32_t count) {
  const uint32_t last = (first + count - 1) / kAllocationColumns;
  return (2u << last) - (1u << first / kAllocationColumns);
}

__device__ inline void require_allocated(Site site, uint32_t rank, Region region) {
  require(region.first + region.count <= kColumns &&
              !(allocation_bits(region.first, region.count) & ~block(rank).allocated),
          site, "tensor memory is not all allocated from this column on", region.first);
}

__device__ inline void require_pair(Site site, uint32_t blocks) {
  require(__clusterSizeInBlocks() % blocks == 0, site, "cta_group::2 needs an even cluster size");
}

__device__ inline void meet_peer(Site site, uint32_t blocks) {
  require_pair(site, blocks);
  __threadfence();
  __syncwarp();
  if (blocks == 2 && lane_index() == 0) {
    const uint32_t meeting = block().pair_meetings + 1;
    block().pair_meetings = meeting;
    while (block(own_rank() ^ 1).pair_meetings < meeting)
      keep_waiting(site, "deadlock: the pair's other block never came here");
  }
  __syncwarp();
}

__device__ inline void require_allocation_size(Site site, uint32_t count) {
  require_whole_warp(site, count);
  require(count >= kAllocationColumns && count <= kColumns && __popc(count) == 1, site,
          "the number of columns must be a power of two from 32 to 512", count);
}

// Allocates from the top, to catch a kernel that assumes address 0.
EMULATOR_ENTRY void emulator_alloc(Site site, uint32_t blocks, uint32_t result, uint32_t count) {
  require_allocation_size(site, count);
  Block& self = block();
  require(count <= self.largest_allocation, site,
          "an allocation follows a smaller one, or relinquish_alloc_permit", count);
  int first = kColumns - count;
  while (__any_sync(kWholeWarp, self.allocated & allocation_bits(first, count))) {
    first = (first ? first : kColumns) - count;
    keep_waiting(site, "deadlock: tensor memory has no room for this many columns", count);
  }
  for (uint32_t column = first; column < first + count; ++column) {
    for (uint32_t lane = lane_index(); lane < kLanes; lane += 32)
      self.storage->store({lane, column}, kPoison);
    self.storage->unawaited[column] = {};
  }
  __syncwarp();
  if (lane_index() == 0) {
    self.largest_allocation = count;
    atomicOr(const_cast<uint32_t*>(&self.allocated), allocation_bits(first, count));
    *shared_pointer<uint32_t>(own_rank(), result) = first;
  }
  meet_peer(site, blocks);
}

EMULATOR_ENTRY void emulator_dealloc(Site site, uint32_t blocks, uint32_t address, uint32_t count) {
  require_allocation_size(site, count);
  require(address < kColumns && address % kAllocationColumns == 0, site,
          "tcgen05.alloc did not return this address", address);
  const Region region = Region::at(address, count);
  require_allocated(site, own_rank(), region);
  meet_peer(site, blocks);
  require_no_operation_on(site, region, /*writing=*/true);
  if (lane_index() == 0)
    atomicAnd(const_cast<uint32_t*>(&block().allocated), ~allocation_bits(address, count));
  __syncwarp();
}

EMULATOR_ENTRY void emulator_relinquish(Site site) {
  require_whole_warp(site, 0);
  block().largest_allocation = 0;
}

// Data moves at once. Until the warp waits, its columns are marked, and others may not use them.
EMULATOR_ENTRY void emulator_access(Site site, uint32_t storing, Access shape, uint32_t address,
                                    uint32_t* registers, uint32_t count) {
  require_whole_warp(site, address);
  const Cell origin = cell_at(address), last = register_cell(shape, 31, count - 1);
  require(origin.lane / kWarpLanes == warp_index() % 4 && origin.lane % (last.lane + 1) == 0, site,
          "this warp cannot reach the lanes at this address", address);
  const Region region = Region::at(address, last.column + 1, last.lane < 16);
  require_allocated(site, own_rank(), region);
  require_no_operation_on(site, region, storing);

  Storage& storage = *block().storage;
  const uint32_t warp = 1u << warp_index();
  const uint32_t rivals = block().strict_waits ? 0x11111111u << warp_index() % 4 & ~warp : 0;
  for (uint32_t i = lane_index(); i < region.count; i += 32) {
    const uint32_t column = region.first + i;
    const uint2 others = storage.unawaited_warps({column, 1, region.halves});
    require(!(others.y & rivals), site,
            "missing wait: another warp stored to this column with no tcgen05.wait::st", column);
    require(!storing || !(others.x & rivals), site,
            "missing wait: another warp loaded this column with no tcgen05.wait::ld", column);
    for (int half = 0; half < 2; ++half) {
      if (field(region.halves, half, 1))
        atomicOr(&storage.unawaited[column].warps[storing][half], warp);
    }
  }
#pragma unroll 4
  for (uint32_t i = 0; i < count; ++i) {
    const Cell cell = origin + register_cell(shape, lane_index(), i);
    if (storing) {
      storage.store(cell, registers[i]);
    } else {
      registers[i] = storage.load(cell);
    }
  }
  __threadfence();
  __syncwarp();
}

EMULATOR_ENTRY void emulator_wait(Site site, uint32_t for_stores) {
  require_whole_warp(site, 0);
  for (uint32_t column = lane_index(); column < kColumns; column += 32) {
    for (uint32_t& warps : block().storage->unawaited[column].warps[for_stores])
      atomicAnd(&warps, ~(1u << warp_index()));
  }
  __threadfence();
  __syncwarp();
}

}  // namespace emulator
