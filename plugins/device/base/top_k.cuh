// A warp's choice of the best entries in a row of scores.
#pragma once

#include "device/base/launch.cuh"

namespace thor_trt {

// Orders as the score does, with both zeros equal.
__device__ inline uint32_t score_rank(float score) {
  const uint32_t bits = __float_as_uint(__fadd_rn(score, 0));
  return bits & 0x80000000u ? ~bits : bits | 0x80000000u;
}

// Writes the indices of the `kept` highest `ranks` in ascending order. Ties go to the earlier.
// Whatever the ranks, it writes exactly `kept` of them.
__device__ inline void write_top_k(const uint32_t* ranks, int count, int kept, int32_t* chosen) {
  const int lane = threadIdx.x % kWarp;
  const auto count_if = [&](auto holds) {
    int found = 0;
    for (int i = lane; i < count; i += kWarp) found += holds(ranks[i]);
    return __reduce_add_sync(kAllLanes, found);
  };

  uint32_t threshold = 0;  // Grows, bit by bit, to the lowest rank that is kept.
  for (uint32_t bit = 1u << 31; bit; bit /= 2) {
    const int reaching = count_if([&](uint32_t rank) { return rank >= (threshold | bit); });
    if (reaching >= kept) threshold |= bit;
    if (reaching == kept) break;
  }

  int ties_left = kept - count_if([&](uint32_t rank) { return rank > threshold; });
  const unsigned earlier = (1u << lane) - 1;
  for (int first = 0; first < count; first += kWarp) {
    const int index = first + lane;
    const bool tied = index < count && ranks[index] == threshold;
    const unsigned ties = __ballot_sync(kAllLanes, tied);
    const bool taken =
        tied ? __popc(ties & earlier) < ties_left : index < count && ranks[index] > threshold;
    const unsigned takers = __ballot_sync(kAllLanes, taken);
    if (taken) chosen[__popc(takers & earlier)] = index;
    chosen += __popc(takers);
    ties_left -= __popc(ties);
  }
}

// Fills a whole row of a BlockChoice. With everything kept it does not read `ranks`.
__device__ inline void write_block_choice(const uint32_t* ranks, int count, int kept,
                                          int32_t* row) {
  if (kept < count) write_top_k(ranks, count, kept, row);
  for (int i = (kept < count ? kept : 0) + threadIdx.x % kWarp; i < count; i += kWarp) {
    row[i] = kept < count ? -1 : i;
  }
}

}  // namespace thor_trt
