// Block-sparse attention on Hopper, in E4M3 or BF16.
//
// A persistent pair of blocks takes 256 queries of one head and shares K and V by multicast. In
// each block one warp loads, and two warpgroups take 64 queries each. A step multiplies by one
// block of K and the previous block of V, also across query blocks, so the pipeline never drains;
// one warpgroup's softmax runs while the other has the tensor cores.
//
// Hopper's FP8 sums keep only about 14 bits, so each block's product with V starts from zero and is
// added to the output in FP32.
#include "device/pipeline.cuh"
#include "device/softmax.cuh"
#include "device/wgmma.cuh"

namespace thor_trt {
namespace {

constexpr int kCluster = 2, kMathGroups = 2, kMathWarps = 4 * kMathGroups;
constexpr int kThreads = (kMathGroups + 1) * kWarpgroup;
constexpr int kLoadRegisters = 40, kMathRegisters = 232;

// What the softmax needs to know about a stage's block of K.
struct alignas(16) Note {
  int valid_keys;
  float value_ratio;  // The previous block's value scale over this one's.
  float previous_value_scale;
  float score_unit;
};

template <Format kFormat>
struct Shared {
  static constexpr int kStages = kFormat == Format::kE4m3 ? 6 : 3;
  static constexpr int kQueryStages = kFormat == Format::kE4m3 ? 2 : 1;
  using Tile = uint8_t[Tiles<kFormat>::kBytes];

  struct Stage {
    Tile k[kCluster], v[kCluster];  // Each block loads one tile of each for both.
  } stages[kStages];
  Tile q[kQueryStages][kMathGroups];
  Note notes[kStages];
  RingBarriers<kStages> keys;
  RingBarriers<kQueryStages> queries;
};

// The work of this cluster: every so many query blocks, counted through the heads.
struct Work {
  int index = blockIdx.x / kCluster;

  __device__ static int per_head(const Attention& a) { return a.q.padded_tokens / kQueryBlock; }
  __device__ bool live(const Attention& a) const {
    return index < per_head(a) * a.layout.batch * a.layout.heads;
  }
  __device__ int head(const Attention& a) const { return index / per_head(a); }
  __device__ int query_block(const Attention& a) const { return index % per_head(a); }
  __device__ int first_query(const Attention& a) const {
    return query_block(a) * kQueryBlock + blockIdx.x % kCluster * kMathGroups * kTileTokens;
  }
  __device__ Work plus(int steps) const {
    return {index + steps * static_cast<int>(gridDim.x / kCluster)};
  }
};

template <Format kFormat>
__device__ void load_queries(const Attention& attention, Shared<kFormat>& shared) {
  RingCursor<Shared<kFormat>::kQueryStages> at;
  for (Work work; work.live(attention); work = work.plus(1), at.advance()) {
    Barrier& full = shared.queries.full[at.stage];
    shared.queries.wait_empty(at);
    full.arrive_expecting(sizeof(shared.q[0]));
    bulk_copy(shared.q[at.stage],
              Tiles<kFormat>::at(attention.q, work.head(attention), work.first_query(attention)),
              sizeof(shared.q[0]), full);
  }
}

template <Format kFormat>
__device__ void load_keys(const Attention& attention, Shared<kFormat>& shared, int kept) {
  using Layout = Tiles<kFormat>;
  const int lane = threadIdx.x % kWarp, rank = blockIdx.x % kCluster;
  RingCursor<Shared<kFormat>::kStages> at;
  // The first step's V and the last step's K are stand-ins, whose products are dropped.
  uint32_t previous_tile = rank;
  float previous_scale = 1;

  const auto load_step = [&](uint32_t tile, int valid_keys, float scale, float unit) {
    if (lane == 0) {
      auto& stage = shared.stages[at.stage];
      Barrier& full = shared.keys.full[at.stage];
      shared.keys.wait_empty(at);
      shared.notes[at.stage] = {valid_keys, __fdividef(previous_scale, scale), previous_scale,
                                unit};
      full.arrive_expecting(sizeof(stage));
      bulk_multicast(stage.k[rank], attention.k.data + uint64_t{tile} * Layout::kBytes,
                     Layout::kBytes, full, 0b11);
      bulk_multicast(stage.v[rank], attention.v.data + uint64_t{previous_tile} * Layout::kBytes,
                     Layout::kBytes, full, 0b11);
    }
    at.advance();
    previous_tile = tile;
    previous_scale = scale;
  };

  for (Work work; work.live(attention); work = work.plus(1)) {
    const int head = work.head(attention);
    const float unit = score_unit(attention, head);
    for (int first = 0; first < kept; first += kWarp) {
      // Each lane looks one block up, so that 32 steps share the latency.
      const KeyBlock mine(attention, head, work.query_block(attention),
                          min(first + lane, kept - 1));
#pragma unroll 1
      for (int i = 0; i < min(kWarp, kept - first); ++i) {
        const uint32_t key = __shfl_sync(kAllLanes, mine.first_key, i);
        load_step(head * (attention.k.padded_tokens / kTileTokens) + key / kTileTokens + rank,
                  attention.keys - key, __shfl_sync(kAllLanes, mine.value_scale, i), unit);
      }
    }
  }
  load_step(rank, kKeyBlock, 1, 1);
}

template <Format kFormat>
class MathGroup {
  using Layout = Tiles<kFormat>;
  static constexpr bool kFp8 = kFormat == Format::kE4m3;

