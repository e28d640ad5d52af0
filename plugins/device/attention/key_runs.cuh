// VSA's steps. Each takes eight runs of 16 keys from whichever chosen tiles come next, so the pads
// of a tile on the grid's edge are neither loaded nor multiplied.
#pragma once

#include "device/attention/attention_schedule.cuh"

namespace thor_trt {

// Spread over a warp: lane i has run i % 8.
struct RunStep {
  uint32_t own_run;  // Counted through the heads.
  float own_scale;
  ValidRuns valid;
  float value_scale;
  bool last;  // Of its query tile.

  __device__ uint32_t run(int index) const { return __shfl_sync(kAllLanes, own_run, index); }

  __device__ RunsOfKeys keys(const HeadTiles&) const {
    RunsOfKeys keys{{}, valid};
#pragma unroll
    for (int i = 0; i < kRunsPerStep; ++i) keys.scales[i] = __shfl_sync(kAllLanes, own_scale, i);
    return keys;
  }
  template <Format>
  __device__ StepKeys<true> copy_keys(const HeadTiles& k) const {
    return keys(k);
  }
};

// One warp's walk through a query tile's keys. All its lanes call it together.
class KeyRuns {
 public:
  using Queue = uint32_t[kWarp * kRunsPerTile + kRunsPerStep];  // In shared memory.

  __device__ KeyRuns(const Attention& attention, Queue& queue, int head, int query, int kept)
      : a_(attention),
        queue_(queue),
        head_(head),
        query_(query),
        kept_(kept),
        value_scale_(attention.layout.format == Format::kE4m3 ? attention.v.scales[head] : 1) {}

  __device__ RunStep next() {
    if (queued_ - taken_ < kRunsPerStep && tiles_seen_ < kept_) refill();
    // A short step repeats its last run, whose values are finite if the real ones are.
    const int place = taken_ + threadIdx.x % kRunsPerStep;
    const uint32_t entry = queue_[min(place, queued_ - 1)];
    uint32_t counts = (place < queued_ ? entry & 0xff : 0) << threadIdx.x % 4 * 8;
    counts |= __shfl_xor_sync(kAllLanes, counts, 1);
    counts |= __shfl_xor_sync(kAllLanes, counts, 2);
    taken_ += kRunsPerStep;
    const uint32_t run = head_ * (a_.k.padded_tokens / kRunTokens) + (entry >> 8);
    return {run,
            a_.layout.format == Format::kE4m3 ? a_.k.scales[run / kRunsPerTile] : 1,
            {__shfl_sync(kAllLanes, counts, 0), __shfl_sync(kAllLanes, counts, 4)},
            value_scale_,
            tiles_seen_ >= kept_ && taken_ >= queued_};
  }

 private:
  // Each lane looks one tile up. An entry is a run's index in its head, above a byte that counts
  // its real keys.
  __device__ void refill() {
    const int lane = threadIdx.x % kWarp, index = tiles_seen_ + lane;
    const int tile = Schedule<true>(a_).chosen_block(head_, query_, min(index, kept_ - 1));
    const int keys = index < kept_ ? a_.grid.tile(tile).size() : 0, left_over = queued_ - taken_;
    const uint32_t moved = lane < left_over ? queue_[taken_ + lane] : 0;
    __syncwarp();
    if (lane < left_over) queue_[lane] = moved;

    int first = queued_ = left_over;
#pragma unroll
    for (int run = 0; run < kRunsPerTile; ++run) {
      const uint32_t lanes = __ballot_sync(kAllLanes, run * kRunTokens < keys);
      first += __popc(lanes & ((1u << lane) - 1));
      queued_ += __popc(lanes);
    }
#pragma unroll
    for (int run = 0; run < kRunsPerTile; ++run) {
      if (const int left = keys - run * kRunTokens; left > 0)
        queue_[first + run] = (tile * kRunsPerTile + run) << 8 | min(left, kRunTokens);
    }
    __syncwarp();
    taken_ = 0;
    tiles_seen_ += kWarp;
  }

  const Attention& a_;
  Queue& queue_;
  int head_, query_, kept_;
  float value_scale_;
  int tiles_seen_ = 0, queued_ = 0, taken_ = 0;
};

}  // namespace thor_trt
