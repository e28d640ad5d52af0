// y = softmax(Q K^T / 16) V * sigmoid(gate), causal, on Hopper. Rows are ordered as in prefill.cu.
//
// Two warpgroups have 64 rows each, and one thread loads for them. A step multiplies by its keys
// and by the previous step's values, and the warpgroups take turns, so the tensor cores are busy
// throughout each softmax.
#include "device/base/wgmma_extended.cuh"
#include "ops/gated_attention/warp_rows.cuh"

namespace thor_trt::gated_attention {
namespace {

// With 80 keys a step, the scores' product is no longer bound by reading the queries.
using Ring = KeyRing<80, /*kCluster=*/1>;

constexpr int kMathGroups = 2, kMathThreads = kMathGroups * kWarpgroup;
constexpr int kBlockThreads = kMathThreads + kWarpgroup;
constexpr int kLoadRegisters = 24, kMathRegisters = 240;

struct Shared {
  RowPanels rows;
  Ring ring;
};

class MathGroup {
  static constexpr int kKeys = Ring::kKeys;
  using ScoreMma = wgmma::SharedBf16x80;
  using ValueMma = wgmma::gmma::MMA_64x256x16_F32BF16BF16_RS<wgmma::kK, wgmma::gmma::Major::MN>;
  using Softmax = CausalSoftmax<kKeys>;

 public:
  __device__ MathGroup(Shared& shared, int group)
      : panels_(shared.rows), ring_(shared.ring), group_(group) {}

  __device__ __forceinline__ void run(const WarpRows& rows, const BlockWork& work,
                                      const Splits& splits) {
    rows.prepare_queries();
    cutlass::arch::fence_view_async_shared();
    sync_group();
    wait_for_previous_kernel();
    if (group_ == 1) pass_turn();

    Softmax softmax(rows, work.first_key);
    const uint32_t first_keys = start_scores();
    pass_turn();
    rows.prefetch_gates();
#pragma unroll
    for (float& sum : sums_) sum = 0;
    finish<0>(first_keys);
    softmax.weigh(scores_);
    pack_weights();
#pragma unroll 1
    for (int step = 1; step < work.steps; ++step) {
      const uint32_t keys = start_scores(), values = start_values();
      pass_turn();
      finish<1>(keys);
      const Floats<2> shrink = softmax.weigh(scores_);
      wgmma::pin(scores_);
      finish<0>(values);
      wgmma::pin(sums_), wgmma::pin(weights_);
      pack_weights();
      if (Softmax::any_shrinks(shrink)) {
#pragma unroll
        for (int i = 0; i < kWidth / 2; ++i) sums_[i] *= shrink[i / 2 % 2];
      }
    }
    sync_group();
    rows.start_staging_gates();
    finish<0>(start_values());
    wgmma::pin(sums_), wgmma::pin(weights_);
    const auto tile_sums = [&](int index) {
      TileSums tile;
#pragma unroll
      for (int i = 0; i < 8; ++i) tile[i] = sums_[8 * index + i];
      return tile;
    };
    rows.write(tile_sums, softmax.peaks(), softmax.totals(), splits);
  }

 private:
  __device__ uint32_t take_slot() {
    const uint32_t slot = at_.stage;
    ring_.barriers.wait_full(at_);
    at_.advance();
    return slot;
  }

  // Each of these two gives the slot that it reads.
  __device__ __forceinline__ uint32_t start_scores() {
    const uint32_t slot = take_slot();
    const uint64_t q =
        wgmma::describe<128>(panels_.panels[0] + group_ * wgmma::kRows * kSwizzledRowBytes);
    const uint64_t k = wgmma::describe<128>(ring_.slots[slot]);
    await_turn();
    wgmma::pin(scores_);
    cute::warpgroup_arrive();
#pragma unroll
    for (int byte = 0; byte < 2 * kWidth; byte += wgmma::kDepthBytes) {
      const int panel = byte / kSwizzledRowBytes, rest = byte % kSwizzledRowBytes;
      wgmma::multiply<ScoreMma>(scores_, byte > 0,
                                wgmma::advance(q, panel * RowPanels::kPanelBytes + rest),
                                wgmma::advance(k, panel * Ring::kPanelBytes + rest));
    }
    cute::warpgroup_commit_batch();
    return slot;
  }

