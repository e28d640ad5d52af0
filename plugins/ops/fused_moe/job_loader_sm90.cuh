// The order of the jobs of Hopper's grouped GEMMs, and the warpgroup that loads their operands.
#pragma once

#include "ops/fused_moe/panel_product_sm90.cuh"

namespace thor_trt::fused_moe {

constexpr int kMathWarps = kPanels * kWarpgroup / kWarp, kStages = 4;
constexpr int kGatedColumns = kPanels / 2 * kPanelRows, kDownColumns = kPanels * kPanelRows;

struct Problem {
  Moe moe;
  Sorted sorted;
  CUtensorMap maps[2][2];     // By whether the expert is shared, and whether the job is gated.
  int gated_jobs, down_jobs;  // For each tile.
  int lag;                    // By how many tiles down's jobs follow the gated ones.
};

// Tells the compiler that all lanes have the same value.
__device__ inline int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// If gated, its panels are gate, up, gate, up.
struct alignas(16) Job {
  Tile tile;      // With no rows after the last job.
  int32_t index;  // Of the tile.
  int32_t column;
  bool gated;

  __device__ Job made_uniform() const {
    return {{uniform(tile.expert), uniform(tile.first_row), uniform(tile.rows)},
            uniform(index),
            uniform(column),
            uniform(gated) != 0};
  }
  __device__ bool is_shared() const { return tile.expert == kSharedExpert; }
  __device__ const Experts& experts(const Moe& moe) const {
    return is_shared() ? moe.shared : moe.routed;
  }
  __device__ const Projection& projection(const Moe& moe) const {
    return gated ? experts(moe).gate_up : experts(moe).down;
  }
  __device__ int outputs(const Moe& moe) const {
    return gated ? experts(moe).width() : moe.x.columns;
  }
  __device__ int panel_column(int panel) const {
    return column + (gated ? panel / 2 : panel) * kPanelRows;
  }
  __device__ int weight_row(const Moe& moe, int panel) const {
    const int expert = max(tile.expert, 0);
    return (gated ? 2 * expert + panel % 2 : expert) * outputs(moe) + panel_column(panel);
  }
  __device__ uint8_t* hidden(const Moe& moe, int group) const {
    return experts(moe).hidden +
           int64_t{2} * (tile.first_row + group * kGroupRows) * experts(moe).width();
  }
};

struct Block {
  Stage stages[kStages];
  Job jobs[kStages];  // Each beside its first stage.
  RingBarriers<kStages> ring;
  int32_t tickets[2];
};

// Traps after some seconds, as the barriers do.
__device__ inline void await_count(const int32_t* counter, int wanted) {
  constexpr int kMostPolls = 1 << 24;
  for (int polls = 0; polls < kMostPolls; ++polls) {
    int count;
    asm volatile("ld.acquire.gpu.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
    if (uniform(count) == wanted) return;
    __nanosleep(200);
  }
  __trap();
}

// Jobs are taken in order and wait only for earlier ones, so they cannot deadlock.
__device__ inline Job job_for(const Problem& problem, int tiles, int ticket) {
  const int lag = min(problem.lag, tiles), both = problem.gated_jobs + problem.down_jobs;
  const int opening = lag * problem.gated_jobs, middle = (tiles - lag) * both;
  int index, part;  // The parts of gate and up come first.
  if (ticket < opening) {
    index = ticket / problem.gated_jobs, part = ticket % problem.gated_jobs;
  } else if (ticket -= opening; ticket < middle) {
    part = ticket % both, index = ticket / both + (part < problem.gated_jobs ? lag : 0);
  } else {
    ticket -= middle;
    index = tiles - lag + ticket / problem.down_jobs;
    part = problem.gated_jobs + ticket % problem.down_jobs;
  }
  if (index >= tiles) return {};
  const bool gated = part < problem.gated_jobs;
  const int column = gated ? part * kGatedColumns : (part - problem.gated_jobs) * kDownColumns;
  return {problem.sorted.tiles[index], index, column, gated};
}

// Each warp loads a panel and a quarter of the tokens, since one alone could not keep up.
// `near_end` is called before the last stage.
template <class NearEnd>
__device__ void load_job(Block& block, const Problem& problem, const Job& job,
                         RingCursor<kStages>& at, NearEnd near_end) {
  const Moe& moe = problem.moe;
  const uint32_t thread = threadIdx.x % kWarpgroup, panel = uniform(thread / kWarp);
  const Matrix& weight = job.projection(moe).weight;
  const int depth = stage_depth(weight.format), groups = ceil_div(job.tile.rows, kGroupRows);
  const bool has_panel = job.panel_column(panel) < job.outputs(moe);
  const bool has_scales = has_panel && weight.format == Format::kNvfp4;
  const int weight_row = job.weight_row(moe, panel);
  const int hidden_groups = job.gated ? 0 : (groups + kPanels - 1 - panel) / kPanels;
  const uint32_t bytes = has_panel * sizeof(Stage::weights[0]) +
                         has_scales * sizeof(Stage::scales[0]) +
                         hidden_groups * depth * kChunkBytes;

  const uint32_t row = thread / kStageChunks, chunk = thread % kStageChunks;
  uint32_t offsets[kGroups] = {};  // Of this row of each group, in `crossed`.
  if (job.gated) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int index = job.tile.first_row + min(group * kGroupRows + int(row), job.tile.rows - 1);
      const int token = job.is_shared() ? index : problem.sorted.tokens[index];
      offsets[group] = 2 * token * moe.x.columns + chunk * kChunkBytes;
      asm volatile("" : "+r"(offsets[group]));
    }
  } else if (hidden_groups) {
    await_count(problem.sorted.progress + job.index,
                ceil_div(job.experts(moe).width(), kGatedColumns) * kMathWarps);
    asm volatile("fence.proxy.async.global;" ::: "memory");
  }
  const bool gathers = job.gated && chunk * kChunkValues < depth;
  const int steps = uniform(weight.columns / depth);
  const uint8_t* scales = has_scales ? &block_scale(weight, weight_row, 0) : nullptr;
  const uint8_t* tokens = job.gated ? problem.sorted.crossed : job.hidden(moe, panel);
  const uint32_t token_bytes = uniform(depth * (job.gated ? 2 : kChunkBytes));  // For each step.

#pragma unroll 1
  for (int step = 0; step < steps; ++step, tokens += token_bytes, at.advance()) {
    Stage& stage = block.stages[at.stage];
    Barrier& full = block.ring.full[at.stage];
    if (step == steps - 1) near_end();
    block.ring.wait_empty(at);
    if (cute::elect_one_sync()) {
      if (step == 0 && panel == 0) block.jobs[at.stage] = job;
      full.arrive_expecting(bytes);
      if (has_panel) {
        load_box(stage.weights[panel], problem.maps[job.is_shared()][job.gated], weight_row,
                 step * kStageRowBytes, full);
      }
      if (has_scales) {
        bulk_copy(stage.scales[panel], scales + step * sizeof(stage.scales[0]),
                  sizeof(stage.scales[0]), full);
      }
#pragma unroll
      for (int i = 0; i < kGroups / kPanels && i < hidden_groups; ++i) {
        bulk_copy(stage.tokens[panel + i * kPanels], tokens + i * kPanels * steps * token_bytes,
                  token_bytes, full);
      }
    }
    __syncwarp();
    if (gathers) {
      const uint32_t place = Stage::chunk_place(row, chunk);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        copy_chunk_async(&stage.tokens[group][place], tokens + offsets[group]);
        if (group + 1 == groups) break;
      }
    }
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&full))
                 : "memory");
    __syncwarp();
  }
}

