// A block's routing of a decode step's tokens, grouped by expert.
#pragma once

#include "ops/fused_moe/pick_experts.cuh"

namespace thor_trt::fused_moe {

constexpr int kDecodeWarps = 16, kDecodeThreads = kDecodeWarps * kWarp;
static_assert(kGemvRows <= 32, "a token is a bit of a word");
static_assert(kGroupTokens == kMmaTokens);

// Every block finds the same groups: the shared expert's, then the others'.
class Grouper {
 public:
  static constexpr int scratch_bytes(int tokens, int experts) {
    return (tokens < kDecodeWarps ? tokens : kDecodeWarps) * Chooser::bytes(experts);
  }

  // A barrier must follow.
  __device__ void clear() {
#pragma unroll
    for (int i = 0; i < kThreadExperts; ++i) tokens_of_[i * kDecodeThreads + threadIdx.x] = 0;
  }

  // Fills `routing`, and ends with a barrier. Only one block needs to give `terms`.
  __device__ void route(const Moe& moe, uint8_t* scratch, Routing& routing, Terms* terms) {
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, tokens = moe.x.rows;
#pragma unroll 1
    for (int token = warp; token < tokens; token += kDecodeWarps) {
      const int expert = pick_experts(moe, token, scratch + warp * Chooser::bytes(moe.router.rows));
      const float weight = terms ? Chooser::weigh(moe, token, expert).weight : 0;
      if (lane >= moe.top_k) continue;
      if (terms) terms->weights[token][1 + lane] = weight;
      atomicOr(&tokens_of_[expert], 1u << token);
      experts_[token][lane] = expert;
      if (tokens > 1) continue;
      // One token's groups are simply its choices.
      routing.groups[1 + lane] = {expert, static_cast<uint16_t>(1 + lane), 1, {}};
      if (terms) terms->rows[0][lane] = 1 + lane;
      if (lane == 0) routing.groups[0] = {kSharedExpert, 0, 1, {}}, routing.count = 1 + moe.top_k;
    }
    __syncthreads();
    if (tokens == 1) return;

    uint32_t sets[kThreadExperts], own = 0;
#pragma unroll
    for (int i = 0; i < kThreadExperts; ++i) {
      own += size_of(sets[i] = tokens_of_[threadIdx.x * kThreadExperts + i]);
    }
    const uint32_t everyone = ~0u >> (32 - tokens);
    uint32_t place = size_of(everyone) + sum_before(own);
    if (threadIdx.x == kDecodeThreads - 1) {
      routing.count = (place + own) >> kGroupShift;
      add_groups(routing, 0, kSharedExpert, everyone);
    }
#pragma unroll
    for (int i = 0; i < kThreadExperts; ++i) {
      const int expert = threadIdx.x * kThreadExperts + i;
      first_rows_[expert] = place;
      add_groups(routing, place, expert, sets[i]);
      place += size_of(sets[i]);
    }
    __syncthreads();
    if (!terms) return;

    static_assert(kGemvRows * kMaxTopK <= kDecodeThreads);
    const int token = threadIdx.x / kMaxTopK, choice = threadIdx.x % kMaxTopK;
    if (token < tokens && choice < moe.top_k) {
      const int expert = experts_[token][choice];
      const int earlier = __popc(tokens_of_[expert] & ((1u << token) - 1));
      terms->rows[token][choice] = first_rows_[expert] + earlier;
    }
    __syncthreads();
  }

 private:
  static constexpr int kThreadExperts = kMaxExperts / kDecodeThreads;
  // A size or a place counts groups in its high half, and hidden rows in its low half.
  static constexpr int kGroupShift = 16;

  __device__ static uint32_t size_of(uint32_t tokens) {
    const uint32_t rows = __popc(tokens);
    return ceil_div(rows, kGroupTokens) << kGroupShift | rows;
  }

  __device__ static void add_groups(Routing& routing, uint32_t place, int expert, uint32_t tokens) {
#pragma unroll 1
    for (; tokens; place += 1 << kGroupShift | kGroupTokens) {
      Routing::Group& group = routing.groups[place >> kGroupShift];
      int rows = 0;
#pragma unroll 1
      for (; tokens && rows < kGroupTokens; ++rows, tokens &= tokens - 1) {
        group.tokens[rows] = __ffs(tokens) - 1;
      }
      group.expert = expert;
      group.first_row = static_cast<uint16_t>(place);
      group.rows = rows;
    }
  }

  // The sum over all earlier threads.
  __device__ uint32_t sum_before(uint32_t value) {
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
    uint32_t sum = value;
#pragma unroll
    for (int step = 1; step < kWarp; step *= 2) {
      const uint32_t other = __shfl_up_sync(kAllLanes, sum, step);
      if (lane >= step) sum += other;
    }
    if (lane == kWarp - 1) warp_totals_[warp] = sum;
    __syncthreads();
    return sum - value + __reduce_add_sync(kAllLanes, lane < warp ? warp_totals_[lane] : 0);
  }

  uint32_t tokens_of_[kMaxExperts];  // A bit for each token that chose the expert.
  uint32_t warp_totals_[kDecodeWarps];
  uint16_t first_rows_[kMaxExperts], experts_[kGemvRows][kMaxTopK];
};

}  // namespace thor_trt::fused_moe
