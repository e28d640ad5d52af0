// What the loading warps of Hopper's and Thor's attention cores share. A whole warp makes each
// call.
#pragma once

#include "device/attention/key_runs.cuh"
#include "device/base/pipeline.cuh"

namespace thor_trt {

// As KeyRuns, outside VSA. Each lane looks one step up, so that 32 steps share the latency.
class KeyBlocks {
 public:
  __device__ KeyBlocks(const Attention& attention, int head, int query, int kept)
      : schedule_(attention), head_(head), query_(query), kept_(kept) {}

  __device__ KeyStep next() {
    const int lane = taken_ % kWarp;
    if (lane == 0) {
      const int index = min(taken_ + static_cast<int>(threadIdx.x % kWarp), kept_ - 1);
      mine_ = schedule_.step(head_, query_, kept_, index);
    }
    const auto take = [&](auto field) { return __shfl_sync(kAllLanes, field, lane); };
    return {take(mine_.first_tile), bit_cast<ValidKeys>(take(mine_.valid.counts)),
            take(mine_.value_scale), ++taken_ >= kept_};
  }

 private:
  Schedule<false> schedule_;
  int head_, query_, kept_, taken_ = 0;
  KeyStep mine_ = {};
};

// Each of the first `kSteps` * 8 lanes has a run, counted through the heads of its `source`, for
// its own place in `target`. A step's runs that follow each other go in one copy.
template <Format kFormat, int kSteps>
__device__ void copy_runs(void* target, const uint8_t* source, uint32_t run, Barrier& full) {
  constexpr uint32_t kBytes = Tiles<kFormat>::kBytes / kRunsPerTile;
  const int lane = threadIdx.x % kWarp;
  const bool follows = __shfl_up_sync(kAllLanes, run, 1) + 1 == run && lane % kRunsPerStep != 0;
  const uint32_t starts = __ballot_sync(kAllLanes, !follows);
  if (lane < kSteps * kRunsPerStep && !follows) {
    bulk_copy(static_cast<uint8_t*>(target) + lane * kBytes, source + uint64_t{run} * kBytes,
              __ffs(starts >> (lane + 1)) * kBytes, full);
  }
}

}  // namespace thor_trt