 public:
  __device__ MathGroup(Shared<kFormat>& shared, int group) : shared_(shared), group_(group) {}

  __device__ __forceinline__ void run(const Attention& attention, int kept) {
    if (group_ == 1) pass_turn();
    for (Work work;; work = work.plus(1)) {
      const bool live = work.live(attention);
      if (live) shared_.queries.wait_full(query_at_);
      update_output();
      start_scores();
      start_values();
      const Note note = shared_.notes[key_at_.stage];
      finish_values();
      if constexpr (kFp8) add_block_sums();
      if (const Work done = work.plus(-1); done.index >= 0) {
        softmax_.write(sums_, note.previous_value_scale, attention, done.head(attention),
                       done.first_query(attention) + threadIdx.x / kWarp * 16);
      }
      if (!live) break;

#pragma unroll
      for (int i = 0; i < kOutputCount; ++i) sums_[i] = block_sums_[i] = 0;
      carry_ = {};
      softmax_ = RunningSoftmax(note.score_unit);
      decay_ = softmax_.raise_maxima(scores_, note.valid_keys);
      softmax_.template weigh<kFormat>(scores_, weights_);
#pragma unroll 1
      for (int i = 1; i < kept; ++i) step();

      if (threadIdx.x % kWarp == 0) shared_.queries.empty[query_at_.stage].arrive();
      query_at_.advance();
    }
  }

 private:
  __device__ __forceinline__ void step() {
    start_scores();
    // The output is brought up to date while the warp would otherwise wait for the scores. The
    // repeated wait only keeps the compiler from moving that work ahead of their start.
    shared_.keys.wait_full(key_at_);
    update_output();
    start_values();
    const Note& note = shared_.notes[key_at_.stage];
    const int valid_keys = note.valid_keys;
    const float value_ratio = note.value_ratio;
    cute::warpgroup_wait<1>();
    wgmma::pin(scores_);
    decay_ = softmax_.raise_maxima(scores_, valid_keys);
    if constexpr (kFp8) decay_ = {decay_[0] * value_ratio, decay_[1] * value_ratio};
    finish_values();
    softmax_.template weigh<kFormat>(scores_, weights_);
  }

