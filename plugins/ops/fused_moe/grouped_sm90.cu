// A prefill's experts on Hopper: both grouped GEMMs in one persistent kernel.
//
// A job is one tile of an expert's tokens and four panels of 128 weight rows. One warpgroup takes
// jobs and loads their operands, and four more multiply 128 rows each. Experts have few tokens, so
// the weights are wgmma's 64-row operand, widened to BF16 in registers, and the tokens set its
// width. Down's jobs follow gate and up's at a distance, and so find their hidden rows in L2.
//
// Each buffer is ordered so that no value has to change lanes:
// - Depth. Widening is cheapest if, in each run of 32, value 8q + p + 4e stands at 8p + 2q + e
//   (q and p are below 4). `crossed` and the hidden rows are stored that way.
// - Hidden rows are [rows / 8][width][8].
// - In each run of 128 of an output, column r + 32i stands at 4r + i.
#include <algorithm>

#include "device/base/tensor_map.cuh"
#include "ops/fused_moe/job_loader_sm90.cuh"

namespace thor_trt::fused_moe {
namespace {

constexpr int kThreads = (kPanels + 1) * kWarpgroup;
constexpr int kMathRegisters = 112, kLoaderRegisters = 32;

template <bool kGated>
__device__ __forceinline__ void run_job(Block& block, const Problem& problem, Job job,
                                        RingCursor<kStages>& at) {
  const Moe& moe = problem.moe;
  job.gated = kGated;
  const Projection& projection = job.projection(moe);
  // Read anew, since what follows from it would otherwise be kept, and spilled, between jobs.
  uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  const uint32_t lane = thread % kWarp, row = thread % kWarpgroup / 4,
                 warpgroup = thread / kWarpgroup;
  const bool has_rows = job.panel_column(warpgroup) < job.outputs(moe);
  // The warpgroup's two halves of a panel: gate's and up's, or both of down's.
  const uint32_t first_half = kGated ? warpgroup / 2 * 4 + warpgroup % 2 : 2 * warpgroup;
  constexpr int kHalfStep = kGated ? 2 : 1;

  // Each lane of a quad loads the global scale of one of their four rows.
  const uint32_t half = first_half + lane % 4 / 2 * kHalfStep;
  const uint32_t weight_row =
      job.weight_row(moe, half / 2) + half % 2 * kHalfRows + row + lane % 2 * kStripGap;
  const float own_factor = has_rows && projection.global_scales
                               ? projection.global_scales[weight_row / projection.rows_per_scale]
                               : 1;
  const int rows = has_rows ? job.tile.rows : 0, token = lane % 4 * 2;
  uint8_t* target;
  if constexpr (kGated) {
    const int place = row % 4 * 8 + row / 8 * 2 + row / 4 % 2;
    const int column = job.panel_column(warpgroup) + warpgroup % 2 * kHalfRows + place;
    target = job.hidden(moe, 0) + column * kChunkBytes + 2 * token;
  } else {
    target = (job.is_shared() ? problem.sorted.shared_outputs : problem.sorted.outputs) +
             2 * (int64_t{job.tile.first_row + token} * moe.x.columns +
                  job.panel_column(warpgroup) + 4 * row);
  }
  const int pitch = uniform(job.outputs(moe)) * (kGated ? kChunkBytes : 2);
  const int columns = uniform(projection.weight.columns);

  with_constants(
      Format(uniform(int(projection.weight.format))), job.tile.rows, [&](auto format, auto groups) {
        constexpr Format kFormat = decltype(format)::value;
        constexpr int kUsed = decltype(groups)::value;
        PanelProduct<kFormat, kUsed, !kGated, kHalfStep> product(thread, first_half);
        int left = columns;
#pragma unroll 1
        do {
          block.ring.wait_full(at);
          product.multiply(block.stages[at.stage]);
          if (lane == 0) block.ring.empty[at.stage].arrive();
          at.advance();
        } while (left -= stage_depth(kFormat));

        float factors[4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          factors[i] = __shfl_sync(kAllLanes, own_factor * widened_unit(kFormat), i, 4);
#pragma unroll
        for (int group = 0; group < kUsed; ++group) {
          const auto result = [&](int half, int far, int odd) {
            return product.sum(half, far, group, odd) * factors[2 * half + far];
          };
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            if constexpr (kGated) {
              const auto hidden = [&](int odd) {
                return activate(Activation::kSilu, result(0, i, odd)) * result(1, i, odd);
              };
              const uint32_t pair = pack_bf16(hidden(0), hidden(1));
              if (group * kGroupRows < rows)
                store(target + group * pitch + i * kStripGap * kChunkBytes, pair);
            } else {
              const int offset = group * kGroupRows + i;
              const Words<2> words{pack_bf16(result(0, 0, i), result(0, 1, i)),
                                   pack_bf16(result(1, 0, i), result(1, 1, i))};
              if (offset < rows - token) store(target + offset * pitch, words);
            }
          }
        }
      });
  __syncwarp();
  if (kGated && lane == 0) {
    asm volatile(
        "red.release.gpu.global.add.s32 [%0], 1;" ::"l"(problem.sorted.progress + job.index)
        : "memory");
  }
  __syncwarp();  // Without it, the compiler takes the loop over jobs for divergent.
}

__device__ void run_jobs(Block& block, const Problem& problem) {
  RingCursor<kStages> at;
  while (true) {
    block.ring.wait_full(at);
    const Job job = block.jobs[at.stage].made_uniform();
    if (job.tile.rows == 0) return;
    job.gated ? run_job<true>(block, problem, job, at) : run_job<false>(block, problem, job, at);
  }
}

__global__ __launch_bounds__(kThreads, 1) void moe_experts_sm90_kernel(
    const __grid_constant__ Problem problem) {
  auto& block = *dynamic_shared<Block>();
  if (threadIdx.x == 0) {
    block.ring.init(kPanels + kWarpgroup, kMathWarps);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  wait_for_previous_kernel();

  const int warpgroup = warpgroup_index();
  if (warpgroup < kPanels) {
    cutlass::arch::warpgroup_reg_alloc<kMathRegisters>();
    run_jobs(block, problem);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kLoaderRegisters>();
    load_jobs(block, problem);
  }
}

CUtensorMap map_of(const Projection& projection) {
  const Matrix& weight = projection.weight;
  return encode_tensor_map(weight.data, 1,
                           {cuuint64_t(weight.row_bytes()), cuuint64_t(weight.rows)},
                           {kStageRowBytes, kPanelRows}, CU_TENSOR_MAP_SWIZZLE_64B);
}

}  // namespace

void run_experts_sm90(const Moe& moe, const Sorted& sorted, const Gpu& gpu, Stream stream) {
  Problem problem{moe,
                  sorted,
                  {{map_of(moe.routed.down), map_of(moe.routed.gate_up)},
                   {map_of(moe.shared.down), map_of(moe.shared.gate_up)}}};
  problem.gated_jobs = ceil_div(std::max(moe.routed.width(), moe.shared.width()), kGatedColumns);
  problem.down_jobs = ceil_div(moe.x.columns, kDownColumns);
  problem.lag = gpu.multiprocessors;  // More tiles than can be under way, so that nobody waits.
  launch_early(moe_experts_sm90_kernel, gpu.multiprocessors, kThreads, sizeof(Block), gpu, stream,
               problem);
}

}  // namespace thor_trt::fused_moe
