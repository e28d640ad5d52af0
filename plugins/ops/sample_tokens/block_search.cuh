// A block's sums and searches over weighted ranks. They are in integers, so no order changes them.
#pragma once

#include "device/base/launch.cuh"

namespace thor_trt::sample_tokens {

constexpr int kSearchThreads = 1024;

struct Sums {
  uint64_t before, total;  // Over the earlier threads, and over all.
};

__device__ inline uint64_t warp_running_sum(uint64_t value) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const uint64_t earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (threadIdx.x % kWarp >= distance) value += earlier;
  }
  return value;
}

__device__ inline Sums block_sums(uint64_t value) {
  static_assert(kSearchThreads == kWarp * kWarp);
  __shared__ uint64_t of_warps[kWarp];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const uint64_t in_warp = warp_running_sum(value);
  if (lane == kWarp - 1) of_warps[warp] = in_warp;
  __syncthreads();
  const uint64_t own = of_warps[lane], running = warp_running_sum(own);
  __syncthreads();
  return {__shfl_sync(kAllLanes, running - own, warp) + in_warp - value,
          __shfl_sync(kAllLanes, running, kWarp - 1)};
}

// The largest `value` of the block's threads that have this lane.
__device__ inline uint32_t lane_max(uint32_t value) {
  __shared__ uint32_t of_lanes[kWarp];
  if (threadIdx.x < kWarp) of_lanes[threadIdx.x] = 0;
  __syncthreads();
  atomicMax(&of_lanes[threadIdx.x % kWarp], value);
  __syncthreads();
  return of_lanes[threadIdx.x % kWarp];
}

// Of a warp's values, counting from 1.
__device__ inline uint32_t nth_largest(uint32_t value, int n) {
  for (int i = 1; i < n; ++i) {
    const uint32_t best = __reduce_max_sync(kAllLanes, value);
    if (threadIdx.x % kWarp == __ffs(__ballot_sync(kAllLanes, value == best)) - 1) value = 0;
  }
  return __reduce_max_sync(kAllLanes, value);
}

struct Cut {
  uint32_t rank;
  uint64_t rest;  // Of the goal, which the higher ranks leave to this one.
};

constexpr int kDigitBits = 11, kBins = 1 << kDigitBits;

// Shared memory adds only 32 bits without a loop, so a sum has two halves.
struct Histogram {
  uint32_t low[kBins], high[kBins];
  Cut found;

  __device__ void add(int bin, uint64_t weight) {
    const auto part = static_cast<uint32_t>(weight);
    const uint32_t carry = (weight >> 32) + (atomicAdd(&low[bin], part) + part < part);
    if (carry) atomicAdd(&high[bin], carry);
  }
  __device__ uint64_t operator[](int bin) const { return uint64_t{high[bin]} << 32 | low[bin]; }
};

// The rank at which the weights, from the highest rank down, reach `goal_of(their total)`, which
// must lie between 1 and the total. `for_each(visit)` gives `visit` this thread's share of ranks.
// If all are those of BF16 numbers, the last digit follows from the sign.
template <class ForEach, class Weigh, class Goal>
__device__ Cut find_cut(Histogram& bins, ForEach for_each, Weigh weigh, Goal goal_of,
                        bool are_bf16) {
  static_assert(kBins == 2 * kSearchThreads);
  const int upper = kBins - 1 - 2 * threadIdx.x, lower = upper - 1;
  Cut cut{};
#pragma unroll 1
  for (int unknown_bits = 32; unknown_bits > 0; unknown_bits -= kDigitBits) {
    const int shift = max(0, unknown_bits - kDigitBits);
    if (are_bf16 && shift == 0) {
      if (cut.rank >> 31 == 0) cut.rank |= (1u << unknown_bits) - 1;
      break;
    }
    bins.low[upper] = bins.high[upper] = bins.low[lower] = bins.high[lower] = 0;
    __syncthreads();
    for_each([&](uint32_t rank) {
      if (uint64_t{rank ^ cut.rank} >> unknown_bits == 0)
        bins.add((rank ^ cut.rank) >> shift, weigh(rank));
    });
    __syncthreads();
    const uint64_t first = bins[upper], both = first + bins[lower];
    const Sums sums = block_sums(both);
    const uint64_t goal = unknown_bits == 32 ? goal_of(sums.total) : cut.rest;
    if (sums.before < goal && goal <= sums.before + both) {
      const uint64_t rest = goal - sums.before;
      const uint32_t bin = rest <= first ? upper : lower;
      bins.found = {cut.rank | bin << shift, rest <= first ? rest : rest - first};
    }
    __syncthreads();
    cut = bins.found;
  }
  return cut;
}

}  // namespace thor_trt::sample_tokens
