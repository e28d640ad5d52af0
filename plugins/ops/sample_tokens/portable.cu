// Sampling in three kernels. `score` spreads a row over the SMs, and stores each score as a rank,
// an integer in the same order, with the best of every 64. `draw` gives a row one block. The k best
// scores lie in the k best groups, so it reads only those, and finds top-k's and top-p's thresholds
// by their digits, without sorting. `accept` gives a sequence one thread.
#include <cfloat>

#include "device/base/early_launch.cuh"
#include "device/base/top_k.cuh"
#include "ops/sample_tokens/block_search.cuh"
#include "ops/sample_tokens/sample_tokens.h"

namespace thor_trt::sample_tokens {
namespace {

constexpr int kScoreThreads = 256, kScoreIds = 2048;  // Of a block.
constexpr int kAcceptThreads = 32;
constexpr uint32_t kExcludedRank = 0x007fffff;  // Minus infinity's.
constexpr uint32_t kBrokenRank = 0xffffffff;    // For a NaN or plus infinity.
constexpr float kBestWeight = 0x1p40f;          // A row's weights add up within 64 bits.
constexpr uint32_t kInPrompt = 1u << 31;        // Beside the times that the answer has a token.

__device__ float score_of(uint32_t rank) {
  return __uint_as_float(rank & 0x80000000u ? rank & 0x7fffffffu : ~rank);
}

// A row's earlier tokens end with the drafts before it.
__device__ void count_earlier(const Step& step, int row, int first_id, uint32_t* seen) {
  const int sequence = row / step.tokens, position = step.history.positions[sequence];
  const int32_t* known = step.history.tokens + step.history.start_of(sequence);
  const int32_t* fed = step.input_ids + sequence * step.tokens;
  const int prompt_length = step.prompt_lengths[sequence];
  for (int i = threadIdx.x; i < kScoreIds; i += kScoreThreads) seen[i] = 0;
  __syncthreads();
#pragma unroll 4
  for (int i = threadIdx.x; i <= position + row % step.tokens; i += kScoreThreads) {
    const uint32_t id = static_cast<uint32_t>(i <= position ? known[i] : fed[i - position]);
    if (id - first_id >= kScoreIds) continue;
    i < prompt_length ? atomicOr(&seen[id - first_id], kInPrompt)
                      : atomicAdd(&seen[id - first_id], 1);
  }
  __syncthreads();
}

__device__ float penalised(float score, uint32_t seen, const Settings& settings) {
  if (seen) score = score > 0 ? score / settings.repetition : __fmul_rn(score, settings.repetition);
  if (const uint32_t times = seen & ~kInPrompt)
    score -= settings.presence + __fmul_rn(settings.frequency, times);
  return score > FLT_MAX ? FLT_MAX : score;
}

__global__ void __launch_bounds__(kScoreThreads) score_kernel(const Step step) {
  __shared__ uint32_t seen[kScoreIds];
  wait_for_previous_kernel();
  const int row = blockIdx.y, sequence = row / step.tokens, first_id = blockIdx.x * kScoreIds;
  if (row % step.tokens >= step.true_rows(sequence)) return;
  const Settings settings = step.settings[sequence];
  const bool penalises = settings.penalises();
  if (penalises) count_earlier(step, row, first_id, seen);

  constexpr int kEach = kScoreIds / kScoreThreads, kPerGroup = kGroup / kWarp;
  const int start = first_id + threadIdx.x / kWarp * kWarp * kEach + threadIdx.x % kWarp;
  uint32_t ranks[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int id = min(start + i * kWarp, step.vocabulary - 1);
    const float logit = __uint_as_float(step.logits[int64_t{row} * step.vocabulary + id] << 16);
    const bool allowed =
        !step.masks || step.masks[int64_t{row} * step.mask_words() + id / 32] >> id % 32 & 1;
    const float score = penalises ? penalised(logit, seen[id - first_id], settings) : logit;
    ranks[i] = start + i * kWarp > id ? kExcludedRank
               : !(logit < INFINITY)  ? kBrokenRank
               : allowed              ? score_rank(score)
                                      : kExcludedRank;
  }
#pragma unroll
  for (int i = 0; i < kEach; i += kPerGroup) {
    const int group = (start + i * kWarp) / kGroup;
    if (group >= step.groups()) break;
    const int64_t place = int64_t{row} * step.groups() + group;
    uint32_t best = 0;
#pragma unroll
    for (int part = 0; part < kPerGroup; ++part) {
      step.ranks[place * kGroup + part * kWarp + threadIdx.x % kWarp] = ranks[i + part];
      best = max(best, ranks[i + part]);
    }
    best = __reduce_max_sync(kAllLanes, best);
    if (threadIdx.x % kWarp == 0) step.group_ranks[place] = best;
  }
}

// This thread's run of `count` items, for sums in their order.
struct Run {
  __device__ explicit Run(int count) {
    const int each = ceil_div(count, kSearchThreads);
    begin = min(count, threadIdx.x * each);
    end = min(count, begin + each);
  }
  int begin, end;
};

// The tokens of the groups that reach a rank, in the order of their ids.
struct Shortlist {
  __device__ Shortlist(const uint32_t* row_ranks, const uint32_t* group_ranks, int groups,
                       uint32_t least, uint16_t* list)
      : ranks(row_ranks), chosen(list) {
    const Run run(groups);
    int found = 0;
    for (int i = run.begin; i < run.end; ++i) found += group_ranks[i] >= least;
    const Sums sums = block_sums(found);
    list += sums.before;
    for (int i = run.begin; i < run.end; ++i) {
      if (group_ranks[i] >= least) *list++ = i;
    }
    size = sums.total * kGroup;
    __syncthreads();
  }
  __device__ int id(int index) const { return chosen[index / kGroup] * kGroup + index % kGroup; }
  __device__ uint32_t rank(int index) const { return ranks[id(index)]; }

