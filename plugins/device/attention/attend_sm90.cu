// Block-sparse attention on Hopper, in eight bits or BF16.
//
// Persistent blocks have two warpgroups of 64 queries each, and warps that load for them. A pair of
// blocks takes a span of 256 queries, and loads K and V by multicast if both want the same. A step
// weighs 128 keys, starts their product with V before the last weights are done, and then starts
// the next step's scores, also across query blocks. The instructions that one warp must issue in a
// step set the speed, so its loop has few branches. The warpgroups take turns at the exponentials.
//
// Hopper's FP8 sums keep only about 14 bits, so each step's product with V starts from zero and is
// added to the output in FP32.
#include "device/attention/attend_sm90_loads.cuh"
#include "device/base/wgmma.cuh"

namespace thor_trt {
namespace {

using namespace attend_sm90_parts;

constexpr int kMathGroups = 2, kThreads = (kMathGroups + 1) * kWarpgroup;
constexpr int kLoadRegisters = 40, kMathRegisters = 232;

// In place of ValidKeys, where no key can be missing.
struct EveryKey {
  __device__ static bool all() { return true; }
  template <class... Unused>
  __device__ static void mask(const Unused&...) {}
};

template <class S>
class MathGroup {
  using Layout = typename S::Layout;
  static constexpr Format kFormat = S::kFormat;
  static constexpr bool kFp8 = S::kFp8;
  using Score = LateScore<kFormat, S::kVsa>;
  using Softmax = RunningSoftmax<kFormat, Score>;
  using ScoreMma = std::conditional_t<kFp8, wgmma::SharedInt8x128, wgmma::Shared128<kFormat>>;

 public:
  // `group` counts within the stream.
  __device__ MathGroup(S& stream, int group) : stream_(stream), group_(group) {}

  __device__ __forceinline__ void run(Work<S> work) {
    if (!work.live()) return;
    if (group_ == 1) pass_turn();
    int head = work.head(), query = own_query(work);
    Floats<2> scales = work.schedule.template query_scales<kFormat>(head, query);
    stream_.queries.wait_full(query_at_);
    stream_.keys.wait_full(key_at_);
    start_scores();
    finish_scores();
    for (bool more = true; more;) {
      softmax_ = Softmax(scales);
#pragma unroll
      for (float& sum : sums_) sum = 0;
#pragma unroll 1
      while (!last_) step<false>();

      const float value_scale = stream_.notes[key_at_.stage].value_scale;
      work.index += work.stride();
      more = work.live();
      if (threadIdx.x % kWarp == 0) stream_.queries.empty[query_at_.stage].arrive();
      query_at_.advance();
      step<true>(more);
      const int next_head = work.head(), next_query = own_query(work);
      if (more) scales = work.schedule.template query_scales<kFormat>(next_head, next_query);
      work.schedule.write(sums_, softmax_.normalisers(value_scale), head, query);
      head = next_head, query = next_query;
    }
  }

 private:
  static constexpr int kParts = 2 * Layout::kSlotBytes / wgmma::kDepthBytes;  // Of the weights.
  static constexpr bool kLooksAhead = S::kStages > 3;  // With fewer, loads have no time to spare.

  __device__ static int own_query(const Work<S>& work) {
    return work.first_query() + threadIdx.x / kWarp % (4 * S::kGroups) * 16;
  }

  // Takes this step's scores and leaves the next one's, which after the stream's last step are
  // garbage. A query block's last step has its own copy, so that the others need no branches.
  template <bool kLast>
  __device__ __forceinline__ void step(bool more_queries = true) {
    const uint32_t stage = key_at_.stage;
    const auto& note = stream_.notes[stage];
    const TileScales key_scales = note.keys.template share_scale<Score>(scores_);
    // Blocks come in order, so outside VSA only the last can lack keys.
    Floats<2> decay = kLast || S::kVsa
                          ? softmax_.raise_references(scores_, note.keys.valid, key_scales)
                          : softmax_.raise_references(scores_, EveryKey{}, key_scales);
    if constexpr (kFp8) {
      decay = {decay[0] * note.value_ratio, decay[1] * note.value_ratio};
    } else {
#pragma unroll
      for (int i = 0; i < kOutputCount; ++i) sums_[i] *= decay[row_of(i)];
    }
    await_turn(note);
    weigh<0, kParts / 2>();
    start_values<0, kParts / 2>(stage);
    weigh<kParts / 2, kParts>();
    pass_turn();
    start_values<kParts / 2, kParts>(stage);
    cute::warpgroup_commit_batch();
    key_at_ = after(key_at_);
    if (kLast && more_queries) stream_.queries.wait_full(query_at_);
    if (!kLooksAhead) stream_.keys.wait_full(key_at_);
    start_scores();

    cute::warpgroup_wait<1>();
    wgmma::pin(products()), wgmma::pin(weights_);
    const int lane = threadIdx.x % kWarp;
    stream_.keys.empty[stage].arrive_in_block(lane, lane < S::kCluster);
    if constexpr (kFp8) {
#pragma unroll
      for (int i = 0; i < kOutputCount; ++i)
        sums_[i] = fmaf(sums_[i], decay[row_of(i)], step_sums_[i]);
      wgmma::pin(sums_);
    }
    finish_scores();
  }

  template <int kBegin, int kEnd>
  __device__ __forceinline__ void weigh() {
    constexpr int kEach = kScoreCount / kParts;
    softmax_.template weigh<HardwareWeights, kBegin * kEach, kEnd * kEach>(scores_, weights_);
#pragma unroll
    for (int i = 4 * kBegin; i < 4 * kEnd; ++i) cute::warpgroup_fence_operand(weights_[i]);
  }

