// The experts of up to eight tokens, as two GEMV kernels that read each chosen expert once.
//
// In the first, each multiprocessor's one block routes the tokens for itself, which is quicker than
// another launch; its teams of warps then take gate and up strips of the chosen experts. In the
// second a block owns 16 output columns and its warps take whole experts, so no sum crosses blocks.
#include "device/gemv/few_rows.cuh"
#include "ops/fused_moe/route.cuh"

namespace thor_trt::fused_moe {
namespace {

constexpr int kWarps = 16, kThreads = kWarps * kWarp;
constexpr int kTeamWarps = 4, kTeams = kWarps / kTeamWarps;  // A team splits one strip's depth.
constexpr int kFetchBytes = 128;  // Larger fetches arrive in bursts, between which memory idles.
static_assert(sizeof(Routing) <= kThreads * kChunkBytes);

__device__ const Experts& experts_of(const Moe& moe, int group) {
  return group == 0 ? moe.shared : moe.routed;
}

// A row's global scale, without holding a register while it loads. The caller waits for it.
__device__ void copy_scale_async(float& target, const Projection& projection, uint32_t row) {
  if (projection.global_scales) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(&target)),
                 "l"(projection.global_scales + row / projection.rows_per_scale)
                 : "memory");
  } else {
    target = 1;
  }
  commit_copies();
}

// Calls `copy(offset)` from one thread for each chunk of a Routing.
template <class Copy>
__device__ void for_routing_chunk(Copy copy) {
  if (threadIdx.x * kChunkBytes < sizeof(Routing)) copy(threadIdx.x * kChunkBytes);
}

struct Router {
  Chooser choosers[kGemvRows];
  Choice choices[kGemvRows][kMaxTopK];
  uint8_t group_of[kMaxExperts];  // Must start as zeros, like `routing`.

  // The routed experts' groups come in the order in which they are first chosen.
  __device__ void route(const Moe& moe, Routing& routing) {
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, tokens = moe.x.rows;
    const bool chooses = lane < moe.top_k;
    if (warp < tokens) {
      const Choice choice = choosers[warp].choose(moe, warp);
      if (chooses) choices[warp][lane] = choice;
    }
    __syncthreads();
    if (threadIdx.x < tokens) {
      routing.groups[0].hidden_rows[threadIdx.x] = threadIdx.x;
      routing.groups[0].weights[threadIdx.x] = 1;  // Only the second kernel needs the true one.
    }
    int count = 1;
#pragma unroll 1
    for (int token = 0; warp == 0 && token < tokens; ++token) {
      const Choice choice = choices[token][chooses ? lane : 0];
      int index = group_of[choice.expert];
      const unsigned fresh = __ballot_sync(kAllLanes, chooses && index == 0);
      if (index == 0) index = count + __popc(fresh & ((1u << lane) - 1));
      count += __popc(fresh);
      __syncwarp();  // Idle lanes read lane 0's entry.
      if (chooses) {
        group_of[choice.expert] = index;
        routing.groups[index].expert = choice.expert;
        routing.groups[index].hidden_rows[token] = token * moe.top_k + lane;
        routing.groups[index].weights[token] = choice.weight;
      }
      __syncwarp();
    }
    if (threadIdx.x == 0) routing.count = count;
    __syncthreads();
  }
};

// One strip each of an expert's gate and up matrices.
struct GateUpItem {
  __device__ GateUpItem(const Moe& moe, const Routing& routing, int index) {
    const uint32_t strips = moe.routed.width() / kStripRows;
    const int routed = index - moe.shared.width() / kStripRows;
    group = routed < 0 ? 0 : 1 + routed / strips;
    column = strip_start(routed < 0 ? index : routed % strips);
    const int width = experts_of(moe, group).width();
    gate_row = routing.groups[group].expert * 2 * width + column;
    up_row = gate_row + width;
  }

  int group, column, gate_row, up_row;
};

