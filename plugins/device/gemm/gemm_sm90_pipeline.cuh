// The pipeline of Hopper's GEMMs, a @ b.T, in persistent blocks of 128 rows.
//
// In each block one thread loads, two warpgroups multiply 64 rows each, and three warps run the
// epilogue. A tile is one or two panels of 128 rows of `b`, and the blocks of a cluster each load
// one panel for both. Sums reach the epilogue as BF16 through shared memory, a panel at a time, so
// the tensor cores never wait for it.
//
// A `Problem` gives `kFormat`, `kCluster`, `kPanels` and `kStages`, the tiles' `order`, the map of
// `a`, `depth_steps`, and two functions:
//   load_panel(target, column, panel, depth, barrier), for the tile that starts at `column`;
//   write_panel(await_sums, row, column, panel), where `await_sums()` gives the `PanelSums`.
// It may also have `low_rank`, whose steps then follow a tile's own through the same stages.
#pragma once

#include <algorithm>

#include "device/base/numbers.cuh"
#include "device/base/tensor_copy.cuh"
#include "device/base/tensor_map.cuh"
#include "device/base/wgmma.cuh"
#include "device/gemm/low_rank_steps.cuh"
#include "device/gemm/tile_order.h"

namespace thor_trt::gemm_sm90_pipeline {

constexpr int kRows = 128, kPanelColumns = 128, kPanelChunks = 2 * kPanelColumns / kChunkBytes;
constexpr int kMathWarps = 8, kEpilogueWarps = 3, kThreads = 3 * kWarpgroup;
constexpr int kThreadSums = wgmma::kRows * kPanelColumns / kWarpgroup;  // Of a panel.
constexpr int kMathRegisters = 192, kOtherRegisters = 120;

using Panel = uint8_t[kPanelColumns][kSwizzledRowBytes];

struct PanelSums {
  Words<4> chunks[kRows][kPanelChunks];

  __device__ Words<4>& operator()(int row, int chunk) { return chunks[row][chunk ^ row % 8]; }
};

// A block's shared memory, and its three roles.
template <class Problem>
struct Block {
  static constexpr int kCluster = Problem::kCluster, kPanels = Problem::kPanels;
  static constexpr int kStages = Problem::kStages;
  static_assert(kCluster == 1 || kCluster == kPanels);

  struct Stage {
    uint8_t a[kRows][kSwizzledRowBytes];
    Panel b[kPanels];
  };
  Stage stages[kStages];
  PanelSums panel_sums;
  RingBarriers<kStages> operands;
  RingBarriers<1> handover;

  template <class Body>
  __device__ static void for_each_tile(const Problem& problem, Body body) {
    for (int tile = blockIdx.x / kCluster; tile < problem.order.count();
         tile += gridDim.x / kCluster) {
      const TileOrder::Corner corner = problem.order[tile];
      body(corner.row + blockIdx.x % kCluster * kRows, corner.column);
    }
  }

  __device__ void load_operands(const Problem& problem) {
    RingCursor<kStages> at;
    for_each_tile(problem, [&](int row, int column) {
      const LowRank::Steps extra = low_rank_steps(problem, column, kPanels * kPanelColumns);
#pragma unroll 1
      for (int step = 0; step < problem.depth_steps; ++step, at.advance()) {
        Stage& stage = stages[at.stage];
        Barrier& full = operands.full[at.stage];
        const int depth = step * kSwizzledRowBytes;
        operands.wait_empty(at);
        full.arrive_expecting(sizeof(Stage));
        load_box(stage.a, problem.a, row, depth, full);
#pragma unroll
        for (int i = 0; i < kPanels / kCluster; ++i) {
          const int panel = i + blockIdx.x % kCluster;
          problem.load_panel(stage.b[panel], column, panel, depth, full);
        }
      }
      if constexpr (kHasLowRank<Problem>) load_low_rank(problem.low_rank, extra, row, column, at);
    });
  }

  __device__ void load_low_rank(const LowRankOperands& term, LowRank::Steps steps, int row,
                                int column, RingCursor<kStages>& at) {
#pragma unroll 1
    for (int step = steps.first; step < steps.end; ++step, at.advance()) {
      Stage& stage = stages[at.stage];
      Barrier& full = operands.full[at.stage];
      const int depth = step * kSwizzledRowBytes;
      operands.wait_empty(at);
      full.arrive_expecting(sizeof(Stage));
      load_box(stage.a, term.a, row, depth, full);
#pragma unroll
      for (int i = 0; i < kPanels / kCluster; ++i) {
        const int panel = i + blockIdx.x % kCluster;
        load_box<kCluster>(stage.b[panel], term.b, column + panel * kPanelColumns, depth, full);
      }
    }
  }

  __device__ void hand_over(const Words<kThreadSums / 2>& sums, RingCursor<1>& at) {
    const int lane = threadIdx.x % kWarp, row = threadIdx.x / kWarp * 16 + lane % 16;
    handover.wait_empty(at);
#pragma unroll
    for (int chunk = 0; chunk < kPanelChunks; chunk += 2) {
      const uint32_t* words = &sums[2 * chunk];
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       shared_address(&panel_sums(row, chunk + lane / 16))),
                   "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                   : "memory");
    }
    __syncwarp();
    if (lane == 0) handover.full[0].arrive();
    at.advance();
  }

