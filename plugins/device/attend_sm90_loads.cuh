// The shared memory of Hopper's attention core, its division of work, and its loading warps.
#pragma once

#include "device/attention_schedule.cuh"
#include "device/pipeline.cuh"

namespace thor_trt::attend_sm90_parts {

// What the softmax needs to know about a stage's keys.
struct alignas(16) Note {
  ValidKeys valid;
  float value_ratio;  // The previous step's value scale over this one's.
  float previous_value_scale;
  float score_unit;
};

// A stream is the keys of one query block at a time. Outside VSA, one stream feeds both warpgroups
// of both blocks of a cluster. In VSA each warpgroup has its own, and in BF16 only one fits.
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
  Note notes[kStages];
  RingBarriers<kStages> keys;
  RingBarriers<kQueryStages> queries;
};

// A stream takes every so many query blocks, counted through the heads.
template <class S>
struct Work {
  const Schedule<S::kVsa>& schedule;
  int index;

  __device__ static Work first(const Schedule<S::kVsa>& schedule, int stream) {
    return {schedule, static_cast<int>(blockIdx.x / S::kCluster * S::kPerBlock + stream)};
  }
  __device__ static int stride() { return gridDim.x / S::kCluster * S::kPerBlock; }
  __device__ bool live() const { return index < schedule.query_blocks() * schedule.batch_heads(); }
  __device__ int head() const { return index / schedule.query_blocks(); }
  __device__ int query_block() const { return index % schedule.query_blocks(); }
  __device__ int first_query() const {
    return query_block() * schedule.kQueries + blockIdx.x % S::kCluster * S::kGroups * kTileTokens;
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

template <class S>
__device__ void load_pair(typename S::Tile (&target)[2], const HeadTiles& source,
                          const uint32_t (&tiles)[2], Barrier& full) {
  constexpr uint32_t kBytes = sizeof(target[0]);
  if constexpr (S::kCluster == 2) {  // Each block loads one of the two for both.
    const int rank = blockIdx.x % 2;
    bulk_multicast(target[rank], source.data + uint64_t{tiles[0] + rank} * kBytes, kBytes, full,
                   0b11);
  } else {
    bulk_copy(target[0], source.data + uint64_t{tiles[0]} * kBytes, kBytes, full);
    bulk_copy(target[1], source.data + uint64_t{tiles[1]} * kBytes, kBytes, full);
  }
}

template <class S>
__device__ void load_keys(const Attention& attention, S& stream, Work<S> work, int kept) {
  const int lane = threadIdx.x % kWarp, steps = work.schedule.steps(kept);
  RingCursor<S::kStages> at;
  // The first step's V and the last step's K are stand-ins, whose products are dropped.
  KeyStep previous{{0, 1}, {0, 0}, 1};

  const auto load_step = [&](const KeyStep& step, float unit) {
    if (lane == 0) {
      auto& stage = stream.stages[at.stage];
      Barrier& full = stream.keys.full[at.stage];
      stream.keys.wait_empty(at);
      stream.notes[at.stage] = {step.valid, __fdividef(previous.value_scale, step.value_scale),
                                previous.value_scale, unit};
      full.arrive_expecting(sizeof(stage));
      load_pair<S>(stage.k, attention.k, step.tiles, full);
      load_pair<S>(stage.v, attention.v, previous.tiles, full);
    }
    at.advance();
    previous = step;
  };

  for (; work.live(); work.index += work.stride()) {
    const float unit = work.schedule.score_unit(work.head());
    for (int first = 0; first < steps; first += kWarp) {
      // Each lane looks one step up, so that 32 steps share the latency.
      const auto mine = bit_cast<Words<4>>(
          work.schedule.step(work.head(), work.query_block(), kept, min(first + lane, steps - 1)));
#pragma unroll 1
      for (int i = 0; i < min(kWarp, steps - first); ++i) {
        Words<4> step;
#pragma unroll
        for (int word = 0; word < 4; ++word) step[word] = __shfl_sync(kAllLanes, mine[word], i);
        load_step(bit_cast<KeyStep>(step), unit);
      }
    }
  }
  load_step(KeyStep(previous), 1);
}

}  // namespace thor_trt::attend_sm90_parts