__global__ __launch_bounds__(kThreads,
                             1) void moe_gate_up_gemv_kernel(const __grid_constant__ Moe moe,
                                                             const uint8_t* normalised,
                                                             Routing* published) {
  __shared__ Routing routing;
  __shared__ union {
    Router router;
    WarpSums<2, kWarps> warp_sums;
  } scratch;
  __shared__ float scales[kWarps][2][kStripRows];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, tokens = moe.x.rows;
  const bool publishes = blockIdx.x == gridDim.x - 1;  // It has the least other work.

  StagedRows x(dynamic_shared(), tokens, moe.x.columns);
  auto* routing_bytes = reinterpret_cast<uint8_t*>(&routing);
  for_routing_chunk([&](int byte) { store(routing_bytes + byte, uint4{}); });
  for (int i = threadIdx.x; i < kMaxExperts; i += kThreads) scratch.router.group_of[i] = 0;
  if (publishes && threadIdx.x == 0) prefetch_to_l2(moe.shared_router, 2 * moe.x.columns);
  if (warp < 2 && blockIdx.x < moe.shared.width() / kStripRows) {
    prefetch_strip(moe.shared.gate_up.weight, warp * moe.shared.width() + strip_start(blockIdx.x));
  }
  wait_for_previous_kernel();
  x.start_copy(normalised);
  scratch.router.route(moe, routing);
  for_routing_chunk([&](int byte) {
    auto* target = reinterpret_cast<uint8_t*>(published) + byte;
    if (publishes) store(target, load<uint4>(routing_bytes + byte));
  });

  const int items = (moe.shared.width() + (routing.count - 1) * moe.routed.width()) / kStripRows;
  const int team = warp / kTeamWarps, part = warp % kTeamWarps, stride = gridDim.x * kTeams;
  const auto aim_at = [&](int index) {
    return [&, index](auto& strips) {
      if (index >= items) return false;
      const GateUpItem item(moe, routing, index);
      const Matrix& weight = experts_of(moe, item.group).gate_up.weight;
      strips[0] = Strip(weight, item.gate_row);
      strips[1] = Strip(weight, item.up_row);
      return true;
    };
  };
  const auto sync_team = [&] {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + team), "n"(kTeamWarps * kWarp) : "memory");
  };
  StripReader<2, kFetchBytes> reader(part, kTeamWarps);
  int index = team * gridDim.x + blockIdx.x;
  reader.open(aim_at(index));
  x.finish();
  if (const int token = kWarps - 1 - warp; publishes && token < tokens) {
    published->groups[0].weights[token] = shared_weight(moe, x.row(token));
  }

#pragma unroll 1
  for (; index < items; index += stride) {
    const GateUpItem item(moe, routing, index);
    const Experts& experts = experts_of(moe, item.group);
    const Format format = experts.gate_up.weight.format;
    const int row = lane % kStripRows, is_up = lane / kStripRows;
    __syncwarp();
    copy_scale_async(scales[warp][is_up][row], experts.gate_up,
                     (is_up ? item.up_row : item.gate_row) + strip_row(row));
    float sums[1][2][4] = {};
    if (reader.has_share()) {
      reader.multiply(format, x.row(min(lane / 4, tokens - 1)), sums, aim_at(index + stride));
    } else {
      reader.open(aim_at(index + stride));
    }
    sync_team();  // The last item's sums have been read.
    wait_for_copies<0>();
    scratch.warp_sums.put(sums);
    sync_team();
    const Routing::Group& group = routing.groups[item.group];
#pragma unroll 1
    for (int i = part * kWarp + lane; i < tokens * kStripRows; i += kTeamWarps * kWarp) {
      if (group.weights[i / kStripRows] == 0) continue;
      const auto total = [&](int strip) {
        return scratch.warp_sums.total(strip, i, warp - part, kTeamWarps) * widened_unit(format) *
               scales[warp][strip][row];
      };
      const int element =
          group.hidden_rows[i / kStripRows] * experts.width() + item.column + strip_row(row);
      store(experts.hidden + 2 * element,
            __float2bfloat16(activate(Activation::kSilu, total(0)) * total(1)));
    }
  }
}

