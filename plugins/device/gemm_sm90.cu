// out = epilogue(a @ b.T) on Hopper, in BF16 or E4M3.
//
// Persistent pairs of blocks take 256x256 tiles, and share `b` by multicast. In each block one
// thread loads, two warpgroups multiply 64x256 each, and three warps run the epilogue. Sums reach
// it as BF16 through shared memory, half a tile at a time, so the tensor cores never wait for an
// epilogue.
#include <cute/arch/copy_sm90_tma.hpp>

#include "device/gemm_epilogue.cuh"
#include "device/pipeline.cuh"
#include "device/tensor_map.cuh"
#include "device/tile_order.h"
#include "device/wgmma.cuh"

namespace thor_trt {
namespace {

constexpr int kCluster = 2, kRows = 128, kColumns = 256, kHalf = kColumns / 2, kStages = 4;
constexpr int kMathWarps = 8, kEpilogueWarps = 3, kThreads = 3 * kWarpgroup;
constexpr int kSums = wgmma::kRows * kColumns / kWarpgroup;
constexpr int kHalfChunks = kHalf * 2 / kChunkBytes;
constexpr int kMathRegisters = 192, kOtherRegisters = 120;

struct Stage {
  uint8_t a[kRows][kSwizzledRowBytes];
  uint8_t b[kColumns][kSwizzledRowBytes];
};

struct Shared {
  Stage stages[kStages];
  Words<4> half_tile[kRows][kHalfChunks];
  RingBarriers<kStages> operands;
  RingBarriers<1> handover;

