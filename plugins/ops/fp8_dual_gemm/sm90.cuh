// out = activation(x @ gate.T) * (x @ up.T) on Hopper, in E4M3.
//
// The roles are those of device/gemm_sm90.cu: one thread loads, two warpgroups multiply, and three
// warps run the epilogue. A tile's weights are one or two panels, each 64 gate rows and then the
// same 64 up rows. So one wgmma makes both products, and a panel of sums reaches the epilogue with
// all that it needs. The blocks of a cluster each load one panel for both.
#pragma once

#include <algorithm>

#include "device/tensor_copy.cuh"
#include "device/tensor_map.cuh"
#include "device/wgmma.cuh"
#include "ops/fp8_dual_gemm/output.cuh"

namespace thor_trt::fp8_dual_gemm {

constexpr int kRows = 128, kPanelColumns = 64, kPanelChunks = 2 * kPanelColumns / kChunkValues;
constexpr int kPanelSums = wgmma::kRows * 2 * kPanelColumns / kWarpgroup;
constexpr int kMathWarps = 8, kEpilogueWarps = 3, kThreads = 3 * kWarpgroup;
constexpr int kMathRegisters = 192, kOtherRegisters = 120;

struct Sm90Params {
  CUtensorMap x, weights[2];
  DualGemm args;
  TileOrder order;
  int depth_steps;
};

// A block's shared memory, and its three roles.
template <int kCluster, int kPanels, int kStages>
struct Sm90Block {
  static_assert(kCluster == 1 || kCluster == kPanels);

  struct Stage {
    uint8_t x[kRows][kSwizzledRowBytes];
    uint8_t weights[kPanels][2][kPanelColumns][kSwizzledRowBytes];
  };
  Stage stages[kStages];
  Words<4> panel[kRows][kPanelChunks];
  RingBarriers<kStages> operands;
  RingBarriers<1> handover;

  __device__ Words<4>& panel_chunk(int row, int chunk) { return panel[row][chunk ^ row % 8]; }

  template <class Body>
  __device__ static void for_each_tile(const Sm90Params& params, Body body) {
    for (int tile = blockIdx.x / kCluster; tile < params.order.count();
         tile += gridDim.x / kCluster) {
      const TileOrder::Corner corner = params.order[tile];
      body(corner.row + blockIdx.x % kCluster * kRows, corner.column);
    }
  }

  __device__ void load_operands(const Sm90Params& params) {
    RingCursor<kStages> at;
    for_each_tile(params, [&](int row, int column) {
#pragma unroll 1
      for (int step = 0; step < params.depth_steps; ++step, at.advance()) {
        Stage& stage = stages[at.stage];
        Barrier& full = operands.full[at.stage];
        const int depth = step * kSwizzledRowBytes;
        operands.wait_empty(at);
        full.arrive_expecting(sizeof(Stage));
        load_box(stage.x, params.x, row, depth, full);
#pragma unroll
        for (int i = 0; i < 2 * kPanels / kCluster; ++i) {
          const int index = i / 2 + blockIdx.x % kCluster, first = column + index * kPanelColumns;
          load_box<kCluster>(stage.weights[index][i % 2], params.weights[i % 2], first, depth,
                             full);
        }
      }
    });
  }

  __device__ void hand_over(const Words<kPanelSums / 2>& sums, RingCursor<1>& at) {
    const int lane = threadIdx.x % kWarp, row = threadIdx.x / kWarp * 16 + lane % 16;
    handover.wait_empty(at);
#pragma unroll
    for (int chunk = 0; chunk < kPanelChunks; chunk += 2) {
      const uint32_t* words = &sums[2 * chunk];
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       shared_address(&panel_chunk(row, chunk + lane / 16))),
                   "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                   : "memory");
    }
    __syncwarp();
    if (lane == 0) handover.full[0].arrive();
    at.advance();
  }

  // A second panel waits in registers until the epilogue has had time for the first.
  __device__ void multiply_tiles(const Sm90Params& params, int warpgroup) {
    using Mma = std::conditional_t<kPanels == 2, wgmma::Shared256<Format::kE4m3>,
                                   wgmma::Shared128<Format::kE4m3>>;
    const int lane = threadIdx.x % kWarp;
    const uint64_t first_x = wgmma::describe<128>(stages[0].x[warpgroup * wgmma::kRows]);
    const uint64_t first_weights = wgmma::describe<128>(stages[0].weights);
    RingCursor<kStages> at;
    RingCursor<1> handed;
    float sums[kPanels * kPanelSums];
    Words<kPanelSums / 2> held;
    bool holding = false;

    for_each_tile(params, [&](int, int) {
      uint32_t previous = 0;
#pragma unroll 1
      for (int step = 0; step < params.depth_steps; ++step, at.advance()) {
        operands.wait_full(at);
        wgmma::pin(sums);
        cute::warpgroup_arrive();
#pragma unroll
        for (int depth = 0; depth < kSwizzledRowBytes; depth += wgmma::kDepthBytes) {
          const uint32_t offset = at.stage * sizeof(Stage) + depth;
          wgmma::multiply<Mma>(sums, step > 0 || depth > 0, wgmma::advance(first_x, offset),
                               wgmma::advance(first_weights, offset));
        }
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
        operands.empty[previous].arrive_in_block(lane, step > 0 && lane < kCluster);
        previous = at.stage;
        if (holding && step == params.depth_steps / 2) hand_over(held, handed);
      }
      cute::warpgroup_wait<0>();
      wgmma::pin(sums);
      operands.empty[previous].arrive_in_block(lane, lane < kCluster);
      hand_over(pack_bf16<kPanelSums>(sums), handed);
      if constexpr (kPanels == 2) held = pack_bf16<kPanelSums>(sums + kPanelSums), holding = true;
    });
    if (holding) hand_over(held, handed);
  }