  __device__ __forceinline__ uint32_t start_values() {
    const uint32_t slot = take_slot();
    // Values are read transposed, for which the descriptor also has the distance between panels.
    const uint64_t v = wgmma::describe<128>(ring_.slots[slot]) | Ring::kPanelBytes / kChunkBytes
                                                                     << 16;
    wgmma::pin(sums_), wgmma::pin(weights_);
    cute::warpgroup_arrive();
#pragma unroll
    for (int key = 0; key < kKeys; key += kTileEdge) {
      const uint32_t* w = weights_ + key / 4;
      wgmma::multiply<ValueMma>(sums_, true, w[0], w[1], w[2], w[3],
                                wgmma::advance(v, key * kSwizzledRowBytes));
    }
    cute::warpgroup_commit_batch();
    return slot;
  }

  // Waits for all but the last `kLater` products.
  template <int kLater>
  __device__ __forceinline__ void finish(uint32_t slot) {
    cute::warpgroup_wait<kLater>();
    wgmma::pin(scores_);
    if (lane_index() == 0) ring_.barriers.empty[slot].arrive();
  }

  __device__ __forceinline__ void pack_weights() {
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) weights_[i] = pack_bf16(scores_[2 * i], scores_[2 * i + 1]);
  }

  __device__ void sync_group() const {
    cutlass::arch::NamedBarrier::sync(kWarpgroup, kMathGroups + group_);
  }
  __device__ void await_turn() const { cutlass::arch::NamedBarrier::sync(kMathThreads, group_); }
  __device__ void pass_turn() const {
    cutlass::arch::NamedBarrier::arrive(kMathThreads, 1 - group_);
  }

  RowPanels& panels_;
  Ring& ring_;
  int group_;
  Ring::Cursor at_;
  Softmax::Scores scores_;
  uint32_t weights_[kKeys / 4];
  float sums_[kWidth / 2];
};

__global__ __launch_bounds__(kBlockThreads, 1) void attend_in_rows_sm90_kernel(
    const __grid_constant__ Layer layer, const __grid_constant__ CacheMaps maps,
    const Splits splits) {
  auto& shared = *dynamic_shared<Shared>();
  const BlockWork work(layer, splits, Ring::kCluster, Ring::kKeys);
  if (!work.steps) return end_idle_block(layer, work, shared.rows);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  const WarpRows rows(layer, work, shared.rows, warp * kTileEdge);
  if (warp < kMathThreads / kWarp) rows.start_staging_queries();
  if (threadIdx.x == kMathThreads) {
    shared.ring.barriers.init(1, kMathThreads / kWarp);
    cutlass::arch::fence_barrier_init();
    cute::prefetch_tma_descriptor(&maps.keys), cute::prefetch_tma_descriptor(&maps.values);
  }
  __syncthreads();

  if (const int group = warpgroup_index(); group < kMathGroups) {
    cutlass::arch::warpgroup_reg_alloc<kMathRegisters>();
    MathGroup(shared, group).run(rows, work, splits);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kLoadRegisters>();
    wait_for_previous_kernel();
    if (threadIdx.x == kMathThreads) shared.ring.load(layer, maps, work);
  }
}

}  // namespace

void attend_in_rows_sm90(const Layer& layer, const Splits& splits, const Gpu& gpu, Stream stream) {
  launch_blocks_of_rows<Ring>(attend_in_rows_sm90_kernel, kBlockThreads, sizeof(Shared), layer,
                              splits, gpu, stream);
}

}  // namespace thor_trt::gated_attention
