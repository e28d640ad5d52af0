// The shared memory of Thor's attention core, its division of work, and its loading warps.
#pragma once

#include "device/attention/key_loads.cuh"
#include "device/base/tcgen05_fragments.cuh"

namespace thor_trt::attend_sm110_parts {

constexpr int kGroups = 2;                // Of queries, in a block.
constexpr int kOperandBytes = 224 << 10;  // Of Thor's 227 KiB.

// What the softmax needs to know about a step's keys.
template <class Valid>
struct Note {
  Valid valid;
  uint32_t last;      // Of its query block.
  float value_ratio;  // The previous step's value scale over this one's.
  float value_scale;
  float score_unit;
};

// What a group's warps tell each other.
template <class StepNote>
struct Signals {
  Barrier scored;   // The scores and `note` are there, and the step before is in the sums.
  Barrier weighed;  // The weights are there, and the sums are in their units.
  Barrier summed;   // The query block's last step is in the sums.
  Barrier turn;     // The other group has taken its exponentials.
  StepNote note;
};

// A stream is the keys of one query block at a time, in a ring of slots that hold a step's K and
// then its V. Outside VSA one stream feeds both groups of queries. In VSA each has its own.
template <Format kFormatValue, bool kVsaValue>
struct alignas(1024) KeyStream {
  static constexpr Format kFormat = kFormatValue;
  static constexpr bool kVsa = kVsaValue;
  static constexpr int kPerBlock = kVsa ? kGroups : 1, kReaders = kGroups / kPerBlock;
  static constexpr int kRows = Schedule<kVsa>::kQueries / kReaders;  // Of a group.
  static constexpr int kSoftmaxWarps = kRows / tcgen05::kFragmentRows;

  using Layout = Tiles<kFormat>;
  using Queries = uint8_t[kReaders][kRows * Layout::kTokenBytes];
  using Slot = uint8_t[kKeyBlock * Layout::kTokenBytes];
  using StepNote = Note<std::conditional_t<kVsa, ValidRuns, ValidKeys>>;
  static constexpr int kQueryStages = kFormat == Format::kE4m3 ? 2 : 1;
  static constexpr int kSlots =
      (kOperandBytes / kPerBlock - kQueryStages * sizeof(Queries)) / sizeof(Slot);

  Queries q[kQueryStages];
  Slot slots[kSlots];
  StepNote notes[kSlots];  // Of those that hold K.
  RingBarriers<kSlots> keys;
  RingBarriers<kQueryStages> queries;
  Signals<StepNote> signals[kReaders];
  KeyRuns::Queue runs;     // For VSA's loading warp.
  uint32_t tensor_memory;  // The block's, in its first stream.

  __device__ void init() {
    keys.init(1, kReaders), queries.init(1, kReaders);
    for (auto& each : signals) {
      each.scored.init(2);  // The tensor cores, and the note's writer.
      each.weighed.init(kSoftmaxWarps), each.summed.init(1), each.turn.init(kSoftmaxWarps);
    }
  }

  // A stream takes every so many query blocks, counted through the heads.
  template <class Body>
  __device__ static void for_each_query_block(const Attention& attention, int stream, Body body) {
    const Schedule<kVsa> schedule(attention);
    const int blocks = schedule.query_blocks();
#pragma unroll 1
    for (int index = blockIdx.x * kPerBlock + stream; index < blocks * schedule.batch_heads();
         index += gridDim.x * kPerBlock) {
      body(index / blocks, index % blocks);
    }
  }
};

// A whole warp makes each call.
template <class S>
class Loader {
 public:
  __device__ Loader(const Attention& attention, S& stream) : a_(attention), stream_(stream) {}

  __device__ void run(int stream_index) {
    const Schedule<S::kVsa> schedule(a_);
    const int kept = schedule.kept();
    S::for_each_query_block(a_, stream_index, [&](int head, int query_block) {
      if (leads()) load_queries(head, query_block * schedule.kQueries);
      query_at_.advance();
      __syncwarp();
      const float unit = schedule.score_unit(head);
      if constexpr (S::kVsa) {
        load_steps(KeyRuns(a_, stream_.runs, head, query_block, kept), unit);
      } else {
        load_steps(KeyBlocks(a_, head, query_block, kept), unit);
      }
    });
  }

 private:
  __device__ static bool leads() { return threadIdx.x % kWarp == 0; }

  __device__ void load_queries(int head, int first_query) {
    Barrier& full = stream_.queries.full[query_at_.stage];
    stream_.queries.wait_empty(query_at_);
    full.arrive_expecting(sizeof(typename S::Queries));
    bulk_copy(stream_.q[query_at_.stage], S::Layout::at(a_.q, head, first_query),
              sizeof(typename S::Queries), full);
  }

  template <class Steps>
  __device__ void load_steps(Steps steps, float unit) {
    float previous_scale = 1;
#pragma unroll 1
    for (bool last = false; !last;) {
      const auto step = steps.next();
      // In VSA a head's values have one scale, and a ratio of exactly 1 may save a correction.
      const float ratio =
          S::kVsa || S::kFormat == Format::kBf16 ? 1 : __fdividef(previous_scale, step.value_scale);
      const typename S::StepNote note{step.valid, step.last, ratio, step.value_scale, unit};
      fill_slot(a_.k, step, &note);
      fill_slot(a_.v, step, nullptr);
      previous_scale = step.value_scale, last = step.last;
    }
  }

  template <class Step>
  __device__ void fill_slot(const HeadTiles& source, const Step& step,
                            const typename S::StepNote* note) {
    Barrier& full = stream_.keys.full[key_at_.stage];
    if (leads()) {
      stream_.keys.wait_empty(key_at_);
      if (note) stream_.notes[key_at_.stage] = *note;
      full.arrive_expecting(sizeof(typename S::Slot));
    }
    __syncwarp();
    copy(stream_.slots[key_at_.stage], source.data, step, full);
    key_at_.advance();
  }

  __device__ static void copy(uint8_t* slot, const uint8_t* source, const KeyStep& step,
                              Barrier& full) {
    const uint8_t* tiles = source + uint64_t{step.first_tile} * S::Layout::kBytes;
    if (leads()) bulk_copy(slot, tiles, sizeof(typename S::Slot), full);
  }

  __device__ static void copy(uint8_t* slot, const uint8_t* source, const RunStep& step,
                              Barrier& full) {
    copy_runs<S::kFormat, 1>(slot, source, step.own_run, full);
  }

  const Attention& a_;
  S& stream_;
  RingCursor<S::kSlots> key_at_;
  RingCursor<S::kQueryStages> query_at_;
};

}  // namespace thor_trt::attend_sm110_parts
