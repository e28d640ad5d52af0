// A long prefill's router on Hopper: logits = normalised @ router.T, in FP32.
//
// A warpgroup multiplies 64 tokens by 128 experts while one more warp loads.
#include "device/base/early_launch.cuh"
#include "device/base/tensor_copy.cuh"
#include "device/base/tensor_map.cuh"
#include "device/base/wgmma.cuh"
#include "ops/fused_moe/fused_moe.h"

namespace thor_trt::fused_moe {
namespace {

constexpr int kTokens = wgmma::kRows, kExperts = 128, kStages = 8;
constexpr int kSums = kTokens * kExperts / kWarpgroup;  // Of a thread.

struct Block {
  struct Stage {
    uint8_t tokens[kTokens][kSwizzledRowBytes], experts[kExperts][kSwizzledRowBytes];
  };
  Stage stages[kStages];
  RingBarriers<kStages> ring;
};

__global__ __launch_bounds__(kWarpgroup + kWarp, 1) void moe_router_sm90_kernel(
    const __grid_constant__ Moe moe, const __grid_constant__ CUtensorMap x,
    const __grid_constant__ CUtensorMap router) {
  auto& block = *dynamic_shared<Block>();
  if (threadIdx.x == 0) {
    block.ring.init(1, kWarpgroup / kWarp);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  wait_for_previous_kernel();

  const int first_token = blockIdx.x * kTokens, first_expert = blockIdx.y * kExperts;
  const int lane = threadIdx.x % kWarp, row_bytes = moe.x.row_bytes();
  RingCursor<kStages> at;
  if (warpgroup_index() == 0) {
    float sums[kSums];
    uint32_t previous = 0;
#pragma unroll 1
    for (int byte = 0; byte < row_bytes; byte += kSwizzledRowBytes, at.advance()) {
      const Block::Stage& stage = block.stages[at.stage];
      block.ring.wait_full(at);
      wgmma::pin(sums);
      cute::warpgroup_arrive();
#pragma unroll
      for (int depth = 0; depth < kSwizzledRowBytes; depth += wgmma::kDepthBytes) {
        wgmma::multiply<wgmma::Shared128<Format::kBf16>>(
            sums, byte > 0 || depth > 0, wgmma::advance(wgmma::describe<128>(stage.tokens), depth),
            wgmma::advance(wgmma::describe<128>(stage.experts), depth));
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (byte > 0 && lane == 0) block.ring.empty[previous].arrive();
      previous = at.stage;
    }
    cute::warpgroup_wait<0>();
    wgmma::pin(sums);

    const int experts = moe.router.rows;
#pragma unroll
    for (int i = 0; i < kSums; i += 2) {
      const int token = first_token + threadIdx.x / kWarp * 16 + i / 2 % 2 * 8 + lane / 4;
      const int expert = first_expert + i / 4 * 8 + lane % 4 * 2;
      if (token < moe.x.rows && expert < experts) {
        store(moe.logits + token * experts + expert, Floats<2>{sums[i], sums[i + 1]});
      }
    }
  } else if (lane == 0) {
#pragma unroll 1
    for (int byte = 0; byte < row_bytes; byte += kSwizzledRowBytes, at.advance()) {
      Block::Stage& stage = block.stages[at.stage];
      Barrier& full = block.ring.full[at.stage];
      block.ring.wait_empty(at);
      full.arrive_expecting(sizeof(stage));
      load_box(stage.tokens, x, first_token, byte, full);
      load_box(stage.experts, router, first_expert, byte, full);
    }
  }
}

}  // namespace

void score_experts_sm90(const Moe& moe, const Sorted& sorted, const Gpu& gpu, Stream stream) {
  const dim3 blocks(ceil_div(moe.x.rows, kTokens), ceil_div(moe.router.rows, kExperts));
  launch_early(moe_router_sm90_kernel, blocks, kWarpgroup + kWarp, sizeof(Block), gpu, stream, moe,
               make_tensor_map(sorted.normalised, kTokens), make_tensor_map(moe.router, kExperts));
}

}  // namespace thor_trt::fused_moe