__device__ inline void load_jobs(Block& block, const Problem& problem) {
  const int tiles = uniform(shared_tiles(problem.moe.x.rows) + *problem.sorted.routed_tiles);
  const bool leads = threadIdx.x % kWarpgroup == 0;
  RingCursor<kStages> at;
  int ticket = 0;
  const auto take_ticket = [&] {
    // Unlike atomicAdd, this does not wait for its result.
    if (leads)
      asm volatile("atom.global.inc.u32 %0, [%1], 0x7fffffff;"
                   : "=r"(ticket)
                   : "l"(problem.sorted.taken_jobs));
  };
  take_ticket();
  for (int turn = 0;; turn ^= 1) {
    if (leads) block.tickets[turn] = ticket;
    __syncwarp();
    cutlass::arch::NamedBarrier::sync(kWarpgroup, 0);
    const Job job = job_for(problem, tiles, uniform(block.tickets[turn])).made_uniform();
    if (job.tile.rows == 0) break;
    job.column < job.outputs(problem.moe) ? load_job(block, problem, job, at, take_ticket)
                                          : take_ticket();
  }
  block.ring.wait_empty(at);
  if (leads) block.jobs[at.stage].tile.rows = 0;
  if (threadIdx.x % kWarp == 0) block.ring.full[at.stage].arrive();
  block.ring.full[at.stage].arrive();
}

}  // namespace thor_trt::fused_moe
