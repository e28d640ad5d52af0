// A warp's choice of one token's experts, where a decode step waits for it.
#pragma once

#include "ops/fused_moe/route.cuh"

namespace thor_trt::fused_moe {

// As `Chooser::pick`, with a far shorter chain of steps. Each lane finds its best logit. The
// `top_k`th of those bounds the choices from below and leaves about a dozen candidates, which are
// ranked by counting. `scratch` is as for Chooser, which takes over if ties or NaNs leave too many
// or too few.
__device__ __forceinline__ int pick_experts(const Moe& moe, int token, uint8_t* scratch) {
  constexpr int kAtOnce = 16;
  struct Candidate {
    float logit;
    int32_t expert;
  };
  struct alignas(kChunkBytes) Lists {
    Floats<kWarp> bests;
    Vector<Candidate, kWarp> candidates;
    int32_t chosen[kWarp], count;
  };
  static_assert(sizeof(Lists) <= Chooser::bytes(1));
  Lists& lists = *reinterpret_cast<Lists*>(scratch);
  const int lane = threadIdx.x % kWarp, experts = moe.router.rows;
  Floats<kAtOnce> logits;
  const auto read = [&](int first) {
    const float* own = moe.logits + (token * experts + first + lane);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      logits[i] = i * kWarp < experts - first - lane ? own[i * kWarp] : NAN;
  };

  float best = -INFINITY;
  int first = 0;
#pragma unroll 1
  for (;; first += kAtOnce * kWarp) {
    read(first);
#pragma unroll
    for (int i = 0; i < kAtOnce; i += 4)
      best =
          fmaxf(best, fmaxf(fmaxf(logits[i], logits[i + 1]), fmaxf(logits[i + 2], logits[i + 3])));
    if (first + kAtOnce * kWarp >= experts) break;
  }
  __syncwarp();
  lists.bests[lane] = best;
  store(&lists.candidates[lane], Floats<2>{NAN, 0});
  lists.count = 0;
  __syncwarp();
  float better[4] = {};
#pragma unroll
  for (int i = 0; i < kWarp; i += 4) {
    const auto others = load<Floats<4>>(&lists.bests[i]);
#pragma unroll
    for (int j = 0; j < 4; ++j) better[j] += others[j] > best ? 1.0f : 0.0f;
  }
  const bool is_high = (better[0] + better[1]) + (better[2] + better[3]) < moe.top_k;
  const uint32_t rank = __reduce_min_sync(kAllLanes, is_high ? score_rank(best) : ~0u);
  const float bound = __uint_as_float(rank >> 31 ? rank & 0x7fffffffu : ~rank);

#pragma unroll 1
  for (;; read(first -= kAtOnce * kWarp)) {
    float own[2] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) own[i % 2] += logits[i] >= bound ? 1.0f : 0.0f;
    const int count = own[0] + own[1];
    Candidate* next = &lists.candidates[0];
    if (count) next += min(atomicAdd(&lists.count, count), kWarp - count);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (logits[i] >= bound)
        store(next++, Words<2>{__float_as_uint(logits[i]), uint32_t(first + lane + i * kWarp)});
    }
    if (first == 0) break;
  }
  __syncwarp();
  const int count = lists.count;
  const Candidate own = lists.candidates[lane];
  if (count < moe.top_k || count > kWarp) {
    __syncwarp();
    return Chooser(scratch).pick(moe, token);
  }
  int place = 0;
#pragma unroll 1
  for (int i = 0; i < count; i += 8) {
    const auto others = load<Vector<Candidate, 8>>(&lists.candidates[i]);
#pragma unroll
    for (int j = 0; j < 8; ++j)
      place += (others[j].logit > own.logit) |
               (others[j].logit == own.logit & others[j].expert < own.expert);
  }
  if (lane < count) lists.chosen[place] = own.expert;
  __syncwarp();
  return lists.chosen[min(lane, moe.top_k - 1)];
}

}  // namespace thor_trt::fused_moe
