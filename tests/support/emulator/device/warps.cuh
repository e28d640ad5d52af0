// Instructions that Hopper has, but that could block for ever.
#pragma once

#include "block.cuh"

namespace emulator {

// bar.sync and bar.arrive with a thread count. The word has the phase above the arrivals.
EMULATOR_ENTRY void emulator_named_barrier(Site site, uint32_t waits, uint32_t id,
                                           uint32_t threads) {
  require(id < 16 && threads && threads % 32 == 0, site, "invalid barrier or thread count", id);
  __threadfence_block();
  const uint32_t lanes = __ballot_sync(kWholeWarp, true);
  if (leads(lanes)) {
    volatile uint32_t& word = block().named_barriers[id];
    uint32_t seen, next;
    do {
      seen = word;
      next = field(seen, 0, 16) + 32 == threads ? (seen | 0xffff) + 1 : seen + 32;
    } while (atomicCAS(const_cast<uint32_t*>(&word), seen, next) != seen);
    while (waits && word >> 16 == seen >> 16)
      keep_waiting(site, "deadlock: too few threads came to this named barrier", id);
  }
  __syncwarp(lanes);
  __threadfence_block();
}

// The emulator needs registers in every warp, so setmaxnreg only keeps the accounts.
EMULATOR_ENTRY void emulator_setmaxnreg(Site site, uint32_t increases, int count) {
  require_whole_warp(site, count);
  if (lane_index() == 0) {
    Block& self = block();
    const int growth = count - self.registers[warp_index()];
    require(increases ? growth >= 0 : growth <= 0, site,
            "setmaxnreg goes the wrong way from this count", count - growth);
    for (;;) {
      const int spare = *static_cast<volatile int*>(&self.spare_registers);
      if (spare >= growth && atomicCAS(&self.spare_registers, spare, spare - growth) == spare)
        break;
      keep_waiting(site, "deadlock: other warps never gave up enough registers", count);
    }
    self.registers[warp_index()] = count;
  }
  __syncwarp();
}

}  // namespace emulator
