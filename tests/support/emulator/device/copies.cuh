// What Hopper's TMA lacks: 4-bit elements, and signalling the pair's other block.
#pragma once

#include "block.cuh"
#include "map_note.h"

namespace emulator {

__device__ inline MapNote note_of(const char* map) {
  return *reinterpret_cast<const MapNote*>(map + MapNote::kOffset);
}

EMULATOR_ENTRY int emulator_first_coordinate(Site site, const char* map, int coordinate) {
  const MapNote note = note_of(map);
  if (note.signature != MapNote::kSignature || !note.packed_fp4) return coordinate;
  require(coordinate % 2 == 0, site, "a copy starts in the middle of a byte", coordinate);
  return coordinate / 2;
}

__device__ inline void complete_bytes(uint32_t barrier, uint32_t bytes) {
  __threadfence();
  asm volatile("mbarrier.complete_tx.relaxed.cluster.shared::cluster.b64 [%0], %1;" ::"r"(barrier),
               "r"(bytes)
               : "memory");
}

__device__ inline uint32_t relay_barrier() {
  return address_in(own_rank(), kBlockAddress + offsetof(Block, relay_barrier));
}

// A cta_group::2 copy goes to its own block alone and signals the mbarrier that this returns.
EMULATOR_ENTRY uint32_t emulator_begin_relay(Site site, const char* map, uint32_t destination,
                                             uint32_t barrier, uint32_t ranks) {
  require(note_of(map).signature == MapNote::kSignature, site,
          "the tensor map was not made by an emulated object");
  require(destination >> kRankShift == own_rank() && field(ranks, own_rank(), 1), site,
          "a cta_group::2 copy that leaves out its own block is not emulated", ranks);
  require(!(ranks >> __clusterSizeInBlocks()), site, "the copy goes outside the cluster", ranks);
  require(barrier >> kRankShift >> 1 == own_rank() >> 1, site,
          "the mbarrier is outside the pair of blocks", barrier);
  lock(block().relay_lock, site);
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(relay_barrier()),
               "r"(note_of(map).box_bytes)
               : "memory");
  return relay_barrier();
}

// Passes the data on to the other `ranks`, and signals the same member of each one's pair.
EMULATOR_ENTRY void emulator_end_relay(Site site, const char* map, uint32_t destination,
                                       uint32_t barrier, uint32_t ranks) {
  for (uint32_t landed = 0; !landed;) {
    keep_waiting(site, "deadlock: the copy never landed");
    asm volatile(
        "{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
        " selp.b32 %0, 1, 0, p;}"
        : "=r"(landed)
        : "r"(relay_barrier()), "r"(block().relay_phase)
        : "memory");
  }
  block().relay_phase ^= 1;
  unlock(block().relay_lock);
  const uint32_t bytes = note_of(map).box_bytes;
  const uint4* source = shared_pointer<uint4>(own_rank(), destination);
  for (uint32_t rank = 0; ranks >> rank; ++rank) {
    if (!field(ranks, rank, 1)) continue;
    if (rank != own_rank()) {
      uint4* target = shared_pointer<uint4>(rank, destination);
      for (uint32_t i = 0; i < bytes / sizeof(uint4); ++i) target[i] = source[i];
    }
    complete_bytes(address_in((rank & ~1) | field(barrier, kRankShift, 1), barrier), bytes);
  }
}

// clusterlaunchcontrol.try_cancel may always fail, and here it does.
EMULATOR_ENTRY void emulator_try_cancel(Site, uint32_t response, uint32_t barrier,
                                        uint32_t to_all) {
  for (uint32_t rank = 0; rank < __clusterSizeInBlocks(); ++rank) {
    if (!to_all && rank != own_rank()) continue;
    *shared_pointer<uint4>(rank, response) = {};
    complete_bytes(address_in(rank, barrier), sizeof(uint4));
  }
}

EMULATOR_ENTRY void emulator_cancelled_block(Site site) {
  fail(site, "no block was cancelled, so its index is undefined", 0);
}

}  // namespace emulator
