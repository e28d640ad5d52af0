// The warps that work on a group of queries in Thor's attention core.
#pragma once

#include "device/attention/attend_sm110_loads.cuh"
#include "device/attention/attend_sm110_weights.cuh"

namespace thor_trt::attend_sm110_parts {

template <class S>
struct Group {
  static constexpr int kColumns = kKeyBlock + kHeadWidth;
  static_assert(kGroups * kColumns == tcgen05::kColumns);

  __device__ Group(S* streams, int index, uint32_t memory)
      : stream_index(index / S::kReaders),
        reader(index % S::kReaders),
        stream(streams[stream_index]),
        scores(memory + index * kColumns) {}

  __device__ auto& signals() const { return stream.signals[reader]; }
  __device__ uint32_t sums() const { return scores + kKeyBlock; }

  int stream_index, reader;
  S& stream;
  uint32_t scores;  // In tensor memory.
};

// For a whole warp that awaits a barrier's every phase, and then uses tensor memory.
struct Phase {
  uint32_t parity = 0;

  __device__ void await(const Barrier& barrier) {
    barrier.wait(parity), parity ^= 1;
    __syncwarp();
    tcgen05::fence_after_sync();
  }
};

template <class S>
class ProductWarp {
  using Layout = typename S::Layout;
  using Mma = tcgen05::Mma<S::kFormat, 1, kKeyBlock, S::kRows>;
  using ScoreMma =
      std::conditional_t<S::kFormat == Format::kE4m3, tcgen05::Int8Mma<kKeyBlock, S::kRows>, Mma>;
  using Swizzle = tcgen05::umma::LayoutType;
  static_assert(kKeyBlock == kHeadWidth, "both products have the same shape");

 public:
  __device__ ProductWarp(const Group<S>& group, bool shared)
      : group_(group), stream_(group.stream), shared_(shared) {
    if (!shared) key_at_.stage = group.reader;
  }

  __device__ void run(const Attention& attention) {
    S::for_each_span(attention, group_.stream_index, [&](int, int) {
      stream_.queries.wait_full(query_at_);
#pragma unroll 1
      for (bool first = true, last = false; !last; first = false) {
        last = start_scores();
        start_values(/*add=*/!first);
      }
      tcgen05::commit<1>(group_.signals().summed);
      query_at_.advance();
    });
  }

 private:
  // Whether the step is its query block's last.
  __device__ bool start_scores() {
    auto& signals = group_.signals();
    const uint64_t q = tcgen05::describe(stream_.q[query_at_.stage][group_.reader],
                                         Swizzle::SWIZZLE_128B, Layout::kGroupBytes);
    const uint64_t k =
        tcgen05::describe(stream_.slots[key_at_.stage], Swizzle::SWIZZLE_128B, Layout::kGroupBytes);
    stream_.keys.wait_full(key_at_);
    const auto note = stream_.note(key_at_);
    const bool last = __any_sync(kAllLanes, note.last);
    tcgen05::fence_after_sync();
#pragma unroll
    for (int byte = 0; byte < Layout::kTokenBytes; byte += tcgen05::kDepthBytes) {
      const uint32_t offset = Layout::token_offset(0, byte / kChunkBytes);
      ScoreMma::multiply(group_.scores, byte > 0, tcgen05::advance(q, offset),
                         tcgen05::advance(k, offset));
    }
    tcgen05::commit<1>(signals.scored);
    // The slot's own note may be replaced before the softmax gets to it.
    if (threadIdx.x % kWarp == 0) signals.note = note, signals.scored.arrive();
    __syncwarp();
    release_slot();
    if (last) tcgen05::commit<1>(stream_.queries.empty[query_at_.stage]);
    return last;
  }

  __device__ void start_values(bool add) {
    const uint64_t v = tcgen05::describe(stream_.slots[key_at_.stage], Swizzle::SWIZZLE_NONE,
                                         8 * kChunkBytes, Layout::kChunkPitch);
    stream_.keys.wait_full(key_at_);
    weighed_.await(group_.signals().weighed);
#pragma unroll
    for (int byte = 0; byte < 2 * Layout::kSlotBytes; byte += tcgen05::kDepthBytes) {
      Mma::multiply_held(group_.sums(), add || byte > 0, group_.scores + byte / sizeof(uint32_t),
                         tcgen05::advance(v, Layout::slot_offset(0, byte / kChunkBytes)));
    }
    release_slot();
  }

