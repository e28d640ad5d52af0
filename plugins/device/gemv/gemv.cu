// out = epilogue(rms_norm(x) @ weight.T) in one launch.
//
// Persistent blocks each normalise x for themselves. Their teams of warps then take strips of 16
// weight rows, whose depth a team's warps split. A block starts while the previous kernel ends, and
// its loads run on from one strip to the next, so that memory is never idle.
//
// A block holds up to 16 tokens. More are shared among crews of blocks that take the same strips at
// the same time, so a weight leaves memory once and reaches the other crews from L2. Nothing about
// the order of a token's sums depends on the other tokens, or on their number.
//
// Every crew widens the weights again, which in NVFP4 is most of the work. So if a tile of tokens
// is too long for shared memory, a block still takes all eight, and reads their ends from L2.
#include <algorithm>

#include "device/gemv/few_rows.cuh"
#include "device/gemv/gemv_pair.h"

namespace thor_trt {
namespace {

constexpr int kTileOutputs = kMmaTokens * kStripRows, kFewestWarps = kTileOutputs / kWarp;
constexpr int kMostUnsharedColumns = 2048;

__device__ void write(const Gemv& args, int64_t index, float y) {
  if (args.out_scale) {
    static_cast<uint8_t*>(args.out)[index] = pack_e4m3(y * reciprocal(*args.out_scale), 0, 0, 0);
  } else if (args.out_is_float) {
    static_cast<float*>(args.out)[index] = y;
  } else {
    static_cast<__nv_bfloat16*>(args.out)[index] = __float2bfloat16(y);
  }
}

// The warps' sums for two strips in turn, which lie before the tokens in shared memory.
constexpr int sums_bytes(int strips, int tiles, int warps) {
  return 2 * warps * tiles * strips * kTileOutputs * sizeof(float);
}

// The teams of one block. Each of its warps has four bits in `team_of` and in `place_of`.
struct Teams {
  Teams(int count, int warps) : count(count), warps(warps) {
    // A team's first warps have the most to do, so each team starts on another of an SM's
    // schedulers.
    constexpr int kSchedulers = 4;
    const int turn = warps % kSchedulers ? 0 : kSchedulers / count;
    for (int i = 0; i < count * warps; ++i) {
      team_of |= uint64_t(i / warps) << 4 * i;
      place_of |= uint64_t((i + i / warps * turn) % warps) << 4 * i;
    }
  }

