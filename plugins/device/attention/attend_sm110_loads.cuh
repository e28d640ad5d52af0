// The shared memory of Thor's attention core, its division of work, and its loading warps.
#pragma once

#include "device/attention/key_loads.cuh"
#include "device/base/tcgen05_fragments.cuh"

namespace thor_trt::attend_sm110_parts {

constexpr int kGroups = 2;                // Of queries, in a block.
constexpr int kOperandBytes = 224 << 10;  // Of Thor's 227 KiB.

// What the softmax needs to know about a step's keys.
template <bool kVsa>
struct Note {
  StepKeys<kVsa> keys;
  uint32_t last;  // Of its query block.
  float value_scale;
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

// A stream is the keys of one span at a time, in a ring of slots that hold a step's K and then its
// V. Outside VSA one stream feeds both groups of queries; if they do not share their keys, the
// second has the odd slots. In VSA each group has its own stream.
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
  using StepNote = Note<kVsa>;
  static constexpr int kQueryStages = kFormat == Format::kE4m3 ? 2 : 1;
  static constexpr int kSlots = (kOperandBytes / kPerBlock - kQueryStages * sizeof(Queries)) /
                                sizeof(Slot) / kReaders * kReaders;
  // Only slots that hold K have a note. In VSA with an even count, those are the even ones.
  static constexpr int kSlotsPerNote = kVsa && kSlots % 2 == 0 ? 2 : 1;

  Queries q[kQueryStages];
  Slot slots[kSlots];
  StepNote notes[kSlots / kSlotsPerNote];
  RingBarriers<kSlots> keys;
  RingBarriers<kQueryStages> queries;
  Signals<StepNote> signals[kReaders];
  KeyRuns::Queue runs;     // For VSA's loading warp.
  uint32_t tensor_memory;  // The block's, in its first stream.

  __device__ StepNote& note(RingCursor<kSlots> at) { return notes[at.stage / kSlotsPerNote]; }

  __device__ void init(bool shared) {
    keys.init(1, shared ? kReaders : 1), queries.init(1, kReaders);
    for (auto& each : signals) {
      each.scored.init(2);  // The tensor cores, and the note's writer.
      each.weighed.init(kSoftmaxWarps), each.summed.init(1), each.turn.init(kSoftmaxWarps);
    }
  }

  // A stream takes every so many spans, counted through the heads. `body` gets each one's head and
  // first query.
  template <class Body>
  __device__ static void for_each_span(const Attention& attention, int stream, Body body) {
    const Schedule<kVsa> schedule(attention);
    const int spans = schedule.spans();
#pragma unroll 1
    for (int index = blockIdx.x * kPerBlock + stream; index < spans * schedule.batch_heads();
         index += gridDim.x * kPerBlock) {
      body(index / spans, index % spans * schedule.kQueries);
    }
  }
};

// A whole warp makes each call.
template <class S>
class Loader {
 public:
  __device__ Loader(const Attention& attention, S& stream) : a_(attention), stream_(stream) {}

  __device__ void run(int stream_index, bool shared) {
    const int kept = Schedule<S::kVsa>(a_).kept();
    S::for_each_span(a_, stream_index, [&](int head, int query) {
      if (leads()) load_queries(head, query);
      query_at_.advance();
      __syncwarp();
      if constexpr (S::kVsa) {
        load_steps(KeyRuns(a_, stream_.runs, head, query, kept));
      } else if (shared) {
        load_steps(KeyBlocks(a_, head, query, kept));
      } else {
        load_steps(KeyBlocks(a_, head, query, kept), KeyBlocks(a_, head, query + S::kRows, kept));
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

  // All walks take the same number of steps.
  template <class... Walks>
  __device__ void load_steps(Walks... walks) {
#pragma unroll 1
    for (bool last = false; !last;) {
      const std::common_type_t<decltype(walks.next())...> steps[] = {walks.next()...};
      typename S::StepNote notes[sizeof...(walks)];  // Their loads overlap.
#pragma unroll
      for (int i = 0; i < sizeof...(walks); ++i) {
        notes[i] = {steps[i].template copy_keys<S::kFormat>(a_.k), steps[i].last,
                    steps[i].value_scale};
      }
#pragma unroll
      for (int i = 0; i < sizeof...(walks); ++i) fill_slot(a_.k, steps[i], &notes[i]);
#pragma unroll
      for (const auto& step : steps) fill_slot(a_.v, step, nullptr);
      last = steps[0].last;
    }
  }

  template <class Step>
  __device__ void fill_slot(const HeadTiles& source, const Step& step,
                            const typename S::StepNote* note) {
    Barrier& full = stream_.keys.full[key_at_.stage];
    if (leads()) {
      stream_.keys.wait_empty(key_at_);
      if (note) stream_.note(key_at_) = *note;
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