  __device__ void release_slot() {
    tcgen05::commit<1>(stream_.keys.empty[key_at_.stage]);
    key_at_.advance();
    if (!shared_) key_at_.advance();
  }

  Group<S> group_;
  S& stream_;
  bool shared_;
  RingCursor<S::kSlots> key_at_;
  RingCursor<S::kQueryStages> query_at_;
  Phase weighed_;
};

template <class S>
class SoftmaxWarp {
  using Softmax = RunningSoftmax<S::kFormat, float>;  // Thor compares three at once only in FP32.

 public:
  // `warp` counts within the group.
  __device__ SoftmaxWarp(const Group<S>& group, int warp)
      : group_(group), place_(tcgen05::fragment_place<S::kRows>(warp)) {}

  __device__ __forceinline__ void run(const Attention& attention) {
    const Schedule<S::kVsa> schedule(attention);
    S::for_each_span(attention, group_.stream_index, [&](int head, int first_query) {
      const int query = first_query + group_.reader * S::kRows + place_.row;
      softmax_ = Softmax(schedule.template query_scales<S::kFormat>(head, query));
#pragma unroll 1
      for (bool first = true; !step(first);) first = false;

      const Floats<2> factors = softmax_.normalisers(value_scale_);
      Outputs sums;
      summed_.await(group_.signals().summed);
      tcgen05::load_fragment(place_.in(group_.sums()), sums);
      if (S::kFormat == Format::kE4m3 && !S::kVsa && !attention.out) {
        schedule.template write_nvfp4<Fp4Rounding::kHardware>(sums, factors, head, query);
      } else {
        schedule.write(sums, factors, head, query);
      }
    });
  }

 private:
  // Whether it was the query block's last.
  __device__ __forceinline__ bool step(bool first) {
    auto& signals = group_.signals();
    const auto& note = signals.note;
    Scores<S::kFormat> scores;
    scored_.await(signals.scored);
    tcgen05::load_fragment(place_.in(group_.scores), scores);
    const TileScales key_scales = note.keys.template share_scale<float>(scores);
    const Floats<2> decay = softmax_.raise_references(scores, note.keys.valid, key_scales);

    // The groups of a stream would otherwise fall into step, and want the same unit at once. The
    // first waits for the second's previous step, and the second for the first's present one.
    if (S::kReaders == 2) signals.turn.wait(scored_.parity ^ group_.reader), __syncwarp();
    Weights<S::kFormat> weights;
    softmax_.template weigh<WeightMethod<S::kFormat, S::kVsa>>(scores, weights);
    tcgen05::start_operand_store(place_.in(group_.scores), weights);
    if constexpr (S::kReaders == 2) arrive(group_.stream.signals[1 - group_.reader].turn);

    const float value_scale = S::kFormat == Format::kBf16 ? 1 : note.value_scale;
    const bool changed = (decay[0] != 1) | (decay[1] != 1) | (value_scale != value_scale_);
    if (__any_sync(kAllLanes, changed & !first)) {
      const float ratio = __fdividef(value_scale_, value_scale);
      correct({decay[0] * ratio, decay[1] * ratio});
    }
    value_scale_ = value_scale;
    const bool last = __any_sync(kAllLanes, note.last);
    tcgen05::finish_stores();
    tcgen05::fence_before_sync();
    arrive(signals.weighed);
    return last;
  }

  __device__ __forceinline__ void correct(Floats<2> factors) const {
    Outputs sums;
    tcgen05::load_fragment(place_.in(group_.sums()), sums);
#pragma unroll
    for (int i = 0; i < kOutputCount; ++i) sums[i] *= factors[row_of(i)];
    tcgen05::start_fragment_store(place_.in(group_.sums()), sums);
  }

  __device__ static void arrive(Barrier& barrier) {
    __syncwarp();
    if (threadIdx.x % kWarp == 0) barrier.arrive();
    __syncwarp();
  }

  Group<S> group_;
  tcgen05::FragmentPlace place_;
  Phase scored_, summed_;
  Softmax softmax_;
  float value_scale_ = 1;
};

}  // namespace thor_trt::attend_sm110_parts
