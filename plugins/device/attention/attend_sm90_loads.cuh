// The shared memory of Hopper's attention core, its division of work, and its loading warps.
#pragma once

#include "device/attention/key_loads.cuh"

namespace thor_trt::attend_sm90_parts {

// What the softmax needs to know about a stage's keys.
template <bool kVsa>
struct alignas(16) Note {
  StepKeys<kVsa> keys;
  uint32_t last;      // Of its query block.
  float value_ratio;  // The previous step's value scale over this one's.
  float value_scale;
};

// A stream is the keys of one span at a time. Outside VSA, a block's stream feeds both warpgroups,
// in step with the other block of its cluster. In VSA each warpgroup has its own, and in BF16 only
// one fits.
template <Format kFormatValue, bool kVsaValue>
struct KeyStream {
  static constexpr Format kFormat = kFormatValue;
  static constexpr bool kVsa = kVsaValue, kFp8 = kFormat == Format::kE4m3;
  static constexpr int kCluster = kVsa ? 1 : 2;
  static constexpr int kPerBlock = kVsa && kFp8 ? 2 : 1;
  static constexpr int kGroups = kVsa ? 1 : 2;  // In this block.
  static constexpr int kStages = kFp8 && !kVsa ? 6 : 3;
  static constexpr int kQueryStages = kFp8 || kVsa ? 2 : 1;
  using Layout = Tiles<kFormat>;
  using Tile = uint8_t[Layout::kBytes];

  struct alignas(1024) Stage {
    Tile k[2], v[2];
  } stages[kStages];
  Tile q[kQueryStages][kGroups];
  Note<kVsa> notes[kStages];
  RingBarriers<kStages> keys;
  RingBarriers<kQueryStages> queries;
  KeyRuns::Queue runs;  // For VSA's loading warp.
};

// A stream takes every so many spans, counted through the heads.
template <class S>
struct Work {
  const Schedule<S::kVsa>& schedule;
  int index;

  __device__ static Work first(const Schedule<S::kVsa>& schedule, int stream) {
    return {schedule, static_cast<int>(blockIdx.x / S::kCluster * S::kPerBlock + stream)};
  }
  __device__ static int stride() { return gridDim.x / S::kCluster * S::kPerBlock; }
  __device__ Work next() const { return {schedule, index + stride()}; }
  __device__ bool live() const { return index < schedule.spans() * schedule.batch_heads(); }
  __device__ int head() const { return index / schedule.spans(); }
  __device__ int first_query() const {
    return index % schedule.spans() * schedule.kQueries +
           blockIdx.x % S::kCluster * S::kGroups * kTileTokens;
  }
};

template <class S>
__device__ void load_queries(const Attention& attention, S& stream, Work<S> work) {
  RingCursor<S::kQueryStages> at;
  for (; work.live(); work.index += work.stride(), at.advance()) {
    Barrier& full = stream.queries.full[at.stage];
    stream.queries.wait_empty(at);
    full.arrive_expecting(sizeof(stream.q[0]));
    bulk_copy(stream.q[at.stage], S::Layout::at(attention.q, work.head(), work.first_query()),
              sizeof(stream.q[0]), full);
  }
}

// If they share their keys, each block of the cluster loads one of the two tiles for both.
template <class S>
__device__ void load_pair(typename S::Tile (&target)[2], const HeadTiles& source,
                          uint32_t first_tile, bool shared, Barrier& full) {
  constexpr uint32_t kBytes = sizeof(target[0]);
  const uint8_t* tiles = source.data + uint64_t{first_tile} * kBytes;
  if (const int rank = blockIdx.x % 2; shared) {
    bulk_multicast(target[rank], tiles + rank * kBytes, kBytes, full, 0b11);
  } else {
    bulk_copy(target, tiles, sizeof(target), full);
  }
}

// A whole warp makes each call, but one lane waits for a stage, writes its note and signals it.
template <class S>
class KeyLoader {
 public:
  __device__ KeyLoader(const Attention& attention, S& stream) : a_(attention), stream_(stream) {}

  __device__ void run(Work<S> work, int kept) {
    shared_ = work.schedule.shares_keys(kept);
    for (; work.live(); work.index += work.stride()) {
      if constexpr (S::kVsa) {
        load_steps(KeyRuns(a_, stream_.runs, work.head(), work.first_query(), kept));
      } else {
        load_steps(KeyBlocks(a_, work.head(), work.first_query(), kept));
      }
    }
    // The last step, like any other, awaits the next two.
    for (int i = 0; i < 2 && leads(); ++i, at_.advance()) {
      stream_.keys.wait_empty(at_);
      stream_.keys.full[at_.stage].arrive();
    }
  }

 private:
  __device__ static bool leads() { return threadIdx.x % kWarp == 0; }

  template <class Walk>
  __device__ void load_steps(Walk walk) {
    float value_scale = 1;  // The previous step's.
#pragma unroll 1
    for (bool last = false; !last; at_.advance()) {
      const auto step = walk.next();
      const auto keys = step.template copy_keys<S::kFormat>(a_.k);
      Barrier& full = stream_.keys.full[at_.stage];
      if (leads()) {
        stream_.keys.wait_empty(at_);
        stream_.notes[at_.stage] = {keys, step.last, __fdividef(value_scale, step.value_scale),
                                    step.value_scale};
        full.arrive_expecting(sizeof(typename S::Stage));
      }
      __syncwarp();
      copy(stream_.stages[at_.stage], step, full);
      last = step.last, value_scale = step.value_scale;
    }
  }

  __device__ void copy(typename S::Stage& stage, const KeyStep& step, Barrier& full) const {
    if (!leads()) return;
    load_pair<S>(stage.k, a_.k, step.first_tile, shared_, full);
    load_pair<S>(stage.v, a_.v, step.first_tile, shared_, full);
  }

  __device__ void copy(typename S::Stage& stage, const RunStep& step, Barrier& full) const {
    const bool is_key = threadIdx.x % kWarp < kRunsPerStep;
    copy_runs<S::kFormat, 2>(&stage, is_key ? a_.k.data : a_.v.data, step.own_run, full);
  }

  const Attention& a_;
  S& stream_;
  RingCursor<S::kStages> at_;
  bool shared_;
};

}  // namespace thor_trt::attend_sm90_parts