  int count, warps;
  uint64_t team_of = 0, place_of = 0;
};

// The most shared memory for rows staged in part. With all of it, they and the next kernels ran
// slower: it comes out of L1, and an SM seems to keep that split while kernels overlap.
constexpr int kLongRowsRoom = 193 * 1024;

// What each block of a crew keeps in shared memory.
struct Staged {
  int tokens, columns;
};

// One of a crew's `blocks`. The crews are the grid's second axis.
template <int kStrips, int kTiles, bool kLongRows = false>
__device__ __forceinline__ void run_block(const Gemv& args, Staged staged, const Teams& teams,
                                          int block, int blocks) {
  const Matrix &weight = args.projection.weight, &multiplier = args.multiplier.weight;
  const int own_bits = threadIdx.x / kWarp * 4, team = teams.team_of >> own_bits & 15;
  const int warp = teams.place_of >> own_bits & 15, member = warp * kWarp + threadIdx.x % kWarp;
  const int warps = teams.warps, strips = (static_cast<uint32_t>(weight.rows) + kStripSpan - 1) /
                                          kStripSpan * (kStripSpan / kStripRows);
  const int first_strip = team * blocks + block, stride = teams.count * blocks;
  const int first_token = blockIdx.y * staged.tokens;
  const int tokens = min(staged.tokens, static_cast<int>(args.x.rows) - first_token);
  if (warp < kStrips && blockIdx.y == 0) {
    prefetch_strip(warp ? multiplier : weight, strip_start(first_strip));
  }
  if (block == 0 && threadIdx.x == 0) {
    if (args.norm.weight) prefetch_to_l2(args.norm.weight, sizeof(float) * weight.columns);
    if (args.projection.global_scales) prefetch_to_l2(args.projection.global_scales);
  }
  auto* const all_sums = dynamic_shared<WarpSums<kStrips, kTiles>>();
  auto* const warp_sums = all_sums + 2 * team * warps;
  StagedRows x(reinterpret_cast<uint8_t*>(all_sums + 2 * (blockDim.x / kWarp)), tokens,
               kLongRows ? staged.columns : weight.columns, weight.format == Format::kNvfp4,
               args.norm);
  StripReader<kStrips> reader(warp, warps);
  const auto aim_at = [&](int strip) {
    return [&, strip](auto& targets) {
      if (strip >= strips) return false;
      targets[0] = Strip(weight, strip_start(strip));
      if constexpr (kStrips == 2) targets[1] = Strip(multiplier, strip_start(strip));
      return true;
    };
  };

  wait_for_previous_kernel();
  const uint8_t* const source = args.x.data + first_token * 2 * weight.columns;
  x.start_copy(source, weight.columns);
  reader.open(aim_at(first_strip));
  x.finish<kTiles>();
#pragma unroll 1
  for (int i = block; args.normalised && i < tokens; i += blocks)
    x.store_row(i, args.normalised + (first_token + i) * 2 * weight.columns);

  // Lanes past the last token repeat another, and their sums are dropped.
  const int lane_token = min(static_cast<int>(threadIdx.x % kWarp / 4), tokens - 1);
  const uint8_t* token_row = x.row(lane_token);
  const int tile_bytes = x.row(min(lane_token + kMmaTokens, tokens - 1)) - token_row;
  const int own_token = member / kStripRows;
  for (int strip = first_strip, turn = 0; strip < strips; strip += stride, turn ^= 1) {
    const int column = strip_start(strip) + strip_row(threadIdx.x % kStripRows);
    const bool writes = own_token < min(tokens, kMmaTokens) && column < weight.rows;
    const auto has_token = [&](int tile) {
      return tile == 0 || own_token + tile * kMmaTokens < tokens;
    };
    const auto token = [&](int tile) { return first_token + own_token + tile * kMmaTokens; };
    RowScale scales[kStrips];
    uint16_t residuals[kTiles] = {};
    if (writes) {
      scales[0] = RowScale(args.projection, column);
      if constexpr (kStrips == 2) scales[1] = RowScale(args.multiplier, column);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        if (!args.residual || !has_token(tile)) break;
        residuals[tile] = load<uint16_t>(args.residual + 2 * (token(tile) * weight.rows + column));
      }
    }

    float sums[kTiles][kStrips][4] = {};
    if constexpr (kLongRows) {
      const UnstagedEnd end{source + lane_token * 2 * weight.columns, uint32_t(staged.columns),
                            uint32_t(weight.columns)};
      reader.multiply(weight.format, token_row, sums, aim_at(strip + stride), 0, end);
    } else {
      reader.multiply(weight.format, token_row, sums, aim_at(strip + stride), tile_bytes);
    }
    warp_sums[turn * warps + warp].put(sums);
    asm volatile("bar.sync %0, %1;" ::"r"(1 + team), "r"(warps * kWarp) : "memory");
    if (!writes) continue;

#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      if (!has_token(tile)) break;
      const auto total = [&](int i) {
        return scales[i](warp_sums[turn * warps].total(warps, i, tile * kTileOutputs + member));
      };
      float y = activate(args.activation, total(0));
      // Products that are never fused with the sum below, so that every variant rounds alike.
      if constexpr (kStrips == 2) y = __fmul_rn(y, total(1));
      if (args.gate.table) {
        const int group = token(tile) / static_cast<int>(args.gate.rows_per_group);
        y = __fmul_rn(y, load_modulation<1>(args.gate, group, column)[0]);
      }
      write(args, token(tile) * weight.rows + column,
            __fadd_rn(y, __bfloat162float(__ushort_as_bfloat16(residuals[tile]))));
    }
  }
}

// With fewer registers it would spill, and a spill's reload waits behind the loads from memory.
template <int kStrips, int kTiles, bool kLongRows = false>
__global__ __launch_bounds__(kMostGemvWarps* kWarp,
                             1) void gemv_kernel(const __grid_constant__ Gemv args, Staged staged,
                                                 const Teams teams) {
  run_block<kStrips, kTiles, kLongRows>(args, staged, teams, blockIdx.x, gridDim.x);
}

template <int kTiles>
__global__ __launch_bounds__(kMostGemvWarps* kWarp,
                             1) void gemv_pair_kernel(const __grid_constant__ Gemv main,
                                                      const __grid_constant__ Gemv side,
                                                      int side_blocks, Staged staged,
                                                      const Teams teams) {
  if (blockIdx.x < side_blocks) {
    run_block<1, kTiles>(side, staged, teams, blockIdx.x, side_blocks);
  } else {
    run_block<1, kTiles>(main, staged, teams, blockIdx.x - side_blocks, gridDim.x - side_blocks);
  }
}

// It goes by the matrix and the GPU alone, since it sets the order of the sums.
Teams choose_teams(int strips, int batches, int columns, const Gpu& gpu) {
  if (strips <= gpu.multiprocessors) return {1, std::clamp(batches, kFewestWarps, kMostGemvWarps)};
  // A warp has one batch in flight, so the time goes by how many the busiest takes in turn.
  const auto in_turn = [&](int warps) {
    return ceil_div(batches, warps) *
           ceil_div(strips, gpu.multiprocessors * (kMostGemvWarps / warps));
  };
  int best = kFewestWarps;
  for (int warps = kFewestWarps; warps <= kMostGemvWarps; ++warps) {
    if (in_turn(warps) < in_turn(best)) best = warps;
  }
  // An SM's teams share one copy of long rows. For short ones each is a block, which leaves its
  // room to the next kernel as soon as it ends.
  return {columns > kMostUnsharedColumns ? kMostGemvWarps / best : 1, best};
}