  template <Format kFormat>
  __device__ __forceinline__ void start_step(float (&sums)[kPanels * kThreadSums], bool add,
                                             uint64_t first_a, uint64_t first_b,
                                             RingCursor<kStages> at) {
    using Mma =
        std::conditional_t<kPanels == 2, wgmma::Shared256<kFormat>, wgmma::Shared128<kFormat>>;
    operands.wait_full(at);
    wgmma::pin(sums);
    cute::warpgroup_arrive();
#pragma unroll
    for (int depth = 0; depth < kSwizzledRowBytes; depth += wgmma::kDepthBytes) {
      const uint32_t offset = at.stage * sizeof(Stage) + depth;
      wgmma::multiply<Mma>(sums, add || depth > 0, wgmma::advance(first_a, offset),
                           wgmma::advance(first_b, offset));
    }
    cute::warpgroup_commit_batch();
  }

  // A second panel waits in registers until the epilogue has had time for the first.
  __device__ void multiply_tiles(const Problem& problem, int warpgroup) {
    const int lane = threadIdx.x % kWarp;
    const uint64_t first_a = wgmma::describe<128>(stages[0].a[warpgroup * wgmma::kRows]);
    const uint64_t first_b = wgmma::describe<128>(stages[0].b);
    RingCursor<kStages> at;
    RingCursor<1> handed;
    float sums[kPanels * kThreadSums];
    Words<kThreadSums / 2> held;
    bool holding = false;

    for_each_tile(problem, [&](int, int column) {
      const LowRank::Steps extra = low_rank_steps(problem, column, kPanels * kPanelColumns);
      uint32_t previous = 0;
#pragma unroll 1
      for (int step = 0; step < problem.depth_steps; ++step, at.advance()) {
        start_step<Problem::kFormat>(sums, step > 0, first_a, first_b, at);
        cute::warpgroup_wait<1>();
        operands.empty[previous].arrive_in_block(lane, step > 0 && lane < kCluster);
        previous = at.stage;
        if (holding && step == problem.depth_steps / 2) hand_over(held, handed);
      }
      cute::warpgroup_wait<0>();
      wgmma::pin(sums);
      operands.empty[previous].arrive_in_block(lane, lane < kCluster);
      // Only products of one shape may be in flight on the same sums, so these follow the wait.
#pragma unroll 1
      for (int step = extra.first; step < extra.end; ++step, at.advance()) {
        start_step<Format::kBf16>(sums, true, first_a, first_b, at);
        cute::warpgroup_wait<0>();
        wgmma::pin(sums);
        operands.empty[at.stage].arrive_in_block(lane, lane < kCluster);
      }
      hand_over(pack_bf16<kThreadSums>(sums), handed);
      if constexpr (kPanels == 2) held = pack_bf16<kThreadSums>(sums + kThreadSums), holding = true;
    });
    if (holding) hand_over(held, handed);
  }

  __device__ void write_tiles(const Problem& problem) {
    RingCursor<1> at;
    const auto await_sums = [&]() -> PanelSums& { return handover.wait_full(at), panel_sums; };
    for_each_tile(problem, [&](int row, int column) {
#pragma unroll 1
      for (int panel = 0; panel < kPanels; ++panel, at.advance()) {
        problem.write_panel(await_sums, row, column, panel);
        __syncwarp();
        if (threadIdx.x % kWarp == 0) handover.empty[0].arrive();
      }
    });
  }
};

template <class Problem>
__global__ __launch_bounds__(kThreads, 1) __cluster_dims__(Problem::kCluster) void gemm_sm90_kernel(
    const __grid_constant__ Problem problem) {
  auto& block = *dynamic_shared<Block<Problem>>();
  if (threadIdx.x == 0) {
    block.operands.init(1, Problem::kCluster * kMathWarps);
    block.handover.init(kMathWarps, kEpilogueWarps);
    cutlass::arch::fence_barrier_init();
  }
  cute::cluster_sync();

  const int warpgroup = warpgroup_index();
  if (warpgroup < 2) {
    cutlass::arch::warpgroup_reg_alloc<kMathRegisters>();
    block.multiply_tiles(problem, warpgroup);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kOtherRegisters>();
    const int thread = threadIdx.x % kWarpgroup;
    if (thread < kEpilogueWarps * kWarp) block.write_tiles(problem);
    if (thread == kEpilogueWarps * kWarp) block.load_operands(problem);
    __syncwarp();
  }
  cute::cluster_sync();  // The other block may still signal this one's barriers.
}

template <class Problem>
void launch(const Problem& problem, const Gpu& gpu, Stream stream) {
  const int clusters = std::min(problem.order.count(), gpu.multiprocessors / Problem::kCluster);
  launch_kernel(gemm_sm90_kernel<Problem>, clusters * Problem::kCluster, kThreads,
                sizeof(Block<Problem>), stream, problem);
}

}  // namespace thor_trt::gemm_sm90_pipeline
