// One block for each sequence. Its threads try every earlier token as the end of a match.
#include "device/base/early_launch.cuh"
#include "ops/draft_tokens/draft_tokens.h"

namespace thor_trt::draft_tokens {
namespace {

constexpr int kThreads = 1024;

// A match is its length * kMaxHistory + its end, so that the best is the largest. None is 0.
__device__ int best_match(const int32_t* known, int position) {
  __shared__ int of_warps[kThreads / kWarp];
  const int32_t last = known[position];
  int best = 0;
#pragma unroll 4
  for (int end = threadIdx.x; end < position; end += kThreads) {
    if (known[end] != last) continue;
    int length = 1;
    while (length < min(kLongestMatch, end + 1) && known[end - length] == known[position - length])
      ++length;
    if (length >= kShortestMatch) best = max(best, length * kMaxHistory + end);
  }
  best = __reduce_max_sync(kAllLanes, best);
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = best;
  __syncthreads();
  return __reduce_max_sync(kAllLanes, of_warps[threadIdx.x % kWarp]);
}

__global__ void __launch_bounds__(kThreads) draft_kernel(const Args args) {
  wait_for_previous_kernel();
  const int sequence = blockIdx.x, index = threadIdx.x;
  int length = 0, match = 0;
  int32_t id = 0;
  if (args.status[sequence] > 0 && args.history.holds(sequence)) {
    const int position = args.history.positions[sequence];
    const int32_t* known = args.history.tokens + args.history.start_of(sequence);
    if (!args.guesses) match = best_match(known, position);
    const int wanted = args.guesses || match ? 1 + args.drafts : 1, end = match % kMaxHistory;
    length = min(wanted, max(args.ends[sequence], position + 1) - 1 - position);
    if (index < length) {
      id = index == 0     ? known[position]
           : args.guesses ? args.guesses[(index - 1) * args.history.batch + sequence]
                          : known[end + 1 + (index - 1) % (position - end)];
    }
  }
  if (index <= args.drafts) args.input_ids[sequence * (1 + args.drafts) + index] = id;
  if (index == 0) {
    args.lengths[sequence] = length;
    args.matches[sequence] = match / kMaxHistory;
  }
}

}  // namespace

void launch_portable(const Args& args, const Gpu& gpu, Stream stream) {
  launch_early(draft_kernel, args.history.batch, kThreads, /*shared_bytes=*/0, gpu, stream, args);
}

}  // namespace thor_trt::draft_tokens