__global__ __launch_bounds__(kThreads, 1) void moe_down_gemv_kernel(const __grid_constant__ Moe moe,
                                                                    const Routing* published) {
  __shared__ Routing routing;
  __shared__ WarpSums<1, kWarps> warp_sums;
  __shared__ float scales[1 + kGemvRows * kMaxTopK][kStripRows], residuals[kGemvRows * kStripRows];
  const int warp = threadIdx.x / kWarp, tokens = moe.x.rows, column = strip_start(blockIdx.x);
  StagedRows shared(dynamic_shared(), tokens, moe.shared.width());
  StagedRows routed(shared.row(tokens), tokens * moe.top_k, moe.routed.width());
  if (warp == 0) prefetch_strip(moe.shared.down.weight, column);
  const int token = threadIdx.x / kStripRows, row = threadIdx.x % kStripRows;
  const int output = token * moe.x.columns + column + strip_row(row);
  if (token < tokens) residuals[threadIdx.x] = bf16_at(moe.x.data, output);

  wait_for_previous_kernel();
  for_routing_chunk([&](int byte) {
    copy_chunk_async(reinterpret_cast<uint8_t*>(&routing) + byte,
                     reinterpret_cast<const uint8_t*>(published) + byte);
  });
  commit_copies();
  shared.start_copy_by_warps(moe.shared.hidden);
  routed.start_copy_by_warps(moe.routed.hidden);
  wait_for_copies<2>();
  __syncthreads();

  const int groups = routing.count;
  const auto first_row = [&](int group) {
    return routing.groups[group].expert * moe.x.columns + column;
  };
  const auto aim_at = [&](int group) {
    return [&, group](auto& strips) {
      if (group < groups) strips[0] = Strip(experts_of(moe, group).down.weight, first_row(group));
      return group < groups;
    };
  };
  StripReader<1, kFetchBytes> reader(0, 1);
  reader.open(aim_at(warp));
#pragma unroll 1
  for (int group = threadIdx.x / kStripRows; group < groups; group += kThreads / kStripRows) {
    copy_scale_async(scales[group][row], experts_of(moe, group).down,
                     first_row(group) + strip_row(row));
  }
  routed.finish();

  float totals[1][1][4] = {};
#pragma unroll 1
  for (int index = warp; index < groups; index += kWarps) {
    // The lanes of a token that did not choose the expert multiply row 0, and drop their sums.
    const Routing::Group& group = routing.groups[index];
    const int hidden_row = group.hidden_rows[threadIdx.x % kWarp / 4];
    float sums[1][1][4] = {};
    const Format format = experts_of(moe, index).down.weight.format;
    reader.multiply(format, index == 0 ? shared.row(hidden_row) : routed.row(hidden_row), sums,
                    aim_at(index + kWarps));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float weight = group.weights[token_of_sum(i)];
      const float product = sums[0][0][i] * widened_unit(format) * scales[index][row_of_sum(i)];
      if (weight != 0) totals[0][0][i] += weight * product;
    }
  }
  warp_sums.put(totals);
  __syncthreads();
  if (token >= tokens) return;
  const float y = residuals[threadIdx.x] + warp_sums.total(0, threadIdx.x, 0, kWarps);
  store(moe.y + 2 * output, __float2bfloat16(y));
}

int64_t token_bytes(const Moe& moe) { return moe.x.rows * StagedRows::pitch(moe.x.columns); }

int64_t hidden_bytes(const Moe& moe) {
  return moe.x.rows * (StagedRows::pitch(moe.shared.width()) +
                       moe.top_k * StagedRows::pitch(moe.routed.width()));
}

}  // namespace

bool suits_decode(const Moe& moe) {
  return suits_gemv(moe.x) && token_bytes(moe) <= shared_memory_left(moe_gate_up_gemv_kernel) &&
         hidden_bytes(moe) <= shared_memory_left(moe_down_gemv_kernel);
}

void decode(const Moe& moe, const uint8_t* normalised, Routing* routing, const Gpu& gpu,
            Stream stream) {
  launch_early(moe_gate_up_gemv_kernel, gpu.multiprocessors, kThreads, token_bytes(moe), gpu,
               stream, moe, normalised, routing);
  launch_early(moe_down_gemv_kernel, strip_count(moe.x.columns), kThreads, hidden_bytes(moe), gpu,
               stream, moe, routing);
}

}  // namespace thor_trt::fused_moe