  const uint32_t* ranks;
  const uint16_t* chosen;
  int size;
};

// Takes all that rank above `least`, and the first `ties` at it. One thread writes `token`.
template <class Weigh>
__device__ void pick(const Shortlist& list, uint32_t least, uint64_t ties, Weigh weigh,
                     float uniform, int32_t& token) {
  const Run run(list.size);
  uint64_t own_weight = 0, own_ties = 0;
  for (int i = run.begin; i < run.end; ++i) {
    const uint32_t rank = list.rank(i);
    own_ties += rank == least;
    if (rank > least) own_weight += weigh(rank);
  }
  const Sums above = block_sums(own_weight), tied = block_sums(own_ties);
  const uint64_t tie_weight = weigh(least);
  const auto with_ties = [&](uint64_t sum, uint64_t count) {
    return sum + min(count, ties) * tie_weight;
  };
  const auto fraction = static_cast<uint64_t>(fminf(__saturatef(uniform), 1 - 0x1p-24f) * 0x1p64f);
  const uint64_t goal = __umul64hi(with_ties(above.total, tied.total), fraction);
  uint64_t sum = above.before, count = tied.before;
  if (with_ties(sum, count) > goal || with_ties(sum + own_weight, count + own_ties) <= goal) return;
  for (int i = run.begin; i < run.end; ++i) {
    const uint32_t rank = list.rank(i);
    count += rank == least;
    if (rank > least) sum += weigh(rank);
    if (with_ties(sum, count) > goal) {
      token = list.id(i);
      return;
    }
  }
}

__global__ void __launch_bounds__(kSearchThreads) draw_kernel(const Step step) {
  __shared__ Histogram bins;
  __shared__ uint16_t chosen_groups[kMaxVocabulary / kGroup];
  wait_for_previous_kernel();
  const int row = blockIdx.x, sequence = row / step.tokens, groups = step.groups();
  if (row % step.tokens >= step.true_rows(sequence)) return;
  const Settings settings = step.settings[sequence];
  const float uniform = step.uniforms[row];
  const uint32_t* group_ranks = step.group_ranks + int64_t{row} * groups;
  const auto each_group = [&](auto visit) {
    for (int i = threadIdx.x; i < groups; i += kSearchThreads) visit(group_ranks[i]);
  };

  uint32_t lanes_best = 0;
  each_group([&](uint32_t rank) { lanes_best = max(lanes_best, rank); });
  lanes_best = lane_max(lanes_best);
  const uint32_t best = __reduce_max_sync(kAllLanes, lanes_best);
  if (best > score_rank(FLT_MAX) || best <= kExcludedRank) {
    if (threadIdx.x == 0)
      step.drawn[row] = best <= kExcludedRank && step.masks ? kNoneAllowed : kNotFinite;
    return;
  }

  const bool greedy = !(settings.temperature > 0);
  const bool limited = settings.top_k >= 1 && settings.top_k < step.vocabulary;
  const uint64_t kept = greedy ? 1 : limited ? static_cast<int>(settings.top_k) : step.vocabulary;
  const auto once = [](uint32_t) { return uint64_t{1}; };
  const auto top_k = [&](uint64_t total) { return min(kept, total); };
  const bool are_bf16 = !settings.penalises();
  // At least `kept` tokens reach it. Neighbouring groups have other lanes, so few more do.
  uint32_t least = kept <= kWarp   ? nth_largest(lanes_best, kept)
                   : kept < groups ? find_cut(bins, each_group, once, top_k, are_bf16).rank
                                   : 0;
  least = max(least, kExcludedRank + 1);
  const Shortlist list(step.ranks + int64_t{row} * groups * kGroup, group_ranks, groups, least,
                       chosen_groups);
  const auto each_token = [&](auto visit) {
#pragma unroll 4
    for (int i = threadIdx.x; i < list.size; i += kSearchThreads) {
      if (const uint32_t rank = list.rank(i); rank >= least) visit(rank);
    }
  };
  if (kept > 1 && limited) least = find_cut(bins, each_token, once, top_k, are_bf16).rank;

  const auto share = [&](uint32_t rank) {
    const float below = fmaxf(score_of(rank) - score_of(best), -FLT_MAX);
    return rank == best ? 1 : expf(below / settings.temperature);
  };
  const auto weigh = [&](uint32_t rank) {
    return uint64_t{__float2ull_rn(share(rank) * kBestWeight)};
  };
  uint64_t ties = greedy ? 1 : kMaxVocabulary;
  if (!greedy && settings.top_p < 1) {
    const auto top_p = [&](uint64_t total) {
      const uint64_t goal = __double2ull_ru(double{settings.top_p} * total);
      return min(total, max(uint64_t{1}, goal));
    };
    const Cut cut = find_cut(bins, each_token, weigh, top_p, are_bf16);
    least = cut.rank;
    ties = (cut.rest - 1) / weigh(least) + 1;
  }
  const auto after_min_p = [&](uint32_t rank) {
    return rank != best && share(rank) < settings.min_p ? 0 : weigh(rank);
  };
  pick(list, least, ties, after_min_p, uniform, step.drawn[row]);
}

__global__ void accept_kernel(const Step step) {
  wait_for_previous_kernel();
  const int sequence = blockIdx.x * kAcceptThreads + threadIdx.x;
  if (sequence >= step.history.batch) return;
  const int rows = step.true_rows(sequence), position = step.history.positions[sequence];
  const int32_t *fed = step.input_ids + sequence * step.tokens,
                *stops = step.stops + int64_t{sequence} * step.stop_count;
  int32_t *drawn = step.drawn + sequence * step.tokens, count = 0, status = kEnded;
  while (count < rows) {
    const int32_t token = drawn[count];
    if (token < 0) {
      status = token;
      break;
    }
    ++count;
    step.next_history[step.history.start_of(sequence) + position + count] = token;
    bool ended = position + count + 1 >= step.ends[sequence];
    for (int i = 0; i < step.stop_count; ++i) ended |= stops[i] == token;
    status = ended ? kEnded : kGoesOn;
    if (ended || count == rows || token != fed[count]) break;
  }
  for (int i = count; i < step.tokens; ++i) drawn[i] = 0;
  step.counts[sequence] = count;
  step.status[sequence] = status;
  step.next_positions[sequence] = position + count;
}

}  // namespace

void score(const Step& step, const Gpu& gpu, Stream stream) {
  const dim3 grid(ceil_div(step.vocabulary, kScoreIds), step.rows());
  launch_early(score_kernel, grid, kScoreThreads, /*shared_bytes=*/0, gpu, stream, step);
}

void draw(const Step& step, const Gpu& gpu, Stream stream) {
  launch_early(draw_kernel, step.rows(), kSearchThreads, /*shared_bytes=*/0, gpu, stream, step);
}

void accept(const Step& step, const Gpu& gpu, Stream stream) {
  const int blocks = ceil_div(step.history.batch, kAcceptThreads);
  launch_early(accept_kernel, blocks, kAcceptThreads, /*shared_bytes=*/0, gpu, stream, step);
}

}  // namespace thor_trt::sample_tokens
