// A warp's choice of one token's experts.
#pragma once

#include "device/base/rows.cuh"
#include "device/base/top_k.cuh"
#include "device/gemv/weight_strip.cuh"
#include "ops/fused_moe/fused_moe.h"

namespace thor_trt::fused_moe {

struct Choice {
  int expert;
  float weight;
};

// The logits form runs of 32, and lane r knows the best that is left in run r, so
// each choice takes two reductions and no scan. Decode waits for this, so it is short code too.
class Chooser {
 public:
  static constexpr int kRunsAtOnce = 16;

  // Of shared memory, for one warp.
  static constexpr int bytes(int experts) {
    return round_up(experts, kRunsAtOnce * kWarp) * sizeof(uint32_t);
  }

  __device__ explicit Chooser(void* scratch) : ranks_(static_cast<uint32_t (*)[kWarp]>(scratch)) {}

  // Lane i below `top_k` gets the i-th best expert. They are distinct whatever the logits.
  __device__ Choice choose(const Moe& moe, int token) {
    return weigh(moe, token, pick(moe, token));
  }

  // The same in two steps.
  __device__ int pick(const Moe& moe, int token) {
    const int lane = threadIdx.x % kWarp, count = moe.router.rows;
    const float* logits = moe.logits + token * count;
    uint32_t best = 0;  // No logit has rank 0.
#pragma unroll 1
    for (int first = 0; first * kWarp < count; first += kRunsAtOnce) {
      float loaded[kRunsAtOnce];
#pragma unroll
      for (int i = 0; i < kRunsAtOnce; ++i)
        loaded[i] = logits[min((first + i) * kWarp + lane, count - 1)];
#pragma unroll
      for (int i = 0; i < kRunsAtOnce; ++i) {
        const uint32_t rank = (first + i) * kWarp + lane < count ? score_rank(loaded[i]) : 0;
        const uint32_t highest = __reduce_max_sync(kAllLanes, ranks_[first + i][lane] = rank);
        if (lane == first + i) best = highest;
      }
    }

    int expert = 0;
#pragma unroll 1
    for (int place = 0; place < moe.top_k; ++place) {
      const uint32_t highest = __reduce_max_sync(kAllLanes, best);
      const int run = __reduce_min_sync(kAllLanes, best == highest ? lane : kWarp);
      uint32_t& rank = ranks_[run][lane];
      const int holder = __reduce_min_sync(kAllLanes, rank == highest ? lane : kWarp);
      const uint32_t next = __reduce_max_sync(kAllLanes, rank = lane == holder ? 0 : rank);
      if (lane == run) best = next;
      if (lane == place) expert = run * kWarp + holder;
    }
    return expert;
  }

  __device__ static Choice weigh(const Moe& moe, int token, int expert) {
    const int lane = threadIdx.x % kWarp, count = moe.router.rows;
    const float* logits = moe.logits + token * count;
    const float logit = logits[expert], top = __shfl_sync(kAllLanes, logit, 0);
    const float weight = lane < moe.top_k ? __expf(logit - top) : 0;
    float total = weight;
    if (!moe.renormalise) {
      total = 0;
#pragma unroll 1
      for (int i = lane; i < count; i += kWarp) total += __expf(logits[i] - top);
    }
    return {expert, __fdividef(weight, lane_sum(total))};
  }

 private:
  uint32_t (*ranks_)[kWarp];
};

// The shared expert's weight for a normalised token. Call from a whole warp.
__device__ inline float shared_weight(const Moe& moe, const uint8_t* token) {
  float sum = 0;
#pragma unroll 4
  for (int byte = threadIdx.x % kWarp * kChunkBytes; byte < 2 * moe.x.columns;
       byte += kWarp * kChunkBytes) {
    const auto x = unpack_bf16(load<Words<4>>(token + byte));
    const auto w = unpack_bf16(load<Words<4>>(moe.shared_router + byte));
#pragma unroll
    for (int i = 0; i < kChunkValues; ++i) sum = fmaf(x[i], w[i], sum);
  }
  return sigmoid(lane_sum(sum));
}

}  // namespace thor_trt::fused_moe