  template <int kBegin, int kEnd>
  __device__ __forceinline__ void start_values(uint32_t stage) {
    const uint64_t v = wgmma::describe_chunks(stream_.stages[stage].v, Layout::kChunkPitch);
    if (kBegin == 0) wgmma::pin(products());
    cute::warpgroup_arrive();
#pragma unroll
    for (int part = kBegin; part < kEnd; ++part) {
      const uint32_t offset = Layout::slot_offset(0, part * wgmma::kDepthBytes / kChunkBytes);
      const uint32_t* w = weights_ + 4 * part;
      wgmma::multiply<wgmma::Register128<kFormat>>(products(), !kFp8 || part > 0, w[0], w[1], w[2],
                                                   w[3], wgmma::advance(v, offset));
    }
  }

  __device__ __forceinline__ void start_scores() {
    const uint64_t q =
        wgmma::describe<128>(stream_.q[query_at_.stage][group_], Layout::kGroupBytes);
    const uint64_t k = wgmma::describe<128>(stream_.stages[key_at_.stage].k, Layout::kGroupBytes);
    wgmma::pin(scores_);
    cute::warpgroup_arrive();
#pragma unroll
    for (int byte = 0; byte < Layout::kTokenBytes; byte += wgmma::kDepthBytes) {
      const uint32_t offset = Layout::token_offset(0, byte / kChunkBytes);
      wgmma::multiply<ScoreMma>(scores_, byte > 0, wgmma::advance(q, offset),
                                wgmma::advance(k, offset));
    }
    cute::warpgroup_commit_batch();
  }

  // While the scores are on their way, it costs nothing to await the stage after theirs. A wait
  // here also keeps the compiler from putting earlier work off until they have come.
  __device__ __forceinline__ void finish_scores() {
    const bool last = stream_.notes[key_at_.stage].last;
    stream_.keys.wait_full(kLooksAhead ? after(key_at_) : key_at_);
    last_ = __any_sync(kAllLanes, last);
    cute::warpgroup_wait<0>();
    wgmma::pin(scores_);
  }

  // As `advance`, of which the compiler would make a branch here.
  __device__ static RingCursor<S::kStages> after(RingCursor<S::kStages> at) {
    static_assert(S::kStages <= 8);
    const uint32_t wraps = (at.stage + 9 - S::kStages) / 8;
    return {at.stage + 1 - wraps * S::kStages, at.parity ^ wraps};
  }

  __device__ Outputs& products() { return kFp8 ? step_sums_ : sums_; }

  // Two warpgroups on the same keys would otherwise fall into step and want the same unit at once.
  // The loop runs once. Without it, the assembler moves the exponentials ahead of the barrier.
  __device__ void await_turn(const Note<S::kVsa>& note) const {
    if (S::kGroups == 1) return;
    const uint32_t at_most_one = note.last;
#pragma unroll 1
    do {
      cutlass::arch::NamedBarrier::sync(kMathGroups * kWarpgroup, group_);
    } while (at_most_one > 1);
  }
  __device__ void pass_turn() const {
    if (S::kGroups == 2) cutlass::arch::NamedBarrier::arrive(kMathGroups * kWarpgroup, 1 - group_);
  }

  S& stream_;
  int group_;
  RingCursor<S::kStages> key_at_;
  RingCursor<S::kQueryStages> query_at_;
  Softmax softmax_;
  Scores<kFormat> scores_;
  Weights<kFormat> weights_;
  Outputs sums_, step_sums_;
  bool last_;  // Whether `scores_` are their query block's last.
};

template <class S>
__global__ __launch_bounds__(kThreads, 1) __cluster_dims__(S::kCluster) void attend_sm90_kernel(
    const __grid_constant__ Attention attention) {
  S* streams = dynamic_shared<S>();
  if (threadIdx.x < S::kPerBlock) {
    streams[threadIdx.x].keys.init(1, S::kCluster * S::kGroups * 4);
    streams[threadIdx.x].queries.init(1, S::kGroups * 4);
    cutlass::arch::fence_barrier_init();
  }
  cute::cluster_sync();

  const Schedule<S::kVsa> schedule(attention);
  const int kept = __shfl_sync(kAllLanes, schedule.kept(), 0), group = warpgroup_index();
  if (group < kMathGroups) {
    cutlass::arch::warpgroup_reg_alloc<kMathRegisters>();
    if (const int stream = group / S::kGroups; stream < S::kPerBlock) {
      MathGroup<S>(streams[stream], group % S::kGroups).run(Work<S>::first(schedule, stream));
    }
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kLoadRegisters>();
    const int warp = __shfl_sync(kAllLanes, threadIdx.x % kWarpgroup / kWarp, 0), stream = warp / 2;
    const auto work = Work<S>::first(schedule, stream);
    if (stream < S::kPerBlock && warp % 2 == 0) {
      KeyLoader<S>(attention, streams[stream]).run(work, kept);
    } else if (stream < S::kPerBlock && threadIdx.x % kWarp == 0) {
      load_queries(attention, streams[stream], work);
    }
    __syncwarp();
  }
  cute::cluster_sync();  // The other block may still signal this one's barriers.
}

}  // namespace

void attend_sm90(const Attention& attention, const Gpu& gpu, Stream stream) {
  for_mode(attention, [&](auto format, auto vsa) {
    using S = KeyStream<decltype(format)::value, decltype(vsa)::value>;
    const Schedule<S::kVsa> schedule(attention);
    const int wanted = ceil_div(schedule.batch_heads() * schedule.spans(), S::kPerBlock);
    launch_kernel(attend_sm90_kernel<S>,
                  S::kCluster * std::min(wanted, gpu.multiprocessors / S::kCluster), kThreads,
                  S::kPerBlock * sizeof(S), stream, attention);
  });
}

}  // namespace thor_trt