  __device__ __forceinline__ void start_scores() {
    const auto& stage = shared_.stages[key_at_.stage];
    const uint64_t q =
        wgmma::describe<128>(shared_.q[query_at_.stage][group_], Layout::kGroupBytes);
    const uint64_t k = wgmma::describe<128>(stage.k, Layout::kGroupBytes);
    shared_.keys.wait_full(key_at_);
    await_turn();
    wgmma::pin(scores_);
    cute::warpgroup_arrive();
#pragma unroll
    for (int byte = 0; byte < Layout::kTokenBytes; byte += wgmma::kDepthBytes) {
      const uint32_t offset = Layout::token_offset(0, byte / kChunkBytes);
      wgmma::multiply<wgmma::Shared128<kFormat>>(scores_, byte > 0, wgmma::advance(q, offset),
                                                 wgmma::advance(k, offset));
    }
    cute::warpgroup_commit_batch();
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
    const uint64_t v = wgmma::describe<Layout::kSlotBytes>(shared_.stages[key_at_.stage].v);
    wgmma::pin(sums_), wgmma::pin(products), wgmma::pin(weights_);
    cute::warpgroup_arrive();
#pragma unroll
    for (int byte = 0; byte < kCluster * Layout::kSlotBytes; byte += wgmma::kDepthBytes) {
      const uint32_t offset =
          byte / Layout::kSlotBytes * Layout::kBytes + byte % Layout::kSlotBytes;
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
    shared_.keys.empty[key_at_.stage].arrive_in_block(lane, lane < kCluster);
    key_at_.advance();
  }

  __device__ __forceinline__ void add_block_sums() {
#pragma unroll
    for (int i = 0; i < kOutputCount; ++i)
      sums_[i] = fmaf(sums_[i], carry_[row_of(i)], block_sums_[i]);
  }

  __device__ void await_turn() const {
    cutlass::arch::NamedBarrier::sync(kMathGroups * kWarpgroup, group_);
  }
  __device__ void pass_turn() const {
    cutlass::arch::NamedBarrier::arrive(kMathGroups * kWarpgroup, 1 - group_);
  }

  Shared<kFormat>& shared_;
  int group_;
  RingCursor<Shared<kFormat>::kStages> key_at_;
  RingCursor<Shared<kFormat>::kQueryStages> query_at_;
  RunningSoftmax softmax_;
  // Not initialised: the first step's product with V is dropped.
  Scores scores_;
  Weights<kFormat> weights_;
  Outputs sums_, block_sums_;
  Floats<2> carry_ = {};  // Brings `sums_` to the units of `block_sums_`,
  Floats<2> decay_ = {};  // and those to the units of `weights_`.
};

template <Format kFormat>
__global__ __launch_bounds__(kThreads, 1) __cluster_dims__(kCluster) void attend_sm90_kernel(
    const __grid_constant__ Attention attention) {
  auto& shared = *dynamic_shared<Shared<kFormat>>();
  if (threadIdx.x == 0) {
    shared.keys.init(1, kCluster * kMathWarps);
    shared.queries.init(1, kMathWarps);
    cutlass::arch::fence_barrier_init();
  }
  cute::cluster_sync();

  const int kept = __shfl_sync(
      kAllLanes, kept_count(attention.choice, attention.k.padded_tokens / kKeyBlock), 0);
  const int group = warpgroup_index();
  if (group < kMathGroups) {
    cutlass::arch::warpgroup_reg_alloc<kMathRegisters>();
    MathGroup<kFormat>(shared, group).run(attention, kept);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kLoadRegisters>();
    const int thread = threadIdx.x % kWarpgroup;
    if (thread < kWarp) load_keys(attention, shared, kept);
    if (thread == kWarp) load_queries(attention, shared);
    __syncwarp();
  }
  cute::cluster_sync();  // The other block may still signal this one's barriers.
}

template <Format kFormat>
void launch(const Attention& attention, const Gpu& gpu, Stream stream) {
  const int work =
      attention.layout.batch * attention.layout.heads * (attention.q.padded_tokens / kQueryBlock);
  launch_kernel(attend_sm90_kernel<kFormat>,
                kCluster * std::min(work, gpu.multiprocessors / kCluster), kThreads,
                sizeof(Shared<kFormat>), stream, attention);
}

}  // namespace

void attend_sm90(const Attention& attention, const Gpu& gpu, Stream stream) {
  const bool fp8 = attention.layout.format == Format::kE4m3;
  (fp8 ? launch<Format::kE4m3> : launch<Format::kBf16>)(attention, gpu, stream);
}

}  // namespace thor_trt
