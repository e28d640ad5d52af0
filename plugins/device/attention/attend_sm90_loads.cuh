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
  float previous_value_scale;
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

template <class S>
__device__ void load_key_blocks(const Attention& attention, S& stream, Work<S> work, int kept) {
  const int lane = threadIdx.x % kWarp;
  RingCursor<S::kStages> at;
  // The first step's V and the last step's K are stand-ins, whose products are dropped.
  KeyStep previous{0, {}, 1, true};
  const bool shared = work.schedule.shares_keys(kept);

  const auto load_step = [&](const KeyStep& step) {
    if (lane == 0) {
      auto& stage = stream.stages[at.stage];
      Barrier& full = stream.keys.full[at.stage];
      stream.keys.wait_empty(at);
      stream.notes[at.stage] = {step.keys(), step.last,
                                __fdividef(previous.value_scale, step.value_scale),
                                previous.value_scale};
      full.arrive_expecting(sizeof(stage));
      load_pair<S>(stage.k, attention.k, step.first_tile, shared, full);
      load_pair<S>(stage.v, attention.v, previous.first_tile, shared, full);
    }
    at.advance();
    previous = step;
  };

  for (; work.live(); work.index += work.stride()) {
    KeyBlocks blocks(attention, work.head(), work.first_query(), kept);
#pragma unroll 1
    do {
      load_step(blocks.next());
    } while (!previous.last);
  }
  load_step(KeyStep(previous));
}

template <class S>
__device__ void load_key_runs(const Attention& attention, S& stream, Work<S> work, int kept) {
  const int lane = threadIdx.x % kWarp;
  RingCursor<S::kStages> at;
  RunStep previous{0, 1, {}, 1, true};  // A stand-in, as above.

  const auto load_step = [&](const RunStep& step) {
    Barrier& full = stream.keys.full[at.stage];
    const RunsOfKeys keys = step.keys();
    if (lane == 0) {  // The lane that waits and arrives is the one that may write the note.
      stream.keys.wait_empty(at);
      stream.notes[at.stage] = {keys, step.last, 1, previous.value_scale};  // A head has one.
      full.arrive_expecting(sizeof(stream.stages[0]));
    }
    __syncwarp();
    const bool is_key = lane < kRunsPerStep;
    copy_runs<S::kFormat, 2>(&stream.stages[at.stage], is_key ? attention.k.data : attention.v.data,
                             is_key ? step.own_run : previous.own_run, full);
    at.advance();
    previous = step;
  };

  for (; work.live(); work.index += work.stride()) {
    KeyRuns runs(attention, stream.runs, work.head(), work.first_query(), kept);
#pragma unroll 1
    do {
      load_step(runs.next());
    } while (!previous.last);
  }
  load_step(RunStep(previous));
}

}  // namespace thor_trt::attend_sm90_parts
