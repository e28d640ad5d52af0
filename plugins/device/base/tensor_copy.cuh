// Loads one box of a tensor map into shared memory, from sm_90 on.
#pragma once

#include <cuda.h>

#include <cute/arch/copy_sm90_tma.hpp>

// This one needs that.
#include <cute/arch/copy_sm100_tma.hpp>

#include "device/base/pipeline.cuh"

namespace thor_trt {

// To the same address, and barrier, in each of a cluster's `kBlocks` blocks.
template <int kBlocks = 1>
__device__ void load_box(void* shared, const CUtensorMap& map, int row, int byte, Barrier& done) {
  constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
  if constexpr (kBlocks == 1) {
    cute::SM90_TMA_LOAD_2D::copy(&map, done.word(), kHint, shared, byte, row);
  } else {
    cute::SM90_TMA_LOAD_MULTICAST_2D::copy(&map, done.word(), (1 << kBlocks) - 1, kHint, shared,
                                           byte, row);
  }
}

// On Thor: into this block, but counted by the barrier of the first block of its pair.
__device__ inline void load_box_for_leader(void* shared, const CUtensorMap& map, int row, int unit,
                                           Barrier& done) {
  constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm100::EVICT_NORMAL);
  cute::SM100_TMA_2SM_LOAD_2D::copy(&map, done.word(), kHint, shared, unit, row);
}

}  // namespace thor_trt