// How a product is shared out. `kernels` are those for one tile of tokens, and for the most.
// With `for_long_rows`, one tile need not fit whole.
template <int kStrips, class Kernel>
struct Plan {
  static constexpr int kMostTiles = 2 / kStrips;  // More sums would not fit the registers.

  Plan(const Gemv& args, const Kernel (&kernels)[2], const Gpu& gpu, Kernel for_long_rows = nullptr)
      : strips(strip_count(args.projection.weight.rows)),
        teams(choose_teams(
            strips, ceil_div(args.projection.weight.row_bytes(), StripReader<kStrips>::kBatchBytes),
            args.x.columns, gpu)) {
    const int rows = args.x.rows, warps = teams.count * teams.warps;
    const int pitch = StagedRows::pitch(args.x.columns), room = shared_memory_left(kernels[1]);
    const auto fitting = [&](int tiles) {
      return std::min(tiles * kMmaTokens, (room - sums_bytes(kStrips, tiles, warps)) / pitch);
    };
    const int most_tokens =
        std::max({for_long_rows ? kMmaTokens : 1, fitting(1), fitting(kMostTiles)});
    // SMs that have no strip of their own take some of the tokens.
    const int fewest_crews = std::max(ceil_div(rows, most_tokens), gpu.multiprocessors / strips);
    staged = {ceil_div(rows, fewest_crews), args.x.columns};
    crews = ceil_div(rows, staged.tokens);
    const int tiles = ceil_div(staged.tokens, kMmaTokens), sums = sums_bytes(kStrips, tiles, warps);
    kernel = kernels[tiles > 1];
    if (for_long_rows && staged.tokens > fitting(tiles)) {
      kernel = for_long_rows;
      staged.columns = StagedRows::columns_in((kLongRowsRoom - sums) / staged.tokens);
    }
    threads = warps * kWarp;
    bytes = sums + staged.tokens * StagedRows::pitch(staged.columns);
    resident = resident_blocks(kernel, threads, bytes, gpu) / crews;
    blocks = std::clamp(resident, 1, strips);
  }

  int strips;
  Teams teams;
  Kernel kernel;
  Staged staged;
  int crews, threads, bytes;
  int resident, blocks;  // Of one crew: those that fit at once, and those that have work.
};

template <int kStrips>
void launch(const Gemv& args, const Gpu& gpu, Stream stream) {
  using Kernel = decltype(&gemv_kernel<1, 1>);
  const bool may_stage_a_part =  // A norm needs whole rows.
      kStrips == 1 && args.projection.weight.format == Format::kNvfp4 && !args.norm.weight;
  const Plan<kStrips, Kernel> plan(
      args, {gemv_kernel<kStrips, 1>, gemv_kernel<kStrips, 2 / kStrips>}, gpu,
      may_stage_a_part ? Kernel{gemv_kernel<1, 1, true>} : nullptr);
  launch_early(plan.kernel, dim3(plan.blocks, plan.crews), plan.threads, plan.bytes, gpu, stream,
               args, plan.staged, plan.teams);
}

}  // namespace

void gemv(const Gemv& args, const Gpu& gpu, Stream stream) {
  args.multiplier.weight.rows > 0 ? launch<2>(args, gpu, stream) : launch<1>(args, gpu, stream);
}

void gemv_pair(const Gemv& main, const Gemv& side, const Gpu& gpu, Stream stream) {
  const Plan<1, decltype(&gemv_pair_kernel<1>)> plan(
      main, {gemv_pair_kernel<1>, gemv_pair_kernel<2>}, gpu);
  // The side gets the fewest blocks that end in time. A block that had to wait for room would cost
  // more than the main product loses by giving them up.
  const Matrix &weight = main.projection.weight, &side_weight = side.projection.weight;
  const int turns = ceil_div(plan.strips, plan.blocks * plan.teams.count);
  const int side_turns = std::max<int>(1, turns * weight.row_bytes() / side_weight.row_bytes());
  const int side_blocks = ceil_div(strip_count(side_weight.rows), plan.teams.count * side_turns);
  const int blocks = std::clamp(plan.resident - side_blocks, 1, plan.blocks);
  launch_early(plan.kernel, dim3(side_blocks + blocks, plan.crews), plan.threads, plan.bytes, gpu,
               stream, main, side, side_blocks, plan.staged, plan.teams);
}

}  // namespace thor_trt