  __device__ Words<4>& half_tile_chunk(int row, int chunk) {
    return half_tile[row][chunk ^ row % 8];
  }
};

struct Params {
  CUtensorMap a, b;
  Epilogue epilogue;
  TileOrder order;
  int depth_steps;
};

template <class Body>
__device__ void for_each_tile(const Params& params, Body body) {
  for (int tile = blockIdx.x / kCluster; tile < params.order.count();
       tile += gridDim.x / kCluster) {
    const TileOrder::Corner corner = params.order[tile];
    body(corner.row + blockIdx.x % kCluster * kRows, corner.column);
  }
}

__device__ void load_operands(const Params& params, Shared& shared) {
  constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
  const int share = blockIdx.x % kCluster * kHalf;
  RingCursor<kStages> at;
  for_each_tile(params, [&](int row, int column) {
#pragma unroll 1
    for (int step = 0; step < params.depth_steps; ++step, at.advance()) {
      Stage& stage = shared.stages[at.stage];
      Barrier& full = shared.operands.full[at.stage];
      const int depth = step * kSwizzledRowBytes;
      shared.operands.wait_empty(at);
      full.arrive_expecting(sizeof(Stage));
      cute::SM90_TMA_LOAD_2D::copy(&params.a, full.word(), kHint, stage.a, depth, row);
      cute::SM90_TMA_LOAD_MULTICAST_2D::copy(&params.b, full.word(), 0b11, kHint, stage.b[share],
                                             depth, column + share);
    }
  });
}

using HalfSums = Words<kSums / 4>;

__device__ void hand_over(const HalfSums& sums, Shared& shared, RingCursor<1>& at) {
  const int lane = threadIdx.x % kWarp, row = threadIdx.x / kWarp * 16 + lane % 16;
  shared.handover.wait_empty(at);
#pragma unroll
  for (int chunk = 0; chunk < kHalfChunks; chunk += 2) {
    const uint32_t* words = &sums[2 * chunk];
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     shared_address(&shared.half_tile_chunk(row, chunk + lane / 16))),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  }
  __syncwarp();
  if (lane == 0) shared.handover.full[0].arrive();
  at.advance();
}

template <Format kFormat>
__device__ void multiply_tiles(const Params& params, Shared& shared, int warpgroup) {
  const int lane = threadIdx.x % kWarp;
  const uint64_t first_a = wgmma::describe<128>(shared.stages[0].a[warpgroup * wgmma::kRows]);
  const uint64_t first_b = wgmma::describe<128>(shared.stages[0].b);
  RingCursor<kStages> at;
  RingCursor<1> handover;
  float sums[kSums];
  HalfSums held;
  bool holding = false;

  for_each_tile(params, [&](int, int) {
    uint32_t previous = 0;
#pragma unroll 1
    for (int step = 0; step < params.depth_steps; ++step, at.advance()) {
      shared.operands.wait_full(at);
      wgmma::pin(sums);
      cute::warpgroup_arrive();
#pragma unroll
      for (int depth = 0; depth < kSwizzledRowBytes; depth += wgmma::kDepthBytes) {
        const uint32_t offset = at.stage * sizeof(Stage) + depth;
        wgmma::multiply<wgmma::Shared256<kFormat>>(sums, step > 0 || depth > 0,
                                                   wgmma::advance(first_a, offset),
                                                   wgmma::advance(first_b, offset));
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      shared.operands.empty[previous].arrive_in_block(lane, step > 0 && lane < kCluster);
      previous = at.stage;
      if (holding && step == params.depth_steps / 2) hand_over(held, shared, handover);
    }
    cute::warpgroup_wait<0>();
    wgmma::pin(sums);
    shared.operands.empty[previous].arrive_in_block(lane, lane < kCluster);
    hand_over(pack_bf16<kSums / 2>(sums), shared, handover);
    held = pack_bf16<kSums / 2>(sums + kSums / 2);
    holding = true;
  });
  if (holding) hand_over(held, shared, handover);
}

template <Format kFormat>
__device__ void write_tiles(const Params& params, Shared& shared) {
  constexpr int kRowStep = kEpilogueWarps * kWarp / kHalfChunks, kBatch = 4;
  const int chunk = threadIdx.x % kHalfChunks, first_row = threadIdx.x % kWarpgroup / kHalfChunks;
  RingCursor<1> at;
  for_each_tile(params, [&](int tile_row, int tile_column) {
#pragma unroll 1
    for (int half = 0; half < kColumns; half += kHalf, at.advance()) {
      ColumnWriter writer(params.epilogue, tile_column + half + chunk * ColumnWriter::kColumns,
                          tile_row + kRows);
      // A whole batch is fetched ahead: to wait for one load is to wait for all that follow it.
      const auto fetch = [&](int batch) {
        Vector<ColumnWriter::RowInputs, kBatch> inputs;
#pragma unroll
        for (int i = 0; i < kBatch; ++i) inputs[i] = writer.fetch(tile_row + batch + i * kRowStep);
        return inputs;
      };
      auto next = fetch(first_row);
      shared.handover.wait_full(at);
#pragma unroll 1
      for (int batch = first_row; batch < kRows; batch += kBatch * kRowStep) {
        const auto inputs = next;
        next = fetch(batch + kBatch * kRowStep);
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int row = batch + i * kRowStep;
          const Words<4> sums = shared.half_tile_chunk(row % kRows, chunk);
          writer.write<kFormat>(tile_row + row, unpack_bf16(sums), inputs[i]);
        }
      }
      __syncwarp();
      if (threadIdx.x % kWarp == 0) shared.handover.empty[0].arrive();
    }
  });
}

template <Format kFormat>
__global__ __launch_bounds__(kThreads, 1)
    __cluster_dims__(kCluster) void gemm_sm90_kernel(const __grid_constant__ Params params) {
  Shared& shared = *dynamic_shared<Shared>();
  if (threadIdx.x == 0) {
    shared.operands.init(1, kCluster * kMathWarps);
    shared.handover.init(kMathWarps, kEpilogueWarps);
    cutlass::arch::fence_barrier_init();
  }
  cute::cluster_sync();

  const int warpgroup = warpgroup_index();
  if (warpgroup < 2) {
    cutlass::arch::warpgroup_reg_alloc<kMathRegisters>();
    multiply_tiles<kFormat>(params, shared, warpgroup);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kOtherRegisters>();
    const int thread = threadIdx.x % kWarpgroup;
    if (thread < kEpilogueWarps * kWarp) write_tiles<kFormat>(params, shared);
    if (thread == kEpilogueWarps * kWarp) load_operands(params, shared);
    __syncwarp();
  }
  cute::cluster_sync();  // The other block may still signal this one's barriers.
}

}  // namespace

void gemm_sm90(const Gemm& gemm, const Gpu& gpu, Stream stream) {
  const Params params{make_tensor_map(gemm.a, kRows), make_tensor_map(gemm.b, kHalf), gemm.epilogue,
                      TileOrder(gemm, kCluster * kRows, kColumns),
                      static_cast<int>(ceil_div(gemm.a.row_bytes(), kSwizzledRowBytes))};
  const auto kernel = gemm.a.format == Format::kBf16 ? gemm_sm90_kernel<Format::kBf16>
                                                     : gemm_sm90_kernel<Format::kE4m3>;
  const int clusters = std::min(params.order.count(), gpu.multiprocessors / kCluster);
  launch_kernel(kernel, clusters * kCluster, kThreads, sizeof(Shared), stream, params);
}

}  // namespace thor_trt
