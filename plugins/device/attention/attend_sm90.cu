// Block-sparse attention on Hopper, in eight bits or BF16.
//
// Persistent blocks have two warpgroups of 64 queries each, and warps that load for them. A pair of
// blocks takes a span of 256 queries, and loads K and V by multicast if both want the same. A step
// multiplies by 128 keys and the previous step's values, also across query blocks, so the pipeline
// never drains; one warpgroup's softmax runs while the other has the tensor cores.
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
    if (group_ == 1) pass_turn();
    for (;; work.index += work.stride()) {
      const bool live = work.live();
      Floats<2> query_scales{};
      if (live) {
        query_scales = work.schedule.template query_scales<kFormat>(work.head(), own_query(work));
        stream_.queries.wait_full(query_at_);
      }
      update_output();
      start_scores();
      start_values();
      const auto& note = stream_.notes[key_at_.stage];
      const auto valid = note.keys.valid;
      const bool only_step = note.last;
      const float value_scale = note.previous_value_scale, key_scale = finish_scores(note.keys);
      finish_values();
      if constexpr (kFp8) add_block_sums();
      if (const Work<S> done{work.schedule, work.index - work.stride()}; done.index >= 0)
        work.schedule.write(sums_, softmax_.normalisers(value_scale), done.head(), own_query(done));
      if (!live) break;

#pragma unroll
      for (int i = 0; i < kOutputCount; ++i) sums_[i] = block_sums_[i] = 0;
      carry_ = {};
      softmax_ = Softmax(query_scales);
      decay_ = softmax_.raise_references(scores_, valid, key_scale);
      softmax_.weigh(scores_, weights_);
#pragma unroll 1
      for (bool last = only_step; !__any_sync(kAllLanes, last);) last = step();

      if (threadIdx.x % kWarp == 0) stream_.queries.empty[query_at_.stage].arrive();
      query_at_.advance();
    }
  }

 private:
  __device__ static int own_query(const Work<S>& work) {
    return work.first_query() + threadIdx.x / kWarp % (4 * S::kGroups) * 16;
  }

  // Whether it was the query block's last.
  __device__ __forceinline__ bool step() {
    start_scores();
    // The output is brought up to date while the warp would otherwise wait for the scores. The
    // repeated wait only keeps the compiler from moving that work ahead of their start.
    stream_.keys.wait_full(key_at_);
    update_output();
    start_values();
    const auto& note = stream_.notes[key_at_.stage];
    const auto valid = note.keys.valid;
    const bool last = note.last;
    const float value_ratio = note.value_ratio;
    decay_ = softmax_.raise_references(scores_, valid, finish_scores(note.keys));
    if constexpr (kFp8) decay_ = {decay_[0] * value_ratio, decay_[1] * value_ratio};
    finish_values();
    softmax_.weigh(scores_, weights_);
    return last;
  }

  __device__ __forceinline__ void start_scores() {
    const auto& stage = stream_.stages[key_at_.stage];
    const uint64_t q =
        wgmma::describe<128>(stream_.q[query_at_.stage][group_], Layout::kGroupBytes);
    const uint64_t k = wgmma::describe<128>(stage.k, Layout::kGroupBytes);
    stream_.keys.wait_full(key_at_);
    await_turn();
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

  // Gives their keys' scale.
  __device__ __forceinline__ float finish_scores(const StepKeys<S::kVsa>& keys) {
    cute::warpgroup_wait<1>();
    wgmma::pin(scores_);
    return keys.template share_scale<Score>(scores_);
  }

  __device__ __forceinline__ void update_output() {
    if constexpr (kFp8) {
      add_block_sums();
      carry_ = decay_;
    } else {
#pragma unroll
      for (int i = 0; i < kOutputCount; ++i) sums_[i] *= decay_[row_of(i)];
    }
  }

  // Starts the product of the previous block's weights with its V.
  __device__ __forceinline__ void start_values() {
    Outputs& products = kFp8 ? block_sums_ : sums_;
    const uint64_t v = wgmma::describe_chunks(stream_.stages[key_at_.stage].v, Layout::kChunkPitch);
    wgmma::pin(sums_), wgmma::pin(products), wgmma::pin(weights_);
    cute::warpgroup_arrive();
#pragma unroll
    for (int byte = 0; byte < 2 * Layout::kSlotBytes; byte += wgmma::kDepthBytes) {
      const uint32_t offset = Layout::slot_offset(0, byte / kChunkBytes);
      const uint32_t* w = weights_ + byte / wgmma::kDepthBytes * 4;
      wgmma::multiply<wgmma::Register128<kFormat>>(products, !kFp8 || byte > 0, w[0], w[1], w[2],
                                                   w[3], wgmma::advance(v, offset));
    }
    cute::warpgroup_commit_batch();
    pass_turn();
  }

  __device__ __forceinline__ void finish_values() {
    cute::warpgroup_wait<0>();
    wgmma::pin(scores_), wgmma::pin(kFp8 ? block_sums_ : sums_), wgmma::pin(weights_);
    const int lane = threadIdx.x % kWarp;
    stream_.keys.empty[key_at_.stage].arrive_in_block(lane, lane < S::kCluster);
    key_at_.advance();
  }

  __device__ __forceinline__ void add_block_sums() {
#pragma unroll
    for (int i = 0; i < kOutputCount; ++i)
      sums_[i] = fmaf(sums_[i], carry_[row_of(i)], block_sums_[i]);
  }

  // Two warpgroups on the same keys would otherwise fall into step and want the same unit at once.
  __device__ void await_turn() const {
    if (S::kGroups == 2) cutlass::arch::NamedBarrier::sync(kMathGroups * kWarpgroup, group_);
  }
  __device__ void pass_turn() const {
    if (S::kGroups == 2) cutlass::arch::NamedBarrier::arrive(kMathGroups * kWarpgroup, 1 - group_);
  }

  S& stream_;
  int group_;
  RingCursor<S::kStages> key_at_;
  RingCursor<S::kQueryStages> query_at_;
  Softmax softmax_;
  // Not initialised: the first step's product with V is dropped.
  Scores<kFormat> scores_;
  Weights<kFormat> weights_;
  Outputs sums_, block_sums_;
  Floats<2> carry_ = {};  // Brings `sums_` to the units of `block_sums_`,
  Floats<2> decay_ = {};  // and those to the units of `weights_`.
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
      if constexpr (S::kVsa) {
        load_key_runs(attention, streams[stream], work, kept);
      } else {
        load_key_blocks(attention, streams[stream], work, kept);
      }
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