  __device__ void write_tiles(const Sm90Params& params) {
    constexpr int kAcross = kPanelChunks / 2, kRowStep = kEpilogueWarps * kWarp / kAcross;
    const DualGemm& args = params.args;
    const int chunk = threadIdx.x % kAcross, first_row = threadIdx.x % kWarpgroup / kAcross;
    const int last_row = args.x.rows - 1;
    const float factor = output_factor(args);
    RingCursor<1> at;
    for_each_tile(params, [&](int tile_row, int tile_column) {
#pragma unroll 1
      for (int index = 0; index < kPanels; ++index, at.advance()) {
        const int column = tile_column + index * kPanelColumns + chunk * kChunkValues;
        const ChunkScales gate(args.gate, column), up(args.up, column);
        float next_scale = args.row_scales[min(tile_row + first_row, last_row)];
        handover.wait_full(at);
#pragma unroll 1
        for (int row = first_row; row < kRows; row += kRowStep) {
          const float scale = next_scale;
          next_scale = args.row_scales[min(tile_row + row + kRowStep, last_row)];
          auto y = gate(panel_chunk(row, chunk), scale);
          const auto ups = up(panel_chunk(row, kAcross + chunk), scale);
          if (args.activation == Activation::kGelu) {
#pragma unroll
            for (int i = 0; i < kChunkValues; ++i) y[i] = gelu(y[i]) * ups[i];
          } else {
#pragma unroll
            for (int i = 0; i < kChunkValues; ++i) y[i] *= sigmoid(y[i]) * ups[i];
          }
          store_output(args, tile_row + row, column, y, factor);
        }
        __syncwarp();
        if (threadIdx.x % kWarp == 0) handover.empty[0].arrive();
      }
    });
  }
};

template <int kCluster, int kPanels, int kStages>
__global__ __launch_bounds__(kThreads, 1) __cluster_dims__(kCluster) void dual_gemm_sm90_kernel(
    const __grid_constant__ Sm90Params params) {
  auto& block = *dynamic_shared<Sm90Block<kCluster, kPanels, kStages>>();
  if (threadIdx.x == 0) {
    block.operands.init(1, kCluster * kMathWarps);
    block.handover.init(kMathWarps, kEpilogueWarps);
    cutlass::arch::fence_barrier_init();
  }
  cute::cluster_sync();

  const int warpgroup = warpgroup_index();
  if (warpgroup < 2) {
    cutlass::arch::warpgroup_reg_alloc<kMathRegisters>();
    block.multiply_tiles(params, warpgroup);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kOtherRegisters>();
    const int thread = threadIdx.x % kWarpgroup;
    if (thread < kEpilogueWarps * kWarp) block.write_tiles(params);
    if (thread == kEpilogueWarps * kWarp) block.load_operands(params);
    __syncwarp();
  }
  cute::cluster_sync();  // The other block may still signal this one's barriers.
}

template <int kVariant>
void dual_gemm_sm90(const DualGemm& args, const Gpu& gpu, Stream stream) {
  constexpr Sm90Variant kTile = kSm90Variants[kVariant];
  constexpr int kCluster = kTile.cluster, kPanels = kTile.columns / kPanelColumns;
  constexpr int kStages = kTile.stages;
  const Sm90Params params{make_tensor_map(args.x, kRows),
                          {make_tensor_map(args.gate.weight, kPanelColumns),
                           make_tensor_map(args.up.weight, kPanelColumns)},
                          args,
                          tile_order(args, kCluster * kRows, kTile.columns),
                          ceil_div(args.x.columns, kSwizzledRowBytes)};
  const int clusters = std::min(params.order.count(), gpu.multiprocessors / kCluster);
  launch_kernel(dual_gemm_sm90_kernel<kCluster, kPanels, kStages>, clusters * kCluster, kThreads,
                sizeof(Sm90Block<kCluster, kPanels, kStages>), stream, params);
}

}  // namespace thor_trt::fp8_dual_gemm
